"""The row ops of the layers on images: the ball's ReLU, and the batch norm of either model.

docs/vision.md has the formulas. A batch norm's mean and center are the same for all rows.
"""

import triton.language as tl

from ..language import inline
from .delicate import far_and_close
from .dual import add, affine, div, fixed, floored, mul, square_root, squared, sub, through
from .elementary import reciprocal
from .lorentz import arc_ratio, boost
from .lorentz_space import _cosh
from .radial import CONFORMAL_FLOOR, log_ratio, log_ratio_given, projected_exp
from .skeleton import row_op
from .stereographic import _conformal_denom, _denominator, _long_exp, mobius_sum


@row_op(rectified=True)
def poincare_relu(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x and its positive part. The result is exp0(relu(log0 x))."""
    k = params[0]
    z = mul(k, g[0][0])
    log = through(z, log_ratio(z[0], k[0]))
    kept = mul(mul(k, g[1][1]), squared(log))
    return fixed(0, z), mul(log, through(kept, projected_exp(kept[0], k[0], SHAPE.rim)))


@inline
def _from_mean_in_ball(g: tl.tuple, k: tl.tuple) -> tl.tuple:
    """For w = (-mean) ⊕ x: its factors of x and of the mean, ‖w‖², and the factor of log0(w)."""
    difference2 = add(add(g[0][0], affine(g[0][1], -2)), g[1][1])
    mean_denom, k_difference2 = _conformal_denom(g[1][1], k), mul(k, difference2)
    both_denoms = mul(mean_denom, _conformal_denom(g[0][0], k))
    below = _denominator(g, k, both_denoms, k_difference2)
    square, denom = div(difference2, below), div(both_denoms, below)  # denom is 1 + k‖w‖²
    inverse = reciprocal(denom[0])
    log = through(denom, log_ratio_given(k[0] * square[0], (inverse, inverse), k[0]))
    return div(mean_denom, below), div(sub(k_difference2, mean_denom), below), square, log


@row_op()
def poincare_deviation(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, the mean. The result is their squared distance."""
    w = _from_mean_in_ball(g, params[0])
    return (mul(affine(w[2], 4), squared(w[3])),)


@row_op()
def poincare_recenter(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, the mean m, the center c. The result is c ⊕ exp0(scale · gyr[c, -m] log0(w))."""
    k, scale = params
    of_x, of_mean, square, log = _from_mean_in_ball(g, k)
    # These inner products are times k.
    mm, mc, cc, ww = mul(k, g[1][1]), mul(k, g[1][2]), mul(k, g[2][2]), mul(k, square)
    mw = add(mul(mul(k, g[0][1]), of_x), mul(mm, of_mean))
    cw = add(mul(mul(k, g[0][2]), of_x), mul(mc, of_mean))
    # The gyration turns w into w + to_center c - from_mean m, which is as long.
    common = affine(mc, 2, 1)
    twice = div(fixed(2, mm), floored(add(common, mul(mm, cc)), CONFORMAL_FLOOR))
    to_center = mul(twice, sub(mul(common, mw), mul(mm, cw)))
    from_mean = mul(twice, add(mul(mw, cc), cw))
    tangent = mul(scale, log)
    step = mul(tangent, _long_exp(mul(ww, squared(tangent)), k))
    along = mul(step, sub(add(cw, mul(to_center, cc)), mul(from_mean, mc)))
    of_center, of_step, _ = mobius_sum(cc, along, mul(ww, squared(step)), SHAPE.rim)
    of_turned = mul(of_step, step)
    return (
        mul(of_turned, of_x),
        mul(of_turned, sub(of_mean, from_mean)),
        add(mul(of_turned, to_center), of_center),
    )


@inline
def _from_mean_on_hyperboloid(g: tl.tuple, k: tl.tuple) -> tl.tuple:
    """For w = translate(-mean, x): its factor of the mean, ‖w‖², and the factor of logmap0(w)."""
    c, x_cosh, mean_below = affine(k, -1), _cosh(g[0][0], k), affine(_cosh(g[1][1], k), 1, 1)
    of_mean = sub(div(mul(c, g[0][1]), mean_below), x_cosh)
    upright = add(div(g[0][0], affine(x_cosh, 1, 1)), mul(div(g[1][1], mean_below), x_cosh))
    rise = floored(sub(upright, g[0][1]), 0)
    q = mul(c, rise)
    return of_mean, mul(rise, affine(q, 1, 2)), arc_ratio(q, c)


@row_op(delicate=far_and_close)
def lorentz_deviation(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, the mean. The result is their distance."""
    w = _from_mean_on_hyperboloid(g, params[0])
    return (mul(square_root(w[1]), w[2]),)


@row_op(delicate=far_and_close)
def lorentz_recenter(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: x, the mean, the center c. The result is translate(c, expmap0(scale · logmap0(w)))."""
    k, scale = params
    of_mean, square, log = _from_mean_on_hyperboloid(g, k)
    tangent = mul(scale, log)
    z = affine(mul(mul(k, square), squared(tangent)), -1)
    cosh, sinh = boost(z[0])
    of_x = mul(tangent, through(z, sinh))
    of_mean = mul(of_x, of_mean)
    along = mul(k, add(mul(of_x, g[0][2]), mul(of_mean, g[1][2])))
    return of_x, of_mean, sub(through(z, cosh), div(along, affine(_cosh(g[2][2], k), 1, 1)))
