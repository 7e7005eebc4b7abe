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
from fmgnn_fast.kernels.language import INTERPRETED
from fmgnn_fast.kernels.probe import probe
from fmgnn_fast.kernels.row_kernel import OPERANDS, RowCall
from fmgnn_fast.op_table import EVERY_OP, Op
from fmgnn_fast.op_table.arguments import Record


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
    def __init__(self, op: Op) -> None:
        super().__init__()
        self._op, self._formula = op, _named(f"formulas.{op.formula}")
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
        fields = [op.fields[argument] for argument in op.arguments]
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


def _named(name: str) -> Any:
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(f"fmgnn_fast.kernels.{module}"), member)


def _kernel(op: Op) -> Kernel:
    if op.formula:
        return _RowKernel(op)
    # With a record `some`, a launcher is given `some_at`: the position of each field, by its name.
    positions = {}
    for name, operand in op.operands.items():
        if isinstance(operand, Record):
            fields = operand.fields._fields
            layout = dataclasses.make_dataclass(operand.fields.__name__, fields, frozen=True)
            positions[f"{name}_at"] = layout(*range(len(fields)))
    return Kernel(*(functools.partial(_named(name), **positions) for name in op.triton))


KERNELS = {name: _kernel(op) for name, op in EVERY_OP.items() if "triton" in op.backends}
