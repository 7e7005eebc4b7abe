"""Distances in a product of spaces for a tile of pairs, in float64 and from exact differences.

A point is `factors` runs of `width` coordinates. Embeddings are narrow and lie close to the
boundary, so these tiles go coordinate by coordinate and leave the tensor cores alone. Points come
as (pointers, mask), each `[rows, 1]`, `[1, columns]` or `[rows, columns]`.
"""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from .formulas.distance import distance
from .formulas.radial import load_curvature
from .language import inline, total
from .launch import tile_size

WARPS = 4


@dataclass(frozen=True)
class ProductTile:
    factors: int
    width: int
    rows: int
    columns: int
    coordinates: int  # in one load

    @classmethod
    def plan(cls, x: Tensor, rows: int, columns: int) -> "ProductTile":
        """Chooses the tile. On a GPU, a thread has four pairs."""
        _, factors, width = x.shape
        sides = tile_size(32, rows, 64), tile_size(16, columns, 64)
        return cls(factors, width, *sides, tile_size(1, width, 64))


@inline
def coordinates_of(
    points: tl.tuple, factor: tl.tensor, start: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`[coordinates, ...]` from `start` on, with zeros where there is no point or coordinate."""
    pointers, live = points
    coordinate = start + tl.arange(0, TILE.coordinates)[:, None, None]
    mask = live[None, :, :] & (coordinate < TILE.width)
    place = pointers[None, :, :] + (factor * TILE.width + coordinate)
    loaded = tl.load(place, mask, other=0)
    return (loaded if loaded.dtype == tl.float64 else loaded.to(tl.float32)).to(tl.float64)


@inline
def add_products(sums: tl.tuple, a: tl.tensor, b: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Adds the coordinates along an axis to (‖x‖², <x, y>, ‖y‖², ‖x - y‖²)."""
    xx, xy = sums[0] + total(a * a, AXIS), sums[1] + total(a * b, AXIS)
    return xx, xy, sums[2] + total(b * b, AXIS), sums[3] + total((a - b) * (a - b), AXIS)


@inline
def factor_products(x: tl.tuple, y: tl.tuple, factor: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """(‖x‖², <x, y>, ‖y‖², ‖x - y‖²) in one factor."""
    xx, yy = tl.full(x[1].shape, 0, tl.float64), tl.full(y[1].shape, 0, tl.float64)
    sums = xx, xx + yy, yy, xx + yy
    for start in range(0, TILE.width, TILE.coordinates):
        a, b = coordinates_of(x, factor, start, TILE), coordinates_of(y, factor, start, TILE)
        sums = add_products(sums, a, b, 0)
    return sums


@inline
def product_sqdist(x: tl.tuple, y: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    sqdist = tl.full(x[1].shape, 0, tl.float64) + tl.full(y[1].shape, 0, tl.float64)
    for factor in range(TILE.factors):
        length = distance(factor_products(x, y, factor, TILE), load_curvature(k + factor), 1)
        sqdist += length * length
    return sqdist
