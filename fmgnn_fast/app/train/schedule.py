"""Which networks a call of `fit` trains, in which order, and what a resumed call must agree with.

A run has one or more seeds. A seed trains a model for each of its folds, if it has any, and then
one on all its labels. A model is one network or, for Hybrid-GCN, three parts and a fourth network.
A *recipe* lists the settings of a model's networks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, NamedTuple

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.runs.run import Run
from fmgnn_fast.app.train.defaults import Defaults
from fmgnn_fast.app.train.model import Model
from fmgnn_fast.app.train.settings import Settings

_WHEN_TO_STOP = ("epochs", "patience")  # these have no bearing on the steps so far
_DIGITS = "digits of the features"  # a run from before format version 3 lacks this entry

# By the number of a seed, and by one of its folds or None for the model on all labels.
Recipes = dict[tuple[int, int | None], Sequence[Settings]]


class Winner(NamedTuple):
    """The outcome of a race among a stage's forms."""

    form: str
    epochs: int | None  # for a stage that has no validation to stop it


class Stage(NamedTuple):
    """The training of one network."""

    settings: Settings
    fold: int | None  # the fold that it is tested on
    completes_model: bool  # or else it is a part of a hybrid
    completes_seed: bool
    forms: Mapping[str, Settings] = {}  # those that are to race, of which `settings` is the first
    has_given_epochs: bool = False

    def won_by(self, winner: Winner | None) -> "Stage":
        if winner is None:
            return self
        settings = self.forms[winner.form]
        if winner.epochs and not self.has_given_epochs:
            settings = replace(settings, epochs=winner.epochs)
        return self._replace(settings=settings)

    @property
    def title(self) -> str:
        settings, fold = self.settings, self.fold
        labels = ", all labels" if fold is None else f", fold {fold + 1} of {settings.folds}"
        return f"{settings.model}, seed {settings.seed}{labels if settings.folds else ''}"


class Schedule:
    """The stages of a run with so many seeds, which count up from the seed of the recipe."""

    def __init__(self, recipe: Sequence[Settings], seeds: int) -> None:
        self.recipe, self._seeds = recipe, seeds
        self._recipes = self._by_split(recipe)

    def begin(self, run: Run[Model], data: Dataset, task: str) -> Model | None:
        """Describes the run to its folder. Returns the model, if it has been finished before.

        A run that began with the defaults of an earlier release keeps them.
        """
        if not run.has_folder:
            return None
        about = {
            "data": shares.once(data.division, data.digest),
            "task": task,
            "seeds": self._seeds,
        }
        if not run.lacks(_DIGITS):
            about[_DIGITS] = shares.once(data.division, data.digits_digest)
        if run.lacks("input_hops") and isinstance(self.recipe, Defaults):
            self.recipe = self.recipe.before_input_hops()
            self._recipes = self._by_split(self.recipe)
        if run.has_earlier and isinstance(self.recipe, Defaults):
            for earlier in self.recipe.of_earlier_formats():
                if run.began_as(_describe(earlier, run) | about, _WHEN_TO_STOP):
                    self.recipe, self._recipes = earlier, self._by_split(earlier)
                    break
        first, *others = self._recipes.values()
        networks = first if all(each == first for each in others) else [*chain(*others), *first]
        finished = run.describe(_describe(networks, run) | about, _WHEN_TO_STOP)
        return None if finished is None else Model._opened(finished, run.device, data.division)

    def stages(self, seeds_done: int, folds_done: int, parts_done: int) -> Iterator[Stage]:
        """Yields the stages that are left after so many seeds, folds and parts."""
        for number in range(seeds_done, self._seeds):
            folds: list[int | None] = [*range(folds_done, self.recipe[-1].folds)]
            if not (folds and number):  # with folds, only the first seed's model is ever kept
                folds.append(None)
            for fold in folds:
                recipe = self._recipes[number, fold]
                for place in range(parts_done, len(recipe)):
                    settings = replace(recipe[place], seed=recipe[place].seed + number)
                    is_last = place == len(recipe) - 1
                    stage = Stage(settings, fold, is_last, is_last and fold == folds[-1])
                    yield self._with_forms(stage, number)
                parts_done = 0
            folds_done = 0

    def _with_forms(self, stage: Stage, number: int) -> Stage:
        if not isinstance(defaults := self.recipe, Defaults):
            return stage
        forms = defaults.forms_for(number, stage.fold)
        forms = {name: replace(each, seed=stage.settings.seed) for name, each in forms.items()}
        has_epochs = "epochs" in defaults.overrides
        return stage._replace(forms=forms, has_given_epochs=has_epochs) if len(forms) > 1 else stage

    def _by_split(self, recipe: Sequence[Settings]) -> Recipes:
        return {
            (number, fold): recipe.for_split(number, fold)
            if isinstance(recipe, Defaults)
            else recipe
            for number in range(self._seeds)
            for fold in chain([None], range(recipe[-1].folds))
        }


def _describe(networks: Sequence[Settings], run: Run[Model]) -> dict[str, Any]:
    """Returns the last network's settings, with those of the others as its `parts`.

    A run that began before a setting existed works as its default does, and does not name it.
    """
    later = [(name, value) for name, value in asdict(Settings()).items() if run.lacks(name)]
    *parts, last = (dict(x for x in asdict(one).items() if x not in later) for one in networks)
    return last | {"parts": [{k: p[k] for k in p if k not in _WHEN_TO_STOP} for p in parts]}
