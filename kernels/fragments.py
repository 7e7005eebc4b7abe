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

from .language import inline, store

GROUP = tl.constexpr(16)  # columns that change places among themselves


@inline
def place_of(column: tl.tensor) -> tl.tensor:
    """Where a fragment has this column of memory."""
    return (column & -15) | (column >> 1 & 6) | (column << 2 & 8)


@inline
def halves(block: tl.tensor) -> tl.tuple:
    """The left and the right half of the columns."""
    by_half = tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
    return tl.split(tl.permute(by_half, (0, 2, 1)))


@inline
def _owners(COLUMNS: tl.constexpr, VECTOR: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The row and first column of each vector, listed so that thread t gets its own.

    Triton deals out a list to the threads in turn. A warp has 16 rows, and a thread two of them.
    """
    THREADS: tl.constexpr = 2 * TILE.rows
    PIECES: tl.constexpr = 4 // VECTOR
    index = tl.arange(0, TILE.rows * COLUMNS // VECTOR)[:, None]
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
    row, column = _owners(COLUMNS, VECTOR, TILE)
    vectors = pointer + start + row.to(TILE.offset_dtype) * stride + column
    return vectors + tl.arange(0, VECTOR)[None, :], (row < rows) & (column < columns - start)


@inline
def _as_block(vectors: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """From the list of `_owners` to `[rows, COLUMNS]`. It only renames a thread's registers."""
    VECTOR: tl.constexpr = vectors.shape[1]
    by_thread = tl.reshape(vectors, (COLUMNS // 8, 4 // VECTOR, 2 * TILE.rows, VECTOR))
    by_thread = tl.permute(by_thread, (0, 2, 1, 3))
    # group of columns, first or second row, warp, lane // 4, lane % 4, pair, element of the pair
    axes = tl.reshape(by_thread, (COLUMNS // GROUP, 2, TILE.rows // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(axes, (2, 1, 3, 0, 5, 4, 6)), (TILE.rows, COLUMNS))


@inline
def _as_vectors(block: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The inverse of `_as_block`."""
    ROWS: tl.constexpr = block.shape[0]
    COLUMNS: tl.constexpr = block.shape[1]
    axes = tl.reshape(block, (ROWS // 16, 2, 8, COLUMNS // GROUP, 2, 4, 2))
    axes = tl.permute(axes, (3, 1, 0, 2, 5, 4, 6))
    by_thread = tl.reshape(axes, (COLUMNS // 8, 2 * ROWS, 4 // VECTOR, VECTOR))
    return tl.reshape(tl.permute(by_thread, (0, 2, 1, 3)), (ROWS * COLUMNS // VECTOR, VECTOR))


@inline
def load_fragment(
    matrix: tl.tuple,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`[TILE.rows, COLUMNS]` in float32, from column `start`."""
    pointers, inside = _addresses(matrix, start, COLUMNS, VECTOR, TILE)
    return _as_block(tl.load(pointers, inside, other=0).to(tl.float32), COLUMNS, TILE)


@inline
def store_fragment(
    matrix: tl.tuple, start: tl.tensor, block: tl.tensor, VECTOR: tl.constexpr, TILE: tl.constexpr
) -> None:
    pointers, inside = _addresses(matrix, start, block.shape[1], VECTOR, TILE)
    store(pointers, _as_vectors(block, VECTOR), inside)


@inline
def scratch_offsets(row: tl.tensor, column: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A program's own `[TILE.rows, K]` is kept as `[K / GROUP, TILE.rows, GROUP]`.

    Its fragments are then contiguous and all their offsets are constants.
    """
    return column // GROUP * (GROUP * TILE.rows) + row * GROUP + column % GROUP


@inline
def _in_scratch(
    scratch: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    row, column = _owners(COLUMNS, 4, TILE)
    offsets = scratch_offsets(row, column, TILE) // 4 * 4  # Triton 3.6 has to be told so
    return scratch + start * TILE.rows + offsets + tl.arange(0, 4)[None, :]


@inline
def load_scratch(
    scratch: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Groups that begin at or past `columns` are read as 0."""
    inside = _owners(COLUMNS, 4, TILE)[1] // GROUP * GROUP < columns - start
    vectors = tl.load(_in_scratch(scratch, start, COLUMNS, TILE), inside, other=0)
    return _as_block(vectors, COLUMNS, TILE)


@inline
def store_scratch(
    scratch: tl.tensor, start: tl.tensor, block: tl.tensor, TILE: tl.constexpr
) -> None:
    tl.store(_in_scratch(scratch, start, block.shape[1], TILE), _as_vectors(block, 4))


@inline
def load_scratch_transposed(
    scratch: tl.tensor, start: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The transpose of the square block at column `start`, in plain order along both axes."""
    column, row = _owners(TILE.rows, 1, TILE)
    pointers = scratch + start * TILE.rows + scratch_offsets(place_of(row), column, TILE)
    return _as_block(tl.load(pointers, column < columns - start, other=0), TILE.rows, TILE)
