"""Distortion on listed pairs, for those that no shared source reaches."""

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.draws import Draws, cast
from fmgnn_fast.app.embed.lengths import Pairs

_LEAST_SQUARE = 1e-60  # the root of 0 has no slope


class Partners:
    """A step measures each node that has pairs against `each` of its partners.

    `weights [N]` is what a node's pairs count for together.
    """

    def __init__(self, pairs: Pairs, weights: np.ndarray, each: int) -> None:
        counts = np.bincount(pairs.ends[0])
        self._nodes = np.flatnonzero(counts)[:, None]
        self._counts, self._firsts = counts[self._nodes], (np.cumsum(counts) - counts)[self._nodes]
        self._partners, self._lengths = pairs.ends[1].copy(), pairs.lengths
        self._each = min(each, int(counts.max()))
        self._weights = weights[self._nodes] / self._each

    def loss(self, x: Tensor, k: Tensor, draws: Draws, squared: bool) -> Tensor:
        shares = draws.uniform(len(self._nodes), self._each)
        drawn = self._firsts + cast(shares * self._counts, "int64")
        parts = self._nodes, self._partners[drawn], self._lengths[drawn], self._weights
        nodes, partners, lengths, weights = map(torch.as_tensor, parts)
        ends = torch.stack([nodes.expand_as(partners), partners.long()]).flatten(1)
        errors = relative_errors(x, k, ends, lengths.flatten()).view_as(lengths)
        return (weights * (errors.square() if squared else errors.abs())).sum()


def relative_errors(x: Tensor, k: Tensor, ends: Tensor, lengths: Tensor) -> Tensor:
    return pair_distances(x, k, ends) / lengths - 1


def pair_distances(x: Tensor, k: Tensor, ends: Tensor) -> Tensor:
    """Measures the pairs `[2, P]` of points `[N, F, d]`."""
    squares = [
        ops.pair_sqdist(points, ends, one) for points, one in zip(x.unbind(1), k, strict=True)
    ]
    return sum(squares[1:], squares[0]).clamp(min=_LEAST_SQUARE).sqrt()
