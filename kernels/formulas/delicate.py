"""Which rows cancel too many digits for compensated sums: the `delicate` functions of row ops.

Each takes the products, which start with ‖x‖², <x, y> and ‖y‖², and the parameters. Trained points
must not be among these rows, since each one sends its whole tile to float64.
"""

import triton.language as tl

from ..language import inline


@inline
def _near_pole(products: tl.tuple, k: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """Whether x ⊕ SIGN y is within about 1e-3 of the sphere's point at infinity."""
    near = tl.full(products[0].shape, 0, tl.int1)
    if k > 0:
        even = 1 + (k * products[0]) * (k * products[2])
        near = k * products[1] * (2 * SIGN) > even * (1 - 2.0**-20)
    return near


@inline
def sum_near_pole(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    return _near_pole(products, params[0], 1)


@inline
def nearly_antipodal(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    return _near_pole(products, params[0], -1)


@inline
def by_the_boundary(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """For errors that grow as 1/(1 + k‖x‖²)². Projected points stay 16 times as far from it."""
    return 1 + params[0] * products[0] < 2.0**-11


@inline
def by_the_boundary_or_antipodal(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    return by_the_boundary(products, params) | nearly_antipodal(products, params)


@inline
def nearly_collinear(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """Whether the area between x and y cancels over 26 bits, as it does at angles below 1e-4."""
    xx, xy, yy, difference2 = products[0], products[1], products[2], products[3]
    close = difference2 < yy
    shorter2, with_x = tl.where(close, difference2, yy), tl.where(close, xy - xx, xy)
    return xx * shorter2 - with_x * with_x < xx * (shorter2 + tl.abs(with_x)) * 2.0**-26


@inline
def far_and_opposed(products: tl.tuple, params: tl.tuple) -> tl.tensor:
    """On the hyperboloid, as are points on opposite sides of the origin and 8.7 radii from it."""
    return params[0] * products[1] > 2.0**23
