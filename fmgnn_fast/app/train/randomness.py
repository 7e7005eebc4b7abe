"""A run draws from generators of its own, so that no other thread can change its result."""

from typing import Any

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

from fmgnn_fast.app.files.matrices import with_values

_LEVELS = 2**16
_DRAWS = {"uniform_", "normal_", "bernoulli_", "random_"}


class DrawingFrom(TorchFunctionMode):
    """Makes the initialisers of the layers that this thread builds draw from one generator."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs or func.__name__ in _DRAWS:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class Dropout(torch.nn.Module):
    """Dropout from few random bits. On a CPU, torch's takes half of a step on a bag of words.

    Of sparse CSR it drops only stored values, and of `[N, M, d]` the same ones in each manifold.
    """

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share
        self.generator: Generator | None = None

    def forward(self, x: Tensor, share: float | None = None) -> Tensor:
        dropped = round((self.share if share is None else share) * _LEVELS)
        if not (self.training and dropped):
            return x
        if x.layout == torch.sparse_csr:
            return with_values(x, self.forward(x.values(), share))
        if dropped == _LEVELS:
            return x * 0
        shape = (x[:, :1] if x.dim() == 3 else x).shape
        draws = x.new_empty(shape.numel() // 4 + 1, dtype=torch.int64)  # each decides four values
        levels = draws.random_(-(2**63), None, generator=self.generator).view(torch.int16)
        kept = levels[: shape.numel()].view(shape) >= dropped - _LEVELS // 2
        return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
