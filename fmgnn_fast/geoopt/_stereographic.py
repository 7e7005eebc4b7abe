"""The κ-stereographic model, with its ball and its projected sphere."""

from functools import partial

import geoopt
import torch
from geoopt.manifolds.base import ScalingInfo
from torch import Tensor

from fmgnn_fast import _checks, ops
from fmgnn_fast.geoopt._adapt import check_one_curvature, has_size_one, k_of, on_kernels
from fmgnn_fast.ops._arguments import Curvature, curvature, is_by_row
from fmgnn_fast.ops._axes import distances, to_numbers, to_vectors
from fmgnn_fast.ops._derivatives import squared_distance
from fmgnn_fast.ops._midpoint import midpoint_over
from fmgnn_fast.ops._planes import broadcast_dist2plane
from fmgnn_fast.ops._precision import widened
from fmgnn_fast.ops._rows import row_op


@on_kernels
class Stereographic(geoopt.Stereographic):
    """`geoopt.Stereographic` on the kernels, with its arguments, methods and checkpoint keys.

    With `⊕`, `exp_k` and `log_k` for `ops.mobius_add`, `ops.expmap0` and `ops.logmap0`, and
    `ρ(x) = 1 + k‖x‖²`:

        expmap(x, u)             x ⊕ exp_k(u/ρ(x))
        logmap(x, y)             ρ(x) log_k((-x) ⊕ y)
        transp(x, y, v)          gyr[y, -x] v · ρ(y)/ρ(x)
        transp0(y, v)            ρ(y) v
        egrad2rgrad(x, u)        ρ(x)² u/4
        inner(x, u, v)           4⟨u, v⟩/ρ(x)²
        retr(x, u)               project(x + u)
        mobius_scalar_mul(r, x)  exp_k(r log_k(x))
        mobius_matvec(m, x)      exp_k(m log_k(x))
        geodesic(t, x, y)        expmap(x, t logmap(x, y)), not projected

    where `gyr[a, b] v = -(a ⊕ b) ⊕ (a ⊕ (b ⊕ v))`. A `k` of shape `[..., 1]` gives each row or head
    its own curvature. `dist2plane` and `weighted_midpoint` then run in geoopt, and `cdist` raises.

    Examples:
        >>> space = fmgnn_fast.geoopt.Stereographic(k=-1.0)
        >>> x, y = torch.tensor([0.1, 0.2]), torch.tensor([-0.3, 0.4])
        >>> space.expmap(x, space.logmap(x, y))
        tensor([-0.3000,  0.4000])
    """

    __scaling__ = geoopt.Stereographic.__scaling__.copy()

    def expmap0(self, u: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        return to_vectors(_expmap0, u, dim=dim, k=k_of(self), project=project)

    def logmap0(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(ops.logmap0, x, dim=dim, k=k_of(self))

    def expmap(self, x: Tensor, u: Tensor, *, project: bool = True, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "expmap"), x, u, dim=dim, k=k_of(self), project=project)

    def logmap(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "logmap"), x, y, dim=dim, k=k_of(self))

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(ops.project, x, dim=dim, k=k_of(self))

    def retr(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "retr"), x, u, dim=dim, k=k_of(self))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        return to_numbers(_dist, x, y, dim=dim, keepdim=keepdim, k=k_of(self))

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        dist2, k = partial(squared_distance, _dist, partial(row_op, "inner")), k_of(self)
        k = k if is_by_row(k) else curvature(k, x)
        return to_numbers(dist2, x, y, dim=dim, keepdim=keepdim, k=k)

    @__scaling__(ScalingInfo(1))
    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        """All distances `[..., N, K]` between points `[..., N, d]` and `[..., K, d]`.

        Examples:
            >>> x = torch.tensor([[0.0], [0.5]])
            >>> fmgnn_fast.geoopt.PoincareBall().cdist(x, x)
            tensor([[0.0000, 1.0986],
                    [1.0986, 0.0000]])
        """
        check_one_curvature(self)
        return Stereographic.dist(self, x.unsqueeze(-2), y.unsqueeze(-3))

    def dist2plane(
        self,
        x: Tensor,
        p: Tensor,
        a: Tensor,
        *,
        dim: int = -1,
        keepdim: bool = False,
        signed: bool = False,
        scaled: bool = False,
    ) -> Tensor:
        to_planes = partial(broadcast_dist2plane, k=self.k, scaled=scaled)
        found = to_numbers(to_planes, x, p, a, dim=dim, keepdim=keepdim)
        return found if signed else found.abs()

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        return to_numbers(_dist0, x, dim=dim, keepdim=keepdim, k=k_of(self))

    def transp(self, x: Tensor, y: Tensor, v: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "transp"), x, y, v, dim=dim, k=k_of(self))

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "transp0"), y, u, dim=dim, k=k_of(self))

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "egrad2rgrad"), x, u, dim=dim, k=k_of(self))

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        inner, v = partial(row_op, "inner"), u if v is None else v
        return to_numbers(inner, x, u, v, dim=dim, keepdim=keepdim, k=k_of(self))

    def mobius_add(self, x: Tensor, y: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        return to_vectors(
            partial(row_op, "mobius_sum"), x, y, dim=dim, k=k_of(self), project=project
        )

    def mobius_scalar_mul(
        self, r: Tensor, x: Tensor, *, dim: int = -1, project: bool = True
    ) -> Tensor:
        if not isinstance(r, Tensor):
            r = torch.tensor(r, dtype=torch.float64)
        _checks.check_dense("r", r)
        keeps_dtype = r.numel() == 1 or torch.promote_types(r.dtype, x.dtype) == x.dtype
        if r.dim() <= x.dim() and keeps_dtype and has_size_one(r, dim, x.dim()):
            scale = partial(row_op, "mobius_scalar_mul")
            return to_vectors(scale, x, dim=dim, k=k_of(self), r=r, project=project)
        return self.expmap0(r * self.logmap0(x, dim=dim), dim=dim, project=project)

    def mobius_matvec(self, m: Tensor, x: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        _checks.check_dense("m", m)
        _checks.check_device("m", m.device, "x", x)
        if m.dim() > 2 and dim != -1:
            raise RuntimeError("a batch of matrices m needs dim=-1")
        v = self.logmap0(x, dim=dim).movedim(dim, -1)
        product = v @ m.T if m.dim() == 2 else (m @ v.unsqueeze(-1)).squeeze(-1)
        return self.expmap0(product.movedim(-1, dim), dim=dim, project=project)

    def geodesic(self, t: Tensor, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        if isinstance(t, Tensor):
            _checks.check_dense("t", t)
        return self.expmap(x, t * self.logmap(x, y, dim=dim), dim=dim, project=False)

    def weighted_midpoint(
        self,
        xs: Tensor,
        weights: Tensor | None = None,
        *,
        reducedim: list[int] | None = None,
        dim: int = -1,
        keepdim: bool = False,
        lincomb: bool = False,
        posweight: bool = False,
        project: bool = True,
    ) -> Tensor:
        k = self.k
        # Where k cannot be read, the sphere's steps run, and leave the other manifolds as they are.
        is_ball, is_known = isinstance(self, geoopt.PoincareBall), _checks.is_readable(k)
        spherical = not is_ball and (not (is_known or posweight) or bool(k > 0))
        if spherical and posweight:  # an antipode there is no mere change of sign
            options = {"reducedim": reducedim, "dim": dim, "keepdim": keepdim, "project": project}
            return super().weighted_midpoint(
                xs, weights, lincomb=lincomb, posweight=True, **options
            )
        if reducedim is None:
            reducedim = [axis for axis in range(xs.dim()) if axis != dim % xs.dim()]
        weights = None if weights is None else weights.unsqueeze(dim)
        middle = midpoint_over(xs, weights, k, reducedim, dim, project and not lincomb, posweight)
        if spherical:  # as geoopt, the midpoint or its antipode, whichever is nearer to the points
            ends = middle, _antipode(middle, k, dim)
            with torch.no_grad():
                lengths = [self.dist(end, xs, dim=dim, keepdim=True) for end in ends]
            farther = (lengths[0] - lengths[1]).sum(reducedim, keepdim=True) > 0
            middle = ends[1].where(farther & (k > 0), middle)
        if lincomb:
            points = xs.new_ones(()).expand(xs.narrow(dim, 0, 1).shape)
            shares = (
                points if weights is None else points * (weights.abs() if posweight else weights)
            )
            total = shares.sum(reducedim, keepdim=True)
            middle = self.mobius_scalar_mul(total, middle, dim=dim, project=project)
        return middle if keepdim else middle.squeeze(reducedim)


class PoincareBall(Stereographic, geoopt.PoincareBall):
    """`geoopt.PoincareBall` on the kernels: `Stereographic` with `k = -c`.

    Examples:
        >>> fmgnn_fast.geoopt.PoincareBall(c=1.0).dist0(torch.tensor([0.5, 0.0]))  # log 3
        tensor(1.0986)
    """


class SphereProjection(Stereographic, geoopt.SphereProjection):
    """`geoopt.SphereProjection` on the kernels: `Stereographic` with `k > 0`.

    Examples:
        >>> fmgnn_fast.geoopt.SphereProjection(k=1.0).dist0(torch.tensor([1.0, 0.0]))  # π/2
        tensor(1.5708)
    """


class StereographicExact(Stereographic, geoopt.StereographicExact):
    """`geoopt.StereographicExact` on the kernels: its retraction is the exponential map.

    Examples:
        >>> fmgnn_fast.geoopt.StereographicExact(k=-1.0).retr(torch.zeros(1), torch.ones(1))
        tensor([0.7616])
    """

    retr = Stereographic.expmap


class PoincareBallExact(StereographicExact, PoincareBall, geoopt.PoincareBallExact):
    """`geoopt.PoincareBallExact` on the kernels: its retraction is the exponential map.

    Examples:
        >>> fmgnn_fast.geoopt.PoincareBallExact().retr(torch.zeros(1), torch.ones(1))  # tanh 1
        tensor([0.7616])
    """


class SphereProjectionExact(StereographicExact, SphereProjection, geoopt.SphereProjectionExact):
    """`geoopt.SphereProjectionExact` on the kernels: its retraction is the exponential map.

    Examples:
        >>> fmgnn_fast.geoopt.SphereProjectionExact().retr(torch.zeros(1), torch.ones(1))  # tan 1
        tensor([1.5574])
    """


def _antipode(x: Tensor, k: Tensor, dim: int) -> Tensor:
    """The opposite point on a sphere. As in geoopt, the origin stays where it is."""
    scale = k.reshape(()) * widened(x).square().sum(dim, keepdim=True)
    return (-x / scale.where(scale > 0, 1)).to(x.dtype)


def _expmap0(u: Tensor, k: Curvature, project: bool) -> Tensor:
    if project:
        return ops.expmap0(u, k)
    return row_op("expmap", u.new_zeros(u.shape[-1]), u, k=k, project=False)


def _dist(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    if is_by_row(k):
        return ops.dist(x, y, k)
    return distances(partial(ops.dist, k=k), partial(ops.cdist, k=k), x, y)


def _dist0(x: Tensor, k: Curvature) -> Tensor:
    return ops.dist(x, x.new_zeros(x.shape[-1:]).expand_as(x), k)
