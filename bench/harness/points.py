"""Points as users have them. Unlike random ones, many lie close together, where products cancel."""

from functools import cache

import torch
from torch import Tensor

import fmgnn_fast

KINDS = ("spread", "tree", "clusters", "direction")
TREE_WIDTH = 10
_TREE_NODES = 2000
_CLUSTERS, _CLUSTER_SPREAD = 10, 0.05  # the spread is relative to the norm of a centre
_MEAN_COSINE = 0.97


def points_in_ball(kind: str, count: int, width: int, seed: int = 0) -> Tensor:
    """`[count, width]` in float32, in the unit ball and in random order.

    `spread` and the centres of `clusters` are Gaussian, with norm about 1/2. The points of
    `direction` have that norm too, and a mean cosine of 0.97. `tree` is what `embed` makes of a
    random tree, padded with zeros beyond `TREE_WIDTH`. Its points repeat if `count` exceeds the
    tree's nodes. Cut one result into the `x` and `y` of an op, so that they share their clusters.
    """
    generator = torch.Generator().manual_seed(seed)

    def gaussian(rows: int) -> Tensor:
        return torch.randn(rows, width, generator=generator) / (2 * width**0.5)

    if kind == "tree":
        chosen = torch.randperm(max(count, _TREE_NODES), generator=generator)[:count] % _TREE_NODES
        return torch.nn.functional.pad(_embedded_tree()[chosen], (0, width - TREE_WIDTH))
    if kind == "clusters":
        members = torch.randint(_CLUSTERS, (count,), generator=generator)
        return gaussian(_CLUSTERS)[members] + _CLUSTER_SPREAD * gaussian(count)
    if kind == "direction":
        shared = torch.nn.functional.normalize(gaussian(1)) / 2
        return _MEAN_COSINE**0.5 * shared + (1 - _MEAN_COSINE) ** 0.5 * gaussian(count)
    return gaussian(count)


@cache
def _embedded_tree() -> Tensor:
    """Embeds a random tree, in which each node's parent is drawn from the nodes before it."""
    children = torch.arange(1, _TREE_NODES)
    parents = torch.rand(len(children), generator=torch.Generator().manual_seed(0)) * children
    edges = torch.stack([children, parents.long()])
    with fmgnn_fast.use_backend("cpu"):
        embedding = fmgnn_fast.embed(edges, "hierarchy", space=f"H{TREE_WIDTH}", device="cpu")
    return embedding.factors[0][0].float()
