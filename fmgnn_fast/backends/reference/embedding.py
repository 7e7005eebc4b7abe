"""The ops that embed a graph, on points `[N, F, d]` in a product of F spaces."""

import math

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas


def product_sqdist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return formulas.sqdist(x, y, k[:, None]).sum((-2, -1))


def sampled_loss(
    points: Tensor, candidates: Tensor, positives: int, k: Tensor, loss: str, squared: bool
) -> Tensor:
    """A row of `candidates` is an anchor, its positives and its negatives."""
    curvatures, scale, margin = k[:-2], k[-2], k[-1]
    anchors, others = candidates[:, :1], candidates[:, 1:]
    sqdist = product_sqdist(points[anchors], points[others], curvatures)
    scores = scale * (sqdist if squared else formulas.root(sqdist))
    excess = scores[:, :positives, None] + margin - scores[:, None, positives:]
    counts = others != anchors
    excess = excess.where(counts[:, :positives, None] & counts[:, None, positives:], -math.inf)
    if loss == "margin":
        return excess.relu().sum(-1)
    return torch.nn.functional.pad(excess, (1, 0)).logsumexp(-1)


def distortion(x: Tensor, y: Tensor, lengths: Tensor, k: Tensor, squared: bool) -> Tensor:
    ignored = (lengths <= 0) | (lengths == math.inf)
    distances = formulas.root(product_sqdist(x[:, None], y, k))
    errors = (distances / lengths.masked_fill(ignored, 1) - 1).masked_fill(ignored, 0)
    return (errors.square() if squared else errors.abs()).sum(1)


def ranks(x: Tensor, y: Tensor, targets: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    """For each row of x, 1 + the `weights` of the rows of y that lie closer than its target."""
    sqdist = product_sqdist(x[:, None], y, k)
    own = sqdist.gather(1, targets[:, None])
    # The last term passes on a NaN, and gives the count its gradient of zero.
    return 1 + (weights * (sqdist < own)).sum(1) + 0 * own[:, 0]
