"""The Fréchet mean, by Newton's method with the whole Hessian. Conventions as in `formulas`."""

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.backends.reference.formulas import (
    artan_ratio,
    conformal_denom,
    denominator,
    exp,
    mobius_add,
    square,
    tan_ratio,
)
from fmgnn_fast.backends.reference.precision import like, wide

_MOST_STEPS = 24  # a point by the boundary of float64 lies 17 damped steps from the origin
# From the solution, n steps that are differentiated give the derivatives below the order 2ⁿ.
_DIFFERENTIATED_STEPS = 3


def frechet_mean(x: Tensor, weights: Tensor | None, k: Tensor, result: Tensor | None) -> Tensor:
    points = wide(x)
    shares = torch.ones_like(points[..., :1]) if weights is None else wide(weights)[..., None]
    shares = shares.where(shares >= 0, torch.nan)
    total = shares.sum(1, keepdim=True)
    shares = shares / total.masked_fill(total == 0, torch.inf)
    k = k.where(k.isfinite() & (k <= 0), torch.nan)

    mean = points.new_zeros(x.shape[0], 1, x.shape[2])
    for _ in range(_MOST_STEPS):
        before, mean = mean, _newton_step(mean, points.detach(), shares.detach(), k.detach())
        moved = (mean - before).abs() > 1e-6 * conformal_denom(mean, k.detach())
        if _checks.is_readable(moved) and not moved.any():
            break
    for _ in range(_DIFFERENTIATED_STEPS):
        mean = _newton_step(mean, points, shares, k)
    return like(x, mean.squeeze(1))


def _newton_step(mean: Tensor, x: Tensor, shares: Tensor, k: Tensor) -> Tensor:
    """A step on `½ Σ share d(mean, x)²`, taken where an isometry has moved the mean to the origin.

    A point whose logarithm is u has the Hessian 1 along u, and `|u|/tan_k|u|` across it.
    """
    logs = _logarithms(mean, x, k)
    z = k * square(logs)
    across, small = 1 / tan_ratio(z), z.abs() < 1e-3
    series = 1 / 3 + z * (1 / 45 + z * (2 / 945 + z / 4725))
    along = shares * k * torch.where(small, series, (1 - across) / z.masked_fill(small, 1))
    diagonal = 1 + (shares * (across - 1)).sum(1, keepdim=True)
    step = _solve(diagonal, logs, along * logs, (shares * logs).sum(1, keepdim=True))
    # Over a distance t the Hessian grows by e^(2√-k t) at most, so this step always descends.
    growth = (-4 * k * square(step)).clamp_min(1e-12).sqrt()
    step = step * torch.where(growth > 1e-5, growth.asinh() / growth, 1)
    return mobius_add(mean, exp(step / 2, k), k)


def _logarithms(mean: Tensor, x: Tensor, k: Tensor) -> Tensor:
    """`2 log_k((-mean) ⊕ x)`, whose length is the distance."""
    difference_square = square(x - mean)
    below = denominator(-mean, x, k, difference_square)
    moved_denom = conformal_denom(mean, k) * conformal_denom(x, k) / below
    return 2 * artan_ratio(k * difference_square / below, moved_denom) * mobius_add(-mean, x, k)


def _solve(diagonal: Tensor, u: Tensor, v: Tensor, right: Tensor) -> Tensor:
    """`right (diagonal I + uᵀv)⁻¹`. With fewer points than coordinates, by Woodbury's identity."""

    def divided(row: Tensor, matrix: Tensor) -> Tensor:
        identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
        return row @ torch.linalg.inv_ex(diagonal * identity + matrix).inverse

    if u.shape[1] >= u.shape[2]:
        return divided(right, u.mT @ v)
    return (right - divided(right @ u.mT, v @ u.mT) @ v) / diagonal
