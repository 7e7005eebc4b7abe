"""A midpoint is a weighted sum of (time, space) = (λ - 1, λ x), taken back to the chart of x.

The result of `from_sum` is as wide as the sum, with 0 in the time's place.
"""

import triton.language as tl

from .dual import add, affine, choose, div, fixed, floored, mul, square_root, squared
from .skeleton import row_op
from .stereographic import _conformal_denom, _projection


@row_op()
def conformal_factor(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    return (div(fixed(2, g[0][0]), _conformal_denom(g[0][0], params[0])),)


@row_op(has_time=True)
def from_sum(g: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The point on the ray of a sum, or on a hyperboloid on its line. An empty sum gives 0."""
    k, time = params[0], g[0][1]
    z, zero = mul(k, g[0][0]), fixed(0, time)
    length = square_root(floored(add(squared(time), z), 0))
    lower_sheet = tl.where(k[0] <= 0, time[0], 0) < 0
    below = add(time, choose(lower_sheet, affine(length, -1), length))
    factor = choose(below[0] == 0, zero, div(fixed(1, time), below))
    return mul(factor, _projection(mul(z, squared(factor)), SHAPE)), zero
