"""From PyG's `edge_index` to the `Graph` of Â = D^-½ (A + I) D^-½."""

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fmgnn_fast import _checks
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._memo import GraphMemo, is_constant


def normalized_graph(
    edge_index: Tensor, edge_weight: Tensor | None, nodes: int, dtype: torch.dtype
) -> Graph:
    # gcn_norm indexes with the edges, so they are checked before it sees them.
    _checks.check_index_range("edge_index", edge_index, nodes)
    if edge_weight is not None:
        edge_weight = edge_weight.to(dtype)
    edge_index, edge_weight = gcn_norm(edge_index.long(), edge_weight, nodes, dtype=dtype)
    return Graph.from_edge_index(edge_index, nodes, edge_weight)


class Normalizer:
    """Gives a layer its graph. If `cached`, later edges are taken on trust to be the first ones."""

    def __init__(self) -> None:
        self._memo = GraphMemo(normalized_graph)
        self._cache: tuple[Graph, tuple[int, int], torch.dtype] | None = None

    def __call__(
        self, x: Tensor, edge_index: Tensor | Graph, edge_weight: Tensor | None, cached: bool
    ) -> Graph:
        if isinstance(edge_index, Graph):
            _check_graph(x, edge_index, edge_weight)
            return edge_index
        _check_edges(x, edge_index, edge_weight)
        nodes, dtype = x.shape[0], torch.promote_types(x.dtype, torch.float32)
        args = _checks.unwrapped(edge_index), edge_weight, nodes, dtype
        if not cached:
            return self._memo(*args)

        size = nodes, edge_index.shape[1]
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


def _check_size(size: tuple[int, int], cached_size: tuple[int, int]) -> None:
    if size != cached_size:
        raise ValueError(
            f"with cached=True the graph must keep its (nodes, edges) = {cached_size}, got {size}: "
            "use cached=False for graphs that change"
        )


def _check_graph(x: Tensor, graph: Graph, edge_weight: Tensor | None) -> None:
    if edge_weight is not None:
        raise ValueError("edge_weight must be None with a Graph, which brings its own weights")
    sources = graph.num_src
    _checks.check_shape("x", x, x.shape[0] == sources, f"[{sources}, ...], a row for each node")


def _check_edges(x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> None:
    _checks.check_index_pairs("edge_index", edge_index, "E")
    _checks.check_device("edge_index", edge_index.device, "x", x)
    if edge_weight is not None:
        count = edge_index.shape[1]
        _checks.check_floats(edge_weight=edge_weight)
        _checks.check_device("edge_weight", edge_weight.device, "x", x)
        fits = edge_weight.shape == (count,)
        _checks.check_shape("edge_weight", edge_weight, fits, f"[E] = [{count}]")
