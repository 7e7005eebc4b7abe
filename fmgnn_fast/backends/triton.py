"""The Triton kernels: on NVIDIA and AMD GPUs, and on the CPU under Triton's interpreter."""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.backends.kernel import Gradients, Kernel
from fmgnn_fast.kernels import (
    aggregate,
    cdist,
    contrastive,
    distortion,
    dropout,
    pair_sqdist,
    planes,
    ranks,
    readout,
    riemannian_step,
    sampled_loss,
)
from fmgnn_fast.kernels.formulas import lorentz_space
from fmgnn_fast.kernels.language import INTERPRETED
from fmgnn_fast.kernels.probe import probe
from fmgnn_fast.kernels.row_kernel import RowCall
from fmgnn_fast.op_table import TABLE, Op


def unavailable_reason(device: torch.device) -> str | None:
    if device.type == "cpu" and not INTERPRETED:
        return "CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"
    if device.type not in ("cpu", "cuda"):
        return "it needs an NVIDIA or AMD GPU"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no GPU"
    if INTERPRETED:
        return None
    return _card_reason(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _card_reason(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8 and not torch.version.hip:
        return f"it needs compute capability 8.0 or later, and this card has {major}.{minor}"
    try:
        probe(index)
    # No C compiler or Python headers, a card that Triton does not know, a cache that is read-only.
    except Exception as error:
        return f"Triton cannot launch a kernel here ({type(error).__name__}: {error})"
    return None


def _row_kernel(op: Op, formula: str) -> Kernel:
    module, name = formula.split(".")
    row_op = getattr(importlib.import_module(f"fmgnn_fast.kernels.formulas.{module}"), name)
    options_type = dataclasses.make_dataclass("Options", op.options, frozen=True)
    fields = [op.fields.get(argument, "") for argument in op.arguments]

    def bind(args: Sequence[Any]) -> RowCall:
        given = dict(zip(op.arguments, args, strict=True))
        return RowCall(
            op=row_op,
            result_dims=len(op.result_axes),
            projected=op.projected and given.get("project", True),
            options=options_type(**{name: given[name] for name in op.options}),
            **{op.fields[name]: given[name] for name in op.operands},
        )

    def backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> Gradients:
        gradients = bind(args).backward(grad, set(compress(fields, needs)))
        return [gradients.get(field) for field in fields]

    return Kernel(lambda *args: bind(args).forward(), backward)


KERNELS = {
    **{name: _row_kernel(op, op.formula) for name, op in TABLE.items() if op.formula},
    "riemannian_step": Kernel(riemannian_step.update),
    "cdist": Kernel(cdist.forward, cdist.backward),
    "lorentz_space_cdist": Kernel(
        functools.partial(cdist.forward, distance=lorentz_space.GEODESIC),
        functools.partial(cdist.backward, distance=lorentz_space.GEODESIC),
    ),
    "lorentz_space_contrastive_loss": Kernel(contrastive.forward, contrastive.backward),
    "pair_sqdist": Kernel(pair_sqdist.forward, pair_sqdist.backward),
    "pair_arc_ratio": Kernel(pair_sqdist.ratio_forward, pair_sqdist.ratio_backward),
    "plane_logits": Kernel(planes.logits_forward, planes.logits_backward),
    "logits_to_point": Kernel(planes.point_forward, planes.point_backward),
    "aggregate": Kernel(aggregate.forward, aggregate.backward),
    "diffuse": Kernel(aggregate.diffuse, aggregate.diffuse_backward),
    "dropout": Kernel(dropout.forward, dropout.backward),
    "coreset_readout": Kernel(readout.forward, readout.backward),
    "sampled_loss": Kernel(sampled_loss.forward, sampled_loss.backward),
    "distortion": Kernel(distortion.forward, distortion.backward),
    "ranks": Kernel(ranks.forward, ranks.backward),
}
