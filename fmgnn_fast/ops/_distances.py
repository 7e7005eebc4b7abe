"""Distances `2 artan_k(‖(-x) ⊕ y‖)`. `k=0` is their limit `2‖x - y‖`; `k=None` is `‖x - y‖`."""

import math

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, broadcast_leading, optional_curvature
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._sharding import takes_shards


def dist(x: Tensor, y: Tensor, k: Curvature | None = None) -> Tensor:
    """The geodesic distance `2 artan_k(‖(-x) ⊕ y‖)`, as geoopt's `Stereographic.dist`.

    Equal points give exactly 0, with gradient 0.

    Args:
        x: points `[..., d]`.
        y: points `[..., d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature: one number, or `[..., 1]` for each row's own. 0 gives the limit
            `2‖x - y‖`, and None the Euclidean `‖x - y‖`.

    Returns:
        The distances, `[...]`.

    Examples:
        >>> x, y = torch.tensor([0.0, 0.0]), torch.tensor([0.3, 0.4])
        >>> [ops.dist(x, y, k) for k in (None, 0.0, -1.0, 1.0)]
        [tensor(0.5000), tensor(1.), tensor(1.0986), tensor(0.9273)]
    """
    return row_op("dist", x, y, k=k)


@takes_shards
def cdist(x: Tensor, y: Tensor, k: Curvature | None = None) -> Tensor:
    """`dist` between all pairs of points, with no `[N, K, d]` in memory.

    Args:
        x: points `[..., N, d]`.
        y: points `[..., K, d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature, or None for `‖x - y‖`.

    Returns:
        The distances, `[..., N, K]`.

    Examples:
        >>> x = torch.tensor([[0.0, 0.0], [0.5, 0.0]])
        >>> ops.cdist(x, torch.cat([x, -x[1:]]), k=-1.0)
        tensor([[0.0000, 1.0986, 1.0986],
                [1.0986, 0.0000, 2.1972]])
    """
    return all_pairs("cdist", x, y, k)


def all_pairs(op: str, x: Tensor, y: Tensor, k: Curvature | None) -> Tensor:
    """Run an op of the table that has the arguments of `cdist`."""
    _checks.check_floats(x=x, y=y)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    _checks.check_shape("y", y, y.dim() >= 2, "[..., K, d]")
    one_y = math.prod(y.shape[:-2]) == 1
    expanded_x, expanded_y = broadcast_leading({"x": x, "y": y}, 2)
    *leading, rows, width = expanded_x.shape
    batches, columns = math.prod(leading), y.shape[-2]
    if one_y:
        x, y = x.reshape(1, batches * rows, width), y.reshape(1, columns, width)
    else:
        x, y = expanded_x.reshape(batches, rows, width), expanded_y.reshape(batches, columns, width)
    return RUN[op](x, y, optional_curvature(k, x)).view(*leading, rows, columns)


@takes_shards
def pair_sqdist(x: Tensor, pairs: Tensor, k: Curvature | None = None) -> Tensor:
    """The squared distances `dist(x[pairs[0]], x[pairs[1]])²`, with no `[P, d]` in memory.

    Unlike the distance, its square is smooth at equal points.

    Args:
        x: points `[N, d]`.
        pairs: `[2, P]`, rows of `x`. An index out of range is an error, or NaN on a GPU.
        k: the curvature, or None for `‖x - y‖²`.

    Returns:
        The squared distances, `[P]`.

    Examples:
        >>> x = torch.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 0.0]])
        >>> ops.pair_sqdist(x, torch.tensor([[0, 1], [1, 2]]))
        tensor([25., 16.])
    """
    _checks.check_floats(x=x)
    _checks.check_index_pairs("pairs", pairs, "P")
    _checks.check_device("pairs", pairs.device, "x", x)
    return RUN["pair_sqdist"](x, _checks.unwrapped(pairs).long(), optional_curvature(k, x))
