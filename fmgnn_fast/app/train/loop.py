"""Epochs, early stopping, and the state from which a killed run goes on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.app.files.folder import Writable
from fmgnn_fast.app.runs.capture import CapturedStep
from fmgnn_fast.app.train import saving
from fmgnn_fast.app.train.best_epoch import BestEpoch, Progress
from fmgnn_fast.app.train.learner import ORDER, Learner
from fmgnn_fast.app.train.linear_start import LinearStart
from fmgnn_fast.app.train.order import drawn_batches
from fmgnn_fast.app.train.tasks import Batch

_EPOCHS_PER_LOOK = 5
_SCORE_TYPES = {float, type(None)}


class Loop:
    """Trains one network until its validation score stalls.

    Reading a GPU's scores makes the host wait, so it only *looks* at them every few epochs. There,
    `loss` and the best epoch in `progress` are those of the last look.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self._settings = learner, learner.network.settings
        self.progress = Progress()
        self.loss: float | None = None
        self._best = BestEpoch(learner, self.progress, {})
        self._linear_start = LinearStart.at_risk(learner)
        self._looked_at = 0  # the epoch of the last look
        size, most = self._settings.batch_size, self._settings.max_batches
        self.batches = math.ceil(learner.task.epoch_size / size) if size else 1
        self.batches = min(self.batches, most or self.batches)

    def run(self) -> Iterator[Tensor]:
        """Yields each step's loss; the state can be saved then. Ends on the best epoch's model."""
        learner, now, best = self._learner, self.progress, self._best
        judge: Callable[[], Tensor] = best.judge
        replay = learner.captured_epoch() if learner.can_replay else None
        if replay and best.is_chosen:
            judge = CapturedStep(judge, best.tensors, learner.network.device)
        while now.epoch < self._settings.epochs and not self._has_stalled():
            losses = [replay()] if replay else learner.steps(now.epoch, self._batches(), now.batch)
            for loss in losses:
                now.batch += 1
                if now.batch == self.batches:
                    self._end_epoch(loss, judge)
                if loss.is_cpu:
                    self.loss = float(loss)
                yield loss
        if best.weights:
            learner.network.load_state_dict(best.weights)
        if self._linear_start and self._linear_start.restore_unless_beaten(best.is_chosen):
            now.best_epoch = 0

    @property
    def steps(self) -> int:
        """The number of steps taken so far."""
        return self.progress.epoch * self.batches + self.progress.batch

    def figures(self) -> dict[str, str]:
        """Returns the last loss and the best validation score, for the progress bar."""
        val = "val" if self._learner.validates_exactly else "sampled val"
        known = {"loss": self.loss, val: self.progress.best_val}
        return {name: f"{value:.3f}" for name, value in known.items() if value is not None}

    def _has_stalled(self) -> bool:
        now, settings = self.progress, self._settings
        is_known = now.epoch % settings.score_every == 0 and now.epoch == self._looked_at
        return is_known and now.epoch - now.best_epoch >= settings.patience

    def _batches(self) -> Sequence[Batch]:
        size, count = self._settings.batch_size, self._learner.task.epoch_size
        if size is None:
            return [slice(None)]
        random = self._learner.random(ORDER, self.progress.epoch)
        return drawn_batches(count, self.batches, size, random)

    def _end_epoch(self, loss: Tensor, judge: Callable[[], Tensor]) -> None:
        now, settings = self.progress, self._settings
        now.epoch, now.batch = now.epoch + 1, 0
        if now.epoch % settings.score_every and now.epoch < settings.epochs:
            return
        self._best.end_epoch(now.epoch, loss)
        judge()
        if self._is_time_to_look():
            seen, self.loss = self._best.read(now)
            vars(now).update(vars(seen))
            self._looked_at = now.epoch

    def _is_time_to_look(self) -> bool:
        now, settings = self.progress, self._settings
        if self._learner.scores_on.type == "cpu" or now.epoch == settings.epochs:
            return True
        # A look shortly before the run would stall is put off until then, so that it stops on time.
        is_near_the_end = 0 < now.best_epoch + settings.patience - now.epoch < _EPOCHS_PER_LOOK
        return now.epoch - self._looked_at >= _EPOCHS_PER_LOOK and not is_near_the_end

    def state(self) -> Writable:
        """Returns what a checkpoint holds, and changes nothing."""
        learner, generator = self._learner, self._learner.generator
        progress, _ = self._best.read(self.progress)
        groups = {"network": learner.network.state_dict(), "best": self._best.weights}
        groups["generator"] = {generator.device.type: generator.get_state()}
        if learner.mean_prediction is not None:
            groups["consistency"] = {"by_node": learner.mean_prediction.T}
        for group, optimizer, parameters in self._optimizers():
            groups[group] = {
                f"{number}.{name}": torch.as_tensor(value)
                for number, parameter in enumerate(parameters)
                for name, value in optimizer.state.get(parameter, {}).items()
            }
        tensors = {f"{g}/{name}": value for g in groups for name, value in groups[g].items()}
        return asdict(progress), saving.in_slices(tensors, learner.network.division)

    def restore(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        learner, generator = self._learner, self._learner.generator
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = value
        now, best = Progress(**progress), groups["best"]
        counts, scores = (now.epoch, now.batch, now.best_epoch), (now.best_val, now.best_loss)
        is_whole = all(type(count) is int and count >= 0 for count in counts)
        if not (is_whole and now.batch < self.batches and {*map(type, scores)} <= _SCORE_TYPES):
            raise ValueError(f"this run cannot have made the progress {progress}")
        if best:  # through the network, which checks them and gives them its device
            learner.network.load_state_dict(best)
            best = {name: value.clone() for name, value in learner.network.state_dict().items()}
        learner.network.load_state_dict(groups["network"])
        self.progress, self._best, self._looked_at = now, BestEpoch(learner, now, best), now.epoch
        if (saved := groups["generator"].get(generator.device.type)) is not None:
            generator.set_state(saved)
        else:  # the run began on another device, or in format version 1
            learner.reseed(generator, ORDER, now.epoch)
        if learner.mean_prediction is not None:
            means = groups["consistency"]
            if "mean" in means:  # earlier releases had a row for each class
                means["by_node"] = means["mean"].T[learner.network.division.own]
            learner.mean_prediction.copy_(means["by_node"].T)
        for group, optimizer, parameters in self._optimizers():
            for number, parameter in enumerate(parameters):
                if f"{number}.step" in groups[group]:
                    optimizer.state[parameter] = _adam_state(groups[group], number, parameter)

    def _optimizers(self) -> Iterator[tuple[str, torch.optim.Optimizer, list[Tensor]]]:
        """Yields each optimiser's name in a checkpoint, itself, and its parameters in order."""
        network = self._learner.network
        for number, optimizer in enumerate(self._learner.optimizers):
            module = network.embedding if number else network.gnn
            yield f"optimizer{number}", optimizer, list(module.parameters())


def _adam_state(saved: dict[str, Tensor], number: int, parameter: Tensor) -> dict[str, Any]:
    """Copies saved moments into tensors of the parameter's shape, which fused Adam never checks."""
    step = saved[f"{number}.step"].reshape(())
    # RowAdam counts its steps in a Python integer.
    count = step.to(parameter.device, torch.float32) if step.is_floating_point() else int(step)
    return {"step": count} | {
        name: torch.empty_like(parameter).copy_(saved[f"{number}.{name}"])
        for name in ("exp_avg", "exp_avg_sq")
    }
