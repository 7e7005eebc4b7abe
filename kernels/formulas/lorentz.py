"""geoopt's methods of the hyperboloid <x, x> = -k, on dual numbers. k is the squared radius.

The docstring of `fmgnn_fast.geoopt.Lorentz` has the formulas.

The Gram matrix g is that of the space parts, and its last column
holds the times.
"""

import math

import triton
import triton.language as tl

from ..language import constant, inline
from .dual import add, affine, choose, div, fixed, floored, mul, square_root, squared, sub, through
from .elementary import log_one_plus, reciprocal, root_and_inverse
from .radial import CONFORMAL_FLOOR, log_ratio_given
from .skeleton import row_op


@inline
def _time(g: tl.tuple, AT: tl.constexpr) -> tl.tuple:
    return g[AT][len(g) - 1]


@inline
def _minkowski(g: tl.tuple, A: tl.constexpr, B: tl.constexpr) -> tl.tuple:
    return sub(g[A][B], mul(_time(g, A), _time(g, B)))


@inline
def _with_time(g: tl.tuple, out: tl.tuple) -> tl.tuple:
    """Gives the result's time the coefficients of its space part."""
    time = mul(out[0], _time(g, 0))
    for i in tl.static_range(1, len(out)):
        time = add(time, mul(out[i], _time(g, i)))
    return out + (time,)


@triton.constexpr_function
def _sinh_term(n: int) -> float:
    return 1 / math.factorial(2 * n + 1)


@inline
def boost(z: tl.tensor) -> tl.tuple:
    """cosh √z and sinh √z / √z with their slopes, for 0 <= z <= 300²."""
    length, inverse = root_and_inverse(z)
    rising = tl.exp(length)
    cosh = (rising + reciprocal(rising)) * 0.5
    far = (rising - cosh) * inverse
    # The series Σ zⁿ/(2n + 1)!, where the closed forms cancel.
    series_slope = constant(_sinh_term(6), z)
    series = series_slope * z + _sinh_term(5)
    for n in tl.static_range(4, -1, -1):
        series, series_slope = series * z + _sinh_term(n), series_slope * z + series
    near = z <= (1 / 16 if z.dtype == tl.float64 else 1)
    sinh = tl.where(near, series, far)
    slope = tl.where(near, series_slope, (cosh - far) * inverse * (inverse * 0.5))
    return (cosh, sinh * 0.5), (sinh, slope)


@inline
def arc_ratio(q: tl.tuple, k: tl.tuple) -> tl.tuple:
    """a / sinh a at q = cosh a - 1."""
    inverse, inverse_denom = reciprocal(q[0] + 2), (q[0] + 2) * 0.5
    log, log_slope = log_ratio_given(q[0] * inverse * -1, (inverse_denom, inverse_denom), k[0] * -1)
    value = 2 * inverse * log
    return through(q, (value, -inverse * (value + 4 * inverse * inverse * log_slope)))


@inline
def _arc_length(q: tl.tuple, k: tl.tuple) -> tl.tuple:
    """√k a at q = cosh a - 1. It never squares q, which would overflow at half the distance."""
    low, high = root_and_inverse(q[0]), root_and_inverse(q[0] + 2)
    angle = log_one_plus(q[0] + low[0] * high[0]), low[1] * high[1]
    return mul(square_root(k), through(q, angle))


@inline
def _pair(g: tl.tuple, k: tl.tuple) -> tl.tuple:
    """q = cosh(distance/√k) - 1 of x and y, and whether they are close.

    The rounding of close points swamps q in <x, y>, but not in <x - y, x - y>.
    """
    DIFFERENCE: tl.constexpr = len(g) - 2
    by_product = affine(div(_minkowski(g, 0, 1), k), -1, -1)
    times, time_difference = _time(g, 0)[0] * _time(g, 1)[0], _time(g, DIFFERENCE)[0]
    close = (by_product[0] * k[0] < times * 2.0**-10) & (time_difference * time_difference < times)
    # A half can round a point past that bound, and it is still 0 from itself.
    close |= g[DIFFERENCE][DIFFERENCE][0] + time_difference * time_difference == 0
    by_difference = affine(div(_minkowski(g, DIFFERENCE, DIFFERENCE), k), 0.5)
    return floored(choose(close, by_difference, by_product), 0), close


@inline
def _sinh_square(q: tl.tuple, k: tl.tuple) -> tl.tuple:
    return mul(mul(k, q), affine(q, 1, 2))


@inline
def _stretch(
    g: tl.tuple, k: tl.tuple, pair: tl.tuple, FROM: tl.constexpr, TO: tl.constexpr
) -> tl.tuple:
    """√k sinh over the length of `to - (1 + q) from`: 1 on the hyperboloid.

    It gives geoopt's Euclidean gradients, and is left at 1 where rounding would swamp it.
    """
    q, close = pair
    rest = mul(squared(affine(q, 1, 1)), add(affine(k, 2), _minkowski(g, FROM, FROM)))
    ratio = div(_sinh_square(q, k), add(_minkowski(g, TO, TO), rest))
    return choose(~close & (tl.abs(ratio[0] - 1) < 1 / 256), square_root(ratio), fixed(1, q))


@row_op(has_time=True)
def inner(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return (_minkowski(g, 0, 1),)


@row_op(has_time=True)
def project(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return fixed(1, g[0][0]), square_root(add(params[0], g[0][0]))


@row_op(has_time=True)
def egrad2rgrad(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, u. The gradient with its time negated, projected to the tangent space."""
    along = div(add(g[0][1], mul(_time(g, 0), _time(g, 1))), params[0])
    return along, fixed(1, along), sub(mul(along, _time(g, 0)), _time(g, 1))


@row_op(has_time=True)
def expmap(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, u. The step is u + along x."""
    k, xu = params[0], _minkowski(g, 0, 1)
    along = div(xu, k) if SHAPE.options.to_tangent else fixed(0, xu)
    square = add(
        _minkowski(g, 1, 1), mul(along, add(affine(xu, 2), mul(along, _minkowski(g, 0, 0))))
    )
    z = affine(floored(affine(floored(div(square, k), 0), -1), -(300**2)), -1)
    cosh, sinh = boost(z[0])
    of_u = through(z, sinh)
    of_x = add(through(z, cosh), mul(of_u, along))
    if SHAPE.options.project:
        mixed = add(mul(of_x, g[0][0]), affine(mul(of_u, g[0][1]), 2))
        space = add(mul(of_x, mixed), mul(squared(of_u), g[1][1]))
        out = of_x, of_u, square_root(add(k, floored(space, 0)))
    else:
        out = _with_time(g, (of_x, of_u))
    return out


@row_op(y_sign=-1, has_time=True)
def dist(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, x - y."""
    k = params[0]
    q = _pair(g, k)[0]
    return (_arc_length(q, k),)


@row_op(has_time=True)
def dist0(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """`dist` from the origin (√k, 0, …)."""
    k, time = params[0], _time(g, 0)
    radius = square_root(k)
    lag, times = sub(time, radius), time[0] * radius[0]
    close = (lag[0] * radius[0] < times * 2.0**-10) & (lag[0] * lag[0] < times)
    by_difference = affine(div(sub(g[0][0], squared(lag)), k), 0.5)
    q = floored(choose(close, by_difference, div(lag, radius)), 0)
    return (_arc_length(q, k),)


@row_op(y_sign=-1, has_time=True)
def logmap(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, x - y. The direction is y - (1 + q) x."""
    k = params[0]
    pair = _pair(g, k)
    of_difference = affine(mul(arc_ratio(pair[0], k), _stretch(g, k, pair, 0, 1)), -1)
    return _with_time(g, (mul(of_difference, pair[0]), fixed(0, of_difference), of_difference))


@row_op(y_sign=-1, has_time=True)
def transp(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, v, x - y. On the hyperboloid: v + <y - (1 + q) x, v> (x + y) / (k (2 + q))."""
    k = params[0]
    pair = _pair(g, k)
    q, there, back = pair[0], _stretch(g, k, pair, 0, 1), _stretch(g, k, pair, 1, 0)
    along = sub(_minkowski(g, 1, 2), mul(affine(q, 1, 1), _minkowski(g, 0, 2)))
    scale = div(mul(there, along), mul(k, affine(q, 1, 2)))
    of_difference = div(mul(scale, sub(there, back)), floored(q, CONFORMAL_FLOOR))
    return _with_time(g, (mul(scale, there), mul(scale, back), fixed(1, q), of_difference))
