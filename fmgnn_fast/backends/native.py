"""From an op's arguments to the call of csrc/calls.h: the one launcher of `cpu` and `cuda`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _C
from fmgnn_fast.backends.kernel import Gradients, Kernel
from fmgnn_fast.op_table import EVERY_OP
from fmgnn_fast.op_table.declaration import Floats, Op, Vectors, row_axes

# launch(name of the kernel, device, fields of its call)
Launch = Callable[[str, torch.device, dict[str, Any]], None]

_DTYPES = {torch.float64: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
_HUGE_BYTES = 4 << 20


def kernels(backend: str, launch: Launch) -> dict[str, Kernel]:
    """For each op that the table says the back end has."""
    launchers = {
        name: (_CdistLauncher if name == "cdist" else _Launcher)(op, launch)
        for name, op in EVERY_OP.items()
        if backend in op.backends
    }
    return {name: Kernel(one.forward, one.backward) for name, one in launchers.items()}


class _Launcher:
    def __init__(self, op: Op, launch: Launch) -> None:
        self._op, self._launch = op, launch
        positions = {name: position for position, name in enumerate(op.arguments)}
        self._options = [(positions[name], name) for name in op.options]
        self._operands = [(positions[n], op.fields[n], a) for n, a in op.operands.items()]
        # For each field that is `Rows`, the number of leading axes that count its rows.
        self._row_axes = dict.fromkeys(("out", "grad"), row_axes(op.result_axes))
        for _, field, operand in self._operands:
            if isinstance(operand, Floats):
                self._row_axes[field] = self._row_axes[f"grad_{field}"] = row_axes(operand.axes)

    def forward(self, *args: Any, like: Tensor | None = None) -> Tensor:
        sizes = self._op.sizes_of(args)
        if not self._op.result:
            self._run(sizes, args, {}, args[0].device)
            return args[0]
        out = _fresh(args[0] if like is None else like, self._op.result_shape(sizes))
        if out.numel():
            self._run(sizes, args, {"out": out}, out.device)
        return out

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        if not grad.numel():
            return [x.new_zeros(x.shape) if n else None for x, n in zip(args, needs, strict=True)]
        gradients: list[Tensor | None] = [None] * len(args)
        tensors = {"grad": grad}
        for position, field, _ in self._operands:
            if needs[position]:
                x = args[position]
                tensors[f"grad_{field}"] = gradients[position] = _fresh(x, x.shape)
        sizes = self._op.sizes_of(args)
        if self._op.bilinear and not needs[1]:  # the first argument is then not read
            args = (None, *args[1:])
        self._run(sizes, args, tensors, grad.device)
        return gradients

    def _run(
        self,
        sizes: dict[str, int],
        args: Sequence[Any],
        tensors: dict[str, Tensor],
        device: torch.device,
    ) -> None:
        """`tensors` gains the operands, and keeps any copy of one alive through the call."""
        op = self._op
        call: dict[str, Any] = {"op": op.name, **sizes} if op.formula else dict(sizes)
        for position, name in self._options:
            call[name] = args[position]
        for position, field, operand in self._operands:
            if args[position] is not None:
                tensors[field] = args[position]
            elif isinstance(operand, Vectors):  # a move by zero is the same as no bias
                tensors[field] = args[0].new_zeros(sizes["width"])
        for field, x in tensors.items():
            leading = self._row_axes.get(field)
            if leading is None:
                call[field] = x.data_ptr()
                continue
            if x.is_contiguous():
                stride = x.shape[leading:].numel() if leading else 0
            else:
                x = tensors[field] = _as_dense_rows(x, leading)
                stride = x.stride(0) if leading else 0
            call[field] = x.data_ptr(), _DTYPES[x.dtype], stride
        self._launch(op.kernel, device, call)


class _CdistLauncher(_Launcher):
    """Each task of cdist holds a copy of y, so a far longer y changes places with x."""

    def forward(self, *args: Any, like: Tensor | None = None) -> Tensor:
        x, y, k = args
        if _is_far_longer(y, x):
            return super().forward(y, x, k, like=x).mT.contiguous()
        return super().forward(x, y, k)

    def backward(self, grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        x, y, k = args
        if not _is_far_longer(y, x):
            return super().backward(grad, needs, x, y, k)
        grad_y, grad_x, grad_k = super().backward(grad.mT, (needs[1], needs[0], needs[2]), y, x, k)
        return grad_x, grad_y, grad_k


def _is_far_longer(y: Tensor, x: Tensor) -> bool:
    return y.shape[1] > max(4 * x.shape[1], 4096)


def _fresh(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised result, on huge pages if it is large."""
    tensor = like.new_empty(shape)
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu:
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _as_dense_rows(x: Tensor, leading: int) -> Tensor:
    """With one axis for the `leading` ones, and each row contiguous. It copies only if it must."""
    if leading == 0:
        return x.contiguous()
    x = x.flatten(0, leading - 1)
    if x[0].is_contiguous():
        return x
    return x[0].contiguous().expand(x.shape) if x.stride(0) == 0 else x.contiguous()
