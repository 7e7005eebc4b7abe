"""x times dropout's mask, drawn from a seed and the position. Backward draws it again.

docs/formulas.md defines the mask, and every back end draws the same one.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .language import inline, store
from .launch import VECTOR_BYTES, blocks, dense, launch, tile_size

_WARPS = 4


@inline
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@inline
def is_kept(position: tl.tensor, seed: tl.tensor, least_kept: tl.tensor) -> tl.tensor:
    inner = mix((position + tl.load(seed)).to(tl.uint32))
    draw = mix(inner + ((position >> 32) + tl.load(seed + 1)).to(tl.uint32))
    return draw.to(tl.int64) >= least_kept


@triton.jit(do_not_specialize=["least_kept", "scale"])
def dropout_kernel(
    x: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    positions: tl.int64,
    least_kept: tl.int64,
    scale: tl.float64,
    COPIES: tl.constexpr,
    ENTRIES: tl.constexpr,  # of one copy; it is not read if there is only one
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = position < positions
    WORKING: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    factor = tl.where(is_kept(position, seed, least_kept), tl.full((BLOCK,), scale, WORKING), 0)
    at = position + position // ENTRIES * ((COPIES - 1) * ENTRIES)
    for copy in range(COPIES):
        values = tl.load(x + at + copy * ENTRIES, live, other=0)
        store(out + at + copy * ENTRIES, values.to(WORKING) * factor, live)


def forward(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    rows, copies, entries = x.shape
    x, positions = dense(x), rows * entries if copies else 0
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    block = tile_size(2 * 32 * _WARPS * VECTOR_BYTES // x.element_size(), positions, 2**16)
    mask = int(rate * 2**32), 1 / (1 - rate) if rate < 1 else 0.0
    shape = copies, entries if copies > 1 else 1, block
    arguments = x, dense(seed), out, positions, *mask, *shape
    launch(dropout_kernel, blocks(positions, block), *arguments, warps=_WARPS)
    return out


def backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, seed: Tensor, rate: float
) -> tuple[Tensor]:
    return (forward(grad, seed, rate),)
