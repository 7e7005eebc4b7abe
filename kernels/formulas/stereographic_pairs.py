"""The distance of `distance.py` as a `PairFunction`, with short float32 forms for a whole tile."""

import math
from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.language.target_info import is_cuda

from ..language import INTERPRETED, inline, or_nan
from .distance import arc_by_k, distance, distance_back, half_arc, is_flat
from .elementary import PI
from .pair_function import PairFunction, on_grid


def _arc_polynomial(degree: int, low: float, high: float, cosine_power: int) -> tl.constexpr:
    """d / (sin_k(d/2) cos_k(d/2)^power) in powers of z = k sin2, the highest first."""

    def ratio(z: np.ndarray) -> np.ndarray:
        sine = np.emath.sqrt(z)
        return (2 * np.arcsin(sine) / sine).real / np.sqrt(1 - z) ** cosine_power

    fit = np.polynomial.Chebyshev.interpolate(ratio, degree, [low, high])
    return tl.constexpr(tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()))


# Both are good to about 1e-7.
_SHORT_ARC = tl.constexpr(-1 / 16)
_SHORT_ARC_IN_BALL = _arc_polynomial(3, _SHORT_ARC.value, 0, cosine_power=1)
_ARC_ON_HEMISPHERE = _arc_polynomial(6, 0, 1 / 2, cosine_power=0)
NEAR_ANTIPODE = tl.constexpr(63 / 64)  # past this z, 1 - z has lost too many digits
_LN2 = tl.constexpr(math.log(2))


@inline
def _polynomial(z: tl.tensor, COEFFICIENTS: tl.constexpr, DEGREE: tl.constexpr) -> tl.tensor:
    value = z * COEFFICIENTS[0] + COEFFICIENTS[1]
    for i in tl.static_range(2, DEGREE + 1):
        value = value * z + COEFFICIENTS[i]
    return value


@inline
def _hardware_log2(x: tl.tensor) -> tl.tensor:
    """log2 in one instruction, where NVIDIA's `tl.log2` takes twenty.

    Near 1 its error is absolute.
    """
    if not INTERPRETED and is_cuda():
        result = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        result = tl.log2(x)
    return result


@inline
def long_arc_in_ball(z: tl.tensor, half_sine: tl.tensor, k: tl.tensor) -> tl.tensor:
    """log(sinh + cosh) / √-k, from z = k sin2."""
    inverse_root_k = tl.rsqrt(tl.abs(k))
    exponential = half_sine * (-2 * k * inverse_root_k) + (1 - 2 * z)
    return _hardware_log2(exponential) * (inverse_root_k * _LN2)


@inline
def tile_arc_in_ball(sin2: tl.tensor, k: tl.tensor) -> tl.tensor:
    z = k * sin2
    half_sine = tl.sqrt(sin2 - z * sin2)
    short = half_sine * _polynomial(z, _SHORT_ARC_IN_BALL, 3)
    return tl.where(z > _SHORT_ARC, short, long_arc_in_ball(z, half_sine, k))


@inline
def arc_on_sphere(sin2: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Past the equator it is measured from the antipode."""
    inverse_root_k = tl.rsqrt(tl.abs(k))
    from_antipode = 1 / k - sin2
    nearer = tl.minimum(sin2, from_antipode)
    near = tl.sqrt(nearer) * _polynomial(k * nearer, _ARC_ON_HEMISPHERE, 6)
    return tl.where(sin2 < from_antipode, near, inverse_root_k * PI - near)


@inline
def is_taken_for_flat(square: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether a point lies far enough out to feel a curvature that float32 counts as 0."""
    ignored = tl.where(is_flat(k.to(tl.float32)), k, 0.0)
    return tl.abs((ignored * square).to(tl.float32)) > 1e-8


@inline
def _terms(square: tl.tensor, k: tl.tensor, grid: tl.tensor) -> tl.tuple:
    """The two parts of ‖x‖²/2, and 1/(1 + k‖x‖²).

    The last is NaN, so that no pair fits, for a point outside the ball; far out on the sphere,
    where the two terms of the gradient cancel; or so far out that half_sine² could overflow.
    """
    xx, inverse = square.to(tl.float32), 1 / (1 + k * square).to(tl.float32)
    fits = (inverse > 1 / 1024) & (xx * inverse * inverse * inverse * inverse < 1e28)
    fits &= ~is_taken_for_flat(square, k)
    high, low = on_grid(square * 0.5, grid * grid)
    return high, low, or_nan(fits, inverse)


@inline
def _from_product(xy: tl.tuple, x: tl.tuple, y: tl.tuple) -> tl.tuple:
    """‖x - y‖²/2, and sin2."""
    half_difference2 = x[0] - xy[0] + y[0]
    if len(xy) == 2:
        half_difference2 += x[1] - xy[1] + y[1]
    return half_difference2, half_difference2 * x[2] * (2 * y[2])


@inline
def _is_apart(half_difference2: tl.tensor, product: tl.tuple) -> tl.tensor:
    """Whether the points are far enough apart for their product to serve.

    The bounds of close points differ by a factor of 2 at most, so that of x serves for both.
    """
    return half_difference2 > product[1][0] * product[1][0] * 0.5


@inline
def _is_short_of_antipode(sin2: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether the pair is far enough from antipodal for float32. It is false for NaN."""
    return sin2 < NEAR_ANTIPODE / tl.maximum(k, 1e-37)


@inline
def _from_difference(sums: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor) -> tl.tuple:
    difference2, _, equal = sums
    sin2 = difference2 * x[2] * y[2]
    return (equal | (difference2 > 1e-29)) & _is_short_of_antipode(sin2, k), sin2


@inline
def _length(sin2: tl.tensor, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    if is_flat(k):
        length = tl.sqrt(sin2) * (2 * UNIT)
    elif k < 0:
        length = tile_arc_in_ball(sin2, k)
    else:
        length = arc_on_sphere(sin2, k)
    return length


@inline
def _length_back(
    sin2: tl.tensor,
    slope: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    k: tl.tensor,
    d_value: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    """The gradients of ‖x‖², ‖y‖², ‖x - y‖² and k. `slope` is 1/half_sine."""
    z, d_sin2 = k * sin2, d_value * slope * UNIT
    d_log = -d_sin2 * sin2  # of log(1 + k‖x‖²), and the same for y
    # Short arcs need no length here. A branch would hold all of a block's numbers in registers.
    half_sine = (sin2 - z * sin2) * slope
    length = tl.where(k < 0, long_arc_in_ball(z, half_sine, k), arc_on_sphere(sin2, k))
    by_k = arc_by_k(sin2 * slope, length, k)
    d_k = d_value * by_k + d_log * (2 * (x[0] + x[1]) * x[2] + 2 * (y[0] + y[1]) * y[2])
    return d_log * (k * x[2]), d_log * (k * y[2]), d_sin2 * x[2] * y[2], d_k


@inline
def inverse_half_sine(sin2: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.rsqrt(sin2 - k * sin2 * sin2)


@inline
def _forward(
    product: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    half_difference2, sin2 = _from_product(product[0], x, y)
    length = _length(sin2, k, UNIT)  # first, since its branches have no room for eight predicates
    return _is_apart(half_difference2, product) & _is_short_of_antipode(sin2, k), length


@inline
def _adjoint(
    product: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    k: tl.tensor,
    d_value: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    half_difference2, sin2 = _from_product(product[0], x, y)
    fits = _is_apart(half_difference2, product) & _is_short_of_antipode(sin2, k)
    d = _length_back(sin2, inverse_half_sine(sin2, k), x, y, k, d_value, UNIT)
    return fits, (d[0] + d[2], d[1] + d[2], -2 * d[2], d[3])


@inline
def _close_forward(
    sums: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    fits, sin2 = _from_difference(sums, x, y, k)
    return fits, _length(sin2, k, UNIT)


@inline
def _close_adjoint(
    sums: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    fits, sin2 = _from_difference(sums, x, y, k)
    slope = tl.where(sin2 == 0, 0.0, inverse_half_sine(sin2, k))
    return fits, _length_back(sin2, slope, x, y, k, d_value, UNIT)


@inline
def _order(
    product: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    half_difference2, sin2 = _from_product(product[0], x, y)
    fits = _is_apart(half_difference2, product) & _is_short_of_antipode(sin2, k)
    if k > 0:
        sin2 /= 1 - k * sin2
    return fits, sin2


@inline
def _exact_order(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    sin2, cos2 = half_arc(products, k)
    if k > 0:
        sin2 /= cos2
    return sin2


GEODESIC = PairFunction(
    term_count=3,
    terms=_terms,
    forward=_forward,
    adjoint=_adjoint,
    close_forward=_close_forward,
    close_adjoint=_close_adjoint,
    exact_forward=distance,
    exact_adjoint=distance_back,
)
EUCLIDEAN = replace(GEODESIC, unit=0.5)
# It rises with the distance and needs no logarithm: sin_k(d/2)², or on a sphere tan_k(d/2)².
ORDER = PairFunction(term_count=3, terms=_terms, forward=_order, exact_forward=_exact_order)
