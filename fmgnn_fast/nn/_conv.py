"""One FMGNN layer: transform, fuse, aggregate."""

from collections.abc import Sequence
from typing import Any

from torch import Generator, Tensor
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import reset
from torch_geometric.typing import OptPairTensor, Size

from fmgnn_fast.backends import backend_for
from fmgnn_fast.graph import Graph
from fmgnn_fast.limits import DEFAULT_CURVATURES, as_fraction, as_size
from fmgnn_fast.nn._attention import EdgeAttention
from fmgnn_fast.nn._base import InputSteps, TangentConv, first_rows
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
        root_weight: add `R x` to the result, so that a node's own state has weights apart from
            those of its neighbours, as in `SAGEConv`. R is the parameter `root.weight`.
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
        root_weight: bool = False,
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
        self.root = None
        if root_weight:
            if isinstance(in_channels, tuple | list) and in_channels[0] != in_channels[1]:
                raise ValueError(f"root_weight needs one width of the input, got {in_channels}")
            self.root = Linear(self.in_channels, self.out_channels, False, "glorot")
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "root"):  # it was pickled by an earlier release
            self.root = None

    @property
    def curvatures(self) -> tuple[float, ...]:
        """The curvatures that the layer was built with. Trained ones are in `fusion.k`."""
        return self.fusion.curvatures

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.fusion.reset_parameters()
        if self.attention is not None:
            self.attention.reset_parameters()
        reset(self.root)

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        size: Size = None,
        *,
        relu_first: bool = False,
        dropout_first: float = 0.0,
        generator: Generator | None = None,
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
            generator: draws the seed of that dropout. By default torch's own does.
        """
        sources, graph = self._sources_and_graph(x, edge_index, edge_weight, size)
        if isinstance(graph, Graph) and (sources is not x or graph.num_src != graph.num_dst):
            self._check_bipartite()
        if self.root is None and not self._is_unchanged():
            if generator is not None:  # of which `transform` knows nothing
                sources = self._input_steps(False, dropout_first, generator).applied_to(sources)
                dropout_first = 0.0
            start = self.transform(sources, relu_first=relu_first, dropout_first=dropout_first)
            return self.diffuse(start, graph)
        first = self._input_steps(relu_first, dropout_first, generator)
        lins = [self.lin] if self.root is None else [self.lin, self.root]
        v, *own = self._tangents(sources, first, *lins)
        if isinstance(graph, Graph) and self._fuses_as_it_sums(sources, graph):
            fusion, is_mean = self.fusion, self.output == "mean"
            out = fuse_aggregate(v, fusion.lam, fusion.k, self.bias, graph, is_mean)
            out = out.flatten(1) if self.output == "concat" else out
        else:
            out = self.diffuse(self.fusion(v, tangent=True, bias=self.bias), graph)
        return out + self._as_own_term(first_rows(own[0], out.shape[0])) if own else out

    def transform(
        self, x: Tensor, *, relu_first: bool = False, dropout_first: float = 0.0
    ) -> Tensor:
        """What each node sends along its edges: `fuse_tangent(W x, λ, k, b)`, `[N, M, d]`.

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
        (v,) = self._tangents(x, self._input_steps(relu_first, dropout_first), self.lin)
        return self.fusion(v, tangent=True, bias=self.bias)

    def root_term(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        """`R x`, which a layer with `root_weight` adds to the result of `diffuse`.

        Args:
            x: as in `transform`.
            relu_first: as in `transform`.

        Examples:
            >>> conv, x = nn.FMGNNConv(4, 8, root_weight=True), torch.randn(3, 4)
            >>> graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]), 3)
            >>> parts = conv.diffuse(conv.transform(x), graph) + conv.root_term(x)
            >>> torch.allclose(parts, conv(x, graph), atol=1e-6)
            True
        """
        if self.root is None:
            raise ValueError("this layer has no root term: build it with root_weight=True")
        return self._as_own_term(*self._tangents(x, InputSteps(relu_first), self.root))

    def _input_steps(
        self, relu: bool, rate: float, generator: Generator | None = None
    ) -> InputSteps:
        return InputSteps(relu, as_fraction("dropout_first", rate) * self.training, generator)

    def _tangents(self, x: Tensor, first: InputSteps, *lins: Linear) -> list[Tensor]:
        """Each product, as `[N, M, d]` or, if all manifolds share it, as `[N, 1, d]`."""
        products = self._products(lins, x, len(self.curvatures), first)
        return [v if v.dim() == 3 else v.unsqueeze(1) for v in products]

    def _as_own_term(self, v: Tensor) -> Tensor:
        """Gives tangent vectors, which all manifolds may share, the shape of the output."""
        if self.output == "mean":
            return v.squeeze(1) if v.shape[1] == 1 else v.mean(1)
        v = v.expand(-1, len(self.curvatures), -1)
        return v.flatten(1) if self.output == "concat" else v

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
        has_own = self.self_weight or self.attention is not None or self.root is not None
        if self.hops != 1 or has_own:
            raise ValueError(
                "on a bipartite graph the targets have no state of their own, so hops must be 1, "
                "self_weight 0, and edge_attention and root_weight False"
            )
