"""The one kernel of all row ops, and its launcher."""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import compensated
from .formulas.radial import Limit, load_curvature, load_numbers, rim_of
from .formulas.skeleton import RowOp, RowShape
from .language import TRITON_3_6, inline, prefetch, replaced
from .launch import blocks, dense, dense_rows, launch, multiprocessors, planned
from .program_sums import program_sums
from .row_layout import LANES, WARP_GROUPS, RowTile, thread_rows, vectors_of
from .row_tile import row_pass

OPERANDS = ("x", "y", "z", "k", "scalar", "lam")

_SLOTS = tl.constexpr(32)  # enough for the gradients of k, the scalar and lam
# What a multiprocessor may have read and not yet read again: about its L1, and its share of the L2.
_CACHE_BYTES = 256 * 1024
_FETCHED_BYTES = tl.constexpr(64)  # what the L2 reads from memory at a time
_MOST_PROGRAMS = 64  # for each multiprocessor


@inline
def _prefetch_rows(
    operand: tl.tensor, first: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr
) -> None:
    if STRIDE > 0:
        SPACING: tl.constexpr = 8 * _FETCHED_BYTES // operand.dtype.element_ty.primitive_bitwidth
        for start in range(0, count * STRIDE, 32 * SPACING):
            place = tl.minimum(start + tl.arange(0, 32) * SPACING, count * STRIDE - 1)
            prefetch(operand + first * STRIDE + place)


@inline
def _from_row(numbers: tl.tensor, first: tl.tensor) -> tl.tuple:
    found = ()
    if numbers is not None:
        found = (numbers + first,)
    return found


@triton.jit(do_not_specialize=["rows"])
def row_kernel(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    k: tl.tensor,
    scalar: tl.tensor,
    lam: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    d_x: tl.tensor,
    d_y: tl.tensor,  # of a bias: [programs, width], zeros
    d_z: tl.tensor,  # likewise
    d_params: tl.tensor,  # [programs, _SLOTS], or None if no parameter needs a gradient
    d_k: tl.tensor,  # these two are None unless they have a gradient for each row
    d_scalar: tl.tensor,
    rows: tl.int64,
    X_STRIDE: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    OP: tl.constexpr,
    DELICATE: tl.constexpr,
    PREFETCH: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    params = ()
    for m in tl.static_range(SHAPE.manifolds):
        params += (load_curvature(k if m == 0 else k + m).to(TILE.dtype),)
    if scalar is not None:  # like a curvature, it becomes NaN if it is not finite
        params += (load_curvature(scalar).to(TILE.dtype),)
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
            start = (program if SHAPE.has_bias else first) * TILE.width
            if y is not None:
                targets += ((d_y + start, TILE.width),)
            if z is not None:
                targets += ((d_z + start, TILE.width),)
        count = tl.minimum(rows - first, TILE.rows).to(tl.int32)
        if PREFETCH:
            _prefetch_rows(x, first, count, X_STRIDE)
            _prefetch_rows(y, first, count, Y_STRIDE)
            _prefetch_rows(z, first, count, Z_STRIDE)
            _prefetch_rows(result, first, count, RESULT_STRIDE * SHAPE.backward)
        own, d_own = params, ()
        if SHAPE.k_by_row:
            own = replaced(own, 0, load_numbers(k + first, thread_rows(TILE), count))
        if SHAPE.scalar_by_row:
            own = replaced(own, 1, load_numbers(scalar + first, thread_rows(TILE), count))
        if d_k is not None or d_scalar is not None:
            d_own = _from_row(d_k, first), _from_row(d_scalar, first)
        d = row_pass(
            OP, own, sources, targets, numbers, count, SHAPE, TILE, "evict_first", d_own, DELICATE
        )
        for p in tl.static_range(len(d)):
            sums += tl.where(slot == SHAPE.fixed_params + p, d[p], 0.0).to(tl.float64)
        if SHAPE.backward and SHAPE.has_bias:
            tl.debug_barrier()
        first += tl.num_programs(0) * TILE.rows
    if d_params is not None:
        tl.store(d_params + program * _SLOTS + slot, sums)


class _Plan(NamedTuple):
    shape: RowShape
    tile: RowTile  # of one warp
    programs: int
    prefetches: bool


@dataclass(frozen=True, kw_only=True)
class RowCall:
    """A row op on its operands, which have the names of the kernel's arguments."""

    op: RowOp
    result_dims: int  # 1, 2 or 3, for a result `[N]`, `[N, d]` or `[N, M, d]`
    x: Tensor  # [N, d], [N, M, d] or [N, 1, d]
    y: Tensor | None = None  # [N, d], or a bias [d]
    z: Tensor | None = None  # of the shape of y
    k: Tensor | None = None  # [M], or [N] if x is [N, d]
    scalar: Tensor | None = None  # [1] or [N]
    lam: Tensor | None = None  # [M, M]
    projected: bool = False  # a result in a ball is kept off its boundary
    options: Any = None  # a frozen dataclass of the op's flags
    registers: int | None = None  # of a thread; by default the assembler chooses

    def forward(self) -> Tensor:
        return self.prepare_forward()(self.x, self.y, self.z, self.k, self.scalar, self.lam)

    def backward(self, grad: Tensor, needed: Container[str]) -> dict[str, Tensor]:
        """The gradients of the `needed` operands, by name."""
        return self.prepare_backward(needed)(
            grad, self.x, self.y, self.z, self.k, self.scalar, self.lam
        )

    def prepare_forward(self) -> Callable[..., Tensor]:
        """`forward` as a function of the OPERANDS, for any that differ from these only in value."""
        plan, (rows, *_, width) = self._plan(backward=False), self.x.shape
        row = {1: (), 2: (width,), 3: (plan.shape.outputs, width)}[self.result_dims]
        run, stride = self._launcher(plan), math.prod(row)

        def forward(x: Tensor, *others: Any) -> Tensor:
            out = x.new_empty(rows, *row)
            run(x, *others, out, stride, None, None, None, None, None, None)
            return out

        return forward

    def prepare_backward(self, needed: Container[str]) -> Callable[..., dict[str, Tensor]]:
        """As `prepare_forward`, for `backward`. Its function takes the incoming gradient first."""
        plan = self._plan(backward=True, fixed_k="k" not in needed and "scalar" not in needed)
        (shape, tile, programs, _), run = plan, self._launcher(plan)
        by_row = {"k": shape.k_by_row, "scalar": shape.scalar_by_row}
        of_each_row = [name for name in by_row if by_row[name] and name in needed]
        has_sums = any(n in needed and n not in of_each_row for n in ("k", "scalar", "lam"))

        def backward(
            grad: Tensor, x: Tensor, y: Any, z: Any, k: Any, scalar: Any, lam: Any
        ) -> dict[str, Tensor]:
            d = {"x": x.new_empty(x.shape)}
            others = [(name, vector) for name, vector in (("y", y), ("z", z)) if vector is not None]
            for name, vector in others:
                if shape.has_bias:
                    d[name] = x.new_zeros(programs, tile.width, dtype=torch.float64)
                else:
                    d[name] = vector.new_empty(vector.shape)
            d_params: Any = None
            if has_sums:
                d_params = x.new_empty(programs, _SLOTS.value, dtype=torch.float64)
            result = dense_rows(grad) if shape.outputs else (dense(grad), 1)
            for name in of_each_row:
                d[name] = x.new_empty(x.shape[0], dtype=torch.float64)
            gradients = d["x"], d.get("y"), d.get("z"), d_params, d.get("k"), d.get("scalar")
            run(x, y, z, k, scalar, lam, *result, *gradients)

            # The gradients that all rows share: each one's operand, and where the programs put it.
            shared = [
                ("k", k, d_params, 0),
                ("scalar", scalar, d_params, shape.manifolds),
                ("lam", lam, d_params, shape.manifolds + shape.has_scalar),
            ]
            if shape.has_bias:
                shared += [(name, vector, d[name], 0) for name, vector in others]
            parts = []
            for name, operand, sums, first in shared:
                if operand is not None and name in needed and name not in of_each_row:
                    d[name] = operand.new_empty(operand.shape)
                    parts.append((sums, first, d[name]))
            program_sums(parts)
            return {name: gradient for name, gradient in d.items() if name in needed}

        return backward

    def _plan(self, *, backward: bool, fixed_k: bool = False) -> _Plan:
        x, y, k = self.x, self.y, self.k
        has_bias = y is not None and y.dim() == 1
        others = (y is not None) + (self.z is not None)
        curvatures, by_row = None if k is None else k.shape[0], (False, False)
        if x.dim() == 2 and self.result_dims < 3:  # it is on one manifold
            by_row = _is_by_row(k), _is_by_row(self.scalar)
            curvatures = None if k is None else 1
        operands = x.shape, x.dtype, has_bias, others, curvatures, by_row
        settings = self.op, self.result_dims, self.projected, self.options
        given = self.scalar is not None, self.lam is not None
        card = multiprocessors(x.device), compensated.suits(x.device)
        return _plan(*operands, *settings, *given, backward, fixed_k, *card)

    def _launcher(self, plan: _Plan) -> Callable[..., None]:
        """Returns the function that launches this plan. It keeps none of this call's tensors."""
        shape, tile, programs, prefetches = plan
        formula = self.op.adjoint if shape.backward and not shape.dual else self.op.formula
        settings = formula, self.op.delicate, prefetches, shape, tile
        rows, registers = self.x.shape[0], self.registers
        if TRITON_3_6 and tile.compensated:  # its assembler would spill to stay at a round number
            registers = registers or 255

        def run(
            x: Tensor,
            y: Any,
            z: Any,
            k: Any,
            scalar: Any,
            lam: Any,
            result: Tensor,
            stride: int,
            *d: Any,
        ) -> None:
            x, x_stride = dense_rows(x)
            y_stride = z_stride = 0
            if y is not None:
                y, y_stride = (dense(y), 0) if shape.has_bias else dense_rows(y)
            if z is not None:
                z, z_stride = (dense(z), 0) if shape.has_bias else dense_rows(z)
            tensors = x, y, z, k, scalar, None if lam is None else lam.contiguous(), result, *d
            constants = x_stride, y_stride, z_stride, stride, *settings
            launch(row_kernel, programs, *tensors, rows, *constants, warps=1, registers=registers)

        return run


def _is_by_row(numbers: Tensor | None) -> bool:
    return numbers is not None and numbers.shape[0] != 1


@planned
def _plan(
    size: torch.Size,  # of x
    dtype: torch.dtype,
    has_bias: bool,
    others: int,  # how many of y and z there are
    curvatures: int | None,
    by_row: tuple[bool, bool],  # of k and of the scalar
    op: RowOp,
    result_dims: int,
    projected: bool,
    options: Any,
    has_scalar: bool,
    has_lam: bool,
    backward: bool,
    fixed_k: bool,
    processors: int,
    compensates: bool,
) -> _Plan:
    rows, width, manifolds = size[0], size[-1], curvatures or 1
    shape = RowShape(
        from_x=size[1] if len(size) == 3 else 1,
        outputs={1: 0, 2: 1, 3: manifolds}[result_dims],
        manifolds=manifolds,
        has_scalar=has_scalar,
        k_by_row=by_row[0],
        scalar_by_row=by_row[1],
        has_bias=has_bias,
        z_is_bias=has_bias and others == 2,
        after_x=0 if has_bias else others,
        dual=op.adjoint is None,
        y_sign=op.y_sign,
        rectified=op.rectified,
        has_time=op.has_time,
        tangent=op.tangent,
        options=options,
        rim=rim_of(dtype) if projected else Limit(-math.inf, math.inf),
        unit=distance_unit(curvatures),
        backward=backward,
        fixed_k=fixed_k,
    )
    singular = width == 1 and has_lam  # fusion's Gram matrix has rank 1
    double = not op.limited or dtype == torch.float64 or singular
    compensates = compensates and not op.limited and dtype != torch.float64
    row_bytes = (shape.inputs - shape.biases + shape.outputs * backward) * width * dtype.itemsize
    batches = _CACHE_BYTES // (WARP_GROUPS * row_bytes)
    # Half a tile lets twice the warps share the cache. Two threads then run each row's scalar
    # stage, which is cheap in float32 alone.
    steps = LANES if double or batches >= 8 * LANES else LANES // 2
    tile = RowTile.for_a_warp(
        shape, rows, width, dtype.itemsize, steps, double=double, compensated=compensates
    )
    # A multiprocessor holds 8 warps whatever their registers. With more, the programs take
    # turns, which evens out their ends. But no more may run than have their rows in the cache.
    fitting = _CACHE_BYTES // (tile.rows * row_bytes)
    resident = _MOST_PROGRAMS if fitting >= 16 else 8 if fitting >= 8 else 4
    # Few warps keep enough bytes in flight only if each asks for its whole tile at once.
    programs = min(blocks(rows, tile.rows), resident * processors)
    return _Plan(shape, tile, programs, prefetches=resident < _MOST_PROGRAMS)


def distance_unit(k: object) -> float:
    """With no curvature a distance is Euclidean, which is half of d_0 = 2‖x - y‖."""
    return 0.5 if k is None else 1.0
