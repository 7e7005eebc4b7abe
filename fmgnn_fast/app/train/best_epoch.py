"""The choice of the best epoch. A GPU makes it by itself, and the host looks now and then."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fmgnn_fast.app.train.learner import Learner, diverged

LEAST_TO_CHOOSE = 20  # validation examples; fewer would choose an epoch by chance
_UNSCORED = -math.inf  # below any score
# The standard error of a difference in merit, in units of √((1 - merit) / labels).
_ERROR = 0.6


def clearly_leads(merit: float, other: float, labels: int) -> bool:
    """Whether one merit is a standard error above another, on so many labels."""
    return merit > other + _ERROR * math.sqrt((1 - other) / labels)


@dataclass
class Progress:
    epoch: int = 0  # finished epochs
    batch: int = 0  # finished batches of the next one
    best_epoch: int = 0
    best_val: float | None = None
    best_loss: float | None = None


class BestEpoch:
    """Keeps the best epoch's number, scores and weights, on the device.

    A run may go on for a few epochs before the host sees that it has stalled. Those epochs are
    never chosen, so the result is the same as on a CPU.
    """

    def __init__(self, learner: Learner, progress: Progress, weights: dict[str, Tensor]) -> None:
        self._learner, self._settings = learner, learner.network.settings
        self.is_chosen = learner.task.val.size >= LEAST_TO_CHOOSE  # or the last epoch is kept
        self.weights = weights
        value = _UNSCORED if progress.best_val is None else progress.best_val
        numbers = [progress.best_epoch, value, progress.best_loss or 0, 0, 0, 0, 0]
        # They lie in one tensor, so that one copy brings them all to the host.
        self._numbers = torch.tensor(numbers, dtype=torch.float64, device=learner.scores_on)
        self._best, rest = self._numbers.split([3, 4])  # its epoch, score and validation loss
        # The sum of all losses is finite until the run diverges.
        self._sum_of_losses, self._loss, self._epoch, self._stalled_at = rest

    def end_epoch(self, epoch: int, loss: Tensor) -> None:
        """Puts what `judge` needs on the device, so that `judge` can be replayed as a graph."""
        every, patience = self._settings.score_every, self._settings.patience
        self._loss.copy_(loss)
        self._epoch.fill_(epoch)
        # With this best epoch or an earlier one, the run stopped at the last score.
        self._stalled_at.fill_((epoch - 1) // every * every - patience)

    @torch.no_grad()
    def judge(self) -> Tensor:
        """Scores the network, and keeps it if it is the best. Returns the validation loss."""
        best_epoch, best_value, best_loss = self._best.unbind()
        counts = best_epoch > self._stalled_at
        value, loss = self._learner.validate() if self.is_chosen else (best_value, best_loss)
        self._sum_of_losses.add_((self._loss + loss).where(counts, 0))
        is_better = value > best_value
        if self._settings.break_ties:
            is_better |= (value == best_value) & (loss < best_loss)
        is_better = is_better & counts if self.is_chosen else counts
        self._best.copy_(torch.stack([self._epoch, value, loss]).where(is_better, self._best))
        if self.is_chosen:
            self._keep_weights(is_better)
        return loss

    def _keep_weights(self, is_better: Tensor) -> None:
        if is_better.is_cpu and not is_better:
            return
        state = self._learner.network.state_dict()
        if is_better.is_cpu or not self.weights:
            self.weights = {name: value.clone() for name, value in state.items()}
        else:
            for name, kept in self.weights.items():
                torch.where(is_better, state[name], kept, out=kept)

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that `judge` changes."""
        return [self._best, self._sum_of_losses, *self.weights.values()]

    def read(self, progress: Progress) -> tuple[Progress, float]:
        """Returns the progress with the best epoch so far, and the last loss, after a wait."""
        epoch, value, val_loss, sum_of_losses, loss, *_ = self._numbers.tolist()
        if not math.isfinite(sum_of_losses):
            raise diverged()
        scores = {} if value == _UNSCORED else {"best_val": value, "best_loss": val_loss}
        return replace(progress, best_epoch=int(epoch), **scores), loss
