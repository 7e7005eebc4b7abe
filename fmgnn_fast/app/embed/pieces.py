"""A graph as pieces that are each embedded around the origin, and then moved into place.

A piece is a component, or a knot of `knots.py`. Each is trained in a unit of its own. The moves are
isometries, and keep the distances inside a piece.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.coordinates import NORM_AT_HALF_RADIUS, Tangents
from fmgnn_fast.app.embed.draws import to_tensor
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.spacing import Spacing

_MOST_RADIUS = {-1: 12.0, 0: math.inf, 1: math.pi / 2}  # of a piece, in a factor's scale


@dataclass
class Assembly:
    """How the trained rows make up the graph's nodes. Lengths are in the unit of the training."""

    units: np.ndarray  # [rows]: the unit of length of each row's piece
    radius: float  # the room that is needed, whatever curvatures the largest piece asks for
    levels: list[np.ndarray]  # those of `cut_out_knots`, as rows
    rows: np.ndarray  # [N]: the row of each of the graph's nodes
    components: np.ndarray  # [N]: each node's component, where 0 is the largest
    edge_lengths: np.ndarray


class Pieces(Tangents):
    """Points whose curvatures are kept low enough for every piece to fit, and to be set apart."""

    def __init__(
        self, assembly: Assembly, space: Space, tangents: list[Tensor], scales: list[float]
    ) -> None:
        super().__init__(space, tangents, scales)
        device, edges = self._signs.device, assembly.edge_lengths
        self._units = to_tensor(assembly.units, device)
        self._levels = [to_tensor(level, device) for level in assembly.levels]
        self._rows = to_tensor(assembly.rows, device)
        self._components = to_tensor(assembly.components, device)
        self._factor = space.roomiest
        self._least_scale = assembly.radius / _MOST_RADIUS[space[self._factor].sign]
        self._least_radius = float(np.median(edges)) / 2  # which even an isolated node is given
        count, span = int(assembly.components.max()) + 1, float(edges.max() / edges.min())
        self._spacing = Spacing(space[self._factor], count, span) if count > 1 else None

    def product(self) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            log_scale = self._log_scales[self._factor]
            log_scale.clamp_(min=math.log(self._least_scale) if self._least_scale else -math.inf)
            if self._spacing:
                log_scale.clamp_(min=self._spacing.least_scale(*self._radii()).log())
        return super().product()

    @torch.no_grad()
    def final(self) -> tuple[Tensor, Tensor]:
        x, k = self.product()
        for members, stand_ins in self._levels:
            x[members] = moved(x[members], x[stand_ins], k[:, None])
        x = x[self._rows]
        if self._spacing:
            factor = self._factor
            scale, own = self._log_scales[factor].exp(), x[:, factor]
            tangents = self._spacing.tangents(*self._radii(), scale)
            tangents = torch.nn.functional.pad(tangents, (0, own.shape[1] - tangents.shape[1]))
            centers = points_at(tangents, scale, int(self._signs[factor]))
            x[:, factor] = moved(own, centers[self._components], k[factor])
        return x, k

    def _in_units(self, tangents: Tensor, rows: Tensor | slice) -> Tensor:
        return tangents * self._units[rows][:, None]

    def _radii(self) -> tuple[Tensor, Tensor]:
        """Bounds the distance from the origin: for all nodes, and for those of later components."""
        lengths = torch.stack([tangents.norm(dim=1) for tangents in self._tangents], 1)
        radii = 2 * lengths.norm(dim=1) * self._units
        for members, stand_ins in self._levels:
            radii.index_copy_(0, members, radii[members] + radii[stand_ins])
        radii = radii[self._rows].clamp_(min=self._least_radius)
        return radii.max(), (radii * (self._components > 0)).max()


# `ops.expmap0` and `ops.mobius_add` keep a ball's points within 12.2 scales. These go farther.


def points_at(tangents: Tensor, scale: Tensor, sign: int) -> Tensor:
    """The points whose distances from the origin are the lengths of these vectors."""
    half = tangents.norm(dim=1, keepdim=True) / (2 * scale)
    return tangents / 2 * (NORM_AT_HALF_RADIUS[sign](half) / half).where(half > 0, 1)


def moved(x: Tensor, center: Tensor, k: Tensor | float) -> Tensor:
    """`center ⊕ x`, as `center` plus a correction, which keeps its digits near the boundary."""

    def product(a: Tensor, b: Tensor) -> Tensor:
        return k * (a * b).sum(-1, keepdim=True)

    xx, cc, both = product(x, x), product(center, center), x + center
    # The two forms are equal, and each is free of cancellation where it is used.
    in_a_ball = (1 + xx) * (1 + cc) - product(both, both)
    denominator = in_a_ball.where(cc < 0, 1 - 2 * product(x, center) + xx * cc)
    return center + (1 + cc) / denominator * (x - xx * center)
