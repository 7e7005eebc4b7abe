"""Attention on the hyperboloid, with nothing of the size of all pairs in memory.

Forward is one pass, in which a program owns a tile of queries. Backward repeats it, and then has a
pass for the queries' gradients and one for those of the keys and values, so that no two programs
add to the same sums. Each pass is launched twice. Fast tiles flag the queries for which float32
would lose digits, and exact tiles then take just those. Without a flag their programs end at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention_passes import attend, differentiate_keys, differentiate_queries, is_flagged
from .attention_tile import (
    FIELDS,
    AttentionTile,
    PointTile,
    attention_terms_kernel,
    has_any_pair,
)
from .formulas.radial import load_curvature
from .language import inline
from .launch import blocks, dense, launch, power_of_two, tile_size, working_dtype
from .pair_plan import CLOSEST

_WIDEST_FAST = 512  # the parts of wider points would not fit in shared memory
_LONGEST_IN_FLOAT32 = 2**14  # a sum over more points is kept in float64


@inline
def _points_at(
    data: tl.tensor, table: tl.tensor, head: tl.tensor, count: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    return data + head * count * KIND.width, table + head * count * FIELDS, count


@triton.jit(
    do_not_specialize=[
        *("heads", "queries", "keys", "batch_stride", "head_stride", "row_stride"),
        *("reach", "least_kept", "is_backward"),
    ]
)
def attention_kernel(
    points: tl.tuple,  # the queries, the keys and the values
    tables: tl.tuple,
    numbers: tl.tuple,  # k, the scale, the mask and dropout's seed
    of_queries: tl.tuple,  # d_s, its table, the pivots and the flags, as in `attention_passes`
    outputs: tl.tuple,  # of the pass
    heads: tl.int32,  # in a batch
    queries: tl.int32,
    keys: tl.int32,
    batch_stride: tl.int64,  # these three are the mask's
    head_stride: tl.int64,
    row_stride: tl.int64,
    reach: tl.int32,  # how far past its own place a query sees
    least_kept: tl.int64,
    is_backward: tl.int32,
    PASS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles = ((keys if PASS == "keys" else queries) + (TILE.own - 1)) // TILE.own
    at, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE.own
    head = (
        _points_at(points[0], tables[0], at, queries, TILE.points),
        _points_at(points[1], tables[1], at, keys, TILE.points),
        _points_at(points[2], tables[2], at, keys, TILE.values),
        load_curvature(numbers[0] + at),
        tl.load(numbers[1] + at).to(TILE.dtype),
        (numbers[2] + at // heads * batch_stride + at % heads * head_stride, row_stride),
        reach,
        (numbers[3], least_kept, at * keys * queries),
    )
    d_sums = _points_at(of_queries[0], of_queries[1], at, queries, TILE.values)
    rows = d_sums, of_queries[2] + at * queries, of_queries[3] + at * (queries + 1)
    if not TILE.exact:
        has_work = True
    elif PASS == "keys":
        has_work = tl.load(rows[2] + queries) != 0
    else:
        has_work = has_any_pair(is_flagged(rows, first + tl.arange(0, TILE.own))[:, None])

    if not TILE.exact or has_work:
        if PASS == "attend":
            result = outputs[0] + at * queries * TILE.values.width
            attend(head, rows, result, first, is_backward, TILE)
        elif PASS == "queries":
            d_queries = outputs[0] + at * queries * TILE.points.width
            differentiate_queries(head, rows, d_queries, outputs[1] + at * queries * 2, first, TILE)
        else:
            d_keys = outputs[0] + at * keys * TILE.points.width
            d_values = outputs[1] + at * keys * TILE.values.width
            d_mask = outputs[2] + at * keys * tl.where(row_stride == 0, 1, queries)
            differentiate_keys(head, rows, (d_keys, d_values), d_mask, first, TILE)


class _Call:
    """The op's arguments, and what both kinds of tile share."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        k: Tensor,
        scale: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        _result: Tensor | None,
        score: str,
        is_causal: bool,
        rate: float,
    ) -> None:
        self.points = dense(query), dense(key), dense(value)
        self.tiles = _plan(*self.points, score, mask is not None, seed is not None)
        (batches, heads, self.queries), self.keys = query.shape[:3], key.shape[2]
        self.heads = batches * heads
        k, scale = dense(k), dense(scale)
        # The kernel takes a pointer for an absent tensor too, and reads nothing through it.
        self.mask = k.new_empty(1, 1, 1, 0) if mask is None else dense(mask)
        self.numbers = k, scale, self.mask, k if seed is None else dense(seed)
        strides = [self.mask.stride(axis) * (self.mask.shape[axis] > 1) for axis in range(3)]
        reach = 0 if is_causal else self.keys
        self.sizes = heads, self.queries, self.keys, *strides, reach, int(rate * 2**32)
        first = self.tiles[0]
        self.flags = k.new_full((self.heads, self.queries + 1), first.exact, dtype=torch.int32)
        kinds = zip(self.points, (first.points, first.points, first.values), strict=True)
        self.tables = (k, k, k) if first.exact else tuple(_table(*kind, k) for kind in kinds)

    def of_queries(self, tile: AttentionTile, rows: int) -> tuple[Tensor, ...]:
        """Allocates what `attend` leaves for the backward passes."""
        dtype = torch.float64 if tile.exact else torch.float32
        d_sums = self.flags.new_empty(rows, tile.values.width, dtype=dtype)
        return d_sums, d_sums.new_empty(rows, FIELDS.value), self.flags.new_empty(rows), self.flags

    def run(
        self, name: str, tile: AttentionTile, of_queries: tuple[Tensor, ...], *outputs: Tensor
    ) -> None:
        programs = self.heads * blocks(self.keys if name == "keys" else self.queries, tile.own)
        tensors = self.points, self.tables, self.numbers, of_queries, outputs
        is_backward = int(len(of_queries[0]) > 0)
        warps = 4 if max(tile.points.padded, tile.values.padded) <= 64 else 8
        launch(
            attention_kernel, programs, *tensors, *self.sizes, is_backward, name, tile, warps=warps
        )


def _plan(
    query: Tensor, key: Tensor, value: Tensor, score: str, has_mask: bool, has_dropout: bool
) -> list[AttentionTile]:
    """The fast tile, if it suits these points, and the exact one."""
    longest, widths = max(query.shape[2], key.shape[2]), (query.shape[3], value.shape[3])
    parts = 1 if max(query.element_size(), key.element_size()) == 2 else 3
    points, values = (
        PointTile(width, padded := max(power_of_two(width), 16), min(padded, 32), count)
        for width, count in zip(widths, (parts, min(value.element_size() // 2, 2)), strict=True)
    )
    padded = max(points.padded, values.padded)
    has_fast = query.dtype != torch.float64 and padded <= _WIDEST_FAST
    is_crowded = has_mask or has_dropout or padded > 64  # more pairs would spill
    fast = AttentionTile(
        score=score,
        exact=False,
        own=64 if padded <= 128 else 16,
        others=tile_size(16 if is_crowded else 32, longest, 64),
        points=points,
        values=values,
        d_sums=replace(values, parts=2),
        closest=CLOSEST[parts],
        sum_dtype=tl.float32 if longest <= _LONGEST_IN_FLOAT32 else tl.float64,
        has_mask=has_mask,
        has_dropout=has_dropout,
        adds=False,
    )
    # An exact tile holds a coordinate for each of its pairs, which must fit the registers.
    own = max(min(1024 // padded, 16), 1)
    points, values = (
        replace(kind, coordinates=tile_size(1, kind.width, 64), parts=0)
        for kind in (points, values)
    )
    exact = replace(
        fast,
        exact=True,
        own=tile_size(own, longest, 64),
        others=tile_size(min(own, 8), longest, 64),
        points=points,
        values=values,
        d_sums=values,
        sum_dtype=tl.float64,
        adds=has_fast,
    )
    return [fast, exact] if has_fast else [exact]


def _table(x: Tensor, kind: PointTile, k: Tensor) -> Tensor:
    count = x.shape[:3].numel()
    table = x.new_empty(count, FIELDS.value, dtype=torch.float32)
    rows = tile_size(2048 // kind.padded, count, 1024)
    arguments = x, table, k, count, x.shape[2], rows, kind
    launch(attention_terms_kernel, blocks(count, rows), *arguments, warps=4)
    return table


def forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    shape = (*query.shape[:3], value.shape[3])
    if 0 in (*shape, key.shape[2]):
        return query.new_zeros(shape)
    call, out = _Call(query, key, value, *others), query.new_empty(shape)
    for tile in call.tiles:
        call.run("attend", tile, call.of_queries(tile, 0), out)
    return out


def backward(
    grad: Tensor, needs: Sequence[bool], query: Tensor, key: Tensor, *others: Any
) -> list[Tensor | None]:
    given = (query, key, *others[:4])
    if 0 in (grad.numel(), key.shape[2]):
        return [
            x.new_zeros(x.shape) if need else None for x, need in zip(given, needs, strict=False)
        ]
    call, grad, dtype = _Call(query, key, *others), dense(grad), working_dtype(query)
    needs_scalars, needs_mask = needs[3] or needs[4], needs[5]
    d_query, d_key, d_value = (x.new_empty(x.shape, dtype=dtype) for x in call.points)
    d_scalars = grad.new_zeros(
        *grad.shape[:2], call.queries * needs_scalars, 2, dtype=torch.float64
    )
    d_mask = grad.new_zeros(
        *grad.shape[:2], call.mask.shape[2] * needs_mask, call.keys, dtype=dtype
    )
    for tile in call.tiles:
        of_queries = call.of_queries(tile, call.heads * call.queries)
        call.run("attend", tile, of_queries, grad)
        if needs[0] or needs_scalars:
            asked = replace(tile, needs_scalars=needs_scalars)
            call.run("queries", asked, of_queries, d_query, d_scalars)
        if needs[1] or needs[2] or needs_mask:
            call.run(
                "keys", replace(tile, needs_mask=needs_mask), of_queries, d_key, d_value, d_mask
            )
        del of_queries  # before the next tile's are allocated
    d_k, d_scale = (d_scalars[..., i].sum(2) if needs[3 + i] else None for i in range(2))
    of_mask = d_mask.sum_to_size(call.mask.shape) if needs_mask else None
    return [d_query, d_key, d_value, d_k, d_scale, of_mask]
