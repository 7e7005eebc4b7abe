"""The host's side of every kernel: operands, tile sizes, the grid and the launch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from torch import Tensor

from .language import INTERPRETED, static

T = TypeVar("T")

VECTOR_BYTES = 16  # the widest load of a thread

# The interpreter's time goes with the number of tiles, not their size, so there they grow.
GROW_TILES = bool(INTERPRETED)

# Triton's own search for a compiled kernel takes several times as long as the launch. So for each
# kind of launch: the kernel that it found, and the names of the arguments that follow `args`.
_found: dict[tuple[Any, ...], tuple[Any, list[str]]] = {}
_MOST_REMEMBERED = 4096


def launch(
    kernel: Any, programs: int, *args: Any, warps: int, registers: int | None = None, **named: Any
) -> None:
    """Run on the device of the first tensor, in torch's current stream there.

    `registers` caps those of a thread, on NVIDIA's cards only.
    """
    if programs == 0:
        return
    if INTERPRETED.value:
        # Like a GPU, the interpreter should say nothing of the NaNs that `tl.where` discards.
        with np.errstate(all="ignore"):
            kernel[(programs,)](*args, **named)
        return
    values = (*args, *named.values())
    for value in values:
        first = value[0] if type(value) is tuple else value
        if isinstance(first, Tensor):
            break
    # This is `torch.cuda.device_of`, without its five calls in Python.
    previous = torch.cuda._exchange_device(first.get_device())
    try:
        device = triton.runtime.driver.active.get_current_device()
        kind = kernel.fn, device, warps, registers, tuple(named), _specialized_on(values)
        if found := _found.get(kind):
            compiled, names = found
            compiled[programs, 1, 1](*args, *map(named.__getitem__, names))
            return
        on_nvidia = triton.runtime.driver.active.get_current_target().backend == "cuda"
        compiled = kernel[(programs,)](
            *map(static, args),
            **{name: static(arg) for name, arg in named.items()},
            **({"maxnreg": registers} if registers and on_nvidia else {}),
            num_warps=warps,
            enable_fp_fusion=True,
        )
    finally:
        torch.cuda._maybe_exchange_device(previous)
    # On AMD's cards Triton also specializes on the size of each storage.
    if on_nvidia and compiled is not None and len(values) == len(kernel.arg_names):
        if len(_found) >= _MOST_REMEMBERED:
            _found.clear()
        _found[kind] = compiled, kernel.arg_names[len(args) :]


def planned(plan: Callable[..., T]) -> Callable[..., T]:
    """Keeps the results of a function that chooses tiles from hashable arguments."""
    kept = functools.lru_cache(_MOST_REMEMBERED)(lambda grow, *args: plan(*args))
    return lambda *args: kept(GROW_TILES, *args)


def _specialized_on(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that may choose the compiled kernel: a tensor's dtype and alignment, and other values."""
    traits: list[Any] = []
    for x in values:
        if isinstance(x, Tensor):
            traits += x.dtype, x.data_ptr() % VECTOR_BYTES == 0
        else:
            traits += type(x), _specialized_on(x) if isinstance(x, tuple) else x
    return tuple(traits)


@functools.cache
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
