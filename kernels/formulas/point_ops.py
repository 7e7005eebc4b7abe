"""Row ops on one manifold, with adjoints derived by hand."""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton.language as tl

from ..language import constant, empty_sum, inline
from .delicate import nearly_antipodal, sum_near_pole
from .distance import distance, distance_back
from .elementary import reciprocal
from .mobius import mobius_terms, mobius_terms_back
from .radial import REACH, limited_exp, log_ratio, projected_exp, shorten
from .skeleton import RowOp, row_op


@inline
def _radial_back(factor: tl.tuple, gram: tl.tuple, params: tl.tuple, d_out: tl.tuple) -> tl.tuple:
    """The adjoint of v -> factor(k‖v‖²) v."""
    d_z = d_out[0][0] * factor[1]
    return ((factor[0],),), ((d_z * params[0],),), (d_z * gram[0][0],)


@row_op()
def expmap0(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return ((projected_exp(params[0] * gram[0][0], params[0], SHAPE.rim)[0],),)


@expmap0.with_adjoint
def expmap0_back(
    gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    factor = projected_exp(params[0] * gram[0][0], params[0], SHAPE.rim)
    return _radial_back(factor, gram, params, d_out)


@row_op()
def logmap0(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return ((log_ratio(params[0] * gram[0][0], params[0])[0],),)


@logmap0.with_adjoint
def logmap0_back(
    gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    return _radial_back(log_ratio(params[0] * gram[0][0], params[0]), gram, params, d_out)


@row_op()
def project(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return ((shorten(params[0] * gram[0][0], SHAPE.rim)[0],),)


@project.with_adjoint
def project_back(
    gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    return _radial_back(shorten(params[0] * gram[0][0], SHAPE.rim), gram, params, d_out)


@inline
def lift(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Maps one tangent vector onto each of the manifolds, within the model's reach."""
    out = ()
    for m in tl.static_range(SHAPE.manifolds):
        out += ((limited_exp(params[m] * gram[0][0], REACH)[0],),)
    return out


@inline
def lift_back(gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    out, d_square, d_params = (), constant(0, gram[0][0]), ()
    for m in tl.static_range(SHAPE.manifolds):
        factor = limited_exp(params[m] * gram[0][0], REACH)
        one, d_gram, d_k = _radial_back(factor, gram, (params[m],), (d_out[m],))
        out += one
        d_square += d_gram[0][0]
        d_params += d_k
    return out, ((d_square,),), d_params


LIFT = RowOp(lift, lift_back, limited=True)


@inline
def _mobius_sum(gram: tl.tuple, k: tl.tensor, RIM: tl.constexpr) -> tl.tuple:
    """In the basis x, y, s = x + y. Where y is near -x the usual terms cancel, and the sum is

    ((1 + k‖x‖²) s - k‖s‖² x) / ((1 + k‖x‖²)(1 + k‖y‖²) - k‖s‖²).
    """
    xx, yy, ss = k * gram[0][0], k * gram[1][1], k * gram[2][2]
    opposed = gram[2][2] < gram[1][1]
    of_x, of_y, below = mobius_terms(xx, k * gram[0][1], yy)
    of_x = tl.where(opposed, -ss, of_x)
    below = tl.where(opposed, of_y * (1 + yy) - ss, below)
    # Each form is floored at its own rounding error, which keeps the antipode finite.
    floor = tl.where(opposed, constant(2.0**-108, ss), constant(2.0**-54, ss))
    floored = below < floor
    inverse = reciprocal(tl.where(floored, floor, below))
    rim = shorten(ss * inverse, RIM)
    scale = rim[0] * inverse
    second = scale * of_y
    out = ((scale * of_x, tl.where(opposed, 0.0, second), tl.where(opposed, second, 0.0)),)
    return out, (xx, yy, ss, opposed, of_x, of_y, floored, inverse, rim[1], scale)


@row_op(y_sign=1, delicate=sum_near_pole)
def mobius_add(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return _mobius_sum(gram, params[0], SHAPE.rim)[0]


@mobius_add.with_adjoint
def mobius_add_back(
    gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    k = params[0]
    out, tape = _mobius_sum(gram, k, SHAPE.rim)
    xx, yy, ss, opposed, of_x, of_y, floored, inverse, rim_slope, scale = tape
    d_second = tl.where(opposed, d_out[0][2], d_out[0][1])
    d_of_x, d_of_y = d_out[0][0] * scale, d_second * scale
    d_scale = d_out[0][0] * of_x + d_second * of_y
    d_sum = d_scale * inverse * rim_slope * inverse
    d_below = tl.where(floored, 0.0, -(d_scale * scale + d_sum * ss) * inverse)
    d_xx, d_xy, d_yy = mobius_terms_back(xx, yy, d_of_x, d_of_y, d_below)
    d_xx = tl.where(opposed, d_of_y + d_below * (1 + yy), d_xx)
    d_xy = tl.where(opposed, 0.0, d_xy)
    d_yy = tl.where(opposed, d_below * of_y, d_yy)
    d_ss = d_sum - tl.where(opposed, d_of_x + d_below, 0.0)
    d_k = d_xx * gram[0][0] + d_xy * gram[0][1] + d_yy * gram[1][1] + d_ss * gram[2][2]
    return out, _pair_gram(d_xx * k, d_xy * k, d_yy * k, d_ss * k), (d_k,)


@inline
def _pair_gram(xx: tl.tensor, xy: tl.tensor, yy: tl.tensor, ss: tl.tensor) -> tl.tuple:
    zero = empty_sum(xx)
    return (xx, xy, zero), (zero, yy, zero), (zero, zero, ss)


@row_op(y_sign=-1, delicate=nearly_antipodal)
def dist(gram: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The distance, from the Gram matrix of the basis x, y, x - y."""
    return ((distance((gram[0][0], gram[0][1], gram[1][1], gram[2][2]), params[0], SHAPE.unit),),)


@dist.with_adjoint
def dist_back(gram: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    products = (gram[0][0], gram[0][1], gram[1][1], gram[2][2])
    d_xx, d_yy, d_sqdist, d_k = distance_back(products, params[0], d_out[0][0], SHAPE.unit)
    return (), _pair_gram(d_xx, empty_sum(d_xx), d_yy, d_sqdist), (d_k,)
