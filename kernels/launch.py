"""The host's side of every kernel: operands, tile sizes, the grid and the launch."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from .language import INTERPRETED, static

VECTOR_BYTES = 16  # the widest load of a thread

# The interpreter's time goes with the number of tiles, not their size, so there they grow.
GROW_TILES = bool(INTERPRETED)


def launch(
    kernel: Any, programs: int, *args: Any, warps: int, registers: int | None = None, **named: Any
) -> None:
    """Run on the device of the first tensor, in torch's current stream there.

    `registers` caps those of a thread, on NVIDIA's cards only.
    """
    if programs == 0:
        return
    first = next(arg for arg in (*args, *named.values()) if isinstance(arg, Tensor))
    named = {name: static(arg) for name, arg in named.items()}
    # Like a GPU, the interpreter should say nothing of the NaNs that `tl.where` discards.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(first):
        if registers and not INTERPRETED and _target() == "cuda":
            named["maxnreg"] = registers
        kernel[(programs,)](*map(static, args), **named, num_warps=warps, enable_fp_fusion=True)


def _target() -> str:
    return triton.runtime.driver.active.get_current_target().backend


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def tile_size(on_gpu: int, extent: int, largest: int) -> int:
    """The side of a tile over `extent` items. On a GPU it is fixed, so nothing is recompiled."""
    return max(on_gpu, min(power_of_two(extent), largest)) if GROW_TILES else on_gpu


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def blocks(extent: int, size: int) -> int:
    return -(-extent // size)


def dense(x: Tensor) -> Tensor:
    """Contiguous and aligned for the widest loads; a copy only if need be."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % VECTOR_BYTES else x


def dense_rows(x: Tensor) -> tuple[Tensor, int]:
    """`dense` with its row stride, which is 0 if one row is expanded to all."""
    if x.shape[0] > 1 and x.stride(0) == 0:
        return dense(x[:1]), 0
    return dense(x), x.shape[1:].numel()


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
