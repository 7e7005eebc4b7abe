"""The models that the paper compares FMGNN with. Their layers have the same two halves as its own.

The flat layers compute what PyG's layers of the same names do. But features stay sparse and no
`[E, d]` array is made, without which they would take most of the time of an experiment.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.inits import glorot
from torch_geometric.utils import softmax

from fmgnn_fast import ops
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn import HGCNConv
from fmgnn_fast.nn._base import TangentConv
from fmgnn_fast.nn._sparse import SparseProduct
from fmgnn_fast.training.randomness import Dropout
from fmgnn_fast.training.settings import HYBRID, Settings

BALL, SPHERE = -1.0, 1.0
# The curvature of the space in which a model embeds, if that is one space and not flat.
CURVATURES = {"hnn": BALL, "hgcn": BALL, "hgnn": BALL, "sgcn": SPHERE}

_HEAD_WIDTH = 8
Hop = Callable[[Tensor], Tensor]


class FlatConv(TangentConv):
    """`Â^hops W x + offset`: a layer of an MLP, a GCN or SGC."""

    def __init__(self, in_channels: int, out_channels: int, hops: int, bias: bool) -> None:
        super().__init__(in_channels, out_channels, bias=False, cached=False)
        self.hops, self._sparse_product = hops, SparseProduct()
        self.offset = torch.nn.Parameter(torch.zeros(out_channels)) if bias else None

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        return self._product(x, None, relu_first)

    def add_offset(self, x: Tensor) -> Tensor:
        return x if self.offset is None else x + self.offset


class SAGE(FlatConv):
    """`SAGEConv` with its two products taken first: a mean of sparse rows would be dense."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, hops=1, bias=True)
        self.root = FlatConv(in_channels, out_channels, hops=0, bias=False)

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        halves = super().transform, self.root.transform
        return torch.cat([half(x, relu_first=relu_first) for half in halves], 1)

    def _hop_along(self, graph: Graph, start: Tensor, own: Tensor, targets: Any = None) -> Hop:
        width = self.out_channels
        return lambda state: ops.aggregate(state[:, :width], graph) + own[: graph.num_dst, width:]


class GAT(FlatConv):
    """`GATConv`. An edge's weight multiplies its share of the attention."""

    def __init__(self, in_channels: int, out_channels: int, dropout: Dropout) -> None:
        super().__init__(in_channels, out_channels, hops=1, bias=True)
        heads = 1 if out_channels % _HEAD_WIDTH else out_channels // _HEAD_WIDTH
        self.dropout = dropout
        self.att_src = torch.nn.Parameter(torch.empty(1, heads, out_channels // heads))
        self.att_dst = torch.nn.Parameter(torch.empty_like(self.att_src))
        for parameter in (self.lin.weight, self.att_src, self.att_dst):
            glorot(parameter)

    def _hop_along(self, graph: Graph, start: Tensor, own: Tensor, targets: Any = None) -> Hop:
        heads, ends = start.unflatten(1, self.att_src.shape[1:]), graph._edge_index()
        logits = (heads * self.att_src).sum(2).index_select(0, ends[0])
        logits = logits + (heads * self.att_dst).sum(2).index_select(0, ends[1])
        logits = F.leaky_relu(logits, 0.2) + graph._edge_weight().log()[:, None]
        shares, kept = softmax(logits, ends[1], num_nodes=graph.num_dst), 1 - self.dropout.share
        if self.training and kept < 1:
            mask = torch.empty_like(shares).bernoulli_(kept, generator=self.dropout.generator)
            shares = shares * mask.div_(kept or 1)
        pairs = zip(heads.unbind(1), shares.unbind(1), strict=True)
        return lambda state: torch.cat([ops.aggregate(x, graph, share) for x, share in pairs], 1)


class CentroidHead(torch.nn.Module):
    """HGNN's classes: a linear map of the distances to trained points of the ball."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        centroids = torch.empty(settings.coreset_size, settings.hidden)
        self.centroids = torch.nn.Parameter(torch.nn.init.xavier_uniform_(centroids))
        self.lin = torch.nn.Linear(settings.coreset_size, classes)

    def forward(self, v: Tensor) -> Tensor:
        points, centroids = (ops.expmap0(part, BALL) for part in (v, self.centroids))
        return self.lin(ops.cdist(points, centroids, BALL))


class Rival(torch.nn.Module):
    """As in their papers, the last layer itself gives the classes. HGNN alone adds a head."""

    def __init__(self, settings: Settings, width: int, classes: int | None, drop: Dropout) -> None:
        super().__init__()
        name, widths = settings.model, [width] + [settings.hidden] * settings.layers
        if name == HYBRID:
            name = "gcn" if classes else "mlp"
        if classes and name != "hgnn":
            widths[-1] = classes
        pairs = itertools.pairwise(widths)
        self.convs = torch.nn.ModuleList(_layer(name, *pair, settings, drop) for pair in pairs)
        self.head = CentroidHead(settings, classes) if classes and name == "hgnn" else None


def _layer(name: str, inputs: int, outputs: int, settings: Settings, drop: Dropout) -> TangentConv:
    if name in ("hnn", "hgcn", "sgcn"):
        # Chami et al. 2019, aggregating at the origin. With no hop it is Ganea et al. 2018.
        k, learn = CURVATURES[name], settings.learn_curvature
        curved = HGCNConv(inputs, outputs, curvature=k, learn_curvature=learn)
        curved.hops = int(name != "hnn")
        return curved
    if name in ("sage", "gat"):
        conv = SAGE(inputs, outputs) if name == "sage" else GAT(inputs, outputs, drop)
    else:
        # HGNN (Liu et al. 2019) is `exp(Â W log x)`, and between its layers `log` undoes `exp`.
        hops = {"mlp": 0, "sgc": settings.hops}.get(name, 1)
        conv = FlatConv(inputs, outputs, hops, bias=name in ("mlp", "gcn"))
    # The scores in docs/results.md come from a random stream in which PyG's constructors had made
    # these further draws.
    for _ in range({"gcn": 2, "hgnn": 2, "gat": 1}.get(name, 0)):
        glorot(conv.lin.weight)
    torch.empty({"sage": 6, "sgc": 4}.get(name, 0)).uniform_()
    return conv
