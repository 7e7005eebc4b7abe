"""The update behind `fmgnn_fast.optim`. It works in place and has no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import backends
from fmgnn_fast.backends.reference.riemannian_step import Manifold, named_manifold, step_on
from fmgnn_fast.op_table import UPDATES, StepRates
from fmgnn_fast.ops._arguments import Curvature, curvature
from fmgnn_fast.ops._launch import checked_pass
from fmgnn_fast.ops._validation import check_arguments, check_indices

_OP = UPDATES["riemannian_step"]


class KernelManifold(NamedTuple):
    """A manifold that has a kernel: its name in the op table, and geoopt's `k` for it."""

    name: str
    k: Curvature


class StepTensors(NamedTuple):
    """With `indices`, which are distinct, the gradient has only the rows of `x` that they name."""

    x: Tensor
    gradient: Tensor
    indices: Tensor | None = None
    momentum: Tensor | None = None
    mean_square: Tensor | None = None
    max_square: Tensor | None = None


@torch.no_grad()
def riemannian_step(
    manifold: KernelManifold | Manifold, tensors: StepTensors, rates: StepRates, nesterov: bool
) -> None:
    """On a `KernelManifold` the tensors are matrices, and the two squares have one column."""
    if not isinstance(manifold, KernelManifold):
        return step_on(manifold, *tensors, rates, nesterov)
    x, gradient = tensors.x, tensors.gradient
    if tensors.indices is None and gradient.shape[:1] != x.shape[:1]:
        raise ValueError(f"gradient must have the {len(x)} rows of x, got {len(gradient)}")
    if tensors.momentum is None:
        rates = rates._replace(momentum_decay=0.0, momentum_gain=1.0)
    k = curvature(manifold.k, x)
    scalars = torch.tensor(rates, dtype=k.dtype, device="cpu").to(x.device, non_blocking=True)
    args = [*tensors, k, scalars, manifold.name, nesterov]
    backend = backends.backend_for(x, _OP.name)
    if backend == "reference":
        check_arguments(_OP, args)
        check_indices(_OP, args)
        widened = tensors._replace(gradient=gradient.to(k.dtype))
        return step_on(named_manifold(manifold.name, k, x.dtype), *widened, rates, nesterov)
    update = checked_pass(_OP, backend, args)
    if len(gradient):
        update(args)
    # Autograd must know that a point which it has saved is no longer the same.
    torch.autograd.graph.increment_version(x)
