"""The default settings for a graph that nothing has been tuned on, chosen from its data."""

import logging
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import RidgeCV

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import Dataset, with_weight_unit
from fmgnn_fast.app.data.features import Scaling, usual_scaling
from fmgnn_fast.app.data.paths import Paths
from fmgnn_fast.app.runs import ranks
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.settings import OWN_GRAPH, Settings, recipe
from fmgnn_fast.app.train.tasks import count_classes

_log = logging.getLogger("fmgnn_fast")
_FEW_LABELS, _FOLDS = 2000, 5
_MOST_PROBED, _MOST_PROBED_CLASSES = 500, 32
_WIDE, _DENSE = 32, 10  # in features, and in the mean degree
_MOST_TWO_STEP_PATHS, _MOST_REACH = 5e9, 200_000  # a reranker's time follows these
_NEAR_ONE, _MOST_WEIGHTS = 4, 10**6  # a factor from 1, and the weights sampled

# For few labels or many words: one layer, which the graph smooths, and a loss on all the nodes.
_SMOOTH: dict[str, Any] = {
    "layers": 1,
    "self_weight": 0.15,
    "consistency": 1.0,
    "temperature": 0.8,
    "dropout": 0.5,
    "lr": 0.02,
}
_SAMPLED_HOPS = 2  # a sample grows tenfold with each hop
_OWN_FEATURES = 0.9  # the self weight where the graph misleads
_LEAST_GAIN = 0.15  # the share of the squared error that another self weight must save
_CERTAIN = 0.02  # a squared error, as a share of the labels' variance
# Links between texts start from the cosines of smoothed words.
_COSINES: dict[str, Any] = {
    "layers": 1,
    "hops": 2,
    "even_coreset": True,
    "link_embeddings": "centered",
    "radius": 0.8,
    "temperature": 0.15,
    "lr": 0.03,
}


class Defaults(list[Settings]):
    """The `recipe` of a run's first model, on the defaults that suit this data.

    One default is chosen from labels. So each seed and each fold has a recipe of its own, which
    has seen none of the labels that it is validated or tested on.
    """

    def __init__(self, data: Dataset, task: str, overrides: Mapping[str, Any]) -> None:
        self._data, self._task, self._overrides = data, task, overrides
        self._given = recipe(overrides)[-1]
        self.chosen = self._choose(self._given.seed)
        super().__init__(self._recipe(self.chosen))

    def for_split(self, number: int, fold: int | None) -> list[Settings]:
        """Returns the recipe of the seed `number`, counted from 0, for a fold or all labels."""
        has_own_split = number and not (self._data.masks or self[-1].folds)
        if self._task == "link" or not (has_own_split or fold is not None):
            return self
        return self._recipe(self._choose(self._given.seed + number, fold))

    def of_earlier_formats(self) -> list[list[Settings]]:
        """Returns the recipes on which a run in a folder of format 1, or of format 2, began."""
        second = self._recipe(self._choose(self._given.seed, is_format_2=True))
        return [recipe(self._overrides), second]

    def _recipe(self, chosen: dict[str, Any]) -> list[Settings]:
        return recipe(self._overrides, lambda model: Settings.preset(model, OWN_GRAPH | chosen))

    def _choose(
        self, seed: int, fold: int | None = None, is_format_2: bool = False
    ) -> dict[str, Any]:
        data, given = self._data, self._given
        unit = 1.0 if is_format_2 else self._overrides.get("weight_unit") or _weight_unit(data)
        chosen: dict[str, Any] = {"weight_unit": unit}
        chosen |= {} if data.x is None else {"scaling": usual_scaling(data)}
        if self._task == "link":
            paths = Paths(data.topology) if is_format_2 else Paths.around_hubs(data)
            return chosen | _for_links(data, given, paths)
        train = splits.split_nodes(data, seed)[0].numpy()
        known = train
        if fold is not None:
            known = splits.split_fold(data, seed, self[-1].folds, fold)[0].numpy()
        probe = partial(_better_self_weight, with_weight_unit(data, unit), known, is_format_2)
        return chosen | _for_classes(data, given, len(train), probe, "layers" in self._overrides)


def recipe_for(data: Dataset, task: str, overrides: Mapping[str, Any]) -> list[Settings]:
    """Returns the graph's tuned settings, or else chooses `Defaults` and logs the choice."""
    if data.tuned:
        return recipe(overrides, data.tuned)
    found, given = Defaults(data, task, overrides), recipe(overrides)[-1]
    news = {k: v for k, v in found.chosen.items() if k not in overrides and v != getattr(given, k)}
    if news and ranks.is_first():
        listed = ", ".join(f"{name}={str(value).lower()}" for name, value in news.items())
        _log.info(f"Defaults for this graph: {listed}")
    is_balanced = data.x is not None and found[0].scaling == "balanced"
    if is_balanced and not Scaling.fitted("balanced", data).learned["factor"].any():
        _log.warning(
            "Warning: all nodes have the same features. If they once differed, they were rounded "
            "on the way here: in torch, a float plus a tensor of integers has only float32's digits"
        )
    return found


def _weight_unit(data: Dataset) -> float:
    """Returns the median weight of an edge, unless it is near 1.

    Beside a node's loop of weight 1, far lighter edges would count for nothing, and far heavier
    ones for everything.
    """
    weights = data.topology.matrix.data
    if weights.dtype == bool or not len(weights):
        return 1.0
    usual = float(np.median(weights[:: len(weights) // _MOST_WEIGHTS + 1].astype(float)))
    return 1.0 if 1 / _NEAR_ONE <= usual <= _NEAR_ONE else float(f"{usual:.2g}")


def _for_links(data: Dataset, given: Settings, paths: Paths) -> dict[str, Any]:
    has_few_paths = np.square(paths.degrees[paths.is_open]).sum() <= _MOST_TWO_STEP_PATHS
    chosen: dict[str, Any] = {
        "rerank": bool(has_few_paths and paths.reach(3).mean() <= _MOST_REACH)
    }
    if not given.batch_size:  # a sampler would have to be built anew in each epoch
        chosen["mask_links"] = 0.2
    return chosen | (_COSINES if given.model == "fmgnn" and _has_words(data) else {})


def _for_classes(
    data: Dataset, given: Settings, labels: int, probe: Callable[[], float | None], has_layers: bool
) -> dict[str, Any]:
    """Chooses the defaults for so many training `labels`. `probe` finds a better self weight."""
    assert data.y is not None
    classes = count_classes(data)
    is_few = splits.LEAST_TO_SPLIT <= (data.y >= 0).sum() < _FEW_LABELS
    chosen: dict[str, Any] = {"folds": _FOLDS} if is_few and not data.masks else {}
    if given.model != "fmgnn" or labels < splits.LEAST_TO_SPLIT // 2:
        return chosen
    # A node's own learned vector would memorise a label that should spread.
    self_weight = 0.0 if data.x is None else probe()
    if self_weight is not None:
        chosen["self_weight"] = self_weight
    if labels < _FEW_LABELS:
        is_smooth = (data.num_features or _WIDE) >= _WIDE
    else:
        is_smooth = _has_words(data) and not given.batch_size
    if not is_smooth or self_weight == _OWN_FEATURES:
        return chosen
    if labels < _FEW_LABELS:
        chosen["epochs"] = 100
    # In a dense graph a few hops reach far, and average out more of the noise.
    hops, prior = (3, 0.4) if data.topology.degrees.mean() > _DENSE else (5, 1.0)
    chosen = _SMOOTH | chosen | {"hidden": min(max(2 * classes, 16), 64)}
    chosen["weight_decay"] = float(f"{prior / labels:.2g}")
    hops = _SAMPLED_HOPS if given.batch_size else hops * (2 if data.x is None else 1)
    return chosen | {"hops": max(1, hops // (given.layers if has_layers else 1))}


def _has_words(data: Dataset) -> bool:
    return data.x is not None and usual_scaling(data) == "words"


def _better_self_weight(data: Dataset, train: np.ndarray, is_format_2: bool) -> float | None:
    """Returns another self weight, if ridge regression on mixes of X and Â²X clearly favours it.

    A node's own features may be the noise that its neighbours average out, or the only signal.
    """
    assert data.y is not None
    nodes = np.sort(np.random.default_rng(0).permutation(train)[:_MOST_PROBED])
    common = np.argsort(-np.bincount(data.y[nodes]), kind="stable")[:_MOST_PROBED_CLASSES]
    one_hot = np.equal.outer(data.y[nodes], common).astype(float)

    def rows(hops: int) -> Any:
        # From the right, so that a hub's neighbours are summed once, and not for each of them.
        slices = [
            reduce(lambda x, hop: hop @ x, factors[::-1])
            for factors in baselines.smoothed(data, nodes, hops)
        ]
        x = sparse.vstack(slices, "csr") if sparse.issparse(slices[0]) else np.concatenate(slices)
        return x.astype(float)

    def errors(self_weight: float) -> np.ndarray:
        """Returns each node's squared error when it is left out of the regression."""
        x = self_weight * own + (1 - self_weight) * smooth
        spread = float((x * x).sum() / len(nodes)) or 1.0
        ridge = RidgeCV(spread * np.logspace(-2, 1, 4), store_cv_results=True)
        squares = ridge.fit(x, one_hot).cv_results_.sum(1)
        return squares[:, squares.mean(0).argmin()]

    def beats(ours: np.ndarray, theirs: np.ndarray) -> bool:
        gains = theirs - ours
        return gains.mean() > max(3 * gains.std() / len(gains) ** 0.5, _LEAST_GAIN * theirs.mean())

    own, smooth = rows(0), rows(2)
    of_own, of_neighbours = errors(_OWN_FEATURES), errors(0.0)
    # Neighbours of the other class may cancel a feature. The regression magnifies what is left of
    # it, but a network does not.
    is_certain = not is_format_2 and of_own.mean() < _CERTAIN * one_hot.var(0).sum()
    if is_certain or beats(of_own, of_neighbours):
        return _OWN_FEATURES
    return 0.0 if beats(of_neighbours, errors(OWN_GRAPH["self_weight"])) else None
