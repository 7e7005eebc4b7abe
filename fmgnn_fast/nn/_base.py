"""What the convs share: PyG's forms of input, the product `W x`, and `Explainer`'s edge mask."""

import torch
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.typing import Adj, OptPairTensor, Size

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._normalize import Normalizer, count_targets
from fmgnn_fast.nn._settings import as_count
from fmgnn_fast.nn._sparse import SparseProduct, with_values
from fmgnn_fast.ops._linear import linear


class TangentConv(MessagePassing):
    """A layer `Â f(W x, b)`. PyG's tools know it as a conv, though it never calls `propagate`."""

    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int, bias: bool, cached: bool
    ) -> None:
        super().__init__(aggr="sum", node_dim=0)
        width = in_channels[0] if isinstance(in_channels, tuple | list) else in_channels
        self.in_channels = -1 if width == -1 else as_count("in_channels", width)
        self.out_channels = as_count("out_channels", out_channels)
        self.cached = cached
        self.lin = Linear(
            self.in_channels, self.out_channels, bias=False, weight_initializer="glorot"
        )
        self.bias = torch.nn.Parameter(torch.empty(self.out_channels)) if bias else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.lin.reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._normalizer = Normalizer()
        self._sparse_product = SparseProduct()

    def _sources_and_graph(
        self, x: Tensor | OptPairTensor, edges: Adj | Graph, weight: Tensor | None, size: Size
    ) -> tuple[Tensor, Graph]:
        bipartite = isinstance(x, tuple | list)
        sources, of_targets = x if isinstance(x, tuple | list) else (x, None)
        check_features(sources)
        targets = None
        if of_targets is not None:
            targets = of_targets.shape[0]
        elif size is not None and (bipartite or size[1] != sources.shape[0]):
            targets = size[1]
        elif bipartite:
            targets = count_targets(edges, sources.shape[0])
        return sources, self._normalizer(sources, edges, weight, self.cached, targets)

    def _explained(self, graph: Graph) -> Graph:
        """As in PyG, the mask scales the normalised weights, and leaves the added loops alone."""
        if not self.explain:
            return graph
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        mask = torch.nn.functional.pad(mask, (0, graph.num_edges - len(mask)), value=1)
        return graph._with_weights(graph._edge_weight() * mask)

    def _transform(self, x: Tensor, manifolds: int | None, relu: bool = False) -> Tensor:
        """`W x`, for `x [N, in]` or, with a number of manifolds, `[N, M, in]`."""
        if isinstance(self.lin.weight, torch.nn.UninitializedParameter):
            self.lin(torch.empty(0, x.shape[-1], dtype=x.dtype, device=x.device))
        width = self.lin.weight.shape[1]
        if x.shape[-1] != width or (
            x.dim() == 3 and x.shape[1] not in (manifolds, manifolds and 1)
        ):
            stacked = f" or [N, {manifolds}, {width}]" if manifolds else ""
            _checks.check_shape("x", x, False, f"[N, in_channels] = [N, {width}]{stacked}")
        if x.layout == torch.strided:
            return linear(x, self.lin.weight, relu)
        if relu:
            x = with_values(x, x.values().relu())
        return self._sparse_product(x, self.lin.weight)


def check_features(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor of node features, got {type(x).__name__}")
    if x.layout not in (torch.strided, torch.sparse_csr):
        raise TypeError(f"x must be dense or sparse CSR (see to_sparse_csr), got {x.layout}")
    if not x.is_floating_point():
        raise TypeError(f"x must have a floating dtype, got {x.dtype}")
    fits = x.dim() in (2, 3) if x.layout == torch.strided else x.dim() == x.sparse_dim()
    _checks.check_shape("x", x, fits, "[N, in_channels] or, if dense, [N, M, in_channels]")
