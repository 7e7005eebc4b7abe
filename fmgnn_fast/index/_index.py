"""The public class: it checks its arguments, keeps the points, and saves itself."""

import io
import os
from itertools import chain
from pathlib import Path
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import limits
from fmgnn_fast._whole_files import replacing_file
from fmgnn_fast.index import _archive, _plan
from fmgnn_fast.index._cells import Cells
from fmgnn_fast.index._graph import Graph, import_usearch
from fmgnn_fast.index._records import Records, needs_float64
from fmgnn_fast.index._space import Points, Space
from fmgnn_fast.ops._arguments import Curvature, Curvatures
from fmgnn_fast.ops._knn import Neighbors, check_count

# `add` chooses the effort again after so much growth, and builds anew after so much.
_GROWTH_TO_TUNE, _GROWTH_TO_BUILD = 1.02, 2


class Index:
    """Finds nearly all of the nearest neighbours, without measuring the distance to every point.

    It builds an HNSW graph (Malkov and Yashunin, 2018) of usearch, which is searched by the true
    distance, and needs the extra `index`. Where a graph is slower or gets lost, as among many
    separate clusters, it scans the cells of points around a query's nearest pivots instead.
    Where neither gains, as on noise in many dimensions, it searches exactly.

    It keeps a copy of the points, and runs on the CPU, on torch's number of threads. On several
    threads, two builds differ a little. Threads may search at once, but not while one adds.

    Args:
        points: `[N, d]`. In a product of spaces, `[N, F, d]` as for `ops.product_cdist`, or a list
            of each factor's `[N, d]`, whose widths may differ.
        k: the curvature, or one for each factor, or None for `‖x - y‖`.
        manifold: `"stereographic"` for the points of `ops`, or `"lorentz"` for those of `lorentz`.
        recall: the share of the ten nearest neighbours to find. The index takes the least
            `effort` that reaches it on a sample of its points.

    Attributes:
        effort: the number of candidates that a search for ten keeps in a graph, or of cells that
            it scans. Raise it to miss less, or lower it to be faster.

    Examples:
        >>> points = ops.expmap0(torch.randn(1000, 4), -1.0)
        >>> index = fmgnn_fast.Index(points, -1.0)
        >>> index.search(points[7], 1)
        Neighbors(indices=tensor([7]), distances=tensor([0.]))
        >>> len(index), index.recall > 0.95
        (1000, True)
    """

    _finders: _plan.Finders | None  # None after an `add` that was interrupted
    _measured: tuple[int, int, float]  # the size and the effort, and the recall that they gave

    def __init__(
        self,
        points: Points,
        k: Curvature | Curvatures | None = None,
        *,
        manifold: str = "stereographic",
        recall: float = 0.98,
    ) -> None:
        import_usearch()
        self._wanted = limits.as_fraction("recall", recall)
        self._space = Space.of(points, k, manifold)
        given = self._space.checked("points", points).detach()
        # `_room` has the points, and after them space for some more.
        self._room = self._points = given.clone(memory_format=torch.contiguous_format)
        self._build()

    def __len__(self) -> int:
        return len(self._points)

    def __repr__(self) -> str:
        how = f"{self.method} at effort {self.effort}"
        return f"Index({len(self):,} points, {how}, recall at 10 of {self.recall:.3f})"

    @property
    def method(self) -> str:
        """How it searches: `"graph"`, `"cells"` or `"exact"`."""
        finders, _ = self._search_settings()
        return finders[0].method if finders else "exact"

    @property
    def recall(self) -> float:
        """The share of their ten nearest others that up to 500 of the points find now.

        New queries may find a little less, or much less if they are unlike the points.
        `measure_recall` tells.
        """
        finders, effort = self._search_settings()
        if self._measured[:2] != (len(self), effort):
            judge = _plan.Judge.of_sample(self._space, self._points)
            self._measured = len(self), effort, judge.recall(finders, effort)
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
        arguments = *self._search_settings(), x.reshape(-1, *self._space.shape), count
        rows, distances = _plan.search(self._space, self._points, *arguments)
        like, shape = queries if isinstance(queries, Tensor) else queries[0], (*x.shape[:-2], count)
        return Neighbors(rows.reshape(shape).to(like.device), distances.reshape(shape).to(like))

    def measure_recall(self, queries: Points, count: int = 10) -> float:
        """The share of the `count` nearest points that `search` finds for these queries.

        This runs the exact search too. Of points that are equally near to six digits, any
        one counts.

        Examples:
            >>> index = fmgnn_fast.Index(torch.randn(1000, 3), 1.0)
            >>> index.measure_recall(torch.randn(100, 3), 5) > 0.95
            True
        """
        x, count = self._space.checked("queries", queries), self._checked_count(count)
        x = x.detach().reshape(-1, *self._space.shape)
        return _plan.Judge(self._space, self._points, x, count).recall(*self._search_settings())

    def add(self, points: Points) -> None:
        """Adds points, whose rows follow those that are there. If that fails, none is added.

        As the index grows it chooses its `effort` again, and at twice the size it is built anew.

        Args:
            points: like those that the index was built from.

        Examples:
            >>> index = fmgnn_fast.Index(torch.tensor([[0.8], [-0.5]]), -1.0)
            >>> index.add(torch.tensor([[0.3]]))
            >>> index.search(torch.tensor([0.6]), 1).indices
            tensor([2])
        """
        new = self._space.checked("points", points).detach().reshape(-1, *self._space.shape)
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
            self._take_in(old)
        except BaseException:
            vars(self).update(before, _finders=None)  # they may hold new rows, and are built again
            raise

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the index into one file, whole or not at all.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     fmgnn_fast.Index(torch.rand(50, 2)).save(f"{folder}/points.index")
            ...     fmgnn_fast.Index.load(f"{folder}/points.index")
            Index(50 points, graph at effort 16, recall at 10 of 1.000)
        """
        with replacing_file(Path(path)) as partial, partial.open("wb") as file:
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

    def _search_settings(self) -> tuple[_plan.Finders, int]:
        while self._finders is None:
            self._build()
        return self._finders, limits.as_count("effort", self.effort)

    def _build(self) -> None:
        self._records = Records(self._space, needs_float64(self._space, self._points))
        self._follow(_plan.build(self._records, self._points, self._wanted))
        self._size_when_built = len(self)

    def _follow(self, plan: _plan.Plan) -> None:
        self._finders, self.effort, self._size_when_tuned = plan.finders, plan.effort, len(self)
        self._measured = len(self), plan.effort, plan.recall

    def _take_in(self, first: int) -> None:
        """Makes the rows from `first` on known to the search."""
        new = self._points[first:]
        if (
            self._finders is None
            or len(self) >= _GROWTH_TO_BUILD * self._size_when_built
            or needs_float64(self._space, new) > self._records.in_float64
        ):
            return self._build()
        if not self._finders:
            return
        self._finders[0].insert(new, torch.arange(first, len(self), device="cpu"))
        if len(self) >= _GROWTH_TO_TUNE * self._size_when_tuned:
            plan = _plan.retuned(self._space, self._points, *self._search_settings(), self._wanted)
            if plan is None:
                return self._build()
            self._follow(plan)

    def _write(self, file: IO[bytes]) -> None:
        (finders, effort), points = self._search_settings(), self._points.numpy()
        content = self._space._asdict() | {
            "dtype": points.dtype.str,
            "records_in_float64": self._records.in_float64,
            "method": self.method,
            "finders": len(finders),
            "effort": effort,
            "recall": self.recall,
            "wanted_recall": self._wanted,
            "size_when_built": self._size_when_built,
            "size_when_tuned": self._size_when_tuned,
        }
        parts = ((f"finder.{number}", one.to_bytes()) for number, one in enumerate(finders))
        _archive.write(file, content, chain([("points", points.ravel().view("B").data)], parts))

    def _read(self, file: IO[bytes], name: str) -> None:
        with _archive.reading(file, name) as (content, read):
            self._space = space = Space(*(content[field] for field in Space._fields))
            points = np.frombuffer(read("points"), content["dtype"]).reshape(-1, *space.shape)
            self._room = self._points = torch.from_numpy(points.copy())
            self._records = Records(space, content["records_in_float64"])
            kinds: dict[str, type[Graph | Cells]] = {"graph": Graph, "cells": Cells}
            finders = [
                kinds[content["method"]].from_bytes(
                    self._records, read(f"finder.{i}"), self._points
                )
                for i in range(content["finders"])
            ]
            self._follow(_plan.Plan(finders, content["effort"], content["recall"]))
            self._wanted = content["wanted_recall"]
            self._size_when_built = content["size_when_built"]
            self._size_when_tuned = content["size_when_tuned"]
