"""How far a test score can be trusted: its sample, its interval, and the baselines beside it."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.paths import Paths, look_up
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.new_links import best_new, some_sources
from fmgnn_fast.app.train.tasks import Examples, balancing_weights, class_score

Report = dict[str, Any]  # docs/training.md lists the keys
NO_TEST: Report = {"test_count": 0, "test_interval": None, "baselines": {}}
SUGGESTIONS = 10
_MOST_RECALL_SOURCES = 2000
_SPARSE_COST = 16  # an entry of a sparse product costs as much as this many of a dense one


def of_classes(
    data: Dataset, splits: Sequence[Sequence[np.ndarray]], guesses: np.ndarray, is_weighted: bool
) -> Report:
    """Reports on `guesses` for the test nodes of all `splits`, each a fold's (train, test)."""
    assert data.y is not None
    y, answers = data.y, data.y[np.concatenate([test for _, test in splits])]
    by_fold = [
        baselines.class_guesses(
            data, train, test, balancing_weights(y[train]) if is_weighted else None
        )
        for train, test in splits
    ]
    names = [name for name in by_fold[0] if all(name in fold for fold in by_fold)]
    others = {name: np.concatenate([fold[name] for fold in by_fold]) for name in names}
    interval = _wilson(float(np.mean(guesses == answers)), len(answers))
    if data.node_metric == "f1":  # 2J / (1 + J), where J is the share of hits among these nodes
        counted = (guesses == 1) | (answers == 1)
        share = (guesses == answers)[counted].sum() / (count := max(int(counted.sum()), 1))
        interval = [2 * bound / (1 + bound) for bound in _wilson(share, count)]

    def macro_f1(found: np.ndarray) -> float:
        return float(f1_score(answers, found, average="macro", zero_division=0))

    return {
        "test_count": len(answers),
        "test_interval": interval,
        "baselines": {k: class_score(data.node_metric, v, answers) for k, v in others.items()},
        "macro_f1": macro_f1(guesses),
        "macro_f1_baselines": {name: macro_f1(found) for name, found in others.items()},
    }


def of_links(trained_on: Dataset, test: Examples, auc: float) -> Report:
    """Reports on the test's AUC, beside that of a rule that only counts paths."""
    paths, is_link = Paths(trained_on.topology), test.answers.cpu().numpy() > 0
    rule = baselines.PathRule.for_graph(paths, trained_on.users is not None)
    pairs = np.sort(test.nodes.cpu().numpy(), 0)  # a user comes before an item
    scores = paths.between(pairs, np.array([rule.weights]))[:, 0] * rule.of_target[pairs[1]]
    # An AUC varies at most as a share of so many trials does (Birnbaum and Klose 1957).
    trials = int(min(is_link.sum(), (~is_link).sum()))
    return {
        "test_count": int(is_link.sum()),
        "test_interval": _wilson(auc, trials),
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
        table[paths.links[part].nonzero()] = table[np.arange(len(part)), part] = 0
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


def _wilson(share: float, trials: int) -> list[float]:
    """Returns Wilson's 95 % interval for a share of so many trials."""
    interval = binomtest(round(share * trials), trials).proportion_ci(0.95, "wilson")
    return [float(interval.low), float(interval.high)]
