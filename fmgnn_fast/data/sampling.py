"""Neighbour sampling behind PyG's loader interface, in NumPy."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

from fmgnn_fast.data.dataset import topology_of
from fmgnn_fast.data.topology import Topology
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._settings import as_count

_UNSEEN = -1


class Sampler(BaseSampler):
    """Numbers the nodes and edges hop by hop, seeds first, as PyG's `NeighborSampler` does."""

    def __init__(self, topology: Topology, neighbors: int | None, depth: int) -> None:
        self._topology, self._neighbors, self._depth = topology, neighbors, depth
        self._places = np.full(topology.num_nodes, _UNSEEN, np.int32)  # in the batch being made
        self.salt: int | None = None  # fixes the sample; by default torch's generator picks one

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> SamplerOutput:
        salt = int(torch.randint(2**62, ())) if self.salt is None else self.salt
        rings, edges, weights = [index.node.numpy()], [], []
        first, count = 0, len(rings[0])
        try:
            self._places[rings[0]] = np.arange(count)
            for _ in range(self._depth):
                rows = self._topology.incoming(rings[-1], self._neighbors, salt)
                unseen = np.sort(rows.sources[self._places[rows.sources] == _UNSEEN])
                # np.unique hashes, which took a fifth of a training step.
                rings.append(unseen[np.diff(unseen, prepend=_UNSEEN) > 0])
                self._places[rings[-1]] = count + np.arange(len(rings[-1]))
                edges.append(np.stack([self._places[rows.sources], first + rows.targets]))
                weights.append(rows.weights)
                first, count = count, count + len(rings[-1])
        finally:
            nodes = np.concatenate(rings)
            self._places[nodes] = _UNSEEN
        sources, targets = torch.from_numpy(np.concatenate(edges, 1))
        return SamplerOutput(
            node=torch.from_numpy(nodes),
            row=sources,
            col=targets,
            edge=None,
            num_sampled_nodes=[len(ring) for ring in rings],
            num_sampled_edges=[len(part) for part in weights],
            metadata=(index.input_id, index.time, torch.from_numpy(np.concatenate(weights))),
        )

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput:
        raise NotImplementedError("take the edges' ends as seed nodes")


class WeightedLoader(NodeLoader):
    """Gives each batch the `edge_weight` that its sampler found."""

    def filter_fn(self, out: SamplerOutput) -> Data:
        batch = super().filter_fn(out)
        batch.edge_index = torch.stack([out.row, out.col])
        batch.edge_weight = out.metadata[2]
        return batch


class NeighborLoader(WeightedLoader):
    """Mini-batches of `data`, as from PyG's loader of this name, with no need of pyg-lib.

    A batch's first `batch_size` nodes are its seeds. Its edges include self-loops, and its
    `edge_weight` is the whole graph's `gcn_norm`, scaled up for the edges that were left out.

    Args:
        data: the graph. Its edges are taken as they are, with their direction.
        neighbors: the most edges that are sampled into each node; None takes all.
        depth: how many hops to sample, which is the model's `num_layers * hops`.
        kwargs: those of PyG's `NodeLoader`, such as `input_nodes`, `batch_size` and `shuffle`.
    """

    def __init__(self, data: Data, neighbors: int | None, depth: int, **kwargs: Any) -> None:
        most = None if neighbors is None else as_count("neighbors", neighbors)
        sampler = Sampler(topology_of(data, directed=True), most, as_count("depth", depth))
        per_node = {key: data[key] for key in data.node_attrs() if not key.startswith("edge_")}
        super().__init__(Data(num_nodes=data.num_nodes, **per_node), sampler, **kwargs)


def blocks(batch: Data, device: torch.device) -> list[Graph]:
    """A graph for each aggregation. Each leaves out the farthest ring, whose work is done."""
    nodes = list(accumulate(batch.num_sampled_nodes))
    edge_index: Tensor = batch.edge_index.to(device)
    weights: Tensor = batch.edge_weight.to(device)
    return [
        Graph.from_edge_index(edge_index[:, :edges], (nodes[hop + 1], nodes[hop]), weights[:edges])
        for hop, edges in enumerate(accumulate(batch.num_sampled_edges))
    ][::-1]
