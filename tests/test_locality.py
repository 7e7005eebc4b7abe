"""A graph that is kept for many steps is visited in an order that changes no sum."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.utils import to_undirected

from fmgnn_fast import Graph, nn, ops, use_backend
from fmgnn_fast.ops._aggregate import diffuse

NODES, COMMUNITY = 2**14, 32


def communities(shuffled=True):
    """Directed edges, of which nine in ten stay in their community. Node 0 is a hub."""
    random = torch.Generator().manual_seed(0)
    sources = torch.randint(NODES, (3 * NODES,), generator=random)
    targets = sources // COMMUNITY * COMMUNITY + torch.randint(
        COMMUNITY, sources.shape, generator=random
    )
    targets[::10] = torch.randint(NODES, targets[::10].shape, generator=random)
    targets[:300] = 0
    names = torch.randperm(NODES, generator=random) if shuffled else torch.arange(NODES)
    return names[torch.stack([sources, targets])]


@pytest.fixture(scope="module")
def graphs():
    graph = Graph.from_edge_index(communities(), NODES, torch.rand(3 * NODES))
    return graph, graph.for_many_steps()


def test_the_order_brings_neighbours_together(graphs):
    plain, kept = graphs
    order = kept._reordered[-1]
    assert plain._reordered is None
    assert torch.equal(order.sort().values, torch.arange(NODES, dtype=torch.int32))
    sources, targets = order.argsort()[kept.edge_index()]
    assert ((sources - targets).abs() < 1024).float().mean() > 0.7
    assert torch.equal(kept.edge_index(), plain.edge_index())


@pytest.mark.parametrize("kind", ["in order", "no edges", "loops"])
def test_a_graph_that_would_gain_nothing_gets_no_order(kind):
    loops = torch.arange(NODES).expand(2, -1)
    edges = {"in order": communities(shuffled=False), "no edges": loops[:, :0], "loops": loops}
    assert Graph.from_edge_index(edges[kind], NODES).for_many_steps()._reordered is None


@pytest.mark.only("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [16, 5])
@pytest.mark.parametrize("hops", [None, 3])
def test_sums_and_their_gradients_keep_their_bits(cell, graphs, dtype, width, hops):
    x, incoming = torch.randn(2, NODES, width, dtype=dtype)

    def results(graph):
        leaf = x.clone().requires_grad_()
        out = diffuse(leaf, graph, hops, 0.25) if hops else ops.aggregate(leaf, graph)
        return out, *torch.autograd.grad(out, leaf, incoming)

    assert_close(*map(results, graphs), rtol=0, atol=0)


def test_other_weights_and_second_derivatives(graphs):
    x, weights = torch.randn(NODES, 2, requires_grad=True), torch.rand(3 * NODES)

    def results(graph):
        (slope,) = torch.autograd.grad(ops.aggregate(x, graph).square().sum(), x, create_graph=True)
        others = ops.aggregate(x, graph, weights), ops.aggregate(x, graph.with_weights(weights))
        return slope, *torch.autograd.grad(slope.sum(), x), *others

    with use_backend("cpu"):
        assert_close(*map(results, graphs))


def test_a_cached_model_finds_an_order_and_gives_the_same_results():
    x, edge_index, incoming = torch.randn(NODES, 4), communities(), torch.randn(NODES, 2)

    def results(model):
        torch.manual_seed(1)
        out = model(x, edge_index)
        return out, torch.autograd.grad(out, list(model.parameters()), incoming)

    model = nn.FMGNN(4, 16, 2, 2, coreset_size=4, dropout=0.5)
    with use_backend("cpu"):
        expected, model.cached = results(model), True
        found = results(model)
        assert model._normalizer._cache[0]._reordered is not None
        assert torch.equal(found[0], expected[0])
        assert_close(found[1], expected[1], rtol=1e-4, atol=1e-3)
        assert_close(results(pickle.loads(pickle.dumps(model))), found, rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_layer_follows_the_order_of_a_symmetric_graph():
    graph = Graph.from_edge_index(to_undirected(communities()), NODES).for_many_steps()
    assert graph._reordered[2].data_ptr() == graph._reordered[5].data_ptr()
    conv, x = nn.FMGNNConv(4, 16), torch.randn(NODES, 4, requires_grad=True)

    def results(layer):
        out = layer(x, graph)
        return out, torch.autograd.grad(out.square().sum(), x)

    with use_backend("cpu"):
        compiled = torch.compile(conv, backend="aot_eager", fullgraph=True)
        assert_close(results(compiled), results(conv))


def test_an_order_that_is_no_permutation_is_refused(graphs):
    *arrays, order = graphs[1]._reordered
    for bad, message in (order // 2, "name each row once"), (order + 1, "hold indices"):
        with pytest.raises(IndexError, match=f"order must {message}"):
            torch.ops.fmgnn_fast.aggregate.v2("cpu", torch.ones(NODES, 2), *arrays, bad)


def test_weights_that_were_frozen_for_a_while_are_still_followed():
    edge_index, nodes = communities(), NODES
    weight, x = torch.rand(edge_index.shape[1], requires_grad=True), torch.randn(nodes, 2)
    graph = Graph.from_edge_index(edge_index, nodes, weight)
    weight.requires_grad_(False)
    prepared = graph.for_many_steps()
    weight.mul_(2).requires_grad_()
    found = ops.aggregate(x, prepared)
    assert found.requires_grad
    assert torch.equal(found, ops.aggregate(x, graph))


def test_a_graph_prepared_in_inference_mode_can_be_trained_on():
    graph = Graph.from_edge_index(communities(), NODES)
    with torch.inference_mode():
        prepared = graph.for_many_steps()
    assert prepared._reordered
    x = torch.randn(graph.num_src, 2, requires_grad=True)
    found, expected = (torch.autograd.grad(ops.aggregate(x, g).sum(), x) for g in (prepared, graph))
    assert torch.equal(*found, *expected)


@pytest.mark.slow
def test_a_cached_layer_compiles_as_one_graph():
    conv = nn.FMGNNConv(4, 16, cached=True)
    x, edge_index = torch.randn(9, 4), torch.randint(9, (2, 20))
    compiled = torch.compile(conv, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, edge_index), conv(x, edge_index))
