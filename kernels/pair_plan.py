"""What the all-pairs kernels share besides the tile's code: its sizes, y's parts and scratch."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from .formulas.pair_function import PairFunction
from .formulas.radial import load_curvature
from .fragments import GROUP, place_of
from .language import INTERPRETED, inline
from .launch import blocks, launch, multiprocessors, power_of_two, tile_size
from .pair_tile import load_points, padded, prepare_rows, term_pointers
from .split_product import split

PROGRAMS_PER_MULTIPROCESSOR = 4  # of 4 warps, at 128 registers a thread
_WORKSPACE_BYTES = 256 * 2**20


def launch_tiles(
    kernel: Any, programs: int, *args: Any, sharing: int = PROGRAMS_PER_MULTIPROCESSOR
) -> None:
    """A program is one warp group, which multiplies 64 rows at a time.

    `sharing` programs divide a multiprocessor's 65,536 registers, which a thread gets in eights.
    """
    registers = min(65_536 // (128 * sharing) // 8 * 8, 255)
    # Before Hopper a product holds both its factors in registers, and the cap would make it spill.
    capped = not INTERPRETED and cuda_capability_geq(9)
    launch(kernel, programs, *args, warps=4, registers=registers if capped else None)


@dataclass(frozen=True)
class PairTile:
    """What is known of an all-pairs kernel when it is compiled."""

    function: PairFunction
    width: int
    rows: int
    depth: int  # coordinates of a point in one step of a product
    point_vector: int  # divides the width
    pair_vector: int  # divides the number of columns
    x_parts: int
    y_parts: int
    exact_rows: int
    exact_columns: int
    exact_depth: int
    offset_dtype: tl.dtype  # within a tile; the tile's own offset is always 64-bit
    double: bool  # every pair is done exactly
    needs_y: bool
    needs_k: bool

    @classmethod
    def plan(
        cls, function: PairFunction, x: Tensor, y: Tensor, needs: tuple[bool, bool] = (False, False)
    ) -> "PairTile":
        """For `x [..., N, d]` and `y [B, K, d]`; in backward, `needs` is for y and k."""
        rows, columns, width = x.shape[-2], y.shape[1], y.shape[2]
        double = x.dtype == torch.float64
        return cls(
            function=function,
            width=width,
            rows=tile_size(64, rows, 128),
            depth=tile_size(min(max(power_of_two(width), 16), 64), width, 256),
            point_vector=math.gcd(width, 4),
            pair_vector=math.gcd(columns, 4),
            x_parts=1 if x.element_size() == 2 else 2,
            y_parts=1 if y.element_size() == 2 else 2,
            exact_rows=tile_size(8, rows, 64),
            exact_columns=tile_size(16, columns, 256 if double else 32),
            exact_depth=tile_size(math.gcd(width, 2 if double else 4), width, 32),
            offset_dtype=tl.int32 if max(columns, width) < 2**22 else tl.int64,
            double=double,
            needs_y=needs[0],
            needs_k=needs[1],
        )

    @property
    def padded_width(self) -> int:
        return blocks(self.width, self.depth) * self.depth

    @property
    def sharing_in_backward(self) -> int:
        """The programs on a multiprocessor. The largest variants would spill at 128 registers."""
        is_wide, has_sums = self.width > self.depth, self.needs_y or self.needs_k
        return PROGRAMS_PER_MULTIPROCESSOR - is_wide - has_sums

    @property
    def slots(self) -> int:
        """Numbers kept for a row of y: its bound, then its terms."""
        return 1 + self.function.term_count


@inline
def others_at(
    y: tl.tuple,
    batch: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """From the result of `prepare`, `count` rows of one batch. `GROUP` divides `start`."""
    first, padded_first = batch * columns + start, batch * padded(columns) + start
    parts = y[1] + padded_first * (TILE.y_parts * TILE.padded_width)
    return y[0] + first * TILE.width, parts, y[2] + padded_first * TILE.slots, count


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
    tiles = (columns + TILE.rows - 1) // TILE.rows
    program = tl.program_id(0).to(tl.int64)
    batch, start = program // tiles, program % tiles * TILE.rows
    count = tl.minimum(columns - start, TILE.rows).to(tl.int32)
    first, parts, terms, _ = others_at(
        (y, all_parts, all_terms), batch, columns, start, count, TILE
    )
    points = (first, TILE.width, count, TILE.width)
    curvature = load_curvature(k + batch if K_STRIDE == 1 else k)
    bounds, row_terms, _ = prepare_rows(points, curvature, TILE.y_parts, TILE)

    row = tl.arange(0, TILE.rows)
    place, inside = place_of(row), row < padded(count)
    pointers = term_pointers(terms, place, TILE)
    tl.store(pointers, bounds, inside)
    for i in tl.static_range(len(row_terms)):
        tl.store(pointers + (i + 1) * GROUP, row_terms[i], inside)
    parts += place[:, None] * (TILE.y_parts * TILE.padded_width) + tl.arange(0, TILE.depth)[None, :]
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
        block = split(load_points(points, depth, TILE), bounds, TILE.y_parts)
        for i in tl.static_range(TILE.y_parts):
            tl.store(parts + (i * TILE.padded_width + depth), block[i], inside[:, None])


def prepare(y: Tensor, k: Tensor | None, tile: PairTile) -> tuple[Tensor, Tensor, Tensor]:
    """Dense `y [B, K, d]`, its float16 parts and its terms; `k` is one for all batches or one each.

    The parts and terms are padded with points at the origin, and ordered as in a fragment.
    """
    batches, columns = y.shape[:2]
    groups = 0 if tile.double else batches * blocks(columns, GROUP.value)
    parts = y.new_empty(groups, GROUP.value, tile.y_parts, tile.padded_width, dtype=torch.float16)
    prepared = y, parts, y.new_empty(groups, tile.slots, GROUP.value, dtype=torch.float32)
    programs = 0 if tile.double else batches * blocks(columns, tile.rows)
    k_stride = int(k is not None and len(k) > 1)
    if tile.needs_y or tile.needs_k:  # one variant serves forward and backward
        tile = replace(tile, needs_y=False, needs_k=False)
    launch_tiles(prepare_kernel, programs, *prepared, k, columns, k_stride, tile)
    return prepared


def resident_programs(x: Tensor, floats_each: int, result_floats: int, sharing: int) -> int:
    """As many as run at once, or fewer if their workspace would outgrow the result."""
    affordable = max(_WORKSPACE_BYTES // 4, result_floats) // max(floats_each, 1)
    return max(min(sharing * multiprocessors(x.device), affordable), 1)


class Workspace(NamedTuple):
    """Each program's own memory in a backward pass. Its sums are added up in a fixed order."""

    d_xy: Tensor  # [programs, groups, tile.rows, GROUP]
    d_yy: Tensor  # the same
    exact_d_x: Tensor  # [programs, rows, d]
    d_y: Tensor  # [programs, sets, columns, d]
    d_k: Tensor  # [programs, sets]

    @classmethod
    def allocate(
        cls, y: Tensor, programs: int, rows: int, columns: int, sets: int, tile: PairTile
    ) -> "Workspace":
        """For programs that take `rows` at a time against `sets` times `columns` rows of y."""
        dtype = torch.float64 if tile.double else torch.float32
        rows, groups = (0, 0) if tile.double else (rows, blocks(columns, GROUP.value))
        return cls(
            y.new_empty(programs, groups, tile.rows, GROUP.value, dtype=dtype),
            y.new_empty(programs, groups * tile.needs_y, tile.rows, GROUP.value, dtype=dtype),
            y.new_empty(programs, rows, tile.width, dtype=dtype),
            y.new_zeros(programs, sets, columns * tile.needs_y, tile.width, dtype=dtype),
            (y.new_zeros if tile.needs_k else y.new_empty)(programs, sets, dtype=torch.float64),
        )

    @staticmethod
    def floats_each(rows: int, columns: int, sets: int, tile: PairTile) -> int:
        of_y = columns * (tile.rows + sets * tile.width)
        return tile.rows * columns + rows * tile.width + of_y * tile.needs_y


@inline
def own_scratch(
    workspace: tl.tuple, program: tl.tensor, rows: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """This program's `d_xy`, `d_yy` and `exact_d_x`."""
    pairs, points = program * padded(columns) * TILE.rows, program * rows * TILE.width
    return workspace[0] + pairs, workspace[1] + pairs, workspace[2] + points
