"""The convs where PyG's own go: its forms of a graph, containers, transformations and Explainer."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, HeteroConv, Sequential, to_hetero

from fmgnn_fast import Graph, ops
from fmgnn_fast.nn import FMGNN, FMGNNConv, HGCNConv

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

NODES, WIDTH = 12, 5


def fmgnn_conv(*sizes, **options):
    return FMGNNConv(*sizes, output="mean", **options)


each_conv = pytest.mark.parametrize("build", [fmgnn_conv, HGCNConv])
each_flat_conv = pytest.mark.parametrize(
    "flat",
    [lambda: fmgnn_conv(WIDTH, 4, curvatures=[0]), lambda: HGCNConv(WIDTH, 4, curvature=0)],
    ids=["FMGNNConv", "HGCNConv"],
)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH)


@pytest.fixture
def edges(x):
    """Directed, with two loops and a lone node."""
    pairs = torch.cat([torch.randint(NODES - 1, (2, 30)), torch.tensor([[3, 5], [3, 5]])], 1)
    return pairs.unique(dim=1).contiguous()


def with_gcn(conv):
    gcn = GCNConv(WIDTH, 4)
    gcn.lin.load_state_dict(conv.lin.state_dict())
    return conv, gcn


def transposed(edges, weights, shape=(NODES, NODES)):
    return torch.sparse_coo_tensor(edges.flip(0), weights, shape).coalesce()


FORMS = {
    "edge_index": lambda edges, weights: (edges,),
    "repeated": lambda edges, weights: (torch.cat([edges, edges], 1),),
    "weighted": lambda edges, weights: (edges, weights),
    "EdgeIndex": lambda edges, weights: (EdgeIndex(edges, sparse_size=(NODES, NODES)), weights),
    "COO": lambda edges, weights: (transposed(edges, weights.detach()),),
    "CSR": lambda edges, weights: (transposed(edges, weights.detach()).to_sparse_csr(),),
}


@each_flat_conv
@pytest.mark.parametrize("form", FORMS)
def test_a_flat_conv_is_gcn_on_every_form_of_a_graph(x, edges, flat, form):
    weights = torch.rand(edges.shape[1], requires_grad=True)
    results = []
    for conv in with_gcn(flat()):
        out = conv(x, *FORMS[form](edges, weights))
        leaves = [conv.lin.weight, weights]
        results.append((out, torch.autograd.grad(out.square().sum(), leaves, allow_unused=True)))
    assert_close(*results)


@each_conv
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_the_values_of_a_sparse_adjacency_get_gradients(x, edges, build, layout):
    conv, edges = build(WIDTH, 4), edges[:, edges[0] != edges[1]]
    weights = torch.rand(edges.shape[1], requires_grad=True)
    matrix = torch.zeros(NODES, NODES).index_put(tuple(edges.flip(0)), weights)
    outs = conv(x, matrix.to_sparse(layout=layout)), conv(x, edges, weights)
    assert_close(*[(out, torch.autograd.grad(out.square().sum(), weights)) for out in outs])


@pytest.mark.parametrize("k", [-0.7, 0.4])
def test_hgcn_follows_its_formula(x, edges, k):
    conv, graph = HGCNConv(WIDTH, 4, curvature=k), Graph.from_edge_index(edges, NODES)
    torch.nn.init.normal_(conv.bias, std=0.3)
    moved = ops.mobius_add(ops.expmap0(conv.lin(x), k), ops.expmap0(conv.bias, k), k)
    assert_close(conv(x.to_sparse_csr(), graph), ops.aggregate(ops.logmap0(moved, k), graph))


@each_conv
def test_bipartite_input(x, build):
    conv = build((-1, -1), 4)
    pairs = torch.stack([torch.randint(n, (25,)) for n in (NODES, 6)])
    matrix = torch.zeros(7, NODES).index_put(tuple(pairs.flip(0)), torch.ones(25), True)
    scaled = matrix / (matrix.sum(0) * matrix.sum(1, keepdim=True)).sqrt().clamp_min(1)
    expected = scaled @ conv(x, pairs[:, :0])
    assert_close(conv((x, torch.randn(7, 2)), pairs), expected)
    assert_close(conv((x, None), pairs, size=(NODES, 7)), expected)
    assert_close(conv((x, None), matrix.to_sparse_csr()), expected)
    assert_close(conv((x, None), EdgeIndex(pairs, sparse_size=(NODES, 7))), expected)
    with pytest.raises(ValueError, match="transposed"):
        conv((x, torch.randn(7, 2)), matrix.T.to_sparse())


@pytest.mark.parametrize("option", [{"hops": 2}, {"self_weight": 0.1}, {"edge_attention": True}])
def test_options_that_need_the_targets_states_reject_a_bipartite_graph(x, edges, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        FMGNNConv(WIDTH, 4, **option)((x, x), edges)


def two_layers(build):
    layers = [(build(-1, 6), "x, e -> x"), torch.nn.ReLU(), (build(6, 3), "x, e -> x")]
    return Sequential("x, e", layers)


@each_conv
def test_a_batch_in_sequential_equals_its_graphs(x, edges, build):
    model, graphs = two_layers(build), [Data(x, edges), Data(x.flip(0), edges[:, ::2])]
    batch = next(iter(DataLoader(graphs, batch_size=2)))
    expected = torch.cat([model(graph.x, graph.edge_index) for graph in graphs])
    assert_close(model(batch.x, batch.edge_index), expected)


class OneLayer(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@each_conv
def test_to_hetero(x, edges, build):
    features = {"a": x, "b": torch.randn(20, 3)}
    links = {("a", "to", "a"): edges, ("a", "to", "b"): edges + torch.tensor([[0], [8]])}
    links["b", "to", "a"] = links["a", "to", "b"].flip(0)
    model = to_hetero(OneLayer(build(-1, 4)), (list(features), list(links)))
    found = model(features, links)
    by_hand = HeteroConv({kind: model.conv["__".join(kind)] for kind in links})
    assert {name: out.shape for name, out in found.items()} == {"a": (NODES, 4), "b": (20, 4)}
    assert_close(found, by_hand(features, links))


@each_flat_conv
@pytest.mark.parametrize("sigmoid", [False, True])
def test_an_edge_mask_acts_as_on_gcn(x, edges, flat, sigmoid):
    mask, results = torch.nn.Parameter(torch.rand(edges.shape[1])), []
    for conv in with_gcn(flat()):
        set_masks(conv, mask, edges, sigmoid)
        out = conv(x, edges)
        clear_masks(conv)
        results.append((out, torch.autograd.grad(out.square().sum(), mask), conv(x, edges)))
    assert_close(*results)


@pytest.mark.parametrize(
    "build", [lambda: two_layers(HGCNConv), lambda: FMGNN(WIDTH, 4, 2, 3, cached=True)]
)
def test_the_explainer_finds_only_edges_that_reach_the_node(x, build):
    model, chain = build(), torch.stack([torch.arange(NODES - 1), torch.arange(1, NODES)])
    before = model(x, chain)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
    assert explainer(x, chain, index=5).edge_mask.nonzero().flatten().tolist() == [3, 4]
    assert torch.equal(model(x, chain), before)


@each_conv
def test_copies_and_state_dicts(x, edges, build):
    conv, lazy = build(WIDTH, 4, learn_curvature=True), build(-1, 4, learn_curvature=True)
    for parameter in conv.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    expected = conv(x, edges)
    lazy.load_state_dict(conv.state_dict())
    for other in (lazy, copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert torch.equal(other(x, edges), expected)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (lambda: HGCNConv(WIDTH, 4, curvature=0, learn_curvature=True), ["k"]),
        (lambda: FMGNN(WIDTH, 4, 1, 2, learn_curvature=True), ["convs.0.fusion.k", "readout.k"]),
    ],
)
def test_learned_curvatures_train_and_reset(x, edges, module, names):
    module = module()
    start = copy.deepcopy(module.state_dict())
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):  # with a zero bias, HGCN's maps undo each other whatever the curvature
        module(x, edges).square().mean().backward()
        optimizer.step()
    assert all((module.get_parameter(name) != start[name]).all() for name in names)
    module.reset_parameters()
    assert all(torch.equal(module.get_parameter(name), start[name]) for name in names)


def test_a_parameter_is_shared_and_another_trained_tensor_is_refused():
    k = torch.nn.Parameter(torch.tensor([-0.5, 0.5]))
    model = FMGNN(WIDTH, 4, 2, curvatures=k)
    assert model.convs[1].fusion.k is model.readout.k is k
    with pytest.raises(TypeError, match="learn_curvature"):
        HGCNConv(WIDTH, 4, curvature=2 * k[0])


def test_edge_attention_follows_its_formula(x, edges):
    conv, k = FMGNNConv(WIDTH, 4, edge_attention=True).double(), (0.0, -1.0, 1.0)
    x, weights = x.double(), torch.rand(edges.shape[1]).double()
    graph = Graph.from_edge_index(edges, NODES, weights)
    fused = ops.fuse_tangent(conv.lin(x)[:, None], conv.fusion.lam, k, conv.bias)
    assert_close(conv(x, graph), ops.aggregate(fused, graph))

    tau = torch.nn.init.normal_(conv.attention.tau, std=0.3)
    points = [ops.expmap0(fused[:, m], k[m]) for m in range(3)]
    logits = -sum(tau[m] * ops.cdist(p, p, k[m]).square() for m, p in enumerate(points))
    matrix = transposed(edges, weights).to_dense()
    shifted = torch.nn.functional.normalize(matrix * logits.exp(), 1, eps=1e-300)
    expected = torch.einsum("ij,jmd->imd", shifted * matrix.sum(1, keepdim=True), fused)
    outs, leaves = (conv(x, graph), expected), list(conv.parameters())
    assert_close(*[(out, torch.autograd.grad(out.sin().sum(), leaves)) for out in outs])
