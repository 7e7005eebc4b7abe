"""The edges to embed, from a file, from node numbers or from pairs of ids."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fmgnn_fast import _checks
from fmgnn_fast.io import id_arrays
from fmgnn_fast.io.id_arrays import EdgeList
from fmgnn_fast.io.layout import Dialect, Layout

_log = logging.getLogger("fmgnn_fast")


def read(path: Path, layout: Layout, dialect: Dialect, preserve: str) -> EdgeList:
    """In a hierarchy, columns headed child and parent are found in either order."""
    from fmgnn_fast.io.edge_list import read_edge_list  # only files need DuckDB

    if preserve == "hierarchy" and layout.source is layout.target is None:
        layout = replace(layout, remembered={"source": "child", "target": "parent"})
    return read_edge_list(path, layout, dialect.of("edges"))[0]


def as_edge_list(edges: Any, weight: Any, preserve: str) -> EdgeList:
    if isinstance(edges, EdgeList):
        return edges
    if isinstance(edges, str | os.PathLike):
        if not isinstance(weight, str | None):
            raise TypeError("with a file of edges, weight must be the name of a column")
        return read(Path(edges), Layout(weight=weight), Dialect(), preserve)
    count = getattr(edges, "num_nodes", None)
    if hasattr(edges, "edge_index"):
        if weight is None and preserve == "distances":
            weight = getattr(edges, "edge_weight", None)
        edges = edges.edge_index
    if isinstance(edges, np.ndarray) and edges.dtype.kind in "iuf":
        edges = torch.tensor(edges)
    ids, ends = _numbered(edges, count) if isinstance(edges, torch.Tensor) else _named(edges)
    if isinstance(weight, str):
        raise TypeError("weight names a column only with a file: pass a length for each edge")
    if weight is not None:
        weight = torch.as_tensor(weight, dtype=torch.float64).detach().cpu()
        _checks.check_shape("weight", weight, weight.shape == ends.shape[1:], f"[{ends.shape[1]}]")
        weight = weight.numpy()
    return EdgeList(ids, ends, weight)


def checked(graph: EdgeList, preserve: str) -> EdgeList:
    """Without self-loops, which say nothing of either a hierarchy or a distance."""
    ids, ends, weights = graph[:3]
    is_loop = ends[0] == ends[1]
    if is_loop.all():
        raise ValueError("there is no edge between two different nodes, so nothing to embed")
    if is_loop.any():
        _log.warning(
            f"Warning: left out {is_loop.sum():,} of the edges, which lead from a node to itself, "
            f"as from {ids[ends[0, is_loop.argmax()]].as_py()!r}."
        )
        ends, weights = ends[:, ~is_loop], None if weights is None else weights[~is_loop]
    if weights is not None:
        if preserve == "hierarchy":
            raise ValueError("a hierarchy has no weights: leave them out, or preserve distances")
        if (bad := ~(np.isfinite(weights) & (weights > 0))).any():
            first, second = (ids[end].as_py() for end in ends[:, bad.argmax()])
            raise ValueError(
                f"a weight is an edge's length, and must be finite and above 0, but that from "
                f"{first!r} to {second!r} is {weights[bad.argmax()]:g}"
            )
    if preserve == "hierarchy":
        children, parents = (int(np.count_nonzero(np.bincount(side))) for side in ends)
        if parents > max(2 * children, 10):
            _log.warning(
                f"Warning: there are {parents:,} parents and only {children:,} children. Each edge "
                "must lead from a child to its parent: if these do not, swap source and target."
            )
    return EdgeList(ids, ends, weights)


def _numbered(index: torch.Tensor, count: int | None) -> tuple[pa.LargeStringArray, np.ndarray]:
    _checks.check_index_pairs("edges", index, "E")
    index = _checks.unwrapped(index).cpu()
    if count is None:
        count = int(index.max()) + 1 if index.numel() else 0
    _checks.check_index_range("edges", index, count)
    return id_arrays.numbers(count), index.numpy()


def _named(pairs: Any) -> tuple[pa.LargeStringArray, np.ndarray]:
    numbers: dict[str, int] = {}
    ends = []
    for pair in pairs:
        if isinstance(pair, str | bytes) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"edges must be a file, a [2, E] tensor or pairs of ids, got {pair!r}")
        ends += [numbers.setdefault(str(name), len(numbers)) for name in pair]
    return pa.array(list(numbers), pa.large_string()), np.array(ends, np.int64).reshape(-1, 2).T
