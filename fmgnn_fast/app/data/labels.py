"""The labels in an array `y`, the masks that split them, and what a split is dealt out by."""

import logging
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch

from fmgnn_fast.app.files.label import KINDS, LARGEST_NUMBER, Label
from fmgnn_fast.app.files.names import NO_LABEL, SPLITS
from fmgnn_fast.limits import LIMITS

# One kind for all of `y`, one for each of its columns, or each column's name with its kind.
Kinds = str | Sequence[str] | Mapping[str, str] | None

_MANY = 20
_MOST_STRATA, _MOST_COLUMNS = 10, 32

_log = logging.getLogger("fmgnn_fast")


def labels_of(y: Any, kinds: Kinds = None, rows: int | None = None) -> list[Label]:
    """Reads `y [rows]` or `[rows, L]`. Several columns that are all 0 and 1 are the tags of one."""
    if y is None:
        raise ValueError("data.y is missing: it must hold classes, numbers or tags")
    table = _as_table("data.y", y, rows, "L")
    count = table.shape[1]
    names = ["label"] if count == 1 else [f"y{number}" for number in range(count)]
    if kinds == "tags" or (kinds is None and count > 1 and _is_binary(table)):
        return [_label("label", "tags", table)]
    if isinstance(kinds, Mapping):
        names, kinds = [*map(str, kinds)], [*kinds.values()]
    given = [kinds] * count if kinds is None or isinstance(kinds, str) else list(kinds)
    if len(given) != count:
        raise ValueError(f"label_kinds has {len(given)} entries, and data.y {count} columns")
    return [
        _label(name, kind or _kind_of(column), column)
        for name, kind, column in zip(names, given, table.T, strict=True)
    ]


def masks_of(data: Any, rows: int) -> dict[str, np.ndarray]:
    """Reads the masks that `data` has, as `[rows]` or, if any has several splits, `[rows, S]`.

    A row that is in two masks stays in the later, so that no score is of a learned label.
    """
    masks = {}
    for name in (name for name in SPLITS if f"{name}_mask" in data):
        mask = _as_table(f"data.{name}_mask", data[f"{name}_mask"], rows, "splits")
        if (mask != mask.astype(bool)).any():
            raise ValueError(
                f"data.{name}_mask must say True or False of each node, not list nodes"
            )
        masks[name] = mask
    widths = {mask.shape[1] for mask in masks.values()} - {1}
    if len(widths) > 1:
        raise ValueError(f"the masks must have one number of splits, got {sorted(widths)}")
    masks = {
        name: np.broadcast_to(mask if widths else mask[:, 0], (rows, *widths)).astype(bool, "C")
        for name, mask in masks.items()
    }
    for (earlier, own), (later, other) in combinations(masks.items(), 2):
        if shared := np.count_nonzero(own & other):
            _log.info(f"{shared:,} nodes are left out of {earlier}_mask, as {later}_mask has them")
            own &= ~other
    return masks


def strata(labels: Sequence[Label]) -> np.ndarray:
    """Groups the labelled rows, so that each split gets some of the scarcest label's values."""
    scarcest = min(labels, key=lambda label: np.count_nonzero(label.is_known))
    is_known, values = scarcest.is_known, scarcest.values
    groups = np.where(np.any([label.is_known for label in labels], 0), 0, NO_LABEL)
    if scarcest.kind == "numbers":
        ranks = values[is_known].argsort(kind="stable").argsort()
        count = min(max(len(ranks) // (2 * _MANY), 1), _MOST_STRATA)
        groups[is_known] = 1 + ranks * count // max(len(ranks), 1)
    else:
        groups[is_known] = 1 + (values[is_known] if scarcest.kind == "classes" else 0)
    return groups


def as_columns(labels: Sequence[Label], rows: np.ndarray) -> np.ndarray:
    """Returns these rows' labels as up to 32 centred columns, on which a regression can be tried.

    Numbers become their ranks, so that no outlier counts for much. A gap becomes 0.
    """
    blocks = []
    for label in labels:
        truth = label.truth(rows)
        is_gap = np.isnan(truth)
        if label.kind == "classes":
            classes, sizes = np.unique(truth[~is_gap], return_counts=True)
            truth = truth == classes[np.argsort(-sizes, kind="stable")[:_MOST_COLUMNS]]
        elif label.kind == "numbers":
            truth = np.searchsorted(np.sort(truth[~is_gap]), truth) / max((~is_gap).sum(), 1)
        known = np.where(is_gap, 0, truth)
        blocks.append(np.where(is_gap, 0, known - known.sum(0) / np.maximum((~is_gap).sum(0), 1)))
    columns = np.hstack(blocks)
    return columns[:, np.argsort(-columns.var(0), kind="stable")[:_MOST_COLUMNS]]


def _as_table(name: str, values: Any, rows: int | None, axis: str) -> np.ndarray:
    """Returns `[rows, columns]`. A list keeps its digits, where torch would round it to float32."""
    if isinstance(values, torch.Tensor):
        values = values.to_dense().detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    table = np.asarray(values)
    if table.ndim not in (1, 2) or not table.size or rows not in (None, len(table)):
        wanted = "rows" if rows is None else rows
        raise ValueError(
            f"{name} must have shape [{wanted}] or [{wanted}, {axis}], got {list(table.shape)}"
        )
    if table.dtype.kind not in "iubf":
        raise ValueError(f"{name} must hold integers or real numbers, got {table.dtype}")
    return table.reshape(len(table), -1)


def _is_binary(values: np.ndarray) -> bool:
    """Whether all are 0, 1 or a gap. Among floats, -1 is a value."""
    is_gap = np.isnan(values) if values.dtype.kind == "f" else values < 0
    return bool(((values == 0) | (values == 1) | is_gap).all())


def _kind_of(column: np.ndarray) -> str:
    """Goes by the dtype, unless the values leave no doubt. It warns where they leave some."""
    if column.dtype.kind == "f":
        if _is_binary(column):
            return "classes"
        distinct = np.unique(column[~np.isnan(column)])
        kind, is_doubtful = (
            "numbers",
            len(distinct) <= _MANY and (distinct == distinct.round()).all(),
        )
    else:
        values = column[column != NO_LABEL]
        distinct = np.unique(values)
        if len(distinct) <= _MANY:
            return "classes"
        has_holes = distinct[-1] >= 2 * len(distinct)
        is_signed = np.count_nonzero(distinct < 0) > _MANY / 4
        is_doubtful = is_signed or len(values) < (_MANY if has_holes else 2) * len(distinct)
        # A class may have a single label and a code for its number. But most classes have several
        # members, labelled or not, and none has a negative number or one beyond the limit.
        are_lonely = has_holes and 2 * len(distinct) > len(column)
        are_no_classes = is_signed or are_lonely or distinct[-1] >= LIMITS["classes"]
        kind = "numbers" if is_doubtful and are_no_classes else "classes"
    if is_doubtful:
        _log.warning(
            f"Warning: the {len(distinct):,} different whole values in data.y, of dtype "
            f'{column.dtype}, are taken for {kind}. Pass label_kinds="numbers" or '
            'label_kinds="classes" to say which they are'
        )
    return kind


def _label(name: str, kind: str, values: np.ndarray) -> Label:
    if kind not in KINDS or (kind == "tags" and values.ndim == 1):
        raise ValueError(
            f'label_kinds takes "classes" or "numbers" for a column, or "tags" for all of data.y, '
            f"got {kind!r}"
        )
    is_float = values.dtype.kind == "f"
    if kind == "numbers":
        numbers = values.astype(float)
        if (np.abs(numbers) >= LARGEST_NUMBER).any():
            raise ValueError(
                f"data.y must be below {LARGEST_NUMBER:g} in size, or NaN for no label"
            )
        if not is_float and (values >= NO_LABEL).all():  # other negative integers make -1 a value
            numbers[values == NO_LABEL] = np.nan
        return Label(name, kind, numbers)
    if is_float:
        values = np.where(np.isnan(values), NO_LABEL, values)
        if (values != values.round()).any() or np.isinf(values).any():
            raise ValueError(f"for {kind}, data.y must hold whole numbers, or NaN for no label")
    if kind == "classes":
        return Label(name, kind, values.astype(np.int64))
    if values.max() > 1 or not (values == 0).any():
        raise ValueError(
            f"for tags, data.y must hold 1 where a tag is present and 0 where it is absent, with "
            f"{NO_LABEL} or NaN where that is unknown"
        )
    return Label(name, kind, np.where(values < 0, np.int8(NO_LABEL), values.astype(np.int8)))
