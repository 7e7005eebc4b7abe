"""From PyG's forms of a graph to the `Graph` of Â = D^-½ (A + I) D^-½."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import Adj, SparseTensor
from torch_geometric.utils import to_edge_index

from fmgnn_fast import _checks
from fmgnn_fast.graph import Adjacency, Graph
from fmgnn_fast.nn._memo import GraphMemo, is_constant, is_recorded
from fmgnn_fast.nn._sparse import groups_of
from fmgnn_fast.ops._edge_sums import at_ends, strengths

# PyG's forms of a graph, a `Graph`, or a sampled block for each hop.
Edges: TypeAlias = Adj | Graph | Sequence[Graph]
_COMPRESSED = torch.sparse_csr, torch.sparse_csc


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
    sources, targets, is_valid = _ends_in_range(edge_index, layout)
    weights = (torch.ones_like(sources) if edge_weight is None else edge_weight).to(dtype)
    if layout.loops != "none":
        nodes = torch.arange(layout.targets, device=targets.device)
        loops = weights.new_ones(layout.targets + 1)  # the spare entry takes all other edges
        if layout.loops == "missing":
            is_loop = sources == targets
            if edge_weight is not None:
                is_last = _is_last_loop(is_loop, targets, layout.targets)
                loops = loops.index_put((targets.where(is_last, layout.targets),), weights)
            weights = weights.masked_fill(is_loop, 0)
        sources, targets = torch.cat([sources, nodes]), torch.cat([targets, nodes])
        weights = torch.cat([weights, loops[:-1]])

    def inverse_root_degree(along: Graph, ends: Tensor) -> Tensor:
        degree = strengths(along, ends, weights)
        if edge_weight is not None and _checks.is_readable(degree):
            _check_degrees(degree.detach())
        return degree.masked_fill(degree == 0, torch.inf).rsqrt()

    incoming = _grouped(targets, sources, layout.targets)
    graph = Graph(incoming, _grouped(sources, targets, layout.sources), None)
    of_source = of_target = inverse_root_degree(graph, targets)
    if layout.loops == "none":
        of_source = inverse_root_degree(graph._reversed(), sources)
    if is_valid is not None:
        of_target = of_target.where(is_valid, torch.nan)
    return graph.with_weights(at_ends(of_source, sources) * weights * at_ends(of_target, targets))


def _grouped(ends: Tensor, other_ends: Tensor, nodes: int) -> Adjacency:
    """Does what `Adjacency.group` does.

    On a small batch NumPy's radix sort takes a fraction of torch's time.
    """
    if not (_checks.is_plain((ends,)) and ends.is_cpu and nodes <= 2**16):
        return Adjacency.group(ends, other_ends, nodes)
    keys = ends.numpy()
    edges = keys.astype(np.uint16).argsort(kind="stable")
    offsets = np.bincount(keys + 1, minlength=nodes + 1).cumsum()
    neighbors = other_ends.numpy().astype(np.int32)[edges]
    return Adjacency(*map(torch.from_numpy, (offsets, neighbors, edges)))


def _ends_in_range(edge_index: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor | None]:
    """The sources and targets. A CPU checks them. A GPU would wait for that, so it clamps them.

    There the third result says whether all were in range. If not, every weight is to be NaN.
    """
    counts = layout.sources, layout.targets
    if edge_index.is_cpu or 0 in counts:
        ends = (_checks.in_range("edge_index", edge_index[row], counts[row]) for row in (0, 1))
        sources, targets = (row.long() for row in ends)
        return sources, targets, None
    sources, targets = (edge_index[row].long().clamp(0, counts[row] - 1) for row in (0, 1))
    return sources, targets, ((sources == edge_index[0]) & (targets == edge_index[1])).all()


def _is_last_loop(is_loop: Tensor, targets: Tensor, nodes: int) -> Tensor:
    """Marks each node's last self-loop, which is the one that counts in PyG.

    A plain scatter on a GPU would let any of them win.
    """
    places = torch.arange(targets.shape[0], device=targets.device)
    last = places.new_full((nodes,), -1).scatter_reduce(
        0, targets, places.where(is_loop, -1), "amax"
    )
    return last[targets] == places


class Normalizer:
    """Gives a layer its graph. With `cached` it keeps the first, and checks only later sizes."""

    _has_checked = False  # any edges on a GPU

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
        """Returns the layer's graph.

        `x` has a row for each source. A number of `targets` makes the graph bipartite.
        """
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
        if not (self._has_checked or x.is_cpu) and _can_wait_for(args[0]):
            # A first call is slow in any case, and most bad edges are bad from the start.
            for ends, count in zip(args[0], layout[:2], strict=True):
                _checks.check_index_range("edge_index", ends, count)
            self._has_checked = True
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
            self._cache = normalized_graph(*args).for_many_steps(), size, dtype
        return self._cache[0]


def count_targets(edges: Edges, default: int) -> int:
    """The number of target nodes, if this form of a graph knows it."""
    if isinstance(edges, Graph):
        return edges.num_dst
    if isinstance(edges, EdgeIndex):
        return edges.num_cols or default
    return default if isinstance(edges, Sequence) or not _is_matrix(edges) else edges.size(0)


def _can_wait_for(index: Tensor) -> bool:
    if not _checks.is_plain((index,)) or index.is_meta:
        return False
    return not (index.is_cuda and torch.cuda.is_current_stream_capturing())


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
    if isinstance(transposed, Tensor):
        _checks.check_sparse_storage("edge_index", transposed)
    if isinstance(transposed, Tensor) and transposed.layout == torch.sparse_coo:
        transposed = transposed.coalesce()  # to_edge_index would cut its gradient
        index, values = transposed.indices(), transposed.values()
    elif isinstance(transposed, Tensor) and transposed.layout in _COMPRESSED:
        # to_edge_index would wait for a GPU, and takes the offsets on trust.
        by_row, values = transposed.layout == torch.sparse_csr, transposed.values()
        offsets = transposed.crow_indices() if by_row else transposed.ccol_indices()
        other = transposed.col_indices() if by_row else transposed.row_indices()
        grouped = _checked_groups(offsets, other.shape[0]).to(other.dtype)
        index = torch.stack([grouped, other] if by_row else [other, grouped]).long()
    else:
        index, values = to_edge_index(transposed)
    return index.flip(0), values if values.is_floating_point() else values.float()


def _checked_groups(offsets: Tensor, entries: int) -> Tensor:
    """The row or column of each entry. Bad offsets that cannot be read give the bad index -1."""
    groups = groups_of(offsets, entries)
    if _checks.is_readable(offsets):
        _checks.check_offsets("the adjacency's offsets", offsets, entries)
        return groups
    is_valid = (offsets.diff() >= 0).all() & (offsets[0] == 0) & (offsets[-1] == entries)
    return groups.where(is_valid, -1)


def _check_degrees(degree: Tensor) -> None:
    """Refuses a node whose weights have a sum that is negative or not finite.

    As in PyG, single weights may be negative, since only the sums have their root taken.
    """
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
