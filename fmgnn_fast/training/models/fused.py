"""FMGNN as the training loop runs it."""

from torch import Tensor

from fmgnn_fast import nn
from fmgnn_fast.training.models.dropout import dropout
from fmgnn_fast.training.models.mean_graph import MeanGraph
from fmgnn_fast.training.settings import Settings


class _FMGNN(nn.FMGNN):
    """With the dropout that its rivals have."""

    def _drop_entries(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout)


def fmgnn(in_channels: int, out_channels: int | None, settings: Settings) -> nn.FMGNN:
    model = settings.model(in_channels, out_channels, _FMGNN)
    if settings.mean_aggregation:
        model.register_forward_pre_hook(MeanGraph())
    return model
