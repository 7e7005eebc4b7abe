"""Each factor of an embedding in two dimensions, with the graph's edges as geodesics."""

import math
import os

import numpy as np
import pyarrow as pa
import torch
from matplotlib.collections import LineCollection
from scipy.sparse import csgraph
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.closure import adjacency
from fmgnn_fast.app.embed.pieces import moved
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.processes.sliced import Sliced
from fmgnn_fast.app.runs.picture import MOST_POINTS, Picture, in_a_plane

_MOST_EDGES, _MOST_LABELS = 10_000, 12
_LABEL_SIZE = 0.2, 0.03  # as shares of a picture's width
_BENDS = 17  # points along an edge
# A ball is drawn with its distances from the origin shortened alike, so that none is over this.
# At their true size, most points of a hierarchy would lie within a pixel of the boundary.
_FARTHEST = 3.6


def draw(
    factors: list[tuple[Tensor, float]],
    edges: Tensor,
    ids: pa.Array,
    path: str | os.PathLike[str],
    set_apart: bool,
    division: Division = ALONE,
) -> None:
    """Draws the nodes that have the most edges.

    Components that were `set_apart` lie far out, as slivers, so the largest is moved to the centre.
    With a division, none were. Each process then gives its share of the points and of the edges,
    and the first draws.
    """
    degrees = division.total(torch.bincount(edges.flatten(), minlength=len(ids)))
    nodes = degrees.argsort(descending=True, stable=True)[:MOST_POINTS]
    in_view = _in_largest_component(edges, len(ids))[nodes] if set_apart else None
    place = torch.full((len(ids),), -1).index_copy(0, nodes, torch.arange(len(nodes)))
    all_ends = division.sliced(place[edges.long()].T)
    slices = all_ends.slices if isinstance(all_ends, Sliced) else [all_ends]
    ends = torch.cat([some[(some >= 0).all(1)] for some in slices]).T
    ends = ends[:, np.random.default_rng(0).permutation(ends.shape[1])[:_MOST_EDGES]]

    title = (
        f"{len(nodes):,} of {len(ids):,} nodes and "
        f"{ends.shape[1]:,} of {all_ends.shape[0]:,} edges\n"
        "The lighter a node, the more edges it has"
    )
    drawn = [(division.fetch(x, nodes), k) for x, k in factors]
    colors, names = degrees[nodes].log1p().numpy(), ids.take(nodes.numpy())
    division.from_first(lambda: _picture(title, drawn, ends, names, colors, in_view).save(path))


def _picture(
    title: str,
    factors: list[tuple[Tensor, float]],
    ends: Tensor,
    names: pa.Array,
    colors: np.ndarray,
    in_view: Tensor | None,
) -> Picture:
    """Takes only the nodes that are drawn. `ends [2, E]` holds places among those."""
    picture = Picture(title, len(factors), inches=6)
    for x, k in factors:
        # Lengths may be as extreme as 1e50, so a curved factor is drawn in its own scale.
        x, sign = x * math.sqrt(abs(k) or 1), float(np.sign(k))
        if in_view is not None and in_view.any():
            x = moved(x, -x[in_view][0], sign)
        points, shortened = _flattened(x, sign)
        note = f", from {x.shape[1]} dimensions" * (x.shape[1] > 2)
        note += f"\nradii drawn at {shortened:.2f} of their length" * (shortened < 1)
        # The nodes with the most edges are drawn last, and so on top.
        axes = picture.add_panel(points.flip(0), colors[::-1], k, note, radius=1)
        lines = _geodesics(points[ends[0]], points[ends[1]], sign).numpy()
        axes.add_collection(LineCollection(list(lines), colors="0.55", linewidths=0.3, zorder=1))
        # The sphere's far pole lies at infinity.
        limit = 1.05 if k < 0 else 4 if k > 0 else float(points.abs().max())
        for row in _spread_out(points.numpy(), 2 * limit):
            label = names[row].as_py()[:30]
            axes.annotate(
                label, tuple(points[row].tolist()), ha="center", fontsize=8, parse_math=False
            )
        if k:
            axes.set(xlim=(-limit, limit), ylim=(-limit, limit))
            axes.set_axis_off()
    return picture


def _in_largest_component(edges: Tensor, count: int) -> Tensor:
    graph = adjacency(edges[0].numpy(), edges[1].numpy(), count)
    component = csgraph.connected_components(graph, directed=False)[1]
    return torch.from_numpy(component == np.bincount(component).argmax())


def _spread_out(points: np.ndarray, extent: float) -> list[int]:
    """Chooses the rows to label: the first whose labels do not cover those of earlier ones."""
    rows, room = [0], extent * np.array(_LABEL_SIZE)
    for row, point in enumerate(points):
        if len(rows) < _MOST_LABELS and (abs(points[rows] - point) > room).any(1).all():
            rows.append(row)
    return rows


def _flattened(x: Tensor, k: float) -> tuple[Tensor, float]:
    """Returns the points in two dimensions, and the factor by which their radii were shortened."""
    tangents = ops.logmap0(x, k)
    farthest = 2 * float(tangents.norm(dim=1).max()) * math.sqrt(max(-k, 0))
    shortened = _FARTHEST / max(farthest, _FARTHEST)
    flat = in_a_plane(tangents, spread=torch.nn.functional.normalize(tangents))
    return ops.expmap0(flat * shortened, k), shortened


def _geodesics(x: Tensor, y: Tensor, k: float) -> Tensor:
    """Returns `[E, _BENDS, 2]`: x ⊕ exp(t log((-x) ⊕ y)), for t from 0 to 1."""
    way = ops.logmap0(ops.mobius_add(-x, y, k), k)[:, None]
    shares = torch.linspace(0, 1, _BENDS, dtype=x.dtype)[:, None]
    return ops.mobius_add(x[:, None], ops.expmap0(shares * way, k), k)
