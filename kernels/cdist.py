"""All distances between `x [B, N, d]` and `y [B, K, d]`. Program p serves batch p % B."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .distance_plan import (
    WARPS,
    DistanceTile,
    Workspace,
    batch_of,
    landmarks,
    own_scratch,
    own_sums,
    resident_programs,
)
from .distance_tile import measure
from .distance_tile_back import pull
from .formulas.radial import load_curvature
from .language import condition
from .launch import blocks, dense, launch


@triton.jit(do_not_specialize=["batches", "rows", "column_groups"])
def cdist_kernel(
    x: tl.tensor,
    y: tl.tuple,
    k: tl.tensor,
    out: tl.tensor,
    batches: tl.int64,
    rows: tl.int64,
    column_groups: tl.int64,
    TILE: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), column_groups.to(tl.int64) * TILE.alignment
    batch, start = program % batches, program // batches * TILE.rows
    count = tl.minimum(rows - start, TILE.rows).to(tl.int32)
    first, others = batch * rows + start, batch_of(y, batch, columns, TILE)
    measure(x + first * TILE.width, count, others, load_curvature(k), out + first * columns, TILE)


@triton.jit(do_not_specialize=["batches", "rows", "column_groups"])
def cdist_backward_kernel(
    x: tl.tensor,
    y: tl.tuple,
    k: tl.tensor,
    grad: tl.tensor,
    d_x: tl.tensor,
    workspace: tl.tuple,
    batches: tl.int64,
    rows: tl.int64,
    column_groups: tl.int64,
    TILE: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), column_groups.to(tl.int64) * TILE.alignment
    batch, start = program % batches, program // batches * TILE.rows
    others, curvature = batch_of(y, batch, columns, TILE), load_curvature(k)
    scratch = own_scratch(workspace, program, columns, TILE)
    sums = own_sums(workspace, program, columns, TILE)
    d_k = tl.full((), 0, tl.float64)
    while condition(start < rows, disable_licm=True):
        count = tl.minimum(rows - start, TILE.rows).to(tl.int32)
        first = batch * rows + start
        at, incoming = first * TILE.width, grad + first * columns
        d_k += pull(x + at, count, others, curvature, incoming, scratch, d_x + at, sums, TILE)
        start += tl.num_programs(0) // batches * TILE.rows
    tl.store(workspace[4] + program, d_k)


def forward(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    x, y = dense(x), dense(y)
    batches, rows, columns = x.shape[0], x.shape[1], y.shape[1]
    tile, out = DistanceTile.plan(x, y, k), x.new_empty(batches, rows, columns)
    sizes = (batches, rows, columns // tile.alignment)
    programs = batches * blocks(rows, tile.rows)
    launch(cdist_kernel, programs, x, landmarks(y, k, tile), k, out, *sizes, tile, warps=WARPS)
    return out


def backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, y: Tensor, k: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    x, y = dense(x), dense(y)
    batches, rows, columns = grad.shape
    tile = DistanceTile.plan(x, y, k, (needs[1], needs[2]))
    resident = resident_programs(x, Workspace.floats_each(y, 1, tile), grad.numel())
    shares = min(blocks(rows, tile.rows), max(resident // max(batches, 1), 1))
    workspace, d_x = Workspace.allocate(y, shares * batches, 1, tile), x.new_empty(x.shape)
    tensors = (x, landmarks(y, k, tile), k, dense(grad), d_x, tuple(workspace))
    sizes = (batches, rows, columns // tile.alignment)
    launch(cdist_backward_kernel, shares * batches, *tensors, *sizes, tile, warps=WARPS)
    return d_x, workspace.y_gradient(y, shares) if needs[1] else None, workspace.d_k.sum(0)
