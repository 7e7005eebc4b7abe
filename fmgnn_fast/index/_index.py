"""The index: its points, its graphs, and the beam that gives the recall that was asked for."""

import io
import math
import os
import warnings
from collections.abc import Callable
from itertools import chain
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import limits
from fmgnn_fast.index import _archive
from fmgnn_fast.index._graph import Graph
from fmgnn_fast.index._order import shuffled_rows
from fmgnn_fast.index._records import needs_float64
from fmgnn_fast.index._space import Points, Space
from fmgnn_fast.ops._arguments import Curvature, Curvatures
from fmgnn_fast.ops._knn import Neighbors, check_count

_COUNT, _SAMPLE = 10, 500  # the recall is that of so many neighbours, for so many of the points
_BEAMS = [round(16 * 2 ** (step / 3)) for step in range(22)]  # from 16 to 2,048
_STALLED = 0.9  # the share of its misses that a stalled search keeps with four times the beam
_BEAM_TO_FIND_ITSELF = 32
_MOST_GRAPHS = 4
# `add` measures again after so much growth, and builds anew after so much.
_GROWTH_TO_TUNE, _GROWTH_TO_BUILD = 1.02, 2


class Index:
    """Finds nearly all of the nearest neighbours, without measuring the distance to every point.

    It is an HNSW graph (Malkov and Yashunin, 2018) of usearch, searched by the true distance, and
    needs the extra `index`. It keeps a copy of the points, and runs on the CPU, on torch's number
    of threads. On several threads, two builds differ a little.

    Args:
        points: `[N, d]`. In a product of spaces, `[N, F, d]` as for `ops.product_cdist`, or a list
            of each factor's `[N, d]`, whose widths may differ.
        k: the curvature, or one for each factor, or None for `‖x - y‖`.
        manifold: `"stereographic"` for the points of `ops`, or `"lorentz"` for those of `lorentz`.
        recall: the share of the ten nearest neighbours to find. The index takes the narrowest
            `beam` that reaches it on a sample of its points, and warns if none does.

    Attributes:
        beam: how many candidates a search for ten keeps. A wider one is slower, and misses less.

    Examples:
        >>> points = ops.expmap0(torch.randn(1000, 4), -1.0)
        >>> index = fmgnn_fast.Index(points, -1.0)
        >>> index.search(points[7], 1)
        Neighbors(indices=tensor([7]), distances=tensor([0.]))
        >>> len(index), index.recall > 0.95
        (1000, True)
    """

    _measured: tuple[int, int, float]  # the size and the beam, and the recall that they gave

    def __init__(
        self,
        points: Points,
        k: Curvature | Curvatures | None = None,
        *,
        manifold: str = "stereographic",
        recall: float = 0.98,
    ) -> None:
        self._wanted = limits.as_fraction("recall", recall)
        self._space = Space.of(points, k, manifold)
        given = self._space.checked("points", points).detach()
        # `_room` has the points, and after them space for some more.
        self._room = self._points = given.clone(memory_format=torch.contiguous_format)
        self._build()

    def __len__(self) -> int:
        return len(self._points)

    def __repr__(self) -> str:
        return f"Index({len(self):,} points, recall at 10 of {self.recall:.3f}, beam={self.beam})"

    @property
    def recall(self) -> float:
        """The share of their ten nearest others that up to 500 of the points find with `beam`."""
        if self._measured[:2] != (len(self), self.beam):
            self._measured = len(self), self.beam, self._judge_of_sample()(self.beam)
        return self._measured[2]

    def search(self, queries: Points, count: int) -> Neighbors:
        """Finds near points, nearest first. Some may be missed, but their distances are exact.

        Args:
            queries: `[..., d]`, or in a product `[..., F, d]` or a list of factors. Many in one
                call cost far less than one at a time.
            count: how many to find, at most `len(index)`.

        Returns:
            The named tuple `(indices, distances)` of `ops.knn`, both `[..., count]`, on the device
                of the queries. The distances have their dtype, and pass them a gradient.

        Examples:
            >>> index = fmgnn_fast.Index(torch.tensor([[0.8], [0.3], [-0.5]]), -1.0)
            >>> index.search(torch.tensor([[0.6]]), 2).indices
            tensor([[1, 0]])
        """
        x, count = self._space.checked("queries", queries), self._checked_count(count)
        rows, distances = self._search(x.reshape(-1, *x.shape[-2:]), count, self.beam)
        like, shape = queries if isinstance(queries, Tensor) else queries[0], (*x.shape[:-2], count)
        return Neighbors(rows.reshape(shape).to(like.device), distances.reshape(shape).to(like))

    def measure_recall(self, queries: Points, count: int = _COUNT) -> float:
        """The share of the `count` nearest points that `search` finds for these queries.

        This runs the exact search too. Of points that are equally near, any one counts.

        Examples:
            >>> index = fmgnn_fast.Index(torch.randn(1000, 3), 1.0)
            >>> index.measure_recall(torch.randn(100, 3), 5) > 0.95
            True
        """
        x, count = self._space.checked("queries", queries), self._checked_count(count)
        return self._judge(x.detach().reshape(-1, *x.shape[-2:]), count)(self.beam)

    def add(self, points: Points) -> None:
        """Adds points, whose rows follow those that are there. If that fails, none is added.

        As the index grows it chooses its `beam` again, and at twice the size it is built anew.

        Args:
            points: like those that the index was built from.

        Examples:
            >>> index = fmgnn_fast.Index(torch.tensor([[0.8], [-0.5]]), -1.0)
            >>> index.add(torch.tensor([[0.3]]))
            >>> index.search(torch.tensor([0.6]), 1).indices
            tensor([2])
        """
        new = self._space.checked("points", points).detach().reshape(-1, *self._points.shape[1:])
        if new.dtype.itemsize > self._points.dtype.itemsize:
            raise TypeError("the index holds float32, which would round these points of float64")
        before, old, total = dict(vars(self)), len(self), len(self) + len(new)
        if total == old:
            return
        with torch.inference_mode():  # which alone may write to a tensor that was made in it
            if total > len(self._room):
                self._room = self._points.new_empty(total + old // 8, *new.shape[1:])
                self._room[:old] = self._points
            self._room[old:total] = new
        self._points = self._room[:total]
        try:
            self._link(old)
        except BaseException:
            vars(self).update(before, _graphs=[])  # they may hold new rows, and are built again
            raise

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the index into one file, whole or not at all.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     fmgnn_fast.Index(torch.rand(50, 2)).save(f"{folder}/points.index")
            ...     fmgnn_fast.Index.load(f"{folder}/points.index")
            Index(50 points, recall at 10 of 1.000, beam=16)
        """
        with _archive.replacing(path) as file:
            self._write(file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Opens what `save` wrote. A damaged file raises a `ValueError`.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     fmgnn_fast.Index(torch.eye(3), 1.0).save(f"{folder}/axes.index")
            ...     index = fmgnn_fast.Index.load(f"{folder}/axes.index")
            >>> index.search(torch.tensor([0.0, 2.0, 0.0]), 1).indices
            tensor([1])
        """
        index = cls.__new__(cls)
        with open(path, "rb") as file:
            index._read(file, os.fspath(path))
        return index

    def __getstate__(self) -> bytes:
        self._write(file := io.BytesIO())
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self._read(io.BytesIO(state), "the pickle")

    def _checked_count(self, count: int) -> int:
        return check_count(count, self._points, "the index")

    def _search(self, queries: Tensor, count: int, beam: int) -> Neighbors:
        """Merges what the graphs find for `[Q, F, d]`, by exact distance and then by row."""
        beam = limits.as_count("beam", beam) + 2 * max(0, count - _COUNT)
        x, space, points = queries.detach(), self._space, self._points
        if not (count and len(x)):
            rows = x.new_zeros(len(x), count, dtype=torch.int64)
            return Neighbors(rows, rows.to(x.dtype))
        rows = torch.cat([graph.find(x, count, beam) for graph in self._built()], 1).sort().values
        is_void = rows < 0
        is_void[:, 1:] |= rows[:, 1:] == rows[:, :-1]
        if (is_short := (~is_void).sum(1) < count).any():  # asked for more than can be reached
            rows[is_short, :count] = space.nearest(x[is_short], points, count).sort().values
            is_void[is_short] = torch.arange(rows.shape[1], device="cpu") >= count
        distances = space.distances(queries, points, rows).masked_fill(is_void, math.inf)
        distances, order = distances.sort(stable=True)
        return Neighbors(rows.gather(1, order[:, :count]), distances[:, :count])

    def _built(self) -> list[Graph]:
        if not self._graphs:  # an `add` was interrupted
            self._build()
        return self._graphs

    def _build(self) -> None:
        """Builds a graph of all points and, while the recall stalls, one of those that it loses."""
        points, rows = self._points, torch.arange(len(self), device="cpu")
        in_float64, judge = needs_float64(self._space, points), None
        graphs: list[Graph] = []
        while len(graphs) < _MOST_GRAPHS:
            graph = Graph(self._space, in_float64)
            graph.insert(points, rows)
            self._graphs = graphs = [*graphs, graph]
            judge = judge or self._judge_of_sample()
            if self._tune(judge, may_give_up=len(graphs) < _MOST_GRAPHS):
                break
            found = graph.find(points, 1, _BEAM_TO_FIND_ITSELF)[:, 0]
            is_lost = (found != rows).nonzero()[:, 0]
            is_lost = is_lost[(self._points[found[is_lost]] != points[is_lost]).flatten(1).any(1)]
            if not len(is_lost):
                self._tune(judge, may_give_up=False)
                break
            points, rows = points[is_lost], rows[is_lost]
        self._size_when_built = len(self)
        if self.recall < self._wanted:
            warnings.warn(
                f"the index finds {self.recall:.1%} of the ten nearest points, and not "
                f"{self._wanted:.1%}: these points suit the exact search better",
                RuntimeWarning,
                stacklevel=3,
            )

    def _link(self, first: int) -> None:
        """Brings the rows from `first` on into the graphs."""
        new, graph = self._points[first:], self._graphs[0] if self._graphs else None
        if (
            graph is None
            or len(self) >= _GROWTH_TO_BUILD * self._size_when_built
            or needs_float64(self._space, new) > graph.in_float64
        ):
            return self._build()
        graph.insert(new, torch.arange(first, len(self), device="cpu"))
        is_due = len(self) >= _GROWTH_TO_TUNE * self._size_when_tuned
        if is_due and not self._tune(self._judge_of_sample(), may_give_up=True):
            self._build()

    def _tune(self, judge: Callable[[int], float], may_give_up: bool) -> bool:
        """Widens the beam until the recall is reached. Returns False if it stalls before that."""
        misses: list[float] = []
        for self.beam in _BEAMS:
            recall = judge(self.beam)
            self._measured, self._size_when_tuned = (len(self), self.beam, recall), len(self)
            misses.append(1 - recall)
            if recall >= self._wanted:
                break
            if may_give_up and len(misses) > 6 and misses[-1] > _STALLED * misses[-7]:
                return False
        return True

    def _judge_of_sample(self) -> Callable[[int], float]:
        queries = self._points[shuffled_rows(len(self), seed=1)[:_SAMPLE]]
        return self._judge(queries, min(_COUNT + 1, len(self)), given=1)

    def _judge(self, queries: Tensor, count: int, given: int = 0) -> Callable[[int], float]:
        """The recall as a function of the beam. The first `given` hits of a query do not count."""
        if count <= given or not len(queries):
            return lambda beam: 1.0
        nearest = self._space.nearest(queries, self._points, count)
        reach = self._space.distances(queries, self._points, nearest).amax(1, keepdim=True)

        def recall(beam: int) -> float:
            # A distance's last bit can depend on the rows that are measured beside it.
            is_hit = self._search(queries, count, beam).distances <= reach * (1 + 1e-6)
            return float((is_hit.sum(1) - given).clamp_min(0).double().mean()) / (count - given)

        return recall

    def _write(self, file: IO[bytes]) -> None:
        graphs, points = self._built(), self._points.numpy()
        content = self._space._asdict() | {
            "dtype": points.dtype.str,
            "graphs": len(graphs),
            "graphs_in_float64": graphs[0].in_float64,
            "beam": limits.as_count("beam", self.beam),
            "recall": self.recall,
            "wanted_recall": self._wanted,
            "size_when_built": self._size_when_built,
            "size_when_tuned": self._size_when_tuned,
        }
        parts = ((f"graph.{number}", graph.to_bytes()) for number, graph in enumerate(graphs))
        _archive.write(file, content, chain([("points", points.ravel().view("B").data)], parts))

    def _read(self, file: IO[bytes], name: str) -> None:
        with _archive.reading(file, name) as (content, read):
            self._space = space = Space(*(content[field] for field in Space._fields))
            points = np.frombuffer(read("points"), content["dtype"]).copy()
            shape = -1, len(space.widths), max(space.widths)
            self._room = self._points = torch.from_numpy(points.reshape(shape))
            self._graphs = [
                Graph(space, content["graphs_in_float64"], read(f"graph.{number}"))
                for number in range(content["graphs"])
            ]
            if len(self._graphs[0]) != len(self):
                raise ValueError("its graph does not fit its points")
            self.beam, self._wanted = content["beam"], content["wanted_recall"]
            self._measured = len(self), self.beam, content["recall"]
            self._size_when_built = content["size_when_built"]
            self._size_when_tuned = content["size_when_tuned"]
