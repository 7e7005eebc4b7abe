"""The exchange between manifolds. docs/formulas.md defines lift, cap and move."""

from torch import Tensor

from fmgnn_fast._checks import check_floats, check_shape
from fmgnn_fast.ops._arguments import Curvatures, check_states, curvatures
from fmgnn_fast.ops._registry import define_op

# x: [N, M, d]; v: that or [N, 1, d]; lam: [M, M]; k: [M]; bias: [d]
_fuse = define_op("fuse", "Tensor x, Tensor lam, Tensor k", lambda x, lam, k: x.shape)
_fuse_tangent = define_op(
    "fuse_tangent",
    "Tensor v, Tensor lam, Tensor k, Tensor? bias",
    lambda v, lam, k, bias: (v.shape[0], k.shape[0], v.shape[2]),
)


def fuse(x: Tensor, lam: Tensor, k: Curvatures) -> Tensor:
    """Move each manifold's point by what the others hold: points `[N, M, d]` in and out.

    From `f_m = h_m = cap_m(x_m)`, for `n ≠ m` ascending: `f_m = move_m(f_m, lam[n, m] log_n(h_n))`.
    `lam` is `[M, M]`, its diagonal unused; `k` holds the M curvatures.
    """
    check_floats(x=x, lam=lam)
    k = curvatures(k, x)
    check_states("x", x, len(k))
    _check_lam(lam, len(k))
    return _fuse(x, lam, k)


def fuse_tangent(v: Tensor, lam: Tensor, k: Curvatures, bias: Tensor | None = None) -> Tensor:
    """`fuse` from `h_m = move_m(lift_m(v_m), bias)` to `log_m(f_m)`, `[N, M, d]`.

    `v` is `[N, M, d]`, or `[N, 1, d]` if all manifolds share it; `bias` is `[d]`.
    """
    check_floats(v=v, lam=lam, **({} if bias is None else {"bias": bias}))
    k = curvatures(k, v)
    check_states("v", v, len(k), may_share=True)
    _check_lam(lam, len(k))
    if bias is not None:
        check_shape("bias", bias, bias.shape == v.shape[2:], "[d] = [{}]", v.shape[2])
    return _fuse_tangent(v, lam, k, bias)


def _check_lam(lam: Tensor, count: int) -> None:
    check_shape("lam", lam, lam.shape == (count, count), "[M, M] = [{0}, {0}]", count)
