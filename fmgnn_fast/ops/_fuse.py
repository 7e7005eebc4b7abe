"""The exchange between manifolds. docs/formulas.md defines lift, cap and move."""

from torch import Tensor

from fmgnn_fast._checks import check_floats
from fmgnn_fast.ops._arguments import Curvatures, curvatures
from fmgnn_fast.ops._registry import RUN


def fuse(x: Tensor, lam: Tensor, k: Curvatures) -> Tensor:
    """Move each manifold's point by what the others hold: points `[N, M, d]` in and out.

    From `f_m = h_m = cap_m(x_m)`, for `n ≠ m` ascending: `f_m = move_m(f_m, lam[n, m] log_n(h_n))`.
    `lam` is `[M, M]`, its diagonal unused; `k` holds the M curvatures.
    """
    check_floats(x=x, lam=lam)
    return RUN["fuse"](x, lam, curvatures(k, x))


def fuse_tangent(v: Tensor, lam: Tensor, k: Curvatures, bias: Tensor | None = None) -> Tensor:
    """`fuse` from `h_m = move_m(lift_m(v_m), bias)` to `log_m(f_m)`, `[N, M, d]`.

    `v` is `[N, M, d]`, or `[N, 1, d]` if all manifolds share it; `bias` is `[d]`.
    """
    check_floats(v=v, lam=lam, **({} if bias is None else {"bias": bias}))
    return RUN["fuse_tangent"](v, lam, curvatures(k, v), bias)
