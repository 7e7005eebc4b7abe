"""The order in which points join a graph. It decides which links they get, and where they lie."""

import math

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.index._records import stretch
from fmgnn_fast.index._space import Space

_SHELL = 0.5  # the thickness of a shell, in units of hyperbolic distance at k = -1
_SCOUTS = 16  # times √N
_PIVOTS = 3  # times √N


def stages(space: Space, points: Tensor) -> list[tuple[Tensor, bool]]:
    """Cuts the rows into groups, to be inserted in turn, and says which of these are scouts.

    Shells follow each other from the origin of a ball outward. A point's nearest neighbours mostly
    lie further in, so they are there when it arrives, and it links to them.

    Each shell begins with its *scouts*, a random few that search widely. They link the clusters
    while those are still too small to trap a search. The other points follow by neighbourhood, so
    that a search, like an insertion, stays within a small part of the memory.
    """
    shells = (stretch(space, points).clamp_min(1).log().sum(1) / _SHELL).long()
    shuffled = shuffled_rows(len(points))
    scouts = shuffled[: min(len(points) // 8, int(_SCOUTS * math.sqrt(len(points))))]
    is_other = torch.ones_like(shells, dtype=torch.bool).index_fill_(0, scouts, False)
    nearby = by_neighborhood(points.flatten(1))
    rows = torch.cat([scouts, nearby[is_other[nearby]]])
    ranks, order = (2 * shells + is_other)[rows].sort(stable=True)
    ranks, sizes = ranks.unique_consecutive(return_counts=True)
    return list(zip(rows[order].split(sizes.tolist()), (ranks % 2 == 0).tolist(), strict=True))


def by_neighborhood(x: Tensor) -> Tensor:
    """The rows of `x [N, d]`, sorted by the nearest of some pivots, which are sorted likewise."""
    if len(x) <= 16:
        return torch.arange(len(x), device="cpu")
    shuffled = shuffled_rows(len(x))
    pivots = x[shuffled[: min(len(x) // 4, int(_PIVOTS * math.sqrt(len(x))))]]
    cells = ops.knn(x, pivots[by_neighborhood(pivots)], 1).indices[:, 0]
    return shuffled[cells[shuffled].argsort(stable=True)]


def shuffled_rows(count: int, seed: int = 0) -> Tensor:
    """A fixed random order, which leaves the program's own random numbers alone."""
    return torch.randperm(count, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
