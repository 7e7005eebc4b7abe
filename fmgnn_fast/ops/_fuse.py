"""The exchange between manifolds. docs/formulas.md defines lift, cap and move."""

from torch import Tensor

from fmgnn_fast._checks import check_floats
from fmgnn_fast.ops._arguments import Curvatures, curvatures
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
def fuse(x: Tensor, lam: Tensor, k: Curvatures) -> Tensor:
    """Move each manifold's point by what the others hold, as in FMGNN (Deng et al., 2023).

    From `f_m = h_m = cap_m(x_m)`, for each `n ≠ m` in rising order:

        f_m = move_m(f_m, lam[n, m] log_n(h_n))

    `move` is a Möbius sum and `cap` a limit on a point's length. docs/formulas.md defines both.

    Args:
        x: `[N, M, d]`, each node's point in each manifold.
        lam: `[M, M]`, the share of manifold n in manifold m. The diagonal is not used.
        k: the M curvatures, 1 to 4 of them.

    Returns:
        The points f, `[N, M, d]`.

    Examples:
        In flat space a move is a sum.

        >>> x = torch.tensor([[[1.0, 0.0], [0.0, 2.0]]])
        >>> ops.fuse(x, torch.full((2, 2), 0.5), [0.0, 0.0])
        tensor([[[1.0000, 1.0000],
                 [0.5000, 2.0000]]])
    """
    check_floats(x=x, lam=lam)
    return RUN["fuse"](x, lam, curvatures(k, x))


@takes_shards
def fuse_tangent(v: Tensor, lam: Tensor, k: Curvatures, bias: Tensor | None = None) -> Tensor:
    """`expmap0`, a bias, `fuse` and `logmap0` in one pass: the middle of an FMGNN layer.

    It runs `fuse` from `h_m = move_m(lift_m(v_m), bias)`, where `lift` is `expmap0` with a limit
    on the length. docs/formulas.md defines both.

    Args:
        v: tangent vectors at the origin, `[N, M, d]`, or `[N, 1, d]` if all manifolds share them.
        lam: `[M, M]`, as in `fuse`.
        k: the M curvatures, 1 to 4 of them.
        bias: `[d]`, a tangent vector at the origin.

    Returns:
        The tangent vectors `log_m(f_m)`, `[N, M, d]`.

    Examples:
        On a line through the origin, every geometry adds lengths: 0.2 + 0.5 · 0.2.

        >>> ops.fuse_tangent(torch.tensor([[[0.2, 0.0]]]), torch.full((2, 2), 0.5), [-1.0, 1.0])
        tensor([[[0.3000, 0.0000],
                 [0.3000, 0.0000]]])
    """
    check_floats(v=v, lam=lam, **({} if bias is None else {"bias": bias}))
    return RUN["fuse_tangent"](v, lam, curvatures(k, v), bias)
