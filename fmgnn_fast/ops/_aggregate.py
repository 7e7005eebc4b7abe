"""The sum over a node's incoming edges."""

import math

import torch
from torch import Tensor

from fmgnn_fast._checks import check_device, check_floats, check_shape
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._arguments import with_shape
from fmgnn_fast.ops._registry import RUN


def aggregate(x: Tensor, graph: Graph, edge_weight: Tensor | None = None) -> Tensor:
    """The weighted sum over incoming edges, `out[v] = Σ w(u → v) x[u]`, with no tensor per edge.

    Args:
        x: `[N_src, ...]`, a row for each source node.
        graph: the edges and their weights.
        edge_weight: `[E]`, in the order of the graph's `edge_index`. It replaces the graph's own.

    Returns:
        `[N_dst, ...]`, with zeros for a node that no edge reaches.

    Examples:
        >>> graph = Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]), num_nodes=3)
        >>> ops.aggregate(torch.tensor([1.0, 10.0, 100.0]), graph, torch.tensor([2.0, 0.5]))
        tensor([0., 0., 7.])
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a Graph (see Graph.from_edge_index), got {type(graph).__name__}"
        )
    check_floats(x=x, **({} if edge_weight is None else {"edge_weight": edge_weight}))
    check_device("graph", graph.device, "x", x)
    sources = graph.num_src
    check_shape("x", x, x.shape[:1] == (sources,), "[{}, ...], a row for each source node", sources)
    rows = x if x.dim() == 2 else x.reshape(sources, math.prod(x.shape[1:]))
    out = RUN["aggregate"](rows, *_operands(graph, x, edge_weight))
    return with_shape(out, (graph.num_dst, *x.shape[1:]))


def diffuse(x: Tensor, graph: Graph, hops: int, self_weight: float) -> Tensor:
    """`a ← (1 - self_weight) Â a + self_weight x`, `hops` times from `a = x [N, F]`. Not public.

    The graph is square, and its weights get no gradient.
    """
    return RUN["diffuse"](x, *_operands(graph, x), hops, float(self_weight))


def _operands(graph: Graph, x: Tensor, edge_weight: Tensor | None = None) -> tuple[Tensor, ...]:
    """The weights, offsets and neighbours of the incoming edges, then of the outgoing ones."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    weights, out_weights = graph._ordered_weights(edge_weight)
    if weights.dtype != dtype:
        weights, out_weights = weights.to(dtype), out_weights.to(dtype)
    return weights, *graph._incoming[:2], out_weights, *graph._outgoing[:2]
