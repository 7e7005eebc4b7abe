"""geoopt's methods of the κ-stereographic model that point_ops.py lacks, on dual numbers.

The docstring of `fmgnn_fast.geoopt.Stereographic` has the formulas. Each function takes the Gram
matrix g, and returns the coefficients of the basis.
"""

import triton.language as tl

from ..language import inline
from .delicate import nearly_antipodal, straight_back
from .dual import add, affine, choose, div, fixed, floored, mul, squared, sub, through
from .elementary import quotient, reciprocal
from .radial import CONFORMAL_FLOOR, free_exp, log_ratio, log_ratio_given, shorten
from .skeleton import row_op


@inline
def _conformal_denom(square: tl.tuple, k: tl.tuple) -> tl.tuple:
    """1 + k‖x‖², which is 2/λ."""
    return floored(affine(mul(k, square), 1, 1), CONFORMAL_FLOOR)


@inline
def _projection(z: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return through(z, shorten(z[0], SHAPE.rim))


@inline
def _long_exp(z: tl.tuple, k: tl.tuple) -> tl.tuple:
    """The factor of exp_k for a step that may cross the whole ball.

    That is twice as long as a step from the origin.
    """
    return through(z, free_exp(z[0], k[0], 3))


@inline
def _denominator(g: tl.tuple, k: tl.tuple, both_denoms: tl.tuple, k_sqdist: tl.tuple) -> tl.tuple:
    """The denominator of (-x) ⊕ y, in the form that does not cancel. `k_sqdist` is k‖x - y‖²."""
    expanded = affine(mul(k, add(affine(g[0][1], 2), mul(mul(k, g[0][0]), g[1][1]))), 1, 1)
    return choose(
        2 * k_sqdist[0] < both_denoms[0],
        sub(both_denoms, k_sqdist),
        floored(expanded, CONFORMAL_FLOOR),
    )


@inline
def mobius_sum(xx: tl.tuple, xy: tl.tuple, yy: tl.tuple, RIM: tl.constexpr) -> tl.tuple:
    """The factors of x and y in x ⊕ y within the rim, and k‖that‖². The products are times k."""
    common = affine(xy, -2, 1)
    below = floored(add(common, mul(xx, yy)), CONFORMAL_FLOOR)
    z = div(add(add(xx, yy), affine(xy, 2)), below)
    shortening = through(z, shorten(z[0], RIM))
    scale = div(shortening, below)
    return mul(scale, sub(common, yy)), mul(scale, affine(xx, 1, 1)), mul(z, squared(shortening))


@row_op(delicate=straight_back)
def expmap(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, u."""
    k = params[0]
    conformal_denom, uu = _conformal_denom(g[0][0], k), mul(k, g[1][1])
    step = div(_long_exp(div(uu, squared(conformal_denom)), k), conformal_denom)
    xx, xy, yy = mul(k, g[0][0]), mul(mul(k, g[0][1]), step), mul(uu, squared(step))
    of_x, of_y, _ = mobius_sum(xx, xy, yy, SHAPE.rim)
    return of_x, mul(of_y, step)


@row_op(y_sign=-1, delicate=nearly_antipodal)
def logmap(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, x - y. With c = 1 + k‖x‖², (-x) ⊕ y = (k‖x - y‖² x - c (x - y)) / below."""
    k = params[0]
    c, k_sqdist = _conformal_denom(g[0][0], k), mul(k, g[2][2])
    both_denoms = mul(c, _conformal_denom(g[1][1], k))
    below = _denominator(g, k, both_denoms, k_sqdist)
    sum_denom = div(both_denoms, below)
    inverse = reciprocal(sum_denom[0])
    log = log_ratio_given(quotient(k_sqdist[0], below[0]), (inverse, inverse), k[0])
    scale = div(mul(c, through(sum_denom, log)), below)
    return mul(scale, k_sqdist), fixed(0, c), affine(mul(scale, c), -1)


@row_op(y_sign=-1, delicate=nearly_antipodal)
def transp(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, y, v, x - y. The result is gyr[y, -x] v λ_x/λ_y.

    The terms of x and y cancel for close points by a ball's boundary, and those of x and x - y
    for a point far out on the sphere. So each manifold has the other pair.
    """
    k = params[0]
    x_denom, y_denom = _conformal_denom(g[0][0], k), _conformal_denom(g[1][1], k)
    xx, k_sqdist, ratio = mul(k, g[0][0]), mul(k, g[3][3]), div(y_denom, x_denom)
    scale = div(affine(ratio, 2), _denominator(g, k, mul(x_denom, y_denom), k_sqdist))
    xv, yv, yy = mul(k, g[0][2]), mul(k, g[1][2]), mul(k, g[1][1])
    gap, in_ball, zero = sub(xv, yv), k[0] < 0, fixed(0, ratio)
    of_x = choose(
        in_ball,
        sub(mul(gap, affine(xx, 1, 1)), mul(xv, k_sqdist)),
        affine(add(yv, mul(xv, yy)), -1),
    )
    of_y = choose(
        in_ball,
        add(mul(xv, sub(affine(yy, 1, 1), k_sqdist)), mul(xx, gap)),
        sub(mul(xv, affine(mul(k, g[0][1]), 2, 1)), mul(yv, xx)),
    )
    second = mul(scale, of_y)
    of_difference = choose(in_ball, affine(second, -1), zero)
    return mul(scale, of_x), choose(in_ball, zero, second), ratio, of_difference


@row_op()
def transp0(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return fixed(0, g[0][0]), _conformal_denom(g[0][0], params[0])


@row_op()
def egrad2rgrad(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return fixed(0, g[0][0]), affine(squared(_conformal_denom(g[0][0], params[0])), 0.25)


@row_op()
def inner(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, u, v."""
    return (div(affine(g[1][2], 4), squared(_conformal_denom(g[0][0], params[0]))),)


@row_op(y_sign=1)
def retr(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, u, x + u."""
    zero = fixed(0, g[0][0])
    return zero, zero, _projection(mul(params[0], g[2][2]), SHAPE)


@row_op()
def mobius_scalar_mul(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """exp(r log x)"""
    k, r = params
    z = mul(k, g[0][0])
    tangent = mul(r, through(z, log_ratio(z[0], k[0])))
    point = mul(tangent, _long_exp(mul(z, squared(tangent)), k))
    return (mul(point, _projection(mul(z, squared(point)), SHAPE)),)
