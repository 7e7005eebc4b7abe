"""Each factor of an embedding in two dimensions, with the graph's edges as geodesics."""

import math
import os

import numpy as np
import pyarrow as pa
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from scipy.sparse import csgraph
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.closure import adjacency
from fmgnn_fast.app.embed.pieces import moved

_MOST_POINTS, _MOST_EDGES, _MOST_LABELS, _MOST_ACROSS = 5000, 10_000, 12, 3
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
) -> None:
    """Components that were `set_apart` lie far out, as slivers. So the largest is moved back."""
    degrees = torch.bincount(edges.flatten(), minlength=len(ids))
    nodes = degrees.argsort(descending=True, stable=True)[:_MOST_POINTS]
    in_view = _in_largest_component(edges, len(ids))[nodes] if set_apart else None
    place = torch.full((len(ids),), -1).index_copy(0, nodes, torch.arange(len(nodes)))
    ends = place[edges.long()]
    ends = ends[:, (ends >= 0).all(0)]
    ends = ends[:, np.random.default_rng(0).permutation(ends.shape[1])[:_MOST_EDGES]]

    across = min(len(factors), _MOST_ACROSS)
    down = math.ceil(len(factors) / across)
    figure = Figure((7 * across, 7.4 * down), layout="constrained")
    figure.suptitle(
        f"{len(nodes):,} of {len(ids):,} nodes and {ends.shape[1]:,} of {edges.shape[1]:,} edges\n"
        "The lighter a node, the more edges it has"
    )
    for number, (x, k) in enumerate(factors, 1):
        axes, sign = figure.add_subplot(down, across, number), float(np.sign(k))
        x = x[nodes] * math.sqrt(abs(k) or 1)
        if in_view is not None and in_view.any():
            x = moved(x, -x[in_view][0], sign)
        points, shortened = _in_a_plane(x, sign)
        # The sphere's far pole lies at infinity.
        limit = 1.05 if k < 0 else 4 if k > 0 else float(points.abs().max())
        lines = _geodesics(points[ends[0]], points[ends[1]], sign).numpy()
        axes.add_collection(LineCollection(list(lines), colors="0.55", linewidths=0.3, zorder=1))
        size, colors = min(30, 2 + 6000 / len(nodes)), degrees[nodes].log1p().numpy()
        left, up = points.flip(0).T.numpy()  # the nodes with the most edges are drawn last
        axes.scatter(left, up, s=size, c=colors[::-1], linewidths=0, zorder=2)
        for row in _spread_out(points.numpy(), 2 * limit):
            label = ids[int(nodes[row])].as_py()[:30]
            axes.annotate(
                label, tuple(points[row].tolist()), ha="center", fontsize=8, parse_math=False
            )
        name = "Poincaré disc" if k < 0 else "Sphere, projected" if k > 0 else "Flat space"
        about = f", from {x.shape[1]} dimensions" * (x.shape[1] > 2)
        about += f"\nradii drawn at {shortened:.2f} of their length" * (shortened < 1)
        axes.set(title=f"{name} (k = {k:.3g}){about}", aspect="equal")
        if k:  # the ball's boundary, or the sphere's equator
            axes.add_patch(Circle((0, 0), 1, fill=False, color="gray"))
            axes.set(xlim=(-limit, limit), ylim=(-limit, limit))
            axes.set_axis_off()
    figure.savefig(path, dpi=150)


def _in_largest_component(edges: Tensor, count: int) -> Tensor:
    graph = adjacency(edges[0].numpy(), edges[1].numpy(), count)
    component = csgraph.connected_components(graph, directed=False)[1]
    return torch.from_numpy(component == np.bincount(component).argmax())


def _spread_out(points: np.ndarray, extent: float) -> list[int]:
    """The first rows whose labels do not cover those of earlier ones."""
    rows, room = [0], extent * np.array(_LABEL_SIZE)
    for row, point in enumerate(points):
        if len(rows) < _MOST_LABELS and (abs(points[rows] - point) > room).any(1).all():
            rows.append(row)
    return rows


def _in_a_plane(x: Tensor, sign: float) -> tuple[Tensor, float]:
    """Each point's direction in the two principal axes, at its own distance from the origin."""
    tangents = torch.nn.functional.pad(ops.logmap0(x, sign), (0, 1))  # a width of 1 has one axis
    lengths = tangents.norm(dim=1, keepdim=True)
    directions = torch.nn.functional.normalize(tangents)
    axes = torch.linalg.eigh(directions.T @ directions).eigenvectors[:, [-1, -2]]
    shortened = _FARTHEST / max(2 * float(lengths.max()), _FARTHEST) if sign < 0 else 1.0
    flat = torch.nn.functional.normalize(directions @ axes) * lengths * shortened
    return ops.expmap0(flat, sign), shortened


def _geodesics(x: Tensor, y: Tensor, sign: float) -> Tensor:
    """`[E, _BENDS, 2]`: x ⊕ exp(t log((-x) ⊕ y)), for t from 0 to 1."""
    way = ops.logmap0(ops.mobius_add(-x, y, sign), sign)[:, None]
    shares = torch.linspace(0, 1, _BENDS, dtype=x.dtype)[:, None]
    return ops.mobius_add(x[:, None], ops.expmap0(shares * way, sign), sign)
