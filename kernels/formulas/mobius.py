"""Möbius addition on the products (k‖x‖², k<x, y>, k‖y‖²).

A step returns its results and a tape; its `_back` takes the tape and the results' gradients to
those of the arguments.
"""

import triton.language as tl

from ..language import inline
from .radial import CAP, STEP, limited_exp, shorten, shorten_back


@inline
def mobius_terms(xx: tl.tensor, xy: tl.tensor, yy: tl.tensor) -> tl.tuple:
    """x ⊕ y = (of_x x + of_y y) / below"""
    return 1 - 2 * xy - yy, 1 + xx, 1 - 2 * xy + xx * yy


@inline
def mobius_terms_back(
    xx: tl.tensor, yy: tl.tensor, d_of_x: tl.tensor, d_of_y: tl.tensor, d_below: tl.tensor
) -> tl.tuple:
    return d_of_y + d_below * yy, -2 * (d_of_x + d_below), d_below * xx - d_of_x


@inline
def move(xx: tl.tensor, xv: tl.tensor, vv: tl.tensor) -> tl.tuple:
    """cap(x ⊕ exp(v within the step limit)) = keep x + add v, and k‖result‖²."""
    step, step_slope = limited_exp(vv, STEP)
    xy = step * xv
    yy = step * (step * vv)
    of_x, of_y, below = mobius_terms(xx, xy, yy)
    inverse = 1 / below
    z_sum = (xx + 2 * xy + yy) * inverse  # ‖x ⊕ y‖² = ‖x + y‖² / below
    cap = shorten(z_sum, CAP)
    scale = cap[0] * inverse
    tape = (xx, xv, vv, yy, step, step_slope, of_x, of_y, inverse, z_sum, cap)
    return scale * of_x, scale * of_y * step, cap[2], tape


@inline
def move_back(tape: tl.tuple, d_keep: tl.tensor, d_add: tl.tensor, d_z: tl.tensor) -> tl.tuple:
    xx, xv, vv, yy, step, step_slope, of_x, of_y, inverse, z_sum, cap = tape
    scale = cap[0] * inverse
    d_scale = d_keep * of_x + d_add * of_y * step
    d_sum = shorten_back(cap, d_scale * inverse, d_z) * inverse
    d_below = -(d_scale * scale * inverse + d_sum * z_sum)
    d_xx, d_xy, d_yy = mobius_terms_back(xx, yy, d_keep * scale, d_add * scale * step, d_below)
    d_xy += 2 * d_sum
    d_yy += d_sum
    d_step = d_add * scale * of_y + d_xy * xv + 2 * d_yy * step * vv
    return d_xx + d_sum, d_xy * step, d_yy * step * step + d_step * step_slope
