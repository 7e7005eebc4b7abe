"""For each row of x, the sum of |d/length - 1| over the rows of y, in a product of spaces.

A program owns a tile's rows and every `parts`-th tile of columns, and writes sums of its own, so
the results are the same on every run. The gradient in y is the same kernel with the roles changed.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.distance import distance, distance_back
from .formulas.radial import load_curvature
from .language import accumulate, inline, store, total
from .launch import blocks, dense, launch, multiprocessors
from .product import WARPS, ProductTile, coordinates_of, factor_products, product_sqdist


@inline
def _add_gradients(
    x: tl.tuple,
    y: tl.tuple,
    k: tl.tensor,
    pairs: tl.tuple,
    sums: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Adds a tile's gradients to the rows' sums.

    `pairs` says which pairs count, and holds their gradient divided by their distance.
    """
    counts, per_distance = pairs
    for factor in range(TILE.factors):
        products, curvature = factor_products(x, y, factor, TILE), load_curvature(k + factor)
        d_length = per_distance * distance(products, curvature, 1)
        d_xx, _, d_difference2, d_k = distance_back(products, curvature, d_length, 1)
        of_self = total(tl.where(counts, 2 * d_xx, 0.0), 1)[None, :, None]
        own = sums + factor * (TILE.width + 1)
        accumulate(own + TILE.width, total(tl.where(counts, d_k, 0.0), 1)[:, None], x[1])
        for start in range(0, TILE.width, TILE.coordinates):
            a, b = coordinates_of(x, factor, start, TILE), coordinates_of(y, factor, start, TILE)
            terms = tl.where(counts[None, :, :], 2 * d_difference2[None, :, :] * (a - b), 0.0)
            coordinate = start + tl.arange(0, TILE.coordinates)[:, None, None]
            mask = x[1][None, :, :] & (coordinate < TILE.width)
            accumulate(
                own[None, :, :] + coordinate, total(terms, 2)[:, :, None] + of_self * a, mask
            )
    tl.debug_barrier()


@triton.jit(do_not_specialize=["rows", "columns", "parts"])
def distortion_kernel(
    x: tl.tensor,
    y: tl.tensor,
    lengths: tl.tensor,
    k: tl.tensor,
    grad: tl.tensor,  # None in forward
    d_lengths: tl.tensor,
    sums: tl.tensor,  # [parts, rows]; in backward [parts, rows, factors, width + 1], with d_k last
    rows: tl.int64,
    columns: tl.int64,
    parts: tl.int64,
    TRANSPOSED: tl.constexpr,  # `lengths` is [columns, rows], and `grad` goes with the columns
    SQUARED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = TILE.factors * TILE.width
    part = tl.program_id(0) % parts
    row = (tl.program_id(0) // parts * TILE.rows + tl.arange(0, TILE.rows))[:, None]
    own = (x + row * SIZE, row < rows)
    errors = tl.full((TILE.rows, TILE.columns), 0, tl.float64)
    first = part * TILE.columns
    while first < columns:
        column = (first + tl.arange(0, TILE.columns))[None, :]
        others = (y + column * SIZE, column < columns)
        pair = column * rows + row if TRANSPOSED else row * columns + column
        live = own[1] & others[1]
        length = tl.load(lengths + pair, live, other=0)
        length = (length if length.dtype == tl.float64 else length.to(tl.float32)).to(tl.float64)
        counts = ~((length <= 0) | (length == float("inf")))
        apart = tl.sqrt(product_sqdist(own, others, k, TILE))
        error = apart / length - 1
        if grad is None:
            errors += tl.where(counts, error * error if SQUARED else tl.abs(error), 0.0)
        else:
            if TRANSPOSED:
                incoming = tl.load(grad + column, others[1], other=0)
            else:
                incoming = tl.load(grad + row, own[1], other=0)
            sign = tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, error))
            d_apart = incoming * (2 * error if SQUARED else sign) / length
            if d_lengths is not None:
                store(d_lengths + pair, tl.where(counts, -d_apart * apart / length, 0.0), live)
            pairs = (counts, tl.where(apart == 0, 0.0, d_apart / apart))
            place = (part * rows + row) * (SIZE + TILE.factors)
            _add_gradients(own, others, k, pairs, sums + place, TILE)
        first += parts * TILE.columns
    if grad is None:
        tl.store(sums + part * rows + row, total(errors, 1)[:, None], own[1])


def forward(x: Tensor, y: Tensor, lengths: Tensor, k: Tensor, squared: bool) -> Tensor:
    return _sums(dense(x), dense(y), dense(lengths), k, squared).to(x.dtype)


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    lengths: Tensor,
    k: Tensor,
    squared: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, None]:
    x, y, lengths, grad = dense(x), dense(y), dense(lengths), dense(grad.double())
    d_lengths = torch.empty_like(lengths) if needs[2] else None
    of_x = _sums(x, y, lengths, k, squared, grad, d_lengths)
    d_y = None
    if needs[1]:
        d_y = _sums(y, x, lengths, k, squared, grad, transposed=True)[..., :-1].contiguous()
    return of_x[..., :-1].contiguous(), d_y, d_lengths, of_x[..., -1].sum(0), None


def _sums(
    x: Tensor,
    y: Tensor,
    lengths: Tensor,
    k: Tensor,
    squared: bool,
    grad: Tensor | None = None,
    d_lengths: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    rows, columns = len(x), len(y)
    tile = ProductTile.plan(x, rows, columns)
    row_tiles = blocks(rows, tile.rows)
    # Few rows are split further by columns, so that the launch still fills the card.
    wanted = blocks(8 * multiprocessors(x.device), max(row_tiles, 1))
    parts = max(1, min(wanted, blocks(columns, tile.columns)))
    each = () if grad is None else (tile.factors, tile.width + 1)
    sums = x.new_zeros(parts, rows, *each, dtype=torch.float64)
    arguments = (x, y, lengths, k, grad, d_lengths, sums, rows, columns, parts)
    launch(distortion_kernel, row_tiles * parts, *arguments, transposed, squared, tile, warps=WARPS)
    return sums.sum(0)
