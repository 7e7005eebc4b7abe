"""How the threads of a program hold a tile of rows.

A program takes its rows in `steps` batches of `groups`. A batch is loaded as
`[repeats, groups, lanes, vector]`: a thread has `vector` adjacent elements, `lanes` threads share a
row, and `repeats` lies in registers. Of the inner products of batch s, lane s keeps its row's.
So after `steps = lanes` batches every thread holds a row of its own, with no shared memory.

An operand is a tuple of vectors, each as (pointer to the program's first row, row stride). A vector
whose rows are gathered is (pointer to row 0, row stride, pointer to the program's indices, rows).
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc"

import math
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl
from torch import Tensor

from . import launch
from .formulas.skeleton import RowShape
from .language import INTERPRETED, TRITON_3_6, inline, is_index, largest, store, total
from .launch import VECTOR_BYTES, blocks, power_of_two, tile_size

LANES = 4  # 64 adjacent bytes of each row in one load
WARP_GROUPS = 32 // LANES
GATHER_WARPS = 4
_REGISTERS = 96  # of a thread, for the elements in flight

# Triton deals out threads from the last axis to the first, but up to 3.6 from the first to the
# last. There `lanes` and `repeats` change places, as do `groups` and `steps` in the scalar stage.
_LANES_FIRST = tl.constexpr(TRITON_3_6)
_REPEAT_AXIS = tl.constexpr(2 if _LANES_FIRST else 0)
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
    compensated: bool = False  # only the scalar stage is in float64; see compensated.py

    @classmethod
    def plan(
        cls,
        shape: RowShape,
        width: int,
        itemsize: int,
        compensated: bool = False,
        /,
        *,
        double: bool,
        groups: int,
        steps: int,
    ) -> "RowTile":
        vector = math.gcd(width, VECTOR_BYTES // itemsize)
        needed = blocks(width, LANES * vector)
        words = shape.vectors * (2 if double else 1)
        if compensated:  # x ± y has a second part, and so has each sum
            words = shape.vectors + (shape.y_sign != 0) + 1
        # A narrow load also needs an address and a mask for fewer elements.
        fitting = _REGISTERS // (words * max(vector, 4))
        repeats = min(power_of_two(needed), power_of_two(max(fitting, 1) + 1) // 2)
        repeats = tile_size(repeats, needed, 256 // vector)
        dtype = tl.float64 if double else tl.float32
        return cls(width, dtype, groups, steps, repeats, vector, compensated=compensated)

    @classmethod
    def for_a_warp(
        cls,
        shape: RowShape,
        rows: int,
        width: int,
        itemsize: int,
        steps: int,
        *,
        double: bool,
        compensated: bool,
    ) -> "RowTile":
        """Plans the tile of a program of one warp.

        The interpreter, which pays for each step, takes only two steps.
        """
        steps = 2 if launch.GROW_TILES else steps
        groups = tile_size(WARP_GROUPS, blocks(rows, steps), 512)
        return cls.plan(
            shape, width, itemsize, compensated, double=double, groups=groups, steps=steps
        )

    @classmethod
    def for_gathers(cls, shape: RowShape, x: Tensor, count: int, *, double: bool) -> "RowTile":
        """One batch of the `count` gathered rows of `x`, for a program of `GATHER_WARPS`."""
        groups = tile_size(GATHER_WARPS * WARP_GROUPS, count, 256)
        return cls.plan(shape, x.shape[1], x.element_size(), double=double, groups=groups, steps=1)

    @property
    def rows(self) -> int:
        return self.groups * self.steps

    @property
    def chunk(self) -> int:
        return self.repeats * self.lanes * self.vector

    @property
    def element_dtype(self) -> tl.dtype:
        return tl.float32 if self.compensated else self.dtype

    @property
    def uncompensated(self) -> "RowTile":
        """The same tile in plain float64.

        Few tiles need it, so it is planned for the least code.
        """
        return replace(self, compensated=False, repeats=self.repeats if INTERPRETED else 1)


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
def at_rows(operand: tl.tuple, row: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Each vector's pointers to these rows of the tile, and whether there is such a row."""
    pointers, live = (), row < count
    for i in tl.static_range(len(operand)):
        place = row
        if len(operand[i]) > 2:
            place = tl.load(operand[i][2] + row, row < count, other=-1)
            live &= is_index(place, operand[i][3])
        pointers += (operand[i][0] + place * operand[i][1],)
    return pointers, live


@inline
def batch_rows(step: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return step * TILE.groups + tl.arange(0, TILE.groups)


@inline
def thread_rows(TILE: tl.constexpr) -> tl.tensor:
    """The rows of the scalar stage, `[groups, steps]`."""
    return _steps(TILE) * TILE.groups + tl.expand_dims(tl.arange(0, TILE.groups), _STEP_AXIS)


@inline
def columns(start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    repeat, lane = tl.arange(0, TILE.repeats), tl.arange(0, TILE.lanes)
    if _LANES_FIRST:
        repeat, lane = repeat[None, None, :, None], lane[:, None, None, None]
    else:
        repeat, lane = repeat[:, None, None, None], lane[None, None, :, None]
    element = tl.arange(0, TILE.vector)[None, None, None, :]
    return start + (repeat * TILE.lanes + lane) * TILE.vector + element


@inline
def across(of_rows: tl.tensor) -> tl.tensor:
    """Reshapes a batch's `[groups]` so that it broadcasts over the batch's elements."""
    return of_rows[None, :, None, None]


@inline
def row_sums(x: tl.tensor) -> tl.tensor:
    return total(total(total(x, 3), _REPEAT_AXIS), _STEP_AXIS)


@inline
def row_sizes(x: tl.tensor) -> tl.tensor:
    """The largest magnitude in each row. A NaN does not count."""
    size = tl.abs(x)
    if INTERPRETED:  # NumPy warns of a row that holds nothing else
        size = tl.where(size == size, size, 0.0)
    return largest(largest(largest(size, 3), _REPEAT_AXIS), _STEP_AXIS)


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
def read(pointer: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    value = tl.full(pointer.shape, 0, pointer.dtype.element_ty)
    for _ in range(_once()):
        value = tl.load(pointer, mask, other=0, eviction_policy=POLICY)
        pointer += _ALIGNED_STEP
    return value


@inline
def write(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr) -> None:
    for _ in range(_once()):
        store(pointer, value, mask, POLICY)
        pointer += _ALIGNED_STEP


@inline
def _steps(TILE: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, TILE.steps), _GROUP_AXIS)


@inline
def keep(kept: tl.tuple, values: tl.tuple, step: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Moves a batch's `[groups]` into lane `step` of `[groups, steps]`."""
    result = ()
    for i in tl.static_range(len(kept)):
        result += (tl.where(_steps(TILE) == step, tl.expand_dims(values[i], _STEP_AXIS), kept[i]),)
    return result


@inline
def fetch(kept: tl.tuple, step: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The inverse of `keep`, and then `across`."""
    values = ()
    for i in tl.static_range(len(kept)):
        values += (across(total(tl.where(_steps(TILE) == step, kept[i], 0.0), _STEP_AXIS)),)
    return values
