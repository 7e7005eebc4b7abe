"""The steps that move the points of one embedding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.draws import DeviceDraws, HostDraws, to_tensor
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.task import Objective
from fmgnn_fast.app.runs.capture import CapturedStep
from fmgnn_fast.optim import RiemannianAdam

_BETAS = (0.9, 0.99)
_WARM_UP = 0.02  # the share of the steps in which the rates rise, before they fall evenly to 0


class Descent:
    """The steps of Riemannian Adam on one embedding.

    A step's batch follows from the seed and the step's number, so a restored descent takes the same
    steps as one that was never stopped.

    On a GPU the steps of each phase replay one CUDA graph, for as long as `captures` holds.
    """

    def __init__(
        self,
        task: Objective,
        space: Space,
        steps: int,
        seed: int,
        device: torch.device,
        captures: bool = True,
    ) -> None:
        self._task, self._seed, self._device, self.steps, self.step = task, seed, device, steps, 0
        self.coordinates = task.start(space, np.random.default_rng([seed, 0]), device)
        self._optimizer = RiemannianAdam(self.coordinates.groups, betas=_BETAS)
        self._draws = HostDraws() if device.type == "cpu" else DeviceDraws(device)
        self.captures = captures and device.type == "cuda"
        self._phase: Any = None
        self._captured: CapturedStep | None = None
        # A replay would keep a rate that is a number, so each group reads its own from a tensor.
        self._full_rates = to_tensor(np.array([g["lr"] for g in self.coordinates.groups]), device)
        self._rates = self._full_rates.clone()
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate

    def run(self) -> Iterator[Tensor]:
        """Takes the remaining steps, and yields their losses."""
        while self.step < self.steps:
            yield self.advance()

    def advance(self) -> Tensor:
        """Takes a step, and returns its loss."""
        self.step += 1
        progress = (self.step - 0.5) / self.steps
        torch.mul(self._full_rates, min(1, progress / _WARM_UP) * (1 - progress), out=self._rates)
        self._draws.start(self._seed, self.step)
        phase = self._task.phase(progress)
        step = partial(_step, self._task, self.coordinates, self._optimizer, self._draws, phase)
        return self._replayed(step, phase) if self.captures else step()

    def state(self) -> dict[str, Tensor]:
        return {"step": torch.tensor(self.step), **self._saved()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.advance()  # a first step makes the optimiser's moments, which are then overwritten
        self.step = int(state["step"])
        for name, tensor in self._saved().items():
            if state[name].shape != tensor.shape:
                raise ValueError(f"{name} must have shape {list(tensor.shape)}")
            tensor.copy_(state[name])
        for moments in self._optimizer.state.values():
            moments["step"] = self.step

    def _replayed(self, step: Callable[[], Tensor], phase: Any) -> Tensor:
        if self._captured is None or phase != self._phase:
            assert isinstance(self._draws, DeviceDraws)
            optimizer = self._optimizer  # a cycle through `self` would keep the graph's memory

            def changed() -> Iterator[Tensor]:
                return (tensor for _, tensor in _tensors(optimizer))

            self._captured = CapturedStep(step, changed, self._device, [self._draws.generator])
            self._phase = phase
        loss = self._captured()
        self.captures = not self._captured.has_failed
        return loss

    def _saved(self) -> dict[str, Tensor]:
        """Returns the points and moments, without the counts of steps that only a GPU has."""
        return {name: x for name, x in _tensors(self._optimizer) if not name.startswith("step.")}


def _step(
    task: Objective, points: Any, optimizer: RiemannianAdam, draws: Any, phase: Any
) -> Tensor:
    optimizer.zero_grad()  # first, since a capture that broke off leaves gradients with no values
    loss = task.find_gradients(points, draws, phase)
    optimizer.step()
    return loss.detach()


def _tensors(optimizer: RiemannianAdam) -> Iterator[tuple[str, Tensor]]:
    for number, group in enumerate(optimizer.param_groups):
        (parameter,) = group["params"]
        held = {"value": parameter.detach(), **optimizer.state.get(parameter, {})}
        yield from ((f"{name}.{number}", x) for name, x in held.items() if isinstance(x, Tensor))
