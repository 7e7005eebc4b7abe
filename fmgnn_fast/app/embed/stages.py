"""The descents of one `embed`, one after another, with a checkpoint that holds how far they are."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.result import Embedding
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.task import Factors, Placement, Scores, Task
from fmgnn_fast.app.files.folder import Packed
from fmgnn_fast.app.runs.run import Run

_GPU_EPOCHS = 5  # at least so many lie between two checkpoints, each of which waits for the GPU

_log = logging.getLogger("fmgnn_fast")


def score(task: Placement, x: Tensor, k: Tensor) -> Scores:
    """Returns the scores as Python's own numbers, which JSON can hold."""
    return {name: np.asarray(value).item() for name, value in task.score(x, k).items()}


class Stages:
    """Runs the descents. A resumed run asks for all again, and finished ones answer from memory.

    `kept` holds the factors of the last stage whose points were to be kept.
    """

    def __init__(self, run: Run[Embedding], seed: int) -> None:
        self._run, self._seed = run, seed
        self.kept: Factors = []
        self._finished: dict[str, Scores] = {}
        self._unfinished: dict[str, Tensor] = {}  # the state of the stage that was interrupted
        self._pieces, self._captures = 1, True
        run.restore(self._set_state)

    def begin(self, task: Task) -> None:
        """Drops a checkpoint in which an earlier release laid a graph's pieces over one another."""
        if self._unfinished and self._pieces != task.pieces:
            _log.warning(
                "Warning: the checkpoint is of a release that did not keep this graph's "
                f"{task.pieces:,} pieces apart, so the run starts anew."
            )
            self.kept, self._finished, self._unfinished = [], {}, {}
        self._pieces = task.pieces

    def run(
        self,
        purpose: str,
        task: Placement,
        space: Space,
        epochs: float,
        keep: Callable[[Scores], bool] = lambda scores: False,
    ) -> Scores:
        """Runs a descent and returns its scores. If `keep(scores)`, its points become `kept`."""
        name = f"{space}, {purpose}"
        if name in self._finished:
            return self._finished[name]
        steps, device = math.ceil(epochs * task.steps_per_epoch), self._run.device
        descent = Descent(task, space, steps, self._seed, device, self._captures)
        if self._unfinished:
            with self._run.parsing_checkpoint():
                descent.restore(self._unfinished)
            self._unfinished = {}
        self._run.take_steps(
            name,
            descent.run(),
            partial(self._state, descent),
            total=steps,
            done=descent.step,
            save_every=1 if device.type == "cpu" else _GPU_EPOCHS * task.steps_per_epoch,
        )
        self._captures = descent.captures  # a capture that has failed is not tried again
        x, k = (tensor.detach() for tensor in descent.coordinates.final())
        del descent  # its moments make way for the scoring
        if not x.isfinite().all():
            raise FloatingPointError(f"the points in {space} did not stay finite: try another seed")
        self._finished[name] = scores = score(task, x, k)
        if keep(scores):
            factors = [(x[:, f, : one.dim].cpu(), float(k[f])) for f, one in enumerate(space)]
            self.kept = task.finish(factors)
        return scores

    def _state(self, descent: Descent) -> Packed:
        content = {"pieces": self._pieces, "finished": self._finished}
        kept = {f"kept.{number}": x for number, (x, _) in enumerate(self.kept)}
        return content | {"curvatures": [k for _, k in self.kept]}, descent.state() | kept

    def _set_state(self, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._finished = {name: dict(found) for name, found in content["finished"].items()}
        curvatures = enumerate(content["curvatures"])
        self.kept = [(tensors.pop(f"kept.{number}"), float(k)) for number, k in curvatures]
        self._pieces, self._unfinished = int(content.get("pieces", 1)), tensors
