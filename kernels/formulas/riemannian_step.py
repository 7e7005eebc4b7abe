"""A step of Riemannian Adam or SGD on one row. `optim.RiemannianAdam` has the formulas.

Every vector on the way is a *combination* of the point, its gradient and its momentum: their
coefficients, as a vector of sparse.py, and its own time on the hyperboloid. So the manifold's row
formulas run one after another on coefficients. `gram` is the Gram matrix of the space parts.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton.language as tl

from ..language import inline
from . import lorentz, stereographic
from .sparse import dot, plus, times, unit

# Device code can call a module's functions, but not the attributes of its objects.
_lorentz_gradient, _gradient = lorentz.egrad2rgrad.formula, stereographic.egrad2rgrad.formula
_lorentz_inner, _inner = lorentz.inner.formula, stereographic.inner.formula
_lorentz_retract, _retract = lorentz.expmap.formula, stereographic.retr.formula
_lorentz_transport, _transport = lorentz.transp.formula, stereographic.transp.formula


@inline
def sources(of_time: tl.tuple) -> tl.tuple:
    """The vectors with these times, as combinations of themselves."""
    vectors = ()
    for i in tl.static_range(len(of_time)):
        vectors += ((unit(i, len(of_time), of_time[i]), of_time[i]),)
    return vectors


@inline
def scaled(a: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return times(a[0], factor), a[1] * factor


@inline
def plus_scaled(a: tl.tuple, b: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return plus(a[0], b[0], factor), a[1] + b[1] * factor


@inline
def _gram_of(basis: tl.tuple, gram: tl.tuple) -> tl.tuple:
    rows = ()
    for i in tl.static_range(len(basis)):
        with_sources, row = [dot(basis[i][0], products) for products in gram], ()
        for j in tl.static_range(len(basis)):
            if j < i:
                row += (rows[j][i],)
            else:
                row += (dot(basis[j][0], with_sources),)
        rows += (row,)
    return rows


@inline
def _given(basis: tl.tuple, gram: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The Gram matrix of these combinations, as a formula on dual numbers takes it."""
    products, rows = _gram_of(basis, gram), ()
    for i in tl.static_range(len(basis)):
        row = [(product, ()) for product in products[i]]
        if SHAPE.has_time:
            row += ((basis[i][1], ()),)
        rows += (row,)
    if SHAPE.has_time:
        rows += (rows[0],)  # the time axis's own row is counted, and never read
    return rows


@inline
def _combined(basis: tl.tuple, out: tl.tuple) -> tl.tuple:
    """Turns a formula's coefficients into a combination.

    The last coefficient is the time, which counts only on the hyperboloid.
    """
    space = times(basis[0][0], out[0][0])
    for i in tl.static_range(1, len(basis)):
        space = plus(space, basis[i][0], out[i][0])
    return space, out[len(out) - 1][0]


@inline
def _expanded(vector: tl.tuple, basis: tl.tuple) -> tl.tuple:
    """Rewrites a combination of the basis in the vectors that the basis itself is made of."""
    space = unit(-1, len(basis[0][0]), vector[1])
    for i in tl.static_range(len(basis)):
        if len(vector[0][i]) > 0:
            space = plus(space, basis[i][0], vector[0][i][0])
    return space, vector[1]


@inline
def riemannian_gradient(
    x: tl.tuple, euclidean: tl.tuple, gram: tl.tuple, k: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The gradient on the manifold, and its squared length there."""
    params, basis = ((k, ()),), (x, euclidean)
    if SHAPE.has_time:
        gradient = _combined(basis, _lorentz_gradient(_given(basis, gram, SHAPE), params, SHAPE))
        square = _lorentz_inner(_given((gradient, gradient), gram, SHAPE), params, SHAPE)[0][0]
    else:
        gradient = scaled(euclidean, _gradient(_given(basis, gram, SHAPE), params, SHAPE)[1][0])
        square = _inner(_given((x, gradient, gradient), gram, SHAPE), params, SHAPE)[0][0]
    # Far out on the hyperboloid, rounding can leave the square below zero.
    return gradient, tl.where(square < 0, 0.0, square)


@inline
def retract_and_transport(
    basis: tl.tuple, factor: tl.tensor, gram: tl.tuple, k: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The new point and momentum. The step is `factor` times the last vector of the basis.

    That is the point, the momentum, and the step's direction if it is not the momentum. In it the
    combinations are shorter than in the sources.
    """
    params, own, gram = ((k, ()),), sources([vector[1] for vector in basis]), _gram_of(basis, gram)
    x, momentum, step = own[0], own[1], scaled(own[len(own) - 1], factor)
    if SHAPE.has_time:
        y = _combined((x, step), _lorentz_retract(_given((x, step), gram, SHAPE), params, SHAPE))
    else:
        end = plus_scaled(x, step, 1)
        y = scaled(end, _retract(_given((x, step, end), gram, SHAPE), params, SHAPE)[2][0])
    both = x, y, momentum, plus_scaled(x, y, -1)
    if SHAPE.has_time:
        moved = _lorentz_transport(_given(both, gram, SHAPE), params, SHAPE)
    else:
        moved = _transport(_given(both, gram, SHAPE), params, SHAPE)
    return _expanded(y, basis), _expanded(_combined(both, moved), basis)
