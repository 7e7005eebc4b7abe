"""Nearest neighbours: one op finds them, and `dist` measures them again, with gradients."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, as_rows, check_points, optional_curvature
from fmgnn_fast.ops._distances import dist
from fmgnn_fast.ops._embedding import by_row, check_bias, checked_pairs, unchecked_pairs
from fmgnn_fast.ops._precision import for_a_gather
from fmgnn_fast.ops._search import SEARCH
from fmgnn_fast.ops._sharding import takes_shards

# The coordinates of neighbours that are gathered at once. On the CPU they stay in cache; a GPU
# wants few launches.
_CPU_GATHER, _GPU_GATHER = 2**18, 2**25

Distance = Callable[..., Tensor]  # of x, y and k


class Neighbors(NamedTuple):
    """The result of `knn`: rows of `y` and their distances, both `[..., count]`."""

    indices: Tensor
    distances: Tensor


@takes_shards
def knn(
    x: Tensor,
    y: Tensor,
    count: int,
    k: Curvature | None = None,
    *,
    exclude: Tensor | None = None,
    bias: Tensor | None = None,
) -> Neighbors:
    """The exact nearest neighbours by `dist`, nearest first. `[N, K]` is never held.

    Ties go to the lower index, and a NaN comes last.

    Args:
        x: `[..., d]`, the points to search for.
        y: `[K, d]`, the points to search among.
        count: how many to find, at most K.
        k: the curvature, or None for `‖x - y‖`.
        exclude: `[2, E]`. Each `(i, j)` passes over row j of `y` for point i of `x`, counted in
            row-major order. An index out of range is an error. On a GPU, where an error would
            need a wait, it gives -1 and NaN throughout.
        bias: `[K]`, added to the distances of each row of `y`, for the order and in the result.

    Returns:
        The named tuple `(indices, distances)`, both `[..., count]`. The distances are
            differentiable. Where too few rows remain, the rest have index -1 and distance inf.

    Examples:
        The ball stretches toward its boundary, so there 0.3 is nearer to 0.6 than 0.8 is.

        >>> x, y = torch.tensor([[0.6]]), torch.tensor([[0.8], [0.3], [-0.5]])
        >>> ops.knn(x, y, 2).indices, ops.knn(x, y, 2, k=-1.0).indices
        (tensor([[0, 1]]), tensor([[1, 0]]))
    """
    return nearest_by(dist, "stereographic", x, y, count, k, exclude, bias)


def nearest_by(
    dist: Distance,
    manifold: str,
    x: Tensor,
    y: Tensor,
    count: int,
    k: Curvature | None,
    exclude: Tensor | None,
    bias: Tensor | None,
) -> Neighbors:
    """`knn` on the manifold of this name, whose distance is `dist`."""
    _check_arguments(x, y, bias)
    # Distances rounded to a half would tie.
    points = as_rows(x).to(torch.promote_types(x.dtype, torch.float32))
    count, k = check_count(count, y, "y"), optional_curvature(k, x)
    offsets, excluded, is_refused = exclusions(exclude, points, y)
    if count:
        nearest = SEARCH["nearest"](points, y, bias, offsets, excluded, k, count, manifold)
    else:
        nearest = points.new_empty((points.shape[0], 0), dtype=torch.int64)
    found = _measure(dist, points, y, nearest, k)
    if bias is not None:
        found = found + for_a_gather(bias)[nearest].to(found.dtype)
    if exclude is not None:
        nearest, found = marked_as_missing(nearest, found, math.inf, is_refused)
    shape = (*x.shape[:-1], count)
    return Neighbors(nearest.view(shape), found.to(x.dtype).view(shape))


def _check_arguments(x: Tensor, y: Tensor, bias: Tensor | None) -> None:
    _checks.check_floats(x=x, y=y)
    check_points("x", x)
    _checks.check_shape("y", y, y.shape[1:] == x.shape[-1:], "[K, d], as wide as x")
    check_bias(bias, x=x, y=y)


def check_count(count: int, y: Tensor, name: str) -> int:
    """Checks how many rows of `y` a search is to find, and returns it as a plain integer."""
    if not isinstance(count, int | Integral):
        raise TypeError(f"count must be an integer, got {count!r}")
    if not 0 <= count <= y.shape[0]:
        raise ValueError(f"count must be from 0 to the {y.shape[0]} rows of {name}, got {count}")
    return count if isinstance(count, int) else int(count)


def marked_as_missing(
    indices: Tensor, values: Tensor, worst: float, is_refused: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A search's result, with `worst` where no row remained, and NaN after a bad exclusion."""
    values = values.masked_fill(indices < 0, worst)
    if is_refused is None:
        return indices, values
    return indices.masked_fill(is_refused, -1), values.where(~is_refused, math.nan)


def exclusions(
    exclude: Tensor | None, x: Tensor, y: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The CSR of the pairs. On a GPU, where an error would need a wait, also whether one is bad."""
    if exclude is None:
        return None, None, None
    if x.is_cpu:
        return *by_row(*checked_pairs("exclude", exclude, x, y), x, y), None
    given = unchecked_pairs("exclude", exclude, x)
    of_x, of_y = given[0].clamp(0, x.shape[0] - 1), given[1].clamp(0, y.shape[0] - 1)
    return *by_row(of_x, of_y, x, y), ((of_x != given[0]) | (of_y != given[1])).any()


def _measure(dist: Distance, x: Tensor, y: Tensor, nearest: Tensor, k: Tensor | None) -> Tensor:
    """The distance of each row of `x` from the rows of `y` that `nearest` names for it."""
    # One gather for all, since the gradient of each is as large as y, and a loop would fix the rows
    # of a traced program.
    if (y.requires_grad and torch.is_grad_enabled()) or _checks.is_traced():
        return dist(x[:, None], for_a_gather(y)[nearest].to(x.dtype), k)
    most = _CPU_GATHER if x.is_cpu else _GPU_GATHER
    step = max(1, most // max(1, nearest.shape[1] * x.shape[1]))
    if x.shape[0] <= step:
        return dist(x[:, None], y[nearest], k)
    parts = zip(x.split(step), nearest.split(step), strict=True)
    return torch.cat([dist(some[:, None], y[chosen], k) for some, chosen in parts])
