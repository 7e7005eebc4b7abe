"""`embed`: from edges to an `Embedding`, by way of trials, a flat baseline and checkpoints."""

import hashlib
import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch

from fmgnn_fast.app.embed import edges as edge_lists
from fmgnn_fast.app.embed.hierarchy import Hierarchy
from fmgnn_fast.app.embed.metric import Metric
from fmgnn_fast.app.embed.result import Embedding
from fmgnn_fast.app.embed.space import MOST_DIMENSIONS, Space
from fmgnn_fast.app.embed.stages import Stages
from fmgnn_fast.app.embed.task import Scores, Task
from fmgnn_fast.app.files.id_arrays import EdgeList
from fmgnn_fast.app.runs.devices import choose_device
from fmgnn_fast.app.runs.run_folder import RunFolder

DEFAULT_DIM = 10
_TRIAL_SHARE, _HELD_OUT_SHARE = 0.1, 0.25  # of the epochs
_NO_GAIN = 1.03  # `auto` prefers flat space unless its error is this many times a curved one's


def embed(
    edges: Any,
    preserve: str,
    *,
    space: str = "auto",
    dim: int | None = None,
    weight: Any = None,
    epochs: int | None = None,
    seed: int = 0,
    baseline: bool = True,
    held_out: bool = True,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = False,
) -> Embedding:
    """Place a graph's nodes in a space so that its hierarchy or its distances are kept.

    Args:
        edges: a CSV, TSV or Parquet file, pairs of ids, node numbers `[2, E]`, or a PyG `Data`.
        preserve: `"hierarchy"`, where each edge leads from a child to a parent, or `"distances"`.
        space: factors as in `"H10"` or `"H5,S5"`, or `"auto"` to choose among several.
        dim: the dimensions in all, for `"auto"`. By default 10.
        weight: the edges' lengths, or with a file the name of their column.
        epochs: by default as many as suit the size of the graph.
        seed: the same seed gives the same points.
        baseline: also embed in flat space of the same dimension, and report both.
        held_out: for a hierarchy, also train without some links, and report their ranks.
        out: a folder for checkpoints and, at the end, the embedding.
        resume: go on from the checkpoint in `out`, if there is one.
        device: by default a GPU if there is one.
        progress: show bars on standard error.
    """
    plan = Plan(preserve, space, dim, epochs, seed, baseline, held_out)
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")
    device = choose_device(device)
    graph = edge_lists.checked(edge_lists.as_edge_list(edges, weight, preserve), preserve)
    run = asdict(plan) | {"data": _digest(graph)}
    with nullcontext() if out is None else RunFolder(out) as folder, torch.enable_grad():
        stages = Stages(run, folder, plan.seed, device, progress)
        embedding = stages.resume() if resume else None
        if embedding is None:
            embedding = _fit(graph, plan, stages)
            stages.finish(embedding)
    embedding._device = device
    return embedding


@dataclass
class Plan:
    """The settings that decide the result. `space` and `dim` are brought into one form."""

    preserve: str
    space: str
    dim: Any
    epochs: int | None
    seed: int
    baseline: bool
    held_out: bool

    def __post_init__(self) -> None:
        if self.preserve not in ("hierarchy", "distances"):
            raise ValueError(f"preserve must be hierarchy or distances, got {self.preserve!r}")
        for name, least, most in (
            ("dim", 1, MOST_DIMENSIONS),
            ("epochs", 1, 10**9),
            ("seed", 0, 2**63),
        ):
            if (value := getattr(self, name)) is None and name != "seed":
                continue
            if not (isinstance(value, Integral) and least <= int(value) <= most):
                raise ValueError(
                    f"{name} must be a whole number from {least} to {most:,}, got {value!r}"
                )
            setattr(self, name, int(value))
        if self.space != "auto":
            parsed = Space.parse(str(self.space))
            if self.dim not in (None, parsed.dim):
                raise ValueError(
                    f"the space {parsed} has {parsed.dim} dimensions, but dim is {self.dim}"
                )
            self.space, self.dim = str(parsed), parsed.dim
        self.dim = self.dim or DEFAULT_DIM


def _fit(graph: EdgeList, plan: Plan, stages: Stages) -> Embedding:
    ids, ends, weights = graph[:3]

    def name_of(node: int) -> str:
        return ids[node].as_py()

    task: Task
    if plan.preserve == "hierarchy":
        task = Hierarchy(ends, len(ids), name_of, plan.seed)
    else:
        task = Metric(ends, weights, len(ids), name_of, plan.seed)
    stages.begin(task)
    epochs = plan.epochs or task.default_epochs
    report = {"preserve": plan.preserve, "nodes": len(ids), "edges": ends.shape[1], **task.facts()}
    space, scores = _best_space(task, epochs, plan, stages)
    report |= {"space": str(space), "geometry": space.geometry}
    report |= {"curvatures": [k for _, k in stages.kept], **scores}
    if isinstance(task, Hierarchy):
        second = task.with_links_held_out() if plan.held_out else None
        del task  # a large graph's tables make way for the second run
        report["held_out"] = second and _held_out(second, space, epochs, plan, stages)
    report |= {"epochs": epochs, "seed": plan.seed}
    return Embedding(ids, stages.kept, torch.tensor(ends, dtype=torch.int32), report)


def _best_space(
    task: Task, epochs: int, plan: Plan, stages: Stages
) -> tuple[Space, dict[str, Any]]:
    """The space whose points `stages` has kept, and its part of the report."""
    spaces = task.candidates(plan.dim) if plan.space == "auto" else [Space.parse(plan.space)]
    trials = {
        str(space): task.error(stages.run("trial", task, space, _TRIAL_SHARE * epochs))
        for space in (spaces if len(spaces) > 1 else ())
    }
    space = min(spaces, key=lambda candidate: trials.get(str(candidate), 0))
    scores = stages.run("embedding", task, space, epochs, keep=lambda _: True)
    if not plan.baseline:
        return space, {**scores, "flat": None, "gain_over_flat": None, "trials": trials}

    flat, bar = Space.split(plan.dim, 0), max(_NO_GAIN * task.error(scores), task.no_error)

    def is_as_good(found: Scores) -> bool:
        return plan.space == "auto" and task.error(found) < bar

    of_flat = scores if space.is_flat else stages.run("baseline", task, flat, epochs, is_as_good)
    if is_as_good(of_flat):
        space, scores = flat, of_flat
    gain = 1 - task.error(scores) / task.error(of_flat) if task.error(of_flat) else 0.0
    compared = {"flat": {"space": str(flat), **of_flat}, "gain_over_flat": gain}
    return space, {**scores, **compared, "trials": trials}


def _held_out(task: Task, space: Space, epochs: int, plan: Plan, stages: Stages) -> dict[str, Any]:
    def scores_in(one: Space) -> Scores:
        return stages.run("held-out links", task, one, _HELD_OUT_SHARE * epochs)

    return {
        **scores_in(space),
        "flat": scores_in(Space.split(plan.dim, 0)) if plan.baseline else None,
    }


def _digest(graph: EdgeList) -> str:
    """Tells whether a run is resumed on the edges that it began with."""
    digest = hashlib.sha256()
    arrays = (np.ascontiguousarray(a).data for a in (graph.ends, graph.weights) if a is not None)
    for part in (*arrays, *graph.ids.buffers()[1:]):
        digest.update(part)
    return digest.hexdigest()
