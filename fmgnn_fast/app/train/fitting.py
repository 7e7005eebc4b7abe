"""`fit`: from a graph to a `Model`, over one or more seeds, by way of checkpoints."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch_geometric.data import Data
from tqdm import tqdm

from fmgnn_fast.app.data.dataset import Dataset, as_dataset, with_users, with_weight_unit
from fmgnn_fast.app.runs.devices import choose_device
from fmgnn_fast.app.runs.run_folder import RunFolder
from fmgnn_fast.app.train import assessment, inference, memory, ranks
from fmgnn_fast.app.train.assessment import Outcome, Scores
from fmgnn_fast.app.train.best_epoch import Progress
from fmgnn_fast.app.train.checkpoints import Checkpoints, Done
from fmgnn_fast.app.train.defaults import Defaults, recipe_for
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.model import Model
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.report import Report
from fmgnn_fast.app.train.settings import Settings, recipe
from fmgnn_fast.app.train.tasks import TASKS, LinkTask, NodeTask, Task, count_classes
from fmgnn_fast.nn._settings import as_count

# By the number of a seed, and by one of its folds or None for the model that may be kept.
Recipes = dict[tuple[int, int | None], Sequence[Settings]]


def fit(
    data: Data | Dataset,
    task: str = "node",
    *,
    directed: bool = False,
    users: int | None = None,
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
        users: makes the graph bipartite. So many nodes are users, and the later ones are items.
        out: a folder for checkpoints and, at the end, the model.
        resume: go on from the checkpoint in `out`, if there is one.
        device: by default a GPU if there is one.
        progress: show a bar on standard error.
        seeds: the number of runs. The model that is best on validation is kept. Folds leave nothing
            to validate on: the first model is then kept, with the runs' mean test score.
        check_memory: refuse a run that is estimated not to fit in the free memory.
        settings: any in docs/training.md, such as `model`, `hidden`, `epochs` and `batch_size`.
    """
    recipe(settings)  # a bad setting is named before any work on the graph
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, got {task!r}")
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")
    dataset = as_dataset(data, directed, with_labels=task == "node")
    if users is not None:
        dataset = with_users(dataset, users)
    trainer = Trainer(dataset, task, choose_device(device), progress, check_memory)
    with torch.inference_mode(False), torch.enable_grad():  # whatever the caller has switched off
        return trainer.run(recipe_for(dataset, task, settings), seeds, out, resume)


@dataclass
class Trainer:
    data: Dataset
    task: str
    device: torch.device
    progress: bool = False
    check_memory: bool = True
    _checkpoints: Checkpoints | None = field(default=None, init=False)
    _done: Done = field(default_factory=Done, init=False)

    def run(
        self,
        recipe: Sequence[Settings],
        seeds: int = 1,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Model:
        """Trains the recipe's networks for each seed, counting up from the recipe's own.

        A run that began with the defaults of an earlier release keeps them.
        """
        seeds, self.device = as_count("seeds", seeds), ranks.join(self.device)
        self._done, recipes = Done(), _recipes(recipe, seeds)
        with nullcontext() if out is None else RunFolder(out) as folder:
            every = _describe(recipes)
            saved = Checkpoints(folder, self.data, self.task, every, seeds) if folder else None
            self._checkpoints = saved
            if saved and resume:
                earlier = recipe.of_earlier_formats() if isinstance(recipe, Defaults) else []
                if kept := next(filter(saved.adopt, earlier), None):
                    recipe, recipes = kept, _recipes(kept, seeds)
                if finished := saved.finished(self.device):
                    return finished
                self._done = saved.resume(self.device)
            self.data = with_weight_unit(self.data, recipe[-1].weight_unit)
            for number in range(len(self._done.best.runs) if self._done.best else 0, seeds):
                self._done = Done(_better(self._done.best, *self._run_seed(recipes, number)))
            best = self._done.best
            assert best is not None
            if recipe[-1].folds:  # the folds judge a way of training, and not this one model
                tests = [scores["test"] for scores in best.runs]
                best.scores = best.scores | {"val": None, "test": fmean(tests)}
            if saved:
                saved.finish(best)
        return best

    def train(
        self, settings: Settings, parts: Sequence[Network] = (), split_seed: int | None = None
    ) -> tuple[Model, Dataset]:
        """One network, and the graph as it saw it. The test is scored once, at the end."""
        learner = self.prepare(settings, parts, split_seed)
        outcome = Outcome.of(learner, self._run_loop(learner))
        return self._model([*parts, learner.network], outcome), learner.task.data

    def prepare(
        self,
        settings: Settings,
        parts: Sequence[Network] = (),
        split_seed: int | None = None,
        fold: int | None = None,
    ) -> Learner:
        """The split depends on `split_seed` alone, which is the settings' seed unless given."""
        if self.check_memory:
            classes = count_classes(self.data) if self.task == "node" else 0
            memory.check(self.data, settings, classes, self.device)
        seed = settings.seed if split_seed is None else split_seed
        examples_on = torch.device("cpu") if settings.batch_size else self.device
        new_task = partial(NodeTask, fold=fold) if self.task == "node" else LinkTask
        task: Task = new_task(self.data, settings, seed, examples_on)
        task.data = inference.with_embeddings(task.data, parts)
        generator = torch.Generator().manual_seed(settings.seed)
        network = Network.untrained(settings, task.data, task.classes, generator)
        return Learner(network.to(self.device), task, generator)

    def _run_seed(self, recipes: Recipes, number: int) -> tuple[Model, Scores, Report]:
        def seeded(fold: int | None) -> list[Settings]:
            return [replace(each, seed=each.seed + number) for each in recipes[number, fold]]

        done, settings = self._done, seeded(None)[-1]
        folds_left = range(len(done.guesses), settings.folds)
        for fold in folds_left:
            done.guesses.append(self._run_recipe(seeded(fold), fold)[1].guesses.tolist())
            done.parts = []
        if folds_left and done.best:  # a further model on all labels would never be kept
            model, outcome = done.best, Outcome(done.best.scores, torch.empty(0), None)
        else:
            learner, outcome = self._run_recipe(seeded(None))
            model = self._model([*done.parts, learner.network], outcome)
        if self.task == "link":
            assess = partial(assessment.of_links, self.data, learner, done.parts, outcome)
        else:
            guesses = list(chain(*done.guesses)) if settings.folds else outcome.guesses
            assess = partial(assessment.of_classes, self.data, settings, outcome.scores, guesses)
        return model, *ranks.from_first(assess)

    def _run_recipe(
        self, recipe: Sequence[Settings], fold: int | None = None
    ) -> tuple[Learner, Outcome]:
        parts = self._done.parts
        for settings in recipe[len(parts) : -1]:
            self._run_loop(learner := self.prepare(settings, fold=fold), fold)
            parts.append(learner.network)
        learner = self.prepare(recipe[-1], parts, fold=fold)
        return learner, Outcome.of(learner, self._run_loop(learner, fold))

    def _run_loop(self, learner: Learner, fold: int | None = None) -> Progress:
        loop, settings = Loop(learner), learner.network.settings
        if self._checkpoints:
            self._checkpoints.restore(loop)
        now, show = loop.progress, self.progress and ranks.is_first()
        stage = ", all labels" if fold is None else f", fold {fold + 1} of {settings.folds}"
        with tqdm(
            desc=f"{settings.model}, seed {settings.seed}{stage if settings.folds else ''}",
            total=settings.epochs * loop.batches,
            initial=now.epoch * loop.batches + now.batch,
            unit="step",
            mininterval=0.3,
            disable=not show,
        ) as bar:
            for _ in loop.run():
                if self._checkpoints:
                    self._checkpoints.save_if_due(loop, self._done)
                if show and loop.loss is not None:
                    best = {} if now.best_val is None else {"val": f"{now.best_val:.3f}"}
                    bar.set_postfix({"loss": f"{loop.loss:.3f}"} | best, refresh=False)
                bar.update()
        learner.network.dropout.generator = None
        return now

    def _model(self, networks: list[Network], outcome: Outcome) -> Model:
        data = self.data
        model = Model(networks, data.topology.directed, outcome.scores)
        model._ids, model._labels, model._columns = data.ids, data.labels, data.columns
        model._reranker, model._users = outcome.reranker, data.users
        return model


def _recipes(recipe: Sequence[Settings], seeds: int) -> Recipes:
    return {
        (number, fold): recipe.for_split(number, fold) if isinstance(recipe, Defaults) else recipe
        for number in range(seeds)
        for fold in chain([None], range(recipe[-1].folds))
    }


def _describe(recipes: Recipes) -> Sequence[Settings]:
    """What a checkpoint has to agree with: the one recipe, or all, and the first model's last."""
    first, *others = recipes.values()
    return first if all(each == first for each in others) else [*chain(*others), *first]


def _better(best: Model | None, model: Model, scores: Scores, report: Report) -> Model:
    """The one that is better on validation, or else the earlier, with all seeds' results."""
    runs, reports = (best.runs, best._reports) if best else ([], [])
    if not best or (scores["val"] or 0) > (best.scores["val"] or 0):
        best, model.scores = model, scores
    best.runs, best._reports = [*runs, scores], [*reports, report]
    return best
