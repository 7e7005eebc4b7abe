"""Dropout's mask as a function of a seed and a position. docs/formulas.md defines it."""

import torch
from torch import Tensor

_WORD = 2**32 - 1


def kept(seed: Tensor, positions: Tensor, rate: float) -> Tensor:
    """Whether each position is kept. The arithmetic is that of 32-bit words, held in int64."""
    inner, outer = (seed & _WORD).unbind()
    draws = _mix(_mix(positions + inner) + (positions >> 32) + outer)
    return draws >= int(rate * 2**32)


def factors(seed: Tensor, rows: int, entries: int, rate: float, dtype: torch.dtype) -> Tensor:
    """Returns the mask `[rows, 1, entries]`, whose entries are 0 or `1 / (1 - rate)`."""
    positions = torch.arange(rows * entries, device=seed.device).view(rows, 1, entries)
    return kept(seed, positions, rate).to(dtype) * (1 / (1 - rate) if rate < 1 else 0)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)
