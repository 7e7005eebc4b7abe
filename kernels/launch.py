"""The host's side of every kernel: operands, tile sizes, the grid and the launch."""

import functools
from collections.abc import Callable, Iterable
from itertools import repeat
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

# What a kernel's signature says of an argument: `do_not_specialize`, nothing, or `tl.constexpr`.
_FREE, _SPECIALIZED, _CONSTANT = range(3)
_known_roles: dict[tuple[Any, ...], list[int]] = {}
_NUMBERS = {int, float, bool}


def _switch_device(index: int) -> int:
    """Makes a GPU the current one, and returns the one that was. The CPU's -1 changes nothing."""
    if index < 0:
        return index
    previous = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous


# torch's own are quicker, but private.
_enter_device = getattr(torch.cuda, "_exchange_device", _switch_device)
_leave_device = getattr(torch.cuda, "_maybe_exchange_device", _switch_device)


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
    previous = _enter_device(first.get_device())
    try:
        device = triton.runtime.driver.active.get_current_device()
        names = tuple(named)
        traits = _specialized_on(values, _roles(kernel, len(args), names))
        kind = kernel.fn, device, warps, registers, names, traits
        if found := _found.get(kind):
            compiled, in_order = found
            compiled[programs, 1, 1](*args, *map(named.__getitem__, in_order))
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
        _leave_device(previous)
    # On AMD's cards Triton also specializes on the size of each storage.
    if on_nvidia and compiled is not None and len(values) == len(kernel.arg_names):
        if len(_found) >= _MOST_REMEMBERED:
            _found.clear()
        _found[kind] = compiled, kernel.arg_names[len(args) :]


def planned(plan: Callable[..., T]) -> Callable[..., T]:
    """Keeps the results of a function that chooses tiles from hashable arguments."""
    kept = functools.lru_cache(_MOST_REMEMBERED)(lambda grow, *args: plan(*args))
    return lambda *args: kept(GROW_TILES, *args)


def _roles(kernel: Any, positional: int, names: tuple[str, ...]) -> list[int]:
    """Lists what the kernel's signature says of each argument of a call, in the call's order."""
    key = kernel.fn, positional, names  # a kernel's own hash is worked out in Python
    if (roles := _known_roles.get(key)) is None:
        of_name = {
            p.name: _CONSTANT if p.is_constexpr else _FREE if p.do_not_specialize else _SPECIALIZED
            for p in kernel.params
        }
        given = [*kernel.arg_names[:positional], *names]
        roles = _known_roles[key] = [of_name[name] for name in given]
    return roles


def _specialized_on(values: tuple[Any, ...], roles: Iterable[int]) -> tuple[Any, ...]:
    """The key of a compiled kernel.

    It holds no more than Triton specializes on, since a mini-batch's sizes change every time.

    Triton takes a constant's value, a tensor's dtype and alignment, and a number's type. Of an
    integer it also notes whether it is 1 or a multiple of 16, unless it is told not to.
    """
    traits: list[Any] = []
    for x, role in zip(values, roles, strict=False):
        kind = type(x)
        if isinstance(x, Tensor):
            traits += x.dtype, x.data_ptr() % VECTOR_BYTES == 0
        elif isinstance(x, tuple):  # inside one, Triton specializes even where it is told not to
            traits += kind, _specialized_on(x, repeat(max(role, _SPECIALIZED)))
        elif role == _CONSTANT or kind not in _NUMBERS:
            traits += kind, x
        elif kind is int:
            traits += -(2**31) <= x < 2**31, x < 2**63, role and (x == 1, x % 16 == 0)
        else:
            traits.append(kind)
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
    """Returns `x` contiguous and aligned for the widest loads, and copies it only if need be."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % VECTOR_BYTES else x


def dense_rows(x: Tensor) -> tuple[Tensor, int]:
    """`dense` with its row stride, which is 0 if one row is expanded to all."""
    if x.shape[0] > 1 and x.stride(0) == 0:
        return dense(x[:1]), 0
    return dense(x), x.shape[1:].numel()


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
