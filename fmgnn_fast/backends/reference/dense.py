"""The layers' dense product and dropout."""

import torch
from torch import Tensor

from fmgnn_fast.backends.reference.dropout import factors
from fmgnn_fast.backends.reference.precision import like, working_dtype


def linear(x: Tensor, weight: Tensor, relu: bool) -> Tensor:
    rows = x.to(working_dtype(x))
    return like(x, torch.nn.functional.linear(rows.relu() if relu else rows, weight.to(rows.dtype)))


def dropout(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    return like(x, x * factors(seed, x.shape[0], x.shape[2], rate, working_dtype(x)))


def dropout_linear(x: Tensor, weight: Tensor, seed: Tensor, rate: float, relu: bool) -> Tensor:
    rows = x.to(working_dtype(x))
    return like(x, linear(dropout(rows.relu() if relu else rows, seed, rate), weight, False))
