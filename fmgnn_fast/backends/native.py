"""From tensors to the calls of csrc/calls.h, for the kernels that `cpu` and `cuda` both have."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmgnn_fast import _C
from fmgnn_fast.backends.kernel import Gradients, Kernel

# launch(function name, device, *fields of the call)
Launch = Callable[..., None]

_DTYPES = {torch.float64: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
_HUGE_BYTES = 4 << 20


def fresh(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised result, on huge pages if it is large."""
    tensor = like.new_empty(shape)
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu:
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def fresh_if(need: bool, like: Tensor | None) -> Tensor | None:
    return fresh(like, like.shape) if need and like is not None else None


def zero_gradients(*inputs: Tensor | None) -> Gradients:
    """For an empty result, which no kernel is launched for."""
    return [None if x is None else x.new_zeros(x.shape) for x in inputs]


def call(launch: Launch, name: str, device: torch.device, *fields: object) -> None:
    """Launch with each tensor or None as `Rows`, which span all but the first dimension."""
    held = [_with_dense_rows(field) if isinstance(field, Tensor) else field for field in fields]
    launch(name, device, *map(_as_field, held))


def address(tensor: Tensor | None) -> int:
    """For a field that is a pointer: the tensor is contiguous, and outlives the call."""
    return 0 if tensor is None else tensor.data_ptr()


def _with_dense_rows(x: Tensor) -> Tensor:
    if x.is_contiguous() or x[0].is_contiguous():
        return x
    return x[0].contiguous().expand(x.shape) if x.stride(0) == 0 else x.contiguous()


def _as_field(field: object) -> object:
    if isinstance(field, Tensor):
        return field.data_ptr(), _DTYPES[field.dtype], field.stride(0)
    return (0, 0, 0) if field is None else field


def row_kernels(launch: Launch) -> dict[str, Kernel]:
    """The ops that run on the row skeleton."""

    def run(
        op: str, x: Tensor, y: Tensor | None, k: Tensor | None, lam: Tensor | None, *rest: object
    ) -> None:
        sizes = x.shape[0], x.shape[-1], 1 if k is None else k.shape[0]
        call(launch, "row_op", x.device, op, *sizes, x, y, address(k), lam, *rest)

    def forward(
        op: str, x: Tensor, y: Tensor | None, k: Tensor | None, lam: Tensor | None = None
    ) -> Tensor:
        shape = x.shape if lam is None else (x.shape[0], lam.shape[0], x.shape[2])
        out = fresh(x, shape[:1] if op == "dist" else shape)
        if out.numel():
            run(op, x, y, k, lam, out, None, None, None, 0)
        return out

    def pair_backward(
        op: str, grad: Tensor, needs: Sequence[bool], x: Tensor, y: Tensor | None, k: Tensor | None
    ) -> Gradients:
        if not grad.numel():
            return zero_gradients(x, y, k)
        grad_x, grad_y, grad_k = map(fresh_if, needs, (x, y, k))
        run(op, x, y, k, None, None, grad, grad_x, grad_y, address(grad_k))
        return grad_x, grad_y, grad_k

    def radial_backward(
        op: str, grad: Tensor, needs: Sequence[bool], x: Tensor, k: Tensor
    ) -> Gradients:
        return pair_backward(op, grad, (needs[0], False, needs[1]), x, None, k)[::2]

    def fuse_backward(
        op: str,
        grad: Tensor,
        needs: Sequence[bool],
        x: Tensor,
        lam: Tensor,
        k: Tensor,
        bias: Tensor | None = None,
    ) -> Gradients:
        if not grad.numel():
            return zero_gradients(x, lam, k, bias)
        count = k.shape[0]
        sizes = [count, count * count, x.shape[2] * (op == "fuse_tangent")]
        grad_x, sums = fresh_if(needs[0], x), k.new_empty(sum(sizes))
        op, y = _fuse_operands(op, x, k, bias)
        run(op, x, y, k, lam, None, grad, grad_x, None, address(sums))
        grad_k, grad_lam, grad_bias = (part.clone() for part in sums.split_with_sizes(sizes))
        return grad_x, grad_lam.view(count, count), grad_k, grad_bias

    def fuse_forward(
        op: str, x: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        op, y = _fuse_operands(op, x, k, bias)
        return forward(op, x, y, k, lam)

    def radial_forward(op: str, x: Tensor, k: Tensor) -> Tensor:
        return forward(op, x, None, k)

    families: list[tuple[Sequence[str], Callable[..., Tensor], Callable[..., Gradients]]] = [
        (("expmap0", "logmap0", "project"), radial_forward, radial_backward),
        (("mobius_add", "dist"), forward, pair_backward),
        (("fuse", "fuse_tangent"), fuse_forward, fuse_backward),
    ]
    return {
        op: Kernel(functools.partial(there, op), functools.partial(back, op))
        for ops, there, back in families
        for op in ops
    }


def _fuse_operands(op: str, x: Tensor, k: Tensor, bias: Tensor | None) -> tuple[str, Tensor | None]:
    """The row op's name and its operand y. A move by zero changes nothing, so it is the no bias."""
    if op == "fuse":
        return op, None
    bias = x.new_zeros(x.shape[2]) if bias is None else bias
    shared = x.shape[1] != k.shape[0]
    return "fuse_shared_tangent" if shared else op, bias.expand(x.shape[0], -1)


def _is_far_longer(y: Tensor, x: Tensor) -> bool:
    """Each task of cdist holds a copy of y, so a far longer y changes places with x."""
    return y.shape[1] > max(4 * x.shape[1], 4096)


def cdist_kernel(launch: Launch) -> Kernel:
    def run(
        x: Tensor, y: Tensor, k: Tensor | None, *rest: Tensor | None, grad_k: Tensor | None = None
    ) -> None:
        sizes = *x.shape[:2], *y.shape[1:]
        x_rows, y_rows, *others = (None if t is None else t.flatten(0, 1) for t in (x, y, *rest))
        call(
            launch, "cdist", x.device, *sizes, x_rows, y_rows, address(k), *others, address(grad_k)
        )

    def forward(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
        swap = _is_far_longer(y, x)
        first, second = (y, x) if swap else (x, y)
        out = fresh(x, (*first.shape[:2], second.shape[1]))
        if out.numel():
            run(first, second, k, out, None, None, None)
        return out.mT.contiguous() if swap else out

    def backward(grad: Tensor, needs: Sequence[bool], x: Tensor, y: Tensor, k: Tensor) -> Gradients:
        if not grad.numel():
            return zero_gradients(x, y, k)
        grad_x, grad_y, grad_k = map(fresh_if, needs, (x, y, k))
        if _is_far_longer(y, x):
            run(y, x, k, None, grad.mT, grad_y, grad_x, grad_k=grad_k)
        else:
            run(x, y, k, None, grad, grad_x, grad_y, grad_k=grad_k)
        return grad_x, grad_y, grad_k

    return Kernel(forward, backward)
