"""The accuracy to expect on unlabelled rows, whose classes have other shares than the test's.

It assumes that only the shares differ, so that a row of each class is guessed as it is in the test.
"""

import numpy as np

from fmgnn_fast.app.train.targets import measures
from fmgnn_fast.app.train.targets.target import Report

_LEAST_ROWS = 20
_LEAST_SHIFT = 0.1  # the share of the rows that would have to change their class
_ROUNDS = 200


def expected_accuracy(guesses: np.ndarray, answers: np.ndarray, unlabelled: np.ndarray) -> Report:
    """Takes the test's guesses and classes, and the guesses for unlabelled rows.

    Returns nothing if the shares of those guesses are close to those of the test's classes.
    """
    if min(len(answers), len(unlabelled)) < _LEAST_ROWS:
        return {}
    classes = int(max(guesses.max(), answers.max(), unlabelled.max())) + 1
    tested = np.bincount(answers, minlength=classes)
    guessed = np.bincount(unlabelled, minlength=classes) / len(unlabelled)
    shares = tested / len(answers)
    if np.abs(guessed - shares).sum() / 2 < _LEAST_SHIFT:
        return {}
    # The entries of the test's confusion matrix that are not 0, as P(guess | class).
    (true, guess), counts = np.unique(np.stack([answers, guesses]), axis=1, return_counts=True)
    confusion = counts / tested[true]
    # Expectation maximisation finds the shares that best explain how often each class is guessed.
    # A guess that the test never saw is explained by no class, and counts as wrong.
    for _ in range(_ROUNDS):
        joint = shares[true] * confusion
        joint *= guessed[guess] / np.maximum(np.bincount(guess, joint)[guess], 1e-300)
        shares = np.bincount(true, joint, classes).astype(float)
    if np.abs(shares - tested / len(answers)).sum() / 2 < _LEAST_SHIFT / 2:
        return {}  # the model favours some classes, and does so in the test too
    accuracy = float(joint[true == guess].sum())
    # A class that is common out there, but has few test rows, makes the estimate less certain.
    variance = np.sum(np.square(shares) / np.maximum(tested, 1)) + 1 / len(unlabelled)
    interval = measures.wilson(accuracy, max(min(round(1 / variance), len(answers)), 1))
    return {"unlabelled_accuracy": accuracy, "unlabelled_interval": interval}
