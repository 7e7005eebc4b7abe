"""Where new components go, among points that cannot make way for them."""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.app.embed.pieces import points_at
from fmgnn_fast.app.embed.space import Space

_TRIES, _PROBES = 16, 4  # directions at each radius, and the centres that are checked in each
_GROWTH, _RUNGS = 1.25, 24  # of the ladder of radii
_APART = 6.0  # between two centres, in radii. 4 would do, but a component may grow later
_FAN = math.pi / 3  # the angle in which the centres lie
# So many scales from the origin, float64 still holds a ball's points, and a sphere ends.
_REACH = {-1: 28.0, 0: math.inf, 1: 0.95 * math.pi}
_ROWS_AT_ONCE = 2**16

_log = logging.getLogger("fmgnn_fast")


def find_room(
    x: Tensor,
    k: Tensor,
    space: Space,
    clearances: Tensor,
    count: int,
    radius: float,
    random: np.random.Generator,
) -> Tensor:
    """Returns centres `[count, F, d]` for components that reach as far as `radius` from them.

    A component is to lie farther than `clearances [N]` from the points `x [N, F, d]`, and farther
    than its own width from those and from the other new ones. The centres lie on an arc around the
    origin of the roomiest factor, in a random direction, at the least radius that allows that.
    """
    sign, dim = space[factor := space.roomiest]
    scale = float(k[factor].abs()) ** -0.5 if sign else 1.0
    needed = clearances.clamp(min=2 * radius) + radius
    farthest = max(_REACH[sign] * scale - radius * (sign < 0), _REACH[sign] * scale / 2)
    if not sign:  # here they surely fit
        farthest = (
            float((needed + 2 * x[:, factor].norm(dim=1)).max()) + 2 * _APART * radius * count
        )
    probes = np.unique(np.append(np.linspace(0, count - 1, _PROBES).astype(int), min(1, count - 1)))

    def centers(places: np.ndarray, distance: float, axes: np.ndarray) -> Tensor:
        angles = places[:, None] * _FAN / count
        tangents = distance * (np.cos(angles) * axes[0] + np.sin(angles) * axes[-1])
        if dim == 1:  # a line has no arcs
            along = (distance + 1.01 * _APART * radius * places[:, None]).clip(
                max=_REACH[sign] * scale
            )
            tangents = along * axes[0]
        points = x.new_zeros(len(places), *x.shape[1:])
        points[:, factor, :dim] = points_at(torch.tensor(tangents), x.new_tensor(scale), sign)
        return points

    best = -math.inf, 0.0, np.zeros(0)
    for distance in farthest / _GROWTH ** np.arange(_RUNGS)[::-1]:
        planes = random.standard_normal((_TRIES, dim, 2))
        planes = np.linalg.qr(planes)[0].transpose(0, 2, 1) * np.sign(planes[:, :1, :1])
        tried = torch.stack([centers(probes, distance, axes) for axes in planes])
        shares = [  # of the room that is needed
            (ops.product_cdist(tried.flatten(0, 1), some, k) / needs).view(_TRIES, -1).amin(1)
            for some, needs in zip(x.split(_ROWS_AT_ONCE), needed.split(_ROWS_AT_ONCE), strict=True)
        ]
        share, place = torch.stack(shares).amin(0).max(0)
        if count > 1:
            share = share.minimum(
                ops.product_cdist(tried[0], tried[0], k)[0, 1] / (_APART * radius)
            )
        if share > best[0]:
            best = float(share), distance, planes[int(place)]
        if share >= 1:
            break
    else:
        _log.warning(
            f"Warning: {space} has too little room left to set {count:,} new components fully "
            "apart. If their nodes must be nearest to one another, embed the graph without start."
        )
    return centers(np.arange(count), *best[1:])
