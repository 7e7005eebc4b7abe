"""For each pair of a query and a target, 1 + the number of points that lie closer to the query.

A first launch measures each target in float64, and counts the closer ones among its query's
exclusions. The pass over all points counts in the tile what is surely closer, and settles the near
ties in float64 too. A pair with a bad index, or whose query has bad offsets or exclusions, gets
NaN. With `COUNT_WITH_TIES`, each other point that is exactly as close adds 1/2.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import all_pairs
from .all_pairs import Panels
from .formulas.pair_function import PairFunction
from .formulas.stereographic_pairs import GEODESIC, ORDER
from .fragments import ROWS, thread_sums
from .language import inline, is_index, largest, or_nan, store, total
from .launch import blocks, dense, launch, working_dtype
from .marked_pairs import LINES, by_line, by_row, slot_lines
from .pair_plan import PairTile
from .pair_reduction import TILE_ERROR, PairReduction, group_columns, pair_values
from .pair_walk import curvature_of, exact_arguments, points_of


@inline
def _counts_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The buffers are the rows' thresholds in float64, their targets, and counts `[N, panels]`."""
    counts = buffers[2] + place[0] * grid[3] + grid[2]
    return buffers[0] + place[0], buffers[1] + place[0], counts, grid[3], place


@inline
def _begin(sink: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The counts of each row's four threads and of the slots, and the thresholds in float32."""
    row = tl.arange(0, ROWS)[:, None]
    threshold = tl.load(sink[0] + row, row < sink[4][1], other=0).to(tl.float32)
    of_slots = tl.full((LINES * TILE.line_slots,), 0, tl.int32)
    return tl.full((ROWS, 4), 0, tl.int32), of_slots, threshold


@inline
def _take_group(
    state: tl.tuple,
    sink: tl.tuple,
    values: tl.tensor,
    fits: tl.tensor,
    start: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    of_threads, of_slots, threshold = state
    is_sure = fits & ~(tl.abs(values - threshold) < tl.abs(threshold) * TILE_ERROR + 1e-30)
    is_closer = is_sure & (values < threshold) & (group_columns(start) < sink[4][3])
    return (of_threads + thread_sums(is_closer.to(tl.int32)), of_slots, threshold), ~is_sure


@inline
def _steps(values: tl.tensor, threshold: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """What a point adds to a count, which is kept in halves."""
    is_closer = (values < threshold).to(tl.int32)
    return (
        is_closer + (values <= threshold).to(tl.int32)
        if TILE.reduction.counts_ties
        else 2 * is_closer
    )


@inline
def _take_pairs(
    state: tl.tuple, sink: tl.tuple, values: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    row, column, taken, _ = pairs
    is_other = tl.load(sink[1] + row, taken, other=0) != sink[4][2] + column
    steps = _steps(values, tl.load(sink[0] + row, taken, other=0), TILE)
    return state[0], state[1] + tl.where(taken & is_other, steps, 0), state[2]


@inline
def _end(state: tl.tuple, sink: tl.tuple, TILE: tl.constexpr) -> None:
    row, closer = tl.arange(0, ROWS), 2 * total(state[0], 1) + total(by_row(state[1], TILE), 1)
    tl.store(sink[2] + row.to(tl.int64) * sink[3], closer, row < sink[4][1])


COUNT_CLOSER = PairReduction(
    sink_at=_counts_at,
    begin=_begin,
    take_group=_take_group,
    take_pairs=_take_pairs,
    end=_end,
    exact_pairs=True,
    compares=True,
)
COUNT_WITH_TIES = replace(COUNT_CLOSER, counts_ties=True)


@inline
def _measure(
    x: tl.tensor, y: tl.tensor, pairs: tl.tuple, k: tl.tensor, bias: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Measures pairs by the very sums of the pass over all points, so that equal points tie."""
    curvature = curvature_of(k, pairs, TILE)
    arguments = exact_arguments(points_of(x, y, pairs, TILE), k, curvature, TILE)
    values = pair_values(arguments, curvature, True, TILE)[1]
    if bias is not None:
        values += tl.load(bias + pairs[1], pairs[2], other=0)
    return values


@triton.jit(do_not_specialize=["rows", "columns", "count", "edges"])
def targets_kernel(
    x: tl.tensor,
    y: tl.tensor,
    queries: tl.tensor,
    targets: tl.tensor,
    offsets: tl.tensor,
    excluded: tl.tensor,
    k: tl.tensor,
    bias: tl.tensor,
    thresholds: tl.tensor,
    starts: tl.tensor,  # 1 less the exclusions that are closer
    rows: tl.int64,
    columns: tl.int64,
    count: tl.int64,
    edges: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """Measures each target, and counts its query's closer exclusions. A line takes one pair."""
    pair = tl.program_id(0).to(tl.int64) * LINES + slot_lines(TILE)
    query = tl.load(queries + pair, pair < count, other=-1)
    target = tl.load(targets + pair, pair < count, other=-1)
    valid = is_index(query, rows) & is_index(target, columns)
    threshold = _measure(x, y, (query, target, valid), k, bias, TILE)

    first = tl.load(offsets + query, valid, other=0)
    end = tl.load(offsets + query + 1, valid, other=0)
    valid &= (first >= 0) & (first <= end) & (end <= edges) & (threshold == threshold)
    # The counts are floating, so that a bad exclusion can make them NaN.
    closer = or_nan(valid, tl.full(pair.shape, 0, tl.float64))
    at = first + tl.arange(0, LINES * TILE.line_slots) % TILE.line_slots
    left = largest(tl.where(valid, end - first, 0), 0)
    while left > 0:
        live = valid & (at < end)
        point = tl.load(excluded + at, live, other=-1)
        found = is_index(point, columns)
        is_new = point != tl.load(excluded + at - 1, live & (at > first), other=-1)
        steps = _steps(_measure(x, y, (query, point, found), k, bias, TILE), threshold, TILE)
        closer += tl.where(found & is_new & (point != target), steps * 0.5, 0.0)
        closer = or_nan(found | ~live, closer)
        at += TILE.line_slots
        left -= TILE.line_slots
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    store(thresholds + line, largest(by_line(threshold, TILE), 1), line < count)
    store(starts + line, 1 - total(by_line(closer, TILE), 1), line < count)


def forward(
    x: Tensor,
    y: Tensor,
    queries: Tensor,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
    k: Tensor,
    bias: Tensor | None,
) -> Tensor:
    function = ORDER if x.shape[1] == 1 and bias is None else GEODESIC
    return count_lower(function, COUNT_CLOSER, x, y, queries, targets, offsets, excluded, k, bias)


def count_lower(
    function: PairFunction,
    reduction: PairReduction,
    x: Tensor,
    y: Tensor,
    queries: Tensor,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
    k: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """The ranks by the function plus `bias`. With a k for each row, query i must be row i."""
    (rows, factors, _), count, dtype = x.shape, len(queries), x.dtype
    if rows == 0:
        return x.new_full((count,), torch.nan)
    x = dense(x.to(torch.promote_types(dtype, torch.float32)).flatten(1))
    y, k, targets = dense(y.flatten(1)), dense(k), dense(targets)
    own = x[queries.clamp(0, rows - 1)][None]
    bias = None if bias is None else dense(bias.to(working_dtype(x)))
    tile = PairTile.plan(function, reduction, own, y[None], factors=factors)
    thresholds, starts = (x.new_empty(count, dtype=torch.float64) for _ in range(2))
    indices = dense(queries), targets, dense(offsets), dense(excluded)
    tensors = x, y, *indices, k, bias, thresholds, starts
    sizes = rows, len(y), count, len(excluded)
    launch(targets_kernel, blocks(count, LINES.value), *tensors, *sizes, tile, warps=4)
    panels = Panels.plan(own, len(y))
    counts = x.new_empty(count, panels.number, dtype=torch.int32)
    all_pairs.reduce(tile, panels, own, y[None], k, (thresholds, targets, counts), bias=bias)
    return (starts + counts.sum(1, dtype=torch.float64) / 2).to(dtype)


def backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
    return [x.new_zeros(x.shape) if need else None for x, need in zip(args, needs, strict=True)]
