"""The layer of Chami et al., "Hyperbolic Graph Convolutional Neural Networks" (2019)."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.typing import OptPairTensor, Size

from fmgnn_fast import _checks, ops
from fmgnn_fast.graph import Graph
from fmgnn_fast.limits import as_curvature
from fmgnn_fast.nn._base import InputSteps, TangentConv
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.nn._dense import is_plain_linear
from fmgnn_fast.nn._normalize import Edges
from fmgnn_fast.ops._edge_sums import at_ends
from fmgnn_fast.ops._linear import linear
from fmgnn_fast.ops._midpoint import aggregate_logs
from fmgnn_fast.ops._precision import for_a_gather, widened
from fmgnn_fast.ops._rows import row_op

_PAIRS: WeakKeyDictionary[Graph, Tensor] = WeakKeyDictionary()


class HGCNConv(TangentConv, Curved):
    """The layer of HGCN (Chami et al., 2019): `Â log(exp(W x) ⊕ exp(b))`, with no activation.

    It takes and gives tangent vectors at the origin. At curvature 0 and with b = 0 it is PyG's
    `GCNConv`. Neither of its two options holds a vector for each edge.

    Args:
        in_channels: the width of the input, or -1 to take it from the first one.
        out_channels: the width of the output.
        curvature: below 0 a Poincaré ball, and above 0 a sphere.
        learn_curvature: train it, as the parameter `k`.
        attention: multiply the weight of an edge j → i by `sigmoid(att([t_i, t_j]))`, where t are
            the states that `transform` gives, and `att` is a linear layer. The sigmoid is that of
            the authors' code, where their paper has a softmax.
        local_aggregation: sum in the tangent space of the target's own point `x_i = exp(t_i)`,
            which gives `log(exp_{x_i}(Σ_j w_ij log_{x_i}(x_j)))`.
        bias: whether there is a b.
        cached: keep the first graph, and do not look at the edges again.

    Examples:
        >>> from torch_geometric.nn import GCNConv
        >>> x, edge_index = torch.randn(3, 16), torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> flat, gcn = nn.HGCNConv(16, 8, curvature=0.0), GCNConv(16, 8)
        >>> flat.load_state_dict(gcn.state_dict())
        <All keys matched successfully>
        >>> torch.allclose(flat(x, edge_index), gcn(x, edge_index), atol=1e-5)
        True
    """

    # For a layer that was pickled before it had these settings.
    attention = False
    local_aggregation = False

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        attention: bool = False,
        local_aggregation: bool = False,
        bias: bool = True,
        cached: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, bias, cached)
        self.curvature = as_curvature(curvature)
        self._hold_curvature(curvature, self.curvature, learn_curvature)
        self.attention, self.local_aggregation = attention, local_aggregation
        if attention:
            self.att = torch.nn.Linear(2 * self.out_channels, 1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_curvature(self.curvature)
        if self.attention:
            self.att.reset_parameters()

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        size: Size = None,
    ) -> Tensor:
        """The new states `[N, out]`. The arguments are `FMGNNConv`'s, but `x` has no axis M."""
        sources, graph = self._sources_and_graph(x, edge_index, edge_weight, size)
        if isinstance(graph, Graph) and (sources is not x or graph.num_src != graph.num_dst):
            self._check_bipartite()
        return self.diffuse(self.transform(sources), graph)

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        """`log(exp(W x) ⊕ exp(b))`, the layer of Ganea et al. (2018), as `[N, out]`.

        Args:
            x: `[N, in]`, dense or sparse CSR.
            relu_first: take `relu(x)` as the input, which then needs no memory of its own.

        Examples:
            >>> conv, x = nn.HGCNConv(4, 8), 0.1 * torch.randn(5, 4)
            >>> torch.allclose(conv.transform(x), conv.lin(x), atol=1e-5)  # b starts from 0
            True
        """
        (v,) = self._products([self.lin], x, None, InputSteps(relu_first))
        points = ops.expmap0(v, self.k)
        if self.bias is not None:
            points = ops.mobius_add(points, ops.expmap0(self.bias, self.k), self.k)
        return ops.logmap0(points, self.k)

    def _hop_along(
        self, graph: Graph, start: Tensor, own: Tensor, targets: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        if not (self.attention or self.local_aggregation):
            return super()._hop_along(graph, start, own, targets)
        graph = self._explained(graph)
        pairs, weights = _pairs_of(graph), graph.edge_weight()
        if targets is not None:
            pairs = torch.stack([targets[pairs[0]], pairs[1]])
        if self.attention:
            weights = weights * self._gates(start, pairs)
        if not self.local_aggregation:
            return lambda state: ops.aggregate(state, graph, weights)

        def hop(state: Tensor) -> Tensor:
            points = ops.expmap0(widened(state), self.k)
            centers = points[: graph.num_dst] if targets is None else points[targets]
            steps = aggregate_logs(points, graph, weights, pairs, centers, self.k)
            return ops.logmap0(row_op("expmap", centers, steps, k=self.k), self.k).to(state.dtype)

        return hop

    def _gates(self, start: Tensor, pairs: Tensor) -> Tensor:
        """Returns each edge's attention.

        `att` is linear, so each node is scored once as a target and once as a source.
        """
        states = widened(start)
        if is_plain_linear(self.att):
            scores = linear(states, self.att.weight.view(2, -1).to(states.dtype)).T
            bias: Tensor = self.att.bias
        else:  # its hooks must run. A last row of zeros gives the bias.
            zeros = torch.zeros_like(start)
            rows = torch.cat([torch.cat([start, zeros], 1), torch.cat([zeros, start], 1)])
            found = widened(self.att(F.pad(rows, (0, 0, 0, 1)))[:, 0])
            scores, bias = found[:-1].view(2, -1) - found[-1], found[-1]
        of_target, of_source = for_a_gather(scores)
        logits = at_ends(of_target + bias, pairs[0]) + at_ends(of_source, pairs[1])
        return logits.to(states.dtype).sigmoid()

    def _check_bipartite(self) -> None:
        if self.attention or self.local_aggregation:
            raise ValueError(
                "on a bipartite graph the targets have no state of their own, so attention and "
                "local_aggregation must be False"
            )


def _pairs_of(graph: Graph) -> Tensor:
    """Each edge's target and source. Outside a trace they are kept for as long as the graph is."""
    if not _checks.is_plain((graph._incoming.edges,)):
        return graph.edge_index().flip(0)
    if graph not in _PAIRS:
        with torch.inference_mode(False):  # so that any later call may save them for backward
            _PAIRS[graph] = graph.edge_index().flip(0)
    return _PAIRS[graph]
