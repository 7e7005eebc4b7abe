"""The descents of one `embed`, one after another, with a checkpoint that holds how far they are."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fmgnn_fast.app.embed import result
from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.result import Embedding
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.task import Factors, Scores, Task
from fmgnn_fast.app.files.folder import EMBEDDING, Packed
from fmgnn_fast.app.runs.run_folder import RunFolder

_GPU_EPOCHS = 5  # at least so many lie between two checkpoints, each of which waits for the GPU

_log = logging.getLogger("fmgnn_fast")


class Stages:
    """A resumed run asks for the same stages again, and the finished ones answer from memory.

    `kept` holds the factors of the last stage whose points were to be kept.
    """

    def __init__(
        self,
        run: dict[str, Any],
        folder: RunFolder | None,
        seed: int,
        device: torch.device,
        progress: bool,
    ) -> None:
        self._run, self._folder, self._seed = run, folder, seed
        self._device, self._progress = device, progress
        self.kept: Factors = []
        self._finished: dict[str, Scores] = {}
        self._unfinished: dict[str, Tensor] = {}  # the state of the stage that was interrupted
        self._pieces, self._captures = 1, True
        if folder:
            folder.claim()

    def resume(self) -> Embedding | None:
        """Reads the checkpoint. If this very run came to its end, it returns the embedding."""
        assert self._folder is not None
        model, checkpoint = self._folder.model, self._folder.checkpoint
        if not checkpoint.exists():
            content, tensors = model.read() if model.exists() else ({}, {})
            if content.get("run") != self._run:
                self._folder.refuse_other_model(self._run, EMBEDDING)
                return None
            with model.parsing():
                return result.unpack(content, tensors)
        content, tensors = checkpoint.read()
        if content.get("kind") != EMBEDDING:
            raise ValueError(f"the run in {checkpoint.folder} was begun by train, not embed")
        with checkpoint.parsing():
            began = dict(content["run"])
        self._folder.take_over(began, self._run)
        with checkpoint.parsing():
            self._finished = {name: dict(found) for name, found in content["finished"].items()}
            curvatures = enumerate(content["curvatures"])
            self.kept = [(tensors.pop(f"kept.{number}"), float(k)) for number, k in curvatures]
            self._pieces = int(content.get("pieces", 1))
        self._unfinished = tensors
        return None

    def begin(self, task: Task) -> None:
        """An earlier release laid a graph's pieces over one another. That cannot be trained on."""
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
        task: Task,
        space: Space,
        epochs: float,
        keep: Callable[[Scores], bool] = lambda scores: False,
    ) -> Scores:
        """The scores of a descent. Its points are kept if `keep` of them says so."""
        name = f"{space}, {purpose}"
        if name in self._finished:
            return self._finished[name]
        steps = math.ceil(epochs * task.steps_per_epoch)
        descent = Descent(task, space, steps, self._seed, self._device, self._captures)
        if self._folder and self._unfinished:
            with self._folder.checkpoint.parsing():
                descent.restore(self._unfinished)
            self._unfinished = {}
        bar = {"desc": name, "unit": "step", "mininterval": 0.3, "disable": not self._progress}
        stride = 1 if self._device.type == "cpu" else _GPU_EPOCHS * task.steps_per_epoch
        for _ in tqdm(range(descent.step, steps), total=steps, initial=descent.step, **bar):
            descent.advance()
            if descent.step % stride == 0:
                self._save_if_due(descent)
        self._captures = descent.captures  # a capture that has failed is not tried again
        x, k = (tensor.detach() for tensor in descent.coordinates.final())
        del descent  # its moments make way for the scoring
        if not x.isfinite().all():
            raise FloatingPointError(f"the points in {space} did not stay finite: try another seed")
        self._finished[name] = scores = {
            n: np.asarray(v).item() for n, v in task.score(x, k).items()
        }
        if keep(scores):
            factors = [(x[:, f, : one.dim].cpu(), float(k[f])) for f, one in enumerate(space)]
            self.kept = task.finish(factors)
        return scores

    def finish(self, embedding: Embedding) -> None:
        embedding._run = self._run
        if self._folder:
            self._folder.finish(embedding.save)

    def _save_if_due(self, descent: Descent) -> None:
        def packed() -> Packed:
            content: dict[str, Any] = {"kind": EMBEDDING, "run": self._run}
            content |= {"pieces": self._pieces, "finished": self._finished}
            kept = {f"kept.{number}": x for number, (x, _) in enumerate(self.kept)}
            return content | {"curvatures": [k for _, k in self.kept]}, descent.state() | kept

        if self._folder:
            self._folder.save_if_due(packed)
