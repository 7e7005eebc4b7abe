"""What `fmgnn-fast train` says of a model's scores, as JSON and in words."""

from __future__ import annotations

import statistics
from typing import TYPE_CHECKING, Any

import numpy as np
import typer

from fmgnn_fast.app.cli import _common

if TYPE_CHECKING:
    from fmgnn_fast.app.train.model import Model

_METRICS = {"f1": "F1", "auc": "AUC", "macro_f1": "macro-F1", "recall_at_10": "recall at 10"}
_UNEVEN = 2  # the labels of the largest class, over those of the smallest


def summary(model: Model) -> dict[str, Any]:
    """Returns the scores over all seeds. One is None if nothing was held out for it."""
    tests, vals = ([run[k] for run in model.runs if run[k] is not None] for k in ("test", "val"))
    return {
        "metric": model.scores["metric"],
        "test_mean": statistics.fmean(tests) if tests else None,
        "test_std": statistics.pstdev(tests) if tests else None,
        "test_runs": tests,
        "val_mean": statistics.fmean(vals) if vals else None,
        # A model of format version 1 has no report.
        **{"test_count": None, "test_interval": None, "baselines": {}} | model.report,
    }


def print_scores(
    result: dict[str, Any], model: Model, settings: dict[str, Any], as_table: bool
) -> None:
    name, backend = result["dataset"], f"(back end: {result['backend']})"
    if result["test_mean"] is None:
        typer.echo(f"{name}: too small to hold out a test, or split without one: there is no score")
        return
    score = f"{name}: test {result['metric']} {result['test_mean']:.4f}"
    if as_table:
        _common.print_table(
            ("seed", "best epoch", "validation", "test"),
            (
                (str(seed), str(run["epoch"]), _figure(run["val"]), _figure(run["test"]))
                for seed, run in enumerate(model.runs, settings["seed"])
            ),
        )
        typer.echo(f"{score} ± {result['test_std']:.4f} {backend}")
    else:
        val = "" if settings["folds"] else f" validation {_figure(model.scores['val'])},"
        typer.echo(f"{score},{val} epoch {model.scores['epoch']} {backend}")


def print_comparison(result: dict[str, Any], folds: int, y: np.ndarray | None) -> None:
    """Prints the size of the test and its interval, the baselines, and which of them win."""
    from fmgnn_fast.app.train.baselines import NAMES

    if not result["test_count"]:
        return
    count, (low, high), model = result["test_count"], result["test_interval"], result["model"]
    tested = f"{count:,} links, and as many pairs without one"
    rows = {result["metric"]: (result["test_mean"], result["baselines"])}
    if result["task"] == "link":
        rows["recall_at_10"] = result["recall_at_10"], result["recall_at_10_baselines"]
    else:
        assert y is not None
        tested = f"{count:,} nodes"
        if folds:
            tested += f", by cross-validation in {folds} folds; the model then learned from all"
        sizes = np.unique(y[y >= 0], return_counts=True)[1]
        if sizes.max() >= _UNEVEN * sizes.min():
            rows["macro_f1"] = result["macro_f1"], result["macro_f1_baselines"]
    typer.echo(f"Tested on {tested}. The 95 % interval is {low:.3f} to {high:.3f}.\n")
    titles = [_METRICS.get(metric, metric) for metric in rows]
    table = [(model, *(_figure(own) for own, _ in rows.values()))]
    table += [(NAMES[k], *(_figure(of[k]) for _, of in rows.values())) for k in result["baselines"]]
    _common.print_table(("", *titles), table)
    for title, (own, others) in zip(titles, rows.values(), strict=True):
        if others[best := max(others, key=others.get)] > own:
            typer.echo(
                f"A baseline wins: {NAMES[best]} has a better {title} than {model}, "
                f"{others[best]:.4f} against {own:.4f}."
            )


def _figure(score: float | None) -> str:
    return "none" if score is None else f"{score:.4f}"
