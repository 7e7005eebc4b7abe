"""The Triton kernels: on NVIDIA and AMD GPUs, and on the CPU under Triton's interpreter."""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import torch

from fmgnn_fast.backends.kernel import Gradients, Kernel, Pass, PreparingKernel, needed
from fmgnn_fast.kernels import (
    aggregate,
    cdist,
    contrastive,
    distortion,
    dropout,
    nearest,
    pair_sqdist,
    planes,
    ranks,
    readout,
    riemannian_step,
    sampled_loss,
)
from fmgnn_fast.kernels.formulas import lorentz_pairs
from fmgnn_fast.kernels.language import INTERPRETED
from fmgnn_fast.kernels.probe import probe
from fmgnn_fast.kernels.row_kernel import OPERANDS, RowCall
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


class _RowKernel(PreparingKernel):
    def __init__(self, op: Op, formula: str) -> None:
        super().__init__()
        module, name = formula.split(".")
        formulas = importlib.import_module(f"fmgnn_fast.kernels.formulas.{module}")
        self._op, self._formula = op, getattr(formulas, name)
        self._options_type = dataclasses.make_dataclass("Options", op.options, frozen=True)

    def prepare(self, values: Sequence[Any], needs: Sequence[bool] | None = None) -> Pass:
        op, given = self._op, dict(zip(self._op.arguments, values, strict=False))
        call = RowCall(
            op=self._formula,
            result_dims=len(op.result_axes),
            projected=op.projected and given.get("project", True),
            options=self._options_type(**{name: given[name] for name in op.options}),
            **{op.fields[name]: given[name] for name in op.operands},
        )
        fields = [op.fields.get(argument, "") for argument in op.arguments]
        # An operand that the op lacks is the None that is put after the values.
        operands = itemgetter(*(fields.index(name) if name in fields else -1 for name in OPERANDS))
        if needs is None:
            forward = call.prepare_forward()
            return lambda values: forward(*operands([*values, None]))
        backward = call.prepare_backward(set(compress(fields, needs)))

        def gradients(values: list[Any]) -> Gradients:
            found = backward(values[-1], *operands([*values, None]))
            return needed(list(map(found.get, fields)), needs, values)

        return gradients


KERNELS: dict[str, Kernel] = {
    **{name: _RowKernel(op, op.formula) for name, op in TABLE.items() if op.formula},
    "riemannian_step": Kernel(riemannian_step.update),
    "cdist": Kernel(cdist.forward, cdist.backward),
    "lorentz_space_cdist": Kernel(
        functools.partial(cdist.forward, distance=lorentz_pairs.GEODESIC),
        functools.partial(cdist.backward, distance=lorentz_pairs.GEODESIC),
    ),
    "lorentz_space_contrastive_loss": Kernel(contrastive.forward, contrastive.backward),
    "pair_sqdist": Kernel(pair_sqdist.forward, pair_sqdist.backward),
    "pair_logmap": Kernel(pair_sqdist.logmap_forward, pair_sqdist.logmap_backward),
    "plane_logits": Kernel(planes.logits_forward, planes.logits_backward),
    "logits_to_point": Kernel(planes.point_forward, planes.point_backward),
    "aggregate": Kernel(aggregate.forward, aggregate.backward),
    "diffuse": Kernel(aggregate.diffuse, aggregate.diffuse_backward),
    "dropout": Kernel(dropout.forward, dropout.backward),
    "coreset_readout": Kernel(readout.forward, readout.backward),
    "sampled_loss": Kernel(sampled_loss.forward, sampled_loss.backward),
    "distortion": Kernel(distortion.forward, distortion.backward),
    "nearest": Kernel(nearest.forward),
    "ranks": Kernel(ranks.forward, ranks.backward),
}
