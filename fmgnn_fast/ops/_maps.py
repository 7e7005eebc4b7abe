"""Maps on one manifold, in geoopt's conventions. Leading dimensions broadcast."""

from torch import Tensor

from fmgnn_fast.ops._arguments import Curvature
from fmgnn_fast.ops._rows import row_op


def expmap0(v: Tensor, k: Curvature) -> Tensor:
    """The point `tan_k(‖v‖) v/‖v‖` for tangent vectors `[..., d]` at the origin, projected."""
    return row_op("expmap0", v, k=k)


def logmap0(x: Tensor, k: Curvature) -> Tensor:
    """The tangent vector `artan_k(‖x‖) x/‖x‖` at the origin, for points `[..., d]`."""
    return row_op("logmap0", x, k=k)


def project(x: Tensor, k: Curvature) -> Tensor:
    """Shorten points `[..., d]` in a ball to the radius `(1 - ε)/√-k`, if they are longer.

    ε is 1e-5 in float64 and 4e-3 in the other dtypes. For `k >= 0` nothing changes.
    """
    return row_op("project", x, k=k)


def mobius_add(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """The Möbius sum of points `[..., d]`, projected.

    `((1 - 2k⟨x,y⟩ - k‖y‖²) x + (1 + k‖x‖²) y) / (1 - 2k⟨x,y⟩ + k²‖x‖²‖y‖²)`
    """
    return row_op("mobius_add", x, y, k=k)
