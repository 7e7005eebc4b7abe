"""Distances `2 artan_k(‖(-x) ⊕ y‖)`. `k=0` is their limit `2‖x - y‖`; `k=None` is `‖x - y‖`."""

import math

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    optional_curvature,
    with_shape,
)
from fmgnn_fast.ops._registry import define_op

# x, y: [N, d]; k: [1]
_dist = define_op("dist", "Tensor x, Tensor y, Tensor? k", lambda x, y, k: x.shape[:1])
# x: [B, N, d]; y: [B, K, d]
_cdist = define_op(
    "cdist", "Tensor x, Tensor y, Tensor? k", lambda x, y, k: (*x.shape[:2], y.shape[1])
)
# x: [N, d]; pairs: contiguous int64 [2, P], unchecked if they are on a GPU
_pair_sqdist = define_op(
    "pair_sqdist", "Tensor x, Tensor pairs, Tensor? k", lambda x, pairs, k: pairs.shape[1:]
)


def dist(x: Tensor, y: Tensor, k: Curvature | None = None) -> Tensor:
    """Distances `[...]` between points `[..., d]`, whose leading dimensions broadcast."""
    _checks.check_floats(x=x, y=y)
    x, y = broadcast_leading(x, y, 1)
    return with_shape(_dist(as_rows(x), as_rows(y), optional_curvature(k, x)), x.shape[:-1])


def cdist(x: Tensor, y: Tensor, k: Curvature | None = None) -> Tensor:
    """All distances `[..., N, K]` between points `[..., N, d]` and `[..., K, d]`."""
    _checks.check_floats(x=x, y=y)
    _checks.check_shape("x", x, x.dim() >= 2, "[..., N, d]")
    _checks.check_shape("y", y, y.dim() >= 2, "[..., K, d]")
    one_y = math.prod(y.shape[:-2]) == 1
    expanded_x, expanded_y = broadcast_leading(x, y, 2)
    *leading, rows, width = expanded_x.shape
    batches, columns = math.prod(leading), y.shape[-2]
    if one_y:
        x, y = x.reshape(1, batches * rows, width), y.reshape(1, columns, width)
    else:
        x, y = expanded_x.reshape(batches, rows, width), expanded_y.reshape(batches, columns, width)
    return _cdist(x, y, optional_curvature(k, x)).view(*leading, rows, columns)


def pair_sqdist(x: Tensor, pairs: Tensor, k: Curvature | None = None) -> Tensor:
    """Squared distances `[P]` between the rows of `x [N, d]` that `pairs [2, P]` names."""
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.dim() == 2 and x.shape[1] >= 1, "[N, d] with d >= 1")
    _checks.check_index_pairs("pairs", pairs, "P")
    _checks.check_device("pairs", pairs.device, "x", x)
    pairs = _checks.unwrapped(pairs).long().contiguous()
    if _checks.is_readable(pairs):
        _checks.check_index_range("pairs", pairs, x.shape[0])
    return _pair_sqdist(x, pairs, optional_curvature(k, x))
