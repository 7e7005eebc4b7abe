"""The embedding that a run starts from: reading it, and finding its names in the grown graph."""

import logging
import os
from pathlib import Path
from typing import Any, Generic, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.names import excerpt
from fmgnn_fast.app.files.spelling import check_spelling
from fmgnn_fast.app.runs import result
from fmgnn_fast.app.runs.result import R, Result
from fmgnn_fast.app.runs.run import Run

_log = logging.getLogger("fmgnn_fast")


class Start(Generic[R]):
    """The arguments `start` and `move_old` of `embed`. `old` is the earlier result."""

    def __init__(self, kind: type[R], start: Any, move_old: bool, out: Any) -> None:
        self.move_old, self.is_replaced = bool(move_old), False
        if isinstance(start, str | os.PathLike):
            self.old = result.load(kind, start, torch.device("cpu"))
            self.is_replaced = out is not None and Path(out).exists() and Path(out).samefile(start)
        elif isinstance(start, Result):
            result.check_kind("start", start.kind, kind)
            self.old = cast(R, start)
        else:
            raise TypeError(f"start must be a folder or a result of embed, got {excerpt(start)}")
        self.scores: dict[str, Any] = vars(self.old)["scores"]

    def space(self, space: str, dim: int | None) -> str:
        """Returns the old space, which these settings must not contradict."""
        own = Space.parse(self.scores["space"])
        if space != "auto" and Space.parse(str(space)) != own:
            raise ValueError(f"start lies in {own}, which is kept: leave out the space {space}")
        if dim not in (None, own.dim):
            raise ValueError(f"start lies in {own}, which is kept: leave out dim {dim}")
        return str(own)

    def preserve(self, preserve: Any) -> Any:
        """Returns what the old embedding preserves, which is None for triples."""
        own = self.scores.get("preserve")
        if own and preserve not in (None, own):
            raise ValueError(
                f"start was made with preserve {own}, and cannot go on with {preserve}"
            )
        return own or preserve

    def check_gone(self, is_gone: np.ndarray, noun: str) -> None:
        """Nodes that the graph no longer has are left out, so their points must stay elsewhere."""
        gone, total = is_gone.sum(), len(is_gone)
        if gone and self.is_replaced:
            raise ValueError(
                f"{gone:,} of the {total:,} {noun} of start are gone, and replacing it would lose "
                "their points: give another folder as out"
            )
        if 2 * gone > total:
            _log.warning(
                f"Warning: {gone:,} of the {total:,} {noun} of start are gone, and are left out. "
                "To keep them, give the whole graph, and not only what is new."
            )


def open_start(kind: type[R], start: Any, move_old: bool, out: Any) -> Start[R] | None:
    if start is None and move_old:
        raise ValueError("there are no old points to move without a start")
    return None if start is None else Start(kind, start, move_old, out)


def described(run: Run[R], description: dict[str, Any], start: Start[R] | None) -> dict[str, Any]:
    """Adds the start to a run's description, so that the run is resumed from no other."""
    if start is None:
        return description | {"start": None}
    description = description | {"move_old": start.move_old}
    # A run that has replaced its own start is finished, although that start is gone.
    earlier = (start.old.description or {}).get("start")
    if start.is_replaced and earlier and run.began_as(description | {"start": earlier}):
        return description | {"start": earlier}
    tensors = result.pack(start.old)[1]
    arrays = (_widened(cast(torch.Tensor, tensors[name])).ravel() for name in sorted(tensors))
    return description | {"start": id_arrays.digest(arrays)}


class Matching:
    """Finds each name of the grown graph among the old names.

    Attributes:
        rows: `[N]`, each name's old row, or -1.
        places: `[old N]`, each old name's number in the grown graph, or -1 if it is gone.
        order: `[N]`, the rows of the result. Old names come first, in their old order, but the
            numbers from 0 to N - 1 remain their own rows.
    """

    def __init__(self, old: pa.LargeStringArray, grown: pa.LargeStringArray, noun: str) -> None:
        self.rows, self.places = (
            pc.index_in(names, among).fill_null(-1).to_numpy().astype(np.int64)
            for names, among in ((grown, old), (old, grown))
        )
        self.gone = int((self.places < 0).sum())
        check_spelling(old.filter(self.places < 0), grown.filter(self.rows < 0), noun)
        self.order = np.append(self.places[self.places >= 0], np.flatnonzero(self.rows < 0))
        if grown.equals(id_arrays.numbers(len(grown))):
            self.order = np.arange(len(grown))

    def carried(self, table: torch.Tensor) -> torch.Tensor:
        """Brings an old table into the grown graph's order. A new name gets a row of zeros."""
        carried = table.cpu()[self.rows]
        carried[self.rows < 0] = 0
        return carried


def check_shared(is_placed: np.ndarray, old: pa.Array, grown: pa.Array, noun: str) -> None:
    if not is_placed.any():
        ours, theirs = (excerpt(names[:3].to_pylist()) for names in (grown, old))
        raise ValueError(
            f"start has a point for none of these {noun}: they have ids such as {ours}, and it "
            f"has {theirs}"
        )


def are_among(columns: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Says of each edge or triple, a column of numbers, whether `others` has it too."""
    joined = np.hstack([others, columns])
    order = np.lexsort(joined)  # it is stable, so of equal columns those of `others` come first
    is_first = np.diff(joined[:, order], prepend=-2).any(0)
    found = np.empty(len(order), bool)
    found[order] = (order[is_first] < others.shape[1])[np.cumsum(is_first) - 1]
    return found[others.shape[1] :]


def typical(values: np.ndarray, sizes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each `wanted` size, the median of the values whose own sizes are about as large."""
    octaves = np.log2(sizes).round()
    present = np.unique(octaves)
    medians = [np.median(values[octaves == octave]) for octave in present]
    return np.interp(np.log2(wanted), present, medians)


def _widened(tensor: torch.Tensor) -> np.ndarray:
    """A result has narrower indices before it is saved than after, and must have one checksum."""
    return (tensor.long() if tensor.dtype == torch.int32 else tensor).cpu().numpy()
