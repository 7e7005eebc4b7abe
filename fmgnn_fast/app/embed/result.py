"""A finished embedding: its points, what can be asked of them, and its folder."""

from __future__ import annotations

import math
import os
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fmgnn_fast import limits, ops
from fmgnn_fast.app.embed.coordinates import side_by_side
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.folder import Packed
from fmgnn_fast.app.runs import search
from fmgnn_fast.app.runs.result import Result, nodes_to_search

_BLOCK = 2**21  # distances that exist at once


class Neighbors(NamedTuple):
    indices: Tensor
    distances: Tensor


class Embedding(Result):
    """A point for each node of a graph. `embed` returns it, and so does `load` for its folder.

    Its tensors are on the CPU.

    Attributes:
        factors: for each factor, its points `[N, d]` in float64 stereographic coordinates, and its
            curvature. The distance is the root of the sum of the squared `ops.dist`.
        scores: the report, as `fmgnn-fast embed --json` prints it.
        id_array: the `ids` as one Arrow array, which takes far less memory than their list.

    Examples:
        >>> import fmgnn_fast
        >>> pairs = [("cat", "animal"), ("dog", "animal")]
        >>> embedding = fmgnn_fast.embed(pairs, "hierarchy", space="H2", epochs=1)
        >>> ((points, k),) = embedding.factors
        >>> embedding.ids, points.shape, k
        (['cat', 'animal', 'dog'], torch.Size([3, 2]), -1.0)
    """

    kind = "embedding"

    def __init__(
        self,
        ids: pa.LargeStringArray,
        factors: list[tuple[Tensor, float]],
        edges: Tensor,
        scores: dict[str, Any],
        device: torch.device,
    ) -> None:
        self.id_array, self.factors, self._edges, self.scores = ids, factors, edges, scores
        self._device = device  # where `nearest` searches

    def __repr__(self) -> str:
        return f"Embedding({len(self.id_array):,} nodes in {self.scores['space']})"

    @property
    def ids(self) -> list[str]:
        """The id of each row of the points, as text."""
        return self.id_array.to_pylist()

    def distances(self, pairs: Tensor) -> Tensor:
        """Measures the distances between pairs of nodes.

        Args:
            pairs: `[2, P]`, row numbers.

        Returns:
            `[P]`, in float64. If distances were preserved, they are in the unit of the weights.

        Examples:
            >>> import torch, fmgnn_fast
            >>> roads = [("a", "b"), ("b", "c")]
            >>> found = fmgnn_fast.embed(roads, "distances", weight=[3, 4], space="E2", epochs=20)
            >>> found.distances(torch.tensor([[0, 0], [1, 2]])).round().tolist()
            [3.0, 7.0]
        """
        return torch.stack([ops.pair_sqdist(x, pairs, k) for x, k in self.factors]).sum(0).sqrt()

    def nearest(
        self, count: int, nodes: Tensor | None = None, *, approximate: bool = False
    ) -> Neighbors:
        """Finds each node's nearest other nodes.

        Args:
            count: how many to find. If there are fewer other nodes, all are returned.
            nodes: `[Q]`, the rows to search from. By default all.
            approximate: build and search an `Index`, which misses a few. The time of the exact
                search grows with Q times N.

        Returns:
            `(indices, distances)`, each `[Q, count]`, with the nearest first.

        Examples:
            >>> import fmgnn_fast
            >>> roads = [("a", "b"), ("b", "c")]
            >>> found = fmgnn_fast.embed(roads, "distances", weight=[3, 4], space="E2", epochs=20)
            >>> found.nearest(1).indices.tolist()
            [[1], [0], [1]]
        """
        total = len(self.id_array)
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"count must be a whole number of 1 or more, got {count!r}")
        count = min(count, total - 1)
        nodes = nodes_to_search(nodes, total, count)
        if approximate:
            return self._nearest_by_index(count, nodes)
        x, k = side_by_side([x for x, _ in self.factors]), [k for _, k in self.factors]
        x, shape = x.to(self._device), (len(nodes), count)
        found = Neighbors(torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=x.dtype))
        # `ops.knn` takes one space. In a product, all distances of a block of rows are measured.
        height = search.NODES_AT_ONCE if len(k) == 1 else max(16, _BLOCK // total)
        with search.progress(len(nodes), is_exact=True) as advance:
            for first in range(0, len(nodes), height):
                rows = slice(first, first + height)
                some = nodes[rows].to(x.device)
                found.indices[rows], found.distances[rows] = _nearest_others(x, k, some, count)
                advance(len(some))
        return found

    def _nearest_by_index(self, count: int, nodes: Tensor) -> Neighbors:
        points, k = map(list, zip(*self.factors, strict=True))
        index = search.reported_index(points, k)
        indices, distances = index.search([x[nodes] for x in points], count + 1)
        # A node that equals others need not be among those found. The farthest then makes way.
        others = (indices == nodes[:, None]).sort(stable=True).indices[:, :count]
        return Neighbors(indices.gather(1, others), distances.gather(1, others))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each factor as a disc or a plane, with the graph's edges as geodesics.

        Args:
            path: a file whose name ends in `.png`, `.svg` or `.pdf`.

        Examples:
            >>> import tempfile, fmgnn_fast
            >>> pairs = [("cat", "animal"), ("dog", "animal")]
            >>> embedding = fmgnn_fast.embed(pairs, "hierarchy", space="H2", epochs=1)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     embedding.plot(f"{folder}/disc.svg")
        """
        from fmgnn_fast.app.embed import picture  # loads Matplotlib

        set_apart = self.scores.get("components", 1) > 1
        picture.draw(self.factors, self._edges, self.id_array, path, set_apart)

    def _pack(self) -> Packed:
        tensors = {f"points.{number}": x for number, (x, _) in enumerate(self.factors)}
        tensors |= {"edges": self._edges} | id_arrays.pack(self.id_array)
        return {"curvatures": [k for _, k in self.factors], "scores": self.scores}, tensors

    @classmethod
    def _unpack(
        cls, content: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
    ) -> Self:
        scores, count = dict(content["scores"]), len(tensors["ids.offsets"]) - 1
        factors = []
        shapes = zip(Space.parse(scores["space"]), content["curvatures"], strict=True)
        for number, (factor, k) in enumerate(shapes):
            x = tensors[f"points.{number}"]
            if x.shape != (count, factor.dim) or x.dtype != torch.float64 or not x.isfinite().all():
                raise ValueError(f"points.{number} is not {count} finite points of its factor")
            if not math.isfinite(k) or np.sign(k) != factor.sign:
                raise ValueError(f"the curvature {k} does not fit the space {scores['space']}")
            factors.append((x, float(k)))
        edges = limits.as_index_pairs("edges", tensors["edges"], count)
        return cls(id_arrays.unpack(tensors, count), factors, edges, scores, device)


def _nearest_others(x: Tensor, k: list[float], nodes: Tensor, count: int) -> Neighbors:
    """The exact search among the points `[N, F, d]`."""
    if len(k) == 1:
        itself = torch.stack([torch.arange(len(nodes), device=nodes.device), nodes])
        return Neighbors(*ops.knn(x[nodes, 0], x[:, 0], count, k[0], exclude=itself))
    distances = ops.product_cdist(x[nodes], x, k).scatter_(1, nodes[:, None], math.inf)
    nearest = distances.topk(count, largest=False)
    return Neighbors(nearest.indices, nearest.values)
