"""Batch and layer normalisation of the states between FMGNN's layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast._checks import check_choice, check_floats, check_shape
from fmgnn_fast._peers import Group, sharing_errors
from fmgnn_fast._shared_statistics import SharesStatistics
from fmgnn_fast.ops._precision import widened, widest

NORMS = ("batch", "layer")
_EPS = 1e-5


class StateNorm(SharesStatistics):
    """`scale · (weight · x̂ + bias)`, where x̂ is `x [..., channels]` standardised.

    `"batch"` standardises each channel over all rows, and `"layer"` each row over its channels.
    """

    # The share of a step in the running averages. On a whole graph each step has the exact
    # statistics, and a slow average would lag the weights. Small batches want less.
    momentum = 0.5
    # A mask `[N]` of the nodes that count in shared statistics, where several processes hold one.
    counted: Tensor | None = None
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, kind: str, channels: int, scale: float = 1.0) -> None:
        super().__init__()
        check_choice("norm", kind, NORMS)
        self.kind, self.scale = kind, scale
        self.weight = torch.nn.Parameter(torch.empty(channels))
        self.bias = torch.nn.Parameter(torch.empty(channels))
        if kind == "batch":
            self.register_buffer("running_mean", torch.empty(channels))
            self.register_buffer("running_var", torch.empty(channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)
        if self.kind == "batch":
            self.running_mean.zero_()
            self.running_var.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "layer":
            weight, bias = self._affine()
            return F.layer_norm(x, weight.shape, weight, bias, _EPS)
        return super().forward(x)

    def _affine(self) -> tuple[Tensor, Tensor]:
        return self.weight * self.scale, self.bias * self.scale

    def _forward(self, x: Tensor, group: Group | None) -> Tensor:
        # FSDP2's mixed precision rounds the parameters alone, and torch wants them as the averages.
        weight, bias = (one.to(self.running_mean.dtype) for one in self._affine())
        with sharing_errors(group):
            check_floats(x=x)
            fits = x.dim() >= 2 and x.shape[-1] == weight.shape[0]
            check_shape("x", x, fits, "[N, ..., {}]", weight.shape[0])
            counted = x if group is None or self.counted is None else x[self.counted]
        rows, peers = x.flatten(0, -2), self._meet(group, counted)
        averages = self.running_mean, self.running_var
        # A single node has no spread, so it is judged by the running averages.
        if not self.training or peers.all_rows <= 1:
            out = F.batch_norm(rows, *averages, weight, bias, eps=_EPS)
        elif group is None:
            out = F.batch_norm(rows, *averages, weight, bias, True, self.momentum, _EPS)
        else:
            sums = peers.total(_power_sums(counted.flatten(0, -2)))
            out = self._by_sums(rows, weight, bias, sums)
        return out.view(x.shape)

    def _by_sums(self, rows: Tensor, weight: Tensor, bias: Tensor, sums: Tensor) -> Tensor:
        """The batch norm by the mean and variance that follow from `_power_sums`."""
        count = sums[0].detach()
        mean = sums[1] / count
        var = (sums[2] / count - mean.square()).clamp_min(0)
        with torch.no_grad():
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), self.momentum)
            unbiased = var * count / (count - 1)
            self.running_var.lerp_(unbiased.to(self.running_var.dtype), self.momentum)
        # torch's kernel takes given statistics as constants, so their gradients go through the
        # weight and the bias. Backward then keeps nothing of the rows' size but the rows.
        dtype = weight.dtype
        near_mean, slope = mean.detach().to(dtype), weight * (var + _EPS).rsqrt()
        affine = slope.to(dtype), (bias + slope * (near_mean - mean)).to(dtype)
        half = torch.full_like(near_mean, 0.5)  # with as much eps, the kernel divides by 1
        return F.batch_norm(rows, near_mean, half, *affine, eps=0.5)

    def extra_repr(self) -> str:
        return f"{self.kind!r}, {len(self.weight)}"


def _power_sums(rows: Tensor) -> Tensor:
    """`[3, channels]`: the sums of 1, x and x², in float64, where the variance can be taken."""
    count, dtype = rows.shape[0], widest(rows)
    if not count:
        return rows.sum(0, dtype=dtype).expand(3, -1)
    var, mean = (one.to(dtype) for one in torch.var_mean(widened(rows), 0, correction=0))
    return count * torch.stack([torch.ones_like(mean), mean, var + mean.square()])
