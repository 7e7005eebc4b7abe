"""Cells of points around pivots. They order a graph's memory, and can be searched without one.

A walk on a graph that enters the wrong one of many separate clusters stays there, since all the
nearest points that it knows lie in that cluster. The exact search for the nearest pivots cannot.
"""

import io
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.index._records import SPARE, Records

# An effort is set for ten neighbours and the query itself. A search for more takes more.
USUAL_COUNT = 11

_PIVOTS = 3  # times √N
_PROBES_AT_ONCE = 2**18


def shuffled_rows(count: int, seed: int = 0) -> Tensor:
    """A fixed random order, which leaves the program's own random numbers alone."""
    return torch.randperm(count, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")


def draw_pivots(points: Tensor) -> Tensor:
    """Some distinct points, sorted by the nearest of pivots of their own."""
    count = min(-(-len(points) // 8), int(_PIVOTS * math.sqrt(len(points))))
    pivots = points[shuffled_rows(len(points))[:count]].unique(dim=0)
    return pivots[cells_of(pivots).argsort(stable=True)] if len(pivots) > 16 else pivots


def cells_of(points: Tensor) -> Tensor:
    """A number for each point, `[N]`. Points with the same or a close number mostly lie close."""
    return _nearest_pivots(points, draw_pivots(points), 1)[:, 0]


def _nearest_pivots(points: Tensor, pivots: Tensor, count: int) -> Tensor:
    """By the coordinates' own distance: the true one would give most points to a few pivots."""
    return ops.knn(points.flatten(1).to(pivots.dtype), pivots.flatten(1), count).indices


class Cells:
    """Finds points by measuring all that lie in the cells of a query's nearest pivots."""

    method = "cells"

    def __init__(self, records: Records, pivots: Tensor) -> None:
        self._records, self._pivots = records, pivots
        self._members = [np.empty((0, records.words), np.float32)] * len(pivots)
        self._spans = np.zeros((len(pivots), 2), np.int64)  # the address and the size of each

    def insert(self, points: Tensor, rows: Tensor, cells: Tensor | None = None) -> None:
        """Adds the points `[N, F, d]`, which searches will call by these `rows [N]`."""
        cells = self.assign(points) if cells is None else cells
        cells, order = cells.sort(stable=True)
        cells, sizes = cells.unique_consecutive(return_counts=True)
        for cell, some in zip(cells.tolist(), order.split(sizes.tolist()), strict=True):
            new = self._records.of(points, some, rows)
            self._members[cell] = members = np.concatenate([self._members[cell], new])
            self._spans[cell] = members.ctypes.data, len(members)

    def assign(self, points: Tensor) -> Tensor:
        """The cell of each point, `[N]`."""
        return _nearest_pivots(points, self._pivots, 1)[:, 0]

    def efforts(self, queries: Tensor, most_points: float = math.inf) -> list[int]:
        """Rising numbers of cells, in which these queries meet up to so many points each."""
        total = len(self._pivots)
        cells = _nearest_pivots(queries, self._pivots, total).numpy()
        met = self._spans[cells, 1].sum(0).cumsum() / len(queries)
        steps = range(math.ceil(3 * math.log2(total)) + 1)
        efforts = sorted({min(total, round(2 ** (step / 3))) for step in steps})
        return [probes for probes in efforts if met[probes - 1] <= most_points]

    def find(self, queries: Tensor, count: int, effort: int) -> Tensor:
        """The nearest rows in `effort` cells, `[Q, count + SPARE]`, or -1 where rows run out."""
        probes = min(len(self._pivots), math.ceil(effort * math.sqrt(max(1, count / USUAL_COUNT))))
        parts = queries.split(max(1, _PROBES_AT_ONCE // probes))
        return torch.cat([self._scan(part, count + SPARE, probes) for part in parts])

    def _scan(self, queries: Tensor, count: int, probes: int) -> Tensor:
        cells = _nearest_pivots(queries, self._pivots, probes)
        order = cells[:, 0].argsort()  # so that one query leaves the next its points in the cache
        batch, spans = self._records.of(queries, order), self._spans[cells[order].numpy()]
        found = torch.empty(len(queries), count, dtype=torch.int64, device="cpu")
        arguments = batch.ctypes.data, spans.ctypes.data, *batch.shape, probes, count
        self._records.kernels.scan(*arguments, found.data_ptr(), torch.get_num_threads())
        return torch.empty_like(found).index_copy_(0, order, found)

    def to_bytes(self) -> bytes:
        cells = np.empty(self._spans[:, 1].sum(), np.int32)
        for cell, members in enumerate(self._members):
            cells[members[:, 0].view(np.int32)] = cell
        np.savez(file := io.BytesIO(), pivots=self._pivots.numpy(), cells=cells)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, records: Records, saved: bytes, points: Tensor) -> Self:
        arrays = np.load(io.BytesIO(saved))
        found = cls(records, torch.from_numpy(arrays["pivots"]))
        rows = torch.arange(len(points), device="cpu")
        found.insert(points, rows, torch.from_numpy(arrays["cells"]))
        return found
