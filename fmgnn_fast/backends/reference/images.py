"""The steps of the layers on images. Conventions as in `formulas`."""

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas, lorentz_space, stereographic
from fmgnn_fast.backends.reference.precision import finite_or_nan, wide


def poincare_relu(x: Tensor, k: Tensor) -> Tensor:
    return formulas.exp(formulas.log(x, k).relu(), k)


def poincare_deviation(x: Tensor, mean: Tensor, k: Tensor) -> Tensor:
    return formulas.sqdist(mean, x, k)


def lorentz_deviation(x: Tensor, mean: Tensor, k: Tensor) -> Tensor:
    return lorentz_space.dist(mean, x, k)


def poincare_recenter(x: Tensor, mean: Tensor, center: Tensor, k: Tensor, scale: Tensor) -> Tensor:
    tangent = stereographic.transp(mean, center, stereographic.logmap(mean, x, k), k)
    return stereographic.expmap(center, scale * tangent, k)


def lorentz_recenter(x: Tensor, mean: Tensor, center: Tensor, k: Tensor, scale: Tensor) -> Tensor:
    tangent = lorentz_space.logmap0(lorentz_space.translate(-mean, x, k), k)
    return lorentz_space.translate(center, lorentz_space.expmap0(scale * tangent, k), k)


def point_sums(x: Tensor, k: Tensor, manifold: str) -> Tensor:
    space, k = wide(x), finite_or_nan(k)
    if manifold == "lorentz":
        time = formulas.root((1 - k * formulas.square(space)).clamp_min(0))
    else:
        factor = 2 / formulas.conformal_denom(space, k)
        time, space = factor - 1, factor * space
    return torch.cat([torch.ones_like(time), time, space], -1).sum(1)
