"""The gradients of a tile's distances. With W = 2 ∂/∂‖x - y‖² they are two matrix products:

    d_x = of_x x - W y        d_y = of_y y - Wᵀ x

W passes through the program's scratch, so any d and K fit in the same few registers.
"""

import triton.language as tl

from .distance_tile import arcs, load_block, pair_block, point_block, point_terms, remaining
from .exact_pairs import pull_exactly
from .formulas.distance import arc_by_k, arc_by_sin2
from .language import accumulate, condition, inline, or_nan, store, total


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
    """Writes W, adds to `of_y`, and returns for each row `of_x`, d_k and whether it has marks."""
    x_terms, k32, columns = point_terms(x, count, k, TILE), k.to(tl.float32), landmarks[3]
    xx, x_inverse = x_terms[0][:, None], x_terms[1][:, None]
    of_x = tl.full((TILE.rows,), 0, tl.float32)
    d_k, misses = of_x, tl.full((TILE.rows,), 0, tl.int32)
    start = tl.full((), 0, tl.int64)
    while condition(start < columns, disable_licm=True):
        fits, sin2, half_sine, yy, y_inverse = arcs(x, count, x_terms, landmarks, start, k32, TILE)
        place, live = pair_block(grad, count, columns, start, TILE.rows, TILE.columns, TILE)
        incoming, used = load_block((place, live)), fits & live
        d_sin2 = tl.where(used, incoming * arc_by_sin2(half_sine, TILE.unit), 0.0)
        d_log = tl.where(used, -d_sin2 * sin2, 0.0)  # of log(1 + k‖x‖²), and the same for y
        d_gap2 = tl.where(used, d_sin2 * x_inverse * y_inverse, 0.0)
        place, _ = pair_block(weights, count, columns, start, TILE.rows, TILE.columns, TILE)
        tl.store(place, or_nan(fits, 2 * d_gap2), live)
        of_x += 2 * total(d_gap2 + d_log * (k32 * x_inverse), 1)
        if TILE.needs_y:
            column = tl.arange(0, TILE.columns)
            share = 2 * total(tl.where(used, d_gap2 + d_log * (k32 * y_inverse), 0.0), 0)
            accumulate(of_y + start + column, share, start + column < columns)
        if TILE.needs_k:
            by_k = incoming * arc_by_k(sin2, half_sine, k32)
            d_k += total(tl.where(used, by_k + d_log * (xx * x_inverse + yy * y_inverse), 0.0), 1)
        misses |= total((live & ~fits).to(tl.int32), 1)
        start += TILE.columns
    return of_x, d_k, misses


@inline
def _load_weights(block: tl.tuple) -> tl.tensor:
    w = load_block(block)
    return tl.where(w == w, w, 0.0)


@inline
def _times_y(
    weights: tl.tensor, count: tl.tensor, landmarks: tl.tuple, depth: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """A span of W y."""
    y, columns = landmarks[0], landmarks[3]
    product = tl.full((TILE.rows, TILE.span), 0, tl.float32)
    start = tl.full((), 0, tl.int64)
    while condition(start < columns, disable_licm=True):
        w = _load_weights(pair_block(weights, count, columns, start, TILE.rows, TILE.columns, TILE))
        others = remaining(columns, start, TILE.columns, TILE)
        b = point_block(y + start * TILE.width, others, depth, TILE.columns, TILE.span, TILE)
        product = tl.dot(w, load_block(b), product, input_precision=TILE.precision)
        start += TILE.columns
    return product


@inline
def _pull_y(
    weights: tl.tensor,
    x: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    d_y: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Subtracts Wᵀ x from `d_y`."""
    HALF: tl.constexpr = TILE.rows // 2
    start = tl.full((), 0, tl.int64)
    while condition(start < columns, disable_licm=True):
        for depth in tl.range(0, TILE.width, TILE.span, num_stages=1, disable_licm=True):
            product = tl.full((TILE.rows, TILE.span), 0, tl.float32)
            for row in tl.range(0, TILE.rows, HALF, num_stages=1, disable_licm=True):
                first, left = tl.cast(row, tl.int64), count - row
                w = pair_block(
                    weights + first * columns, left, columns, start, HALF, TILE.rows, TILE
                )
                a = load_block(
                    point_block(x + first * TILE.width, left, depth, HALF, TILE.span, TILE)
                )
                product = tl.dot(
                    tl.trans(_load_weights(w)), a, product, input_precision=TILE.precision
                )
            others = remaining(columns, start, TILE.rows, TILE)
            sums = point_block(d_y + start * TILE.width, others, depth, TILE.rows, TILE.span, TILE)
            accumulate(sums[0], -product, sums[1])
        start += TILE.rows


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

    `scratch` has room for W and for the exact pairs' d_x. `sums` is d_y less its first term, and
    `of_y`.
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

    exact_rows = tl.where(missed > 0, count, 0)
    for depth in tl.range(0, TILE.width, TILE.span, num_stages=1, disable_licm=True):
        result = tl.full((TILE.rows, TILE.span), 0, exact_d_x.dtype.element_ty)
        if not TILE.double:
            result -= _times_y(weights, count, landmarks, depth, TILE)
            points = load_block(point_block(x, count, depth, TILE.rows, TILE.span, TILE))
            result += of_x[:, None] * points
        place, live = point_block(exact_d_x, exact_rows, depth, TILE.rows, TILE.span, TILE)
        result += tl.load(place, live, other=0)
        place, live = point_block(d_x, count, depth, TILE.rows, TILE.span, TILE)
        store(place, result, live)
    if TILE.needs_y and not TILE.double:
        _pull_y(weights, x, count, columns, sums[0], TILE)
    tl.debug_barrier()
    return d_k
