"""FMGNN as the training loop runs it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import nn
from fmgnn_fast.training.models.dropout import dropout
from fmgnn_fast.training.models.mean_graph import MeanGraph
from fmgnn_fast.training.settings import Settings

_EVENING_ROUNDS = 30


class _FMGNN(nn.FMGNN):
    """With the dropout that its rivals have."""

    def _drop_entries(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout)


def fmgnn(in_channels: int, out_channels: int | None, settings: Settings) -> nn.FMGNN:
    model = settings.model(in_channels, out_channels, _FMGNN)
    if settings.mean_aggregation:
        model.register_forward_pre_hook(MeanGraph())
    if settings.even_coreset:
        model.readout.coreset.copy_(_evened(model.readout.coreset))
    return model


def _evened(coreset: Tensor) -> Tensor:
    """Landmarks of the same mean length, near an equal-norm tight frame about the origin.

    In many dimensions, k-means centres differ much in length. The distances to them then tell
    more of a node's own length than of its direction.
    """
    if len(coreset) == 1:
        return coreset
    points = coreset.double()
    rank = min(len(points) - 1, points.shape[1])  # centring takes one
    for _ in range(_EVENING_ROUNDS):
        left, _, right = torch.linalg.svd(points - points.mean(0), full_matrices=False)
        points = F.normalize(left[:, :rank] @ right[:rank])
    return points * coreset.norm(dim=1).mean()
