"""Scores that need no wait for a GPU, and 95 % intervals."""

import math

import numpy as np
import torch
from scipy import stats
from torch import Tensor


def share(part: Tensor, whole: Tensor) -> Tensor:
    return part.double() / whole.clamp_min(1)


def area_under_roc(scores: Tensor, is_positive: Tensor, is_negative: Tensor) -> Tensor:
    """The share of all pairs of a positive and a negative in which the positive scores higher.

    It comes from whole counts, so that two epochs tie on a GPU if they do on the CPU.
    """
    scores = scores.contiguous()
    others = scores.masked_fill(~is_negative, math.inf).sort().values
    # A tie counts as half.
    twice = torch.searchsorted(others, scores) + torch.searchsorted(others, scores, right=True)
    return share((twice * is_positive).sum(), 2 * is_positive.sum() * is_negative.sum())


def auc(scores: np.ndarray, truth: np.ndarray) -> float | None:
    """The area under the ROC curve, or None unless `truth` has both 0 and 1."""
    if not ((truth == 0).any() and (truth == 1).any()):
        return None
    return float(area_under_roc(*map(torch.from_numpy, (scores, truth == 1, truth == 0))))


def wilson(share: float, trials: int) -> list[float]:
    """Returns Wilson's interval for a share of so many trials."""
    interval = stats.binomtest(round(share * trials), trials).proportion_ci(0.95, "wilson")
    return [float(interval.low), float(interval.high)]


def auc_interval(area: float, is_positive: np.ndarray) -> list[float]:
    """An AUC varies at most as a share of so many trials does (Birnbaum and Klose 1957)."""
    return wilson(area, max(int(min(is_positive.sum(), (~is_positive).sum())), 1))


def pulls(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """How far each row pulls `Σ above / Σ below`, to first order. The pulls add up to 0."""
    total = below.sum() or 1
    return (above - above.sum() / total * below) / total


def margin_of_error(above: np.ndarray, below: np.ndarray) -> float:
    """Half the interval of `Σ above / Σ below`, by the delta method."""
    freedom = max(len(above) - 1, 1)
    deviation = np.linalg.norm(pulls(above, below)) * (len(above) / freedom) ** 0.5
    return float(stats.t.ppf(0.975, freedom) * deviation)
