"""The links that training asks for: in a list on the device, or by their numbers in the graph."""

import numpy as np
import torch
from torch import Generator, Tensor

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.links import Links
from fmgnn_fast.app.data.topology import Edges, Topology, hashed
from fmgnn_fast.app.train.settings import Settings

Batch = slice | Tensor  # which of an epoch's examples a step takes


class ListedLinks:
    """The links `[2, L]` for steps on the whole graph, of which an epoch asks for `epoch_size`."""

    def __init__(
        self, topology: Topology, links: Tensor, settings: Settings, epoch_size: int
    ) -> None:
        self._links = self._wanted = links
        self._nodes, self._epoch_size = topology.num_nodes, epoch_size
        if settings.mask_links:
            self._edges = topology.edges_between(links)
        if settings.negatives == "all":
            self._keys = splits.pair_keys(links, self._nodes)

    def hide_some(self, generator: Generator) -> Edges:
        """Draws the links that this epoch asks for, and returns the edges of the others."""
        count = self._links.shape[1]
        order = torch.randperm(count, generator=generator, device=generator.device)
        self._wanted = self._links[:, order[: self._epoch_size]]
        kept, (ends, weights) = order[self._epoch_size :], self._edges
        both_ways = torch.cat([kept, kept + count])
        weights = None if weights is None else weights[both_ways]
        return Edges(ends[:, both_ways], weights).compacted()

    def wanted(self, which: Batch) -> Tensor:
        return self._wanted[:, which]

    def are_unlinked(self, pairs: Tensor) -> Tensor:
        return splits.are_unlinked(pairs, self._keys, self._nodes)


class DealtLinks:
    """As `ListedLinks` and with its draws, for steps on the whole of a divided graph.

    Every process draws the numbers of the links, and reads the ends of only its share of them.
    `listed` has the links, if they are not numbered as in the graph.
    """

    def __init__(
        self,
        topology: Topology,
        links: Links,
        listed: Tensor | None,
        epoch_size: int,
        device: torch.device,
    ) -> None:
        self._topology, self._links, self._listed = topology, links, listed
        dtype = torch.int32 if links.count < 2**31 else torch.int64
        self._wanted = torch.arange(epoch_size, device=device, dtype=dtype)[None]

    def hide_some(self, generator: Generator) -> Topology:
        count, wanted = self._links.count, self._wanted
        order = torch.randperm(count, generator=generator, device=wanted.device, dtype=wanted.dtype)
        wanted.copy_(order[: wanted.shape[1]])
        del order  # it has an entry for every link of every process
        return self._topology.without_shares(self.own_ends(wanted).numpy())

    def wanted(self, which: Batch) -> Tensor:
        """Returns the numbers `[1, n]` of the links."""
        return self._wanted[:, which]

    def own_ends(self, numbers: Tensor) -> Tensor:
        """Returns this process's share of the `wanted` links, as `[2, n]` on the host."""
        own = numbers[0, self._topology.division.own].cpu().long()
        if self._listed is not None:
            return self._listed[:, own]
        return torch.from_numpy(self._links.at(own.numpy()))

    def are_unlinked(self, pairs: Tensor) -> Tensor:
        return _are_unlinked(self._topology, pairs)


class NumberedLinks:
    """As `ListedLinks`, for mini-batches. They are read from the graph, which may be divided."""

    def __init__(
        self, topology: Topology, links: Links, settings: Settings, epoch_size: int
    ) -> None:
        self._topology, self._share, self._epoch_size = topology, settings.mask_links, epoch_size
        self._links = self._wanted = links

    def hide_some(self, generator: Generator) -> Topology:
        """A hash of its ends hides a link, so the owners of both agree without a message."""
        topology, salt = self._topology, int(torch.randint(2**62, (), generator=generator))

        def are_hidden(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            keys = np.maximum(one, other) * topology.num_nodes + np.minimum(one, other)
            return hashed(keys, salt) < self._share * 2**63

        hidden = Topology(topology.either_way().own_where(are_hidden), False, topology.division)
        self._wanted = hidden.links() if hidden.num_edges else self._links
        return topology.with_matrix(topology.own_where(lambda *ends: ~are_hidden(*ends)))

    def wanted(self, which: Batch) -> Tensor:
        """An epoch may have hidden a few links more or fewer than it asks for."""
        size, links = self._epoch_size, self._wanted
        numbers = np.arange(*which.indices(size)) if isinstance(which, slice) else which.numpy()
        spread = (numbers * (links.count / size)).astype(np.int64)
        return torch.from_numpy(links.at(spread))

    def are_unlinked(self, pairs: Tensor) -> Tensor:
        return _are_unlinked(self._topology, pairs)


def _are_unlinked(topology: Topology, pairs: Tensor) -> Tensor:
    is_linked = torch.from_numpy(topology.are_linked(pairs.cpu().numpy())).to(pairs.device)
    return ~is_linked & (pairs[0] != pairs[1])
