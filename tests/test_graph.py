"""Building, checking, moving and storing a Graph."""

import copy
import pickle

import pytest
import torch

from fmgnn_fast import Graph, ops

EDGES = torch.tensor([[2, 0, 1, 0], [0, 1, 0, 1]])
WEIGHTS = torch.tensor([1.0, 2.0, 3.0, 4.0])
ADJACENCY = [[0, 3, 1], [6, 0, 0]]


def adjacency(graph):
    return ops.aggregate(torch.eye(graph.num_src), graph)


def test_sizes():
    graph = Graph.from_edge_index(EDGES, (3, 2))
    assert (graph.num_src, graph.num_dst, graph.num_edges) == (3, 2, 4)
    assert repr(graph) == "Graph(num_src=3, num_dst=2, num_edges=4)"


def test_weights_default_to_one_and_repeated_edges_add():
    assert adjacency(Graph.from_edge_index(EDGES, 3)).tolist() == [[0, 1, 1], [2, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("edges", [EDGES.int(), EDGES.T.contiguous().T], ids=["int32", "strided"])
def test_forms_of_edge_index(edges):
    assert adjacency(Graph.from_edge_index(edges, (3, 2), WEIGHTS)).tolist() == ADJACENCY


def test_the_edge_index_class_of_pyg():
    from torch_geometric import EdgeIndex

    assert adjacency(Graph.from_edge_index(EdgeIndex(EDGES), (3, 2), WEIGHTS)).tolist() == ADJACENCY


def test_later_changes_to_the_edges_do_not_reach_the_graph():
    edges = EDGES.clone()
    graph = Graph.from_edge_index(edges, (3, 2), WEIGHTS)
    edges.fill_(10**9)
    assert adjacency(graph).tolist() == ADJACENCY


def test_trained_weights_get_a_gradient_at_every_step():
    weights = WEIGHTS.clone().requires_grad_()
    graph = Graph.from_edge_index(EDGES, (3, 2), weights)
    x = torch.tensor([10.0, 20.0, 30.0])
    for expected in ([90, 60], [180, 120]):
        weights.grad = None
        out = ops.aggregate(x, graph)
        out.sum().backward()
        assert (out.tolist(), weights.grad.tolist()) == (expected, [30, 10, 20, 10])
        with torch.no_grad():
            weights *= 2


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph)), lambda graph: graph.to("cpu")],
    ids=["deepcopy", "pickle", "to"],
)
def test_copies(clone):
    assert adjacency(clone(Graph.from_edge_index(EDGES, (3, 2), WEIGHTS))).tolist() == ADJACENCY


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((EDGES.tolist(), 3), TypeError, "edge_index must be a tensor"),
        ((EDGES.float(), 3), TypeError, "edge_index must have dtype int64 or int32"),
        ((EDGES.T, 3), ValueError, r"edge_index must have shape \[2, E\], got \[4, 2\]"),
        ((EDGES, 2), IndexError, r"edge_index\[0\] must .*\[0, 2\), got 2"),
        ((EDGES, (3, 1)), IndexError, r"edge_index\[1\] must .*\[0, 1\), got 1"),
        ((EDGES - 1, 3), IndexError, r"edge_index\[0\] must .* got -1"),
        ((EDGES + 2**32, 3), IndexError, r"edge_index\[0\] must .* got 4294967296"),
        ((EDGES, 3.0), TypeError, "num_nodes must be an integer or a pair"),
        ((EDGES, (3, 3, 3)), TypeError, "num_nodes must be an integer or a pair"),
        ((EDGES, -1), ValueError, "num_nodes must be from 0 to"),
        ((EDGES, 2**31), ValueError, "num_nodes must be from 0 to"),
        ((EDGES, 3, WEIGHTS[:3]), ValueError, r"edge_weight must have shape \[E\] = \[4\]"),
        ((EDGES, 3, torch.ones(3, requires_grad=True)), ValueError, "edge_weight must have shape"),
        ((EDGES, 3, WEIGHTS.long()), TypeError, "edge_weight must have dtype"),
        ((EDGES, 3, WEIGHTS.to("meta")), ValueError, "edge_weight must be on the device"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"^{message}"):
        Graph.from_edge_index(*arguments)
