"""A `PairFunction` of all pairs of `x [B, N, d]` and `y [B, K, d]`, with a `PairReduction`.

A program takes its *share* of the tiles of rows against one *panel* of columns. Many rows need only
one panel; few rows get many, so that the programs still fill the GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.pair_function import PairFunction
from .fragments import GROUP, ROWS
from .language import condition, inline
from .launch import blocks, dense, multiprocessors, working_dtype
from .marked_pairs import SPAN
from .pair_plan import (
    PROGRAMS_PER_MULTIPROCESSOR,
    PairTile,
    Workspace,
    launch_tiles,
    mark_scratch,
    others_at,
    own_scratch,
    prepare,
    resident_programs,
)
from .pair_reduction import STORE, reduce_pairs
from .pair_tile_back import gradient_stage, no_adjoints

_STORED_PANEL = 1024  # bounds a program's own gradient of y, and evens out the programs' work
_SIZES = ["batches", "rows", "column_vectors", "panel_groups", "panels", "tasks"]


class Panels(NamedTuple):
    groups: int  # of columns, in each
    number: int

    @classmethod
    def plan(cls, x: Tensor, columns: int, *, narrowest: int = 1, widest: int = 2**27) -> "Panels":
        """Chooses enough panels to fill the GPU, as far as the bounds allow.

        Offsets within a panel are 32-bit.
        """
        groups = max(blocks(columns, GROUP.value), 1)
        if columns <= SPAN.value:
            return cls(groups, 1)
        row_tiles = max(x.shape[0] * blocks(x.shape[1], ROWS.value), 1)
        wanted = min(programs_at_once(x) // row_tiles, columns // narrowest)
        each = blocks(groups, max(wanted, blocks(columns, widest)))
        return cls(each, blocks(groups, each))


def programs_at_once(x: Tensor) -> int:
    return PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(x.device)


@inline
def _task(task: tl.tensor, x: tl.tensor, sizes: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """A task is a tile against a panel. Returns its matrix of x, batch, panel and `place`.

    A program's tasks lie a whole grid apart, so they have the same batch and panel.
    """
    SIZE: tl.constexpr = TILE.factors * TILE.width
    batches, rows, columns, panel_groups, panels = sizes
    panel, rest = task % panels, task // panels
    batch, row = (rest % batches).to(tl.int64), (rest // batches).to(tl.int64) * ROWS
    first, count = batch * rows + row, tl.minimum(rows - row, ROWS).to(tl.int32)
    start = panel.to(tl.int64) * panel_groups * GROUP
    place = first, count, start, tl.minimum(columns - start, panel_groups * GROUP).to(tl.int32)
    return (x + first * SIZE, SIZE, count, SIZE), batch, panel, place


# The sizes come as counts of vectors and groups, which tells the compiler what is aligned.
@triton.jit(do_not_specialize=[*_SIZES, "setting"])
def all_pairs_kernel(
    x: tl.tensor,
    y: tl.tuple,
    k: tl.tensor,
    bias: tl.tensor,
    buffers: tl.tuple,
    marks: tl.tensor,
    batches: tl.int32,
    rows: tl.int64,
    column_vectors: tl.int64,
    panel_groups: tl.int32,
    panels: tl.int32,
    tasks: tl.int32,
    setting: tl.int32,
    TILE: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0), column_vectors.to(tl.int64) * TILE.pair_vector
    sizes, scratch = (batches, rows, columns, panel_groups, panels), ()
    if TILE.reduction.by_column:
        scratch = (marks + program.to(tl.int64) * (4 * ROWS),)  # type: ignore[assignment]
    # Only a reduction by column gains from several tasks in a program, which joins their sums.
    turns = (tasks - program - 1) // tl.num_programs(0) + 1 if TILE.reduction.by_column else 1
    for turn in tl.range(turns, disable_licm=True):
        points, batch, panel, place = _task(program + turn * tl.num_programs(0), x, sizes, TILE)
        others = others_at(y, batch, columns, place[2], place[3], TILE)
        grid = columns, program // (batches * panels), panel, panels, setting
        own_bias = () if bias is None else (bias + place[2], place[3])
        sink = TILE.reduction.sink_at(buffers, place, grid, TILE)
        own_k = k + place[0] if TILE.function.has_k_by_row else k
        reduce_pairs(sink, points, others, own_k, own_bias, scratch, TILE)


@triton.jit(do_not_specialize=[*_SIZES, "strip_vectors"])
def all_pairs_backward_kernel(
    x: tl.tensor,
    y: tl.tuple,
    k: tl.tensor,
    buffers: tl.tuple,
    d_x: tl.tensor,  # [panels, B, N, d]
    workspace: tl.tuple,
    batches: tl.int32,
    rows: tl.int64,
    column_vectors: tl.int64,
    panel_groups: tl.int32,
    panels: tl.int32,
    tasks: tl.int32,
    strip_vectors: tl.int32,
    TILE: tl.constexpr,
) -> None:
    """A panel goes through the scratch a *strip* at a time. For the gradient of y it is one."""
    columns, strip = (
        column_vectors.to(tl.int64) * TILE.pair_vector,
        strip_vectors * TILE.pair_vector,
    )
    sizes = batches, rows, columns, panel_groups, panels
    task, step, adjoints = tl.program_id(0), tl.full((), 0, tl.int32), no_adjoints()
    # A step is one stage of one strip. Each derives its addresses anew, since the compiler would
    # otherwise keep those of every stage throughout, and spill.
    while condition(task < tasks, disable_licm=True):
        points, batch, panel, whole = _task(task, x, sizes, TILE)
        first, count, start, in_panel = whole
        program, stage = tl.program_id(0).to(tl.int64), step % TILE.stages
        done = step // TILE.stages * (strip // GROUP) * GROUP if TILE.has_strips else 0
        in_strip = tl.minimum(in_panel - done, strip) if TILE.has_strips else in_panel
        others = others_at(y, batch, columns, start + done, in_strip, TILE)
        place = first, count, start + done, in_strip
        grid = columns, program // (batches * panels)
        sink = TILE.reduction.sink_at(buffers, place, grid, TILE)
        BY_ROW: tl.constexpr = TILE.function.has_k_by_row
        scratch = own_scratch(workspace, program, tl.minimum(rows, ROWS), strip, TILE)
        gradients = (
            d_x + (panel.to(tl.int64) * batches * rows + first) * TILE.width,
            workspace[4] + program * strip * TILE.width,
            workspace[5] + (panel.to(tl.int64) * rows + first if BY_ROW else program * 2),
            done > 0,
        )
        adjoints = gradient_stage(
            stage,
            adjoints,
            sink,
            points,
            others,
            k + first if BY_ROW else k,
            scratch,
            gradients,
            TILE,
        )
        is_last = (stage == TILE.stages - 1) & (done + in_strip >= in_panel)
        task, step = task + tl.where(is_last, tl.num_programs(0), 0), tl.where(is_last, 0, step + 1)


def reduce(
    tile: PairTile,
    panels: Panels,
    x: Tensor,
    y: Tensor,
    k: Tensor | None,
    buffers: tuple[Tensor, ...],
    *,
    bias: Tensor | None = None,
    shares: int | None = None,
    setting: int = 0,
) -> None:
    """Runs the tile's reduction into its `buffers`. `bias [K]` is added to each column's values.

    A reduction by column may ask for fewer `shares` than there are tiles of rows.
    """
    x, y = dense(x), dense(y)
    (batches, rows), columns = x.shape[:2], y.shape[1]
    tasks = blocks(rows, ROWS.value) * batches * panels.number
    programs = tasks if shares is None else shares * batches * panels.number
    marks = mark_scratch(y, programs if tile.reduction.by_column else 0)
    bias = None if bias is None else dense(bias.to(working_dtype(x)))
    tensors = x, prepare(y, k, tile), k, bias, buffers, marks
    sizes = batches, rows, columns // tile.pair_vector, *panels, tasks, setting
    launch_tiles(
        all_pairs_kernel, programs, *tensors, *sizes, tile, sharing=tile.sharing_in_forward
    )


def differentiate(
    tile: PairTile,
    panels: Panels,
    x: Tensor,
    y: Tensor,
    k: Tensor | None,
    buffers: tuple[Tensor, ...],
    widest_strip: int = 2**30,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradients of x and y, and the programs' terms of those of k and a reduction's scalar.

    With a k for each row, the last is its gradient.
    """
    x, y = dense(x), dense(y)
    (batches, rows), columns = x.shape[:2], y.shape[1]
    strip = min(columns, panels.groups * GROUP.value, widest_strip)
    scratch, sharing = (min(rows, ROWS.value), strip), tile.sharing_in_backward
    given = sum(buffer.numel() for buffer in buffers)
    resident = resident_programs(x, Workspace.floats_each(*scratch, 1, tile), given, sharing)
    shares = min(blocks(rows, ROWS.value), max(resident // max(batches * panels.number, 1), 1))
    programs, tasks = (n * batches * panels.number for n in (shares, blocks(rows, ROWS.value)))
    workspace = Workspace.allocate(y, programs, *scratch, 1, tile)
    if by_row := tile.function.has_k_by_row:
        d_k = x.new_zeros(panels.number, rows * tile.needs_k, dtype=torch.float64)
        workspace = workspace._replace(d_scalars=d_k)
    dtype = x.dtype if columns <= SPAN.value else working_dtype(x)
    d_x = x.new_empty(panels.number, *x.shape, dtype=dtype)
    tensors = x, prepare(y, k, tile), k, buffers, d_x, tuple(workspace)
    sizes = batches, rows, columns // tile.pair_vector, *panels, tasks, strip // tile.pair_vector
    launch_tiles(all_pairs_backward_kernel, programs, *tensors, *sizes, tile, sharing=sharing)
    d_y = None
    if tile.needs_y:
        by_share = workspace.d_y.view(shares, batches, panels.number * strip, tile.width)
        d_y = by_share[:, :, :columns].sum(0)
    d_scalars = workspace.d_scalars.sum(0) if by_row else workspace.d_scalars[:, 0]
    return d_x[0] if panels.number == 1 else d_x.sum(0), d_y, d_scalars


def forward(
    function: PairFunction, x: Tensor, y: Tensor, k: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """All values, `[B, N, K]`."""
    out = x.new_empty(*x.shape[:2], y.shape[1])
    panels = Panels.plan(x, y.shape[1], widest=_STORED_PANEL)
    reduce(PairTile.plan(function, STORE, x, y), panels, x, y, k, (out,), bias=bias)
    return out


def backward(
    function: PairFunction,
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    k: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    tile = PairTile.plan(function, STORE, x, y, (needs[1], needs[2]))
    panels = Panels.plan(x, y.shape[1], widest=_STORED_PANEL)
    d_x, d_y, d_scalars = differentiate(tile, panels, x, y, k, (dense(grad),))
    if not tile.needs_k:
        return d_x, d_y, None
    return d_x, d_y, d_scalars if function.has_k_by_row else d_scalars[:, :1].sum(0)
