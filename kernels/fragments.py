"""Blocks of a matrix, loaded and stored in the order in which tensor cores hold them.

Of every 16 columns of a block, an NVIDIA thread holds those at the places 2q, 2q + 1, 2q + 8 and
2q + 9, where q is its lane mod 4. A *fragment* puts the columns 4q to 4q + 3 of memory at these
places. A thread then moves its own elements, four at a time, and a block goes between memory and
the tensor cores with no shared memory and no barrier. The order of the columns makes no difference
to a product whose two factors agree on it. On other hardware the results are the same, and the
compiler moves the elements to where it needs them.

A `matrix` is (pointer, row stride, rows, columns). What lies outside it is read as 0 and not
written. `VECTOR`, which is 1, 2 or 4, divides its row stride and its number of columns.
"""

import triton.language as tl

from .language import inline, store, total

ROWS = tl.constexpr(64)  # of a tile: what one warp group multiplies at a time
GROUP = tl.constexpr(16)  # columns that change places among themselves


@inline
def place_of(column: tl.tensor) -> tl.tensor:
    """Where a fragment has this column of memory."""
    return (column & -15) | (column >> 1 & 6) | (column << 2 & 8)


@inline
def column_of(place: tl.tensor) -> tl.tensor:
    """The inverse of `place_of`."""
    return (place & -15) | (place << 1 & 12) | (place >> 2 & 2)


@inline
def by_thread(group: tl.tensor) -> tl.tensor:
    """A group as `[ROWS, 2, 4, 2]`, whose third axis counts the threads of a row."""
    return tl.reshape(group, (ROWS, 2, 4, 2))


@inline
def thread_sums(group: tl.tensor) -> tl.tensor:
    """Sums a group's rows as far as each of their four threads can alone."""
    return total(total(by_thread(group), 3), 1)


@inline
def halves(block: tl.tensor) -> tl.tuple:
    """The left and the right half of the columns."""
    by_half = tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
    return tl.split(tl.permute(by_half, (0, 2, 1)))


@inline
def _owners(COLUMNS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """The row and first column of each vector, listed so that thread t gets its own.

    Triton deals out a list to the threads in turn. A warp has 16 rows, and a thread two of them.
    """
    THREADS: tl.constexpr = 2 * ROWS
    PIECES: tl.constexpr = 4 // VECTOR
    index = tl.arange(0, ROWS * COLUMNS // VECTOR)[:, None]
    thread, turn = index % THREADS, index // THREADS
    row = thread // 32 * 16 + thread // 4 % 8 + turn // PIECES % 2 * 8
    return row, thread % 4 * 4 + (turn // PIECES // 2 * GROUP + turn % PIECES * VECTOR)


@inline
def _addresses(
    matrix: tl.tuple,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    pointer, stride, rows, columns = matrix
    row, column = _owners(COLUMNS, VECTOR)
    vectors = pointer + start + row.to(TILE.offset_dtype) * stride + column
    return vectors + tl.arange(0, VECTOR)[None, :], (row < rows) & (column < columns - start)


@inline
def _as_block(vectors: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Reshapes the list of `_owners` to `[rows, COLUMNS]`. It only renames a thread's registers."""
    VECTOR: tl.constexpr = vectors.shape[1]
    owned = tl.reshape(vectors, (COLUMNS // 8, 4 // VECTOR, 2 * ROWS, VECTOR))
    owned = tl.permute(owned, (0, 2, 1, 3))
    # group of columns, first or second row, warp, lane // 4, lane % 4, pair, element of the pair
    axes = tl.reshape(owned, (COLUMNS // GROUP, 2, ROWS // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(axes, (2, 1, 3, 0, 5, 4, 6)), (ROWS, COLUMNS))


@inline
def _as_vectors(block: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The inverse of `_as_block`."""
    COLUMNS: tl.constexpr = block.shape[1]
    axes = tl.reshape(block, (ROWS // 16, 2, 8, COLUMNS // GROUP, 2, 4, 2))
    axes = tl.permute(axes, (3, 1, 0, 2, 5, 4, 6))
    owned = tl.reshape(axes, (COLUMNS // 8, 2 * ROWS, 4 // VECTOR, VECTOR))
    return tl.reshape(tl.permute(owned, (0, 2, 1, 3)), (ROWS * COLUMNS // VECTOR, VECTOR))


@inline
def load_fragment(
    matrix: tl.tuple,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Loads `[ROWS, COLUMNS]` of a matrix as a fragment in float32, from column `start` on."""
    pointers, inside = _addresses(matrix, start, COLUMNS, VECTOR, TILE)
    return _as_block(tl.load(pointers, inside, other=0).to(tl.float32), COLUMNS)


@inline
def load_filled(
    matrix: tl.tuple,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """As `load_fragment`, for a matrix of `TILE.width` columns.

    The last row takes the place of those that are missing.

    A load with no mask needs no registers cleared before it.
    """
    row, column = _owners(COLUMNS, VECTOR)
    vectors = matrix[0] + start + tl.minimum(row, matrix[2] - 1).to(TILE.offset_dtype) * matrix[1]
    pointers = vectors + column + tl.arange(0, VECTOR)[None, :]
    if TILE.width % COLUMNS == 0:
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, column < TILE.width - start, other=0)
    return _as_block(loaded.to(tl.float32), COLUMNS)


@inline
def store_fragment(
    matrix: tl.tuple, start: tl.tensor, block: tl.tensor, VECTOR: tl.constexpr, TILE: tl.constexpr
) -> None:
    pointers, inside = _addresses(matrix, start, block.shape[1], VECTOR, TILE)
    store(pointers, _as_vectors(block, VECTOR), inside)


@inline
def _scratch_offsets(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A program's own `[ROWS, K]` is kept as `[K / GROUP, ROWS, GROUP]`.

    Its fragments are then contiguous and all their offsets are constants.
    """
    return column // GROUP * (GROUP * ROWS) + row * GROUP + column % GROUP


@inline
def _in_scratch(scratch: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    row, column = _owners(COLUMNS, 4)
    offsets = _scratch_offsets(row, column) // 4 * 4  # Triton 3.6 has to be told so
    return scratch + start * ROWS + offsets + tl.arange(0, 4)[None, :]


@inline
def load_scratch(
    scratch: tl.tensor, start: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Loads a fragment of the scratch. Groups that begin at or past `columns` are read as 0."""
    inside = _owners(COLUMNS, 4)[1] // GROUP * GROUP < columns - start
    vectors = tl.load(_in_scratch(scratch, start, COLUMNS), inside, other=0)
    return _as_block(vectors, COLUMNS)


@inline
def store_scratch(scratch: tl.tensor, start: tl.tensor, block: tl.tensor) -> None:
    tl.store(_in_scratch(scratch, start, block.shape[1]), _as_vectors(block, 4))


@inline
def load_scratch_transposed(scratch: tl.tensor, start: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The transpose of the square block at column `start`, in plain order along both axes."""
    column, row = _owners(ROWS, 1)
    pointers = scratch + start * ROWS + _scratch_offsets(place_of(row), column)
    return _as_block(tl.load(pointers, column < columns - start, other=0), ROWS)
