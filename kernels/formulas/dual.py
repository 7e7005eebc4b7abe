"""Numbers as (value, slopes). A row op written on them needs no adjoint.

The slopes are a vector of sparse.py, with an entry for each direction: none in forward.
"""

import triton.language as tl

from ..language import constant, inline
from .elementary import reciprocal, root_and_inverse
from .sparse import plus, select, times, zeros_like


@inline
def fixed(VALUE: tl.constexpr, like: tl.tuple) -> tl.tuple:
    return constant(VALUE, like[0]), zeros_like(like[1])


@inline
def through(a: tl.tuple, f: tl.tuple) -> tl.tuple:
    """f(a), from f's value and slope there."""
    return f[0], times(a[1], f[1])


@inline
def affine(a: tl.tuple, SCALE: tl.constexpr, SHIFT: tl.constexpr = 0) -> tl.tuple:
    value = a[0] * SCALE
    if SHIFT != 0:
        value += SHIFT
    return value, times(a[1], constant(SCALE, a[0]))


@inline
def add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], plus(a[1], b[1], 1)


@inline
def sub(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] - b[0], plus(a[1], b[1], -1)


@inline
def mul(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], plus(times(a[1], b[0]), b[1], a[0])


@inline
def squared(a: tl.tuple) -> tl.tuple:
    return a[0] * a[0], times(a[1], 2 * a[0])


@inline
def div(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    inverse = reciprocal(b[0])
    ratio = a[0] * inverse
    return ratio, times(plus(a[1], b[1], ratio * -1), inverse)


@inline
def choose(mask: tl.tensor, yes: tl.tuple, no: tl.tuple) -> tl.tuple:
    return tl.where(mask, yes[0], no[0]), select(mask, yes[1], no[1])


@inline
def floored(a: tl.tuple, FLOOR: tl.constexpr) -> tl.tuple:
    floor = fixed(FLOOR, a)
    return choose(a[0] < floor[0], floor, a)


@inline
def square_root(a: tl.tuple) -> tl.tuple:
    """The root of a dual number.

    Its slope at 0 is taken as 0, as for the distance of equal points.
    """
    value, inverse = root_and_inverse(a[0])
    return value, times(a[1], inverse * 0.5)
