"""Functions of one point or of two, `[..., d]`, whose leading dimensions broadcast."""

from numbers import Real

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, curvature, is_by_row, scalar
from fmgnn_fast.ops._precision import widest
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._sharding import takes_shards

_FLATTEST = -1e-6


@takes_shards
def expmap0(v: Tensor, k: Curvature) -> Tensor:
    """The point at the distance `‖v‖` from the origin: `v sinh(√-k ‖v‖)/(√-k ‖v‖)`, as in MERU.

    It has no limit, so it overflows past 89 radii in float32 and bfloat16, and past 11 in float16.

    Args:
        v: tangent vectors at the origin, `[..., d]`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`.

    Examples:
        >>> lorentz.expmap0(torch.tensor([1.0, 0.0]), -1.0)  # sinh 1
        tensor([1.1752, 0.0000])
    """
    return row_op("lorentz_space_expmap0", v, k=hyperbolic(k))


@takes_shards
def logmap0(x: Tensor, k: Curvature) -> Tensor:
    """The inverse of `expmap0`: `x arsinh(√-k ‖x‖)/(√-k ‖x‖)`, as in MERU.

    Args:
        x: points `[..., d]`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        Tangent vectors at the origin, `[..., d]`.

    Examples:
        >>> lorentz.logmap0(lorentz.expmap0(torch.tensor([12.5, 0.0]), -1.0), -1.0)
        tensor([12.5000,  0.0000])
    """
    return row_op("lorentz_space_logmap0", x, k=hyperbolic(k))


@takes_shards
def translate(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """Where `y` ends as the origin moves to `x`: `y + (cosh(y) - k⟨x, y⟩/(1 + cosh(x))) x`.

    It is the ball's `x ⊕ y`. The exponential map at a point is `translate(x, expmap0(v))`, and
    the logarithm `logmap0(translate(-x, y))`.

    Args:
        x: points `[..., d]`.
        y: points `[..., d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`.

    Examples:
        >>> x, y = lorentz.expmap0(torch.tensor([[1.0], [2.5]]), -1.0)
        >>> lorentz.logmap0(lorentz.translate(x, y, -1.0), -1.0)
        tensor([3.5000])
    """
    return row_op("lorentz_space_translate", x, y, k=hyperbolic(k))


@takes_shards
def to_ball(x: Tensor, k: Curvature) -> Tensor:
    """The same point in the Poincaré ball of `fmgnn_fast.ops`: `x/(1 + cosh(x))`.

    Args:
        x: points `[..., d]`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`, kept inside the ball as by `ops.project`.

    Examples:
        >>> lorentz.to_ball(torch.tensor([0.75, 0.0]), -1.0)
        tensor([0.3333, 0.0000])
    """
    return row_op("lorentz_space_to_ball", x, k=hyperbolic(k))


@takes_shards
def from_ball(x: Tensor, k: Curvature) -> Tensor:
    """The inverse of `to_ball`: `2x/(1 + k‖x‖²)`.

    Args:
        x: points of the Poincaré ball, `[..., d]`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        Points of the hyperboloid, `[..., d]`.

    Examples:
        >>> lorentz.from_ball(torch.tensor([0.5, 0.0]), -1.0)
        tensor([1.3333, 0.0000])
    """
    return row_op("lorentz_space_from_ball", x, k=hyperbolic(k))


@takes_shards
def with_time(x: Tensor, k: Curvature) -> Tensor:
    """`(√(‖x‖² - 1/k), x)`, a point of geoopt's `Lorentz(k=-1/k)`. The way back is `[..., 1:]`.

    Args:
        x: points `[..., d]`.
        k: the curvature, below 0: one number, or `[..., 1]` for each row's own. A trained one
            counts as at most -1e-6.

    Returns:
        Points `[..., 1 + d]`.

    Examples:
        >>> lorentz.with_time(torch.tensor([0.75, 0.0]), -1.0)
        tensor([1.2500, 0.7500, 0.0000])
    """
    is_fixed = (given := _largest(k)) is not None and not _is_trained(k)
    if is_fixed and given == 0:
        raise ValueError("k must be below 0, since flat space has no time coordinate")
    time = time_of(x, hyperbolic(k) if is_fixed else curved(k))
    return torch.cat([time, x.expand(*time.shape[:-1], -1) if is_by_row(k) else x], -1)


@takes_shards
def dist(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """The geodesic distance `arcosh(cosh(x) cosh(y) + k⟨x, y⟩)/√-k`.

    That form cancels far from the origin, so the kernels use a sum of positive terms, which
    docs/numerics.md gives. Equal points give exactly 0, with gradient 0.

    Args:
        x: points `[..., d]`.
        y: points `[..., d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        The distances, `[...]`.

    Examples:
        >>> x, y = lorentz.expmap0(torch.tensor([[10.0, 0.0], [10.5, 0.0]]), -1.0)
        >>> lorentz.dist(x, y, -1.0)
        tensor(0.5000)
    """
    return row_op("lorentz_space_dist", x, y, k=hyperbolic(k))


@takes_shards
def residual(x: Tensor, y: Tensor, k: Curvature, weight: float | Tensor = 1.0) -> Tensor:
    """LResNet's skip connection: the `centroid` of `x` and `y` with the weights 1 and `weight`.

    Args:
        x: points `[..., d]`.
        y: points `[..., d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.
        weight: one number, or `[..., 1]` for each row's own. A tensor gets a gradient.

    Returns:
        Points `[..., d]`.

    Examples:
        >>> x, y = lorentz.expmap0(torch.tensor([[1.0], [4.0]]), -1.0)
        >>> lorentz.logmap0(lorentz.residual(x, y, -1.0), -1.0)
        tensor([2.5000])
    """
    _checks.check_floats(x=x)
    if not is_by_row(weight):
        weight = scalar("weight", weight, x)
    return row_op("lorentz_space_residual", x, y, k=hyperbolic(k), weight=weight)


@takes_shards
def exterior_angle(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """The angle at `x` between the way on from the origin and the way to `y`: MERU's `oxy_angle`.

    It is 0 where either has no direction: at the origin, and for `y = x`.

    Args:
        x: points `[..., d]`.
        y: points `[..., d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.

    Returns:
        Angles from 0 to π, `[...]`.

    Examples:
        >>> beyond_and_before = torch.tensor([[2.0, 0.0], [0.5, 0.0]])
        >>> lorentz.exterior_angle(torch.tensor([1.0, 0.0]), beyond_and_before, -1.0)
        tensor([0.0000, 3.1416])
    """
    return row_op("lorentz_space_exterior_angle", x, y, k=hyperbolic(k))


@takes_shards
def half_aperture(x: Tensor, k: Curvature, min_radius: float | Tensor = 0.1) -> Tensor:
    """The half angle `arcsin(2 min_radius/(√-k ‖x‖))` of the cone that `x` entails, as in MERU.

    The entailment loss is `relu(exterior_angle(x, y) - half_aperture(x))`.

    Args:
        x: points `[..., d]`.
        k: the curvature, at most 0: one number, or `[..., 1]` for each row's own.
        min_radius: above 0. Where the sine would pass 1, near the origin, the angle is π/2.

    Returns:
        The angles, `[...]`.

    Examples:
        >>> lorentz.half_aperture(torch.tensor([[0.1], [0.4]]), -1.0)  # π/2, π/6
        tensor([1.5708, 0.5236])
    """
    _checks.check_floats(x=x)
    radius = scalar("min_radius", min_radius, x)
    if (given := _largest(min_radius)) is not None and given <= 0:
        raise ValueError(f"min_radius must be above 0, got {given}")
    return row_op("lorentz_space_half_aperture", x, k=hyperbolic(k), min_radius=radius)


def rise_of(x: Tensor, k: Curvature) -> Tensor:
    """`(cosh - 1)/-k` as `[..., 1]`, with the cosh of the distance from the origin in radii."""
    return row_op("lorentz_space_rise", x, k=k)[..., None]


def time_of(x: Tensor, k: Curvature) -> Tensor:
    """The time coordinate, as `[..., 1]`."""
    rise = rise_of(x, k)
    inverse_radius = (-(k.to(x.device, widest(x)) if is_by_row(k) else curvature(k, x)[0])).sqrt()
    return (rise * inverse_radius + 1 / inverse_radius).to(rise.dtype)


def hyperbolic(k: Curvature) -> Curvature:
    """Checks that `k` is at most 0.

    A fixed one above 0 is likely another project's `c = -k`, and is refused.
    """
    if (given := _largest(k)) is not None and given > 0 and not _is_trained(k):
        raise ValueError(f"k must be at most 0, since it is the curvature itself, got {given}")
    return k if given is not None and given <= 0 else reflected(k)


def reflected(k: Curvature) -> Curvature:
    """Turns a tensor into `-|k|`.

    One that is trained past 0 keeps its gradient, unlike a clamped one.
    """
    if not (isinstance(k, Tensor) and k.is_floating_point()):
        return k
    return k.sub(k.relu(), alpha=2)  # unlike `abs`, it has a slope at 0


def curved(k: Curvature) -> Curvature:
    """As `reflected`, but keeps `k` short of 0, where the time would be infinite."""
    k = reflected(k)
    return k.clamp_max(_FLATTEST) if isinstance(k, Tensor) else k


def _is_trained(k: Curvature) -> bool:
    return isinstance(k, torch.nn.Parameter) or (isinstance(k, Tensor) and k.requires_grad)


def _largest(value: object) -> float | None:
    """Returns the number, or a tensor's largest entry. None if reading it would need a wait."""
    if isinstance(value, float | int):
        return value
    if isinstance(value, Tensor):
        if value.is_complex() or not (_checks.is_readable(value) and value.numel()):
            return None
        if value.numel() == 1:
            return value.item()
        _checks.check_dense("k", value)
        return value.detach().max().item()
    return float(value) if isinstance(value, Real) else None
