"""A loss that is close to 1 - MAP, for the last steps of a hierarchy's new nodes.

Old points cannot make way, so a new ancestor has only a narrow range in which it is near enough to
its descendants, and to no other node. Sampled negatives are too coarse to find that range. Here a
node is measured against its *rivals*, the non-ancestors that lie nearest to it. They are found anew
in each step, since new nodes would soon crowd in wherever a list does not name them.
"""

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.batches import Batches
from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.app.embed.draws import Draws, library_of, tables_on, to_tensor

# These were tuned on WordNet's nouns, with new inner nodes.
_SHARPNESS = 2.2  # of the softmax, beside that of the other steps
_HALF_LOST = 30.0  # the softmax loss at which an ancestor counts as half lost
_RIVALS, _MOST_FOUND = 4, 64  # a search asks for more than the rivals, since it finds ancestors too
# The nodes of one block of the preorder search among the candidates that lie within the reach of
# it, and among those with the most descendants. So the time grows with N, and not with N².
_BLOCK, _REACH, _LARGEST = 4096, 2048, 512


class Rivals:
    """Draws a share of the `anchors` in each step. Only inner nodes and new ones can be rivals."""

    def __init__(
        self,
        closure: Closure,
        anchors: np.ndarray,
        is_new: np.ndarray,
        parts: int,
        device: torch.device,
    ) -> None:
        self._closure, self._parts = tables_on(device, closure), parts
        candidates = np.flatnonzero(is_new | (closure.size > 1))
        largest = np.argsort(-closure.size, kind="stable")[: min(_LARGEST, len(candidates))]
        usual = int(np.percentile(closure.ancestor_counts, 90))
        self._count = min(_RIVALS + usual, _MOST_FOUND, len(largest))
        self._blocks = []
        for block in np.array_split(anchors, -(-len(anchors) // _BLOCK)):
            first, end = candidates.searchsorted([block[0] - _REACH, block[-1] + _REACH])
            pool = np.union1d(candidates[first:end], largest)
            own = block if device.type == "cpu" else to_tensor(block, device)
            self._blocks.append((own, to_tensor(pool, device)))

    def loss(self, x: Tensor, k: Tensor, batches: Batches, draws: Draws) -> Tensor:
        """An ancestor's loss levels off, as its precision does once many nodes lie before it."""
        shares, found = [], []
        for block, pool in self._blocks:
            shares.append(some := draws.share(block, self._parts))
            with torch.no_grad():
                found.append(pool[_nearest(x[some], x[pool], self._count, k)])
        library = library_of(shares[0])
        anchors, nearest = library.hstack(shares), library.vstack(found)
        rivals = library.where(self._closure.includes(anchors, nearest), anchors[:, None], nearest)
        parts = anchors, batches.positives(anchors, draws)[0], rivals
        rows, positives, negatives = (torch.as_tensor(part).contiguous() for part in parts)
        losses = ops.sampled_loss(x, rows, positives, negatives, k, scale=_SHARPNESS)
        return (losses / (losses + _HALF_LOST)).sum()


def _nearest(x: Tensor, among: Tensor, count: int, k: Tensor) -> Tensor:
    if len(k) == 1:
        return ops.knn(x[:, 0], among[:, 0], count, k[0]).indices
    return ops.product_cdist(x, among, k).topk(count, largest=False).indices
