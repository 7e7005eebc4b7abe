"""`embed`: from edges to an `Embedding`, by way of trials, a flat baseline and checkpoints."""

import os
from dataclasses import asdict
from typing import Any

import torch

from fmgnn_fast.app.embed import edges as edge_lists
from fmgnn_fast.app.embed.growth.fitting import grow
from fmgnn_fast.app.embed.growth.start import Start, described, open_start
from fmgnn_fast.app.embed.hierarchy import Hierarchy
from fmgnn_fast.app.embed.metric import Metric
from fmgnn_fast.app.embed.result import Embedding
from fmgnn_fast.app.embed.settings import Settings, TripleSettings
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.stages import Stages
from fmgnn_fast.app.embed.task import Factors, Scores, Task
from fmgnn_fast.app.embed.triples import sources
from fmgnn_fast.app.embed.triples.fitting import embed_triples
from fmgnn_fast.app.embed.triples.result import TripleEmbedding
from fmgnn_fast.app.files.id_arrays import EdgeList, digest
from fmgnn_fast.app.runs.run import Run

_TRIAL_SHARE, _HELD_OUT_SHARE = 0.1, 0.25  # of the epochs
_NO_GAIN = 1.03  # `auto` prefers flat space unless its error is this many times a curved one's


def embed(
    edges: Any = None,
    preserve: str | None = None,
    *,
    triples: Any = None,
    valid: Any = None,
    test: Any = None,
    space: str = "auto",
    dim: int | None = None,
    weight: Any = None,
    epochs: int | None = None,
    seed: int = 0,
    baseline: bool = True,
    held_out: bool = True,
    start: Any = None,
    move_old: bool = False,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = False,
) -> Any:
    """Places a graph's nodes in a space that keeps its hierarchy, its distances or its triples.

    Give either `edges` and `preserve`, or `triples`.

    In a script that `torchrun` starts, `triples` without a `start` are divided among the processes.
    All must then make the same call, and each gets the whole result. Any other call works alone.

    Args:
        edges: a CSV, TSV or Parquet file, pairs of ids, node numbers `[2, E]`, or a PyG `Data`.
        preserve: with `"hierarchy"` each edge leads from a child to a parent, and a node is placed
            closer to its ancestors than to other nodes. With `"distances"` the lengths of shortest
            paths are kept.
        triples: a knowledge graph's heads, relations and tails: a file, triples of names, a data
            frame, numbers `[T, 3]`, or a PyG `Data` with an `edge_type`.
        valid: triples for validation, in any of those forms.
        test: triples that are only scored.
        space: hyperbolic (H), flat (E) and spherical (S) factors with their dimensions, as in
            `"H10"` or `"H5,S5"`, or `"auto"` to choose among several. Curvatures are learned.
            Triples take one factor, H or E, with a fixed curvature.
        dim: the dimensions in all, for `"auto"`. By default 10, and for triples 32.
        weight: the edges' lengths `[E]`, or with a file the name of their column.
        epochs: by default as many as suit the size of the graph.
        seed: the same seed gives the same points.
        baseline: also embed in flat space of the same dimension, and report both.
        held_out: for a hierarchy, also train without some links, and report their ranks. For
            triples without `valid`, hold some out in its place.
        start: an earlier embedding, or its folder. Its space and its points are kept bit for bit,
            and only the new nodes are placed. Give the whole grown graph. `preserve` may then be
            left out, and there is no flat baseline, nor a hierarchy's second run.
        move_old: after that, let all points move on from where they are.
        out: a folder for checkpoints and, at the end, the embedding.
        resume: go on from the checkpoint in `out`, if there is one.
        device: by default a GPU if there is one.
        progress: show bars on standard error.

    Returns:
        An `Embedding`, or for triples a `TripleEmbedding`, with the report on how well it fits.

    Examples:
        >>> import fmgnn_fast
        >>> roads = [("a", "b"), ("b", "c")]
        >>> embedding = fmgnn_fast.embed(roads, "distances", weight=[3, 4], space="E2", epochs=20)
        >>> embedding
        Embedding(3 nodes in E2)
        >>> embedding.scores["distortion"] < 0.01
        True
        >>> longer = [*roads, ("c", "d")]
        >>> grown = fmgnn_fast.embed(longer, weight=[3, 4, 5], start=embedding)
        >>> grown.factors[0][0][:3].equal(embedding.factors[0][0])
        True
    """
    kind: Any = Embedding if triples is None else TripleEmbedding
    earlier = open_start(kind, start, move_old, out)
    if earlier:
        space = earlier.space(space, dim)
        preserve = earlier.preserve(preserve)
    common = space, dim, epochs, seed, baseline, held_out
    if triples is not None:
        if not (edges is preserve is weight is None):
            raise ValueError("triples take no edges, preserve or weight")
        checked = TripleSettings(*common)
        of_triples = Run(TripleEmbedding, out, resume, device, progress, is_shared=not earlier)
        with of_triples.division.watching():
            graph = sources.gather(triples, valid, test, division=of_triples.division)
            return embed_triples(graph, checked, of_triples, earlier)
    if edges is None or preserve is None or not (valid is test is None):
        raise ValueError("give edges and preserve, or else triples, which may have valid and test")
    settings = Settings(*common, preserve)
    run = Run(Embedding, out, resume, device, progress)
    return embed_edges(edge_lists.as_edge_list(edges, weight, preserve), settings, run, earlier)


def embed_edges(
    graph: EdgeList, settings: Settings, run: Run[Embedding], start: Start[Embedding] | None
) -> Embedding:
    graph = edge_lists.checked(graph, settings.preserve)
    with run:
        data = digest(x for x in (graph.ends, graph.weights, graph.ids) if x is not None)
        if finished := run.begin(described(run, asdict(settings) | {"data": data}, start)):
            return finished
        stages = Stages(run, settings.seed)
        if start:
            graph, factors, report = grow(graph, start, settings, stages, run.device)
        else:
            factors, report = _place(graph, settings, stages)
        ends = torch.tensor(graph.ends, dtype=torch.int32)
        return run.finish(Embedding(graph.ids, factors, ends, report, run.device))


def _place(graph: EdgeList, settings: Settings, stages: Stages) -> tuple[Factors, dict[str, Any]]:
    """Runs all the descents, and returns the points and the report."""
    ids, ends, weights = graph[:3]

    def name_of(node: int) -> str:
        return ids[node].as_py()

    task: Task
    if settings.preserve == "hierarchy":
        task = Hierarchy(ends, len(ids), name_of, settings.seed)
    else:
        task = Metric(ends, weights, len(ids), name_of, settings.seed)
    stages.begin(task)
    epochs = settings.epochs or task.default_epochs
    report = {
        "preserve": settings.preserve,
        "nodes": len(ids),
        "edges": ends.shape[1],
        **task.facts(),
    }
    space, scores = _best_space(task, epochs, settings, stages)
    report |= {"space": str(space), "geometry": space.geometry}
    report |= {"curvatures": [k for _, k in stages.kept], **scores}
    if isinstance(task, Hierarchy):
        second = task.with_links_held_out() if settings.held_out else None
        del task  # a large graph's tables make way for the second run
        report["held_out"] = second and _held_out(second, space, epochs, settings, stages)
    report |= {"epochs": epochs, "seed": settings.seed}
    return stages.kept, report


def _best_space(
    task: Task, epochs: int, settings: Settings, stages: Stages
) -> tuple[Space, dict[str, Any]]:
    """Tries the spaces. Returns the one whose points `stages` has kept, and its scores."""
    spaces = (
        task.candidates(settings.dim) if settings.space == "auto" else [Space.parse(settings.space)]
    )
    trials = {
        str(space): task.error(stages.run("trial", task, space, _TRIAL_SHARE * epochs))
        for space in (spaces if len(spaces) > 1 else ())
    }
    space = min(spaces, key=lambda candidate: trials.get(str(candidate), 0))
    scores = stages.run("embedding", task, space, epochs, keep=lambda _: True)
    if not settings.baseline:
        return space, {**scores, "flat": None, "gain_over_flat": None, "trials": trials}

    flat, bar = Space.split(settings.dim, 0), max(_NO_GAIN * task.error(scores), task.no_error)

    def is_as_good(found: Scores) -> bool:
        return settings.space == "auto" and task.error(found) < bar

    of_flat = scores if space.is_flat else stages.run("baseline", task, flat, epochs, is_as_good)
    if is_as_good(of_flat):
        space, scores = flat, of_flat
    gain = 1 - task.error(scores) / task.error(of_flat) if task.error(of_flat) else 0.0
    compared = {"flat": {"space": str(flat), **of_flat}, "gain_over_flat": gain}
    return space, {**scores, **compared, "trials": trials}


def _held_out(
    task: Task, space: Space, epochs: int, settings: Settings, stages: Stages
) -> dict[str, Any]:
    def scores_in(one: Space) -> Scores:
        return stages.run("held-out links", task, one, _HELD_OUT_SHARE * epochs)

    return {
        **scores_in(space),
        "flat": scores_in(Space.split(settings.dim, 0)) if settings.baseline else None,
    }
