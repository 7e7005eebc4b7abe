"""FMGNN's rivals."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import to_undirected

from fmgnn_fast import ops
from fmgnn_fast.data.generated import generate
from fmgnn_fast.data.splits import Shares
from fmgnn_fast.training import hybrid, models
from fmgnn_fast.training.loop import fit
from fmgnn_fast.training.models import curved, flat
from fmgnn_fast.training.models.decoder import LinkDecoder
from fmgnn_fast.training.models.dropout import dropout
from fmgnn_fast.training.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

WIDTH, SETTINGS = 24, Settings(8, hops=3)


@pytest.fixture
def data():
    """Node 0 has no edge."""
    data = generate(240, 2400, features=WIDTH, classes=3, words=12)
    data.edge_index = to_undirected(data.edge_index[:, data.edge_index.all(0)])
    data.split = Shares(0.4, 0.2)
    return data


@pytest.mark.parametrize(
    ("ours", "theirs", "names"),
    [
        (flat.gcn, lambda: pyg.GCNConv(WIDTH, 16), {}),
        (flat.gat, lambda: pyg.GATConv(WIDTH, 8, heads=2), {}),
        (flat.SGC, lambda: pyg.SGConv(WIDTH, 16, K=3, bias=False), {}),
        (
            flat.SAGE,
            lambda: pyg.SAGEConv(WIDTH, 16),
            {
                "neighbors.weight": "lin_l.weight",
                "root.weight": "lin_r.weight",
                "root.bias": "lin_l.bias",
            },
        ),
    ],
    ids=["gcn", "gat", "sgc", "sage"],
)
def test_a_flat_layer_and_its_gradients_are_pygs(data, ours, theirs, names):
    layer, original = ours(WIDTH, 16, SETTINGS), theirs()
    pairs = [(p, original.get_parameter(names.get(n, n))) for n, p in layer.named_parameters()]
    assert len(pairs) == len(list(original.parameters()))
    for parameter, counterpart in pairs:
        counterpart.data.copy_(parameter.data.normal_())
    out, expected = layer(data.x, data.edge_index), original(data.x.to_dense(), data.edge_index)
    torch.testing.assert_close(out, expected)
    (out.square().mean() + expected.square().mean()).backward()
    for parameter, counterpart in pairs:
        torch.testing.assert_close(parameter.grad, counterpart.grad)


@pytest.mark.parametrize("name", ["gcn", "sgc", "hgcn", "hgnn", "sgcn", "fmgnn"])
@pytest.mark.parametrize("mean", [False, True])
def test_only_mean_aggregation_keeps_equal_nodes_equal(data, name, mean):
    model = models.build(name, Settings(8, coreset_size=4, mean_aggregation=mean), 1, None)
    out = model(torch.ones(data.num_nodes, 1), data.edge_index)
    assert torch.allclose(out, out[0], atol=1e-5) == mean


def test_hgnns_centroids_get_the_embedding_as_it_is(data):
    model, seen = models.build("hgnn", Settings(8, dropout=0.5), WIDTH, 3), []
    model.layers[-1].register_forward_hook(lambda module, inputs, out: seen.append(out))
    assert torch.equal(model(data.x, data.edge_index), model.head(seen[0], data.edge_index))


def test_hnn_ignores_the_edges(data):
    layer = curved.HNN(WIDTH, 8, SETTINGS)
    layer.conv.bias.data.normal_(std=0.1)
    product = data.x.to_dense() @ layer.conv.lin.weight.T
    points = ops.mobius_add(ops.expmap0(product, -1.0), ops.expmap0(layer.conv.bias, -1.0), -1.0)
    torch.testing.assert_close(layer(data.x, data.edge_index), ops.logmap0(points, -1.0))


@pytest.mark.parametrize("curvature", [None, curved.BALL, curved.SPHERE])
def test_the_decoder_gives_a_length_the_same_logit_in_each_space(curvature):
    e, pair = torch.tensor([[0.0, 0], [0.6, 0.8]]), torch.tensor([[0], [1]])
    decoder = LinkDecoder(Settings(radius=3, temperature=0.5), curvature)
    assert decoder(e, pair).item() == pytest.approx((3 - 1) / 0.5)


def test_centered_embeddings_forget_a_common_shift_and_scale():
    e, pairs = torch.tensor([[1.0, 0], [-1, 0], [0, 3], [0, -3]]), torch.tensor([[0, 0], [1, 2]])
    logits = LinkDecoder(Settings(link_embeddings="centered"))(7 * e + 100, pairs)
    assert logits.tolist() == pytest.approx([2 - 4, 2 - 2], abs=1e-6)


def test_the_rival_gcn_is_pygs_two_layer_model(data):
    model, original = models.build("gcn", SETTINGS, WIDTH, 3), pyg.GCN(WIDTH, 8, 2, 3)
    for parameter, counterpart in zip(model.parameters(), original.parameters(), strict=True):
        counterpart.data.copy_(parameter.data.normal_())
    expected = original(data.x.to_dense(), data.edge_index)
    torch.testing.assert_close(model(data.x, data.edge_index), expected)


@pytest.mark.parametrize(("size", "width"), [(160, 128), (16, 16), (3, 8), (5, 1), (1, 4)])
def test_an_even_coreset_has_one_length_and_favours_no_direction(size, width):
    settings = Settings(width, coreset_size=size, even_coreset=True)
    coreset = models.build("fmgnn", settings, WIDTH, None).readout.coreset
    torch.testing.assert_close(coreset.norm(dim=1), torch.full((size,), 0.5))
    spread = torch.linalg.svdvals(coreset)[: max(size - 1, 1)]
    assert spread[-1] > 0.9 * spread[0]


def test_an_even_and_orthogonal_fmgnn_starts_with_the_angles_of_the_features():
    settings = Settings(32, 1, coreset_size=40, hops=0, even_coreset=True, orthogonal=True)
    x = torch.nn.functional.normalize(torch.randn(50, 32))
    e = models.build("fmgnn", settings, 32, None)(x, torch.zeros(2, 0, dtype=torch.long))
    e = torch.nn.functional.normalize(e.detach())
    torch.testing.assert_close(e @ e.T, x @ x.T, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", [name for name in models.NAMES if name != models.HYBRID])
def test_orthogonal_reaches_every_layer(name):
    model = models.build(name, Settings(8, coreset_size=4, orthogonal=True), WIDTH, None)
    weights = [p.detach() for key, p in model.named_parameters() if key.endswith("weight")]
    assert len(weights) >= 2
    for weight in weights:
        torch.testing.assert_close(weight @ weight.T, torch.eye(8))


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 1])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    out = dropout(torch.ones(301, 333), share)
    assert out.eq(0).float().mean().item() == pytest.approx(share, abs=0.005)
    assert out.mean().item() == pytest.approx(float(share < 1), abs=0.03)


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("name", [name for name in models.BASELINES if name != models.HYBRID])
def test_a_rival_learns(data, name, task):
    """Chance is a third for the classes. Links join near classes, so words say little of them."""
    settings = Settings(8, coreset_size=8, lr=0.05, epochs=30, score_every=5)
    run = fit(data, task, settings, model_name=name)
    assert run.history[-1].loss < run.history[0].loss
    assert run.test > (0.45 if task == "node" else 0.5)


def test_hybrid_gcn_joins_the_embeddings_of_its_parts(data):
    settings = Settings(8, lr=0.05, epochs=20, score_every=20)
    runs = [fit(data, "node", settings, model_name=name) for name in models.HYBRID_PARTS]
    joined = hybrid.joined(data, map(hybrid.embedding, runs))
    for run, part in zip(runs, joined.x.split(8, 1), strict=True):
        torch.testing.assert_close(
            run.model.head(part.relu(), data.edge_index), run.model(*run.inputs)
        )
    assert data.x.shape[1] == WIDTH
    assert fit(joined, "node", settings, model_name=models.HYBRID).test > 0.7
