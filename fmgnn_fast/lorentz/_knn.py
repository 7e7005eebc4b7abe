"""Nearest neighbours on the hyperboloid."""

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.lorentz._points import dist, hyperbolic
from fmgnn_fast.ops._arguments import Curvature, curvature
from fmgnn_fast.ops._knn import Neighbors, nearest_by
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
def knn(
    x: Tensor,
    y: Tensor,
    count: int,
    k: Curvature,
    *,
    exclude: Tensor | None = None,
    bias: Tensor | None = None,
) -> Neighbors:
    """The exact nearest neighbours by `lorentz.dist`, nearest first. `[N, K]` is never held.

    Args:
        x: `[..., d]`, the points to search for.
        y: `[K, d]`, the points to search among.
        count: how many to find, at most K.
        k: the curvature, at most 0.
        exclude: `[2, E]`, pairs to pass over, as in `ops.knn`.
        bias: `[K]`, added to the distances, as in `ops.knn`.

    Returns:
        The named tuple `(indices, distances)`, both `[..., count]`, as from `ops.knn`.

    Examples:
        >>> x = lorentz.expmap0(torch.tensor([[10.0], [12.0], [9.0]]), -1.0)
        >>> itself = torch.arange(3).expand(2, 3)
        >>> lorentz.knn(x, x, 1, -1.0, exclude=itself).indices.flatten()
        tensor([2, 0, 0])
    """
    _checks.check_floats(x=x)
    return nearest_by(dist, "lorentz", x, y, count, curvature(hyperbolic(k), x), exclude, bias)
