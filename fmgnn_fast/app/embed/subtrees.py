"""A hierarchy's points, held so that a step moves whole subtrees.

Far out in a ball, a Riemannian step turns a point by an angle of about exp(-radius), so a branch
stays where it began. Here a node has a radius, and a direction that is its parent's plus an
*offset*. An offset gets the gradient of the node's whole subtree, and turns all of it at once.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.app.embed.coordinates import NORM_AT_HALF_RADIUS, Coordinates
from fmgnn_fast.app.embed.draws import repeatable_sum, to_tensor
from fmgnn_fast.app.embed.space import Factor, Space

# The largest radius, by the sign of the curvature. Float64 points are kept within 12.2 of a
# ball's origin, and a sphere's far pole lies at infinity.
_MOST_RADIUS = {-1: 12.2, 0: math.inf, 1: math.pi - 0.1}
_LEAST_RADIUS, _LEAST_OFFSET = 1e-3, 1e-9
_RUN = 1024  # rows that one running sum covers


class Subtrees(Coordinates):
    """Points at a curvature of -1, 0 or 1, which the ops see times a learned scale.

    Each factor starts from unit vectors `[N, d]` and radii `[N]`, in the closure's preorder. The
    steps of its offsets are in `units [N, 1]`, by default their first lengths.
    """

    def __init__(
        self,
        closure: Closure,
        space: Space,
        starts: list[tuple[Tensor, Tensor]],
        scales: list[float],
        rates: list[float],
        of_scales: float,
        units: list[Tensor] | None = None,
    ) -> None:
        self.space, self._learns_scales = space, of_scales > 0
        self._offsets, self._radii = map(list, zip(*starts, strict=True))
        self._signs = self._radii[0].new_tensor([factor.sign for factor in space])
        self._log_scales = self._signs.new_tensor([*map(math.log, scales)])
        self._forest = _Forest(closure, device := self._signs.device)
        parent = to_tensor(closure.parent, device)
        self._units, self._stretches = [], list(self._radii)
        for f, offsets in enumerate(self._offsets):
            offsets -= offsets[parent].mul_(parent[:, None] >= 0)
            lengths = units[f] if units else offsets.norm(dim=1, keepdim=True)
            self._units.append(lengths.clamp_(min=_LEAST_OFFSET))
            offsets /= self._units[-1]
        # numpy asks for huge pages, which makes the scattered reads of rows twice as fast.
        shape = closure.count, len(space), space.width
        self._product = to_tensor(np.zeros(shape), device)
        self.groups: list[dict[str, Any]] = [
            *(
                {"params": [offsets], "lr": _rate_of_offsets(factor), "curvature": 0.0}
                for offsets, factor in zip(self._offsets, space, strict=True)
            ),
            *({"params": [r], "lr": rate} for r, rate in zip(self._radii, rates, strict=True)),
            {"params": [self._log_scales], "lr": of_scales},
        ]

    def product(self) -> tuple[Tensor, Tensor]:
        scales = self._log_scales.exp()
        for f, (sign, dim) in enumerate(self.space):
            radii = self._radii[f].clamp_(_LEAST_RADIUS, _MOST_RADIUS[sign])
            directions = self._forest.sum_over_paths(self._offsets[f], self._units[f])
            norms = scales[f] * NORM_AT_HALF_RADIUS[sign](radii / 2)
            self._stretches[f] = norms / directions.norm(dim=1).clamp_(min=_LEAST_OFFSET)
            torch.mul(directions, self._stretches[f][:, None], out=self._product[:, f, :dim])
        k = self._signs / scales**2
        return self._product.detach().requires_grad_(), k.requires_grad_(self._learns_scales)

    @torch.no_grad()
    def backward(self, loss: Tensor, x: Tensor, k: Tensor) -> None:
        """Gives the parameters their gradients, from a loss of what `product` returned."""
        d_x, *d_k = torch.autograd.grad(loss, (x, k) if self._learns_scales else x)
        outward, squares = torch.linalg.vecdot(d_x, x), x.norm(dim=2).square_()
        if d_k:
            self._log_scales.grad = repeatable_sum(outward) - 2 * k * d_k[0]
        # A norm grows with the radius at the rate scale · (1 + k‖x‖²)/2.
        d_radii = outward * self._log_scales.exp() * (1 + k * squares) / (2 * squares.sqrt())
        d_x -= x * (outward / squares)[..., None]
        for f, (_, dim) in enumerate(self.space):
            self._radii[f].grad = d_radii[:, f].contiguous()
            d_offsets = self._forest.sum_over_subtrees(d_x[:, f, :dim], self._stretches[f][:, None])
            self._offsets[f].grad = d_offsets.mul_(self._units[f])


def polar(x: Tensor, scale: float, sign: int) -> tuple[Tensor, Tensor]:
    """Returns the unit vectors and the radii from which `Subtrees` makes the points `[N, d]`."""
    radii = ops.dist(x / scale, x.new_zeros(x.shape[1]), float(sign))
    return torch.nn.functional.normalize(x, eps=1e-300), radii


def _rate_of_offsets(factor: Factor) -> float:
    """Returns their learning rate, in units of an offset's first length.

    With few dimensions, long steps tangle the subtrees.
    """
    return 0.004 if factor == Factor(-1, 2) else min(0.4, 0.075 * (factor.dim - 1))


class _Forest:
    """Sums of `rows * weights` along the spanning forest, as differences of running sums.

    They take the same few passes at any depth, and have no scatter, whose order would vary.
    """

    def __init__(self, closure: Closure, device: torch.device) -> None:
        by_end = np.argsort(closure.end, kind="stable")
        ended = np.searchsorted(closure.end[by_end], np.arange(closure.count), "right")
        self._end, self._by_end, self._ended = (
            to_tensor(part, device) for part in (closure.end, by_end, ended)
        )

    def sum_over_paths(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Sums the rows up to each node in preorder, less those whose subtrees have ended."""
        ended = _running_sums(rows.index_select(0, self._by_end), weights[self._by_end])
        ended = ended.index_select(0, self._ended)
        return _running_sums(rows, weights)[1:].sub_(ended)

    def sum_over_subtrees(self, rows: Tensor, weights: Tensor) -> Tensor:
        before = _running_sums(rows, weights)
        return before.index_select(0, self._end).sub_(before[:-1])


def _running_sums(rows: Tensor, weights: Tensor) -> Tensor:
    """Returns the running sums `[N + 1, d]` of `rows * weights`, from 0 to the total.

    They are taken in short runs, which stay in cache and are summed in parallel.
    """
    count, width = rows.shape
    sums = rows.new_empty((count // _RUN + 1) * _RUN, width)
    sums[0] = sums[count + 1 :] = 0
    torch.mul(rows, weights, out=sums[1 : count + 1])
    runs = sums.view(-1, _RUN, width).cumsum_(1)
    runs[1:] += runs[:-1, -1:].cumsum(0)
    return sums[: count + 1]
