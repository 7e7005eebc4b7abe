"""The `count` nearest rows of y for each row of x: one pass over the pairs, and one merge.

Each line keeps the best pairs that it has met in a heap in memory, with the worst at its root. The
tile is only a filter: it marks the pairs that may beat their row's roots, which soon are few. Those
are measured again from x - y, so close neighbours are ordered by their own digits.

The buffers are the heaps' values and columns, each `[N, panels, 2, count]`, and then perhaps the
exclusions, as a CSR with ascending rows.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from . import all_pairs
from .all_pairs import Panels
from .formulas import lorentz_pairs, stereographic_pairs
from .formulas.pair_function import PairFunction
from .fragments import ROWS
from .language import constant, inline, largest
from .launch import dense
from .marked_pairs import LINES
from .pair_plan import PairTile
from .pair_reduction import TILE_ERROR, PairReduction

_LEAST_PANEL = 16  # in heaps' entries. A narrower one would spend its time on filling them


@inline
def _bit_length(n: tl.tensor) -> tl.tensor:
    """The number of bits of n, or one more where its float rounds up."""
    return tl.maximum((n.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0)


@inline
def _heaps_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    count, stride = grid[4], grid[3].to(tl.int64) * 2 * grid[4]
    first = place[0] * stride + grid[2].to(tl.int64) * 2 * count
    exclusions = ()
    if len(buffers) > 2:
        exclusions = buffers[2] + place[0], buffers[3]  # type: ignore[assignment]
    return (buffers[0] + first, buffers[1] + first, stride, count), place, exclusions


@inline
def _take_group(
    state: tl.tuple,
    sink: tl.tuple,
    values: tl.tensor,
    fits: tl.tensor,
    start: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Marks the pairs that may be among a row's best.

    Either of a row's two heaps already holds `count` pairs that are no worse than its root.
    """
    heaps, _, stride, count = sink[0]
    row = tl.arange(0, ROWS)[:, None]
    roots, inside = heaps + row * stride, row < sink[1][1]
    limit = tl.minimum(tl.load(roots, inside, other=0), tl.load(roots + count, inside, other=0))
    return state, ~(fits & (values > limit + tl.abs(limit) * TILE_ERROR))


@inline
def _is_excluded(
    exclusions: tl.tuple, row: tl.tensor, column: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Whether the CSR lists this column for the row, by bisection of the row's list."""
    offsets, excluded = exclusions
    low, end = tl.load(offsets + row, live, other=0), tl.load(offsets + row + 1, live, other=0)
    high, steps = end, _bit_length(largest(end - low, 0))
    while steps > 0:
        middle, is_open = (low + high) // 2, low < high
        is_before = tl.load(excluded + middle, is_open, other=0) < column
        low = tl.where(is_open & is_before, middle + 1, low)
        high = tl.where(is_open & ~is_before, middle, high)
        steps -= 1
    return tl.load(excluded + low, low < end, other=-1) == column


@inline
def _entry(heap: tl.tuple, place: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Loads a heap's (value, column).

    A place outside the heap counts as better than every entry.
    """
    value = tl.load(heap[0] + place, inside, other=float("-inf"))
    return value, tl.load(heap[1] + place, inside, other=-1)


@inline
def _is_worse(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))


@inline
def _take_pairs(
    state: tl.tuple, sink: tl.tuple, values: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    heaps, place, exclusions = sink
    all_values, all_columns, stride, count = heaps
    line = tl.arange(0, LINES)
    first = line // 2 * stride + line % 2 * count
    heap, at = (all_values + first, all_columns + first), tl.full((LINES,), 0, tl.int32)
    # An infinite value marks an empty entry. A true one, and then NaN, sort just before that.
    HUGE: tl.constexpr = 1e308 if TILE.dtype == tl.float64 else 1e38
    huge = constant(HUGE, values)
    new = tl.where(values == values, tl.minimum(values, huge), huge * 1.5), place[2] + pairs[1]
    enters = pairs[2] & _is_worse(_entry(heap, at, pairs[2]), new)
    if len(exclusions) > 0:
        enters &= ~_is_excluded(exclusions, pairs[0], new[1], enters)
    # It replaces the root, and sinks past each child that is worse.
    sinks, levels = enters, _bit_length(count) - 1
    while levels > 0:
        child = 2 * at + 1
        left = _entry(heap, child, sinks & (child < count))
        right = _entry(heap, child + 1, sinks & (child + 1 < count))
        is_right = _is_worse(right, left)
        worse = tl.where(is_right, right[0], left[0]), tl.where(is_right, right[1], left[1])
        sinks &= _is_worse(worse, new)
        for i in tl.static_range(2):
            tl.store(heap[i] + at, worse[i], sinks)
        at = tl.where(sinks, child + is_right, at)
        levels -= 1
    for i in tl.static_range(2):
        tl.store(heap[i] + at, new[i], enters)
    return state


TOP_K = PairReduction(
    sink_at=_heaps_at, take_group=_take_group, take_pairs=_take_pairs, compares=True
)


def forward(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    excluded: Tensor | None,
    k: Tensor | None,
    count: int,
    manifold: str,
) -> Tensor:
    if k is None:
        function = stereographic_pairs.EUCLIDEAN
    else:
        function = (lorentz_pairs if manifold == "lorentz" else stereographic_pairs).GEODESIC
    return lowest(function, x, y, bias, offsets, excluded, k, count)


def lowest(
    function: PairFunction,
    x: Tensor,
    y: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    excluded: Tensor | None,
    k: Tensor | None,
    count: int,
) -> Tensor:
    """For each row of x, the rows of y with the lowest values of the function plus `bias`."""
    x, y = x.to(torch.promote_types(x.dtype, torch.float32))[None], y[None]
    panels = Panels.plan(x, y.shape[1], narrowest=_LEAST_PANEL * count)
    values = x.new_full((x.shape[1], panels.number * 2 * count), torch.inf)
    columns = torch.full_like(values, -1, dtype=torch.int64)
    buffers: tuple[Tensor, ...] = values, columns
    if offsets is not None and excluded is not None:  # a GPU's offsets have not been checked
        buffers += offsets.clamp(0, len(excluded)), dense(excluded)
    tile = replace(PairTile.plan(function, TOP_K, x, y), line_slots=1)  # a heap has one owner
    all_pairs.reduce(tile, panels, x, y, k, buffers, bias=bias, setting=count)
    columns, order = columns.sort()  # so that a tie goes to the lower index
    return columns.gather(1, values.gather(1, order).sort(stable=True).indices[:, :count])
