"""Layers on the points of `fmgnn_fast.lorentz`: space coordinates in, and out."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from fmgnn_fast import _checks, lorentz
from fmgnn_fast._torch_internals import AnyBatchNorm
from fmgnn_fast.limits import as_curvature, as_fraction, as_size
from fmgnn_fast.lorentz._points import curved, reflected, time_of
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.nn._running import track
from fmgnn_fast.ops._precision import widened


class _OnHyperboloid(Curved):
    def __init__(self, curvature: float | Tensor, learn_curvature: bool) -> None:
        super().__init__()
        self.curvature = as_curvature(curvature)
        if self.curvature >= 0:
            raise ValueError(f"curvature must be below 0, got {self.curvature}")
        self._hold_curvature(curvature, self.curvature, learn_curvature)


class LorentzLinear(_OnHyperboloid):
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


class LorentzBatchNorm(_OnHyperboloid):
    """The batch norm of Bdeir et al., "Fully Hyperbolic Convolutional Neural Networks" (2024).

    It moves the centroid of all points `[..., channels]` to the origin, scales their mean distance
    from there to `weight`, and moves the origin to `expmap0(bias)`. In evaluation it uses running
    averages. They pass over a batch that has overflowed, and `swa_utils.update_bn` sets them.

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

    running_mean: Tensor  # a tangent vector at the origin
    running_distance: Tensor
    _batches: int | Tensor = 0  # in the averages, while the momentum is None

    def __init__(
        self,
        channels: int,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__(curvature, learn_curvature)
        self.channels = as_size("channels", channels, "width")
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be a finite number above 0, got {eps}")
        self.eps = float(eps)
        self._hold_momentum(as_fraction("momentum", momentum))
        self.weight, self.bias = Parameter(torch.empty(())), Parameter(torch.empty(self.channels))
        self.register_buffer("running_mean", torch.empty(self.channels))
        self.register_buffer("running_distance", torch.empty(()))
        self.reset_parameters()

    def _hold_momentum(self, momentum: float) -> None:
        """Keeps the momentum in an empty batch norm, for `swa_utils.update_bn` to set to None.

        If this layer were one itself, `convert_sync_batchnorm` would put a flat one in its place.
        """
        self.averaging = AnyBatchNorm(0, momentum=momentum, affine=False, track_running_stats=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "momentum" in state:  # it was pickled with the momentum as a number of its own
            self._hold_momentum(vars(self).pop("momentum"))

    @property
    def momentum(self) -> float | None:
        """A batch's share of the running averages.

        None gives equal shares to all batches since the last call of `train`.
        """
        return self.averaging.momentum

    @momentum.setter
    def momentum(self, value: float | None) -> None:
        self.averaging.momentum = value

    def train(self, mode: bool = True) -> Self:
        self._batches = 0
        return super().train(mode)

    def reset_parameters(self) -> None:
        for ones in self.weight, self.running_distance:
            torch.nn.init.ones_(ones)
        for zeros in self.bias, self.running_mean:
            torch.nn.init.zeros_(zeros)
        self._reset_curvature(self.curvature)

    def forward(self, x: Tensor) -> Tensor:
        _check_width(x, self.channels)
        # A half would round the centroid by more than the spread of far points.
        k, points = reflected(self.k), widened(x.reshape(-1, self.channels))
        if self.training:
            _checks.check_shape("x", x, points.shape[0] > 1, "[..., d] with 2 or more points")
            mean = lorentz.centroid(points, None, k)
        else:
            mean = lorentz.expmap0(self.running_mean.to(points.dtype), k)
        tangents = lorentz.logmap0(lorentz.translate(-mean, points, k), k)
        distance = self.running_distance
        if self.training:
            distance = torch.linalg.vector_norm(tangents, dim=1).mean()
            self._track(lorentz.logmap0(mean.detach(), k), distance)
        scaled = lorentz.expmap0(tangents * (self.weight / (distance + self.eps)), k)
        center = lorentz.expmap0(self.bias.to(points.dtype), k)
        return lorentz.translate(center, scaled, k).to(x.dtype).view(x.shape)

    def _track(self, tangent: Tensor, distance: Tensor) -> None:
        averages, values = (self.running_mean, self.running_distance), (tangent, distance)
        if self.momentum is None:
            self._batches = self._batches + track(averages, values, 1 / (self._batches + 1))
        else:
            track(averages, values, self.momentum)

    def extra_repr(self) -> str:
        return f"{self.channels}, curvature={self.curvature}"


def _check_width(x: Tensor, width: int) -> None:
    _checks.check_floats(x=x)
    _checks.check_shape("x", x, x.shape[-1:] == (width,), "[..., {}], with no time", width)
