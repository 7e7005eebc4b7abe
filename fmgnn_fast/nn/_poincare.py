"""What a network in the Poincaré ball puts between its convolutions."""

from functools import partial

from torch import Tensor

from fmgnn_fast import _checks, ops
from fmgnn_fast._peers import Group, Peers
from fmgnn_fast.backends.reference.precision import working_dtype
from fmgnn_fast.nn._hyperbolic import InBall
from fmgnn_fast.nn._running import RunningNorm
from fmgnn_fast.ops._axes import to_vectors
from fmgnn_fast.ops._batch_norm import MEANS, poincare_recenter, poincare_statistics
from fmgnn_fast.ops._images import poincare_relu


class PoincareBatchNorm2d(RunningNorm, InBall):
    """The batch norm of Lou et al. (2020), on images `[B, channels, H, W]` in a ball.

    With the mean μ of all pixels, their mean squared distance σ² from it, and `c = expmap0(bias)`:

        expmap(c, weight/√(σ² + eps) · transp(μ, c, logmap(μ, x)))

    In evaluation it uses running averages. They pass over a batch that has overflowed, and
    `swa_utils.update_bn` sets them. `nn.utils.share_statistics` joins the batches of several
    processes.

    Args:
        channels: the width of a pixel.
        mean: `"midpoint"`, which takes one pass, or `"frechet"`, which minimises σ².
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`.
        eps: is added to σ².
        momentum: a batch's share of the running averages.

    Examples:
        >>> x = torch.tensor([[[[0.6, 0.9]]]])
        >>> 2 * nn.PoincareBatchNorm2d(1)(x).detach().atanh().round(decimals=3)  # the distances
        tensor([[[[-1.,  1.]]]])
    """

    _spread = "running_var"
    running_var: Tensor

    def __init__(
        self,
        channels: int,
        *,
        mean: str = "midpoint",
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        _checks.check_choice("mean", mean, MEANS)
        super().__init__(
            channels,
            curvature=curvature,
            learn_curvature=learn_curvature,
            eps=eps,
            momentum=momentum,
        )
        self.mean = mean

    def _forward(self, x: Tensor, group: Group | None) -> Tensor:
        return self._on_image(x, group)

    def _normalize(self, points: Tensor, k: Tensor, peers: Peers) -> Tensor:
        if self.training:
            mean, variance = poincare_statistics(points, k, self.mean, peers)
            self._track(ops.logmap0(mean.detach(), k.detach()), variance)
        else:
            mean = ops.expmap0(self.running_mean.to(working_dtype(points)), k)
            variance = self.running_var
        scale = self.weight * (variance + self.eps).rsqrt()
        return poincare_recenter(points, mean, scale, self.bias, k)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mean={self.mean!r}"


class _Pointwise(InBall):
    def __init__(
        self, dim: int = 1, *, curvature: float | Tensor = -1.0, learn_curvature: bool = False
    ) -> None:
        super().__init__(curvature, learn_curvature)
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}, {super().extra_repr()}"


class PoincareReLU(_Pointwise):
    """`expmap0(relu(logmap0(x)))` in one kernel, as in HypLL.

    On the hyperboloid, use `torch.nn.ReLU` on the space coordinates.

    Args:
        dim: the axis along which the points lie. The default suits images and `[N, d]`.
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`.

    Examples:
        >>> nn.PoincareReLU()(torch.tensor([[0.6, -0.6], [0.6, 0.6]]))
        tensor([[0.7087, 0.0000],
                [0.6000, 0.6000]])
    """

    def forward(self, x: Tensor) -> Tensor:
        return poincare_relu(x, self.k, self.dim)


class PoincareResidual(_Pointwise):
    """The skip connection of van Spengler et al. (2023): the Möbius sum `x ⊕ y` of two inputs.

    On the hyperboloid, add the space coordinates.

    Args:
        dim: the axis along which the points lie. The default suits images and `[N, d]`.
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`.

    Examples:
        >>> x = torch.full((1, 1, 1, 2), 0.5)
        >>> nn.PoincareResidual()(x, x)
        tensor([[[[0.8000, 0.8000]]]])
    """

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        _checks.check_floats(x=x, y=y)
        return to_vectors(partial(ops.mobius_add, k=self.k), x, y, dim=self.dim)
