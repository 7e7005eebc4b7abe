"""Stereographic points as (time, space) = (λ - 1, λ x), on dual numbers.

A stereographic vector has a time too, so that all rows are equally wide: it is ignored in an
argument, and 0 in a result. docs/formulas.md has the formulas.
"""

import triton.language as tl

from ..language import constant, inline
from .dual import add, affine, choose, div, fixed, floored, mul, square_root, squared
from .sine import sine
from .skeleton import row_op
from .stereographic import _conformal_denom, _projection


@row_op(has_time=True)
def lift(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    factor = div(fixed(2, g[0][0]), _conformal_denom(g[0][0], params[0]))
    return factor, affine(factor, 1, -1)


@row_op(has_time=True)
def midpoint(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The point on the ray of a sum, or on a hyperboloid on its line. An empty sum gives 0."""
    k, time = params[0], g[0][1]
    z, zero = mul(k, g[0][0]), fixed(0, time)
    length = square_root(floored(add(squared(time), z), 0))
    lower_sheet = tl.where(k[0] <= 0, time[0], 0) < 0
    below = add(time, choose(lower_sheet, affine(length, -1), length))
    factor = choose(below[0] == 0, zero, div(fixed(1, time), below))
    return mul(factor, _projection(mul(z, squared(factor)), SHAPE)), zero


@row_op(has_time=True)
def tangent(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: a stereographic x, and a sum. The sum's part that is tangent at x."""
    of_x = affine(add(mul(params[0], g[0][1]), g[1][2]), -1)
    return of_x, affine(_conformal_denom(g[0][0], params[0]), 0.5), fixed(0, of_x)


@inline
def arc_ratio(length: tl.tensor, k: tl.tensor) -> tl.tuple:
    """d/sin_k(d), and its slopes in d and in k."""
    z = k * length * length, constant(1, length)
    value, slope = div(fixed(1, z), sine(z, k)[0])
    return value, slope * 2 * k * length, slope * length * length
