"""The layer of Chami et al., "Hyperbolic Graph Convolutional Neural Networks" (2019)."""

from torch import Tensor
from torch_geometric.typing import OptPairTensor, Size

from fmgnn_fast import ops
from fmgnn_fast.nn._base import TangentConv
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.nn._normalize import Edges
from fmgnn_fast.nn._settings import as_curvature


class HGCNConv(TangentConv, Curved):
    """`Â log(exp(W x) ⊕ exp(b))`: tangent vectors at the origin in and out, no activation.

    At curvature 0 and with b = 0 it is PyG's `GCNConv`. A positive curvature gives the sphere.

    Args:
        in_channels: the width of the input, or -1 to take it from the first one.
        out_channels: the width of the output.
        curvature: below 0 a Poincaré ball.
        learn_curvature: train it, as the parameter `k`.
        bias: whether there is a b.
        cached: keep the first graph, and do not look at the edges again.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        bias: bool = True,
        cached: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, bias, cached)
        self.curvature = as_curvature(curvature)
        self._hold_curvature(curvature, self.curvature, learn_curvature)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_curvature(self.curvature)

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        size: Size = None,
    ) -> Tensor:
        """`x` is `[N, in]` (dense or sparse CSR) or a pair `(x_src, x_dst)`."""
        sources, graph = self._sources_and_graph(x, edge_index, edge_weight, size)
        return self.diffuse(self.transform(sources), graph)

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        """`log(exp(W x) ⊕ exp(b))`, the layer of Ganea et al. (2018), of `x` or of `relu(x)`."""
        points = ops.expmap0(self._product(x, None, relu_first), self.k)
        if self.bias is not None:
            points = ops.mobius_add(points, ops.expmap0(self.bias, self.k), self.k)
        return ops.logmap0(points, self.k)
