"""`fit`: from a graph to a `Model`, by way of checkpoints."""

import os
import time
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from tqdm import tqdm

from fmgnn_fast.data.dataset import Dataset, as_dataset
from fmgnn_fast.io.folder import Slot
from fmgnn_fast.pipeline import memory, ranks
from fmgnn_fast.pipeline.learner import Learner
from fmgnn_fast.pipeline.loop import Loop
from fmgnn_fast.pipeline.model import Model, choose_device, unpack
from fmgnn_fast.pipeline.network import Network
from fmgnn_fast.pipeline.settings import Settings
from fmgnn_fast.pipeline.tasks import TASKS

# Between two checkpoints lies this many times the last one's duration, so they cost about 5 %.
_CHECKPOINT_PAUSE = 20


def fit(
    data: Data | Dataset,
    task: str = "node",
    *,
    directed: bool = False,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train a model on a graph, and keep the epoch that is best on validation.

    Args:
        data: `edge_index`, and any of `edge_weight`, `x`, `y` (-1 for no label), `train_mask`,
            `val_mask` and `test_mask`. Without `x`, an embedding is learned for each node.
        task: `"node"` learns the classes in `y`, and `"link"` the edges.
        directed: messages go only from source to target.
        out: a folder for checkpoints and, at the end, the model.
        resume: go on from the checkpoint in `out`, if there is one.
        device: by default a GPU if there is one.
        progress: show a bar on standard error.
        settings: the options of `fmgnn-fast train`, such as `hidden`, `epochs` and `batch_size`.
    """
    chosen = Settings(**settings)
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, got {task!r}")
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")
    dataset = as_dataset(data, directed, with_labels=task == "node")
    with ranks.joined(choose_device(device)) as target:
        if not chosen.batch_size:
            memory.check_full_batch(dataset, task, chosen, target)
        folder = None if out is None else _RunFolder(out, dataset, task, chosen)
        if folder and resume and (finished := ranks.from_first(folder.finished)):
            return unpack(*finished, target)
        with torch.random.fork_rng([target] if target.type == "cuda" else []):
            learner = prepare(dataset, task, chosen, target)
            loop = Loop(learner)
            if folder and resume and (state := ranks.from_first(folder.checkpoint)):
                loop.restore(*state)
            _train(loop, chosen, folder, progress and ranks.is_first())

    scores: dict[str, Any] = {"metric": learner.task.metric, "epoch": loop.progress.best_epoch}
    scores |= {"val": loop.progress.best_val, "test": None}
    model = Model(learner.network, dataset.topology.directed, scores)
    model._ids, model._labels, model._columns = dataset.ids, dataset.labels, dataset.columns
    if ranks.is_first():
        if scores["val"] is None and learner.task.val.size:
            scores["val"] = learner.exact_score(learner.task.val).value
        if learner.task.test.size:
            scores["test"] = learner.exact_score(learner.task.test).value
        if folder:
            folder.finish(model)
    return model


def prepare(data: Dataset, task_name: str, settings: Settings, device: torch.device) -> Learner:
    task = TASKS[task_name](data, np.random.default_rng([settings.seed, 0]))
    torch.manual_seed(settings.seed)
    network = Network(settings, data.num_features, data.num_nodes, task.classes)
    if data.x is not None:
        network.fit_scaling(data.x)
    return Learner(network.to(device, torch.float32), task)


class _RunFolder:
    """A checkpoint lies beside the last finished model, which stays until the new one is whole."""

    def __init__(
        self, path: str | os.PathLike[str], data: Dataset, task: str, settings: Settings
    ) -> None:
        self._model, self._checkpoint = Slot(path, "model"), Slot(path, "checkpoint")
        self._settings, self._due = settings, 0.0
        if ranks.is_first():
            self._model.claim()
            self._checkpoint.claim()
            self._run = {"data": data.digest(), "task": task} | asdict(settings)
            self._run["curvatures"] = list(settings.curvatures)

    def finished(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
        """This very run's model, if the run came to its end."""
        if not self._model.exists() or self._checkpoint.exists():
            return None
        content, tensors = self._model.read()
        return (content, tensors) if content["run"] == self._run else None

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
        if not self._checkpoint.exists():
            return None
        content, tensors = self._checkpoint.read()
        # When to stop has no bearing on the steps so far.
        began = content["run"] | {name: self._run[name] for name in ("epochs", "patience")}
        if changed := [name for name, value in self._run.items() if began.get(name) != value]:
            raise ValueError(
                f"cannot resume the run in {self._checkpoint.folder}, which began with other "
                f"{' and '.join(changed)}: repeat its command, or leave out --resume to start anew"
            )
        return content["progress"], tensors

    def save_if_due(self, loop: Loop) -> None:
        start = time.monotonic()
        if ranks.is_first() and start >= self._due:
            progress, tensors = loop.state()
            self._checkpoint.write({"run": self._run, "progress": progress}, tensors)
            self._due = start + _CHECKPOINT_PAUSE * (time.monotonic() - start)

    def finish(self, model: Model) -> None:
        model._run = self._run
        model.save(self._model.folder)
        self._checkpoint.remove()


def _train(loop: Loop, settings: Settings, folder: _RunFolder | None, show: bool) -> None:
    now, total = loop.progress, settings.epochs * loop.batches
    done = now.epoch * loop.batches + now.batch
    with tqdm(total=total, initial=done, unit="step", mininterval=0.3, disable=not show) as bar:
        for loss in loop.run():
            if folder:
                folder.save_if_due(loop)
            if show:
                best = {} if now.best_val is None else {"val": f"{now.best_val:.3f}"}
                bar.set_postfix({"loss": f"{loss:.3f}"} | best, refresh=False)
                bar.update()
