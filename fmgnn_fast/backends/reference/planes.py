"""Hyperplane logits, and the Poincaré linear layer's point. Conventions as in `formulas`."""

import torch
from torch import Tensor

from fmgnn_fast.backends.reference.formulas import (
    artan_ratio,
    conformal_denom,
    dot,
    project,
    root,
    sin_ratio,
    square,
    tan_ratio,
)
from fmgnn_fast.backends.reference.precision import finite_or_nan, like, wide

_LONGEST_LOGIT = 40.0  # in radii


def plane_logits(
    x: Tensor, products: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str
) -> Tensor:
    return like(x, _wide_logits(x, products, sizes, offsets, k, form))


def plane_point(
    x: Tensor, products: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str
) -> Tensor:
    return point_like(x, _wide_logits(x, products, sizes, offsets, k, form), k)


def point_like(first: Tensor, logits: Tensor, k: Tensor) -> Tensor:
    k = finite_or_nan(k).clamp_max(0)
    return like(first, project(_point(wide(logits), k), k, first.dtype))


def _wide_logits(
    x: Tensor, products: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str
) -> Tensor:
    stored_as, x, products, k = x.dtype, wide(x), wide(products), finite_or_nan(k)
    if form == "tangent":
        free = tan_ratio(k * square(x))
        point = project(free * x, k, stored_as)
        is_cut = square(point) < square(free * x)
        ratio = torch.where(is_cut, dot(point, x) / square(x).where(is_cut, 1), free)
        x, products, form = point, ratio * products, "hnn"
    return _logits(x, products, wide(sizes), wide(offsets), k, form)


def _logits(
    x: Tensor, products: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str
) -> Tensor:
    if form == "lorentz":
        along, time = products, root((1 - k * square(x)).clamp_min(0))
    else:
        factor = 2 / conformal_denom(x, k)
        along, time = factor * products, factor - 1
    if form == "ganea":
        return sizes * _arsin(along - time * offsets, k)
    unit, norms = 2 if form == "hnn" else 1, sizes.clamp_min(1e-30).sqrt()
    cosine = 1 - 2 * k * _sin(unit * offsets / 2, k).square()
    return unit * norms * _arsin(cosine * along / norms - time * _sin(unit * offsets, k), k)


def _point(v: Tensor, k: Tensor) -> Tensor:
    """The point of a Poincaré linear layer, from its logits.

    A very long logit puts the point on the rim, so all logits of its row may be shortened by one
    amount.
    """
    longest = _LONGEST_LOGIT * k.abs().rsqrt().detach()
    top = v.abs().amax(-1, keepdim=True).detach()
    shrunk = v.sign() * (v.abs() - top + longest.where(top > longest, top)).clamp_min(0)
    w = _sin(torch.where(top > longest, shrunk, v), k)
    return w / (1 + (1 - k * square(w)).sqrt())


def _sin(r: Tensor, k: Tensor) -> Tensor:
    return r * sin_ratio(k * r.square())


def _arsin(u: Tensor, k: Tensor) -> Tensor:
    """`arsin_k(u)`, as twice `artan_k` of the half angle's tangent.

    Past a sphere's pole it stays at the pole.
    """
    u = u / (k * u.square()).clamp_min(1).sqrt()
    cosine = root((1 - k * u.square()).clamp_min(0))
    tan = u / (1 + cosine)
    return 2 * tan * artan_ratio(k * tan.square(), 2 / (1 + cosine))
