"""A loss over the distances from each anchor to its positives and negatives, in float64.

pair_sqdist gathers each factor's squared distances, one number for each candidate, and takes their
gradient back to the rows in a fixed order. The kernel here is the loss between the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import pair_sqdist
from .formulas.elementary import log_one_plus
from .language import inline, store, total
from .launch import blocks, dense, launch, tile_size


@dataclass(frozen=True)
class _Tile:
    softmax: bool
    squared: bool
    anchors: int
    negatives: int


@inline
def _lengths(row: tl.tuple, place: tl.tensor, live: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The distances of some candidates, squared or not, and which of them count."""
    sqdist, candidates, anchor = row
    counts = live & (tl.load(candidates + place, live, other=0) != anchor)
    square = tl.load(sqdist + place, counts, other=0)
    return square if TILE.squared else tl.sqrt(square), counts


@inline
def _by_sqdist(d_length: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return d_length if TILE.squared else tl.where(length == 0, 0.0, d_length * 0.5 / length)


@inline
def _log_sum(
    row: tl.tuple, live: tl.tensor, span: tl.tuple, scale: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """log Σ_n exp(-s_n), about -1e30 if there is no negative."""
    first, end = span
    least = tl.full((TILE.anchors, 1), 1e30, tl.float64)
    sums = tl.full((TILE.anchors, 1), 0, tl.float64)
    while first < end:
        place = first + tl.arange(0, TILE.negatives)[None, :]
        length, counts = _lengths(row, place, live & (place < end), TILE)
        score = tl.where(counts, scale * length, float("inf"))
        lower = tl.minimum(least, tl.min(score, 1)[:, None])
        sums = sums * tl.exp(lower - least) + total(tl.exp(lower - score), 1)[:, None]
        least = lower
        first += TILE.negatives
    return log_one_plus(tl.where(sums < 1, 0.0, sums - 1)) - least


@triton.jit(do_not_specialize=["count", "positives", "size"])
def sampled_loss_kernel(
    sqdist: tl.tensor,  # [count, size]: the positives, then the negatives
    pairs: tl.tensor,  # [2, count, size]
    scale_at: tl.tensor,
    margin_at: tl.tensor,
    result: tl.tensor,  # [count, positives]: forward's output, backward's incoming gradient
    d_sqdist: tl.tensor,  # None in forward
    d_scalars: tl.tensor,  # [count, 2]: each anchor's share of the scale's and the margin's
    count: tl.int64,
    positives: tl.int64,
    size: tl.int64,
    TILE: tl.constexpr,
) -> None:
    index = (tl.program_id(0).to(tl.int64) * TILE.anchors + tl.arange(0, TILE.anchors))[:, None]
    live = index < count
    anchor = tl.load(pairs + index * size, live, other=0)
    row = (sqdist + index * size, pairs + (count + index) * size, anchor)
    scale, margin = tl.load(scale_at), tl.load(margin_at)
    across = tl.arange(0, TILE.negatives)[None, :]
    zeros = tl.full((TILE.anchors, 1), 0, tl.float64)
    log_sum = _log_sum(row, live, (positives, size), scale, TILE) if TILE.softmax else zeros
    d_scale, d_margin = zeros, zeros

    p = tl.full((), 0, tl.int64)
    while p < positives:
        length, counts = _lengths(row, p, live, TILE)
        score = scale * length + margin
        if TILE.softmax:
            logit = score + log_sum
            small = tl.exp(-tl.abs(logit))
            loss = tl.where(logit < 0, 0.0, logit) + log_one_plus(small)
            slope = tl.where(logit < 0, small, 1.0) / (1 + small)
        else:
            loss, slope, first = zeros, zeros, positives
            while first < size:
                other, present = _lengths(row, first + across, live & (first + across < size), TILE)
                excess = tl.where(present, score - scale * other, 0.0)
                loss += total(tl.where(excess < 0, 0.0, excess), 1)[:, None]
                slope += total(tl.where(excess > 0, 1.0, 0.0), 1)[:, None]
                first += TILE.negatives
        if d_sqdist is None:
            store(result + index * positives + p, tl.where(counts, loss, 0.0), live)
        else:
            d_score = tl.load(result + index * positives + p, counts, other=0) * slope
            d_score = tl.where(counts, d_score, 0.0)
            tl.store(d_sqdist + index * size + p, _by_sqdist(scale * d_score, length, TILE), live)
            d_scale += d_score * length
            d_margin += d_score
        p += 1

    if d_sqdist is not None:
        start = positives
        while start < size:
            place = start + across
            inside = live & (place < size)
            negative, is_negative = _lengths(row, place, inside, TILE)
            if TILE.softmax:
                d_negative = -d_margin * tl.exp(-scale * negative - log_sum)
            else:
                d_negative = tl.full((TILE.anchors, TILE.negatives), 0, tl.float64)
                q = tl.full((), 0, tl.int64)
                while q < positives:
                    positive, is_positive = _lengths(row, q, live, TILE)
                    incoming = tl.load(result + index * positives + q, is_positive, other=0)
                    violated = (scale * positive + margin) - scale * negative > 0
                    d_negative -= tl.where(violated, incoming, 0.0)
                    q += 1
            d_negative = tl.where(is_negative, d_negative, 0.0)
            d_square = _by_sqdist(scale * d_negative, negative, TILE)
            tl.store(d_sqdist + index * size + place, d_square, inside)
            d_scale += total(d_negative * negative, 1)[:, None]
            start += TILE.negatives
        tl.store(d_scalars + 2 * index, d_scale, live)
        tl.store(d_scalars + 2 * index + 1, d_margin, live)


class _Call:
    """What forward and backward share: the pairs and their squared distances."""

    def __init__(
        self,
        x: Tensor,
        anchors: Tensor,
        positives: Tensor,
        negatives: Tensor,
        k: Tensor,
        scale: Tensor,
        margin: Tensor,
        loss: str,
        squared: bool,
    ) -> None:
        candidates = torch.cat([positives, negatives], 1)
        self.pairs = torch.stack([anchors[:, None].expand_as(candidates), candidates]).flatten(1)
        self.factors = [
            (points.double(), self.pairs, dense(one))
            for points, one in zip(x.unbind(1), k.split(1), strict=True)
        ]
        self.sqdist = pair_sqdist.forward(*self.factors[0])
        for factor in self.factors[1:]:
            self.sqdist += pair_sqdist.forward(*factor)
        self._scalars, self._sizes = (scale, margin), (*positives.shape, candidates.shape[1])
        sides = tile_size(8, len(anchors), 256), tile_size(32, negatives.shape[1], 64)
        self._tile = _Tile(loss == "softmax", squared, *sides)

    def launch(self, result: Tensor, d_sqdist: Tensor | None, d_scalars: Tensor | None) -> None:
        operands = self.sqdist, self.pairs, *self._scalars, result, d_sqdist, d_scalars
        programs = blocks(self._sizes[0], self._tile.anchors) if result.numel() else 0
        launch(sampled_loss_kernel, programs, *operands, *self._sizes, self._tile, warps=4)


def forward(x: Tensor, anchors: Tensor, positives: Tensor, *rest: Any) -> Tensor:
    out = x.new_empty(positives.shape)
    _Call(x, anchors, positives, *rest).launch(out, None, None)
    return out


def backward(grad: Tensor, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
    call = _Call(*args)
    d_sqdist, d_scalars = torch.zeros_like(call.sqdist), call.sqdist.new_zeros(len(grad), 2)
    call.launch(dense(grad.double()), d_sqdist, d_scalars)
    found: Any = [pair_sqdist.backward(d_sqdist, needs, *factor) for factor in call.factors]
    d_x = torch.stack([one[0] for one in found], 1) if needs[0] else None
    needs_k, needs_scale, needs_margin = needs[4:7]
    d_k = torch.cat([one[2] for one in found]) if needs_k and len(found) > 1 else found[0][2]
    d_scale = d_scalars[:, :1].sum(0) if needs_scale else None
    d_margin = d_scalars[:, 1:].sum(0) if needs_margin else None
    return [d_x, None, None, None, d_k, d_scale, d_margin]
