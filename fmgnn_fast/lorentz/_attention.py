"""Attention on the hyperboloid: the values' centroid, under a softmax of Minkowski's product."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.lorentz._means import from_sum, to_terms
from fmgnn_fast.lorentz._points import hyperbolic, rise_of
from fmgnn_fast.ops._arguments import Curvature, curvature, scalar
from fmgnn_fast.ops._flat_attention import flat_attention
from fmgnn_fast.ops._precision import matmuls_may_round, outside_autocast, widest

_GPU_HEAD_MULTIPLE = 8  # the fused attention kernels take no other widths
# A sum's rounding grows with its terms, and its length cancels by cosh². Float32 serves up to this
# product of the two, and up to this many terms.
_MOST_CANCELLATION, _MOST_TERMS = 2**17, 2**13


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
    compute_dtype: torch.dtype | None = None,
) -> Tensor:
    """The centroids of `value` under `softmax(scale ⟨query, key⟩)`, with Minkowski's product.

    It wraps torch's `scaled_dot_product_attention`. Both of its products cancel, so they are in
    float64, whatever the dtype and under autocast. Only an eager call on the CPU looks at the
    points, and takes float32 where that keeps three digits: within 3.8 radii of the origin for
    sequences of up to 256, or within 2.1 for 8,192. On a GPU torch has no fused attention in
    float64, so the scores are formed in strips, which is slow on cards with little float64.

    Args:
        query: points `[..., L, d]`.
        key: points `[..., S, d]`.
        value: points `[..., S, d_v]`.
        k: the curvature, at most 0.
        scale: `1/√d` by default. A tensor gets a gradient. Hypformer's is `2/scale`.
        attn_mask: as in `scaled_dot_product_attention`.
        dropout_p: likewise.
        is_causal: likewise.
        enable_gqa: likewise.
        compute_dtype: float32 or a half takes a GPU's fused kernels. The result then errs by
            about that dtype's epsilon times `cosh(x)²`.

    Returns:
        Points `[..., L, d_v]`.

    Examples:
        At a large scale, a query takes the value of its nearest key.

        >>> keys, values = torch.tensor([[1.0], [-1.0]]), torch.tensor([[3.0], [7.0]])
        >>> lorentz.attention(torch.tensor([[-0.9]]), keys, values, -1.0, scale=50.0).round()
        tensor([[7.]])
    """
    _checks.check_floats(query=query, key=key, value=value)
    for name, x in ("query", query), ("key", key), ("value", value):
        _checks.check_shape(name, x, x.dim() >= 2, "[..., L, d]")
    width = query.shape[-1]
    _checks.check_shape("key", key, key.shape[-1] == width, "[..., S, {}], as query's", width)
    if compute_dtype is not None and compute_dtype not in _checks.FLOATS:
        raise TypeError(f"compute_dtype must be a floating dtype or None, got {compute_dtype!r}")
    k = curvature(hyperbolic(k), query)
    dtype = compute_dtype or _dtype_for(query, key, value, k)
    queries, keys = to_terms(query.to(dtype), k), key.to(dtype)
    # Less a number for each query, the product is ⟨query, key⟩ - cosh(query) rise(key).
    rise = rise_of(keys, k)
    keys = torch.cat([torch.zeros_like(rise), -rise, keys], -1)
    scale = width**-0.5 if scale is None else scale
    checked_scale = scalar("scale", scale, query)[0]
    if isinstance(scale, Tensor):
        queries, scale = queries * checked_scale, 1.0
    if attn_mask is not None:
        _checks.check_dense("attn_mask", attn_mask)
        _checks.check_device("attn_mask", attn_mask.device, "query", query)
        attn_mask = attn_mask.to(dtype) if attn_mask.is_floating_point() else attn_mask
    attend = partial(
        flat_attention, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )
    terms = to_terms(value.to(dtype), k)
    total = outside_autocast(attend, *map(_padded, (queries, keys, terms)), attn_mask)
    return from_sum(total[..., : terms.shape[-1]], k).to(query.dtype)


def _dtype_for(query: Tensor, key: Tensor, value: Tensor, k: Tensor) -> torch.dtype:
    if query.dtype == torch.float64 or not _checks.is_readable(query) or matmuls_may_round():
        return widest(query)
    norms = [x.detach().norm(dim=-1).amax() for x in (query, key, value) if x.numel()]
    cosh2 = 1 - k.item() * max(map(float, norms), default=0) ** 2
    terms = max(query.shape[-2], key.shape[-2], 256)  # a short sum has other roundings too
    is_near = terms <= _MOST_TERMS and terms * cosh2 <= _MOST_CANCELLATION
    return torch.float32 if is_near else torch.float64


def _padded(x: Tensor) -> Tensor:
    is_fused = x.is_cuda and x.dtype != torch.float64
    return F.pad(x, (0, -x.shape[-1] % _GPU_HEAD_MULTIPLE)) if is_fused else x
