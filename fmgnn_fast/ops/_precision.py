"""The precision of the steps that PyTorch takes between the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._torch_internals import constant_when_compiled, fp32_precision


def widened(x: Tensor) -> Tensor:
    """Converts a half dtype to float32, and leaves any other as it is."""
    return x if x.itemsize >= 4 else x.float()


def widest(like: Tensor) -> torch.dtype:
    """The widest floating dtype of this tensor's device: float64, which only Apple's MPS lacks."""
    return torch.float32 if like.is_mps else torch.float64


def for_a_gather(x: Tensor) -> Tensor:
    """Converts to float64 if a gradient is needed.

    A gather's backward pass adds its terms one by one, which would lose a hub's digits.
    """
    # A trace must record the same ops whether or not a gradient is needed.
    needs_gradient = (x.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing()
    return x.to(widest(x)) if needs_gradient else x


def for_a_loss(x: Tensor) -> Tensor:
    """Converts a loss to float32 under autocast, as torch does.

    A gradient scaler's factor of 65,536 would overflow float16.
    """
    return widened(x) if is_autocast(x) else x


def outside_autocast(function: Callable[..., Tensor], first: Tensor, *others: Any) -> Tensor:
    if not is_autocast(first):
        return function(first, *others)
    with torch.autocast(first.device.type, enabled=False):
        return function(first, *others)


def unrounded(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A matrix product with every digit of its operands, for a result that later cancels.

    torch's switch for TF32 is shared by all threads, so it is left alone and float64 used instead.
    """
    if a.dtype == torch.float32 and matmuls_may_round():
        return product(a.to(widest(a)), b.to(widest(a))).float()
    return outside_autocast(product, a, b)


def matmuls_may_round() -> bool:
    """Whether torch may cut float32 operands to TF32 or bfloat16.

    A recorded program may later run under any setting. A compiled one is compiled again.
    """
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    return _is_set_to_round() or (not is_compiled and _checks.is_traced())


@constant_when_compiled
def _is_set_to_round() -> bool:
    settings = fp32_precision("cuda", "matmul"), fp32_precision("mkldnn", "matmul")
    return not {"none", "ieee"}.issuperset(settings)


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
