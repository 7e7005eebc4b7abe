"""The queries of RotH and AttH, as row formulas on vectors that are already rotated or reflected.

The points on the way are never stored, so they stop at float64's rim whatever the dtype.
"""

import torch
import triton.language as tl

from ..language import inline, static_global
from .dual import add, affine, fixed, mul, squared, sub, through
from .elementary import reciprocal
from .radial import projected_exp, rim_of
from .stereographic import mobius_sum

_INNER_RIM = static_global(rim_of(torch.float64))


@inline
def _exp_factor(square: tl.tuple, k: tl.tuple) -> tl.tuple:
    """exp0(v) = factor v, from square = ‖v‖²."""
    z = mul(k, square)
    return through(z, projected_exp(z[0], k[0], _INNER_RIM))


@inline
def _translate(
    g: tl.tuple, k: tl.tuple, point: tl.tuple, z: tl.tuple, BY: tl.constexpr, RIM: tl.constexpr
) -> tl.tuple:
    """x ⊕ exp0(the vector `BY`), for the x with the coefficients `point` and with k‖x‖² = z.

    The result is the factor of x, that of the vector, and k‖sum‖².
    """
    step, along = _exp_factor(g[BY][BY], k), mul(point[0], g[0][BY])
    for i in tl.static_range(1, len(point)):
        along = add(along, mul(point[i], g[i][BY]))
    k_step = mul(k, step)
    of_x, of_y, z_sum = mobius_sum(z, mul(k_step, along), mul(mul(k_step, step), g[BY][BY]), RIM)
    return of_x, mul(of_y, step), z_sum


@inline
def rotate_and_translate(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: G v, G before, after. G fixes the origin, so it commutes with exp0 and with ⊕."""
    k = params[0]
    head = _exp_factor(g[0][0], k)
    keep, b, z = _translate(g, k, (head,), mul(mul(k, g[0][0]), squared(head)), 1, _INNER_RIM)
    a = mul(keep, head)
    keep, step, _ = _translate(g, k, (a, b), z, 2, SHAPE.rim)
    return mul(keep, a), mul(keep, b), step


@inline
def attend_and_translate(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Basis: Rot v, Ref v, context, after."""
    k, lead = params[0], affine(sub(g[0][2], g[1][2]), SHAPE.temperature)
    odds = tl.exp(tl.abs(lead[0]) * -1)
    more = reciprocal(odds + 1)
    less = odds * more
    a = through(lead, (tl.where(lead[0] < 0, less, more), more * less))
    b = through(lead, (tl.where(lead[0] < 0, more, less), more * less * -1))
    square = add(mul(a, add(mul(a, g[0][0]), affine(mul(b, g[0][1]), 2))), mul(squared(b), g[1][1]))
    factor = _exp_factor(square, k)
    a, b = mul(factor, a), mul(factor, b)
    keep, step, _ = _translate(g, k, (a, b), mul(mul(k, square), squared(factor)), 3, SHAPE.rim)
    return mul(keep, a), mul(keep, b), fixed(0, step), step
