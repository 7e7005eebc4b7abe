"""A second `PairFunction`, to show that the all-pairs tile knows nothing of distances.

It is cosh(√-k d) - 1 = -2k‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)), which orders points as d does.
"""

from fmgnn_fast.kernels.formulas.pair_function import PairFunction, on_grid
from fmgnn_fast.kernels.language import inline


@inline
def _value(xx, yy, difference2, k):
    return -2 * k * difference2 / ((1 + k * xx) * (1 + k * yy))


@inline
def _gradients(xx, yy, difference2, k, d_value):
    d_log = d_value * _value(xx, yy, difference2, k)
    d_zx, d_zy = -d_log / (1 + k * xx), -d_log / (1 + k * yy)
    return d_zx * k, d_zy * k, d_log / difference2, d_log / k + d_zx * xx + d_zy * yy


@inline
def _terms(square, k, grid):
    return on_grid(square * 0.5, grid * grid)


@inline
def _squares(product, x, y):
    """Of x, y and x - y. The first parts cancel exactly."""
    xy, closest = product
    floor = closest[0] * closest[1] * 0.5
    half_difference2 = (x[0] - xy[0] + y[0]) + (x[1] - xy[1] + y[1])
    return half_difference2 > floor, 2 * (x[0] + x[1]), 2 * (y[0] + y[1]), 2 * half_difference2


@inline
def _forward(product, x, y, k, UNIT):
    fits, xx, yy, difference2 = _squares(product, x, y)
    return fits, _value(xx, yy, difference2, k)


@inline
def _adjoint(product, x, y, k, d_value, UNIT):
    fits, xx, yy, difference2 = _squares(product, x, y)
    d = _gradients(xx, yy, difference2, k, d_value)
    return fits, (d[0] + d[2], d[1] + d[2], -2 * d[2], d[3])


@inline
def _exact_forward(products, k, UNIT):
    return _value(products[0], products[2], products[3], k)


@inline
def _exact_adjoint(products, k, d_value, UNIT):
    return _gradients(products[0], products[2], products[3], k, d_value)


COSH_MINUS_ONE = PairFunction(
    term_count=2,
    terms=_terms,
    forward=_forward,
    adjoint=_adjoint,
    exact_forward=_exact_forward,
    exact_adjoint=_exact_adjoint,
)
