"""How an embedding's points are held while they, and the curvatures, are learned.

A factor's curvature is its sign over the square of a *scale*, whose logarithm is the parameter.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.space import Space

# A point's norm from half its distance to the origin, by the curvature's sign and at a scale of 1.
NORM_AT_HALF_RADIUS: dict[int, Callable[..., Tensor]] = {
    -1: torch.tanh,
    0: torch.clone,
    1: torch.tan,
}
_RATE, _RATE_OF_SCALES = 0.008, 0.01  # tuned on the graphs in docs/embed.md, for a mean path of 1


class Coordinates(Protocol):
    groups: list[dict[str, Any]]  # for `RiemannianAdam`, each with one parameter and its full rate

    def product(self) -> tuple[Tensor, Tensor]:
        """Returns points `[N, F, d]`, which the next call may overwrite, and curvatures `[F]`."""

    def final(self) -> tuple[Tensor, Tensor]:
        """Returns the points and curvatures as they are to be scored and kept."""
        return self.product()


class Tangents(Coordinates):
    """Tangent vectors at the origin, under plain Adam.

    A change of curvature then keeps each point's distance from the origin, and a far branch can
    swing round in few steps. That reaches a distortion a tenth below that of Riemannian steps.
    """

    def __init__(self, space: Space, tangents: list[Tensor], scales: list[float]) -> None:
        self._tangents = [tangent.requires_grad_() for tangent in tangents]
        self._signs = tangents[0].new_tensor([factor.sign for factor in space])
        self._log_scales = self._signs.new_tensor(scales).log().requires_grad_()
        self.groups = [{"params": [tangent], "lr": _RATE} for tangent in self._tangents]
        self.groups.append({"params": [self._log_scales], "lr": _RATE_OF_SCALES})

    def product(self) -> tuple[Tensor, Tensor]:
        k = self._signs * (-2 * self._log_scales).exp()
        return _mapped([self._in_units(v, slice(None)) for v in self._tangents], k), k

    def held_still(self, rows: Tensor, k: Tensor) -> Tensor:
        """Returns some of the points, through which a gradient reaches the curvatures alone."""
        return _mapped([self._in_units(v.detach()[rows], rows) for v in self._tangents], k)

    def _in_units(self, tangents: Tensor, rows: Tensor | slice) -> Tensor:
        return tangents


def _mapped(tangents: list[Tensor], k: Tensor) -> Tensor:
    return side_by_side([ops.expmap0(*factor) for factor in zip(tangents, k, strict=True)])


def side_by_side(factors: list[Tensor]) -> Tensor:
    """Stacks each factor's `[N, d]` into `[N, F, d]`, and pads the narrower ones with zeros."""
    if len(factors) == 1:
        return factors[0][:, None]
    width = max(x.shape[1] for x in factors)
    return torch.stack([torch.nn.functional.pad(x, (0, width - x.shape[1])) for x in factors], 1)
