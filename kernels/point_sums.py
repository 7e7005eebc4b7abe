"""For each set of points: their count, and the sums of their time and space on the hyperboloid.

A mean is that sum scaled back, which cancels, so all of it is in float64. A program owns a chunk of
the columns, in every `runs`-th tile of one set's points. It keeps its sums in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from .formulas.planes import point_terms
from .formulas.radial import load_curvature
from .language import inline, store, total
from .launch import blocks, dense, launch, multiprocessors, power_of_two, tile_size

WARPS = 4
_TILE_ELEMENTS = 1024
_SPACE = tl.constexpr(2)  # in a row of the result, the space follows the count and the time


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    chunks: int  # of columns, in a point

    @classmethod
    def plan(cls, rows: int, width: int) -> "Tile":
        columns = min(power_of_two(width), _TILE_ELEMENTS)
        return cls(tile_size(_TILE_ELEMENTS // columns, rows, 256), columns, blocks(width, columns))


@inline
def _read(start: tl.tensor, live: tl.tensor, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    found = tl.load(start + column, live & (column < width), other=0)
    return (found if found.dtype == tl.float64 else found.to(tl.float32)).to(tl.float64)


@triton.jit(do_not_specialize=["rows", "runs"])
def point_sums_kernel(
    x: tl.tensor,
    k: tl.tensor,
    sums: tl.tensor,  # forward's [sets, runs, 2 + width], backward's incoming [sets, 2 + width]
    d_x: tl.tensor,  # it and the next are None in forward
    d_k: tl.tensor,  # [sets, runs]
    rows: tl.int64,
    runs: tl.int64,
    width: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program, curvature = tl.program_id(0).to(tl.int64), load_curvature(k)
    chunk, run = program % TILE.chunks, program // TILE.chunks
    own_set, lane = run // runs, tl.arange(0, TILE.columns)[None, :]
    column = chunk * TILE.columns + lane
    own_sums = sums + (run if d_x is None else own_set) * (_SPACE + width)
    space = tl.full((TILE.rows, TILE.columns), 0, tl.float64)
    zero = tl.full((TILE.rows, 1), 0, tl.float64)
    count, time, by_k = zero, zero, zero
    first = run % runs * TILE.rows
    while first < rows:
        row = first + tl.arange(0, TILE.rows)[:, None]
        live, start = row < rows, (own_set * rows + row) * width
        norm2, d_gain = zero, zero
        for left in range(0, width, TILE.columns):
            part = _read(x + start, live, left + lane, width)
            norm2 += total(part * part, 1)[:, None]
            if d_x is not None:
                incoming = _read(own_sums + _SPACE, lane >= 0, left + lane, width)
                d_gain += total(part * incoming, 1)[:, None]
        gain, height = point_terms(curvature * norm2, FORM)
        own = _read(x + start, live, column, width)
        if d_x is None:
            space += gain[0] * own
            count, time = count + live.to(tl.float64), time + tl.where(live, height[0], 0.0)
        else:
            d_z = d_gain * gain[1] + tl.load(own_sums + 1) * height[1]
            d_space = _read(own_sums + _SPACE, lane >= 0, column, width)
            d_own = gain[0] * d_space + 2 * curvature * d_z * own
            store(d_x + start + column, d_own, live & (column < width))
            by_k += d_z * norm2
        first += runs * TILE.rows
    if d_x is None:
        tl.store(own_sums + _SPACE + column, total(space, 0)[None, :], column < width)
        tl.store(own_sums, total(total(count, 1), 0), chunk == 0)
        tl.store(own_sums + 1, total(total(time, 1), 0), chunk == 0)
    else:
        tl.store(d_k + run, total(total(by_k, 1), 0), chunk == 0)


def forward(x: Tensor, k: Tensor, manifold: str) -> Tensor:
    (sets, _, width), runs = x.shape, _runs(x)
    sums = k.new_empty(sets, runs, _SPACE.value + width)
    _launch(x, k, sums, None, None, manifold)
    return sums.squeeze(1) if runs == 1 else sums.sum(1)


def backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, k: Tensor, manifold: str
) -> tuple[Tensor | None, ...]:
    d_x, d_k = x.new_empty(x.shape), k.new_empty(len(x) * _runs(x))
    _launch(x, k, dense(grad), d_x, d_k, manifold)
    return d_x, d_k.sum(0, keepdim=True) if needs[1] else None


def _runs(x: Tensor) -> int:
    """How many programs share a set's points, so that few sets still fill the card."""
    sets, rows, width = x.shape
    wanted = 8 * multiprocessors(x.device) // max(sets, 1)
    return max(1, min(wanted, blocks(rows, Tile.plan(rows, width).rows)))


def _launch(
    x: Tensor, k: Tensor, sums: Tensor, d_x: Tensor | None, d_k: Tensor | None, manifold: str
) -> None:
    sets, rows, width = x.shape
    tile, runs = Tile.plan(rows, width), _runs(x)
    form = "lorentz" if manifold == "lorentz" else "hnn"
    arguments = dense(x), k, sums, d_x, d_k, rows, runs, width, form, tile
    launch(point_sums_kernel, sets * runs * tile.chunks, *arguments, warps=WARPS)
