"""Nearest neighbours on the hyperboloid."""

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.lorentz._points import dist, hyperbolic
from fmgnn_fast.ops._arguments import Curvature, curvature
from fmgnn_fast.ops._knn import Neighbors, nearest_by


def knn(
    x: Tensor,
    y: Tensor,
    count: int,
    k: Curvature,
    *,
    exclude: Tensor | None = None,
    bias: Tensor | None = None,
) -> Neighbors:
    """For each point of `x [..., d]`, the `count` nearest rows of `y [K, d]`, as `ops.knn`."""
    _checks.check_floats(x=x)
    return nearest_by(dist, "lorentz", x, y, count, curvature(hyperbolic(k), x), exclude, bias)
