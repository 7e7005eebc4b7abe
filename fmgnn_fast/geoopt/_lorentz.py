"""The hyperboloid `⟨x,x⟩ = -k`: its `k` is the squared radius, and coordinate 0 is the time."""

from functools import partial

import geoopt
import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.geoopt._adapt import distances, to_numbers, to_vectors, with_one_curvature
from fmgnn_fast.ops._methods import method

_CLOSE_SINH = 0.044  # where the row kernels, near the origin, also leave geoopt's formula


@with_one_curvature
class Lorentz(geoopt.Lorentz):
    """`geoopt.Lorentz` on the kernels."""

    def expmap(
        self, x: Tensor, u: Tensor, *, norm_tan: bool = True, project: bool = True, dim: int = -1
    ) -> Tensor:
        expmap = partial(method, "lorentz_expmap", k=self.k, project=project, to_tangent=norm_tan)
        return to_vectors(expmap, x, u, dim=dim)

    retr = expmap

    def expmap0(self, u: Tensor, *, project: bool = True, dim: int = -1) -> Tensor:
        expmap = partial(_from_origin, "lorentz_expmap", k=self.k, project=project)
        return to_vectors(expmap, u, dim=dim)

    def logmap(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(method, "lorentz_logmap", k=self.k), x, y, dim=dim)

    def logmap0(self, y: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(_from_origin, "lorentz_logmap", k=self.k), y, dim=dim)

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(method, "lorentz_project", k=self.k), x, dim=dim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        of_rows, of_all = partial(method, "lorentz_dist", k=self.k), partial(_all_pairs, k=self.k)
        return to_numbers(partial(distances, of_rows, of_all), x, y, dim=dim, keepdim=keepdim)

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        dist = partial(_from_origin, "lorentz_dist", k=self.k)
        return to_numbers(dist, x, dim=dim, keepdim=keepdim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(method, "lorentz_transp", k=self.k), x, y, v, dim=dim)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(_from_origin, "lorentz_transp", k=self.k), y, u, dim=dim)

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return to_vectors(partial(method, "lorentz_egrad2rgrad", k=self.k), x, u, dim=dim)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        inner = partial(method, "lorentz_inner", k=1.0)
        return to_numbers(inner, u, u if v is None else v, dim=dim, keepdim=keepdim)


def _from_origin(name: str, *vectors: Tensor, k: Tensor, project: bool = True) -> Tensor:
    like = vectors[0]
    origin = F.pad(k.reshape(1).to(like).sqrt(), (0, like.shape[-1] - 1))
    return method(name, origin, *vectors, k=k, project=project)


def _all_pairs(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """Through the Poincaré ball of the same radius, which has the same distances."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    k = k.reshape(()).to(x.device, dtype)
    radius = k.sqrt()

    def in_ball(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        space = points[..., 1:].to(dtype)
        time = (k + torch.linalg.vector_norm(space, dim=-1, keepdim=True).square()).sqrt()
        offset = points[..., :1] - time
        return space * (radius / (time + radius)), time.detach(), offset - offset.detach()

    (p, x_time, x_offset), (q, y_time, y_offset) = in_ball(x), in_ball(y)
    out = ops.cdist(p, q, -1 / k)
    if x_offset.requires_grad or y_offset.requires_grad:
        # Zero, with the gradient across the hyperboloid that √k arcosh(-⟨x,y⟩/k) has.
        across = torch.cat([x_offset, x_time], -1) @ (torch.cat([y_time, y_offset], -1) / radius).mT
        sinh = F.threshold((out.detach() / radius.detach()).sinh_(), _CLOSE_SINH, torch.inf, True)
        out = torch.addcdiv(out, across.to(dtype), sinh)
    return out.to(x.dtype)
