"""The layers' dense product. Not public: it gives what `F.linear` gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import backends
from fmgnn_fast.backends import reference
from fmgnn_fast.ops._dropout import draw_seed, dropout
from fmgnn_fast.ops._registry import RUN

# Past this the weight leaves the cache, and BLAS, which blocks it, is faster.
_MOST_WEIGHTS = 128 * 256


def linear(x: Tensor, weight: Tensor, relu: bool = False, rate: float = 0.0) -> Tensor:
    """`x Wᵀ`, after a ReLU or dropout at this rate, or both. The kernel keeps neither's result."""
    fits = (
        x.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and x.shape[-1] == weight.shape[1]
        and 0 < weight.numel() <= _MOST_WEIGHTS
        and not torch.is_autocast_enabled("cpu")
    )
    if not (fits and backends.backend_for(x) == "cpu"):
        return reference.linear(dropout(x, rate) if rate else x, weight, relu)
    if rate:
        rows = x if x.dim() == 3 else x[:, None]
        out = RUN["dropout_linear"](rows, weight, draw_seed(x), float(rate), relu)
        return out if x.dim() == 3 else out.squeeze(1)
    if x.dim() == 2:
        return RUN["linear"](x, weight, relu)
    return RUN["linear"](x.flatten(0, -2), weight, relu).unflatten(0, x.shape[:-1])


def widened(x: Tensor) -> Tensor:
    """In float32 if it is a half."""
    return x if x.itemsize >= 4 else x.float()


def unrounded(product: Callable[..., Tensor], first: Tensor, *others: Any) -> Tensor:
    """`product(first, *others)` out of autocast's reach, for a result that later cancels."""
    device = first.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return product(first, *others)
    with torch.autocast(device, enabled=False):
        return product(first, *others)
