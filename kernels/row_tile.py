"""A row op's pass over one tile of rows: inner products, the scalar stage, linear combinations.

A program takes its rows in `steps` batches of `groups`. A batch is loaded as
`[repeats, groups, lanes, vector]`: a thread has `vector` adjacent elements, `lanes` threads share a
row, and `repeats` lies in registers. Of the inner products of batch s, lane s keeps its row's.
So after `steps = lanes` batches every thread holds a row of its own, with no shared memory, and
the scalar stage runs once per row. The combinations then read the rows again, from the cache.

An operand is a tuple of vectors, each as (pointer to the program's first row, row stride).
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc"

import math
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from torch import Tensor

from .formulas.skeleton import RowShape, backward_coefficients, forward_coefficients, uses
from .language import (
    INTERPRETED,
    TRITON_3_6,
    accumulate,
    constant,
    inline,
    inner,
    repeated,
    store,
    total,
)
from .launch import VECTOR_BYTES, blocks, power_of_two, tile_size

LANES = 4  # 64 adjacent bytes of each row in one load
GATHER_WARPS = 4
_REGISTERS = 96  # of a thread, for the elements in flight

# Triton deals out threads from the last axis to the first, but up to 3.6 from the first to the
# last. There `lanes` and `repeats` change places, as do `groups` and `steps` in the scalar stage.
_LANES_FIRST = tl.constexpr(TRITON_3_6)
_STEP_AXIS = tl.constexpr(0 if _LANES_FIRST else 1)
_GROUP_AXIS = tl.constexpr(1 if _LANES_FIRST else 0)
_ALIGNED_STEP = tl.constexpr(VECTOR_BYTES)  # moves a pointer and keeps its alignment


@dataclass(frozen=True)
class RowTile:
    """The sizes of a program's tile, which the head of this file explains."""

    width: int
    dtype: tl.dtype  # of the arithmetic
    groups: int
    steps: int
    repeats: int
    vector: int
    lanes: int = LANES

    @classmethod
    def plan(
        cls, shape: RowShape, width: int, itemsize: int, *, double: bool, groups: int, steps: int
    ) -> "RowTile":
        vector = math.gcd(width, VECTOR_BYTES // itemsize)
        needed = blocks(width, LANES * vector)
        # A narrow load also needs an address and a mask for fewer elements.
        fitting = _REGISTERS // (shape.sources * max(vector, 4) * (2 if double else 1))
        repeats = min(power_of_two(needed), power_of_two(max(fitting, 1) + 1) // 2)
        repeats = tile_size(repeats, needed, 256 // vector)
        return cls(width, tl.float64 if double else tl.float32, groups, steps, repeats, vector)

    @classmethod
    def for_gathers(cls, shape: RowShape, x: Tensor, count: int, *, double: bool) -> "RowTile":
        """One batch of the `count` gathered rows of `x`, for a program of `GATHER_WARPS`."""
        groups = tile_size(GATHER_WARPS * 32 // LANES, count, 256)
        return cls.plan(shape, x.shape[1], x.element_size(), double=double, groups=groups, steps=1)

    @property
    def rows(self) -> int:
        return self.groups * self.steps

    @property
    def chunk(self) -> int:
        return self.repeats * self.lanes * self.vector


@inline
def vectors_of(
    pointer: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, SPACING: tl.constexpr
) -> tl.tuple:
    """An operand of `COUNT` vectors, `SPACING` elements apart."""
    vectors = ()
    for i in tl.static_range(COUNT):
        vectors += ((pointer + i * SPACING, stride),)
    return vectors


@inline
def _at_rows(operand: tl.tuple, row: tl.tensor) -> tl.tuple:
    pointers = ()
    for i in tl.static_range(len(operand)):
        pointers += (operand[i][0] + row * operand[i][1],)
    return pointers


@inline
def _columns(start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    repeat, lane = tl.arange(0, TILE.repeats), tl.arange(0, TILE.lanes)
    if _LANES_FIRST:
        repeat, lane = repeat[None, None, :, None], lane[:, None, None, None]
    else:
        repeat, lane = repeat[:, None, None, None], lane[None, None, :, None]
    element = tl.arange(0, TILE.vector)[None, None, None, :]
    return start + (repeat * TILE.lanes + lane) * TILE.vector + element


@inline
def _row_sums(x: tl.tensor) -> tl.tensor:
    return total(total(total(x, 3), 2 if _LANES_FIRST else 0), _STEP_AXIS)


@inline
def _late_one() -> tl.tensor:
    """A trip count of 1, in a form that the compiler folds only after its coalescing pass.

    For each load or store, that pass takes time quadratic in the size of the scalar stage, unless
    the pointer is carried by a loop. So the accesses below stand in loops of one trip, which leave
    no trace in the machine code. That saves two fifths of the time to compile fuse_tangent.
    """
    trips = 0
    for i in tl.range(2, loop_unroll_factor=2):
        trips += i
    return trips


_once: Any = (lambda: 1) if INTERPRETED else _late_one


@inline
def _read(pointer: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    value = tl.full(pointer.shape, 0, pointer.dtype.element_ty)
    for _ in range(_once()):
        value = tl.load(pointer, mask, other=0, eviction_policy=POLICY)
        pointer += _ALIGNED_STEP
    return value


@inline
def _write(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr) -> None:
    for _ in range(_once()):
        store(pointer, value, mask, POLICY)
        pointer += _ALIGNED_STEP


@inline
def _load(
    rows: tl.tuple,
    live: tl.tensor,
    column: tl.tensor,
    means: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """A chunk of every source, with zeros where there is no row or column."""
    mask = live[None, :, None, None] & (column < TILE.width)
    sources = ()
    for i in tl.static_range(len(rows)):
        pointer = rows[i][None, :, None, None] + column
        source = _read(pointer, mask, POLICY).to(TILE.dtype)
        if len(means) > 0:
            source = tl.where(mask, source - means[i][None, :, None, None], 0.0)
        sources += (source,)
        if SHAPE.y_sign != 0 and i == SHAPE.inputs - 1:
            sources += (sources[0] + sources[1] * SHAPE.y_sign,)
        if SHAPE.has_time and i == SHAPE.inputs - 1:
            sources += (tl.where(column == 0, constant(1, source), 0.0),)
    return sources


@inline
def _means(rows: tl.tuple, live: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    means = repeated(tl.full(live.shape, 0, TILE.dtype), len(rows))
    for start in range(0, TILE.width, TILE.chunk):
        sources = _load(rows, live, _columns(start, TILE), (), SHAPE, TILE, "")
        sums = ()
        for i in tl.static_range(len(rows)):
            sums += (means[i] + _row_sums(sources[i]) / TILE.width,)
        means = sums
    return means


@inline
def inner_products(
    rows: tl.tuple, live: tl.tensor, means: tl.tuple, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The products that the pass uses, for a batch of rows given by pointers `[groups]`."""
    dots = repeated(tl.full(live.shape, 0, TILE.dtype), SHAPE.products)
    for start in range(0, TILE.width, TILE.chunk):
        column = _columns(start, TILE)
        sources = _load(rows, live, column, means, SHAPE, TILE, "")
        sums = ()
        for j in tl.static_range(SHAPE.sources):
            for i in tl.static_range(j + 1):
                if uses(SHAPE, i, j):
                    terms = sources[i] * sources[j]
                    if SHAPE.has_time:
                        of_time = i == SHAPE.time or j == SHAPE.time
                        terms = tl.where((column == 0) == of_time, terms, 0.0)
                    sums += (dots[len(sums)] + _row_sums(terms),)
        dots = sums
    return dots


@inline
def _steps(TILE: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, TILE.steps), _GROUP_AXIS)


@inline
def _keep(kept: tl.tuple, values: tl.tuple, step: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """From a batch's `[groups]` into lane `step` of `[groups, steps]`."""
    result = ()
    for i in tl.static_range(len(kept)):
        result += (tl.where(_steps(TILE) == step, tl.expand_dims(values[i], _STEP_AXIS), kept[i]),)
    return result


@inline
def _fetch(kept: tl.tuple, step: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The inverse of `_keep`."""
    values = ()
    for i in tl.static_range(len(kept)):
        values += (total(tl.where(_steps(TILE) == step, kept[i], 0.0), _STEP_AXIS),)
    return values


@inline
def _combine(
    coefficients: tl.tuple,
    sources: tl.tuple,
    means: tl.tuple,
    targets: tl.tuple,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    POLICY: tl.constexpr,
) -> None:
    """Writes each target as a linear combination of the sources, or adds it to a bias's sums."""
    SUMS_BIAS: tl.constexpr = SHAPE.backward and SHAPE.has_bias
    for start in range(0, TILE.width, TILE.chunk):
        column = _columns(start, TILE)
        d_bias = tl.full(
            (column.shape[0], TILE.groups, column.shape[2], TILE.vector), 0, TILE.dtype
        )
        for step in range(TILE.steps):
            row = step * TILE.groups + tl.arange(0, TILE.groups)
            live, pointers = row < count, _at_rows(targets, row)
            batch_means = _fetch(means, step, TILE)
            chunks = _load(_at_rows(sources, row), live, column, batch_means, SHAPE, TILE, POLICY)
            mask = live[None, :, None, None] & (column < TILE.width)
            for t in tl.static_range(len(targets)):
                factors = [w[None, :, None, None] for w in _fetch(coefficients[t], step, TILE)]
                result = inner(factors, chunks)
                if SHAPE.has_time:
                    result = tl.where(column == 0, factors[SHAPE.time], result)
                if SUMS_BIAS and t == SHAPE.from_x:
                    d_bias += tl.where(mask, result, 0.0)
                else:
                    _write(pointers[t][None, :, None, None] + column, result, mask, POLICY)
        if SUMS_BIAS:
            sums = targets[SHAPE.from_x][0] + column
            accumulate(sums, total(d_bias, 1)[:, None, :, :], column < TILE.width)


@inline
def row_pass(
    OP: tl.constexpr,
    params: tl.tuple,
    sources: tl.tuple,
    targets: tl.tuple,
    numbers: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """Run a pass on `count` rows, one tile at most, and return the gradients of `params`.

    `numbers` points to the results, or their gradients, of an op that returns one number.
    `POLICY` tells the cache what to do with the rows once they are read again or written.
    """
    row = _steps(TILE) * TILE.groups + tl.expand_dims(tl.arange(0, TILE.groups), _STEP_AXIS)
    zero = tl.full(row.shape, 0, TILE.dtype)
    dots = repeated(zero, SHAPE.products)
    means = repeated(zero, len(sources) if SHAPE.centered else 0)
    for step in range(TILE.steps):
        batch = step * TILE.groups + tl.arange(0, TILE.groups)
        rows, batch_means = _at_rows(sources, batch), ()
        if SHAPE.centered:
            batch_means = _means(rows, batch < count, SHAPE, TILE)
            means = _keep(means, batch_means, step, TILE)
        dots = _keep(
            dots, inner_products(rows, batch < count, batch_means, SHAPE, TILE), step, TILE
        )

    sums = ()
    if SHAPE.backward:
        d_number = zero
        if SHAPE.outputs == 0:
            d_number = tl.load(numbers + row, row < count, other=0).to(TILE.dtype)
        coefficients, d_params = backward_coefficients(OP, dots, params, d_number, SHAPE)
        for i in tl.static_range(len(d_params)):
            sums += (total(total(tl.where(row < count, d_params[i], 0.0), 1), 0),)
    else:
        coefficients = forward_coefficients(OP, dots, params, SHAPE)
    if len(targets) == 0:
        store(numbers + row, coefficients[0][0], row < count)
    else:
        _combine(coefficients, sources, means, targets, count, SHAPE, TILE, POLICY)
    return sums
