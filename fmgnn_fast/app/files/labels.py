"""From a column of labels to classes."""

import re
import shlex
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files.layout import Layout
from fmgnn_fast.app.files.names import MISSING, NO_LABEL, category, excerpt
from fmgnn_fast.app.files.tables import is_number

_MEANS_NO_LABEL = {*MISSING, "unknown", "unlabeled", "unlabelled"}
_ALSO_NAMES = {"na", "none", "-", "unknown"}  # classes, if empty cells already say "no label"
_MANY = 20


def read_labels(cells: pa.ChunkedArray, layout: Layout, where: str) -> tuple[np.ndarray, list[str]]:
    """Each row's class, and the classes' names. A class is named by its commonest spelling."""
    found = pc.value_counts(cells.drop_null()).to_pylist()
    counts = {each["values"]: each["counts"] for each in found}
    key, unlabeled = str if layout.exact_labels else category, {*map(category, layout.unlabeled)}
    texts = sorted(
        (t for t in counts if category(t) not in unlabeled), key=lambda t: (counts[t], t)
    )
    labels = sorted({key(text): text for text in texts}.values())
    classes = {key(label): number for number, label in enumerate(labels)}
    places = pc.index_in(cells, pa.array(texts, pa.string())).fill_null(len(texts))
    y = np.array([*(classes[key(text)] for text in texts), NO_LABEL], np.int64)[places.to_numpy()]
    if not layout.exact_labels and (doubt := _doubt(labels, y)):
        raise ValueError(
            f"in {where}, {doubt}. To take each label for a class, pass --exact-labels"
        )
    return y, labels


def _doubt(labels: list[str], y: np.ndarray) -> str | None:
    """Returns a reason to doubt that each label is a class, if there is one."""
    keys, sizes = [*map(category, labels)], np.bincount(y[y >= 0])
    numbers = [key for key in keys if is_number(key)]
    if 2 * len(numbers) > len(keys) and _look_continuous(numbers, sizes.sum()):
        return (
            f"the {len(labels):,} labels look like a continuous number. To predict a range, group "
            "them into a few bins"
        )
    negative = [number for number in numbers if number.startswith("-")]
    markers = _MEANS_NO_LABEL.union(negative if len(negative) == 1 else ())
    if sizes.sum() < len(y):
        markers -= _ALSO_NAMES | ({"-1"} if {*keys} == {"-1", "0", "1"} else set())
    # Of two labels, as -1 and 1, both are classes, or there would be nothing to tell apart.
    for label, key, size in zip(labels, keys, sizes, strict=True):
        if key in markers and len(keys) > 2:
            return (
                f"the label {excerpt(label)}, in {size:,} of {len(y):,} rows, may mean that a node "
                f"has no label. If so, pass --unlabeled={shlex.quote(label)}"
            )
    parts = [{tag.strip(" []{}'\"") for tag in re.split("[,;|]", key)} for key in keys]
    uses = Counter(tag for tags in parts for tag in tags)
    for label, tags in zip(labels, parts, strict=True):
        if sum(uses[tag] > 1 for tag in tags) > 1:
            return (
                f"labels such as {excerpt(label)} look like several tags, and a node has one class"
            )
    return None


def _look_continuous(numbers: list[str], count: int) -> bool:
    """Whether these are several fractions, or many rare integers that do not count from 0 or 1."""
    if not all(re.fullmatch(r"-?\d+([.,]0+)?", number) for number in numbers):
        return len(numbers) > _MANY / 4
    is_counting = {*numbers} <= {*map(str, range(len(numbers) + 1))} and count >= 5 * len(numbers)
    return len(numbers) > max(_MANY, count**0.5) and not is_counting
