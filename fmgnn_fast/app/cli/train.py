"""`fmgnn-fast train`."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from dataclasses import make_dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fmgnn_fast.app.cli import _common, _files, _scores
from fmgnn_fast.app.cli._common import DEFAULT_ROOT, Device
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.files.layout import Layout
from fmgnn_fast.app.files.names import column
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.train.settings import KINDS, MODELS, OWN_GRAPH, Settings, parse, recipe

if TYPE_CHECKING:
    from fmgnn_fast.app.train.model import TrainedOn

_public = partial(typer.Option, rich_help_panel="A public graph")
_own = partial(typer.Option, rich_help_panel="Your own graph")
_run = partial(typer.Option, rich_help_panel="Runs and results")
_large = partial(typer.Option, rich_help_panel="Large graphs")

# The settings that have a flag of their own, and whose default depends on the graph.
_SETTING_HELP = {
    "The network": {
        "hidden": "A node has this many numbers in each manifold.",
        "layers": "Stack this many layers.",
        "curvatures": "List the curvatures of one to four manifolds.",
        "coreset_size": "A node is described by its distances to this many landmarks.",
        "attention": "The manifolds are weighed by centered, paper or mean attention.",
        "hops": "Each layer sums over the neighbours this many times.",
        "self_weight": "A node keeps this share of its own state at each hop.",
    },
    "Training": {
        "dropout": "Drop this share of each layer's inputs in training.",
        "lr": "Set Adam's learning rate.",
        "weight_decay": "Decay the weights by this much, but never λ or a curvature.",
        "epochs": "Train for at most this many epochs.",
        "patience": "Stop after this many epochs without a better validation score.",
        "folds": "Score labels by cross-validation in this many folds, then fit on all labels. "
        "0 holds out one split.",
        "class_weights": "Give each class the same weight in the loss, however few labels it has.",
    },
}
_FIXED_DEFAULTS = {
    "curvatures": "0,-1,1",
    "attention": "centered",
    "patience": f"{OWN_GRAPH['patience']} with --edges, else tuned",
    "folds": "5 for fewer than 2,000 labels in --nodes, else 0",
    "class_weights": "off",
}


def _setting_flag(group: str, name: str) -> tuple[str, Any, None]:
    default, help = _FIXED_DEFAULTS.get(name, "chosen for the graph"), _SETTING_HELP[group][name]
    option = typer.Option(help=help, show_default=default, rich_help_panel=group)
    kind = str if name == "curvatures" else KINDS[name]
    return name, Annotated[kind | None, option], None


_SettingFlags: Any = make_dataclass(
    "_SettingFlags", [_setting_flag(g, name) for g in _SETTING_HELP for name in _SETTING_HELP[g]]
)

# The flags that mean nothing without another one.
_NEEDS = {
    **dict.fromkeys(
        ("nodes", "graphs", "directed", "bipartite", "split", *_files.FileOptions.__annotations__),
        "edges",
    ),
    **dict.fromkeys(("label", "features", "id", *_files.CellOptions.__annotations__), "nodes"),
    **dict.fromkeys(("neighbors", "max_batches"), "batch_size"),
    "graph_column": "graphs",
    "resume": "out",
}


def train(
    *,
    task: Annotated[
        Literal["node", "link", "graph"] | None,
        typer.Option(
            help="Learn the labels of nodes, links, or the labels of whole graphs.",
            show_default="graph for --graphs, link for --edges without --label, else node",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"The model is one of {', '.join(MODELS)}.", show_default="fmgnn"),
    ] = None,
    device: Device = "auto",
    dataset: Annotated[
        str, _public(help=f"Train on {_common.DATASETS}. The last needs no download.")
    ] = "generated",
    root: Annotated[Path, _public(help=_common.ROOT_HELP)] = DEFAULT_ROOT,
    edges: Annotated[
        Path | None, _own(help="Train on the edges in this CSV, TSV or Parquet file.")
    ] = None,
    nodes: Annotated[
        Path | None, _own(help="This table has a row for each node: its id, features and label.")
    ] = None,
    graphs: Annotated[
        Path | None,
        _own(
            help="To learn whole graphs, this table has a row for each, with its label. A column "
            "graph then says where each edge and node belongs."
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        _own(
            metavar="COLUMN",
            help="This column of --nodes or --graphs holds what to predict: classes, numbers or "
            "lists of tags. An empty cell is no label. It can be repeated.",
        ),
    ] = None,
    features: Annotated[
        list[str] | None,
        _own(
            metavar="COLUMNS",
            help="These columns of --nodes are the features, as in age,size.",
            show_default="all the others",
        ),
    ] = None,
    directed: Annotated[
        bool, _own("--directed", help="Send messages only from an edge's source to its target.")
    ] = False,
    bipartite: Annotated[
        bool | None,
        _own(
            help="The edges lead from users to items, each with ids of their own. Only items are "
            "then suggested.",
            show_default="as the file says or shows",
        ),
    ] = None,
    split: Annotated[
        str | None,
        _own(
            help="This column says train, val or test: in --nodes or --graphs for labels, and in "
            "--edges for links.",
            show_default="a split is drawn",
        ),
    ] = None,
    files: _files.FileOptions,
    id: _files.Id = None,
    graph_column: _files.GraphColumn = None,
    cells: _files.CellOptions,
    flags: _SettingFlags,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            help="Give further settings from docs/training.md, as in scaling=idf,consistency=1.",
            show_default=False,
            rich_help_panel="Training",
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        _large(
            min=1,
            help="Train on sampled mini-batches of this many labels or links.",
            show_default="the whole graph; for --graphs, chosen from their number",
        ),
    ] = None,
    neighbors: Annotated[
        int | None,
        _large(
            min=1,
            help="Sample at most this many edges into a node at each hop.",
            show_default=str(Settings.neighbors),
        ),
    ] = None,
    max_batches: Annotated[
        int | None,
        _large(min=1, help="End an epoch after this many mini-batches.", show_default="all"),
    ] = None,
    check_memory: Annotated[
        bool, _large(help="Refuse a run that is estimated not to fit in the free memory.")
    ] = True,
    seeds: Annotated[
        int,
        _run(
            min=1,
            help="Make this many runs. Keep the one that is best on validation "
            "or, with folds, the first.",
        ),
    ] = 1,
    seed: Annotated[
        int | None,
        _run(
            min=0,
            help="This seeds the first run and its split. Further runs count up from it.",
            show_default="0",
        ),
    ] = None,
    start: Annotated[
        Path | None,
        _run(
            help="Go on from the model in this folder, with its weights, settings and columns. The "
            "graph may have grown. Nothing that this model has learned is tested."
        ),
    ] = None,
    out: Annotated[
        Path | None, _run(help="Save checkpoints, and then the model, in this folder.")
    ] = None,
    resume: Annotated[bool, _run("--resume", help="Go on from the checkpoint in --out.")] = False,
    as_json: Annotated[bool, _run("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a model, stop early on validation, and print its test score beside cheap baselines.

    On a public graph, the defaults are those tuned for that graph, the task and the model. On your
    own they are chosen from the data, and printed.
    """
    given = {name: value for name, value in (locals() | vars(flags)).items() if value is not None}
    present = {name for name, value in given.items() if value is not False}
    present.update(files.given(), cells.given())
    for name, needed in _NEEDS.items():
        is_of_labels = needed == "nodes" and name not in ("features", "id")
        options = [needed, "graphs"] if is_of_labels else [needed]
        if name in present and present.isdisjoint(options):
            _common.fail(f"--{name} needs --{' or --'.join(options)}".replace("_", "-"))
    if edges and (dataset, root) != ("generated", DEFAULT_ROOT):
        flag = "--root" if dataset == "generated" else "--dataset"
        _common.fail(f"{flag} cannot be used with --edges")
    task = task or ("graph" if graphs else "link" if edges and not label else "node")
    if task == "graph" and not (graphs and label):
        _common.fail("whole graphs need --graphs and --label, the column to predict")
    if graphs and (task != "graph" or bipartite):
        _common.fail(
            f"--graphs cannot be used with {'--bipartite' if bipartite else f'--task {task}'}"
        )
    if edges and task == "node" and not label:
        _common.fail("--task node needs --nodes and --label, the column to predict")
    if bipartite and nodes:
        _common.fail("--bipartite learns links from the edges alone, and takes no --nodes")
    place, backend = _common.find_device(device)
    place = ranks.join(place)
    from fmgnn_fast.app.data import datasets
    from fmgnn_fast.app.experiments import presets
    from fmgnn_fast.app.train.fitting import division_for, fit
    from fmgnn_fast.app.train.start import model_in

    overrides = {name: given[name] for name in KINDS if name in given}
    if "curvatures" in overrides:
        overrides["curvatures"] = _parse_curvatures(overrides["curvatures"])
    overrides |= parse(",".join(settings or ()))
    old = model_in(start, Division.among_all()) if start else None
    if old:
        overrides = {"model": old.settings["model"]} | overrides
        directed = directed or old.trained_on.directed
    recipe(overrides)  # a bad setting is named before the graph is read
    with redirect_stdout(sys.stderr), ranks.watching():
        if edges:
            from fmgnn_fast.app.data.reading import read_graph
            from fmgnn_fast.app.data.reading_graphs import read_graphs

            name = str(edges)
            names = None if features is None else _common.split_names(*features)
            layout = Layout(label=label, features=names, bipartite=bipartite, graph=graph_column)
            if start and old:
                layout = _as_in_training(layout, old.trained_on, start)
            if task != "link":
                layout = replace(layout, node_split=split)
            else:
                layout = replace(layout, edge_split=split)
            layout = cells.as_layout(files.as_layout(layout, id))
            dialect, is_link = files.as_dialect(), task == "link"
            if graphs:
                data = read_graphs(edges, nodes, graphs, layout, dialect, directed=directed)
            else:
                data = read_graph(
                    edges,
                    nodes,
                    layout,
                    dialect,
                    directed=directed,
                    to_learn_links=is_link,
                    division=division_for(task),
                )
            if ranks.is_first():
                typer.echo(data.describe(), err=True)
        else:
            name = datasets.canonical_name(dataset)
            data = presets.public_graph(name, root, task)
        how: dict[str, Any] = {"out": out, "resume": resume, "check_memory": check_memory}
        best = fit(
            data, task, start=old, device=place, progress=True, seeds=seeds, **how, **overrides
        )
    if not ranks.is_first():
        return
    used = best.settings | {"seed": overrides.get("seed", 0)}  # the first seed, not the kept one
    about = {"dataset": name, "task": task, "model": used["model"], "backend": backend}
    result = about | _scores.summary(best) | {"device": str(place)}
    if as_json:
        typer.echo(json.dumps(result | {"settings": used}))
        return
    _scores.print_scores(result, best, used, as_table=seeds > 1 or not edges)
    _scores.print_comparison(result, used["folds"], data)
    if out or edges:
        typer.echo(f"Saved the model in {out}" if out else "Pass --out to keep the model.")


def _as_in_training(given: Layout, old: TrainedOn, folder: Path) -> Layout:
    """The features are the old model's, and are encoded as they were for it."""
    with Slot(folder, "model").parsing("model.json does not describe its columns"):
        saved = Layout.saved(old.columns)
    features = (saved.features or given.features) if old.features else ()
    if given.features is not None and {*map(column, given.features)} != {
        *map(column, features or ())
    }:
        raise ValueError(f"the model in {folder} keeps its own features: leave out --features")
    bipartite = given.bipartite or old.users is not None
    graph = given.graph or saved.graph
    return replace(saved, label=given.label, features=features, bipartite=bipartite, graph=graph)


def _parse_curvatures(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise ValueError(f"--curvatures must be numbers, as in 0,-1,1, got {text!r}") from None
