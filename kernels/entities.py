"""Queries, each with its own curvature, against a table of tangent vectors with biases.

The stored scores, the ranks and the top k are the usual reductions of `formulas/entity_pairs.py`.
The loss is in `entity_loss.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import all_pairs, nearest, ranks
from .formulas.entity_pairs import SCORE, SQUARE
from .formulas.pair_function import PairFunction
from .formulas.radial import load_numbers
from .language import condition, store
from .launch import blocks, dense, launch, power_of_two, tile_size, working_dtype
from .marked_pairs import load_pairs, scaled_products

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class _RowTile:
    """What `marked_pairs` needs to know to measure pairs that lie in matching rows."""

    function: PairFunction
    rows: int
    width: int
    pair_depth: int


@triton.jit(do_not_specialize=["rows"])
def entity_sqdist_kernel(
    queries: tl.tensor,
    vectors: tl.tensor,
    k: tl.tensor,
    numbers: tl.tensor,  # the result; in backward, its gradient
    gradients: tl.tuple,  # empty in forward, and else those of the first three
    rows: tl.int64,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    start, inside, curvature = row * TILE.width, row < rows, load_numbers(k, row, rows)
    points = queries + start, vectors + start, inside
    products = scaled_products(points, curvature, TILE)
    if len(gradients) == 0:
        store(numbers + row, TILE.function.exact_forward(products, curvature, 1), inside)
    else:
        incoming = tl.load(numbers + row, inside, other=0)
        d = TILE.function.exact_adjoint(products, curvature, incoming, 1)
        tl.store(gradients[2] + row, d[3], inside)
        depth = tl.full((), 0, tl.int32)
        while condition(depth < TILE.width, disable_licm=True):
            q, v = load_pairs(points, depth, TILE)
            q, v = q.to(tl.float64), v.to(tl.float64)
            apart, element = d[2][:, None] * (q - v), depth + tl.arange(0, TILE.pair_depth)[None, :]
            place, mask = start[:, None] + element, inside[:, None] & (element < TILE.width)
            store(gradients[0] + place, 2 * (d[0][:, None] * q + apart), mask)
            store(gradients[1] + place, 2 * (d[1][:, None] * v - apart), mask)
            depth += TILE.pair_depth


def _on_rows(
    queries: Tensor, vectors: Tensor, k: Tensor, numbers: Tensor, gradients: tuple[Tensor, ...] = ()
) -> None:
    rows, width = queries.shape
    depth = tile_size(min(power_of_two(width), 8), width, 256)
    tile = _RowTile(SQUARE, tile_size(128, rows, 1024), width, depth)
    given = dense(queries), dense(vectors), dense(k), numbers, gradients, rows, tile
    launch(entity_sqdist_kernel, blocks(rows, tile.rows), *given, warps=4)


def sqdist(queries: Tensor, vectors: Tensor, k: Tensor) -> Tensor:
    out = queries.new_empty(len(queries))
    _on_rows(queries, vectors, k, out)
    return out


def sqdist_backward(
    grad: Tensor, needs: Sequence[bool], queries: Tensor, vectors: Tensor, k: Tensor
) -> tuple[Tensor, ...]:
    gradients = tuple(x.new_empty(x.shape) for x in (queries, vectors, k))
    _on_rows(queries, vectors, k, dense(grad.double()), gradients)
    return gradients


def widened(queries: Tensor) -> Tensor:
    """A score keeps more digits than the single part that a tile would take of a half."""
    return queries.to(working_dtype(queries))


def scores(queries: Tensor, table: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    found = all_pairs.forward(SCORE, widened(queries)[None], table[None], dense(k), bias)
    return found[0].to(queries.dtype)


def scores_backward(
    grad: Tensor,
    needs: Sequence[bool],
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
) -> Gradients:
    given = widened(queries)[None], table[None], dense(k)
    d_queries, d_table, d_k = all_pairs.backward(SCORE, grad[None], needs, *given)
    d_bias = grad.sum(0, dtype=working_dtype(queries)) if needs[3] else None
    return d_queries[0], None if d_table is None else d_table[0], d_k, d_bias


def entity_ranks(
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
) -> Tensor:
    rows = torch.arange(len(queries), device=queries.device)
    given = queries[:, None], table[:, None], rows, targets, offsets, excluded, k, _negated(bias)
    return ranks.count_lower(SQUARE, ranks.COUNT_WITH_TIES, *given)


def top(
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    excluded: Tensor | None,
    count: int,
) -> Tensor:
    return nearest.lowest(
        SQUARE, queries, table, _negated(bias), offsets, excluded, dense(k), count
    )


def _negated(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else -bias
