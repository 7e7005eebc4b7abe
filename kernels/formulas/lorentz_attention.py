"""The formulas of attention on the hyperboloid. `lorentz_space.py` defines cosh and the rise.

A pair's logit is its mask less `scale` times its *cost*. The cost is the pair's distance, the
square of that, or its rise, which differs from minus Minkowski's product by a constant.
"""

import triton.language as tl

from ..language import constant, inline
from .distance import arc_by_k
from .elementary import at_least
from .lorentz_pairs import length_of_rise
from .lorentz_space import arc_of_rise
from .stereographic_pairs import inverse_half_sine


@inline
def cost_of_rise(rise: tl.tensor, k: tl.tensor, SCORE: tl.constexpr) -> tl.tuple:
    """The cost, and its slopes in the rise and in k. In float32 the rise must be above 0."""
    if SCORE == "minkowski":
        cost, by_rise, by_k = rise, constant(1, rise), constant(0, rise)
    elif rise.dtype == tl.float64:
        cost, by_rise, by_k = arc_of_rise(rise, k)
    else:
        cost, by_rise = length_of_rise(rise, k), inverse_half_sine(rise * 0.5, k) * 0.5
        by_k = arc_by_k(rise * by_rise, cost, k)
    if SCORE == "squared_distance":
        cost, by_rise, by_k = cost * cost, 2 * cost * by_rise, 2 * cost * by_k
    return cost, by_rise, by_k


@inline
def centroid_of_sum(mass: tl.tensor, time: tl.tensor, space2: tl.tensor, k: tl.tensor) -> tl.tuple:
    """The factor that turns s = Σ w v into the centroid, and whether the sum counts as one point.

    The factor is 1/√(t² + k‖s‖²) with the time t = Σ w cosh(v), and the root is never below the
    mass Σ w. Far out, a sum that rounding cannot tell from one point's is that point's.
    """
    noise, mass2 = time * time * 2.0**-48, mass * mass
    excess = time * time + k * space2 - mass2
    is_one_point = (excess <= noise) & (noise > mass2 * 1e-9)
    length = tl.sqrt(mass2 + tl.where(is_one_point, 0.0, at_least(excess, 0)))
    return tl.where(mass == 0, 0.0, 1 / length), is_one_point


@inline
def centroid_adjoint(
    centroid: tl.tuple, time: tl.tensor, along: tl.tensor, norm2: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """The multiple of the centroid o in the gradient of s, and the gradients of t, the mass and k.

    With the centroid's own gradient g, `along` is <g, o>. The rest of that of s is g times the
    factor of `centroid_of_sum`.
    """
    inverse, is_one_point = centroid
    d_length = tl.where(is_one_point, 0.0, -along * inverse)
    d_mass = tl.where(is_one_point, -along * inverse, 0.0)
    d_k = tl.where(is_one_point, 0.0, along * norm2 * -0.5)
    return k * d_length, time * inverse * d_length, d_mass, d_k
