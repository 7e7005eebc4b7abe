"""Attention on the hyperboloid: a softmax, and the centroid under it."""

import math

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import dropout, lorentz_space
from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.formulas import square
from fmgnn_fast.backends.reference.precision import finite_or_nan, like, wide


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: Tensor,
    scale: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    _result: object,
    score: str,
    is_causal: bool,
    rate: float,
) -> Tensor:
    queries, keys, values = wide(query), wide(key), wide(value)
    k, scale = finite_or_nan(k)[..., None, None], scale[..., None, None]
    bias = None if mask is None else wide(mask)
    batches, heads, length, width = query.shape
    columns = torch.arange(key.shape[2], device=key.device)

    def of_rows(rows: Tensor) -> Tensor:
        logits = scale * _scores(queries[:, :, rows], keys, k, score)
        is_open = columns <= rows[:, None] + (0 if is_causal else len(columns))
        if bias is not None:
            some = bias if bias.shape[2] == 1 else bias[:, :, rows]
            logits, is_open = logits + some, is_open & (some != -math.inf)
        if seed is not None:
            head = torch.arange(batches * heads, device=key.device).view(batches, heads, 1, 1)
            positions = (head * len(columns) + columns) * length + rows[:, None]
            is_open = is_open & dropout.kept(seed, positions, rate)
        is_blind = ~is_open.any(-1, keepdim=True)
        weights = logits.where(is_open, -math.inf).masked_fill(is_blind, 0).softmax(-1)
        return like(query, _centroids(weights.masked_fill(is_blind, 0), values, k))

    elements = math.prod(key.shape[:3]) * (1 if score == "minkowski" else width)
    rows = torch.arange(length, device=query.device).view(1, 1, -1)
    return in_chunks(lambda some: of_rows(some[0, 0]), rows, dim=2, slice_elements=elements)


def _scores(queries: Tensor, keys: Tensor, k: Tensor, score: str) -> Tensor:
    if score == "minkowski":  # less a number for each query, which the softmax ignores
        return (
            queries @ keys.mT - lorentz_space.cosh_of(queries, k) * lorentz_space.rise(keys, k).mT
        )
    distance = lorentz_space.dist if score == "distance" else lorentz_space.sqdist
    return -distance(queries[..., None, :], keys[..., None, :, :], k[..., None]).squeeze(-1)


def _centroids(weights: Tensor, values: Tensor, k: Tensor) -> Tensor:
    """Each row of `weights` sums to 1, or is all 0."""
    space, time = weights @ values, weights @ lorentz_space.cosh_of(values, k)
    length2 = time.square() + k * square(space)
    # The length is at least 1. Far out, a sum that rounding cannot tell from one point is that one.
    noise = 16 * torch.finfo(time.dtype).eps * time.detach().square()
    is_one_point = (noise > 1e-9) & (length2 - 1 <= noise)
    return space * length2.masked_fill(is_one_point | (time == 0), 1).rsqrt()
