"""The kernel and the launcher of the row ops: the maps, dist, fusion and geoopt's methods."""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.radial import load_curvature
from .formulas.row_op import RowShape
from .launch import blocks, dense, dense_rows, launch, multiprocessors, tile_size
from .row_pass import LANES, RowTile, row_pass, vectors_of

_SLOTS = tl.constexpr(32)  # room for the gradients of k and lam
# What a multiprocessor may have read and not yet read again: about its L1, and its share of the L2.
_CACHE_BYTES = 256 * 1024


@triton.jit(do_not_specialize=["rows"])
def row_kernel(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    k: tl.tensor,
    lam: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    d_x: tl.tensor,
    d_y: tl.tensor,  # of a bias: [programs, width], zeros
    d_z: tl.tensor,
    d_params: tl.tensor,  # [programs, _SLOTS]
    rows: tl.int64,
    X_STRIDE: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    OP: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    params = ()
    for m in tl.static_range(SHAPE.manifolds):
        params += (load_curvature(k if m == 0 else k + m).to(TILE.dtype),)
    if lam is not None:
        for i in tl.static_range(SHAPE.manifolds * SHAPE.manifolds):
            params += (tl.load(lam + i).to(TILE.dtype),)
    slot = tl.arange(0, _SLOTS)
    sums = tl.full((_SLOTS,), 0, tl.float64)

    program = tl.program_id(0).to(tl.int64)
    first = program * TILE.rows
    while first < rows:
        sources = vectors_of(x + first * X_STRIDE, X_STRIDE, SHAPE.from_x, TILE.width)
        if y is not None:
            sources += ((y + first * Y_STRIDE, Y_STRIDE),)
        if z is not None:
            sources += ((z + first * Z_STRIDE, Z_STRIDE),)
        numbers = result + first * RESULT_STRIDE
        targets = vectors_of(numbers, RESULT_STRIDE, SHAPE.outputs, TILE.width)
        if SHAPE.backward:
            sources += targets
            size = SHAPE.from_x * TILE.width
            targets = vectors_of(d_x + first * size, size, SHAPE.from_x, TILE.width)
            if y is not None:
                targets += (
                    (d_y + (program if SHAPE.has_bias else first) * TILE.width, TILE.width),
                )
            if z is not None:
                targets += ((d_z + first * TILE.width, TILE.width),)
        count = tl.minimum(rows - first, TILE.rows).to(tl.int32)
        d = row_pass(OP, params, sources, targets, numbers, count, SHAPE, TILE, "evict_first")
        for p in tl.static_range(len(d)):
            sums += tl.where(slot == p, d[p], 0.0).to(tl.float64)
        if SHAPE.backward and SHAPE.has_bias:
            tl.debug_barrier()
        first += tl.num_programs(0) * TILE.rows
    if SHAPE.backward:
        tl.store(d_params + program * _SLOTS + slot, sums)


class RowGradients(NamedTuple):
    x: Tensor
    y: Tensor | None
    k: Tensor
    lam: Tensor | None
    z: Tensor | None


class RowCall(NamedTuple):
    """A row op on `x [N, d]` or `[N, from_x, d]`, and a bias `y [d]` or vectors `y, z [N, d]`."""

    forward_op: Any
    backward_op: Any
    shape: RowShape
    double: bool  # compute in float64
    x: Tensor
    k: Tensor | None
    y: Tensor | None = None
    lam: Tensor | None = None
    z: Tensor | None = None

    def forward(self) -> Tensor:
        x, outputs = self.x, self.shape.outputs
        row = () if outputs == 0 else x.shape[1:] if x.dim() == 2 else (outputs, x.shape[2])
        out = x.new_empty(x.shape[0], *row)
        self._launch(self.shape, *self._plan(self.shape), (out, out.shape[1:].numel()))
        return out

    def backward(self, grad: Tensor) -> RowGradients:
        x, y, shape = self.x, self.y, replace(self.shape, backward=True)
        tile, programs = self._plan(shape)
        d_x, d_y = x.new_empty(x.shape), None
        if y is not None and shape.has_bias:
            d_y = y.new_zeros(programs, tile.width, dtype=torch.float64)
        elif y is not None:
            d_y = y.new_empty(y.shape)
        d_z = None if self.z is None else self.z.new_empty(self.z.shape)
        d_params = x.new_empty(programs, _SLOTS.value, dtype=torch.float64)
        result = dense_rows(grad) if shape.outputs else (dense(grad), 1)
        self._launch(shape, tile, programs, result, d_x, d_y, d_z, d_params)

        if d_y is not None and shape.has_bias:
            d_y = d_y.sum(0)
        m = shape.manifolds
        d_lam = None if self.lam is None else d_params[:, m : m + m * m].sum(0).view(m, m)
        return RowGradients(d_x, d_y, d_params[:, :m].sum(0), d_lam, d_z)

    def _plan(self, shape: RowShape) -> tuple[RowTile, int]:
        """The tile of one warp, and the number of programs."""
        x = self.x
        rows, width, itemsize = x.shape[0], x.shape[-1], x.element_size()
        groups = tile_size(32 // LANES, blocks(rows, LANES), 256)
        tile = RowTile.plan(shape, width, itemsize, double=self.double, groups=groups, steps=LANES)
        fitting = _CACHE_BYTES // (tile.rows * (shape.sources - shape.has_bias) * width * itemsize)
        # 8 warps are resident at any register count. Many more take turns, and so end together.
        resident = 64 if fitting >= 16 else 8 if fitting >= 8 else 4
        return tile, min(blocks(rows, tile.rows), resident * multiprocessors(x.device))

    def _launch(
        self,
        shape: RowShape,
        tile: RowTile,
        programs: int,
        result: tuple[Tensor, int],
        d_x: Tensor | None = None,
        d_y: Tensor | None = None,
        d_z: Tensor | None = None,
        d_params: Tensor | None = None,
    ) -> None:
        x, x_stride = dense_rows(self.x)
        y, y_stride = self.y, 0
        if y is not None:
            y, y_stride = (dense(y), 0) if shape.has_bias else dense_rows(y)
        z, z_stride = (None, 0) if self.z is None else dense_rows(self.z)
        lam = None if self.lam is None else self.lam.contiguous()
        tensors = (x, y, z, self.k, lam, result[0], d_x, d_y, d_z, d_params)
        strides = (x_stride, y_stride, z_stride, result[1])
        op = self.backward_op if shape.backward else self.forward_op
        launch(row_kernel, programs, *tensors, self.x.shape[0], *strides, op, shape, tile, warps=1)
