"""The ops that embed a graph, on points `[N, F, d]` in a product of F spaces."""

import math

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.indices import exclusion_counter, with_row_of_nan
from fmgnn_fast.backends.reference.precision import like, wide


def sampled_loss(
    x: Tensor,
    anchors: Tensor,
    positives: Tensor,
    negatives: Tensor,
    k: Tensor,
    scale: Tensor,
    margin: Tensor,
    loss: str,
    squared: bool,
) -> Tensor:
    points, candidates = with_row_of_nan(x, torch.cat([anchors[:, None], positives, negatives], 1))
    count = positives.shape[1]

    def of_anchors(some: Tensor) -> Tensor:
        return like(x, _sampled_loss(points, some, count, k, scale, margin, loss, squared))

    each = candidates.shape[1] * max(points[0].numel(), count)
    return in_chunks(of_anchors, candidates, dim=0, slice_elements=each)


def distortion(x: Tensor, y: Tensor, lengths: Tensor, k: Tensor, squared: bool) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        some = wide(x[rows]), wide(y), wide(lengths[rows])
        return like(x, _distortion(*some, k, squared))

    rows = torch.arange(x.shape[0], device=x.device)
    return in_chunks(of_rows, rows, dim=0, slice_elements=y.numel())


def ranks(
    x: Tensor,
    y: Tensor,
    queries: Tensor,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
    k: Tensor,
    bias: Tensor | None,
) -> Tensor:
    times_listed = exclusion_counter(offsets, excluded, len(y))

    def of_pairs(pairs: Tensor) -> Tensor:
        weights = wide(1 - times_listed(pairs[:, 0]))
        return like(x, _ranks(wide(x[pairs[:, 0]]), wide(y), pairs[:, 1], weights, k, bias))

    return in_chunks(of_pairs, torch.stack([queries, targets], 1), dim=0, slice_elements=y.numel())


def _product_sqdist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return formulas.sqdist(x, y, k[:, None]).sum((-2, -1))


def _sampled_loss(
    points: Tensor,
    candidates: Tensor,
    positives: int,
    k: Tensor,
    scale: Tensor,
    margin: Tensor,
    loss: str,
    squared: bool,
) -> Tensor:
    """Returns each positive's loss.

    A row of `candidates` is an anchor, its positives and its negatives.
    """
    anchors, others = candidates[:, :1], candidates[:, 1:]
    sqdist = _product_sqdist(points[anchors], points[others], k)
    scores = scale * (sqdist if squared else formulas.root(sqdist))
    excess = scores[:, :positives, None] + margin - scores[:, None, positives:]
    counts = others != anchors
    excess = excess.where(counts[:, :positives, None] & counts[:, None, positives:], -math.inf)
    if loss == "margin":
        return excess.relu().sum(-1)
    return torch.nn.functional.pad(excess, (1, 0)).logsumexp(-1)


def _distortion(x: Tensor, y: Tensor, lengths: Tensor, k: Tensor, squared: bool) -> Tensor:
    ignored = (lengths <= 0) | (lengths == math.inf)
    distances = formulas.root(_product_sqdist(x[:, None], y, k))
    errors = (distances / lengths.masked_fill(ignored, 1) - 1).masked_fill(ignored, 0)
    return (errors.square() if squared else errors.abs()).sum(1)


def _ranks(
    x: Tensor, y: Tensor, targets: Tensor, weights: Tensor, k: Tensor, bias: Tensor | None
) -> Tensor:
    """For each row of x, 1 + the `weights` of the rows of y that lie closer than its target."""
    keys = _product_sqdist(x[:, None], y, k)
    if bias is not None:
        keys = formulas.root(keys) + wide(bias)
    own = keys.gather(1, targets[:, None])
    # The last term passes on a NaN, and gives the count its gradient of zero.
    return 1 + (weights * (keys < own)).sum(1) + 0 * own[:, 0].clamp(-1, 1)
