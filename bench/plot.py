"""Times a training step against the size of the graph, and redraws docs/scaling.svg.

python bench/plot.py [--device cuda] [--out PATH]
"""

import json
import os
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from harness import graphs, models, runner
from harness.comparison import Comparison
from harness.plan import Plan
from harness.report import describe_machine
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter

from fmgnn_fast.diagnostics.measure import select_device

_DEFAULT_OUT = Path(__file__).parent.parent / "docs" / "scaling.svg"
_DEGREE, _DROPOUT = 10, 0.5
_SLOWEST_SECONDS = 4.0  # a rival that takes longer stays out of the larger sizes

Curves = dict[str, dict[int, float]]  # seconds, by contender and number of nodes


def main(
    device: Annotated[str, typer.Option(help="cpu, cuda or auto.")] = "auto",
    nodes: Annotated[str, typer.Option(help="The sizes.")] = "3000,10000,30000,100000,300000",
    out: Annotated[Path, typer.Option(help="The figures go beside it, as JSON.")] = _DEFAULT_OUT,
) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    plan = Plan(select_device(device), rounds=3, dropout=_DROPOUT)
    machine, curves = describe_machine(plan), measure(plan, sorted(map(int, nodes.split(","))))
    out.with_suffix(".json").write_text(
        json.dumps({"machine": machine, "seconds": curves}, indent=1)
    )
    draw(curves, machine, out)


def measure(plan: Plan, sizes: list[int]) -> Curves:
    variant = plan.variants[0]
    settings = models.step_settings(plan, variant)
    curves: Curves = {}
    for nodes in sizes:
        data, about = graphs.load(graphs.Shape(nodes, _DEGREE * nodes), plan, variant.dtype)
        rivals = [
            models.baseline(data, settings, plan, "eager")._replace(name="FMGNN in plain PyTorch"),
            models.gcn(data, settings, csr=False),
            models.gcn(data, settings, csr=True),
        ]
        rivals = [r for r in rivals if max(curves.get(r.name, {0: 0}).values()) < _SLOWEST_SECONDS]
        contenders = [models.ours(data, settings, plan)[0], *rivals]
        parity = models.model_parity(plan, variant, sparse=False)
        for row in runner.run(Comparison(about, parity, contenders, [data.x]), plan):
            name = "FMGNN in fmgnn-fast" if row.kind == "ours" else row.name
            if row.seconds is not None:
                curves.setdefault(name, {})[nodes] = row.seconds
            typer.echo(f"{nodes:>10,} nodes  {name:<24}{row.note or f'{row.seconds:.4f} s'}")
        runner.release_memory()
    return curves


def draw(curves: Curves, machine: dict[str, Any], out: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, curve), marker in zip(curves.items(), "os^v", strict=False):
        style = "-" if "FMGNN" in name else "--"
        axes.loglog(list(curve), list(curve.values()), style, marker=marker, label=name)
    cpu = f"{machine['processor']}, {machine['threads']} threads"
    axes.set(
        title=f"One training step ({cpu if machine['device'] == 'CPU' else machine['device']})",
        xlabel=f"nodes, with {_DEGREE} edges each (d = 64, K = 100, 2 layers, dropout {_DROPOUT})",
        ylabel="seconds",
    )
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fmgnn"}):
        figure.savefig(out, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
