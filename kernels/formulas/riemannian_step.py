"""A step of Riemannian Adam or SGD on one row (docs/optim.md).

Every vector on the way is a *combination* of the point, its momentum and its gradient: a tuple of
their three coefficients and, on the hyperboloid, its own time. So the manifold's row formulas run
one after another on coefficients. `gram` is the 3 × 3 Gram matrix of the space parts.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton.language as tl

from ..language import constant, inline, inner, plus_scaled, replaced, scaled
from . import lorentz, stereographic

# Device code can call a module's functions, but not the attributes of its objects.
_lorentz_gradient, _gradient = lorentz.egrad2rgrad.formula, stereographic.egrad2rgrad.formula
_lorentz_inner, _inner = lorentz.inner.formula, stereographic.inner.formula
_lorentz_retract, _retract = lorentz.expmap.formula, stereographic.retr.formula
_lorentz_transport, _transport = lorentz.transp.formula, stereographic.transp.formula


@inline
def source(AT: tl.constexpr, time: tl.tensor) -> tl.tuple:
    zero = constant(0, time)
    return replaced((zero, zero, zero, time), AT, constant(1, time))


@inline
def _given(basis: tl.tuple, gram: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The Gram matrix of these combinations, as a formula on dual numbers takes it."""
    zero, rows = constant(0, gram[0][0]), ()
    for i in tl.static_range(len(basis)):
        with_sources = inner(gram[0], basis[i]), inner(gram[1], basis[i]), inner(gram[2], basis[i])
        row = ()
        for j in tl.static_range(len(basis)):
            row += ((inner(with_sources, basis[j]), zero),)
        if SHAPE.has_time:
            row += ((basis[i][3], zero),)
        rows += (row,)
    if SHAPE.has_time:
        rows += (rows[0],)  # the time axis's own row is counted, and never read
    return rows


@inline
def _combined(basis: tl.tuple, out: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    result = scaled(basis[0], out[0][0])
    for i in tl.static_range(1, len(basis)):
        result = plus_scaled(result, basis[i], out[i][0])
    if SHAPE.has_time:
        result = replaced(result, 3, out[len(basis)][0])
    return result


@inline
def riemannian_gradient(
    x: tl.tuple, euclidean: tl.tuple, gram: tl.tuple, k: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The gradient on the manifold, and its squared length there."""
    params, basis = ((k, constant(0, k)),), (x, euclidean)
    if SHAPE.has_time:
        out = _lorentz_gradient(_given(basis, gram, SHAPE), params, SHAPE)
        gradient = _combined(basis, out, SHAPE)
        square = _lorentz_inner(_given((gradient, gradient), gram, SHAPE), params, SHAPE)[0][0]
    else:
        gradient = _combined(basis, _gradient(_given(basis, gram, SHAPE), params, SHAPE), SHAPE)
        square = _inner(_given((x, gradient, gradient), gram, SHAPE), params, SHAPE)[0][0]
    # Far out on the hyperboloid, rounding can leave the square below zero.
    return gradient, tl.where(square < 0, 0.0, square)


@inline
def retract_and_transport(
    x: tl.tuple,
    step: tl.tuple,
    momentum: tl.tuple,
    gram: tl.tuple,
    k: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    params, one = ((k, constant(0, k)),), constant(1, k)
    if SHAPE.has_time:
        before = x, step
        out = _lorentz_retract(_given(before, gram, SHAPE), params, SHAPE)
    else:
        before = x, step, plus_scaled(x, step, one)
        out = _retract(_given(before, gram, SHAPE), params, SHAPE)
    y = _combined(before, out, SHAPE)
    basis = x, y, momentum, plus_scaled(x, y, -one)
    if SHAPE.has_time:
        moved = _lorentz_transport(_given(basis, gram, SHAPE), params, SHAPE)
    else:
        moved = _transport(_given(basis, gram, SHAPE), params, SHAPE)
    return y, _combined(basis, moved, SHAPE)
