"""The layers' dense product. Not public: it gives what `F.linear` gives."""

import torch
from torch import Tensor

from fmgnn_fast import backends
from fmgnn_fast.backends import reference
from fmgnn_fast.ops._registry import RUN

# Past this the weight leaves the cache, and BLAS, which blocks it, is faster.
_MOST_WEIGHTS = 128 * 256


def linear(x: Tensor, weight: Tensor, relu: bool = False) -> Tensor:
    """`x Wᵀ`, or `relu(x) Wᵀ` without keeping `relu(x)`."""
    fits = (
        x.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and x.shape[-1] == weight.shape[1]
        and 0 < weight.numel() <= _MOST_WEIGHTS
        and not torch.is_autocast_enabled("cpu")
    )
    if not (fits and backends.backend_for(x) == "cpu"):
        return reference.linear(x, weight, relu)
    return RUN["linear"](x.flatten(0, -2), weight, relu).unflatten(0, x.shape[:-1])
