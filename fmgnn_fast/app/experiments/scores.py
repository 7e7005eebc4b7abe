"""Test scores: of all models, of FMGNN without some of its parts, and by the coreset's size."""

import dataclasses
import itertools
import statistics
from collections.abc import Mapping
from typing import Any

from fmgnn_fast.app.experiments import report
from fmgnn_fast.app.experiments.plan import Plan
from fmgnn_fast.app.experiments.report import TASK_TITLES, Report, Scores
from fmgnn_fast.app.experiments.runner import Runner

_MANIFOLDS = {"E": 0.0, "H": -1.0, "S": 1.0}
_ABLATIONS: dict[str, dict[str, Any]] = {
    " + ".join(names): {"curvatures": [_MANIFOLDS[name] for name in names]}
    for count in (1, 2, 3)
    for names in itertools.combinations(_MANIFOLDS, count)
} | {"E + H + S, λ = 0": {"fusion": False}}
_CORESET_SIZES = range(10, 101, 10)

Tables = dict[str, dict[str, Scores]]  # by title and data set


def compare(plan: Plan) -> Report:
    tables: Tables = {}
    for runner in plan.runners():
        column = {model: _scores(plan, runner, model, {}) for model in plan.models}
        tables.setdefault(TASK_TITLES[runner.task], {})[runner.dataset] = column
    return Report(_texts(tables), report.dot_plot(_columns(tables)))


def manifolds(plan: Plan) -> Report:
    tables = _variants(plan, _ABLATIONS)
    return Report(_texts(tables), report.dot_plot(_columns(tables)))


def coreset(plan: Plan) -> Report:
    tables = _variants(plan, {f"K = {size}": {"coreset_size": size} for size in _CORESET_SIZES})
    columns = {title: column for title, column in _columns(tables).items() if any(column.values())}
    figure, grid = report.panels(list(columns), 3)
    for axes, column in zip(grid, columns.values(), strict=True):
        points = [
            (size, statistics.fmean(scores), statistics.pstdev(scores))
            for size, scores in zip(_CORESET_SIZES, column.values(), strict=True)
            if scores
        ]
        sizes, means, deviations = zip(*points, strict=True)
        axes.errorbar(sizes, means, deviations, marker="o", capsize=3)
        axes.set_xlabel("coreset size K")
    figure.supylabel("test score (%)", fontsize="medium")
    return Report(_texts(tables), figure)


def _variants(plan: Plan, changes: Mapping[str, dict[str, Any]]) -> Tables:
    """Scores each change of the settings that were tuned for the whole model."""
    tables: Tables = {}
    for runner, model in itertools.product(plan.runners(), plan.models):
        column = {name: _scores(plan, runner, model, change) for name, change in changes.items()}
        tables.setdefault(f"{TASK_TITLES[runner.task]}, {model}", {})[runner.dataset] = column
    return tables


def _scores(plan: Plan, runner: Runner, model: str, change: dict[str, Any]) -> list[float]:
    settings = dataclasses.replace(runner.settings(model), **change)
    jobs = (runner.job(model, seed, settings) for seed in range(plan.seeds))
    return report.percent(plan.records(runner, jobs))


def _texts(tables: Tables) -> list[str]:
    return [report.score_table(title, columns) for title, columns in tables.items()]


def _columns(tables: Tables) -> dict[str, Scores]:
    return {
        f"{dataset} {title}": column
        for title, columns in tables.items()
        for dataset, column in columns.items()
    }
