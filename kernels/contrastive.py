"""The contrastive loss of `x [N, d]` and `y [N, d]` on the hyperboloid, a strip of rows at a time.

The all-pairs kernels give a strip's distances and take their gradients back. PyTorch's own kernels
do the softmax between them. `scalars` holds k, then the scale.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import all_pairs
from .formulas.lorentz_pairs import GEODESIC
from .formulas.lorentz_space import dist
from .launch import working_dtype
from .row_kernel import RowCall

_STRIP_PAIRS = 2**23


def forward(x: Tensor, y: Tensor, scalars: Tensor, result: Tensor | None) -> Tensor:
    return _losses(*_widened(x, y), scalars).to(x.dtype)


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    scalars: Tensor,
    result: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    x, y = _widened(x, y)
    # A half has too few digits for an exponent.
    losses = result if result is not None and result.dtype == x.dtype else _losses(x, y, scalars)
    k, scale, grad = scalars[:1], scalars[1], grad.to(x.dtype)
    matched = _matched(x, y, k)
    d_matched = -scale * (grad * (-losses).expm1()).sum(1)
    d_x, d_y, d_scalars = x.new_empty(x.shape), y.new_zeros(y.shape), torch.zeros_like(scalars)
    for rows, distances in _strips(x, y, k):
        d_distances = torch.zeros_like(distances)
        for side, place in enumerate([(rows, None), (None, slice(None))]):
            lead = matched[place] - distances
            shares = (scale * lead - losses[:, side][place]).exp_().mul_(grad[:, side][place])
            shares.diagonal(rows.start).zero_()
            if needs[2]:
                d_scalars[1] += (shares * lead).sum()
            d_distances -= shares.mul_(scale)
        d_distances.diagonal(rows.start).copy_(d_matched[rows])
        of_x, of_y, of_k = all_pairs.backward(
            GEODESIC, d_distances[None], needs, x[None, rows], y[None], k
        )
        d_x[rows] = of_x[0]
        if of_y is not None:
            d_y += of_y[0]
        if of_k is not None:
            d_scalars[:1] += of_k
    return d_x, d_y, d_scalars


def _losses(x: Tensor, y: Tensor, scalars: Tensor) -> Tensor:
    k, scale = scalars[:1], scalars[1]
    negatives = x.new_full((len(x), 2), -math.inf)  # log Σ exp(logit), by row and by column
    for rows, distances in _strips(x, y, k):
        logits = distances.mul_(-scale)
        logits.diagonal(rows.start).fill_(-math.inf)
        negatives[rows, 0] = logits.logsumexp(1)
        negatives[:, 1] = negatives[:, 1].logaddexp(logits.logsumexp(0))
    lead = negatives + scale * _matched(x, y, k)[:, None]
    return lead.logaddexp(lead.new_zeros(()))


def _widened(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x.to(working_dtype(x)), y.to(working_dtype(x))


def _matched(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return RowCall(op=dist, result_dims=1, x=x, y=y, k=k).forward()


def _strips(x: Tensor, y: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
    height = max(1, _STRIP_PAIRS // max(1, len(y)))
    for first in range(0, len(x), height):
        rows = slice(first, first + height)
        yield rows, all_pairs.forward(GEODESIC, x[None, rows], y[None], k)[0]
