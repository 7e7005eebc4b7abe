"""Distances from a program's tile of rows x to all rows y, on tensor cores, and their gradients.

‖x - y‖² is ‖x‖² + ‖y‖² - 2 x yᵀ, at float32 accuracy. A pair for which that is not enough is
marked with NaN and goes to `exact_pairs`. `landmarks` is the tuple of pointers (y, ‖y‖²,
1/(1 + k‖y‖²)) and the number of rows of y.
"""

import triton.language as tl

from .exact_pairs import measure_exactly, pull_exactly
from .formulas.distance import arc_by_k, arc_by_sin2, arc_length, fits_tile, tile_inverse
from .language import accumulate, inline, or_nan, store, total


@inline
def _block(
    pairs: tl.tensor, count: tl.tensor, columns: tl.tensor, start: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Pointers and mask for the tile of `pairs [count, columns]` that begins at column `start`."""
    row, column = tl.arange(0, TILE.rows)[:, None], tl.arange(0, TILE.columns)[None, :]
    live = (row < count) & (column < _remaining(columns, start, TILE))
    return pairs + start + row.to(tl.int64) * columns + column, live


@inline
def _chunk(
    points: tl.tensor, count: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    row, element = tl.arange(0, ROWS)[:, None], start + tl.arange(0, TILE.depth)[None, :]
    return points + row * TILE.width + element, (row < count) & (element < TILE.width)


@inline
def _load(place: tl.tuple) -> tl.tensor:
    return tl.load(place[0], place[1], other=0).to(tl.float32)


@inline
def _remaining(columns: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How many columns the tile at `start` has."""
    count = tl.minimum(columns - start, TILE.columns).to(tl.int32)
    return count // TILE.alignment * TILE.alignment  # tells the compiler so, for wide accesses


@inline
def point_terms(x: tl.tensor, count: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """‖x‖² and 1/(1 + k‖x‖²) for a tile's rows. The sum cancels near the boundary: float64."""
    squares = tl.full((TILE.rows,), 0, tl.float64)
    for start in range(0, TILE.width, TILE.depth):
        elements = _load(_chunk(x, count, start, TILE.rows, TILE)).to(tl.float64)
        squares += total(elements * elements, 1)
    return squares.to(tl.float32), tile_inverse(k * squares)


@inline
def _pairs(
    x: tl.tensor,
    count: tl.tensor,
    x_terms: tl.tuple,
    landmarks: tl.tuple,
    start: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """For a tile of pairs: which fit, sin2 and half_sine, and the terms of its y."""
    y, y_squares, y_inverses, columns = landmarks
    remaining = _remaining(columns, start, TILE)
    xy = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
        a = _load(_chunk(x, count, depth, TILE.rows, TILE))
        b = _load(_chunk(y + start * TILE.width, remaining, depth, TILE.columns, TILE))
        xy = tl.dot(a, tl.trans(b), xy, input_precision=TILE.input_precision)
    column = tl.arange(0, TILE.columns)
    yy = tl.load(y_squares + start + column, column < remaining, other=0)[None, :]
    y_inverse = tl.load(y_inverses + start + column, column < remaining, other=0)[None, :]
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
            fits, sin2, half_sine, _, _ = _pairs(x, count, x_terms, landmarks, start, k32, TILE)
            place, live = _block(out, count, columns, start, TILE)
            store(place, or_nan(fits, arc_length(sin2, half_sine, k32, TILE.unit)), live)
            misses |= total((live & ~fits).to(tl.int32), 1)
            start += TILE.columns
    if total(misses, 0) > 0:
        tl.debug_barrier()
        measure_exactly(x, count, y, columns, k, out, TILE)


@inline
def _weigh(
    x: tl.tensor,
    count: tl.tensor,
    landmarks: tl.tuple,
    k: tl.tensor,
    grad: tl.tensor,
    weights: tl.tensor,
    of_y: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Write W = 2 ∂/∂‖x - y‖², for d_x = of_x x - W y and d_y = of_y y - Wᵀ x.

    Adds to `of_y`, and returns `of_x`, each row's part of the gradient in k, and its misses.
    """
    x_terms, k32 = point_terms(x, count, k, TILE), k.to(tl.float32)
    xx, x_inverse = x_terms[0][:, None], x_terms[1][:, None]
    of_x = tl.full((TILE.rows,), 0, tl.float32)
    d_k, misses = of_x, tl.full((TILE.rows,), 0, tl.int32)
    start = tl.full((), 0, tl.int64)
    while start < landmarks[3]:
        fits, sin2, half_sine, yy, y_inverse = _pairs(
            x, count, x_terms, landmarks, start, k32, TILE
        )
        remaining = _remaining(landmarks[3], start, TILE)
        place, live = _block(grad, count, landmarks[3], start, TILE)
        incoming = _load((place, live))
        used = fits & live
        d_sin2 = tl.where(used, incoming * arc_by_sin2(half_sine, TILE.unit), 0.0)
        d_log = tl.where(used, -d_sin2 * sin2, 0.0)  # of log(1 + k‖x‖²), and the same for y
        d_gap2 = d_sin2 * x_inverse * y_inverse
        place, _ = _block(weights, count, landmarks[3], start, TILE)
        tl.store(place, or_nan(fits, 2 * d_gap2), live)
        of_x += 2 * total(d_gap2 + d_log * (k32 * x_inverse), 1)
        if TILE.needs_y:
            column = tl.arange(0, TILE.columns)
            share = 2 * total(d_gap2 + d_log * (k32 * y_inverse), 0)
            accumulate(of_y + start + column, share, column < remaining)
        if TILE.needs_k:
            by_k = incoming * arc_by_k(sin2, half_sine, k32)
            d_k += total(tl.where(used, by_k + d_log * (xx * x_inverse + yy * y_inverse), 0.0), 1)
        misses |= total((live & ~fits).to(tl.int32), 1)
        start += TILE.columns
    return of_x, d_k, misses


@inline
def pull(
    x: tl.tensor,
    count: tl.tensor,
    landmarks: tl.tuple,
    k: tl.tensor,
    grad: tl.tensor,
    scratch: tl.tuple,
    d_x: tl.tensor,
    sums: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Backward of `measure`: writes `d_x`, adds to `sums` and returns the gradient in k.

    `scratch` has room for W, and for the exact pairs' d_x.
    `sums` is (d_y, of_y), where the gradient in y is d_y + of_y y.
    """
    y, columns = landmarks[0], landmarks[3]
    weights, exact_d_x = scratch
    d_k, missed = tl.full((), 0, tl.float64), tl.full((), TILE.double, tl.int32)
    if not TILE.double:
        of_x, d_ks, misses = _weigh(x, count, landmarks, k, grad, weights, sums[1], TILE)
        d_k, missed = total(d_ks, 0).to(tl.float64), total(misses, 0)
    tl.debug_barrier()
    if missed > 0:
        d_k += pull_exactly(x, count, y, columns, k, grad, weights, exact_d_x, sums[0], TILE)
        tl.debug_barrier()

    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
        place, live = _chunk(exact_d_x, tl.where(missed > 0, count, 0), depth, TILE.rows, TILE)
        result = tl.load(place, live, other=0)
        if not TILE.double:
            points = _load(_chunk(x, count, depth, TILE.rows, TILE))
            toward = tl.full((TILE.rows, TILE.depth), 0, tl.float32)
            start = tl.full((), 0, tl.int64)
            while start < columns:
                remaining = _remaining(columns, start, TILE)
                w = _load(_block(weights, count, columns, start, TILE))
                w = tl.where(w == w, w, 0.0)
                b = _load(_chunk(y + start * TILE.width, remaining, depth, TILE.columns, TILE))
                toward = tl.dot(w, b, toward, input_precision=TILE.precision)
                if TILE.needs_y:
                    d_y = _chunk(sums[0] + start * TILE.width, remaining, depth, TILE.columns, TILE)
                    back = tl.dot(tl.trans(w), points, input_precision=TILE.precision)
                    accumulate(d_y[0], -back, d_y[1])
                start += TILE.columns
            result += of_x[:, None] * points - toward
        place, live = _chunk(d_x, count, depth, TILE.rows, TILE)
        store(place, result, live)
    tl.debug_barrier()
    return d_k
