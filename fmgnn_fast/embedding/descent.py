"""The steps that move the points of one embedding."""

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.embedding.space import Space
from fmgnn_fast.embedding.task import Task
from fmgnn_fast.optim import RiemannianAdam

_BETAS = (0.9, 0.99)
_WARM_UP = 0.02  # the share of the steps in which the rates rise, before they fall evenly to 0


class Descent:
    """A step's batch follows from the seed and its number, so a restored descent repeats."""

    def __init__(
        self, task: Task, space: Space, steps: int, seed: int, device: torch.device
    ) -> None:
        self._task, self._seed, self.steps, self.step = task, seed, steps, 0
        self.coordinates = task.start(space, np.random.default_rng([seed, 0]), device)
        self._rates = [group["lr"] for group in self.coordinates.groups]
        self._optimizer = RiemannianAdam(self.coordinates.groups, betas=_BETAS)

    def advance(self) -> None:
        self.step += 1
        progress = (self.step - 0.5) / self.steps
        random = np.random.default_rng([self._seed, self.step])
        self._task.find_gradients(self.coordinates, random, progress)
        share = min(1, progress / _WARM_UP) * (1 - progress)
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * share
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {"step": torch.tensor(self.step), **self._tensors()}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.advance()  # which makes the optimiser's moments, in the layout that it keeps them in
        self.step = int(state["step"])
        for name, tensor in self._tensors().items():
            if state[name].shape != tensor.shape:
                raise ValueError(f"{name} must have shape {list(tensor.shape)}")
            tensor.copy_(state[name])
        for moments in self._optimizer.state.values():
            moments["step"] = self.step

    def _tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for number, group in enumerate(self._optimizer.param_groups):
            (parameter,) = group["params"]
            held = {"value": parameter.detach(), **self._optimizer.state.get(parameter, {})}
            found |= {f"{name}.{number}": x for name, x in held.items() if isinstance(x, Tensor)}
        return found
