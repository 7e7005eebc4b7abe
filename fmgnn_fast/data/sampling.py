"""Neighbour sampling behind PyG's loader interface, in NumPy."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

from fmgnn_fast.data.dataset import topology_of
from fmgnn_fast.data.topology import Norm, Topology
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._settings import as_count, as_size

_UNSEEN = -1


class Sampler(BaseSampler):
    """Numbers the nodes and edges hop by hop, seeds first, as PyG's `NeighborSampler` does."""

    def __init__(self, topology: Topology, norm: Norm, neighbors: int | None, depth: int) -> None:
        self._topology, self._norm, self._neighbors, self._depth = topology, norm, neighbors, depth
        self._places = np.full(topology.num_nodes, _UNSEEN, np.int32)  # in the batch being made

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> SamplerOutput:
        out = self._sample(index.node.numpy(), salt=int(torch.randint(2**62, ())))
        out.metadata = (index.input_id, index.time, out.metadata)
        return out

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput:
        raise NotImplementedError("take the edges' ends as seed nodes")

    def blocks(
        self, seeds: np.ndarray, salt: int, device: torch.device
    ) -> tuple[np.ndarray, list[Graph]]:
        """The nodes that these distinct seeds reach, and a graph for each hop, outermost first.

        Each graph leaves out the farthest ring, whose work is done. The salt fixes the sample.
        """
        if not self._depth:
            return seeds, []
        out = self._sample(seeds, salt)
        nodes = list(accumulate(out.num_sampled_nodes))
        ends, weights = torch.stack([out.row, out.col]).to(device), out.metadata.to(device)
        graphs = [
            Graph.from_edge_index(ends[:, :edges], (nodes[hop + 1], nodes[hop]), weights[:edges])
            for hop, edges in enumerate(accumulate(out.num_sampled_edges))
        ]
        return out.node.numpy(), graphs[::-1]

    def _sample(self, seeds: np.ndarray, salt: int) -> SamplerOutput:
        """Its `metadata` is the weights of the edges."""
        rings, edges, weights = [seeds], [], []
        first, count = 0, len(rings[0])
        try:
            self._places[rings[0]] = np.arange(count)
            for _ in range(self._depth):
                rows = self._topology.incoming(rings[-1], self._norm, self._neighbors, salt)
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
            metadata=torch.from_numpy(np.concatenate(weights)),
        )


class NeighborLoader(NodeLoader):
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
        topology = topology_of(data, directed=True)
        sampler = Sampler(topology, "symmetric", most, as_size("depth", depth, "hops"))
        per_node = {key: data[key] for key in data.node_attrs() if not key.startswith("edge_")}
        super().__init__(Data(num_nodes=data.num_nodes, **per_node), sampler, **kwargs)

    def filter_fn(self, out: SamplerOutput) -> Data:
        batch = super().filter_fn(out)
        batch.edge_index = torch.stack([out.row, out.col])
        batch.edge_weight = out.metadata[2]
        return batch
