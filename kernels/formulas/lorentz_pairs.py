"""The distance on the hyperboloid as a `PairFunction`. `lorentz_space.py` defines the rise."""

import triton.language as tl

from ..language import inline, or_nan
from .distance import arc_by_k, is_flat, long_arc_in_ball, tile_arc_in_ball
from .lorentz_space import arc_of_rise, rise_between
from .pair_function import PairFunction


@inline
def _tile_terms(square: tl.tensor, k: tl.tensor) -> tl.tuple:
    """The rise, and 1/(2 cosh), which is its slope in ‖x‖²."""
    cosh = tl.sqrt(1 - k * square)
    return (square / (1 + cosh)).to(tl.float32), (0.5 / cosh).to(tl.float32)


@inline
def _tile_arc(xy: tl.tensor, x_rise: tl.tensor, y_rise: tl.tensor, k: tl.tensor) -> tl.tuple:
    """As in distance.py. No pair fits if <x, y> cancels over five bits, or a square overflows."""
    upright = x_rise + y_rise * (1 - k * x_rise)
    sin2 = (upright - xy) * 0.5
    z = k * sin2
    half_sine2 = sin2 - z * sin2
    return sin2, z, or_nan((sin2 > upright * (1 / 64) + 1e-29) & (half_sine2 < 1e30), half_sine2)


@inline
def _tile_forward(
    xy: tl.tensor, x_terms: tl.tuple, y_terms: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tensor:
    _, z, half_sine2 = _tile_arc(xy, x_terms[0], y_terms[0], k)
    half_sine = tl.sqrt(half_sine2)
    return half_sine * 2 if is_flat(k) else tile_arc_in_ball(z, half_sine, k)


@inline
def _tile_adjoint(
    xy: tl.tensor,
    x_terms: tl.tuple,
    y_terms: tl.tuple,
    k: tl.tensor,
    d_value: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    x_rise, x_slope = x_terms
    y_rise, y_slope = y_terms
    sin2, z, half_sine2 = _tile_arc(xy, x_rise, y_rise, k)
    slope = tl.rsqrt(half_sine2)
    d_rise = d_value * slope * 0.5
    d_xx, d_yy = d_rise * (1 - k * y_rise) * x_slope, d_rise * (1 - k * x_rise) * y_slope
    by_k = arc_by_k(sin2 * slope, long_arc_in_ball(z, half_sine2 * slope, k), k)
    gap = x_rise - y_rise
    d_k = d_value * by_k + 2 * d_rise * (gap * x_slope) * (gap * y_slope)
    return half_sine2 > 0, (-d_rise, d_xx, d_yy, d_k)


@inline
def _exact_arc(products: tl.tuple, k: tl.tensor) -> tl.tuple:
    xx, xy, yy, difference2 = products
    # No slope is read, so any number serves as one.
    duals = (xx, xx), (xy, xy), (yy, yy), (difference2, difference2)
    return arc_of_rise(rise_between(duals, (k, k))[0], k)


@inline
def _exact_forward(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return _exact_arc(products, k)[0]


@inline
def _exact_adjoint(
    products: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """Through rise = (‖x - y‖² + k gap²)/2, where gap is the difference of the points' rises."""
    xx, yy = products[0], products[2]
    _, by_rise, by_k = _exact_arc(products, k)
    x_cosh, y_cosh = tl.sqrt(1 - k * xx), tl.sqrt(1 - k * yy)
    gap, d_half = (xx - yy) / (x_cosh + y_cosh), d_value * by_rise * 0.5
    x_share, y_share = gap / x_cosh, gap / y_cosh
    d_k = d_value * by_k + d_half * x_share * y_share
    return d_half * k * x_share, -d_half * k * y_share, d_half, d_k


GEODESIC = PairFunction(
    2, _tile_terms, _tile_forward, _tile_adjoint, _exact_forward, _exact_adjoint
)
