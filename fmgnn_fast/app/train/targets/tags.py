"""Any number of tags for each row."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.app.files.label import JSON_LIST, Label, tags_as_cells
from fmgnn_fast.app.train.targets import measures
from fmgnn_fast.app.train.targets.target import Columns, Output, PerOutput, Target, checked_names

_CERTAIN = 1e30  # log-odds so large that adding the prior leaves them as they are


class PredictedTags(NamedTuple):
    tags: Tensor  # [N, T]: whether a row has each tag
    probabilities: Tensor  # [N, T]


class Tags(Target):
    """Learns each tag by logistic loss. The guesses are the tags' log-odds.

    The logits count from the `prior` log-odds, so that no epochs go into learning that most tags
    are rare. A row has the tags that are likelier than not, and with `at_least_one` its likeliest.
    """

    kind = "tags"
    metric = "micro_f1"

    def __init__(
        self,
        prior: Sequence[float],
        at_least_one: bool,
        names: list[str] | None = None,
        separator: str = JSON_LIST,
    ) -> None:
        self._prior, self._at_least_one = PerOutput(prior), bool(at_least_one)
        self.width = self.guess_width = self.truth_width = len(prior)
        self.names, self._separator = checked_names(names, self.width), str(separator)
        if self._prior.values.ndim != 1 or not np.isfinite(self._prior.values).all():
            raise ValueError("the shares of its tags are not finite")

    @classmethod
    def fitted(cls, label: Label, rows: np.ndarray) -> Tags:
        values = label.values[rows]
        present, absent = ((values == answer).sum(0) + 0.5 for answer in (1, 0))
        at_least_one = values.max(1).min() == 1
        return cls(np.log(present / absent).tolist(), at_least_one, label.names, label.separator)

    def answers(self, truth: np.ndarray) -> Tensor:
        return torch.from_numpy(truth).float()

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        signs = (2 * answers - 1).nan_to_num()  # 0 in a gap
        return (F.softplus(-signs * self.guesses(logits)) * signs.abs()).sum(1)

    def guesses(self, logits: Tensor) -> Tensor:
        return logits + self._prior.like(logits)

    def constant(self, answers: Tensor) -> Tensor:
        is_chosen = self._chosen(self.guesses(torch.zeros(1, self.width)))[0]
        return torch.where(is_chosen, _CERTAIN, -_CERTAIN)

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        return measures.share(*(counts.sum() for counts in self._f1_terms(guesses, answers)))

    def ratio(self, guesses: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        above, below = self._f1_terms(torch.from_numpy(guesses), torch.from_numpy(truth))
        return above.double().numpy(), below.double().numpy()

    def interval(self, guesses: np.ndarray, truth: np.ndarray) -> list[float]:
        """Wilson's, for as many trials as give the variance that the rows show."""
        score = self.score(guesses, truth)
        margin = measures.margin_of_error(*self.ratio(guesses, truth))
        trials = 1.96**2 * score * (1 - score) / margin**2 if margin > 1e-9 else len(truth)
        return measures.wilson(score, max(round(trials), 1))

    def further_scores(self, guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        """The mean over the tags that some rows have and others lack."""
        areas = [area for area in map(measures.auc, guesses.T, truth.T) if area is not None]
        return {"auc": fmean(areas)} if areas else {}

    def predict(self, logits: Tensor) -> PredictedTags:
        return PredictedTags(self._chosen(self.guesses(logits)), self.probabilities(logits))

    def probabilities(self, logits: Tensor) -> Tensor:
        return self.guesses(logits).sigmoid().float()

    def columns(self, prediction: Any, probabilities: Any, output: Output) -> Columns:
        names, separator = self.output_names, None if output.has_lists else self._separator
        cells = tags_as_cells(prediction.tags.numpy(), names, separator)
        return [(output.label, cells), *output.probabilities(names, probabilities)]

    def pack(self) -> dict[str, Any]:
        learned = {"prior": self._prior.values.tolist(), "at_least_one": self._at_least_one}
        return learned | {"names": self.names, "separator": self._separator}

    def _chosen(self, guesses: Tensor) -> Tensor:
        is_likely = guesses > 0
        if self._at_least_one:
            return is_likely.scatter(1, guesses.argmax(1, keepdim=True), True)
        return is_likely

    def _f1_terms(self, guesses: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
        """Returns twice each row's hits, and its number of guessed and of true tags together."""
        chosen, is_true = self._chosen(guesses) & ~answers.isnan(), answers == 1
        return 2 * (chosen & is_true).sum(1), chosen.sum(1) + is_true.sum(1)
