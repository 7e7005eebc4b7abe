"""One FMGNN layer: transform, fuse, aggregate."""

from collections.abc import Sequence

from torch import Tensor
from torch_geometric.typing import OptPairTensor, Size

from fmgnn_fast.backends import backend_for
from fmgnn_fast.graph import Graph
from fmgnn_fast.limits import DEFAULT_CURVATURES, as_fraction, as_size
from fmgnn_fast.nn._attention import EdgeAttention
from fmgnn_fast.nn._base import TangentConv
from fmgnn_fast.nn._dense import is_plain
from fmgnn_fast.nn._fusion import ManifoldFusion
from fmgnn_fast.nn._normalize import Edges
from fmgnn_fast.ops._aggregate import fuse_aggregate

_OUTPUTS = ("stack", "concat", "mean")


class FMGNNConv(TangentConv):
    """One layer of FMGNN (Deng et al., 2023): `Â fuse_tangent(W x, λ, k, b)`, with no activation.

    It takes and gives tangent vectors at the origin. Â is the adjacency matrix, normalised as in
    PyG's `GCNConv`. The parameters W, b and λ are `lin.weight`, `bias` and `fusion.lam`.

    Args:
        in_channels: the width of the input, or -1 to take it from the first one.
        out_channels: the width d of the output in each manifold.
        curvatures: one for each of the M manifolds, 1 to 4 of them. A `Parameter` is trained, and
            shared by all modules that are given it.
        learn_curvature: train them, as the parameter `fusion.k`. They may change their sign.
        output: `"stack"` gives `[N, M, d]`, `"concat"` `[N, M·d]` and `"mean"` `[N, d]`.
        hops: how often `a ← (1 - self_weight) Â a + self_weight a₀` is repeated.
        self_weight: the share of its own fused state a₀ that a node keeps at each hop.
        edge_attention: multiply an edge's weight by `exp(-Σ_m τ_m d_m²)`, for the distances
            between its ends, and scale each node's weights back to their former total. τ is the
            parameter `attention.tau`, which starts from 0.
        bias: whether there is a b.
        cached: keep the first graph, and do not look at the edges again. A later graph of another
            size is an error.

    Examples:
        >>> x, edge_index = torch.randn(3, 16), torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
        >>> nn.FMGNNConv(16, 8)(x, edge_index).shape
        torch.Size([3, 3, 8])
        >>> nn.FMGNNConv(16, 8, curvatures=(-1, 1), output="concat")(x, edge_index).shape
        torch.Size([3, 16])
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
        self.hops = as_size("hops", hops, "hops", least=0)
        self.self_weight = as_fraction("self_weight", self_weight)
        self.fusion = ManifoldFusion(curvatures, learn_curvature=learn_curvature)
        self.attention = EdgeAttention(len(self.curvatures)) if edge_attention else None
        self.reset_parameters()

    @property
    def curvatures(self) -> tuple[float, ...]:
        """The curvatures that the layer was built with. Trained ones are in `fusion.k`."""
        return self.fusion.curvatures

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.fusion.reset_parameters()
        if self.attention is not None:
            self.attention.reset_parameters()

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        size: Size = None,
        *,
        relu_first: bool = False,
        dropout_first: float = 0.0,
    ) -> Tensor:
        """The nodes' new states, in the shape that `output` names.

        Args:
            x: `[N, in]` (dense or sparse CSR), `[N, M, in]`, or a pair `(x_src, x_dst)`.
            edge_index: `[2, E]` or a transposed sparse adjacency, which are normalised. A `Graph`
                is used as it is, and so is a list with a block for each hop (see `diffuse`).
            edge_weight: `[E]`, by default ones.
            size: `(N_src, N_dst)` of a bipartite graph.
            relu_first: as in `transform`.
            dropout_first: as in `transform`.
        """
        sources, graph = self._sources_and_graph(x, edge_index, edge_weight, size)
        if isinstance(graph, Graph) and (sources is not x or graph.num_src != graph.num_dst):
            self._check_bipartite()
        if not (isinstance(graph, Graph) and self._fuses_as_it_sums(sources, graph)):
            start = self.transform(sources, relu_first=relu_first, dropout_first=dropout_first)
            return self.diffuse(start, graph)
        v = self._tangents(sources, relu_first, dropout_first)
        fusion = self.fusion
        states = fuse_aggregate(v, fusion.lam, fusion.k, self.bias, graph, self.output == "mean")
        return states.flatten(1) if self.output == "concat" else states

    def transform(
        self, x: Tensor, *, relu_first: bool = False, dropout_first: float = 0.0
    ) -> Tensor:
        """All that the layer does to each node alone: `fuse_tangent(W x, λ, k, b)`, `[N, M, d]`.

        Args:
            x: `[N, in]` (dense or sparse CSR) or `[N, M, in]`.
            relu_first: take `relu(x)` as the input, which then needs no memory of its own.
            dropout_first: in training, the rate of a dropout on the input. It has one mask for
                all manifolds, which is never stored.

        Examples:
            >>> conv, x = nn.FMGNNConv(4, 8), torch.randn(5, 4)
            >>> torch.allclose(conv.transform(x, relu_first=True), conv.transform(x.relu()))
            True
        """
        v = self._tangents(x, relu_first, dropout_first)
        return self.fusion(v, tangent=True, bias=self.bias)

    def _tangents(self, x: Tensor, relu_first: bool, dropout_first: float) -> Tensor:
        """`W x`, as `[N, M, d]` or, if all manifolds share it, as `[N, 1, d]`."""
        rate = as_fraction("dropout_first", dropout_first) * self.training
        v = self._product(x, len(self.curvatures), relu_first, rate)
        return v if v.dim() == 3 else v.unsqueeze(1)

    def _fuses_as_it_sums(self, x: Tensor, graph: Graph) -> bool:
        """Whether one op can stand for the fusion and the hop, and is quicker than the two."""
        is_one_sum = self.hops == 1 and not self.self_weight
        if not (is_one_sum and self._has_fixed_weights(graph) and self._is_unchanged()):
            return False
        # On a GPU it pays only where the manifolds share one vector and each has a result.
        return (x.dim() == 2 and self.output != "mean") or backend_for(x) == "cpu"

    def _is_unchanged(self) -> bool:
        """Whether the steps are this class's own, with nothing that watches or replaces them."""
        return (
            type(self) is FMGNNConv
            and not ("transform" in self.__dict__ or "diffuse" in self.__dict__)
            and is_plain(self.fusion, ManifoldFusion)
        )

    def _keeps_the_weights(self) -> bool:
        return self.attention is None

    def _attended(self, graph: Graph, start: Tensor, targets: Tensor | None) -> Graph:
        if self.attention is None:
            return graph
        return self.attention(start, self.fusion.k, graph, targets)

    def _as_rows(self, start: Tensor) -> Tensor:
        # Â is linear, so the mean can be taken first, at a fraction of the traffic.
        return start.mean(1) if self.output == "mean" else start.flatten(1)

    def _as_output(self, rows: Tensor) -> Tensor:
        if self.output != "stack":
            return rows
        return rows.unflatten(1, (len(self.curvatures), self.out_channels))

    def _check_bipartite(self) -> None:
        if self.hops != 1 or self.self_weight or self.attention is not None:
            raise ValueError(
                "on a bipartite graph the targets have no state of their own, so hops must be 1, "
                "self_weight 0 and edge_attention False"
            )
