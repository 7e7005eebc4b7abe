"""One HNSW graph of usearch, with our compiled metric."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fmgnn_fast import backends
from fmgnn_fast.index import _order
from fmgnn_fast.index._records import QUERY, records
from fmgnn_fast.index._space import Space

_LINKS = 32  # of a new point. Links back may bring it to twice as many
_BEAM_TO_INSERT, _BEAM_OF_SCOUTS = 64, 400
# usearch gives each thread one stretch of a batch, so only short batches keep the order.
_BATCH = 1024
_LEAST_QUERIES_TO_SORT = 4096  # fewer share too little of the graph to gain from the cache


class Graph:
    """Finds the rows that it was given. `saved` is what `to_bytes` returned."""

    def __init__(self, space: Space, in_float64: bool, saved: bytes | None = None) -> None:
        try:
            from usearch import index as usearch
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "an index needs usearch: pip install 'fmgnn-fast[index]'", name="usearch"
            ) from error
        if reason := backends.unavailable_reason("cpu", torch.device("cpu")):
            raise RuntimeError(f"an index needs the back end 'cpu', which cannot run: {reason}")
        from fmgnn_fast.backends import cpu

        self._space, self.in_float64 = space, in_float64
        self._lock = threading.Lock()  # the beam is a setting of the graph, and not of a call
        metric = usearch.CompiledMetric(
            cpu.index_metric(len(space.widths) > 1, in_float64),
            usearch.MetricKind.L2sq,  # only a label
            usearch.MetricSignature.ArrayArraySize,
        )
        no_points = torch.empty(0, len(space.widths), max(space.widths), device="cpu")
        words = records(space, no_points, QUERY, in_float64).shape[1]
        self._hnsw: Any = usearch.Index(
            ndim=words, dtype="f32", metric=metric, connectivity=_LINKS, enable_key_lookups=False
        )
        if saved is not None:
            self._hnsw.load(saved)
            if self._hnsw.ndim != words:
                raise ValueError("its graph does not fit its points")
            self._hnsw.metric = metric  # loading puts usearch's own in its place

    def __len__(self) -> int:
        return self._hnsw.stats.nodes

    def to_bytes(self) -> bytes:
        return self._hnsw.save()

    def insert(self, points: Tensor, rows: Tensor) -> None:
        """Adds the points `[N, F, d]`, which searches will call by these `rows [N]`."""
        with tqdm(desc="Index", total=len(rows), unit="point", delay=5, disable=None) as bar:
            for stage, are_scouts in _order.stages(self._space, points):
                self._hnsw.expansion_add = _BEAM_OF_SCOUTS if are_scouts else _BEAM_TO_INSERT
                for some in stage.split(_BATCH):
                    batch = records(self._space, points[some], rows[some], self.in_float64)
                    with self._running() as threads:
                        self._hnsw.add(rows[some].numpy(), batch, threads=min(threads, len(some)))
                    bar.update(len(some))

    def find(self, queries: Tensor, count: int, beam: int) -> Tensor:
        """The nearest rows that each query reaches, `[Q, count]`, and -1 where it reaches fewer."""
        found = torch.empty(len(queries), count, dtype=torch.int64, device="cpu")
        if len(queries) < _LEAST_QUERIES_TO_SORT:
            order = torch.arange(len(queries), device="cpu")
        else:
            order = _order.by_neighborhood(queries.flatten(1))
        for some in order.split(16 * _BATCH):
            batch = records(self._space, queries[some], QUERY, self.in_float64)
            with self._running() as threads:
                self._hnsw.expansion_search = beam
                matches = self._hnsw.search(batch, count, threads=min(threads, len(some)))
            keys = torch.from_numpy(matches.keys.view("int64"))
            if len(some) == 1:  # usearch then leaves out the axis, and the places that are empty
                found[some] = torch.nn.functional.pad(keys, (0, count - len(keys)), value=-1)
            else:
                reached = torch.from_numpy(matches.counts)[:, None]
                found[some] = keys.where(torch.arange(count, device="cpu") < reached, -1)
        return found

    @contextmanager
    def _running(self) -> Iterator[int]:
        """Gives the number of threads, and undoes usearch's change of Ctrl-C into an error."""
        try:
            with self._lock:
                yield torch.get_num_threads()
        except RuntimeError as error:
            if "has been terminated" in str(error):
                raise KeyboardInterrupt from None
            raise
