"""How the processes read a graph's arrays, of which each holds a share.

A function that takes a division is collective. In a lone process it only hands its arguments on.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast.app.files import heap, spill
from fmgnn_fast.app.files.matrices import take_rows, to_matrix, to_tensor
from fmgnn_fast.app.processes import collectives, ranks
from fmgnn_fast.app.processes.division import Division

T = TypeVar("T")
Array = TypeVar("Array", np.ndarray, Tensor)
# Rows of several lengths: the length of each, and then flat arrays of all their entries.
Ragged = Sequence[np.ndarray]

_MOST_THINNING = 4


def once(division: Division, make: Callable[[], T]) -> T:
    """Returns what `make` gives in all of a run's processes, if it reads a graph of this division.

    They read a divided graph together. Of a whole one, the first spares the others the work.
    """
    return ranks.from_first(make) if division.is_alone else make()


def total(division: Division, values: Any, op: str = "sum") -> Any:
    """Returns the `sum`, `min` or `max` over the processes of a number or an array."""
    if division.is_alone:
        return values
    return division.total(torch.from_numpy(np.array(values)), op).numpy()[()]


def anywhere(division: Division, flags: Any) -> Any:
    """Returns whether any process has set the flag, or each of an array of flags."""
    return total(division, np.asarray(flags).view(np.uint8), "max").view(bool)


def whole(division: Division, share: Array) -> Array:
    """Returns the table of which each process gives its share."""
    if division.is_alone:
        return share
    if isinstance(share, np.ndarray):
        return whole(division, torch.from_numpy(share)).numpy()
    by_rank = division.joined(share)
    table, first = torch.empty_like(by_rank), 0
    for rank in range(division.count):
        rows = table[rank :: division.count]
        rows.copy_(by_rank[first : (first := first + len(rows))])
    return table


def in_step(division: Division, parts: list[np.ndarray]) -> list[np.ndarray]:
    """Adds empty parts, so that all processes take as many turns in a loop of collectives."""
    return parts + [parts[0][:0]] * (int(total(division, len(parts), "max")) - len(parts))


def thinning(division: Division) -> int:
    """Returns how many times smaller a process's slices are than a lone one's.

    Together they take the same room, down to a size at which a message's latency would count.
    """
    return min(division.count, _MOST_THINNING)


def even_slices(division: Division, items: np.ndarray, width: int) -> list[np.ndarray]:
    """Cuts this process's items into slices of rows of this width, as many in each process."""
    rows = spill.rows_per_slice(width * thinning(division))
    return in_step(division, np.split(items, range(rows, len(items), rows)))


def dealt(division: Division, nodes: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """Sends each entry to the owner of its node. Returns the nodes and columns that arrive."""
    if division.is_alone:
        return [nodes, *columns]
    step, arrived = spill.rows_per_slice(8), []
    for first in range(0, int(total(division, len(nodes), "max")) or 1, step):
        parts = [torch.from_numpy(each[first : first + step]) for each in (nodes, *columns)]
        route = division.route(division.owner(parts[0]))
        arrived.append([route.send(part).numpy() for part in parts])
    return [np.concatenate(parts) for parts in zip(*arrived, strict=True)]


def ask(
    division: Division, answer: Callable[..., np.ndarray], nodes: np.ndarray, *columns: np.ndarray
) -> np.ndarray:
    """Returns `answer(nodes, *columns)`, of which each node's owner works out its entries."""
    if division.is_alone:
        return answer(nodes, *columns)
    route = division.route(torch.from_numpy(division.owner(nodes)))
    asked = (route.send(torch.from_numpy(each).long()).numpy() for each in (nodes, *columns))
    return route.reply(torch.from_numpy(answer(*asked))).numpy()


def ask_ragged(
    division: Division, answer: Callable[[np.ndarray], Ragged], nodes: np.ndarray
) -> Ragged:
    """As `ask`, for an answer whose length differs from node to node."""
    if division.is_alone:
        return answer(nodes)
    heap.trim_if_grown()
    owners = division.owner(nodes)
    route = division.route(torch.from_numpy(owners))
    lengths, *arrays = answer(route.send(torch.from_numpy(nodes).int()).long().numpy())
    ends = offsets_of(lengths)[np.cumsum([0, *route.arrivals])].tolist()
    counts = [end - first for first, end in pairwise(ends)]
    lengths = route.reply(torch.from_numpy(lengths).int()).long().numpy()
    # The entries arrive by owner.
    order, firsts = np.argsort(owners, kind="stable"), np.empty_like(lengths)
    firsts[order] = np.cumsum(lengths[order]) - lengths[order]
    entries = ranges(firsts, lengths)
    arrived = (division.exchange(torch.from_numpy(each), counts)[0].numpy() for each in arrays)
    return [lengths, *(each[entries] for each in arrived)]


def matrix_rows(division: Division, share: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """Returns these rows of a divided sparse matrix."""
    if division.is_alone:
        return share[rows]

    def answer(asked: np.ndarray) -> Ragged:
        return _as_ragged(share[division.place(asked)])

    return _as_matrix(ask_ragged(division, answer, rows), share.shape[1])


def made_together(
    division: Division, make: Callable[[np.ndarray], sparse.csr_array], items: np.ndarray
) -> sparse.csr_array:
    """Returns `make(items)`, a sparse row for each, of which each process makes some."""
    own = make(np.array_split(items, division.count)[division.rank])
    if division.is_alone:
        return own
    joined = [division.joined(torch.from_numpy(each)).numpy() for each in _as_ragged(own)]
    return _as_matrix(joined, own.shape[1])


def _as_ragged(matrix: sparse.csr_array) -> Ragged:
    lengths, columns = np.diff(matrix.indptr), matrix.indices
    return lengths.astype(np.int32), columns.astype(np.int32, copy=False), matrix.data


def _as_matrix(rows: Ragged, width: int) -> sparse.csr_array:
    lengths, columns, values = rows
    offsets = offsets_of(lengths)
    offsets = offsets.astype(np.int32) if offsets[-1] < 2**31 else offsets
    return sparse.csr_array((values, columns, offsets), (len(lengths), width))


def table_rows(division: Division, share: Tensor, rows: np.ndarray) -> Tensor:
    """Returns these rows of a divided table, which is dense or CSR."""
    if division.is_alone:
        return take_rows(share, rows) if share.is_cpu else share[rows]
    if share.is_sparse_csr:
        return to_tensor(matrix_rows(division, to_matrix(share), rows))
    table, places = holding(division, share, rows)
    return table.index_select(0, places.to(table.device))


def table_slices(division: Division, share: Tensor, rows: int) -> Iterator[Tensor]:
    """Yields the whole of a divided table in every process, a few rows at a time."""
    step = spill.rows_per_slice(share.shape[1] * thinning(division))
    for first in range(0, rows, step):
        yield table_rows(division, share, np.arange(first, min(first + step, rows)))


def holding(division: Division, share: Tensor, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns a table that holds these rows, which may repeat, and the place of each in it."""
    if division.is_alone:
        return share, torch.from_numpy(rows)
    # One plain sort puts the rows in the order of their owners, with repeats side by side.
    flat, span = rows.reshape(-1).astype(np.int64), 2**31 // division.count + 1
    keys = np.sort(
        (division.owner(flat) * span + division.place(flat)) << 31 | np.arange(len(flat))
    )
    is_first, places = np.diff(keys >> 31, prepend=-1) > 0, np.empty_like(flat)
    places[keys & (2**31 - 1)] = np.cumsum(is_first) - 1
    owners, wanted = np.divmod(keys[is_first] >> 31, span)
    counts = np.bincount(owners, minlength=division.count).tolist()
    asked, arrivals = division.exchange(torch.from_numpy(wanted).int(), counts)
    asked = asked.to(share.device)
    found = share.index_select(0, asked) if share.is_contiguous() else share[asked]
    table = collectives.all_to_all(found, arrivals, counts)
    return table, torch.from_numpy(places.reshape(rows.shape))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the ranges of these lengths from these numbers on, one after the other."""
    shifts = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
    return np.arange(len(shifts)) + shifts
