"""The sum over a node's incoming edges."""

import math
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast._checks import check_device, check_floats, check_shape
from fmgnn_fast.backends import backend_for
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._arguments import Curvatures, curvatures, with_shape
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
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


def fuse_aggregate(
    v: Tensor, lam: Tensor, k: Curvatures, bias: Tensor | None, graph: Graph, mean: bool = False
) -> Tensor:
    """`aggregate(fuse_tangent(v, lam, k, bias), graph)` without the fused rows. Not public.

    With `mean` the result is averaged over the manifolds. The graph's weights get no gradient.
    """
    check_floats(v=v, lam=lam, **({} if bias is None else {"bias": bias}))
    check_device("graph", graph.device, "v", v)
    run = RUN["fuse_aggregate_mean" if mean else "fuse_aggregate"]
    return run(v, lam, curvatures(k, v), bias, *_operands(graph, v))


def _operands(graph: Graph, x: Tensor, edge_weight: Tensor | None = None) -> tuple[Any, ...]:
    """The op table's `graph_arrays`: the incoming edges, the outgoing ones, and any order."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    arrays = graph._reordered
    if arrays and edge_weight is None and arrays[0].dtype == dtype and backend_for(x) == "cpu":
        return arrays
    weights, out_weights = graph._ordered_weights(edge_weight)
    if weights.dtype != dtype:
        weights, out_weights = weights.to(dtype), out_weights.to(dtype)
    return weights, *graph._incoming[:2], out_weights, *graph._outgoing[:2], None
