"""What the hyperbolic batch norms share: their parameters, and their running averages."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from fmgnn_fast import _checks
from fmgnn_fast._peers import Group, Peers, sharing_errors
from fmgnn_fast._shared_statistics import SharesStatistics
from fmgnn_fast._torch_internals import AnyBatchNorm, has_func_transform
from fmgnn_fast.limits import as_fraction, as_size
from fmgnn_fast.nn._hyperbolic import Hyperbolic
from fmgnn_fast.ops._arguments import as_rows
from fmgnn_fast.ops._arguments import curvature as as_tensor
from fmgnn_fast.ops._images import as_image, check_image, pixels_last


class RunningNorm(SharesStatistics, Hyperbolic):
    """A batch norm that gives its points the spread `weight` around `expmap0(bias)`."""

    running_mean: Tensor  # a tangent vector at the origin
    _spread: str  # the name of the other running average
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
        self.register_buffer(self._spread, torch.empty(()))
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
        for ones in self.weight, getattr(self, self._spread):
            torch.nn.init.ones_(ones)
        for zeros in self.bias, self.running_mean:
            torch.nn.init.zeros_(zeros)
        self._reset_curvature(self.curvature)

    def _normalize(self, points: Tensor, k: Tensor, peers: Peers) -> Tensor:
        """The layer on points `[N, channels]`. In training it calls `_track`."""
        raise NotImplementedError

    def _on_points(self, points: Tensor, x: Tensor, group: Group | None) -> Tensor:
        """The layer on `[..., channels]`, which is a view of its input `x`."""
        with sharing_errors(group):
            _checks.check_device("running_mean", self.running_mean.device, "x", x)
            rows, k = as_rows(points), as_tensor(self.k, x)
        peers = self._meet(group, rows, k)
        if self.training:
            where = "" if group is None else " with those of the other processes"
            expected = "that holds 2 or more points{}, in training"
            _checks.check_shape("x", x, peers.all_rows > 1, expected, where)
        return self._normalize(rows, k, peers).view(points.shape)

    def _on_image(self, x: Tensor, group: Group | None) -> Tensor:
        with sharing_errors(group):
            check_image(x, self.channels)
        return as_image(self._on_points(pixels_last(x), x, group))

    def _track(self, tangent: Tensor, spread: Tensor) -> None:
        averages, values = (self.running_mean, getattr(self, self._spread)), (tangent, spread)
        if self.momentum is None:
            self._batches = self._batches + track(averages, values, 1 / (self._batches + 1))
        else:
            track(averages, values, self.momentum)

    def extra_repr(self) -> str:
        return f"{self.channels}, curvature={self.curvature}"


def track(
    averages: tuple[Tensor, ...], values: tuple[Tensor, ...], share: float | Tensor
) -> Tensor:
    """Moves each average by this share of the way to its value, and says whether it did.

    It does not if a value has overflowed, as they now and then do under a gradient scaler.
    """
    values = tuple(new.detach().to(old.dtype) for old, new in zip(averages, values, strict=True))
    if has_func_transform():
        return _Track.apply(share, *averages, *values)
    return _Track.forward(share, *averages, *values)


class _Track(torch.autograd.Function):
    """Updates the averages. As a Function, it runs beneath the transforms of `torch.func`."""

    @staticmethod
    def forward(share: Any, *tensors: Tensor) -> Tensor:
        averages, values = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        is_finite = torch.cat([value.flatten() for value in values]).isfinite().all()
        for average, value in zip(averages, values, strict=True):
            # An average that was saved as NaN starts anew.
            moved = average.lerp(value, share).where(average.isfinite(), value)
            average.copy_(moved.where(is_finite, average))
        return is_finite

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        """Updates as a loop would.

        Shared averages see every batch, and stacked ones each their own.
        """
        slices = (
            [x if dim is None else x.select(dim, i) for x, dim in zip(args, in_dims, strict=True)]
            for i in range(info.batch_size)
        )
        return torch.stack([_Track.apply(*one) for one in slices]), 0
