"""The `cpu` back end: the SIMD kernels of csrc/cpu."""

import os
from typing import Any

import torch

from fmgnn_fast import _C
from fmgnn_fast.backends import native

_SUPPORTED = _C.instruction_sets()
instruction_set = os.environ.get("FMGNN_CPU_ISA") or _SUPPORTED[0]
if instruction_set not in _SUPPORTED:
    raise ValueError(
        f"FMGNN_CPU_ISA must be one of {', '.join(_SUPPORTED)} on this processor, "
        f"got {instruction_set!r}"
    )


def unavailable_reason(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it takes CPU tensors only"


def index_kernels(is_product: bool, in_float64: bool) -> Any:
    """The kernels of `fmgnn_fast.Index`: the address of its `metric`, and its `scan` of cells."""
    return _C.IndexKernels(instruction_set, is_product, in_float64)


def _bind(kernel: str, device: torch.device, fields: dict[str, Any]) -> native.Launch:
    run, call = getattr(_C, kernel), getattr(_C, f"prepare_{kernel}")(fields)
    return lambda tensors: run((instruction_set, torch.get_num_threads()), call, tensors)


KERNELS = native.kernels("cpu", _bind)
