"""The list of row ops: from an op's arguments to its `RowCall`."""

import math

import torch
from torch import Tensor

from .formulas import fuse as fusion
from .formulas import point_ops
from .formulas.radial import Limit
from .formulas.row_op import RowShape
from .rows import RowCall


def expmap0(v: Tensor, k: Tensor) -> RowCall:
    return RowCall(point_ops.expmap0, point_ops.expmap0_back, RowShape(rim=rim_of(v)), True, v, k)


def logmap0(x: Tensor, k: Tensor) -> RowCall:
    return RowCall(point_ops.logmap0, point_ops.logmap0_back, RowShape(), True, x, k)


def project(x: Tensor, k: Tensor) -> RowCall:
    return RowCall(point_ops.project, point_ops.project_back, RowShape(rim=rim_of(x)), True, x, k)


def mobius_add(x: Tensor, y: Tensor, k: Tensor) -> RowCall:
    shape = RowShape(further=1, y_sign=1, rim=rim_of(x))
    return RowCall(point_ops.mobius_add, point_ops.mobius_add_back, shape, True, x, k, y)


def dist(x: Tensor, y: Tensor, k: Tensor | None) -> RowCall:
    return RowCall(point_ops.dist, point_ops.dist_back, distance_shape(k), True, x, k, y)


def fuse(x: Tensor, lam: Tensor, k: Tensor) -> RowCall:
    return _fusion(x, lam, k, None, tangent=False)


def fuse_tangent(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None) -> RowCall:
    return _fusion(v, lam, k, bias, tangent=True)


def lift(v: Tensor, k: Tensor) -> RowCall:
    """From `[N, 1, d]` to `[N, M, d]`."""
    shape = RowShape(1, len(k), len(k))
    return RowCall(point_ops.lift, point_ops.lift_back, shape, v.dtype == torch.float64, v, k)


def distance_shape(k: Tensor | None) -> RowShape:
    return RowShape(outputs=0, further=1, y_sign=-1, unit=0.5 if k is None else 1.0)


def _fusion(x: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None, *, tangent: bool) -> RowCall:
    shape = RowShape(x.shape[1], len(k), len(k), has_bias=bias is not None, tangent=tangent)
    double = x.dtype == torch.float64 or x.shape[2] == 1  # where the Gram matrix is singular
    return RowCall(fusion.fuse, fusion.fuse_back, shape, double, x, k, bias, lam)


def rim_of(x: Tensor) -> Limit:
    radius = 1 - (1e-5 if x.dtype == torch.float64 else 4e-3)
    return Limit(-radius * radius, math.inf)
