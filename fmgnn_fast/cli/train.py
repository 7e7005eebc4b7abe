"""`fmgnn-fast train`."""

from __future__ import annotations

import dataclasses
import json
import statistics
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from tqdm import tqdm
from typer import Option

from fmgnn_fast.cli import _common, _files, _train_files
from fmgnn_fast.cli._common import DEFAULT_ROOT, Device, Root

if TYPE_CHECKING:
    from torch_geometric.data import Data

    from fmgnn_fast.training.loop import Epoch, Run
    from fmgnn_fast.training.settings import Settings

_DATASETS = "Cora, CiteSeer, PubMed, Photo, Physics, Airport, Disease or generated."
_MODELS = "fmgnn, fmgnn-plain, mlp, hnn, gcn, gat, sage, sgc, hgcn, hgnn, sgcn or hybrid-gcn."


def train(
    context: typer.Context,
    dataset: Annotated[str, Option(help=_DATASETS)] = "generated",
    root: Root = DEFAULT_ROOT,
    task: Annotated[
        Literal["node", "link"] | None, Option(help="Predict classes or links.")
    ] = None,
    model: Annotated[str, Option(help=_MODELS)] = "fmgnn",
    seeds: Annotated[int, Option(min=1, help="The number of runs, seeded 0, 1, ...")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: Device = "auto",
    hidden: Annotated[int | None, Option(help="The width in each manifold.")] = None,
    layers: Annotated[int | None, Option(help="The number of layers.")] = None,
    curvatures: Annotated[str | None, Option(help="One to four, as in 0,-1,1.")] = None,
    coreset_size: Annotated[int | None, Option(help="The number of landmarks.")] = None,
    attention: Annotated[str | None, Option(help="centered, paper or mean.")] = None,
    hops: Annotated[int | None, Option(help="Aggregations in a layer.")] = None,
    self_weight: Annotated[float | None, Option(help="What a node keeps at each hop.")] = None,
    dropout: Annotated[float | None, Option(help="On features and between layers.")] = None,
    lr: Annotated[float | None, Option(help="Adam's learning rate.")] = None,
    weight_decay: Annotated[float | None, Option(help="Adam's weight decay.")] = None,
    epochs: Annotated[int | None, Option(help="The most epochs of a run.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many without gain.")] = None,
    settings: Annotated[str | None, Option(help="Others, as in edge_attention=true.")] = None,
    edges: _train_files.Edges = None,
    nodes: _files.Nodes = None,
    label: _train_files.Label = None,
    out: _train_files.Out = None,
    resume: _train_files.Resume = False,
    seed: _train_files.Seed = None,
    batch_size: _train_files.BatchSize = None,
    neighbors: _train_files.Neighbors = None,
    max_batches: _train_files.MaxBatches = None,
    directed: _train_files.Directed = False,
    source: _files.Source = None,
    target: _files.Target = None,
    weight: _files.Weight = None,
    id_column: _files.Id = None,
    features: _train_files.Features = None,
    delimiter: _files.Delimiter = None,
    header: _files.Header = None,
    comments: _files.Comments = None,
    decimal_comma: _files.DecimalComma = False,
    encoding: _files.Encoding = "utf-8",
) -> None:
    """Train, stop early on validation, and print the test score.

    Settings that are not given take the values tuned for the data set, the task and the model.
    """
    place = _common.find_device(device)
    backend = _common.find_backend(place)
    given = _train_files.given_options(context)
    if edges is not None:
        if curvatures is not None:
            with _common.user_errors():
                given["curvatures"] = _parse_curvatures(curvatures)
        return _train_files.train_on_files(given, place, backend)
    task = task or "node"
    from fmgnn_fast.data import datasets
    from fmgnn_fast.training import hybrid, models
    from fmgnn_fast.training.settings import Settings

    with _common.user_errors(), redirect_stdout(sys.stderr):
        dataset = datasets.canonical_name(dataset)
        overrides = {
            field.name: given[field.name]
            for field in dataclasses.fields(Settings)
            if field.name in given
        }
        if curvatures is not None:
            overrides["curvatures"] = _parse_curvatures(curvatures)
        overrides |= Settings.parse(settings or "")
        models.check_overrides(model, overrides)
        parts = models.HYBRID_PARTS if model == models.HYBRID else ()
        chosen = {
            name: Settings.tuned(dataset, task, name, **overrides) for name in (*parts, model)
        }
        models.build(model, chosen[model], 1, None)  # rejects a bad setting before any download
        data = datasets.load(dataset, root, task).to(place)

        def run_with(seed: int) -> Run:
            trained = [fit_with_bar(data, task, chosen[name], seed, name) for name in parts]
            graph = hybrid.joined(data, map(hybrid.embedding, trained)) if parts else data
            return fit_with_bar(graph, task, chosen[model], seed, model)

        runs = list(map(run_with, range(seeds)))

    metric, scores = runs[0].metric, [run.test for run in runs]
    mean, deviation = statistics.fmean(scores), statistics.pstdev(scores)
    if as_json:
        result = {
            "dataset": dataset,
            "task": task,
            "model": model,
            "metric": metric,
            "test_mean": mean,
            "test_std": deviation,
            "test_runs": scores,
            "val_mean": statistics.fmean(run.best.val for run in runs),
            "backend": backend,
            "device": str(place),
            "settings": dataclasses.asdict(chosen[model]),
        }
        typer.echo(json.dumps(result))
        return
    _common.print_table(
        ("seed", "best epoch", "validation", "test"),
        (
            (str(seed), str(run.best.number), f"{run.best.val:.4f}", f"{run.test:.4f}")
            for seed, run in enumerate(runs)
        ),
    )
    typer.echo(f"{dataset}: test {metric} {mean:.4f} ± {deviation:.4f} (back end: {backend})")


def fit_with_bar(data: Data, task: str, settings: Settings, seed: int, model: str = "fmgnn") -> Run:
    from fmgnn_fast.training.loop import fit

    label = f"{model}, seed {seed}"
    with tqdm(total=settings.epochs, desc=label, unit="epoch", mininterval=0.3) as bar:

        def show(epoch: Epoch) -> None:
            bar.set_postfix(loss=f"{epoch.loss:.3f}", val=f"{epoch.val:.3f}", refresh=False)
            bar.update(epoch.number - bar.n)

        return fit(data, task, settings, seed, show, model_name=model)


def _parse_curvatures(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise ValueError(f"--curvatures must be numbers, as in 0,-1,1, got {text!r}") from None
