"""Functions of all pairs of a point of `x` and a point of `y`."""

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.lorentz._points import hyperbolic
from fmgnn_fast.ops._arguments import Curvature, curvature, scalar
from fmgnn_fast.ops._distances import all_pairs
from fmgnn_fast.ops._precision import for_a_loss
from fmgnn_fast.ops._registry import RUN


def cdist(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """All distances `[..., N, K]` between points `[..., N, d]` and `[..., K, d]`."""
    _checks.check_floats(x=x)
    return all_pairs("lorentz_space_cdist", x, y, curvature(hyperbolic(k), x))


def contrastive_loss(
    x: Tensor, y: Tensor, k: Curvature, scale: float | Tensor = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of matching row i of `x [N, d]` with row i of `y [N, d]`, both ways.

    The logits are `-scale * cdist(x, y, k)`, and `[N, N]` is never held. With `reduction="none"`
    the result is `[N, 2]`: the loss of finding `y[i]` for `x[i]`, then `x[i]` for `y[i]`.
    """
    _checks.check_floats(x=x, y=y)
    _checks.check_shape("x", x, x.dim() == 2, "[N, d]")
    _checks.check_shape("y", y, y.shape == x.shape, "[N, d], a match for each row of x")
    _checks.check_choice("reduction", reduction, ("mean", "none"))
    k, scale = curvature(hyperbolic(k), x), scalar("scale", scale, x)
    losses = RUN["lorentz_space_contrastive_loss"](for_a_loss(x), for_a_loss(y), k, scale, None)
    return losses.mean() if reduction == "mean" else losses
