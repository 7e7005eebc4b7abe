"""Signed distances to hyperplanes: one matrix product, and one scalar function of its result."""

from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, as_rows, check_points, curvature, with_shape
from fmgnn_fast.ops._axes import distances
from fmgnn_fast.ops._derivatives import is_beyond_kernels
from fmgnn_fast.ops._linear import linear, suits_the_kernel
from fmgnn_fast.ops._matmul import quick_matmul
from fmgnn_fast.ops._precision import outside_autocast, unrounded, widened
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op
from fmgnn_fast.ops._sharding import takes_shards


@takes_shards
def dist2plane(x: Tensor, p: Tensor, a: Tensor, k: Curvature, *, scaled: bool = False) -> Tensor:
    """Signed distances from points to K hyperplanes (Ganea et al., 2018), with no `[N, K, d]`.

    A distance is `arsin_k(λ(z) ⟨z, a⟩/‖a‖)`, for `z = (-p) ⊕ x` and `λ(z) = 2/(1 + k‖z‖²)`.

    Args:
        x: points `[..., d]`.
        p: `[K, d]`, a point on each plane.
        a: `[K, d]`, each plane's normal, which points to its positive side.
        k: the curvature.
        scaled: multiply each plane's distances by `‖a‖`.

    Returns:
        The distances, `[..., K]`.

    Examples:
        >>> x, normal = torch.tensor([[0.5, 0.0], [-0.5, 0.0]]), torch.tensor([[1.0, 0.0]])
        >>> ops.dist2plane(x, torch.zeros(1, 2), normal, -1.0)
        tensor([[ 1.0986],
                [-1.0986]])
    """
    _checks.check_floats(x=x, p=p, a=a)
    check_points("x", x)
    width = x.shape[-1]
    _checks.check_shape("p", p, p.dim() == 2 and p.shape[1] == width, "[K, {}]", width)
    _checks.check_shape("a", a, a.shape == p.shape, "[K, d], that of p")
    k, rows = curvature(k, x), widened(as_rows(x))
    p, a = p.to(k.dtype), a.to(k.dtype)  # 1 + k‖p‖² cancels near the boundary
    units, norms = _units_and_norms(a)
    conformal_denom = (1 + k * p.square().sum(1, keepdim=True)).clamp_min(2**-54)
    offsets = 2 * (p * units).sum(1, keepdim=True) / conformal_denom
    normals = (units - k * offsets * p).to(rows.dtype)
    scales = norms.to(rows.dtype) if scaled else rows.new_ones(p.shape[0])
    products = _products(rows, normals)
    out = RUN["plane_logits"](rows, products, scales, offsets[:, 0].to(rows.dtype), k, "ganea")
    return _shaped_like(x, out)


def broadcast_dist2plane(x: Tensor, p: Tensor, a: Tensor, k: Curvature, scaled: bool) -> Tensor:
    """`dist2plane` for three arguments `[..., d]` that broadcast. Not public: geoopt offers it."""
    for name, value in ("x", x), ("p", p), ("a", a):
        _checks.check_dense(name, value)

    def of_rows(points: Tensor, planes: Tensor) -> Tensor:
        through, normals = widened(planes).chunk(2, -1)
        moved = row_op("mobius_sum", -through, widened(points), k=k, project=False)
        units, norms = _units_and_norms(normals)
        products = (moved * units).sum(-1)
        rows = moved.expand(*products.shape, moved.shape[-1])
        to_plane = rows.new_ones(1), rows.new_zeros(1), curvature(k, x), "ganea"
        out = RUN["plane_logits"](as_rows(rows), products.reshape(-1, 1), *to_plane)
        return (out.view_as(products) * norms if scaled else out.view_as(products)).to(x.dtype)

    def of_all_pairs(points: Tensor, planes: Tensor) -> Tensor:
        if points.shape[0] != 1:
            return of_rows(points[:, :, None], planes[:, None])
        through, normals = planes.squeeze(0).chunk(2, -1)
        return dist2plane(points, through, normals, k, scaled=scaled)

    return distances(of_rows, of_all_pairs, x, torch.cat(torch.broadcast_tensors(p, a), -1))


def plane_logits(
    x: Tensor,
    normals: Tensor,
    offsets: Tensor | None,
    k: Curvature,
    *,
    form: str = "hnn",
    to_point: bool = False,
) -> Tensor:
    """The logits `[..., K]` of HNN++, or of the Lorentz model, for normals `[d, K]`.

    `to_point` ends with the point of the Poincaré linear layer. Not public: the layers offer it.
    """
    _checks.check_floats(x=x, weight=normals)
    width, count = normals.shape
    _checks.check_shape("x", x, x.shape[-1:] == (width,), "[..., {}]", width)
    k, rows, normals = curvature(k, x), widened(as_rows(x)), widened(normals)
    offsets = rows.new_zeros(count) if offsets is None else offsets
    is_large = rows.dtype == normals.dtype and not suits_the_kernel(rows, normals)
    if is_large and _checks.is_plain((rows, normals)):
        _checks.check_device("weight", normals.device, "x", rows)
        products, squares = _ProductsAndSquares.apply(rows, normals)
    else:
        products, squares = _products(rows, normals.T), normals.square().sum(0)
    run = RUN["plane_point" if to_point else "plane_logits"]
    return _shaped_like(x, run(rows, products, squares, offsets, k, form))


class _ProductsAndSquares(torch.autograd.Function):
    """After the product, backward takes one pass over the normals. Autograd would take four."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, normals)
        return unrounded(quick_matmul, rows, normals), normals.square().sum(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, normals), (d_products, d_squares) = ctx.saved_tensors, grads
        matmul = torch.mm if is_beyond_kernels(d_products) else quick_matmul
        d_rows = d_normals = None
        if ctx.needs_input_grad[0]:
            d_rows = unrounded(matmul, d_products, normals.T)
        if ctx.needs_input_grad[1]:
            if normals.is_contiguous():
                d_normals = unrounded(matmul, rows.T, d_products)
            else:  # a gradient in another layout than its parameter's would be copied
                d_normals = unrounded(matmul, d_products.T, rows).T
            d_normals.addcmul_(normals, d_squares, value=2)
        return d_rows, d_normals


def _products(rows: Tensor, normals: Tensor) -> Tensor:
    """Multiplies points and normals with all their digits, which cancel for a point near its plane.

    The CPU's kernel never rounds its operands.
    """
    is_exact = rows.dtype == normals.dtype and suits_the_kernel(rows, normals)
    if is_exact and not _checks.is_transformed():
        return outside_autocast(linear, rows, normals)
    return unrounded(linear, rows, normals)


def _units_and_norms(a: Tensor) -> tuple[Tensor, Tensor]:
    norms = torch.linalg.vector_norm(a, dim=-1)
    return a / norms.clamp_min(1e-15)[..., None], norms


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return with_shape(rows.to(x.dtype), (*x.shape[:-1], rows.shape[1]))
