"""Two ways to hold an embedding's points while they are learned. Both learn the curvatures too.

A factor's curvature is its sign over the square of a *scale*, whose logarithm is the parameter.
"""

import math
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.embedding.space import Space

# A step is a straight line in the coordinates, so it cannot cross the sphere's far pole, which lies
# at infinity. This norm keeps the points 0.1 radians short of it.
_MOST_ON_SPHERE = 20.0


class Coordinates(Protocol):
    groups: list[dict[str, Any]]  # for `RiemannianAdam`, each with one parameter and its full rate

    def product(self) -> tuple[Tensor, Tensor]:
        """Points `[N, F, d]`, which the next call may overwrite, and their curvatures `[F]`."""


class Tangents:
    """Tangent vectors at the origin, under plain Adam.

    A change of curvature then keeps each point's distance from the origin, and a far branch can
    swing round in few steps. That reaches a distortion a tenth below that of Riemannian steps.
    """

    def __init__(
        self,
        space: Space,
        tangents: list[Tensor],
        scales: list[float],
        rate: float,
        of_scales: float,
    ) -> None:
        self._tangents = [tangent.requires_grad_() for tangent in tangents]
        self._signs = tangents[0].new_tensor([factor.sign for factor in space])
        self._log_scales = self._signs.new_tensor(scales).log().requires_grad_()
        self.groups = [{"params": [tangent], "lr": rate} for tangent in self._tangents]
        self.groups.append({"params": [self._log_scales], "lr": of_scales})

    def product(self) -> tuple[Tensor, Tensor]:
        k = self._signs * (-2 * self._log_scales).exp()
        return _mapped(self._tangents, k), k

    def held_still(self, rows: np.ndarray, k: Tensor) -> Tensor:
        """Some of the points, through which a gradient reaches the curvatures alone."""
        return _mapped([tangent.detach()[rows] for tangent in self._tangents], k)


def _mapped(tangents: list[Tensor], k: Tensor) -> Tensor:
    return side_by_side([ops.expmap0(*factor) for factor in zip(tangents, k, strict=True)])


class ManifoldPoints:
    """Points at a curvature of -1, 0 or 1, under Riemannian Adam. The ops see them times the scale.

    A step then has the same length at the boundary as at the origin, which a hierarchy needs.
    """

    def __init__(
        self,
        space: Space,
        tangents: list[Tensor],
        scales: list[float],
        rates: list[float],
        of_scales: float,
    ) -> None:
        self._space, self._learns_scales = space, of_scales > 0
        self._points = [ops.expmap0(v, f.sign) for v, f in zip(tangents, space, strict=True)]
        self._signs = tangents[0].new_tensor([factor.sign for factor in space])
        self._log_scales = self._signs.new_tensor([*map(math.log, scales)])
        # numpy asks for huge pages, which makes the scattered reads of rows twice as fast.
        shape = len(tangents[0]), len(space), space.width
        self._product = torch.from_numpy(np.zeros(shape)).to(self._signs.device)
        self.groups = [
            {"params": [points], "lr": rate, "curvature": float(factor.sign)}
            for points, rate, factor in zip(self._points, rates, space, strict=True)
        ]
        self.groups.append({"params": [self._log_scales], "lr": of_scales})

    def product(self) -> tuple[Tensor, Tensor]:
        scales = self._log_scales.exp()
        for number, (points, factor) in enumerate(zip(self._points, self._space, strict=True)):
            if factor.sign > 0:
                points.renorm_(2, 0, _MOST_ON_SPHERE)
            torch.mul(points, scales[number], out=self._product[:, number, : factor.dim])
        k = self._signs / scales**2
        return self._product.detach().requires_grad_(), k.requires_grad_(self._learns_scales)

    @torch.no_grad()
    def backward(self, loss: Tensor, x: Tensor, k: Tensor) -> None:
        """Gives the parameters their gradients, from a loss of what `product` returned."""
        d_x, *d_k = torch.autograd.grad(loss, (x, k) if self._learns_scales else x)
        if d_k:
            # The order of torch's long sums depends on the number of threads, and numpy's does not.
            by_points = (d_x * x).sum(2).cpu().numpy().sum(0)
            self._log_scales.grad = k.new_tensor(by_points) - 2 * k * d_k[0]
        for number, points in enumerate(self._points):  # Adam makes up for the missing scale
            points.grad = d_x[:, number, : points.shape[1]].contiguous()


def side_by_side(factors: list[Tensor]) -> Tensor:
    """`[N, F, d]` from each factor's `[N, d]`, with the narrower ones padded."""
    if len(factors) == 1:
        return factors[0][:, None]
    width = max(x.shape[1] for x in factors)
    return torch.stack([torch.nn.functional.pad(x, (0, width - x.shape[1])) for x in factors], 1)
