"""What follows the matrix product of points and hyperplanes: the logits, and from those the point
of a Poincaré linear layer.

A program owns tiles of rows, and walks along each. In backward it keeps sums of its own for the
planes, so the results are the same on every run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.elementary import at_most
from .formulas.planes import arcsine, coordinate, into_ball, plane_terms, point_terms, tangent_terms
from .formulas.radial import load_curvature, rim_of
from .language import accumulate, constant, inline, store, total
from .launch import blocks, dense, launch, multiprocessors, tile_size, working_dtype

WARPS = 4


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int

    @classmethod
    def plan(cls, rows: int, columns: int) -> "Tile":
        """Chooses the tile. On a GPU, a thread has four elements."""
        return cls(tile_size(16, rows, 256), tile_size(32, columns, 256))


@inline
def _rows(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, length: tl.constexpr) -> tl.tuple:
    return matrix + row * length, row < rows, tl.full((), length, tl.int32)


@inline
def _place(rows: tl.tuple, start: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The pointers and the mask of a tile of `_rows`, from the column `start` on."""
    column = start + tl.arange(0, TILE.columns)[None, :]
    return rows[0] + column, rows[1] & (column < rows[2])


@inline
def _read(rows: tl.tuple, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    pointers, mask = _place(rows, start, TILE)
    return _widened(tl.load(pointers, mask, other=0))


@inline
def _write(rows: tl.tuple, start: tl.tensor, value: tl.tensor, TILE: tl.constexpr) -> None:
    pointers, mask = _place(rows, start, TILE)
    store(pointers, value, mask)


@inline
def _widened(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@triton.jit(do_not_specialize=["columns"])
def plane_terms_kernel(
    sizes: tl.tensor,
    offsets: tl.tensor,
    k: tl.tensor,
    terms: tl.tensor,  # [3, columns]: gains, offsets and scales
    slopes: tl.tensor,  # [3, 3, columns]: theirs in the size, the offset and k. None in forward
    columns: tl.int64,
    FORM: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    live = column < columns
    size = _widened(tl.load(sizes + column, live, other=1)).to(tl.float64)
    offset = _widened(tl.load(offsets + column, live, other=0)).to(tl.float64)
    curvature = load_curvature(k)
    for direction in range(1 if slopes is None else 3):
        one = constant(1, size)
        found = plane_terms(
            (size, one * (direction == 0)),
            (offset, one * (direction == 1)),
            (curvature, one * (direction == 2)),
            FORM,
        )
        for i in tl.static_range(3):
            store(terms + i * columns + column, found[i][0], live)
            if slopes is not None:
                tl.store(slopes + (direction * 3 + i) * columns + column, found[i][1], live)


@triton.jit(do_not_specialize=["rows"])
def plane_logits_kernel(
    x: tl.tensor,
    products: tl.tensor,
    terms: tl.tensor,
    k: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    d_x: tl.tensor,  # it and the next three are None in forward
    d_products: tl.tensor,
    d_terms: tl.tensor,  # [programs, 3, columns], from zeros
    d_k: tl.tensor,  # [rows]
    rows: tl.int64,
    columns: tl.constexpr,
    width: tl.constexpr,
    FORM: tl.constexpr,
    RIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    REAL: tl.constexpr = terms.dtype.element_ty
    wide_k, program = load_curvature(k), tl.program_id(0).to(tl.int64)
    first = program * TILE.rows
    while first < rows:
        row = (first + tl.arange(0, TILE.rows))[:, None]
        points, own = _rows(x, row, rows, width), _rows(result, row, rows, columns)
        # In float64, since 1 + k‖x‖² cancels near the boundary.
        norm2 = tl.full((TILE.rows, 1), 0, tl.float64)
        for start in range(0, width, TILE.columns):
            part = _read(points, start, TILE).to(tl.float64)
            norm2 += total(part * part, 1)[:, None]
        if FORM == "tangent":
            of_gain, of_height = tangent_terms(wide_k * norm2, wide_k, RIM)
        else:
            of_gain, of_height = point_terms(wide_k * norm2, FORM)
        gain, height = of_gain[0].to(REAL), of_height[0].to(REAL)
        d_gain = tl.full((TILE.rows, TILE.columns), 0, REAL)
        d_height, by_k = d_gain, d_gain
        for start in range(0, columns, TILE.columns):
            column = start + tl.arange(0, TILE.columns)[None, :]
            live = column < columns
            plane_gain = tl.load(terms + column, live, other=0)
            offset = tl.load(terms + columns + column, live, other=0)
            scale = tl.load(terms + 2 * columns + column, live, other=0)
            product = _read(_rows(products, row, rows, columns), start, TILE)
            along = product * plane_gain
            arc, slope, arc_by_k = arcsine(gain * along - height * offset, wide_k.to(REAL))
            if d_x is None:
                _write(own, start, scale * arc, TILE)
            else:
                g = _read(own, start, TILE)
                d_u = g * scale * slope
                _write(_rows(d_products, row, rows, columns), start, gain * d_u * plane_gain, TILE)
                d_gain += d_u * along
                d_height -= d_u * offset
                by_k += g * scale * arc_by_k
                of_plane = gain * d_u * product, -height * d_u, g * arc
                for i in tl.static_range(3):
                    sums = d_terms + (program * 3 + i) * columns + column
                    accumulate(sums, total(of_plane[i], 0)[None, :], live)
        if d_x is not None:
            d_z = (
                total(d_gain, 1)[:, None] * of_gain[1] + total(d_height, 1)[:, None] * of_height[1]
            )
            tl.store(d_k + row, total(by_k, 1)[:, None] + d_z * norm2, row < rows)
            factor = (2 * wide_k * d_z).to(REAL)
            for start in range(0, width, TILE.columns):
                _write(
                    _rows(d_x, row, rows, width), start, factor * _read(points, start, TILE), TILE
                )
            tl.debug_barrier()
        first += tl.num_programs(0) * TILE.rows


@triton.jit(do_not_specialize=["rows"])
def logits_to_point_kernel(
    v: tl.tensor,
    k: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    d_v: tl.tensor,  # it and the next are None in forward
    d_k: tl.tensor,  # [rows]
    rows: tl.int64,
    width: tl.constexpr,
    RIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if v.dtype.element_ty == tl.float64 else tl.float32
    row = (tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows))[:, None]
    logits, own = _rows(v, row, rows, width), _rows(result, row, rows, width)
    given_k = load_curvature(k)
    curvature = at_most(given_k, 0).to(REAL)
    tops = tl.full((TILE.rows, TILE.columns), 0, REAL)
    squares, along, by_k = tops, tops, tops
    for start in range(0, width, TILE.columns):
        tops = tl.maximum(tops, tl.abs(_read(logits, start, TILE)))
    top = tl.max(tops, 1)[:, None]
    for start in range(0, width, TILE.columns):
        w = coordinate(_read(logits, start, TILE), top, curvature)[0]
        squares += w * w
        if d_v is not None:
            along += w * _read(own, start, TILE)
    square = total(squares, 1)[:, None]
    factor, slope = into_ball(curvature * square, RIM)
    d_z = total(along, 1)[:, None] * slope
    for start in range(0, width, TILE.columns):
        w, w_by_logit, w_by_k = coordinate(_read(logits, start, TILE), top, curvature)
        if d_v is None:
            _write(own, start, factor * w, TILE)
        else:
            d_w = factor * _read(own, start, TILE) + 2 * curvature * d_z * w
            _write(_rows(d_v, row, rows, width), start, d_w * w_by_logit, TILE)
            by_k += d_w * w_by_k
    if d_v is not None:
        of_row = total(by_k, 1)[:, None] + d_z * square
        store(d_k + row, tl.where(given_k > 0, 0.0, of_row), row < rows)


def logits_forward(
    x: Tensor, products: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str
) -> Tensor:
    return _logits(x.dtype, x, products, sizes, offsets, k, form)


def _logits(
    dtype: torch.dtype,
    x: Tensor,
    products: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    k: Tensor,
    form: str,
) -> Tensor:
    out, tile = x.new_empty(products.shape, dtype=dtype), Tile.plan(*products.shape)
    terms = _plane_terms(x, sizes, offsets, k, form, None)
    arguments = (dense(x), dense(products), terms, k, out, *[None] * 4, *out.shape, x.shape[1])
    constants = form, rim_of(x.dtype), tile
    launch(plane_logits_kernel, blocks(len(x), tile.rows), *arguments, *constants, warps=WARPS)
    return out


def logits_backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    products: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    k: Tensor,
    form: str,
) -> tuple[Tensor, ...]:
    (rows, columns), tile = products.shape, Tile.plan(*products.shape)
    programs = min(blocks(rows, tile.rows), 8 * multiprocessors(x.device))
    slopes = k.new_empty(3, 3, columns)
    terms = _plane_terms(x, sizes, offsets, k, form, slopes)
    d_x, d_products = x.new_empty(x.shape), products.new_empty(products.shape)
    d_terms, d_k = terms.new_zeros(programs, 3, columns), k.new_empty(rows)
    arguments = (dense(x), dense(products), terms, k, dense(grad), d_x, d_products, d_terms, d_k)
    launch(
        plane_logits_kernel,
        programs,
        *arguments,
        rows,
        columns,
        x.shape[1],
        form,
        rim_of(x.dtype),
        tile,
        warps=WARPS,
    )
    by = slopes * d_terms.sum(0, dtype=torch.float64)
    return d_x, d_products, by[0].sum(0), by[1].sum(0), d_k.sum(0, keepdim=True) + by[2].sum()


def _plane_terms(
    x: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str, slopes: Tensor | None
) -> Tensor:
    columns, size = len(sizes), 32 * WARPS
    terms = x.new_empty(3, columns, dtype=working_dtype(x))
    arguments = (dense(sizes), dense(offsets), k, terms, slopes, columns, form, size)
    launch(plane_terms_kernel, blocks(columns, size), *arguments, warps=WARPS)
    return terms


def point_forward(x: Tensor, *planes: Any) -> Tensor:
    """Both kernels in turn. The logits between them last only for this call."""
    logits, k = _logits(working_dtype(x), x, *planes), planes[-2]
    out = x.new_empty(logits.shape)
    _launch_point(logits, k, out, None, None)
    return out


def point_backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, *planes: Any
) -> tuple[Tensor, ...]:
    logits, k = _logits(working_dtype(x), x, *planes), planes[-2]
    d_logits, d_k = torch.empty_like(logits), k.new_empty(len(x))
    _launch_point(logits, k, dense(grad), d_logits, d_k)
    *others, of_logits = logits_backward(d_logits, needs, x, *planes)
    return *others, of_logits + d_k.sum()


def _launch_point(
    v: Tensor, k: Tensor, result: Tensor, d_v: Tensor | None, d_k: Tensor | None
) -> None:
    tile = Tile.plan(*v.shape)
    arguments = (dense(v), k, result, d_v, d_k, *v.shape, rim_of(v.dtype), tile)
    launch(logits_to_point_kernel, blocks(len(v), tile.rows), *arguments, warps=WARPS)
