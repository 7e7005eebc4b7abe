"""The distance on the hyperboloid as a `PairFunction`. `lorentz_space.py` defines the rise.

With r the rise of a point and its height u = √-k r, the rise between two points is

    r_x + r_y + u_x u_y - <x, y>  =  (‖x - y‖² + k gap²)/2,  where gap = r_x - r_y

and half of it is their sin2. The tile takes the first form, and a close pair the second.
"""

import triton.language as tl

from ..language import inline, or_nan
from .distance import arc_by_k, is_flat
from .lorentz_space import arc_of_rise, rise_between
from .pair_function import PairFunction, on_grid
from .stereographic_pairs import (
    inverse_half_sine,
    is_taken_for_flat,
    long_arc_in_ball,
    tile_arc_in_ball,
)


@inline
def point_terms(square: tl.tensor, k: tl.tensor, grid: tl.tensor) -> tl.tuple:
    """The two parts of the rise, those of the height, and 1/(2 cosh), the rise's slope in ‖x‖²."""
    cosh = tl.sqrt(1 - k * square)
    # NaN lets no pair of this point fit.
    cosh = or_nan(~is_taken_for_flat(square, k), cosh)
    rise = square / (1 + cosh)
    slope = 0.5 / cosh.to(tl.float32)
    return on_grid(rise, grid * grid) + on_grid(tl.sqrt(-k) * rise, grid) + (slope,)


@inline
def is_in_range(rise: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether half_sine² stays finite."""
    return rise < tl.rsqrt(tl.maximum(-k, 1e-30)) * 1e15


@inline
def rise_from_product(xy: tl.tuple, x: tl.tuple, y: tl.tuple) -> tl.tensor:
    rise = x[2] * y[2] - xy[0] + x[0] + y[0]
    if len(xy) == 2:
        rise += x[1] - xy[1] + x[2] * y[3] + x[3] * (y[2] + y[3]) + y[1]
    return rise


@inline
def _from_difference(sums: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor) -> tl.tuple:
    """Whether the pair fits, its rise, and its gap. Far out along one ray this form cancels too."""
    difference2, square_gap, equal = sums
    gap = square_gap * (2 * x[4] * y[4] / (x[4] + y[4]))
    rise = (difference2 + k * gap * gap) * 0.5
    return (equal | (rise > difference2 * (1 / 16) + 1e-29)) & is_in_range(rise, k), rise, gap


@inline
def length_of_rise(rise: tl.tensor, k: tl.tensor) -> tl.tensor:
    sin2 = rise * 0.5
    return tl.sqrt(sin2) * 2 if is_flat(k) else tile_arc_in_ball(sin2, k)


@inline
def _length_back(
    rise: tl.tensor, slope: tl.tensor, shares: tl.tensor, k: tl.tensor, d_value: tl.tensor
) -> tl.tuple:
    """The gradients of the rise and of k. `shares` is gap² / (cosh(x) cosh(y))."""
    sin2, d_rise = rise * 0.5, d_value * slope * 0.5
    z = k * sin2
    by_k = arc_by_k(sin2 * slope, long_arc_in_ball(z, (sin2 - z * sin2) * slope, k), k)
    return d_rise, d_value * by_k + d_rise * shares * 0.5


@inline
def _forward(
    product: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    rise = rise_from_product(product[0], x, y)
    length = length_of_rise(rise, k)
    return (rise > product[1][0] * 0.5 * product[1][1]) & is_in_range(rise, k), length


@inline
def _adjoint(
    product: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    k: tl.tensor,
    d_value: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    xy, floor = product[0], product[1][0] * 0.5
    rise, x_rise, y_rise = rise_from_product(xy, x, y), x[0] + x[1], y[0] + y[1]
    shares = ((x_rise - y_rise) * (2 * x[4])) * ((x_rise - y_rise) * (2 * y[4]))
    d_rise, d_k = _length_back(rise, inverse_half_sine(rise * 0.5, k), shares, k, d_value)
    x_cosh, y_cosh = 1 - k * x_rise, 1 - k * y_rise
    if len(xy) == 2:  # along a ray the gradient's two terms cancel by another factor of cosh²
        floor *= tl.minimum(x_cosh * x_cosh, 16.0)
    fits = (rise > floor * product[1][1]) & is_in_range(rise, k)
    return fits, (d_rise * y_cosh * x[4], d_rise * x_cosh * y[4], -d_rise, d_k)


@inline
def _close_forward(
    sums: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    fits, rise, _ = _from_difference(sums, x, y, k)
    return fits, length_of_rise(rise, k)


@inline
def _close_adjoint(
    sums: tl.tuple, x: tl.tuple, y: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    fits, rise, gap = _from_difference(sums, x, y, k)
    slope = tl.where(rise == 0, 0.0, inverse_half_sine(rise * 0.5, k))
    x_share, y_share = gap * (2 * x[4]), gap * (2 * y[4])
    d_rise, d_k = _length_back(rise, slope, x_share * y_share, k, d_value)
    return fits, _through_difference(d_rise, x_share, y_share, k) + (d_k,)


@inline
def _through_difference(
    d_rise: tl.tensor, x_share: tl.tensor, y_share: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """The gradients of ‖x‖², ‖y‖² and ‖x - y‖². A point's share is the gap over its cosh."""
    d_half = d_rise * 0.5
    return d_half * k * x_share, -d_half * k * y_share, d_half


@inline
def exact_rise(products: tl.tuple, k: tl.tensor) -> tl.tensor:
    xx, xy, yy, difference2 = products
    # No slope is read, so any number serves as one.
    duals = (xx, xx), (xy, xy), (yy, yy), (difference2, difference2)
    return rise_between(duals, (k, k))[0]


@inline
def _exact_forward(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return arc_of_rise(exact_rise(products, k), k)[0]


@inline
def _exact_adjoint(
    products: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    xx, yy = products[0], products[2]
    _, by_rise, by_k = arc_of_rise(exact_rise(products, k), k)
    x_cosh, y_cosh = tl.sqrt(1 - k * xx), tl.sqrt(1 - k * yy)
    gap, d_rise = (xx - yy) / (x_cosh + y_cosh), d_value * by_rise
    x_share, y_share = gap / x_cosh, gap / y_cosh
    d_k = d_value * by_k + d_rise * 0.5 * x_share * y_share
    return _through_difference(d_rise, x_share, y_share, k) + (d_k,)


GEODESIC = PairFunction(
    term_count=5,
    terms=point_terms,
    forward=_forward,
    adjoint=_adjoint,
    close_forward=_close_forward,
    close_adjoint=_close_adjoint,
    exact_forward=_exact_forward,
    exact_adjoint=_exact_adjoint,
)
