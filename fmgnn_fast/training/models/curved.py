"""The baselines on one curved manifold. Their layers take and give tangent vectors."""

import torch
from torch import Tensor
from torch.nn import Module

from fmgnn_fast import nn, ops
from fmgnn_fast.training.models import flat
from fmgnn_fast.training.models.mean_graph import MeanGraph
from fmgnn_fast.training.settings import Settings

BALL, SPHERE = -1.0, 1.0


def hgcn(
    in_channels: int, out_channels: int, settings: Settings, curvature: float = BALL
) -> Module:
    """Chami et al. 2019, aggregating at the origin and without attention."""
    conv = nn.HGCNConv(
        in_channels,
        out_channels,
        curvature=curvature,
        learn_curvature=settings.learn_curvature,
        cached=settings.fixed_graph,
    )
    if settings.mean_aggregation:
        conv.register_forward_pre_hook(MeanGraph())
    return conv


def sgcn(in_channels: int, out_channels: int, settings: Settings) -> Module:
    return hgcn(in_channels, out_channels, settings, SPHERE)


class HNN(Module):
    """Ganea et al. 2018: `W ⊗ x ⊕ b`, which is HGCN's layer on a graph without edges."""

    def __init__(self, in_channels: int, out_channels: int, settings: Settings) -> None:
        super().__init__()
        self.conv = hgcn(in_channels, out_channels, settings)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv(x, edge_index[:, :0])


def hgnn(in_channels: int, out_channels: int, settings: Settings) -> Module:
    """Liu et al. 2019: `exp(Â W log x)`. Between layers, `log` undoes `exp`, and ReLU commutes."""
    return flat.gcn(in_channels, out_channels, settings, bias=False)


class CentroidHead(Module):
    """HGNN's classes: a linear map of the distances to trained points of the ball."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        centroids = torch.empty(settings.coreset_size, settings.hidden)
        self.centroids = torch.nn.Parameter(torch.nn.init.xavier_uniform_(centroids))
        self.lin = torch.nn.Linear(settings.coreset_size, classes)

    def forward(self, v: Tensor, edge_index: Tensor) -> Tensor:
        points, centroids = (ops.expmap0(part, BALL) for part in (v, self.centroids))
        return self.lin(ops.cdist(points, centroids, BALL))
