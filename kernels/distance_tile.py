"""Distances from a program's tile of rows x to all rows y, on tensor cores.

‖x - y‖² is ‖x‖² + ‖y‖² - 2 x yᵀ, at float32 accuracy. A pair for which that is not enough is
marked with NaN and goes to `exact_pairs`. `landmarks` holds pointers to y, ‖y‖² and
1/(1 + k‖y‖²), then the number of rows of y. `TILE` is a `DistanceTile`.
"""

import triton.language as tl

from .exact_pairs import measure_exactly
from .formulas.distance import arc_length, fits_tile, tile_inverse
from .language import inline, or_nan, store, total


@inline
def remaining(
    columns: tl.tensor, start: tl.tensor, MOST: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """How many columns a block at `start` has."""
    count = tl.minimum(columns - start, MOST).to(tl.int32)
    return count // TILE.alignment * TILE.alignment  # tells the compiler so, for wide accesses


@inline
def pair_block(
    pairs: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Pointers and mask for the block of `pairs [count, columns]` at column `start`."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets = row * tl.cast(columns, TILE.offset_dtype) + column
    live = (row < count) & (column < remaining(columns, start, COLUMNS, TILE))
    return pairs + start + offsets, live


@inline
def point_block(
    points: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The same for `points [count, width]`."""
    row, element = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    offsets = row * tl.full((), TILE.width, TILE.offset_dtype) + element
    return points + start + offsets, (row < count) & (start + element < TILE.width)


@inline
def load_block(block: tl.tuple) -> tl.tensor:
    return tl.load(block[0], block[1], other=0).to(tl.float32)


@inline
def point_terms(x: tl.tensor, count: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """‖x‖² and 1/(1 + k‖x‖²) for a tile's rows. The sum cancels near the boundary: float64."""
    squares = tl.full((TILE.rows,), 0, tl.float64)
    for start in range(0, TILE.width, TILE.depth):
        elements = load_block(point_block(x, count, start, TILE.rows, TILE.depth, TILE))
        squares += total(elements.to(tl.float64) * elements.to(tl.float64), 1)
    return squares.to(tl.float32), tile_inverse(k * squares)


@inline
def arcs(
    x: tl.tensor,
    count: tl.tensor,
    x_terms: tl.tuple,
    landmarks: tl.tuple,
    start: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """For the pairs from column `start`: which fit, sin2, half_sine, and the terms of their y."""
    y, y_squares, y_inverses, columns = landmarks
    y, others = y + start * TILE.width, remaining(columns, start, TILE.columns, TILE)
    xy = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
        a = load_block(point_block(x, count, depth, TILE.rows, TILE.depth, TILE))
        b = load_block(point_block(y, others, depth, TILE.columns, TILE.depth, TILE))
        xy = tl.dot(a, tl.trans(b), xy, input_precision=TILE.input_precision)
    column = tl.arange(0, TILE.columns)
    yy = tl.load(y_squares + start + column, column < others, other=0)[None, :]
    y_inverse = tl.load(y_inverses + start + column, column < others, other=0)[None, :]
    squares = x_terms[0][:, None] + yy
    gap2 = squares - 2 * xy
    sin2 = gap2 * x_terms[1][:, None] * y_inverse
    cos2 = 1 - k * sin2
    return fits_tile(gap2, squares, sin2, cos2), sin2, tl.sqrt(sin2 * cos2), yy, y_inverse


@inline
def measure(
    x: tl.tensor,
    count: tl.tensor,
    landmarks: tl.tuple,
    k: tl.tensor,
    out: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Write the distances to `out [count, columns]`. `k` is float64."""
    y, columns = landmarks[0], landmarks[3]
    misses = tl.full((TILE.rows,), TILE.double, tl.int32)
    if not TILE.double:
        x_terms, k32 = point_terms(x, count, k, TILE), k.to(tl.float32)
        start = tl.full((), 0, tl.int64)
        while start < columns:
            fits, sin2, half_sine, _, _ = arcs(x, count, x_terms, landmarks, start, k32, TILE)
            place, live = pair_block(out, count, columns, start, TILE.rows, TILE.columns, TILE)
            store(place, or_nan(fits, arc_length(sin2, half_sine, k32, TILE.unit)), live)
            misses |= total((live & ~fits).to(tl.int32), 1)
            start += TILE.columns
    if total(misses, 0) > 0:
        tl.debug_barrier()
        measure_exactly(x, count, y, columns, k, out, TILE)
