"""`fmgnn-fast profile`."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from fmgnn_fast.app.cli import _common, _files
from fmgnn_fast.app.cli._common import DEFAULT_ROOT, Device, Root
from fmgnn_fast.app.files.layout import Layout
from fmgnn_fast.app.files.replacing import check_outputs
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.diagnostics import measure, profiling
from fmgnn_fast.diagnostics.profiling import OpCost

_DEFAULT_NODES = 100_000
_DEFAULT_DEGREE = 10
_LEAST_SHARE = 0.005  # of the time; torch's ops below it share one row


def profile(
    graph: Annotated[
        str | None, typer.Argument(help="Name a data set, or a table with a row for each edge.")
    ] = None,
    *,
    dataset: Annotated[str | None, Option(help=f"Use one of {_common.DATASETS}.")] = None,
    root: Root = DEFAULT_ROOT,
    nodes: Annotated[
        int | None, Option(min=2, help="Generate a graph with this many nodes.")
    ] = None,
    edges: Annotated[
        int | None, Option(min=0, help="Generate this many edges, counting both directions.")
    ] = None,
    hidden: Annotated[int, Option(help="A node has this many numbers in each manifold.")] = 64,
    layers: Annotated[int, Option(help="Stack this many layers.")] = 2,
    coreset_size: Annotated[int, Option(help="Use this many landmarks.")] = 100,
    dropout: Annotated[float, Option(help="Drop this share of each layer's inputs.")] = 0.0,
    steps: Annotated[int, Option(min=1, help="Measure this many steps.")] = 3,
    trace: Annotated[Path | None, Option(help="Write a trace for Perfetto to this file.")] = None,
    files: _files.FileOptions,
    device: Device = "auto",
) -> None:
    """Show where a training step's time and memory go, op by op.

    With no graph given, one of 100,000 nodes and a million edges is generated, with hubs.
    """
    if (graph is not None) + (dataset is not None) + ((nodes, edges) != (None, None)) > 1:
        _common.fail("give one graph: a file or name, or --dataset, or --nodes and --edges")
    check_outputs([trace], [Path(graph)] if graph else [])
    target, backend = _common.find_device(device)
    from fmgnn_fast.app.data import datasets
    from fmgnn_fast.app.data.generated import generate
    from fmgnn_fast.app.experiments.timing import fused_step, read_for_timing

    settings = Settings(hidden, layers, coreset_size=coreset_size, dropout=dropout)
    # A folder with a data set's name holds its download, and any other holds parts of Parquet.
    if graph and (Path(graph).is_file() or graph.lower() not in map(str.lower, datasets.NAMES)):
        if not Path(graph).exists():
            _common.fail(f"there is no file {graph}, and it is none of {_common.DATASETS}")
        data = read_for_timing(Path(graph), files.as_layout(Layout()), files.as_dialect())
    elif name := graph or dataset:
        data = datasets.load(name, root)
    else:
        nodes = nodes or _DEFAULT_NODES
        data = generate(nodes, _DEFAULT_DEGREE * nodes if edges is None else edges, device=target)
    data = data.to(target)
    step = fused_step(data, settings)
    (seconds,) = measure.median_seconds([step], target, steps)
    with measure.track_memory(target) as memory:
        step()
    costs = profiling.op_costs(step, target, steps)
    typer.echo(
        f"{data.num_nodes:,} nodes, {data.num_edges:,} edges, {data.x.shape[1]:,} features; "
        f"back end {backend} on {target}"
    )
    typer.echo(
        f"One step takes {seconds * 1e3:,.1f} ms and, beyond its inputs, "
        f"{memory.peak / 1e6:,.1f} MB at its peak.\n"
    )
    _print_costs(costs)
    original = torch.ones(data.num_nodes, len(settings.curvatures), hidden, device=target)
    (copy,) = measure.median_seconds([original.clone], target, 5)
    typer.echo(
        "\nGB/s counts each argument and result once. "
        f"A copy of one layer's state reaches {2 * original.nbytes / copy / 1e9:,.1f} GB/s."
    )
    if trace is not None:
        profiling.write_trace(step, trace)
        typer.echo(f"Open {trace} at https://ui.perfetto.dev")


def _print_costs(costs: dict[str, OpCost]) -> None:
    total = sum(costs.values(), OpCost())
    minor = [
        name
        for name, cost in costs.items()
        if name.startswith("aten::") and cost.seconds < _LEAST_SHARE * total.seconds
    ]
    rows = {name: cost for name, cost in costs.items() if name not in minor}
    if minor:
        rows[f"{len(minor)} other ops"] = sum((costs[name] for name in minor), OpCost())
    _common.print_table(
        ("op", "calls", "ms", "share", "MB allocated", "GB/s"),
        (
            (
                name,
                f"{cost.calls:.0f}",
                f"{cost.seconds * 1e3:,.2f}",
                f"{cost.seconds / total.seconds:.1%}",
                f"{cost.allocated / 1e6:,.1f}",
                f"{cost.moved / max(cost.seconds, 1e-9) / 1e9:,.1f}",
            )
            for name, cost in (rows | {"all ops": total}).items()
        ),
    )
