"""Weighted sums in float64, for means that cancel as they are scaled back onto a manifold."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._precision import unrounded, widest

# The entries that are widened at once. On the CPU they stay in cache; a GPU wants few launches.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**25
_LONGEST_NARROW_SUM = 4096  # BLAS may add the terms one by one


def weighted_sum(weights: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`(weights * x).sum(axes, keepdim=True)` in float64, for operands of one rank.

    It is a matrix product, so the terms are never held.
    """
    every = range(x.dim())
    summed = sorted([every[axis] for axis in axes])
    if of_weights_alone := [axis for axis in summed if x.shape[axis] == 1]:
        weights = weights.sum(of_weights_alone, keepdim=True, dtype=widest(x))
    weights = weights.expand([x.shape[axis] if axis in summed else -1 for axis in every])
    kept = [axis for axis in every if axis not in summed]
    columns = [axis for axis in kept if weights.shape[axis] == 1]
    rows = [axis for axis in kept if axis not in columns and x.shape[axis] == 1]
    batches = [axis for axis in kept if axis not in columns + rows]
    if any(weights.shape[axis] != x.shape[axis] for axis in batches):
        raise ValueError(
            f"weights must broadcast with the points, got shapes {list(weights.shape)} "
            f"and {list(x.shape)}"
        )
    a = _as_matrices(weights, batches, rows + columns, summed)
    b = _as_matrices(x, batches, summed, rows + columns)
    total = _WideProduct.apply(a, b) if _checks.is_plain((a, b)) else _wide_product(a, b)
    order = batches + rows + columns + summed
    shape = [
        1 if axis in summed else (x if axis in columns else weights).shape[axis] for axis in order
    ]
    return total.view(shape).permute([order.index(axis) for axis in every])


def _as_matrices(x: Tensor, *groups: list[int]) -> Tensor:
    """Reshapes `x` so that each group of axes becomes one axis."""
    sizes = [math.prod([x.shape[axis] for axis in group]) for group in groups]
    return x.permute([axis for group in groups for axis in group]).reshape(sizes)


class _WideProduct(torch.autograd.Function):
    """`a @ b` in float64, with no wide copy of an operand. Backward needs fewer digits."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        most = _CPU_BLOCK if a.is_cpu else _GPU_BLOCK
        each_term = max(1, a.shape[1] + b.shape[2])
        terms = max(256, most // each_term)
        batches = max(1, most // (each_term * max(1, a.shape[2])))
        total = a.new_zeros(*a.shape[:2], b.shape[2], dtype=widest(a))
        for to, some_a, some_b in zip(*(x.split(batches) for x in (total, a, b)), strict=True):
            for run_a, run_b in zip(some_a.split(terms, 2), some_b.split(terms, 1), strict=True):
                to += _wide_product(run_a, run_b)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grads[0].to(b.dtype), b.mT) if needs_a else None,
            _product(a.mT, grads[0].to(a.dtype)) if needs_b else None,
        )


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    return a.to(widest(a)) @ b.to(widest(a))


def _product(a: Tensor, b: Tensor) -> Tensor:
    terms = a.shape[2]
    if terms == 1:  # BLAS is slow on an outer product
        return a * b
    return _wide_product(a, b) if terms > _LONGEST_NARROW_SUM else unrounded(torch.matmul, a, b)
