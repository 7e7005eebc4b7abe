"""What follows a training loop: the reranker, the scores, and their report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.train import inference, ranks, report
from fmgnn_fast.app.train.best_epoch import LEAST_TO_CHOOSE, Progress
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.new_links import Search
from fmgnn_fast.app.train.report import NO_TEST, Report
from fmgnn_fast.app.train.reranker import Reranker
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.app.train.tasks import class_score

Scores = dict[str, Any]  # metric, epoch, val and test


class Outcome(NamedTuple):
    scores: Scores
    guesses: Tensor  # for the test
    reranker: Reranker | None

    @classmethod
    def of(cls, learner: Learner, progress: Progress) -> "Outcome":
        """The first process works it out for all."""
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


def of_classes(
    data: Dataset, settings: Settings, scores: Scores, guesses: Tensor | list[int]
) -> tuple[Scores, Report]:
    """With folds, the guesses are those of each fold in turn, and nothing is for validation."""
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


def of_links(
    data: Dataset, learner: Learner, parts: Sequence[Network], outcome: Outcome
) -> tuple[Scores, Report]:
    """The suggestions know every link but those of the test, as a user's later ones would."""
    task, network = learner.task, learner.network
    if not task.test.size:
        return outcome.scores, NO_TEST
    known = replace(data, topology=data.topology.without(task.test.links))
    search = Search(network, inference.with_embeddings(known, parts), outcome.reranker)
    found = report.of_links(task.data, task.test, outcome.scores["test"])
    return outcome.scores, found | report.of_suggestions(
        known, task.test.links, lambda *asked: search.likeliest(*asked)[0], network.settings.seed
    )
