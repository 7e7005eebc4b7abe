"""PyG's layers, with their products and sums over edges handed to `ops.aggregate`.

They compute what they do in PyG. But features stay sparse and no `[E, d]` array is made, without
which the baselines would take most of the time of an experiment.
"""

import torch
from torch import Tensor
from torch.nn import Identity, Module
from torch_geometric import nn as pyg

from fmgnn_fast import Graph, ops
from fmgnn_fast.nn._memo import GraphMemo
from fmgnn_fast.nn._sparse import SparseProduct
from fmgnn_fast.training.settings import Settings

_HEAD_WIDTH = 8


class Linear(pyg.Linear):
    """Takes sparse CSR too. As a layer of the MLP, it is given edges and ignores them."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = False) -> None:
        super().__init__(in_channels, out_channels, bias, "glorot", "zeros")
        self._sparse_product = SparseProduct()

    def forward(self, x: Tensor, edge_index: Tensor | None = None) -> Tensor:
        if x.layout == torch.strided:
            return super().forward(x)
        out = self._sparse_product(x, self.weight)
        return out if self.bias is None else out + self.bias


class _Propagate:
    """`MessagePassing.propagate` for the three ways in which these layers weigh their edges."""

    def __init__(self, mean: bool = False) -> None:
        """With `mean`, the weights of `gcn_norm` are ignored, and its self-loops kept."""
        self._graph, self._mean = GraphMemo(Graph.from_edge_index), mean

    def __call__(
        self,
        edge_index: Tensor,
        x: Tensor | tuple[Tensor, Tensor],
        edge_weight: Tensor | None = None,
        alpha: Tensor | None = None,
        size: None = None,
    ) -> Tensor:
        x = x if isinstance(x, Tensor) else x[0]
        edge_weight = None if self._mean else edge_weight
        graph = self._graph(edge_index, len(x), edge_weight)
        if alpha is not None:
            heads = zip(x.unbind(1), alpha.unbind(1), strict=True)
            return torch.stack([ops.aggregate(part, graph, weight) for part, weight in heads], 1)
        total = ops.aggregate(x, graph)
        if edge_weight is not None:
            return total
        return total / edge_index[1].bincount(minlength=len(x)).clamp_min(1)[:, None]


def mlp(in_channels: int, out_channels: int, settings: Settings) -> Module:
    return Linear(in_channels, out_channels, bias=True)


def gcn(in_channels: int, out_channels: int, settings: Settings, bias: bool = True) -> Module:
    conv = pyg.GCNConv(in_channels, out_channels, cached=settings.fixed_graph, bias=bias)
    conv.lin = Linear(in_channels, out_channels)
    conv.propagate = _Propagate(settings.mean_aggregation)
    return conv


def gat(in_channels: int, out_channels: int, settings: Settings) -> Module:
    heads = 1 if out_channels % _HEAD_WIDTH else out_channels // _HEAD_WIDTH
    conv = pyg.GATConv(in_channels, out_channels // heads, heads, dropout=settings.dropout)
    conv.lin, conv.propagate = Linear(in_channels, out_channels), _Propagate()
    return conv


class SAGE(Module):
    """`SAGEConv` with its two products taken first: a mean of sparse rows would be dense."""

    def __init__(self, in_channels: int, out_channels: int, settings: Settings) -> None:
        super().__init__()
        self.neighbors = Linear(in_channels, out_channels)
        self.root = Linear(in_channels, out_channels, bias=True)
        self.conv = pyg.SAGEConv(1, 1)
        self.conv.lin_l, self.conv.lin_r, self.conv.propagate = Identity(), Identity(), _Propagate()

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv((self.neighbors(x), self.root(x)), edge_index)


class SGC(Module):
    """`SGConv` over `hops` hops, with its product taken first: `Â X` would be dense."""

    def __init__(self, in_channels: int, out_channels: int, settings: Settings) -> None:
        super().__init__()
        self.lin = Linear(in_channels, out_channels)
        self.conv = pyg.SGConv(1, 1, settings.hops)
        self.conv.lin, self.conv.propagate = Identity(), _Propagate(settings.mean_aggregation)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv(self.lin(x), edge_index)
