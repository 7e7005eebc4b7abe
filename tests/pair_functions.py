"""A second `PairFunction`, to show that the all-pairs tile knows nothing of distances.

It is cosh(√-k d) - 1 = -2k‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)), which orders points as d does.
"""

import triton.language as tl

from fmgnn_fast.kernels.formulas.pair_function import PairFunction
from fmgnn_fast.kernels.language import inline, or_nan


@inline
def _value(xx, yy, difference2, k):
    return -2 * k * difference2 / ((1 + k * xx) * (1 + k * yy))


@inline
def _gradients(xx, yy, difference2, k, d_value):
    d_log = d_value * _value(xx, yy, difference2, k)
    d_zx, d_zy = -d_log / (1 + k * xx), -d_log / (1 + k * yy)
    return d_zx * k, d_zy * k, d_log / difference2, d_log / k + d_zx * xx + d_zy * yy


@inline
def _terms(square, k):
    return (square.to(tl.float32),)


@inline
def _forward(xy, x_terms, y_terms, k, UNIT):
    squares = x_terms[0] + y_terms[0]
    return or_nan(squares > 2.1 * xy, _value(x_terms[0], y_terms[0], squares - 2 * xy, k))


@inline
def _adjoint(xy, x_terms, y_terms, k, d_value, UNIT):
    squares = x_terms[0] + y_terms[0]
    d = _gradients(x_terms[0], y_terms[0], squares - 2 * xy, k, d_value)
    return squares > 2.1 * xy, (-2 * d[2], d[0] + d[2], d[1] + d[2], d[3])


@inline
def _exact_forward(products, k, UNIT):
    return _value(products[0], products[2], products[3], k)


@inline
def _exact_adjoint(products, k, d_value, UNIT):
    return _gradients(products[0], products[2], products[3], k, d_value)


COSH_MINUS_ONE = PairFunction(1, _terms, _forward, _adjoint, _exact_forward, _exact_adjoint)
