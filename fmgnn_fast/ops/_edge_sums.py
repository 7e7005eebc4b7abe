"""Sums over edges that repeat their bits. `nn.utils` offers them.

On a GPU, torch's `index_add` adds floats in whatever order its threads arrive, and so does the
backward pass of `index_select`.
"""

from torch import Tensor

from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._aggregate import aggregate


def sums_at(values: Tensor, ends: Tensor, nodes: int) -> Tensor:
    """Sums the values of the edges that end at each node, with the same bits in every run.

    Args:
        values: `[E, ...]`, one for each edge.
        ends: `[E]`, a node number for each edge.
        nodes: their number N. The result is `[N, ...]`.

    Examples:
        >>> import torch
        >>> from fmgnn_fast.nn.utils import sums_at
        >>> sums_at(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 2]), 3).tolist()
        [1.0, 0.0, 6.0]
    """
    zeros = values.new_zeros(nodes, *values.shape[1:])
    if values.is_cpu:
        return zeros.index_add(0, ends, values)
    return zeros.index_put((ends,), values, accumulate=True)  # which sorts the edges


def strengths(graph: Graph, targets: Tensor, weights: Tensor) -> Tensor:
    """Sums the weights of each node's incoming edges, in the order that the graph holds."""
    if weights.is_cpu:
        # One running sum in float32 would lose a hub's digits.
        return sums_at(weights.double(), targets, graph.num_dst).to(weights.dtype)
    return aggregate(weights.new_ones(graph.num_src), graph, weights)


def at_ends(values: Tensor, ends: Tensor) -> Tensor:
    """`values[ends]`, with a gradient that has the same bits in every run.

    Args:
        values: `[N, ...]`, one for each node.
        ends: `[E]`, a node number for each edge. The result is `[E, ...]`.

    Examples:
        >>> import torch
        >>> from fmgnn_fast.nn.utils import at_ends
        >>> at_ends(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 2])).tolist()
        [1.0, 4.0, 4.0]
    """
    # The backward pass of plain indexing sorts on a GPU, but races on a CPU.
    return values.index_select(0, ends) if values.is_cpu else values[ends]
