"""The hyperboloid `⟨x,x⟩ = -k`: its `k` is the squared radius, and coordinate 0 is the time."""

from functools import partial

import geoopt
import torch.nn.functional as F
from geoopt.manifolds.base import ScalingInfo
from torch import Tensor

from fmgnn_fast.geoopt._adapt import check_one_curvature, on_kernels
from fmgnn_fast.geoopt._lorentz_pairs import all_pairs
from fmgnn_fast.ops._arguments import is_by_row
from fmgnn_fast.ops._axes import distances, to_numbers, to_vectors
from fmgnn_fast.ops._derivatives import squared_distance
from fmgnn_fast.ops._rows import row_op


@on_kernels
class Lorentz(geoopt.Lorentz):
    """`geoopt.Lorentz` on the kernels, with its arguments, methods and checkpoint keys.

    As in geoopt, `k > 0` is the squared radius, so the curvature is `-1/k`. Coordinate 0 is the
    time, `⟨u, v⟩ = -u₀v₀ + Σ uᵢvᵢ`, and points have `⟨x, x⟩ = -k`. With `q = -⟨x, y⟩/k - 1` and
    `a = arcosh(1 + q)`:

        projx(x)            x with x₀ = √(k + Σ xᵢ²)
        egrad2rgrad(x, u)   w + ⟨x, w⟩ x/k, where w is u with u₀ negated
        expmap(x, u), retr  cosh(t) x + sinh(t) u/t, with t = √(⟨u, u⟩/k)
        dist(x, y)          √k a
        logmap(x, y)        (y - (1 + q) x) a/sinh(a)
        transp(x, y, v)     v + ⟨y, v⟩ (x + y)/(k (q + 2))

    The methods that end in 0 start from the origin `(√k, 0, …)`. Beyond 0.044 radii, `dist0` reads
    `x₀` alone, as geoopt's does. Off the hyperboloid the kernels extend these formulas as geoopt
    does, so the Euclidean gradients agree too. A `k` of shape `[..., 1]` gives each row or head its
    own radius, in all methods but `cdist`.

    Examples:
        >>> hyperboloid = fmgnn_fast.geoopt.Lorentz()
        >>> hyperboloid.expmap0(torch.tensor([0.0, 1.0]))  # cosh 1, sinh 1
        tensor([1.5431, 1.1752])
    """

    __scaling__ = geoopt.Lorentz.__scaling__.copy()

    def expmap(
        self, x: Tensor, u: Tensor, *, norm_tan: bool = True, project: bool = True, dim: int = -1
    ) -> Tensor:
        expmap = partial(row_op, "lorentz_expmap", project=project, to_tangent=norm_tan)
        return to_vectors(expmap, x, u, dim=dim, k=self.k)

    retr = expmap

    def expmap0(self, u: Tensor, *, project: bool = True, dim: int = -1) -> Tensor:
        expmap = partial(_from_origin, "lorentz_expmap", project=project)
        return to_vectors(expmap, u, dim=dim, k=self.k)

    def logmap(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "lorentz_logmap"), x, y, dim=dim, k=self.k)

    def logmap0(self, y: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(_from_origin, "lorentz_logmap"), y, dim=dim, k=self.k)

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "lorentz_project"), x, dim=dim, k=self.k)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        return to_numbers(_dist, x, y, dim=dim, keepdim=keepdim, k=self.k)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        dist2 = partial(squared_distance, _dist, _inner, k=self.k)
        return to_numbers(dist2, x, y, dim=-1, keepdim=keepdim)

    @__scaling__(ScalingInfo(1))
    def cdist(self, x: Tensor, y: Tensor) -> Tensor:
        """All distances `[..., N, K]` between points `[..., N, d]` and `[..., K, d]`.

        Examples:
            >>> hyperboloid = fmgnn_fast.geoopt.Lorentz()
            >>> x = hyperboloid.expmap0(torch.tensor([[0.0, 0.25], [0.0, 1.75]]))
            >>> hyperboloid.cdist(x, x)
            tensor([[0.0000, 1.5000],
                    [1.5000, 0.0000]])
        """
        check_one_curvature(self)
        return Lorentz.dist(self, x.unsqueeze(-2), y.unsqueeze(-3))

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        dist = partial(row_op, "lorentz_dist0")
        return to_numbers(dist, x, dim=dim, keepdim=keepdim, k=self.k)

    def transp(self, x: Tensor, y: Tensor, v: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "lorentz_transp"), x, y, v, dim=dim, k=self.k)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(_from_origin, "lorentz_transp"), y, u, dim=dim, k=self.k)

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(row_op, "lorentz_egrad2rgrad"), x, u, dim=dim, k=self.k)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        inner = partial(row_op, "lorentz_inner", k=1.0)
        return to_numbers(inner, u, u if v is None else v, dim=dim, keepdim=keepdim)


def _dist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    if is_by_row(k):
        return row_op("lorentz_dist", x, y, k=k)
    return distances(partial(row_op, "lorentz_dist", k=k), partial(all_pairs, k=k), x, y)


def _inner(x: Tensor, u: Tensor, v: Tensor, k: Tensor) -> Tensor:
    return row_op("lorentz_inner", u, v, k=1.0)


def _from_origin(name: str, *vectors: Tensor, k: Tensor, **flags: bool) -> Tensor:
    like = vectors[0]
    origin = F.pad((k if is_by_row(k) else k.reshape(1)).to(like).sqrt(), (0, like.shape[-1] - 1))
    return row_op(name, origin, *vectors, k=k, **flags)
