"""The formulas of docs/formulas.md, in the dtype of their arguments.

Vectors lie along the last axis. Scalars, `k` among them, keep that axis with size 1.
Functions of `√k ‖v‖` are written in `z = k‖v‖²`, in which they are smooth through 0.
A branch that `where` drops is given harmless input, since its NaN would reach the gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Limit(NamedTuple):
    """A bound on `√|k| ‖v‖`."""

    ball: float
    sphere: float


REACH = Limit(ball=2.0, sphere=1.0)
STEP = Limit(ball=1.0, sphere=0.4)
CAP = Limit(ball=math.tanh(REACH.ball + 0.1), sphere=math.tan(REACH.sphere + 0.1))

# Below this |z| the series are exact in float64; above it the closed forms' slopes keep 5 digits
# even in float32.
_SERIES_RANGE = 1 / 32
_ARTAN_SERIES = tuple((-1) ** n / (2 * n + 1) for n in range(10))
_TAN_SERIES = (
    1.0,
    1 / 3,
    2 / 15,
    17 / 315,
    62 / 2835,
    1382 / 155925,
    21844 / 6081075,
    929569 / 638512875,
)
_SIN_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))


def exp(v: Tensor, k: Tensor) -> Tensor:
    return tan_ratio(k * square(v)) * v


def log(x: Tensor, k: Tensor) -> Tensor:
    return artan_ratio(k * square(x), conformal_denom(x, k)) * x


def project(x: Tensor, k: Tensor, stored_as: torch.dtype) -> Tensor:
    epsilon = 1e-5 if stored_as == torch.float64 else 4e-3
    return shorten(x, k, Limit(ball=1 - epsilon, sphere=math.inf))


def mobius_add(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    total, x_denom = x + y, conformal_denom(x, k)
    total_square, y_square = square(total), square(y)
    numerator = (1 - 2 * k * dot(x, y) - k * y_square) * x + x_denom * y
    # The same, regrouped for y near -x, where the two terms above cancel.
    regrouped = x_denom * total - k * total_square * x
    numerator = torch.where(total_square < y_square, regrouped, numerator)
    return numerator / denominator(x, y, k, total_square)


def dist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    return root(sqdist(x, y, k))


def root(x: Tensor) -> Tensor:
    """The square root, with slope 0 at 0."""
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def sqdist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    """`(2 artan_k ‖w‖)²` for `w = (-x) ⊕ y`. It takes no root, so it is smooth at `x = y`."""
    difference_square = square(y - x)
    if k is None:
        return difference_square
    below = denominator(-x, y, k, difference_square)
    w_square = difference_square / below
    w_denom = conformal_denom(x, k) * conformal_denom(y, k) / below
    return 4 * w_square * artan_ratio(k * w_square, w_denom).square()


def shorten(v: Tensor, k: Tensor, limit: Limit) -> Tensor:
    z = k * square(v)
    excess_square = torch.where(z < 0, -z / limit.ball**2, z / limit.sphere**2)
    return v / excess_square.clamp_min(1).sqrt()


def lift(v: Tensor, k: Tensor) -> Tensor:
    return exp(shorten(v, k, REACH), k)


def cap(x: Tensor, k: Tensor) -> Tensor:
    return shorten(x, k, CAP)


def move(x: Tensor, v: Tensor, k: Tensor) -> Tensor:
    return cap(mobius_add(x, exp(shorten(v, k, STEP), k), k), k)


def exchange(h: Tensor, lam: Tensor, k: Tensor) -> Tensor:
    """Fuses the points h: from `f_m = h_m`, each other manifold n moves f in rising order.

    The move is `f_m = move_m(f_m, lam[n, m] log_n(h_n))`.

    `h` is `[N, M, d]` and `k` is `[M, 1]`: all manifolds m take their turn together.
    """
    if len(k) == 1:
        return h + lam[:0].sum()  # lam's gradient is zero, not missing
    tangents, m = log(h, k), torch.arange(len(k), device=h.device)
    f = h
    for turn in range(len(k) - 1):
        n = turn + (turn >= m)
        f = move(f, lam[n, m, None] * tangents.index_select(1, n), k)
    return f


def fuse(x: Tensor, lam: Tensor, k: Tensor) -> Tensor:
    return exchange(cap(x, k), lam, k)


def fuse_tangent(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    h = lift(v, k) if bias is None else move(lift(v, k), bias, k)
    return log(exchange(h, lam, k), k)


def coreset_readout(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    k = k[:, None]  # [M, 1, 1], for points [N, M, K, d]
    distances = dist(lift(v[:, :, None], k), lift(coreset, k), k).squeeze(-1)
    if attention == "mean":
        return distances.mean(1)
    if attention == "centered":
        distances = distances - distances.mean(-1, keepdim=True)
    scores = distances @ distances.mT / math.sqrt(len(coreset))
    return (scores.softmax(-1) @ distances).mean(1)


def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def square(x: Tensor) -> Tensor:
    return dot(x, x)


def conformal_denom(x: Tensor, k: Tensor) -> Tensor:
    """`1 + k‖x‖²`. The floor is below every positive value that this sum can round to."""
    return (1 + k * square(x)).clamp_min(torch.finfo(x.dtype).eps / 4)


def denominator(x: Tensor, y: Tensor, k: Tensor, total_square: Tensor) -> Tensor:
    """`1 - 2k⟨x,y⟩ + k²‖x‖²‖y‖²`, as a sum of positive terms for either sign of `k`."""
    x_denom, y_denom = conformal_denom(x, k), conformal_denom(y, k)
    in_ball = x_denom * y_denom - k * total_square
    # Half the chord from y to the antipode of -x, on the unit sphere that the coordinates chart.
    height = 1 / x_denom - k * square(y) / y_denom
    chord_square = k * square(x / x_denom - y / y_denom) + height.square()
    on_sphere = x_denom * y_denom * chord_square.clamp_min(torch.finfo(x.dtype).eps ** 2)
    return torch.where(k > 0, on_sphere, in_ball)


def tan_ratio(z: Tensor) -> Tensor:
    """`tan_k(r) / r` at `z = k r²`."""
    small, root = _split(z)
    closed = torch.where(z > 0, root.tan(), root.tanh()) / root
    return torch.where(small, _series(z.where(small, 0), _TAN_SERIES), closed)


def sin_ratio(z: Tensor) -> Tensor:
    """`sin_k(r) / r` at `z = k r²`."""
    small, root = _split(z)
    closed = torch.where(z > 0, root.sin(), root.clamp_max(300).sinh()) / root
    return torch.where(small, _series(z.where(small, 0), _SIN_SERIES), closed)


def artan_ratio(z: Tensor, conformal_denom: Tensor) -> Tensor:
    """`artan_k(r) / r` at `z = k r²`. Near the boundary z cannot give `conformal_denom = 1 + z`."""
    small, root = _split(z)
    closed = torch.where(z > 0, root.atan(), root.log1p() - conformal_denom.log() / 2) / root
    return torch.where(small, _series(z.where(small, 0), _ARTAN_SERIES), closed)


def _split(z: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a mask of where the series serves, and `√|z|` for the closed form elsewhere."""
    size = z.abs()
    small = size < _SERIES_RANGE
    return small, size.masked_fill(small, 1).sqrt()


def _series(z: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = coefficients[-1] * z
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * z
    return total + coefficients[0]
