"""Sparse CSR features. `x W` is a sum over the edges of a graph from features to nodes."""

import torch
from torch import Tensor

from fmgnn_fast import _checks, ops
from fmgnn_fast.graph import Adjacency, Graph
from fmgnn_fast.nn._memo import GraphMemo


class SparseProduct:
    """`x @ weight.T`. Unlike `torch.sparse.mm`, it does not transpose x in each backward pass."""

    def __init__(self) -> None:
        # Two memos, since dropout changes the values but not their positions.
        self._graph = GraphMemo(_feature_graph)
        self._weighted = GraphMemo(_weighted)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        columns, values = x.col_indices(), x.values()
        graph = self._graph(x.crow_indices(), columns, x.shape[1])
        readable = _checks.is_readable(columns)
        if not readable:
            values = values.masked_fill((columns < 0) | (columns >= x.shape[1]), torch.nan)
        if readable and not torch.is_grad_enabled():  # only a gradient reads the outgoing order
            values = values.contiguous()
            graph = Graph(graph._incoming, graph._outgoing, (values, values))
        else:
            graph = self._weighted(graph, values)
        return ops.aggregate(weight.t().contiguous(), graph)


def with_values(x: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_csr_tensor(
        x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False
    )


def groups_of(offsets: Tensor, entries: int) -> Tensor:
    """The row of each entry of a CSR matrix, as int32. It is a valid one whatever the offsets."""
    positions = torch.arange(entries, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True, out_int32=True)


def _weighted(graph: Graph, values: Tensor) -> Graph:
    """The graph with the matrix's values as weights. CSR stores them in incoming order already."""
    transposed = values.detach().index_select(0, graph._outgoing.edges)
    return Graph(graph._incoming, graph._outgoing, (values.contiguous(), transposed))


def _feature_graph(offsets: Tensor, columns: Tensor, width: int) -> Graph:
    """Builds the graph from features to nodes, without a wait for the device.

    Indices that cannot be checked are clamped.
    """
    if _checks.is_readable(columns):
        _checks.check_index_range("x.col_indices()", columns, width)
    rows = groups_of(offsets, columns.shape[0])
    columns = columns.clamp(0, width - 1).int()
    # The entries are in incoming order already, and the weights come with each call.
    incoming = Adjacency(
        offsets.long(), columns, torch.arange(columns.shape[0], device=offsets.device)
    )
    return Graph(incoming, Adjacency.group(columns, rows, width), None)
