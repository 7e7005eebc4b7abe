"""Weighted counts of the short paths between nodes. Directions and edge weights play no part."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from fmgnn_fast.data import spill
from fmgnn_fast.data.topology import Topology

# For each inner node of a path, in order, what every node weighs there. A path weighs the product.
Weights = Sequence[np.ndarray]


class Paths:
    def __init__(self, topology: Topology) -> None:
        self.links = topology.either_way().astype(bool, copy=False)
        self.degrees = np.diff(self.links.indptr).astype(np.float32)

    def reach(self, steps: int) -> np.ndarray:
        """For each node, a bound on the number of nodes at the end of so many steps."""
        walks = self.degrees
        for _ in range(steps - 1):
            walks = self.links @ walks
        return np.minimum(walks, len(walks))

    def starting_at(self, sources: np.ndarray, weights: Weights) -> sparse.csr_array:
        """`[S, N]`: the sum over the paths from each source to each node."""
        return self._but_last_step(sources, weights) @ self.links

    def of_two_and_three_steps(self, sources: np.ndarray, weight: np.ndarray) -> sparse.csr_array:
        """Both sums in one product: that over two steps is real, and that over three imaginary.

        The entries are the same, and in the same order, for any positive weights.
        """
        sums = self._but_last_step(sources, [weight, weight]) @ self._stay_or_step
        sums.data.real /= weight[sums.indices]  # a node that stays is an end, and weighs nothing
        return sums

    def between(self, pairs: np.ndarray, weights: Weights) -> np.ndarray:
        """The sum over the paths from the first to the second node of each of `pairs [2, P]`."""
        order, sums = np.argsort(pairs[0], kind="stable"), np.zeros(pairs.shape[1], np.float32)
        sources, targets = pairs[:, order].astype(np.int64)
        is_new = np.diff(sources, prepend=-1) > 0
        work = is_new * self.reach(len(weights))[sources] + self.degrees[targets]
        for part in spill.split_by_work(np.arange(len(order)), work):
            distinct, rows = np.unique(sources[part], return_inverse=True)
            before, last = self._but_last_step(distinct, weights), self.links[targets[part]].tocoo()
            found = look_up(before, rows[last.row], last.col)
            sums[order[part]] = np.bincount(last.row, found, len(part))
        return sums

    def _but_last_step(self, sources: np.ndarray, weights: Weights) -> sparse.csr_array:
        rows = self.links[sources]
        for step, weight in enumerate(weights):
            rows = rows @ self.links if step else rows
            rows.data = rows.data * weight[rows.indices]
        return rows

    @cached_property
    def _stay_or_step(self) -> sparse.csr_array:
        stay = sparse.eye_array(len(self.degrees), dtype=np.complex64, format="csr")
        return stay + self.links * np.complex64(1j)


def look_up(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix[rows, columns]` by bisection. SciPy may scan a hub's whole row for each entry."""
    entries, width = matrix.sorted_indices().tocoo(), matrix.shape[1]
    keys = np.append(entries.row.astype(np.int64) * width + entries.col, matrix.shape[0] * width)
    places = np.searchsorted(keys, wanted := rows.astype(np.int64) * width + columns)
    return np.append(entries.data, 0)[places] * (keys[places] == wanted)
