"""The derivatives that a kernel lacks, taken through a formula that has them all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._torch_internals import is_legacy_batched


def is_beyond_kernels(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or transformed, or has a batch of grads.

    `is_grads_batched` and `jacobian(vectorize=True)` use an older vmap than that of `torch.func`.
    """
    return (
        torch.is_grad_enabled()
        or _checks.is_transformed()
        or (not torch.compiler.is_compiling() and is_legacy_batched(grad))
    )


def differentiate(
    formula: Callable[..., Tensor], grad: Tensor, needs: Sequence[bool], args: Sequence[Any]
) -> Sequence[Tensor]:
    """Returns the needed gradients through the formula, so that they are differentiable."""

    def of_needed(*needed: Tensor) -> Tensor:
        rest = iter(needed)
        return formula(*(next(rest) if need else a for a, need in zip(args, needs, strict=True)))

    needed = (arg for arg, need in zip(args, needs, strict=True) if need)
    return torch.func.vjp(of_needed, *needed)[1](grad)


def with_all_derivatives(
    fast: Callable[..., Tensor], formula: Callable[..., Tensor], *tensors: Tensor | None
) -> Tensor:
    """Returns `fast(*tensors)`.

    Its first derivative in reverse mode is that of `fast`, and every other one is taken through
    `formula`.
    """
    if _checks.is_transformed():
        return formula(*tensors)
    out = fast(*tensors)
    if _checks.is_traced() or not out.requires_grad:
        return out
    return _Detour.apply(out, formula, *tensors)


def squared_distance(
    dist: Callable[..., Tensor], inner: Callable[..., Tensor], x: Tensor, y: Tensor, k: Tensor
) -> Tensor:
    """`dist(x, y, k=k)²`, whose second derivative at equal points is that of `inner(x, u, u, k=k)`.

    A distance has a kink there, so its square alone would give 0.
    """

    def smooth(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
        squares, step = dist(x, y, k=k).square(), y - x
        return inner(x, step, step, k=k).where((step == 0).all(-1), squares)

    return with_all_derivatives(lambda x, y, k: dist(x, y, k=k).square(), smooth, x, y, k)


class _Detour(torch.autograd.Function):
    """Passes on a result. A backward pass that is itself differentiated goes around it."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, formula: Callable[..., Tensor], *tensors: Any) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*tensors)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grads[0], None, *[None] * len(needs)
        found = iter(differentiate(ctx.formula, grads[0], needs, ctx.saved_tensors))
        return None, None, *(next(found) if need else None for need in needs)
