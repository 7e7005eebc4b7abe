"""The layers' dropout, which stores a seed in place of a mask. Not public."""

import torch
from torch import Generator, Tensor

from fmgnn_fast.ops._registry import RUN


def draw_seed(like: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws a seed from this generator, or else from torch's generator of the device.

    Checkpoints and CUDA graphs know to replay that.
    """
    if generator is None:  # the compiler traces only the call that names no generator
        return torch.randint(2**32, (2,), device=like.device)
    return torch.randint(2**32, (2,), generator=generator, device=like.device)


def dropout(x: Tensor, rate: float, generator: Generator | None = None) -> Tensor:
    """Applies dropout. For `[N, M, d]` it drops the same entries in each manifold."""
    # Where each entry has a draw of its own, one long row keeps the lanes full.
    rows = x if x.dim() == 3 else x.reshape(1, 1, x.numel())
    return RUN["dropout"](rows, draw_seed(x, generator), float(rate)).view(x.shape)
