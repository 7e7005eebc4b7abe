"""The ops of `fmgnn_fast.lorentz`: curvature k < 0, and points by their space coordinates."""

import math

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import lorentz
from fmgnn_fast.backends.reference.formulas import conformal_denom, dot, root, square


def expmap0(v: Tensor, k: Tensor) -> Tensor:
    return lorentz.boost(-k * square(v))[1] * v


def logmap0(x: Tensor, k: Tensor) -> Tensor:
    return lorentz.arc_ratio(-k * rise(x, k)) * x


def rise(x: Tensor, k: Tensor) -> Tensor:
    return dot(x, to_ball(x, k))


def to_ball(x: Tensor, k: Tensor) -> Tensor:
    return x / (1 + cosh_of(x, k))


def from_ball(x: Tensor, k: Tensor) -> Tensor:
    return 2 * x / conformal_denom(x, k)


def dist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    apart = _rise_between(x, y, k)
    return lorentz.arc_ratio(-k * apart) * root(apart * (2 - k * apart))


def sqdist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """It takes no root, so its second derivative is right at equal points too."""
    apart = _rise_between(x, y, k)
    return lorentz.arc_ratio(-k * apart).square() * apart * (2 - k * apart)


def exterior_angle(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    xx, step = square(x), y - x
    close = square(step) < square(y)
    shorter = step.where(close, y)  # both have the same part across x
    aside = shorter - dot(shorter, x) / xx.masked_fill(xx == 0, 1) * x
    is_rounding = square(aside) < (16 * torch.finfo(x.dtype).eps) ** 2 * square(shorter)
    across = root(square(aside).masked_fill(is_rounding | (xx == 0), 0))
    climb = _climb(x, y, k).where(close, cosh_of(y, k))
    along = dot(_over_root(x, xx), cosh_of(x, k) * shorter - climb * x)
    return torch.atan2(across, along.masked_fill((across == 0) & (along == 0), 1))


def half_aperture(x: Tensor, k: Tensor, min_radius: Tensor) -> Tensor:
    excess = -k * square(x) - 4 * min_radius.square()
    is_flat = excess <= 0
    angle = torch.atan2(2 * min_radius, excess.masked_fill(is_flat, 1).sqrt())
    return angle.masked_fill(is_flat, math.pi / 2)


def residual(x: Tensor, y: Tensor, k: Tensor, weight: Tensor) -> Tensor:
    length2 = (1 + weight).square() - 2 * weight * k * _rise_between(x, y, k)
    return _over_root(x + weight * y, length2.abs())


def translate(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return y + (cosh_of(y, k) - k * dot(to_ball(x, k), y)) * x


def normalize(sums: Tensor, k: Tensor, r: Tensor) -> Tensor:
    time2, space = sums[..., :1].square(), sums[..., 1:]
    length2 = (time2 + k * square(space)).abs()
    return torch.nn.functional.pad(_over_root(space, length2.maximum(r * time2)), (1, 0))


def contrastive_loss(x: Tensor, y: Tensor, rows: Tensor, k: Tensor, scale: Tensor) -> Tensor:
    """The cross-entropy of finding, for these rows of x, their own rows among all of y."""
    distances = dist(x[rows, None], y, k).squeeze(-1)
    return (scale * (distances.gather(1, rows[:, None]) - distances)).logsumexp(1)


def cosh_of(x: Tensor, k: Tensor) -> Tensor:
    """The cosh of a point's distance from the origin, measured in radii."""
    return (1 - k * square(x)).sqrt()


def _climb(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """`cosh(y) - cosh(x)`, with all its digits for close points."""
    return -k * dot(y - x, x + y) / (cosh_of(x, k) + cosh_of(y, k))


def _rise_between(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """`(cosh(√-k distance) - 1)/-k`, through the ball, where nothing cancels after the squaring."""
    return square(_step_in_ball(x, y, k)) * (1 + cosh_of(x, k)) * (1 + cosh_of(y, k)) / 2


def _step_in_ball(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """`to_ball(y) - to_ball(x)`, from `y - x` if the points are close."""
    u, step = to_ball(x, k), y - x
    close, climb = 4 * square(step) < square(x), _climb(x, y, k)
    return torch.where(close, (step - climb * u) / (1 + cosh_of(y, k)), to_ball(y, k) - u)


def _over_root(x: Tensor, length2: Tensor) -> Tensor:
    zero = length2 == 0
    return x * length2.masked_fill(zero, 1).rsqrt().masked_fill(zero, 0)
