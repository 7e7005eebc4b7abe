"""An order of a graph's nodes in which neighbours mostly lie close together.

A sum over the edges that visits the nodes in this order finds most rows in the cache. The nodes
keep their numbers, and each node's edges their order, so no sum changes.
"""

import torch
from torch import Tensor

_LEAST_NODES = 2**14  # the rows of fewer nodes stay in the cache in any order
_WINDOW = 1024  # about as many rows as the second-level cache holds
_LEAST_GAIN = 0.1  # of the edges, brought into the window. Less does not pay for scattered writes
_MOST_ROUNDS = 8
_SAMPLE = 8  # edges for each node, up to twice that. The search takes 80 bytes for each edge


def locality_order(offsets: Tensor, sources: Tensor) -> Tensor | None:
    """The nodes of a square CSR as int32, or None if their own order is about as good.

    In each round every cluster joins the neighbour to which it is bound most tightly. The order
    then keeps the members of each cluster together, at every level.
    """
    nodes = len(offsets) - 1
    if nodes < _LEAST_NODES:
        return None
    step = max(1, len(sources) // (_SAMPLE * nodes))
    links = _sample(offsets, sources, 0, step)
    # Other edges judge the order, since it always suits those from which it was made.
    ends = _sample(offsets, sources, step // 2, step) if step > 1 else links
    counts = torch.ones_like(links[0], dtype=torch.float32)
    volumes = torch.bincount(torch.cat(links), minlength=nodes).float()
    levels: list[Tensor] = []
    while len(counts) and len(levels) < _MOST_ROUNDS and len(volumes) > nodes // _WINDOW:
        clusters = _join(links, counts, volumes)
        levels.append(clusters)
        volumes = torch.bincount(clusters, volumes)
        links, counts = _between(clusters, len(volumes), links, counts)
    order = places = torch.arange(len(volumes), device="cpu")
    for clusters in reversed(levels):
        order = places[clusters].argsort(stable=True)
        places = order.argsort()
    near_now, near_before = (
        ((first - second).abs_() < _WINDOW).sum()
        for first, second in ((places[ends[0]], places[ends[1]]), ends)
    )
    return order.int() if near_now - near_before > _LEAST_GAIN * len(ends[0]) else None


def in_order(
    order: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, offsets and neighbours of a CSR whose segments lie in this order."""
    lengths = offsets.diff()[order]
    moved = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    edges = torch.repeat_interleave(offsets[order] - moved[:-1], lengths)
    edges += torch.arange(len(edges), device="cpu")
    return weights[edges], moved, neighbors[edges]


def _sample(offsets: Tensor, sources: Tensor, first: int, step: int) -> tuple[Tensor, Tensor]:
    """The two ends of one edge in every `step`, without the self-loops."""
    edges = torch.arange(first, len(sources), step, device="cpu")
    starts, targets = sources[edges].long(), torch.searchsorted(offsets, edges, right=True) - 1
    is_link = starts != targets
    return starts[is_link], targets[is_link]


def _join(links: tuple[Tensor, Tensor], counts: Tensor, volumes: Tensor) -> Tensor:
    """The number of each cluster's new cluster. A bond is count / √(volume₁ volume₂)."""
    own = torch.arange(len(volumes), device="cpu")
    best, inverse_roots = own.clone(), volumes.rsqrt()
    # Positive floats sort as their bits do, so one maximum finds the bond and the neighbour.
    for here, there in links, links[::-1]:
        bonds = (counts * inverse_roots[there]).view(torch.int32).long()
        best.scatter_reduce_(0, here, bonds.bitwise_left_shift_(32).bitwise_or_(there), "amax")
    leaders = best & (2**32 - 1)
    leaders = torch.where((leaders[leaders] == own) & (own < leaders), own, leaders)
    for _ in range(len(own).bit_length()):  # each step doubles the length of the chains followed
        leaders = leaders[leaders]
    return leaders.unique(return_inverse=True)[1]


def _between(
    clusters: Tensor, total: int, links: tuple[Tensor, Tensor], counts: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The links between different clusters, each once, and how many edges they stand for."""
    first, second = clusters[links[0]], clusters[links[1]]
    is_between = first != second
    keys = first.minimum(second).mul_(total).add_(first.maximum(second))[is_between]
    pairs, pair_of_link = keys.unique(return_inverse=True)
    return (pairs // total, pairs % total), torch.bincount(pair_of_link, counts[is_between]).float()
