"""How an embedding's points are held while they, and the curvatures, are learned.

A factor's curvature is its sign over the square of a *scale*, whose logarithm is the parameter.
"""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.embedding.space import Space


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


def side_by_side(factors: list[Tensor]) -> Tensor:
    """`[N, F, d]` from each factor's `[N, d]`, with the narrower ones padded."""
    if len(factors) == 1:
        return factors[0][:, None]
    width = max(x.shape[1] for x in factors)
    return torch.stack([torch.nn.functional.pad(x, (0, width - x.shape[1])) for x in factors], 1)
