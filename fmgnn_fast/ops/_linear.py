"""The layers' dense product. Not public: it gives what `F.linear` gives."""

import torch
from torch import Generator, Tensor

from fmgnn_fast import _checks, backends
from fmgnn_fast.ops._dropout import draw_seed, dropout
from fmgnn_fast.ops._registry import RUN

# Past this the weight leaves the cache, and BLAS, which blocks it, is faster.
_MOST_WEIGHTS = 128 * 256


def linear(
    x: Tensor,
    weight: Tensor,
    relu: bool = False,
    rate: float = 0.0,
    generator: Generator | None = None,
) -> Tensor:
    """`x Wᵀ`, after a ReLU or dropout at this rate, or both. The kernel keeps neither's result."""
    if weight.is_cpu and torch.is_autocast_enabled("cpu"):
        half = torch.get_autocast_dtype("cpu")
        x, weight = (one if one.dtype == torch.float64 else one.to(half) for one in (x, weight))
    fits = x.dtype == weight.dtype and x.shape[-1] == weight.shape[1]
    if not (fits and suits_the_kernel(x, weight)):
        _checks.check_device("weight", weight.device, "x", x)  # torch's matmul lets `meta` pass
        x = dropout(x, rate, generator) if rate else x
        return torch.nn.functional.linear(x.relu() if relu else x, weight)
    if rate:
        rows = x if x.dim() == 3 else x[:, None]
        out = RUN["dropout_linear"](rows, weight, draw_seed(x, generator), float(rate), relu)
        return out if x.dim() == 3 else out.squeeze(1)
    if x.dim() == 2:
        return RUN["linear"](x, weight, relu)
    return RUN["linear"](x.flatten(0, -2), weight, relu).unflatten(0, x.shape[:-1])


def suits_the_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether the `cpu` back end runs here, and the weight stays in its cache."""
    is_small = weight.is_cpu and 0 < weight.numel() <= _MOST_WEIGHTS
    return is_small and backends.backend_for(x) == "cpu"
