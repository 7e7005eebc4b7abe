"""A `PairFunction` of all pairs of `x [B, N, d]` and `y [B, K, d]`, forward and backward.

A program takes tiles of rows against one *panel* of columns. Many rows need only one panel; few
rows get many, so that the programs still fill the GPU.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .formulas.pair_function import PairFunction
from .formulas.radial import load_curvature
from .fragments import GROUP
from .language import condition, inline
from .launch import blocks, dense, multiprocessors, working_dtype
from .pair_plan import (
    PROGRAMS_PER_MULTIPROCESSOR,
    PairTile,
    Workspace,
    launch_tiles,
    others_at,
    own_scratch,
    prepare,
    resident_programs,
)
from .pair_tile import write_values
from .pair_tile_back import write_gradients

_UNSPLIT_COLUMNS = 128  # up to here there is one panel
_WIDEST_PANEL = 1024  # each block then has its own bit in a row's marks
_SIZES = ["batches", "rows", "column_vectors", "panel_groups", "panels"]


@inline
def _own_panel(
    y: tl.tuple,
    batches: tl.tensor,
    columns: tl.tensor,
    panel_groups: tl.tensor,
    panels: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """This program's first tile, batch and panel, that panel's first column, and its rows of y."""
    program = tl.program_id(0)
    panel, rest = program % panels, program // panels
    batch, tile = (rest % batches).to(tl.int64), rest // batches
    start = panel.to(tl.int64) * panel_groups * GROUP
    count = tl.minimum(columns - start, panel_groups * GROUP).to(tl.int32)
    return tile, batch, panel, start, others_at(y, batch, columns, start, count, TILE)


# The sizes come as counts of vectors and groups, which tells the compiler what is aligned.
@triton.jit(do_not_specialize=_SIZES)
def all_pairs_kernel(
    x: tl.tensor,
    y: tl.tuple,
    k: tl.tensor,
    out: tl.tensor,
    batches: tl.int32,
    rows: tl.int64,
    column_vectors: tl.int64,
    panel_groups: tl.int32,
    panels: tl.int32,
    TILE: tl.constexpr,
) -> None:
    columns = column_vectors.to(tl.int64) * TILE.pair_vector
    tile, batch, _, start, others = _own_panel(y, batches, columns, panel_groups, panels, TILE)
    row = tile.to(tl.int64) * TILE.rows
    first, count = batch * rows + row, tl.minimum(rows - row, TILE.rows).to(tl.int32)
    points = (x + first * TILE.width, TILE.width, count, TILE.width)
    values = (out + first * columns + start, columns.to(TILE.offset_dtype), count, others[3])
    write_values(points, others, load_curvature(k), values, TILE)


@triton.jit(do_not_specialize=[*_SIZES, "scratch_vectors"])
def all_pairs_backward_kernel(
    x: tl.tensor,
    y: tl.tuple,
    k: tl.tensor,
    grad: tl.tensor,
    d_x: tl.tensor,  # [panels, B, N, d]
    workspace: tl.tuple,
    batches: tl.int32,
    rows: tl.int64,
    column_vectors: tl.int64,
    panel_groups: tl.int32,
    panels: tl.int32,
    scratch_vectors: tl.int32,
    TILE: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), column_vectors.to(tl.int64) * TILE.pair_vector
    tile, batch, panel, start, others = _own_panel(y, batches, columns, panel_groups, panels, TILE)
    scratch_columns = scratch_vectors * TILE.pair_vector
    scratch = own_scratch(workspace, program, tl.minimum(rows, TILE.rows), scratch_columns, TILE)
    d_y = workspace[3] + program * scratch_columns * TILE.width
    d_x += panel.to(tl.int64) * batches * rows * TILE.width
    while condition(tile.to(tl.int64) * TILE.rows < rows, disable_licm=True):
        row = tile.to(tl.int64) * TILE.rows
        first, count = batch * rows + row, tl.minimum(rows - row, TILE.rows).to(tl.int32)
        points = (x + first * TILE.width, TILE.width, count, TILE.width)
        incoming = (grad + first * columns + start, columns.to(TILE.offset_dtype), count, others[3])
        d_points, d_k = d_x + first * TILE.width, workspace[4] + program
        curvature = load_curvature(k)
        write_gradients(points, others, curvature, incoming, scratch, d_points, d_y, d_k, TILE)
        tl.debug_barrier()
        tile += tl.num_programs(0) // (batches * panels)


def _panels(x: Tensor, columns: int, tile: PairTile) -> tuple[int, int]:
    """The groups of columns in a panel, and the number of panels."""
    groups = max(blocks(columns, GROUP.value), 1)
    if columns <= _UNSPLIT_COLUMNS:
        return groups, 1
    row_tiles = max(x.shape[0] * blocks(x.shape[1], tile.rows), 1)
    wanted = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(x.device) // row_tiles
    each = blocks(groups, max(wanted, blocks(columns, _WIDEST_PANEL)))
    return each, blocks(groups, each)


def forward(function: PairFunction, x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    x, y = dense(x), dense(y)
    batches, rows, columns = x.shape[0], x.shape[1], y.shape[1]
    tile, out = PairTile.plan(function, x, y), x.new_empty(batches, rows, columns)
    panel_groups, panels = _panels(x, columns, tile)
    sizes = (batches, rows, columns // tile.pair_vector, panel_groups, panels)
    programs = blocks(rows, tile.rows) * batches * panels
    launch_tiles(all_pairs_kernel, programs, x, prepare(y, k, tile), k, out, *sizes, tile)
    return out


def backward(
    function: PairFunction,
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    k: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, y = dense(x), dense(y)
    batches, rows, columns = grad.shape
    tile = PairTile.plan(function, x, y, (needs[1], needs[2]))
    panel_groups, panels = _panels(x, columns, tile)
    scratch = min(rows, tile.rows), min(columns, panel_groups * GROUP.value)
    sharing = tile.sharing_in_backward
    resident = resident_programs(x, Workspace.floats_each(*scratch, 1, tile), grad.numel(), sharing)
    shares = min(blocks(rows, tile.rows), max(resident // max(batches * panels, 1), 1))
    programs = shares * batches * panels
    workspace = Workspace.allocate(y, programs, *scratch, 1, tile)
    dtype = x.dtype if columns <= _UNSPLIT_COLUMNS else working_dtype(x)
    d_x = x.new_empty(panels, *x.shape, dtype=dtype)
    tensors = (x, prepare(y, k, tile), k, dense(grad), d_x, tuple(workspace))
    vectors = columns // tile.pair_vector, scratch[1] // tile.pair_vector
    sizes = (batches, rows, vectors[0], panel_groups, panels, vectors[1])
    launch_tiles(all_pairs_backward_kernel, programs, *tensors, *sizes, tile, sharing=sharing)
    d_y = None
    if needs[1]:
        by_share = workspace.d_y.view(shares, batches, panels * scratch[1], tile.width)
        d_y = by_share[:, :, :columns].sum(0)
    return (
        d_x[0] if panels == 1 else d_x.sum(0),
        d_y,
        workspace.d_k.sum(0) if tile.needs_k else None,
    )
