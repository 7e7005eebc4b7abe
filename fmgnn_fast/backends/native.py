"""From an op's arguments to the call of csrc/calls.h: the one launcher of `cpu` and `cuda`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _C
from fmgnn_fast.backends.kernel import Gradients, Kernel, Pass, PreparingKernel
from fmgnn_fast.op_table import EVERY_OP, Op
from fmgnn_fast.op_table.arguments import Flag, Floats, Vectors
from fmgnn_fast.op_table.axes import row_axes

# It runs a prepared call on a list of tensors. csrc/bindings.h says how the fields point into it.
Launch = Callable[[list[Any]], None]
# bind(name of the kernel, device, fields of its call)
Bind = Callable[[str, torch.device, dict[str, Any]], Launch]

_DTYPES = {torch.float64: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
_HUGE_BYTES = 4 << 20


def kernels(backend: str, bind: Bind) -> dict[str, Kernel]:
    """Makes a `Kernel` for each op that the table declares for this back end."""
    return {
        name: (_SymmetricKernel if op.symmetric else _NativeKernel)(op, bind)
        for name, op in EVERY_OP.items()
        if backend in op.backends
    }


class _NativeKernel(PreparingKernel):
    def __init__(self, op: Op, bind: Bind) -> None:
        super().__init__()
        self._op, self._bind = op, bind
        positions = {name: position for position, name in enumerate(op.arguments)}
        self._options = [(positions[n], n, isinstance(a, Flag)) for n, a in op.options.items()]
        self._operands = [(positions[n], op.fields[n], a) for n, a in op.operands.items()]
        # For each field that is `Rows`, the number of leading axes that count its rows.
        self._row_axes = dict.fromkeys(
            () if op.result_into else ("out", "grad"), row_axes(op.result_axes)
        )
        for _, field, operand in self._operands:
            if isinstance(operand, Floats):
                self._row_axes[field] = self._row_axes[f"grad_{field}"] = row_axes(operand.axes)

    def prepare(self, values: Sequence[Any], needs: Sequence[bool] | None = None) -> Pass:
        return self._forward(values) if needs is None else self._backward(values, needs)

    def _forward(self, values: Sequence[Any], like: int = 0) -> Pass:
        """Prepares a forward pass, whose result has the dtype of the argument at `like`."""
        op, sizes = self._op, self._op.sizes_of(values)
        if not op.result:
            update = self._launch(sizes, values, {})
            return lambda values: update(values) or values[0]
        shape, dtype = op.result_shape(sizes), values[like].dtype
        fresh = _allocator(values[like], shape)
        if op.result_into or op.wide_result:
            dtype = torch.int64 if op.result_into else torch.float64
            fresh = partial(Tensor.new_empty, size=shape, dtype=dtype)
        if 0 in shape:
            return lambda values: fresh(values[like])
        out = self._result("out", len(values), dtype, shape)
        launch = self._launch(sizes, values, {"out": out})

        def forward(values: list[Any]) -> Tensor:
            values.append(out := fresh(values[like]))
            launch(values)
            return out

        return forward

    def _backward(self, values: Sequence[Any], needs: Sequence[bool]) -> Pass:
        if not values[-1].numel():
            return lambda values: [
                x.new_zeros(x.shape) if need else None
                for x, need in zip(values, needs, strict=False)
            ]
        results, allocators = {}, []
        for position, field, _ in self._operands:
            if needs[position]:
                x, name = values[position], f"grad_{field}"
                results[name] = self._result(name, len(values) + position, x.dtype, x.shape)
                allocators.append((position, _allocator(x, x.shape)))
        sizes, count = self._op.sizes_of(values), len(needs)
        if self._op.bilinear and not needs[1]:  # the first argument is then not read
            values = (None, *values[1:])
        launch = self._launch(sizes, values, results, grad_at=count)

        def backward(values: list[Any]) -> Gradients:
            gradients: list[Tensor | None] = [None] * count
            for position, fresh in allocators:
                gradients[position] = fresh(values[position])
            launch(values + gradients)
            return gradients

        return backward

    def _result(self, field: str, position: int, dtype: torch.dtype, shape: Sequence[int]) -> Any:
        """The field for a contiguous tensor."""
        leading = self._row_axes.get(field)
        if leading is None:
            return position
        return position, _DTYPES[dtype], math.prod(shape[leading:]) if leading else 0

    def _launch(
        self,
        sizes: dict[str, int],
        values: Sequence[Any],
        results: dict[str, Any],
        grad_at: int | None = None,
    ) -> Launch:
        op = self._op
        fields: dict[str, Any] = {"op": op.name} if op.formula else {}
        fields |= sizes | results
        for position, name, is_flag in self._options:
            fields[name] = bool(values[position]) if is_flag else values[position]
        # The tensors that the kernel takes in another form, each with its source and the way there.
        changes: list[tuple[int, int, Callable[[Tensor], Tensor]]] = []
        grad = [] if grad_at is None else [(grad_at, "grad", None)]
        for position, field, operand in (*self._operands, *grad):
            x, leading = values[position], self._row_axes.get(field)
            if x is None:
                if isinstance(operand, Vectors):  # a move by zero is the same as no bias
                    changes.append((position, 0, partial(Tensor.new_zeros, size=[sizes["width"]])))
                    fields[field] = position, _DTYPES[values[0].dtype], 0
            elif leading is None or x.is_contiguous():
                fields[field] = self._result(field, position, x.dtype, x.shape)
            else:
                change, stride = _to_dense_rows(x, leading)
                changes += [(position, position, change)] if change else []
                fields[field] = position, _DTYPES[x.dtype], stride
        launch = self._bind(op.kernel, values[grad_at or 0].device, fields)

        def launch_changed(values: list[Any]) -> None:
            for position, source, change in changes:
                values[position] = change(values[source])
            launch(values)

        return launch_changed if changes else launch


class _SymmetricKernel(_NativeKernel):
    """The kernel of an op whose x and y may be exchanged.

    Each task on all pairs holds a copy of y, so a far longer y changes places with x.
    """

    def prepare(self, values: Sequence[Any], needs: Sequence[bool] | None = None) -> Pass:
        if values[1].shape[-2] <= max(4 * values[0].shape[-2], 4096):
            return super().prepare(values, needs)
        if needs is None:
            forward = self._forward(_swapped(values), like=1)
            return lambda values: forward(_swapped(values)).mT.contiguous()

        def with_grad(values: Sequence[Any]) -> list[Any]:
            return [*_swapped(values[:-1]), values[-1].mT]

        backward = self._backward(with_grad(values), _swapped(needs))
        return lambda values: _swapped(backward(with_grad(values)))


def _swapped(values: Sequence[Any]) -> list[Any]:
    x, y, *others = values
    return [y, x, *others]


def _allocator(like: Tensor, shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Makes uninitialised results from tensors like this one, on huge pages if they are large."""
    size = math.prod(shape) * like.itemsize

    def on_huge_pages(like: Tensor) -> Tensor:
        tensor = like.new_empty(shape)
        _C.advise_huge_pages(tensor.data_ptr(), size)
        return tensor

    if size >= _HUGE_BYTES and like.is_cpu:
        return on_huge_pages
    # Torch parses these two forms in half the time of a list of sizes.
    if like.shape == tuple(shape) and like.is_contiguous() and 1 not in shape:
        return lambda like: torch.empty_like(like)
    return lambda like: like.new_empty(*shape)


def _to_dense_rows(x: Tensor, leading: int) -> tuple[Callable[[Tensor], Tensor] | None, int]:
    """The copy, if one is needed, that gives contiguous rows at even steps; and that step.

    The `leading` axes count the rows.
    """
    if leading == 0 or not x.numel():
        return Tensor.contiguous, 0
    first = (0,) * leading
    axes = [(x.shape[axis], x.stride(axis)) for axis in range(leading) if x.shape[axis] > 1]
    step = expected = axes[-1][1] if axes else 0
    for size, stride in reversed(axes):
        if stride != expected:
            break
        expected *= size
    else:
        if x[first].is_contiguous():
            return None, step
        if step == 0:
            return lambda x: x[first].contiguous(), 0
    return Tensor.contiguous, x.shape[leading:].numel()
