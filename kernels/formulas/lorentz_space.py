"""The hyperboloid of curvature k < 0, whose points are given by their space coordinates alone.

`fmgnn_fast.lorentz` has the formulas. For a point at the distance r from the origin,

    cosh = cosh(√-k r) = √(1 - k‖x‖²)        rise = (cosh - 1)/-k = ‖x‖²/(1 + cosh)
"""

import triton.language as tl

from ..language import inline
from .delicate import far_and_opposed, nearly_collinear
from .distance import arc_by_k, arc_length
from .dual import add, affine, choose, div, fixed, floored, mul, square_root, squared, sub, through
from .elementary import PI, circular_angle, quotient, reciprocal, root_and_inverse
from .lorentz import arc_ratio, boost
from .radial import CONFORMAL_FLOOR, shorten
from .skeleton import row_op
from .sparse import plus, times


@inline
def _cosh(norm2: tl.tuple, k: tl.tuple) -> tl.tuple:
    return square_root(affine(mul(k, norm2), -1, 1))


@inline
def _rise(norm2: tl.tuple, k: tl.tuple) -> tl.tuple:
    return div(norm2, affine(_cosh(norm2, k), 1, 1))


@inline
def _absolute(a: tl.tuple) -> tl.tuple:
    return choose(a[0] < 0, affine(a, -1), a)


@inline
def _inverse_root(a: tl.tuple) -> tl.tuple:
    """1/√a, and 0 at 0."""
    inverse = root_and_inverse(a[0])[1]
    return through(a, (inverse, inverse * inverse * inverse * -0.5))


@inline
def _products(g: tl.tuple) -> tl.tuple:
    return g[0][0], g[0][1], g[1][1], g[2][2]


@inline
def _pair(products: tl.tuple, k: tl.tuple) -> tl.tuple:
    """What the distance and the angle of two points are made of.

    x spans the same area with y as with y - x, and the shorter of those two cancels less. The
    result is both points' cosh; the rise of x less that of y; whether y - x is the shorter;
    <x, the shorter>; and the area's square.
    """
    xx, xy, yy, difference2 = products
    x_cosh, y_cosh = _cosh(xx, k), _cosh(yy, k)
    close = difference2[0] < yy[0]
    shorter2, with_x = choose(close, difference2, yy), choose(close, sub(xy, xx), xy)
    # Taken from `with_x`, the gap shares its rounding, which then cancels in the angle.
    gap = div(choose(close, sub(affine(with_x, -2), difference2), sub(xx, yy)), add(x_cosh, y_cosh))
    area2, slope = sub(mul(xx, shorter2), squared(with_x))
    # Far out, the rounding of this difference would push apart the points of one ray.
    rounding = xx[0] * (shorter2[0] + tl.abs(with_x[0])) * 2.0**-50
    return x_cosh, y_cosh, gap, close, with_x, (tl.where(area2 < rounding, 0.0, area2), slope)


@inline
def rise_between(products: tl.tuple, k: tl.tuple) -> tl.tuple:
    """The rise of a pair's distance, as a sum of positive terms for either sign of <x, y>.

    Its slopes are those of two shorter forms, which lose no more digits than the vectors' sum will:
    (‖x - y‖² + k gap²)/2 for close points, and else (cosh(x) cosh(y) - 1)/-k - <x, y>.
    """
    xx, xy, yy, difference2 = products
    pair = _pair(products, k)
    x_cosh, y_cosh, gap, area2 = pair[0][0], pair[1][0], pair[2][0], pair[5][0]
    acute = xy[0] > 0
    spread = (difference2[0] - k[0] * (gap * gap + 2 * area2)) * 0.5
    above = tl.where(acute, spread, xx[0] + yy[0] - k[0] * xx[0] * yy[0])
    below = x_cosh * y_cosh + tl.where(acute, -k[0] * xy[0], 1.0)

    close, half = pair[3] & (difference2[0] < xx[0]), reciprocal(x_cosh * y_cosh) * 0.5
    by_xx = tl.where(close, k[0] * gap, y_cosh) * (y_cosh * half)
    by_yy = tl.where(close, -k[0] * gap, x_cosh) * (x_cosh * half)
    slope = choose(close, affine(difference2, 0.5), affine(xy, -1))[1]
    slope = plus(plus(plus(slope, xx[1], by_xx), yy[1], by_yy), k[1], gap * gap * half)
    return quotient(above, below) - tl.where(acute, 0.0, xy[0]), slope


@inline
def arc_of_rise(rise: tl.tensor, k: tl.tensor) -> tl.tuple:
    """In float64: the distance with this rise, and its slopes in the rise and in k."""
    sin2 = rise * 0.5
    half_sine, slope = root_and_inverse(sin2 * (1 - k * sin2))
    length = arc_length(sin2, half_sine, k, 1)
    return length, slope * 0.5, arc_by_k(sin2 * slope, length, k)


@row_op()
def expmap0(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    z = affine(mul(params[0], g[0][0]), -1)
    return (through(z, boost(z[0])[1]),)


@row_op()
def logmap0(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    k = params[0]
    c = affine(k, -1)
    return (arc_ratio(mul(c, _rise(g[0][0], k)), c),)


@row_op()
def rise(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return (_rise(g[0][0], params[0]),)


@row_op()
def to_ball(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    k = params[0]
    scale = div(fixed(1, g[0][0]), affine(_cosh(g[0][0], k), 1, 1))
    z = mul(mul(k, g[0][0]), squared(scale))
    return (mul(scale, through(z, shorten(z[0], SHAPE.rim))),)


@row_op()
def from_ball(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    below = floored(affine(mul(params[0], g[0][0]), 1, 1), CONFORMAL_FLOOR)
    return (div(fixed(2, below), below),)


@row_op(y_sign=-1, delicate=nearly_collinear)
def dist(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, x - y."""
    k = params[0]
    rise = rise_between(_products(g), k)
    length, by_rise, by_k = arc_of_rise(rise[0], k[0])
    return ((length, plus(times(rise[1], by_rise), k[1], by_k)),)


@row_op(y_sign=-1, delicate=nearly_collinear)
def exterior_angle(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, x - y. The direction from x to y has a part along x and one across it."""
    k = params[0]
    x_cosh, y_cosh, gap, close, with_x, area2 = _pair(_products(g), k)
    across = square_root(area2)
    along = sub(mul(x_cosh, with_x), mul(g[0][0], choose(close, mul(k, gap), y_cosh)))

    scale = reciprocal(x_cosh[0] * y_cosh[0])  # or the squares overflow
    up, on = across[0] * scale, along[0] * scale
    length2 = up * up + on * on
    inverse = root_and_inverse(length2)[1]
    angle = circular_angle(up * inverse, 1 - on * inverse)
    factor = scale * inverse * inverse
    slope = plus(times(across[1], on * factor), along[1], up * factor * -1)
    return (choose(length2 == 0, fixed(0, along), (angle, slope)),)


@row_op()
def half_aperture(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The half angle of the cone at x.

    Within 2 min_radius of the origin, in radii, the cone is a half-space.
    """
    k, min_radius = params
    z = affine(mul(k, g[0][0]), -1)
    sine = mul(affine(min_radius, 2), _inverse_root(z))
    cosine, secant = root_and_inverse(1 - sine[0] * sine[0])
    angle = through(sine, (circular_angle(sine[0], 1 - cosine), secant))
    return (choose((z[0] == 0) | (sine[0] >= 1), affine(fixed(0.5, z), PI), angle),)


@row_op(y_sign=-1, delicate=nearly_collinear)
def residual(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, x - y. The centroid with the weights 1 and `weight`."""
    k, weight = params
    spread = mul(mul(affine(weight, -2), k), rise_between(_products(g), k))
    scale = _inverse_root(_absolute(add(spread, squared(affine(weight, 1, 1)))))
    return scale, mul(weight, scale), fixed(0, scale)


@row_op(delicate=far_and_opposed)
def translate(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y. The image of y as the origin moves straight to x."""
    k = params[0]
    of_x = sub(_cosh(g[1][1], k), div(mul(k, g[0][1]), affine(_cosh(g[0][0], k), 1, 1)))
    return of_x, fixed(1, of_x)


@row_op(has_time=True)
def normalize(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: a weighted sum of (cosh, x), and the time axis. It gives the centroid, after a 0.

    The sum's squared length cancels, so it is taken as at least r times that of its time.
    """
    k, r = params
    time2 = squared(g[0][1])
    length2, least = _absolute(add(time2, mul(k, g[0][0]))), mul(r, time2)
    return _inverse_root(choose(length2[0] < least[0], least, length2)), fixed(0, length2)
