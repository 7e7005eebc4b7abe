"""What a row op is: it returns linear combinations of a row's vectors, with coefficients that
depend only on their inner products. So does its backward pass. Both are given here as a *pass*:

    inner products of the sources  ->  coefficients  ->  targets = coefficients · sources

The *basis* is the row's input vectors, and whatever the op adds to them (see `RowOp`). Matrices
are tuples of rows, and `params` holds the curvatures, then the op's scalar or lam, row by row.
An op has either

    formula(gram, params, SHAPE)         ->  out[output][basis vector]
    adjoint(gram, params, d_out, SHAPE)  ->  out, d_gram, d_params

or just a formula on the numbers of dual.py, which returns out[0]. An op whose result is one number
gives it as the only coefficient.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ..language import empty_sum, inline, plus_scaled, replaced
from .radial import Limit
from .sparse import filled, plus, unit, zeros_like


@dataclass(eq=False)
class RowOp:
    """A row op's device functions, and what they ask of the kernel."""

    formula: Any
    adjoint: Any = None  # without one, the formula works on dual numbers
    y_sign: int = 0  # if set, x + y_sign y follows the inputs in the basis
    # The basis is x and its positive part, and the result a multiple of that part. Backward then
    # reads the incoming gradient only where x is positive.
    rectified: bool = False
    has_time: bool = False  # the basis ends with the first coordinate's axis, which the rest lose
    tangent: bool = False  # fuse: from and to tangent vectors
    # An op that keeps points away from the boundary computes in float32. Near the boundary
    # 1 + k‖x‖² cancels, so the scalar stage of all others is in float64, whatever the dtype.
    limited: bool = False
    delicate: Any = None  # a function of delicate.py; a tile with such a row is summed in float64

    def with_adjoint(self, adjoint: Callable[..., Any]) -> Any:
        """Decorates the adjoint."""
        self.adjoint = inline(adjoint)
        return self.adjoint


def row_op(**traits: Any) -> Callable[[Callable[..., Any]], RowOp]:
    """Decorates the formula that the op table names. `traits` are fields of `RowOp`."""
    return lambda formula: RowOp(inline(formula), **traits)


@dataclass(frozen=True)
class RowShape:
    """What is known of a pass when it is compiled. The op and its arguments determine it."""

    from_x: int = 1  # vectors in a row of operand x
    outputs: int = 1  # vectors in a row of the result; 0 if that is one number
    manifolds: int = 1  # the length of k
    has_scalar: bool = False
    k_by_row: bool = False  # each row has its own k, and so a gradient of its own
    scalar_by_row: bool = False
    has_bias: bool = False  # y is the same for all rows, and its gradient is summed over them
    z_is_bias: bool = False  # so is z
    after_x: int = 0  # how many of y and z have a vector for each row
    backward: bool = False
    fixed_k: bool = False  # backward leaves out the gradients of k and of the scalar
    dual: bool = False  # the formula works on dual numbers
    y_sign: int = 0  # these four as in `RowOp`
    rectified: bool = False
    has_time: bool = False
    tangent: bool = False
    options: Any = None  # the op's flags, as attributes under their names in the op table
    rim: Limit | None = None  # where results in a ball are shortened
    unit: float = 1.0  # of distances
    centered: bool = False  # each source first loses the mean of its elements
    temperature: float = 0.0  # multiplies the attention's logits

    @property
    def biases(self) -> int:
        return self.has_bias + self.z_is_bias

    @property
    def inputs(self) -> int:
        return self.from_x + self.biases + self.after_x

    @property
    def basis(self) -> int:
        return self.inputs + (self.y_sign != 0) + self.rectified + self.has_time

    @property
    def time(self) -> int:
        return self.basis - 1 if self.has_time else -1

    @property
    def gram_products(self) -> int:
        return sum(j < self.basis for _, j in _used(self))

    @property
    def sources(self) -> int:
        """The basis, then the outputs' gradients."""
        return self.basis + self.outputs * self.backward

    @property
    def vectors(self) -> int:
        """The sources without the time axis."""
        return self.sources - self.has_time

    @property
    def space_products(self) -> int:
        return sum(self.time not in pair for pair in _used(self))

    @property
    def fixed_params(self) -> int:
        return (self.manifolds + self.has_scalar) * self.fixed_k


@triton.constexpr_function
def uses(shape: RowShape, i: int, j: int) -> bool:
    """Whether a pass needs <source i, source j>, for i <= j.

    Within the basis, a derived vector such as x ± y meets only itself and the time axis.
    """
    if j == shape.time:
        return i < j
    return i < shape.basis if j >= shape.basis else j < shape.inputs or i == j


@triton.constexpr_function
def in_space(shape: RowShape, i: int, j: int) -> bool:
    """`uses`, for two vectors that are numbered without the time axis."""
    return uses(shape, *(n + (0 <= shape.time <= n) for n in (i, j)))


@triton.constexpr_function
def _used(shape: RowShape) -> list[tuple[int, int]]:
    return [(i, j) for j in range(shape.sources) for i in range(j + 1) if uses(shape, i, j)]


@triton.constexpr_function
def _position(shape: RowShape, i: int, j: int) -> int:
    """Where <source i, source j> is among the products in use. One not in use may be anywhere."""
    used, pair = _used(shape), (min(i, j), max(i, j))
    return used.index(pair) if pair in used else 0


@inline
def with_basis(
    dots: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """The products with the basis of `COUNT` sources, one row each."""
    rows = ()
    for source in tl.static_range(FIRST, FIRST + COUNT):
        row = ()
        for i in tl.static_range(SHAPE.basis):
            row += (dots[_position(SHAPE, i, source)],)
        rows += (row,)
    return rows


@inline
def with_times(in_space: tl.tuple, times: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """All products in use, from those in space and each vector's time."""
    dots, of_space = (), ()
    for j in tl.static_range(SHAPE.sources):
        for i in tl.static_range(j + 1):
            if uses(SHAPE, i, j):
                if j == SHAPE.time:
                    dots += (times[i],)
                elif i == SHAPE.time:
                    dots += (times[j - 1],)
                else:
                    dots += (in_space[len(of_space)],)
                    of_space += ((),)
    return dots


@inline
def _on_duals(OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The op. Backward's directions are the Gram matrix's products, and then `params`."""
    PRODUCTS: tl.constexpr = SHAPE.gram_products
    DIRECTIONS: tl.constexpr = (PRODUCTS + len(params) - SHAPE.fixed_params) * SHAPE.backward
    duals, dual_params = (), ()
    for i in tl.static_range(PRODUCTS):
        duals += ((dots[i], unit(i, DIRECTIONS, dots[0])),)
    for i in tl.static_range(len(params)):
        dual_params += ((params[i], unit(PRODUCTS + i, DIRECTIONS, dots[0])),)
    return OP(with_basis(duals, 0, SHAPE.basis, SHAPE), dual_params, SHAPE)


@inline
def _dual_backward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, d_out: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    coefficients = _on_duals(OP, dots, params, SHAPE)
    slopes, zero = zeros_like(coefficients[0][1]), empty_sum(dots[0])
    for i in tl.static_range(len(coefficients)):
        slopes = plus(slopes, coefficients[i][1], d_out[0][i])
    sums, d_gram, d_params = filled(slopes, zero), (), ()
    for i in tl.static_range(SHAPE.basis):
        row = ()
        for j in tl.static_range(SHAPE.basis):
            row += (sums[_position(SHAPE, i, j)] if i <= j and uses(SHAPE, i, j) else zero,)
        d_gram += (row,)
    for i in tl.static_range(SHAPE.gram_products, len(sums)):
        d_params += (sums[i],)
    return ([number[0] for number in coefficients],), d_gram, d_params


@inline
def forward_coefficients(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    """Returns the coefficients of the result, indexed by output and then by source."""
    if SHAPE.dual:
        coefficients = ([number[0] for number in _on_duals(OP, dots, params, SHAPE)],)
    else:
        coefficients = OP(with_basis(dots, 0, SHAPE.basis, SHAPE), params, SHAPE)
    return coefficients


@inline
def backward_coefficients(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, d_number: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Returns the coefficients of the inputs' gradients, indexed by input and then by source.

    It also returns the gradients of the `params` that are not fixed.
    """
    if SHAPE.outputs == 0:
        d_out = ((d_number,),)
    else:
        d_out = with_basis(dots, SHAPE.basis, SHAPE.outputs, SHAPE)
    if SHAPE.dual:
        out, d_gram, d_params = _dual_backward(OP, dots, params, d_out, SHAPE)
    else:
        out, d_gram, d_all = OP(with_basis(dots, 0, SHAPE.basis, SHAPE), params, d_out, SHAPE)
        d_params = ()
        for i in tl.static_range(SHAPE.fixed_params, len(d_all)):
            d_params += (d_all[i],)
    coefficients = ()
    for i in tl.static_range(SHAPE.basis):
        row = ()
        for j in tl.static_range(SHAPE.basis):
            row += (d_gram[i][j] + d_gram[j][i],)
        for output in tl.static_range(SHAPE.outputs):
            row += (out[output][i],)
        coefficients += (row,)
    if SHAPE.y_sign != 0 or SHAPE.rectified:
        derived = coefficients[SHAPE.inputs]
        coefficients = replaced(coefficients, 0, plus_scaled(coefficients[0], derived, 1))
        if SHAPE.y_sign != 0:
            of_y = plus_scaled(coefficients[1], derived, SHAPE.y_sign)
            coefficients = replaced(coefficients, 1, of_y)
    return coefficients, d_params
