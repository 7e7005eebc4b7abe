"""For each pair of a query and a target, 1 + the number of points that lie closer to the query.

A program owns a tile of pairs. It counts over all points, and then takes away each query's
exclusions. A pair with a bad index, or whose query has bad offsets or exclusions, gets NaN.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .formulas.radial import conformal, load_curvature
from .language import inline, is_index, or_nan, store, total
from .launch import blocks, dense, launch
from .product import WARPS, ProductTile, factor_products, product_sqdist


@inline
def _key(x: tl.tuple, y: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """In the order of the distances from x. One ball or flat space needs no logarithm for that."""
    curvature = load_curvature(k)
    if (curvature <= 0) & (TILE.factors == 1):
        _, _, yy, difference2 = factor_products(x, y, 0, TILE)
        key = difference2 * conformal(curvature * yy)[0]
    else:
        key = product_sqdist(x, y, k, TILE)
    return key


@triton.jit(do_not_specialize=["rows", "columns", "count", "edges"])
def ranks_kernel(
    x: tl.tensor,
    y: tl.tensor,
    queries: tl.tensor,
    targets: tl.tensor,
    offsets: tl.tensor,
    excluded: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    count: tl.int64,
    edges: tl.int64,
    TILE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = TILE.factors * TILE.width
    pair = (tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows))[:, None]
    query = tl.load(queries + pair, pair < count, other=-1)
    target = tl.load(targets + pair, pair < count, other=-1)
    valid = is_index(query, rows) & is_index(target, columns)
    own = (x + query * SIZE, valid)
    threshold = _key(own, (y + target * SIZE, valid), k, TILE)
    across = tl.arange(0, TILE.columns)[None, :].to(tl.int64)

    # The counts are floating, so that a bad exclusion can make them NaN.
    closer = tl.full((TILE.rows, TILE.columns), 0, tl.float64)
    done = tl.full((), 0, tl.int64)
    while done < columns:
        column = done + across
        key = _key(own, (y + column * SIZE, column < columns), k, TILE)
        closer += tl.where((key < threshold) & (column < columns) & (column != target), 1.0, 0.0)
        done += TILE.columns

    first = tl.load(offsets + query, valid, other=0)
    end = tl.load(offsets + query + 1, valid, other=0)
    valid = valid & (first >= 0) & (first <= end) & (end <= edges)
    listed = tl.where(valid, end - first, 0)
    most = tl.max(tl.max(listed, 1), 0)
    done = tl.full((), 0, tl.int64)
    while done < most:
        live = done + across < listed
        point = tl.load(excluded + first + done + across, live, other=-1)
        found = is_index(point, columns)
        before = tl.load(excluded + first + done + across - 1, live & (done + across > 0), other=-1)
        key = _key(own, (y + point * SIZE, found), k, TILE)
        subtracted = found & (point != before) & (point != target)
        closer -= tl.where((key < threshold) & subtracted, 1.0, 0.0)
        closer = or_nan(found | ~live, closer)
        done += TILE.columns

    rank = or_nan(valid & (threshold == threshold), 1 + total(closer, 1)[:, None])
    store(out + pair, rank, pair < count)


def forward(
    x: Tensor,
    y: Tensor,
    queries: Tensor,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
    k: Tensor,
) -> Tensor:
    count = len(queries)
    out, tile = x.new_empty(count), ProductTile.plan(x, count, len(y))
    operands = map(dense, (x, y, queries, targets, offsets, excluded, k))
    sizes = len(x), len(y), count, len(excluded)
    launch(ranks_kernel, blocks(count, tile.rows), *operands, out, *sizes, tile, warps=WARPS)
    return out


def backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
    return [x.new_zeros(x.shape) if need else None for x, need in zip(args, needs, strict=True)]
