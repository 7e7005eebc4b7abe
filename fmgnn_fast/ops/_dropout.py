"""The layers' dropout, which stores a seed in place of a mask. Not public."""

import torch
from torch import Tensor

from fmgnn_fast.ops._registry import RUN


def draw_seed(like: Tensor) -> Tensor:
    """Draws a seed from torch's generator of the device.

    Checkpoints and CUDA graphs know to replay that.
    """
    return torch.randint(2**32, (2,), device=like.device)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Applies dropout. For `[N, M, d]` it drops the same entries in each manifold."""
    # Where each entry has a draw of its own, one long row keeps the lanes full.
    rows = x if x.dim() == 3 else x.reshape(1, 1, x.numel())
    return RUN["dropout"](rows, draw_seed(x), float(rate)).view(x.shape)
