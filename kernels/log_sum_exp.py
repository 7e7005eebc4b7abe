"""A running log-sum-exp of the logits `-scale × value`, by row and by column, off the diagonal.

A sum is kept as (peak, Σ exp(logit - peak)). The buffers of forward are the scale, the sums of the
rows `[panels, N, 2]`, and those of the columns `[shares, K, 2]`, which must start with Σ = 0.

Those of backward are the scale, and a table for the rows and one for the columns. An entry belongs
to the loss `log(1 + Σ exp(logit + scale × matched))` of a row or column, and holds `TABLE_WIDTH`
numbers: that loss, its gradient, `matched`, and the gradient of the value on the diagonal.
"""

import triton.language as tl

from .formulas.elementary import at_most
from .fragments import ROWS, by_thread, thread_sums
from .language import constant, inline, largest, store, total
from .marked_pairs import LINES, by_line, by_row, line_columns
from .pair_reduction import PairReduction, gradient_of_values, group_columns, group_values

TABLE_WIDTH = tl.constexpr(4)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is no NaN
NO_LOGIT = tl.constexpr(float("-inf"))


@inline
def empty_sums(like: tl.tensor) -> tl.tuple:
    return constant(_NO_PEAK, like), constant(0, like)


@inline
def joined(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    peak = tl.maximum(a[0], b[0])
    return peak, a[1] * tl.exp(a[0] - peak) + b[1] * tl.exp(b[0] - peak)


@inline
def load_sums(pointers: tl.tensor, inside: tl.tensor) -> tl.tuple:
    sums = tl.load(pointers + 1, inside, other=0)
    return tl.where(sums == 0, _NO_PEAK, tl.load(pointers, inside, other=0)), sums


@inline
def store_sums(pointers: tl.tensor, sums: tl.tuple, inside: tl.tensor) -> None:
    store(pointers, sums[0], inside)
    store(pointers + 1, sums[1], inside)


@inline
def _along(logits: tl.tensor, weights: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Σ weights × exp(logits) over an axis."""
    peak = tl.maximum(largest(logits, AXIS), _NO_PEAK)
    return peak, total(weights * tl.exp(logits - tl.expand_dims(peak, AXIS)), AXIS)


@inline
def _add_to_columns(sink: tl.tuple, column: tl.tensor, sums: tl.tuple) -> None:
    pointers, inside = sink[2] + 2 * column, column < sink[4]
    store_sums(pointers, joined(load_sums(pointers, inside), sums), inside)


@inline
def _counts(sink: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Returns which of these pairs exist, and which lie on the diagonal."""
    return (row < sink[3]) & (column < sink[4]), row + sink[5] == column


@inline
def _sink(
    scale: tl.tensor, of_rows: tl.tensor, of_columns: tl.tensor, place: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """Makes a tile's sink.

    Its last entry is the column in which the tile's first row meets the diagonal.
    """
    diagonal = tl.minimum(tl.maximum(place[0] - place[2], -ROWS), place[3]).to(tl.int32)
    return tl.load(scale).to(TILE.dtype), of_rows, of_columns, place[1], place[3], diagonal


@inline
def _sums_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The matrix is square."""
    of_rows = buffers[1] + 2 * (grid[2] * grid[0] + place[0])
    return _sink(buffers[0], of_rows, buffers[2] + 2 * (grid[1] * grid[0] + place[2]), place, TILE)


@inline
def begin_rows(sink: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The sums of each row's four threads, and those of the slots."""
    of_threads = tl.full((ROWS, 4), 0, TILE.dtype)
    return empty_sums(of_threads), empty_sums(tl.full((LINES * TILE.line_slots,), 0, TILE.dtype))


@inline
def add_to_rows(of_threads: tl.tuple, logits: tl.tensor) -> tl.tuple:
    old_peak, old_sums = of_threads
    peak = tl.maximum(old_peak, largest(largest(by_thread(logits), 3), 1))
    terms = tl.reshape(tl.exp(by_thread(logits) - peak[:, None, :, None]), logits.shape)
    return peak, old_sums * tl.exp(old_peak - peak) + thread_sums(terms)


@inline
def sums_of_rows(state: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    of_slots = _along(by_row(state[1][0], TILE), by_row(state[1][1], TILE), 1)
    return joined(_along(state[0][0], state[0][1], 1), of_slots)


@inline
def _take_group(
    state: tl.tuple,
    sink: tl.tuple,
    values: tl.tensor,
    fits: tl.tensor,
    start: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    column = group_columns(start)
    inside, on_diagonal = _counts(sink, tl.arange(0, ROWS)[:, None], column)
    logits = tl.where(fits & inside & ~on_diagonal, values * -sink[0], NO_LOGIT)
    of_rows = add_to_rows(state[0], logits)
    _add_to_columns(sink, tl.reshape(column, (column.shape[1],)), _along(logits, 1, 0))
    return (of_rows, state[1]), ~fits & ~on_diagonal


@inline
def _take_pairs(
    state: tl.tuple, sink: tl.tuple, values: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    row, column, taken, by_column = pairs
    logits = tl.where(taken & ~_counts(sink, row, column)[1], values * -sink[0], NO_LOGIT)
    of_slots = state[1]
    if by_column:
        _add_to_columns(sink, line_columns(pairs, TILE), _along(by_line(logits, TILE), 1, 1))
    else:
        of_slots = joined(of_slots, (logits, 1))
    return state[0], of_slots


@inline
def _end(state: tl.tuple, sink: tl.tuple, TILE: tl.constexpr) -> None:
    row = tl.arange(0, ROWS)
    store_sums(sink[1] + 2 * row, sums_of_rows(state, TILE), row < sink[3])
    tl.debug_barrier()  # the next tile adds to the same columns


@inline
def _tables_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    of_rows, of_columns = buffers[1] + TABLE_WIDTH * place[0], buffers[2] + TABLE_WIDTH * place[2]
    return _sink(buffers[0], of_rows, of_columns, place, TILE)


@inline
def _share(entry: tl.tensor, inside: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """A loss's gradient times the softmax of these values, and their lead over its matched one."""
    loss, d_loss = tl.load(entry, inside, other=0), tl.load(entry + 1, inside, other=0)
    lead = tl.load(entry + 2, inside, other=0) - values
    # At a huge scale the exponent's rounding could take a share past 1, and overflow.
    return d_loss * tl.exp(at_most(scale * lead - loss, 0)), lead


@inline
def _gradient(sink: tl.tuple, row: tl.tensor, column: tl.tensor, values: tl.tensor) -> tl.tuple:
    scale, of_row, values = sink[0], sink[1] + TABLE_WIDTH * row, values.to(sink[0].dtype)
    in_row, row_lead = _share(of_row, row < sink[3], values, scale)
    in_column, column_lead = _share(sink[2] + TABLE_WIDTH * column, column < sink[4], values, scale)
    inside, on_diagonal = _counts(sink, row, column)
    d_matched = tl.load(of_row + 3, row < sink[3], other=0)
    d_values = tl.where(on_diagonal, d_matched, (in_row + in_column) * -scale)
    d_scale = tl.where(inside & ~on_diagonal, in_row * row_lead + in_column * column_lead, 0.0)
    return tl.where(inside, d_values, 0.0), d_scale, inside


@inline
def _group_gradient(
    sink: tl.tuple, arguments: tl.tuple, start: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    values = group_values(arguments, k, TILE)[1]
    return _gradient(sink, tl.arange(0, ROWS)[:, None], group_columns(start), values)


LOG_SUM_EXP = PairReduction(
    sink_at=_sums_at,
    begin=begin_rows,
    take_group=_take_group,
    take_pairs=_take_pairs,
    end=_end,
    by_column=True,
)
SOFTMAX = PairReduction(
    sink_at=_tables_at,
    group_gradient=_group_gradient,
    pair_gradient=gradient_of_values,
    value_gradient=_gradient,
    has_scalar=True,
)
