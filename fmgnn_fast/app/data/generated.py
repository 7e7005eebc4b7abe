"""Seeded graphs with hubs and communities, for runs that need no download."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

_TOPICAL_SHARE = 0.2  # of a node's words, drawn from its class's part of the vocabulary


def generate(
    nodes: int,
    edges: int,
    *,
    features: int = 128,
    classes: int = 16,
    words: int | None = None,
    device: torch.device | str = "cpu",
) -> Data:
    """A graph with `x`, `y` and `edges // 2` links, listed in both directions; some may repeat.

    Nodes lie on a ring whose arcs are the classes. A link starts at a node with a power-law
    weight and ends a heavy-tailed way along the ring. The ids are shuffled, so memory gets no
    locality for free. `x` is Gaussian noise or, with `words` to a node, a sparse bag of words.
    """
    if nodes < 2 or edges < 0:
        raise ValueError(f"a graph needs 2 or more nodes and 0 or more edges, got {nodes}, {edges}")
    random = torch.Generator(device).manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random, device=device, dtype=torch.float64)

    by_weight, ids = (torch.randperm(nodes, generator=random, device=device) for _ in range(2))
    starts = by_weight[(uniform(edges // 2).square() * nodes).long()]
    lengths = torch.tan(uniform(edges // 2) * (math.pi / 2)) * (nodes / (16 * classes))
    steps = (1 + (lengths % (nodes - 1)).long()) * torch.where(uniform(edges // 2) < 0.5, -1, 1)
    links = ids[torch.stack([starts, (starts + steps) % nodes])]
    y = ids.argsort() * classes // nodes

    if words is None:
        x = torch.randn(nodes, features, generator=random, device=device)
    else:
        anywhere = uniform(nodes, words)
        topical = (y[:, None] + anywhere) / classes
        chosen = torch.where(uniform(nodes, words) < _TOPICAL_SHARE, topical, anywhere)
        x = torch.zeros(nodes, features, device=device).scatter_(1, (chosen * features).long(), 1.0)
        x = F.normalize(x).to_sparse_csr()
    return Data(x=x, y=y, edge_index=torch.cat([links, links.flip(0)], 1), num_nodes=nodes)
