"""The edges to embed, from a file, from node numbers or from pairs of ids."""

import logging
import math
import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fmgnn_fast import limits
from fmgnn_fast.app.files import id_arrays, names
from fmgnn_fast.app.files.id_arrays import EdgeList
from fmgnn_fast.app.files.layout import Dialect, Layout

_log = logging.getLogger("fmgnn_fast")
_FEW_ROOTS = 10


def read(path: Path, layout: Layout, dialect: Dialect, preserve: str) -> EdgeList:
    from fmgnn_fast.app.files.edge_list import read_edge_list  # only files need DuckDB

    layout = replace(layout, is_hierarchy=preserve == "hierarchy")
    graph = read_edge_list(path, layout, dialect.of("edges"))[0]
    if layout.is_hierarchy and graph.by_position:
        first, second = map(shlex.quote, graph.by_position)
        _check_upright(
            graph.ends,
            f"If the parent comes first in {path}, pass --source {second} --target {first}, and "
            f"if not, --source {first} --target {second}. Or head the columns child and parent",
        )
    return graph._replace(ids=id_arrays.with_sides(graph.ids, graph.users))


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
    if isinstance(edges, torch.Tensor):
        (ids, ends), has_header = _numbered(edges, count), False
    else:
        ids, ends, has_header = _named(edges, preserve == "hierarchy")
    if preserve == "hierarchy" and not has_header:
        _check_upright(
            ends,
            "Swap the two ends, as edge_index.flip(0) does. If they are right, pass pairs of ids "
            "that begin with ('child', 'parent')",
        )
    if isinstance(weight, str):
        raise TypeError("weight names a column only with a file: pass a length for each edge")
    if weight is not None:
        weight = torch.as_tensor(weight, dtype=torch.float64).detach().cpu()
        if weight.shape != ends.shape[1:]:
            raise ValueError(f"weight must have shape [{ends.shape[1]}], got {list(weight.shape)}")
        weight = weight.numpy()
    return EdgeList(ids, ends, weight)


def checked(graph: EdgeList, preserve: str) -> EdgeList:
    """Checks the weights, and drops self-loops, which say nothing of a hierarchy or a distance."""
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
    return EdgeList(ids, ends, weights)


def _check_upright(ends: np.ndarray, advice: str) -> None:
    """Refuses edges that seem to lead from parents to children.

    A hierarchy spreads from few roots to many leaves, and seldom has two parents for a node.
    """
    size = int(ends.max(initial=0)) + 1
    sources, targets = ends[:, ends[0] != ends[1]]
    is_child, is_parent = (np.bincount(side, minlength=size) > 0 for side in (sources, targets))
    roots, leaves = int(np.sum(is_parent & ~is_child)), int(np.sum(is_child & ~is_parent))
    if roots <= leaves:
        return
    links = len(np.unique(sources.astype(np.int64) * size + targets))
    is_tree = links == is_parent.sum()
    if is_tree or roots > max(2 * leaves, _FEW_ROOTS):
        raise ValueError(
            f"each edge must lead from a child to its parent, but these make "
            f"{'a tree only' if is_tree else 'a likelier hierarchy'} the other way round: as they "
            f"stand, {roots:,} roots lie above {leaves:,} leaves. {advice}"
        )


def _numbered(index: torch.Tensor, count: int | None) -> tuple[pa.LargeStringArray, np.ndarray]:
    index = limits.as_index_pairs("edges", index, count)
    if count is None:
        count = int(index.max()) + 1 if index.numel() else 0
    return id_arrays.numbers(count), index.numpy()


def _named(pairs: Any, is_hierarchy: bool) -> tuple[pa.LargeStringArray, np.ndarray, bool]:
    """Numbers pairs of ids. Returns the ids, the ends, and whether the first pair was a header."""
    rows = []
    for pair in pairs:
        if isinstance(pair, str | bytes) or not hasattr(pair, "__len__") or len(pair) != 2:
            found = names.excerpt(pair)
            raise ValueError(f"edges must be a file, a [2, E] tensor or pairs of ids, got {found}")
        rows.append([*map(as_id, pair)])
    order = rows[1:] and all(rows[0]) and names.find_pair(rows[0], (names.CHILD, names.PARENT))
    if has_header := bool(order) and not any(name in rows[0] for row in rows[1:] for name in row):
        rows = [[row[i] for i in order or ()] for row in rows[1:]]
    numbers: dict[str, int] = {}
    ends = []
    for row in rows:
        ends_of_row = [numbers.setdefault(name, len(numbers)) for name in row if name]
        if len(ends_of_row) == 2:
            ends.append(ends_of_row)
        elif not is_hierarchy:  # in a hierarchy, a lone id is a root
            raise ValueError(f"an edge needs two ids, got {names.excerpt(row)}")
    ids = id_arrays.texts(numbers)
    return ids, np.array(ends, np.int64).reshape(-1, 2).T, has_header


def as_id(name: Any) -> str:
    """Returns an id as text, or "" if it is missing.

    A data frame with a missing id holds the others as floats, so 7.0 becomes "7".
    """
    name = name.item() if hasattr(name, "item") else name
    if isinstance(name, float) and (math.isnan(name) or name.is_integer()):
        name = None if math.isnan(name) else int(name)
    return "" if name is None else str(name)
