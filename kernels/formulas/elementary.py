"""tan, tanh, atan and log from series: the same code on every target and in the interpreter."""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ..language import INTERPRETED, constant, inline

PI = tl.constexpr(math.pi)
ARTAN_TAIL_RANGE = tl.constexpr(0.1716)  # tan²(π/8)
# Past this |z|, a closed form that cancels to the order of z keeps 45 bits in float64.
SMALL_IN_FLOAT64 = tl.constexpr(2.0**-8)
_LN2 = tl.constexpr(math.log(2))
_SQRT2 = tl.constexpr(math.sqrt(2))


@inline
def _guess(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tuple:
    """Runs one of NVIDIA's approximate float64 instructions, which are good to 20 bits.

    It returns the result, whether that is finite and not 0, and whether it is NaN.
    """
    guess = tl.inline_asm_elementwise(
        INSTRUCTION, "=d,d", [x], dtype=tl.float64, is_pure=True, pack=1
    )
    size = (guess.to(tl.int64, bitcast=True) >> 32).to(tl.int32) & 0x7FFFFFFF
    return guess, (size - 1).to(tl.uint32) < 0x7FEFFFFF, size > 0x7FF00000


@inline
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1/x. A cubic step from a guess takes three operations in float64, and a division eight."""
    if x.dtype == tl.float64 and not INTERPRETED and is_cuda():
        guess, ordinary, _ = _guess("rcp.approx.ftz.f64 $0, $1;", x)
        error = tl.fma(x * -1, guess, constant(1, x))
        result = tl.where(ordinary, guess * (error * error + error) + guess, guess)
    else:
        result = 1 / x
    return result


@inline
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * reciprocal(b) if b.dtype == tl.float64 else a / b


@inline
def root_and_inverse(x: tl.tensor) -> tl.tuple:
    """√x and 1/√x, which is taken as 0 at 0. In float64 both cost less than `tl.sqrt` alone."""
    if x.dtype == tl.float64 and not INTERPRETED and is_cuda():
        guess, ordinary, is_nan = _guess("rsqrt.approx.ftz.f64 $0, $1;", x)
        error = tl.fma(x * guess * -1, guess, constant(1, x))
        refined = guess * error * (error * 0.375 + 0.5) + guess
        inverse = tl.where(ordinary, refined, tl.where(is_nan, guess, 0.0))
        root = tl.where(ordinary, x * refined, tl.where(is_nan, guess, x))
    else:
        root = tl.sqrt(x)
        inverse = tl.where(root == 0, 0.0, 1 / root)
    return root, inverse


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
    inverse = reciprocal(even)
    value = odd * inverse
    return value, (odd_slope - value * even_slope) * inverse


@inline
def far_tan_ratio(z: tl.tensor, DOUBLINGS: tl.constexpr) -> tl.tensor:
    """`tan_ratio` without its slope, for an angle up to 2^DOUBLINGS times as large.

    It is finite on the pole.
    """
    part = z * 0.25**DOUBLINGS
    above, below = _pade_half(part, 1)[0], _pade_half(part, 0)[0]
    for _ in tl.static_range(DOUBLINGS):
        above, below, part = above * below, below * below - part * above * above, part * 4
    return quotient(above, tl.where(below == 0, 1e-16, below))


@inline
def _artan_series(z: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    value = constant(1 / (2 * TERMS + 1), z)
    minus_z = z * -1
    for power in tl.static_range(TERMS - 2, -1, -1):
        value = value * minus_z + 1 / (2 * power + 3)
    return value


@inline
def artan_tail(z: tl.tensor) -> tl.tensor:
    """(1 - atan(√z)/√z)/z = 1/3 - z/5 + ..., for |z| <= ARTAN_TAIL_RANGE."""
    return _artan_series(z, 19 if z.dtype == tl.float64 else 7)


@inline
def short_artan_tail(z: tl.tensor) -> tl.tuple:
    """`artan_tail` on just the range where closed forms cancel, and whether z lies in it."""
    DOUBLE: tl.constexpr = z.dtype == tl.float64
    RANGE: tl.constexpr = SMALL_IN_FLOAT64 if DOUBLE else ARTAN_TAIL_RANGE
    return _artan_series(z, 6 if DOUBLE else 7), tl.abs(z) < RANGE


@inline
def log_one_plus(u: tl.tensor) -> tl.tensor:
    """log(1 + u) for u >= 0.

    It is e ln 2 + 2 artanh(t), with 2^e the power of two nearest to 1 + u.
    """
    DOUBLE: tl.constexpr = u.dtype == tl.float64
    MANTISSA: tl.constexpr = 52 if DOUBLE else 23
    BIAS: tl.constexpr = 1023 if DOUBLE else 127
    exponent = (u * _SQRT2 + _SQRT2).to(tl.int64 if DOUBLE else tl.int32, bitcast=True) >> MANTISSA
    shrink = ((2 * BIAS - exponent) << MANTISSA).to(u.dtype, bitcast=True)
    e = (exponent - BIAS).to(tl.int32).to(u.dtype)
    reduced = u * shrink + (shrink - 1)
    t = quotient(reduced, reduced + 2)
    z = t * t * -1  # |z| < 0.03: a short series
    return e * _LN2 + (t + t) * (1 - z * _artan_series(z, 9 if DOUBLE else 3))


@inline
def circular_angle(sine: tl.tensor, versine: tl.tensor) -> tl.tensor:
    """The angle in [0, π] with this sine and 1 - cosine, from the nearest of 0, π/2 and π."""
    cosine = 1 - versine
    size = tl.abs(cosine)
    upright = size < sine
    rise = tl.where(upright, -cosine, tl.where(cosine < 0, -sine, sine))
    t = quotient(rise, 1 + tl.where(upright, sine, size))
    z = t * t
    base = tl.where(upright, 0.5, tl.where(cosine < 0, 1.0, 0.0)).to(t.dtype) * PI
    return base + t * (2 - 2 * z * artan_tail(z))


@inline
def angle(sine: tl.tensor, versine: tl.tensor, k: tl.tensor) -> tl.tensor:
    """`circular_angle` on either kind of manifold.

    In a ball the arguments are sinh and cosh - 1.
    """
    if len(k.shape) > 0:  # each row has its own
        found = tl.where(k < 0, log_one_plus(sine + versine), circular_angle(sine, versine))
    else:
        found = log_one_plus(sine + versine) if k < 0 else circular_angle(sine, versine)
    return found


@inline
def at_least(x: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """max(x, FLOOR), but a NaN stays one, as it does in `at_most`."""
    floor = constant(FLOOR, x)
    return tl.where(x < floor, floor, x)


@inline
def at_most(x: tl.tensor, CEILING: tl.constexpr) -> tl.tensor:
    ceiling = constant(CEILING, x)
    return tl.where(x > ceiling, ceiling, x)
