"""tan, tanh, atan and log from series: the same code on every target and in the interpreter."""

import math

import triton
import triton.language as tl

from ..language import constant, inline

PI = tl.constexpr(math.pi)
ARTAN_TAIL_RANGE = tl.constexpr(0.1716)  # tan²(π/8)
_LN2 = tl.constexpr(math.log(2))
_SQRT2 = tl.constexpr(math.sqrt(2))


@triton.constexpr_function
def _pade(order: int, parity: int, power: int) -> float:
    """The even or odd half of the numerator of the Padé approximant to exp(2r), in z = -r²."""
    c = (-1.0) ** power
    for i in range(2 * power + parity):
        c *= 2 * (order - i) / (2 * order - i) / (i + 1)
    return c


@inline
def _pade_half(z: tl.tensor, PARITY: tl.constexpr) -> tl.tuple:
    ORDER: tl.constexpr = 13 if z.dtype == tl.float64 else 7
    slope = constant(_pade(ORDER, PARITY, ORDER // 2), z)
    value = slope * z + _pade(ORDER, PARITY, ORDER // 2 - 1)
    for power in tl.static_range(ORDER // 2 - 2, -1, -1):
        slope = slope * z + value
        value = value * z + _pade(ORDER, PARITY, power)
    return value, slope


@inline
def tan_ratio(z: tl.tensor) -> tl.tuple:
    """tan(√z)/√z and its slope, exact to rounding on -4 <= z <= 1."""
    odd, odd_slope = _pade_half(z, 1)
    even, even_slope = _pade_half(z, 0)
    inverse = 1 / even
    value = odd * inverse
    return value, (odd_slope - value * even_slope) * inverse


@inline
def _artan_series(z: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    value = constant(1 / (2 * TERMS + 1), z)
    minus_z = -z
    for power in tl.static_range(TERMS - 2, -1, -1):
        value = value * minus_z + 1 / (2 * power + 3)
    return value


@inline
def artan_tail(z: tl.tensor) -> tl.tensor:
    """(1 - atan(√z)/√z)/z = 1/3 - z/5 + ..., for |z| <= ARTAN_TAIL_RANGE."""
    return _artan_series(z, 19 if z.dtype == tl.float64 else 7)


@inline
def log_one_plus(u: tl.tensor) -> tl.tensor:
    """For u >= 0: e ln 2 + 2 artanh(t), with 2^e the power of two nearest to 1 + u."""
    DOUBLE: tl.constexpr = u.dtype == tl.float64
    MANTISSA: tl.constexpr = 52 if DOUBLE else 23
    exponent = (u * _SQRT2 + _SQRT2).to(tl.int64 if DOUBLE else tl.int32, bitcast=True) >> MANTISSA
    power = (exponent << MANTISSA).to(u.dtype, bitcast=True)
    e = (exponent - (1023 if DOUBLE else 127)).to(u.dtype)
    t = (u - (power - 1)) / (u + (power + 1))
    z = -t * t  # |z| < 0.03: a short series
    return e * _LN2 + t * (2 - 2 * z * _artan_series(z, 10 if DOUBLE else 3))


@inline
def circular_angle(sine: tl.tensor, versine: tl.tensor) -> tl.tensor:
    """The angle in [0, π] with this sine and 1 - cosine, from the nearest of 0, π/2 and π."""
    cosine = 1 - versine
    size = tl.abs(cosine)
    upright = size < sine
    rise = tl.where(upright, -cosine, tl.where(cosine < 0, -sine, sine))
    t = rise / (1 + tl.where(upright, sine, size))
    z = t * t
    base = tl.where(upright, 0.5, tl.where(cosine < 0, 1.0, 0.0)).to(t.dtype) * PI
    return base + t * (2 - 2 * z * artan_tail(z))


@inline
def angle(sine: tl.tensor, versine: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The same on either kind of manifold; in a ball the arguments are sinh and cosh - 1."""
    return log_one_plus(sine + versine) if k < 0 else circular_angle(sine, versine)


@inline
def at_least(x: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """Keeps a NaN, as does `at_most`."""
    floor = constant(FLOOR, x)
    return tl.where(x < floor, floor, x)


@inline
def at_most(x: tl.tensor, CEILING: tl.constexpr) -> tl.tensor:
    ceiling = constant(CEILING, x)
    return tl.where(x > ceiling, ceiling, x)
