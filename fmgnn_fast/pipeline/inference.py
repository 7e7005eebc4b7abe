"""Exact results for a graph of any size: one layer at a time, one slice of the nodes at a time.

The states of all nodes stay on the host, where the sums over edges are taken. Only a slice is ever
on the network's device.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.data import spill
from fmgnn_fast.data.dataset import Dataset
from fmgnn_fast.data.topology import Topology
from fmgnn_fast.pipeline.network import Network

_ELEMENTS_PER_EDGE = 4  # what an edge counts for in the size of a slice


@torch.no_grad()
def states(network: Network, data: Dataset, nodes: np.ndarray | None = None) -> Iterator[Tensor]:
    """The last layer's `[n, M, d]` for these nodes or all, in slices on the network's device."""
    settings, device, everyone = network.eval().settings, network.device, np.arange(data.num_nodes)
    width = max(len(settings.curvatures) * settings.hidden, settings.coreset_size)
    input_slices = _slices(everyone, data.topology, max(width, data.num_features or 0))
    slices: Iterable[Tensor] = (data.inputs(torch.from_numpy(part)) for part in input_slices)

    def hop(state: Tensor, start: Tensor, targets: np.ndarray) -> Iterator[Tensor]:
        for part in _slices(targets, data.topology, width):
            yield network.keep_own(_aggregate(state, data.topology, part), start[part])

    for layer in range(settings.layers):
        fused = (network.fuse(layer, part.to(device)) for part in slices)
        state = start = spill.collect(part.cpu().numpy() for part in fused)
        for _ in range(settings.hops - 1):
            state = spill.collect(part.numpy() for part in hop(state, start, everyone))
        is_last = layer == settings.layers - 1
        slices = hop(state, start, nodes if is_last and nodes is not None else everyone)
    yield from (part.to(device) for part in slices)


@torch.no_grad()
def embeddings(
    network: Network, data: Dataset, nodes: np.ndarray | None = None
) -> Iterator[Tensor]:
    yield from map(network.gnn.readout, states(network, data, nodes))


@torch.no_grad()
def outputs(network: Network, data: Dataset, nodes: np.ndarray | None = None) -> Iterator[Tensor]:
    """What `network.forward` gives on the whole graph."""
    yield from map(network.head, embeddings(network, data, nodes))


def _aggregate(state: Tensor, topology: Topology, nodes: np.ndarray) -> Tensor:
    # A `Graph` would also sort the edges by source, which only a backward pass needs.
    offsets, sources, weights = map(torch.from_numpy, topology.incoming(nodes))
    sums = F.embedding_bag(
        sources, state.flatten(1), offsets[:-1], mode="sum", per_sample_weights=weights
    )
    return sums.unflatten(1, state.shape[1:])


def _slices(nodes: np.ndarray, topology: Topology, width: int) -> list[np.ndarray]:
    """Of about equal work, so that a slice with hubs has fewer nodes."""
    work = np.cumsum(width + _ELEMENTS_PER_EDGE * topology.degrees[nodes].astype(np.int64))
    return np.split(nodes, np.flatnonzero(np.diff(work // spill.SLICE_ELEMENTS)) + 1)
