"""Finds *knots*: clusters of nodes that are tiny beside the graph around them.

No one step size suits both a knot and its surroundings. So the knot becomes a component of its own,
and a new node, its *stand-in*, takes over the edges that left it. Knots may lie within knots.
"""

import math

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fmgnn_fast.app.embed.lengths import undirected

# Cutting a knot out changes a path that leaves it by about its radius. That is harmless where the
# edges that leave are _TIGHT times as long. Steps cannot shape a cluster _TOO_FINE times smaller
# than its component at all, so there those edges need only be _LOOSE times as long.
_TIGHT, _LOOSE, _TOO_FINE = 100, 1 / 3, 1000


def cut_out_knots(graph: sparse.csr_array) -> tuple[sparse.csr_array, list[np.ndarray]]:
    """The graph with stand-ins as its last nodes, and the levels of knots, outermost first.

    A level `[2, n]` holds nodes and their stand-ins.
    """
    longest = graph.data.max()
    stand_in = np.full(graph.shape[0], -1)
    for decade in range(2, int(math.log10(longest / graph.data.min())) + 1):
        upper = sparse.triu(graph, format="coo")
        ends, weights, count = np.stack([upper.row, upper.col]), upper.data, graph.shape[0]
        is_short = weights <= longest / 10**decade
        cluster, centers, radius = _components(
            undirected(ends[:, is_short], weights[is_short], count)
        )
        component, _, of_component = _components(graph)
        leaves, way_out = cluster[ends[0]] != cluster[ends[1]], np.full(len(centers), np.inf)
        for side in ends[:, leaves]:
            np.minimum.at(way_out, cluster[side], weights[leaves])
        least = np.where(_TOO_FINE * radius <= of_component[component[centers]], _LOOSE, _TIGHT)
        is_knot = (radius > 0) & (least * radius <= way_out) & np.isfinite(way_out)
        members, renamed = np.flatnonzero(is_knot[cluster]), np.arange(count)
        renamed[members] = (count + np.cumsum(is_knot) - 1)[cluster[members]]
        stand_in = np.append(stand_in, stand_in[centers[is_knot]])
        stand_in[members] = renamed[members]
        graph = undirected(np.where(leaves, renamed[ends], ends), weights, len(stand_in))

    levels, is_outer = [], stand_in < 0
    while (is_outer := (stand_in >= 0) & is_outer[stand_in]).any():
        levels.append(np.stack([np.flatnonzero(is_outer), stand_in[is_outer]]))
    return graph, levels


def _components(graph: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each node's component, one node of each component, and the longest path from that node."""
    component = csgraph.connected_components(graph, directed=False)[1]
    centers = np.unique(component, return_index=True)[1]
    radius = np.zeros(len(centers))
    np.maximum.at(radius, component, csgraph.dijkstra(graph, indices=centers, min_only=True))
    return component, centers, radius
