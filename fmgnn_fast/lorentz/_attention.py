"""Attention on the hyperboloid: the values' centroid, under a softmax of the keys' nearness."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.lorentz._means import from_sum, to_terms
from fmgnn_fast.lorentz._points import hyperbolic, rise_of
from fmgnn_fast.op_table.lorentz import SCORES
from fmgnn_fast.ops._arguments import Curvature, curvature, row_numbers, scalar
from fmgnn_fast.ops._dropout import draw_seed
from fmgnn_fast.ops._flat_attention import flat_attention
from fmgnn_fast.ops._precision import outside_autocast
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards

_GPU_HEAD_MULTIPLE = 8  # torch's fused attention kernels take no other widths


@takes_shards
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: Curvature,
    *,
    score: str = "minkowski",
    scale: float | Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    enable_gqa: bool = False,
    compute_dtype: torch.dtype | None = None,
) -> Tensor:
    """The centroids of `value` under `softmax(scale · score(query, key) + attn_mask)`.

    It stands in for torch's `scaled_dot_product_attention`. One kernel takes the scores, the
    softmax and the centroid, so `[L, S]` is never held, and it skips the tiles that are wholly
    masked. It computes in float32, also for halves and under autocast, and in float64 just where
    float32 would lose digits. A query that may see no key gives the origin.

    Args:
        query: points `[..., H, L, d]`. The leading dimensions, which may be absent, broadcast with
            those of the next two.
        key: points `[..., H, S, d]`.
        value: points `[..., H, S, d_v]`.
        k: the curvature, at most 0: one number, or `[H, 1, 1]` for each head's own.
        score: `"minkowski"` for Minkowski's product, as in Hypformer and HELM; `"distance"` for
            `-dist(query, key)`, as in Hyperbolic Neural Networks++; or `"squared_distance"`.
        scale: `1/√d` by default. It may be `[H, 1, 1]` too. Hypformer's is `2/scale`.
        attn_mask: it broadcasts to `[..., H, L, S]`. True marks the pairs that take part, and
            floats are added to the logits. For padding, give `[B, 1, 1, S]`. For queries that
            follow cached keys, give torch's `causal_lower_right(L, S)`.
        dropout_p: the share of the pairs that are dropped.
        is_causal: whether query i sees only the keys up to i. It may be combined with a mask.
        enable_gqa: whether a head of keys and of values may serve a run of the query's heads.
        compute_dtype: float32 or a half hands Minkowski's scores to torch's own attention, in that
            dtype. The result then errs by about its epsilon times `cosh(x)²`.

    Returns:
        Points `[..., H, L, d_v]`.

    Examples:
        At a large scale, a query takes the value of its nearest key.

        >>> keys, values = torch.tensor([[1.0], [-1.0]]), torch.tensor([[3.0], [7.0]])
        >>> query = torch.tensor([[-0.9]])
        >>> lorentz.attention(query, keys, values, -1.0, score="distance", scale=50.0)
        tensor([[7.]])
    """
    _checks.check_floats(query=query, key=key, value=value)
    _checks.check_choice("score", score, SCORES)
    if not (isinstance(dropout_p, Real | Tensor) and 0 <= dropout_p <= 1):
        raise ValueError(f"dropout_p must be a number from 0 to 1, got {dropout_p!r}")
    _check_compute_dtype(compute_dtype, score)
    points = _broadcast(query, key, value, enable_gqa)
    if compute_dtype is not None:
        points = [x.to(compute_dtype) for x in points]
    leading, first = points[0].shape[:-2], points[0]
    if hasattr(attn_mask, "seq_len_kv"):  # torch's `CausalBias`, whose own entries mean nothing
        attn_mask = _from_causal_bias(attn_mask, first, key.shape[-2])
        is_causal = is_causal or attn_mask is None
    mask = None if attn_mask is None else _additive_mask(attn_mask, first, key.shape[-2])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    numbers = _by_head("k", hyperbolic(k), first), _by_head("scale", scale, first)
    given = *map(_in_four_axes, points), *numbers, mask

    if compute_dtype in (None, torch.float64):
        seed = draw_seed(query) if dropout_p else None
        options = score, bool(is_causal), float(dropout_p)
        out = RUN["lorentz_space_attention"](*given, seed, None, *options)
    else:
        out = _by_torch(*given, is_causal=is_causal, dropout_p=dropout_p)
    return (out if len(leading) == 2 else out.view(*leading, *out.shape[2:])).to(query.dtype)


def _check_compute_dtype(dtype: object, score: str) -> None:
    if dtype is not None and dtype not in _checks.FLOATS:
        raise TypeError(f"compute_dtype must be a floating dtype or None, got {dtype!r}")
    if dtype not in (None, torch.float64) and score != "minkowski":
        raise ValueError(
            f"compute_dtype={dtype} needs score='minkowski', since torch's own attention has no "
            f"{score}: leave it out"
        )


def _broadcast(query: Tensor, key: Tensor, value: Tensor, has_groups: bool) -> list[Tensor]:
    """Checks the points' shapes, and gives all three the same leading dimensions."""
    for name, x in ("query", query), ("key", key), ("value", value):
        _checks.check_shape(name, x, x.dim() >= 2 and x.shape[-1] >= 1, "[..., L, d] with d >= 1")
    width, count = query.shape[-1], key.shape[-2]
    _checks.check_shape("key", key, key.shape[-1] == width, "[..., S, {}], as query's", width)
    _checks.check_shape("value", value, value.shape[-2] == count, "[..., {}, d_v], as key's", count)
    if has_groups:
        key, value = _for_each_head("key", key, query), _for_each_head("value", value, query)
    points = [query, key, value]
    if all(x.dim() == query.dim() and x.shape[:-2] == query.shape[:-2] for x in (key, value)):
        return points
    try:
        leading = torch.broadcast_shapes(*(x.shape[:-2] for x in points))
    except RuntimeError:
        shapes = " and ".join(str(list(x.shape)) for x in points)
        raise ValueError(
            "query, key and value must have leading dimensions that broadcast, or groups of heads "
            f"with enable_gqa=True, got shapes {shapes}"
        ) from None
    return [x.expand(*leading, -1, -1) for x in points]


def _for_each_head(name: str, x: Tensor, query: Tensor) -> Tensor:
    if min(x.dim(), query.dim()) < 3 or x.shape[-3] == query.shape[-3]:
        return x
    heads, groups = query.shape[-3], x.shape[-3]
    divides = groups > 0 and heads % groups == 0
    _checks.check_shape(name, x, divides, "[..., G, S, d] with a G that divides {}", heads)
    return x.repeat_interleave(heads // groups, -3)


def _in_four_axes(x: Tensor) -> Tensor:
    """As `[batches, heads, L, d]`."""
    return x.flatten(0, -4) if x.dim() >= 4 else x[(None,) * (4 - x.dim())]


def _broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size == 1 or size == full for size, full in sizes)


def _by_head(name: str, number: float | Tensor, query: Tensor) -> Tensor:
    """A curvature or a scale, as float64 `[batches, heads]`."""
    leading = query.shape[:-2]
    if isinstance(number, Tensor) and number.numel() != 1:
        _checks.check_dense(name, number)
        expected = "[], or [H, 1, 1] for each head's own among {} (this op has none per row)"
        fits = _broadcasts_to(number.shape, (*leading, 1, 1))
        _checks.check_shape(name, number, fits, expected, leading)
        if _checks.is_readable(number) and not number.isfinite().all():
            raise ValueError(f"{name} must be finite, got {number.flatten().tolist()}")
        numbers = row_numbers(name, number[..., 0], leading, query).view(*leading, 1, 1)
    else:
        numbers = curvature(number, query) if name == "k" else scalar(name, number, query)
    return _in_four_axes(numbers.expand(*leading, 1, 1))[:, :, 0, 0].contiguous()


def _from_causal_bias(bias: Any, query: Tensor, keys: int) -> Tensor | None:
    """The mask that it stands for, or None if that is the one of `is_causal`."""
    length, given = query.shape[-2], (bias.seq_len_q, bias.seq_len_kv)
    if given != (length, keys):
        raise ValueError(f"attn_mask must be made for the lengths {(length, keys)}, got {given}")
    if bias.variant.name == "UPPER_LEFT" or length == keys:
        return None
    return query.new_ones(length, keys, dtype=torch.bool).tril(keys - length)


def _additive_mask(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """The mask as floats `[batches or 1, heads or 1, L or 1, S]`."""
    _checks.check_dense("attn_mask", mask)
    _checks.check_device("attn_mask", mask.device, "query", query)
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"attn_mask must have dtype bool or a floating one, got {mask.dtype}")
    whole = (*query.shape[:-1], keys)
    _checks.check_shape(
        "attn_mask", mask, _broadcasts_to(mask.shape, whole), "that broadcasts to {}", whole
    )
    if not (mask.requires_grad or _checks.is_traced() or _checks.is_transformed()):
        # Its conversion would fill out the axes along which it is only expanded.
        mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    if mask.dtype == torch.bool:
        mask = query.new_zeros(()).where(mask, -math.inf)
    elif mask.dtype != query.dtype:
        mask = mask.to(torch.promote_types(query.dtype, torch.float32))
    if query.dim() > 4 and mask.dim() > 3:
        mask = mask.expand(*query.shape[:-3], -1, -1, -1)
    return _in_four_axes(mask).expand(-1, -1, -1, keys)


def _by_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: Tensor,
    scale: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    dropout_p: float,
) -> Tensor:
    """Minkowski's scores through `scaled_dot_product_attention`, from the op's arguments."""
    k, scale = k[..., None, None], scale[..., None, None].to(query.dtype)
    # Less a number for each query, the product is ⟨query, key⟩ - cosh(query) rise(key).
    rise = rise_of(key, k)
    keys = torch.cat([torch.zeros_like(rise), -rise, key], -1)
    terms = to_terms(value, k)
    if mask is not None:
        mask = mask.to(query.dtype)
        if is_causal:  # torch takes only one of the two
            is_seen = mask.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
            mask, is_causal = mask.where(is_seen, -math.inf), False
    attend = partial(flat_attention, dropout_p=dropout_p, is_causal=is_causal, scale=1.0)
    total = outside_autocast(attend, *map(_padded, (to_terms(query, k) * scale, keys, terms)), mask)
    return from_sum(total[..., : terms.shape[-1]], k)


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % _GPU_HEAD_MULTIPLE)) if x.is_cuda else x
