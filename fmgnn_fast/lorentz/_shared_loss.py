"""The contrastive loss of a batch whose rows lie in several processes.

Each process keeps its x, and the blocks of y go round a ring. With the logits `L = -scale · d`,
the loss of row i joins that within its own block with a running log-sum-exp over the others:

    loss_i = logaddexp(own_i, log Σ_j exp(L_ij) - L_ii)        and likewise for column j

The fused op takes a square of pairs, and measures each loss from the pair on the diagonal. Between
two processes' rows that pair is no match, so its logit is added back. Squares cover all of two
uneven blocks but for a narrow strip, which `cdist` takes.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import backends
from fmgnn_fast._peers import (
    Group,
    Peers,
    check_first_derivative,
    check_served,
    meet,
    sharing_errors,
    summed,
)
from fmgnn_fast._ring import circulate
from fmgnn_fast.op_table import TABLE
from fmgnn_fast.ops._launch import launch
from fmgnn_fast.ops._precision import for_a_loss, widened
from fmgnn_fast.ops._registry import RUN

LOSS = "lorentz_space_contrastive_loss"
_DIST, _CDIST = "lorentz_space_dist", "lorentz_space_cdist"
_LEAST_SQUARE = 128  # a smaller one is not worth its launches
_MOST_IN_STRIP = 2**19  # pairs


def shared_loss(
    x: Tensor, y: Tensor, k: Tensor, scale: Tensor, reduction: str, group: Group
) -> Tensor:
    """`contrastive_loss` over a group, for checked arguments."""
    with sharing_errors(group):
        check_served(x, group)
        backend, numbers = backends.backend_for(x, LOSS), {"k": k.item(), "scale": scale.item()}
    alike = {"the call": "contrastive_loss", "the width": x.shape[1], "reduction": reduction}
    peers = meet(group, (x, y, k, scale), alike | numbers)
    dtype = for_a_loss(x[:0]).dtype
    losses = _RingLosses.apply(peers.attached(x), y, k, scale, peers, backend)
    if reduction == "mean":
        return (peers.total(losses.sum()) / (2 * peers.all_rows)).to(dtype)
    return losses.to(dtype)


class _RingLosses(torch.autograd.Function):
    """This process's losses `[n, 2]`, in float64."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, k: Tensor, scale: Tensor, peers: Peers, backend: str
    ) -> Tensor:
        ctx.peers, ctx.backend, given = peers, backend, (x, y, k, scale)
        x, y, pairs = widened(x), widened(y), _Pairs(backend, k, scale)
        by_row = k.new_full((len(x),), -math.inf)
        squares: list[Tensor] = []  # the op's results, which spare backward a pass over the pairs

        def at_home() -> None:
            squares.append(pairs.losses(x, y))

        def visit(block: Tensor) -> Tensor:
            by_column = k.new_full((len(block),), -math.inf)
            for rows, columns, is_square in _pieces(len(x), len(block)):
                piece = x[rows], block[columns]
                if is_square:
                    squares.append(pairs.losses(*piece))
                    sums = (squares[-1] + pairs.diagonal_logits(*piece)).unbind(1)
                else:
                    logits = -scale * pairs.distances(*piece)
                    sums = logits.logsumexp(1), logits.logsumexp(0)
                for running, more in zip((by_row[rows], by_column[columns]), sums, strict=True):
                    torch.logaddexp(running, more, out=running)
            return by_column

        by_column = circulate(peers, [y], at_home, visit, torch.logaddexp)
        of_others = torch.stack([by_row, by_column], 1) - pairs.diagonal_logits(x, y)
        losses = torch.logaddexp(squares[0].to(k.dtype), of_others)
        ctx.save_for_backward(*given, losses, *squares)
        return losses.clone()  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        peers, (x, y, k, scale, losses, *saved) = ctx.peers, ctx.saved_tensors
        needs = [of_input[peers.rank] for of_input in peers.needs]
        any_y, takers = any(peers.needs[1]), [sum(of_input) for of_input in peers.needs[2:]]
        x, y, grad, squares = widened(x), widened(y), grads[0], iter(saved)
        pairs = _Adjoint(ctx.backend, k, scale, (needs[0], any_y, *map(bool, takers)))
        log_sums = losses + pairs.diagonal_logits(x, y)  # over the whole batch

        def zeros_for(points: Tensor, is_needed: bool) -> Tensor:
            return points.new_zeros(len(points), points.shape[1] if is_needed else 0)

        d_x, d_y = zeros_for(x, needs[0]), zeros_for(y, any_y)

        def at_home() -> None:
            own = next(squares)
            log_share = own - losses  # of the softmax that lies within this block
            pairs.add_losses(x, y, d_x, d_y, own, grad * log_share.exp())
            pairs.add_diagonal_logits(x, y, d_x, d_y, grad * log_share.expm1())

        def visit(block: Tensor, of_columns: Tensor) -> Tensor:
            d_block = zeros_for(block, any_y)
            for rows, columns, is_square in _pieces(len(x), len(block)):
                piece = x[rows], block[columns], d_x[rows], d_block[columns]
                of_rows = torch.stack([grad[rows, 0], log_sums[rows, 0]], 1)
                if is_square:
                    pairs.add_square(*piece, next(squares), of_rows, of_columns[columns])
                else:
                    pairs.add_strip(*piece, of_rows, of_columns[columns])
            return d_block

        of_columns = torch.stack([grad[:, 1], log_sums[:, 1]], 1)
        d_y += circulate(peers, [y, of_columns], at_home, visit, Tensor.add_)
        # k and the scale are one number in all processes, so those that ask share its gradient.
        d_numbers = summed(pairs.d_numbers, peers.group) if any(takers) else pairs.d_numbers
        shares = [total / max(count, 1) for total, count in zip(d_numbers, takers, strict=True)]
        found = zip((d_x, d_y, *shares), needs, strict=True)
        return *(gradient if need else None for gradient, need in found), None, None


def _pieces(rows: int, columns: int) -> Iterator[tuple[slice, slice, bool]]:
    """Cuts a rectangle as Euclid's algorithm does. Each piece says whether it is a square."""
    top = left = 0
    while side := min(rows - top, columns - left):
        length = side if side >= _LEAST_SQUARE else max(side, _MOST_IN_STRIP // side)
        height, width = min(length, rows - top), min(length, columns - left)
        yield slice(top, top + height), slice(left, left + width), height == width
        top, left = (top + height, left) if rows - top > side else (top, left + width)


class _Pairs:
    """The ops on the pairs of one piece. Logits are float64, as `k` and the scale are."""

    def __init__(self, backend: str, k: Tensor, scale: Tensor) -> None:
        self.backend, self.k, self.scale = backend, k, scale

    def losses(self, x: Tensor, y: Tensor) -> Tensor:
        return self._run(LOSS, x, y, self.k, self.scale, None)

    def distances(self, x: Tensor, y: Tensor) -> Tensor:
        return self._run(_CDIST, x[None], y[None], self.k)[0].to(self.k.dtype)

    def diagonal(self, x: Tensor, y: Tensor) -> Tensor:
        return self._run(_DIST, x, y, self.k).to(self.k.dtype)

    def diagonal_logits(self, x: Tensor, y: Tensor) -> Tensor:
        """`[n, 1]`, to stand beside the losses of both directions."""
        return -self.scale * self.diagonal(x, y)[:, None]

    def _run(self, op: str, *args: Tensor | None) -> Tensor:
        with backends.use_backend(self.backend):
            return RUN[op](*args)


class _Adjoint(_Pairs):
    """Adds the gradients of pieces to `d_x` and `d_y`, and those of k and the scale to its own.

    `of_rows` and `of_columns` are `[n, 2]`: the gradient of a row's or a column's loss, and the
    log-sum-exp of its logits over the whole batch.
    """

    def __init__(self, backend: str, k: Tensor, scale: Tensor, needs: Sequence[bool]) -> None:
        super().__init__(backend, k, scale)
        self.needs, self.d_numbers = needs, k.new_zeros(2, 1)

    def add_square(
        self,
        x: Tensor,
        y: Tensor,
        d_x: Tensor,
        d_y: Tensor,
        losses: Tensor,
        of_rows: Tensor,
        of_columns: Tensor,
    ) -> None:
        grad, log_sums = torch.stack([of_rows, of_columns], 2).unbind(1)
        grad = grad * (losses + self.diagonal_logits(x, y) - log_sums).exp()
        self.add_losses(x, y, d_x, d_y, losses, grad)
        self.add_diagonal_logits(x, y, d_x, d_y, grad)

    def add_strip(
        self, x: Tensor, y: Tensor, d_x: Tensor, d_y: Tensor, of_rows: Tensor, of_columns: Tensor
    ) -> None:
        distances = self.distances(x, y)
        d_logits = torch.zeros_like(distances)
        for grad, log_sums in of_rows.T[:, :, None], of_columns.T[:, None, :]:
            d_logits.addcmul_(grad, log_sums.neg().addcmul(distances, -self.scale).exp_())
        self.d_numbers[1] -= (d_logits * distances).sum()
        args, totals = (x[None], y[None], self.k), (d_x[None], d_y[None], self.d_numbers[0])
        self._add(_CDIST, args, totals, d_logits.mul_(-self.scale)[None])

    def add_losses(
        self, x: Tensor, y: Tensor, d_x: Tensor, d_y: Tensor, losses: Tensor, grad: Tensor
    ) -> None:
        self._add(LOSS, (x, y, self.k, self.scale, losses), (d_x, d_y, *self.d_numbers), grad)

    def add_diagonal_logits(
        self, x: Tensor, y: Tensor, d_x: Tensor, d_y: Tensor, grad: Tensor
    ) -> None:
        d_logits = grad.sum(1)
        if self.needs[3]:
            self.d_numbers[1] -= d_logits @ self.diagonal(x, y)
        self._add(_DIST, (x, y, self.k), (d_x, d_y, self.d_numbers[0]), -self.scale * d_logits)

    def _add(self, op: str, args: Sequence[Tensor], totals: Sequence[Tensor], grad: Tensor) -> None:
        """Runs an op's backward pass alone. `totals` belong to its leading arguments."""
        needs = [i < len(totals) and self.needs[i] for i in range(len(args))]
        if not (any(needs) and grad.numel()):
            return
        grad = grad.to(args[0].dtype)
        if self.backend == "reference":  # it has no such pass
            leaves = [x.detach().requires_grad_(need) for x, need in zip(args, needs, strict=True)]
            with torch.enable_grad():
                out = self._run(op, *leaves)
            found = torch.autograd.grad(out, list(compress(leaves, needs)), grad)
        else:
            found = tuple(compress(launch(TABLE[op], self.backend, args, grad, needs), needs))
        for total, gradient in zip(compress(totals, needs), found, strict=True):
            total += gradient
