"""HypLL's ball on the kernels."""

from functools import partial
from typing import Any

from hypll.manifolds import Manifold, poincare_ball
from hypll.tensors import ManifoldTensor, TangentTensor
from hypll.utils.tensor_utils import check_dims_with_broadcasting
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.hypll._images import Size, Unfolded, Window, convolve
from fmgnn_fast.ops._axes import distances, to_numbers, to_vectors
from fmgnn_fast.ops._derivatives import squared_distance
from fmgnn_fast.ops._frechet import frechet_mean_over
from fmgnn_fast.ops._images import check_image
from fmgnn_fast.ops._midpoint import midpoint_over
from fmgnn_fast.ops._planes import plane_logits
from fmgnn_fast.ops._rows import row_op


class PoincareBall(poincare_ball.PoincareBall):
    """`hypll.manifolds.poincare_ball.PoincareBall` on the kernels, with its arguments and methods.

    Its maps are those of `fmgnn_fast.geoopt.Stereographic` with `k = -c`. Arguments that HypLL
    refuses raise the same kind of error.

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
        if isinstance(x, Unfolded) and x.points is None:
            out = convolve(x.image, z.tensor, bias, x.k, x.window)
            return ManifoldTensor(out.flatten(2), self, 1)
        layer = partial(plane_logits, normals=z.tensor, offsets=bias, k=-self.c(), to_point=True)
        return ManifoldTensor(to_vectors(layer, x.tensor, dim=_axis(x.man_dim, x)), self, x.man_dim)

    def unfold(
        self,
        input: ManifoldTensor,
        kernel_size: Size,
        dilation: Size = 1,
        padding: Size = 0,
        stride: Size = 1,
    ) -> ManifoldTensor:
        if input.man_dim != 1 or not is_plain_ball(self):
            return super().unfold(input, kernel_size, dilation, padding, stride)
        check_image(input.tensor)
        window = Window.of(kernel_size, dilation, padding, stride)
        return Unfolded(input.tensor, self, -self.c(), window)

    def frechet_mean(
        self, x: ManifoldTensor, batch_dim: int | list[int] = 0, keepdim: bool = False
    ) -> ManifoldTensor:
        axes = _batch_axes(x, batch_dim)
        means = frechet_mean_over(x.tensor, None, -self.c(), axes, x.man_dim)
        return self._reduced(means, x.man_dim, axes, keepdim)

    def midpoint(
        self,
        x: ManifoldTensor,
        batch_dim: int | list[int] = 0,
        w: Tensor | None = None,
        keepdim: bool = False,
    ) -> ManifoldTensor:
        axes = _batch_axes(x, batch_dim)
        middle = midpoint_over(x.tensor, w, -self.c(), axes, x.man_dim, project=False)
        return self._reduced(middle, x.man_dim, axes, keepdim)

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
        dist2 = partial(_squared_distances, k=-self.c())
        squares = to_numbers(dist2, x.tensor, mean, dim=x.man_dim, keepdim=keepdim)
        return squares.mean(axes, keepdim=keepdim)

    def _reduced(self, means: Tensor, dim: int, axes: list[int], keepdim: bool) -> ManifoldTensor:
        """Means along `dim`, which have the size 1 on `axes`, as a method returns them."""
        if keepdim:
            return ManifoldTensor(means, self, dim)
        return ManifoldTensor(means.squeeze(axes), self, dim - sum(axis < dim for axis in axes))

    def _map(
        self, op: str, dim: int, *vectors: ManifoldTensor | TangentTensor, **flags: Any
    ) -> Tensor:
        function = partial(row_op, op, k=-self.c(), **flags)
        return to_vectors(function, *(v.tensor for v in vectors), dim=_axis(dim, *vectors))


_BALLS = (PoincareBall, poincare_ball.PoincareBall)
_GEOMETRY = tuple(name for name in vars(PoincareBall) if not name.startswith("_"))


def is_plain_ball(manifold: Manifold) -> bool:
    """Whether it is HypLL's ball or ours, or a subclass that leaves the geometry alone.

    Only then may one kernel stand for several of its methods.
    """
    kind = type(manifold)
    if kind in _BALLS:
        return True
    return issubclass(kind, _BALLS) and all(
        getattr(kind, name) in [getattr(ball, name) for ball in _BALLS] for name in _GEOMETRY
    )


def _squared_distances(x: Tensor, mean: Tensor, k: Tensor) -> Tensor:
    if mean.numel() == mean.shape[-1] == x.shape[-1]:  # one kernel also sums this mean's gradient
        return row_op("poincare_deviation", x, mean.flatten(), k=k)
    return squared_distance(ops.dist, partial(row_op, "inner"), x, mean, k)


def _axis(dim: int, *vectors: ManifoldTensor | TangentTensor) -> int:
    """Returns `dim` counted from the end, so that the last axis is -1 and need not be moved."""
    return dim - max([v.tensor.dim() for v in vectors])


def _batch_axes(x: ManifoldTensor, batch_dim: int | list[int]) -> list[int]:
    """The axes to take a mean over, counted from the start."""
    given = [batch_dim] if isinstance(batch_dim, int) else batch_dim
    axes = [axis + x.dim() * (axis < 0) for axis in given]
    if x.man_dim in axes:
        raise ValueError(
            f"batch_dim {given} holds the manifold dimension {x.man_dim}, "
            "and a mean cannot aggregate over that"
        )
    return axes
