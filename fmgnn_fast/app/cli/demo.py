"""`fmgnn-fast demo`."""

from typing import Annotated

import typer

from fmgnn_fast.app.cli import _common

_TIMED_ROUNDS = 7


def demo(
    device: _common.Device = "auto",
    epochs: Annotated[int, typer.Option(min=1, help="Train for at most this many epochs.")] = 100,
) -> None:
    """Train on a generated graph, and time a step on the kernels beside plain PyTorch."""
    target, backend = _common.find_device(device)
    from fmgnn_fast.app.data import datasets
    from fmgnn_fast.app.experiments import presets, timing
    from fmgnn_fast.app.train.fitting import fit
    from fmgnn_fast.diagnostics import matmul, measure

    data = datasets.load(datasets.GENERATED, _common.DEFAULT_ROOT)
    settings = presets.tuned(datasets.GENERATED, "node")
    typer.echo(
        f"FMGNN on a generated graph: {data.num_nodes:,} nodes, {data.num_edges:,} edges, "
        f"{int(data.y.max()) + 1} classes"
    )
    graph = presets.public_graph(datasets.GENERATED, _common.DEFAULT_ROOT, "node")
    model = fit(graph, device=target, progress=True, epochs=epochs)
    typer.echo(f"Test accuracy: {model.scores['test']:.3f}\n")

    data = data.to(target)
    steps = [timing.fused_step(data, settings), timing.plain_step(data, settings)]
    if target.type == "cpu":  # plain PyTorch gets its best time, on its own BLAS or a faster one
        steps.append(matmul.fastest_matmul()(steps[1]))
    fused, *others = measure.median_seconds(steps, target, _TIMED_ROUNDS)
    plain = min(others)
    _common.print_table(
        (f"One training step on {target}", "ms", "speed"),
        [
            ("plain PyTorch", f"{plain * 1e3:.1f}", "1.0x"),
            (f"fmgnn-fast, back end {backend}", f"{fused * 1e3:.1f}", f"{plain / fused:.1f}x"),
        ],
    )
    if backend == "reference":
        typer.echo("The reference back end has no kernels. `fmgnn-fast check` lists the others.")
