"""The pairs that a tile has marked, taken one at a time from the points themselves.

`marks [ROWS, 4]` has a bit for each pair of a *span* of columns. Each of a row's four threads sets
the bits of the pairs that it holds. The marks are then dealt out to 128 *lines* of 64 pairs: by
row, a line is half a row; by column, it is a column. In a *round* each line takes its next marked
pair, so a thread works on a pair of its own and adds only to its own line's sums. The cost follows
the line with the most marks, and not their spread over the tile.

A line has `TILE.line_slots` *slots*, which each take a pair in a round. On a GPU that is one.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc"

import triton.language as tl

from .formulas.radial import load_curvature
from .fragments import GROUP, ROWS, column_of, thread_sums
from .language import condition, inline, largest, repeated, total
from .product import add_products

SPAN = tl.constexpr(128)
LINES = tl.constexpr(128)


@inline
def mark_group(marks: tl.tensor, marked: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Adds a group's marks. Column 16g + 4q + j of a span is bit 4g + j of the word of thread q."""
    bits = 1 << column_of(tl.arange(0, GROUP)) % 4
    return marks | thread_sums(tl.where(marked, bits[None, :], 0)) << (start & SPAN - 1) // 4


@inline
def all_marks(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Marks every pair of a span's first rows and columns."""
    columns = tl.minimum(columns, SPAN)
    in_last_group = tl.minimum(tl.maximum(columns % GROUP - 4 * tl.arange(0, 4), 0), 4)
    bits = (tl.full((), 1, tl.int64) << columns // GROUP * 4 + in_last_group) - 1
    return tl.where(tl.arange(0, ROWS)[:, None] < rows, bits.to(tl.int32)[None, :], 0)


@inline
def has_any(bits: tl.tensor) -> tl.tensor:
    """Whether any word of the list has a bit set.

    In Triton 3.6 a sum across warps holds a register throughout the loops around it, so the warps'
    sums are gathered instead.
    """
    of_warps = total(tl.reshape((bits != 0).to(tl.int32), (4, bits.shape[0] // 4)), 1)
    return total(tl.gather(of_warps, tl.arange(0, 32) % 4, 0), 0) > 0


@inline
def slot_lines(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, LINES * TILE.line_slots) // TILE.line_slots


@inline
def _for_slots(low: tl.tensor, high: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From the two words of each slot's line, the bits that are the slot's to take."""
    bits = high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF
    if TILE.line_slots > 1:
        bits &= tl.full((), 1, tl.int64) << tl.arange(0, LINES * TILE.line_slots) % TILE.line_slots
    return bits


@inline
def marks_by_row(marks: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    words, line = tl.reshape(marks, (4 * ROWS,)), slot_lines(TILE)
    return _for_slots(tl.gather(words, 2 * line, 0), tl.gather(words, 2 * line + 1, 0), TILE)


@inline
def marks_by_column(marks: tl.tensor, scratch: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Deals out the marks with columns as lines.

    They are transposed through `scratch [4, ROWS]`.
    """
    tl.store(scratch + tl.arange(0, ROWS)[:, None] + ROWS * tl.arange(0, 4)[None, :], marks)
    tl.debug_barrier()
    STEP: tl.constexpr = 4 if TILE.line_slots == 1 else 32
    column, words = slot_lines(TILE)[:, None], ()
    for half in tl.static_range(2):
        word = tl.full((LINES * TILE.line_slots,), 0, tl.int32)
        for first in range(0, 32, STEP):
            row = first + tl.arange(0, STEP)[None, :]
            of_rows = tl.load(scratch + column // 4 % 4 * ROWS + 32 * half + row)
            word += total((of_rows >> column // GROUP * 4 + column % 4 & 1) << row, 1)
        words += (word,)
    return _for_slots(words[0], words[1], TILE)


@inline
def pairs_of(
    bit: tl.tensor, by_column: tl.tensor, start: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The row and the column of each slot's one `bit`, and whether it has one."""
    # A power of two holds its logarithm in the exponent of a float.
    place = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127 & 63
    line = slot_lines(TILE)
    in_row = (place & 28) * 4 + line % 2 * 8 + place // 32 * 4 + place % 4
    row = tl.where(by_column, place, line // 2)
    return row, start + tl.where(by_column, line, in_row), bit != 0


@inline
def by_line(of_slots: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.reshape(of_slots, (LINES, TILE.line_slots))


@inline
def by_row(of_slots: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Groups the slots' values by row, where the lines are halves of rows."""
    return tl.reshape(of_slots, (ROWS, 2 * TILE.line_slots))


@inline
def line_columns(pairs: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Returns each line's column, where the lines are columns."""
    return largest(by_line(pairs[1], TILE), 1)


@inline
def next_depth(depth: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Advances to a pair's next coordinates.

    Without a barrier now and then the assembler would start all the loads, and spill.
    """
    depth += TILE.pair_depth
    if TILE.width > 16 and depth % 16 == 0:
        tl.debug_barrier()
    return depth


@inline
def load_pairs(points: tl.tuple, depth: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """`TILE.pair_depth` coordinates of two points for each slot, in float32 or float64.

    `points` is (pointers to the first points, pointers to the second, which slots have a pair).
    """
    element = depth + tl.arange(0, TILE.pair_depth)[None, :]
    mask, loaded = points[2][:, None], ()
    if TILE.width % TILE.pair_depth != 0:
        mask &= element < TILE.width
    for i in tl.static_range(2):
        one = tl.load(points[i][:, None] + element, mask, other=0)
        loaded += (one if one.dtype == tl.float64 else one.to(tl.float32),)
    return loaded


@inline
def close_sums(points: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """‖x - y‖² and ‖x‖² - ‖y‖² in float32, and whether x = y, since a square may underflow."""
    zero = tl.full((points[2].shape[0], TILE.pair_depth), 0, tl.float32)
    difference2, square_gap, farthest = zero, zero, zero
    depth = tl.full((), 0, tl.int32)
    while condition(depth < TILE.width, disable_licm=True):
        a, b = load_pairs(points, depth, TILE)
        difference2 += (a - b) * (a - b)
        square_gap += (a - b) * (a + b)
        farthest = tl.maximum(farthest, tl.abs(a - b))
        depth = next_depth(depth, TILE)
    return total(difference2, 1), total(square_gap, 1), total(farthest, 1) == 0


@inline
def exact_products(points: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """‖x‖², <x, y>, ‖y‖² and ‖x - y‖² in float64."""
    sums = repeated(tl.full(points[2].shape, 0, tl.float64), 4)
    depth = tl.full((), 0, tl.int32)
    while condition(depth < TILE.width, disable_licm=True):
        a, b = load_pairs(points, depth, TILE)
        sums = add_products(sums, a.to(tl.float64), b.to(tl.float64), 1)
        depth += TILE.pair_depth
    return sums


@inline
def scaled_products(points: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """For a function with `scales`: the products, which end with ‖a x - b y‖², and the scales."""
    xx, xy, yy, _ = exact_products(points, TILE)
    scales, difference2 = TILE.function.scales(yy, k), tl.full(yy.shape, 0, tl.float64)
    depth = tl.full((), 0, tl.int32)
    while condition(depth < TILE.width, disable_licm=True):
        x, y = load_pairs(points, depth, TILE)
        difference = scales[0][:, None] * x.to(tl.float64) - scales[1][:, None] * y.to(tl.float64)
        difference2 += total(difference * difference, 1)
        depth += TILE.pair_depth
    return (xx, xy, yy, difference2) + scales


@inline
def squares_of_factors(points: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """In a product of spaces: the sum of the squared values of the factors. `k` is a pointer."""
    sqdist = tl.full(points[2].shape, 0, tl.float64)
    for factor in range(TILE.factors):
        at = factor * TILE.width
        products = exact_products((points[0] + at, points[1] + at, points[2]), TILE)
        value = TILE.function.exact_forward(
            products, load_curvature(k + factor), TILE.function.unit
        )
        sqdist += value * value
    return sqdist
