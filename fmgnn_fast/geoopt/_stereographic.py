"""The κ-stereographic model, with its ball and its projected sphere."""

from functools import partial

import geoopt
import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.geoopt._adapt import distances, to_numbers, to_vectors, with_one_curvature
from fmgnn_fast.ops._rows import row_op


@with_one_curvature
class Stereographic(geoopt.Stereographic):
    """`geoopt.Stereographic` on the kernels."""

    def expmap0(self, u: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        return to_vectors(partial(_expmap0, k=self.k, project=project), u, dim=dim)

    def logmap0(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(ops.logmap0, k=self.k), x, dim=dim)

    def expmap(self, x: Tensor, u: Tensor, *, project: bool = True, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "expmap", k=self.k, project=project), x, u, dim=dim)

    def logmap(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "logmap", k=self.k), x, y, dim=dim)

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(ops.project, k=self.k), x, dim=dim)

    def retr(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "retr", k=self.k), x, u, dim=dim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        return to_numbers(partial(_dist, k=self.k), x, y, dim=dim, keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        return to_numbers(partial(_dist, k=self.k), x, y, dim=dim, keepdim=keepdim).square()

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        from_origin = partial(ops.dist, y=x.new_zeros(x.shape[dim]), k=self.k)
        return to_numbers(from_origin, x, dim=dim, keepdim=keepdim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "transp", k=self.k), x, y, v, dim=dim)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "transp0", k=self.k), y, u, dim=dim)

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "egrad2rgrad", k=self.k), x, u, dim=dim)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        inner = partial(row_op, "inner", k=self.k)
        return to_numbers(inner, x, u, u if v is None else v, dim=dim, keepdim=keepdim)

    def mobius_add(self, x: Tensor, y: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        return to_vectors(partial(row_op, "mobius_sum", k=self.k, project=project), x, y, dim=dim)

    def mobius_scalar_mul(
        self, r: Tensor, x: Tensor, *, dim: int = -1, project: bool = True
    ) -> Tensor:
        if not isinstance(r, Tensor):
            r = torch.tensor(r, dtype=torch.float64)
        if r.dim() <= x.dim() and r.numel() == 1:
            scale = partial(row_op, "mobius_scalar_mul", k=self.k, r=r, project=project)
            return to_vectors(scale, x, dim=dim)
        return self.expmap0(r * self.logmap0(x, dim=dim), dim=dim, project=project)

    def mobius_matvec(self, m: Tensor, x: Tensor, *, dim: int = -1, project: bool = True) -> Tensor:
        if m.dim() > 2 and dim != -1:
            raise RuntimeError("a batch of matrices m needs dim=-1")
        v = self.logmap0(x.movedim(dim, -1))
        product = v @ m.T if m.dim() == 2 else (m @ v.unsqueeze(-1)).squeeze(-1)
        return self.expmap0(product, project=project).movedim(-1, dim)


class PoincareBall(Stereographic, geoopt.PoincareBall):
    """`geoopt.PoincareBall` on the kernels."""


class SphereProjection(Stereographic, geoopt.SphereProjection):
    """`geoopt.SphereProjection` on the kernels."""


def _expmap0(u: Tensor, k: Tensor, project: bool) -> Tensor:
    if project:
        return ops.expmap0(u, k)
    return row_op("expmap", u.new_zeros(u.shape[-1]), u, k=k, project=False)


def _dist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return distances(partial(ops.dist, k=k), partial(ops.cdist, k=k), x, y)
