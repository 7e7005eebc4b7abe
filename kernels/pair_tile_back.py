"""The gradients of a tile of pairs. With W the gradient of x yᵀ, they are two matrix products:

    d_x = W y + 2 d_xx x        d_y = Wᵀ x + 2 d_yy y

W passes through the program's scratch, so any d and K fit in the same few registers. There each
entry is multiplied by the bounds of its x and its y, so that it meets their parts as they are.
A marked pair has 0 in W, and adds its own terms from x - y to the sums of its line.
"""

import triton.language as tl

from .fragments import (
    GROUP,
    ROWS,
    column_of,
    halves,
    load_fragment,
    load_scratch,
    load_scratch_transposed,
    place_of,
    store_fragment,
    store_scratch,
    thread_sums,
)
from .language import accumulate, condition, inline, repeated, store, total
from .marked_pairs import LINES, by_line, by_row, line_columns, load_pairs, next_depth
from .pair_tile import load_parts, load_points, term_pointers
from .pair_walk import points_of, walk
from .split_product import PRODUCT_UNIT, has_wgmma, inverse_bound, product, size_bound, split


@inline
def _on_group(
    state: tl.tuple,
    context: tl.tuple,
    arguments: tl.tuple,
    start: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Writes W and each pair's d_yy, and sums by row the size of W, d_xx and the scalars'."""
    sizes, d_xx, d_k, d_scalar, has_lines = state
    sink, scratch = context[0], context[1]
    xy, x_terms, y_terms, bounds = arguments
    d_value, of_scalar, wanted = TILE.reduction.group_gradient(sink, arguments, start, k, TILE)
    fits, d = TILE.function.adjoint(xy, x_terms, y_terms, k, d_value, TILE.function.unit)
    weights = tl.where(fits, d[2] * bounds, 0.0)
    store_scratch(scratch[0], start, weights)
    sizes += thread_sums(tl.abs(weights))
    d_xx += thread_sums(tl.where(fits, d[0], 0.0))
    if TILE.needs_y:
        store_scratch(scratch[1], start, tl.where(fits, d[1], 0.0))
        if TILE.reduction.has_bias:
            of_columns = total(tl.where(fits, d_value, 0.0), 0)
            TILE.reduction.add_to_bias(sink, start + column_of(tl.arange(0, GROUP)), of_columns)
    if TILE.needs_k:
        d_k += thread_sums(tl.where(fits, d[3], 0.0))
        if TILE.reduction.has_scalar:
            d_scalar += thread_sums(tl.where(fits, of_scalar, 0.0))
    return (sizes, d_xx, d_k, d_scalar, has_lines), ~fits & wanted


@inline
def _on_pairs(
    state: tl.tuple,
    context: tl.tuple,
    pairs: tl.tuple,
    arguments: tl.tuple,
    k: tl.tensor,
    EXACT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    FUNCTION: tl.constexpr = TILE.function
    sink, scratch, x, others, d_y, d_scalars = context
    d_value, of_scalar = TILE.reduction.pair_gradient(sink, arguments, pairs, k, EXACT, TILE)
    if EXACT:
        fits, d = pairs[2], FUNCTION.exact_adjoint(arguments, k, d_value, FUNCTION.unit)
    else:
        sums, x_terms, y_terms = arguments
        fits, d = FUNCTION.close_adjoint(sums, x_terms, y_terms, k, d_value, FUNCTION.unit)
    taken, by_column = pairs[2] & fits, pairs[3]
    if TILE.needs_k and not TILE.function.has_k_by_row:
        accumulate(d_scalars, total(tl.where(taken, d[3], 0.0), 0), ~by_column)
        if TILE.reduction.has_scalar:
            accumulate(d_scalars + 1, total(tl.where(taken, of_scalar, 0.0), 0), ~by_column)

    of_x, of_y, _ = points_of(x[0], others[0], pairs, TILE)
    if TILE.needs_y and by_column:
        lines = d_y, line_columns(pairs, TILE), others[3]
        _add_to_lines(lines, state[4], (of_y, of_x, taken), d[1], d[2], TILE)
        if TILE.reduction.has_bias:
            of_columns = total(by_line(tl.where(taken, d_value, 0.0), TILE), 1)
            TILE.reduction.add_to_bias(sink, lines[1], of_columns)
    else:
        lines = scratch[2], tl.arange(0, LINES), 2 * x[2]
        _add_to_lines(lines, state[4], (of_x, of_y, taken), d[0], d[2], TILE)
        if TILE.needs_k and TILE.function.has_k_by_row:
            row, of_rows = tl.arange(0, ROWS), total(by_row(tl.where(taken, d[3], 0.0), TILE), 1)
            accumulate(d_scalars + row, of_rows, row < x[2])
    return state[:4] + (tl.full((), 1, tl.int1),), fits


@inline
def _add_to_lines(
    lines: tl.tuple,
    has_sums: tl.tensor,
    points: tl.tuple,
    d_square: tl.tensor,
    d_difference2: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Adds the gradient of each pair's first point. `lines` is (sums, each line's row, rows)."""
    sums, inside = lines[0] + lines[1].to(tl.int64) * TILE.width, (lines[1] < lines[2])[:, None]
    of_own = tl.where(points[2], 2 * d_square, 0.0)[:, None]
    of_difference = tl.where(points[2], 2 * d_difference2, 0.0)[:, None]
    depth = tl.full((), 0, tl.int32)
    while condition(depth < TILE.width, disable_licm=True):
        a, b = load_pairs(points, depth, TILE)
        a, b = a.to(of_own.dtype), b.to(of_own.dtype)
        terms = of_own * a + of_difference * (a - b)
        if TILE.line_slots > 1:
            terms = total(tl.reshape(terms, (LINES, TILE.line_slots, TILE.pair_depth)), 1)
        element = depth + tl.arange(0, TILE.pair_depth)[None, :]
        pointers, mask = sums[:, None] + element, inside
        if TILE.width % TILE.pair_depth != 0:
            mask &= element < TILE.width
        store(pointers, tl.load(pointers, mask & has_sums, other=0) + terms, mask)
        depth = next_depth(depth, TILE)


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
    """The rows of y take the place of those of x here, `ROWS` at a time."""
    y, _, terms, columns = others
    # Without `wgmma` each warp holds all of x's parts in its registers.
    DEPTH: tl.constexpr = TILE.depth if has_wgmma() or TILE.depth < 64 else TILE.depth // 2
    for depth in tl.range(0, TILE.width, DEPTH, num_stages=1, disable_licm=True):
        block = load_fragment(x, depth, DEPTH, TILE.point_vector, TILE)
        x_parts = split(block, x_bounds, 1 if TILE.x_parts == 1 else 2)
        start = tl.full((), 0, tl.int32)
        while condition(start < columns, disable_licm=True):
            row, first = tl.arange(0, ROWS), start.to(tl.int64) * TILE.width
            pointers = term_pointers(terms + start * TILE.slots, place_of(row), TILE)
            y_bounds = tl.load(pointers, row < columns - start, other=1)
            weights = load_scratch_transposed(d_xy, start, columns)
            bounds = size_bound(total(tl.abs(weights), 1))
            result = product(split(weights, bounds, 2), x_parts)
            result *= (bounds * PRODUCT_UNIT * inverse_bound(y_bounds))[:, None]
            of_y = 2 * total(load_scratch_transposed(d_yy, start, columns), 1)
            points = (y + first, TILE.width, columns - start, TILE.width)
            sums = (d_y + first, TILE.width, columns - start, TILE.width)
            # A half at a time, since three whole blocks would not fit in the registers.
            pieces = halves(result) if DEPTH > GROUP else (result,)
            for i in tl.static_range(len(pieces)):
                _add_to_sums(sums, points, depth + i * (DEPTH // 2), pieces[i], of_y, TILE)
            start += ROWS


@inline
def _write_from_lines(
    lines: tl.tensor, d_x: tl.tensor, count: tl.tensor, adds: tl.tuple, TILE: tl.constexpr
) -> None:
    """Writes `d_x` of a tile in which every pair was marked.

    `adds` says whether `lines` and `d_x` hold sums.
    """
    SIZE: tl.constexpr = LINES * TILE.line_slots
    for start in tl.range(0, count * TILE.width, SIZE, disable_licm=True):
        index = start + tl.arange(0, SIZE)
        pointers, inside = (
            lines + index + index // TILE.width * TILE.width,
            index < count * TILE.width,
        )
        result = tl.full((SIZE,), 0, tl.float64)
        if adds[0]:
            result = tl.load(pointers, inside) + tl.load(pointers + TILE.width, inside)
        if adds[1]:
            result += tl.load(d_x + index, inside)
        store(d_x + index, result, inside)


@inline
def _write_adjoints(context: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Walks the pairs. Returns each row's bound, W's and d_xx, and whether the lines hold sums."""
    _, scratch, x, others, _, d_scalars = context
    state = repeated(tl.full((ROWS, 4), 0, tl.float32), 4) + (tl.full((), 0, tl.int1),)
    marks = (scratch[3],) if TILE.needs_y else ()
    state, x_bounds = walk(_on_group, _on_pairs, state, context, x, others, k, marks, TILE)
    sizes, d_xx, d_k, d_scalar, has_lines = state
    if TILE.needs_k and not TILE.exact:
        tl.debug_barrier()
        if TILE.function.has_k_by_row:
            accumulate(d_scalars + tl.arange(0, ROWS), total(d_k, 1), tl.arange(0, ROWS) < x[2])
        else:
            accumulate(d_scalars, total(total(d_k, 1), 0), x[2] > 0)
        if TILE.reduction.has_scalar:
            accumulate(d_scalars + 1, total(total(d_scalar, 1), 0), x[2] > 0)
    return x_bounds, size_bound(total(sizes, 1)), total(d_xx, 1), has_lines


@inline
def _write_d_x(
    d_x: tl.tensor, adds: tl.tensor, adjoints: tl.tuple, context: tl.tuple, TILE: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = GROUP if TILE.y_parts == 3 else 2 * GROUP  # a third part takes registers
    x_bounds, bounds, d_xx, has_lines = adjoints
    scratch, x, others = context[1], context[2], context[3]
    gradient, units = (d_x, TILE.width, x[2], TILE.width), inverse_bound(x_bounds)
    units *= bounds * PRODUCT_UNIT
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1, disable_licm=True):
        result = (2 * d_xx)[:, None] * load_points(x, depth, TILE)
        if has_lines:
            for half in tl.range(2, disable_licm=True):
                of_half = (scratch[2] + half * TILE.width, 2 * TILE.width, x[2], TILE.width)
                result += load_points(of_half, depth, TILE)
        if adds:
            result += load_fragment(gradient, depth, TILE.depth, TILE.point_vector, TILE)
        start = tl.full((), 0, tl.int32)
        while condition(start < others[3], disable_licm=True):
            weights = split(load_scratch(scratch[0], start, others[3], BLOCK), bounds, 2)
            more = product(
                weights, load_parts(others, start, depth, BLOCK, TILE.depth, False, TILE)
            )
            result += more * units[:, None]
            start += BLOCK
        store_fragment(gradient, depth, result, TILE.point_vector, TILE)


@inline
def no_adjoints() -> tl.tuple:
    return repeated(tl.full((ROWS,), 0, tl.float32), 3) + (tl.full((), 0, tl.int1),)


@inline
def gradient_stage(
    stage: tl.tensor,
    adjoints: tl.tuple,
    sink: tl.tuple,
    x: tl.tuple,
    others: tl.tuple,
    k: tl.tensor,
    scratch: tl.tuple,
    gradients: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Backward of `reduce_pairs`, in `TILE.stages`. The first returns the `adjoints` for the rest.

    `gradients` is (that of x, of y, of the scalars, whether to add to that of x); it always adds to
    the other two. `scratch` is the result of `pair_plan.own_scratch`.
    """
    d_x, d_y, d_scalars, adds_to_x = gradients
    context = sink, scratch, x, others, d_y, d_scalars
    if stage == 0:
        adjoints = _write_adjoints(context, k, TILE)
    elif TILE.exact:
        _write_from_lines(scratch[2], d_x, x[2], (adjoints[3], adds_to_x), TILE)
    elif stage == 1:
        _write_d_x(d_x, adds_to_x, adjoints, context, TILE)
    elif TILE.needs_y:
        _add_to_d_y(x, adjoints[0], others, scratch[0], scratch[1], d_y, TILE)
    tl.debug_barrier()
    return adjoints
