"""Gromov's δ by the four-point condition: 0 for a tree, and more the less a graph is like one."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csgraph

from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.experiments import report
from fmgnn_fast.app.experiments.plan import Plan
from fmgnn_fast.app.experiments.report import Report
from fmgnn_fast.app.experiments.runner import Runner

_SAMPLE = {"nodes": 500, "quadruples": 1_000_000}


def sampled_deltas(topology: Topology, nodes: int, quadruples: int) -> np.ndarray:
    """δ of random quadruples among some nodes of the largest component.

    The graph's own δ is the largest over all quadruples, so a sample bounds it from below.
    """
    graph = topology.matrix
    _, components = csgraph.connected_components(graph, directed=False)
    largest = np.flatnonzero(components == np.bincount(components).argmax())
    random = np.random.RandomState(0)
    chosen = random.permutation(largest)[:nodes]
    hops = csgraph.dijkstra(graph, directed=False, indices=chosen, unweighted=True)[:, chosen]
    a, b, c, d = random.randint(len(chosen), size=(4, quadruples))
    sums = np.sort([hops[a, b] + hops[c, d], hops[a, c] + hops[b, d], hops[a, d] + hops[b, c]], 0)
    return (sums[2] - sums[1]) / 2


def delta(plan: Plan) -> Report:
    columns: dict[str, dict[str, str]] = {}
    figure, (axes,) = report.panels(["Gromov's δ of sampled quadruples"], 3.2)
    for runner in plan.runners():
        counts = plan.attempt(
            runner, partial(runner.remembered, _SAMPLE, partial(_histogram, runner))
        )
        columns[runner.dataset] = {"largest δ": "", "mean δ": ""}
        if counts:
            deltas, shares = np.arange(len(counts)) / 2, np.divide(counts, sum(counts))
            columns[runner.dataset] = {
                "largest δ": f"{deltas[-1]:.1f}",
                "mean δ": f"{deltas @ shares:.2f}",
            }
            axes.semilogy(deltas, shares, marker="o", label=runner.dataset)
            axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel="δ", ylabel="share of the quadruples")
    return Report([report.table("", columns)], figure)


def _histogram(runner: Runner) -> Any:
    """Counts the sampled quadruples with δ = 0, ½, 1, ..."""
    return np.bincount((2 * sampled_deltas(runner.data.topology, **_SAMPLE)).astype(int)).tolist()
