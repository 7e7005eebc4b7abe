"""From a GCN to the paper's model a change at a time, and other readings of the paper's text.

Every row has the settings that were tuned for the paper's model. No test score is taken.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmgnn_fast.app.experiments import report
from fmgnn_fast.app.experiments.plan import Plan
from fmgnn_fast.app.experiments.report import TASK_TITLES, Report, Scores
from fmgnn_fast.app.experiments.runner import Job, Runner
from fmgnn_fast.app.train.fitting import prepare
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.settings import PLAIN
from fmgnn_fast.nn import FMGNN, ManifoldFusion


class Variant(NamedTuple):
    settings: dict[str, Any]
    edit: Callable[[FMGNN], None] | None = None  # what no setting can change, before training


class _MeanState(torch.nn.Module):
    def forward(self, v: Tensor) -> Tensor:
        return v.mean(1)


def _drop_landmarks(model: FMGNN) -> None:
    model.add_module("readout", _MeanState())


def _activate_last_layer(model: FMGNN) -> None:
    model.add_module("readout", torch.nn.Sequential(torch.nn.ReLU(), model.readout))


def _scale_landmarks(model: FMGNN, by: float) -> None:
    model.readout.coreset.mul_(by)


def _scale_weights(model: FMGNN, by: float) -> None:
    for name, weight in model.convs.named_parameters():
        if name.endswith("weight"):
            weight.mul_(by)


def _start_fusion(model: FMGNN, at: float) -> None:
    for module in model.modules():
        if isinstance(module, ManifoldFusion):
            module.lam.fill_(at)


_FLAT = {"curvatures": (0.0,)}
_TABLES = {
    "step": {
        "a GCN": Variant({"model": "gcn"}),
        "+ a linear head": Variant(_FLAT, _drop_landmarks),
        "+ the ball and the sphere, with their limits": Variant({"fusion": False}, _drop_landmarks),
        "+ fusion": Variant({}, _drop_landmarks),
        "+ landmarks": Variant({"attention": "mean"}),
        f"+ attention: {PLAIN}": Variant({}),
    },
    "reading": {
        "limits 10 times as wide": Variant({"curvatures": (0.0, -0.01, 0.01)}),
        "λ starts at 0": Variant({}, partial(_start_fusion, at=0.0)),
        "λ starts at 1": Variant({}, partial(_start_fusion, at=1.0)),
        "W starts at a quarter": Variant({}, partial(_scale_weights, by=0.25)),
        "ReLU after the last layer": Variant({}, _activate_last_layer),
        "landmarks at a quarter": Variant({}, partial(_scale_landmarks, by=0.25)),
        "landmarks twice as far": Variant({}, partial(_scale_landmarks, by=2.0)),
        "landmarks 4 times as far": Variant({}, partial(_scale_landmarks, by=4.0)),
        "landmarks of one length": Variant({"even_coreset": True}),
        "centred attention": Variant({"attention": "centered"}),
    },
}


def ablation(plan: Plan) -> Report:
    tables: dict[str, dict[str, Scores]] = {corner: {} for corner in _TABLES}
    columns: dict[str, Scores] = {}
    for runner in plan.runners():
        title = f"{runner.dataset} {TASK_TITLES[runner.task]}"
        for corner, variants in _TABLES.items():
            tables[corner][title] = {
                name: plan.attempt(runner, partial(_scores, runner, name, each, plan.seeds)) or []
                for name, each in variants.items()
            }
            columns[title] = {**columns.get(title, {}), **tables[corner][title]}
    texts = [report.score_table(corner, table) for corner, table in tables.items()]
    return Report(texts, report.dot_plot(columns, "validation"))


def _scores(runner: Runner, name: str, variant: Variant, seeds: int) -> list[float]:
    settings = replace(runner.settings(PLAIN), **variant.settings)
    if variant.edit is _drop_landmarks:  # the head then reads a state
        settings = replace(settings, coreset_size=settings.hidden)
    return [
        runner.remembered(
            job.described() | {"variant": name}, partial(_validation, runner, job, variant)
        )
        for job in (runner.job(PLAIN, seed, settings) for seed in range(seeds))
    ]


def _validation(runner: Runner, job: Job, variant: Variant) -> float:
    runner.on_run(f"{runner.dataset} {runner.task}, seed {job.settings.seed}")
    learner = prepare(runner.data, runner.task, job.settings, runner.device, (), job.split_seed)
    if variant.edit:
        assert isinstance(learner.network.gnn, FMGNN)
        with torch.no_grad():
            variant.edit(learner.network.gnn)
    for _ in Loop(learner).run():
        pass
    return 100 * float(learner.validate().value)
