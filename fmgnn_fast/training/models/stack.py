"""The frame that all baselines share."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from fmgnn_fast.training.models.curved import CentroidHead
from fmgnn_fast.training.models.dropout import dropout


class Stack(Module):
    """Layers and then a head, with ReLU between them and dropout before each layer."""

    def __init__(self, layers: Iterable[Module], head: Module | None, dropout: float) -> None:
        super().__init__()
        self.layers, self.head, self.dropout = torch.nn.ModuleList(layers), head, dropout

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        layers = self.layers if self.head is None else [*self.layers, self.head]
        for depth, layer in enumerate(layers):
            # Dropout lengthens a vector, so its distances would differ between training and use.
            if not isinstance(layer, CentroidHead):
                x = dropout(x.relu() if depth else x, self.dropout if self.training else 0)
            x = layer(x, edge_index)
        return x
