"""Maps on one manifold, in geoopt's conventions. Leading dimensions broadcast."""

from collections.abc import Callable

from torch import Tensor

from fmgnn_fast._checks import check_floats
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    check_points,
    curvature,
    with_shape,
)
from fmgnn_fast.ops._registry import define_op

# x, y: [N, d]; k: [1]
_expmap0 = define_op("expmap0", "Tensor v, Tensor k", lambda v, k: v.shape)
_logmap0 = define_op("logmap0", "Tensor x, Tensor k", lambda x, k: x.shape)
_project = define_op("project", "Tensor x, Tensor k", lambda x, k: x.shape)
_mobius_add = define_op("mobius_add", "Tensor x, Tensor y, Tensor k", lambda x, y, k: x.shape)


def expmap0(v: Tensor, k: Curvature) -> Tensor:
    """The point `tan_k(‖v‖) v/‖v‖` for tangent vectors `[..., d]` at the origin, projected."""
    return _radial(_expmap0, "v", v, k)


def logmap0(x: Tensor, k: Curvature) -> Tensor:
    """The tangent vector `artan_k(‖x‖) x/‖x‖` at the origin, for points `[..., d]`."""
    return _radial(_logmap0, "x", x, k)


def project(x: Tensor, k: Curvature) -> Tensor:
    """Shorten points `[..., d]` in a ball to the radius `(1 - ε)/√-k`, if they are longer.

    ε is 1e-5 in float64 and 4e-3 in the other dtypes. For `k >= 0` nothing changes.
    """
    return _radial(_project, "x", x, k)


def mobius_add(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """The Möbius sum of points `[..., d]`, projected.

    `((1 - 2k⟨x,y⟩ - k‖y‖²) x + (1 + k‖x‖²) y) / (1 - 2k⟨x,y⟩ + k²‖x‖²‖y‖²)`
    """
    check_floats(x=x, y=y)
    x, y = broadcast_leading(x, y, 1)
    return with_shape(_mobius_add(as_rows(x), as_rows(y), curvature(k, x)), x.shape)


def _radial(op: Callable[..., Tensor], name: str, x: Tensor, k: Curvature) -> Tensor:
    check_floats(**{name: x})
    check_points(name, x)
    return with_shape(op(as_rows(x), curvature(k, x)), x.shape)
