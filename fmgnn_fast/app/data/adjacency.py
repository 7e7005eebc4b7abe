"""A sparse matrix over the nodes, of which each process holds the rows of its own nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import sparse

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.processes.division import ALONE, Division

_ELEMENTS_PER_ENTRY = 8  # what an entry counts for in the size of a slice


class Adjacency:
    """`matrix` has the rows of this process's nodes, and a column for every node.

    With several processes, the constructor and the methods are collective, but for those that say
    *own*. Each process may ask about other nodes.

    Attributes:
        degrees: the number of entries in each row, of all the nodes.
    """

    def __init__(self, matrix: sparse.csr_array, division: Division = ALONE) -> None:
        self.matrix, self.division = matrix, division
        self.num_nodes: int = matrix.shape[1]
        self.degrees = shares.whole(division, np.diff(matrix.indptr).astype(np.int32, copy=False))
        self.num_edges = int(self.degrees.sum(dtype=np.int64))  # an undirected one counts twice
        self.is_weighted: bool = matrix.dtype != bool

    def own_nodes(self) -> np.ndarray:
        return self.division.rows(self.num_nodes).numpy()

    def own_entries(self) -> Iterator[tuple[np.ndarray, slice]]:
        """Yields for each slice of `matrix.indices` the node whose row each entry is in."""
        nodes, offsets = self.own_nodes(), self.matrix.indptr
        work = _ELEMENTS_PER_ENTRY * self.degrees[nodes].astype(np.int64)
        for part in filter(len, spill.split_by_work(nodes, work)):
            first, last = self.division.place(part[[0, -1]])
            yield np.repeat(part, self.degrees[part]), slice(offsets[first], offsets[last + 1])

    def own_where(self, keeps: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> sparse.csr_array:
        """Returns `matrix` with only the entries for which `keeps(rows, columns)` holds."""
        kept = self.matrix.copy()
        for rows, part in self.own_entries():
            kept.data[part] *= keeps(rows, kept.indices[part])
        kept.eliminate_zeros()
        return kept

    def rows(self, nodes: np.ndarray) -> sparse.csr_array:
        return shares.matrix_rows(self.division, self.matrix, nodes)

    def times(self, table: np.ndarray) -> np.ndarray:
        """Returns `A @ table`, for a vector or a narrow table that every process holds whole."""
        return shares.whole(self.division, self.matrix @ table)

    def after(self, lefts: Sequence[sparse.csr_array]) -> list[sparse.csr_array]:
        """Returns `left @ A` for each of some matrices that differ only in their values."""
        if self.division.is_alone:
            return [left @ self.matrix for left in lefts]
        offsets = lefts[0].indptr
        used, places = np.unique(lefts[0].indices, return_inverse=True)
        rows, places = self.rows(used), places.astype(offsets.dtype)
        shape = len(offsets) - 1, len(used)
        return [sparse.csr_array((left.data, places, offsets), shape) @ rows for left in lefts]

    def values_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        def answer(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            if not len(rows):  # SciPy would give a sparse array
                return self.matrix.data[:0]
            # SciPy sets flags on its indices, which it cannot do on a view of a tensor.
            return self.matrix[self.division.place(rows), columns.copy()]

        return shares.ask(self.division, answer, rows, columns)

    def nth(self, array: np.ndarray, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns the entry at each of these places of a row, of `matrix.indices` or `data`."""

        def answer(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
            return array[self.matrix.indptr[self.division.place(rows)] + places]

        return shares.ask(self.division, answer, rows, places)

    def edges_at(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sources, targets and weights of the edges with these numbers, counted by target."""
        targets, places = in_rows(shares.offsets_of(self.degrees), entries)
        sources = self.nth(self.matrix.indices.astype(np.int32, copy=False), targets, places)
        return sources, targets, self.nth(self.matrix.data, targets, places)

    def slices(self) -> Iterator[sparse.csr_array]:
        """Yields the whole matrix in every process, a few rows at a time."""
        if self.division.is_alone:
            yield self.matrix
            return
        work = _ELEMENTS_PER_ENTRY * self.degrees.astype(np.int64)
        yield from map(self.rows, spill.split_by_work(np.arange(self.num_nodes), work))


def own_rows(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, nodes: int, division: Division
) -> sparse.csr_array:
    """Returns this process's rows of a square matrix, from each process's share of its entries."""
    if division.is_alone:
        return sparse.csr_array((values, (rows, columns)), (nodes, nodes))
    if values.dtype == bool:
        rows, columns, values = shares.dealt(division, rows, columns, values)
    else:  # repeated entries are added in a lone process's order, so that the bits are the same
        turns = division.rank + division.count * np.arange(len(rows))
        *arrived, turns = shares.dealt(division, rows, columns, values, turns)
        order = np.argsort(turns, kind="stable")
        rows, columns, values = (each[order] for each in arrived)
    rows = division.place(rows)
    return sparse.csr_array((values, (rows, columns)), (division.size(nodes), nodes))


def symmetric(matrix: sparse.csr_array, division: Division) -> sparse.csr_array:
    """Returns this process's rows of the maximum of a divided matrix and its transpose."""
    if division.is_alone:
        return matrix.maximum(matrix.T)
    nodes = matrix.shape[1]
    rows = np.repeat(division.rows(nodes).int().numpy(), np.diff(matrix.indptr))
    columns = matrix.indices.astype(np.int32, copy=False)
    return matrix.maximum(own_rows(columns, rows, matrix.data, nodes, division))


def in_rows(offsets: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row of each of these entries, and its place there."""
    rows = np.searchsorted(offsets, entries, "right") - 1
    return rows, entries - offsets[rows]
