"""The dtypes in which the reference computes."""

import math

import torch
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """Converts to the widest dtype of the device.

    Ops that lack the model's limits need every digit, since `1 + k‖x‖²` cancels.
    """
    return x.to(_widest(x))


def _widest(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_mps else torch.float64


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def like(first: Tensor, result: Tensor) -> Tensor:
    """The result as an op returns it: contiguous, and in the dtype of its first argument."""
    return result.to(first.dtype).contiguous()


def finite_or_nan(k: Tensor) -> Tensor:
    """Turns an infinite `k` into NaN.

    On a GPU it comes unchecked, and two formulas would turn it into zeros.
    """
    return k.where(k.isfinite(), math.nan)
