"""The experiments by name, and what each covers unless it is told otherwise."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fmgnn_fast.app.data.datasets import PUBLIC
from fmgnn_fast.app.experiments import ablation, gromov, scores, stability
from fmgnn_fast.app.experiments.plan import Plan
from fmgnn_fast.app.experiments.presets import CONTROL, EQUAL
from fmgnn_fast.app.experiments.report import Report
from fmgnn_fast.app.train.settings import HYBRID, HYBRID_PARTS, PLAIN, RIVALS

_CITATIONS = ("Cora", "CiteSeer", "PubMed")
_FMGNNS = (PLAIN, EQUAL, "fmgnn")
_ALL = (*RIVALS, PLAIN, EQUAL, CONTROL, "fmgnn")


class Experiment(NamedTuple):
    run: Callable[[Plan], Report]
    datasets: Sequence[str]
    tasks: Sequence[str]
    models: Sequence[str]
    allowed_models: Sequence[str]
    seeds: int = 5


EXPERIMENTS = {
    "scores": Experiment(scores.compare, PUBLIC, ("node", "link"), _ALL, _ALL),
    "manifolds": Experiment(scores.manifolds, _CITATIONS, ("node",), (PLAIN, "fmgnn"), _FMGNNS),
    "coreset": Experiment(scores.coreset, _CITATIONS, ("node",), (PLAIN,), _FMGNNS),
    "stability": Experiment(
        stability.stability,
        _CITATIONS,
        ("node",),
        (*HYBRID_PARTS, HYBRID, "gil", PLAIN, "fmgnn"),
        _ALL,
        seeds=10,
    ),
    "ablation": Experiment(ablation.ablation, ("Cora",), ("node",), (), (), seeds=10),
    "delta": Experiment(gromov.delta, PUBLIC, ("link",), (), ()),
}
