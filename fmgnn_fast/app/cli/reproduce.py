"""`fmgnn-fast reproduce`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from tqdm import tqdm
from typer import Argument, Option

from fmgnn_fast.app.cli import _common
from fmgnn_fast.app.cli._common import DEFAULT_ROOT, Device, Root, split_names

Name = Literal["scores", "manifolds", "coreset", "stability", "ablation", "delta", "tune"]


def reproduce(
    experiment: Annotated[Name, Argument(help="Name the experiment to run.")],
    dataset: Annotated[str, Option(help="Run only these graphs, as in Cora,Airport.")] = "",
    task: Annotated[Literal["node", "link"] | None, Option(help="Run only this task.")] = None,
    model: Annotated[str, Option(help="Run only these models, as in gcn,fmgnn.")] = "",
    seeds: Annotated[
        int | None,
        Option(
            min=1,
            help="Make this many runs for each score.",
            show_default="5; stability and ablation 10",
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help="With tune, try this many settings for each model.")
    ] = None,
    root: Root = DEFAULT_ROOT,
    out: Annotated[Path, Option(help="Keep the runs, tables and plots in this folder.")] = Path(
        "results"
    ),
    device: Device = "auto",
    compute: Annotated[
        bool, Option(help="Make the missing runs. --no-compute shows only the finished ones.")
    ] = True,
) -> None:
    """Run an experiment of the paper, and write its table and plot.

    \b
    scores     compares all models on all graphs.
    manifolds  trains on each manifold alone, on each pair, and without fusion.
    coreset    varies the number of landmarks.
    stability  measures how far embeddings and scores move with the seed.
    ablation   goes from a GCN to the paper's model a change at a time, on validation data.
    delta      measures how much each graph is like a tree (Gromov's δ).
    tune       searches for settings, which later experiments in --out then use.
               It needs the extra fmgnn-fast[tune].

    Every finished run is kept in --out, so the same command goes on where it was stopped.
    """
    if trials and experiment != "tune":
        _common.fail("--trials is for tune")
    if not compute and experiment == "tune":
        _common.fail("tune takes no --no-compute")
    if seeds and experiment in ("tune", "delta"):
        _common.fail(f"{experiment} takes no --seeds")
    if experiment == "tune":
        try:
            from fmgnn_fast.app.experiments import tuning
        except ModuleNotFoundError as error:  # it names the extra
            _common.fail(error)
    place, _ = _common.find_device(device)
    from fmgnn_fast.app.data.datasets import canonical_name
    from fmgnn_fast.app.experiments.catalog import EXPERIMENTS
    from fmgnn_fast.app.experiments.plan import Plan
    from fmgnn_fast.app.experiments.runner import Runner

    usual = EXPERIMENTS["scores" if experiment == "tune" else experiment]
    failures: list[str] = []
    with tqdm(unit="run", disable=not compute) as bar:

        def show(description: str) -> None:
            bar.set_description(description)
            bar.update()

        plan = Plan(
            [canonical_name(name) for name in split_names(dataset) or usual.datasets],
            [task] if task else usual.tasks,
            _models(split_names(model), usual.allowed_models, experiment) or usual.models,
            seeds or usual.seeds,
            partial(Runner, root=root, out=out, device=place, compute=compute, on_run=show),
            failures.append,
        )
        if experiment == "tune":
            for runner in plan.runners():
                plan.attempt(runner, partial(tuning.tune, runner, plan.models, trials))
            message = f"The settings are in {out / 'settings'}"
        else:
            report = usual.run(plan)
            report.write(out / experiment)
            message = f"{report.text}\n\nWrote {out / experiment}.md and .svg"
    typer.echo(message)
    if failures:
        _common.fail("\n".join(["these were left out:", *dict.fromkeys(failures)]))


def _models(names: Sequence[str], allowed: Sequence[str], experiment: str) -> list[str]:
    """Checks the names, and puts them in the tables' order, with Hybrid-GCN after its parts."""
    if unknown := [name for name in names if name not in allowed]:
        takes = ", ".join(allowed) or "none"
        raise ValueError(f"{experiment} has no model {unknown[0]!r}: it takes {takes}")
    return [name for name in allowed if name in names]
