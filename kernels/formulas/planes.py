"""Signed distances to hyperplanes, and the Poincaré linear layer's point (docs/formulas.md).

From the product P of a point with a plane's normal, every form of logit is
`scale · arsin_k(point's gain · plane's gain · P - height · offset)`.
"""

import triton.language as tl

from ..language import constant, inline
from .distance import arc_by_k, arc_length
from .dual import affine, div, fixed, floored, mul, square_root, squared, through
from .elementary import at_least, at_most
from .lorentz import boost
from .radial import conformal, free_exp, projected_exp, shorten


@inline
def sine(z: tl.tuple, k: tl.tensor) -> tl.tuple:
    """sin_k(r)/r and cos_k(r) at z = k r², in float64. In a ball √-k r stops at 300."""
    if k < 0:
        square = affine(floored(z, -(300**2)), -1)
        cosh, sinh = boost(square[0])
        ratio, cosine = through(square, sinh), through(square, cosh)
    else:  # from the tangent of half the angle
        quarter = affine(z, 0.25)
        tan = through(quarter, free_exp(quarter[0], k))
        inverse = div(fixed(1, z), affine(mul(quarter, squared(tan)), 1, 1))
        ratio, cosine = mul(tan, inverse), affine(inverse, 2, -1)
    return ratio, cosine


@inline
def point_terms(z: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """A point's gain and height, each with its slope in z = k‖x‖²."""
    if FORM == "lorentz":
        time = square_root(floored((1 - z, constant(-1, z)), 0))
        gain, height = fixed(1, time), time
    else:
        inverse, log_slope = conformal(z)
        gain = 2 * inverse, -2 * inverse * log_slope
        height = affine(gain, 1, -1)
    return gain, height


@inline
def tangent_terms(z: tl.tensor, k: tl.tensor, RIM: tl.constexpr) -> tl.tuple:
    """`point_terms` of the point expmap0(x). The gain is for products with x itself."""
    exp = projected_exp(z, k, RIM)
    of_point = mul((z, constant(1, z)), squared(exp))
    gain, height = point_terms(of_point[0], "hnn")
    return mul(exp, through(of_point, gain)), through(of_point, height)


@inline
def plane_terms(size: tl.tuple, offset: tl.tuple, k: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A plane's gain, offset and scale, on dual numbers in float64."""
    if FORM == "ganea":
        terms = fixed(1, size), offset, size
    else:
        UNIT: tl.constexpr = 1 if FORM == "lorentz" else 2
        distance, norm = affine(offset, UNIT), square_root(floored(size, 1e-30))
        ratio, cosine = sine(mul(k, squared(distance)), k[0])
        terms = div(cosine, norm), mul(distance, ratio), affine(norm, UNIT)
    return terms


@inline
def arcsine(u: tl.tensor, k: tl.tensor) -> tl.tuple:
    """arsin_k(u), and its slopes in u and in k. It is half the arc whose half has the sine u."""
    # |u| stops at 1/√k on a sphere, and elsewhere while its square is finite.
    FAR: tl.constexpr = 1e100 if u.dtype == tl.float64 else 1e15
    largest = at_most(tl.where(k > 0, 1, constant(FAR, k)) / tl.sqrt(tl.abs(k)), FAR)
    size = tl.where(tl.abs(u) > largest, largest, tl.abs(u))
    cosine = tl.sqrt(at_least(1 - k * size * size, 0))
    slope = tl.where((size == largest) | (cosine == 0), 0.0, 1 / cosine)
    length, half = arc_length(size * size, size * cosine, k, 1), tl.where(u < 0, -0.5, 0.5)
    return half * length, slope, half * arc_by_k(size * slope, length, k)


@inline
def coordinate(logit: tl.tensor, top: tl.tensor, k: tl.tensor) -> tl.tuple:
    """The space coordinate sin_k(v) on the hyperboloid, and its slopes in the logit v and in k.

    Past `longest` the point lies on the rim, and sinh is an exponential to every digit. So all of
    a row's logits shrink until its `top` one is that long, which spares an overflow.
    """
    longest = (40 if logit.dtype == tl.float64 else 20) / tl.sqrt(tl.abs(k))
    size = at_least(tl.abs(logit) - top + longest, 0)
    v = tl.where(top > longest, tl.where(logit < 0, -size, size), logit)
    cosh, sinh = boost(-k * v * v)
    return v * sinh[0], cosh[0], -v * v * v * sinh[1]


@inline
def into_ball(z: tl.tensor, RIM: tl.constexpr) -> tl.tuple:
    """The factor from space coordinates w to the ball, and inside its rim, at z = k‖w‖² <= 0."""
    time = tl.sqrt(1 - z)
    factor = 1 / (1 + time)
    shortened = shorten(z * factor * factor, RIM)[0]
    value = shortened * factor
    return value, 0.5 * value * tl.where(shortened == 1, factor / time, -1 / z)
