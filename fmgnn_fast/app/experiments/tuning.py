"""The search for settings. It reads validation scores, and never a test score."""

import dataclasses
import statistics
from collections.abc import Iterable
from typing import Any

try:
    import optuna
    import tomli_w
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the search for settings needs Optuna: install the extra, fmgnn-fast[tune]", name=error.name
    ) from error

from fmgnn_fast.app.experiments.presets import CONTROL, EQUAL, SEARCH, SHARED, from_entries
from fmgnn_fast.app.experiments.runner import Runner
from fmgnn_fast.app.files.replacing import replacing
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.limits import as_count

_FINALISTS = 2
_USUAL_SEARCH: dict[str, Any] = {"trials": 3, "seeds": 1}
_RANDOM_TRIALS = 5
# A search this short does best near a good start, so its ranges are relative to that.
_FACTORS = {"lr": 2, "weight_decay": 4, "temperature": 2, "hops": 2, "consistency": 2}
# How far these may move either way, and their largest value.
_SHIFTS = {"dropout": (0.2, 0.8), "self_weight": (0.1, 1.0), "mask_links": (0.1, 0.8)}
_FOR_ALL = ("lr", "weight_decay", "dropout", "temperature")
_OWN: dict[str, tuple[str, ...]] = {
    "fmgnn": ("hops", "self_weight", "consistency", "mask_links"),
    EQUAL: ("hops", "self_weight"),
    "sgc": ("hops",),
}
_EXTRAS = (
    *("scaling", "degree_features", "mean_aggregation", "orthogonal"),
    *("consistency", "mask_links", "link_embeddings", "radius", "temperature"),
    *("epochs", "patience", "score_every"),
)


def tune(runner: Runner, names: Iterable[str], trials: int | None = None) -> None:
    """Gives each model the same search, and writes its best settings to `runner.own_settings`."""
    for name in names:
        chosen = runner.entries()[runner.task]
        search = _USUAL_SEARCH | chosen.get(SEARCH, {}) | ({"trials": trials} if trials else {})
        count, seeds = (as_count(f"search.{key}", search[key]) for key in ("trials", "seeds"))
        shared = from_entries({SHARED: chosen[SHARED]}, name)
        start = dataclasses.replace(shared, **_own_start(search, name))
        best = _final(runner, name, _search(runner, name, start, count)[:_FINALISTS], seeds)
        _write(runner, {SEARCH: search, name: dict(sorted(best.changes_from(shared).items()))})


def _own_start(search: dict[str, Any], name: str) -> dict[str, Any]:
    if name == CONTROL:
        return {key: value for key, value in search.get("fmgnn", {}).items() if key in _EXTRAS}
    return search.get(name, {})


def _final(runner: Runner, name: str, finalists: list[Settings], seeds: int) -> Settings:
    """Runs the best few settings of a search on several seeds, and returns the winner."""

    def mean_validation(settings: Settings) -> float:
        return statistics.fmean(_validation(runner, name, settings, seed) for seed in range(seeds))

    return max(finalists, key=mean_validation)


def _search(runner: Runner, name: str, start: Settings, trials: int) -> list[Settings]:
    """Tries the start and `trials - 1` other settings, and returns them with the best first.

    The sampler is seeded and the runs are in the journal, so a stopped search replays itself.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    scores = {start: _validation(runner, name, start, 0)}
    for _ in range(trials - 1):
        trial = study.ask()
        fields = _FOR_ALL + _OWN.get(name, ())
        settings = dataclasses.replace(
            start, **{field: _suggest(trial, field, getattr(start, field)) for field in fields}
        )
        scores[settings] = _validation(runner, name, settings, 0)
        study.tell(trial, scores[settings])
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _suggest(trial: optuna.Trial, field: str, start: float) -> Any:
    """Draws a value near the start. A setting that starts at 0 is switched off, and stays so."""
    if not start:
        return start
    if field in _SHIFTS:
        shift, most = _SHIFTS[field]
        return round(trial.suggest_float(field, max(start - shift, 0), min(start + shift, most)), 2)
    value = trial.suggest_float(field, start / _FACTORS[field], start * _FACTORS[field], log=True)
    return max(round(value), 1) if field == "hops" else float(f"{value:.2g}")


def _validation(runner: Runner, name: str, settings: Settings, seed: int) -> float:
    try:
        return runner.record(runner.job(name, seed, settings)).val
    except FloatingPointError:
        return 0.0


def _write(runner: Runner, tables: dict[str, Any]) -> None:
    """Adds tables to the file as it is now, since another process may have tuned other models."""
    entries = runner.entries()
    entries[runner.task] |= tables
    note = "# Written by `fmgnn-fast reproduce tune`. docs/training.md explains the entries.\n\n"
    with replacing(runner.own_settings) as partial:
        partial.write_text(note + tomli_w.dumps(entries), "utf-8")
