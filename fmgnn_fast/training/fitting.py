"""`fit`: from a graph to a `Model`, over one or more seeds, by way of checkpoints."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch_geometric.data import Data
from tqdm import tqdm

from fmgnn_fast._devices import choose_device
from fmgnn_fast.data.dataset import Dataset, as_dataset
from fmgnn_fast.io.run_folder import RunFolder
from fmgnn_fast.nn._settings import as_count
from fmgnn_fast.training import inference, memory, ranks
from fmgnn_fast.training.checkpoints import Checkpoints
from fmgnn_fast.training.learner import Learner
from fmgnn_fast.training.loop import Loop
from fmgnn_fast.training.model import Model
from fmgnn_fast.training.network import Network
from fmgnn_fast.training.settings import Settings, recipe
from fmgnn_fast.training.tasks import TASKS, count_classes


def fit(
    data: Data | Dataset,
    task: str = "node",
    *,
    directed: bool = False,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = False,
    seeds: int = 1,
    check_memory: bool = True,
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
        seeds: the number of runs. The model that is best on validation is kept.
        check_memory: refuse a run that is estimated not to fit in the free memory.
        settings: any in docs/training.md, such as `model`, `hidden`, `epochs` and `batch_size`.
    """
    chosen = recipe(settings)
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, got {task!r}")
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")
    dataset = as_dataset(data, directed, with_labels=task == "node")
    trainer = Trainer(dataset, task, choose_device(device), progress, check_memory)
    with torch.inference_mode(False), torch.enable_grad():  # whatever the caller has switched off
        return trainer.run(chosen, seeds, out, resume)


@dataclass
class Trainer:
    data: Dataset
    task: str
    device: torch.device
    progress: bool = False
    check_memory: bool = True
    _checkpoints: Checkpoints | None = field(default=None, init=False)
    _best: Model | None = field(default=None, init=False)  # of the finished seeds

    def run(
        self,
        recipe: Sequence[Settings],
        seeds: int = 1,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Model:
        """Trains the recipe's networks for each seed, counting up from the recipe's own."""
        seeds, self.device = as_count("seeds", seeds), ranks.join(self.device)
        self._best, parts = None, list[Network]()
        with nullcontext() if out is None else RunFolder(out) as folder:
            saved = Checkpoints(folder, self.data, self.task, recipe, seeds) if folder else None
            self._checkpoints = saved
            if saved and resume:
                if finished := saved.finished(self.device):
                    return finished
                self._best, parts = saved.resume(self.device)
            for number in range(len(self._best.runs) if self._best else 0, seeds):
                *of_parts, last = (replace(each, seed=each.seed + number) for each in recipe)
                for settings in of_parts[len(parts) :]:
                    parts.append(self._train(self.prepare(settings), parts)._network)
                self._keep_best(self.train(last, parts)[0])
                parts = []
            assert self._best is not None
            if saved:
                saved.finish(self._best)
        return self._best

    def train(
        self, settings: Settings, parts: Sequence[Network] = (), split_seed: int | None = None
    ) -> tuple[Model, Dataset]:
        """One network, and the graph as it saw it. The test is scored once, at the end."""
        learner = self.prepare(settings, parts, split_seed)
        return self._train(learner, list(parts)), learner.task.data

    def prepare(
        self, settings: Settings, parts: Sequence[Network] = (), split_seed: int | None = None
    ) -> Learner:
        """The split depends on `split_seed` alone, which is the settings' seed unless given."""
        if self.check_memory:
            classes = count_classes(self.data) if self.task == "node" else 0
            memory.check(self.data, settings, classes, self.device)
        seed = settings.seed if split_seed is None else split_seed
        examples_on = torch.device("cpu") if settings.batch_size else self.device
        task = TASKS[self.task](self.data, settings, seed, examples_on)
        task.data = inference.with_embeddings(task.data, parts)
        generator = torch.Generator().manual_seed(settings.seed)
        network = Network.untrained(settings, task.data, task.classes, generator)
        return Learner(network.to(self.device), task, generator)

    def _train(self, learner: Learner, finished_parts: list[Network]) -> Model:
        task, network, loop = learner.task, learner.network, Loop(learner)
        if self._checkpoints:
            self._checkpoints.restore(loop)
        self._run_loop(loop, network.settings, finished_parts)

        def scores() -> dict[str, Any]:
            val = loop.progress.best_val
            if val is None and task.val.size:
                val = learner.exact_score(task.val).value
            test = learner.exact_score(task.test).value if task.test.size else None
            epoch = loop.progress.best_epoch
            return {"metric": task.metric, "epoch": epoch, "val": val, "test": test}

        network.dropout.generator, data = None, self.data
        model = Model([*finished_parts, network], data.topology.directed, ranks.from_first(scores))
        model._ids, model._labels, model._columns = data.ids, data.labels, data.columns
        return model

    def _run_loop(self, loop: Loop, settings: Settings, finished_parts: list[Network]) -> None:
        now, show = loop.progress, self.progress and ranks.is_first()
        with tqdm(
            desc=f"{settings.model}, seed {settings.seed}",
            total=settings.epochs * loop.batches,
            initial=now.epoch * loop.batches + now.batch,
            unit="step",
            mininterval=0.3,
            disable=not show,
        ) as bar:
            for loss in loop.run():
                if self._checkpoints:
                    self._checkpoints.save_if_due(loop, self._best, finished_parts)
                if show and now.epoch % settings.score_every == 0:  # reading the loss stalls a GPU
                    best = {} if now.best_val is None else {"val": f"{now.best_val:.3f}"}
                    bar.set_postfix({"loss": f"{loss:.3f}"} | best, refresh=False)
                bar.update()

    def _keep_best(self, model: Model) -> None:
        earlier = self._best.runs if self._best else []
        if not self._best or (model.scores["val"] or 0) > (self._best.scores["val"] or 0):
            self._best = model
        self._best.runs = [*earlier, model.scores]
