"""`fit` where neighbours differ, beside the baselines that it prints. See docs/accuracy.md.

python bench/forms.py planted [--seed 0]
python bench/forms.py minesweeper squirrel_filtered [--tuned] [--flat] [--splits 10] [--root DIR]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from planted import GRAPHS

import fmgnn_fast
from fmgnn_fast.app.experiments.presets import public_graph


def lead(model: fmgnn_fast.Model) -> float:
    """The points by which the test beats the best baseline. The median's MAE is 100."""
    score, others = model.scores["test"], model.report["baselines"]
    if model.scores["metric"] == "mae":
        return 100 * (min(others.values()) - score) / others["median"]
    return 100 * (score - max(others.values()))


def planted(seed: int) -> None:
    for name, graph in GRAPHS.items():
        model = fmgnn_fast.fit(graph.draw(seed), directed=graph.directed)
        metric, score = model.scores["metric"], model.scores["test"]
        print(f"{name}: {metric} {score:.3f}, {lead(model):+.1f} points", flush=True)


def public(name: str, args: argparse.Namespace) -> None:
    graph = public_graph(name, args.root, "node")
    graph.masks = {part: mask[:, : args.splits] for part, mask in graph.masks.items()}
    if not args.tuned:  # as a user's own graph, whose epoch is chosen by accuracy
        graph = replace(graph, tuned=None, published=None)
    start = time.process_time()
    model = fmgnn_fast.fit(graph, **({"curvatures": [0]} if args.flat else {}))
    seconds = (time.process_time() - start) / len(model.runs)
    reports = zip(model.runs, model.reports, strict=True)
    scores = 100 * np.array([report.get("auc", run["test"]) for run, report in reports])
    print(f"{name}: {scores.mean():.2f} ± {scores.std():.2f}, in {seconds:.1f} s a split")
    print({key: value for key, value in model.report.items() if "baselines" in key}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="+")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--flat", action="store_true", help="one flat manifold")
    args = parser.parse_args()
    for name in args.graphs:
        planted(args.seed) if name == "planted" else public(name, args)


if __name__ == "__main__":
    main()
