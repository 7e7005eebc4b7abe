"""The parts that several rivals share. Their layers have the same two halves as FMGNN's.

The flat layers compute what PyG's layers of the same names do. But features stay sparse and no
`[E, d]` array is made, without which they would take most of the time of an experiment.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import glorot
from torch_geometric.utils import scatter

from fmgnn_fast import Graph, ops
from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.nn import FMGNNConv, HGCNConv
from fmgnn_fast.nn.utils import FeatureProduct, at_ends, sums_at

BALL, SPHERE = -1.0, 1.0
# The curvature of the space in which a model embeds, if that is one space and not flat.
CURVATURES = {"hnn": BALL, "hgcn": BALL, "hgnn": BALL, "h2h-gcn": BALL, "sgcn": SPHERE}

_HEAD_WIDTH = 8


class FlatConv(torch.nn.Module):
    """`Â^hops W x + offset`: a layer of an MLP, a GCN or SGC.

    As in `FMGNNConv`, `transform` acts on each node alone, and `diffuse` along the edges.
    """

    self_weight = 0.0

    def __init__(self, in_channels: int, out_channels: int, hops: int, bias: bool) -> None:
        super().__init__()
        self.out_channels, self.hops, self.product = out_channels, hops, FeatureProduct()
        self.lin = Linear(in_channels, out_channels, bias=False, weight_initializer="glorot")
        self.offset = torch.nn.Parameter(torch.zeros(out_channels)) if bias else None

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        return self.product(x, self.lin.weight, relu_first=relu_first)

    def diffuse(
        self, start: Tensor, blocks: Sequence[Graph | Callable[[Tensor], Tensor]]
    ) -> Tensor:
        """Takes a hop for each block. A block is a graph, or a function that takes the hop."""
        state = start
        for block in blocks:
            state = self.hop(state, start, block) if isinstance(block, Graph) else block(state)
        return state

    def hop(self, state: Tensor, start: Tensor, graph: Graph) -> Tensor:
        """Returns the next states of the graph's targets, which are its first sources."""
        return ops.aggregate(state, graph)

    def add_offset(self, x: Tensor) -> Tensor:
        return x if self.offset is None else x + self.offset


Conv = FMGNNConv | HGCNConv | FlatConv
# A conv stands for its hops along the edges. Any other step acts on each node alone.
Step = Callable[[Tensor], Tensor] | Conv


class SAGE(FlatConv):
    """`SAGEConv` with its two products taken first: a mean of sparse rows would be dense."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, hops=1, bias=True)
        self.root = FlatConv(in_channels, out_channels, hops=0, bias=False)

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        halves = super().transform, self.root.transform
        return torch.cat([half(x, relu_first=relu_first) for half in halves], 1)

    def hop(self, state: Tensor, start: Tensor, graph: Graph) -> Tensor:
        width = self.out_channels
        return ops.aggregate(state[:, :width], graph) + start[: graph.num_dst, width:]


class GAT(FlatConv):
    """`GATConv`. An edge's weight multiplies its share of the attention."""

    def __init__(
        self, in_channels: int, out_channels: int, dropout: Dropout, heads: int | None = None
    ) -> None:
        super().__init__(in_channels, out_channels, hops=1, bias=True)
        heads = heads or (1 if out_channels % _HEAD_WIDTH else out_channels // _HEAD_WIDTH)
        self.dropout = dropout
        self.att_src = torch.nn.Parameter(torch.empty(1, heads, out_channels // heads))
        self.att_dst = torch.nn.Parameter(torch.empty_like(self.att_src))
        for parameter in (self.lin.weight, self.att_src, self.att_dst):
            glorot(parameter)

    def hop(self, state: Tensor, start: Tensor, graph: Graph) -> Tensor:
        ends = graph.edge_index()
        shares = self._dropped(edge_softmax(self._logits(start, graph, ends), graph, ends))
        pairs = zip(self._by_head(start).unbind(1), shares.unbind(1), strict=True)
        return torch.cat([ops.aggregate(x, graph, share) for x, share in pairs], 1)

    def _by_head(self, start: Tensor) -> Tensor:
        return start.unflatten(1, self.att_src.shape[1:])

    def _logits(self, start: Tensor, graph: Graph, ends: Tensor) -> Tensor:
        """Returns each edge's logit in each head, `[E, heads]`."""
        heads = self._by_head(start)
        logits = at_ends((heads * self.att_src).sum(2), ends[0])
        logits = logits + at_ends((heads * self.att_dst).sum(2), ends[1])
        return F.leaky_relu(logits, 0.2)

    def _dropped(self, shares: Tensor) -> Tensor:
        if not (self.training and (kept := 1 - self.dropout.share) < 1):
            return shares
        mask = torch.empty_like(shares).bernoulli_(kept, generator=self.dropout.generator)
        return shares * mask.div_(kept or 1)


def edge_softmax(logits: Tensor, graph: Graph, ends: Tensor) -> Tensor:
    """The softmax of `[E, heads]` over the edges into each node, weighted by the graph."""
    logits, targets = logits + graph.edge_weight().log()[:, None], ends[1]
    largest = scatter(logits.detach(), targets, 0, graph.num_dst, "max")
    shares = (logits - at_ends(largest, targets)).exp()
    return shares / at_ends(sums_at(shares, targets, graph.num_dst), targets)


class CentroidHead(torch.nn.Module):
    """HGNN's classes: a linear map of the distances to trained points of the ball."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        centroids = torch.empty(settings.coreset_size, settings.hidden)
        self.centroids = torch.nn.Parameter(torch.nn.init.xavier_uniform_(centroids))
        self.lin = torch.nn.Linear(settings.coreset_size, classes)

    def forward(self, v: Tensor) -> Tensor:
        return self.lin(ops.cdist(ops.expmap0(v, BALL), self._centroid_points(), BALL))

    def _centroid_points(self) -> Tensor:
        return ops.expmap0(self.centroids, BALL)
