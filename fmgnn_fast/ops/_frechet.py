"""The Fréchet mean of points in a ball."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, check_points, curvature, with_shape
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
def frechet_mean(x: Tensor, weights: Tensor | None, k: Curvature) -> Tensor:
    """The Fréchet mean in a ball: the point μ that minimises `Σ_j w_j d_k(μ, x_j)²`.

    It is found to the dtype's precision by conjugate gradients, mostly in 4 to 10 passes over the
    points. The gradient comes from implicit differentiation (Lou et al., 2020), so no iteration
    is stored. `midpoint` is a close stand-in that takes one pass.

    Args:
        x: points `[..., N, d]`, with d up to 16,384.
        weights: None for equal weights, or `[..., N]`, whose leading dimensions broadcast with
            those of x. None may be negative. Weights that are all 0 give the origin.
        k: the curvature, at most 0. On a sphere the mean need not be unique.

    Returns:
        The means, `[..., d]`. On a GPU, a negative weight or a tensor `k` above 0 gives NaN.

    Examples:
        >>> x = torch.tensor([[0.0, 0.0], [0.0, 0.0], [0.8, 0.0]])
        >>> ops.frechet_mean(x, None, -1.0)  # a third of the way to the last point
        tensor([0.3507, 0.0000])
    """
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    check_points("x", x)
    given, k = k, curvature(k, x)
    if (not isinstance(given, Tensor) or _checks.is_readable(given)) and given > 0:
        raise ValueError(
            f"k must be at most 0, since a sphere has no unique Fréchet mean, got {given}"
        )
    if weights is not None:
        x, weights = _with_weights(x, weights)
    sets, (count, width) = math.prod(x.shape[:-2]), x.shape[-2:]
    weights = None if weights is None else weights.reshape(sets, count)
    means = RUN["frechet_mean"](x.reshape(sets, count, width), weights, k, None)
    return with_shape(means, (*x.shape[:-2], width))


def frechet_mean_over(
    x: Tensor, weights: Tensor | None, k: Curvature, axes: Sequence[int], dim: int
) -> Tensor:
    """Fréchet means of points along `dim`, over `axes`, which keep the size 1.

    Weights have the size 1 on `dim`, and broadcast to x. Not public: the layers offer it.
    """
    every = range(x.dim())
    dim, summed = every[dim], sorted([every[axis] for axis in axes])
    kept = [axis for axis in every if axis not in (*summed, dim)]
    order = [*kept, *summed, dim]
    sets = [x.shape[axis] for axis in kept]
    count = math.prod([x.shape[axis] for axis in summed])
    if weights is not None:
        weights = weights.expand(x.narrow(dim, 0, 1).shape).permute(order).reshape(*sets, count)
    means = frechet_mean(x.permute(order).reshape(*sets, count, x.shape[dim]), weights, k)
    means = means.view(*sets, *[1] * len(summed), x.shape[dim])
    return means.permute([order.index(axis) for axis in every])


def _with_weights(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Checks the weights, and expands both arguments to the same leading dimensions."""
    _checks.check_floats(x=x, weights=weights)
    count = x.shape[-2]
    fits = weights.shape[-1:] == (count,)
    _checks.check_shape("weights", weights, fits, "[..., {}], one for each point", count)
    if _checks.is_readable(weights) and (weights < 0).any():
        raise ValueError(f"weights must not be negative, got {weights.min().item()}")
    try:
        leading = torch.broadcast_shapes(x.shape[:-1], weights.shape)
    except RuntimeError:
        raise ValueError(
            "x and weights must have leading dimensions that broadcast, "
            f"got shapes {list(x.shape)} and {list(weights.shape)}"
        ) from None
    return x.expand(*leading, -1), weights.expand(leading)
