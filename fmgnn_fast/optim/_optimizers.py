"""The optimisers' state and options. Both take the same step, with different rates."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fmgnn_fast.op_table import StepRates
from fmgnn_fast.ops._riemannian_step import StepTensors, riemannian_step
from fmgnn_fast.optim._factors import Factor, Flat, compacted, expanded, factors_of, manifold_of

Group = dict[str, Any]
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq")


class _RiemannianOptimizer(torch.optim.Optimizer):
    _STATE: tuple[str, ...]  # geoopt's names for the momentum, and for any squares

    def _start_step(self, group: Group) -> Iterator[tuple[Tensor, StepRates]]:
        """Counts the step, and yields each parameter that has a gradient, with its state ready."""
        raise NotImplementedError

    def _steps_taken(self, group: Group) -> list[int]:
        raise NotImplementedError

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the loss of `closure`."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter, rates in self._start_step(group):
                    self._update(parameter, group, rates)
                every = group.get("stabilize")
                if every and any(steps % every == 0 for steps in self._steps_taken(group)):
                    self.stabilize_group(group)
        return loss

    def _update(self, parameter: Tensor, group: Group, rates: StepRates) -> None:
        manifold = manifold_of(parameter, group.get("curvature"))
        factors, nesterov = factors_of(parameter, manifold), group.get("nesterov", False)
        held: list[Any] = [parameter, *map(self.state[parameter].get, self._STATE)]
        gradient, indices = _gradient_rows(parameter, manifold)
        if not factors:
            tensors = StepTensors(parameter, gradient, indices, *held[1:])
            return riemannian_step(manifold, tensors, rates, nesterov)
        dense: list[Any] = [None if t is None else t.contiguous() for t in held]
        whole = StepTensors(dense[0], gradient.contiguous(), indices, *dense[1:])
        for factor in factors:
            riemannian_step(factor.manifold, factor.part_of(whole), rates, nesterov)
        for original, updated in zip(held, dense, strict=True):
            if updated is not original:
                original.copy_(updated)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A curvature belongs to the model, so each group keeps its own."""
        curvatures = [group["curvature"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, curvature in zip(self.param_groups, curvatures, strict=True):
            group["curvature"] = curvature

    def stabilize(self) -> None:
        """Put points and momenta back on their manifolds, which rounding slowly moves them off."""
        for group in self.param_groups:
            self.stabilize_group(group)

    @torch.no_grad()
    def stabilize_group(self, group: Group) -> None:
        for parameter in group["params"]:
            if (manifold := getattr(parameter, "manifold", None)) is None:
                continue  # each step has kept a group with a `curvature` inside its ball
            parameter.copy_(manifold.projx(parameter))
            if (momentum := self.state[parameter].get(self._STATE[0])) is not None:
                momentum.copy_(manifold.proju(parameter, momentum))


class RiemannianAdam(_RiemannianOptimizer, torch.optim.Adam):
    """Riemannian Adam (Bécigneul and Ganea 2019), for dense and for sparse gradients.

    It takes the arguments of `torch.optim.Adam`, as geoopt's does, and two more. `stabilize`
    projects the parameters onto their manifolds every so many steps. With a `curvature`, the rows
    of ordinary parameters are points of that stereographic space. A group may set either itself.
    """

    _STATE = ("exp_avg", *_SQUARES)

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        stabilize: int | None = None,
        curvature: float | Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, *args, **kwargs)
        _add_options(self, stabilize=stabilize, curvature=curvature)

    def _start_step(self, group: Group) -> Iterator[tuple[Tensor, StepRates]]:
        for option in ("maximize", "decoupled_weight_decay", "capturable", "differentiable"):
            if group.get(option):
                raise ValueError(f"RiemannianAdam does not support {option}=True")
        beta1, beta2 = map(float, group["betas"])
        for parameter in _with_gradients(group):
            state = self.state[parameter]
            if not state:
                zeros, factors = torch.zeros_like(parameter), _factors(parameter, group)
                state.update(step=0, exp_avg=zeros)
                for name in _SQUARES[: 1 + group["amsgrad"]]:
                    state[name] = compacted(zeros, factors) if factors else zeros.clone()
            state["step"] = steps = int(state["step"]) + 1
            rates = StepRates(
                weight_decay=group.get("weight_decay", 0.0),
                momentum_decay=beta1,
                momentum_gain=1 - beta1,
                step_size=float(group["lr"]) / (1 - beta1**steps),
                square_decay=beta2,
                square_correction=1 / (1 - beta2**steps),
                eps=group["eps"],
            )
            yield parameter, rates

    def _steps_taken(self, group: Group) -> list[int]:
        return [self.state[parameter]["step"] for parameter in _with_gradients(group)]

    def state_dict(self) -> dict[str, Any]:
        """In geoopt's layout, where the squares have the shape of their parameter."""
        saved = super().state_dict()
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if key in saved["state"]:
                    saved["state"][key] = _converted(
                        saved["state"][key], expanded, parameter, group
                    )
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            for parameter in filter(self.state.__contains__, group["params"]):
                self.state[parameter] = _converted(
                    self.state[parameter], compacted, parameter, group
                )


class RiemannianSGD(_RiemannianOptimizer):
    """Riemannian SGD (Bonnabel 2013) with momentum, for dense and for sparse gradients.

    The arguments are geoopt's. `stabilize` and `curvature` are as in `RiemannianAdam`.
    """

    _STATE = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        stabilize: int | None = None,
        *,
        curvature: float | Tensor | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        super().__init__(params, defaults | {"dampening": dampening, "nesterov": nesterov})
        _add_options(self, stabilize=stabilize, curvature=curvature)

    def _start_step(self, group: Group) -> Iterator[tuple[Tensor, StepRates]]:
        group["step"] = group.get("step", 0) + 1
        rates = StepRates(
            weight_decay=group.get("weight_decay", 0.0),
            momentum_decay=group["momentum"],
            momentum_gain=1 - group["dampening"] if group["momentum"] else 1.0,
            step_size=float(group["lr"]),
        )
        for parameter in _with_gradients(group):
            state = self.state[parameter]
            if group["momentum"] > 0 and not state:
                # As in geoopt, the momentum starts from the Euclidean gradient.
                state["momentum_buffer"] = parameter.grad.to_dense().clone()
            yield parameter, rates

    def _steps_taken(self, group: Group) -> list[int]:
        return [group["step"]]


def _add_options(optimizer: torch.optim.Optimizer, **options: Any) -> None:
    optimizer.defaults |= options
    for group in optimizer.param_groups:
        for name, value in options.items():
            group.setdefault(name, value)


def _with_gradients(group: Group) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _factors(parameter: Tensor, group: Group) -> list[Factor]:
    return factors_of(parameter, manifold_of(parameter, group.get("curvature")))


def _converted(
    state: dict[str, Any], convert: Callable[..., Tensor], parameter: Tensor, group: Group
) -> dict[str, Any]:
    """A copy of a parameter's state, with its squares in the other layout."""
    factors = _factors(parameter, group)
    return {n: convert(x, factors) if factors and n in _SQUARES else x for n, x in state.items()}


def _gradient_rows(parameter: Any, manifold: Any) -> tuple[Tensor, Tensor | None]:
    """The dense gradient; or the rows that a sparse one touches, and their distinct indices."""
    gradient = parameter.grad
    if not gradient.is_sparse:
        return gradient, None
    if parameter.dim() == 1 and not isinstance(manifold, Flat):  # the whole of it is one point
        return gradient.to_dense(), None
    gradient = gradient.coalesce()
    if gradient.sparse_dim() == 1:
        return gradient.values(), gradient.indices()[0]
    indices = gradient.indices()[0].unique()
    return gradient.index_select(0, indices).to_dense(), indices
