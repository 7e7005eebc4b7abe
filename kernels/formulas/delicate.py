"""Which rows cancel too many digits for compensated sums: the `delicate` functions of row ops.

Each takes the products, which start with ‖x‖², <x, y> and ‖y‖², and the parameters. Trained points
must not be among these rows, since each one sends its whole tile to float64.
"""

import triton.language as tl

from ..language import inline, may_hold


@inline
def _near_pole(products: tl.tuple, k: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """Whether x ⊕ SIGN y is within about 1e-3 of the sphere's point at infinity."""
    near = tl.full(products[0].shape, 0, tl.int1)
    if may_hold(k > 0):
        even = 1 + (k * products[0]) * (k * products[2])
        near = k * products[1] * (2 * SIGN) > even * (1 - 2.0**-20)
        if len(k.shape) > 0:
            near &= k > 0
    return near


@inline
def sum_near_pole(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    return _near_pole(products, params[0], 1)


@inline
def nearly_antipodal(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    return _near_pole(products, params[0], -1)


@inline
def _nearly_opposed(products: tl.tuple) -> tl.tensor:
    """Whether x and -y are within an angle of 1e-3."""
    xx, xy, yy = products[0], products[1], products[2]
    return xy * tl.abs(xy) < xx * yy * (2.0**-20 - 1)


@inline
def straight_back(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """Whether y is a step of over 7 radii towards the origin, from x by the ball's boundary."""
    denom = 1 + params[0] * products[0]
    is_long = params[0] * products[2] < denom * denom * -12
    return (denom < 2.0**-11) & is_long & _nearly_opposed(products)


@inline
def nearly_collinear(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """Whether the area between x and y cancels over 26 bits, as it does at angles below 1e-4."""
    xx, xy, yy, difference2 = products[0], products[1], products[2], products[3]
    close = difference2 < yy
    shorter2, with_x = tl.where(close, difference2, yy), tl.where(close, xy - xx, xy)
    return xx * shorter2 - with_x * with_x < xx * (shorter2 + tl.abs(with_x)) * 2.0**-26


@inline
def far_and_opposed(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """Whether x and -y are neighbours on the hyperboloid, over 8.7 radii from its origin."""
    return (params[0] * products[1] > 2.0**23) & _nearly_opposed(products)


@inline
def far_and_close(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """The same for x and y."""
    return far_and_opposed((products[0], products[1] * -1, products[2]), params)
