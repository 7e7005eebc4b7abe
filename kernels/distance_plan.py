"""What cdist and the readout share besides the tile's code: its sizes, landmarks and workspace."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .distance_tile import point_terms
from .formulas.radial import load_curvature
from .language import inline
from .launch import blocks, dot_precision, launch, multiprocessors, power_of_two, tile_size

WARPS = 4  # one warp group, which multiplies 64 rows at a time
_WORKSPACE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class DistanceTile:
    width: int
    rows: int
    columns: int
    depth: int  # elements of a point in one step of x yᵀ
    span: int  # and in one step of a gradient
    exact_rows: int
    exact_columns: int
    exact_depth: int
    alignment: int  # divides the number of columns
    offset_dtype: tl.dtype  # within a tile; the tile's own offset is always 64-bit
    double: bool  # every pair is done exactly
    unit: float
    precision: str
    input_precision: str  # of x yᵀ
    needs_y: bool
    needs_k: bool

    @classmethod
    def plan(
        cls, x: Tensor, y: Tensor, k: Tensor | None, needs: tuple[bool, bool] | None = None
    ) -> "DistanceTile":
        """For `x [..., N, d]` and `y [B, K, d]`; in backward, `needs` is for y and k."""
        rows, columns, width = x.shape[-2], y.shape[1], y.shape[2]
        precision = dot_precision()
        halves = x.element_size() == y.element_size() == 2  # which TF32 holds exactly
        shallow = width <= 16 or (halves and needs is not None)  # where 32 would spill registers
        return cls(
            width,
            tile_size(64, rows, 128),
            tile_size(32 if needs is not None else 64, columns, 256),
            tile_size(16 if shallow else 32, width, 256),
            tile_size(min(max(power_of_two(width), 16), 64), width, 256),
            tile_size(8, rows, 64),
            tile_size(16, columns, 256),
            tile_size(min(power_of_two(width), 4), width, 32),
            math.gcd(columns, 8),
            tl.int32 if max(columns, width) < 2**22 else tl.int64,
            x.dtype == torch.float64,
            0.5 if k is None else 1.0,
            precision,
            "tf32" if halves and precision == "tf32x3" else precision,
            *(needs or (False, False)),
        )


@triton.jit(do_not_specialize=["columns"])
def terms_kernel(
    y: tl.tensor,
    k: tl.tensor,
    squares: tl.tensor,
    inverses: tl.tensor,
    columns: tl.int64,
    K_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = (columns + TILE.rows - 1) // TILE.rows
    program = tl.program_id(0).to(tl.int64)
    batch, start = program // tiles, program % tiles * TILE.rows
    count = tl.minimum(columns - start, TILE.rows).to(tl.int32)
    first, row = batch * columns + start, tl.arange(0, TILE.rows)
    curvature = load_curvature(k + batch if K_STRIDE == 1 else k)
    yy, inverse = point_terms(y + first * TILE.width, count, curvature, TILE)
    tl.store(squares + first + row, yy, row < count)
    tl.store(inverses + first + row, inverse, row < count)


def landmarks(y: Tensor, k: Tensor | None, tile: DistanceTile) -> tuple[Tensor, Tensor, Tensor]:
    """Dense `y [B, K, d]` with ‖y‖² and 1/(1 + k‖y‖²); `k` is one for all batches, or one each."""
    batches, columns = y.shape[:2]
    terms = [y.new_empty(batches, columns, dtype=torch.float32) for _ in range(2)]
    programs = 0 if tile.double else batches * blocks(columns, tile.rows)
    k_stride = int(k is not None and len(k) > 1)
    launch(terms_kernel, programs, y, k, *terms, columns, k_stride, tile, warps=WARPS)
    return y, terms[0], terms[1]


@inline
def batch_of(y: tl.tuple, batch: tl.tensor, columns: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """One batch of the result of `landmarks`, as a tile takes it."""
    first = batch * columns
    return y[0] + first * TILE.width, y[1] + first, y[2] + first, columns


def resident_programs(x: Tensor, floats_each: int, result_floats: int) -> int:
    """Two programs to a multiprocessor, or fewer if their workspace would outgrow the result."""
    room = max(_WORKSPACE_BYTES // 4, result_floats) // max(floats_each, 1)
    return max(min(2 * multiprocessors(x.device), room), 1)


class Workspace(NamedTuple):
    """Each program's own memory in a backward pass. Its sums are added up in a fixed order."""

    weights: Tensor  # [programs, rows, K]
    exact_d_x: Tensor  # [programs, rows, d]
    d_y: Tensor  # [programs, sets, K, d]
    of_y: Tensor  # [programs, sets, K]
    d_k: Tensor  # [programs, sets]

    @classmethod
    def allocate(cls, y: Tensor, programs: int, sets: int, tile: DistanceTile) -> "Workspace":
        """For programs that each meet `sets` of the batches of `y [B, K, d]`."""
        dtype = torch.float64 if tile.double else torch.float32
        summed = y.shape[1] * tile.needs_y
        return cls(
            y.new_empty(programs, tile.rows, y.shape[1], dtype=dtype),
            y.new_empty(programs, tile.rows, tile.width, dtype=dtype),
            y.new_zeros(programs, sets, summed, tile.width, dtype=dtype),
            y.new_zeros(programs, sets, summed, dtype=dtype),
            y.new_zeros(programs, sets, dtype=torch.float64),
        )

    @staticmethod
    def floats_each(y: Tensor, sets: int, tile: DistanceTile) -> int:
        columns = y.shape[1]
        return tile.rows * (columns + tile.width) + sets * columns * tile.width * tile.needs_y

    def y_gradient(self, y: Tensor, shares: int) -> Tensor:
        """The sum over the `shares` programs that met each batch, which are `B` sets apart."""
        of_y = self.of_y.view(shares, *y.shape[:2], 1).sum(0)
        return self.d_y.view(shares, *y.shape).sum(0).addcmul_(of_y, y)


@inline
def own_scratch(
    workspace: tl.tuple, program: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    first = program * TILE.rows
    return workspace[0] + first * columns, workspace[1] + first * TILE.width


@inline
def own_sums(
    workspace: tl.tuple, index: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """`index` counts over programs and sets."""
    return workspace[2] + index * columns * TILE.width, workspace[3] + index * columns
