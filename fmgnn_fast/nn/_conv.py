"""One FMGNN layer: transform, fuse, aggregate."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.typing import Adj, OptPairTensor, Size

from fmgnn_fast import ops
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._attention import EdgeAttention
from fmgnn_fast.nn._base import TangentConv
from fmgnn_fast.nn._fusion import ManifoldFusion
from fmgnn_fast.nn._settings import DEFAULT_CURVATURES, as_count, as_fraction

_OUTPUTS = ("stack", "concat", "mean")


class FMGNNConv(TangentConv):
    """`Â fuse_tangent(W x, λ, k, b)`: tangent vectors at the origin in and out, no activation.

    Args:
        in_channels: the width of the input, or -1 to take it from the first one.
        out_channels: the width d of the output in each manifold.
        curvatures: one for each of the M manifolds, 1 to 4 of them.
        learn_curvature: train them, as the parameter `fusion.k`.
        output: `"stack"` gives `[N, M, d]`, `"concat"` `[N, M·d]` and `"mean"` `[N, d]`.
        hops: how often `a ← (1 - self_weight) Â a + self_weight a₀` is repeated.
        self_weight: the share of its own fused state a₀ that a node keeps at each hop.
        edge_attention: shift the weights of Â toward the neighbours that lie close.
        bias: whether there is a b.
        cached: keep the first graph, and do not look at the edges again.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        *,
        curvatures: Sequence[float] | Tensor = DEFAULT_CURVATURES,
        learn_curvature: bool = False,
        output: str = "stack",
        hops: int = 1,
        self_weight: float = 0.0,
        edge_attention: bool = False,
        bias: bool = True,
        cached: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, bias, cached)
        if output not in _OUTPUTS:
            raise ValueError(f"output must be one of {', '.join(_OUTPUTS)}, got {output!r}")
        self.output = output
        self.hops = as_count("hops", hops, least=0)
        self.self_weight = as_fraction("self_weight", self_weight)
        self.fusion = ManifoldFusion(curvatures, learn_curvature=learn_curvature)
        self.attention = EdgeAttention(len(self.curvatures)) if edge_attention else None
        self.reset_parameters()

    @property
    def curvatures(self) -> tuple[float, ...]:
        return self.fusion.curvatures

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.fusion.reset_parameters()
        if self.attention is not None:
            self.attention.reset_parameters()

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj | Graph,
        edge_weight: Tensor | None = None,
        size: Size = None,
        *,
        relu_first: bool = False,
    ) -> Tensor:
        """`x` is `[N, in]` (dense or sparse CSR), `[N, M, in]`, or a pair `(x_src, x_dst)`.

        A `Graph` is used as it is. With `relu_first` the input is `relu(x)`, which then takes no
        memory of its own.
        """
        sources, graph = self._sources_and_graph(x, edge_index, edge_weight, size)
        if sources is not x or graph.num_src != graph.num_dst:
            self._check_bipartite()
        k = self.fusion.k
        v = self._transform(sources, len(k), relu_first)
        fused = ops.fuse_tangent(v if v.dim() == 3 else v[:, None], self.fusion.lam, k, self.bias)
        if self.attention is not None:
            graph = self.attention(fused, k, graph)
        graph = self._explained(graph)
        # Â is linear, so the mean can be taken first, at a fraction of the traffic.
        out = self._spread(fused.mean(1) if self.output == "mean" else fused, graph)
        return out.flatten(1) if self.output == "concat" else out

    def _spread(self, start: Tensor, graph: Graph) -> Tensor:
        """The hops. `1 - self_weight` scales the edges, and so costs no pass over the states."""
        out, kept = start.flatten(1), None
        if self.self_weight and self.hops:
            dtype = torch.promote_types(start.dtype, torch.float32)
            graph, kept = graph._scaled(1 - self.self_weight, dtype), self.self_weight * out
        for _ in range(self.hops):
            out = ops.aggregate(out, graph)
            if kept is not None:
                out += kept
        return out.unflatten(1, start.shape[1:])

    def _check_bipartite(self) -> None:
        if self.hops != 1 or self.self_weight or self.attention is not None:
            raise ValueError(
                "on a bipartite graph the targets have no state of their own, so hops must be 1, "
                "self_weight 0 and edge_attention False"
            )
