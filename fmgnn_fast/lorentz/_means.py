"""Centroids: a weighted sum of the points `(cosh, x)`, scaled back onto the hyperboloid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.lorentz._points import hyperbolic, rise_of
from fmgnn_fast.ops._aggregate import aggregate
from fmgnn_fast.ops._arguments import Curvature, curvature, scalar
from fmgnn_fast.ops._rows import row_op

_GPU_HEAD_MULTIPLE = 8  # the fused attention kernels take no other widths


def centroid(x: Tensor, weights: Tensor | Graph | None, k: Curvature) -> Tensor:
    """Weighted centroids of points. With no weight at all it is the origin.

    | `weights` | `x` | result |
    |---|---|---|
    | None, or `[N]` | `[..., N, d]` | `[..., d]` |
    | `[..., K, N]` | `[..., N, d]` | `[..., K, d]` |
    | a `Graph` | `[N_src, ..., d]` | `[N_dst, ..., d]`, over each node's incoming edges |
    """
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    k = curvature(hyperbolic(k), x)
    # The sum's squared length cancels, so it is formed in float64, which autocast leaves alone.
    points = _with_cosh(x.to(k.dtype), k)
    if weights is None:
        total = points.sum(-2)
    elif isinstance(weights, Graph):
        total = aggregate(points, weights)
    else:
        _checks.check_floats(x=x, weights=weights)
        fits = weights.shape[-1:] == x.shape[-2:-1]
        _checks.check_shape("weights", weights, fits, "[..., {}], one for each point", x.shape[-2])
        total = weights.to(k.dtype) @ points
    return _normalized(total, k).to(x.dtype).contiguous()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: Curvature,
    *,
    scale: float | Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> Tensor:
    """The centroids of `value` under `softmax(scale ⟨query, key⟩)`, with Minkowski's product.

    The shapes and options are those of `scaled_dot_product_attention`, which does the work.
    `scale` is `1/√d` by default, and may be a tensor that is trained.
    """
    _checks.check_floats(query=query, key=key, value=value)
    for name, x in ("query", query), ("key", key), ("value", value):
        _checks.check_shape(name, x, x.dim() >= 2, "[..., L, d]")
    width = query.shape[-1]
    _checks.check_shape("key", key, key.shape[-1] == width, "[..., S, {}], as query's", width)
    k = curvature(hyperbolic(k), query)
    # Less a number for each query, the product is ⟨query, key⟩ - cosh(query) rise(key).
    queries, keys = _with_cosh(query, k), torch.cat([-rise_of(key, k), key], -1)
    scale = width**-0.5 if scale is None else scale
    checked_scale = scalar("scale", scale, query)[0]
    if isinstance(scale, Tensor):
        queries, scale = queries * checked_scale, 1.0
    total = F.scaled_dot_product_attention(
        _padded(queries),
        _padded(keys),
        _padded(_with_cosh(value, k)),
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    return _normalized(total, k)[..., : value.shape[-1]]


def _with_cosh(x: Tensor, k: Tensor) -> Tensor:
    """The time is in radii, which keeps it finite at `k = 0`."""
    return torch.cat([1 - k[0] * rise_of(x, k), x], -1)


def _normalized(total: Tensor, k: Tensor) -> Tensor:
    rounding = curvature(torch.finfo(total.dtype).eps, total)
    return row_op("lorentz_space_normalize", total, k=k, r=rounding)[..., 1:]


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % _GPU_HEAD_MULTIPLE)) if x.is_cuda else x
