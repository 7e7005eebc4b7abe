"""A row op returns linear combinations of a row's vectors, with coefficients that depend only on
their inner products. So does its backward pass. Both are given here as a *pass*:

    inner products of the sources  ->  weigh  ->  targets = weights · sources

An op is a `RowShape` and two functions, with matrices as tuples of rows:

    forward(gram, params, SHAPE)          ->  out[output][basis vector]
    backward(gram, params, d_out, SHAPE)  ->  out, d_gram, d_params

`params` holds the curvatures, then lam row by row.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc"

from dataclasses import dataclass

import triton
import triton.language as tl

from ..language import inline, plus_scaled
from .radial import Limit


@dataclass(frozen=True)
class RowShape:
    """What is known of a pass when it is compiled."""

    from_x: int = 1  # vectors in a row of operand x
    outputs: int = 1  # 0: the result is one number, out[0][0]
    manifolds: int = 1
    has_bias: bool = False  # y is the same for all rows, and its gradient is summed over them
    y_sign: int = 0  # if set, y is a second point, and x + y_sign y ends the basis
    backward: bool = False
    tangent: bool = False  # fuse: from and to tangent vectors
    rim: Limit | None = None  # where results in a ball are shortened
    unit: float = 1.0  # of distances
    centered: bool = False  # each source first loses the mean of its elements
    temperature: float = 0.0  # multiplies the attention's logits

    @property
    def inputs(self) -> int:
        return self.from_x + (self.has_bias or self.y_sign != 0)

    @property
    def basis(self) -> int:
        return self.inputs + (self.y_sign != 0)

    @property
    def sources(self) -> int:
        """The basis, then the outputs' gradients."""
        return self.basis + self.outputs * self.backward

    @property
    def products(self) -> int:
        return len(_used(self))


@triton.constexpr_function
def uses(shape: RowShape, i: int, j: int) -> bool:
    """Whether a pass needs <source i, source j>, for i <= j. Of x ± y, only the norm is used."""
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
def weigh_forward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    """weights[output][source]"""
    return OP(_with_basis(dots, 0, SHAPE.basis, SHAPE), params, SHAPE)


@inline
def weigh_backward(
    OP: tl.constexpr, dots: tl.tuple, params: tl.tuple, d_number: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """weights[input][source], which give the inputs' gradients, and the gradients of `params`."""
    if SHAPE.outputs == 0:
        d_out = ((d_number,),)
    else:
        d_out = _with_basis(dots, SHAPE.basis, SHAPE.outputs, SHAPE)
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
        of_x, of_y, of_both = weights
        weights = (plus_scaled(of_x, of_both, 1), plus_scaled(of_y, of_both, SHAPE.y_sign))
    return weights, d_params
