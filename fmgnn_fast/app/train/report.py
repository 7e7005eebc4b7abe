"""How far a test score can be trusted: its sample, its interval, and the baselines beside it."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.paths import Paths, look_up
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.new_links import best_new, some_sources
from fmgnn_fast.app.train.targets import Report, Target, measures
from fmgnn_fast.app.train.tasks import Examples, NodeTask

NO_TEST: Report = {"test_count": 0, "test_interval": None, "baselines": {}}
SUGGESTIONS = 10
_MOST_RECALL_SOURCES = 2000
_SPARSE_COST = 16  # an entry of a sparse product costs as much as this many of a dense one


def of_labels(
    task: NodeTask,
    target: Target,
    splits: Sequence[Sequence[np.ndarray]],
    guesses: np.ndarray,
    unlabelled: np.ndarray,
) -> Report:
    """Reports on `guesses` for the test rows of all `splits`, each a fold's (train, test)."""
    truth = task.data.truth(np.concatenate([test for _, test in splits]))
    by_fold = [task.baseline_guesses(train, test) for train, test in splits]
    names = [name for name in by_fold[0] if all(name in fold for fold in by_fold)]
    others = {name: torch.cat([fold[name] for fold in by_fold]).double().numpy() for name in names}
    return target.report(guesses, truth, others, unlabelled)


def of_links(trained_on: Dataset, test: Examples, auc: float) -> Report:
    """Reports on the test's AUC, beside that of a rule that only counts paths."""
    paths, is_link = Paths(trained_on.topology), test.answers.cpu().numpy() > 0
    rule = baselines.PathRule.for_graph(paths, trained_on.users is not None)
    pairs = np.sort(test.nodes.cpu().numpy(), 0)  # a user comes before an item
    scores = paths.between(pairs, np.array([rule.weights]))[:, 0] * rule.of_target[pairs[1]]
    return {
        "test_count": int(is_link.sum()),
        "test_interval": measures.auc_interval(auc, is_link),
        "baselines": {rule.name: float(roc_auc_score(is_link, scores))},
    }


def of_suggestions(
    known: Dataset, links: np.ndarray, suggest: Callable[[np.ndarray, int], np.ndarray], seed: int
) -> Report:
    """Reports the share of some nodes' test `links` that are among their ten likeliest."""
    paths, wanted = Paths(known.topology), Topology.from_edges(links, None, known.num_nodes, False)
    rule = baselines.PathRule.for_graph(paths, known.users is not None)
    random, work = np.random.default_rng(seed), Paths.around_hubs(known).reach(3)
    sources = some_sources(known, wanted.matrix, work, _MOST_RECALL_SOURCES, random)
    by_rule = []
    for part, rows, targets, scores in _candidates(paths, rule, sources):
        best = best_new(known, part, rows, targets, scores, SUGGESTIONS)
        by_rule.append(np.stack([part[rows[best]], targets[best]]))

    def recall(pairs: np.ndarray) -> float:
        return float(look_up(wanted.matrix, *pairs).sum() / wanted.degrees[sources].sum())

    return {
        "recall_at_10": recall(suggest(sources, SUGGESTIONS)),
        "recall_at_10_baselines": {rule.name: recall(np.concatenate(by_rule, 1))},
    }


def _candidates(
    paths: Paths, rule: baselines.PathRule, sources: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields a slice of the sources, and the rows, targets and scores of pairs with their best."""
    total, reach = len(paths.degrees), paths.reach(len(rule.weights) + 1)
    is_wide = reach[sources] * _SPARSE_COST > total
    for part in spill.split_by_work(narrow := sources[~is_wide], reach[narrow]):
        sums = paths.starting_at(part, rule.weights).tocoo()
        yield part, sums.row, sums.col, sums.data * rule.of_target[sums.col]
    for part in spill.split_by_work(wide := sources[is_wide], np.full(len(wide), total)):
        table = np.multiply(paths.to_all(part, rule.weights), rule.of_target, order="C")
        table[paths.links.rows(part).nonzero()] = table[np.arange(len(part)), part] = 0
        scores, targets = map(Tensor.numpy, torch.from_numpy(table).topk(min(SUGGESTIONS, total)))
        rows, columns = scores.nonzero()
        yield part, rows, targets[rows, columns], scores[rows, columns]


def mean_report(values: Sequence[Any]) -> Any:
    """Averages several seeds' reports, entry by entry."""
    first = values[0]
    if isinstance(first, dict):
        return {
            k: mean_report([each[k] for each in values])
            for k in first
            if all(k in v for v in values)
        }
    if isinstance(first, list):
        return [mean_report(column) for column in zip(*values, strict=True)]
    return None if first is None else round(fmean(values)) if type(first) is int else fmean(values)
