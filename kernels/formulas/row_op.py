"""A row op returns linear combinations of a row's vectors, with coefficients that depend only on
their inner products. So does its backward pass. Both are given here as a *pass*:

    inner products of the sources  ->  weigh  ->  targets = weights · sources

An op is a `RowShape` and two functions, with matrices as tuples of rows:

    forward(gram, params, SHAPE)          ->  out[output][basis vector]
    backward(gram, params, d_out, SHAPE)  ->  out, d_gram, d_params

`params` holds the curvatures, then lam row by row.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

from dataclasses import dataclass

import triton
import triton.language as tl

from ..language import constant, inline, plus_scaled, repeated, replaced
from .radial import Limit


@dataclass(frozen=True)
class RowShape:
    """What is known of a pass when it is compiled."""

    from_x: int = 1  # vectors in a row of operand x
    outputs: int = 1  # 0: the result is one number, out[0][0]
    manifolds: int = 1
    has_bias: bool = False  # y is the same for all rows, and its gradient is summed over them
    y_sign: int = 0  # if set, x + y_sign y follows the inputs in the basis
    further: int = 0  # operands after x with a vector for each row: y, then z
    timed: bool = False  # the basis ends with the first coordinate's axis, which the others lose
    dual: bool = False  # the op is one function on dual numbers, giving out[0]
    project: bool = False
    backward: bool = False
    tangent: bool = False  # fuse: from and to tangent vectors; Lorentz's expmap: make u one
    rim: Limit | None = None  # where results in a ball are shortened
    unit: float = 1.0  # of distances
    centered: bool = False  # each source first loses the mean of its elements
    temperature: float = 0.0  # multiplies the attention's logits

    @property
    def inputs(self) -> int:
        return self.from_x + self.has_bias + self.further

    @property
    def basis(self) -> int:
        return self.inputs + (self.y_sign != 0) + self.timed

    @property
    def time(self) -> int:
        return self.basis - 1 if self.timed else -1

    @property
    def gram_products(self) -> int:
        return sum(j < self.basis for _, j in _used(self))

    @property
    def sources(self) -> int:
        """The basis, then the outputs' gradients."""
        return self.basis + self.outputs * self.backward

    @property
    def products(self) -> int:
        return len(_used(self))


@triton.constexpr_function
def uses(shape: RowShape, i: int, j: int) -> bool:
    """Whether a pass needs <source i, source j>, for i <= j. Of x ± y: the norm and time."""
    if j == shape.time:
        return i < j
    return i < shape.basis if j >= shape.basis else j < shape.inputs or i == j


@triton.constexpr_function
def _used(shape: RowShape) -> list[tuple[int, int]]:
    return [(i, j) for j in range(shape.sources) for i in range(j + 1) if uses(shape, i, j)]


@triton.constexpr_function
def _position(shape: RowShape, i: int, j: int) -> int:
    """Where <source i, source j> is among the products in use. One not in use may be anywhere."""
    used, pair = _used(shape), (min(i, j), max(i, j))
    return used.index(pair) if pair in used else 0


@inline
def _with_basis(
    dots: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    rows = ()
    for source in tl.static_range(FIRST, FIRST + COUNT):
        row = ()
        for i in tl.static_range(SHAPE.basis):
            row += (dots[_position(SHAPE, i, source)],)
        rows += (row,)
    return rows


@inline
def _on_duals(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, direction: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The op, with its slopes along one of the Gram matrix's products or, after those, `params`."""
    duals, dual_params = (), ()
    for i in tl.static_range(SHAPE.gram_products):
        duals += ((dots[i], tl.where(direction == i, constant(1, dots[i]), 0.0)),)
    for i in tl.static_range(len(params)):
        slope = tl.where(direction == SHAPE.gram_products + i, constant(1, params[i]), 0.0)
        dual_params += ((params[i], slope),)
    return OP(_with_basis(duals, 0, SHAPE.basis, SHAPE), dual_params, SHAPE)


@inline
def _dual_forward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    weights = _on_duals(OP, dots, params, tl.full((), -1, tl.int32), SHAPE)
    out = ()
    for i in tl.static_range(len(weights)):
        out += (weights[i][0],)
    return (out,)


@inline
def _dual_backward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    DIRECTIONS: tl.constexpr = SHAPE.gram_products + len(params)
    zero = constant(0, dots[0])
    sums = repeated(zero, DIRECTIONS)
    for direction in range(DIRECTIONS):
        weights = _on_duals(OP, dots, params, direction, SHAPE)
        slope, kept = zero, ()
        for i in tl.static_range(len(weights)):
            slope += d_out[0][i] * weights[i][1]
        for i in tl.static_range(DIRECTIONS):
            kept += (tl.where(direction == i, slope, sums[i]),)
        sums = kept
    d_gram, d_params = (), ()
    for i in tl.static_range(SHAPE.basis):
        row = ()
        for j in tl.static_range(SHAPE.basis):
            row += (sums[_position(SHAPE, i, j)] if i <= j and uses(SHAPE, i, j) else zero,)
        d_gram += (row,)
    for i in tl.static_range(SHAPE.gram_products, DIRECTIONS):
        d_params += (sums[i],)
    return _dual_forward(OP, dots, params, SHAPE), d_gram, d_params


@inline
def weigh_forward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    """weights[output][source]"""
    if SHAPE.dual:
        weights = _dual_forward(OP, dots, params, SHAPE)
    else:
        weights = OP(_with_basis(dots, 0, SHAPE.basis, SHAPE), params, SHAPE)
    return weights


@inline
def weigh_backward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, d_number: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """weights[input][source], which give the inputs' gradients, and the gradients of `params`."""
    if SHAPE.outputs == 0:
        d_out = ((d_number,),)
    else:
        d_out = _with_basis(dots, SHAPE.basis, SHAPE.outputs, SHAPE)
    if SHAPE.dual:
        out, d_gram, d_params = _dual_backward(OP, dots, params, d_out, SHAPE)
    else:
        out, d_gram, d_params = OP(_with_basis(dots, 0, SHAPE.basis, SHAPE), params, d_out, SHAPE)
    weights = ()
    for i in tl.static_range(SHAPE.basis):
        row = ()
        for j in tl.static_range(SHAPE.basis):
            row += (d_gram[i][j] + d_gram[j][i],)
        for output in tl.static_range(SHAPE.outputs):
            row += (out[output][i],)
        weights += (row,)
    if SHAPE.y_sign != 0:
        of_both = weights[SHAPE.inputs]
        weights = replaced(weights, 0, plus_scaled(weights[0], of_both, 1))
        weights = replaced(weights, 1, plus_scaled(weights[1], of_both, SHAPE.y_sign))
    return weights, d_params
