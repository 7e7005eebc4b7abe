"""The one loop over a tile's pairs, which every all-pairs op runs, forward and backward.

The columns pass by on tensor cores, and each group goes in registers to `ON_GROUP`. That marks the
pairs that it wants again. After a span with marks, those go to `ON_PAIRS` in rounds: first with
sums of x - y in float32, and the few that do not fit those either with sums in float64.

    ON_GROUP(state, context, arguments, start, k, TILE)             -> state, marked
    ON_PAIRS(state, context, pairs, arguments, k, EXACT, TILE)      -> state, fits

`state` lives in registers, and `context` is constant. `arguments` is what the `PairFunction` takes
before k. `pairs` is (rows, columns, which slots have a pair, whether the lines are columns).
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton.language as tl

from .formulas.radial import load_curvature, load_numbers
from .fragments import GROUP, ROWS, place_of
from .language import condition, inline, largest, repeated
from .marked_pairs import (
    SPAN,
    all_marks,
    close_sums,
    exact_products,
    has_any,
    mark_group,
    marks_by_column,
    marks_by_row,
    pairs_of,
    scaled_products,
    squares_of_factors,
)
from .pair_tile import block_product, group_arguments, kept_parts, row_terms, term_pointers


@inline
def points_of(x: tl.tensor, y: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Returns the pairs' pointers and mask, as `marked_pairs.load_pairs` takes them."""
    SIZE: tl.constexpr = TILE.factors * TILE.width
    return x + pairs[0].to(tl.int64) * SIZE, y + pairs[1].to(tl.int64) * SIZE, pairs[2]


@inline
def curvature_of(k: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    return load_curvature(k + tl.where(pairs[2], pairs[0], 0) if TILE.function.has_k_by_row else k)


@inline
def exact_arguments(
    points: tl.tuple, k: tl.tensor, curvature: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The products; or in a product of spaces the squared distance alone. `k` is a pointer."""
    if TILE.function.has_k_by_row:
        arguments = scaled_products(points, curvature, TILE)
    elif TILE.factors == 1:
        arguments = exact_products(points, TILE)
    else:
        arguments = (squares_of_factors(points, k, TILE),)
    return arguments


@inline
def _close_arguments(
    points: tl.tuple, pairs: tl.tuple, x_terms: tl.tuple, all_terms: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    pointers, of_x, of_y = term_pointers(all_terms, place_of(pairs[1]), TILE), (), ()
    for i in tl.static_range(len(x_terms)):
        of_x += (tl.gather(x_terms[i], pairs[0], 0),)
        of_y += (tl.load(pointers + (i + 1) * GROUP, pairs[2], other=1),)
    return close_sums(points, TILE), of_x, of_y


@inline
def _rounds(
    ON_PAIRS: tl.constexpr,
    state: tl.tuple,
    context: tl.tuple,
    span: tl.tuple,
    k: tl.tensor,
    pending: tl.tensor,
    EXACT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Returns the state, and the marks of the pairs that did not fit."""
    x, x_terms, others, start, by_column = span
    unfit = tl.full(pending.shape, 0, tl.int64)
    while condition(has_any(pending), disable_licm=True):
        bit = pending & -pending
        pairs = pairs_of(bit, by_column, start, TILE) + (by_column,)
        points, curvature = points_of(x, others[0], pairs, TILE), curvature_of(k, pairs, TILE)
        if EXACT:
            arguments = exact_arguments(points, k, curvature, TILE)
        else:
            arguments = _close_arguments(points, pairs, x_terms, others[2], TILE)
            curvature = curvature.to(tl.float32)
        state, fits = ON_PAIRS(state, context, pairs, arguments, curvature, EXACT, TILE)
        unfit |= tl.where(fits, 0, bit)
        pending ^= bit
    return state, unfit


@inline
def _take_marked(
    ON_PAIRS: tl.constexpr,
    state: tl.tuple,
    context: tl.tuple,
    span: tl.tuple,
    k: tl.tensor,
    marks: tl.tensor,
    scratch: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    tl.debug_barrier()
    # The two sides share their code, which halves the time to compile it.
    for side in tl.range(1 + len(scratch), disable_licm=True):
        by_column = tl.cast(side, tl.int1)
        if len(scratch) > 0 and by_column:
            pending = marks_by_column(marks, scratch[0], TILE)
        else:
            pending = marks_by_row(marks, TILE)
        lines = span + (by_column,)
        if TILE.has_close_form:
            state, pending = _rounds(ON_PAIRS, state, context, lines, k, pending, False, TILE)
        state, _ = _rounds(ON_PAIRS, state, context, lines, k, pending, True, TILE)
    return state


@inline
def walk(
    ON_GROUP: tl.constexpr,
    ON_PAIRS: tl.constexpr,
    state: tl.tuple,
    context: tl.tuple,
    x: tl.tuple,
    others: tl.tuple,
    k: tl.tensor,
    scratch: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Returns the state, and the bounds of x. `k` points to the curvature, or to the rows'.

    `scratch` is empty, or holds a pointer to `[4, ROWS]` of int32. Marked pairs then come a second
    time, with the columns as lines.
    """
    columns, start = others[3], tl.full((), 0, tl.int32)
    bounds = tl.full((ROWS,), 1, tl.float32)
    if TILE.exact:
        while condition(start < columns, disable_licm=True):
            span, marks = (x[0], (), others, start), all_marks(x[2], columns - start)
            state = _take_marked(ON_PAIRS, state, context, span, k, marks, scratch, TILE)
            start += SPAN
    else:
        if TILE.function.has_k_by_row:
            curvature = load_numbers(k, tl.arange(0, ROWS), x[2])
            k32 = largest(tl.where(curvature > 0, 1.0, 0.0), 0)
        else:
            curvature = load_curvature(k)
            k32 = curvature.to(tl.float32)
        rows = row_terms(x, curvature, TILE)
        x_parts = kept_parts(x, rows[0], TILE)
        # This loop runs once. On Hopper, Triton keeps a factor in shared memory if it is a loop's
        # variable; in registers it would leave no room for the rounds, and be copied for each pass.
        while condition(start < columns, disable_licm=True):
            while condition(start < columns, disable_licm=True):
                first, end = start, tl.minimum(start + SPAN, columns)
                marks = tl.full((ROWS, 4), 0, tl.int32)
                while condition(start < end, disable_licm=True):
                    groups = block_product(x, rows[0], x_parts, others, start, TILE)
                    for i in tl.static_range(len(groups)):
                        at = start + i * GROUP
                        if i == 0 or at < columns:
                            arguments = group_arguments(groups[i], rows, others, at, TILE)
                            state, marked = ON_GROUP(state, context, arguments, at, k32, TILE)
                            marks = mark_group(marks, marked, at)
                    start += TILE.block
                marks &= all_marks(x[2], columns - first)
                if has_any(tl.reshape(marks, (4 * ROWS,))):
                    span = x[0], rows[1], others, first
                    state = _take_marked(ON_PAIRS, state, context, span, k, marks, scratch, TILE)
            bounds = rows[0]  # here, or Triton 3.6 would keep the squares to derive them again
            if TILE.keeps_x:
                x_parts = repeated(tl.full(x_parts[0].shape, 0, tl.float16), TILE.x_parts)
    return state, bounds
