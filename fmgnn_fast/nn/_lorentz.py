"""Layers on the points of `fmgnn_fast.lorentz`: space coordinates in, and out."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Parameter

from fmgnn_fast import _checks
from fmgnn_fast._peers import Group, Peers, sharing_errors
from fmgnn_fast.backends.reference.precision import working_dtype
from fmgnn_fast.limits import as_size
from fmgnn_fast.lorentz._means import from_sum
from fmgnn_fast.lorentz._points import curved, reflected, time_of
from fmgnn_fast.nn._hyperbolic import Hyperbolic
from fmgnn_fast.nn._running import RunningNorm
from fmgnn_fast.ops._batch_norm import mean_deviation, point_sums
from fmgnn_fast.ops._rows import row_op


class LorentzLinear(Hyperbolic):
    """The point whose space coordinates are `W (time, x) + b`: the layer of Hypformer and HELM.

    It takes points `[..., in]` of `fmgnn_fast.lorentz` to points `[..., out]`. `weight` is
    `[out, 1 + in]` with the time's column first, as in their checkpoints. To change the curvature,
    multiply the result by `√(k_in/k_out)`.

    Args:
        in_channels: the number of space coordinates of the input.
        out_channels: the number of space coordinates of the output.
        curvature: below 0.
        learn_curvature: train it, as the parameter `k`. It then counts as at most -1e-6, which
            keeps the time finite.
        bias: whether there is a b.

    Examples:
        >>> layer, x = nn.LorentzLinear(4, 8), torch.randn(5, 4)
        >>> plain = lorentz.with_time(x, -1.0) @ layer.weight.T + layer.bias
        >>> torch.allclose(layer(x), plain, atol=1e-5)
        True
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(curvature, learn_curvature)
        self.in_channels = as_size("in_channels", in_channels, "features")
        self.out_channels = as_size("out_channels", out_channels, "classes")
        self.weight = Parameter(torch.empty(self.out_channels, 1 + self.in_channels))
        self.bias = Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The time is at least as large as all else together, so its column starts at 0.
        torch.nn.init.xavier_uniform_(self.weight[:, 1:])
        torch.nn.init.zeros_(self.weight[:, 0])
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._reset_curvature(self.curvature)

    def forward(self, x: Tensor) -> Tensor:
        _check_width(x, self.in_channels)
        weight = self.weight  # a parametrization runs at each reading
        _checks.check_device("weight", weight.device, "x", x)
        out = torch.nn.functional.linear(x, weight[:, 1:], self.bias)
        add_product = out.addcmul if _checks.is_transformed() else out.addcmul_
        return add_product(time_of(x, curved(self.k)).to(out.dtype), weight[:, 0].to(out.dtype))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, curvature={self.curvature}"


class LorentzBatchNorm(RunningNorm):
    """The batch norm of Bdeir et al., "Fully Hyperbolic Convolutional Neural Networks" (2024).

    It moves the centroid of all points `[..., channels]` to the origin, scales their mean distance
    from there to `weight`, and moves the origin to `expmap0(bias)`. In evaluation it uses running
    averages. They pass over a batch that has overflowed, and `swa_utils.update_bn` sets them.
    `nn.utils.share_statistics` joins the batches of several processes.

    Args:
        channels: the number of space coordinates of a point.
        curvature: below 0.
        learn_curvature: train it, as the parameter `k`.
        eps: is added to the mean distance.
        momentum: a batch's share of the running averages.

    Examples:
        >>> x = lorentz.expmap0(torch.tensor([[1.0], [5.0]]), -1.0)
        >>> lorentz.logmap0(nn.LorentzBatchNorm(1)(x), -1.0).detach().round(decimals=3)
        tensor([[-1.],
                [ 1.]])
    """

    _spread = "running_distance"
    running_distance: Tensor

    def _forward(self, x: Tensor, group: Group | None) -> Tensor:
        with sharing_errors(group):
            _check_width(x, self.channels)
        return self._on_points(x, x, group)

    def _normalize(self, points: Tensor, k: Tensor, peers: Peers) -> Tensor:
        k, dtype = cast(Tensor, reflected(k)), working_dtype(points)
        if self.training:
            sums = peers.total(point_sums(points[None], k, "lorentz"))
            mean = from_sum(sums, k).squeeze(0).to(dtype)
            distance = mean_deviation("lorentz_deviation", points, mean, k, peers)
            self._track(row_op("lorentz_space_logmap0", mean.detach(), k=k.detach()), distance)
        else:
            mean = row_op("lorentz_space_expmap0", self.running_mean.to(dtype), k=k)
            distance = self.running_distance
        center = row_op("lorentz_space_expmap0", self.bias.to(dtype), k=k)
        scale = self.weight / (distance + self.eps)
        return row_op("lorentz_recenter", points, mean, center, k=k, scale=scale)


class LorentzBatchNorm2d(LorentzBatchNorm):
    """`LorentzBatchNorm` over all pixels of images `[B, channels, H, W]`, with its arguments.

    Examples:
        >>> x = torch.tensor([[[[1.0, 5.0]]]]).sinh()
        >>> nn.LorentzBatchNorm2d(1)(x).detach().asinh().round(decimals=3)
        tensor([[[[-1.,  1.]]]])
    """

    def _forward(self, x: Tensor, group: Group | None) -> Tensor:
        return self._on_image(x, group)


def centroids(sets: Tensor, k: Tensor) -> Tensor:
    """The centroids `[S, d]` of points `[S, N, d]`, in float64. `k` is as the kernels take it."""
    return from_sum(point_sums(sets, k, "lorentz"), k)


def _check_width(x: Tensor, width: int) -> None:
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.shape[-1:] == (width,), "[..., {}], with no time", width)
