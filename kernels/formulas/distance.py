"""Geodesic distance, through sin_k(d/2)² = ‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)).

An arc is given by sin2 = sin_k(d/2)² and half_sine = sin_k(d/2) cos_k(d/2). `UNIT` is 1, or 1/2
to turn d_0 = 2‖x - y‖ into the plain Euclidean distance. `distance` and `distance_back` work in
float64; the `_tile` functions are their short float32 forms for all pairs at once.
"""

import math
from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.language.target_info import is_cuda

from ..language import INTERPRETED, inline, or_nan
from .elementary import PI, angle, at_least, reciprocal, root_and_inverse, short_artan_tail
from .pair_function import PairFunction
from .radial import conformal


def _arc_polynomial(degree: int, low: float, high: float) -> tl.constexpr:
    """d / half_sine in powers of z = k sin2, the highest first, fitted from `low` to `high`."""

    def ratio(z: np.ndarray) -> np.ndarray:
        sine = np.emath.sqrt(z)
        return (2 * np.arcsin(sine) / sine).real / np.sqrt(1 - z)

    fit = np.polynomial.Chebyshev.interpolate(ratio, degree, [low, high])
    return tl.constexpr(tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()))


# Both are good to about 1e-7.
_SHORT_ARC = tl.constexpr(-1 / 16)
_SHORT_ARC_IN_BALL = _arc_polynomial(3, _SHORT_ARC.value, 0)
_ARC_ON_HEMISPHERE = _arc_polynomial(8, 0, 1 / 2)
_NEAR_ANTIPODE = tl.constexpr(63 / 64)  # past this z, 1 - z has lost too many digits
_LN2 = tl.constexpr(math.log(2))


@inline
def is_flat(k: tl.tensor) -> tl.tensor:
    return tl.abs(k) < (1e-200 if k.dtype == tl.float64 else 1e-30)


@inline
def arc_length(
    sin2: tl.tensor, half_sine: tl.tensor, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    if is_flat(k):
        length = half_sine * (2 * UNIT)
    else:
        root_k, radius = root_and_inverse(tl.abs(k))
        length = angle(half_sine * (2 * root_k), sin2 * (2 * tl.abs(k)), k) * radius
    return length


@inline
def arc_by_k(tan: tl.tensor, length: tl.tensor, k: tl.tensor) -> tl.tensor:
    """∂d/∂k at fixed sin2, from tan = tan_k(d/2). It is (tan - d/2)/k."""
    tail, near = short_artan_tail(k * tan * tan)
    return tl.where(near, tan * tan * tan * tail, (tan - length * 0.5) * reciprocal(k))


@inline
def _pair_arc(products: tl.tuple, k: tl.tensor) -> tl.tuple:
    """sin2, half_sine and ∂d/∂sin2, which is 0 on the two kinks: equal points and antipodes."""
    xx, xy, yy, difference2 = products
    inverse = conformal(k * xx)[0] * conformal(k * yy)[0]
    sin2 = difference2 * inverse
    cos2 = 1 - k * sin2
    # That cancels when one point is far out on the sphere; its expansion does not.
    expanded = at_least((1 + 2 * k * xy + (k * xx) * (k * yy)) * inverse, 0)
    half_sine, slope = root_and_inverse(sin2 * tl.where(cos2 > 0.5, cos2, expanded))
    return sin2, half_sine, slope


@inline
def distance(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """From (‖x‖², <x, y>, ‖y‖², ‖x - y‖²) in float64: right up to the boundary and the antipode."""
    sin2, half_sine, _ = _pair_arc(products, k)
    return arc_length(sin2, half_sine, k, UNIT)


@inline
def distance_back(
    products: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """The gradients of ‖x‖², ‖y‖², ‖x - y‖² and k."""
    xx, yy = products[0], products[2]
    sin2, half_sine, slope = _pair_arc(products, k)
    x_inverse, x_log_slope = conformal(k * xx)
    y_inverse, y_log_slope = conformal(k * yy)
    d_sin2 = d_value * slope * UNIT
    d_zx = -d_sin2 * sin2 * x_log_slope
    d_zy = -d_sin2 * sin2 * y_log_slope
    by_k = arc_by_k(sin2 * slope, arc_length(sin2, half_sine, k, 1), k)
    d_k = d_value * by_k + d_zx * xx + d_zy * yy
    return d_zx * k, d_zy * k, d_sin2 * x_inverse * y_inverse, d_k


@inline
def _polynomial(z: tl.tensor, COEFFICIENTS: tl.constexpr, DEGREE: tl.constexpr) -> tl.tensor:
    value = z * COEFFICIENTS[0] + COEFFICIENTS[1]
    for i in tl.static_range(2, DEGREE + 1):
        value = value * z + COEFFICIENTS[i]
    return value


@inline
def _hardware_log2(x: tl.tensor) -> tl.tensor:
    """One instruction, where NVIDIA's `tl.log2` takes twenty. Near 1 its error is absolute."""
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
def tile_arc_in_ball(z: tl.tensor, half_sine: tl.tensor, k: tl.tensor) -> tl.tensor:
    short = half_sine * _polynomial(z, _SHORT_ARC_IN_BALL, 3)
    return tl.where(z > _SHORT_ARC, short, long_arc_in_ball(z, half_sine, k))


@inline
def _arc_on_sphere(z: tl.tensor, half_sine: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Past the equator it is measured from the antipode, which gives the same half_sine."""
    near = half_sine * _polynomial(tl.minimum(z, 1 - z), _ARC_ON_HEMISPHERE, 8)
    return tl.where(z < 0.5, near, tl.rsqrt(tl.abs(k)) * PI - near)


@inline
def _tile_terms(square: tl.tensor, k: tl.tensor) -> tl.tuple:
    """‖x‖² and 1/(1 + k‖x‖²).

    The second is NaN, so that no pair fits, for a point outside the ball; far out on the sphere,
    where the two terms of the gradient cancel; or so far out that half_sine² could overflow.
    """
    xx, inverse = square.to(tl.float32), 1 / (1 + k * square).to(tl.float32)
    fits = (inverse > 1 / 1024) & (xx * inverse * inverse * inverse * inverse < 1e28)
    return xx, or_nan(fits, inverse)


@inline
def _tile_arc(xy: tl.tensor, x_terms: tl.tuple, y_terms: tl.tuple, k: tl.tensor) -> tl.tuple:
    """sin2, z = k sin2, and half_sine², which is NaN if ‖x - y‖² has cancelled or underflowed."""
    squares = x_terms[0] + y_terms[0]
    difference2 = squares - 2 * xy
    sin2 = difference2 * x_terms[1] * y_terms[1]
    z = k * sin2
    return sin2, z, or_nan(difference2 > squares * (1 / 32) + 1e-29, sin2 - z * sin2)


@inline
def _tile_forward(
    xy: tl.tensor, x_terms: tl.tuple, y_terms: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    _, z, half_sine2 = _tile_arc(xy, x_terms, y_terms, k)
    half_sine = tl.sqrt(half_sine2)
    if is_flat(k):
        length = half_sine * (2 * UNIT)
    elif k < 0:
        length = tile_arc_in_ball(z, half_sine, k)
    else:
        length = or_nan(z < _NEAR_ANTIPODE, _arc_on_sphere(z, half_sine, k))
    return length


@inline
def _tile_adjoint(
    xy: tl.tensor,
    x_terms: tl.tuple,
    y_terms: tl.tuple,
    k: tl.tensor,
    d_value: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    xx, x_inverse = x_terms
    yy, y_inverse = y_terms
    sin2, z, half_sine2 = _tile_arc(xy, x_terms, y_terms, k)
    slope = tl.rsqrt(half_sine2)
    d_sin2 = d_value * slope * UNIT
    d_difference2 = d_sin2 * x_inverse * y_inverse
    d_log = -d_sin2 * sin2  # of log(1 + k‖x‖²), and the same for y
    d_xx, d_yy = d_difference2 + d_log * (k * x_inverse), d_difference2 + d_log * (k * y_inverse)
    # Short arcs need no length here. A branch would hold all of a block's numbers in registers.
    half_sine = half_sine2 * slope
    length = tl.where(k < 0, long_arc_in_ball(z, half_sine, k), _arc_on_sphere(z, half_sine, k))
    by_k = arc_by_k(sin2 * slope, length, k)
    d_k = d_value * by_k + d_log * (xx * x_inverse + yy * y_inverse)
    fits = (half_sine2 > 0) & (z < _NEAR_ANTIPODE)
    return fits, (-2 * d_difference2, d_xx, d_yy, d_k)


GEODESIC = PairFunction(2, _tile_terms, _tile_forward, _tile_adjoint, distance, distance_back)
EUCLIDEAN = replace(GEODESIC, unit=0.5)
