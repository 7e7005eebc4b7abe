"""A midpoint is a weighted sum of (time, space) = (λ - 1, λ x), taken back to the chart of x.

Conventions as in `formulas`. The result of `from_sum` has 0 in the time's place.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmgnn_fast.backends.reference.formulas import (
    conformal_denom,
    root,
    square,
)


def conformal_factor(x: Tensor, k: Tensor) -> Tensor:
    return 2 / conformal_denom(x, k)


def from_sum(total: Tensor, k: Tensor) -> Tensor:
    time, space = total[..., :1], total[..., 1:]
    length = root((time.square() + k * square(space)).clamp_min(0))
    below = time + torch.where((time < 0) & (k <= 0), -length, length)
    return pad(space / below.masked_fill(below == 0, torch.inf), (1, 0))
