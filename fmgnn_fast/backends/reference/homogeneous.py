"""Stereographic points as `(time, space) = (λ - 1, λ x)`. Conventions as in `formulas`.

A stereographic vector has a time here too. It is ignored in an argument, and 0 in a result.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmgnn_fast.backends.reference.formulas import (
    conformal_denom,
    dot,
    root,
    sin_ratio,
    sqdist,
    square,
)


def lift(x: Tensor, k: Tensor) -> Tensor:
    factor = 2 / conformal_denom(x[..., 1:], k)
    return torch.cat([factor - 1, factor * x[..., 1:]], -1)


def midpoint(total: Tensor, k: Tensor) -> Tensor:
    time, space = total[..., :1], total[..., 1:]
    length = root((time.square() + k * square(space)).clamp_min(0))
    below = time + torch.where((time < 0) & (k <= 0), -length, length)
    return pad(space / below.masked_fill(below == 0, torch.inf), (1, 0))


def tangent(x: Tensor, total: Tensor, k: Tensor) -> Tensor:
    x, time, space = x[..., 1:], total[..., :1], total[..., 1:]
    return pad(conformal_denom(x, k) * space / 2 - (k * dot(x, space) + time) * x, (1, 0))


def arc_ratio(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return 1 / sin_ratio(k * sqdist(x, y, k))
