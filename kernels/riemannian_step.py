"""An optimiser's step, in place, on all rows or on the distinct ones that `indices` names.

It is a pass of row_tile.py whose scalar stage also updates the mean squares.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc"

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import compensated
from .formulas.elementary import reciprocal
from .formulas.radial import load_curvature, rim_of
from .formulas.riemannian_step import (
    plus_scaled,
    retract_and_transport,
    riemannian_gradient,
    scaled,
    sources,
)
from .formulas.skeleton import RowShape, with_basis, with_times
from .formulas.sparse import filled
from .language import constant, inline, repeated, store
from .launch import VECTOR_BYTES, blocks, launch, planned
from .row_layout import LANES, RowTile, at_rows, read, thread_rows
from .row_tile import combine, tile_products, tile_times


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
    *,
    rates_at: Any,  # the position of each rate, as the attribute of its name
) -> Tensor:
    count, width = gradient.shape
    tensors = x, gradient.contiguous(), momentum, mean_square, max_square
    vectors = [t for t in tensors[:3] if t is not None]
    # Columns of a wider tensor allow only the loads that are aligned in every row.
    vector = math.gcd(*(t.stride(0) for t in vectors), *map(_widest_load, vectors))
    compensates = compensated.suits(x.device) and all(t.dtype != torch.float64 for t in vectors)
    shape, tile = _plan(manifold, x.dtype, len(vectors), count, width, vector, compensates)
    strides = (0 if t is None else t.stride(0) for t in tensors)
    arguments = *tensors, indices, k, rates, count, len(x), *strides
    constants = rates_at, nesterov, shape, tile
    launch(riemannian_step_kernel, blocks(count, tile.rows), *arguments, *constants, warps=1)
    return x


def _widest_load(x: Tensor) -> int:
    return 1 if x.data_ptr() % VECTOR_BYTES else VECTOR_BYTES // x.element_size()


@planned
def _plan(
    manifold: str,
    dtype: torch.dtype,
    vectors: int,
    count: int,
    width: int,
    vector: int,
    compensates: bool,
) -> tuple[RowShape, RowTile]:
    has_time, rim = manifold == "lorentz", rim_of(dtype)
    shape = RowShape(after_x=vectors - 1, has_time=has_time, options=_ExpmapOptions(), rim=rim)
    sizes = count, width, VECTOR_BYTES // vector, LANES
    return shape, RowTile.for_a_warp(shape, *sizes, double=True, compensated=compensates)


@triton.jit(do_not_specialize=["count", "row_count"])
def riemannian_step_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    momentum: tl.tensor,
    mean_square: tl.tensor,
    max_square: tl.tensor,
    indices: tl.tensor,
    k: tl.tensor,
    rates: tl.tensor,
    count: tl.int64,
    row_count: tl.int64,
    X_STRIDE: tl.constexpr,
    GRADIENT_STRIDE: tl.constexpr,
    MOMENTUM_STRIDE: tl.constexpr,
    MEAN_STRIDE: tl.constexpr,
    MAX_STRIDE: tl.constexpr,
    AT: tl.constexpr,  # the positions in `rates`
    NESTEROV: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE.rows
    rows = tl.minimum(count - first, TILE.rows).to(tl.int32)
    updated = (_vector(x, X_STRIDE, first, indices, row_count),)
    given = updated + (_vector(gradient, GRADIENT_STRIDE, first, None, row_count),)
    if momentum is not None:
        updated += (_vector(momentum, MOMENTUM_STRIDE, first, indices, row_count),)
        given += (updated[1],)
    dots, traits = tile_products(given, rows, SHAPE, TILE)
    times = tile_times(given, rows, SHAPE, TILE)
    products = with_basis(with_times(dots, times, SHAPE), 0, len(given), SHAPE)
    gram, zero = [row[: len(given)] for row in products], constant(0, dots[0])
    vectors = sources(times if SHAPE.has_time else repeated(zero, len(given)))

    weight_decay = zero + tl.load(rates + AT.weight_decay)
    momentum_decay = zero + tl.load(rates + AT.momentum_decay)
    momentum_gain = zero + tl.load(rates + AT.momentum_gain)
    step_size = zero + tl.load(rates + AT.step_size)
    curvature = load_curvature(k)
    point = vectors[0]
    euclidean = plus_scaled(vectors[1], point, weight_decay)
    slope, square = riemannian_gradient(point, euclidean, gram, curvature, SHAPE)
    average = scaled(slope, momentum_gain)
    if momentum is not None:
        average = plus_scaled(average, vectors[2], momentum_decay)
    basis = point, average
    if NESTEROV:
        basis += (plus_scaled(slope, average, momentum_decay),)
    if mean_square is not None:
        of_mean = (_vector(mean_square, MEAN_STRIDE, first, indices, row_count),)
        places, live = at_rows(of_mean, thread_rows(TILE), rows)
        square_decay = tl.load(rates + AT.square_decay)
        mean = read(places[0], live, "").to(tl.float64) * square_decay + square * (1 - square_decay)
        _replace(places[0], mean, live)
        if max_square is not None:
            of_max = (_vector(max_square, MAX_STRIDE, first, indices, row_count),)
            place = at_rows(of_max, thread_rows(TILE), rows)[0][0]
            largest = read(place, live, "").to(tl.float64)
            mean = tl.where(mean < largest, largest, mean)
            _replace(place, mean, live)
        corrected = mean * tl.load(rates + AT.square_correction)
        step_size *= reciprocal(tl.sqrt(corrected) + tl.load(rates + AT.eps))

    coefficients = ()
    results = retract_and_transport(basis, step_size * -1, gram, curvature, SHAPE)
    for i in tl.static_range(len(updated)):
        coefficients += (filled(results[i][0], zero) + repeated(results[i][1], SHAPE.has_time * 1),)
    tl.debug_barrier()  # a time is read by one thread, and written by another
    combine(coefficients, given, traits, updated, rows, SHAPE, TILE, "evict_first")


@inline
def _vector(
    pointer: tl.tensor,
    STRIDE: tl.constexpr,
    first: tl.tensor,
    indices: tl.tensor,
    row_count: tl.tensor,
) -> tl.tuple:
    """Describes a vector of the step as row_layout.py takes it, with or without indices."""
    if indices is None:
        vector = pointer + first * STRIDE, STRIDE
    else:
        vector = pointer, STRIDE, indices + first, row_count
    return vector


@inline
def _replace(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores over a value after a barrier, since other threads may yet read the old one."""
    tl.debug_barrier()
    store(pointer, value, mask)
