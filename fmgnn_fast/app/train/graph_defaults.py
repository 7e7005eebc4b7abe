"""The default settings for whole graphs, which follow from their number and their sizes."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.data.features import find_codes, usual_scaling
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.train.settings import HYBRID, OWN_GRAPH, Settings, recipe

_log = logging.getLogger("fmgnn_fast")

# A rate that falls to 0 leaves a settled model, so that no epoch has to be chosen.
_ANY_MODEL: dict[str, Any] = {
    "hidden": 48,
    "layers": 3,
    "dropout": 0.0,
    "lr": 0.005,
    "anneal": True,
    "weight_decay": 0.0,
}
_FMGNN: dict[str, Any] = {
    "layers": 5,
    "self_weight": 0.0,
    "root_weight": True,
    "residual": True,
    "merge_manifolds": True,
}
_ONLY_FOR_ONE_GRAPH = (
    *("consistency", "temperature", "neighbors"),
    *("sizes", "input_hops", "axis_readout"),
)
_FEW_LABELS, _FOLDS = 2000, 5
_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 1600, 20, 100
_MOST_VISITS = 3 * 10**7  # of nodes, in all epochs
_MOST_BATCH_NODES = 2**16
_LEAST_TO_NORMALIZE = 16  # graphs in a batch


def graph_recipe(data: Dataset, overrides: Mapping[str, Any]) -> list[Settings]:
    """Chooses the defaults, and logs those that the user has not overridden."""
    # Whole graphs always come in batches, so None leaves their size to the defaults.
    overrides = {k: v for k, v in overrides.items() if k != "batch_size" or v is not None}
    given = recipe(overrides)[-1]
    if given.model == HYBRID:
        raise DataError(
            f"{HYBRID} is for the nodes or links of one graph, and not for whole graphs"
        )
    for name in (name for name in _ONLY_FOR_ONE_GRAPH if name in overrides):
        raise DataError(f"{name} is for the nodes or links of one graph, and not for whole graphs")
    if data.tuned:  # by a model that the run starts from
        return recipe(overrides, data.tuned)
    form = _ANY_MODEL | (_FMGNN if given.model == "fmgnn" else {})
    chosen = _choose(data, given, form | overrides)
    found = recipe(overrides, lambda model: Settings.preset(model, OWN_GRAPH | form | chosen))
    if ranks.is_first():
        news = (f"{k}={v}" for k, v in chosen.items() if k not in overrides and k != "patience")
        _log.info(f"Defaults for these graphs: {', '.join(news)}")
    return found


def scaling_for(data: Dataset) -> str:
    if data.x is None:
        return "balanced"
    has_codes = usual_scaling(data) != "words" and find_codes(data).numel()
    return "codes" if has_codes else usual_scaling(data)


def _choose(data: Dataset, given: Settings, fixed: Mapping[str, Any]) -> dict[str, Any]:
    assert data.y is not None
    sizes = data.graph_sizes[data.y >= 0]
    if not len(sizes):
        raise DataError("no graph has a label")
    size = given.batch_size or _batch_size(sizes)
    # About so many steps suit any number of graphs.
    epochs = min(_STEPS / math.ceil(len(sizes) / size), _MOST_VISITS / sizes.sum(), _MOST_EPOCHS)
    epochs = fixed.get("epochs", max(round(epochs), _LEAST_EPOCHS))
    chosen = {"scaling": scaling_for(data), "batch_size": size, "epochs": epochs}
    chosen["patience"] = max(epochs, _MOST_EPOCHS)  # the best epochs are the last
    if splits.LEAST_TO_SPLIT <= len(sizes) < _FEW_LABELS and not data.masks:
        chosen["folds"] = _FOLDS
    if given.model == "fmgnn":
        # A graph that outweighs the rest of its batch would set the batch's statistics alone.
        is_even = size >= _LEAST_TO_NORMALIZE and sizes.max() <= size * np.median(sizes)
        chosen["norm"] = "batch" if is_even else "layer"
    is_sum = fixed.get("root_weight") and not given.mean_aggregation
    return chosen | {
        "weight_unit": _usual_weight(data, data.graph_sizes if is_sum else data.graph_edges)
    }


def _batch_size(sizes: np.ndarray) -> int:
    """Returns a power of 2 near the root of the number of graphs, or fewer if they are large."""
    size = np.clip(2 ** round(math.log2(len(sizes)) / 2), _LEAST_TO_NORMALIZE, 256)
    return int(max(min(size, _MOST_BATCH_NODES // np.median(sizes)), 1))


def _usual_weight(data: Dataset, counts: np.ndarray) -> float:
    """Returns the median, over the graphs with an edge, of their whole weight over their `counts`.

    A sum over the neighbours needs the weight for each node, so that it is as large as the node's
    own term. A normalised layer needs that of an edge, which stands beside the node's loop.
    """
    assert data.graph_offsets is not None
    strengths = data.topology.matrix @ np.ones(data.num_nodes)
    totals = np.add.reduceat(strengths, data.graph_offsets[:-1])
    means = totals[totals > 0] / counts[totals > 0]
    return float(f"{np.median(means):.2g}") if len(means) else 1.0
