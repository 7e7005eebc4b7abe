"""Who links to whom, at 5 to 8 bytes a directed edge, and the rows of Â that follow from it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from fmgnn_fast.graph import Graph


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
        strengths = self.degrees if matrix.dtype == bool else matrix @ np.ones(self.num_nodes)
        self._scale = ((strengths + 1.0) ** -0.5).astype(np.float32)

    @classmethod
    def from_edges(
        cls, ends: np.ndarray, weights: np.ndarray | None, num_nodes: int, directed: bool
    ) -> Topology:
        """Repeated edges count once, or add their weights. Of two directions the heavier counts."""
        sources, targets = ends.astype(np.int32, copy=False)
        values = sources != targets if weights is None else weights * (sources != targets)
        matrix = sparse.csr_array((values, (targets, sources)), shape=(num_nodes, num_nodes))
        matrix.eliminate_zeros()
        return cls(matrix if directed else matrix.maximum(matrix.T), directed)

    def either_way(self) -> sparse.csr_array:
        return self.matrix.maximum(self.matrix.T) if self.directed else self.matrix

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

    def incoming(self, nodes: np.ndarray, most: int | None = None, salt: int = 0) -> Incoming:
        """These nodes' rows of PyG's `gcn_norm`, or an unbiased sample of `most` edges from each.

        A node's sample is evenly spaced along its edges, from a start that depends on the node and
        the salt alone. It is thus the same in any batch, and in any process.
        """
        degrees = self.degrees[nodes].astype(np.int64)
        counts = degrees if most is None else np.minimum(degrees, most)
        firsts = np.cumsum(counts) - counts
        rows = np.repeat(np.arange(len(nodes)), counts)
        places = np.arange(len(rows)) - firsts[rows]
        scale = self._scale[nodes]
        factors = scale * (degrees / np.maximum(counts, 1)).astype(np.float32)
        if most is not None:
            shifts = _hash(nodes, salt) % np.maximum(degrees, 1)
            places = (places * degrees[rows] + shifts[rows]) // counts[rows]
        entries = self.matrix.indptr[nodes][rows] + places
        sources = self.matrix.indices[entries].astype(np.int64)
        weights = factors[rows] * self.matrix.data[entries] * self._scale[sources]
        return Incoming(
            np.append(0, np.cumsum(counts + 1)),
            np.insert(sources, firsts, nodes),
            np.insert(weights, firsts, scale * scale),
        )

    def normalized(self) -> Graph:
        """All of Â."""
        rows = self.incoming(np.arange(self.num_nodes))
        edge_index = torch.from_numpy(np.stack([rows.sources, rows.targets]))
        return Graph.from_edge_index(edge_index, self.num_nodes, torch.from_numpy(rows.weights))


def _hash(nodes: np.ndarray, salt: int) -> np.ndarray:
    """63 bits of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = (nodes.astype(np.uint64) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)
