"""Epochs, early stopping, and the state from which a killed run goes on.

Every random choice is seeded by the epoch and the batch, so that state holds no generator.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.pipeline.learner import Learner, check_finite

_LEAST_TO_CHOOSE = 20  # validation examples; fewer would choose an epoch by chance


@dataclass
class Progress:
    epoch: int = 0  # finished epochs
    batch: int = 0  # finished batches of the next one
    best_epoch: int = 0
    best_val: float | None = None
    best_loss: float | None = None


class Loop:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._settings = learner, learner.network.settings
        self.progress = Progress()
        self._best: dict[str, Tensor] = {}
        size, most = self._settings.batch_size, self._settings.max_batches
        self.batches = math.ceil(learner.task.train_size / size) if size else 1
        self.batches = min(self.batches, most or self.batches)

    def run(self) -> Iterator[Tensor]:
        """Yields each step's loss; the state can be saved then. Ends on the best epoch's model."""
        settings, task, now = self._settings, self._learner.task, self.progress
        while now.epoch < settings.epochs and now.epoch - now.best_epoch < settings.patience:
            for which in self._batches()[now.batch :]:
                random = np.random.default_rng([settings.seed, 2, now.epoch, now.batch])
                loss = self._learner.step(task.train(which, random), int(random.integers(2**62)))
                now.batch += 1
                if now.batch == self.batches:
                    check_finite(loss)
                    self._end_epoch()
                yield loss
        if self._best:
            self._learner.network.load_state_dict(self._best)

    def _batches(self) -> list[Any]:
        size, count = self._settings.batch_size, self._learner.task.train_size
        if size is None:
            return [slice(None)]
        random = np.random.default_rng([self._settings.seed, 1, self.progress.epoch])
        order = random.choice(count, min(count, self.batches * size), replace=False)
        return np.array_split(order, self.batches)

    def _end_epoch(self) -> None:
        now, val = self.progress, self._learner.task.val
        now.epoch, now.batch = now.epoch + 1, 0
        if val.size < _LEAST_TO_CHOOSE:
            now.best_epoch = now.epoch
            return
        score = self._learner.validate()
        best = now.best_val or 0, -(now.best_loss or 0)
        if now.best_val is None or (score.value, -score.loss) > best:
            now.best_epoch, (now.best_val, now.best_loss) = now.epoch, score
            state = self._learner.network.state_dict()
            self._best = {name: value.to("cpu", copy=True) for name, value in state.items()}

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        groups = {"network": self._learner.network.state_dict(), "best": self._best}
        for number, optimizer in enumerate(self._learner.optimizers):
            groups[f"optimizer{number}"] = {
                f"{parameter}.{name}": torch.as_tensor(value)
                for parameter, values in optimizer.state_dict()["state"].items()
                for name, value in values.items()
            }
        tensors = {f"{g}/{name}": value for g in groups for name, value in groups[g].items()}
        return asdict(self.progress), tensors

    def restore(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, name = key.split("/")
            groups[group][name] = value
        self.progress, self._best = Progress(**progress), groups["best"]
        self._learner.network.load_state_dict(groups["network"])
        for number, optimizer in enumerate(self._learner.optimizers):
            state: dict[int, dict[str, Any]] = defaultdict(dict)
            for key, value in groups[f"optimizer{number}"].items():
                parameter, name = key.split(".")
                # SparseAdam counts its steps in a Python integer.
                state[int(parameter)][name] = value if value.is_floating_point() else int(value)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
