"""The optimisers' options, counts and rates. Both take the same step, with different rates.

On the CPU, counts and rates are Python's numbers. On a GPU those that change are tensors there, so
that a step neither waits nor freezes them when it is captured in a CUDA graph.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fmgnn_fast import _checks
from fmgnn_fast._replaced_parameters import restore_for_step, restore_manifolds, sort_out
from fmgnn_fast._torch_internals import no_autocast
from fmgnn_fast.op_table import StepRates
from fmgnn_fast.optim._factors import check_not_flattened, manifold_of
from fmgnn_fast.optim._state import (
    SQUARES,
    UNSTARTED,
    Group,
    completed,
    is_capturing,
    loaded,
    saved,
)
from fmgnn_fast.optim._update import Step, stabilize, update


class _RiemannianOptimizer(torch.optim.Optimizer):
    _STATE: tuple[str, ...]  # geoopt's names for the momentum, and for any squares
    _host_lost_count = False

    def _steps(
        self, group: Group, parameters: list[Tensor], is_skipped: Tensor | None
    ) -> Iterator[tuple[StepRates, Tensor | None]]:
        """For parameters on one device: readies their state, and yields the rates of each.

        With the rates comes whether the momentum starts in this step, if it may.
        """
        raise NotImplementedError

    def _count_step(self, group: Group) -> int:
        """Counts a step of the group on the host, and returns its number."""
        group["step"] = group.get("step", 0) + 1
        return group["step"]

    def _resume_count(self, group: Group) -> None:
        group["step"] = self._steps_taken(group)

    def _steps_taken(self, group: Group) -> int:
        states = [self.state.get(parameter, {}) for parameter in group["params"]]
        counts = [int(state["step"]) for state in states if "step" in state]
        return max(counts, default=group.get("step", 0))

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the loss of `closure`."""
        loss = None if closure is None else closure()
        if _checks.is_traced_eagerly():
            raise RuntimeError(
                "an optimiser's step cannot be traced, as the trace would freeze its count and "
                "rates: trace the model alone, or capture the step in a CUDA graph"
            )
        # With `fused=True`, GradScaler sets these two and leaves the rest to the step.
        scale, overflows = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if overflows is not None and not (isinstance(overflows, Tensor) and overflows.is_cuda):
            if overflows:
                return loss
            overflows = None
        restore_for_step(self)
        with torch.no_grad(), no_autocast():
            for group in self.param_groups:
                self._step_group(group, scale, overflows)
        return loss

    def _step_group(self, group: Group, scale: Tensor | None, overflows: Tensor | None) -> None:
        by_device: dict[torch.device, list[Tensor]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_device.setdefault(parameter.device, []).append(parameter)
        number = self._count_step(group)
        for device, parameters in by_device.items():
            is_skipped = _is_skipped(overflows, device)
            if is_skipped is not None and device.type != "cuda" and is_skipped:
                continue
            steps = self._steps(group, parameters, is_skipped)
            for parameter, (rates, starts) in zip(parameters, steps, strict=True):
                step = Step(rates, group.get("nesterov", False), scale, is_skipped, starts)
                state = [*map(self.state[parameter].get, self._STATE)]
                update(parameter, manifold_of(parameter, group.get("curvature")), state, step)
        if every := group.get("stabilize"):
            self._stabilize_if_due(group, number, every, overflows)

    def _stabilize_if_due(
        self, group: Group, number: int, every: int, overflows: Tensor | None
    ) -> None:
        """Stabilizes the group's parameters once in `every` steps.

        After a replay or a skip on the GPU, only its counts say which steps are due.
        """
        if overflows is not None or any(map(is_capturing, group["params"])):
            self._host_lost_count = True
        for parameter in group["params"]:
            count = self.state.get(parameter, {}).get("step")
            if self._host_lost_count and isinstance(count, Tensor):
                is_idle, is_skipped = count % every != 0, _is_skipped(overflows, count.device)
                self._stabilize(parameter, is_idle if is_skipped is None else is_idle | is_skipped)
            elif number % every == 0:
                self._stabilize(parameter, _is_skipped(overflows, parameter.device))

    def stabilize(self) -> None:
        """Put points and momenta back on their manifolds, which rounding slowly moves them off.

        Examples:
            >>> from geoopt import ManifoldParameter, PoincareBall
            >>> point = ManifoldParameter(torch.tensor([1.5, 0.0]), PoincareBall())
            >>> optim.RiemannianAdam([point]).stabilize()
            >>> bool(point.norm() < 1)
            True
        """
        for group in self.param_groups:
            self.stabilize_group(group)

    def stabilize_group(self, group: Group) -> None:
        """`stabilize` for one of the `param_groups`."""
        restore_manifolds()
        with torch.no_grad(), no_autocast():
            for parameter in group["params"]:
                self._stabilize(parameter, None)

    def _stabilize(self, parameter: Tensor, is_skipped: Tensor | None) -> None:
        # Each step has kept a group with a `curvature` inside its ball.
        if (manifold := getattr(parameter, "manifold", None)) is not None:
            # An empty entry would keep `get_state_dict` from making the state that is to be loaded.
            momentum = self.state.get(parameter, {}).get(self._STATE[0])
            stabilize(parameter, manifold, momentum, is_skipped)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        restore_manifolds()
        sort_out(param_group)
        check_not_flattened(param_group["params"], param_group.get("curvature"))

    def _add_options(self, **options: Any) -> None:
        self.defaults |= options
        for group in self.param_groups:
            for name, value in options.items():
                group.setdefault(name, value)
            check_not_flattened(group["params"], group["curvature"])

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in geoopt's layout, with the squares in their parameter's shape."""
        with self.register_state_dict_post_hook(
            lambda _, state_dict: self._in_saved_layout(state_dict), prepend=True
        ):
            return super().state_dict()

    def _in_saved_layout(self, state_dict: dict[str, Any]) -> None:
        states = state_dict["state"]
        for key, parameter, group in self._keyed(state_dict):
            states[key] = saved(states[key], parameter, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of ours or of geoopt's.

        A curvature belongs to the model, so each group keeps its own.
        """
        groups, states = self.param_groups, {}

        def take_states(_: object, given: dict[str, Any]) -> dict[str, Any]:
            """Takes the states out, or torch would round them to their parameters' dtypes."""
            rest = dict(given["state"])
            for key, parameter, group in self._keyed(given):
                states[parameter] = loaded(rest.pop(key), parameter, group)
            return given | {"state": rest}

        def put_states(_: object) -> None:
            self.state.update(states)
            for old, new in zip(groups, self.param_groups, strict=True):
                new["curvature"] = old["curvature"]
                if isinstance(old["lr"], Tensor):  # it stays on its device
                    new["lr"] = torch.full_like(old["lr"], float(new["lr"]))
                self._resume_count(new)

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _keyed(self, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor, Group]]:
        """Yields each key that has state, with its parameter and group.

        Torch checks their numbers.
        """
        restore_manifolds()
        for group, listed in zip(self.param_groups, state_dict["param_groups"], strict=False):
            for parameter, key in zip(group["params"], listed["params"], strict=False):
                if key in state_dict["state"]:
                    yield key, parameter, group


class RiemannianAdam(_RiemannianOptimizer, torch.optim.Adam):
    """Riemannian Adam (Bécigneul and Ganea, 2019), for dense and for sparse gradients.

    For a point `x` with gradient `g`, at step `t`, one kernel does:

        r = egrad2rgrad(x, g + weight_decay · x)
        m = β₁ m + (1 - β₁) r
        v = β₂ v + (1 - β₂) ⟨r, r⟩ₓ          with amsgrad, the largest v so far is used below
        u = -lr · m/(1 - β₁ᵗ) / (√(v/(1 - β₂ᵗ)) + eps)
        y = retr(x, u),   m = transp(x, y, m),   x = y

    A sparse gradient updates only the rows that it touches, with one `t` for all rows.

    Args:
        params: parameters or groups of them. A point lies along the last axis.
        *args: those of `torch.optim.Adam`, as in geoopt.
        stabilize: project the parameters onto their manifolds every so many steps.
        curvature: take the rows of ordinary parameters as points of this stereographic space,
            which needs no geoopt. A group may set it, and `stabilize`, for itself.
        **kwargs: those of `torch.optim.Adam`. With `fused=True` the step unscales the gradients
            of a `GradScaler` itself, and skips an overflow without a wait for the device.

    Examples:
        Adam's first step has the length `lr`, here in the metric of the ball.

        >>> point = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = optim.RiemannianAdam([point], lr=0.1, curvature=-1.0)
        >>> ops.dist(point, torch.tensor([0.3, 0.4]), -1.0).backward()
        >>> optimizer.step()
        >>> point.detach()
        tensor([0.0300, 0.0400])
    """

    _STATE = ("exp_avg", *SQUARES)

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        stabilize: int | None = None,
        curvature: float | Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, *args, **kwargs)
        self._add_options(stabilize=stabilize, curvature=curvature)

    def _step_group(self, group: Group, scale: Tensor | None, overflows: Tensor | None) -> None:
        for option in ("maximize", "decoupled_weight_decay", "differentiable"):
            if group.get(option):
                raise ValueError(f"RiemannianAdam does not support {option}=True")
        super()._step_group(group, scale, overflows)

    def _steps(
        self, group: Group, parameters: list[Tensor], is_skipped: Tensor | None
    ) -> Iterator[tuple[StepRates, None]]:
        names = ("step", *self._STATE[: 2 + group["amsgrad"]])
        states = [completed(self.state[p], names, p, group) for p in parameters]
        given = group["lr"], *group["betas"], group.get("weight_decay", 0.0), group["eps"]
        lr, beta1, beta2, decay, eps = _rates(given, parameters[0])

        def corrected(steps: Any) -> tuple[Any, Any]:
            return lr / (1 - beta1**steps), (1 - beta2**steps) ** -1

        if parameters[0].is_cuda:
            counts = [_counted(state["step"], is_skipped) for state in states]
            pairs = list(zip(*corrected(torch.stack(counts)), strict=True))
        else:
            for state in states:
                state["step"] += 1
            pairs = [corrected(state["step"]) for state in states]
        for step_size, correction in pairs:
            yield StepRates(decay, beta1, 1 - beta1, step_size, beta2, correction, eps), None

    @functools.cached_property
    def _counts(self) -> dict[int, int]:
        """The steps of each group that is stabilized, by its `id`.

        geoopt's Adam saves no such count, and a flattened checkpoint must hold all of a group.
        """
        return {}

    def _count_step(self, group: Group) -> int:
        if not group.get("stabilize"):
            return 0
        taken = self._counts.get(id(group)) or self._steps_taken(group)
        self._counts[id(group)] = taken + 1
        return taken + 1

    def _resume_count(self, group: Group) -> None:
        self._counts.clear()


class RiemannianSGD(_RiemannianOptimizer):
    """Riemannian SGD (Bonnabel, 2013) with momentum, for dense and for sparse gradients.

    It takes the step of `RiemannianAdam` with `m = momentum · m + (1 - dampening) r` and
    `u = -lr · m`. The arguments up to `stabilize` are geoopt's.

    Args:
        params: parameters or groups of them. A point lies along the last axis.
        lr: the learning rate.
        momentum: the share of m that a step keeps.
        dampening: the share of the gradient that m does not take.
        weight_decay: adds `weight_decay · x` to the gradient.
        nesterov: step by `u = -lr (r + momentum · m)`.
        stabilize: as in `RiemannianAdam`.
        curvature: as in `RiemannianAdam`.
        fused: as in `RiemannianAdam`.

    Examples:
        At the origin of a ball, the Riemannian gradient is a quarter of the Euclidean one.

        >>> point = torch.nn.Parameter(torch.zeros(2))
        >>> point.grad = torch.tensor([-4.0, 2.0])
        >>> optim.RiemannianSGD([point], lr=0.1, curvature=-1.0).step()
        >>> point.detach()
        tensor([ 0.1000, -0.0500])
    """

    _STATE = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        stabilize: int | None = None,
        *,
        curvature: float | Tensor | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        super().__init__(params, defaults | {"dampening": dampening, "nesterov": nesterov})
        self._add_options(stabilize=stabilize, curvature=curvature)
        self._step_supports_amp_scaling = bool(fused)

    def _steps(
        self, group: Group, parameters: list[Tensor], is_skipped: Tensor | None
    ) -> Iterator[tuple[StepRates, Tensor | None]]:
        given = group["lr"], group["dampening"], group.get("weight_decay", 0.0)
        (lr, dampening, decay), momentum = _rates(given, parameters[0]), float(group["momentum"])
        rates = StepRates(decay, momentum, 1 - dampening if momentum else 1.0, lr)
        for parameter in parameters:
            state = self.state[parameter]
            if momentum:
                completed(state, self._STATE, parameter, group)
            if parameter.is_cuda and group.get("stabilize"):
                state.setdefault("step", group["step"] - 1)
                _counted(completed(state, ["step"], parameter, group)["step"], is_skipped)
            starts = state.get(UNSTARTED)
            yield rates, starts
            # The host does not know whether a step was skipped, and so whether the momentum began.
            if starts is not None and is_skipped is not None:
                starts.logical_and_(is_skipped)
            elif starts is not None:
                del state[UNSTARTED]

    def _in_saved_layout(self, state_dict: dict[str, Any]) -> None:
        super()._in_saved_layout(state_dict)
        for group in state_dict["param_groups"]:  # geoopt's SGD counts for each group only
            states = [state_dict["state"].get(key, {}) for key in group["params"]]
            if counts := [state.pop("step") for state in states if "step" in state]:
                group["step"] = max(counts)


def _counted(count: Tensor, is_skipped: Tensor | None) -> Tensor:
    return count.add_(1 if is_skipped is None else ~is_skipped)


def _is_skipped(overflows: Tensor | None, device: torch.device) -> Tensor | None:
    if overflows is None:
        return None
    return overflows.to(device, non_blocking=device.type == "cuda").reshape(()) != 0


def _rates(given: tuple[float | Tensor, ...], like: Tensor) -> Iterator[Any]:
    """Converts rates to Python's numbers.

    On a GPU a tensor stays one, so that a replay reads its present value.
    """
    if not like.is_cuda:
        return map(float, given)
    return (_on_gpu(rate, like) if isinstance(rate, Tensor) else float(rate) for rate in given)


def _on_gpu(rate: Tensor, like: Tensor) -> float | Tensor:
    if rate.is_cuda:
        return rate.reshape(()).to(like.device, torch.float64)
    if is_capturing(like):
        raise ValueError(
            f"a rate that is a tensor must be on {like.device} for a captured step, "
            "or the replays would not see it change"
        )
    return float(rate)
