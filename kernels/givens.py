"""Givens rotations and reflections: alone, and as the first step of a query.

A program has a tile of rows, and takes their pairs of coordinates a chunk at a time. A vector is a
complex number: (the even coordinates, the odd ones). A rotation multiplies it by the unit number
of its pair, and a reflection first takes its conjugate.

An operand is (pointer to the program's first row, row stride).
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas import queries
from .formulas.elementary import root_and_inverse
from .formulas.radial import load_curvature, load_numbers, rim_of
from .formulas.skeleton import RowShape, backward_coefficients, forward_coefficients, uses
from .language import constant, inline, inner, repeated, store, total
from .launch import blocks, dense, dense_rows, launch, planned, power_of_two, tile_size

_WARPS = 4


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    width: int
    dtype: tl.dtype  # of the arithmetic


@planned
def _plan(rows: int, width: int, double: bool, pairs_of_a_thread: int, lanes: int) -> _Tile:
    """Chooses the tile, in which up to `lanes` threads share a row."""
    elements = 2 * pairs_of_a_thread
    columns = tile_size(min(power_of_two(width), lanes * elements), width, 256)
    on_gpu = max(32 * _WARPS * elements // columns, 1)
    return _Tile(tile_size(on_gpu, rows, 256), columns, width, tl.float64 if double else tl.float32)


@inline
def _places(operand: tl.tuple, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    row, column = tl.arange(0, TILE.rows)[:, None], start + tl.arange(0, TILE.columns)[None, :]
    return operand[0] + row * operand[1] + column, (row < count) & (column < TILE.width)


@inline
def _read(operand: tl.tuple, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    pointers, mask = _places(operand, start, count, TILE)
    values = tl.load(pointers, mask, other=0).to(TILE.dtype)
    real, imaginary = tl.split(tl.reshape(values, (TILE.rows, TILE.columns // 2, 2)))
    return real, imaginary


@inline
def _write(
    operand: tl.tuple, x: tl.tuple, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    pointers, mask = _places(operand, start, count, TILE)
    store(pointers, tl.reshape(tl.join(x[0], x[1]), (TILE.rows, TILE.columns)), mask)


@inline
def _turn_of(pair: tl.tuple) -> tl.tuple:
    """The cosine, the sine and 1/length. A zero pair counts as 1, and has no gradient."""
    a, b = pair
    LARGE: tl.constexpr = 2.0**600 if a.dtype == tl.float64 else 2.0**90
    large, small, square = constant(LARGE, a), constant(1 / LARGE, a), a * a + b * b
    # The square of a pair outside these bounds may have lost its digits.
    scale = tl.where(square > small, tl.where(square < large, constant(1, a), small), large)
    a, b = a * scale, b * scale
    square = a * a + b * b
    inverse = root_and_inverse(square)[1]
    return tl.where(square == 0, 1.0, a * inverse), b * inverse, inverse * scale


@inline
def _apply(turn: tl.tuple, x: tl.tuple, REFLECT: tl.constexpr) -> tl.tuple:
    real, imaginary = x[0], x[1] * (-1 if REFLECT else 1)
    return turn[0] * real - turn[1] * imaginary, turn[1] * real + turn[0] * imaginary


@inline
def _turn_back(turn: tl.tuple, turned: tl.tuple, grad: tl.tuple, REFLECT: tl.constexpr) -> tl.tuple:
    """The gradients of x and of the pair, from the result and its gradient."""
    cosine, sine, inverse = turn
    imaginary = (cosine * grad[1] - sine * grad[0]) * (-1 if REFLECT else 1)
    d_angle = (turned[0] * grad[1] - turned[1] * grad[0]) * inverse
    return (cosine * grad[0] + sine * grad[1], imaginary), (d_angle * sine * -1, d_angle * cosine)


@inline
def _sum(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1]


@inline
def _from_row(
    pointers: tl.tuple, first: tl.tensor, REPEATED: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Makes operands that start at row `first`.

    Bit i of `REPEATED` says that pointer i has one row for all.
    """
    operands = ()
    for i in tl.static_range(len(pointers)):
        stride = 0 if (REPEATED >> i) & 1 else WIDTH
        operands += ((pointers[i] + first * stride, stride),)
    return operands


@triton.jit(do_not_specialize=["rows"])
def givens_kernel(
    sources: tl.tuple,  # x, pairs, and in backward the incoming gradient
    targets: tl.tuple,  # the result, or the gradients of x and pairs
    rows: tl.int64,
    REPEATED: tl.constexpr,
    REFLECT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    count = tl.minimum(rows - first, TILE.rows).to(tl.int32)
    given = _from_row(sources, first, REPEATED, TILE.width)
    results = _from_row(targets, first, 0, TILE.width)
    for start in range(0, TILE.width, TILE.columns):
        turn = _turn_of(_read(given[1], start, count, TILE))
        turned = _apply(turn, _read(given[0], start, count, TILE), REFLECT)
        if len(sources) == 2:
            _write(results[0], turned, start, count, TILE)
        else:
            d_x, d_pairs = _turn_back(turn, turned, _read(given[2], start, count, TILE), REFLECT)
            _write(results[0], d_x, start, count, TILE)
            _write(results[1], d_pairs, start, count, TILE)


@inline
def _basis(
    given: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    REFLECT: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A chunk of a query's sources, which begin with two turned vectors; and those two turns.

    RotH turns v and `before` by its pairs, and AttH turns v by its rotation and its reflection.
    """
    v, third = _read(given[0], start, count, TILE), _read(given[2], start, count, TILE)
    turn = _turn_of(_read(given[1], start, count, TILE))
    if SHAPE.after_x == 1:
        turns, vectors = (turn, turn), (_apply(turn, v, REFLECT), _apply(turn, third, REFLECT))
    else:
        turns = turn, _turn_of(third)
        vectors = _apply(turn, v, False), _apply(turns[1], v, True)
    for i in tl.static_range(3, len(given)):
        vectors += (_read(given[i], start, count, TILE),)
    return vectors, turns


@inline
def _argument_gradients(
    vectors: tl.tuple, turns: tl.tuple, d: tl.tuple, REFLECT: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """Returns the gradients of the op's arguments, from the gradients `d` of `_basis`."""
    if SHAPE.after_x == 1:
        d_v, of_v = _turn_back(turns[0], vectors[0], d[0], REFLECT)
        d_before, of_before = _turn_back(turns[1], vectors[1], d[1], REFLECT)
        gradients = d_v, _sum(of_v, of_before), d_before, d[2]
    else:
        rotated, d_rotation = _turn_back(turns[0], vectors[0], d[0], False)
        reflected, d_reflection = _turn_back(turns[1], vectors[1], d[1], True)
        gradients = _sum(rotated, reflected), d_rotation, d_reflection, d[2], d[3]
    return gradients


@inline
def _combination(coefficients: tl.tuple, vectors: tl.tuple) -> tl.tuple:
    factors = [factor[:, None] for factor in coefficients]
    return inner(factors, [x[0] for x in vectors]), inner(factors, [y[1] for y in vectors])


@triton.jit(do_not_specialize=["rows"])
def query_kernel(
    sources: tl.tuple,  # the op's vectors, and in backward the incoming gradient
    targets: tl.tuple,  # the result, or the vectors' gradients
    k: tl.tensor,
    d_k: tl.tensor,  # [rows], or None
    rows: tl.int64,
    REPEATED: tl.constexpr,
    REFLECT: tl.constexpr,
    OP: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, row = tl.program_id(0).to(tl.int64) * TILE.rows, tl.arange(0, TILE.rows)
    count = tl.minimum(rows - first, TILE.rows).to(tl.int32)
    given = _from_row(sources, first, REPEATED, TILE.width)
    results = _from_row(targets, first, 0, TILE.width)

    zero = tl.full((TILE.rows,), 0, TILE.dtype)
    dots = repeated(zero, SHAPE.space_products)
    for start in range(0, TILE.width, TILE.columns):
        x, sums = _basis(given, start, count, REFLECT, SHAPE, TILE)[0], ()
        for j in tl.static_range(SHAPE.sources):
            for i in tl.static_range(j + 1):
                if uses(SHAPE, i, j):
                    sums += (dots[len(sums)] + total(inner(x[i], x[j]), 1),)
        dots = sums

    params = (load_numbers(k + first, row, count) if SHAPE.k_by_row else load_curvature(k),)
    if SHAPE.backward:
        coefficients, d_params = backward_coefficients(OP, dots, params, zero, SHAPE)
        if d_k is not None:
            store(d_k + first + row, d_params[0], row < count)
    else:
        coefficients = forward_coefficients(OP, dots, params, SHAPE)

    for start in range(0, TILE.width, TILE.columns):
        vectors, turns = _basis(given, start, count, REFLECT, SHAPE, TILE)
        found = ()
        for t in tl.static_range(len(coefficients)):
            found += (_combination(coefficients[t], vectors),)
        if SHAPE.backward:
            found = _argument_gradients(vectors, turns, found, REFLECT, SHAPE)
        for t in tl.static_range(len(results)):
            _write(results[t], found[t], start, count, TILE)


def givens(x: Tensor, pairs: Tensor, reflect: bool) -> Tensor:
    return _run_givens((x, pairs), None, reflect)[0]


def givens_backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, pairs: Tensor, reflect: bool
) -> tuple[Tensor, ...]:
    return _run_givens((x, pairs), grad, reflect)


def rotate_and_translate(*args: Any) -> Tensor:
    *vectors, k, reflect = args
    return _run_query(queries.rotate_and_translate, vectors, k, reflect)[0]


def rotate_and_translate_backward(
    grad: Tensor, needs: Sequence[bool], *args: Any
) -> tuple[Tensor, ...]:
    *vectors, k, reflect = args
    return _run_query(queries.rotate_and_translate, vectors, k, reflect, grad, needs[len(vectors)])


def attend_and_translate(*args: Tensor) -> Tensor:
    *vectors, k = args
    return _run_query(queries.attend_and_translate, vectors, k, False)[0]


def attend_and_translate_backward(
    grad: Tensor, needs: Sequence[bool], *args: Tensor
) -> tuple[Tensor, ...]:
    *vectors, k = args
    return _run_query(queries.attend_and_translate, vectors, k, False, grad, needs[len(vectors)])


def _operands(
    vectors: Sequence[Tensor], grad: Tensor | None
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], int]:
    """A kernel's `sources`, `targets` and `REPEATED`."""
    given = [dense_rows(x) for x in (vectors if grad is None else (*vectors, grad))]
    targets = tuple(x.new_empty(x.shape) for x in (vectors[:1] if grad is None else vectors))
    repeats = sum((stride == 0) << i for i, (_, stride) in enumerate(given))
    return tuple(x for x, _ in given), targets, repeats


def _run_givens(
    vectors: Sequence[Tensor], grad: Tensor | None, reflect: bool
) -> tuple[Tensor, ...]:
    (rows, width), dtype = vectors[0].shape, vectors[0].dtype
    tile = _plan(rows, width, dtype == torch.float64, 8 // dtype.itemsize, 32)
    sources, targets, repeats = _operands(vectors, grad)
    arguments = sources, targets, rows, repeats, reflect, tile
    launch(givens_kernel, blocks(rows, tile.rows), *arguments, warps=_WARPS)
    return targets


def _run_query(
    formula: Any,
    vectors: Sequence[Tensor],
    k: Tensor,
    reflect: bool,
    grad: Tensor | None = None,
    k_is_trained: bool = False,
) -> tuple[Tensor, ...]:
    (rows, width), dtype = vectors[0].shape, vectors[0].dtype
    shape = RowShape(
        from_x=2,
        after_x=len(vectors) - 3,
        k_by_row=k.shape[0] != 1,
        backward=grad is not None,
        fixed_k=not k_is_trained,
        dual=True,
        rim=rim_of(dtype if dtype.itemsize == 2 else torch.float64),
        temperature=width**-0.5,
    )
    # Few threads share a row, since each of them runs its scalar stage.
    tile = _plan(rows, width, True, 2, 4)
    sources, targets, repeats = _operands(vectors, grad)
    d_k = k.new_empty(rows) if k_is_trained else None
    arguments = sources, targets, dense(k), d_k, rows, repeats, reflect, formula, shape, tile
    launch(query_kernel, blocks(rows, tile.rows), *arguments, warps=_WARPS)
    if d_k is None:
        return targets
    return *targets, d_k if shape.k_by_row else d_k.sum(0, keepdim=True)
