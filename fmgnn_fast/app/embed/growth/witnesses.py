"""The loss of old nodes, as far as it depends on where the new ones lie.

A new node must lie near its descendants, and must not come between other nodes and their ancestors.
Those old nodes are its *witnesses*. A witness's distances to other old nodes never change, so their
share of the softmax is summed once. A pair then costs one distance, where a batch's row has thirty.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fmgnn_fast.app.embed.batches import Batches
from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.app.embed.draws import Draws, HostDraws
from fmgnn_fast.app.embed.partners import pair_distances

# These were tuned on WordNet's mammals and nouns, with new inner nodes.
_LISTED = 24  # witnesses from one range, times the root of the size of the new node's subtree
_SHARE, _LEAST_DRAWN, _MOST_DRAWN = 0.08, 2**11, 2**21  # of the listed pairs, in one step
_WEIGHT, _SHARPNESS = 0.15, 1.5  # of this loss, beside that of the new nodes' own rows
# A sample misses the nearest non-ancestor, which lies about so far past the farthest ancestor.
_GAP = 1.5
_ROWS_AT_ONCE = 2**16
_NEVER = 1e6  # a distance that adds nothing to a softmax


class Witnesses:
    """Pairs of a new node and a witness. `links` and the points `x` are in the closure's order."""

    def __init__(
        self,
        closure: Closure,
        links: np.ndarray,
        is_new: np.ndarray,
        batches: Batches,
        x: Tensor,
        k: Tensor,
        random: np.random.Generator,
    ) -> None:
        new, nodes, weights, is_below = _listed(closure, links, is_new, random)
        is_kept = ~is_new[nodes] & (is_below == closure.includes(nodes, new[:, None])[:, 0])
        self._ends, is_below = np.stack([new, nodes])[:, is_kept], is_below[is_kept]
        self.count = len(is_below)
        if not self.count:
            return
        distinct, places = np.unique(self._ends[1], return_inverse=True)
        parts = np.split(distinct, range(_ROWS_AT_ONCE, len(distinct), _ROWS_AT_ONCE))
        bounds = np.hstack([_bounds(some, is_new, batches, x, k) for some in parts])
        self._bounds, self._signs = np.where(is_below, *bounds[:, places]), 2.0 * is_below - 1
        self._drawn = int(np.clip(_SHARE * self.count, _LEAST_DRAWN, _MOST_DRAWN))
        self._weights = weights[is_kept] * (_WEIGHT * self.count / self._drawn)

    def loss(self, x: Tensor, k: Tensor, draws: Draws) -> Tensor:
        """Not all witnesses can be satisfied, so the logarithm gives up on those far off."""
        drawn = draws.integers(self.count, self._drawn)
        tables = self._ends, self._bounds, self._signs, self._weights
        ends, bounds, signs, weights = (torch.as_tensor(table[..., drawn]) for table in tables)
        excess = signs * (pair_distances(x, k, ends) - bounds)
        return (weights * softplus(excess, _SHARPNESS).log1p()).sum()


def _listed(
    closure: Closure, links: np.ndarray, is_new: np.ndarray, random: np.random.Generator
) -> list[np.ndarray]:
    """Takes evenly spaced nodes from the subtrees below and around each new node.

    Returns the new nodes, their witnesses, how many nodes each stands for, and whether it was taken
    for a descendant.
    """
    new, size = np.flatnonzero(is_new), closure.size
    children, parents = links[:, is_new[links[1]]]
    is_off_path = (children < parents) | (children >= closure.end[parents])
    children, parents = children[is_off_path], parents[is_off_path]
    # A range of the preorder is its new node, its first node, their number, and if they lie below.
    ranges = [(new, new + 1, size[new] - 1, 1), (parents, children, size[children], 1)]
    owners, above = new, closure.parent[new]
    for _ in range(2):  # the parent's subtree, and for an inner node the grandparent's too
        ranges.append((owners, above.clip(0), np.where(above < 0, closure.count, size[above]), 0))
        goes_on = (above >= 0) & (size[owners] > 1)
        owners, above = owners[goes_on], closure.parent[above[goes_on]]
    owners, first, count, is_below = np.hstack([np.broadcast_arrays(*one) for one in ranges])
    taken = np.minimum(count, np.ceil(_LISTED * np.sqrt(size[owners]))).astype(np.int64)
    taken = np.ceil(taken * min(1, _MOST_DRAWN / _SHARE / taken.sum())).astype(np.int64)
    rows = np.arange(len(taken)).repeat(taken)
    spacing = count[rows] / taken[rows]
    places = np.arange(len(rows)) - (np.cumsum(taken) - taken)[rows] + random.random(len(rows))
    nodes = first[rows] + (places * spacing).astype(np.int64)
    return [owners[rows], nodes, spacing, is_below[rows] > 0]


def _bounds(
    nodes: np.ndarray, is_new: np.ndarray, batches: Batches, x: Tensor, k: Tensor
) -> np.ndarray:
    """Returns `[2, n]`: how near to each node a new ancestor must lie, and how far any other.

    Those are the distances of its nearest old non-ancestor and of its farthest old ancestor.
    """
    draws = HostDraws()
    draws.start(0, 0)
    anchors, positives, _, *negatives = batches.of(nodes, draws)
    bounds = []
    for sign, others in (-1, torch.hstack(negatives)), (1, positives):
        ends = torch.stack([anchors[:, None].expand_as(others), others]).flatten(1)
        counts = (others != anchors[:, None]) & torch.as_tensor(~is_new)[others]
        signed = sign * pair_distances(x, k, ends).view_as(others)
        bounds.append(sign * signed.where(counts, -_NEVER).logsumexp(1))
    nearest, farthest = bounds
    nearest = nearest.minimum(farthest + _GAP).where(farthest > -_NEVER / 2, nearest)
    return torch.stack([nearest, farthest]).numpy()
