"""The choice among a stage's forms, by a short run of each on validation data."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.runs.run import Run
from fmgnn_fast.app.train.best_epoch import LEAST_TO_CHOOSE, clearly_leads
from fmgnn_fast.app.train.forms import LEAST_TO_COMPARE, LINEAR
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.model import Model
from fmgnn_fast.app.train.schedule import Stage, Winner
from fmgnn_fast.app.train.settings import Settings

_log = logging.getLogger("fmgnn_fast")
_EPOCHS, _EPOCHS_PER_SCORE = 60, 10
_MOST_STEPS, _SCORES = 300, 3  # with mini-batches
_MOST_VALIDATED = 5000
_ONE_IN = 4  # of the training labels is held out, where those for validation are too few


class _Lap(NamedTuple):
    merit: float
    epochs: int  # that a run without validation should take


def race(
    stage: Stage, data: Dataset, prepare: Callable[[Dataset, Settings], Learner], run: Run[Model]
) -> Winner:
    """Returns the form that validates best. No label of the stage's test is seen.

    Among close forms the best score is mostly luck. So the favourite and the linear form, which
    stands for the baselines, lose only to one that leads them by a standard error.
    """
    data, has_validation = _with_validation(data, stage)
    laps = {
        name: _run(settings, data, prepare, run, f"{stage.title}, trying {name}")
        for name, settings in stage.forms.items()
    }
    ranked = sorted(laps, key=lambda name: -laps[name].merit)
    best, safe = ranked[0], next(name for name in ranked if name in (next(iter(laps)), LINEAR))
    labels = int(data.masks["val"].sum())
    name = best if clearly_leads(laps[best].merit, laps[safe].merit, labels) else safe
    if ranks.is_first() and stage.fold is None:
        merits = ", ".join(f"{each} {lap.merit:.3f}" for each, lap in laps.items())
        _log.info(f"Validation chose the {name} form ({merits})")
    needs_epochs = not has_validation and stage.forms[name].root_weight
    return Winner(name, laps[name].epochs if needs_epochs else None)


def _with_validation(data: Dataset, stage: Stage) -> tuple[Dataset, bool]:
    """Returns the data with the race's own split, and whether the stage itself will validate."""
    assert data.y is not None
    seed = stage.settings.seed
    parts = splits.split_labels(data, seed, stage.settings.folds, stage.fold)
    train, val = (np.random.default_rng(seed).permutation(part.numpy()) for part in parts[:2])
    has_validation = len(val) >= LEAST_TO_CHOOSE
    if len(val) < LEAST_TO_COMPARE:
        by_class = train[np.argsort(data.y[train], kind="stable")]
        is_held = np.arange(len(train)) % _ONE_IN == _ONE_IN - 1
        train, val = (
            by_class[~is_held],
            np.random.default_rng(seed).permutation(np.append(val, by_class[is_held])),
        )
    masks = {name: np.zeros(len(data.y), bool) for name in ("train", "val")}
    masks["train"][train] = masks["val"][val[:_MOST_VALIDATED]] = True
    return replace(data, masks=masks), has_validation


def _run(
    settings: Settings,
    data: Dataset,
    prepare: Callable[[Dataset, Settings], Learner],
    run: Run[Model],
    title: str,
) -> _Lap:
    epochs, every, most = settings.epochs, settings.score_every, settings.max_batches
    if settings.batch_size:
        batches = math.ceil(np.count_nonzero(data.masks["train"]) / settings.batch_size)
        most = min(batches, most or batches, _MOST_STEPS // _SCORES)
        epochs = min(epochs, _EPOCHS, _MOST_STEPS // most)
        every = max(every, math.ceil(epochs / _SCORES))
    else:  # the shallow forms are cheap and slow to start, so they run to their end
        epochs = min(epochs, _EPOCHS) if settings.root_weight else epochs
        every = max(every, _EPOCHS_PER_SCORE)
    short = replace(settings, folds=0, epochs=epochs, score_every=every, max_batches=most)
    loop = Loop(learner := prepare(data, short))
    total = epochs * loop.batches
    # The race is short, so a killed run takes it again and needs no checkpoint of it.
    run.take_steps(
        title, loop.run(), loop.state, total=total, figures=loop.figures, save_every=total + 1
    )
    found = loop.progress
    assert found.best_val is not None
    is_rising = found.best_epoch == epochs
    # The noise of sampled neighbours costs one form more than another.
    merit = found.best_val if learner.validates_exactly else learner.exact_merit(learner.task.val)
    return _Lap(merit, min(found.best_epoch * (1 + is_rising), settings.epochs))
