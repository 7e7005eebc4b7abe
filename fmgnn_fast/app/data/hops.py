"""Sums along the edges of a graph of any size, for a slice of the nodes at a time."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.adjacency import Adjacency
from fmgnn_fast.app.data.topology import Incoming, Norm, Topology
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.processes.division import Division

_ELEMENTS_PER_EDGE = 4  # what an edge counts for in the size of a slice, if it is only summed


def hop_slices(
    topology: Adjacency,
    nodes: np.ndarray,
    width: int,
    copies_rows: bool = False,
    most: int | None = None,
) -> list[np.ndarray]:
    """Cuts this process's nodes for a hop on rows of this width, into as many parts in each.

    With `copies_rows`, or with rows that have to be fetched, each edge takes room for a row.
    """
    is_in_place = topology.division.is_alone and not copies_rows
    per_edge = _ELEMENTS_PER_EDGE + (0 if is_in_place else width)
    work = width + per_edge * topology.degrees[nodes].astype(np.int64).clip(0, most)
    parts = spill.split_by_work(nodes, work * shares.thinning(topology.division))
    return shares.in_step(topology.division, parts)


def summed(edges: Incoming, table: Tensor, division: Division) -> Tensor:
    """Returns the product of some rows of Â with a divided table `[N, d]`.

    It reads a lone process's table in place. A `Graph` would need a copy, and two sorts.
    """
    table, sources = shares.holding(division, table, edges.sources)
    offsets, weights = torch.from_numpy(edges.offsets[:-1]), torch.from_numpy(edges.weights)
    return F.embedding_bag(sources, table, offsets, mode="sum", per_sample_weights=weights)


def power_times(
    topology: Topology,
    norm: Norm,
    rows_of: Callable[[np.ndarray], Tensor],
    width: int,
    nodes: np.ndarray,
    hops: int,
    most: int | None = None,
) -> Tensor:
    """Returns this process's share of the rows `nodes` of Â^hops X, from the nodes that they reach.

    `rows_of` gives rows of X, of this width. With `most`, so many edges into a node are sampled.
    """
    division, own = topology.division, nodes[topology.division.own]
    if not hops:
        parts = shares.even_slices(division, own, width)
        return spill.collect(rows_of(part).numpy() for part in parts)
    is_reached = in_reach(topology, nodes, most)
    table = power_times(topology, norm, rows_of, width, np.flatnonzero(is_reached), hops - 1, most)
    places = np.cumsum(is_reached, dtype=np.int32) - 1

    def hop(part: np.ndarray) -> np.ndarray:
        edges = topology.incoming(part, norm, most)
        edges = edges._replace(sources=places[edges.sources].astype(np.int64))
        return summed(edges, table, division).numpy()

    return spill.collect(map(hop, hop_slices(topology, own, width, most=most)))


def in_reach(topology: Topology, nodes: np.ndarray, most: int | None = None) -> np.ndarray:
    """Marks these nodes, which all processes give, and the sources of the edges into them."""
    division, is_reached = topology.division, np.zeros(topology.num_nodes, bool)
    own = nodes[division.owner(nodes) == division.rank]
    work = _ELEMENTS_PER_EDGE * topology.degrees[own].astype(np.int64).clip(0, most)
    for part in spill.split_by_work(own, work * shares.thinning(division)):
        is_reached[topology.own_sample(part, most)[1]] = True
    is_reached[nodes] = True
    return shares.anywhere(division, is_reached)
