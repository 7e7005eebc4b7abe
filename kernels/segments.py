"""Weighted sums over the segments of a CSR, balanced on hubs and with no atomics.

The edges are cut into shares of `SHARE`. A first launch sums each share that lies inside one row.
The second sums each row's other edges, fewer than 2 `SHARE`, and then adds its shares in order.
Gathered rows are `[edges, rows, columns]`, with `edges` in registers: that many loads in flight.

The host cannot check a CSR that lies on a GPU. So a row whose offsets are out of order or out of
range, or which has a neighbour outside x, reads nothing there and gets NaN. Offsets out of order
can also hide a share from the first launch, and then its row gets NaN too.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .language import inline, is_index, or_nan, repeated, replaced, store, total
from .launch import VECTOR_BYTES, blocks, dense, launch, planned, power_of_two, tile_size

SHARE = 256


@dataclass(frozen=True)
class _Tile:
    width: int  # of x
    share: int
    edges: int  # of each row, gathered at once
    rows: int
    columns: int
    copies: int  # the sums that each gathered row goes into


@inline
def _gather(
    x: tl.tensor, index: tl.tensor, live: tl.tensor, column: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    place = x + index.to(tl.int64)[:, :, None] * TILE.width + column[None, None, :]
    return tl.load(place, live[:, :, None] & (column < TILE.width)[None, None, :], other=0)


@inline
def _add_copies(
    sums: tl.tuple,
    copies: tl.tuple,
    neighbor: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    others: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`sums` has each copy's multiple of the gathered rows, and then its multiple of any bias."""
    EACH: tl.constexpr = len(copies)  # factors for a copy
    factors = copies[0] + neighbor.to(tl.int64)[:, :, None] * (TILE.copies * EACH)
    added = ()
    for i in tl.static_range(len(sums)):
        place = factors + (i % TILE.copies * EACH + i // TILE.copies)
        share = weight * tl.load(place, live[:, :, None], other=0)
        if i < TILE.copies:
            added += (sums[i] + total(share * others, 0),)
        else:
            added += (sums[i] + total(share, 0),)
    return added


@inline
def _sum_edges(
    x: tl.tensor,
    x_rows: tl.tensor,
    graph: tl.tuple,
    own_weights: tl.tensor,
    row: tl.tensor,
    span: tl.tuple,
    copies: tl.tuple,
    column: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Sums `count` edges from `first` on, and jumps over `skipped` after the first `head`."""
    neighbors, weights = graph
    first, head, skipped, count = span
    DTYPE: tl.constexpr = weights.dtype.element_ty
    sums = repeated(tl.full((TILE.rows, TILE.columns), 0, DTYPE), TILE.copies)
    if len(copies) == 2:
        sums += repeated(tl.full((TILE.rows, 1), 0, DTYPE), TILE.copies)
    if own_weights is not None:
        center = _gather(x, row[None, :], count[None, :] > 0, column, TILE).to(DTYPE)
    done, most = 0, tl.max(count, 0)
    while done < most:
        position = done + tl.arange(0, TILE.edges)[:, None]
        live = position < count[None, :]
        edge = first[None, :] + position + tl.where(position < head[None, :], 0, skipped[None, :])
        neighbor = tl.load(neighbors + edge, live, other=0)
        valid = is_index(neighbor, x_rows)
        others = _gather(x, neighbor, live & valid, column, TILE)
        weight = or_nan(valid | ~live, tl.load(weights + edge, live, other=0))[:, :, None]
        if len(copies) > 0:
            sums = _add_copies(sums, copies, neighbor, live & valid, weight, others.to(DTYPE), TILE)
        elif own_weights is None:
            sums = (sums[0] + total(weight * others.to(DTYPE), 0),)
        else:
            of_center = tl.load(own_weights + edge, live, other=0)[:, :, None]
            sums = (sums[0] + total(weight * (center - others.to(DTYPE)) + of_center * center, 0),)
        done += TILE.edges
    if len(copies) == 2:
        mask = (count[:, None] > 0) & (column < TILE.width)[None, :]
        place = tl.broadcast_to(copies[1] + column[None, :], mask.shape)
        bias = tl.load(place, mask, other=0).to(DTYPE)
        for m in tl.static_range(TILE.copies):
            sums = replaced(sums, m, sums[m] + sums[TILE.copies + m] * bias)
    return sums


@inline
def _place(TILE: tl.constexpr) -> tl.tuple:
    """This program's rows and columns."""
    ACROSS: tl.constexpr = (TILE.width + TILE.columns - 1) // TILE.columns
    program = tl.program_id(0)
    row = (program // ACROSS).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    return row, program % ACROSS * TILE.columns + tl.arange(0, TILE.columns)


@inline
def _store_rows(
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    sums: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    mask = live[:, None] & (column < TILE.width)[None, :]
    store(out + row[:, None] * TILE.width + column[None, :], sums, mask)


@inline
def _row_of(edge: tl.tensor, offsets: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The last row that starts at or before each edge. Each round probes with the whole warp."""
    row, span = tl.full(edge.shape, 0, tl.int64), rows.to(tl.int64)
    while span > 1:
        span = (span + 31) // 32
        probe = row[:, None] + span * tl.arange(0, 32)[None, :]
        before = (probe < rows) & (tl.load(offsets + probe, probe < rows, other=0) <= edge[:, None])
        row = tl.maximum(row, tl.max(tl.where(before, probe, 0), 1))
    return row


@triton.jit(do_not_specialize=["x_rows", "rows", "shares"])
def shares_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    graph: tl.tuple,
    own_weights: tl.tensor,
    copies: tl.tuple,
    partial: tl.tensor,
    x_rows: tl.int64,
    rows: tl.int64,
    shares: tl.int64,
    TILE: tl.constexpr,
) -> None:
    share, column = _place(TILE)
    first = share * TILE.share
    row = _row_of(first, offsets, rows)
    live = (share < shares) & (row < rows)
    inside = tl.load(offsets + row + 1, live, other=0) >= first + TILE.share
    count = tl.where(inside, TILE.share, 0)
    span = (first, count, count, count)
    sums = _sum_edges(x, x_rows, graph, own_weights, row, span, copies, column, TILE)
    for m in tl.static_range(TILE.copies):
        found = or_nan(inside[:, None], sums[m])
        _store_rows(partial, share * TILE.copies + m, share < shares, column, found, TILE)


@inline
def _sum_shares(
    partial: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    COPY: tl.constexpr,
    column: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    done, most = 0, tl.max(count.to(tl.int32), 0)
    sums = tl.full((TILE.rows, TILE.columns), 0, tl.float64)  # a hub has thousands of shares
    while done < most:
        position = done + tl.arange(0, TILE.edges)[:, None]
        index = (first[None, :] + position) * TILE.copies + COPY
        some = _gather(partial, index, position < count[None, :], column, TILE)
        sums += total(some, 0).to(tl.float64)
        done += TILE.edges
    return sums.to(partial.dtype.element_ty)


@triton.jit(do_not_specialize=["x_rows", "rows", "edges", "self_weight"])
def segments_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    graph: tl.tuple,
    own_weights: tl.tensor,
    copies: tl.tuple,
    partial: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    x_rows: tl.int64,
    rows: tl.int64,
    edges: tl.int64,
    self_weight: tl.float64,
    TILE: tl.constexpr,
) -> None:
    row, column = _place(TILE)
    first = tl.load(offsets + row, row < rows, other=0)
    end = tl.load(offsets + row + 1, row < rows, other=0)
    ordered = (first >= 0) & (first <= end) & (end <= edges)
    first, end = tl.where(ordered, first, 0), tl.where(ordered, end, 0)
    first_share = (first + TILE.share - 1) // TILE.share
    shares = tl.maximum(end // TILE.share - first_share, 0)
    head, skipped = (first_share * TILE.share - first).to(tl.int32), shares * TILE.share
    span = (first, head, skipped, (end - first - skipped).to(tl.int32))
    of_edges = _sum_edges(x, x_rows, graph, own_weights, row, span, copies, column, TILE)
    for m in tl.static_range(TILE.copies):
        sums = of_edges[m] + _sum_shares(partial, first_share, shares, m, column, TILE)
        if start is not None:
            own = _gather(start, row[None, :], row[None, :] < rows, column, TILE)
            of_sums = tl.full(sums.shape, 1 - self_weight, sums.dtype)
            of_own = tl.full(sums.shape, self_weight, sums.dtype)
            sums = of_sums * sums + of_own * total(own.to(sums.dtype), 0)
        found = or_nan(ordered[:, None], sums)
        _store_rows(out, row * TILE.copies + m, row < rows, column, found, TILE)


def segment_sums(
    x: Tensor,
    offsets: Tensor,
    neighbors: Tensor,
    weights: Tensor,
    own_weights: Tensor | None = None,
    blend: tuple[Tensor, float] | None = None,
    dtype: torch.dtype | None = None,
    copies: tuple[Tensor, ...] = (),
) -> Tensor:
    """Row i sums `weights[e] x[neighbors[e]]` over its edges, in the dtype of `weights`.

    With `own_weights` it sums `weights[e] (x[i] - x[neighbors[e]]) + own_weights[e] x[i]`.
    With `blend = (start, w)` it gives `(1 - w) sum + w start[i]`. The result has `dtype`, or x's.
    With `copies = (factors [N, M, 2], bias)`, row j of x stands for M rows side by side,
    `factors[j, m, 0] x[j] + factors[j, m, 1] bias`. Without a bias they are `(factors [N, M, 1],)`.
    """
    x, offsets, graph = dense(x), dense(offsets), (dense(neighbors), dense(weights))
    rows, (x_rows, width), edges = offsets.shape[0] - 1, x.shape, neighbors.shape[0]
    shares = edges // SHARE
    count = copies[0].shape[1] if copies else 1
    tile = _plan(rows, width, edges, SHARE, x.element_size(), own_weights is not None, count)
    across = blocks(width, tile.columns)
    partial = weights.new_empty(shares, count * width)
    out = x.new_empty(rows, count * width, dtype=dtype)
    operands = (x, offsets, graph, own_weights, copies)
    common: dict[str, Any] = {"partial": partial, "x_rows": x_rows, "rows": rows, "TILE": tile}
    programs = blocks(shares, tile.rows) * across
    launch(shares_kernel, programs, *operands, shares=shares, **common, warps=1)
    programs = blocks(rows, tile.rows) * across
    start, self_weight = blend or (None, 0.0)
    common |= {"start": start, "self_weight": self_weight, "out": out, "edges": edges}
    launch(segments_kernel, programs, *operands, **common, warps=1)
    return out


@planned
def _plan(
    rows: int, width: int, edges: int, share: int, itemsize: int, has_own_weights: bool, copies: int
) -> _Tile:
    """Plans a tile of one warp, in which each thread has a vector or two of each gathered row."""
    vector = min(width & -width, VECTOR_BYTES // itemsize) or 1
    columns = min(power_of_two(width), 32 * vector * (1 if itemsize == 2 else 2))
    return _Tile(
        width,
        share,
        tile_size(4 if has_own_weights or copies > 1 else 8, edges // max(rows, 1), 32),
        tile_size(max(32 * vector // columns, 1), rows, 128),
        tile_size(columns, width, 256),
        copies,
    )
