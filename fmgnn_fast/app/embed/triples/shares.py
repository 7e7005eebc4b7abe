"""Triples that the processes divide. A *share* is `[3, T]`, and each function is collective.

The triples of a part stand in one sorted order, and are dealt out as the rows of any divided table.
So nothing that follows from their positions depends on the number of processes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.processes.sliced import Sliced

_SAMPLE = 1024  # of each process's triples, to find ranges that hold about equally many


def total(values: np.ndarray | np.integer | int, division: Division, op: str = "sum") -> np.ndarray:
    """Returns the `sum` or `max` over the processes. It may overwrite an array."""
    return division.total(torch.as_tensor(values), op).numpy()


def count(share: np.ndarray, division: Division) -> int:
    return int(total(share.shape[1], division))


def occurrences(cells: np.ndarray, names: int, division: Division) -> np.ndarray:
    """Returns how often each number below `names` stands in these cells of all the shares."""
    return total(np.bincount(cells.ravel(), minlength=names), division)


def sent(columns: np.ndarray, owners: np.ndarray, division: Division) -> np.ndarray:
    """Sends each column to its owner, and returns those that arrive."""
    if division.is_alone:
        return columns
    route = division.route(torch.from_numpy(owners))
    return np.stack([route.send(torch.from_numpy(row)).numpy() for row in columns])


def at(share: np.ndarray, positions: np.ndarray, division: Division) -> np.ndarray:
    """Returns the triples at these positions of the whole part."""
    return division.fetch(torch.from_numpy(share).T, torch.from_numpy(positions)).numpy().T


def without(share: np.ndarray, positions: np.ndarray, division: Division) -> np.ndarray:
    """Returns the share of a part from which the triples at these sorted positions are gone."""
    own = division.rows(count(share, division)).numpy()
    is_kept = ~np.isin(own, positions)
    return _dealt(share[:, is_kept], (own - np.searchsorted(positions, own))[is_kept], division)


def distinct(triples: np.ndarray, earlier: Sequence[np.ndarray], division: Division) -> np.ndarray:
    """Returns the share of the distinct triples that no earlier part has, whatever their order was.

    Each process sorts a range of the triples, by tail, relation and head.
    """
    if not division.is_alone:
        *earlier, triples = _in_ranges([*earlier, triples], division)
    joined = np.hstack([*earlier, triples])
    order = np.lexsort(joined)  # it is stable, so the earliest of equal triples comes first
    is_first = np.diff(joined[:, order], prepend=-1).any(0)
    found = joined[:, order[is_first & (order >= joined.shape[1] - triples.shape[1])]]
    del joined, order, earlier, triples
    before = int(division.joined(torch.tensor([found.shape[1]]))[: division.rank].sum())
    return _dealt(found, before + np.arange(found.shape[1]), division)


def sliced(parts: Sequence[np.ndarray], division: Division, dtype: torch.dtype) -> Sliced:
    """Returns the whole parts side by side, `[3, T]`."""

    def slices() -> Iterator[Tensor]:
        for cells in (share[row] for row in range(3) for share in parts):
            row = division.sliced(torch.from_numpy(cells).to(dtype))
            yield from row.slices if isinstance(row, Sliced) else [row]

    return Sliced((3, sum(count(share, division) for share in parts)), dtype, slices())


def digest(share: np.ndarray, division: Division) -> str:
    """Returns the checksum of the whole part."""
    found = id_arrays.digest(x.numpy() for x in sliced([share], division, torch.long).slices)
    return division.from_first(lambda: found)


def _dealt(triples: np.ndarray, positions: np.ndarray, division: Division) -> np.ndarray:
    """Returns this process's share, given the positions of the triples that it happens to hold."""
    if division.is_alone:
        return triples
    arrived = sent(np.vstack([triples, positions]), division.owner(positions), division)
    return arrived[:3, np.argsort(arrived[3], kind="stable")]


def _in_ranges(parts: Sequence[np.ndarray], division: Division) -> list[np.ndarray]:
    """Sends the triples of the p-th range of the sorted order to process p."""
    ends = total(np.max([share.max(1, initial=0) for share in parts], 0), division, "max") + 1

    def keys(triples: np.ndarray) -> np.ndarray:
        """They rise with the sorted order, though rounding may give neighbours the same."""
        heads, relations, tails = triples
        return tails * ends[1] + relations + heads / ends[0]

    stride = 1 + sum(count(share, division) for share in parts) // (_SAMPLE * division.count)
    own = np.concatenate([[0.0], *(keys(share[:, ::stride]) for share in parts)])
    sample = np.sort(division.joined(torch.from_numpy(own)).numpy())
    bounds = sample[len(sample) * np.arange(1, division.count) // division.count]
    return [sent(share, np.searchsorted(bounds, keys(share)), division) for share in parts]
