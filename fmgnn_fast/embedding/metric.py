"""The aim that distances in the space equal the lengths of shortest paths in the graph."""

from __future__ import annotations

import logging
import math

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.embedding.coordinates import Tangents
from fmgnn_fast.embedding.space import Factor, Space
from fmgnn_fast.embedding.task import Factors, Scores

# These were tuned on the graphs in docs/embed.md. Lengths are in units of the mean path.
_RATE, _RATE_OF_SCALES, _NOISE = 0.008, 0.01, 0.02
_FIRST_SCALES = {-1: 1 / 4, 0: 1.0, 1: 1 / 2}  # by the sign of the curvature, for one factor
_SQUARED_SHARE = 0.15  # of the steps

ALL_PAIRS_NODES = 8192  # a larger graph keeps the lengths from a sample of its nodes
_SAMPLED_LENGTHS, _LEAST_SOURCES, _MOST_SOURCES = 2**27, 40, 4096
_PIVOTS = 128  # the sources from which the start is found
_BLOCK = 2**22  # lengths that are found, or scored, at once

_log = logging.getLogger("fmgnn_fast")


class Metric:
    """The task of `preserve="distances"`. Of several edges between two nodes the shortest counts.

    A step measures all nodes against a few *sources*, nodes whose shortest paths are known.
    """

    no_error = 1e-3

    def __init__(self, ends: np.ndarray, weights: np.ndarray | None, count: int, seed: int) -> None:
        graph = _undirected(ends, np.ones(ends.shape[1]) if weights is None else weights, count)
        self._count = count
        self._components, component = csgraph.connected_components(graph, directed=False)
        if self._components > 1:
            _log.warning(
                f"Warning: the graph has {self._components:,} components. Pairs with no path "
                "between them are left out, so their distances in the embedding mean nothing."
            )
        linked = np.random.default_rng(seed).permutation(np.flatnonzero(np.diff(graph.indptr)))
        self._is_sampled = count > ALL_PAIRS_NODES
        sampled = int(np.clip(_SAMPLED_LENGTHS // count, _LEAST_SOURCES, _MOST_SOURCES))
        self._sources = linked[:sampled] if self._is_sampled else linked
        self._trained = len(self._sources) - self._is_sampled * max(1, len(self._sources) // 8)
        if lost := np.count_nonzero(
            ~np.isin(component[linked], component[self._sources[: self._trained]])
        ):
            _log.warning(
                f"Warning: {lost:,} nodes lie in components that have none of the sampled sources, "
                "so their points mean nothing. Embed those components separately."
            )
        # Lengths are held in units of their mean, which suits float32 and Adam for any weights.
        longest = float(graph.data.max())
        self._lengths = _shortest_paths(graph / longest, self._sources)
        some = self._lengths[: max(1, _BLOCK // count)]
        mean = some[np.isfinite(some) & (some > 0)].mean()
        self._lengths /= mean
        self._unit = longest * float(mean)

        self._columns = min(
            self._trained, int(np.clip(2**19 // count, 32, 128)), max(4, 2**25 // count)
        )
        self.steps_per_epoch = 10
        self.default_epochs = int(np.clip(6e6 / count, 20, 300))

    def facts(self) -> dict[str, int]:
        return {"components": int(self._components), "sampled": self._is_sampled}

    def candidates(self, dim: int) -> list[Space]:
        """Each factor of a product has at least two dimensions. A sphere gets any odd one, and is
        also tried with less than half."""
        spaces = [
            Space(Space.split(dim, *signs)[::-1])
            for signs in ((-1,), (1,), (-1, -1), (1, -1), (1, -1, -1))
            if len(signs) == 1 or dim >= 2 * len(signs)
        ]
        if (less := 2 * dim // 5) >= 2:
            spaces.append(Space([Factor(-1, dim - less), Factor(1, less)]))
        return spaces

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Tangents:
        """Classical scaling, whose axes are dealt out to the factors in turn, with some noise."""
        pivots = self._lengths[: min(self._trained, _PIVOTS, max(1, 4 * _BLOCK // self._count))]
        axes = _classical_scaling(pivots, space.dim)
        axes += _NOISE * random.standard_normal((self._count, space.dim))
        turns = np.concatenate([np.arange(factor.dim) for factor in space])
        dealt = axes[:, turns.argsort(kind="stable").argsort()] / 2  # a tangent is half a distance
        tangents = torch.from_numpy(dealt).to(device).split([factor.dim for factor in space], 1)
        scales = [_FIRST_SCALES[f.sign] / math.sqrt(len(space)) for f in space]
        return Tangents(space, [v.contiguous() for v in tangents], scales, _RATE, _RATE_OF_SCALES)

    def find_gradients(
        self, points: Tangents, random: np.random.Generator, progress: float
    ) -> None:
        """A source is held still, or its pairs with all nodes would jolt it whenever it is drawn.

        The first steps square the errors, which unfolds the graph with fewer tangles.
        """
        chosen, (x, k) = (
            random.choice(self._trained, self._columns, replace=False),
            points.product(),
        )
        sources, lengths = (
            points.held_still(self._sources[chosen], k),
            self._lengths_from(chosen, x),
        )
        ops.distortion(x, sources, lengths, k, squared=progress < _SQUARED_SHARE).sum().backward()

    def score(self, x: Tensor, k: Tensor) -> Scores:
        """The mean of `|d / length - 1|`, over all pairs or from the sources that were held out."""
        scored = np.arange(self._trained * self._is_sampled, len(self._sources))
        total, pairs = 0.0, 0
        for chosen in np.array_split(scored, min(len(scored), -(-len(scored) * len(x) // _BLOCK))):
            lengths = self._lengths_from(chosen, x)
            total += ops.distortion(x, x[self._sources[chosen]], lengths, k).cpu().numpy().sum()
            pairs += int((lengths.isfinite() & (lengths > 0)).sum())
        return {"distortion": total / pairs, "scored_pairs": pairs // (2 - self._is_sampled)}

    @staticmethod
    def error(scores: Scores) -> float:
        return scores["distortion"]

    def finish(self, factors: Factors) -> Factors:
        return [(x * self._unit, k / self._unit**2) for x, k in factors]

    def _lengths_from(self, chosen: np.ndarray, like: Tensor) -> Tensor:
        """`[N, len(chosen)]`"""
        rows = torch.from_numpy(self._lengths[chosen]).to(like.device)
        return like.new_empty(len(like), len(chosen)).copy_(rows.T)


def _undirected(ends: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_array:
    low, high = np.sort(ends.astype(np.int64), axis=0)
    shortest_first = np.argsort(weights, kind="stable")
    kept = shortest_first[np.unique((low * count + high)[shortest_first], return_index=True)[1]]
    ends32 = low[kept].astype(np.int32), high[kept].astype(np.int32)  # as scipy's paths take them
    upper = sparse.csr_array((weights[kept], ends32), shape=(count, count), dtype=np.float64)
    return upper + upper.T


def _classical_scaling(lengths: np.ndarray, dim: int) -> np.ndarray:
    """Flat points `[N, dim]` from the lengths to a few pivots (Brandes and Pich 2006)."""
    reached = np.isfinite(lengths)
    products = -0.5 * np.where(reached, lengths, lengths[reached].max()).astype(np.float64) ** 2
    for axis in (0, 1):
        products -= products.mean(axis, keepdims=True)
    values, vectors = (part[..., ::-1][..., :dim] for part in np.linalg.eigh(products @ products.T))
    # The eigenvalues of all N × N products would be about the roots of these, times √(N / pivots).
    weights = (len(products.T) / len(products) / values.clip(1e-6)) ** 0.25
    return np.pad(products.T @ (vectors * weights), ((0, 0), (0, dim - len(values))))


def _shortest_paths(graph: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    lengths = np.empty((len(sources), graph.shape[0]), np.float32)
    for first in range(0, len(sources), step := max(1, _BLOCK // graph.shape[0])):
        lengths[first : first + step] = csgraph.dijkstra(
            graph, indices=sources[first : first + step]
        )
    return lengths
