"""An optimiser's step, in place, on all rows or on the distinct ones that `indices` names.

A warp takes a tile of rows. It sums their inner products, finds the coefficients in float64, and
reads the rows again, from the cache, to write the new points and momenta.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .formulas.radial import rim_of
from .formulas.riemannian_step import retract_and_transport, riemannian_gradient, source
from .formulas.skeleton import RowShape
from .language import inline, inner, is_index, plus_scaled, scaled, store, total
from .launch import blocks, launch, power_of_two, tile_size

_TILE_ROWS, _TILE_COLUMNS = 32, 16


@dataclass(frozen=True)
class _ExpmapOptions:
    project: bool = True
    to_tangent: bool = True


def update(
    x: Tensor,
    gradient: Tensor,
    indices: Tensor | None,
    momentum: Tensor | None,
    mean_square: Tensor | None,
    max_square: Tensor | None,
    k: Tensor,
    rates: Tensor,
    manifold: str,
    nesterov: bool,
) -> Tensor:
    count, width = gradient.shape
    tile_rows = tile_size(_TILE_ROWS, count, 1024)
    tensors: dict[str, Any] = {"x": x, "gradient": gradient.contiguous(), "momentum": momentum}
    tensors |= {"mean_square": mean_square, "max_square": max_square}
    launch(
        riemannian_step_kernel,
        blocks(count, tile_rows),
        **tensors,
        **{f"{name}_stride": 0 if t is None else t.stride(0) for name, t in tensors.items()},
        indices=indices,
        k=k,
        rates=rates,
        count=count,
        row_count=len(x),
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=tile_size(min(_TILE_COLUMNS, power_of_two(width)), width, 256),
        NESTEROV=nesterov,
        SHAPE=RowShape(
            has_time=manifold == "lorentz", options=_ExpmapOptions(), rim=rim_of(x.dtype)
        ),
        warps=1,
    )
    return x


@triton.jit(do_not_specialize=["count", "row_count"])
def riemannian_step_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    momentum: tl.tensor,
    mean_square: tl.tensor,
    max_square: tl.tensor,
    x_stride: tl.tensor,
    gradient_stride: tl.tensor,
    momentum_stride: tl.tensor,
    mean_square_stride: tl.tensor,
    max_square_stride: tl.tensor,
    indices: tl.tensor,
    k: tl.tensor,
    rates: tl.tensor,
    count: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NESTEROV: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, present = position, position < count
    if indices is not None:
        row = tl.load(indices + position, present, other=0)
        present &= is_index(row, row_count)
    x_rows, gradient_rows = x + row * x_stride, gradient + position * gradient_stride
    # With no momentum its decay is 0, so any vector of the row can stand in for it.
    momentum_rows = gradient_rows
    if momentum is not None:
        momentum_rows = momentum + row * momentum_stride
    starts = x_rows, momentum_rows, gradient_rows

    zero = tl.zeros([ROWS], tl.float64)
    xx, xm, xg, mm, mg, gg = zero, zero, zero, zero, zero, zero
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        in_space = (column < WIDTH) & (column >= SHAPE.has_time * 1)
        v = _load_sources(starts, column, present[:, None] & in_space)
        xx, xm, xg = xx + _dot(v[0], v[0]), xm + _dot(v[0], v[1]), xg + _dot(v[0], v[2])
        mm, mg, gg = mm + _dot(v[1], v[1]), mg + _dot(v[1], v[2]), gg + _dot(v[2], v[2])
    gram = (xx, xm, xg), (xm, mm, mg), (xg, mg, gg)
    times = zero, zero, zero
    if SHAPE.has_time:
        times = _load(x_rows, present), _load(momentum_rows, present), _load(gradient_rows, present)

    # `rates` is in the order of the op table.
    weight_decay, momentum_decay = zero + tl.load(rates), zero + tl.load(rates + 1)
    momentum_gain, step_size = zero + tl.load(rates + 2), zero + tl.load(rates + 3)
    curvature = zero + tl.load(k)
    curvature += curvature - curvature  # one that is not finite becomes NaN
    point = source(0, times[0])
    euclidean = plus_scaled(source(2, times[2]), point, weight_decay)
    slope, square = riemannian_gradient(point, euclidean, gram, curvature, SHAPE)
    average = plus_scaled(scaled(source(1, times[1]), momentum_decay), slope, momentum_gain)
    direction = average
    if NESTEROV:
        direction = plus_scaled(slope, average, momentum_decay)
    if mean_square is not None:
        square_decay, place = tl.load(rates + 4), mean_square + row * mean_square_stride
        mean = _load(place, present) * square_decay + square * (1 - square_decay)
        _replace(place, mean, present)
        if max_square is not None:
            place = max_square + row * max_square_stride
            largest = _load(place, present)
            mean = tl.where(mean < largest, largest, mean)
            _replace(place, mean, present)
        step_size /= tl.sqrt(mean * tl.load(rates + 5)) + tl.load(rates + 6)
    new_point, new_momentum = retract_and_transport(
        point, scaled(direction, -step_size), average, gram, curvature, SHAPE
    )

    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = present[:, None] & (column < WIDTH)
        v = _load_sources(starts, column, inside)
        _replace(x_rows[:, None] + column, _combine(new_point, v, column, SHAPE), inside)
        if momentum is not None:
            store(momentum_rows[:, None] + column, _combine(new_momentum, v, column, SHAPE), inside)


@inline
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(pointer, mask, other=0)
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    return value.to(tl.float64)


@inline
def _load_sources(starts: tl.tuple, column: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return (
        _load(starts[0][:, None] + column, mask),
        _load(starts[1][:, None] + column, mask),
        _load(starts[2][:, None] + column, mask),
    )


@inline
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return total(a * b, 1)


@inline
def _combine(vector: tl.tuple, v: tl.tuple, column: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    result = inner(v, (vector[0][:, None], vector[1][:, None], vector[2][:, None]))
    if SHAPE.has_time:
        result = tl.where(column == 0, vector[3][:, None], result)
    return result


@inline
def _replace(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Several threads may have read the old value, and all must have it before it goes."""
    tl.debug_barrier()
    store(pointer, value, mask)
