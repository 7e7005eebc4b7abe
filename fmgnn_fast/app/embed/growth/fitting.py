"""From an `Embedding` and its grown graph to the points and the report of the next one."""

import logging
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph

from fmgnn_fast.app.embed.closure import adjacency
from fmgnn_fast.app.embed.growth.hierarchy import GrownHierarchy
from fmgnn_fast.app.embed.growth.metric import GrownMetric, check_unit, joined_on
from fmgnn_fast.app.embed.growth.start import Matching, Start, are_among, check_shared
from fmgnn_fast.app.embed.result import Embedding
from fmgnn_fast.app.embed.settings import Settings
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.stages import Stages, score
from fmgnn_fast.app.embed.task import Factors, Growth, Scores
from fmgnn_fast.app.files.id_arrays import EdgeList

_COMPARED = ("mean_rank", "map", "distortion", "edge_distortion")
_SMALL_LOSS = 0.02  # if the MAP falls further below that of the start, the new nodes are refined

_log = logging.getLogger("fmgnn_fast")


def grow(
    graph: EdgeList,
    start: Start[Embedding],
    settings: Settings,
    stages: Stages,
    device: torch.device,
) -> tuple[EdgeList, Factors, dict[str, Any]]:
    """Returns the graph in the order of the result's rows, their points, and the report."""
    (ids, ends, weights), old = graph[:3], start.old
    matching, old_ends = Matching(old.id_array, ids, "nodes"), old._edges.numpy()
    # A node that had no edge was put anywhere, so it is new when it gets its first.
    had_edge = np.bincount(old_ends.ravel(), minlength=len(old.id_array)) > 0
    has_edge = np.bincount(ends.ravel(), minlength=len(ids)) > 0
    is_new = (matching.rows < 0) | (has_edge & ~had_edge[matching.rows])
    check_shared(~is_new, old.id_array, ids, "nodes")
    start.check_gone(matching.places < 0, "nodes")
    factors = [(matching.carried(x), k) for x, k in old.factors]

    is_hierarchy = settings.preserve == "hierarchy"

    def oriented(pairs: np.ndarray) -> np.ndarray:
        return pairs if is_hierarchy else np.sort(pairs, 0)

    before, after = oriented(matching.places[_distinct(oriented(old_ends))]), oriented(ends)
    is_old_edge = are_among(after, before)
    changes = {
        "new_nodes": int(is_new.sum()),
        "gone_nodes": matching.gone,
        "new_edges": _distinct(after[:, ~is_old_edge]).shape[1],
        "gone_edges": int((~are_among(before, after)).sum()),
        "moved_old": start.move_old,
        "before": {name: old.scores[name] for name in _COMPARED if name in old.scores},
    }

    def name_of(node: int) -> str:
        return ids[node].as_py()

    task: Growth
    if is_hierarchy:
        task = GrownHierarchy(ends, is_new, name_of, settings.seed)
    else:
        of_old_edges = None if weights is None else weights[is_old_edge]
        check_unit(ends[:, is_old_edge], of_old_edges, factors, old.scores["distortion"])
        is_new |= _to_be_fetched(ends, old_ends, matching, is_new, start.move_old)
        task = GrownMetric(ends, weights, is_new, name_of, settings.seed)
    space = Space.parse(settings.space)
    factors, scores, epochs = _descend(task, factors, is_new, start, settings, stages, device)

    apart = {name[4:]: scores.pop(name) for name in [*scores] if name.startswith("new.")}
    report = {"preserve": settings.preserve, "nodes": len(ids), "edges": ends.shape[1]}
    report |= {**task.facts(), "space": str(space), "geometry": space.geometry}
    report |= {"curvatures": [k for _, k in factors], **scores, "new": apart or None}
    report |= {"flat": None, "gain_over_flat": None, "trials": {}}
    report |= {"held_out": None} if is_hierarchy else {}  # the old points have seen those links
    report |= {"start": changes, "epochs": epochs, "seed": settings.seed}
    order = matching.order
    graph = EdgeList(ids.take(order), np.argsort(order)[ends], weights)
    return graph, [(x[order], k) for x, k in factors], report


def _descend(
    task: Growth,
    factors: Factors,
    is_new: np.ndarray,
    start: Start[Embedding],
    settings: Settings,
    stages: Stages,
    device: torch.device,
) -> tuple[Factors, Scores, int]:
    """Places the new nodes, and then moves all if asked.

    Returns the points, their scores, and the epochs, which do not count those of refining.
    """
    space = Space.parse(settings.space)

    def run(purpose: str, keep: Callable[[Scores], bool] = lambda _: True) -> tuple[Scores, int]:
        epochs = settings.epochs or task.default_epochs
        return dict(stages.run(purpose, task, space, epochs, keep)), epochs

    def with_new_points() -> Factors:
        """The task has scaled the old points there and back, which rounds them."""
        pairs, rows = zip(stages.kept, factors, strict=True), torch.tensor(is_new)[:, None]
        return [(found.where(rows, x), k) for (found, _), (x, k) in pairs]

    task.go_on_from(factors, space, moves_all=False)
    if is_new.any():
        scores, epochs = run("new nodes")
        factors = with_new_points()
        if isinstance(task, GrownHierarchy) and scores["map"] < start.scores["map"] - _SMALL_LOSS:
            first = scores
            task.refine(factors, space)
            second = run("refining", keep=lambda found: found["map"] > first["map"])[0]
            scores, factors = max(first, second, key=itemgetter("map")), with_new_points()
    elif not start.move_old:
        scores, epochs = score(task, *task.given(device)), 0
    if start.move_old:
        task.go_on_from(factors, space, moves_all=True)
        (scores, epochs), factors = run("all nodes"), stages.kept
    return factors, scores, epochs


def _distinct(edges: np.ndarray) -> np.ndarray:
    return np.stack(adjacency(edges[0], edges[1], int(edges.max(initial=0)) + 1).nonzero())


def _to_be_fetched(
    ends: np.ndarray, old_ends: np.ndarray, matching: Matching, is_new: np.ndarray, may_move: bool
) -> np.ndarray:
    """Finds the old nodes that lie set apart from a component which they have now joined.

    No descent would carry them that far, so if they may move, they are placed as new nodes are.
    """
    before, after = (
        csgraph.connected_components(adjacency(x[0], x[1], len(rows)), directed=False)[1]
        for x, rows in ((old_ends, matching.places), (ends, matching.rows))
    )
    is_far = np.zeros_like(is_new)
    is_far[~is_new] = joined_on(before[matching.rows[~is_new]], after[~is_new])
    if is_far.any() and not may_move:
        _log.warning(
            f"Warning: {is_far.sum():,} old nodes have joined a component that they were set apart "
            "from, and stay far from it. To bring them in, let the old points move (--move-old)."
        )
    return is_far & may_move
