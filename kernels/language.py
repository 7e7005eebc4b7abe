"""What the kernels add to Triton's language: device functions, stores and tuples as vectors.

Triton rounds a float to float32 when it is assigned or compared, but not in arithmetic with a
tensor. So a constant stands to the right of a tensor, or goes through `constant`.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import copy
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import is_cuda
from triton.runtime.jit import ConstexprFunction

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TRITON_3_6 = triton.__version__.startswith("3.6.")  # the oldest that we allow
_ADD, _MAX = tl.standard._sum_combine, tl.standard._elementwise_max

# For `while condition(c, disable_licm=True)`: invariants hoisted out of a long loop hold their
# registers throughout, and spill. Triton 3.6 would interpret `tl.condition` as always true.
condition: Any = (lambda value, disable_licm: value) if INTERPRETED else tl.condition


def inline(function: Callable[..., Any]) -> Any:
    """Declares a device function. Use it for every one: `triton.jit` is for kernels alone."""
    jitted = triton.jit(function)
    if INTERPRETED:
        # Called as it is, it would make the interpreter patch the whole language again, which
        # takes far longer than most of these functions. The kernel's launch has done that already.
        return jitted.rewrite()
    return _CompiledPerNesting(jitted) if TRITON_3_6 else jitted


class _CompiledPerNesting(ConstexprFunction):
    """A device function that is compiled anew for each nesting of its tuple arguments.

    Triton 3.6 names each compiled copy of a function after its flattened arguments. It would reuse
    the copy for a 4 × 3 tuple on a 3 × 4 one, and silently compute the wrong thing. So the nesting
    goes into the name. The base class is what makes the compiler hand us each call.
    """

    def __init__(self, jitted: Any) -> None:
        super().__init__(jitted.fn)
        self.jitted = jitted

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key}-per-nesting"

    def __call__(self, *args: Any, _generator: Any, **kwargs: Any) -> Any:
        arguments = self.signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        renamed = copy.copy(self.jitted)
        renamed.__qualname__ += "".join(map(_nesting, arguments.arguments.values()))
        return _generator.call_JitFunction(renamed, args, kwargs)


def _nesting(value: Any) -> str:
    """`((a, b), c)` gives "((__)_)"."""
    return f"({''.join(map(_nesting, value))})" if isinstance(value, tuple | tl.tuple) else "_"


@dataclass(frozen=True)
class _Static:
    """A dataclass whose attributes reach the compiler as constants."""

    settings: Any

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_") or name == "settings":
            raise AttributeError(name)
        return tl.constexpr(static(getattr(self.settings, name)))


def static(value: Any) -> Any:
    """Lets the compiler take a frozen dataclass's attributes as constants; other values pass."""
    return _Static(value) if is_dataclass(value) and not INTERPRETED else value


def static_global(value: Any) -> Any:
    """`static` for a module's constant that device functions read."""
    return value if INTERPRETED else tl.constexpr(static(value))


@inline
def total(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.sum`, which as a jitted function is slow to call in the interpreter (see `inline`)."""
    return tl.reduce(x, AXIS, _ADD)


@inline
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.max`, for the same reason as `total`."""
    return tl.reduce(x, AXIS, _MAX)


@inline
def constant(VALUE: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.full(like.shape, VALUE, like.dtype)


@inline
def empty_sum(like: tl.tensor) -> tl.tensor:
    """Returns -0, the start of a sum that the compiler drops.

    A plain 0 it would have to add, in case the rest is -0.
    """
    return constant(0, like) * -1


@inline
def may_hold(test: tl.tensor) -> tl.tensor:
    """The condition of a branch that only saves work.

    A single test stays as it is, and a test of each row counts as true.
    """
    return tl.full((), 1, tl.int1) if len(test.shape) > 0 else test


@inline
def or_nan(keep: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(keep, x, float("nan"))


@inline
def is_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison: without its sign, a negative number is a huge one."""
    return index.to(tl.int64).to(tl.uint64) < size.to(tl.uint64)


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
def prefetch(pointer: tl.tensor) -> None:
    """Starts to read these places into the L2 cache, on NVIDIA's cards."""
    if not INTERPRETED and is_cuda():
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [pointer], dtype=tl.int32, is_pure=False, pack=1
        )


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
def without(a: tl.tuple, AT: tl.constexpr) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(a)):
        if i != AT:
            result += (a[i],)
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
