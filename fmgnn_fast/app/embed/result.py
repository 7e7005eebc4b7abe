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

    def nearest(self, count: int, nodes: Tensor | None = None) -> Neighbors:
        """Finds each node's nearest other nodes, exactly.

        Args:
            count: how many to find. If there are fewer other nodes, all are returned.
            nodes: `[Q]`, the rows to search from. By default all.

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
        if len(self.factors) > 1:
            return self._nearest_in_a_product(count, nodes)
        ((points, k),) = self.factors
        points, nodes = points.to(self._device), nodes.to(self._device)
        itself = torch.stack([torch.arange(len(nodes), device=nodes.device), nodes])
        found = ops.knn(points[nodes], points, count, k, exclude=itself)
        return Neighbors(found.indices.cpu(), found.distances.cpu())

    def _nearest_in_a_product(self, count: int, nodes: Tensor) -> Neighbors:
        """`ops.knn` takes one space, so this measures a block of rows at a time."""
        x = side_by_side([points for points, _ in self.factors]).to(self._device)
        k = [k for _, k in self.factors]
        shape = len(nodes), count
        found = Neighbors(torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=x.dtype))
        for first in range(0, len(nodes), height := max(16, _BLOCK // len(x))):
            rows = slice(first, first + height)
            some = nodes[rows].to(x.device)
            distances = ops.product_cdist(x[some], x, k).scatter_(1, some[:, None], math.inf)
            found.distances[rows], found.indices[rows] = distances.topk(count, largest=False)
        return found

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
