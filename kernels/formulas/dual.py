"""Numbers as (value, slope). A row op written on them needs no adjoint: backward runs it once for
each direction, and the compiler keeps the values out of that loop.
"""

import triton.language as tl

from ..language import constant, inline


@inline
def fixed(VALUE: tl.constexpr, like: tl.tuple) -> tl.tuple:
    return constant(VALUE, like[0]), constant(0, like[0])


@inline
def through(a: tl.tuple, f: tl.tuple) -> tl.tuple:
    """f(a), from f's value and slope there."""
    return f[0], f[1] * a[1]


@inline
def affine(a: tl.tuple, SCALE: tl.constexpr, SHIFT: tl.constexpr = 0) -> tl.tuple:
    return a[0] * SCALE + SHIFT, a[1] * SCALE


@inline
def add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1]


@inline
def sub(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] - b[0], a[1] - b[1]


@inline
def mul(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], a[1] * b[0] + a[0] * b[1]


@inline
def squared(a: tl.tuple) -> tl.tuple:
    return a[0] * a[0], 2 * a[0] * a[1]


@inline
def div(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    inverse = 1 / b[0]
    ratio = a[0] * inverse
    return ratio, (a[1] - ratio * b[1]) * inverse


@inline
def choose(mask: tl.tensor, yes: tl.tuple, no: tl.tuple) -> tl.tuple:
    return tl.where(mask, yes[0], no[0]), tl.where(mask, yes[1], no[1])


@inline
def floored(a: tl.tuple, FLOOR: tl.constexpr) -> tl.tuple:
    floor = fixed(FLOOR, a)
    return choose(a[0] < floor[0], floor, a)


@inline
def square_root(a: tl.tuple) -> tl.tuple:
    """Its slope at 0 is taken as 0, as for the distance of equal points."""
    value = tl.sqrt(a[0])
    return value, tl.where(value == 0, 0.0, 0.5 / value) * a[1]
