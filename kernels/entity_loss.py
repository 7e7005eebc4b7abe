"""The softmax cross-entropy of each query's target, over all entities or sampled ones.

It is log(1 + Σ exp(score - target's score)). The pass over the pairs leaves out the targets, which
are measured apart. A bad index gives NaN.

Both reductions' buffers begin with the targets `[Q]` and each column's entity `[K]`. Forward then
has the rows' sums `[Q, panels, 2]`, as `log_sum_exp` keeps them. Backward has `[Q, 2]` with each
row's peak and the factor of exp(score - peak) in its gradient, the biases `[K]`, and their
gradients `[shares, K]`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from . import all_pairs, ranks
from .all_pairs import Panels
from .entities import Gradients, sqdist, sqdist_backward, widened
from .formulas.elementary import at_most
from .formulas.entity_pairs import SCORE
from .fragments import ROWS
from .language import accumulate, constant, inline
from .launch import blocks, dense
from .log_sum_exp import NO_LOGIT, add_to_rows, begin_rows, joined, store_sums, sums_of_rows
from .pair_plan import PairTile
from .pair_reduction import PairReduction, gradient_of_values, group_columns, group_values
from .segments import segment_sums

_PANEL = 256  # columns in backward; a program's scratch then stays in the L2 cache
_MOST_PANELS, _MOST_FLOATS = 256, 2**22  # in one launch, where each keeps a gradient of the queries


@inline
def _listed_at(buffers: tl.tuple, place: tl.tuple) -> tl.tuple:
    return buffers[0] + place[0], buffers[1] + place[2], place[1], place[3]


@inline
def _are_negatives(listed: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Which of these pairs exist, and are not a query with its target."""
    targets, entities, rows, columns = listed
    target = tl.load(targets + row, row < rows, other=0)
    entity = tl.load(entities + column, column < columns, other=0)
    return (row < rows) & (column < columns) & (target != entity)


@inline
def _sums_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    return _listed_at(buffers, place), buffers[2] + 2 * (place[0] * grid[3] + grid[2]), 2 * grid[3]


@inline
def _take_group(
    state: tl.tuple,
    sink: tl.tuple,
    scores: tl.tensor,
    fits: tl.tensor,
    start: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    counts = _are_negatives(sink[0], tl.arange(0, ROWS)[:, None], group_columns(start))
    of_rows = add_to_rows(state[0], tl.where(fits & counts, scores, NO_LOGIT))
    return (of_rows, state[1]), ~fits & counts


@inline
def _take_pairs(
    state: tl.tuple, sink: tl.tuple, scores: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    counts = pairs[2] & _are_negatives(sink[0], pairs[0], pairs[1])
    return state[0], joined(state[1], (tl.where(counts, scores, NO_LOGIT), 1))


@inline
def _end(state: tl.tuple, sink: tl.tuple, TILE: tl.constexpr) -> None:
    row = tl.arange(0, ROWS)
    store_sums(sink[1] + row.to(tl.int64) * sink[2], sums_of_rows(state, TILE), row < sink[0][2])


@inline
def _softmax_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    d_bias = buffers[4] + grid[1] * grid[0] + place[2]
    return _listed_at(buffers, place), buffers[2] + 2 * place[0], buffers[3] + place[2], d_bias


@inline
def _gradient(sink: tl.tuple, row: tl.tensor, column: tl.tensor, values: tl.tensor) -> tl.tuple:
    listed, of_rows, bias, _ = sink
    peak = tl.load(of_rows + 2 * row, row < listed[2], other=0)
    factor = tl.load(of_rows + 2 * row + 1, row < listed[2], other=0)
    # The score is rounded as it was for the sum. A huge one could still pass the peak.
    scores = (values + tl.load(bias + column, column < listed[3], other=0)).to(peak.dtype)
    counts = _are_negatives(listed, row, column)
    d_values = tl.where(counts, factor * tl.exp(at_most(scores - peak, 0)), 0.0)
    return d_values, d_values, counts


@inline
def _group_gradient(
    sink: tl.tuple, arguments: tl.tuple, start: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    # As for rows on a sphere, which is how the adjoint measures: the two then share their work.
    values = group_values(arguments, constant(1, k), TILE)[1]
    return _gradient(sink, tl.arange(0, ROWS)[:, None], group_columns(start), values)


@inline
def _add_to_bias(sink: tl.tuple, column: tl.tensor, sums: tl.tensor) -> None:
    accumulate(sink[3] + column, sums, column < sink[0][3])


LOG_SUM_EXP = PairReduction(
    sink_at=_sums_at, begin=begin_rows, take_group=_take_group, take_pairs=_take_pairs, end=_end
)
SOFTMAX = PairReduction(
    sink_at=_softmax_at,
    group_gradient=_group_gradient,
    pair_gradient=gradient_of_values,
    value_gradient=_gradient,
    add_to_bias=_add_to_bias,
)


class _Entities(NamedTuple):
    """Some rows of the table. The vector of one that does not exist is NaN."""

    rows: Tensor
    vectors: Tensor
    bias: Tensor

    @classmethod
    def named(cls, table: Tensor, bias: Tensor, rows: Tensor | None) -> "_Entities":
        if rows is None:
            everyone = torch.arange(len(table), dtype=torch.int32, device=table.device)
            return cls(everyone, dense(table), bias)
        safe = rows.clamp(0, len(table) - 1)
        vectors = table.index_select(0, safe).masked_fill_((safe != rows)[:, None], torch.nan)
        return cls(safe.int(), vectors, bias.index_select(0, safe))


class _Loss:
    def __init__(
        self,
        queries: Tensor,
        table: Tensor,
        k: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        candidates: Tensor | None,
    ) -> None:
        self.queries, self.k, self.table = dense(widened(queries)), dense(k), table
        bias = table.new_zeros(len(table)) if bias is None else bias
        bias = dense(bias.to(self.queries.dtype))
        self.own = _Entities.named(table, bias, targets)
        self.others, self.is_sampled = (
            _Entities.named(table, bias, candidates),
            candidates is not None,
        )
        self.matched = self.own.bias - sqdist(self.queries, self.own.vectors, self.k)

    def sums(self) -> tuple[Tensor, Tensor]:
        """Each row's highest score, and Σ exp(score - that) over its negatives."""
        x, y = self.queries[None], self.others.vectors[None]
        panels = Panels.plan(x, y.shape[1])
        sums = x.new_empty(x.shape[1], panels.number, 2)
        buffers = self.own.rows, self.others.rows, sums
        tile = PairTile.plan(SCORE, LOG_SUM_EXP, x, y)
        all_pairs.reduce(tile, panels, x, y, self.k, buffers, bias=self.others.bias)
        peaks, parts = sums.unbind(2)
        peak = torch.maximum(peaks.amax(1), self.matched)
        return peak, (parts * (peaks - peak[:, None]).exp()).sum(1)

    def value(self) -> Tensor:
        peak, others = self.sums()
        lead = peak - self.matched
        return lead + (others + (-lead).expm1()).log1p()

    def gradients(self, grad: Tensor, needs: Sequence[bool]) -> Gradients:
        peak, others = self.sums()
        factor = grad / (others + (self.matched - peak).exp())
        d_matched = -factor * others
        d_queries, d_own, d_k = sqdist_backward(
            -d_matched, needs, self.queries, self.own.vectors.to(self.queries.dtype), self.k
        )
        d_others = self._sweep_back(torch.stack([peak, factor], 1), needs, d_queries, d_k)
        if d_others is None:
            return d_queries, None, d_k, None
        named, rows = torch.cat([d_own, d_matched[:, None]], 1), self.own.rows
        if self.is_sampled:
            named, rows = torch.cat([named, d_others]), torch.cat([rows, self.others.rows])
        d_entities = _scattered(named, rows, len(self.table))
        if not self.is_sampled:
            d_entities += d_others
        return d_queries, d_entities[:, :-1].contiguous(), d_k, d_entities[:, -1].contiguous()

    def _sweep_back(
        self, of_rows: Tensor, needs: Sequence[bool], d_queries: Tensor, d_k: Tensor
    ) -> Tensor | None:
        """Adds to the last two. Returns the columns' gradients, with that of the bias last."""
        x, (columns, width) = self.queries[None], self.others.vectors.shape
        needs_columns = needs[1] or needs[3]
        d_columns = x.new_empty(columns * needs_columns, width + 1)
        step = _PANEL * min(max(_MOST_FLOATS // max(x.numel(), 1), 1), _MOST_PANELS)
        for start in range(0, columns, step):
            rows, vectors, bias = (part[start : start + step] for part in self.others)
            y = vectors[None]
            tile = PairTile.plan(SCORE, SOFTMAX, x, y, (needs_columns, needs[2]))
            panels = Panels.plan(x, len(rows), narrowest=_PANEL, widest=_PANEL)
            shares = min(
                blocks(x.shape[1], ROWS.value), blocks(all_pairs.programs_at_once(x), panels.number)
            )
            d_bias = x.new_zeros(shares, len(rows))
            buffers = self.own.rows, rows, of_rows, bias, d_bias
            d_x, d_y, d_each_k = all_pairs.differentiate(tile, panels, x, y, self.k, buffers)
            d_queries += d_x[0]
            if needs[2]:
                d_k += d_each_k
            if d_y is not None:
                d_columns[start : start + step] = torch.cat([d_y[0], d_bias.sum(0)[:, None]], 1)
        return d_columns if needs_columns else None


def _scattered(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """The sums of `values` by their `rows`, in a fixed order, which `index_add` does not keep."""
    rows, order = rows.sort(stable=True)
    offsets = torch.searchsorted(
        rows, torch.arange(count + 1, dtype=rows.dtype, device=rows.device)
    )
    return segment_sums(values, offsets, order.int(), values.new_ones(len(order)))


def sampled_forward(queries: Tensor, table: Tensor, *others: Any) -> Tensor:
    """`others` is k, the bias, the targets, the candidates, and the op's unused result."""
    if not len(table):
        return queries.new_full((len(queries),), torch.nan)
    return _Loss(queries, table, *others[:-1]).value().to(queries.dtype)


def sampled_backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
    """It sums again. A large loss has too few digits for an exponent, and to see one would wait."""
    if not (len(args[0]) and len(args[1])):
        return ranks.backward(grad, needs, *args)
    return _Loss(*args[:-1]).gradients(grad, needs)


def forward(*args: Any) -> Tensor:
    return sampled_forward(*args[:-1], None, None)


def backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
    return sampled_backward(grad, [*needs, False], *args[:-1], None, None)
