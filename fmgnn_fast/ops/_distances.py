"""Distances `2 artan_k(‖(-x) ⊕ y‖)`. `k=0` is their limit `2‖x - y‖`; `k=None` is `‖x - y‖`."""

import math

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, broadcast_leading, optional_curvature
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op


def dist(x: Tensor, y: Tensor, k: Curvature | None = None) -> Tensor:
    """Distances `[...]` between points `[..., d]`, whose leading dimensions broadcast."""
    return row_op("dist", x, y, k=k)


def cdist(x: Tensor, y: Tensor, k: Curvature | None = None) -> Tensor:
    """All distances `[..., N, K]` between points `[..., N, d]` and `[..., K, d]`."""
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


def pair_sqdist(x: Tensor, pairs: Tensor, k: Curvature | None = None) -> Tensor:
    """Squared distances `[P]` between the rows of `x [N, d]` that `pairs [2, P]` names."""
    _checks.check_floats(x=x)
    _checks.check_index_pairs("pairs", pairs, "P")
    _checks.check_device("pairs", pairs.device, "x", x)
    return RUN["pair_sqdist"](x, _checks.unwrapped(pairs).long(), optional_curvature(k, x))
