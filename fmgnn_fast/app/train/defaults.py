"""The default settings for a graph that nothing has been tuned on, chosen from its data."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import Dataset, with_weight_unit
from fmgnn_fast.app.data.features import Scaling, usual_scaling
from fmgnn_fast.app.data.paths import Paths
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.train.forms import FEW_LABELS, OWN_FEATURES, Form, Shortlist, has_words
from fmgnn_fast.app.train.probes import Probes
from fmgnn_fast.app.train.settings import OWN_GRAPH, Settings, recipe

_log = logging.getLogger("fmgnn_fast")
_FOLDS = 5
_MOST_TWO_STEP_PATHS, _MOST_REACH = 5e9, 200_000  # a reranker's time follows these
_NEAR_ONE, _MOST_WEIGHTS = 4, 10**6  # a factor from 1, and the weights sampled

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

    FMGNN's form is chosen from labels. So each seed and each fold has a shortlist of its own, which
    has seen none of the labels that it is validated or tested on. A recipe has the favourite form.
    """

    def __init__(self, data: Dataset, task: str, overrides: Mapping[str, Any]) -> None:
        self._data, self._task, self.overrides = data, task, overrides
        self._given = recipe(overrides)[-1]
        self._for_all = self._choose()
        self._shortlists: dict[tuple[int, int | None], dict[str, Form]] = {}
        forms = [*self._forms(0, None).values()]
        # What is known before any race.
        self.chosen = self._for_all | (forms[0] if len(forms) == 1 else {})
        super().__init__(self.for_split(0, None))

    def for_split(self, number: int, fold: int | None) -> list[Settings]:
        """Returns the recipe of the seed `number`, counted from 0, for a fold or all labels."""
        return self._recipe(self._for_all | next(iter(self._forms(number, fold).values()), {}))

    def forms_for(self, number: int, fold: int | None) -> dict[str, Settings]:
        """Returns the settings of each form that this split may take, with the favourite first."""
        forms = self._forms(number, fold).items()
        return {name: self._recipe(self._for_all | form)[-1] for name, form in forms}

    def of_earlier_formats(self) -> list[list[Settings]]:
        """Returns the recipes on which a run in a folder of format 1 or 2 may have begun."""
        chosen, forms = self._choose(is_format_2=True), list[Form]([{}])
        if shortlist := self._shortlist(0, None):
            forms = [shortlist.paper_form(weight)[1] for weight in (None, 0.0, OWN_FEATURES)]
        return [recipe(self.overrides), *(self._recipe(chosen | form) for form in forms)]

    def before_input_hops(self) -> "Defaults":
        """Returns the defaults of the releases that lacked this setting."""
        if self._task != "node" or self._given.model != "fmgnn" or not self._given.batch_size:
            return self
        earlier = {"input_hops": 0, "patience": OWN_GRAPH["patience"]}
        return Defaults(self._data, self._task, {**earlier, **self.overrides})

    def _recipe(self, chosen: dict[str, Any]) -> list[Settings]:
        return recipe(self.overrides, lambda model: Settings.preset(model, OWN_GRAPH | chosen))

    def _choose(self, is_format_2: bool = False) -> dict[str, Any]:
        """Chooses the defaults that are the same for every split."""
        data, given = self._data, self._given
        unit = 1.0 if is_format_2 else self.overrides.get("weight_unit") or _weight_unit(data)
        chosen: dict[str, Any] = {"weight_unit": unit}
        chosen |= {} if data.x is None else {"scaling": usual_scaling(data)}
        if self._task == "link":
            paths = Paths(data.topology) if is_format_2 else Paths.around_hubs(data)
            return chosen | _for_links(data, given, paths)
        assert data.y is not None
        is_few = splits.LEAST_TO_SPLIT <= (data.y >= 0).sum() < FEW_LABELS
        return chosen | ({"folds": _FOLDS} if is_few and not data.masks else {})

    def _forms(self, number: int, fold: int | None) -> dict[str, Form]:
        if fold is None and (self._data.masks or self._folds):  # seeds then share a split
            number %= max(self._data.num_splits, 1)
        if (number, fold) not in self._shortlists:
            shortlist = self._shortlist(number, fold)
            self._shortlists[number, fold] = shortlist.forms() if shortlist else {}
        return self._shortlists[number, fold]

    @property
    def _folds(self) -> int:
        return self._given.folds if "folds" in self.overrides else self._for_all.get("folds", 0)

    def _shortlist(self, number: int, fold: int | None) -> Shortlist | None:
        data, given, seed = self._data, self._given, self._given.seed + number
        if self._task != "node" or given.model != "fmgnn":
            return None
        labels = len(splits.split_nodes(data, seed)[0])
        if labels < splits.LEAST_TO_SPLIT // 2:
            return None
        train, val, _ = splits.split_labels(data, seed, self._folds, fold)
        probes = Probes(with_weight_unit(data, self._for_all["weight_unit"]), train.numpy())
        return Shortlist(data, given, {*self.overrides}, labels, len(train), len(val), probes)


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
    topology, count = data.topology, data.topology.num_edges
    if not (topology.is_weighted and count):
        return 1.0
    weights = topology.edges_at(np.arange(0, count, count // _MOST_WEIGHTS + 1))[2]
    usual = float(np.median(weights.astype(float)))
    return 1.0 if 1 / _NEAR_ONE <= usual <= _NEAR_ONE else float(f"{usual:.2g}")


def _for_links(data: Dataset, given: Settings, paths: Paths) -> dict[str, Any]:
    has_few_paths = np.square(paths.degrees[paths.is_open]).sum() <= _MOST_TWO_STEP_PATHS
    chosen: dict[str, Any] = {
        "rerank": bool(has_few_paths and paths.reach(3).mean() <= _MOST_REACH)
    }
    if not given.batch_size:  # a sampler would have to be built anew in each epoch
        chosen["mask_links"] = 0.2
    return chosen | (_COSINES if given.model == "fmgnn" and has_words(data) else {})
