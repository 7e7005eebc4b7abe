"""Sums over edges that repeat their bits. Not public.

On a GPU, torch's `index_add` adds floats in whatever order its threads arrive, and so does the
backward pass of `index_select`.
"""

from torch import Tensor

from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._aggregate import aggregate


def sums_at(values: Tensor, ends: Tensor, nodes: int) -> Tensor:
    """For each node, the sum of the `values [E, ...]` of the edges that end there."""
    zeros = values.new_zeros(nodes, *values.shape[1:])
    if values.is_cpu:
        return zeros.index_add(0, ends, values)
    return zeros.index_put((ends,), values, accumulate=True)  # which sorts the edges


def strengths(graph: Graph, targets: Tensor, weights: Tensor) -> Tensor:
    """`sums_at` the targets of a graph's edges, which it has sorted already."""
    if weights.is_cpu:
        # One running sum in float32 would lose a hub's digits.
        return sums_at(weights.double(), targets, graph.num_dst).to(weights.dtype)
    return aggregate(weights.new_ones(graph.num_src), graph, weights)


def at_ends(values: Tensor, ends: Tensor) -> Tensor:
    """`values[ends]`. On a GPU the backward pass of indexing sorts, and on a CPU it races."""
    return values.index_select(0, ends) if values.is_cpu else values[ends]
