"""Maps that only rescale a vector v. Each returns its factor and that factor's slope in k‖v‖²."""

import math
from dataclasses import dataclass

import torch
import triton.language as tl

from ..language import inline, static_global
from .elementary import ARTAN_TAIL_RANGE, PI, angle, artan_tail, at_least, at_most, tan_ratio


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
    """Where a result of this dtype is shortened in a ball."""
    radius = 1 - (1e-5 if dtype == torch.float64 else 4e-3)
    return Limit(-radius * radius, math.inf)


@inline
def load_curvature(k: tl.tensor) -> tl.tensor:
    """A curvature that is not finite becomes NaN, and so do all results. None gives 0."""
    if k is None:
        value = tl.full((), 0, tl.float64)
    else:
        value = tl.load(k)
        value += value - value
    return value


@inline
def shorten(z: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    """Shortens v, if need be, into the limit. Also returns z after that."""
    z_after = at_most(at_least(z, LIMIT.ball), LIMIT.sphere)
    inside = z_after == z
    inverse = 1 / z
    value = tl.where(inside, 1.0, tl.sqrt(z_after * inverse))
    return value, tl.where(inside, 0.0, value * inverse * -0.5), z_after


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
def free_exp(z: tl.tensor, k: tl.tensor, DOUBLINGS: tl.constexpr = 2) -> tl.tuple:
    """exp_k with no limit, in float64. Far out it starts from a part of the angle."""
    PARTS: tl.constexpr = 1 << DOUBLINGS
    length = tl.sqrt(tl.abs(z))
    turns = tl.floor(length / PI + 0.5)
    # Results in a ball are shortened to 1 - 1e-5 or less, and tanh(8) lies beyond that.
    reduced = tl.where(k < 0, at_most(length, 2 * PARTS), length - turns * PI)
    sign = tl.where(k < 0, -1.0, 1.0).to(z.dtype)
    near = tl.abs(z) <= 1
    ratio, ratio_slope = tan_ratio(tl.where(near, z, reduced * reduced * sign / (PARTS * PARTS)))
    tan = reduced * ratio / PARTS
    for _ in tl.static_range(DOUBLINGS):
        below = 1 - sign * tan * tan
        tan = 2 * tan / tl.where(below == 0, 1e-16, below)  # finite on the pole
    value = tan / length
    secant2 = tl.where((z < 0) & (reduced < length), 0.0, 1 + sign * tan * tan)
    return tl.where(near, ratio, value), tl.where(near, ratio_slope, (secant2 - value) / (2 * z))


@inline
def conformal(z: tl.tensor) -> tl.tuple:
    """1/(1 + z) and the slope of log(1 + z). On or outside the ball: a large constant, and 0."""
    inverse = 1 / at_least(1 + z, CONFORMAL_FLOOR)
    return inverse, tl.where(1 + z < CONFORMAL_FLOOR, 0.0, inverse)


@inline
def log_ratio(z: tl.tensor, k: tl.tensor) -> tl.tuple:
    """log_k. Only the sign of `k` is used."""
    return log_ratio_given(z, conformal(z), k)


@inline
def log_ratio_given(z: tl.tensor, known: tl.tuple, k: tl.tensor) -> tl.tuple:
    """The same, where `conformal(z)` is known better than z gives it."""
    inverse, log_slope = known
    tail = artan_tail(z)
    value = 1 - z * tail
    slope = (tail - inverse) * 0.5
    if k != 0:
        size = tl.abs(z)
        length = tl.sqrt(size)
        far = angle(2 * length * inverse, 2 * size * inverse, k) / (2 * length)
        near = size < ARTAN_TAIL_RANGE
        value = tl.where(near, value, far)
        slope = tl.where(near, slope, (log_slope - far) / (2 * z))
    return value, slope
