"""Maps on one manifold, in geoopt's conventions. Leading dimensions broadcast."""

from torch import Tensor

from fmgnn_fast.ops._arguments import Curvature
from fmgnn_fast.ops._rows import row_op


def expmap0(v: Tensor, k: Curvature) -> Tensor:
    """The exponential map at the origin, `tan_k(‖v‖) v/‖v‖`, as geoopt's `Stereographic.expmap0`.

    `tan_k(r)` is `tanh(√-k r)/√-k` in a ball, `r` in flat space and `tan(√k r)/√k` on a sphere.

    Args:
        v: tangent vectors at the origin, `[..., d]`.
        k: the curvature: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`, kept inside a ball as by `project`.

    Examples:
        >>> [ops.expmap0(torch.tensor([0.5]), k) for k in (-1.0, 0.0, 1.0)]
        [tensor([0.4621]), tensor([0.5000]), tensor([0.5463])]
        >>> ops.expmap0(torch.tensor([0.5]), torch.tensor([[-1.0], [1.0]]))
        tensor([[0.4621],
                [0.5463]])
    """
    return row_op("expmap0", v, k=k)


def logmap0(x: Tensor, k: Curvature) -> Tensor:
    """The inverse of `expmap0`, `artan_k(‖x‖) x/‖x‖`, as geoopt's `Stereographic.logmap0`.

    Args:
        x: points `[..., d]`.
        k: the curvature: one number, or `[..., 1]` for each row's own.

    Returns:
        Tangent vectors at the origin, `[..., d]`.

    Examples:
        >>> ops.logmap0(ops.expmap0(torch.tensor([0.3, -0.4]), -1.0), -1.0)
        tensor([ 0.3000, -0.4000])
    """
    return row_op("logmap0", x, k=k)


def project(x: Tensor, k: Curvature) -> Tensor:
    """Shorten points in a ball to the radius `(1 - ε)/√-k` if they are longer, as geoopt does.

    ε is 1e-5 in float64 and 4e-3 in the other dtypes. For `k >= 0` nothing changes.

    Args:
        x: points `[..., d]`.
        k: the curvature: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`.

    Examples:
        >>> ops.project(torch.tensor([[0.5, 0.0], [3.0, 0.0]]), -1.0)
        tensor([[0.5000, 0.0000],
                [0.9960, 0.0000]])
    """
    return row_op("project", x, k=k)


def mobius_add(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """The Möbius sum `x ⊕ y` (Ganea et al., 2018), which does not commute.

    It is where `y` ends as the origin moves to `x`:

        x ⊕ y = ((1 - 2k⟨x,y⟩ - k‖y‖²) x + (1 + k‖x‖²) y) / (1 - 2k⟨x,y⟩ + k²‖x‖²‖y‖²)

    Args:
        x: points `[..., d]`.
        y: points `[..., d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature: one number, or `[..., 1]` for each row's own.

    Returns:
        Points `[..., d]`, kept inside a ball as by `project`.

    Examples:
        >>> half = torch.tensor([0.5, 0.0])
        >>> ops.mobius_add(half, half, -1.0)
        tensor([0.8000, 0.0000])
    """
    return row_op("mobius_add", x, y, k=k)
