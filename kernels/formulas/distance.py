"""Geodesic distance, through sin_k(d/2)² = ‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)).

An arc is given by sin2 = sin_k(d/2)² and half_sine = sin_k(d/2) cos_k(d/2). `UNIT` is 1, or 1/2
to turn d_0 = 2‖x - y‖ into the plain Euclidean distance.
"""

import triton.language as tl

from ..language import inline
from .elementary import angle, at_least, reciprocal, root_and_inverse, short_artan_tail
from .radial import conformal


@inline
def is_flat(k: tl.tensor) -> tl.tensor:
    return tl.abs(k) < (1e-200 if k.dtype == tl.float64 else 1e-30)


@inline
def _curved_length(sin2: tl.tensor, half_sine: tl.tensor, k: tl.tensor) -> tl.tensor:
    root_k, radius = root_and_inverse(tl.abs(k))
    return angle(half_sine * (2 * root_k), sin2 * (2 * tl.abs(k)), k) * radius


@inline
def arc_length(
    sin2: tl.tensor, half_sine: tl.tensor, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    if len(k.shape) > 0:  # each row has its own
        length = tl.where(is_flat(k), half_sine * (2 * UNIT), _curved_length(sin2, half_sine, k))
    elif is_flat(k):
        length = half_sine * (2 * UNIT)
    else:
        length = _curved_length(sin2, half_sine, k)
    return length


@inline
def arc_by_k(tan: tl.tensor, length: tl.tensor, k: tl.tensor) -> tl.tensor:
    """∂d/∂k at fixed sin2, from tan = tan_k(d/2). It is (tan - d/2)/k."""
    tail, near = short_artan_tail(k * tan * tan)
    return tl.where(near, tan * tan * tan * tail, (tan - length * 0.5) * reciprocal(k))


@inline
def half_arc(products: tl.tuple, k: tl.tensor) -> tl.tuple:
    """Returns sin2 and cos_k(d/2)², from the products of two points."""
    xx, xy, yy, difference2 = products
    inverse = conformal(k * xx)[0] * conformal(k * yy)[0]
    sin2 = difference2 * inverse
    cos2 = 1 - k * sin2
    # That cancels when one point is far out on the sphere; its expansion does not.
    expanded = at_least((1 + 2 * k * xy + (k * xx) * (k * yy)) * inverse, 0)
    return sin2, tl.where(cos2 > 0.5, cos2, expanded)


@inline
def _pair_arc(products: tl.tuple, k: tl.tensor) -> tl.tuple:
    """sin2, half_sine and ∂d/∂sin2, which is 0 on the two kinks: equal points and antipodes."""
    sin2, cos2 = half_arc(products, k)
    half_sine, slope = root_and_inverse(sin2 * cos2)
    return sin2, half_sine, slope


@inline
def distance(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The distance from (‖x‖², <x, y>, ‖y‖², ‖x - y‖²) in float64.

    It is right up to the boundary and the antipode.
    """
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
