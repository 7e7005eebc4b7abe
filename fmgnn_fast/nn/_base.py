"""What the convs share: PyG's forms of input, the product `W x`, and the hops along the edges."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Generator, Tensor
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.inits import reset
from torch_geometric.typing import OptPairTensor, Size

from fmgnn_fast import _checks, ops
from fmgnn_fast.graph import Graph
from fmgnn_fast.limits import as_size
from fmgnn_fast.nn._dense import is_plain_linear
from fmgnn_fast.nn._memo import is_recorded
from fmgnn_fast.nn._normalize import Edges, Normalizer, count_targets
from fmgnn_fast.nn._sparse import SparseProduct, with_values
from fmgnn_fast.ops._aggregate import diffuse
from fmgnn_fast.ops._dropout import dropout
from fmgnn_fast.ops._linear import linear


class InputSteps(NamedTuple):
    """A ReLU and a dropout before a layer's product. Dropout keeps signs, so they commute."""

    relu: bool = False
    rate: float = 0.0
    generator: Generator | None = None

    def applied_to(self, x: Tensor) -> Tensor:
        """Takes the steps through memory. Sparse features stay sparse."""
        if x.layout != torch.strided:
            return with_values(x, self.applied_to(x.values())) if self.relu or self.rate else x
        if self.rate:
            x = dropout(x, self.rate, self.generator)
        return x.relu() if self.relu else x


class TangentConv(MessagePassing):
    """A layer in two halves: `transform` acts on each node alone, and `diffuse` along the edges.

    PyG's tools know it as a conv, though it never calls `propagate`.
    """

    hops: int = 1
    self_weight: float = 0.0

    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int, bias: bool, cached: bool
    ) -> None:
        super().__init__(aggr="sum", node_dim=0)
        width = in_channels[0] if isinstance(in_channels, tuple | list) else in_channels
        self.in_channels = -1 if width == -1 else as_size("in_channels", width, "features")
        self.out_channels = as_size("out_channels", out_channels, "width")
        self.cached = cached
        self.lin = Linear(
            self.in_channels, self.out_channels, bias=False, weight_initializer="glorot"
        )
        self.bias = torch.nn.Parameter(torch.empty(self.out_channels)) if bias else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset(self.lin)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._normalizer = Normalizer()
        self._sparse_product = SparseProduct()

    def transform(self, x: Tensor, *, relu_first: bool = False) -> Tensor:
        """All that the layer does to each node alone. The result is what `diffuse` starts from."""
        raise NotImplementedError

    def diffuse(
        self, start: Tensor, graph: Graph | Sequence[Graph | Callable[[Tensor], Tensor]]
    ) -> Tensor:
        """The layer's output, from the result `start` of `transform`.

        `forward` normalises the graph and calls `diffuse(transform(x), graph)`. Call the two
        halves yourself to run a layer on a graph that does not fit the device.

        Args:
            start: a row for each source node of the first hop.
            graph: a `Graph` for all hops, or a block for each. A block is a `Graph` whose targets
                are its first sources, as neighbour sampling gives it. A function from the states
                to the next states may stand in its place, to call `hop` on a slice at a time.

        Examples:
            >>> conv, x = nn.FMGNNConv(4, 8), torch.randn(3, 4)
            >>> graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]), 3)
            >>> torch.allclose(conv.diffuse(conv.transform(x), graph), conv(x, graph))
            True
        """
        blocks = [graph] * self.hops if isinstance(graph, Graph) else graph
        if len(blocks) != self.hops:
            raise ValueError(f"hops={self.hops} needs a block for each hop, got {len(blocks)}")
        state = own = self._as_rows(start)
        if whole := self._graph_for_one_call(blocks):
            return self._as_output(diffuse(own, whole, self.hops, self.self_weight))
        hop: Callable[[Tensor], Tensor]
        for index, block in enumerate(blocks):
            if index == 0 or block is not blocks[index - 1]:
                hop = self._hop_along(block, start, own) if isinstance(block, Graph) else block
            state = hop(state)
        return self._as_output(state)

    def hop(
        self, state: Tensor, start: Tensor, graph: Graph, targets: Tensor | None = None
    ) -> Tensor:
        """One step of `diffuse`: `(1 - self_weight) Â state + self_weight start[targets]`.

        Args:
            state: `[N_src, F]`, a flat row for each source node.
            start: the result of `transform`, for the same nodes.
            graph: the edges of this step, whose weights are Â.
            targets: `[N_dst]`, the source node that each target is. By default they are the first.

        Returns:
            The next states, `[N_dst, F]`.

        Examples:
            >>> conv = nn.FMGNNConv(4, 1, curvatures=[0.0], self_weight=0.25)
            >>> start = torch.tensor([[[4.0]], [[8.0]]])
            >>> into_node_1 = Graph.from_edge_index(torch.tensor([[0], [0]]), (2, 1))
            >>> conv.hop(start.flatten(1), start, into_node_1, targets=torch.tensor([1]))
            tensor([[5.]])
        """
        own = self._as_rows(start[: graph.num_dst] if targets is None else start[targets])
        return self._hop_along(graph, start, own, targets)(state)

    def _graph_for_one_call(self, blocks: Sequence[object]) -> Graph | None:
        """The graph of all hops, if the kernel that blends as it sums can take them together."""
        graph = blocks[0] if self.hops > 1 or (self.hops and self.self_weight) else None
        if not (isinstance(graph, Graph) and self._has_fixed_weights(graph)):
            return None
        is_whole = graph.num_src == graph.num_dst and all(block is graph for block in blocks)
        return graph if is_whole else None

    def _has_fixed_weights(self, graph: Graph) -> bool:
        """Whether a hop is the sum with the graph's own weights, which need no gradient."""
        # A recorded program may later be given edge weights that need one.
        if self.explain or is_recorded():
            return False
        return self._keeps_the_weights() and graph._has_constant_weights()

    def _keeps_the_weights(self) -> bool:
        """Whether a hop is known to be the sum with the graph's own weights."""
        return False

    def _hop_along(
        self, graph: Graph, start: Tensor, own: Tensor, targets: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Does the work that all hops on one graph share. `own` starts with the targets' rows."""
        graph = self._explained(self._attended(graph, start, targets))
        if not self.self_weight:
            return lambda state: ops.aggregate(state, graph)
        # Scaling the edges saves a pass over the states.
        graph = graph._scaled(1 - self.self_weight, torch.promote_types(own.dtype, torch.float32))
        kept = self.self_weight * first_rows(own, graph.num_dst)
        return lambda state: ops.aggregate(state, graph).add_(kept)

    def _attended(self, graph: Graph, start: Tensor, targets: Tensor | None) -> Graph:
        """The graph with the weights that this layer gives to its edges."""
        return graph

    def _as_rows(self, start: Tensor) -> Tensor:
        """The states in the form `[N, F]` in which they travel along the edges."""
        return start

    def _as_output(self, rows: Tensor) -> Tensor:
        return rows

    def _sources_and_graph(
        self, x: Tensor | OptPairTensor, edges: Edges, weight: Tensor | None, size: Size
    ) -> tuple[Tensor, Graph | Sequence[Graph]]:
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
        """Applies the edge mask of PyG's `Explainer`.

        As in PyG, the mask scales the normalised weights, and leaves the added loops alone.
        """
        if not self.explain:
            return graph
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        mask = torch.nn.functional.pad(mask, (0, graph.num_edges - len(mask)), value=1)
        return graph.with_weights(graph.edge_weight() * mask)

    def _products(
        self,
        lins: Sequence[torch.nn.Module],
        x: Tensor,
        manifolds: int | None,
        first: InputSteps,
    ) -> Sequence[Tensor]:
        """`W x` for each of `lins`, with `x [N, in]` or, given the manifolds, `[N, M, in]`.

        Plain weights are multiplied together, so that x is read, and its mask drawn, only once.
        """
        check_features(x)
        for lin in lins:
            if isinstance(lin, Linear) and lin.in_channels == -1:
                lin.initialize_parameters(lin, (x,))
        plain: list[Any] = [lin for lin in lins if is_plain_linear(lin) and lin.bias is None]
        for lin in lins:
            # Reading the weight of any other module could run its parametrization a second time.
            known = getattr(lin, "in_channels", x.shape[-1])
            _check_width(x, cast(Linear, lin).weight.shape[1] if lin in plain else known, manifolds)
        if len(plain) < len(lins):
            x = first.applied_to(x)
            return [lin(x) for lin in lins]
        weights = [lin.weight for lin in plain]
        weight = torch.cat(weights) if len(lins) > 1 else weights[0]
        if x.layout == torch.strided:
            out = linear(x, weight, *first)
        else:
            out = self._sparse_product(first.applied_to(x), weight)
        return out.chunk(len(lins), -1) if len(lins) > 1 else [out]


def first_rows(x: Tensor, targets: int) -> Tensor:
    """The rows of a block's targets. A slice of all rows would cost a copy in the backward pass."""
    return x if x.shape[0] == targets else x[:targets]


def _check_width(x: Tensor, width: int, manifolds: int | None) -> None:
    if x.shape[-1] != width or (x.dim() == 3 and x.shape[1] not in (manifolds, manifolds and 1)):
        stacked = f" or [N, {manifolds}, {width}]" if manifolds else ""
        _checks.check_shape("x", x, False, f"[N, in_channels] = [N, {width}]{stacked}")


def check_features(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor of node features, got {type(x).__name__}")
    if x.layout not in (torch.strided, torch.sparse_csr):
        raise TypeError(f"x must be dense or sparse CSR (see to_sparse_csr), got {x.layout}")
    _checks.check_sparse_storage("x", x)
    if not x.is_floating_point():
        raise TypeError(f"x must have a floating dtype, got {x.dtype}")
    fits = x.dim() in (2, 3) if x.layout == torch.strided else x.dim() == x.sparse_dim()
    _checks.check_shape("x", x, fits, "[N, in_channels] or, if dense, [N, M, in_channels]")
