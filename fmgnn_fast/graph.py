"""A graph as the kernels want it: CSR in both directions, checked and built once."""

from __future__ import annotations

import copy
import operator
from typing import NamedTuple

import torch
from torch import SymInt, Tensor

from fmgnn_fast import _checks
from fmgnn_fast._locality import in_order, locality_order
from fmgnn_fast._shards import whole

# Neighbours are int32, which halves the index traffic. Offsets into the edges are int64.
_MAX_NODES = 2**31 - 1


class Adjacency(NamedTuple):
    """The edges grouped by one of their ends."""

    offsets: Tensor  # int64 [nodes + 1]
    neighbors: Tensor  # int32 [E]: the other end
    edges: Tensor  # int64 [E]: the position in edge_index

    @staticmethod
    def group(ends: Tensor, other_ends: Tensor, nodes: int) -> Adjacency:
        sorted_ends, edges = ends.int().sort(stable=True)
        starts = torch.arange(nodes + 1, dtype=torch.int32, device=ends.device)
        neighbors = other_ends.int().index_select(0, edges)
        return Adjacency(torch.searchsorted(sorted_ends, starts), neighbors, edges)

    def in_edge_order(self, values: Tensor) -> Tensor:
        return torch.empty_like(values).scatter(0, self.edges, values)


class Graph:
    """A weighted, directed graph for `ops.aggregate` and the layers, as CSR in both directions.

    Build one with `from_edge_index`, and keep it for as long as the edges stay the same. A layer
    uses a `Graph` as it is: it adds no self-loops, and does not normalise the weights.

    Examples:
        >>> graph = Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]), num_nodes=3)
        >>> ops.aggregate(torch.tensor([1.0, 10.0, 100.0]), graph)
        tensor([ 0.,  0., 11.])
    """

    # For the CPU's kernels, if `for_many_steps` has found a good order of the nodes: the weights,
    # offsets and neighbours of both directions with their segments in that order, and the order.
    _reordered: tuple[Tensor, ...] | None = None

    def __init__(
        self,
        incoming: Adjacency,
        outgoing: Adjacency,
        weights: Tensor | tuple[Tensor, Tensor] | None,
    ) -> None:
        """`weights` are in the order of the edges, or a pair as `_ordered_weights` gives it.

        With None, each use of the graph must bring its own.
        """
        weights = whole(weights)
        if weights is None:
            unset = incoming.edges.new_empty(0, dtype=torch.float32)
            weights = unset, unset
        self._incoming, self._outgoing, self._weights = incoming, outgoing, weights
        # Trained weights change between steps, so they are put in order at each use. So are traced
        # ones, since `jit.trace` requires the same ops with and without gradients.
        if isinstance(weights, Tensor) and not (weights.requires_grad or torch.jit.is_tracing()):
            self._weights = self._ordered_weights()

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        edge_weight: Tensor | None = None,
        *,
        check_range: bool = True,
    ) -> Graph:
        """Check the edges and build the graph on their device. The check waits for a GPU.

        Args:
            edge_index: `[2, E]`, sources in row 0 and targets in row 1. Repeated edges add.
            num_nodes: a number, or `(N_src, N_dst)` for a bipartite graph.
            edge_weight: `[E]`, by default ones. It gets a gradient if it requires one.
            check_range: with False the indices are taken to be in range, so no GPU is waited for.

        Examples:
            >>> Graph.from_edge_index(torch.tensor([[0, 1, 4], [0, 0, 1]]), (5, 2))
            Graph(num_src=5, num_dst=2, num_edges=3)
        """
        _checks.check_index_pairs("edge_index", edge_index, "E")
        num_src, num_dst = _node_counts(num_nodes)
        sources, targets = _checks.unwrapped(whole(edge_index))
        if check_range:
            sources = _checks.in_range("edge_index[0]", sources, num_src)
            targets = _checks.in_range("edge_index[1]", targets, num_dst)
        if edge_weight is None:
            edge_weight = torch.ones_like(sources, dtype=torch.float32)
        _checks.check_floats(edge_weight=edge_weight)
        _checks.check_device("edge_weight", edge_weight.device, "edge_index", edge_index)
        _checks.check_edge_weight(edge_weight, edge_index.shape[1])
        incoming = Adjacency.group(targets, sources, num_dst)
        return cls(incoming, Adjacency.group(sources, targets, num_src), edge_weight)

    @property
    def num_src(self) -> int:
        """The number of source nodes, which is the number of rows that `aggregate` takes."""
        return self._outgoing.offsets.shape[0] - 1

    @property
    def num_dst(self) -> int:
        """The number of target nodes, which is the number of rows that `aggregate` gives."""
        return self._incoming.offsets.shape[0] - 1

    @property
    def num_edges(self) -> int:
        """The number of edges, with each repetition counted."""
        return self._incoming.edges.shape[0]

    @property
    def device(self) -> torch.device:
        """The device that holds the edges and their weights."""
        return self._incoming.edges.device

    def to(self, device: torch.device | str) -> Graph:
        """The same graph on another device.

        Examples:
            >>> Graph.from_edge_index(torch.tensor([[0], [1]]), 2).to("meta").device
            device(type='meta')
        """
        incoming = Adjacency(*(part.to(device) for part in self._incoming))
        outgoing = Adjacency(*(part.to(device) for part in self._outgoing))
        own = self._weights
        moved = (
            own.to(device) if isinstance(own, Tensor) else (own[0].to(device), own[1].to(device))
        )
        graph = Graph(incoming, outgoing, moved)
        graph._reordered = self._reordered if incoming.edges.is_cpu else None
        return graph

    def for_many_steps(self) -> Graph:
        """The same graph, prepared for many sums over its edges, as a layer with `cached` does.

        For a large graph on the CPU it finds an order of the nodes that keeps their neighbours'
        rows in the cache. That takes about twice as long as building the graph, and up to 16
        bytes more for each edge. The nodes keep their numbers, and `aggregate` gives the same bits.

        Examples:
            >>> Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]), 3).for_many_steps()
            Graph(num_src=3, num_dst=3, num_edges=2)
        """
        offsets, sources, _ = self._incoming
        # Weights that are held as one tensor are read anew at each use, even while they are frozen.
        is_copy = not isinstance(self._weights, Tensor) and self._has_constant_weights()
        is_fixed = self.num_src == self.num_dst and is_copy
        if self._reordered or not (is_fixed and _checks.is_readable(sources)):
            return self
        if (order := locality_order(offsets, sources)) is None:
            return self
        graph, weights = copy.copy(self), self._ordered_weights()
        with torch.inference_mode(False):  # or the result could not serve a backward pass
            order = order.clone()
            incoming = in_order(order, weights[0], *self._incoming[:2])
            outgoing = in_order(order, weights[1], *self._outgoing[:2])
            if all(map(torch.equal, incoming, outgoing)):
                # They share their memory. The compiler refuses one tensor as two arguments.
                outgoing = incoming[0].detach(), incoming[1].detach(), incoming[2].detach()
        graph._reordered = *incoming, *outgoing, order
        return graph

    def __repr__(self) -> str:
        return f"Graph(num_src={self.num_src}, num_dst={self.num_dst}, num_edges={self.num_edges})"

    def _has_constant_weights(self) -> bool:
        own = self._weights
        return not (own if isinstance(own, Tensor) else own[0]).requires_grad

    def edge_index(self) -> Tensor:
        """The edges `[2, E]`, in the order in which they were given.

        Examples:
            >>> Graph.from_edge_index(torch.tensor([[2, 0], [1, 1]]), 3).edge_index()
            tensor([[2, 0],
                    [1, 1]])
        """
        incoming = self._incoming
        targets = torch.repeat_interleave(incoming.offsets.diff(), output_size=self.num_edges)
        return torch.stack(
            [incoming.in_edge_order(e) for e in (incoming.neighbors.long(), targets)]
        )

    def edge_weight(self) -> Tensor:
        """The weights `[E]`, in the order of `edge_index()`.

        Examples:
            >>> Graph.from_edge_index(torch.tensor([[2, 0], [1, 1]]), 3).edge_weight()
            tensor([1., 1.])
        """
        own = self._weights
        return own if isinstance(own, Tensor) else self._incoming.in_edge_order(own[0])

    def with_weights(self, edge_weight: Tensor) -> Graph:
        """The same edges with other weights `[E]`, in the order of `edge_index()`.

        Examples:
            >>> graph = Graph.from_edge_index(torch.tensor([[2, 0], [1, 1]]), 3)
            >>> graph.with_weights(torch.tensor([0.5, 2.0])).edge_weight()
            tensor([0.5000, 2.0000])
        """
        return Graph(self._incoming, self._outgoing, edge_weight)

    def _reversed(self) -> Graph:
        """Returns the graph with every edge turned round, and with no weights of its own."""
        return Graph(self._outgoing, self._incoming, None)

    def _scaled(self, factor: float, dtype: torch.dtype) -> Graph:
        incoming, outgoing = (factor * part.to(dtype) for part in self._ordered_weights())
        return Graph(self._incoming, self._outgoing, (incoming, outgoing))

    def _ordered_weights(self, edge_weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Sorts these weights, or the graph's own, into incoming and outgoing order.

        The second are detached.
        """
        weights = self._weights if edge_weight is None else edge_weight
        if not isinstance(weights, Tensor):
            return weights
        _checks.check_edge_weight(weights, self.num_edges)
        return (
            weights.index_select(0, self._incoming.edges),
            weights.detach().index_select(0, self._outgoing.edges),
        )


def _node_counts(num_nodes: int | tuple[int, int]) -> tuple[int, int]:
    counts = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
    try:
        num_src, num_dst = (n if isinstance(n, int | SymInt) else operator.index(n) for n in counts)
    except (TypeError, ValueError):
        raise TypeError(
            f"num_nodes must be an integer or a pair (N_src, N_dst), got {num_nodes!r}"
        ) from None
    if not (0 <= num_src < _MAX_NODES and 0 <= num_dst < _MAX_NODES):
        raise ValueError(f"num_nodes must be from 0 to {_MAX_NODES - 1}, got {num_nodes}")
    return num_src, num_dst
