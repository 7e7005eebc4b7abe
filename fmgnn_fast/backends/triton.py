"""The Triton kernels: on NVIDIA and AMD GPUs, and on the CPU under Triton's interpreter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.backends.kernel import Gradients, Kernel
from fmgnn_fast.kernels import aggregate, cdist, methods, pair_sqdist, readout, row_ops
from fmgnn_fast.kernels.language import INTERPRETED
from fmgnn_fast.kernels.rows import RowCall


def unavailable_reason(device: torch.device) -> str | None:
    if device.type == "cpu" and not INTERPRETED:
        return "CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"
    if device.type not in ("cpu", "cuda"):
        return "it needs an NVIDIA or AMD GPU"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no GPU"
    return None


def _row_op(call: Callable[..., RowCall], *operands: str) -> Kernel:
    """`operands` names the fields of `RowGradients`, in the order of the op's arguments."""

    def backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        gradients = call(*args).backward(grad)
        return [getattr(gradients, operand) for operand in operands]

    return Kernel(lambda *args: call(*args).forward(), backward)


KERNELS = {
    "expmap0": _row_op(row_ops.expmap0, "x", "k"),
    "logmap0": _row_op(row_ops.logmap0, "x", "k"),
    "project": _row_op(row_ops.project, "x", "k"),
    "mobius_add": _row_op(row_ops.mobius_add, "x", "y", "k"),
    "dist": _row_op(row_ops.dist, "x", "y", "k"),
    "fuse": _row_op(row_ops.fuse, "x", "lam", "k"),
    "fuse_tangent": _row_op(row_ops.fuse_tangent, "x", "lam", "k", "y"),
    "cdist": Kernel(cdist.forward, cdist.backward),
    "pair_sqdist": Kernel(pair_sqdist.forward, pair_sqdist.backward),
    "aggregate": Kernel(aggregate.forward, aggregate.backward),
    "coreset_readout": Kernel(readout.forward, readout.backward),
    **{
        name: _row_op(partial(methods.method, name), "x", "y", "z", "k") for name in methods.METHODS
    },
}
