"""How much embeddings and scores move when only the seed of the training changes."""

from collections.abc import Iterator

from fmgnn_fast.app.experiments import report
from fmgnn_fast.app.experiments.centroids import normalized_offset
from fmgnn_fast.app.experiments.plan import Plan
from fmgnn_fast.app.experiments.report import TASK_TITLES, Report, Scores
from fmgnn_fast.app.experiments.runner import Job, Record, Runner
from fmgnn_fast.app.train.rivals import CURVATURES
from fmgnn_fast.app.train.settings import HYBRID, HYBRID_PARTS


def stability(plan: Plan) -> Report:
    if plan.seeds < 2:
        raise ValueError(f"an offset between runs needs 2 or more seeds, got {plan.seeds}")
    scores: dict[str, Scores] = {}
    offsets: dict[str, dict[str, str]] = {}
    for runner in plan.runners():
        title = f"{runner.dataset} {TASK_TITLES[runner.task]}"
        rows = {name: plan.records(runner, jobs) for name, jobs in _rows(plan, runner)}
        scores[title] = {name: report.percent(records) for name, records in rows.items()}
        offsets[title] = {name: _offset(name, records) for name, records in rows.items()}
    tables = report.table("centroid offset", offsets), report.score_table("test score", scores)
    return Report(tables, report.dot_plot(scores))


def _rows(plan: Plan, runner: Runner) -> Iterator[tuple[str, list[Job]]]:
    seeds = range(plan.seeds)
    for model in plan.models:
        yield model, [runner.job(model, seed, split_seed=0) for seed in seeds]
        for part in HYBRID_PARTS if model == HYBRID else ():
            reseeded = ([seed * (name == part) for name in HYBRID_PARTS] for seed in seeds)
            jobs = [runner.job(model, 0, part_seeds=part_seeds) for part_seeds in reseeded]
            yield f"{model}, only {part} reseeded", jobs


def _offset(model: str, records: list[Record]) -> str:
    if not records:
        return ""
    centroids, scales = [run.centroid for run in records], [run.scale for run in records]
    return f"{normalized_offset(centroids, scales, CURVATURES.get(model)):.3f}"
