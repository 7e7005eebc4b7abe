"""Centroids: a weighted sum of the points `(cosh, x)`, scaled back onto the hyperboloid.

The sum's squared length cancels by cosh², so it is formed in float64, which autocast leaves alone.
"""

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.lorentz._points import hyperbolic, rise_of
from fmgnn_fast.ops._aggregate import aggregate
from fmgnn_fast.ops._arguments import Curvature, curvature
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._sharding import takes_shards

# The roundings in a sum's squared length, and the share of one point's that they may reach.
_ROUNDINGS, _TOLERANCE = 16, 1e-3


@takes_shards
def centroid(x: Tensor, weights: Tensor | Graph | None, k: Curvature) -> Tensor:
    """Weighted Lorentz centroids: `s/√|t² + k‖s‖²|` for `(t, s) = Σ_j w_j (cosh(x_j), x_j)`.

    The sum is in float64. The centroid of one point is that point, however far out.

    Args:
        x: points `[..., N, d]`, or `[N_src, ..., d]` with a `Graph`.
        weights: None for equal weights, `[N]`, `[..., K, N]` for K centroids, or a `Graph` for
            the centroid over each node's incoming edges. Weights that are all 0 give the origin.
        k: the curvature, at most 0.

    Returns:
        `[..., d]` for None or `[N]`, else `[..., K, d]` or `[N_dst, ..., d]`.

    Examples:
        >>> x = lorentz.expmap0(torch.tensor([[1.0], [4.0]]), -1.0)
        >>> lorentz.logmap0(lorentz.centroid(x, None, -1.0), -1.0)
        tensor([2.5000])
    """
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    k = curvature(hyperbolic(k), x)
    terms = to_terms(x.to(k.dtype), k)
    if weights is None:
        total = terms.sum(-2)
    elif isinstance(weights, Graph):
        total = aggregate(terms, weights)
    else:
        _checks.check_floats(x=x, weights=weights)
        fits = weights.shape[-1:] == x.shape[-2:-1]
        _checks.check_shape("weights", weights, fits, "[..., {}], one for each point", x.shape[-2])
        total = weights.to(k.dtype) @ terms
    return from_sum(total, k).to(x.dtype).contiguous()


def to_terms(x: Tensor, k: Tensor) -> Tensor:
    """Returns `(1, cosh, x)`, the terms of a centroid's sum.

    The 1 sums the weights, and the time in radii is finite at `k = 0`.
    """
    cosh = (1 - k * rise_of(x, k)).to(x.dtype)
    return torch.cat([torch.ones_like(cosh), cosh, x], -1)


def from_sum(total: Tensor, k: Tensor) -> Tensor:
    """The centroid, from a weighted sum of `to_terms`."""
    eps = torch.finfo(total.dtype).eps
    scaled = row_op("lorentz_space_normalize", total[..., 1:], k=k, r=curvature(eps, total))
    if total.dtype in _checks.HALVES:  # every sum would lie within their noise of one point's
        return scaled[..., 1:]
    weight2, time2 = total.detach()[..., :2].square().split(1, -1)
    noise = _ROUNDINGS * eps * time2
    is_far = (noise > _TOLERANCE * weight2) & (weight2 > 0)
    if _checks.is_readable(is_far) and not is_far.any():
        return scaled[..., 1:]
    # Far out, a sum that rounding cannot tell from one point's is that point's: its length is
    # its weight.
    space = total[..., 2:]
    length2 = time2 + k.detach() * space.detach().square().sum(-1, keepdim=True)
    is_one_point = is_far & ((length2 - weight2).abs() <= noise)
    weight = total[..., :1].abs().where(is_one_point, 1)
    return (space / weight).where(is_one_point, scaled[..., 1:])
