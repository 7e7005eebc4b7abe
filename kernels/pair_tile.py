"""The product of a program's tile of rows x with many rows y, on tensor cores.

x is split into float16 parts and stays on the multiprocessor. y was split by `pair_plan.prepare`,
and passes by in blocks of two or four groups. A `PairFunction` takes a group at a time, so 100
columns cost 112.

`x` is a matrix, as `fragments` defines it. `others` is (y, its parts, its terms, the number of its
rows). `TILE` is a `PairTile`.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton.language as tl

from .fragments import GROUP, ROWS, halves, load_filled
from .language import inline, repeated, total
from .split_product import GRID, PRODUCT_UNIT, norm_bound, product_parts, split


@inline
def load_points(points: tl.tuple, depth: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`TILE.depth` coordinates of each point, from `depth` on. The last point fills the tile."""
    return load_filled(points, depth, TILE.depth, TILE.point_vector, TILE)


@inline
def row_terms(x: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The rows' bounds, and their terms. `k` is float64."""
    squares = tl.full((ROWS,), 0, tl.float64)  # since 1 + k‖x‖² cancels near the boundary
    for depth in tl.range(0, TILE.width, TILE.depth, num_stages=1):
        wide = load_points(x, depth, TILE).to(tl.float64)
        squares += total(wide * wide, 1)
    bounds = norm_bound(squares)
    return bounds, TILE.function.terms(squares, k, bounds * (GRID if TILE.x_parts == 3 else 0.0))


@inline
def kept_parts(x: tl.tuple, bounds: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The parts of x, or none if they are not kept from one block to the next."""
    parts = ()
    if TILE.keeps_x:
        parts = split(load_points(x, 0, TILE), bounds, TILE.x_parts)
    return parts


@inline
def term_pointers(terms: tl.tensor, place: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Points to the bounds of these rows of y.

    Each of their terms is another `GROUP` further on.
    """
    return terms + place // GROUP * (GROUP * TILE.slots) + place % GROUP


@inline
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (GROUP - 1)) // GROUP * GROUP


@inline
def load_parts(
    others: tl.tuple,
    start: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The parts of y, `[BLOCK, DEPTH]` or its transpose. The last group fills the block."""
    STRIDE: tl.constexpr = TILE.y_parts * TILE.padded_width
    row = tl.arange(0, BLOCK)[:, None]
    group, parts = tl.minimum(row // GROUP, (others[3] - start - 1) // GROUP), ()
    offsets = (group * GROUP + row % GROUP) * STRIDE + tl.arange(0, DEPTH)[None, :]
    pointers = others[1] + (start.to(tl.int64) * STRIDE + depth) + offsets
    for i in tl.static_range(TILE.y_parts):
        part = tl.load(pointers + i * TILE.padded_width)
        parts += (tl.trans(part) if TRANSPOSED else part,)
    return parts


@inline
def _halves_of_each(blocks: tl.tuple) -> tl.tuple:
    first, second = (), ()
    for i in tl.static_range(len(blocks)):
        left, right = halves(blocks[i])
        first, second = first + (left,), second + (right,)
    return first, second


@inline
def block_product(
    x: tl.tuple,
    bounds: tl.tensor,
    x_parts: tl.tuple,
    others: tl.tuple,
    start: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """For each group of a block of y, the `product_parts` with x."""
    if TILE.keeps_x:
        sums = product_parts(
            x_parts, load_parts(others, start, 0, TILE.block, TILE.depth, True, TILE)
        )
    else:
        sums = repeated(tl.full((ROWS, TILE.block), 0, tl.float32), 2 if TILE.x_parts == 3 else 1)
        # A third part, or sums that are added to others, leave registers for half the depth.
        IS_CROWDED: tl.constexpr = TILE.x_parts == 3 or TILE.width > TILE.depth
        DEPTH: tl.constexpr = TILE.depth // 2 if IS_CROWDED and TILE.depth > GROUP else TILE.depth
        for depth in tl.range(0, TILE.width, DEPTH, num_stages=1, disable_licm=True):
            block = load_filled(x, depth, DEPTH, TILE.point_vector, TILE)
            parts = split(block, bounds, TILE.x_parts)
            more, added = (
                product_parts(
                    parts, load_parts(others, start, depth, TILE.block, DEPTH, True, TILE)
                ),
                (),
            )
            for i in tl.static_range(len(sums)):
                added += (sums[i] + more[i],)
            sums = added
    groups = _halves_of_each(sums)
    if TILE.block == 4 * GROUP:
        groups = _halves_of_each(groups[0]) + _halves_of_each(groups[1])
    return groups


@inline
def group_arguments(
    sums: tl.tuple, rows: tl.tuple, others: tl.tuple, start: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """For one group of `block_product`: the product and the terms that a `PairFunction` takes, and
    the product of the points' bounds. `rows` is from `row_terms`.
    """
    pointers = term_pointers(others[2] + start * TILE.slots, tl.arange(0, GROUP), TILE)
    x_terms, y_terms, xy = (), (), ()
    for i in tl.static_range(len(rows[1])):
        x_terms += (rows[1][i][:, None],)
    for i in tl.static_range(1, TILE.slots):
        y_terms += (tl.load(pointers + i * GROUP)[None, :],)
    x_bounds, y_bounds = rows[0][:, None], tl.load(pointers)[None, :]
    scale = x_bounds * PRODUCT_UNIT * y_bounds
    for i in tl.static_range(len(sums)):
        xy += (sums[i] * scale,)
    return (
        (xy, (x_bounds * TILE.closest, y_bounds * TILE.closest)),
        x_terms,
        y_terms,
        x_bounds * y_bounds,
    )
