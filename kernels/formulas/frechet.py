"""The Fréchet mean's numbers for one point, and its steps. csrc/math/frechet.h has the notation.

A `frame` is what all points share in a pass: k, 1/ρ(μ) and ⟨μ, p⟩. `products` are a point's ‖x‖²,
‖x - μ‖² and ⟨x - μ, p⟩.
"""

import triton.language as tl

from ..language import constant, inline
from .elementary import at_least, reciprocal, root_and_inverse
from .lorentz import arc_ratio
from .radial import conformal


@inline
def term(frame: tl.tuple, products: tl.tuple) -> tl.tuple:
    """1/ρ(x), the slope of log ρ(x), s, ⟨Z, p⟩, φ and φ'."""
    k, mean_inverse, mean_along = frame
    norm2, difference2, difference_along = products
    inverse, log_slope = conformal(k * norm2)
    s = difference2 * inverse * mean_inverse
    along = 2 * (difference_along * inverse + k * s * mean_along)
    one = constant(1, k)
    ratio, slope = arc_ratio((s * k * -2, constant(1, s)), (one, one))
    return inverse, log_slope, s, along, ratio, slope


@inline
def adjoint(frame: tl.tuple, weight: tl.tensor, products: tl.tuple) -> tl.tuple:
    """The derivatives of w φ ⟨Z, p⟩ at a fixed mean.

    They are the factors of p, x - μ and x in that in x, and then those in w and k.
    """
    k, mean_inverse, mean_along = frame
    inverse, log_slope, s, along, ratio, slope = term(frame, products)
    by_ks = 2 * weight * (ratio * mean_along - slope * along)
    of_vector = 2 * weight * ratio * inverse
    by_denom = (of_vector * products[2] + k * by_ks * s) * log_slope * -1
    of_difference = 2 * k * by_ks * inverse * mean_inverse
    by_k = by_ks * s * mean_inverse + by_denom * products[0]
    return of_vector, of_difference, 2 * k * by_denom, ratio * along, by_k


@inline
def step_factor(z: tl.tensor, is_first: tl.tensor) -> tl.tensor:
    """The factor from a step v to the point by which the mean moves, at z = k‖v‖².

    The first step is a point of Klein's model. The others are damped, so that they always descend.
    """
    from_klein = reciprocal(1 + root_and_inverse(at_least(1 + z, 2.0**-52))[0])
    return tl.where(is_first, from_klein, root_and_inverse(1 - z)[1] * 0.5)
