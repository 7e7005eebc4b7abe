"""What follows a training loop: the reranker, the scores, and the choice among the seeds."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.files.folder import Packed
from fmgnn_fast.app.runs import ranks, result
from fmgnn_fast.app.runs.run import Run
from fmgnn_fast.app.train import inference, report, saving
from fmgnn_fast.app.train.best_epoch import LEAST_TO_CHOOSE, Progress
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.model import Model, TrainedOn
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.new_links import Search
from fmgnn_fast.app.train.report import NO_TEST, Report
from fmgnn_fast.app.train.reranker import Reranker
from fmgnn_fast.app.train.schedule import Stage
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.app.train.tasks import class_score

Scores = dict[str, Any]  # metric, epoch, val and test


class Tally:
    """Scores each network as it ends, and holds all that the run has finished so far.

    A checkpoint is this, with the state of the loop that was running. A resumed run's tally starts
    from there.
    """

    def __init__(self, graph: Dataset, run: Run[Model]) -> None:
        self._graph, self._run = graph, run
        self._best: Model | None = None  # of the finished seeds
        self._guesses: list[list[int]] = []  # for the test of each of this seed's finished folds
        self._parts: list[Network] = []  # of the hybrid that is being trained
        self._interrupted_loop: Packed | None = None
        run.restore(self._set_state)

    def counts(self) -> tuple[int, int, int]:
        """Returns how many seeds are finished, how many folds of the next, and how many parts."""
        return len(self._best.runs) if self._best else 0, len(self._guesses), len(self._parts)

    def parts_for(self, stage: Stage) -> Sequence[Network]:
        """Returns the networks whose embeddings are this stage's features, if it ends a hybrid."""
        return self._parts if stage.completes_model else ()

    def score(self, stage: Stage, learner: Learner, progress: Progress) -> None:
        """Tests a finished model. At the end of a seed, it sets the baselines beside its score."""
        if not stage.completes_model:
            self._parts.append(learner.network)
            return
        parts, self._parts, outcome = self._parts, [], Outcome.of(learner, progress)
        if stage.fold is not None:
            self._guesses.append(outcome.guesses.tolist())
        if not stage.completes_seed:
            return
        model = self._best
        if model is None or stage.fold is None:  # a fold's own model is never kept
            networks, trained_on = [*parts, learner.network], TrainedOn.of(self._graph)
            model = Model(networks, trained_on, outcome.scores, outcome.reranker)
        if learner.task.classes:
            guesses = [*chain(*self._guesses)] if stage.settings.folds else outcome.guesses
            assess = partial(_of_classes, self._graph, stage.settings, model.scores, guesses)
        else:
            assess = partial(_of_links, self._graph, learner, parts, outcome)
        self._add_seed(model, *ranks.from_first(assess))

    def kept_model(self) -> Model:
        """Returns the model that is best on validation, or else the first."""
        best = self._best
        assert best is not None
        if best.settings["folds"]:  # the folds judge a way of training, and not this one model
            best.scores = best.scores | {"val": None, "test": fmean(r["test"] for r in best.runs)}
        return best

    def state(self, loop: Loop) -> Packed:
        """Returns what a checkpoint holds."""
        (progress, tensors), (content, of_parts) = loop.state(), saving.pack_parts(self._parts)
        best, of_best = result.pack(self._best) if self._best else (None, {})
        content |= {"progress": progress, "best": best, "guesses": self._guesses}
        return content, tensors | of_parts | saving.nested("seed", of_best)

    def restore_loop(self, loop: Loop) -> None:
        """Gives a resumed run's first loop the state at which it was interrupted."""
        state, self._interrupted_loop = self._interrupted_loop, None
        if state:
            with self._run.parsing_checkpoint():
                loop.restore(*state)

    def _set_state(self, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        device = self._run.device
        if content["best"]:
            packed = content["best"], saving.inside("seed", tensors)
            self._best = result.unpack(Model, packed, device)
        self._parts = [part.to(device) for part in saving.unpack_parts(content, tensors)]
        self._guesses = [list(map(operator.index, fold)) for fold in content["guesses"]]
        self._interrupted_loop = content["progress"], tensors

    def _add_seed(self, model: Model, scores: Scores, found: Report) -> None:
        best = self._best
        runs, reports = (best.runs, best.reports) if best else ([], [])
        if not best or (scores["val"] or 0) > (best.scores["val"] or 0):
            best, model.scores = model, scores
        best.runs, best.reports = [*runs, scores], [*reports, found]
        self._best, self._guesses = best, []


class Outcome(NamedTuple):
    """How one trained network does on its own split."""

    scores: Scores
    guesses: Tensor  # for the test
    reranker: Reranker | None

    @classmethod
    def of(cls, learner: Learner, progress: Progress) -> "Outcome":
        """Fits the reranker, if any, and scores the test. The first process does it for all."""
        task, settings = learner.task, learner.network.settings

        def work_out() -> Outcome:
            val, test, guesses, reranker = progress.best_val, None, torch.empty(0), None
            if task.val.size and (val is None or settings.class_weights):
                val = task.score(learner.exact_guesses(task.val), task.val.answers.cpu())
            if settings.rerank and not task.classes and task.val.size >= 2 * LEAST_TO_CHOOSE:
                search = Search(learner.network, task.data)
                reranker = search.fit_reranker(task.val.links, settings.seed)
            if task.test.size:
                guesses = learner.exact_guesses(task.test)
                if reranker is not None:
                    pairs = task.test.nodes.cpu().numpy()
                    guesses = reranker(guesses, reranker.evidence(task.data).of(pairs))
                test = task.score(guesses, task.test.answers.cpu())
            scores = {"metric": task.metric, "epoch": progress.best_epoch, "val": val, "test": test}
            return cls(scores, guesses, reranker)

        return ranks.from_first(work_out)


def _of_classes(
    data: Dataset, settings: Settings, scores: Scores, guesses: Tensor | list[int]
) -> tuple[Scores, Report]:
    """Returns a seed's scores and report. With folds, `guesses` has those of each in turn."""
    assert data.y is not None
    seed, folds, found = settings.seed, settings.folds, np.asarray(guesses)
    if not len(found):
        return scores, NO_TEST
    parts = [splits.split_fold(data, seed, folds, fold) for fold in range(folds)]
    ends = [(t.numpy(), test.numpy()) for t, _, test in parts or [splits.split_nodes(data, seed)]]
    if folds:
        answers = data.y[np.concatenate([test for _, test in ends])]
        scores = scores | {"val": None, "test": class_score(data.node_metric, found, answers)}
    return scores, report.of_classes(data, ends, found, settings.class_weights)


def _of_links(
    data: Dataset, learner: Learner, parts: Sequence[Network], outcome: Outcome
) -> tuple[Scores, Report]:
    """Returns a seed's scores and report.

    New links are suggested from every link but those of the test, as a user's later ones would be.
    """
    task, network = learner.task, learner.network
    if not task.test.size:
        return outcome.scores, NO_TEST
    known = replace(data, topology=data.topology.without(task.test.links))
    search = Search(network, inference.with_embeddings(known, parts), outcome.reranker)
    found = report.of_links(task.data, task.test, outcome.scores["test"])
    return outcome.scores, found | report.of_suggestions(
        known, task.test.links, lambda *asked: search.likeliest(*asked)[0], network.settings.seed
    )
