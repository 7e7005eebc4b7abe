"""Float32 matrix products in oneDNN, which on AMD's processors is twice as fast as torch's BLAS."""

import torch
from torch import Tensor

from fmgnn_fast._torch_internals import onednn_linear

_LEAST_WORK = 2**23  # multiplications; with fewer, oneDNN's set-up costs more than it saves


def quick_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, in oneDNN where that suits them. It has no gradient."""
    suits_onednn = (
        a.is_cpu
        and a.dtype == torch.float32
        and len(a) * b.numel() >= _LEAST_WORK
        and (b.is_contiguous() or b.T.is_contiguous())
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    )
    return onednn_product(a, b) if suits_onednn and onednn_linear is not None else a @ b


def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    return onednn_linear(a, b.T, None, "none", [], "")
