"""What follows a training loop: the reranker, the scores, and the choice among the seeds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.data import shares, splits
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.files.folder import Packed, Writable
from fmgnn_fast.app.runs import result
from fmgnn_fast.app.runs.run import Run
from fmgnn_fast.app.train import inference, report, saving
from fmgnn_fast.app.train.best_epoch import LEAST_TO_CHOOSE, Progress
from fmgnn_fast.app.train.history import History
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.model import Model, TrainedOn
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.new_links import Search
from fmgnn_fast.app.train.report import NO_TEST
from fmgnn_fast.app.train.reranker import Reranker
from fmgnn_fast.app.train.schedule import Stage, Winner
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.app.train.targets import Report, Target
from fmgnn_fast.app.train.tasks import Examples, NodeTask

Scores = dict[str, Any]  # metric, epoch, val and test


class Tally:
    """Scores each network as it ends, and holds all that the run has finished so far.

    A checkpoint is this, with the state of the loop that was running. A resumed run's tally starts
    from there.
    """

    def __init__(self, graph: Dataset, run: Run[Model]) -> None:
        self._graph, self._run = graph, run
        self._best: Model | None = None  # of the finished seeds
        self._guesses: list[Tensor] = []  # for the test of each of this seed's finished folds
        self._parts: list[Network] = []  # of the hybrid that is being trained
        self._interrupted_loop: Packed | None = None
        self._winner: Winner | None = None  # among the forms of the network that is being trained
        is_divided = not graph.division.is_alone
        run.restore(self._set_state, lambda name: is_divided and saving.is_by_node(name))

    def counts(self) -> tuple[int, int, int]:
        """Returns how many seeds are finished, how many folds of the next, and how many parts."""
        return len(self._best.runs) if self._best else 0, len(self._guesses), len(self._parts)

    def with_form(self, stage: Stage, race: Callable[[Stage], Winner]) -> Stage:
        """Gives the stage the form that wins its race, or the one that it was interrupted in."""
        if self._interrupted_loop is None:
            self._winner = race(stage) if stage.forms else None
            return stage.won_by(self._winner)
        with self._run.parsing_checkpoint():
            return stage.won_by(self._winner)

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
            self._guesses.append(outcome.guesses)
        if not stage.completes_seed:
            return
        model, task = self._best, learner.task
        if model is None or stage.fold is None:  # a fold's own model is never kept
            networks, trained_on = [*parts, learner.network], TrainedOn.of(self._graph)
            model = Model(networks, trained_on, outcome.scores, outcome.reranker)
        if isinstance(task, NodeTask):
            tested = _Tested.of(task, stage.settings, outcome, self._guesses)
            model.target = model.target or tested.target
            assess = partial(_of_labels, task, tested, model.scores, outcome)
        else:
            assess = partial(_of_links, self._graph, learner, parts, outcome)
        scores, found = shares.once(task.data.division, assess)
        if model is not self._best:  # made last, since every process holds the whole of it
            model._history = History.of(task.data.row_ids, task.split(), bool(task.data.users))
        self._add_seed(model, scores, found)

    def kept_model(self) -> Model:
        """Returns the model that is best on validation, or else the first."""
        best = self._best
        assert best is not None
        if best.settings["folds"]:  # the folds judge a way of training, and not this one model
            best.scores = best.scores | {"val": None, "test": fmean(r["test"] for r in best.runs)}
        return best

    def state(self, loop: Loop) -> Writable:
        """Returns what a checkpoint holds."""
        (progress, tensors), (content, of_parts) = loop.state(), saving.pack_parts(self._parts)
        best, of_best = result.pack(self._best) if self._best else (None, {})
        content |= {"progress": progress, "best": best, "folds": len(self._guesses)}
        content["winner"] = self._winner
        guesses = {f"guesses.{fold}": each for fold, each in enumerate(self._guesses)}
        return content, {**tensors, **guesses, **of_parts, **saving.nested("seed", of_best)}

    def restore_loop(self, loop: Loop) -> None:
        """Gives a resumed run's first loop the state at which it was interrupted."""
        state, self._interrupted_loop = self._interrupted_loop, None
        if state:
            with self._run.parsing_checkpoint():
                loop.restore(*state)

    def _set_state(self, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        device, division = self._run.device, self._graph.division
        if content["best"]:
            self._best = Model._unpack(
                content["best"], saving.inside("seed", tensors), device, division
            )
        self._parts = [part.to(device) for part in saving.unpack_parts(content, tensors, division)]
        self._guesses = [tensors[f"guesses.{fold}"].clone() for fold in range(content["folds"])]
        self._interrupted_loop = content["progress"], tensors
        self._winner = Winner(*content["winner"]) if content.get("winner") else None

    def _add_seed(self, model: Model, scores: Scores, found: Report) -> None:
        best = self._best
        runs, reports = (best.runs, best.reports) if best else ([], [])
        sign = -1 if model.target and model.target.is_lower_better else 1
        if not best or sign * (scores["val"] or 0) > sign * (best.scores["val"] or 0):
            best, model.scores = model, scores
        best.runs, best.reports = [*runs, scores], [*reports, found]
        self._best, self._guesses = best, []


class Outcome(NamedTuple):
    """How one trained network does on its own split."""

    scores: Scores
    guesses: Tensor  # for the test
    reranker: Reranker | None = None
    val_guesses: Tensor | None = None  # if the intervals of numbers need them
    unlabelled_guesses: Tensor | None = None

    @classmethod
    def of(cls, learner: Learner, progress: Progress) -> "Outcome":
        """Fits the reranker, if any, and scores the test."""
        task = learner.task

        def work_out() -> Outcome:
            val = progress.best_val if learner.validates_exactly else None
            if isinstance(task, NodeTask):
                found = cls._of_labels(learner, task, val)
            else:
                found = cls._of_links(learner, val)
            test = task.score(found.guesses, task.test) if task.test.size else None
            about = {"metric": task.metric, "epoch": progress.best_epoch}
            return found._replace(scores=about | found.scores | {"test": test})

        return shares.once(task.data.division, work_out)

    @classmethod
    def _of_labels(cls, learner: Learner, task: NodeTask, val: float | None) -> "Outcome":
        """All guesses come from one pass, which on a large graph takes minutes."""
        is_scored = val is not None and task.target.is_merit_the_score
        parts = [task.val.take(slice(0 if is_scored else None)), task.test, task.unlabelled]
        everyone = Examples.joined(parts)
        guesses = torch.empty(0, *task.guess_shape)
        if everyone.size:
            # With several labels, a node may be tested on one and lack another.
            _, firsts, places = np.unique(everyone.rows, return_index=True, return_inverse=True)
            guesses = learner.exact_guesses(everyone.take(torch.from_numpy(firsts)))[places]
        of_val, of_test, of_others = guesses.double().split([part.size for part in parts])
        val = task.score(of_val, task.val) if len(of_val) else val
        return cls({"val": val}, of_test.clone(), None, of_val, of_others)

    @classmethod
    def _of_links(cls, learner: Learner, val: float | None) -> "Outcome":
        """All guesses come from one pass, which serves the reranker too if it is in slices."""
        task, settings, search = learner.task, learner.network.settings, None
        if settings.rerank and task.val.size >= 2 * LEAST_TO_CHOOSE:
            search = Search(learner.network, task.data)
        parts = [task.val.take(slice(None if val is None else 0)), task.test]
        both, guesses = Examples.joined(parts), torch.empty(0)
        if both.size and search and learner.infers_in_slices:
            guesses = search.logits(both.nodes.cpu().numpy())
        elif both.size:
            guesses = learner.exact_guesses(both)
        of_val, guesses = guesses.split([part.size for part in parts])
        val = task.score(of_val, task.val) if len(of_val) else val
        if search is None:
            return cls({"val": val}, guesses)
        reranker = search.fit_reranker(task.val.links, settings.seed)
        if task.test.size:
            guesses = reranker(guesses, search.evidence.of(task.test.nodes.cpu().numpy()))
        return cls({"val": val}, guesses, reranker)


class _Tested(NamedTuple):
    """A seed's test of labels: that of its one split, or those of all its folds in turn."""

    splits: list[tuple[np.ndarray, np.ndarray]]  # the rows for training and for the test
    guesses: np.ndarray
    target: Target  # with its prediction intervals
    has_folds: bool

    @classmethod
    def of(
        cls, task: NodeTask, settings: Settings, outcome: Outcome, by_fold: list[Tensor]
    ) -> "_Tested":
        data, target, seed, folds = task.data, task.target, settings.seed, settings.folds
        if not folds:
            if outcome.val_guesses is not None and len(outcome.val_guesses):
                target = target.calibrated(outcome.val_guesses.numpy(), data.truth(task.val.rows))
            return cls([(task.train.rows, task.test.rows)], outcome.guesses.numpy(), target, False)
        parts = (splits.split_fold(data, seed, folds, fold) for fold in range(folds))
        ends = [(train.numpy(), test.numpy()) for train, _, test in parts]
        width = min(each.shape[1] for each in by_fold)  # earlier checkpoints kept only the class
        guesses = torch.cat([each[:, :width].double() for each in by_fold]).numpy()
        truth = data.truth(np.concatenate([test for _, test in ends]))
        return cls(ends, guesses, target.calibrated(guesses, truth), True)


def _of_labels(
    task: NodeTask, tested: _Tested, scores: Scores, outcome: Outcome
) -> tuple[Scores, Report]:
    """Returns a seed's scores and report."""
    if not len(tested.guesses):
        return scores, NO_TEST
    assert outcome.unlabelled_guesses is not None
    target, unlabelled = tested.target, outcome.unlabelled_guesses.numpy()
    if tested.has_folds:
        # The intervals were set on these very errors, so their coverage here would say nothing.
        target, rows = task.target, np.concatenate([test for _, test in tested.splits])
        scores = scores | {"val": None, "test": target.score(tested.guesses, task.data.truth(rows))}
    return scores, report.of_labels(task, target, tested.splits, tested.guesses, unlabelled)


def _of_links(
    data: Dataset, learner: Learner, parts: Sequence[Network], outcome: Outcome
) -> tuple[Scores, Report]:
    """Returns a seed's scores and report.

    New links are suggested from every link but those of the test, as a user's later ones would be.
    """
    task, network = learner.task, learner.network
    if not task.test.size:
        return outcome.scores, NO_TEST
    found = report.of_links(task.data, task.test, outcome.scores["test"])
    known = replace(data, topology=data.topology.without(task.test.links))
    search = Search(network, inference.with_embeddings(known, parts), outcome.reranker)
    return outcome.scores, found | report.of_suggestions(
        known, task.test.links, lambda *asked: search.likeliest(*asked)[0], network.settings.seed
    )
