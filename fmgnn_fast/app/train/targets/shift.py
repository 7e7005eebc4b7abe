"""The accuracy to expect on unlabelled rows, whose classes have other shares than the test's.

It assumes that only the shares differ, so that a row of each class is guessed as it is in the test.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fmgnn_fast.app.train.targets import measures
from fmgnn_fast.app.train.targets.target import Report

_LEAST_ROWS = 20
_LEAST_SHIFT = 0.1  # the share of the rows that would have to change their class
_PRIOR_ROWS = 5  # twenty rows give a class's recall only to within a tenth or so
_ROUNDS = 200


class _Estimate(NamedTuple):
    shares: np.ndarray  # of the classes, among the unlabelled rows
    accuracy: float


def expected_accuracy(guesses: np.ndarray, answers: np.ndarray, unlabelled: np.ndarray) -> Report:
    """Takes the test's guesses and classes, and the guesses for unlabelled rows.

    Returns nothing if the shares of those guesses are close to those of the test's classes.
    """
    if min(len(answers), len(unlabelled)) < _LEAST_ROWS:
        return {}
    classes = int(max(guesses.max(), answers.max(), unlabelled.max(), 1)) + 1
    tested = np.bincount(answers, minlength=classes)
    guessed = np.bincount(unlabelled, minlength=classes) / len(unlabelled)
    shares = tested / len(answers)
    if _shift(shares, guessed) < max(_LEAST_SHIFT, _chance_shift(shares, len(unlabelled))):
        return {}
    confusion = sparse.csr_array((np.ones(len(answers)), (answers, guesses)), (classes, classes))
    raw, smoothed = (_estimate(confusion, guessed, rows) for rows in (0, _PRIOR_ROWS))
    if _shift(shares, raw.shares) < _LEAST_SHIFT / 2:
        return {}  # the model favours some classes, and does so in the test too
    # Smoothing errs where one class really is much harder than the others, so the interval covers
    # both estimates. The raw shares are as noisy as the recalls, which about doubles its variance.
    bounds = []
    for (weights, accuracy), factor in ((raw, 2), (smoothed, 1)):
        variance = np.sum(np.square(weights) / np.maximum(tested, 1)) + 1 / len(unlabelled)
        trials = min(1 / variance, len(answers)) / factor
        bounds += measures.wilson(accuracy, max(round(trials), 1))
    return {
        "unlabelled_accuracy": smoothed.accuracy,
        "unlabelled_interval": [min(bounds), max(bounds)],
    }


def _shift(before: np.ndarray, after: np.ndarray) -> float:
    return float(np.abs(after - before).sum() / 2)


def _chance_shift(shares: np.ndarray, rows: int) -> float:
    """Returns a shift that a sample of so many rows seldom shows: the mean, and a wide margin."""
    errors = np.sqrt(shares * (1 - shares) / rows)
    return float(0.4 * errors.sum() + 1.5 * np.linalg.norm(errors))


def _estimate(confusion: sparse.csr_array, guessed: np.ndarray, prior_rows: int) -> _Estimate:
    """Finds the shares that best explain how often each class is `guessed`, by EM.

    `confusion[class, guess]` counts the test's rows. Each class gets `prior_rows` more, which have
    the accuracy of the whole test and spread their errors evenly. A guess that no class explains
    counts as wrong.
    """
    tested, hits, by_guess = confusion.sum(1), confusion.diagonal(), confusion.T
    prior_hits = prior_rows * (hits.sum() + 0.5) / (tested.sum() + 1)
    # The prior's counts are `even` in every entry, and `extra` more on the diagonal.
    even = (prior_rows - prior_hits) / (len(tested) - 1)
    extra, shares = prior_hits - even, tested / tested.sum()
    for _ in range(_ROUNDS):
        per_row = shares / np.maximum(tested + prior_rows, 1)
        expected = by_guess @ per_row + extra * per_row + even * per_row.sum()
        surplus = np.divide(guessed, expected, np.zeros(len(guessed)), where=expected > 0)
        shares = per_row * (confusion @ surplus + extra * surplus + even * surplus.sum())
    return _Estimate(shares, float(per_row * (hits + prior_hits) @ surplus))
