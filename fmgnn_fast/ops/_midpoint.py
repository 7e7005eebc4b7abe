"""Midpoints and sums of logarithms: both are a weighted sum in homogeneous coordinates."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._aggregate import aggregate
from fmgnn_fast.ops._arguments import Curvature, check_points, curvature
from fmgnn_fast.ops._axes import same_rank, to_vectors
from fmgnn_fast.ops._linear import unrounded, widened
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op


def midpoint(x: Tensor, weights: Tensor | Graph | None, k: Curvature) -> Tensor:
    """Weighted midpoints of points, projected. With no weight at all it is the origin.

    | `weights` | `x` | result |
    |---|---|---|
    | None, or `[N]` | `[..., N, d]` | `[..., d]` |
    | `[..., K, N]` | `[..., N, d]` | `[..., K, d]` |
    | a `Graph` | `[N_src, ..., d]` | `[N_dst, ..., d]`, over each node's incoming edges |
    """
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    lifted = to_homogeneous(x, k)
    if weights is None:
        total = lifted.sum(-2)
    elif isinstance(weights, Graph):
        total = aggregate(lifted, weights)
    else:
        _checks.check_floats(x=x, weights=weights)
        count = x.shape[-2]
        fits = weights.shape[-1:] == (count,)
        _checks.check_shape("weights", weights, fits, "[..., {}], one for each point", count)
        total = unrounded(torch.matmul, weights.to(lifted.dtype), lifted)
    return from_homogeneous(total, k).to(x.dtype)


def midpoint_over(
    x: Tensor,
    weights: Tensor | None,
    k: Curvature,
    axes: Sequence[int],
    dim: int,
    project: bool,
    mirror: bool = False,
) -> Tensor:
    """Midpoints of points along `dim`, over `axes`, which keep the size 1. Weights broadcast.

    With `mirror`, a negative weight counts for the point -x. Not public: the manifolds offer it.
    """
    dtype = x.dtype if weights is None else torch.result_type(x, weights)
    lifted = to_vectors(partial(to_homogeneous, k=k), x.to(dtype), dim=dim)
    if weights is None:
        total = lifted.sum(list(axes), keepdim=True) if axes else lifted
    else:
        dim -= x.dim() * (dim >= 0)
        weights, lifted = same_rank((weights.to(lifted.dtype), lifted))
        total = _weighted_sum(weights, lifted, axes)
        if mirror:
            time = _weighted_sum(weights.abs(), lifted.narrow(dim, 0, 1), axes)
            total = torch.cat([time, total.narrow(dim, 1, x.shape[dim])], dim)
    return to_vectors(partial(from_homogeneous, k=k, project=project), total, dim=dim).to(dtype)


def _weighted_sum(weights: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`(weights * x).sum(axes, keepdim=True)` as a matrix product, so no product is held."""
    every = list(range(x.dim()))
    summed = sorted(every[axis] for axis in axes)
    kept = [axis for axis in every if axis not in summed]
    total = unrounded(torch.einsum, weights, every, x, every, kept)
    for axis in summed:
        total = total.unsqueeze(axis)
    return total


def to_homogeneous(x: Tensor, k: Curvature) -> Tensor:
    """`(λ - 1, λ x)`, of width d + 1 and in float32 at least."""
    check_points("x", x)
    return row_op("homogeneous_lift", pad(widened(x), (1, 0)), k=k)


def from_homogeneous(total: Tensor, k: Curvature, project: bool = True) -> Tensor:
    """The midpoint, from a weighted sum of `to_homogeneous`."""
    return row_op("homogeneous_midpoint", total, k=k, project=project)[..., 1:].contiguous()


def aggregate_logs(
    x: Tensor, graph: Graph, weights: Tensor, pairs: Tensor, centers: Tensor, k: Curvature
) -> Tensor:
    """`Σ w log_c(x[source])` over each target's incoming edges, with one number for an edge.

    `centers [N_dst, d]` are the targets' points c. `pairs [2, E]` names the ends of each edge of
    the graph as rows of `x`. Not public: `HGCNConv` offers it.
    """
    k = curvature(k, x)
    weights = weights * RUN["pair_arc_ratio"](widened(x), pairs, k)
    # The sum is far longer than its tangent part near the boundary, so it takes every digit.
    total = aggregate(to_homogeneous(x.to(k.dtype), k), graph, weights.to(k.dtype))
    tangents = row_op("homogeneous_tangent", pad(centers.to(k.dtype), (1, 0)), total, k=k)
    return tangents[:, 1:].to(x.dtype)
