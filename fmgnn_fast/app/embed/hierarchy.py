"""The aim that each node lies closer to all its ancestors than to any other node."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.batches import Batches
from fmgnn_fast.app.embed.closure import Closure, adjacency
from fmgnn_fast.app.embed.draws import Draws, to_tensor
from fmgnn_fast.app.embed.space import Factor, Space
from fmgnn_fast.app.embed.subtrees import Subtrees
from fmgnn_fast.app.embed.task import Factors, Scores

# These were tuned on WordNet's nouns and its subtrees, and checked on generated hierarchies.
_NODES_PER_UNIT_WEIGHT = 80  # a uniform negative counts N / 80 times
_RANK_POWER, _FLAT_RANK_POWER, _MOST_RANK = 0.25, 0.0, 1e6  # a power of 0 is the logarithm
_SCALE, _RATE = 1.8, 0.3  # in curved space; the rate is that of the radii
_FLAT_SCALE, _FLAT_RATE = 2.0, 2.0
_ON_SPHERE, _RATE_OF_SCALES = 1 / 8, 0.005
_ROOT_RADIUS, _LEAF_RADIUS = 1.0, 11.8
_SOLE_ROOT = 1e-3  # the length of its direction, which would only push all nodes to one side
_SPREAD_RANGE = 4.7  # the logarithm of the longest random vector of a node over the shortest
_OF_BRANCHES = 0.6  # how much the ancestors off a node's own path count in its direction

_STEPS_PER_EPOCH, _MOST_ANCHORS = 4, 2**19
# Nodes are scored on a sample where all would take more comparisons, or more pairs, than this.
_MOST_COMPARED, _MOST_SCORED_PAIRS = 2**33, 2**23
_LEAST_HELD_OUT, _MOST_HELD_OUT = 5, 2000


class Hierarchy:
    """The task of `preserve="hierarchy"`. `links [2, E]` holds children and their parents."""

    no_error, pieces = 0.0, 1

    def __init__(
        self, links: np.ndarray, count: int, name_of: Callable[[int], str], seed: int
    ) -> None:
        self._links, self._name_of, self._seed = links, name_of, seed
        self.closure = closure = Closure(links, count, name_of)
        self._anchors = np.flatnonzero(closure.ancestor_counts)
        self._held_out: np.ndarray | None = None
        self.steps_per_epoch = max(_STEPS_PER_EPOCH, -(-len(self._anchors) // _MOST_ANCHORS))
        self.default_epochs = int(np.clip(6e6 / count, 4, 400))
        random = np.random.default_rng(seed)
        self._batches = Batches(closure, self._anchors, self.steps_per_epoch, random)

    def facts(self) -> dict[str, int]:
        roots = self.closure.count - len(self._anchors)
        return {"roots": roots, "pairs": int(self.closure.ancestor_counts.sum())}

    def candidates(self, dim: int) -> list[Space]:
        return [Space.split(dim, -1)]

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Subtrees:
        """A node lies farther out the fewer descendants it has, in about its parents' direction."""
        closure, self._batches = self.closure, self._batches.on(device)
        share = 1 - np.log(closure.size) / math.log(closure.size.max())
        radius = _ROOT_RADIUS + (_LEAF_RADIUS - _ROOT_RADIUS) * share
        starts = [
            (
                to_tensor(_directions(closure, factor, random), device),
                to_tensor(radius * _size_of(factor), device),
            )
            for factor in space
        ]
        for directions, _ in starts:
            directions[0] *= _SOLE_ROOT if closure.size[0] == closure.count else 1
        # Ranks in one factor are the same at every curvature. In a product they are not.
        of_scales = _RATE_OF_SCALES * (len(space) > 1)
        return Subtrees(closure, space, starts, *scales_and_rates(space), of_scales)

    def phase(self, progress: float) -> None:
        """A hierarchy has only one phase."""

    def find_gradients(self, points: Subtrees, draws: Draws, phase: None) -> Tensor:
        x, k = points.product()
        loss = self._loss(x, k, draws, points.space)
        points.backward(loss, x, k)
        return loss

    def _loss(self, x: Tensor, k: Tensor, draws: Draws, space: Space) -> Tensor:
        """An anchor's ancestors share its negatives, so a pair costs a few distances, not fifty.

        The softmax loss is the logarithm of a smooth rank. A uniform negative stands for many
        nodes, and a near one for itself. A power of the rank, not its logarithm, is minimised, so
        that the few ancestors that lie very far away count: the mean rank is made of those.
        """
        rows, positives, weights, uniform, near = self._batches.draw(draws)
        log_weight = math.log(max(1, self.closure.count / _NODES_PER_UNIT_WEIGHT))
        of_uniform = ops.sampled_loss(x, rows, positives, uniform, k, margin=log_weight)
        of_near = ops.sampled_loss(x, rows, positives, near, k)
        power = _FLAT_RANK_POWER if space.is_flat else _RANK_POWER
        with torch.no_grad():  # rank = exp(of_uniform) + exp(of_near) - 1
            log_rank = torch.logaddexp(of_uniform, of_near)
            log_rank += (-(-log_rank).exp()).log1p()
            log_slope = power * log_rank.clamp(max=math.log(_MOST_RANK)) - log_rank
            slopes = [weights[:, None] * (log_slope + part).exp() for part in (of_uniform, of_near)]
        return (of_uniform * slopes[0]).sum() + (of_near * slopes[1]).sum()

    def score(self, x: Tensor, k: Tensor) -> Scores:
        """Each ancestor is ranked among the node's non-ancestors, as by Nickel and Kiela (2017)."""
        if self._held_out is not None:
            nodes, parents = self.closure.number[self._held_out]
            ranks = self._ranks(x, k, nodes, np.stack([np.arange(len(nodes)), parents]))[0]
            return {"links": len(nodes), "mean_rank": ranks.mean(), "mrr": (1 / ranks).mean()}
        return self._scores_of(x, k, self._anchors, _MOST_COMPARED)

    def _scores_of(self, x: Tensor, k: Tensor, nodes: np.ndarray, most_compared: int) -> Scores:
        closure, nodes = self.closure, np.random.default_rng(self._seed).permutation(nodes)
        fitting = np.searchsorted(np.cumsum(closure.ancestor_counts[nodes]), _MOST_SCORED_PAIRS)
        nodes = np.sort(nodes[: max(1, min(fitting, most_compared // closure.count))])
        ranks, rows = self._ranks(x, k, nodes)
        ranks = ranks[np.lexsort((ranks, rows))]
        counts = closure.ancestor_counts[nodes]
        found = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows] + 1
        precision = np.bincount(rows, found / (found + ranks - 1)) / counts
        return {"mean_rank": ranks.mean(), "map": precision.mean(), "scored_nodes": len(nodes)}

    @staticmethod
    def error(scores: Scores) -> float:
        return 1 - scores["map"]

    def _ranks(
        self, x: Tensor, k: Tensor, nodes: np.ndarray, pairs: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ranks these pairs, or else all ancestors of `nodes`. Also returns each one's row."""
        ancestors = np.stack(self.closure.ancestors(nodes))
        pairs = ancestors if pairs is None else pairs
        exclude = np.hstack([ancestors, np.stack([np.arange(len(nodes)), nodes])])
        queries, ranked, excluded = (to_tensor(a, x.device) for a in (nodes, pairs, exclude))
        return ops.ranks(x[queries], x, ranked, k, exclude=excluded).cpu().numpy(), pairs[0]

    def finish(self, factors: Factors) -> Factors:
        factors = [(x[self.closure.number], k) for x, k in factors]
        if len(factors) > 1 or not (k := factors[0][1]):
            return factors
        # Other programs expect a single factor to have the curvature -1 or 1.
        return [(factors[0][0] * math.sqrt(abs(k)), math.copysign(1, k))]

    def with_links_held_out(self) -> Hierarchy | None:
        """Returns the task with a tenth of the leaves moved up from their parent to its parents.

        The closure is taken after that. A leaf's deepest parent is reached by no other path, and a
        leaf has no descendant to give it away. The new task scores the links that were removed.
        """
        closure, (children, parents) = self.closure, self._links
        is_leaf = np.bincount(parents, minlength=closure.count)[closure.nodes] == 0
        leaves = np.flatnonzero(is_leaf & (closure.depth >= 2))
        if (size := min(len(leaves) // 10, _MOST_HELD_OUT)) < _LEAST_HELD_OUT:
            return None
        leaves = np.random.default_rng(self._seed).choice(leaves, size, replace=False)
        held_out = closure.nodes[np.stack([leaves, closure.parent[leaves]])]
        lost_parent = np.full(closure.count, -1)
        lost_parent[held_out[0]] = held_out[1]
        rows, grandparents = adjacency(children, parents, closure.count)[held_out[1]].nonzero()
        kept = self._links[:, lost_parent[children] != parents]
        links = np.hstack([kept, np.stack([held_out[0, rows], grandparents])])
        task = Hierarchy(links, closure.count, self._name_of, self._seed)
        task._held_out = held_out
        return task


def scales_and_rates(space: Space) -> tuple[list[float], list[float]]:
    """Returns each factor's first scale, and the learning rate of its radii."""
    scale, rate = (_FLAT_SCALE, _FLAT_RATE) if space.is_flat else (_SCALE, _RATE)
    sizes = [*map(_size_of, space)]
    return [scale / size / math.sqrt(len(space)) for size in sizes], [rate * x for x in sizes]


def _size_of(factor: Factor) -> float:
    """Nothing lies far out on a sphere, so there lengths are shorter, and the scale larger."""
    return _ON_SPHERE if factor.sign > 0 else 1.0


def _directions(closure: Closure, factor: Factor, random: np.random.Generator) -> np.ndarray:
    """Draws unit vectors `[N, d]`. The lower two nodes' common ancestor, the closer theirs are."""
    count = closure.count
    if factor.dim == 2:  # in a plane, random subtrees would cross: each gets a sector of its own
        angle = (np.arange(count) + closure.size / 2) * (2 * math.pi / count)
        return np.stack([np.cos(angle), np.sin(angle)], 1)
    # A direction is the sum of random vectors of the node and its ancestors. Its own shrinks with
    # its parent's subtree, down to a length that still sets leaves apart at their radius.
    share = np.where(closure.parent < 0, 1, closure.size[closure.parent] / count)
    spread = share ** (_SPREAD_RANGE / max(math.log(count), 6))
    spread[closure.size == count] = 1e-9  # a sole root would only push all nodes to one side
    sums = np.empty((count, factor.dim))
    for column in sums.T:
        column[:] = closure.sum_with_ancestors(spread * random.standard_normal(count), _OF_BRANCHES)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
