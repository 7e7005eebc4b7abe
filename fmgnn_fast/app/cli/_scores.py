"""What `fmgnn-fast train` says of a model's scores, as JSON and in words."""

from __future__ import annotations

import statistics
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import typer

from fmgnn_fast.app.cli import _common

if TYPE_CHECKING:
    from fmgnn_fast.app.data.dataset import Dataset
    from fmgnn_fast.app.files.label import Label
    from fmgnn_fast.app.train.model import Model

_METRICS = {
    "f1": "F1",
    "auc": "AUC",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "mae": "MAE",
    "r2": "R²",
    "mean_score": "mean score",
    "recall_at_10": "recall at 10",
}
_FURTHER = ("recall_at_10", "r2", "accuracy", "auc", "macro_f1")  # beside the model's own metric
_ERRORS = ("mae",)  # lower is better, and they have the label's units
_UNEVEN = 2  # the labels of the largest class, over those of the smallest


def summary(model: Model) -> dict[str, Any]:
    """Returns the scores over all seeds. One is None if nothing was held out for it."""
    tests, vals = ([run[k] for run in model.runs if run[k] is not None] for k in ("test", "val"))
    report, parts = model.report, getattr(model.target, "parts", {})
    for name, own in report.get("labels", {}).items():
        own["metric"] = parts[name].metric
    return {
        "metric": model.scores["metric"],
        "test_mean": statistics.fmean(tests) if tests else None,
        "test_std": statistics.pstdev(tests) if tests else None,
        "test_runs": tests,
        "val_mean": statistics.fmean(vals) if vals else None,
        # A model of format version 1 has no report.
        **{"test_count": None, "test_interval": None, "baselines": {}} | report,
    }


def print_scores(
    result: dict[str, Any], model: Model, settings: dict[str, Any], as_table: bool
) -> None:
    name, backend = result["dataset"], f"(back end: {result['backend']})"
    if result["test_mean"] is None:
        typer.echo(f"{name}: too small to hold out a test, or split without one: there is no score")
        return
    figure = partial(_figure, result["metric"])
    score = f"{name}: test {result['metric']} {figure(result['test_mean'])}"
    if as_table:
        _common.print_table(
            ("seed", "best epoch", "validation", "test"),
            (
                (str(seed), str(run["epoch"]), figure(run["val"]), figure(run["test"]))
                for seed, run in enumerate(model.runs, settings["seed"])
            ),
        )
        typer.echo(f"{score} ± {figure(result['test_std'])} {backend}")
    else:
        val = "" if settings["folds"] else f" validation {figure(model.scores['val'])},"
        typer.echo(f"{score},{val} epoch {model.scores['epoch']} {backend}")


def print_comparison(result: dict[str, Any], folds: int, data: Dataset) -> None:
    """Prints the size of the test and its interval, the baselines, and which of them win."""
    if not result["test_count"]:
        return
    noun = "graphs" if result["task"] == "graph" else "nodes"
    own = result | {"test": result["test_mean"]}
    tested = "links, and as many pairs without one" if result["task"] == "link" else noun
    if folds:
        tested += f", by cross-validation in {folds} folds; the model then learned from all"
    labels = {} if result["task"] == "link" else {label.name: label for label in data.every_label}
    typer.echo(f"Tested on {own['test_count']:,} {tested}. {_interval_of(own)}\n")
    _print_table(
        own, result["model"], next(iter(labels.values())) if len(labels) == 1 else None, noun
    )
    for name, of_label in result.get("labels", {}).items():
        count = of_label["test_count"]
        typer.echo(f"\n{name}, tested on {count:,} {noun}. {_interval_of(of_label)}\n")
        _print_table(of_label, result["model"], labels[name], noun)


def _interval_of(report: dict[str, Any]) -> str:
    low, high = (_figure(report["metric"], bound, 3) for bound in report["test_interval"])
    return f"The 95 % interval is {low} to {high}."


def _print_table(report: dict[str, Any], model: str, label: Label | None, noun: str) -> None:
    """Prints one label's scores, or those of all or of links, and what else is known of them."""
    from fmgnn_fast.app.train.baselines import title

    columns = {report["metric"]: (report["test"], report["baselines"])}
    columns |= {k: (report[k], report[f"{k}_baselines"]) for k in _FURTHER if k in report}
    if label and label.kind == "classes":
        sizes = np.unique(label.values[label.is_known], return_counts=True)[1]
        if sizes.max() < _UNEVEN * sizes.min():
            del columns["macro_f1"]
    names = {name: title(name) for name in report["baselines"]}
    if label and label.kind == "tags":
        names["majority"] = "the commonest tags"
    rows = [(model, *(_figure(metric, own) for metric, (own, _) in columns.items()))]
    for name, words in names.items():
        rows.append((words, *(_figure(k, theirs.get(name)) for k, (_, theirs) in columns.items())))
    _common.print_table(("", *(_METRICS.get(metric, metric) for metric in columns)), rows)
    for metric, (own, others) in columns.items():
        sign = -1 if metric in _ERRORS else 1
        best = max(others, key={name: sign * score for name, score in others.items()}.__getitem__)
        if sign * others[best] > sign * own:
            typer.echo(
                f"A baseline wins: {names[best]} has a better {_METRICS.get(metric, metric)} than "
                f"{model}, {_figure(metric, others[best])} against {_figure(metric, own)}."
            )
    if "coverage" in report:
        typer.echo(f"The 90 % prediction intervals hold {report['coverage']:.1%} of these labels.")
    if "unlabelled_accuracy" in report:
        low, high = report["unlabelled_interval"]
        typer.echo(
            f"The classes seem to have other shares among the unlabelled {noun}. Expect an "
            f"accuracy of {report['unlabelled_accuracy']:.3f} ({low:.3f} to {high:.3f})."
        )


def _figure(metric: str, score: float | None, decimals: int = 4) -> str:
    """An error has the label's units, so it keeps its leading digits at any size."""
    if score is None:
        return "none"
    if metric not in _ERRORS:
        return f"{score:.{decimals}f}"
    return f"{score:,.0f}" if 10**decimals <= score < 1e15 else f"{score:.{decimals + 1}g}"
