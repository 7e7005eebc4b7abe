"""Who links to whom, at 5 to 8 bytes a directed edge, and the rows of Â that follow from it."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast import Graph, ops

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


class Topology:
    """`matrix[target, source]` is a weight, or True. No diagonal: Â adds loops of weight 1."""

    def __init__(self, matrix: sparse.csr_array, directed: bool) -> None:
        self.matrix, self.directed = matrix, directed
        self.num_nodes: int = matrix.shape[0]
        self.degrees = np.diff(matrix.indptr)
        self.num_edges: int = matrix.nnz  # an undirected one counts twice
        self.is_weighted: bool = matrix.dtype != bool
        self._either_way = None if directed else matrix
        self._scales: dict[Norm, tuple[np.ndarray, np.ndarray, int]] = {}

    @classmethod
    def from_edges(
        cls, ends: np.ndarray, weights: np.ndarray | None, num_nodes: int, directed: bool
    ) -> Topology:
        """Builds the matrix. Repeated edges count once, or add their weights.

        In an undirected graph, the heavier of an edge's two directions counts.
        """
        sources, targets = ends.astype(np.int32, copy=False)
        values = sources != targets if weights is None else weights * (sources != targets)
        matrix = sparse.csr_array((values, (targets, sources)), shape=(num_nodes, num_nodes))
        matrix.eliminate_zeros()
        return cls(matrix if directed else matrix.maximum(matrix.T), directed)

    def either_way(self) -> sparse.csr_array:
        if self._either_way is None:
            self._either_way = self.matrix.maximum(self.matrix.T)
        return self._either_way

    def edges(self) -> Edges:
        targets = np.repeat(np.arange(self.num_nodes), self.degrees)
        weights = None if self.matrix.dtype == bool else torch.from_numpy(self.matrix.data).float()
        return Edges(torch.from_numpy(np.stack([self.matrix.indices, targets])), weights)

    def edges_at(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sources, targets and weights of the edges with these numbers, counted by target."""
        targets = np.searchsorted(self.matrix.indptr, entries, "right") - 1
        return self.matrix.indices[entries], targets, self.matrix.data[entries]

    def times(self, table: np.ndarray) -> np.ndarray:
        """Returns `A @ table`, for a vector or a narrow table with a row for each node."""
        return self.matrix @ table

    def edges_between(self, links: Tensor) -> Edges:
        """Returns the edges of these linked pairs: all in one direction, then all in the other."""
        ends = torch.cat([links, links.flip(0)], 1).long()
        if (self.matrix.dtype == bool and not self.directed) or not ends.numel():
            return Edges(ends)
        sources, targets = ends.cpu().numpy()
        weights = torch.from_numpy(self.matrix[targets, sources]).to(ends.device, torch.float32)
        return Edges(ends, weights)

    def links(self) -> np.ndarray:
        """The linked pairs `[2, L]`, each once."""
        lower = sparse.tril(self.either_way(), format="coo")
        return np.stack([lower.row, lower.col])

    def are_linked(self, pairs: np.ndarray) -> np.ndarray:
        first, second = pairs
        return (self.matrix[first, second] != 0) | (self.matrix[second, first] != 0)

    def without(self, pairs: np.ndarray) -> Topology:
        """The graph with no edge, in either direction, between these pairs."""
        mask = Topology.from_edges(pairs, None, self.num_nodes, directed=False).matrix
        return Topology(self.matrix - self.matrix.multiply(mask), self.directed)

    def incoming(
        self, nodes: np.ndarray, norm: Norm, most: int | None = None, salt: int = 0
    ) -> Incoming:
        """These nodes' rows of Â, or an unbiased sample of `most` edges from each.

        A node's sample is evenly spaced along its edges, from a start that depends on the node and
        the salt alone. It is thus the same in any batch, and in any process.
        """
        if norm not in self._scales:
            is_weighted = self.matrix.dtype != bool
            sums = self.matrix @ np.ones(self.num_nodes) if is_weighted else self.degrees
            self._scales[norm] = _scales(sums.astype(np.float32), norm)
        of_source, of_target, loop = self._scales[norm]
        degrees = self.degrees[nodes].astype(np.int64)
        counts = degrees if most is None else np.minimum(degrees, most)
        firsts = np.cumsum(counts) - counts
        rows = np.repeat(np.arange(len(nodes)), counts)
        places = np.arange(len(rows)) - firsts[rows]
        scale = of_target[nodes]
        factors = scale * (degrees / np.maximum(counts, 1)).astype(np.float32)
        if most is not None:
            shifts = hashed(nodes, salt) % np.maximum(degrees, 1)
            places = (places * degrees[rows] + shifts[rows]) // counts[rows]
        entries = self.matrix.indptr[nodes][rows] + places
        sources = self.matrix.indices[entries].astype(np.int64)
        weights = factors[rows] * self.matrix.data[entries] * of_source[sources]
        return Incoming(
            np.append(0, np.cumsum(counts + 1)),
            np.insert(sources, firsts, nodes),
            np.insert(weights, firsts, scale * loop * of_source[nodes]),
        )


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
