"""Functions of one point or of two, `[..., d]`, whose leading dimensions broadcast."""

from numbers import Real

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, curvature, scalar
from fmgnn_fast.ops._rows import row_op

_FLATTEST = -1e-6


def expmap0(v: Tensor, k: Curvature) -> Tensor:
    """The point at the distance `‖v‖` from the origin, in the direction of `v`."""
    return row_op("lorentz_space_expmap0", v, k=hyperbolic(k))


def logmap0(x: Tensor, k: Curvature) -> Tensor:
    """The inverse of `expmap0`."""
    return row_op("lorentz_space_logmap0", x, k=hyperbolic(k))


def translate(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """Where `y` ends as the origin moves straight to `x`. It is the ball's `x ⊕ y`."""
    return row_op("lorentz_space_translate", x, y, k=hyperbolic(k))


def to_ball(x: Tensor, k: Curvature) -> Tensor:
    """The same point in the Poincaré ball of `fmgnn_fast.ops`, projected as its points are."""
    return row_op("lorentz_space_to_ball", x, k=hyperbolic(k))


def from_ball(x: Tensor, k: Curvature) -> Tensor:
    """The inverse of `to_ball`."""
    return row_op("lorentz_space_from_ball", x, k=hyperbolic(k))


def with_time(x: Tensor, k: Curvature) -> Tensor:
    """`(√(‖x‖² - 1/k), x)`, of width d + 1: a point of geoopt's `Lorentz(k=-1/k)`."""
    is_fixed = (given := _number(k)) is not None and not _is_trained(k)
    if is_fixed and given == 0:
        raise ValueError("k must be below 0, since flat space has no time coordinate")
    return torch.cat([time_of(x, hyperbolic(k) if is_fixed else curved(k)), x], -1)


def dist(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """Geodesic distances `[...]`."""
    return row_op("lorentz_space_dist", x, y, k=hyperbolic(k))


def residual(x: Tensor, y: Tensor, k: Curvature, weight: float | Tensor = 1.0) -> Tensor:
    """The centroid of `x` and `y` with the weights 1 and `weight`: LResNet's skip connection."""
    _checks.check_floats(x=x)
    weight = scalar("weight", weight, x)
    return row_op("lorentz_space_residual", x, y, k=hyperbolic(k), weight=weight)


def exterior_angle(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """The angle `[...]` at `x` between the way on from the origin and the way to `y`.

    It is 0 where either has no direction: at the origin, and for `y = x`.
    """
    return row_op("lorentz_space_exterior_angle", x, y, k=hyperbolic(k))


def half_aperture(x: Tensor, k: Curvature, min_radius: float | Tensor = 0.1) -> Tensor:
    """`arcsin(2 min_radius / (√-k ‖x‖))`, or π/2: `x` entails the points of a smaller angle."""
    _checks.check_floats(x=x)
    radius = scalar("min_radius", min_radius, x)
    if (given := _number(min_radius)) is not None and given <= 0:
        raise ValueError(f"min_radius must be above 0, got {given}")
    return row_op("lorentz_space_half_aperture", x, k=hyperbolic(k), min_radius=radius)


def rise_of(x: Tensor, k: Curvature) -> Tensor:
    """`(cosh - 1)/-k` as `[..., 1]`, with the cosh of the distance from the origin in radii."""
    return row_op("lorentz_space_rise", x, k=k)[..., None]


def time_of(x: Tensor, k: Curvature) -> Tensor:
    """The time coordinate, as `[..., 1]`."""
    rise = rise_of(x, k)
    inverse_radius = (-curvature(k, x)[0]).sqrt()  # 0-dim, so the result keeps the dtype of x
    return rise * inverse_radius + 1 / inverse_radius


def hyperbolic(k: Curvature) -> Curvature:
    """`k`, at most 0. A fixed one above 0 is likely another project's `c = -k`, and is refused."""
    if (given := _number(k)) is not None and given > 0 and not _is_trained(k):
        raise ValueError(f"k must be at most 0, since it is the curvature itself, got {given}")
    return k if given is not None and given <= 0 else reflected(k)


def reflected(k: Curvature) -> Curvature:
    """A tensor as `-|k|`. One that is trained past 0 keeps its gradient, unlike a clamped one."""
    if not (isinstance(k, Tensor) and k.is_floating_point()):
        return k
    return k.sub(k.relu(), alpha=2)  # unlike `abs`, it has a slope at 0


def curved(k: Curvature) -> Curvature:
    """`reflected`, and short of flat space, where the time is infinite."""
    k = reflected(k)
    return k.clamp_max(_FLATTEST) if isinstance(k, Tensor) else k


def _is_trained(k: Curvature) -> bool:
    return isinstance(k, torch.nn.Parameter) or (isinstance(k, Tensor) and k.requires_grad)


def _number(value: object) -> float | None:
    """Its value, if it is one real number that can be read without a wait."""
    if isinstance(value, float | int):
        return value
    if isinstance(value, Tensor):
        is_real = value.numel() == 1 and not value.is_complex()
        return value.item() if is_real and _checks.is_readable(value) else None
    return float(value) if isinstance(value, Real) else None
