"""A `PairFunction` of a program's tile of rows x and of many rows y, on tensor cores.

x is split into float16 parts once and stays in registers. y was split by `pair_plan.prepare`, and
passes by in blocks of two groups. The function takes a group at a time, so 100 columns cost 112.
A pair that float32 cannot serve is marked with NaN and goes to `exact_pairs`.

`x` and `out` are matrices, as `fragments` defines them. `others` is (y, its parts, its terms, the
number of its rows). `TILE` is a `PairTile`.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton.language as tl

from .exact_pairs import BLOCK, has_marks, mark_block, redo_values
from .fragments import GROUP, halves, load_fragment, store_fragment
from .language import condition, inline, total
from .split_product import PRODUCT_UNIT, norm_bound, product, split


@inline
def load_points(points: tl.tuple, depth: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`TILE.depth` coordinates of each point, from `depth` on."""
    return load_fragment(points, depth, TILE.depth, TILE.point_vector, TILE)


@inline
def _squares(block: tl.tensor) -> tl.tensor:
    """In float64, since 1 + k‖x‖² cancels near the boundary."""
    wide = block.to(tl.float64)
    return total(wide * wide, 1)


@inline
def prepare_rows(x: tl.tuple, k: tl.tensor, PARTS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The rows' bounds, their terms, and their parts unless they are too wide to keep."""
    if TILE.width <= TILE.depth:
        block = load_points(x, 0, TILE)
        squares = _squares(block)
        parts = split(block, norm_bound(squares), PARTS)
    else:
        squares, parts = tl.full((TILE.rows,), 0, tl.float64), ()
        for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
            squares += _squares(load_points(x, depth, TILE))
    return norm_bound(squares), TILE.function.terms(squares, k), parts


@inline
def term_pointers(terms: tl.tensor, place: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """To the bounds of these rows of y. Each of their terms is another `GROUP` further on."""
    return terms + place // GROUP * (GROUP * TILE.slots) + place % GROUP


@inline
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (GROUP - 1)) // GROUP * GROUP


@inline
def load_parts(
    others: tl.tuple,
    start: tl.tensor,
    depth: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The parts of y, `[BLOCK, TILE.depth]` or its transpose."""
    STRIDE: tl.constexpr = TILE.y_parts * TILE.padded_width
    row = tl.arange(0, BLOCK)[:, None]
    offsets, parts = row * STRIDE + tl.arange(0, TILE.depth)[None, :], ()
    pointers = others[1] + (start.to(tl.int64) * STRIDE + depth) + offsets
    inside = row // GROUP * GROUP < others[3] - start
    for i in tl.static_range(TILE.y_parts):
        part = tl.load(pointers + i * TILE.padded_width, inside, other=0)
        parts += (tl.trans(part) if TRANSPOSED else part,)
    return parts


@inline
def block_product(
    x: tl.tuple, rows: tl.tuple, others: tl.tuple, start: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The parts of x times those of a block of y, by group. `rows` is from `prepare_rows`."""
    x_bounds, _, x_parts = rows
    if len(x_parts) > 0:
        result = product(x_parts, load_parts(others, start, 0, True, TILE))
    else:
        result = tl.full((TILE.rows, BLOCK), 0, tl.float32)
        for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1, disable_licm=True):
            parts = split(load_points(x, depth, TILE), x_bounds, TILE.x_parts)
            result += product(parts, load_parts(others, start, depth, True, TILE))
    return halves(result)


@inline
def group_arguments(
    of_parts: tl.tensor, rows: tl.tuple, others: tl.tuple, start: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """From one group of `block_product`: x yᵀ, the terms of x and of y, and the bounds of y."""
    x_bounds, row_terms, _ = rows
    pointers = term_pointers(others[2] + start * TILE.slots, tl.arange(0, GROUP), TILE)
    y_bounds, x_terms, y_terms = tl.load(pointers)[None, :], (), ()
    for i in tl.static_range(len(row_terms)):
        x_terms += (row_terms[i][:, None],)
        y_terms += (tl.load(pointers + (i + 1) * GROUP)[None, :],)
    return of_parts * (x_bounds * PRODUCT_UNIT)[:, None] * y_bounds, x_terms, y_terms, y_bounds


@inline
def write_values(
    x: tl.tuple, others: tl.tuple, k: tl.tensor, out: tl.tuple, TILE: tl.constexpr
) -> None:
    """The function of every pair. `k` is float64."""
    if TILE.double:
        redo_values(x, others, k, out, None, TILE)
    else:
        rows, k32 = prepare_rows(x, k, TILE.x_parts, TILE), k.to(tl.float32)
        marks, block = tl.full((TILE.rows,), 0, tl.int32), tl.full((), 0, tl.int32)
        while condition(block < others[3], disable_licm=True):
            groups = block_product(x, rows, others, block, TILE)
            for i in tl.static_range(2):
                start = block + i * GROUP
                if i == 0 or start < others[3]:
                    xy, x_terms, y_terms, _ = group_arguments(groups[i], rows, others, start, TILE)
                    values = TILE.function.forward(xy, x_terms, y_terms, k32, TILE.function.unit)
                    store_fragment(out, start, values, TILE.pair_vector, TILE)
                    marks = mark_block(marks, values, block)
            block += BLOCK
        marks = tl.where(tl.arange(0, TILE.rows) < x[2], marks, 0)
        if has_marks(marks):
            tl.debug_barrier()
            redo_values(x, others, k, out, marks, TILE)
