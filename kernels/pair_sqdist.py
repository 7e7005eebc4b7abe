"""d² or d/sin_k(d) between named rows, in float64. A bad index gives NaN and reads nothing.

Backward finds three numbers for each pair, sorts the pairs' ends by row and sums each row's
segment, so the gradient is the same on every run.
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.distance import distance, distance_back
from .formulas.homogeneous import arc_ratio
from .formulas.radial import load_curvature
from .formulas.skeleton import RowShape
from .language import is_index, or_nan, store
from .launch import blocks, dense, launch
from .row_kernel import distance_unit
from .row_tile import GATHER_WARPS, RowTile, inner_products
from .segments import segment_sums


@triton.jit(do_not_specialize=["rows", "count"])
def pair_kernel(
    x: tl.tensor,
    pairs: tl.tensor,
    k: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    terms: tl.tensor,  # backward: [4, count], the factors of x[u], x[v] and x[u] - x[v], and d_k
    rows: tl.int64,
    count: tl.int64,
    RATIO: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    live = pair < count
    u, v = tl.load(pairs + pair, live, other=-1), tl.load(pairs + count + pair, live, other=-1)
    valid = is_index(u, rows) & is_index(v, rows)
    products = inner_products((x + u * TILE.width, x + v * TILE.width), valid, (), SHAPE, TILE)
    curvature = load_curvature(k)
    length = or_nan(valid, distance(products, curvature, SHAPE.unit))
    if RATIO:
        value, by_length, by_k = arc_ratio(length, curvature)
    else:
        value, by_length, by_k = length * length, 2 * length, 0
    if terms is None:
        store(result + pair, value, live)
    else:
        grad = tl.load(result + pair, live, other=0).to(tl.float64)
        d = distance_back(products, curvature, grad * by_length, SHAPE.unit)
        for i in tl.static_range(4):
            term = 2 * d[i] if i < 3 else d[i] + grad * by_k
            tl.store(terms + count.to(tl.int64) * i + pair, term, live)


def forward(x: Tensor, pairs: Tensor, k: Tensor | None, ratio: bool = False) -> Tensor:
    out = x.new_empty(pairs.shape[1])
    _launch(dense(x), pairs, k, out, None, ratio)
    return out


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    pairs: Tensor,
    k: Tensor | None,
    ratio: bool = False,
) -> tuple[Tensor | None, None, Tensor]:
    x, rows = dense(x), x.shape[0]
    terms = x.new_empty(4, pairs.shape[1], dtype=torch.float64)
    _launch(x, pairs, k, dense(grad), terms, ratio)
    d_x = None
    if needs[0]:
        # A bad end sorts past the last row. As a neighbour it gives NaN.
        valid = (pairs >= 0) & (pairs < rows)
        index_dtype = torch.int32 if rows < 2**31 - 1 else torch.int64  # which sorts twice as fast
        ends, order = pairs.where(valid, rows).to(index_dtype).flatten().sort(stable=True)
        offsets = torch.searchsorted(
            ends, torch.arange(rows + 1, device=x.device, dtype=index_dtype)
        )
        neighbors = pairs.flip(0).flatten()[order]
        d_x = segment_sums(
            x, offsets, neighbors, terms[2].repeat(2)[order], terms[:2].flatten()[order]
        )
    return d_x, None, terms[3].sum(0, keepdim=True)


ratio_forward, ratio_backward = partial(forward, ratio=True), partial(backward, ratio=True)


def _launch(
    x: Tensor, pairs: Tensor, k: Tensor | None, result: Tensor, terms: Tensor | None, ratio: bool
) -> None:
    count = pairs.shape[1]
    shape = RowShape(outputs=0, after_x=1, y_sign=-1, unit=distance_unit(k))
    tile = RowTile.for_gathers(shape, x, count, double=True)
    arguments = (x, dense(pairs), k, result, terms, x.shape[0], count, ratio, shape, tile)
    launch(pair_kernel, blocks(count, tile.rows), *arguments, warps=GATHER_WARPS)
