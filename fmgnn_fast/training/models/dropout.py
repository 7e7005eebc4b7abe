"""Dropout from fewer random bits. On a CPU, torch's takes half of a step on a bag of words."""

import torch
from torch import Tensor

from fmgnn_fast.nn._sparse import with_values

_LEVELS = 2**16


def dropout(x: Tensor, share: float) -> Tensor:
    """Of sparse CSR it drops only stored values. One 64-bit draw decides on four values."""
    dropped = round(share * _LEVELS)
    if not dropped:
        return x
    if x.layout == torch.sparse_csr:
        return with_values(x, dropout(x.values(), share))
    if dropped == _LEVELS:
        return x * 0
    draws = x.new_empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - _LEVELS // 2
    return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
