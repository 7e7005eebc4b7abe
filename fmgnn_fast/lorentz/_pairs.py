"""Functions of all pairs of a point of `x` and a point of `y`."""

from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._peers import Group, sharing_errors, uncompiled, unless_alone
from fmgnn_fast.lorentz._points import hyperbolic
from fmgnn_fast.lorentz._shared_loss import LOSS, shared_loss
from fmgnn_fast.ops._arguments import Curvature, curvature, scalar
from fmgnn_fast.ops._distances import all_pairs
from fmgnn_fast.ops._precision import for_a_loss
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
def cdist(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """`lorentz.dist` between all pairs of points, with no `[N, K, d]` in memory.

    Args:
        x: points `[..., N, d]`.
        y: points `[..., K, d]`, whose leading dimensions broadcast with those of `x`.
        k: the curvature, at most 0.

    Returns:
        The distances, `[..., N, K]`.

    Examples:
        >>> x = lorentz.expmap0(torch.tensor([[10.0], [10.5]]), -1.0)
        >>> lorentz.cdist(x, x, -1.0)
        tensor([[0.0000, 0.5000],
                [0.5000, 0.0000]])
    """
    _checks.check_floats(x=x)
    return all_pairs("lorentz_space_cdist", x, y, curvature(hyperbolic(k), x))


@takes_shards
def contrastive_loss(
    x: Tensor,
    y: Tensor,
    k: Curvature,
    scale: float | Tensor = 1.0,
    *,
    reduction: str = "mean",
    group: Group | None = None,
) -> Tensor:
    """MERU's loss: the cross-entropy of matching row i of `x` with row i of `y`, both ways.

    The logits are `-scale * cdist(x, y, k)`, and `[N, N]` is never held: each tile of distances
    goes straight into the running sums of both softmaxes, and backward forms it again.

    With a `group`, the batch is the rows of all its processes, which may each give any number, or
    none. Each gets its own rows of the losses, or the mean of the whole batch. Gradients are those
    of the sum of all processes' results, so under DDP the mean trains as one process would.

    Args:
        x: points `[N, d]`.
        y: points `[N, d]`.
        k: the curvature, at most 0.
        scale: the inverse temperature. A tensor gets a gradient.
        reduction: `"mean"` or `"none"`.
        group: a process group, such as `torch.distributed.group.WORLD`. All its processes must
            make this call with the same `k` and `scale`, and all must run its backward pass.

    Returns:
        The mean, or `[N, 2]`: the loss of finding `y[i]` for `x[i]`, then `x[i]` for `y[i]`.

    Examples:
        >>> x = lorentz.expmap0(torch.tensor([[0.0], [1.0]]), -1.0)
        >>> lorentz.contrastive_loss(x, x, -1.0)  # log(1 + 1/e)
        tensor(0.3133)
    """
    if group is not None:
        return uncompiled(_over_group)(x, y, k, scale, reduction, group)
    k, scale = _checked_numbers(x, y, k, scale, reduction)
    losses = RUN[LOSS](for_a_loss(x), for_a_loss(y), k, scale, None)
    return losses.mean() if reduction == "mean" else losses


def _over_group(
    x: Tensor, y: Tensor, k: Curvature, scale: float | Tensor, reduction: str, group: Group
) -> Tensor:
    if unless_alone(group) is None:
        return contrastive_loss(x, y, k, scale, reduction=reduction)
    with sharing_errors(group):
        k, scale = _checked_numbers(x, y, k, scale, reduction)
    return shared_loss(x, y, k, scale, reduction, group)


def _checked_numbers(
    x: Tensor, y: Tensor, k: Curvature, scale: float | Tensor, reduction: str
) -> tuple[Tensor, Tensor]:
    """Checks the loss's arguments, and returns `k` and the scale as its op takes them."""
    _checks.check_floats(x=x, y=y)
    _checks.check_shape("x", x, x.dim() == 2, "[N, d]")
    _checks.check_shape("y", y, y.shape == x.shape, "[N, d], a match for each row of x")
    _checks.check_choice("reduction", reduction, ("mean", "none"))
    return curvature(hyperbolic(k), x), scalar("scale", scale, x)
