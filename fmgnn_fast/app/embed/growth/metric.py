"""New nodes in a graph whose other nodes have their points, and whose distances are to be kept."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.coordinates import Coordinates, side_by_side
from fmgnn_fast.app.embed.draws import Draws, tables_on, to_tensor
from fmgnn_fast.app.embed.growth.room import find_room
from fmgnn_fast.app.embed.lengths import Lengths, Pairs, undirected, within_limits
from fmgnn_fast.app.embed.metric import (
    Metric,
    along_edges,
    first_tangents,
    mean_error,
    scores_of,
)
from fmgnn_fast.app.embed.partners import Partners
from fmgnn_fast.app.embed.pieces import moved
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.task import Factors, Scores

# These were tuned on the graphs in docs/embed.md.
_RATE_OF_NEW, _RATE_OF_ALL = 0.1, 0.02  # in a node's own unit, which `start` describes
_EPOCHS_OF_NEW, _EPOCHS_OF_ALL = 12, 30
_NOISE, _PAIRS = 0.1, 2**13  # the pairs are those of a step, if few nodes move
_OF_MEAN_PATH, _OF_SHORTEST_EDGE = 0.25, 10  # the unit of a node that has no holder
_REACH, _MOST_WAVES = 3.0, 12  # a wave's reach is in units of 1/√-k of the most curved ball
_MOST_LISTED = 2**25  # pairs to draw from
_STRETCH = 1.2  # a distance may be so many times its path, when room is made for it
_RIM = 1 - 1e-14  # of a ball, in its radius
_SAMPLE = 16  # the sources from which the unit is checked


class GrownMetric:
    """A `Metric` whose descent begins at given points, and keeps their curvatures.

    Only the nodes that move are measured, each against sources of its own component.
    """

    steps_per_epoch = Metric.steps_per_epoch

    def __init__(
        self,
        ends: np.ndarray,
        weights: np.ndarray | None,
        is_new: np.ndarray,
        name_of: Callable[[int], str],
        seed: int,
    ) -> None:
        weights = np.ones(ends.shape[1]) if weights is None else weights
        graph = within_limits(undirected(ends, weights, len(is_new)), name_of)
        self._lengths = lengths = Lengths(graph, seed)
        self._graph = graph[lengths.nodes][:, lengths.nodes] / lengths.unit
        self._is_new, self.default_epochs = is_new[lengths.nodes], _EPOCHS_OF_NEW

    def facts(self) -> dict[str, int]:
        return self._lengths.facts()

    def go_on_from(self, factors: Factors, space: Space, moves_all: bool) -> None:
        self._factors, self._moves_all = factors, moves_all
        self.default_epochs = _EPOCHS_OF_ALL if moves_all else _EPOCHS_OF_NEW

    def given(self, device: torch.device) -> tuple[Tensor, Tensor]:
        nodes, unit = self._lengths.nodes, self._lengths.unit
        x = side_by_side([x[nodes] / unit for x, _ in self._factors])
        k = x.new_tensor([k * unit**2 for _, k in self._factors])
        return to_tensor(x, device), to_tensor(k, device)

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> _Nearby:
        """A new node begins at the node that holds it, and has the path to that as its unit.

        Its holder is the nearest old node, unless `_waves` gives it another. When all move, a
        node's unit follows the mean path, unless it has a far shorter edge.
        """
        moves, (x, k) = self._is_new | self._moves_all, self.given(torch.device("cpu"))
        self._parts = [tables_on(device, part) for part in self._partners(moves)]
        tangents, holders = np.zeros((len(x), space.dim)), np.arange(len(x))
        waves = np.zeros(len(x), np.int64)
        if self._moves_all:
            edges, units = self._graph.tocoo(), np.zeros(len(x))
            for group in self._lengths.groups:
                units[group.nodes] = _OF_MEAN_PATH * group.mean_paths().repeat(group.size)
            np.minimum.at(units, edges.row, _OF_SHORTEST_EDGE * edges.data)
        else:
            units, _, nearest = csgraph.dijkstra(
                self._graph, indices=np.flatnonzero(~moves), min_only=True, return_predecessors=True
            )
            is_reached = moves & (nearest >= 0)
            x[is_reached] = x[nearest[is_reached]]
            tangents[moves] = _NOISE * random.standard_normal((moves.sum(), space.dim))
            if (is_apart := nearest < 0).any():
                x[is_apart] = self._centers(is_apart, units, x, k, space, random)
                own, of_components = first_tangents(self._lengths, space, random, is_apart)
                tangents[is_apart] = own[is_apart] / _OF_MEAN_PATH
                units[is_apart] = of_components[is_apart] * _OF_MEAN_PATH
            waves = self._waves(is_reached, holders, units, float(k.min()))
        units[np.isinf(units)] = 0  # a node without an edge stays at its centre
        rows = np.flatnonzero(moves)[waves[moves].argsort(kind="stable")]
        parts = x, k, rows, holders[rows], tangents[rows], units[rows, None]
        rate = _RATE_OF_ALL if self._moves_all else _RATE_OF_NEW
        sizes = np.bincount(waves[rows]).tolist()
        return _Nearby(space, rate, sizes, *(to_tensor(part, device) for part in parts))

    def phase(self, progress: float) -> bool:
        """Whether errors are squared. Points that are in place need no unfolding."""
        return Metric.phase(progress) and not self._moves_all

    def find_gradients(self, points: _Nearby, draws: Draws, phase: bool) -> Tensor:
        x, k = points.product()
        loss = sum((part.loss(x, k, draws, phase) for part in self._parts), 0 * x[0, 0, 0])
        loss.backward()
        return loss

    def score(self, x: Tensor, k: Tensor) -> Scores:
        lengths, is_new = self._lengths, self._is_new
        scores = scores_of(lengths, x, k)
        edges = lengths.edges.where(is_new[lengths.edges.ends].any(0))
        pairs = self._pairs(is_new, "scored")
        if len(pairs.lengths) and len(edges.lengths):
            means = torch.stack([mean_error(x, k, pairs), mean_error(x, k, edges)]).tolist()
            scores |= {"new.distortion": means[0], "new.edge_distortion": means[1]}
        return scores

    def finish(self, factors: Factors) -> Factors:
        pairs, lengths = zip(factors, self._factors, strict=True), self._lengths
        return [(x[lengths.number] * lengths.unit, k) for (x, _), (_, k) in pairs]

    def _pairs(self, is_chosen: np.ndarray, sources: str) -> Pairs:
        """Pairs these nodes with the `trained` or the `scored` sources of their components."""
        most, found = max(2, _MOST_LISTED // max(1, is_chosen.sum())), []
        for group in self._lengths.groups:
            some = getattr(group, sources)
            found.append(
                group.pairs(slice(some.start, min(some.stop, some.start + most)), is_chosen)
            )
        return Pairs(*map(np.hstack, zip(*found, strict=True)))

    def _partners(self, moves: np.ndarray) -> list[Partners]:
        pairs, weights = self._pairs(moves, "trained"), moves.astype(np.float64)
        if not len(pairs.lengths):
            return []
        each = int(np.clip(_PAIRS // moves.sum(), 32, 128))
        return [
            Partners(pairs, weights, each),
            *filter(None, [along_edges(self._lengths, weights)]),
        ]

    def _waves(
        self, is_reached: np.ndarray, holders: np.ndarray, units: np.ndarray, k: float
    ) -> np.ndarray:
        """Numbers the nodes' waves, and sets the `holders` and `units` of all but the first.

        In a ball, points that turn about a far centre drift apart exponentially. So a long new
        branch is cut into waves, and a node is held by the nearest one of an earlier wave.
        """
        waves, waits = np.zeros(len(units), np.int64), is_reached.copy()
        reach = _REACH / math.sqrt(-k) if k < 0 else math.inf
        for wave in range(1, _MOST_WAVES):
            # The wave before takes the nodes within its reach, and those that are one edge away.
            waits &= (units > reach) & (self._graph @ ~waits == 0)
            if not waits.any():
                break
            paths, _, nearest = csgraph.dijkstra(
                self._graph, indices=np.flatnonzero(~waits), min_only=True, return_predecessors=True
            )
            waves[waits], holders[waits], units[waits] = wave, nearest[waits], paths[waits]
        return waves

    def _centers(
        self,
        is_apart: np.ndarray,
        to_old: np.ndarray,
        x: Tensor,
        k: Tensor,
        space: Space,
        random: np.random.Generator,
    ) -> Tensor:
        """For each node of a component that has no old node, returns the centre of that."""
        lengths = self._lengths
        longest = np.zeros(len(x))  # each node's longest path
        for group in lengths.groups:
            longest[group.nodes] = group.lengths.max(0).ravel()
        components = np.arange(lengths.components).repeat(lengths.sizes)[is_apart]
        number = np.unique(components, return_inverse=True)[1]
        radius = _STRETCH * max(longest[is_apart].max(), np.median(self._graph.data)) / 2
        # The other new nodes lie at their nearest old ones for now, and will move by `to_old`.
        clearances = torch.tensor(_STRETCH * (longest + to_old)[~is_apart])
        count = number.max() + 1
        return find_room(x[~is_apart], k, space, clearances, count, radius, random)[number]


class _Nearby(Coordinates):
    """Some `rows` of the points move, each by a tangent vector at a centre of its own.

    Seen from there, a step is as good near a ball's boundary as at its origin. The rows come in
    `waves` of these sizes. In the first, a centre is where the point began. In the others it is
    where the point's holder now lies, so a holder carries its branch along, and is pulled by it.
    """

    def __init__(
        self,
        space: Space,
        rate: float,
        waves: list[int],
        x: Tensor,
        k: Tensor,
        rows: Tensor,
        holders: Tensor,
        tangents: Tensor,
        units: Tensor,
    ) -> None:
        self._x, self._k, self._waves, self._units = x, k, waves, units
        self._rows, self._holders = rows.split(waves), holders.split(waves)
        self._centers = x[self._rows[0]]
        self._dims, self._tangents = [factor.dim for factor in space], tangents.requires_grad_()
        self.groups = [{"params": [self._tangents], "lr": rate}]

    def product(self) -> tuple[Tensor, Tensor]:
        tangents = (self._tangents * self._units).split(self._dims, 1)
        steps = side_by_side([ops.expmap0(*one) for one in zip(tangents, self._k, strict=True)])
        x = self._x.detach()
        for wave, own in enumerate(steps.split(self._waves)):
            centers = self._centers
            if wave:
                centers = self._inside(x.index_select(0, self._holders[wave]))
            x.index_copy_(0, self._rows[wave], moved(own, centers, self._k[:, None]))
        return x, self._k

    @torch.no_grad()
    def final(self) -> tuple[Tensor, Tensor]:
        x, k = self.product()
        return self._inside(x), k

    def _inside(self, x: Tensor) -> Tensor:
        in_radii = x.norm(dim=2, keepdim=True) * (-self._k[:, None]).clamp(min=0).sqrt()
        return x / (in_radii / _RIM).clamp(min=1)


def check_unit(
    ends: np.ndarray, weights: np.ndarray | None, factors: Factors, distortion: float
) -> None:
    """Refuses weights in another unit than the old points have, given the old edges that remain.

    Changed edges lengthen some paths, and an embedding shortens some edges. Only another unit puts
    both off by more than the old `distortion` explains.
    """
    if not ends.size:
        return
    count, weights = len(factors[0][0]), np.ones(ends.shape[1]) if weights is None else weights
    graph, random = undirected(ends, weights, count), np.random.default_rng(0)
    sources = random.choice(ends.ravel(), _SAMPLE)
    paths = csgraph.dijkstra(graph, indices=sources)
    rows, nodes = np.nonzero(np.isfinite(paths) & (paths > 0))
    x = side_by_side([x for x, _ in factors])
    k, edges = x.new_tensor([k for _, k in factors]), sparse.coo_array(graph)

    def median_ratio(first: np.ndarray, second: np.ndarray, lengths: np.ndarray) -> float:
        some = random.integers(len(lengths), size=4096)
        pairs = torch.tensor(np.stack([first[some], second[some]])).long()
        squares = sum(ops.pair_sqdist(x[:, f], pairs, k[f]) for f in range(len(k)))
        return float(np.median(lengths[some] / np.sqrt(np.asarray(squares)).clip(1e-200)))

    of_paths = median_ratio(sources[rows], nodes, paths[rows, nodes])
    ratios = of_paths, median_ratio(edges.row, edges.col, edges.data)
    if max(min(ratios), 1 / max(ratios)) > 1.15 * (1 + distortion) ** 3:
        raise ValueError(
            f"the old edges are about {of_paths:.3g} times as long as start has them. Its points "
            "keep their unit, so give the weights in that, from the same column"
        )


def joined_on(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Finds the nodes whose component has joined a larger one, given each node's in two graphs."""
    pairs, part, sizes = np.unique([after, before], return_inverse=True, return_counts=True, axis=1)
    order = np.lexsort((-sizes, pairs[0]))
    largest = order[np.unique(pairs[0, order], return_index=True)[1]]
    return ~np.isin(part.ravel(), largest)
