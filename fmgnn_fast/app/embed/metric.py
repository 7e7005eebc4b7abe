"""The aim that distances in the space equal the lengths of shortest paths in the graph."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.coordinates import Tangents
from fmgnn_fast.app.embed.draws import Array, Draws, repeatable_sum, tables_on, to_tensor
from fmgnn_fast.app.embed.knots import cut_out_knots
from fmgnn_fast.app.embed.lengths import BLOCK, Group, Lengths, Pairs, undirected, within_limits
from fmgnn_fast.app.embed.partners import Partners, relative_errors
from fmgnn_fast.app.embed.pieces import Assembly, Pieces
from fmgnn_fast.app.embed.space import Factor, Space
from fmgnn_fast.app.embed.task import Factors, Scores

# These were tuned on the graphs in docs/embed.md. Lengths are in units of the mean path.
_NOISE = 0.02
_FIRST_SCALES = {-1: 1 / 4, 0: 1.0, 1: 1 / 2}  # by the sign of the curvature, for one factor
_SQUARED_SHARE = 0.15  # of the steps
# Where sources are sampled, a node's edges count so much beside all its other pairs. A pair pulls
# by its weight over its length, and a short edge that pulled harder would hold its ends in place.
_OF_EDGES, _MOST_PULL = 0.003, 0.1
_PIVOTS = 128  # the sources from which the start is found

_log = logging.getLogger("fmgnn_fast")


class Metric:
    """The task of `preserve="distances"`.

    A step measures all nodes of the largest piece against a few *sources*, nodes whose shortest
    paths are known. Any other node draws sources of its own piece. Sampled sources are nearly all
    far away, so with them a node also draws one of its edges.
    """

    no_error, steps_per_epoch = 1e-3, 10

    def __init__(
        self,
        ends: np.ndarray,
        weights: np.ndarray | None,
        count: int,
        name_of: Callable[[int], str],
        seed: int,
    ) -> None:
        graph = undirected(ends, np.ones(ends.shape[1]) if weights is None else weights, count)
        graph = within_limits(graph, name_of)
        self._scored = Lengths(graph, seed)
        if self._scored.components > 1:
            _log.warning(
                f"The graph has {self._scored.components:,} components. They are set apart, so "
                "that each node lies nearer to all of its own than to any other."
            )
        in_pieces, self._levels = cut_out_knots(graph)
        self._trained = Lengths(in_pieces, seed) if self._levels else self._scored
        self._edge_lengths = graph.data / self._trained.unit
        self.pieces = int(self._trained.components)
        self._sources = _SharedSources(self._trained.groups[0])
        # All pairs count alike, which decides how much each piece says about the curvatures.
        sizes = self._trained.sizes
        of_nodes = (sizes * (self._sources.each / sizes[0])).repeat(sizes)
        self._others = _in_other_pieces(self._trained, of_nodes)
        self._edges = along_edges(self._trained, of_nodes)
        self.default_epochs = int(np.clip(6e6 / count, 20, 300))

    def facts(self) -> dict[str, int]:
        return self._scored.facts()

    def candidates(self, dim: int) -> list[Space]:
        """Returns the ball, the sphere, and products of factors of two or more dimensions.

        A sphere gets the extra dimension of an uneven split, and is also tried with less than half.
        """
        spaces = [
            Space(Space.split(dim, *signs)[::-1])
            for signs in ((-1,), (1,), (-1, -1), (1, -1), (1, -1, -1))
            if len(signs) == 1 or dim >= 2 * len(signs)
        ]
        if (less := 2 * dim // 5) >= 2:
            spaces.append(Space([Factor(-1, dim - less), Factor(1, less)]))
        return spaces

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Tangents:
        self._sources = tables_on(device, self._sources)
        self._others = self._others and tables_on(device, self._others)
        self._edges = self._edges and tables_on(device, self._edges)
        dealt, units = first_tangents(self._trained, space, random)
        split = to_tensor(dealt, device).split([factor.dim for factor in space], 1)
        tangents = [v.contiguous() for v in split]
        scales = [_FIRST_SCALES[f.sign] / math.sqrt(len(space)) for f in space]
        if self.pieces == 1:
            return Tangents(space, tangents, scales)
        return Pieces(self._assembly(units), space, tangents, scales)

    @staticmethod
    def phase(progress: float) -> bool:
        """The first steps square the errors, which unfolds the graph with fewer tangles."""
        return progress < _SQUARED_SHARE

    def find_gradients(self, points: Tangents, draws: Draws, phase: bool) -> Tensor:
        x, k = points.product()
        loss = self._sources.loss(points, x, k, draws, squared=phase)
        if self._others:
            loss = loss + self._others.loss(x, k, draws, squared=phase)
        if self._edges:
            loss = loss + self._edges.loss(x, k, draws, squared=False)
        loss.backward()
        return loss

    def score(self, x: Tensor, k: Tensor) -> Scores:
        scored = self._scored
        x = x[to_tensor(scored.nodes, x.device)] if scored.components > 1 else x
        in_their_unit = self._trained.unit / scored.unit
        x, k = (x * in_their_unit, k / in_their_unit**2) if self._levels else (x, k)
        return scores_of(scored, x, k)

    @staticmethod
    def error(scores: Scores) -> float:
        return scores["distortion"]

    def finish(self, factors: Factors) -> Factors:
        return [(x * self._trained.unit, k / self._trained.unit**2) for x, k in factors]

    def _assembly(self, units: np.ndarray) -> Assembly:
        scored, trained = self._scored, self._trained
        of_largest, *of_others = (float(group.lengths.max()) for group in trained.groups)
        # The edge to a stand-in counts for one node in the loss, but may carry half of the graph.
        bridge = min(self._edge_lengths.max(), of_largest) if self._levels else 0.0
        return Assembly(
            units=units,
            radius=max([bridge, *(path / 2 for path in of_others)]),
            levels=[trained.number[level] for level in self._levels],
            rows=trained.number[: len(scored.nodes)],
            components=np.arange(scored.components).repeat(scored.sizes)[scored.number],
            edge_lengths=self._edge_lengths,
        )


class _SharedSources:
    """Distortion on the largest piece, whose nodes are all measured against the same sources."""

    def __init__(self, group: Group) -> None:
        self._rows, self._lengths = group.sources[group.trained], group.lengths[group.trained, 0]
        count = group.size
        self.each = min(
            len(self._rows), int(np.clip(2**19 // count, 32, 128)), max(4, 2**25 // count)
        )

    def loss(self, points: Tangents, x: Tensor, k: Tensor, draws: Draws, squared: bool) -> Tensor:
        """Sources are held still, or their pairs with all nodes would jolt them when drawn."""
        chosen = draws.distinct(len(self._rows), self.each)
        sources = points.held_still(torch.as_tensor(self._rows[chosen]), k)
        return _distortion(x, sources, self._lengths[chosen], k, squared).sum()


def first_tangents(
    lengths: Lengths, space: Space, random: np.random.Generator, is_wanted: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Classical scaling of each component with some noise, whose axes the factors take in turn.

    Returns the factors' tangent vectors side by side, `[N, dim]`, and the unit `[N]` of each.
    """
    count = len(lengths.nodes)
    axes, units = _NOISE * random.standard_normal((count, space.dim)), np.zeros(count)
    for group in lengths.groups:
        if is_wanted is not None and not is_wanted[group.nodes].any():
            continue
        means = group.mean_paths() if lengths.components > 1 else np.ones(1, np.float32)
        most = min(_PIVOTS, max(2, 4 * BLOCK // group.lengths[0].size))
        pivots = (group.lengths[group.trained][:most] / means[:, None]).transpose(1, 0, 2)
        axes[group.nodes] += _classical_scaling(pivots, space.dim).reshape(-1, space.dim)
        units[group.nodes] = means.repeat(group.size)
    turns = np.concatenate([np.arange(factor.dim) for factor in space])
    return axes[:, turns.argsort(kind="stable").argsort()] / 2, units  # a tangent is half a length


def scores_of(lengths: Lengths, x: Tensor, k: Tensor) -> Scores:
    """The mean of `|d / length - 1|` over the pairs that a path joins, and over the edges.

    The points are in the order and the unit of `lengths`. Where sources are sampled, those that
    were held out stand for all of their component.
    """
    sums, pairs, counted = list[Tensor](), 0, 0
    for group in lengths.groups:
        sources = len(group.sources[group.scored])
        sums += [errors * (group.size / sources) for errors in _errors_in(group, x, k)]
        pairs += (others := group.lengths[0].size - group.lengths.shape[1]) * group.size
        counted += others * sources // (2 - group.is_sampled)
    means = torch.stack(sums).sum() / pairs, mean_error(x, k, lengths.edges)
    distortion, on_edges = torch.stack(means).tolist()
    return {"distortion": distortion, "edge_distortion": on_edges, "scored_pairs": counted}


def mean_error(x: Tensor, k: Tensor, pairs: Pairs) -> Tensor:
    return _sum_of_errors(x, k, pairs) / len(pairs.lengths)


def _in_other_pieces(lengths: Lengths, weights: np.ndarray) -> Partners | None:
    """Returns the pairs for the nodes outside the largest piece, if there are any."""
    if not (others := lengths.groups[1:]):
        return None
    ends, found = zip(*(group.pairs(group.trained) for group in others), strict=True)
    each = int(np.clip(2**16 // (others[-1].nodes.stop - others[0].first), 4, 32))
    return Partners(Pairs(np.hstack(ends), np.hstack(found)), weights, each)


def along_edges(lengths: Lengths, weights: np.ndarray) -> Partners | None:
    """Returns the edges of the nodes that have a weight, in pieces whose sources are sampled."""
    mean_path, shortest = np.zeros(len(weights)), np.full(len(weights), np.inf)
    for group in lengths.groups:
        if group.is_sampled:
            mean_path[group.nodes] = group.mean_paths().repeat(group.size)
    edges = lengths.edges.where((mean_path * weights)[lengths.edges.ends[0]] > 0)
    if not len(edges.lengths):
        return None
    np.minimum.at(shortest, edges.ends[0], edges.lengths / mean_path[edges.ends[0]])
    return Partners(edges, weights * np.minimum(_OF_EDGES, _MOST_PULL * shortest), 1)


def _errors_in(group: Group, x: Tensor, k: Tensor) -> Iterator[Tensor]:
    """Yields the sums of the errors over the pairs of the scored sources, a block at a time."""
    height, scored = max(1, BLOCK // group.lengths[0].size), group.scored
    for first in range(scored.start, scored.stop, height):
        block = slice(first, first + height)
        if group.first:
            yield _sum_of_errors(x, k, group.pairs(block))
        else:
            sources = x[to_tensor(group.sources[block], x.device)]
            yield repeatable_sum(_distortion(x, sources, group.lengths[block, 0], k))


def _sum_of_errors(x: Tensor, k: Tensor, pairs: Pairs) -> Tensor:
    total = x.new_zeros(())
    for first in range(0, len(pairs.lengths), BLOCK):
        ends, lengths = (to_tensor(part[..., first : first + BLOCK], x.device) for part in pairs)
        total += repeatable_sum(relative_errors(x, k, ends, lengths).abs_())
    return total


def _distortion(
    x: Tensor, sources: Tensor, lengths: Array, k: Tensor, squared: bool = False
) -> Tensor:
    """Measures the first n points against the sources, given the `lengths [sources, n]`."""
    lengths = to_tensor(lengths, x.device).T
    x = x[: len(lengths)] if len(lengths) < len(x) else x
    return ops.distortion(x, sources, x.new_empty(lengths.shape).copy_(lengths), k, squared=squared)


def _classical_scaling(lengths: np.ndarray, dim: int) -> np.ndarray:
    """Flat points `[C, n, dim]` from lengths `[C, pivots, n]` (Brandes and Pich 2006)."""
    products = -0.5 * np.ascontiguousarray(lengths, np.float64) ** 2
    for axis in (1, 2):
        products -= products.mean(axis, keepdims=True)
    pivots, count, transposed = *products.shape[1:], products.swapaxes(1, 2)
    values, vectors = (part[..., ::-1][..., :dim] for part in np.linalg.eigh(products @ transposed))
    # The eigenvalues of all n × n products would be about the roots of these, times √(n / pivots).
    weights = (count / pivots / values.clip(1e-6)) ** 0.25
    points = transposed @ (vectors * weights[:, None])
    return np.pad(points, ((0, 0), (0, 0), (0, dim - points.shape[2])))
