"""Where a graph's components go, so that every node lies nearer to its own than to any other.

They are set apart in one factor. The first component has the radius `first`, and no other has more
than `rest`. Both are distances from the origin in the whole space, and `first >= rest`.
"""

import math

import torch
from torch import Tensor

from fmgnn_fast.app.embed.space import Factor

_GAP = 2.4  # between two components, in radii of the larger one. Its diameter is at most 2
_FAN = math.pi / 3  # the angle in which the others lie, opposite the first
# So many scales from a ball's origin, float64 still tells points 1e-4 of a scale apart.
_REACH, _LEAST_ROOM = 26.0, 4.0


class Spacing:
    """Sets components apart: along a line on a sphere or in one dimension, and else on an arc.

    `span` is the longest edge over the shortest. The more it is, the less far out points may lie.
    """

    def __init__(self, factor: Factor, components: int, span: float) -> None:
        self._sign, dim = factor
        self._others, self._is_line = components - 1, self._sign > 0 or dim == 1
        self._sine = math.sin(_FAN / max(self._others - 1, 1) / 2)
        self._reach = max(_REACH - math.log(span), _LEAST_ROOM - math.log(self._sine))

    def least_scale(self, first: Tensor, rest: Tensor) -> Tensor:
        """Returns the smallest scale of the factor at which all the components fit."""
        from_first, between = self._distances(first, rest)
        if not self._sign:
            return torch.zeros_like(first)
        if self._is_line:  # on a sphere, the two ends of the line meet
            half = from_first + between * (self._others - 1) / 2
            return half / (math.pi if self._sign > 0 else self._reach)
        # The arc's radius is at most between/2 - scale · log(sine).
        for_the_arc = (between / 2 + rest) / (self._reach + math.log(self._sine))
        return for_the_arc.maximum((from_first + first + rest) / 2 / self._reach)

    def tangents(self, first: Tensor, rest: Tensor, scale: Tensor) -> Tensor:
        """`[components, 1 or 2]`: each centre's direction, times its distance from the origin."""
        from_first, between = self._distances(first, rest)
        steps = torch.arange(self._others, dtype=first.dtype, device=first.device)
        if self._is_line:
            places = torch.cat([torch.zeros_like(first)[None], from_first + between * steps])
            return (places - (places[-1] + rest - first) / 2)[:, None]
        # On a circle, sin_k(chord/2) = sin_k(radius) · sin(angle/2).
        radius = between / 2 / self._sine
        if self._sign:
            radius = scale * ((between / 2 / scale).sinh() / self._sine).asinh()
        radius = radius.maximum((from_first + first - rest) / 2)
        angles = (steps - steps.mean()) * (_FAN / max(self._others - 1, 1))
        behind = torch.stack([(radius - from_first).clamp(max=0), torch.zeros_like(first)])
        return torch.cat([behind[None], radius * torch.stack([angles.cos(), angles.sin()], 1)])

    def _distances(self, first: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the distances from the first centre to any other, and between two others."""
        shortcut = 1 if self._is_line else math.cos(_FAN / 4)
        return ((1 + _GAP) * first + rest) / shortcut, (2 + _GAP) * rest
