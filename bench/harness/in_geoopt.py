"""The ops as a user of geoopt would write them. Flat space skips the maps, as in the baseline."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import geoopt
import torch
from torch import Tensor


@functools.cache
def _manifold(k: float, device: torch.device, dtype: torch.dtype) -> Any:
    return geoopt.Stereographic(k).to(device, dtype)


def _on(x: Tensor, k: float) -> Any:
    return _manifold(k, x.device, x.dtype)


def expmap0(v: Tensor, k: float) -> Tensor:
    return _on(v, k).expmap0(v)


def logmap0(x: Tensor, k: float) -> Tensor:
    return _on(x, k).logmap0(x) if k else x


def project(x: Tensor, k: float) -> Tensor:
    return _on(x, k).projx(x)


def mobius_add(x: Tensor, y: Tensor, k: float) -> Tensor:
    return _on(x, k).mobius_add(x, y)


def dist(x: Tensor, y: Tensor, k: float) -> Tensor:
    return _on(x, k).dist(x, y)


def cdist(x: Tensor, y: Tensor, k: float) -> Tensor:
    return dist(x[:, None], y[None], k)


def pair_sqdist(x: Tensor, pairs: Tensor, k: float) -> Tensor:
    return _on(x, k).dist2(x[pairs[0]], x[pairs[1]])


def _shorten(x: Tensor, length: float, k: float) -> Tensor:
    length /= math.sqrt(abs(k))
    return x * (length / x.norm(dim=-1, keepdim=True).clamp_min(length))


def _lift(v: Tensor, k: float) -> Tensor:
    return _on(v, k).expmap0(_shorten(v, 2 if k < 0 else 1, k), project=False) if k else v


def _move(x: Tensor, v: Tensor, k: float) -> Tensor:
    if k == 0:
        return x + v
    step, cap = (1, math.tanh(2.1)) if k < 0 else (0.4, math.tan(1.1))
    manifold = _on(x, k)
    y = manifold.expmap0(_shorten(v, step, k), project=False)
    return _shorten(manifold.mobius_add(x, y, project=False), cap, k)


def fuse_tangent(v: Tensor, lam: Tensor, k: Sequence[float], bias: Tensor) -> Tensor:
    points = [_move(_lift(t, km), bias, km) for t, km in zip(v.unbind(1), k, strict=True)]
    tangents = list(map(logmap0, points, k))
    for m, km in enumerate(k):
        for n in filter(m.__ne__, range(len(k))):
            points[m] = _move(points[m], lam[n, m] * tangents[n], km)
    return torch.stack(list(map(logmap0, points, k)), 1)
