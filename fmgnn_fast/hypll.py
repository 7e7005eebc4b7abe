"""HypLL's ball on the kernels: change the import, and keep the model and its checkpoints."""

from functools import partial
from typing import Any

from torch import Tensor

try:
    from hypll.manifolds import poincare_ball
    from hypll.tensors import ManifoldTensor, TangentTensor
    from hypll.utils.tensor_utils import check_dims_with_broadcasting
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fmgnn_fast.hypll needs HypLL: install the extra, fmgnn-fast[hypll]", name="hypll"
    ) from error

from fmgnn_fast import ops
from fmgnn_fast.ops._axes import distances, to_numbers, to_vectors
from fmgnn_fast.ops._derivatives import squared_distance
from fmgnn_fast.ops._midpoint import midpoint_over
from fmgnn_fast.ops._planes import plane_logits
from fmgnn_fast.ops._rows import row_op

__all__ = ["PoincareBall"]


class PoincareBall(poincare_ball.PoincareBall):
    """`hypll.manifolds.poincare_ball.PoincareBall` on the kernels, with its arguments and methods.

    Its maps are those of `fmgnn_fast.geoopt.Stereographic` with `k = -c`. Arguments that HypLL
    refuses are handed to its own method, so they raise its errors.

    Examples:
        >>> from hypll.manifolds.poincare_ball import Curvature
        >>> from hypll.tensors import TangentTensor
        >>> ball = fmgnn_fast.hypll.PoincareBall(Curvature(1.0, constraining_strategy=torch.abs))
        >>> ball.expmap(TangentTensor(torch.tensor([1.0, 0.0]), manifold=ball)).tensor  # tanh 1
        tensor([0.7616, 0.0000])
    """

    def mobius_add(self, x: ManifoldTensor, y: ManifoldTensor) -> ManifoldTensor:
        dim = check_dims_with_broadcasting(x, y)
        return ManifoldTensor(self._map("mobius_sum", dim, x, y, project=False), self, dim)

    def project(self, x: ManifoldTensor, eps: float = -1.0) -> ManifoldTensor:
        if eps >= 0:  # the kernels know one margin for each dtype
            return super().project(x, eps)
        return ManifoldTensor(self._map("project", x.man_dim, x), self, x.man_dim)

    def expmap(self, v: TangentTensor) -> ManifoldTensor:
        if v.manifold_points is None:
            return ManifoldTensor(self._map("expmap0", v.man_dim, v), self, v.man_dim)
        dim = v.broadcasted_man_dim
        return ManifoldTensor(self._map("expmap", dim, v.manifold_points, v), self, dim)

    def logmap(self, x: ManifoldTensor | None, y: ManifoldTensor) -> TangentTensor:
        if x is None:
            return TangentTensor(self._map("logmap0", y.man_dim, y), None, self, y.man_dim)
        dim = check_dims_with_broadcasting(x, y)
        return TangentTensor(self._map("logmap", dim, x, y), x, self, dim)

    def transp(self, v: TangentTensor, y: ManifoldTensor) -> TangentTensor:
        dim = check_dims_with_broadcasting(v, y)
        return TangentTensor(self._map("transp", dim, v.manifold_points, y, v), y, self, dim)

    def euc_to_tangent(self, x: ManifoldTensor, u: ManifoldTensor) -> TangentTensor:
        dim = check_dims_with_broadcasting(x, u)
        return TangentTensor(self._map("egrad2rgrad", dim, x, u), x, self, dim)

    def dist(self, x: ManifoldTensor, y: ManifoldTensor) -> Tensor:
        dim, k = check_dims_with_broadcasting(x, y), -self.c()
        dist = partial(distances, partial(ops.dist, k=k), partial(ops.cdist, k=k))
        return to_numbers(dist, x.tensor, y.tensor, dim=dim, keepdim=False)

    def cdist(self, x: ManifoldTensor, y: ManifoldTensor) -> Tensor:
        return ops.cdist(x.tensor, y.tensor, -self.c())

    def hyperplane_dists(self, x: ManifoldTensor, z: ManifoldTensor, r: Tensor | None) -> Tensor:
        if x.man_dim != 1 or z.man_dim != 0:
            return super().hyperplane_dists(x, z, r)
        return plane_logits(x.tensor, z.tensor, r, -self.c())

    def fully_connected(
        self, x: ManifoldTensor, z: ManifoldTensor, bias: Tensor | None
    ) -> ManifoldTensor:
        if z.man_dim != 0:
            return super().fully_connected(x, z, bias)
        layer = partial(plane_logits, normals=z.tensor, offsets=bias, k=-self.c(), to_point=True)
        return ManifoldTensor(to_vectors(layer, x.tensor, dim=_axis(x.man_dim, x)), self, x.man_dim)

    def midpoint(
        self,
        x: ManifoldTensor,
        batch_dim: int | list[int] = 0,
        w: Tensor | None = None,
        keepdim: bool = False,
    ) -> ManifoldTensor:
        axes = [batch_dim] if isinstance(batch_dim, int) else batch_dim
        if x.man_dim in axes:
            return super().midpoint(x, batch_dim, w, keepdim)
        middle = midpoint_over(x.tensor, w, -self.c(), axes, x.man_dim, project=False)
        if keepdim:
            return ManifoldTensor(middle, self, x.man_dim)
        before = sum(axis % x.dim() < x.man_dim for axis in axes)
        return ManifoldTensor(middle.squeeze(axes), self, x.man_dim - before)

    def frechet_variance(
        self,
        x: ManifoldTensor,
        mu: ManifoldTensor | None = None,
        batch_dim: int | list[int] = -1,
        keepdim: bool = False,
    ) -> Tensor:
        axes = [batch_dim] if isinstance(batch_dim, int) else batch_dim
        mean = (self.frechet_mean(x, axes, keepdim=True) if mu is None else mu).tensor
        for axis in sorted(axes) if mean.dim() != x.dim() else ():
            mean = mean.unsqueeze(axis)
        dist2 = partial(squared_distance, ops.dist, partial(row_op, "inner"), k=-self.c())
        squares = to_numbers(dist2, x.tensor, mean, dim=x.man_dim, keepdim=keepdim)
        return squares.mean(axes, keepdim=keepdim)

    def _map(
        self, op: str, dim: int, *vectors: ManifoldTensor | TangentTensor, **flags: Any
    ) -> Tensor:
        function = partial(row_op, op, k=-self.c(), **flags)
        return to_vectors(function, *(v.tensor for v in vectors), dim=_axis(dim, *vectors))


def _axis(dim: int, *vectors: ManifoldTensor | TangentTensor) -> int:
    """Returns `dim` counted from the end, so that the last axis is -1 and need not be moved."""
    return dim - max([v.tensor.dim() for v in vectors])
