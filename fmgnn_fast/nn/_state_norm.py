"""Batch and layer normalisation of the states between FMGNN's layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast._checks import check_choice

NORMS = ("batch", "layer")


class StateNorm(torch.nn.Module):
    """`scale · (weight · x̂ + bias)`, where x̂ is `x [..., channels]` standardised.

    `"batch"` standardises each channel over all rows, and `"layer"` each row over its channels.
    """

    # The share of a step in the running averages. On a whole graph each step has the exact
    # statistics, and a slow average would lag the weights. Small batches want less.
    momentum = 0.5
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
        weight, bias = self.weight * self.scale, self.bias * self.scale
        if self.kind == "layer":
            return F.layer_norm(x, weight.shape, weight, bias)
        rows = x.flatten(0, -2)
        # A single node has no spread, so it is judged by the running averages.
        measures = self.training and x.shape[0] > 1
        mean, var = self.running_mean, self.running_var
        return F.batch_norm(rows, mean, var, weight, bias, measures, self.momentum).view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.kind!r}, {len(self.weight)}"
