"""One parameter's step: from its gradient, state and manifold to calls of `riemannian_step`."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.op_table import StepRates
from fmgnn_fast.ops._riemannian_step import StepTensors, riemannian_step
from fmgnn_fast.optim._factors import Flat, factors_of, in_float32, point_axes
from fmgnn_fast.optim._gradients import GradientRows, sparse_rows, unscaled
from fmgnn_fast.optim._shards import gathered, on_whole_points


class Step(NamedTuple):
    """What one step needs besides the parameter and its state.

    The two conditions are 0-dim boolean tensors, which a GPU decides without the host.
    """

    rates: StepRates
    nesterov: bool = False
    loss_scale: Tensor | None = None
    is_skipped: Tensor | None = None
    starts_momentum: Tensor | None = None  # from the gradient, as geoopt's SGD does


def state_dtype(parameter: Tensor) -> torch.dtype:
    """The dtype of a parameter's state, which is float32 for a half.

    A half would round the square of a small gradient to 0, and a slow decay to none.
    """
    return torch.float32 if parameter.dtype in _checks.HALVES else parameter.dtype


def update(parameter: Tensor, manifold: Any, state: Sequence[Tensor | None], step: Step) -> None:
    """Takes one step on a parameter.

    `state` is the momentum, and for Adam the mean square and its maximum.
    """
    manifold = gathered(manifold)

    def update_part(*tensors: Any) -> None:
        *held, gradient = tensors
        _check_held(*held)
        rows = _rows_of(gradient, held[0], manifold, step.loss_scale)
        if not rows.values.numel():  # geoopt's manifolds cannot take an empty shard
            return
        if rows.may_repeat or step.is_skipped is not None or step.starts_momentum is not None:
            _update_copies(manifold, held, rows, step)
        else:
            _update_in_place(manifold, held, rows, step)

    on_whole_points(update_part, (parameter, *state), (parameter.grad,), _uncut_axes(manifold))


def stabilize(
    parameter: Tensor, manifold: Any, momentum: Tensor | None, is_skipped: Tensor | None
) -> None:
    manifold = gathered(manifold)

    def project(x: Tensor, momentum: Tensor | None) -> None:
        _check_held(x, momentum)
        if not x.numel():
            return
        projecting, dtype = in_float32(manifold), state_dtype(x)
        x.copy_(_unless(is_skipped, x, projecting.projx(x.to(dtype)).to(x.dtype)))
        if momentum is not None:
            momentum.copy_(_unless(is_skipped, momentum, projecting.proju(x.to(dtype), momentum)))

    on_whole_points(project, (parameter, momentum), (), _uncut_axes(manifold))


def _uncut_axes(manifold: Any) -> int:
    """Counts the last axes that no shard may cut.

    Several curvatures may belong to rows, so a parameter with them is never taken in parts.
    """
    k = getattr(manifold, "k", None)
    return sys.maxsize if isinstance(k, Tensor) and k.numel() > 1 else point_axes(manifold)


def _check_held(x: Tensor, *state: Tensor | None) -> None:
    _checks.check_dense("a parameter", x)
    for tensor in state:
        if tensor is not None:
            _checks.check_dense("a parameter's state", tensor)


def _rows_of(gradient: Tensor, x: Tensor, manifold: Any, scale: Tensor | None) -> GradientRows:
    (_checks.check_sparse_storage if gradient.is_sparse else _checks.check_dense)("grad", gradient)
    if scale is not None:
        gradient = unscaled(gradient, scale, state_dtype(x))
    if gradient.is_sparse:
        return sparse_rows(gradient.to(state_dtype(x)), has_rows=x.dim() > point_axes(manifold))
    return GradientRows(gradient)


def _update_in_place(manifold: Any, held: list[Any], rows: GradientRows, step: Step) -> None:
    """Steps on the tensors themselves. `held` is the parameter and its state."""
    gradient, indices = rows.values, rows.indices
    if isinstance(manifold, Flat) and gradient.is_complex():  # each part apart, as in torch
        held = [None if t is None else torch.view_as_real(t) for t in held]
        gradient = torch.view_as_real(gradient.resolve_conj())
    if not (factors := factors_of(held[0], manifold)):
        tensors = StepTensors(held[0], gradient, indices, *held[1:])
        return riemannian_step(manifold, tensors, step.rates, step.nesterov)
    dense: list[Any] = [None if t is None else t.resolve_neg().contiguous() for t in held]
    whole = StepTensors(dense[0], gradient.contiguous(), indices, *dense[1:])
    for factor in factors:
        riemannian_step(factor.manifold, factor.part_of(whole), step.rates, step.nesterov)
    for original, updated in zip(held, dense, strict=True):
        if updated is not original:
            original.copy_(updated)


def _update_copies(manifold: Any, held: list[Any], rows: GradientRows, step: Step) -> None:
    """Step on copies of the rows, and write those back unless the step is skipped.

    The copies of a repeated row come out alike, so it does not matter which is written last.
    """
    named = ... if rows.indices is None else rows.indices
    before = [None if t is None else t[named] for t in held]
    after: list[Any] = [None if t is None else t.clone() for t in before]
    if step.starts_momentum is not None:
        after[1] = torch.where(step.starts_momentum, rows.values.to(after[1].dtype), after[1])
    _update_in_place(manifold, after, GradientRows(rows.values), step)
    for tensor, old, new in zip(held, before, after, strict=True):
        if tensor is not None:
            tensor[named] = _unless(step.is_skipped, old, new)


def _unless(is_skipped: Tensor | None, old: Any, new: Tensor) -> Tensor:
    return new if is_skipped is None else torch.where(is_skipped, old, new)
