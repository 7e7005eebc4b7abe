"""The gradients of a tile of pairs. With W the gradient of x yᵀ, they are two matrix products:

    d_x = W y + 2 d_xx x        d_y = Wᵀ x + 2 d_yy y

W passes through the program's scratch, so any d and K fit in the same few registers. There each
entry is multiplied by the bounds of its x and its y, so that it meets their parts as they are.
"""

import triton.language as tl

from .exact_pairs import BLOCK, has_marks, mark_block, redo_gradients
from .fragments import (
    GROUP,
    halves,
    load_fragment,
    load_scratch,
    load_scratch_transposed,
    place_of,
    store_fragment,
    store_scratch,
)
from .language import accumulate, condition, inline, or_nan, total
from .pair_tile import (
    block_product,
    group_arguments,
    load_parts,
    load_points,
    prepare_rows,
    term_pointers,
)
from .split_product import PRODUCT_UNIT, inverse_bound, product, size_bound, split


@inline
def _thread_sums(group: tl.tensor) -> tl.tensor:
    """Sums a group's rows as far as each of their four threads can alone."""
    return total(total(tl.reshape(group, (group.shape[0], 2, 4, 2)), 3), 1)


@inline
def _write_adjoints(
    x: tl.tuple,
    others: tl.tuple,
    k: tl.tensor,
    grad: tl.tuple,
    d_xy: tl.tensor,
    d_yy: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Writes W and each pair's d_yy. Returns for each row: its bound, W's, d_xx, d_k and marks."""
    rows, k32 = prepare_rows(x, k, TILE.x_parts, TILE), k.to(tl.float32)
    x_bounds, columns = rows[0], others[3]
    # The gradient in k, or a wide product, leaves no registers for keeping x or for reading ahead.
    CROWDED: tl.constexpr = TILE.needs_k or TILE.width > TILE.depth
    if CROWDED:
        rows = x_bounds, rows[1], ()
    zero = tl.full((TILE.rows, 4), 0, tl.float32)
    sizes, d_xx, d_k = zero, zero, zero
    marks, start = tl.full((TILE.rows,), 0, tl.int32), tl.full((), 0, tl.int32)
    if not CROWDED:
        ahead = load_fragment(grad, 0, GROUP, TILE.pair_vector, TILE)
    while condition(start < columns, disable_licm=True):
        group, next_group = block_product(x, rows, others, start, TILE)
        end = tl.minimum(start + BLOCK, columns)
        while condition(start < end, disable_licm=True):
            if CROWDED:
                incoming = load_fragment(grad, start, GROUP, TILE.pair_vector, TILE)
            else:
                incoming = ahead
                ahead = load_fragment(grad, start + GROUP, GROUP, TILE.pair_vector, TILE)
            xy, x_terms, y_terms, y_bounds = group_arguments(group, rows, others, start, TILE)
            fits, d = TILE.function.adjoint(xy, x_terms, y_terms, k32, incoming, TILE.function.unit)
            weights = tl.where(fits, d[0] * x_bounds[:, None] * y_bounds, 0.0)
            sizes += _thread_sums(tl.abs(weights))
            # A pair that gets no gradient is not marked, so the padding never is.
            weights = or_nan(fits | (incoming == 0), weights)
            store_scratch(d_xy, start, weights, TILE)
            marks = mark_block(marks, weights, start)
            d_xx += _thread_sums(tl.where(fits, d[1], 0.0))
            if TILE.needs_y:
                store_scratch(d_yy, start, tl.where(fits, d[2], 0.0), TILE)
            if TILE.needs_k:
                d_k += _thread_sums(tl.where(fits, d[3], 0.0))
            group = next_group
            start += GROUP
    return x_bounds, size_bound(total(sizes, 1)), total(d_xx, 1), total(d_k, 1), marks


@inline
def _times_y(
    d_xy: tl.tensor, bounds: tl.tensor, others: tl.tuple, depth: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`TILE.depth` columns of W y, each row times the bound of its x."""
    result, start = tl.full((TILE.rows, TILE.depth), 0, tl.float32), tl.full((), 0, tl.int32)
    while condition(start < others[3], disable_licm=True):
        weights = load_scratch(d_xy, start, others[3], BLOCK, TILE)
        result += product(split(weights, bounds, 2), load_parts(others, start, depth, False, TILE))
        start += BLOCK
    return result * (bounds * PRODUCT_UNIT)[:, None]


@inline
def _add_to_sums(
    sums: tl.tuple,
    points: tl.tuple,
    depth: tl.tensor,
    block: tl.tensor,
    factors: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """sums += block + factors × points, from coordinate `depth` on."""
    DEPTH: tl.constexpr = block.shape[1]
    block += factors[:, None] * load_fragment(points, depth, DEPTH, TILE.point_vector, TILE)
    block += load_fragment(sums, depth, DEPTH, TILE.point_vector, TILE)
    store_fragment(sums, depth, block, TILE.point_vector, TILE)


@inline
def _add_to_d_y(
    x: tl.tuple,
    x_bounds: tl.tensor,
    others: tl.tuple,
    d_xy: tl.tensor,
    d_yy: tl.tensor,
    d_y: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The rows of y take the place of those of x here, `TILE.rows` at a time."""
    y, _, terms, columns = others
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1, disable_licm=True):
        x_parts = split(load_points(x, depth, TILE), x_bounds, TILE.x_parts)
        start = tl.full((), 0, tl.int32)
        while condition(start < columns, disable_licm=True):
            row, first = tl.arange(0, TILE.rows), start.to(tl.int64) * TILE.width
            pointers = term_pointers(terms + start * TILE.slots, place_of(row), TILE)
            y_bounds = tl.load(pointers, row < columns - start, other=1)
            of_y = 2 * total(load_scratch_transposed(d_yy, start, columns, TILE), 1)
            weights = load_scratch_transposed(d_xy, start, columns, TILE)
            bounds = size_bound(total(tl.abs(weights), 1))
            result = product(split(weights, bounds, 2), x_parts)
            result *= (bounds * PRODUCT_UNIT * inverse_bound(y_bounds))[:, None]
            points = (y + first, TILE.width, columns - start, TILE.width)
            sums = (d_y + first, TILE.width, columns - start, TILE.width)
            # A half at a time, since three whole blocks would not fit in the registers.
            pieces = halves(result) if TILE.depth > GROUP else (result,)
            for i in tl.static_range(len(pieces)):
                _add_to_sums(sums, points, depth + i * (TILE.depth // 2), pieces[i], of_y, TILE)
            start += TILE.rows


@inline
def write_gradients(
    x: tl.tuple,
    others: tl.tuple,
    k: tl.tensor,
    grad: tl.tuple,
    scratch: tl.tuple,
    d_x: tl.tensor,
    d_y: tl.tensor,
    d_k: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Backward of `write_values`: writes `d_x`, and adds to `d_y` and `d_k`.

    `scratch` is the result of `pair_plan.own_scratch`. Put a barrier before its next use.
    """
    d_xy, d_yy, exact_d_x = scratch
    count = x[2]
    if TILE.double:
        redo_gradients(x, others, k, grad, d_xy, None, d_x, d_y, d_k, TILE)
    else:
        x_bounds, bounds, d_xx, d_ks, marks = _write_adjoints(x, others, k, grad, d_xy, d_yy, TILE)
        if TILE.needs_k:
            accumulate(d_k, total(d_ks, 0), count > 0)
        any_marked = has_marks(marks)
        tl.debug_barrier()
        if any_marked:
            redo_gradients(x, others, k, grad, d_xy, marks, exact_d_x, d_y, d_k, TILE)
            tl.debug_barrier()

        for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1, disable_licm=True):
            result = _times_y(d_xy, bounds, others, depth, TILE) * inverse_bound(x_bounds)[:, None]
            result += (2 * d_xx)[:, None] * load_points(x, depth, TILE)
            if any_marked:
                result += load_points((exact_d_x, TILE.width, count, TILE.width), depth, TILE)
            gradient = (d_x, TILE.width, count, TILE.width)
            store_fragment(gradient, depth, result, TILE.point_vector, TILE)
        if TILE.needs_y:
            _add_to_d_y(x, x_bounds, others, d_xy, d_yy, d_y, TILE)
