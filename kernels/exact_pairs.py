"""The pairs that a float32 tile has marked with NaN, done again from x - y in float64.

The tile also keeps `marks`: for each row, a bit for each `BLOCK` of columns that has such a pair.
Only those blocks are read again. (After 32 blocks the bits repeat, which costs some reads and no
arithmetic.) For float64 input `marks` is None, and every pair is done here.
"""

import triton.language as tl

from .fragments import scratch_offsets
from .language import accumulate, condition, inline, store, total

BLOCK = tl.constexpr(32)
_OR = tl.standard._or_combine


@inline
def _bit(start: tl.tensor) -> tl.tensor:
    return 1 << (start // BLOCK % 32)


@inline
def mark_block(marks: tl.tensor, block: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Notes which rows have a NaN in the block at column `start`."""
    sums = total(block, 1)
    return marks | tl.where(sums != sums, _bit(start), 0)


@inline
def has_marks(marks: tl.tensor) -> tl.tensor:
    return _any(marks != 0)


@inline
def _marks_of_rows(marks: tl.tensor, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The bits of the `TILE.exact_rows` rows from `first`, together."""
    if marks is None:
        bits = tl.full((), -1, tl.int32)
    else:
        chosen = tl.arange(0, TILE.rows) // TILE.exact_rows == first // TILE.exact_rows
        bits = tl.reduce(tl.where(chosen, marks, 0), 0, _OR)
    return bits


@inline
def _pairs(first: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The rows and columns of a patch of pairs, as a list with one pair for each thread."""
    pair = tl.arange(0, TILE.exact_rows * TILE.exact_columns)
    return first + pair // TILE.exact_columns, start + pair % TILE.exact_columns


@inline
def _entries(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    pointer, stride, rows, columns = matrix
    return pointer + row.to(tl.int64) * stride + column, (row < rows) & (column < columns)


@inline
def _marked(pointers: tl.tensor, inside: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if not TILE.double:
        entry = tl.load(pointers, inside, other=0).to(tl.float32)
        inside &= entry != entry
    return inside


@inline
def _any(mask: tl.tensor) -> tl.tensor:
    return total(mask.to(tl.int32), 0) > 0


@inline
def _coordinates(
    points: tl.tensor, row: tl.tensor, wanted: tl.tensor, depth: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Pointers and mask for `TILE.exact_depth` coordinates of these rows."""
    element = depth + tl.arange(0, TILE.exact_depth)[None, :]
    pointers = points + row[:, None].to(tl.int64) * TILE.width + element
    return pointers, wanted[:, None] & (element < TILE.width)


@inline
def _load_pairs(patch: tl.tuple, depth: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """`patch` is (x, y, rows, columns, which of these pairs are marked)."""
    x, y, row, column, marked = patch
    x_pointers, mask = _coordinates(x, row, marked, depth, TILE)
    y_pointers, _ = _coordinates(y, column, marked, depth, TILE)
    a, b = tl.load(x_pointers, mask, other=0), tl.load(y_pointers, mask, other=0)
    return a.to(tl.float64), b.to(tl.float64)


@inline
def _products(patch: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    zero = tl.full(patch[2].shape, 0, tl.float64)
    xx, xy, yy, difference2 = zero, zero, zero, zero
    depth = tl.full((), 0, tl.int32)
    while condition(depth < TILE.width, disable_licm=True):
        a, b = _load_pairs(patch, depth, TILE)
        xx += total(a * a, 1)
        xy += total(a * b, 1)
        yy += total(b * b, 1)
        difference2 += total((a - b) * (a - b), 1)
        depth += TILE.exact_depth
    return xx, xy, yy, difference2


@inline
def redo_values(
    x: tl.tuple, others: tl.tuple, k: tl.tensor, out: tl.tuple, marks: tl.tensor, TILE: tl.constexpr
) -> None:
    """Replaces each NaN in `out` by its pair's value."""
    first = tl.full((), 0, tl.int32)
    while condition(first < x[2], disable_licm=True):
        bits, start = _marks_of_rows(marks, first, TILE), tl.full((), 0, tl.int32)
        while condition((start < others[3]) & (bits != 0), disable_licm=True):
            if bits & _bit(start) != 0:
                row, column = _pairs(first, start, TILE)
                pointers, inside = _entries(out, row, column)
                marked = _marked(pointers, inside, TILE)
                if _any(marked):
                    products = _products((x[0], others[0], row, column, marked), TILE)
                    values = TILE.function.exact_forward(products, k, TILE.function.unit)
                    store(pointers, values, marked)
            start += TILE.exact_columns
        first += TILE.exact_rows


@inline
def redo_gradients(
    x: tl.tuple,
    others: tl.tuple,
    k: tl.tensor,
    grad: tl.tuple,
    d_xy: tl.tensor,
    marks: tl.tensor,
    d_x: tl.tensor,
    d_y: tl.tensor,
    d_k: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """For the pairs with NaN in `d_xy`: puts 0 there, sets `d_x`, and adds to `d_y` and `d_k`."""
    count, columns = x[2], others[3]
    _clear(d_x, count * TILE.width, TILE)
    first = tl.full((), 0, tl.int32)
    while condition(first < count, disable_licm=True):
        bits, start = _marks_of_rows(marks, first, TILE), tl.full((), 0, tl.int32)
        while condition((start < columns) & (bits != 0), disable_licm=True):
            if bits & _bit(start) != 0:
                row, column = _pairs(first, start, TILE)
                d_values, inside = _entries(grad, row, column)
                pointers = d_xy + scratch_offsets(row, column, TILE)
                marked = _marked(pointers, inside, TILE)
                if _any(marked):
                    if not TILE.double:
                        tl.store(pointers, 0.0, marked)
                    patch = (x[0], others[0], row, column, marked)
                    d = TILE.function.exact_adjoint(
                        _products(patch, TILE),
                        k,
                        tl.load(d_values, marked, other=0).to(tl.float64),
                        TILE.function.unit,
                    )
                    if TILE.needs_k:
                        accumulate(d_k, total(tl.where(marked, d[3], 0.0), 0), count > 0)
                    _add_gradients(patch, d, (d_x, first, count), (d_y, start, columns), TILE)
            start += TILE.exact_columns
        first += TILE.exact_rows


@inline
def _clear(numbers: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    STEP: tl.constexpr = TILE.exact_rows * TILE.exact_columns
    start = tl.full((), 0, tl.int32)
    while condition(start < count, disable_licm=True):
        index = start + tl.arange(0, STEP)
        tl.store(numbers + index, 0.0, index < count)
        start += STEP


@inline
def _add_sums(
    terms: tl.tensor, AXIS: tl.constexpr, target: tl.tuple, depth: tl.tensor, TILE: tl.constexpr
) -> None:
    """Sums a patch's terms over an axis, into `target` = (gradient, first row, number of rows)."""
    gradient, first, count = target
    sums = total(tl.reshape(terms, (TILE.exact_rows, TILE.exact_columns, TILE.exact_depth)), AXIS)
    row = first + tl.arange(0, sums.shape[0])
    pointers, inside = _coordinates(gradient, row, row < count, depth, TILE)
    accumulate(pointers, sums, inside)


@inline
def _add_gradients(
    patch: tl.tuple, d: tl.tuple, d_x: tl.tuple, d_y: tl.tuple, TILE: tl.constexpr
) -> None:
    """From the result of the exact adjoint."""
    marked = patch[4]
    of_x, of_y = tl.where(marked, 2 * d[0], 0.0)[:, None], tl.where(marked, 2 * d[1], 0.0)[:, None]
    of_difference = tl.where(marked, 2 * d[2], 0.0)[:, None]
    tl.debug_barrier()
    depth = tl.full((), 0, tl.int32)
    while condition(depth < TILE.width, disable_licm=True):
        a, b = _load_pairs(patch, depth, TILE)
        _add_sums(of_x * a + of_difference * (a - b), 1, d_x, depth, TILE)
        if TILE.needs_y:
            _add_sums(of_y * b - of_difference * (a - b), 0, d_y, depth, TILE)
        depth += TILE.exact_depth
