"""The contrastive loss of `x [N, d]` and `y [N, d]` on the hyperboloid.

Forward is one pass over the pairs. Backward is one for x and one for y, with their roles exchanged:
a program then owns the gradient of its rows, where in a single pass it would need a copy of y's.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from . import all_pairs
from .all_pairs import Panels
from .formulas.elementary import log_one_plus, tan_ratio
from .formulas.lorentz_pairs import GEODESIC
from .formulas.lorentz_space import dist
from .fragments import ROWS
from .language import inline, store
from .launch import blocks, dense, launch, tile_size, working_dtype
from .log_sum_exp import LOG_SUM_EXP, SOFTMAX, TABLE_WIDTH, empty_sums, joined, load_sums
from .pair_plan import PairTile
from .row_kernel import RowCall

_STRIP = 256  # columns; the programs' scratch then stays in the L2 cache


@inline
def _own_rows(rows: tl.tensor, ROWS_EACH: tl.constexpr) -> tl.tuple:
    row = tl.program_id(0).to(tl.int64) * ROWS_EACH + tl.arange(0, ROWS_EACH)
    return row, row < rows


@triton.jit(do_not_specialize=["rows", "panels", "shares"])
def losses_kernel(
    sums: tl.tuple,  # of the rows and of the columns
    matched: tl.tensor,
    scale: tl.tensor,
    losses: tl.tensor,
    rows: tl.int64,
    panels: tl.int32,
    shares: tl.int32,
    ROWS_EACH: tl.constexpr,
) -> None:
    row, inside = _own_rows(rows, ROWS_EACH)
    distance = tl.load(matched + row, inside, other=0)
    for side in tl.static_range(2):
        whole, part = empty_sums(distance), tl.full((), 0, tl.int64)
        while part < (shares if side else panels):
            whole = joined(whole, load_sums(sums[side] + 2 * (part * rows + row), inside))
            part += 1
        # log(1 + Σ exp(lead)), where Σ is at least 1 unless it is empty.
        lead = whole[0] + tl.load(scale).to(distance.dtype) * distance
        small = tl.exp(-tl.abs(lead))
        rest = log_one_plus(tl.where(lead > 0, whole[1] - 1 + small, whole[1] * small))
        store(losses + 2 * row + side, tl.maximum(lead, 0.0) + rest, inside)


@inline
def _one_less_exp(loss: tl.tensor) -> tl.tensor:
    """1 - exp(-loss), through tanh(loss/2) where that would cancel."""
    half = tl.minimum(loss, 1.0) * 0.5
    tanh = half * tan_ratio(-half * half)[0]
    return tl.where(loss < 1, 2 * tanh / (1 + tanh), 1 - tl.exp(-loss))


@triton.jit(do_not_specialize=["rows"])
def tables_kernel(
    losses: tl.tensor,
    grad: tl.tensor,
    matched: tl.tensor,
    scale: tl.tensor,
    tables: tl.tensor,  # [2, N, TABLE_WIDTH], as `log_sum_exp` defines them
    rows: tl.int64,
    ROWS_EACH: tl.constexpr,
) -> None:
    row, inside = _own_rows(rows, ROWS_EACH)
    side, inside = tl.arange(0, 2)[None, :], inside[:, None]
    loss = tl.load(losses + 2 * row[:, None] + side, inside, other=0)
    d_loss = tl.load(grad + 2 * row[:, None] + side, inside, other=0)
    d_matched = tl.sum(d_loss * _one_less_exp(loss), 1) * tl.load(scale).to(loss.dtype)
    distance = tl.load(matched + row[:, None], inside, other=0)
    entries = tables + (side * rows + row[:, None]) * TABLE_WIDTH
    numbers = loss, d_loss, distance, d_matched[:, None]
    for i in tl.static_range(TABLE_WIDTH):
        tl.store(entries + i, numbers[i], inside)


def forward(x: Tensor, y: Tensor, k: Tensor, scale: Tensor, result: Tensor | None) -> Tensor:
    return _losses(*_widened(x, y), k, scale).to(x.dtype)


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    k: Tensor,
    scale: Tensor,
    result: Tensor | None,
) -> list[Tensor | None]:
    x, y = _widened(x, y)
    # A half has too few digits for an exponent.
    losses = result if result is not None and result.dtype == x.dtype else _losses(x, y, k, scale)
    tables = x.new_empty(2, len(x), TABLE_WIDTH.value)
    given = dense(losses), dense(grad.to(x.dtype)), _matched(x, y, k), scale
    _launch_on_rows(tables_kernel, *given, tables, len(x), rows=len(x))
    points = x[None], y[None]
    found: list[Tensor | None] = [None, None, None, None]
    needs_scalars = needs[2] or needs[3]
    tile = PairTile.plan(GEODESIC, SOFTMAX, *points, (False, needs_scalars))
    panels = Panels.plan(points[0], len(y), narrowest=_STRIP)
    for own, other in (0, 1), (1, 0):
        if needs[own] or (needs_scalars and not any(needs[:2]) and own == 0):
            buffers = scale, tables[own], tables[other]
            d_own, _, d_scalars = all_pairs.differentiate(
                tile, panels, points[own], points[other], k, buffers, _STRIP
            )
            found[own] = d_own[0]
    if needs[2]:
        found[2] = d_scalars[:, :1].sum(0)
    if needs[3]:
        found[3] = d_scalars[:, 1:].sum(0)
    return found


def _losses(x: Tensor, y: Tensor, k: Tensor, scale: Tensor) -> Tensor:
    rows = len(x)
    # A share keeps sums for all columns, and a panel for all rows, so there are about as many.
    at_once = all_pairs.programs_at_once(x)
    panels = Panels.plan(x[None], rows, widest=max(blocks(rows, math.isqrt(at_once)), 1))
    shares = min(blocks(rows, ROWS.value), max(at_once // panels.number, 1))
    sums = x.new_empty(panels.number, rows, 2), x.new_zeros(shares, rows, 2)
    tile = PairTile.plan(GEODESIC, LOG_SUM_EXP, x[None], y[None])
    all_pairs.reduce(tile, panels, x[None], y[None], k, (scale, *sums), shares=shares)
    losses, sizes = x.new_empty(rows, 2), (rows, panels.number, shares)
    _launch_on_rows(losses_kernel, sums, _matched(x, y, k), scale, losses, *sizes, rows=rows)
    return losses


def _launch_on_rows(kernel: triton.JITFunction, *args: object, rows: int) -> None:
    each = tile_size(128, rows, 4096)
    launch(kernel, blocks(rows, each), *args, each, warps=4)


def _widened(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return dense(x.to(working_dtype(x))), dense(y.to(working_dtype(x)))


def _matched(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return RowCall(op=dist, result_dims=1, x=x, y=y, k=k).forward()
