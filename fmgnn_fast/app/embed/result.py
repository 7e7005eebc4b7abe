"""A finished embedding: its points, what can be asked of them, and its folder."""

from __future__ import annotations

import math
import os
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fmgnn_fast import _checks, ops
from fmgnn_fast.app.embed.coordinates import side_by_side
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.folder import EMBEDDING, Slot
from fmgnn_fast.app.runs.devices import choose_device
from fmgnn_fast.ops._knn import Neighbors

_BLOCK = 2**21  # distances that exist at once


class Embedding:
    """What `embed` returns, and `load` for its folder. Its tensors are on the CPU.

    Attributes:
        factors: for each factor, its points `[N, d]` in float64 stereographic coordinates, and its
            curvature. The distance is the root of the sum of the squared `ops.dist`.
        scores: the report, as `fmgnn-fast embed --json` prints it.
    """

    def __init__(
        self,
        ids: pa.LargeStringArray,
        factors: list[tuple[Tensor, float]],
        edges: Tensor,
        scores: dict[str, Any],
    ) -> None:
        self._ids, self.factors, self._edges, self.scores = ids, factors, edges, scores
        self._run: dict[str, Any] | None = None
        self._device = torch.device("cpu")  # where `nearest` searches

    def __repr__(self) -> str:
        return f"Embedding({len(self._ids):,} nodes in {self.scores['space']})"

    @property
    def ids(self) -> list[str]:
        """The id of each row of the points."""
        return self._ids.to_pylist()

    def distances(self, pairs: Tensor) -> Tensor:
        """The distances `[P]` between the rows that `pairs [2, P]` names."""
        return torch.stack([ops.pair_sqdist(x, pairs, k) for x, k in self.factors]).sum(0).sqrt()

    def nearest(self, count: int, nodes: Tensor | None = None) -> Neighbors:
        """For each of the rows `nodes`, or for all, the `count` nearest others, nearest first."""
        total = len(self._ids)
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"count must be a whole number of 1 or more, got {count!r}")
        count = min(count, total - 1)
        nodes = _checks.nodes_to_search(nodes, total, count)
        x = side_by_side([points for points, _ in self.factors]).to(self._device)
        k = [k for _, k in self.factors]
        shape = len(nodes), count
        found = Neighbors(torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=x.dtype))
        for first in range(0, len(nodes), height := max(16, _BLOCK // total)):
            rows = slice(first, first + height)
            some = nodes[rows].to(x.device)
            distances = ops.product_cdist(x[some], x, k).scatter_(1, some[:, None], math.inf)
            found.distances[rows], found.indices[rows] = distances.topk(count, largest=False)
        return found

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each factor as a disc or a plane, with the graph's edges, as PNG, SVG or PDF."""
        from fmgnn_fast.app.embed import picture

        set_apart = self.scores.get("components", 1) > 1
        picture.draw(self.factors, self._edges, self._ids, path, set_apart)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model folder, or replace it atomically."""
        tensors = {f"points.{number}": x for number, (x, _) in enumerate(self.factors)}
        tensors |= {"edges": self._edges} | id_arrays.pack(self._ids)
        content = {"kind": EMBEDDING, "curvatures": [k for _, k in self.factors]}
        Slot(folder, "model").write(content | {"scores": self.scores, "run": self._run}, tensors)


def load(folder: str | os.PathLike[str], device: str | torch.device) -> Embedding:
    slot = Slot(folder, "model")
    saved = slot.read()
    with slot.parsing():
        embedding = unpack(*saved)
    embedding._device = choose_device(device)
    return embedding


def unpack(content: dict[str, Any], tensors: dict[str, Tensor]) -> Embedding:
    """It raises on any content that `Embedding.save` cannot have written."""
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
    edges = tensors["edges"]
    _checks.check_index_pairs("edges", edges, "E")
    _checks.check_index_range("edges", edges, count)
    embedding = Embedding(id_arrays.unpack(tensors, count), factors, edges, scores)
    embedding._run = content["run"]
    return embedding
