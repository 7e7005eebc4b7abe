"""Who links to whom, at 5 to 8 bytes a directed edge, and the rows of Â that follow from it."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast import Graph, ops
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.adjacency import Adjacency, own_rows, symmetric
from fmgnn_fast.app.data.links import Links
from fmgnn_fast.app.data.shares import offsets_of
from fmgnn_fast.app.processes.division import ALONE, Division

# How Â weighs the edges into a node: as PyG's `gcn_norm`, as the mean over the node and its
# neighbours, or as the mean or the sum over the neighbours alone.
Norm = Literal["symmetric", "mean", "neighbor_mean", "sum"]


class Edges(NamedTuple):
    """Directed edges between valid nodes, with no self-loops. One of weight 0 counts as none."""

    ends: Tensor  # [2, E]: sources and targets
    weights: Tensor | None = None

    def normalized(self, nodes: int, norm: Norm, device: torch.device) -> Graph:
        """Returns the whole of Â, with the self-loops after the edges."""
        loops = torch.arange(nodes, device=device).expand(2, -1)
        sources, targets = ends = torch.cat([self.ends.to(device), loops], 1)
        weights = torch.zeros(len(sources), device=device)
        of_edges, of_loops = weights.split([self.ends.shape[1], nodes])
        of_edges.fill_(1) if self.weights is None else of_edges.copy_(self.weights)
        graph = Graph.from_edge_index(ends, nodes, weights, check_range=False)
        # On the CPU, float64 keeps the digits of a hub's sum on any back end.
        ones = weights.new_ones(nodes, dtype=torch.float64 if weights.is_cpu else torch.float32)
        of_source, of_target, loop = _scales(ops.aggregate(ones, graph).float(), norm)
        of_loops.fill_(loop)
        return graph.with_weights(of_source[sources] * weights * of_target[targets])

    def compacted(self) -> Edges:
        """Drops the edges of weight 0, except on a GPU, which would wait for their number."""
        if self.weights is None or not self.weights.is_cpu:
            return self
        return Edges(self.ends[:, self.weights > 0], self.weights[self.weights > 0])

    def degrees(self, nodes: int) -> Tensor:
        """Counts each node's incoming edges. `bincount` would wait for a GPU."""
        targets = self.ends[1]
        ones = torch.ones_like(targets) if self.weights is None else (self.weights > 0).to(targets)
        return targets.new_zeros(nodes).index_add_(0, targets, ones)


class Incoming(NamedTuple):
    """Rows of Â. Each begins with its self-loop."""

    offsets: np.ndarray  # [rows + 1]
    sources: np.ndarray
    weights: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


class Topology(Adjacency):
    """`matrix[target, source]` is a weight, or True. No diagonal: Â adds loops of weight 1."""

    def __init__(
        self, matrix: sparse.csr_array, directed: bool, division: Division = ALONE
    ) -> None:
        super().__init__(matrix, division)
        self.directed = directed
        self._either_way: Adjacency | None = None
        self._scales: dict[Norm, tuple[np.ndarray, np.ndarray, int]] = {}

    @classmethod
    def from_edges(
        cls,
        ends: np.ndarray,
        weights: np.ndarray | None,
        num_nodes: int,
        directed: bool,
        division: Division = ALONE,
    ) -> Topology:
        """Builds the matrix, from each process's share of the edges.

        Repeated edges count once, or add their weights. In an undirected graph, the heavier of an
        edge's two directions counts.
        """
        sources, targets = ends.astype(np.int32, copy=False)
        values = sources != targets if weights is None else weights * (sources != targets)
        matrix = own_rows(targets, sources, values, num_nodes, division)
        matrix.eliminate_zeros()
        return cls(matrix if directed else symmetric(matrix, division), directed, division)

    def with_matrix(self, matrix: sparse.csr_array) -> Topology:
        """Returns another graph on the same nodes, from this process's rows of its matrix."""
        return Topology(matrix, self.directed, self.division)

    def either_way(self) -> Adjacency:
        if not self.directed:
            return self
        if self._either_way is None:
            self._either_way = Adjacency(symmetric(self.matrix, self.division), self.division)
        return self._either_way

    def edges(self) -> Edges:
        """Returns all the edges of a graph that is not divided."""
        targets = np.repeat(np.arange(self.num_nodes), self.degrees)
        weights = torch.from_numpy(self.matrix.data).float() if self.is_weighted else None
        return Edges(torch.from_numpy(np.stack([self.matrix.indices, targets])), weights)

    def edges_between(self, links: Tensor) -> Edges:
        """Returns the edges of these linked pairs: all in one direction, then all in the other."""
        ends = torch.cat([links, links.flip(0)], 1).long()
        if not (self.is_weighted or self.directed) or not ends.numel():
            return Edges(ends)
        sources, targets = ends.cpu().numpy()
        weights = torch.from_numpy(self.values_at(targets, sources))
        return Edges(ends, weights.to(ends.device, torch.float32))

    def links(self) -> Links:
        return Links(self.either_way())

    def are_linked(self, pairs: np.ndarray) -> np.ndarray:
        first, second = pairs
        is_linked = self.values_at(first, second) != 0
        return is_linked | (self.values_at(second, first) != 0) if self.directed else is_linked

    def without(self, pairs: np.ndarray) -> Topology:
        """The graph with no edge, in either direction, between these pairs, which all give."""
        return self.without_shares(pairs[:, self.division.own])

    def without_shares(self, pairs: np.ndarray) -> Topology:
        """As `without`, for pairs of which each process gives some."""
        mask = Topology.from_edges(pairs, None, self.num_nodes, False, self.division)
        return self.with_matrix(self.matrix - self.matrix.multiply(mask.matrix))

    def incoming(
        self,
        nodes: np.ndarray,
        norm: Norm,
        most: int | None = None,
        salt: int = 0,
        are_own: bool = False,
    ) -> Incoming:
        """These nodes' rows of Â, or an unbiased sample of `most` edges from each.

        With `are_own`, every process gives only its own nodes, and no edge has to travel.
        """
        if norm not in self._scales:
            sums = self.times(np.ones(self.num_nodes)) if self.is_weighted else self.degrees
            self._scales[norm] = _scales(sums.astype(np.float32), norm)
        of_source, of_target, loop = self._scales[norm]
        sample = partial(self.own_sample, most=most, salt=salt)
        asked = ALONE if are_own else self.division
        counts, sources, *values = shares.ask_ragged(asked, sample, nodes)
        sources, offsets, scale = sources.astype(np.int64), offsets_of(counts), of_target[nodes]
        factors = scale * (self.degrees[nodes] / np.maximum(counts, 1)).astype(np.float32)
        weights = np.repeat(factors, counts)
        weights = (weights * values[0] if values else weights) * of_source[sources]
        return Incoming(
            offsets + np.arange(len(offsets)),
            np.insert(sources, offsets[:-1], nodes),
            np.insert(weights, offsets[:-1], scale * loop * of_source[nodes]),
        )

    def own_sample(self, nodes: np.ndarray, most: int | None, salt: int = 0) -> shares.Ragged:
        """For some of this process's nodes: how many edges are taken, their sources and weights.

        A node's sample is evenly spaced along its edges, from a start that depends on the node and
        the salt alone. It is thus the same in any batch, and with any number of processes.
        """
        degrees = self.degrees[nodes].astype(np.int64)
        firsts = self.matrix.indptr[self.division.place(nodes)]
        counts = degrees.clip(0, most)
        if most is None:
            entries = shares.ranges(firsts, counts)
        else:
            rows = np.repeat(np.arange(len(nodes)), counts)
            places = np.arange(len(rows)) - offsets_of(counts)[rows]
            shifts = hashed(nodes, salt) % np.maximum(degrees, 1)
            entries = firsts[rows] + (places * degrees[rows] + shifts[rows]) // counts[rows]
        sources = self.matrix.indices[entries].astype(np.int32, copy=False)
        return [counts, sources, *([self.matrix.data[entries]] if self.is_weighted else [])]


def _scales(sums: Any, norm: Norm) -> tuple[Any, Any, int]:
    """`Â = diag(of_target) (A + loop I) diag(of_source)`, from the sums of A's rows."""
    loop = int(norm in ("symmetric", "mean"))
    totals = sums + loop
    if norm == "sum":
        return totals**0, totals**0, loop
    if norm == "symmetric":
        root = totals**-0.5
        return root, root, loop
    return totals**0, 1 / (totals + (totals == 0)), loop


def hashed(nodes: np.ndarray, salt: int) -> np.ndarray:
    """63 bits of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = (nodes.astype(np.uint64) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)
