"""One of several classes for each row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import Tensor

from fmgnn_fast.app.files.names import NO_LABEL
from fmgnn_fast.app.train.targets import measures, shift
from fmgnn_fast.app.train.targets.target import (
    Columns,
    Output,
    PerOutput,
    Report,
    Target,
    checked_names,
)
from fmgnn_fast.limits import as_size


class PredictedClasses(NamedTuple):
    classes: Tensor  # [N]
    confidence: Tensor  # [N]: the probability of that class


class Classes(Target):
    """Learns by cross-entropy. A guess is a class and, of two classes, the second's log-odds.

    The `metric` is `accuracy` or, for two classes, `f1` or `auc`.
    """

    kind = "classes"

    def __init__(
        self,
        width: int,
        names: list[str] | None = None,
        metric: str = "accuracy",
        weights: np.ndarray | None = None,
    ) -> None:
        self.width = as_size("the number of classes", width, "classes")
        self.names, self.metric = checked_names(names, width), metric
        self.guess_width = 2 if width == 2 else 1
        self._weights = None if weights is None else PerOutput(weights)
        self.is_merit_the_score = weights is None

    def among(self, classes: Tensor) -> "Classes":
        """Returns the target of these classes alone, numbered anew."""
        weights = self._weights.values[classes.numpy()] if self._weights else None
        return Classes(len(classes), weights=weights)

    def answers(self, truth: np.ndarray) -> Tensor:
        return torch.from_numpy(np.nan_to_num(truth[:, 0], nan=NO_LABEL).astype(np.int64))

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        weights = self._weights.like(logits) if self._weights else None
        classes = answers.flatten().long()
        return F.cross_entropy(logits, classes, weights, ignore_index=NO_LABEL, reduction="none")

    def guesses(self, logits: Tensor) -> Tensor:
        classes = logits.argmax(1, keepdim=True)
        return torch.cat([classes, logits.float().diff()], 1) if self.width == 2 else classes

    def constant(self, answers: Tensor) -> Tensor:
        counts = answers[answers >= 0].long().bincount(minlength=self.width)
        return F.one_hot(counts.argmax(), self.width).float()

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        """It comes from whole counts, so that two epochs tie on a GPU if they do on the CPU."""
        classes, answers = guesses[:, 0], answers.flatten().long()
        if self.metric == "auc":
            return measures.area_under_roc(guesses[:, 1], answers == 1, answers == 0)
        is_right, is_known = classes == answers, answers >= 0
        if self._weights:
            # Plain accuracy would choose an epoch that neglects the rare classes.
            none, places = answers.new_zeros(self.width), answers.clamp_min(0)
            right, labels = (none.index_add(0, places, x.long()) for x in (is_right, is_known))
            mean_recall = measures.share(measures.share(right, labels).sum(), (labels > 0).sum())
            return mean_recall.round(decimals=12)  # the order of the sum must not break a tie
        if self.metric == "f1":
            positives = ((classes == 1) & is_known).sum() + (answers == 1).sum()
            return measures.share(2 * (is_right & (answers == 1)).sum(), positives)
        return measures.share(is_right.sum(), is_known.sum())

    def ratio(self, guesses: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        classes, answers = guesses[:, 0], truth[:, 0]
        is_right, is_known = classes == answers, ~np.isnan(answers)
        if self.metric == "f1":
            return 2.0 * is_right * (answers == 1), 1.0 * (classes == 1) * is_known + (answers == 1)
        return 1.0 * is_right, 1.0 * is_known

    def score(self, guesses: np.ndarray, truth: np.ndarray) -> float:
        if self.metric != "auc":
            return super().score(guesses, truth)
        area = measures.auc(guesses[:, 1], truth[:, 0])
        return 0.5 if area is None else area

    def interval(self, guesses: np.ndarray, truth: np.ndarray) -> list[float]:
        classes, answers = guesses[:, 0], truth[:, 0]
        if self.metric == "auc":
            return measures.auc_interval(self.score(guesses, truth), answers == 1)
        if self.metric == "f1":  # 2J / (1 + J), where J is the share of hits among these rows
            counted = (classes == 1) | (answers == 1)
            hits = (classes == answers)[counted].sum() / (count := max(int(counted.sum()), 1))
            return [2 * bound / (1 + bound) for bound in measures.wilson(hits, count)]
        return measures.wilson(float(np.mean(classes == answers)), len(answers))

    def further_scores(self, guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        classes, answers = guesses[:, 0], truth[:, 0]
        scores = {"macro_f1": float(f1_score(answers, classes, average="macro", zero_division=0))}
        if self.metric == "auc":
            return scores | {"accuracy": float(np.mean(classes == answers))}
        area = measures.auc(guesses[:, 1], answers) if guesses.shape[1] == 2 else None
        return scores if area is None else scores | {"auc": area}

    def report(
        self,
        guesses: np.ndarray,
        truth: np.ndarray,
        others: Mapping[str, np.ndarray],
        unlabelled: np.ndarray,
    ) -> Report:
        found = super().report(guesses, truth, others, unlabelled)
        if "auc" in found:
            found["auc_interval"] = measures.auc_interval(found["auc"], truth[:, 0] == 1)
        classes = (table[:, 0].astype(np.int64) for table in (guesses, truth, unlabelled))
        return found | shift.expected_accuracy(*classes)

    def predict(self, logits: Tensor) -> PredictedClasses:
        confidence, classes = self.probabilities(logits).max(1)
        return PredictedClasses(classes, confidence.float())

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1).float()

    def columns(self, prediction: Any, probabilities: Any, output: Output) -> Columns:
        names, (classes, confidence) = self.output_names, prediction
        found: Columns = [
            (output.label, pa.DictionaryArray.from_arrays(classes.numpy(), names)),
            (output.beside("confidence"), confidence.numpy()),
        ]
        return found + output.probabilities(names, probabilities)

    def pack(self) -> dict[str, Any]:
        return {"width": self.width, "names": self.names, "metric": self.metric}


def balancing_weights(y: np.ndarray, classes: int) -> np.ndarray:
    """Returns a weight for each class, so that all weigh the same and a label 1 on average."""
    counts = np.bincount(y, minlength=classes)
    return len(y) / np.count_nonzero(counts) / np.maximum(counts, 1)
