"""Neighbour sampling behind PyG's loader interface, in NumPy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

from fmgnn_fast import Graph
from fmgnn_fast.app.data.dataset import topology_of
from fmgnn_fast.app.data.topology import Norm, Topology
from fmgnn_fast.limits import as_count, as_size

_UNSEEN = -1


class Neighborhood(NamedTuple):
    """Sampled edges, hop by hop from the seeds."""

    ends: Tensor  # [2, E]: sources and targets, as places among the reached nodes
    weights: Tensor
    nodes_within: list[int]  # 0, 1, ... hops
    edges_within: list[int]  # 1, 2, ... hops

    def blocks(self, device: torch.device) -> list[Graph]:
        """Returns a graph for each hop, outermost first. Each drops the nodes no longer needed."""
        ends, weights, nodes = self.ends.to(device), self.weights.to(device), self.nodes_within
        return [
            Graph.from_edge_index(
                ends[:, :n], (nodes[hop + 1], nodes[hop]), weights[:n], check_range=False
            )
            for hop, n in reversed(list(enumerate(self.edges_within)))
        ]


class Sampler(BaseSampler):
    """Numbers the nodes and edges hop by hop, seeds first, as PyG's `NeighborSampler` does."""

    def __init__(self, topology: Topology, norm: Norm, neighbors: Sequence[int | None]) -> None:
        """`neighbors` has for each hop from the seeds the most edges into a node, or None."""
        self._topology, self._norm, self._neighbors = topology, norm, neighbors
        self._places = np.full(topology.num_nodes, _UNSEEN, np.int32)  # in the batch being made

    def sample_from_nodes(self, index: NodeSamplerInput, **kwargs: Any) -> SamplerOutput:
        out = self._sample(index.node.numpy(), salt=int(torch.randint(2**62, ())))
        out.metadata = (index.input_id, index.time, out.metadata)
        return out

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput:
        raise NotImplementedError("take the edges' ends as seed nodes")

    def around(self, seeds: np.ndarray, salt: int) -> tuple[np.ndarray, Neighborhood]:
        """The nodes that these distinct seeds reach, and the edges. The salt fixes the sample."""
        if not self._neighbors:
            return seeds, Neighborhood(torch.empty(2, 0), torch.empty(0), [], [])
        out = self._sample(seeds, salt)
        nodes, edges = (list(accumulate(n)) for n in (out.num_sampled_nodes, out.num_sampled_edges))
        ends = torch.stack([out.row, out.col]).int()
        return out.node.numpy(), Neighborhood(ends, out.metadata, nodes, edges)

    def _sample(self, seeds: np.ndarray, salt: int) -> SamplerOutput:
        """Returns the sample as PyG wants it, with the weights of the edges as its `metadata`."""
        rings, edges, weights = [seeds], [], []
        first, count = 0, len(rings[0])
        try:
            self._places[rings[0]] = np.arange(count)
            for most in self._neighbors:
                rows = self._topology.incoming(rings[-1], self._norm, most, salt)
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
        neighbors: the most edges that are sampled into each node, where None takes all. As in PyG,
            a list has a count for each hop from the seeds outwards, and -1 there takes all.
        depth: how many hops to sample, which is the model's `num_layers * hops`. A list needs none.
        num_neighbors: PyG's name for the list.
        **kwargs: those of PyG's `NodeLoader`, such as `input_nodes`, `batch_size` and `shuffle`.

    Examples:
        >>> import fmgnn_fast
        >>> from torch_geometric.datasets import KarateClub
        >>> loader = fmgnn_fast.NeighborLoader(KarateClub()[0], [3, 2], batch_size=4)
        >>> batch = next(iter(loader))
        >>> batch.n_id[: batch.batch_size].tolist()
        [0, 1, 2, 3]
        >>> batch.edge_weight.shape == batch.edge_index.shape[1:]
        True
    """

    def __init__(
        self,
        data: Data,
        neighbors: int | Sequence[int] | None = None,
        depth: int | None = None,
        *,
        num_neighbors: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        if neighbors is not None and num_neighbors is not None:
            raise TypeError("give neighbors or num_neighbors, but not both")
        counts = _counts_by_hop(neighbors if num_neighbors is None else num_neighbors, depth)
        sampler = Sampler(topology_of(data, directed=True), "symmetric", counts)
        per_node = {key: data[key] for key in data.node_attrs() if not key.startswith("edge_")}
        super().__init__(Data(num_nodes=data.num_nodes, **per_node), sampler, **kwargs)

    def filter_fn(self, out: SamplerOutput) -> Data:
        """Makes a batch of a sample, and adds its `edge_index` and `edge_weight`. PyG calls it."""
        batch = super().filter_fn(out)
        batch.edge_index = torch.stack([out.row, out.col])
        batch.edge_weight = out.metadata[2]
        return batch


def _counts_by_hop(neighbors: Any, depth: int | None) -> list[int | None]:
    if not np.ndim(neighbors):
        if depth is None:
            raise TypeError("give a depth, or a list with a count of neighbors for each hop")
        most = None if neighbors is None else as_count("neighbors", neighbors)
        return [most] * as_size("depth", depth, "hops")
    if depth not in (None, as_size("the number of hops", len(neighbors), "hops")):
        raise ValueError(f"depth is {depth}, but there are counts for {len(neighbors)} hops")
    return [None if n in (-1, None) else as_count("neighbors", n, 0) for n in neighbors]
