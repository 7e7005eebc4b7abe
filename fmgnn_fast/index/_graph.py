"""One HNSW graph of usearch, with our compiled metric."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm

from fmgnn_fast.index._cells import USUAL_COUNT, cells_of, shuffled_rows
from fmgnn_fast.index._records import SPARE, Records

_LINKS = 32  # of a new point. Links back may bring it to twice as many
_BEAM_TO_INSERT, _BEAM_OF_SCOUTS = 64, 400
_SCOUTS = 16  # times √N
_SHELL = 0.5  # the thickness of a shell, as a distance at k = -1
# usearch gives each thread one stretch of a batch, so only short batches keep their order.
_POINTS_AT_ONCE, _QUERIES_AT_ONCE = 1024, 16_384
_LEAST_QUERIES_TO_SORT = 512  # fewer share too little of the graph to gain from the cache


def import_usearch() -> ModuleType:
    try:
        from usearch import index
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "an index needs usearch: pip install 'fmgnn-fast[index]'", name="usearch"
        ) from error
    return index


class Graph:
    """Finds points by a walk along links, which keeps a *beam* of the best candidates."""

    method = "graph"

    def __init__(self, records: Records) -> None:
        usearch, self._records = import_usearch(), records
        self._lock = threading.Lock()  # the beam is a setting of the graph, and not of a call
        self._metric = usearch.CompiledMetric(
            records.kernels.metric,
            usearch.MetricKind.L2sq,  # only a label
            usearch.MetricSignature.ArrayArraySize,
        )
        self._hnsw: Any = usearch.Index(
            ndim=records.words,
            dtype="f32",
            metric=self._metric,
            connectivity=_LINKS,
            enable_key_lookups=False,
        )

    def insert(self, points: Tensor, rows: Tensor, cells: Tensor | None = None) -> None:
        """Adds the points `[N, F, d]`, which searches will call by these `rows [N]`."""
        cells = cells_of(points) if cells is None else cells
        stretch = torch.from_numpy(self._records.space.stretch(points.numpy()))
        with tqdm(desc="Index", total=len(rows), unit="point", delay=5, disable=None) as bar:
            for stage, are_scouts in _stages(stretch, cells):
                self._hnsw.expansion_add = _BEAM_OF_SCOUTS if are_scouts else _BEAM_TO_INSERT
                for some in stage.split(_POINTS_AT_ONCE):
                    batch = self._records.of(points, some, rows)
                    with self._running(len(some)) as threads:
                        self._hnsw.add(rows[some].numpy(), batch, threads=threads)
                    bar.update(len(some))

    def find(self, queries: Tensor, count: int, effort: int) -> Tensor:
        """The nearest rows that a walk reaches, `[Q, count + SPARE]`, or -1 where rows run out."""
        beam, count = effort + 2 * max(0, count - USUAL_COUNT), count + SPARE
        found = torch.empty(len(queries), count, dtype=torch.int64, device="cpu")
        if len(queries) < _LEAST_QUERIES_TO_SORT:
            order = torch.arange(len(queries), device="cpu")
        else:
            order = cells_of(queries).argsort()
        for some in order.split(_QUERIES_AT_ONCE):
            batch = self._records.of(queries, some)
            with self._running(len(some)) as threads:
                self._hnsw.expansion_search = beam
                matches = self._hnsw.search(batch, count, threads=threads)
            keys = torch.from_numpy(matches.keys.view("int64"))
            if len(some) == 1:  # usearch then leaves out the axis, and the places that are empty
                found[some] = torch.nn.functional.pad(keys, (0, count - len(keys)), value=-1)
            else:
                reached = torch.from_numpy(matches.counts)[:, None]
                found[some] = keys.where(torch.arange(count, device="cpu") < reached, -1)
        return found

    def to_bytes(self) -> bytes:
        return self._hnsw.save()

    @classmethod
    def from_bytes(cls, records: Records, saved: bytes, points: Tensor) -> Self:
        graph = cls(records)
        graph._hnsw.load(saved)
        if graph._hnsw.ndim != records.words or len(graph._hnsw) > len(points):
            raise ValueError("its graph does not fit its points")
        graph._hnsw.metric = graph._metric  # loading puts usearch's own in its place
        return graph

    @contextmanager
    def _running(self, tasks: int) -> Iterator[int]:
        """Gives the number of threads, and undoes usearch's change of Ctrl-C into an error."""
        try:
            with self._lock:
                yield min(tasks, torch.get_num_threads())
        except RuntimeError as error:
            if "has been terminated" in str(error):
                raise KeyboardInterrupt from None
            raise


def _stages(stretch: Tensor, cells: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """Cuts the points into groups, to be inserted in turn, and says which of these are scouts.

    Shells follow each other from the origin of a ball outward. A point's nearest neighbours mostly
    lie further in, so they are there when it arrives, and it links to them.

    Each shell begins with its *scouts*, a random few that search widely. They link the clusters
    while those are still too small to trap a walk. The other points follow cell by cell, so that a
    search, like an insertion, stays within a small part of the memory.
    """
    shuffled = shuffled_rows(len(cells))
    scouts = min(len(cells) // 8, int(_SCOUTS * math.sqrt(len(cells))))
    shuffled[scouts:] = shuffled[scouts:][cells[shuffled[scouts:]].argsort(stable=True)]
    ranks = 2 * (stretch.clamp_min(1).log().sum(1) / _SHELL).long()[shuffled]
    ranks[scouts:] += 1
    ranks, order = ranks.sort(stable=True)
    ranks, sizes = ranks.unique_consecutive(return_counts=True)
    return zip(shuffled[order].split(sizes.tolist()), (ranks % 2 == 0).tolist(), strict=True)
