"""Squared distances between named rows, or the two factors of `logmap`, in float64.

Backward finds three numbers for each pair, sorts the pairs' ends by row and sums each row's
segment, so the gradient is the same on every run. A bad index gives NaN and reads nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.distance import distance, distance_back
from .formulas.radial import load_curvature
from .formulas.skeleton import RowShape, backward_coefficients, forward_coefficients
from .formulas.stereographic import logmap
from .language import inline, is_index, or_nan, static_global, store
from .launch import blocks, dense, launch
from .row_kernel import distance_unit
from .row_tile import GATHER_WARPS, RowTile, inner_products
from .segments import segment_sums

_LOGMAP_SHAPE = RowShape(after_x=1, y_sign=-1, dual=True)
_LOGMAP_FORWARD = static_global(_LOGMAP_SHAPE)
_LOGMAP_BACKWARD = static_global(replace(_LOGMAP_SHAPE, backward=True))


@inline
def _logmap_back(
    LOGMAP: tl.constexpr, products: tl.tuple, k: tl.tensor, of_u: tl.tensor, of_v: tl.tensor
) -> tl.tuple:
    """The adjoint of `logmap`'s two factors, with the results of `distance_back`.

    The factors' gradients stand for the incoming vector's products.
    """
    dots = products
    dots += (of_u, of_v, of_u - of_v)
    d, d_params = backward_coefficients(LOGMAP, dots, (k,), None, _LOGMAP_BACKWARD)
    return (d[0][0] + d[0][1]) / 2, (d[1][0] + d[1][1]) / 2, (d[0][2] - d[0][1]) / 2, d_params[0]


@triton.jit(do_not_specialize=["rows", "count"])
def pair_kernel(
    x: tl.tensor,
    pairs: tl.tensor,
    k: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    terms: tl.tensor,  # backward: [4, count], the factors of x[u], x[v] and x[u] - x[v], and d_k
    rows: tl.int64,
    count: tl.int64,
    LOGMAP: tl.constexpr,  # its formula, or None for the squared distance
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    live = pair < count
    u, v = tl.load(pairs + pair, live, other=-1), tl.load(pairs + count + pair, live, other=-1)
    valid = is_index(u, rows) & is_index(v, rows)
    products = inner_products((x + u * TILE.width, x + v * TILE.width), valid, (), SHAPE, TILE)
    curvature = load_curvature(k)
    if terms is None:
        if LOGMAP is None:
            length = or_nan(valid, distance(products, curvature, SHAPE.unit))
            store(result + pair, length * length, live)
        else:
            of = forward_coefficients(LOGMAP, products, (curvature,), _LOGMAP_FORWARD)[0]
            store(result + pair, or_nan(valid, of[0] + of[2]), live)
            store(result + count + pair, or_nan(valid, of[1] - of[2]), live)
    else:
        grad = or_nan(valid, tl.load(result + pair, live, other=0).to(tl.float64))
        if LOGMAP is None:
            d_length = 2 * distance(products, curvature, SHAPE.unit) * grad
            d = distance_back(products, curvature, d_length, SHAPE.unit)
        else:
            of_v = tl.load(result + count + pair, live, other=0).to(tl.float64)
            d = _logmap_back(LOGMAP, products, curvature, grad, of_v)
        for i in tl.static_range(4):
            tl.store(terms + count.to(tl.int64) * i + pair, d[i] * (2 if i < 3 else 1), live)


def forward(x: Tensor, pairs: Tensor, k: Tensor | None, of_logmap: bool = False) -> Tensor:
    out = x.new_empty(pairs.shape if of_logmap else pairs.shape[1])
    _launch(dense(x), pairs, k, out, None, of_logmap)
    return out


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    pairs: Tensor,
    k: Tensor | None,
    of_logmap: bool = False,
) -> tuple[Tensor | None, None, Tensor]:
    x, rows = dense(x), x.shape[0]
    terms = x.new_empty(4, pairs.shape[1], dtype=torch.float64)
    _launch(x, pairs, k, dense(grad), terms, of_logmap)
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


logmap_forward = partial(forward, of_logmap=True)
logmap_backward = partial(backward, of_logmap=True)


def _launch(
    x: Tensor,
    pairs: Tensor,
    k: Tensor | None,
    result: Tensor,
    terms: Tensor | None,
    of_logmap: bool,
) -> None:
    count = pairs.shape[1]
    shape = RowShape(outputs=0, after_x=1, y_sign=-1, unit=distance_unit(k))
    tile = RowTile.for_gathers(shape, x, count, double=True)
    formula = logmap.formula if of_logmap else None
    arguments = (x, dense(pairs), k, result, terms, x.shape[0], count, formula, shape, tile)
    launch(pair_kernel, blocks(count, tile.rows), *arguments, warps=GATHER_WARPS)
