"""FMGNN's rivals, and the options of the networks."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import to_undirected
from training_helpers import CPU, fit_with

from fmgnn_fast import ops
from fmgnn_fast.app.data import datasets
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.data.splits import Shares
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.settings import HYBRID, HYBRID_PARTS, MODELS, RIVALS, Settings

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

WIDTH = 24


@pytest.fixture
def data():
    """Node 0 has no edge."""
    data = generate(240, 2400, features=WIDTH, classes=3, words=12)
    data.edge_index = to_undirected(data.edge_index[:, data.edge_index.all(0)])
    data.split = Shares(0.4, 0.2)
    return data


def network_for(data, name="fmgnn", classes=None, **settings):
    """The untrained network, and its arguments."""
    dataset, chosen = as_dataset(data, False), Settings(**{"hidden": 8, "model": name} | settings)
    scaling, generator = Scaling.fitted(chosen.scaling, dataset), torch.Generator().manual_seed(0)
    network = Network.untrained(chosen, scaling, dataset, classes, generator)
    return network, (data.x, dataset.edges().normalized(data.num_nodes, network.norm, CPU))


@pytest.mark.parametrize(
    ("name", "theirs", "names"),
    [
        ("gcn", lambda: pyg.GCNConv(WIDTH, 16), {}),
        ("gat", lambda: pyg.GATConv(WIDTH, 8, heads=2), {}),
        ("sgc", lambda: pyg.SGConv(WIDTH, 16, K=3, bias=False), {}),
        (
            "sage",
            lambda: pyg.SAGEConv(WIDTH, 16),
            {
                "lin.weight": "lin_l.weight",
                "root.lin.weight": "lin_r.weight",
                "offset": "lin_l.bias",
            },
        ),
    ],
)
def test_a_flat_layer_and_its_gradients_are_pygs(data, name, theirs, names):
    (network, inputs), original = network_for(data, name, hidden=16, layers=1, hops=3), theirs()
    names, ours = {"offset": "bias"} | names, network.gnn.convs[0].named_parameters()
    pairs = [(p, original.get_parameter(names.get(n, n))) for n, p in ours]
    assert len(pairs) == len(list(original.parameters()))
    for parameter, counterpart in pairs:
        counterpart.data.copy_(parameter.data.normal_())
    out, expected = network(*inputs), original(data.x.to_dense(), data.edge_index)
    torch.testing.assert_close(out, expected)
    (out.square().mean() + expected.square().mean()).backward()
    for parameter, counterpart in pairs:
        torch.testing.assert_close(parameter.grad, counterpart.grad)


@pytest.mark.parametrize("name", ["gcn", "sgc", "hgcn", "hgnn", "sgcn", "fmgnn"])
@pytest.mark.parametrize("mean", [False, True])
def test_only_mean_aggregation_keeps_equal_nodes_equal(data, name, mean):
    data.x = torch.ones(data.num_nodes, 1)
    network, inputs = network_for(data, name, coreset_size=4, mean_aggregation=mean)
    out = network(*inputs)
    assert torch.allclose(out, out[0], atol=1e-5) == mean


def test_hgnns_centroids_get_the_embedding_as_it_is(data):
    network, _ = network_for(data, "hgnn", 3, dropout=0.5)
    assert network.steps()[1] == [network.gnn.head]


def test_hnn_ignores_the_edges(data):
    network, inputs = network_for(data, "hnn", layers=1)
    (conv,) = network.gnn.convs
    conv.bias.data.normal_(std=0.1)
    product = data.x.to_dense() @ conv.lin.weight.T
    points = ops.mobius_add(ops.expmap0(product, -1.0), ops.expmap0(conv.bias, -1.0), -1.0)
    torch.testing.assert_close(network(*inputs), ops.logmap0(points, -1.0))


@pytest.mark.parametrize("name", ["gcn", "hgcn", "sgcn"])
def test_the_decoder_gives_a_length_the_same_logit_in_each_space(data, name):
    e, pair = torch.tensor([[0.0, 0], [0.6, 0.8]]), torch.tensor([[0], [1]])
    network, _ = network_for(data, name, radius=3, temperature=0.5)
    assert network.logits(e, pair).item() == pytest.approx((3 - 1) / 0.5)


def test_centered_embeddings_forget_a_common_shift_and_scale(data):
    e, pairs = torch.tensor([[1.0, 0], [-1, 0], [0, 3], [0, -3]]), torch.tensor([[0, 0], [1, 2]])
    logits = network_for(data, "mlp", link_embeddings="centered")[0].logits(7 * e + 100, pairs)
    assert logits.tolist() == pytest.approx([2 - 4, 2 - 2], abs=1e-6)


def test_the_rival_gcn_is_pygs_two_layer_model(data):
    (network, inputs), original = network_for(data, "gcn", 3), pyg.GCN(WIDTH, 8, 2, 3)
    for parameter, counterpart in zip(network.parameters(), original.parameters(), strict=True):
        counterpart.data.copy_(parameter.data.normal_())
    torch.testing.assert_close(network(*inputs), original(data.x.to_dense(), data.edge_index))


@pytest.mark.parametrize(("size", "width"), [(160, 128), (16, 16), (3, 8), (5, 1), (1, 4)])
def test_an_even_coreset_has_one_length_and_favours_no_direction(data, size, width):
    network, _ = network_for(data, hidden=width, coreset_size=size, even_coreset=True)
    coreset = network.gnn.readout.coreset
    torch.testing.assert_close(coreset.norm(dim=1), torch.full((size,), 0.5))
    spread = torch.linalg.svdvals(coreset)[: max(size - 1, 1)]
    assert spread[-1] > 0.9 * spread[0]


def test_an_even_and_orthogonal_fmgnn_starts_with_the_angles_of_the_features(data):
    data.x = x = torch.nn.functional.normalize(torch.randn(240, 32))
    shape = {"hidden": 32, "layers": 1, "coreset_size": 40, "hops": 0}
    network, inputs = network_for(data, even_coreset=True, orthogonal=True, **shape)
    e = torch.nn.functional.normalize(network(*inputs).detach())[:50]
    torch.testing.assert_close(e @ e.T, x[:50] @ x[:50].T, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_orthogonal_reaches_every_layer(data, name):
    model, _ = network_for(data, name, coreset_size=4, orthogonal=True)
    weights = [p.detach() for key, p in model.named_parameters() if key.endswith("weight")]
    weights = [weight for weight in weights if len(weight) > 1]  # GIL's gates are no layers
    assert len(weights) >= (1 if name == "h2h-gcn" else 2)  # its layers are rotations as it is
    for weight in weights:
        torch.testing.assert_close(weight @ weight.T, torch.eye(8))


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 1])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    out = Dropout(share)(torch.ones(301, 333))
    assert out.eq(0).float().mean().item() == pytest.approx(share, abs=0.005)
    assert out.mean().item() == pytest.approx(float(share < 1), abs=0.03)


def test_dropout_has_one_mask_for_all_manifolds():
    out = Dropout(0.5)(torch.ones(50, 3, 4))
    assert out.eq(out[:, :1]).all()


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("name", [name for name in RIVALS if name != HYBRID])
def test_a_rival_learns(data, name, task):
    """Chance is a third for the classes. Links join near classes, so words say little of them."""
    settings = Settings(8, model=name, coreset_size=8, lr=0.05, epochs=30, score_every=5)
    model = fit_with(datasets.for_training(data), task, settings)
    assert model.scores["test"] > (0.45 if task == "node" else 0.5)


def test_hybrid_gcn_joins_the_embeddings_of_its_parts(data):
    graph = datasets.for_training(data)
    *of_parts, last = (
        Settings(8, model=name, lr=0.05, epochs=20, score_every=20)
        for name in (*HYBRID_PARTS, HYBRID)
    )
    parts = [fit_with(graph, "node", settings).embed(graph) for settings in of_parts]
    hybrid = fit_with(graph, "node", *of_parts, last)
    assert torch.equal(hybrid._dataset(graph).x, torch.cat(parts, 1))
    assert hybrid.scores["test"] > 0.7
