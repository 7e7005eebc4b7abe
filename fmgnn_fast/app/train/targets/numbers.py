"""A number for each row, with an interval that holds it nine times in ten."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.app.train.targets import measures
from fmgnn_fast.app.train.targets.target import Columns, Output, Report, Target

COVERAGE = 0.9
_SKEWED = 1.0  # from this skewness on, a logarithmic scale is tried too
_QUADRATIC = 0.2  # the loss is quadratic for errors up to this, and linear beyond
_LARGEST_ANSWER = 1e15
_OTHER_SIZE = 3  # a factor


class PredictedNumbers(NamedTuple):
    values: Tensor  # [N], in float64 and in the label's own units
    low: Tensor  # [N]: with `high`, the interval. Both are NaN if no label was held out for it
    high: Tensor


@dataclass
class Numbers(Target):
    """Learns the median of `(f((y - origin) / unit) - center) / spread`, which is of order 1.

    `f` is the identity, or with a `reach` it is asinh: a logarithm that takes any number. A median
    is the same on either scale, and is the guess with the least absolute error.
    """

    kind = "numbers"
    baselines = ("median", "linear")
    is_lower_better = True
    metric = "mae"
    width = 1

    origin: float
    unit: float
    center: float = 0.0
    spread: float = 1.0
    reach: float | None = None  # the largest size of asinh, since an error beyond it would explode
    is_nonnegative: bool = False  # no training label is below 0, so no prediction is
    radius: float | None = None  # of the interval, on the network's scale

    def __post_init__(self) -> None:
        numbers = self.origin, self.unit, self.center, self.spread, self.reach, self.radius
        if not (all(math.isfinite(x or 0) for x in numbers) and min(self.unit, self.spread) > 0):
            raise ValueError("the scale of its numbers is not finite")

    @classmethod
    def scales_for(cls, values: np.ndarray) -> list[Numbers]:
        """Returns the linear scale of these training labels and, if they are skewed, another."""
        median, sign = float(np.median(values)), bool(values.min() >= 0)
        linear = cls(median, _spread(values - median), is_nonnegative=sign)
        centered = values - median
        centered /= np.abs(centered).max() or 1
        centered -= centered.mean()
        skew = np.mean(centered**3) / (centered.std() ** 3 or 1)
        if abs(skew) < _SKEWED:
            return [linear]
        # The logarithm counts from the short end, or from the middle if both tails are long.
        short, long = np.sort(np.abs([values.min() - median, values.max() - median]))
        end = float(values.min() if skew > 0 else values.max())
        origin = median if short > min(long / 4, 10 * linear.unit) else end
        sizes = np.abs(values - origin)
        unit = float(np.quantile(sizes[sizes > 0], 0.05 if origin == end else 0.5))
        unit = max(unit, float(sizes.max()) * 1e-100)
        curved = np.arcsinh((values - origin) / unit)
        center, reach = float(np.median(curved)), float(np.abs(curved).max()) + 1
        return [linear, cls(origin, unit, center, _spread(curved - center), reach, sign)]

    def for_more(self, values: np.ndarray) -> Numbers | None:
        """Returns this scale for other training labels, unless they have another size."""
        scaled = self._scaled(torch.from_numpy(values[~np.isnan(values)])).numpy()
        middle = np.median(scaled)
        if (
            abs(middle) > _OTHER_SIZE
            or not 1 / _OTHER_SIZE < _spread(scaled - middle) < _OTHER_SIZE
        ):
            return None
        farthest = float(np.abs(scaled * self.spread + self.center).max()) + 1
        is_nonnegative = self.is_nonnegative and bool(np.nanmin(values) >= 0)
        reach = self.reach and max(self.reach, farthest)
        return replace(self, reach=reach, is_nonnegative=is_nonnegative)

    def answers(self, truth: np.ndarray) -> Tensor:
        scaled = self._scaled(torch.from_numpy(truth))
        return scaled.clamp(-_LARGEST_ANSWER, _LARGEST_ANSWER).float()

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        errors = (logits - answers).where(~answers.isnan(), 0)[:, 0]
        return F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=_QUADRATIC)

    def guesses(self, logits: Tensor) -> Tensor:
        return self._values(logits, self.reach)

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        """The share of the absolute error of the training labels' median that the guesses save."""
        truth = self._unscaled(answers.double(), None)
        median = self._unscaled(truth.new_zeros(1), None)
        errors, of_median = ((truth - x).abs().nansum() for x in (guesses, median))
        return 1 - errors / of_median.where(of_median > 0, self.unit)

    def ratio(self, guesses: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms of R²."""
        errors, deviations = (guesses - truth)[:, 0], (truth - self.origin)[:, 0]
        deviations -= np.nanmean(deviations)
        size = np.nanmax(np.abs(deviations))
        if not size:  # R² of a constant is undefined, and counts as 0
            return np.zeros(len(truth)), np.zeros(len(truth))
        total, left = (np.nan_to_num(np.square(x / size)) for x in (deviations, errors))
        return total - left, total

    def score(self, guesses: np.ndarray, truth: np.ndarray) -> float:
        return float(np.nanmean(np.abs(guesses - truth)))

    def interval(self, guesses: np.ndarray, truth: np.ndarray) -> list[float]:
        """It is symmetric in the logarithm, since a mean of absolute errors is skewed."""
        errors = np.abs(guesses - truth)[:, 0]
        mean = float(errors.mean())
        factor = math.exp(measures.margin_of_error(errors / (mean or 1), np.ones(len(errors))))
        return [mean / factor, mean * factor]

    def further_scores(self, guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
        return {"r2": Target.score(self, guesses, truth)}

    def report(
        self,
        guesses: np.ndarray,
        truth: np.ndarray,
        others: Mapping[str, np.ndarray],
        unlabelled: np.ndarray,
    ) -> Report:
        found = super().report(guesses, truth, others, unlabelled)
        if self.radius is None:
            return found
        low, high = (bound.numpy() for bound in self._bounds(torch.from_numpy(guesses)))
        return found | {"coverage": float(np.mean((low <= truth) & (truth <= high)))}

    def calibrated(self, guesses: np.ndarray, truth: np.ndarray) -> Self:
        """Split conformal prediction: a new error is as likely to fall between any two of these."""
        errors = self._scaled(torch.from_numpy(guesses)) - self._scaled(torch.from_numpy(truth))
        sizes = errors[~errors.isnan()].abs().sort().values
        rank = math.ceil(COVERAGE * (len(sizes) + 1))
        return replace(self, radius=float(sizes[rank - 1])) if rank <= len(sizes) else self

    def predict(self, logits: Tensor) -> PredictedNumbers:
        values = self.guesses(logits.cpu())[:, 0]
        return PredictedNumbers(values, *self._bounds(values))

    def probabilities(self, logits: Tensor) -> None:
        return None

    def columns(self, prediction: Any, probabilities: Any, output: Output) -> Columns:
        names = output.label, output.beside("low"), output.beside("high")
        pairs = zip(names, map(Tensor.numpy, prediction), strict=True)
        return [(name, np.ma.masked_invalid(values)) for name, values in pairs]

    def pack(self) -> dict[str, Any]:
        return asdict(self)

    def _scaled(self, values: Tensor) -> Tensor:
        units = (values - self.origin) / self.unit
        return ((units if self.reach is None else units.asinh()) - self.center) / self.spread

    def _unscaled(self, scaled: Tensor, reach: float | None) -> Tensor:
        units = scaled * self.spread + self.center
        units = units if reach is None else units.clamp(-reach, reach)
        return (units if self.reach is None else units.sinh()) * self.unit + self.origin

    def _values(self, scaled: Tensor, reach: float | None) -> Tensor:
        values = self._unscaled(scaled.double(), reach)
        return values.clamp_min(0) if self.is_nonnegative else values

    def _bounds(self, values: Tensor) -> tuple[Tensor, Tensor]:
        scaled, radius = self._scaled(values), math.nan if self.radius is None else self.radius
        low, high = self._values(scaled - radius, None), self._values(scaled + radius, None)
        return low.minimum(values), high.maximum(values)  # in spite of rounding


def _spread(deviations: np.ndarray) -> float:
    """The root mean square, without the pull of the largest few."""
    sizes = np.abs(deviations)
    cap = float(np.quantile(sizes, 0.98, method="lower") or sizes.max() or 1)
    return cap * float(np.sqrt(np.mean(np.square(sizes.clip(max=cap) / cap))) or 1)
