"""From PyG's forms of a graph to the `Graph` of Â = D^-½ (A + I) D^-½."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import Adj, SparseTensor
from torch_geometric.utils import to_edge_index

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._memo import GraphMemo, is_constant, is_recorded

# PyG's forms of a graph, a `Graph`, or a sampled block for each hop.
Edges: TypeAlias = Adj | Graph | Sequence[Graph]


class Layout(NamedTuple):
    """The numbers of nodes, and which self-loops the graph gets."""

    sources: int
    targets: int
    # As in PyG's gcn_norm, an edge_index gets the loops that it lacks and a torch matrix gets one
    # more on every node. A bipartite graph has none.
    loops: str  # "missing", "added" or "none"


def normalized_graph(
    edge_index: Tensor, edge_weight: Tensor | None, layout: Layout, dtype: torch.dtype
) -> Graph:
    """The given edges keep their positions, and a loop for each node follows them.

    So no shape depends on the data, and the compiler can trace this.
    """
    sources = _checks.in_range("edge_index", edge_index[0], layout.sources).long()
    targets = _checks.in_range("edge_index", edge_index[1], layout.targets).long()
    weights = (torch.ones_like(sources) if edge_weight is None else edge_weight).to(dtype)
    if layout.loops != "none":
        nodes = torch.arange(layout.targets, device=targets.device)
        loops = weights.new_ones(layout.targets + 1)  # the spare entry takes all other edges
        if layout.loops == "missing":
            is_loop = sources == targets
            if edge_weight is not None:
                loops = loops.index_put((targets.where(is_loop, layout.targets),), weights)
            weights = weights.masked_fill(is_loop, 0)
        sources, targets = torch.cat([sources, nodes]), torch.cat([targets, nodes])
        weights = torch.cat([weights, loops[:-1]])

    def inverse_root_degree(ends: Tensor, count: int) -> Tensor:
        degree = weights.new_zeros(count).index_add(0, ends, weights)
        if edge_weight is not None and _checks.is_readable(degree):
            _check_degrees(degree.detach())
        return degree.masked_fill(degree == 0, torch.inf).rsqrt()

    of_source = of_target = inverse_root_degree(targets, layout.targets)
    if layout.loops == "none":
        of_source = inverse_root_degree(sources, layout.sources)
    weights = of_source[sources] * weights * of_target[targets]
    return Graph._from_checked(sources, targets, layout.sources, layout.targets, weights)


class Normalizer:
    """Gives a layer its graph. With `cached` it keeps the first, and checks only later sizes."""

    def __init__(self) -> None:
        self._memo = GraphMemo(normalized_graph)
        self._cache: tuple[Graph, tuple[int, int, int], torch.dtype] | None = None

    def __call__(
        self,
        x: Tensor,
        edges: Edges,
        edge_weight: Tensor | None,
        cached: bool,
        targets: int | None = None,
    ) -> Graph | Sequence[Graph]:
        """`x` has a row for each source. A number of `targets` makes the graph bipartite."""
        nodes = x.shape[0]
        if isinstance(edges, Graph):
            _check_graph(x, edges, edge_weight, targets)
            return edges
        if isinstance(edges, Sequence):
            if not (edges and all(isinstance(block, Graph) for block in edges)):
                raise TypeError("edge_index must be a tensor, a Graph or a list of Graphs")
            _check_graph(x, edges[0], edge_weight, None)
            return edges
        layout = Layout(nodes, nodes, "missing")
        if targets is not None:
            layout = Layout(nodes, targets, "none")
        if _is_matrix(edges):
            if targets is None and isinstance(edges, Tensor):
                layout = Layout(nodes, nodes, "added")
            edges, edge_weight = _matrix_entries(edges, edge_weight, layout)
        _check_edges(x, edges, edge_weight)
        dtype = torch.promote_types(x.dtype, torch.float32)
        args = _checks.unwrapped(edges), edge_weight, layout, dtype
        # A trace would take a kept graph for a constant, and ignore the edges that it is given.
        if not cached or is_recorded():
            return self._memo(*args)

        size = nodes, layout.targets, edges.shape[1]
        # Trained weights change between steps, and their autograd graph serves one backward pass.
        fixed = edge_weight is None or is_constant(edge_weight)
        if self._cache is not None:
            graph, cached_size, cached_dtype = self._cache
            _check_size(size, cached_size)
            if fixed and (cached_dtype, graph.device) == (dtype, x.device):
                return graph
        if not fixed or _checks.is_transformed():
            return normalized_graph(*args)
        with torch.inference_mode(False):
            self._cache = normalized_graph(*args), size, dtype
        return self._cache[0]


def count_targets(edges: Edges, default: int) -> int:
    """The number of target nodes, if this form of a graph knows it."""
    if isinstance(edges, Graph):
        return edges.num_dst
    if isinstance(edges, EdgeIndex):
        return edges.num_cols or default
    return default if isinstance(edges, Sequence) or not _is_matrix(edges) else edges.size(0)


def _is_matrix(edges: object) -> bool:
    if isinstance(edges, Tensor):
        return edges.layout != torch.strided
    return isinstance(edges, SparseTensor)


def _matrix_entries(
    transposed: Adj, edge_weight: Tensor | None, layout: Layout
) -> tuple[Tensor, Tensor]:
    if edge_weight is not None:
        raise ValueError("edge_weight must be None with a sparse adjacency, which holds weights")
    shape = [transposed.size(axis) for axis in range(transposed.dim())]
    if shape != [layout.targets, layout.sources]:
        raise ValueError(
            "a sparse adjacency must be transposed, with shape "
            f"[N_dst, N_src] = [{layout.targets}, {layout.sources}], got {shape}"
        )
    if isinstance(transposed, Tensor) and transposed.layout == torch.sparse_coo:
        transposed = transposed.coalesce()  # to_edge_index would cut its gradient
        index, values = transposed.indices(), transposed.values()
    else:
        index, values = to_edge_index(transposed)
    return index.flip(0), values if values.is_floating_point() else values.float()


def _check_degrees(degree: Tensor) -> None:
    """As in PyG, single weights may be negative. It is their sums whose root is taken."""
    bad = ~(degree.isfinite() & (degree >= 0))
    if bad.any():
        node = int(bad.nonzero()[0])
        raise ValueError(
            f"edge_weight must be finite and must not make a node's degree negative, but the "
            f"weights at node {node} add up to {float(degree[node]):g}. To use signed weights "
            "without normalisation, pass a Graph"
        )


def _check_size(size: tuple[int, int, int], cached_size: tuple[int, int, int]) -> None:
    if size != cached_size:
        raise ValueError(
            f"with cached=True the graph must keep its (sources, targets, edges) = {cached_size}, "
            f"got {size}: use cached=False for graphs that change"
        )


def _check_graph(x: Tensor, graph: Graph, edge_weight: Tensor | None, targets: int | None) -> None:
    if edge_weight is not None:
        raise ValueError("edge_weight must be None with a Graph, which brings its own weights")
    sources = graph.num_src
    _checks.check_shape("x", x, x.shape[0] == sources, "[{}, ...], a row for each node", sources)
    if targets is not None and targets != graph.num_dst:
        raise ValueError(f"the graph has {graph.num_dst} target nodes, but x_dst has {targets}")


def _check_edges(x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> None:
    _checks.check_index_pairs("edge_index", edge_index, "E")
    _checks.check_device("edge_index", edge_index.device, "x", x)
    if edge_weight is not None:
        _checks.check_floats(edge_weight=edge_weight)
        _checks.check_device("edge_weight", edge_weight.device, "x", x)
        _checks.check_edge_weight(edge_weight, edge_index.shape[1])
