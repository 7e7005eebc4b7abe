"""The layers' dense product and dropout."""

import torch
from torch import Tensor

from fmgnn_fast.backends.reference.dropout import factors
from fmgnn_fast.backends.reference.precision import like, working_dtype


def linear(x: Tensor, weight: Tensor, relu: bool) -> Tensor:
    return torch.nn.functional.linear(x.relu() if relu else x, weight)


def dropout(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    return like(x, x * factors(seed, x.shape[0], x.shape[2], rate, working_dtype(x)))


def dropout_linear(x: Tensor, weight: Tensor, seed: Tensor, rate: float, relu: bool) -> Tensor:
    return linear(dropout(x.relu() if relu else x, seed, rate), weight, False)
