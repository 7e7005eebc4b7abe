"""Exact results for a graph of any size: one step at a time, one slice of the nodes at a time.

The states of all nodes stay on the host. Only a slice is ever on the network's device. A network of
whole graphs answers for graphs where the others do for nodes, and takes a few of them at a time.

On a divided graph, all processes ask for the same nodes. Each gets its share of the result's rows,
and holds its share of the states.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.hops import hop_slices, summed
from fmgnn_fast.app.data.sampling import Sampler
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.matrices import take_rows
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.train import layers
from fmgnn_fast.app.train.graph_network import GraphNetwork
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.rivals import Conv, Step


def embeddings(network: Network, data: Dataset, nodes: np.ndarray | None = None) -> Tensor:
    """Returns the embeddings of these distinct nodes, or of all, on the host."""
    if isinstance(network, GraphNetwork):
        return collect(_finite(network.answers(data, nodes, embeds=True)))
    return collect(run(network, network.steps()[0], data, nodes))


def class_logits(
    network: Network, data: Dataset, nodes: np.ndarray | None = None
) -> Iterator[Tensor]:
    if isinstance(network, GraphNetwork):
        return _finite(network.answers(data, nodes, embeds=False))
    body, head = network.steps()
    return run(network, body + head, data, nodes)


def link_logits(network: Network, data: Dataset, pairs: Tensor) -> Tensor:
    """Returns the logits of all these pairs, in every process."""
    # Centring takes the mean over all nodes.
    is_centered = network.settings.link_embeddings == "centered"
    nodes, rows = (None, pairs) if is_centered else distinct(pairs)
    return pair_logits(network, link_points(network, data, nodes), rows, data.division)


@torch.no_grad()
def link_points(network: Network, data: Dataset, nodes: np.ndarray | None = None) -> Tensor:
    """Returns the points of these distinct nodes, or of all, on the network's device."""
    own, mean = embeddings(network, data, nodes).to(network.device), None
    if network.settings.link_embeddings == "centered" and not data.division.is_alone:
        mean = data.division.total(own.sum(0)) / data.num_nodes
    return network.link_points(own, mean)


@torch.no_grad()
def pair_logits(network: Network, points: Tensor, pairs: Tensor, division: Division) -> Tensor:
    """Scores `pairs [2, P]` of a divided table's rows, and gives every process all the logits."""
    if division.is_alone:
        return network.link_logits(points, pairs.to(points.device))
    ends, found = pairs.cpu().numpy().T[division.own], []
    for part in shares.even_slices(division, ends, 2 * points.shape[1]):
        table, places = shares.holding(division, points, part.T)
        found.append(network.link_logits(table, places.to(points.device)))
    return shares.whole(division, torch.cat(found))


def with_embeddings(data: Dataset, parts: Sequence[Network]) -> Dataset:
    """The graph with the embeddings of a hybrid's parts, side by side, as its features."""
    if not parts:
        return data
    tables = [embeddings(part, data) for part in parts]
    rows = spill.rows_per_slice(sum(table.shape[1] for table in tables))
    slices = zip(*(table.split(rows) for table in tables), strict=True)
    return replace(data, x=collect(torch.cat(row, 1) for row in slices), x_origin=None, cache={})


def distinct(nodes: Tensor) -> tuple[np.ndarray, Tensor]:
    """Returns each node once, and the place of each of the given ones among those."""
    unique, places = np.unique(nodes.cpu().numpy(), return_inverse=True)
    return unique.astype(np.int64), torch.from_numpy(places.reshape(nodes.shape))


@torch.no_grad()
def run(
    network: Network, steps: Sequence[Step], data: Dataset, nodes: np.ndarray | None = None
) -> Iterator[Tensor]:
    """What the steps give for these distinct nodes or all, in slices on the network's device."""
    settings, division, everyone = network.eval().settings, data.division, data.topology.own_nodes()
    wanted = everyone if nodes is None else nodes[division.own]
    convs = [place for place, step in enumerate(steps) if isinstance(step, Conv)]
    state = len(settings.curvatures) * settings.hidden
    width = max(state, settings.coreset_size, network.classes or 0)
    to_device, rows = (
        partial(Tensor.to, device=network.device),
        spill.rows_per_slice(width * shares.thinning(division)),
    )
    first = everyone if convs else wanted
    parts = shares.even_slices(division, first, max(width, data.num_features or 0))
    slices: Iterable[Tensor] = map(to_device, (network.inputs(data, part) for part in parts))
    for place, step in enumerate(steps):
        if isinstance(step, Conv):
            last = wanted if place == convs[-1] and nodes is not None else None
            targets = [*[None] * (step.hops - 1), last]
            slices = map(to_device, _diffuse(network, step, slices, data, targets).split(rows))
        else:
            slices = map(step, slices)
    yield from _finite(slices, division)


def _finite(slices: Iterable[Tensor], division: Division = ALONE) -> Iterator[Tensor]:
    """Yields the slices, and at their end raises in all processes if any was not finite."""
    is_broken = False
    for part in slices:
        is_broken |= not part.sum().isfinite()
        yield torch.zeros_like(part) if is_broken else part
    if shares.anywhere(division, is_broken):
        raise FloatingPointError(
            "the model's results are not finite: it has diverged, or a feature is too large"
        )


def _diffuse(
    network: Network,
    conv: Conv,
    slices: Iterable[Tensor],
    data: Dataset,
    targets: list[np.ndarray | None],
) -> Tensor:
    """Takes the conv's hops, each into its array of `targets`. None is each process's own nodes."""
    (start, own), topology, device = layers.halves(collect(slices)), data.topology, network.device
    rows_of = partial(shares.table_rows, data.division)
    if own is not None:  # each half becomes a contiguous table
        rows = spill.rows_per_slice(2 * start.shape[1:].numel())
        start, own = (collect(half.split(rows)) for half in (start, own))
    width = start.shape[1:].numel()

    def rows_at(table: Tensor, part: np.ndarray, are_own: bool) -> Tensor:
        return take_rows(table, data.division.place(part)) if are_own else rows_of(table, part)

    def plain_sum(state: Tensor, part: np.ndarray, are_own: bool) -> Tensor:
        sums = summed(topology.incoming(part, network.norm, are_own=are_own), state, data.division)
        if conv.self_weight:
            sums.lerp_(rows_at(start, part, are_own).flatten(1), conv.self_weight)
        return sums

    def on_a_block(state: Tensor, part: np.ndarray, are_own: bool) -> Tensor:
        reached, neighborhood = sampler.around(part, 0)
        states, starts = (rows_of(table, reached).to(device) for table in (state, start))
        (block,) = neighborhood.blocks(device)
        return conv.hop(states, starts, block)

    hop_into = plain_sum
    if is_on_blocks := not network.only_sums(conv):
        hop_into, sampler = on_a_block, Sampler(topology, network.norm, [None])

    def listed(nodes: np.ndarray | None) -> np.ndarray:
        return topology.own_nodes() if nodes is None else nodes

    def hop(nodes: np.ndarray | None, state: Tensor) -> Tensor:
        parts = hop_slices(topology, listed(nodes), width, is_on_blocks)
        return collect(hop_into(state, part, nodes is None) for part in parts)

    out = conv.diffuse(start, [partial(hop, nodes) for nodes in targets])
    if own is not None:
        first, own = 0, layers.own_term(own, out)
        for nodes in shares.even_slices(data.division, listed(targets[-1]), width):
            out[first : (first := first + len(nodes))] += rows_at(own, nodes, targets[-1] is None)
    return out


def collect(slices: Iterable[Tensor]) -> Tensor:
    return spill.collect(part.cpu().float().numpy() for part in slices)  # NumPy lacks bfloat16


def gather(slices: Iterable[Any], rows: int) -> Any:
    """Joins results on the CPU. Each is a tensor, or tensors in named tuples and dicts.

    They are written in place, since small ones kept between large slices would fragment the heap.
    """

    def room_for(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: room_for(each) for name, each in part.items()}
        if isinstance(part, tuple):
            return type(part)(*map(room_for, part))
        return torch.empty(rows, *part.shape[1:], dtype=part.dtype)

    def tensors(part: Any) -> list[Tensor]:
        if isinstance(part, Tensor):
            return [part]
        return [
            x for each in (part.values() if isinstance(part, dict) else part) for x in tensors(each)
        ]

    whole, first = None, 0
    for part in slices:
        whole, pieces = room_for(part) if whole is None else whole, tensors(part)
        place = slice(first, first := first + len(pieces[0]))
        for room, piece in zip(tensors(whole), pieces, strict=True):
            room[place] = piece
    return whole
