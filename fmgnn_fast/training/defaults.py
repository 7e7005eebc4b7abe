"""The default settings for a graph that nothing has been tuned on, chosen from its data."""

import logging
from collections.abc import Mapping
from functools import reduce
from operator import matmul
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import RidgeCV

from fmgnn_fast.data import splits
from fmgnn_fast.data.dataset import Dataset
from fmgnn_fast.data.features import usual_scaling
from fmgnn_fast.data.paths import Paths
from fmgnn_fast.training import baselines, ranks
from fmgnn_fast.training.settings import OWN_GRAPH, Settings, recipe
from fmgnn_fast.training.tasks import count_classes

_log = logging.getLogger("fmgnn_fast")
_FEW_LABELS, _FOLDS = 2000, 5
_MOST_PROBED, _MOST_PROBED_CLASSES = 500, 32
_WIDE, _DENSE = 32, 10  # in features, and in the mean degree
_MOST_TWO_STEP_PATHS, _MOST_REACH = 5e9, 200_000  # a reranker's time follows these

# For few labels or many words: one layer, which the graph smooths, and a loss on all the nodes.
_SMOOTH: dict[str, Any] = {
    "layers": 1,
    "self_weight": 0.15,
    "consistency": 1.0,
    "temperature": 0.8,
    "dropout": 0.5,
    "lr": 0.02,
}
_SAMPLED_HOPS = 2  # a sample grows tenfold with each
_OWN_FEATURES = 0.9  # the self weight where the graph misleads
_LEAST_GAIN = 0.15  # of the squared error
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


def recipe_for(data: Dataset, task: str, overrides: Mapping[str, Any]) -> list[Settings]:
    """As `recipe`, on the defaults that suit this data. The choice is logged."""
    given = recipe(overrides)[-1]
    chosen: dict[str, Any] = {} if data.x is None else {"scaling": usual_scaling(data)}
    if task == "link":
        chosen |= _for_links(data, given)
    else:
        chosen |= _for_classes(data, given, has_layers="layers" in overrides)
    news = {k: v for k, v in chosen.items() if k not in overrides and v != getattr(given, k)}
    if news and ranks.is_first():
        listed = ", ".join(f"{name}={str(value).lower()}" for name, value in news.items())
        _log.info(f"Defaults for this graph: {listed}")
    return recipe(overrides, lambda model: Settings.preset(model, OWN_GRAPH | chosen))


def _for_links(data: Dataset, given: Settings) -> dict[str, Any]:
    paths = Paths(data.topology)
    has_few_paths = np.square(paths.degrees).sum() <= _MOST_TWO_STEP_PATHS
    chosen: dict[str, Any] = {
        "rerank": bool(has_few_paths and paths.reach(3).mean() <= _MOST_REACH)
    }
    if not given.batch_size:  # a sampler would have to be built anew in each epoch
        chosen["mask_links"] = 0.2
    return chosen | (_COSINES if given.model == "fmgnn" and _has_words(data) else {})


def _for_classes(data: Dataset, given: Settings, has_layers: bool) -> dict[str, Any]:
    assert data.y is not None
    classes = count_classes(data)
    is_few = splits.LEAST_TO_SPLIT <= (data.y >= 0).sum() < _FEW_LABELS
    chosen: dict[str, Any] = {"folds": _FOLDS} if is_few and not data.masks else {}
    train = splits.split_nodes(data, given.seed)[0].numpy()
    if given.model != "fmgnn" or len(train) < splits.LEAST_TO_SPLIT // 2:
        return chosen
    # A node's own learned vector would memorise a label that should spread.
    self_weight = 0.0 if data.x is None else _better_self_weight(data, train)
    if self_weight is not None:
        chosen["self_weight"] = self_weight
    if len(train) < _FEW_LABELS:
        is_smooth = (data.num_features or _WIDE) >= _WIDE
    else:
        is_smooth = _has_words(data) and not given.batch_size
    if not is_smooth or self_weight == _OWN_FEATURES:
        return chosen
    if len(train) < _FEW_LABELS:
        chosen["epochs"] = 100
    # In a dense graph a few hops reach far, and average out more of the noise.
    hops, prior = (3, 0.4) if data.topology.degrees.mean() > _DENSE else (5, 1.0)
    chosen = _SMOOTH | chosen | {"hidden": min(max(2 * classes, 16), 64)}
    chosen["weight_decay"] = float(f"{prior / len(train):.2g}")
    hops = _SAMPLED_HOPS if given.batch_size else hops * (2 if data.x is None else 1)
    return chosen | {"hops": max(1, hops // (given.layers if has_layers else 1))}


def _has_words(data: Dataset) -> bool:
    return data.x is not None and usual_scaling(data) == "words"


def _better_self_weight(data: Dataset, train: np.ndarray) -> float | None:
    """One in place of the usual, if ridge regression on mixes of X and Â²X clearly calls for it.

    A node's own features may be the noise that its neighbours average out, or the only signal.
    """
    assert data.y is not None
    nodes = np.sort(np.random.default_rng(0).permutation(train)[:_MOST_PROBED])
    common = np.argsort(-np.bincount(data.y[nodes]), kind="stable")[:_MOST_PROBED_CLASSES]
    one_hot = np.equal.outer(data.y[nodes], common).astype(float)

    def rows(hops: int) -> Any:
        slices = [reduce(matmul, factors) for factors in baselines.smoothed(data, nodes, hops)]
        x = sparse.vstack(slices, "csr") if sparse.issparse(slices[0]) else np.concatenate(slices)
        return x.astype(float)

    def errors(self_weight: float) -> np.ndarray:
        """Of each node, when it is left out."""
        x = self_weight * own + (1 - self_weight) * smooth
        spread = float((x * x).sum() / len(nodes)) or 1.0
        ridge = RidgeCV(spread * np.logspace(-2, 1, 4), store_cv_results=True)
        squares = ridge.fit(x, one_hot).cv_results_.sum(1)
        return squares[:, squares.mean(0).argmin()]

    def beats(ours: np.ndarray, theirs: np.ndarray) -> bool:
        gains = theirs - ours
        return gains.mean() > max(3 * gains.std() / len(gains) ** 0.5, _LEAST_GAIN * theirs.mean())

    own, smooth = rows(0), rows(2)
    if beats(errors(_OWN_FEATURES), of_neighbours := errors(0.0)):
        return _OWN_FEATURES
    return 0.0 if beats(of_neighbours, errors(OWN_GRAPH["self_weight"])) else None
