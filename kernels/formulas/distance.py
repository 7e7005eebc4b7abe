"""Geodesic distance, through sin_k(d/2)² = ‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)).

An arc is given by sin2 = sin_k(d/2)² and half_sine = sin_k(d/2) cos_k(d/2). `UNIT` is 1, or 1/2
to turn d_0 = 2‖x - y‖ into the plain Euclidean distance.
"""

import triton.language as tl

from ..language import inline
from .elementary import ARTAN_TAIL_RANGE, angle, artan_tail, at_least
from .radial import CONFORMAL_FLOOR, conformal


@inline
def _is_flat(k: tl.tensor) -> tl.tensor:
    return tl.abs(k) < (1e-200 if k.dtype == tl.float64 else 1e-30)


@inline
def arc_length(
    sin2: tl.tensor, half_sine: tl.tensor, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    if _is_flat(k):
        length = half_sine * (2 * UNIT)
    else:
        root_k = tl.sqrt(tl.abs(k))
        length = angle(half_sine * (2 * root_k), sin2 * (2 * tl.abs(k)), k) * (1 / root_k)
    return length


@inline
def arc_by_sin2(half_sine: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """∂d/∂sin2, taken as 0 on the two kinks: equal points and antipodes."""
    return tl.where(half_sine == 0, 0.0, 1 / half_sine * UNIT)


@inline
def arc_by_k(sin2: tl.tensor, half_sine: tl.tensor, k: tl.tensor) -> tl.tensor:
    """∂d/∂k at fixed sin2 = (tan_k(d/2) - d/2)/k."""
    tan = sin2 * arc_by_sin2(half_sine, 1)
    z = k * tan * tan
    closed = (tan - arc_length(sin2, half_sine, k, 1) * 0.5) * (1 / k)
    return tl.where(tl.abs(z) < ARTAN_TAIL_RANGE, tan * tan * tan * artan_tail(z), closed)


@inline
def _pair_arc(products: tl.tuple, k: tl.tensor) -> tl.tuple:
    xx, xy, yy, gap2 = products
    inverse = conformal(k * xx)[0] * conformal(k * yy)[0]
    sin2 = gap2 * inverse
    cos2 = 1 - k * sin2
    # That cancels when one point is far out on the sphere; its expansion does not.
    expanded = at_least((1 + 2 * k * xy + (k * xx) * (k * yy)) * inverse, 0)
    return sin2, tl.sqrt(sin2 * tl.where(cos2 > 0.5, cos2, expanded))


@inline
def distance(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """From (‖x‖², <x, y>, ‖y‖², ‖x - y‖²) in float64: right up to the boundary and the antipode."""
    sin2, half_sine = _pair_arc(products, k)
    return arc_length(sin2, half_sine, k, UNIT)


@inline
def distance_back(
    products: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """The gradients of ‖x‖², ‖y‖², ‖x - y‖² and k."""
    xx, yy = products[0], products[2]
    sin2, half_sine = _pair_arc(products, k)
    x_inverse, x_log_slope = conformal(k * xx)
    y_inverse, y_log_slope = conformal(k * yy)
    d_sin2 = d_value * arc_by_sin2(half_sine, UNIT)
    d_zx = -d_sin2 * sin2 * x_log_slope
    d_zy = -d_sin2 * sin2 * y_log_slope
    d_k = d_value * arc_by_k(sin2, half_sine, k) + d_zx * xx + d_zy * yy
    return d_zx * k, d_zy * k, d_sin2 * x_inverse * y_inverse, d_k


@inline
def fits_tile(gap2: tl.tensor, squares: tl.tensor, sin2: tl.tensor, cos2: tl.tensor) -> tl.tensor:
    """Whether float32 will do for a pair whose gap2 is `squares` - 2<x, y>.

    It does not for close points, near the antipode, or when the squares leave the normal range.
    """
    return (gap2 * 32 > squares) & (cos2 > 1 / 64) & (sin2 > 1e-30) & (sin2 * cos2 < 1e30)


@inline
def tile_inverse(z: tl.tensor) -> tl.tensor:
    """1/(1 + z) in float32, from float64.

    A point outside the ball gets 0, so that none of its pairs fits. So does one far out on the
    sphere, where the two terms of the gradient cancel.
    """
    below = (1 + z).to(tl.float32)
    return tl.where((below < CONFORMAL_FLOOR) | (below > 1024), 0.0, 1 / below)
