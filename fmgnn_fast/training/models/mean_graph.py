"""Aggregation by the mean over a node and its neighbours, as in the code of Chami et al. 2019.

`gcn_norm` scales a node's state by about the root of its degree, which sets hubs far from their
leaves.
"""

from torch import Tensor
from torch_geometric.utils import add_remaining_self_loops

from fmgnn_fast import Graph
from fmgnn_fast.nn._memo import GraphMemo


def _mean_graph(edge_index: Tensor, nodes: int) -> Graph:
    edges, _ = add_remaining_self_loops(edge_index, num_nodes=nodes)
    return Graph.from_edge_index(edges, nodes, 1 / edges[1].bincount()[edges[1]].double())


class MeanGraph:
    """A forward pre-hook for a module that takes `(x, edge_index)`, or a `Graph` in their place."""

    def __init__(self) -> None:
        self._graph = GraphMemo(_mean_graph)

    def __call__(self, module: object, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Graph]:
        x, edge_index = inputs
        return x, self._graph(edge_index, x.shape[0])
