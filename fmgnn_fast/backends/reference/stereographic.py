"""The methods of `fmgnn_fast.geoopt.Stereographic`. Conventions as in `formulas`."""

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.formulas import (
    conformal_denom,
    dot,
    exp,
    log,
    mobius_add,
    square,
)


def expmap(x: Tensor, u: Tensor, k: Tensor) -> Tensor:
    return mobius_add(x, exp(u / conformal_denom(x, k), k), k)


def logmap(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    w = mobius_add(-x, y, k)
    w_denom = (
        conformal_denom(x, k)
        * conformal_denom(y, k)
        / formulas.denominator(-x, y, k, square(y - x))
    )
    return conformal_denom(x, k) * formulas.artan_ratio(k * square(w), w_denom) * w


def logmap_factors(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """The factors of x and y in `logmap`: the tangent part of y, stretched by `d/sin_k(d)`."""
    stretch = 1 / (formulas.sin_ratio(k * formulas.sqdist(x, y, k)) * conformal_denom(y, k))
    of_y = stretch * conformal_denom(x, k)
    return torch.cat([stretch * k * square(x - y) - of_y, of_y], -1)


def transp(x: Tensor, y: Tensor, v: Tensor, k: Tensor) -> Tensor:
    return _gyration(y, -x, v, k) * conformal_denom(y, k) / conformal_denom(x, k)


def transp0(y: Tensor, v: Tensor, k: Tensor) -> Tensor:
    return v * conformal_denom(y, k)


def egrad2rgrad(x: Tensor, u: Tensor, k: Tensor) -> Tensor:
    return u * (conformal_denom(x, k) / 2).square()


def inner(x: Tensor, u: Tensor, v: Tensor, k: Tensor) -> Tensor:
    return (2 / conformal_denom(x, k)).square() * dot(u, v)


def retr(x: Tensor, u: Tensor, k: Tensor) -> Tensor:
    return x + u


def mobius_scalar_mul(x: Tensor, k: Tensor, r: Tensor) -> Tensor:
    return exp(r * log(x, k), k)


def _gyration(a: Tensor, b: Tensor, v: Tensor, k: Tensor) -> Tensor:
    """`gyr[a, b] v` in the closed form of Ungar, "A Gyrovector Space Approach" (2009)."""
    av, bv = k * dot(a, v), k * dot(b, v)
    of_a = 2 * k * dot(a, b) * bv - k * square(b) * av - bv
    of_b = av - k * square(a) * bv
    return v + 2 * (of_a * a + of_b * b) / formulas.denominator(a, b, k, square(a + b))
