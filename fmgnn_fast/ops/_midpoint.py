"""Midpoints and sums of logarithms: each is a weighted sum of points, and a step on its result.

The last step of a midpoint cancels by λ², so it and its sum are in float64.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._aggregate import aggregate
from fmgnn_fast.ops._arguments import Curvature, check_points, curvature
from fmgnn_fast.ops._axes import same_rank, to_numbers, to_vectors
from fmgnn_fast.ops._precision import widened, widest
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._sharding import takes_shards
from fmgnn_fast.ops._weighted_sum import weighted_sum


@takes_shards
def midpoint(x: Tensor, weights: Tensor | Graph | None, k: Curvature) -> Tensor:
    """Weighted midpoints, as geoopt's `weighted_midpoint`: Einstein's, or the Lorentz centroid.

    With `λ = 2/(1 + k‖x‖²)`, and a sum that is taken in float64:

        (t, s) = Σ_j w_j (λ_j - 1, λ_j x_j)        midpoint = project(s/(t + √(t² + k‖s‖²)))

    Args:
        x: points `[..., N, d]`, or `[N_src, ..., d]` with a `Graph`.
        weights: None for equal weights, `[N]`, `[..., K, N]` for K midpoints, or a `Graph` for
            the midpoint over each node's incoming edges. Weights that are all 0 give the origin.
        k: the curvature.

    Returns:
        `[..., d]` for None or `[N]`, else `[..., K, d]` or `[N_dst, ..., d]`.

    Examples:
        >>> ops.midpoint(torch.tensor([[0.0, 0.0], [0.8, 0.0]]), None, -1.0)
        tensor([0.5000, 0.0000])
    """
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    check_points("x", x)
    if isinstance(weights, Graph):
        k, points = curvature(k, x), x.to(widest(x))
        factors = row_op("conformal_factor", points, k=k).unsqueeze(-1)
        total = aggregate(_terms(points, factors, -1), weights)
        return _from_sum(total, k, x.dtype, project=True)
    if weights is not None:
        _checks.check_floats(x=x, weights=weights)
        count = x.shape[-2]
        fits = weights.shape[-1:] == (count,)
        _checks.check_shape("weights", weights, fits, "[..., {}], one for each point", count)
        x, weights = x if weights.dim() == 1 else x.unsqueeze(-3), weights.unsqueeze(-1)
    return midpoint_over(x, weights, k, [-2], -1, project=True).squeeze(-2).to(x.dtype)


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
    _checks.check_dense("x", x)
    dtype = x.dtype
    if weights is not None:
        _checks.check_dense("weights", weights)
        dtype = torch.promote_types(dtype, weights.dtype) if weights.dim() else dtype
    x, dim = widened(x.to(dtype)), dim - x.dim() * (dim >= 0)
    k = curvature(k, x)  # once, so that the parts of its gradient cancel before they are rounded
    factors = to_numbers(partial(row_op, "conformal_factor", k=k), x, dim=dim, keepdim=True)
    weights = x.new_ones(()) if weights is None else weights.to(x.dtype)
    weights, factors, x = same_rank((weights, factors, x))
    # The factors go into the smaller operand. Time and space must share each rounding of them.
    if _broadcast_size(weights, factors) <= x.numel():
        scaled = weights * factors
        time = scaled.to(widest(x)) - weights
        time = (time * weights.sign() if mirror else time).sum(list(axes), keepdim=True)
        total = torch.cat([time, weighted_sum(scaled, x, axes)], dim)
    else:
        terms = _terms(x, factors, dim)
        total = weighted_sum(weights, terms, axes)
        if mirror:
            time = weighted_sum(weights.abs(), terms.narrow(dim, 0, 1), axes)
            total = torch.cat([time, total.narrow(dim, 1, x.shape[dim])], dim)
    return to_vectors(partial(_from_sum, k=k, dtype=dtype, project=project), total, dim=dim)


def _terms(x: Tensor, factors: Tensor, dim: int) -> Tensor:
    """Returns the terms `(λ - 1, λ x)` of a midpoint's sum, with every digit of the product."""
    factors = factors.to(widest(x))
    return torch.cat([factors - 1, factors * x], dim)


def _broadcast_size(a: Tensor, b: Tensor) -> int:
    size = 1
    for of_a, of_b in zip(a.shape, b.shape, strict=True):
        size *= of_b if of_a == 1 else of_a
    return size


def _from_sum(total: Tensor, k: Curvature, dtype: torch.dtype, project: bool) -> Tensor:
    """The midpoint, from a weighted sum of `(λ - 1, λ x)`. The margin is that of `dtype`."""
    same_margin = total.dtype == dtype
    middle = row_op("midpoint_from_sum", total, k=k, project=project and same_margin)[..., 1:]
    if project and not same_margin:
        return row_op("project", middle.float(), k=k).to(dtype)
    return middle.to(dtype).contiguous()


def aggregate_logs(
    x: Tensor, graph: Graph, weights: Tensor, pairs: Tensor, centers: Tensor, k: Curvature
) -> Tensor:
    """`Σ w log_c(x[source])` over each target's incoming edges, with no vector for an edge.

    `centers [N_dst, d]` are the targets' points c. `pairs [2, E]` names each edge's target and its
    source as rows of `x`. Not public: `HGCNConv` offers it.
    """
    factors = RUN["pair_logmap"](x, pairs, curvature(k, x))
    of_center, of_source = (factors * weights.to(x.dtype)).unbind()
    shares = aggregate(x.new_ones(x.shape[0], 1), graph, of_center)
    return torch.addcmul(aggregate(x, graph, of_source), shares, centers)
