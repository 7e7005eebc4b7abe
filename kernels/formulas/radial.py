"""Maps that only rescale a vector v. Each returns its factor and that factor's slope in k‖v‖²."""

import math
from dataclasses import dataclass

import torch
import triton.language as tl

from ..language import constant, inline, may_hold, static_global
from .elementary import (
    PI,
    SMALL_IN_FLOAT64,
    angle,
    at_least,
    at_most,
    far_tan_ratio,
    reciprocal,
    root_and_inverse,
    short_artan_tail,
    tan_ratio,
)


@dataclass(frozen=True)
class Limit:
    """The range of z = k‖v‖²: the lower end binds in a ball, the upper on a sphere."""

    ball: float
    sphere: float


REACH = static_global(Limit(-(2.0**2), 1.0**2))
STEP = static_global(Limit(-(1.0**2), 0.4**2))
CAP = static_global(Limit(-(math.tanh(2.1) ** 2), math.tan(1.1) ** 2))  # on points: reach + 0.1
CONFORMAL_FLOOR = tl.constexpr(2.0**-54)


def rim_of(dtype: torch.dtype) -> Limit:
    """The limit to which a result of this dtype is shortened in a ball."""
    radius = 1 - (1e-5 if dtype == torch.float64 else 4e-3)
    return Limit(-radius * radius, math.inf)


@inline
def load_curvature(k: tl.tensor) -> tl.tensor:
    """Loads a curvature, or 0 for None.

    One that is not finite becomes NaN, and so do all results.
    """
    if k is None:
        value = tl.full((), 0, tl.float64)
    else:
        value = tl.load(k)
        value += value - value
    return value


@inline
def load_numbers(numbers: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Loads a curvature or a scalar for each row. Rows from `count` on repeat the last."""
    return load_curvature(numbers + tl.minimum(row, count - 1))


@inline
def shorten(z: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    """Shortens v, if need be, into the limit. Also returns z after that."""
    z_after = at_most(at_least(z, LIMIT.ball), LIMIT.sphere)
    inside = z_after == z
    inverse = root_and_inverse(tl.abs(z))[1]
    in_ball = z < LIMIT.ball
    radius = tl.where(in_ball, constant((-LIMIT.ball) ** 0.5, z), constant(LIMIT.sphere**0.5, z))
    value = tl.where(inside, 1.0, radius * inverse)
    slope = value * inverse * inverse * tl.where(in_ball, constant(0.5, z), -0.5)
    return value, tl.where(inside, 0.0, slope), z_after


@inline
def shorten_back(shortened: tl.tuple, d_value: tl.tensor, d_z_after: tl.tensor) -> tl.tensor:
    value, slope, _ = shortened
    return tl.where(value == 1, d_z_after, d_value * slope)


@inline
def limited_exp(z: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    """exp_k of v shortened into the limit."""
    shortened = shorten(z, LIMIT)
    tan, tan_slope = tan_ratio(shortened[2])
    return shortened[0] * tan, shorten_back(shortened, tan, tan_slope)


@inline
def within_a_period(length: tl.tensor) -> tl.tensor:
    return length - tl.floor(length * (1 / PI) + 0.5) * PI


@inline
def free_exp(z: tl.tensor, k: tl.tensor, DOUBLINGS: tl.constexpr = 2) -> tl.tuple:
    """exp_k with no limit, in float64. Far out it starts from a part of the angle."""
    PARTS: tl.constexpr = 1 << DOUBLINGS
    length, inverse = root_and_inverse(tl.abs(z))
    # Results in a ball are shortened to 1 - 1e-5 or less, and tanh(8) lies beyond that.
    if len(k.shape) > 0:  # each row has its own
        reduced = tl.where(k < 0, at_most(length, 2 * PARTS), within_a_period(length))
        sign = tl.where(k < 0, constant(-1, z), constant(1, z))
    elif k < 0:
        reduced, sign = at_most(length, 2 * PARTS), constant(-1, z)
    else:
        reduced, sign = within_a_period(length), constant(1, z)
    whole, square = reduced == length, reduced * reduced * sign
    ratio = far_tan_ratio(square, DOUBLINGS)
    value = tl.where(whole, ratio, ratio * reduced * inverse)
    secant2 = tl.where(whole | (z > 0), 1 + square * ratio * ratio, 0.0)
    series = (((z * (1382 / 31185) + 248 / 2835) * z + 17 / 105) * z + 4 / 15) * z + 1 / 3
    closed = (secant2 - value) * inverse * inverse * (sign * 0.5)
    return value, tl.where(tl.abs(z) < SMALL_IN_FLOAT64, series, closed)


@inline
def projected_exp(z: tl.tensor, k: tl.tensor, RIM: tl.constexpr) -> tl.tuple:
    """`free_exp`, with the point then shortened into the rim of a ball."""
    exp, slope = free_exp(z, k)
    rim = shorten(z * exp * exp, RIM)[0]
    inverse = root_and_inverse(tl.abs(z))[1]  # as in `free_exp`, so it is found only once
    return rim * exp, tl.where(rim == 1, slope, rim * exp * inverse * (inverse * 0.5))


@inline
def conformal(z: tl.tensor) -> tl.tuple:
    """1/(1 + z) and the slope of log(1 + z). On or outside the ball: a large constant, and 0."""
    inverse = reciprocal(at_least(1 + z, CONFORMAL_FLOOR))
    return inverse, tl.where(1 + z < CONFORMAL_FLOOR, 0.0, inverse)


@inline
def log_ratio(z: tl.tensor, k: tl.tensor) -> tl.tuple:
    """The factor of log_k, and its slope. Only the sign of `k` is used."""
    return log_ratio_given(z, conformal(z), k)


@inline
def log_ratio_given(z: tl.tensor, known: tl.tuple, k: tl.tensor) -> tl.tuple:
    """`log_ratio`, for a caller that knows `conformal(z)` better than z gives it."""
    inverse, log_slope = known
    tail, near = short_artan_tail(z)
    value = 1 - z * tail
    slope = (tail - inverse) * 0.5
    if may_hold(k != 0):
        size, factor = tl.abs(z), 2 * inverse
        length, inverse_length = root_and_inverse(size)
        half = inverse_length * 0.5
        far = angle(length * factor, size * factor, k) * half
        closed = (log_slope - far) * half * tl.where(k < 0, inverse_length * -1, inverse_length)
        value, slope = tl.where(near, value, far), tl.where(near, slope, closed)
    return value, slope
