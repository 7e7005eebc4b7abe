"""What the all-pairs kernels share besides the tile's code: its sizes, y's parts and scratch."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.pair_function import PairFunction
from .formulas.radial import load_curvature
from .fragments import GROUP, ROWS, place_of
from .language import TRITON_3_6, inline
from .launch import blocks, launch, multiprocessors, power_of_two, tile_size
from .pair_reduction import STORE, PairReduction
from .pair_tile import load_points, padded, row_terms, term_pointers
from .split_product import has_wgmma, split

PROGRAMS_PER_MULTIPROCESSOR = 4  # of 4 warps, at 128 registers a thread
_WORKSPACE_BYTES = 256 * 2**20
# By the number of parts: how far apart two points must be, relative to their bounds, for the
# product to serve. One part comes with a result in a half, whose rounding hides a larger error.
CLOSEST = {1: 1 / 22, 2: 1 / 4, 3: 1 / 128}


def launch_tiles(
    kernel: Any, programs: int, *args: Any, sharing: int = PROGRAMS_PER_MULTIPROCESSOR
) -> None:
    """Launches a kernel whose program is one warp group, which multiplies 64 rows at a time.

    `sharing` programs divide a multiprocessor's 65,536 registers, which a thread gets in eights.
    """
    # Without `wgmma` a product holds both its factors in registers, so it may take all there are.
    registers = 65_536 // (128 * sharing) // 8 * 8 if has_wgmma() else 255
    launch(kernel, programs, *args, warps=4, registers=min(registers, 255))


@dataclass(frozen=True)
class PairTile:
    """What is known of an all-pairs kernel when it is compiled."""

    function: PairFunction
    reduction: PairReduction
    factors: int  # a point is so many runs of `width` coordinates
    width: int
    depth: int  # coordinates of a point in one step of a product
    block: int  # rows of y in one product
    pair_depth: int  # coordinates of a marked pair in one load
    point_vector: int  # divides the width
    pair_vector: int  # divides the number of columns
    x_parts: int
    y_parts: int
    keeps_x: bool  # else x is read and split again for each block
    closest: float  # from `CLOSEST`
    line_slots: int
    offset_dtype: tl.dtype  # within a tile; the tile's own offset is always 64-bit
    dtype: tl.dtype  # of the values
    needs_y: bool = False
    needs_k: bool = False

    @classmethod
    def plan(
        cls,
        function: PairFunction,
        reduction: PairReduction,
        x: Tensor,
        y: Tensor,
        needs: tuple[bool, bool] | None = None,
        *,
        factors: int = 1,
        most_parts: int = 3,
    ) -> "PairTile":
        """For `x [..., N, d]` and `y [B, K, d]`. Backward has `needs`, for y and for k."""
        columns, width = y.shape[1], y.shape[2] // factors
        double = x.dtype == torch.float64
        # A third part would not help where the terms themselves are rounded for each pair.
        x_parts = 1 if x.element_size() == 2 else 2 if function.has_k_by_row else most_parts
        needs_y, needs_k = needs or (False, False)
        depth = tile_size(min(max(power_of_two(width), 16), 64), width, 256)
        # Keeping x would spill beside the gradient in k, or beside what 3.6's assembler hoists.
        is_crowded = needs_k or (TRITON_3_6 and needs is not None and x_parts == 3 and width > 16)
        # A product's overhead is the same at any size, but only a store has room for a large one.
        has_room = reduction is STORE and needs is None and width <= depth
        return cls(
            function=function,
            reduction=reduction,
            factors=factors,
            width=width,
            depth=depth,
            block=64 if has_room and (x_parts < 3 or has_wgmma()) else 32,
            pair_depth=tile_size(math.gcd(width, 2 if double else 4), width, 32),
            point_vector=math.gcd(width, 4),
            pair_vector=math.gcd(columns, 4) if reduction is STORE else 1,
            x_parts=x_parts,
            y_parts=3 if x_parts == 3 else 1 if y.element_size() == 2 else 2,
            keeps_x=width <= depth and not is_crowded,
            closest=CLOSEST[x_parts],
            line_slots=tile_size(1, 64, 64),
            offset_dtype=tl.int32 if max(columns, width) < 2**22 else tl.int64,
            dtype=tl.float64 if double else tl.float32,
            needs_y=needs_y,
            needs_k=needs_k,
        )

    @property
    def exact(self) -> bool:
        """Whether every pair is marked, and done in float64."""
        return self.dtype == tl.float64 or self.factors > 1

    @property
    def has_close_form(self) -> bool:
        """Whether marked pairs are first tried from x - y in float32.

        Past a width of 4,096 a thread's sum in float32 would lose too much. Two parts are for
        ops that seldom meet a close pair.
        """
        is_wanted = not (self.exact or self.reduction.exact_pairs or self.x_parts == 2)
        is_wanted &= self.width <= 4096
        return is_wanted and self.function.close_forward is not None

    @property
    def stages(self) -> int:
        """The number of backward's stages.

        They are the pairs' adjoints, the product for x, and that for y.
        """
        return 3 if self.needs_y and not self.exact else 2

    @property
    def has_strips(self) -> bool:
        """Whether a panel passes through the scratch a strip at a time.

        A stored result's panels are narrow enough to go through the scratch whole.
        """
        return self.reduction is not STORE

    @property
    def padded_width(self) -> int:
        return blocks(self.width, self.depth) * self.depth

    @property
    def sharing_in_forward(self) -> int:
        """The programs on a multiprocessor. With more to hold they would spill at 128 registers."""
        return PROGRAMS_PER_MULTIPROCESSOR - (self.function.term_count > 3)

    @property
    def sharing_in_backward(self) -> int:
        has_more = self.width > self.depth, self.needs_y or self.needs_k, self.has_strips
        return max(self.sharing_in_forward - sum(has_more), 2)

    @property
    def slots(self) -> int:
        """Numbers kept for a row of y: its bound, then its terms."""
        return 1 + (self.function.column_term_count or self.function.term_count)


@inline
def others_at(
    y: tl.tuple,
    batch: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Takes `count` rows of one batch from the result of `prepare`. `GROUP` divides `start`."""
    first, padded_first = batch * columns + start, batch * padded(columns) + start
    parts = y[1] + padded_first * (TILE.y_parts * TILE.padded_width)
    return (
        y[0] + first * (TILE.factors * TILE.width),
        parts,
        y[2] + padded_first * TILE.slots,
        count,
    )


@triton.jit(do_not_specialize=["columns"])
def prepare_kernel(
    y: tl.tensor,
    all_parts: tl.tensor,
    all_terms: tl.tensor,
    k: tl.tensor,
    columns: tl.int64,
    K_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = (columns + ROWS - 1) // ROWS
    program = tl.program_id(0).to(tl.int64)
    batch, start = program // tiles, program % tiles * ROWS
    count = tl.minimum(columns - start, ROWS).to(tl.int32)
    first, parts, terms, _ = others_at(
        (y, all_parts, all_terms), batch, columns, start, count, TILE
    )
    points = (first, TILE.width, count, TILE.width)
    curvature = load_curvature(k + batch if K_STRIDE == 1 else k)
    bounds, own_terms = row_terms(points, curvature, TILE)

    row = tl.arange(0, ROWS)
    place, inside = place_of(row), row < padded(count)
    pointers = term_pointers(terms, place, TILE)
    tl.store(pointers, bounds, inside)
    for i in tl.static_range(len(own_terms)):
        tl.store(pointers + (i + 1) * GROUP, own_terms[i], inside)
    parts += place[:, None] * (TILE.y_parts * TILE.padded_width) + tl.arange(0, TILE.depth)[None, :]
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
        block = split(load_points(points, depth, TILE), bounds, TILE.y_parts)
        for i in tl.static_range(TILE.y_parts):
            tl.store(parts + (i * TILE.padded_width + depth), block[i], inside[:, None])


def prepare(y: Tensor, k: Tensor | None, tile: PairTile) -> tuple[Tensor, Tensor, Tensor]:
    """Dense `y [B, K, d]`, its float16 parts and its terms; `k` is one for all batches or one each.

    The parts and terms are padded with copies of the last point, and ordered as in a fragment.
    """
    batches, columns = y.shape[:2]
    groups = 0 if tile.exact else batches * blocks(columns, GROUP.value)
    parts = y.new_empty(groups, GROUP.value, tile.y_parts, tile.padded_width, dtype=torch.float16)
    prepared = y, parts, y.new_empty(groups, tile.slots, GROUP.value, dtype=torch.float32)
    programs = 0 if tile.exact else batches * blocks(columns, ROWS.value)
    k = None if tile.function.has_k_by_row else k
    k_stride = int(k is not None and len(k) > 1)
    launch_tiles(prepare_kernel, programs, *prepared, k, columns, k_stride, _for_preparing(tile))
    return prepared


@functools.cache
def _of_columns(function: PairFunction) -> PairFunction:
    return replace(function, terms=function.column_terms, unit=1.0)


@functools.cache
def _for_preparing(tile: PairTile) -> PairTile:
    """Resets what preparing ignores, so that one variant serves every reduction and both passes."""
    if tile.function.has_k_by_row:
        tile = replace(tile, function=_of_columns(tile.function))
    return replace(
        tile, reduction=STORE, block=0, keeps_x=False, pair_vector=1, needs_y=False, needs_k=False
    )


def resident_programs(x: Tensor, floats_each: int, result_floats: int, sharing: int) -> int:
    """Counts the programs that run at once.

    There are fewer if their workspace would outgrow the result.
    """
    affordable = max(_WORKSPACE_BYTES // 4, result_floats) // max(floats_each, 1)
    return max(min(sharing * multiprocessors(x.device), affordable), 1)


def mark_scratch(y: Tensor, programs: int) -> Tensor:
    """Allocates the memory in which the programs transpose their marks."""
    return y.new_empty(programs, 4, ROWS.value, dtype=torch.int32)


class Workspace(NamedTuple):
    """Each program's own memory in a backward pass. Its sums are added up in a fixed order."""

    d_xy: Tensor  # [programs, groups, ROWS, GROUP]
    d_yy: Tensor  # the same
    lines: Tensor  # [programs, rows, 2, d]: the marked pairs' terms of d_x
    marks: Tensor  # from `mark_scratch`
    d_y: Tensor  # [programs, sets, columns, d]
    # [programs, sets, 2]: of k, and of the reduction's own scalar. With a k by row, [panels, N].
    d_scalars: Tensor

    @classmethod
    def allocate(
        cls, y: Tensor, programs: int, rows: int, columns: int, sets: int, tile: PairTile
    ) -> "Workspace":
        """For programs that take `rows` at a time against `sets` times `columns` rows of y."""
        dtype = torch.float64 if tile.exact else torch.float32
        groups = 0 if tile.exact else blocks(columns, GROUP.value)
        return cls(
            y.new_empty(programs, groups, ROWS.value, GROUP.value, dtype=dtype),
            y.new_empty(programs, groups * tile.needs_y, ROWS.value, GROUP.value, dtype=dtype),
            y.new_empty(programs, rows, 2, tile.width, dtype=dtype),
            mark_scratch(y, programs * tile.needs_y),
            (y.new_zeros if tile.needs_y else y.new_empty)(
                programs, sets, columns * tile.needs_y, tile.width, dtype=dtype
            ),
            (y.new_zeros if tile.needs_k else y.new_empty)(programs, sets, 2, dtype=torch.float64),
        )

    @staticmethod
    def floats_each(rows: int, columns: int, sets: int, tile: PairTile) -> int:
        of_y = columns * (ROWS.value + sets * tile.width)
        return ROWS.value * columns + 2 * rows * tile.width + of_y * tile.needs_y


@inline
def own_scratch(
    workspace: tl.tuple, program: tl.tensor, rows: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """This program's `d_xy`, `d_yy`, `lines` and `marks`."""
    pairs, points = program * padded(columns) * ROWS, program * rows * (2 * TILE.width)
    marks = workspace[3] + program * (4 * ROWS)
    return workspace[0] + pairs, workspace[1] + pairs, workspace[2] + points, marks
