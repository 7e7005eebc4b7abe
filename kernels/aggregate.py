"""The weighted sum over incoming edges. Its gradient in x is the same on the reversed graph."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.skeleton import RowShape
from .language import is_index, or_nan
from .launch import blocks, dense, launch
from .row_tile import GATHER_WARPS, RowTile, inner_products
from .segments import segment_sums


@triton.jit(do_not_specialize=["edges", "x_rows", "grad_rows"])
def edge_products_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    edges: tl.int64,
    x_rows: tl.int64,
    grad_rows: tl.int64,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    edge = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    live = edge < edges
    source = tl.load(sources + edge, live, other=0).to(tl.int64)
    target = tl.load(targets + edge, live, other=0).to(tl.int64)
    rows = (x + source * TILE.width, grad + target * TILE.width)
    valid = live & is_index(source, x_rows) & is_index(target, grad_rows)
    tl.store(out + edge, or_nan(valid, inner_products(rows, valid, (), SHAPE, TILE)[1]), live)


def csr_of(graph: Sequence[Any], *, outgoing: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, neighbours and weights of one direction, from the op table's `graph_arrays`."""
    if graph[6] is not None:
        raise ValueError("order must be None on the back end 'triton'")
    weights, offsets, neighbors = graph[3:6] if outgoing else graph[:3]
    return offsets, neighbors, weights


def forward(x: Tensor, *graph: Any) -> Tensor:
    return segment_sums(x, *csr_of(graph))


def backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, *graph: Any
) -> tuple[Tensor | None, Tensor | None]:
    grad = dense(grad)
    return (
        segment_sums(grad, *csr_of(graph, outgoing=True)) if needs[0] else None,
        _edge_products(dense(x), grad, *csr_of(graph)) if needs[1] else None,
    )


def diffuse(x: Tensor, *rest: Any, outgoing: bool = False) -> Tensor:
    csr, (hops, self_weight) = csr_of(rest, outgoing=outgoing), rest[-2:]
    state = start = dense(x)
    blend = (start, self_weight) if self_weight else None
    for left in reversed(range(hops)):  # only the last state is rounded to a half dtype
        state = segment_sums(state, *csr, blend=blend, dtype=csr[2].dtype if left else x.dtype)
    return state


def diffuse_backward(grad: Tensor, needs: Sequence[bool], x: Tensor, *rest: Any) -> tuple[Tensor]:
    """The result is a polynomial in the graph's matrix, so this is the same on its transpose."""
    return (diffuse(grad, *rest, outgoing=True),)


def _edge_products(
    x: Tensor, grad: Tensor, offsets: Tensor, neighbors: Tensor, weights: Tensor
) -> Tensor:
    """<x[source], grad[target]> for each edge, or NaN where either lies outside its tensor."""
    edges, out = len(neighbors), weights.new_empty(weights.shape)
    positions = torch.arange(edges, device=x.device)
    targets = torch.searchsorted(offsets[1:], positions, right=True, out_int32=True)
    shape = RowShape(from_x=2)
    tile = RowTile.for_gathers(shape, x, edges, double=x.dtype == torch.float64)
    arguments = (x, grad, dense(neighbors), targets, out, edges, len(x), len(grad), shape, tile)
    launch(edge_products_kernel, blocks(edges, tile.rows), *arguments, warps=GATHER_WARPS)
    return out
