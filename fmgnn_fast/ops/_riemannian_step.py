"""The update behind `fmgnn_fast.optim`. It works in place and has no gradient."""

from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks, backends
from fmgnn_fast.backends.kernel import Pass
from fmgnn_fast.backends.reference.riemannian_step import Manifold, named_manifold, step_on
from fmgnn_fast.op_table import UPDATES, StepRates
from fmgnn_fast.ops._arguments import Curvature, curvature, scalar
from fmgnn_fast.ops._launch import NoMemoryError, checked_pass
from fmgnn_fast.ops._validation import check_arguments, check_indices

_OP = UPDATES["riemannian_step"]


class KernelManifold(NamedTuple):
    """A manifold that has a kernel: its name in the op table, and geoopt's `k` for it."""

    name: str
    k: Curvature


class StepTensors(NamedTuple):
    """The tensors that one step reads and updates.

    With `indices`, which are distinct, the gradient has only the rows of `x` that they name.
    """

    x: Tensor
    gradient: Tensor
    indices: Tensor | None = None
    momentum: Tensor | None = None
    mean_square: Tensor | None = None
    max_square: Tensor | None = None


def riemannian_step(
    manifold: KernelManifold | Manifold, tensors: StepTensors, rates: StepRates, nesterov: bool
) -> None:
    """Updates the point and its state in place.

    On a `KernelManifold` the tensors are matrices, and the two squares have one column.

    Call it under `no_grad`. On a GPU, a rate may be a 0-dim tensor there.
    """
    x, gradient = tensors.x, tensors.gradient
    if not isinstance(manifold, KernelManifold):
        widened = gradient.to(torch.float32 if x.dtype in _checks.HALVES else x.dtype)
        return step_on(manifold, x, widened, *tensors[2:], rates, nesterov)
    if tensors.indices is None and gradient.shape[:1] != x.shape[:1]:
        raise ValueError(f"gradient must have the {len(x)} rows of x, got {len(gradient)}")
    if tensors.momentum is None:
        rates = rates._replace(momentum_decay=0.0, momentum_gain=1.0)
    k = curvature(manifold.k, x)
    args = [*tensors, k, _as_record(rates, k), manifold.name, nesterov]
    if (update := _kernel_for(args)) is None:
        check_arguments(_OP, args)
        check_indices(_OP, args)
        named = named_manifold(manifold.name, k, x.dtype)
        return step_on(named, x, gradient.to(k.dtype), *tensors[2:], rates, nesterov)
    if gradient.numel():
        update(args)
    # Autograd must know that a point which it has saved is no longer the same.
    torch.autograd.graph.increment_version(x)


def _kernel_for(args: list[Any]) -> Pass | None:
    """Returns the kernel's pass, or None for the reference.

    That also serves tensors which only torch's own ops can read.
    """
    backend = backends.backend_for(args[0], _OP.name)
    try:
        return None if backend == "reference" else checked_pass(_OP, backend, args)
    except NoMemoryError:
        return None


def _as_record(rates: StepRates, k: Tensor) -> Tensor:
    if k.is_cpu:  # this takes a third of the time of `torch.tensor`
        return torch.frombuffer(array("d", rates), dtype=torch.float64)
    # A copy from the host could not be captured.
    return torch.cat([scalar(*rate, k) for rate in zip(rates._fields, rates, strict=True)])
