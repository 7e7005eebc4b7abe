"""What the kernels add to Triton's language: device functions, stores and tuples as vectors.

Triton rounds a float to float32 when it is assigned or compared, but not in arithmetic with a
tensor. So a constant stands to the right of a tensor, or goes through `constant`.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ADD = tl.standard._sum_combine

# For `while condition(c, disable_licm=True)`: invariants hoisted out of a long loop hold their
# registers throughout, and spill. Triton 3.6 would interpret `tl.condition` as always true.
condition: Any = (lambda value, disable_licm: value) if INTERPRETED else tl.condition


def inline(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a device function.

    The interpreter would patch the whole language again at each call, which takes far longer than
    most of these functions. The kernel's launch has done that already.
    """
    jitted = triton.jit(function)
    return jitted.rewrite() if INTERPRETED else jitted


@dataclass(frozen=True)
class _Static:
    settings: Any

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_") or name == "settings":
            raise AttributeError(name)
        return tl.constexpr(static(getattr(self.settings, name)))


def static(value: Any) -> Any:
    """Lets the compiler take a frozen dataclass's attributes as constants; other values pass."""
    return _Static(value) if is_dataclass(value) and not INTERPRETED else value


def static_global(value: Any) -> Any:
    return value if INTERPRETED else tl.constexpr(static(value))


@inline
def total(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.sum`, without that same cost in the interpreter."""
    return tl.reduce(x, AXIS, _ADD)


@inline
def any_of(mask: tl.tensor) -> tl.tensor:
    return total(total(mask.to(tl.int32), 1), 0) > 0


@inline
def constant(VALUE: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.full(like.shape, VALUE, like.dtype)


@inline
def or_nan(keep: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(keep, x, float("nan"))


@inline
def store(
    pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr = None
) -> None:
    """Round to the nearest number of the pointer's type, and store."""
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:  # where the cast truncates
        bits = or_nan(value == value, value).to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        value = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask, eviction_policy=POLICY)


@inline
def accumulate(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Add to memory that this program alone owns. Put a barrier between two adds to one place."""
    store(pointer, tl.load(pointer, mask, other=0) + value, mask)


@inline
def repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    result = ()
    for _ in tl.static_range(COUNT):
        result += (x,)
    return result


@inline
def replaced(a: tl.tuple, AT: tl.constexpr, x: tl.tensor) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(a)):
        result += (x if i == AT else a[i],)
    return result


@inline
def added(a: tl.tuple, AT: tl.constexpr, x: tl.tensor) -> tl.tuple:
    return replaced(a, AT, a[AT] + x)


@inline
def scaled(a: tl.tuple, scale: tl.tensor) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(a)):
        result += (a[i] * scale,)
    return result


@inline
def plus_scaled(a: tl.tuple, b: tl.tuple, scale: tl.tensor) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(a)):
        result += (a[i] + b[i] * scale,)
    return result


@inline
def inner(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    result = a[0] * b[0]
    for i in tl.static_range(1, len(a)):
        result += a[i] * b[i]
    return result
