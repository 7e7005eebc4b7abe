"""H2H-GCN (Dai et al. 2021), which never leaves hyperbolic space. docs/rivals.md has the formulas.

Its authors write a point on the hyperboloid. Here it is the same point in the ball, where the
activation acts and our distances are taken.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.rivals.layers import BALL, CentroidHead, FlatConv, Step
from fmgnn_fast.app.train.settings import Settings

_MOST_KLEIN_SQUARE = 0.9  # in a Lorentz factor


class H2HGCN(torch.nn.Module):
    def __init__(self, settings: Settings, width: int, classes: int | None, drop: Dropout) -> None:
        super().__init__()
        self.layers, self.dropout = settings.layers, drop
        self.input = FlatConv(width, settings.hidden, hops=0, bias=True)
        self.conv = _MidpointConv(settings.hidden)  # all layers share it
        self.head = _Head(settings, classes) if classes else None

    def steps(self) -> tuple[list[Step], list[Step]]:
        """The steps from the inputs to the embeddings, and those from there to the logits."""
        layer: list[Step] = [self.conv.transform, self.conv, _activated_midpoint]
        body = [self.dropout, self._enter, *layer * self.layers, self._leave]
        return body, [] if self.head is None else [self.head]

    def _enter(self, x: Tensor) -> Tensor:
        return _near_origin(F.selu(self.input.add_offset(self.input.transform(x))))

    def _leave(self, points: Tensor) -> Tensor:
        # The decoder of links halves its vectors, and must arrive at these very points.
        return ops.logmap0(points, BALL) * (2 if self.head is None else 1)


class _MidpointConv(FlatConv):
    """Rotates the points, and sums the numerator and denominator of their Einstein midpoint."""

    first_rotation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width, width, hops=1, bias=False)
        del self.lin  # the rotation takes its place
        self.register_buffer("first_rotation", torch.nn.init.orthogonal_(torch.empty(width, width)))
        self.turn = torch.nn.Parameter(torch.zeros(width, width))

    @property
    def rotation(self) -> Tensor:
        """Cayley's transform of a skew matrix is orthogonal, whatever the optimiser does to it."""
        skew = self.turn - self.turn.T
        identity = torch.eye(len(skew), dtype=skew.dtype, device=skew.device)
        # I + skew is never singular, and `solve` would wait for a GPU to check that.
        turned = (identity - skew) @ self.first_rotation
        return torch.linalg.solve_ex(identity + skew, turned).result

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        """`[γ q, γ]`, for the Klein coordinates q of the rotated points and their factors γ."""
        klein = self.product(x, self.rotation) * (2 / (1 + x.square().sum(1, keepdim=True)))
        factor = _lorentz_factor(klein)
        return torch.cat([factor * klein, factor], 1)


class _Head(CentroidHead):
    def _centroid_points(self) -> Tensor:
        return _near_origin(self.centroids)


def _near_origin(v: Tensor) -> Tensor:
    """The point at the distance `min(‖v‖, 1)` from the origin, in the direction of v."""
    return ops.expmap0(v / (2 * v.norm(dim=1, keepdim=True).clamp_min(1)), BALL)


def _lorentz_factor(klein: Tensor) -> Tensor:
    return (1 - klein.square().sum(1, keepdim=True).clamp_max(_MOST_KLEIN_SQUARE)).rsqrt()


def _activated_midpoint(sums: Tensor) -> Tensor:
    klein = sums[:, :-1] / sums[:, -1:]
    factor = _lorentz_factor(klein)
    # SELU lengthens a vector by up to 1.76, which can carry it out of the ball.
    return ops.project(F.selu(klein * (factor / (factor + 1))), BALL)
