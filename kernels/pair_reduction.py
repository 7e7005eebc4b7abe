"""What becomes of the values of a tile of pairs. The simplest reduction, `STORE`, keeps them."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl

from .formulas.pair_function import DeviceFunctions
from .fragments import GROUP, column_of, load_fragment, store_fragment
from .language import inline, store
from .pair_walk import walk

TILE_ERROR = tl.constexpr(1e-4)  # well above the relative error of any value that fits


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PairReduction(DeviceFunctions):
    """Device functions that take a tile's values in registers.

        sink_at(buffers, place, grid, TILE)                  -> sink
        begin(sink, TILE)                                    -> state
        take_group(state, sink, values, fits, start, TILE)   -> state, marked
        take_pairs(state, sink, values, pairs, TILE)         -> state
        end(state, sink, TILE)

    The *sink* is the tile's own part of the op's `buffers`. `place` is the tile's (first row, rows,
    first column, columns), and `grid` is (all columns, share, panel, panels, the op's `setting`).

    `take_group` gets `[ROWS, GROUP]` values from column `start` on, padding included. It marks
    those that do not fit and any others that it wants again, and `take_pairs` gets just those.

    Backward recomputes the values from the `arguments` of the pair function. These two give the
    gradient of each value and its term of that of a scalar of the reduction's own:

        group_gradient(sink, arguments, start, k, TILE)          -> d_value, d_scalar, wanted
        pair_gradient(sink, arguments, pairs, k, EXACT, TILE)    -> d_value, d_scalar

    The second may be `gradient_of_values`, which measures the pairs and hands them to

        value_gradient(sink, rows, columns, values)              -> d_value, d_scalar, wanted

    Where y's gradient is taken, `add_to_bias(sink, columns, sums)` gets those of the values, summed
    by column. `grid` is (all columns, share) in backward.
    """

    sink_at: Any
    take_group: Any = None
    take_pairs: Any = None
    begin: Any = None
    end: Any = None
    group_gradient: Any = None
    pair_gradient: Any = None
    value_gradient: Any = None
    add_to_bias: Any = None
    by_column: bool = False  # `take_pairs` gets each pair a second time, with columns as lines
    has_scalar: bool = False
    counts_ties: bool = False  # for a count of lower values
    compares: bool = False  # it trusts a value to `TILE_ERROR`
    exact_pairs: bool = False  # marked pairs go straight to float64, and stay in it

    @property
    def has_state(self) -> bool:
        return self.begin is not None

    @property
    def has_bias(self) -> bool:
        return self.add_to_bias is not None

    @property
    def has_end(self) -> bool:
        return self.end is not None


@inline
def group_columns(start: tl.tensor) -> tl.tensor:
    return start + column_of(tl.arange(0, GROUP))[None, :]


@inline
def group_values(arguments: tl.tuple, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Which pairs fit, and their values."""
    return TILE.function.forward(arguments[0], arguments[1], arguments[2], k, TILE.function.unit)


@inline
def pair_values(
    arguments: tl.tuple, k: tl.tensor, EXACT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """As `group_values`, for the marked pairs of a round."""
    FUNCTION: tl.constexpr = TILE.function
    if not EXACT:
        fits, values = FUNCTION.close_forward(
            arguments[0], arguments[1], arguments[2], k, FUNCTION.unit
        )
    else:
        if TILE.factors > 1:
            values = tl.sqrt(arguments[0])
        else:
            values = FUNCTION.exact_forward(arguments, k, FUNCTION.unit)
        fits = tl.full(values.shape, 1, tl.int1)
    return fits, values


@inline
def gradient_of_values(
    sink: tl.tuple,
    arguments: tl.tuple,
    pairs: tl.tuple,
    k: tl.tensor,
    EXACT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    values = pair_values(arguments, k, EXACT, TILE)[1]
    d_values, d_scalar, _ = TILE.reduction.value_gradient(sink, pairs[0], pairs[1], values)
    return d_values.to(k.dtype), d_scalar


@inline
def _on_group(
    state: tl.tuple,
    context: tl.tuple,
    arguments: tl.tuple,
    start: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    sink, bias = context
    fits, values = group_values(arguments, k, TILE)
    if len(bias) > 0:
        column = group_columns(start)
        biased = values + tl.load(bias[0] + column, column < bias[1], other=0)
        if TILE.reduction.compares:  # `TILE_ERROR` does not hold for a sum that cancels
            fits &= tl.abs(biased) * 4 > values
        values = biased
    return TILE.reduction.take_group(state, sink, values, fits, start, TILE)


@inline
def _on_pairs(
    state: tl.tuple,
    context: tl.tuple,
    pairs: tl.tuple,
    arguments: tl.tuple,
    k: tl.tensor,
    EXACT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    sink, bias = context
    fits, values = pair_values(arguments, k, EXACT, TILE)
    if len(bias) > 0:
        values += tl.load(bias[0] + pairs[1], pairs[2], other=0)
    if not TILE.reduction.exact_pairs:
        values = values.to(TILE.dtype)
    taken = pairs[0], pairs[1], pairs[2] & fits, pairs[3]
    return TILE.reduction.take_pairs(state, sink, values, taken, TILE), fits


@inline
def reduce_pairs(
    sink: tl.tuple,
    x: tl.tuple,
    others: tl.tuple,
    k: tl.tensor,
    bias: tl.tuple,
    scratch: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    """Runs `TILE.reduction` on a tile. `bias` is empty, or (pointer, columns)."""
    state = TILE.reduction.begin(sink, TILE) if TILE.reduction.has_state else ()
    state, _ = walk(_on_group, _on_pairs, state, (sink, bias), x, others, k, scratch, TILE)
    if TILE.reduction.has_end:
        TILE.reduction.end(state, sink, TILE)


@inline
def _matrix_at(buffers: tl.tuple, place: tl.tuple, grid: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    first = buffers[0] + place[0] * grid[0] + place[2]
    return first, grid[0].to(TILE.offset_dtype), place[1], place[3]


@inline
def _entries(matrix: tl.tuple, pairs: tl.tuple) -> tl.tensor:
    return matrix[0] + pairs[0].to(tl.int64) * matrix[1] + pairs[1]


@inline
def _store_group(
    state: tl.tuple,
    matrix: tl.tuple,
    values: tl.tensor,
    fits: tl.tensor,
    start: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    store_fragment(matrix, start, values, TILE.pair_vector, TILE)
    return state, ~fits


@inline
def _store_pairs(
    state: tl.tuple, matrix: tl.tuple, values: tl.tensor, pairs: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    store(_entries(matrix, pairs), values, pairs[2])
    return state


@inline
def _load_group(
    matrix: tl.tuple, arguments: tl.tuple, start: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    incoming = load_fragment(matrix, start, GROUP, TILE.pair_vector, TILE)
    return incoming, incoming, incoming != 0


@inline
def _load_pairs(
    matrix: tl.tuple,
    arguments: tl.tuple,
    pairs: tl.tuple,
    k: tl.tensor,
    EXACT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    incoming = tl.load(_entries(matrix, pairs), pairs[2], other=0).to(k.dtype)
    return incoming, incoming


# Its sink is a matrix: of the values in forward, and of their gradients in backward.
STORE = PairReduction(
    sink_at=_matrix_at,
    take_group=_store_group,
    take_pairs=_store_pairs,
    group_gradient=_load_group,
    pair_gradient=_load_pairs,
)
