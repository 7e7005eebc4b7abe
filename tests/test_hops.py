"""A layer's two halves give the whole graph's result on sampled blocks and on slices."""

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import Graph
from fmgnn_fast.nn import FMGNN, FMGNNConv, HGCNConv

NODES, WIDTH = 30, 4


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH, dtype=torch.float64) / 2


@pytest.fixture
def edges(x):
    """Node n hears only from nodes up to n + 3, so that each hop needs three more of them."""
    targets = torch.arange(NODES).repeat(3)
    sources = (targets + torch.randint(-5, 4, targets.shape)).clamp(0, NODES - 1)
    return torch.stack([sources, targets]), torch.rand(len(targets), dtype=torch.float64)


def randomized(module):
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return module


def edges_into(edges, first, last, sources=NODES):
    index, weights = edges
    chosen = (first <= index[1]) & (index[1] < last)
    local = index[:, chosen] - torch.tensor([[0], [first]])
    return Graph.from_edge_index(local, (sources, last - first), weights[chosen])


@pytest.mark.parametrize("settings", [{}, {"self_weight": 0.3, "edge_attention": True}])
def test_blocks_give_the_rows_and_gradients_of_the_whole_graph(x, edges, settings):
    model = randomized(FMGNN(WIDTH, 5, 2, 3, coreset_size=4, hops=2, **settings))
    blocks = [edges_into(edges, 0, count, count + 3) for count in (14, 11, 8, 5)]
    results = model(x[:17], blocks), model(x, edges_into(edges, 0, NODES))[:5]
    gradients = [torch.autograd.grad(out.square().sum(), model.parameters()) for out in results]
    assert_close((results[0], gradients[0]), (results[1], gradients[1]), atol=1e-12, rtol=1e-10)
    with pytest.raises(ValueError, match="4 hops need a block each, got 3"):
        model(x[:17], blocks[:3])
    with pytest.raises(ValueError, match="a block for each hop, got 1"):
        model.convs[0](x[:17], blocks[:1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: HGCNConv(WIDTH, 5),
        lambda: FMGNNConv(WIDTH, 5, hops=2, self_weight=0.3),
        lambda: FMGNNConv(WIDTH, 5, hops=3, self_weight=0.3, edge_attention=True, output="mean"),
    ],
)
def test_slices_give_the_result_of_the_whole_graph(x, edges, build):
    conv = randomized(build())
    start = conv.transform(x, relu_first=True)
    slices = [(edges_into(edges, n, n + 10), torch.arange(n, n + 10)) for n in (0, 10, 20)]

    def hop_in_slices(state):
        return torch.cat([conv.hop(state, start, graph, targets) for graph, targets in slices])

    expected = conv(x.relu(), edges_into(edges, 0, NODES))
    assert_close(conv.diffuse(start, [hop_in_slices] * conv.hops), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("hops", "self_weight"), [(1, 0.3), (2, 0), (3, 0.1), (4, 1)])
def test_all_hops_in_one_call_equal_them_one_at_a_time(x, edges, hops, self_weight):
    conv = randomized(FMGNNConv(WIDTH, 5, hops=hops, self_weight=self_weight, output="concat"))
    index, weights = edges
    # Weights that need a gradient take the hops one at a time.
    outs = conv(x, index, weights), conv(x, index, weights.clone().requires_grad_())
    assert [out.grad_fn.name() == "DiffuseBackward" for out in outs] == [True, False]
    gradients = [torch.autograd.grad(out.square().sum(), conv.parameters()) for out in outs]
    assert_close((outs[0], gradients[0]), (outs[1], gradients[1]), atol=1e-12, rtol=1e-10)
