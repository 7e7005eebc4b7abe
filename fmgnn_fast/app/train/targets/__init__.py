"""What is predicted: classes, numbers, tags, or several of them. `target.py` has the interface."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.files.label import Label
from fmgnn_fast.app.train.targets.classes import Classes, balancing_weights
from fmgnn_fast.app.train.targets.numbers import Numbers
from fmgnn_fast.app.train.targets.several import Several
from fmgnn_fast.app.train.targets.tags import Tags
from fmgnn_fast.app.train.targets.target import Columns, Output, Report, Target

__all__ = [
    "Classes",
    "Columns",
    "Numbers",
    "Output",
    "Report",
    "Several",
    "Tags",
    "Target",
    "fitted",
    "parts_of",
    "unpack",
]

# Chooses among the targets that could serve a label, given the training rows that have it.
Chooser = Callable[[Sequence[Target], Label, np.ndarray], Target]

_KINDS: dict[str, Callable[..., Target]] = {"classes": Classes, "numbers": Numbers, "tags": Tags}


def fitted(
    data: Dataset, train: np.ndarray, metric: str, class_weights: bool, choose: Chooser
) -> Target:
    """Returns the target of the data's labels. Only the rows `train` shape it.

    `metric` is that of a lone label of classes.
    """
    labels, parts = data.every_label, dict[str, Target]()
    if class_weights and all(label.kind != "classes" for label in labels):
        raise DataError(f"class_weights is for classes, and the labels are {labels[0].kind}")
    for label in labels:
        is_known, which = label.is_known, f" in {label.name}" * (len(labels) > 1)
        known, rows = label.values[is_known], train[is_known[train]]
        if (known == known[:1]).all():
            raise DataError(
                f"to learn {label.kind}, there must be two or more different labels{which}"
            )
        if not len(rows):
            raise DataError(f"the masks leave no labelled node to train on{which}")
        if label.kind == "classes":
            part = Classes(label.width)  # refuses too many classes before they are counted
            weights = balancing_weights(label.values[rows], part.width) if class_weights else None
            own_metric = metric if len(labels) == 1 else part.metric
            parts[label.name] = Classes(part.width, label.names, own_metric, weights)
        elif label.kind == "tags":
            parts[label.name] = Tags.fitted(label, rows)
        else:
            parts[label.name] = choose(Numbers.scales_for(label.values[rows]), label, rows)
    return Several(parts) if len(parts) > 1 else parts[labels[0].name]


def parts_of(target: Target) -> dict[str, Target]:
    """Returns the target of each label by its name, which for a lone label is `label`."""
    return target.parts if isinstance(target, Several) else {"label": target}


def unpack(kind: str, arguments: dict[str, Any]) -> Target:
    """Undoes `Target.pack`."""
    if kind == Several.kind:
        return Several({str(name): _KINDS[k](**own) for name, k, own in arguments["parts"]})
    return _KINDS[kind](**arguments)
