"""Weighted counts of the short paths between nodes. Directions and edge weights play no part."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.adjacency import Adjacency
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import spill

# For each inner node of a path, in order, what every node weighs there. A path weighs the product.
Weights = Sequence[np.ndarray]

_HUB = 32  # a hub's degree exceeds the usual one this many times
_FAR_SEARCH = 4  # a search among all links costs this many within a slice, which is in cache


class Paths:
    """A path may begin or end at a `barred` node, but does not pass through one.

    In a divided graph, all processes make the same calls. They share out the work and fetch the
    rows that it needs. All get the whole result, except from `of_two_and_three_steps`.
    """

    def __init__(self, topology: Topology, barred: np.ndarray | None = None) -> None:
        self._division, self.links = topology.division, topology.either_way()
        if self.links.is_weighted:
            self.links = Adjacency(self.links.matrix.astype(bool), self._division)
        self.degrees = self.links.degrees.astype(np.float32)
        self.is_open = np.ones(topology.num_nodes, bool) if barred is None else ~barred

    @classmethod
    def around_hubs(cls, data: Dataset) -> "Paths":
        """A hub joins all of its neighbours to each other, and so says little of any two."""
        sides = np.split(data.topology.either_way().degrees, [data.users or 0])
        return cls(data.topology, np.concatenate([_are_hubs(side) for side in sides if len(side)]))

    def reach(self, steps: int) -> np.ndarray:
        """For each node, a bound on the number of nodes at the end of so many steps."""
        walks = self.degrees
        for _ in range(steps - 1):
            walks = self.links.times(walks * self.is_open)
        return np.minimum(walks, len(walks))

    def starting_at(self, sources: np.ndarray, weights: Weights) -> sparse.csr_array:
        """`[S, N]`: the sum over the paths from each source to each node."""

        def sums(some: np.ndarray) -> sparse.csr_array:
            return self._onward.after(self._but_last_step(some, [weights], self._onward))[0]

        return shares.made_together(self._division, sums, sources)

    def to_all(self, sources: np.ndarray, weights: Weights) -> np.ndarray:
        """Returns `starting_at` as a dense array, which costs less if the sources reach far."""
        sums, division = self.links.rows(sources).T.toarray("C"), self._division
        for weight in weights:
            own = np.flatnonzero(sums[division.own].any(1))
            weighted = weight[division.own][own, None] * sums[division.own][own]
            sums = shares.total(division, self._onward.matrix[own].T @ weighted)
        return sums.T

    def of_two_and_three_steps(
        self, slices: Iterable[np.ndarray], weights: np.ndarray
    ) -> Iterator[list[sparse.csr_array]]:
        """Sums the paths of two steps as the real part, and of three as the imaginary part.

        For each slice of sources, each of the positive `weights [W, N]` gives a matrix. All have
        the same entries, in the same order. Each process gives sources of its own choice.
        """
        stay_or_step, twice = self._stay_or_step(), [[each, each] for each in weights]
        for sources in slices:
            found = stay_or_step.after(self._but_last_step(sources, twice, self._onward))
            for sums, weight in zip(found, weights, strict=True):
                sums.data.real /= weight[sums.indices]  # a node that stays is an end, of no weight
            yield found

    def between(self, pairs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`[P, W]`: sums over the paths of two or three steps between the nodes of `pairs [2, P]`.

        Each of the `weights [W, steps - 1, N]` gives a column, and must be positive. A path of
        three steps is followed from the end at which its middle step climbs in degree, as triangles
        are counted (Chiba and Nishizeki 1985). So no search fans out from a hub.
        """
        weights = weights if self.is_open.all() else weights * self.is_open
        sums = self._climbing(pairs, weights)
        if weights.shape[1] > 1:
            sums += self._climbing(pairs[::-1], weights[:, ::-1])
        return sums

    def _climbing(self, pairs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """As `between`, for the paths from the first node whose middle step, if any, climbs."""
        order = np.argsort(pairs[0], kind="stable")
        sources, targets = pairs[:, order].astype(np.int64)
        middle = self._upward if weights.shape[1] > 1 else None
        sizes = self.degrees if middle is None else self._climbs
        searches = np.minimum(_FAR_SEARCH * sizes[sources], self.degrees[targets])
        work = (np.diff(sources, prepend=-1) > 0) * len(weights) * sizes[sources] + searches
        sums = np.zeros((len(order), len(weights)), np.float32)
        division = self._division
        parts = spill.split_by_work(np.arange(len(order)), work * shares.thinning(division))
        for part in shares.in_step(division, parts[division.own] or [parts[0][:0]]):
            distinct, rows = np.unique(sources[part], return_inverse=True)
            before = self._but_last_step(distinct, [*weights], middle)
            owners, entries = self._last_steps(before[0], rows, targets[part])
            found = [np.bincount(owners, each.data[entries], len(part)) for each in before]
            sums[order[part]] = np.stack(found, 1)
        return shares.total(division, sums)

    def _last_steps(
        self, before: sparse.csr_array, rows: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each link between a target and an entry of its row: which target, and which entry.

        Of a row and its target's neighbours, the shorter is looked up in the longer.
        """
        total = len(self.degrees)
        is_hub = self.degrees[targets] > _FAR_SEARCH * np.diff(before.indptr)[rows]
        usual, hubs = np.flatnonzero(~is_hub), np.flatnonzero(is_hub)
        around = self.links.rows(targets[usual])
        of_usual = np.repeat(usual, np.diff(around.indptr))
        order = np.argsort(keys := _keys(before))
        at, is_there = _find(keys[order], rows[of_usual] * total + around.indices)
        counts = np.diff(before.indptr)[rows[hubs]]
        of_hubs, entries = np.repeat(hubs, counts), shares.ranges(before.indptr[rows[hubs]], counts)
        ends = targets[of_hubs], before.indices[entries]
        is_link = shares.ask(self._division, self._are_own_links, *ends)
        owners = np.append(of_usual[is_there], of_hubs[is_link])
        return owners, np.append(order[at[is_there]], entries[is_link])

    def _are_own_links(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        wanted = self._division.place(first) * len(self.degrees) + second
        return _find(self._link_keys if len(wanted) else wanted, wanted)[1]

    def _but_last_step(
        self, sources: np.ndarray, weights: Sequence[Weights], middle: Adjacency | None
    ) -> list[sparse.csr_array]:
        """Sums the paths from the sources up to their last inner node, whose weight is included.

        Each of the weights gives a matrix, from rows that are fetched once for all.
        """
        first = self.links.rows(sources)
        found = [first.copy() for _ in weights]
        for step, of_step in enumerate(zip(*weights, strict=True)):
            found = middle.after(found) if step and middle else found
            for rows, weight in zip(found, of_step, strict=True):
                rows.data = rows.data * weight[rows.indices]
        return found

    @cached_property
    def _onward(self) -> Adjacency:
        """The links by which a path can go on."""
        if self.is_open.all():
            return self.links
        return Adjacency(self.links.own_where(lambda rows, _: self.is_open[rows]), self._division)

    @cached_property
    def _upward(self) -> Adjacency:
        """Each link once, toward its end of higher degree. No row has over √(2 · links) entries."""
        ranks = np.argsort(np.argsort(self.degrees, kind="stable")).astype(np.int32)
        upward = self.links.own_where(lambda rows, columns: ranks[rows] < ranks[columns])
        return Adjacency(upward, self._division)

    @cached_property
    def _climbs(self) -> np.ndarray:
        """For each node, how many of its walks of two steps climb in the second."""
        return self.links.times(self._upward.degrees.astype(np.float32))

    @cached_property
    def _link_keys(self) -> np.ndarray:
        return _keys(self.links.matrix.sorted_indices())

    def _stay_or_step(self) -> Adjacency:
        """It has 12 bytes for each end of a link, and so is not kept."""
        stay = sparse.eye_array(len(self.degrees), dtype=np.int8, format="csr")
        both = 2 * stay[self._division.own] + self._onward.matrix  # a byte for each entry
        both.data = np.where(both.data == 2, np.complex64(1), np.complex64(1j))
        return Adjacency(both, self._division)


def look_up(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix[rows, columns]` by bisection. SciPy may scan a hub's whole row for each entry."""
    matrix = matrix.sorted_indices()
    places, is_there = _find(_keys(matrix), rows.astype(np.int64) * matrix.shape[1] + columns)
    return np.append(matrix.data, 0)[places] * is_there


def _are_hubs(degrees: np.ndarray) -> np.ndarray:
    """The nodes above a wide gap in the degrees, which are at most √N.

    The usual degree is the mean at the end of a link, among the nodes below the gap. It grows along
    a heavy tail, so the popular nodes of most graphs are no hubs.
    """
    ascending = np.sort(degrees).astype(float)
    usual = np.maximum(np.cumsum(ascending**2) / np.maximum(np.cumsum(ascending), 1), 1)
    is_gap = np.append(ascending[1:] > _HUB * usual[:-1], True)
    first = max(len(degrees) - math.isqrt(len(degrees)) - 1, 0)
    return degrees > ascending[first + is_gap[first:].argmax()]


def _keys(matrix: sparse.csr_array) -> np.ndarray:
    """`row · width + column` for each entry."""
    starts = np.arange(matrix.shape[0], dtype=np.int64) * matrix.shape[1]
    return np.repeat(starts, np.diff(matrix.indptr)) + matrix.indices


def _find(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each wanted key belongs among the ascending keys, and whether it is there."""
    places = np.searchsorted(keys, wanted)
    return places, keys.take(places, mode="clip") == wanted if len(keys) else wanted < 0
