"""`fmgnn-fast profile`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from typer import Option

from fmgnn_fast.app.cli import _common, _files
from fmgnn_fast.app.cli._common import DEFAULT_ROOT, Device, Root
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.files.layout import Layout
from fmgnn_fast.app.files.replacing import check_outputs, replacing
from fmgnn_fast.app.train.settings import MODELS, Settings, recipe
from fmgnn_fast.diagnostics import profiling

if TYPE_CHECKING:
    from torch_geometric.data import Data

    from fmgnn_fast.app.train.network import Network

_DEFAULT_NODES = 100_000
_DEFAULT_DEGREE = 10
_SHOWN_SETTINGS = ("hidden", "layers", "hops", "dropout", "batch_size")


def profile(
    graph: Annotated[
        str | None,
        typer.Argument(help="Name a data set, a table with a row for each edge, or a saved model."),
    ] = None,
    *,
    model: Annotated[
        str | None, Option(help=f"Take a saved model's folder, or one of {', '.join(MODELS)}.")
    ] = None,
    dataset: Annotated[str | None, Option(help=f"Use one of {_common.DATASETS}.")] = None,
    root: Root = DEFAULT_ROOT,
    nodes: Annotated[
        int | None, Option(min=2, help="Generate a graph with this many nodes.")
    ] = None,
    edges: Annotated[
        int | None, Option(min=0, help="Generate this many edges, counting both directions.")
    ] = None,
    hidden: Annotated[
        int | None, Option(help="A node has this many numbers in each manifold.")
    ] = None,
    layers: Annotated[int | None, Option(help="Stack this many layers.")] = None,
    coreset_size: Annotated[int | None, Option(help="Use this many landmarks.")] = None,
    dropout: Annotated[float | None, Option(help="Drop this share of each layer's inputs.")] = None,
    steps: Annotated[int, Option(min=1, help="Measure this many steps.")] = 3,
    trace: Annotated[Path | None, Option(help="Write a trace for Perfetto to this file.")] = None,
    files: _files.FileOptions,
    device: Device = "auto",
) -> None:
    """Show where a training step's time and memory go, op by op.

    By default the step is that of the benchmarks: nn.FMGNN with 2 layers of 64, 100 landmarks and
    no dropout. With a model's name it is the step that train takes, on the defaults that it would
    choose for your own graph. A saved model brings its weights, settings and task. It gets random
    features unless the graph's fit, and its folder is not changed.

    With no graph given, one with hubs and 10 edges for each node is generated. It has as many
    nodes as a saved model was trained on, or else 100,000.
    """
    if graph and _is_saved_run(graph):
        if model:
            _common.fail(f"give one model: the folder {graph}, or --model {model}")
        graph, folder = None, graph
    else:
        folder = model if model and model not in MODELS and Path(model).is_dir() else None
    if (graph is not None) + (dataset is not None) + ((nodes, edges) != (None, None)) > 1:
        _common.fail("give one graph: a file or name, or --dataset, or --nodes and --edges")
    sizes = {"hidden": hidden, "layers": layers, "coreset_size": coreset_size, "dropout": dropout}
    given: dict[str, Any] = {name: value for name, value in sizes.items() if value is not None}
    if folder and given:
        option = next(iter(given)).replace("_", "-")
        _common.fail(f"a saved model has its own settings: leave out --{option}")
    if not folder and model:
        if model not in MODELS:
            _common.fail(f"--model {model} is no folder, and none of {', '.join(MODELS)}")
        given["model"] = model
    recipe(given)  # a bad setting is named before any work on the graph
    check_outputs([trace], [Path(graph)] if graph else [])
    target, backend = _common.find_device(device)

    saved = _load_networks(folder, target) if folder else []
    nodes = nodes or (saved[0].nodes if saved else _DEFAULT_NODES)
    data = _read(graph or dataset, graph is not None, root, files, nodes, edges)
    step, settings = _training_step(data, saved, given, target)
    found = profiling.profile(step, steps)
    features = "no" if data.x is None else f"{data.x.shape[1]:,}"
    shown = [f"{name}={getattr(settings, name)}" for name in _SHOWN_SETTINGS]
    typer.echo(
        f"{data.num_nodes:,} nodes, {data.num_edges:,} edges, {features} features; "
        f"back end {backend} on {target}\n"
        f"{settings.model}: {', '.join(item for item in shown if not item.endswith('=None'))}\n"
        f"{found}"
    )
    if trace is not None:
        with replacing(trace) as partial:
            profiling.write_trace(step, partial)
        typer.echo(f"Open {trace} at https://ui.perfetto.dev")


def _is_saved_run(name: str) -> bool:
    return any(Slot(name, slot).exists() for slot in ("model", "checkpoint"))


def _load_networks(folder: str, device: torch.device) -> list["Network"]:
    if any(Slot(folder, slot).kind() != "network" for slot in ("model", "checkpoint")):
        _common.fail(
            f"{folder} holds an embedding: a table of points, with no network to profile. "
            "Give a folder that train wrote, or profile a step of your own with fmgnn_fast.profile"
        )
    from fmgnn_fast.app.loading import load
    from fmgnn_fast.app.train.model import Model

    model = load(folder, device)
    assert isinstance(model, Model)
    return model.networks


def _read(
    name: str | None,
    may_be_file: bool,
    root: Path,
    files: _files.FileOptions,
    nodes: int,
    edges: int | None,
) -> "Data":
    """The graph of this name or, with none, a generated one."""
    from fmgnn_fast.app.data import datasets
    from fmgnn_fast.app.data.generated import generate
    from fmgnn_fast.app.experiments.timing import read_for_timing

    if name is None:
        return generate(nodes, _DEFAULT_DEGREE * nodes if edges is None else edges)
    # A folder with a data set's name holds its download, and any other holds parts of Parquet.
    if may_be_file and (Path(name).is_file() or name.lower() not in map(str.lower, datasets.NAMES)):
        if not Path(name).exists():
            _common.fail(f"there is no file {name}, and it is none of {_common.DATASETS}")
        return read_for_timing(Path(name), files.as_layout(Layout()), files.as_dialect())
    return datasets.load(name, root)


def _training_step(
    data: "Data", saved: list["Network"], given: dict[str, Any], device: torch.device
) -> tuple[Callable[[], object], Settings]:
    from fmgnn_fast.app.experiments import model_steps, timing

    if saved:
        return model_steps.of_saved_model(data, saved)
    if "model" in given:
        return model_steps.of_named_model(data, given, device)
    settings = Settings(**given)
    return timing.fused_step(data.to(device), settings), settings
