"""The pairs that a float32 tile has marked with NaN, done again from x - y in float64.

For float64 input these are all pairs. `x` points to the `count` rows of a program's tile and `y`
to all `columns` rows; `TILE` is a `DistanceTile`.
"""

import triton.language as tl

from .formulas.distance import distance, distance_back
from .language import accumulate, any_of, condition, inline, store, total


@inline
def _marked(marks: tl.tensor, live: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if not TILE.double:
        mark = tl.load(marks, live, other=0).to(tl.float32)
        live &= mark != mark
    return live


@inline
def _elements(
    points: tl.tensor, row: tl.tensor, count: tl.tensor, start: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """A chunk of these rows, with its offsets and mask."""
    element = start + tl.arange(0, TILE.exact_depth)[None, :]
    offsets = row[:, None].to(tl.int64) * TILE.width + element
    mask = (row[:, None] < count) & (element < TILE.width)
    return tl.load(points + offsets, mask, other=0).to(tl.float64), offsets, mask


@inline
def _products(x_rows: tl.tuple, y_rows: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    zero = tl.full((TILE.exact_rows, TILE.exact_columns), 0, tl.float64)
    xx, xy, yy, gap2 = zero, zero, zero, zero
    for start in range(0, TILE.width, TILE.exact_depth):
        a = _elements(x_rows[0], x_rows[1], x_rows[2], start, TILE)[0][:, None, :]
        b = _elements(y_rows[0], y_rows[1], y_rows[2], start, TILE)[0][None, :, :]
        xx += total(a * a, 2)
        xy += total(a * b, 2)
        yy += total(b * b, 2)
        gap2 += total((a - b) * (a - b), 2)
    return xx, xy, yy, gap2


@inline
def measure_exactly(
    x: tl.tensor,
    count: tl.tensor,
    y: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Replace the marks in `out [count, columns]` by distances."""
    first = 0
    while first < count:
        row = first + tl.arange(0, TILE.exact_rows)
        start = tl.full((), 0, tl.int64)
        while start < columns:
            column = start + tl.arange(0, TILE.exact_columns)
            place = out + row[:, None].to(tl.int64) * columns + column[None, :]
            marked = _marked(place, (row[:, None] < count) & (column[None, :] < columns), TILE)
            if any_of(marked):
                products = _products((x, row, count), (y, column, columns), TILE)
                store(place, distance(products, k, TILE.unit), marked)
            start += TILE.exact_columns
        first += TILE.exact_rows


@inline
def pull_exactly(
    x: tl.tensor,
    count: tl.tensor,
    y: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    grad: tl.tensor,
    marks: tl.tensor,
    d_x: tl.tensor,
    d_y: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The marked pairs' gradients: sets `d_x`, adds to `d_y` and returns the one in k."""
    d_k = tl.full((), 0, tl.float64)
    first = 0
    while condition(first < count, disable_licm=True):
        row = first + tl.arange(0, TILE.exact_rows)
        for depth in range(0, TILE.width, TILE.exact_depth):
            points, offsets, mask = _elements(x, row, count, depth, TILE)
            store(d_x + offsets, tl.full(points.shape, 0, points.dtype), mask)
        start = tl.full((), 0, tl.int64)
        while condition(start < columns, disable_licm=True):
            column = start + tl.arange(0, TILE.exact_columns)
            i, j = row[:, None].to(tl.int64), column[None, :]
            marked = _marked(marks + i * columns + j, (i < count) & (j < columns), TILE)
            if any_of(marked):
                incoming = tl.load(grad + i * columns + j, marked, other=0).to(tl.float64)
                d_k += _pull_block(
                    (x, row, count), (y, column, columns), k, incoming, marked, d_x, d_y, TILE
                )
            start += TILE.exact_columns
        first += TILE.exact_rows
    return d_k


@inline
def _pull_block(
    x_rows: tl.tuple,
    y_rows: tl.tuple,
    k: tl.tensor,
    incoming: tl.tensor,
    marked: tl.tensor,
    d_x: tl.tensor,
    d_y: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    d_xx, d_yy, d_gap2, d_k = distance_back(_products(x_rows, y_rows, TILE), k, incoming, TILE.unit)
    of_x = total(tl.where(marked, d_xx, 0.0), 1)[:, None]
    of_y = total(tl.where(marked, d_yy, 0.0), 0)[:, None]
    of_gap = tl.where(marked, d_gap2, 0.0)[:, :, None]
    tl.debug_barrier()
    for start in range(0, TILE.width, TILE.exact_depth):
        a, x_offsets, x_mask = _elements(x_rows[0], x_rows[1], x_rows[2], start, TILE)
        b, y_offsets, y_mask = _elements(y_rows[0], y_rows[1], y_rows[2], start, TILE)
        apart = of_gap * (a[:, None, :] - b[None, :, :])
        accumulate(d_x + x_offsets, 2 * (of_x * a + total(apart, 1)), x_mask)
        if TILE.needs_y:
            accumulate(d_y + y_offsets, 2 * (of_y * b - total(apart, 0)), y_mask)
    return total(total(tl.where(marked, d_k, 0.0), 1), 0)
