"""The squared distance from a point q to exp_k(v) as a `PairFunction`, with a k for each row.

With C = cos_k(r), σ = sin_k(r)/r for r = ‖v‖, and λ = 1/(1 + k‖q‖²),

    sin_k(d/2)² = λ‖Cq - σv‖² = λ‖q‖² + λ(1 - k‖q‖²) σ²r² - 2λ Cσ <q, v>

The point exp_k(v) is never formed, so it cannot round onto the ball's boundary. `UNIT` multiplies
the square: it is -1 for a score, and 1 for a search, which looks for low values.
"""

import math
from dataclasses import replace

import triton
import triton.language as tl

from ..language import constant, inline, or_nan
from .distance import arc_by_k, arc_length
from .elementary import at_least, at_most, reciprocal, root_and_inverse
from .pair_function import PairFunction
from .radial import conformal, within_a_period
from .stereographic_pairs import (
    NEAR_ANTIPODE,
    arc_on_sphere,
    inverse_half_sine,
    tile_arc_in_ball,
)

_SERIES_RANGE = tl.constexpr(2.5)  # of |z|; just past the sphere's antipode, at (π/2)²
_CLOSEST = tl.constexpr(1 / 8)  # the least share of its first two terms that the sum above may be


@triton.constexpr_function
def _stumpff_term(order: int, power: int) -> float:
    return (-1.0) ** power / math.factorial(2 * power + order)


@inline
def _stumpff(z: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Σ (-z)^n/(2n + ORDER)!. Orders 0 and 1 would be cos √z and sin(√z)/√z."""
    TERMS: tl.constexpr = 11 if z.dtype == tl.float64 else 6
    value = constant(_stumpff_term(ORDER, TERMS - 1), z)
    for power in tl.static_range(TERMS - 2, -1, -1):
        value = value * z + _stumpff_term(ORDER, power)
    return value


@inline
def _ray(z: tl.tensor) -> tl.tuple:
    """C, σ, σ's slope in z = k r², and an excess. That of C is -σ/2.

    All three may lack a common factor: a sign on the sphere, or exp(excess) so far out in a ball
    that they would overflow. In float32 they hold only from z = -1600 to the series' end.
    """
    is_near = tl.abs(z) < _SERIES_RANGE
    if z.dtype == tl.float64:
        length, inverse = root_and_inverse(tl.abs(z))
        reduced = within_a_period(length)
        near_z = tl.where(is_near, z, reduced * reduced)
        # No point of a ball lies beyond √-z = 20, so from 40 on all distances grow as 2r does.
        kept = at_most(length, 40)
    else:
        inverse = tl.rsqrt(tl.abs(z))
        length = tl.abs(z) * inverse
        near_z, kept = z, length
    second, third = _stumpff(near_z, 2), _stumpff(near_z, 3)
    cos, ratio = 1 - near_z * second, 1 - near_z * third
    rising = tl.exp(kept) * 0.5
    falling = reciprocal(rising) * 0.25
    sin = rising - falling
    if z.dtype == tl.float64:
        sin = tl.where(z < 0, sin, ratio * reduced)
    cos = tl.where(is_near | (z > 0), cos, rising + falling)
    ratio = tl.where(is_near, ratio, sin * inverse)
    closed = (cos - ratio) * inverse * tl.where(z < 0, inverse * -0.5, inverse * 0.5)
    slope = tl.where(is_near, (third - second) * 0.5, closed)
    return cos, ratio, slope, tl.where(z < 0, length - kept, 0.0)


@inline
def _query_terms(square: tl.tensor, k: tl.tensor, grid: tl.tensor) -> tl.tuple:
    """λ‖q‖², λ(1 - k‖q‖²), λ and k.

    The first is NaN, so that no pair fits, for a point out of range, or far out on the sphere,
    where the two terms of the gradient cancel.
    """
    z = k * square
    fits = (z < 16) & (1 + z > 1e-9) & (square < 1e20)
    inverse = reciprocal(1 + z)
    own, across = (square * inverse).to(tl.float32), ((1 - z) * inverse).to(tl.float32)
    return or_nan(fits, own), across, inverse.to(tl.float32), k.to(tl.float32)


@inline
def _entity_terms(square: tl.tensor, k: tl.tensor, grid: tl.tensor) -> tl.tuple:
    return (or_nan(square < 1e16, square.to(tl.float32)),)


@inline
def _from_product(xy: tl.tensor, x: tl.tuple, y: tl.tuple) -> tl.tuple:
    """Whether the pair fits, its sin2, the entity's σ²r², and `_ray`."""
    own, across, inverse, k = x
    z = k * y[0]
    ray = _ray(z)
    of_entity = y[0] * ray[1] * ray[1]
    sin2 = own + across * of_entity - (2 * inverse) * xy * (ray[0] * ray[1])
    is_apart = sin2 > (own * _CLOSEST + 1e-30) + (tl.abs(across) * _CLOSEST) * of_entity
    # The upper limit keeps sin2 cos2 finite, and on the sphere stops short of the antipode.
    most = tl.where(k > 0, NEAR_ANTIPODE / k, 1e15 * tl.rsqrt(tl.abs(k) + 1e-30))
    return is_apart & (sin2 < most) & (z < _SERIES_RANGE), sin2, of_entity, ray


@inline
def _length(sin2: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.where(k > 1e-30, arc_on_sphere(sin2, k), tile_arc_in_ball(sin2, k))


@inline
def _forward(
    product: tl.tuple, x: tl.tuple, y: tl.tuple, any_k: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    fits, sin2, _, _ = _from_product(product[0][0], x, y)
    length = _length(sin2, x[3]) if any_k > 0 else tile_arc_in_ball(sin2, x[3])
    return fits, length * (length * UNIT)


@inline
def _adjoint(
    product: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    any_k: tl.tensor,
    d_value: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    own, across, inverse, k = x
    fits, sin2, of_entity, ray = _from_product(product[0][0], x, y)
    cos, ratio, slope, _ = ray
    length, by_sin2 = _length(sin2, k), inverse_half_sine(sin2, k)
    d_length = d_value * length * (2 * UNIT)
    d_sin2, both, sine = d_length * by_sin2, sin2 + of_entity, cos * ratio
    through_sine = (-2 * inverse) * product[0][0] * (cos * slope - 0.5 * ratio * ratio)
    by_k = y[0] * (through_sine + (2 * across) * y[0] * ratio * slope) - own * both
    return fits, (
        d_sin2 * inverse * (1 - k * both),
        d_sin2 * (across * sine + k * through_sine),
        d_sin2 * sine * (-2 * inverse),
        d_sin2 * by_k + d_length * arc_by_k(sin2 * by_sin2, length, k),
    )


@inline
def _scales(yy: tl.tensor, k: tl.tensor) -> tl.tuple:
    return _ray(k * yy)


@inline
def _exact_arc(products: tl.tuple, k: tl.tensor) -> tl.tuple:
    """d, sin2 and ∂d/∂sin2, which is 0 on the two kinks: equal points and antipodes."""
    xx, xy, yy, difference2, cos, ratio, _, excess = products
    inverse, scaled = conformal(k * xx)[0], k * ratio
    sin2 = difference2 * inverse
    cos2 = 1 - k * sin2
    # That cancels when one point is far out on the sphere; its expansion does not.
    expanded = at_least((cos * (cos + 2 * scaled * xy) + scaled * scaled * xx * yy) * inverse, 0)
    half_sine, by_sin2 = root_and_inverse(sin2 * tl.where(cos2 > 0.5, cos2, expanded))
    beyond = 2 * excess * root_and_inverse(tl.abs(k))[1]
    return arc_length(sin2, half_sine, k, 1) + beyond, sin2, by_sin2


@inline
def _exact_forward(products: tl.tuple, k: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    length = _exact_arc(products, k)[0]
    return length * (length * UNIT)


@inline
def _exact_adjoint(
    products: tl.tuple, k: tl.tensor, d_value: tl.tensor, UNIT: tl.constexpr
) -> tl.tuple:
    xx, xy, yy, _, cos, ratio, slope, _ = products
    length, sin2, by_sin2 = _exact_arc(products, k)
    inverse, log_slope = conformal(k * xx)
    d_length = d_value * length * (2 * UNIT)
    d_sin2 = tl.where(sin2 == 0, d_value * (4 * UNIT), d_length * by_sin2)
    d_difference2, d_zq = d_sin2 * inverse, -d_sin2 * sin2 * log_slope
    # These two are the products of Cq - σv with q and with v.
    with_q, with_v = cos * xx - ratio * xy, cos * xy - ratio * yy
    d_zv = -d_difference2 * (ratio * with_q + 2 * slope * with_v)
    # ‖Cq - σv‖² = C(C - σ)‖q‖² - σ(C - σ)‖v‖² + Cσ‖q - v‖²
    d_gap = d_difference2 * (cos - ratio)
    return (
        k * d_zq + d_gap * cos,
        k * d_zv - d_gap * ratio,
        d_difference2 * cos * ratio,
        d_length * arc_by_k(sin2 * by_sin2, length, k) + d_zq * xx + d_zv * yy,
    )


SQUARE = PairFunction(
    term_count=4,
    terms=_query_terms,
    column_term_count=1,
    column_terms=_entity_terms,
    scales=_scales,
    forward=_forward,
    adjoint=_adjoint,
    exact_forward=_exact_forward,
    exact_adjoint=_exact_adjoint,
)
SCORE = replace(SQUARE, unit=-1.0)
