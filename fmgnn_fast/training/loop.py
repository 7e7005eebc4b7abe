"""Epochs, early stopping, and the state from which a killed run goes on."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.training.learner import ORDER, Learner, check_finite
from fmgnn_fast.training.tasks import Batch

LEAST_TO_CHOOSE = 20  # validation examples; fewer would choose an epoch by chance
_SCORE_TYPES = {float, type(None)}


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
        self.batches = math.ceil(learner.task.epoch_size / size) if size else 1
        self.batches = min(self.batches, most or self.batches)

    def run(self) -> Iterator[Tensor]:
        """Yields each step's loss; the state can be saved then. Ends on the best epoch's model."""
        learner, now = self._learner, self.progress
        while now.epoch < self._settings.epochs and not self._has_stalled():
            learner.begin_epoch(now.epoch)
            for which in self._batches()[now.batch :]:
                loss = learner.step(which, now.epoch, now.batch)
                now.batch += 1
                if now.batch == self.batches:
                    self._end_epoch(loss)
                yield loss
        if self._best:
            learner.network.load_state_dict(self._best)

    def _has_stalled(self) -> bool:
        now, settings = self.progress, self._settings
        was_scored = now.epoch % settings.score_every == 0
        return was_scored and now.epoch - now.best_epoch >= settings.patience

    def _batches(self) -> list[Batch]:
        size, count = self._settings.batch_size, self._learner.task.epoch_size
        if size is None:
            return [slice(None)]
        random = self._learner.random(ORDER, self.progress.epoch)
        order = random.choice(count, min(count, self.batches * size), replace=False)
        return list(torch.from_numpy(order).tensor_split(self.batches))

    def _end_epoch(self, loss: Tensor) -> None:
        now, settings = self.progress, self._settings
        now.epoch, now.batch = now.epoch + 1, 0
        if now.epoch % settings.score_every and now.epoch < settings.epochs:
            return
        check_finite(loss)
        if self._learner.task.val.size < LEAST_TO_CHOOSE:
            now.best_epoch = now.epoch
            return
        score = self._learner.validate()
        wins_tie = settings.break_ties and score.loss < (now.best_loss or 0)
        if now.best_val is None or (score.value, wins_tie) > (now.best_val, False):
            now.best_epoch, (now.best_val, now.best_loss) = now.epoch, score
            state = self._learner.network.state_dict()
            self._best = {name: value.to("cpu", copy=True) for name, value in state.items()}

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        learner, generator = self._learner, self._learner.generator
        groups = {"network": learner.network.state_dict(), "best": self._best}
        groups["generator"] = {generator.device.type: generator.get_state()}
        if learner.mean_prediction is not None:
            groups["consistency"] = {"mean": learner.mean_prediction}
        for group, optimizer, parameters in self._optimizers():
            groups[group] = {
                f"{number}.{name}": torch.as_tensor(value)
                for number, parameter in enumerate(parameters)
                for name, value in optimizer.state.get(parameter, {}).items()
            }
        tensors = {f"{g}/{name}": value for g in groups for name, value in groups[g].items()}
        return asdict(self.progress), tensors

    def restore(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        learner, generator = self._learner, self._learner.generator
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = value
        self.progress, self._best = now, best = Progress(**progress), groups["best"]
        counts, scores = (now.epoch, now.batch, now.best_epoch), (now.best_val, now.best_loss)
        is_whole = all(type(count) is int and count >= 0 for count in counts)
        if not (is_whole and now.batch < self.batches and {*map(type, scores)} <= _SCORE_TYPES):
            raise ValueError(f"this run cannot have made the progress {progress}")
        for weights in (best or groups["network"], groups["network"]):  # the first is a check
            learner.network.load_state_dict(weights)
        if (saved := groups["generator"].get(generator.device.type)) is not None:
            generator.set_state(saved)
        else:  # the run began on another device, or in format version 1
            learner.reseed(generator, ORDER, now.epoch)
        if learner.mean_prediction is not None:
            learner.mean_prediction.copy_(groups["consistency"]["mean"])
        for group, optimizer, parameters in self._optimizers():
            for number, parameter in enumerate(parameters):
                if f"{number}.step" in groups[group]:
                    optimizer.state[parameter] = _adam_state(groups[group], number, parameter)

    def _optimizers(self) -> Iterator[tuple[str, torch.optim.Optimizer, list[Tensor]]]:
        """Each with its name in a checkpoint, and its parameters as they are numbered there."""
        network = self._learner.network
        for number, optimizer in enumerate(self._learner.optimizers):
            module = network.embedding if number else network.gnn
            yield f"optimizer{number}", optimizer, list(module.parameters())


def _adam_state(saved: dict[str, Tensor], number: int, parameter: Tensor) -> dict[str, Any]:
    """Copied into tensors of the parameter's shape, which fused Adam takes on trust."""
    step = saved[f"{number}.step"].reshape(())
    # SparseAdam counts its steps in a Python integer.
    count = step.to(parameter.device, torch.float32) if step.is_floating_point() else int(step)
    return {"step": count} | {
        name: torch.empty_like(parameter).copy_(saved[f"{number}.{name}"])
        for name in ("exp_avg", "exp_avg_sq")
    }
