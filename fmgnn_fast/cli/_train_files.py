"""`fmgnn-fast train --edges`: one model, on the user's own graph."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Option

from fmgnn_fast.cli import _common, _files

Edges = Annotated[Path | None, Option(help="Train on this graph: CSV, TSV or Parquet.")]
Label = Annotated[str | None, Option(help="The nodes' column of classes; a cell may be empty.")]
Features = Annotated[str | None, Option(help="Columns, as in age,size; by default all others.")]
Directed = Annotated[bool, Option("--directed", help="Messages go only from source to target.")]
Out = Annotated[Path | None, Option(help="The folder for checkpoints and the model.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")]
Seed = Annotated[int | None, Option(min=0, help="Of the split and of all that is random.")]
BatchSize = Annotated[int | None, Option(min=1, help="Train on sampled batches of this size.")]
Neighbors = Annotated[int | None, Option(min=1, help="Sample this many edges into each node.")]
MaxBatches = Annotated[int | None, Option(min=1, help="End an epoch after this many batches.")]

_COLUMNS = ("source", "target", "weight", "label")
_DIALECT = ("delimiter", "header", "comments", "decimal_comma", "encoding")
# These options mean nothing without --edges.
_OPTIONS = (
    *("edges", "nodes", "id_column", "features", *_COLUMNS, *_DIALECT, "directed"),
    *("out", "resume", "seed", "batch_size", "neighbors", "max_batches"),
)


def given_options(context: typer.Context) -> dict[str, Any]:
    """The options of `train` that the user gave, less those that only repeat a default."""
    given = {
        option.name: context.params[option.name]
        for option in context.command.params
        if option.name and str(context.params[option.name]) != str(option.default)
    }
    if "edges" not in given and (stray := [name for name in _OPTIONS if name in given]):
        _common.fail(f"{_flag(stray[0])} needs --edges")
    return given


def train_on_files(options: dict[str, Any], device: torch.device, backend: str) -> None:
    from fmgnn_fast.io import reading
    from fmgnn_fast.io.layout import Layout
    from fmgnn_fast.pipeline import fitting, ranks
    from fmgnn_fast.pipeline.settings import Settings

    names = [field.name for field in dataclasses.fields(Settings)]
    known = (*names, *_OPTIONS, "task", "as_json", "device")
    if stray := [name for name in options if name not in known]:
        _common.fail(f"{_flag(stray[0])} cannot be used with --edges")
    task = options.get("task", "node" if "label" in options else "link")
    _check(options, task)
    edges, nodes, out = (
        Path(options[k]) if k in options else None for k in ("edges", "nodes", "out")
    )
    assert edges is not None
    features = options.get("features")
    layout = Layout(
        **{name: options[name] for name in _COLUMNS if name in options},
        id=options.get("id_column"),
        features=None if features is None else [*filter(None, map(str.strip, features.split(",")))],
    )
    dialect = _files.dialect(**{name: options[name] for name in _DIALECT if name in options})

    with _common.user_errors():
        settings = dataclasses.asdict(Settings(**{k: options[k] for k in names if k in options}))
        data = reading.read_graph(edges, nodes, layout, dialect, directed="directed" in options)
        if ranks.is_first():
            typer.echo(data.describe(), err=True)
        resume = "resume" in options
        model = fitting.fit(
            data, task, out=out, resume=resume, device=device, progress=True, **settings
        )
    if not ranks.is_first():
        return
    metric, val, test = (model.scores[key] for key in ("metric", "val", "test"))
    if "as_json" in options:
        result = {
            "dataset": str(edges),
            "task": task,
            "model": "fmgnn",
            "metric": metric,
            "test_mean": test,
            "test_std": None if test is None else 0.0,
            "test_runs": [] if test is None else [test],
            "val_mean": val,
            "backend": backend,
            "device": str(device),
            "settings": settings,
        }
        typer.echo(json.dumps(result))
        return
    if val is None or test is None:
        typer.echo(f"{edges}: too small to hold out a test, so there is no score")
    else:
        typer.echo(
            f"{edges}: test {metric} {test:.4f}, validation {val:.4f}, "
            f"epoch {model.scores['epoch']} (back end: {backend})"
        )
    typer.echo(f"Saved the model in {out}" if out else "Pass --out to keep the model.")


def _check(options: dict[str, Any], task: str) -> None:
    if task == "node" and "label" not in options:
        _common.fail("--task node needs --nodes and --label, the column of the classes")
    needs = {"label": "nodes", "features": "nodes", "id_column": "nodes", "resume": "out"}
    for name, needed in (needs | {"neighbors": "batch_size", "max_batches": "batch_size"}).items():
        if name in options and needed not in options:
            _common.fail(f"{_flag(name)} needs {_flag(needed)}")


def _flag(name: str) -> str:
    return "--" + name.removesuffix("_column").replace("_", "-")
