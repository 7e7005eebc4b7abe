"""What is predicted of a row, whether that is a node or a whole graph.

A label takes four forms on its way:

- its *truth*, float64 `[n, columns]` in the label's own terms, with NaN in a gap;
- the *answers*, which are the truth as the loss takes it, on the network's device;
- the *logits* `[n, width]`, which a network or a baseline gives;
- the *guesses* `[n, guess_width]`, which are what is left of the logits for scoring. They mean the
  same whichever rows the target was fitted to, so those of several folds can be joined.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

Report = dict[str, Any]  # docs/training.md lists the keys
Columns = list[tuple[str, pa.Array | np.ndarray]]


class Output(NamedTuple):
    """How the predictions are to be written."""

    has_lists: bool = False  # the format can hold a list in a cell
    name: str | None = None  # of this label, if it is one of several

    @property
    def label(self) -> str:
        return "label" if self.name is None else self.name

    def beside(self, word: str) -> str:
        """Names a further column of this label."""
        return word if self.name is None else f"{self.name}_{word}"

    def probabilities(self, names: Sequence[str], table: Tensor | None) -> Columns:
        if table is None:
            return []
        return [(f"p_{self.beside(n)}", p) for n, p in zip(names, table.numpy().T, strict=True)]


class Target(ABC):
    """A kind of label, with what it has learned from the training rows."""

    kind: ClassVar[str]
    # What the report calls the baseline that ignores its input, and the linear one.
    baselines: ClassVar[tuple[str, str]] = ("majority", "logistic")
    is_lower_better: ClassVar[bool] = False  # of the score
    metric: str
    width: int
    guess_width: int = 1
    truth_width: int = 1
    is_merit_the_score: bool = False
    names: list[str] | None = None  # of the classes or tags, if they came from a file

    @abstractmethod
    def answers(self, truth: np.ndarray) -> Tensor: ...

    @abstractmethod
    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        """Returns each row's loss, which is 0 for a gap."""

    @abstractmethod
    def guesses(self, logits: Tensor) -> Tensor: ...

    def constant(self, answers: Tensor) -> Tensor:
        """Returns the logits `[width]` of the baseline that ignores its input.

        Those of classes and tags hold its choice and no odds. Odds would differ a little from fold
        to fold, and so rank the rows, which moves the AUC away from a half.
        """
        return torch.zeros(self.width)

    @abstractmethod
    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        """Returns the figure that chooses among epochs and models. Higher is better, and 1 best.

        The guesses are float64. It makes the host wait for no GPU.
        """

    @abstractmethod
    def ratio(self, guesses: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two numbers for each row, whose sums divide to a score that is at most 1."""

    def score(self, guesses: np.ndarray, truth: np.ndarray) -> float:
        """Returns the `metric`."""
        above, below = self.ratio(guesses, truth)
        return float(above.sum() / (below.sum() or 1))

    @abstractmethod
    def interval(self, guesses: np.ndarray, truth: np.ndarray) -> list[float]:
        """Returns a 95 % interval for the score."""

    def further_scores(self, guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        return {}

    def report(
        self,
        guesses: np.ndarray,
        truth: np.ndarray,
        others: Mapping[str, np.ndarray],
        unlabelled: np.ndarray,
    ) -> Report:
        """Sets the test's guesses beside those of the baselines.

        `unlabelled` has the guesses for a sample of the rows without a label.
        """
        found = {
            "test_count": len(truth),
            "test_interval": self.interval(guesses, truth),
            "baselines": {name: self.score(each, truth) for name, each in others.items()},
        }
        theirs = {name: self.further_scores(each, truth) for name, each in others.items()}
        for metric, score in self.further_scores(guesses, truth).items():
            of_others = {
                name: scores[metric] for name, scores in theirs.items() if metric in scores
            }
            found |= {metric: score, f"{metric}_baselines": of_others}
        return found

    def calibrated(self, guesses: np.ndarray, truth: np.ndarray) -> Self:
        """Returns the target with prediction intervals, from rows that were not trained on."""
        return self

    @abstractmethod
    def predict(self, logits: Tensor) -> Any:
        """Returns what `Model.predict` does for these rows: tensors in a named tuple or a dict."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Any: ...

    @abstractmethod
    def columns(self, prediction: Any, probabilities: Any, output: Output) -> Columns:
        """Names the results of `predict` and, unless they are None, of `probabilities`."""

    @abstractmethod
    def pack(self) -> dict[str, Any]:
        """Returns the arguments that build it again, as JSON can hold them."""

    @property
    def output_names(self) -> list[str]:
        """What each of the `width` outputs stands for."""
        return self.names or [*map(str, range(self.width))]


class PerOutput:
    """A number for each output, which is copied to a device only once."""

    def __init__(self, values: Sequence[float] | np.ndarray) -> None:
        self.values = np.array(values, float)
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def like(self, other: Tensor) -> Tensor:
        if (key := (other.device, other.dtype)) not in self._copies:
            self._copies[key] = torch.from_numpy(self.values).float().to(other)
        return self._copies[key]


def checked_names(names: Any, count: int) -> list[str] | None:
    are_texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if names is not None and not (are_texts and len(names) == count):
        raise ValueError("its labels are not a text for each class")
    return names
