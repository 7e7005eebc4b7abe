"""Steps on the whole of a divided graph, in which each process has the states of its own nodes.

A process's nodes may have most of the graph as their neighbours. So it fetches the others' rows in
*turns*, each of about as many rows as it owns, and keeps none of them for the backward pass.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmgnn_fast import Graph, ops
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.sampling import Sampler
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import heap, spill
from fmgnn_fast.app.processes.routes import Lookup
from fmgnn_fast.app.train import joined_batch, layers
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.rivals import Conv

_USUAL_WIDTH = 128  # of a row, in the size of the least turn that is worth its messages

Turn = tuple[Lookup, Graph]  # the rows that are fetched, and the edges that start from them


class DividedGraph:
    """Runs a network on this process's rows of Â. All processes call it together."""

    def __init__(self, network: Network, topology: Topology) -> None:
        self._network, self._topology, self._division = network, topology, topology.division
        self._turn_size = turn_size(topology)

    def output(self, inputs: Tensor) -> Tensor:
        """Returns the network's output for this process's nodes, from their inputs."""
        (_, *body), head = self._network.steps()
        x = self._network.read_in(inputs, is_own_share=True)
        for step in body + head:
            x = self._diffuse(step, x) if isinstance(step, Conv) else step(x)
        return x

    def logits(self, out: Tensor, nodes: Tensor) -> Tensor:
        """As `Network.logits`, from this process's `output`, for nodes or pairs of any process."""
        network, division, mean = self._network, self._division, None
        if network.classes:
            return _fetched(division.look_up(nodes[0].cpu()), out)
        if network.settings.link_embeddings == "centered":
            mean = joined_batch.mean(out, out.new_ones(len(out)))

        points, logits = network.link_points(out, mean), []

        def score(lookup: Lookup, pairs: Tensor) -> Tensor:
            return network.link_logits(_fetched(lookup, points), pairs)

        most = int(shares.total(division, nodes.numel(), "max"))
        for part in nodes.tensor_split(self._turns(most), 1):
            ends, pairs = part.unique(return_inverse=True)
            logits.append(self._recomputed(partial(score, self._look_up(ends), pairs)))
        return torch.cat(logits)

    def _diffuse(self, conv: Conv, x: Tensor) -> Tensor:
        start, own = layers.halves(x)
        hop = self._summed if self._network.only_sums(conv) else self._on_blocks
        out = conv.diffuse(start, [partial(hop, conv, start)] * conv.hops)
        return out if own is None else out + layers.own_term(own, out)

    def _summed(self, conv: Conv, start: Tensor, state: Tensor) -> Tensor:
        """A sum with fixed weights is linear, so its backward pass needs no rows."""
        parts = (ops.aggregate(_fetched(rows, state), edges) for rows, edges in self._by_source)
        sums = sum(parts, next(parts))
        return sums.lerp(start.flatten(1), conv.self_weight) if conv.self_weight else sums

    def _on_blocks(self, conv: Conv, start: Tensor, state: Tensor) -> Tensor:
        def hop(lookup: Lookup, block: Graph) -> Tensor:
            starts = _fetched(lookup, start)
            return conv.hop(starts if state is start else _fetched(lookup, state), starts, block)

        return torch.cat([self._recomputed(partial(hop, *turn)) for turn in self._by_target])

    @cached_property
    def _by_source(self) -> list[Turn]:
        """Each turn has the edges from one range of the nodes, so that a row travels only once."""
        topology, device = self._topology, self._network.device
        rows = topology.incoming(own := topology.own_nodes(), self._network.norm, are_own=True)
        arrays = rows.sources, rows.targets, rows.weights
        sources, targets, weights = map(torch.from_numpy, arrays)

        def turn(first: int) -> Turn:
            (edges,) = ((sources >= first) & (sources < first + self._turn_size)).nonzero().T
            reached, places = sources[edges].unique(return_inverse=True)
            ends, sizes = torch.stack([places, targets[edges]]).to(device), (len(reached), len(own))
            graph = Graph.from_edge_index(ends, sizes, weights[edges].to(device), check_range=False)
            return self._look_up(reached), graph

        return [*map(turn, range(0, topology.num_nodes, self._turn_size))]

    @cached_property
    def _by_target(self) -> list[Turn]:
        """Each turn has all the edges into some nodes, since attention weighs them together."""
        sampler = Sampler(self._topology, self._network.norm, [None])

        def turn(nodes: np.ndarray) -> Turn:
            reached, neighborhood = sampler.around(nodes, 0)
            (block,) = neighborhood.blocks(self._network.device)
            return self._look_up(torch.from_numpy(reached)), block

        return [*map(turn, self._even_targets())]

    def _even_targets(self) -> list[np.ndarray]:
        own = self._topology.own_nodes()
        offsets = shares.offsets_of(self._topology.degrees[own] + 1)
        turns = self._turns(int(shares.total(self._division, offsets[-1], "max")))
        return np.split(own, offsets.searchsorted(np.arange(1, turns) * offsets[-1] / turns))

    def _turns(self, rows: int) -> int:
        return max(math.ceil(rows / self._turn_size), 1)

    def _look_up(self, distinct: Tensor) -> Lookup:
        return self._division.look_up(distinct.cpu(), are_distinct=True)

    def _recomputed(self, function: Callable[[], Tensor]) -> Tensor:
        """Calls the function, which the backward pass calls again with the same dropout masks."""
        if not torch.is_grad_enabled():
            return function()
        generator = self._network.dropout.generator
        assert generator is not None
        state = generator.get_state()

        def from_that_state() -> Tensor:
            generator.set_state(state)
            return function()

        return checkpoint(from_that_state, use_reentrant=False, preserve_rng_state=False)


def turn_size(topology: Topology) -> int:
    """Returns how many rows a process fetches at a time."""
    share = math.ceil(topology.num_nodes / topology.division.count)
    return max(share, spill.rows_per_slice(_USUAL_WIDTH))


def _fetched(lookup: Lookup, shard: Tensor) -> Tensor:
    """As `Lookup.fetch`, but for states of any shape, whose gradient has to be dense."""
    heap.trim_if_grown()
    rows = F.embedding(lookup.places.to(shard.device), shard.flatten(1))
    return lookup.answer(rows).unflatten(1, shard.shape[1:])
