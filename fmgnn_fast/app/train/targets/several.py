"""Several labels for each row, of any kinds. A row may lack some of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.train.targets import measures
from fmgnn_fast.app.train.targets.target import Columns, Output, Report, Target


class Several(Target):
    """The parts lie side by side, in the logits as in the answers, the guesses and the truth.

    Their losses add up. The score is the mean of their accuracy, R² or micro-F1.
    """

    kind = "several"
    baselines = ("constant", "linear")
    metric = "mean_score"

    def __init__(self, parts: Mapping[str, Target]) -> None:
        self.parts = dict(parts)
        self._widths = [part.width for part in parts.values()]
        self._guess_widths = [part.guess_width for part in parts.values()]
        self._truth_widths = [part.truth_width for part in parts.values()]
        self.width, self.guess_width = sum(self._widths), sum(self._guess_widths)
        self.truth_width = sum(self._truth_widths)

    def answers(self, truth: np.ndarray) -> Tensor:
        pairs = zip(self.parts.values(), _split(truth, self._truth_widths), strict=True)
        return torch.column_stack([part.answers(own).float() for part, own in pairs])

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        triples = self._with_answers(logits, self._widths, answers)
        return torch.stack([part.losses(*own) for part, *own in triples]).sum(0)

    def guesses(self, logits: Tensor) -> Tensor:
        return torch.cat([part.guesses(own).double() for _, part, own in self._each(logits)], 1)

    def constant(self, answers: Tensor) -> Tensor:
        pairs = zip(self.parts.values(), answers.split(self._truth_widths, 1), strict=True)
        return torch.cat([part.constant(own) for part, own in pairs])

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        triples = self._with_answers(guesses, self._guess_widths, answers)
        return torch.stack([part.merit(*own) for part, *own in triples]).mean()

    def ratio(self, guesses: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's pull on the score, spread so that the sums still divide to that score."""
        ratios = [part.ratio(*own) for _, part, _, *own in self._known(guesses, truth)]
        score = fmean(above.sum() / (below.sum() or 1) for above, below in ratios)
        pulls = np.mean([measures.pulls(*ratio) for ratio in ratios], 0)
        return score + len(truth) * pulls, np.ones(len(truth))

    def interval(self, guesses: np.ndarray, truth: np.ndarray) -> list[float]:
        score = self.score(guesses, truth)
        margin = measures.margin_of_error(*self.ratio(guesses, truth))
        return [score - margin, min(score + margin, 1.0)]

    def report(
        self,
        guesses: np.ndarray,
        truth: np.ndarray,
        others: Mapping[str, np.ndarray],
        unlabelled: np.ndarray,
    ) -> Report:
        """Adds, under `labels`, the report of each label that the test has."""
        labels, places = {}, np.arange(self.guess_width)
        of_part = dict(zip(self.parts, _split(places, self._guess_widths), strict=True))
        for name, part, rows, own, its_truth in self._known(guesses, truth):
            renamed = dict(zip(self.baselines, part.baselines, strict=True))
            theirs = {}
            for key, each in others.items():
                kind, mark, inputs = key.partition("_")
                theirs[renamed[kind] + mark + inputs] = each[rows][:, of_part[name]]
            found = part.report(own[rows], its_truth[rows], theirs, unlabelled[:, of_part[name]])
            labels[name] = {"test": part.score(own[rows], its_truth[rows])} | found
        return super().report(guesses, truth, others, unlabelled) | {"labels": labels}

    def calibrated(self, guesses: np.ndarray, truth: np.ndarray) -> Self:
        known = self._known(guesses, truth)
        return type(self)(self.parts | {n: part.calibrated(*own) for n, part, _, *own in known})

    def predict(self, logits: Tensor) -> dict[str, Any]:
        return {name: part.predict(own) for name, part, own in self._each(logits)}

    def probabilities(self, logits: Tensor) -> dict[str, Tensor] | None:
        found = {name: part.probabilities(own) for name, part, own in self._each(logits)}
        return {name: table for name, table in found.items() if table is not None} or None

    def columns(self, prediction: Any, probabilities: Any, output: Output) -> Columns:
        return [
            column
            for name, part in self.parts.items()
            for column in part.columns(
                prediction[name], (probabilities or {}).get(name), output._replace(name=name)
            )
        ]

    def pack(self) -> dict[str, Any]:
        return {"parts": [[name, part.kind, part.pack()] for name, part in self.parts.items()]}

    def _each(self, logits: Tensor) -> Iterator[tuple[str, Target, Tensor]]:
        return zip(self.parts, self.parts.values(), logits.split(self._widths, 1), strict=True)

    def _with_answers(
        self, table: Tensor, widths: list[int], answers: Tensor
    ) -> Iterator[tuple[Target, Tensor, Tensor]]:
        tables = table.split(widths, 1), answers.split(self._truth_widths, 1)
        return zip(self.parts.values(), *tables, strict=True)

    def _known(
        self, guesses: np.ndarray, truth: np.ndarray
    ) -> Iterator[tuple[str, Target, np.ndarray, np.ndarray, np.ndarray]]:
        """Yields each label that some rows have: its name and part, those rows, and its columns."""
        tables = _split(guesses, self._guess_widths), _split(truth, self._truth_widths)
        for (name, part), own, its_truth in zip(self.parts.items(), *tables, strict=True):
            if (rows := ~np.isnan(its_truth).all(1)).any():
                yield name, part, rows, own, its_truth


def _split(table: np.ndarray, widths: list[int]) -> list[np.ndarray]:
    return np.split(table, np.cumsum(widths)[:-1], -1)
