"""The layers and the model: their formulas, settings, state and errors."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import GCNConv, MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fmgnn_fast import Graph, ops
from fmgnn_fast.nn import FMGNN, CoresetReadout, FermiDiracDecoder, FMGNNConv, ManifoldFusion
from fmgnn_fast.nn._readout import _gaussian_centers

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

NODES, WIDTH, K = 14, 6, (0.0, -1.0, 1.0)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH, dtype=torch.float64).relu()


@pytest.fixture
def edges(x):
    """Directed, with a loop, a repeated edge and a lone node."""
    return torch.cat([torch.randint(NODES - 1, (2, 30)), torch.tensor([[3, 1, 1], [3, 2, 2]])], 1)


def randomized(module):
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return module


def layer_by_formula(conv, x, edges, weights=None):
    if weights is not None:  # PyG gives a gradient even to a loop that a later one replaces
        pairs = edges.T.tolist()
        counts = [u != v or [u, v] not in pairs[i + 1 :] for i, (u, v) in enumerate(pairs)]
        weights = weights * torch.tensor(counts)
    index, values = gcn_norm(edges, weights, NODES, dtype=torch.float64)
    matrix = torch.zeros(NODES, NODES).double().index_put((index[1], index[0]), values, True)
    states = x if x.dim() == 3 else x[:, None].expand(-1, len(conv.curvatures), -1)
    v = states @ conv.lin.weight.T
    out = start = ops.fuse_tangent(v, conv.fusion.lam, conv.curvatures, conv.bias)
    for _ in range(conv.hops):
        out = (1 - conv.self_weight) * torch.einsum("ij,jmd->imd", matrix, out)
        out = out + conv.self_weight * start
    return out


def assert_same_with_gradients(found, expected, leaves):
    incoming = torch.randn_like(found)
    gradients = [torch.autograd.grad(out, leaves, incoming) for out in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-11, rtol=1e-10)


def test_of_a_nodes_repeated_loops_only_the_last_has_a_gradient(x):
    conv, edges = randomized(FMGNNConv(WIDTH, 2)), torch.tensor([[3, 1, 3], [3, 3, 3]])
    weights = torch.tensor([0.5, 1, 2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: conv(x, edges, w)[3], weights)


@pytest.mark.parametrize("output", ["stack", "concat", "mean"])
@pytest.mark.parametrize(
    "settings", [{}, {"hops": 3, "self_weight": 0.2}, {"curvatures": (-0.5, 2), "hops": 0}]
)
def test_a_layer_follows_its_formula(x, edges, settings, output):
    conv = randomized(FMGNNConv(WIDTH, 5, output=output, **settings))
    weights = torch.rand(edges.shape[1], dtype=torch.float64, requires_grad=True)
    stack = layer_by_formula(conv, x.requires_grad_(), edges, weights)
    expected = {"stack": stack, "concat": stack.flatten(1), "mean": stack.mean(1)}[output]
    leaves = [x, *conv.parameters(), *[weights] * (conv.hops > 0)]
    assert_same_with_gradients(conv(x, edges, weights), expected, leaves)


def test_a_flat_layer_with_no_bias_is_gcn(x, edges):
    conv, gcn = FMGNNConv(WIDTH, 5, curvatures=[0], output="mean"), GCNConv(WIDTH, 5)
    gcn.lin.load_state_dict(conv.lin.state_dict())
    assert isinstance(conv, MessagePassing)
    assert_close(conv(x.float(), edges), gcn(x.float(), edges))


@pytest.mark.parametrize("classes", [None, 3])
def test_the_model_follows_its_formula(x, edges, classes):
    model = randomized(FMGNN(WIDTH, 5, 2, classes, coreset_size=7, attention="paper", dropout=0.5))
    hidden = layer_by_formula(model.convs[0], x, edges).relu()
    last = layer_by_formula(model.convs[1], hidden, edges)
    e = ops.coreset_readout(last, model.readout.coreset, K, "paper")
    expected = e if classes is None else model.head(e)
    assert_same_with_gradients(model.eval()(x, edges), expected, list(model.parameters()))


def test_sparse_features_equal_dense_ones(x, edges):
    model = randomized(FMGNN(WIDTH, 5, 2, 3, coreset_size=7))
    # The second has as many stored values as the first, in other places.
    for features in (x, x.flip(0), x * (torch.arange(NODES) % 3 == 1)[:, None], 0 * x):
        found, expected = model(features.to_sparse_csr(), edges), model(features, edges)
        assert_same_with_gradients(found, expected, list(model.parameters()))


@pytest.mark.parametrize("column", [-1, WIDTH])
def test_a_bad_sparse_index_raises_or_gives_nan_where_it_cannot_be_read(column, monkeypatch):
    parts = torch.tensor([0, 1, 2]), torch.tensor([0, column]), torch.ones(2), (2, WIDTH)
    x = torch.sparse_csr_tensor(*parts, check_invariants=False)
    conv, no_edges = FMGNNConv(WIDTH, 5), torch.empty(2, 0, dtype=torch.long)
    with pytest.raises(IndexError, match="col_indices"):
        conv(x, no_edges)
    monkeypatch.setattr("fmgnn_fast._checks.is_readable", lambda tensor: False)  # as on a GPU
    good, bad = conv(x, no_edges)
    assert good.isfinite().all()
    assert bad.isnan().all()


def test_dropout_keeps_features_sparse_and_has_one_mask_for_all_manifolds(x, edges):
    model, seen = randomized(FMGNN(WIDTH, 32, 2, coreset_size=3, dropout=0.5)), []
    for conv in model.convs:
        conv.register_forward_hook(lambda _, args, out: seen.append((args[0], out)))
    sparse = x.to_sparse_csr()
    model(sparse, edges)
    (dropped, hidden), (second_input, _) = seen
    assert set((dropped.values() / sparse.values()).tolist()) == {0, 2}
    mask = (second_input != 0).any(1, keepdim=True)
    assert_close(second_input, 2 * mask * hidden)  # the layer applies the ReLU itself
    assert 0.3 < mask[(hidden > 0).any(1, keepdim=True)].float().mean() < 0.7


def test_a_graph_is_used_as_it_is(x, edges):
    conv, weights = randomized(FMGNNConv(WIDTH, 5)), torch.rand(edges.shape[1]).double()
    graph = Graph.from_edge_index(edges, NODES, weights)
    fused = ops.fuse_tangent(conv.lin(x)[:, None], conv.fusion.lam, K, conv.bias)
    assert_close(conv(x, graph), ops.aggregate(fused, graph))


def test_layers_share_a_batchs_graph_and_it_goes_with_the_last_of_them(x, edges):
    convs = [randomized(FMGNNConv(WIDTH, 5)) for _ in range(2)]
    first, second = (weakref.ref(conv._normalizer(x, edges, None, False)) for conv in convs)
    assert first() is second() is not None
    del convs
    gc.collect()
    assert first() is None


def test_edges_changed_in_place_never_meet_a_stale_graph(x, edges):
    conv, weights = randomized(FMGNNConv(WIDTH, 5)), torch.rand(edges.shape[1]).double()
    for changed in (edges, weights, edges):
        assert_close(conv(x, edges, weights), layer_by_formula(conv, x, edges, weights))
        changed.numpy()[..., :9] = np.roll(changed.numpy()[..., 10:19], 1)


@pytest.mark.parametrize(
    "build", [FMGNNConv, lambda *sizes, cached: FMGNN(*sizes, 2, cached=cached)]
)
def test_cached_keeps_the_first_graph_and_rejects_another_size(x, edges, build):
    module = build(WIDTH, 5, cached=True).double()
    assert torch.equal(module(x, edges), module(x, edges.flip(0)))
    for other in ((x, edges[:, 1:]), (torch.cat([x, x]), edges)):
        with pytest.raises(ValueError, match="cached"):
            module(*other)
    module.reset_parameters()
    assert module(x, edges[:, 1:]).isfinite().all()


def test_cached_follows_the_dtype_and_trained_weights(x, edges):
    conv = FMGNNConv(WIDTH, 5, cached=True)
    conv(x.float(), edges)
    assert_close(conv.double()(x, edges), layer_by_formula(conv, x, edges), atol=1e-13, rtol=0)
    for _ in range(2):
        weights = torch.rand(edges.shape[1], dtype=torch.float64, requires_grad=True)
        expected = layer_by_formula(conv, x, edges, weights)
        assert_same_with_gradients(conv(x, edges, weights), expected, [weights])


@pytest.mark.parametrize("cached", [False, True])
def test_training_can_follow_inference_mode(x, edges, cached):
    model, sparse = FMGNN(WIDTH, 5, 2, 3, cached=cached).double(), x.to_sparse_csr()
    with torch.inference_mode():
        expected = model(sparse, edges).clone()
    found = model(sparse, edges)
    found.sum().backward()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse_csr])
def test_the_input_width_can_be_left_open(x, edges, layout):
    conv = FMGNNConv(-1, 5)
    assert conv(layout(x.float()), edges).shape == (NODES, 3, 5)
    with pytest.raises(ValueError, match="in_channels"):
        conv(layout(x.float()[:, 1:]), edges)


def test_state_and_its_start():
    state = FMGNN(WIDTH, 5, 1, 3).state_dict()
    layer = {f"convs.0.{key}" for key in ("lin.weight", "bias", "fusion.lam")}
    assert set(state) == layer | {"readout.coreset", "head.weight", "head.bias"}
    assert not state["convs.0.bias"].any()
    assert_close(state["convs.0.fusion.lam"], torch.full((3, 3), 0.1))
    assert state["convs.0.lin.weight"].abs().max() <= (6 / (WIDTH + 5)) ** 0.5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("cached", [False, True])
def test_a_used_model_can_be_copied(x, edges, clone, cached):
    model = randomized(FMGNN(WIDTH, 5, 2, 3, cached=cached))
    expected = model(x.to_sparse_csr(), edges)
    assert torch.equal(clone(model)(x.to_sparse_csr(), edges), expected)


def test_a_half_model_keeps_its_curvatures(x, edges):
    model = FMGNN(WIDTH, 5, 2, 3, curvatures=torch.tensor([-0.3, 0.7], dtype=torch.float64))
    expected = model(x.float(), edges)
    found = model.bfloat16()(x.bfloat16(), edges)
    assert model.curvatures == (-0.3, 0.7)
    assert_close(found, expected.bfloat16(), atol=0.02, rtol=0.02)


def test_the_coreset_is_fixed_and_leaves_the_random_state_alone():
    coresets = []
    for seed in (1, 2):
        _gaussian_centers.cache_clear()
        before = torch.manual_seed(seed).get_state(), np.random.get_state()[1].copy()
        coresets.append(CoresetReadout(9, 20).coreset)
        assert torch.equal(before[0], torch.get_rng_state())
        assert (before[1] == np.random.get_state()[1]).all()
    assert torch.equal(*coresets)
    assert float(coresets[0].norm(dim=1).mean()) == pytest.approx(0.5)
    assert torch.pdist(coresets[0]).min() > 0.2


def test_fusion_and_decoder(x, edges):
    fusion, points = randomized(ManifoldFusion((-1, 1))), x.view(NODES, 2, 3) / 5
    assert_close(fusion(points), ops.fuse(points, fusion.lam, (-1, 1)))
    squared = (x[edges[0]] - x[edges[1]]).square().sum(1)
    probability = FermiDiracDecoder(r=1.5, t=0.5)(x, edges).sigmoid()
    assert_close(probability, 1 / (torch.exp((squared - 1.5) / 0.5) + 1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("in_channels", 0),
        ("hidden_channels", 2.5),
        ("num_layers", 0),
        ("out_channels", 0),
        ("curvatures", ()),
        ("curvatures", (0, float("nan"))),
        ("coreset_size", 0),
        ("attention", "max"),
        ("hops", -1),
        ("self_weight", 1.5),
        ("dropout", -0.1),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        FMGNN(**{"in_channels": 3, "hidden_channels": 4, "num_layers": 2, name: value})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, e: (x[:, 1:], e), "x must have shape"),
        (lambda x, e: (x.long(), e), "x must have a floating dtype"),
        (lambda x, e: (x.to_sparse_coo(), e), "x must be dense or sparse CSR"),
        (lambda x, e: (x, e - 1), "edge_index must hold indices"),
        (lambda x, e: (x, e + 5), "edge_index must hold indices"),
        (lambda x, e: (x, e.tolist()), "edge_index must be a tensor"),
        (lambda x, e: (x, e.T), "edge_index must have shape"),
        (lambda x, e: (x, e, torch.ones(2)), "edge_weight must have shape"),
        (lambda x, e: (x, Graph.from_edge_index(e, 99)), "x must have shape"),
        (lambda x, e: (x, Graph.from_edge_index(e, NODES), e[0].float()), "edge_weight must be"),
    ],
)
def test_a_bad_input_is_named(x, edges, spoil, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        FMGNN(WIDTH, 4, 2)(*spoil(x.float(), edges))


def test_hops_with_a_self_weight_give_trained_edge_weights_their_gradient():
    torch.manual_seed(0)
    conv = FMGNNConv(3, 2, hops=3, self_weight=0.3).double()
    edges = torch.tensor([[0, 1, 2, 3, 1], [1, 2, 3, 0, 0]])
    x, weights = torch.randn(4, 3).double() / 3, torch.rand(5).double() + 0.5
    inputs = x.requires_grad_(), weights.requires_grad_()
    assert torch.autograd.gradcheck(lambda x, weights: conv(x, edges, weights), inputs)
