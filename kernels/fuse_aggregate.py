"""aggregate(fuse_tangent(v)). Where all manifolds share one vector, no fused row is written.

A node's fused rows are then `of_vector[m] v + of_bias[m] b`. One launch finds these 2M factors for
each node, and the sum over the edges applies them as it gathers v. So a neighbour costs d + 2M
numbers and not M d. Backward needs each manifold's gradient, and gathers them all.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .aggregate import csr_of
from .formulas.fuse import fuse_tangent
from .formulas.radial import load_curvature
from .formulas.skeleton import RowShape, forward_coefficients
from .launch import blocks, dense, dense_rows, launch, planned, working_dtype
from .row_kernel import RowCall
from .row_layout import LANES, RowTile, thread_rows
from .row_tile import tile_products
from .segments import segment_sums


@triton.jit(do_not_specialize=["rows"])
def factors_kernel(
    v: tl.tensor,
    bias: tl.tensor,
    k: tl.tensor,
    lam: tl.tensor,
    factors: tl.tensor,  # [rows, M, basis]
    rows: tl.int64,
    STRIDE: tl.constexpr,
    OP: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    params: tl.tuple = ()
    for m in tl.static_range(SHAPE.manifolds):
        params += (load_curvature(k + m).to(TILE.dtype),)
    for i in tl.static_range(SHAPE.manifolds * SHAPE.manifolds):
        params += (tl.load(lam + i).to(TILE.dtype),)
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    count = tl.minimum(rows - first, TILE.rows).to(tl.int32)
    sources: tl.tuple = ((v + first * STRIDE, STRIDE),)
    if bias is not None:
        sources += ((bias, 0),)
    found = forward_coefficients(OP, tile_products(sources, count, SHAPE, TILE)[0], params, SHAPE)
    row = thread_rows(TILE)
    own = factors + (first + row) * (SHAPE.manifolds * SHAPE.basis)
    for m in tl.static_range(SHAPE.manifolds):
        for i in tl.static_range(SHAPE.basis):
            tl.store(own + (m * SHAPE.basis + i), found[m][i], row < count)


def forward(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None, *graph: Any) -> Tensor:
    (rows, vectors, width), manifolds = v.shape, k.shape[0]
    incoming = csr_of(graph)
    if vectors > 1 or width == 1:  # on a line the factors need float64
        fused = _fusion(v.to(working_dtype(v)), lam, k, bias).forward().flatten(1)
        return segment_sums(fused, *incoming, dtype=v.dtype).unflatten(1, (manifolds, width))
    shape, tile = _plan(v.shape, v.dtype, manifolds, bias is not None)
    factors = v.new_empty(rows, manifolds, shape.basis, dtype=working_dtype(v))
    (v, stride), bias = dense_rows(v), None if bias is None else dense(bias)
    arguments = v, bias, k, lam.contiguous(), factors, rows, stride, fuse_tangent.formula
    launch(factors_kernel, blocks(rows, tile.rows), *arguments, shape, tile, warps=1)
    copies = (factors,) if bias is None else (factors, bias)
    return segment_sums(v[:, 0], *incoming, copies=copies).unflatten(1, (manifolds, width))


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    v: Tensor,
    lam: Tensor,
    k: Tensor,
    bias: Tensor | None,
    *graph: Any,
) -> list[Tensor | None]:
    sums = segment_sums(grad.flatten(1), *csr_of(graph, outgoing=True), dtype=working_dtype(v))
    names = "x", "lam", "k", "y"
    needed = {name for name, need in zip(names, needs, strict=False) if need}
    found = _fusion(v, lam, k, bias).backward(sums.unflatten(1, grad.shape[1:]), needed)
    return [found.get(name) for name in names]


def _fusion(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None) -> RowCall:
    return RowCall(op=fuse_tangent, result_dims=3, x=v, y=bias, k=k, lam=lam)


@planned
def _plan(
    size: torch.Size, dtype: torch.dtype, manifolds: int, has_bias: bool
) -> tuple[RowShape, RowTile]:
    shape = RowShape(outputs=manifolds, manifolds=manifolds, has_bias=has_bias, tangent=True)
    sizes, double = (size[0], size[2], dtype.itemsize, LANES), dtype == torch.float64
    return shape, RowTile.for_a_warp(shape, *sizes, double=double, compensated=False)
