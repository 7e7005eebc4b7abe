"""The hyperboloid `⟨x,x⟩ = -k` of geoopt. Time is coordinate 0, and k is the squared radius."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.backends.reference.formulas import artan_ratio, dot, root, square, tan_ratio

LONGEST_STEP = 300.0  # in radii: the square of its cosh still fits in float64


def inner(u: Tensor, v: Tensor, k: Tensor) -> Tensor:
    return _minkowski(u, v) + k[:0].sum()  # k's gradient is zero, not missing


def project(x: Tensor, k: Tensor) -> Tensor:
    return _on_hyperboloid(x, k)


def _to_tangent(x: Tensor, u: Tensor, k: Tensor) -> Tensor:
    return u + _minkowski(x, u) / k * x


def egrad2rgrad(x: Tensor, u: Tensor, k: Tensor) -> Tensor:
    return _to_tangent(x, torch.cat([-u[..., :1], u[..., 1:]], -1), k)


def expmap(x: Tensor, u: Tensor, k: Tensor, *, project: bool, to_tangent: bool) -> Tensor:
    u = _to_tangent(x, u, k) if to_tangent else u
    cosh, sinh_ratio = boost((_minkowski(u, u) / k).clamp(0, LONGEST_STEP**2))
    end = cosh * x + sinh_ratio * u
    return _on_hyperboloid(end, k) if project else end


def dist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    q, _ = _excess(x, y, k)
    return 2 * k.sqrt() * root(q / 2).asinh()


def dist0(x: Tensor, k: Tensor) -> Tensor:
    """The distance from the origin. It reads only the time, unless the point is close."""
    origin = F.pad(k.sqrt(), (0, x.shape[-1] - 1))
    _, close = _excess(origin, F.pad(x[..., :1], (0, x.shape[-1] - 1)), k)
    return dist(origin, torch.cat([x[..., :1], x[..., 1:].where(close, 0)], -1), k)


def logmap(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    q, close = _excess(x, y, k)
    return arc_ratio(q) * _heading(x, y, k, q, close)


def transp(x: Tensor, y: Tensor, v: Tensor, k: Tensor) -> Tensor:
    q, close = _excess(x, y, k)
    there, back = _heading(x, y, k, q, close), _heading(y, x, k, q, close)
    # On the hyperboloid the two headings add up to -q (x + y).
    close = close | (q == 0)
    turn = torch.where(close, x + y, -(there + back) / q.masked_fill(close, 1))
    return v + _minkowski(there, v) / (k * (q + 2)) * turn


def _on_hyperboloid(x: Tensor, k: Tensor) -> Tensor:
    space = x[..., 1:]
    return torch.cat([(k + square(space)).sqrt(), space], -1)


def boost(z: Tensor) -> tuple[Tensor, Tensor]:
    """`cosh √z` and `sinh √z / √z`, smooth at 0."""
    near = z < 1
    tanh_ratio, length = tan_ratio(-z.where(near, 0)), z.masked_fill(near, 1).sqrt()
    cosh = torch.where(near, (1 - z.where(near, 0) * tanh_ratio.square()).rsqrt(), length.cosh())
    return cosh, tanh_ratio.where(near, length.tanh() / length) * cosh


def _minkowski(u: Tensor, v: Tensor) -> Tensor:
    return dot(u[..., 1:], v[..., 1:]) - u[..., :1] * v[..., :1]


def _excess(x: Tensor, y: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """`q = cosh(distance/√k) - 1`, and whether the points are so close that `⟨x,y⟩` loses it."""
    by_product, difference, times = -_minkowski(x, y) / k - 1, x - y, x[..., :1] * y[..., :1]
    close = (k * by_product < times / 1024) & (difference[..., :1].square() < times)
    close = close | (square(difference) == 0)  # a half can round a point past that bound
    by_difference = _minkowski(difference, difference) / (2 * k)
    return torch.where(close, by_difference, by_product).clamp_min(0), close


def arc_ratio(q: Tensor) -> Tensor:
    """`a / sinh a` at `q = cosh a - 1`, through `tanh²(a/2) = q/(q + 2)`."""
    conformal_denom = 2 / (q + 2)
    return conformal_denom * artan_ratio(-q / (q + 2), conformal_denom)


def _heading(x: Tensor, y: Tensor, k: Tensor, q: Tensor, close: Tensor) -> Tensor:
    """The tangent at x toward y, with the length `√k sinh(distance/√k)` that it should have."""
    w = y - x - q * x
    wanted, found = k * q * (q + 2), _minkowski(w, w)
    trusted = ~close & ((wanted - found).abs() < found / 256)
    return w * (wanted.where(trusted, 1) / found.where(trusted, 1)).sqrt()
