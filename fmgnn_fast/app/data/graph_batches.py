"""Mini-batches of whole graphs, with every node and edge of each."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import Graph
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.topology import Norm


class Joined(NamedTuple):
    """Some graphs, as a network takes them."""

    edges: Graph
    batch: Tensor  # [n]: each node's graph
    sizes: Tensor  # [g]: each graph's number of nodes


class GraphBatch(NamedTuple):
    """Some graphs as tensors, which can be made ahead and copied to a GPU."""

    ends: Tensor  # [2, E]: sources and targets, as places among the batch's nodes
    weights: Tensor
    batch: Tensor
    sizes: Tensor

    def blocks(self, device: torch.device) -> Joined:
        ends, weights, batch, sizes = (x.to(device) for x in self)
        edges = Graph.from_edge_index(ends, len(batch), weights, check_range=False)
        return Joined(edges, batch, sizes)


class GraphSampler:
    """Stands where `Sampler` does, with graphs for its seeds. `scale` multiplies the weights."""

    def __init__(self, data: Dataset, norm: Norm, scale: float) -> None:
        assert data.graph_offsets is not None
        self._topology, self._offsets = data.topology, data.graph_offsets
        self._norm, self._scale = norm, np.float32(scale)

    def around(self, seeds: np.ndarray, salt: int = 0) -> tuple[np.ndarray, GraphBatch]:
        """Returns the nodes of these graphs, and their edges. Nothing is drawn."""
        firsts = self._offsets[seeds]
        sizes = self._offsets[seeds + 1] - firsts
        batch = np.repeat(np.arange(len(seeds)), sizes)
        shifts = (firsts - (np.cumsum(sizes) - sizes))[batch]  # from a node's place to its number
        nodes = np.arange(len(batch)) + shifts
        rows = self._topology.incoming(nodes, self._norm)
        is_edge = rows.weights != 0 if self._norm == "sum" else slice(None)  # it has no loops
        targets = rows.targets[is_edge]
        ends = np.stack([rows.sources[is_edge] - shifts[targets], targets])
        arrays = ends, rows.weights[is_edge] * self._scale, batch, sizes
        return nodes, GraphBatch(*map(torch.from_numpy, arrays))
