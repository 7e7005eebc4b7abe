"""What a run says of its own worth, the defaults that it chooses, and the reranker."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj
from training_helpers import communities, learner_for, small_fit

import fmgnn_fast
from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.data.features import Scaling, usual_scaling
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.data.paths import Paths
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train import baselines
from fmgnn_fast.app.train.defaults import recipe_for
from fmgnn_fast.app.train.targets import Classes, measures

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def texts():
    return generate(300, 2400, features=100, classes=3, words=6)


def adjacency(data):
    return to_dense_adj(data.edge_index, max_num_nodes=data.num_nodes)[0].double().numpy()


@pytest.mark.parametrize("graph", [communities, texts, lambda: communities(False)])
@pytest.mark.parametrize("slice_elements", [spill.SLICE_ELEMENTS, 100])
def test_the_logistic_baselines_are_scikit_learns(graph, slice_elements, monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", slice_elements)
    data = as_dataset(graph(), False, with_labels=True)
    train, test = np.split(np.flatnonzero(data.y >= 0), [120])
    ends, weights = gcn_norm(data.edges().ends, num_nodes=data.num_nodes)
    a = to_dense_adj(ends, edge_attr=weights)[0]
    x = torch.eye(len(a))
    if data.x is not None:
        x = Scaling.fitted(usual_scaling(data), data).apply(data).to_dense()
    inputs = {"logistic_a2x": a @ a @ x} | ({} if data.x is None else {"logistic_x": x})
    answers, inputs_of_nodes = torch.from_numpy(data.y[train]), baselines.node_inputs(data)
    found = baselines.guesses(Classes(3), inputs_of_nodes, train, answers, test)
    assert found.keys() == {"majority", *inputs}
    for name, rows in inputs.items():
        rows = (rows / rows[train].var(0).sum().sqrt()).numpy()
        expected = LogisticRegression(C=10).fit(rows[train], data.y[train]).predict(rows[test])
        assert (found[name][:, 0].numpy() == expected).mean() > 0.95


def test_the_report_on_classes_is_that_of_the_test_nodes():
    data, nodes = communities(), torch.arange(240)
    data.y = data.y.where((data.y < 2) | (nodes % 5 == 0), 0)
    data.test_mask = nodes >= 160
    model = small_fit(data, epochs=10)
    tested = data.test_mask & (data.y >= 0)
    answers, guesses, found = data.y[tested], model.predict(data).classes[tested], model.report
    assert found["test_count"] == len(answers)
    assert found["baselines"]["majority"] == pytest.approx(float((answers == 0).float().mean()))
    assert found["macro_f1"] == pytest.approx(f1_score(answers, guesses, average="macro"))
    assert found["test_interval"][0] < model.scores["test"] < found["test_interval"][1]
    torch.testing.assert_close(tuple(model.probabilities(data).max(1))[::-1], model.predict(data))


def test_the_interval_is_wilsons():
    assert measures.wilson(18 / 19, 19) == pytest.approx([0.7536, 0.9906], abs=1e-4)


def test_scarce_labels_are_each_tested_once_and_then_all_learned(tmp_path):
    data = communities()
    dataset, labelled = as_dataset(data, False, with_labels=True), (data.y >= 0).nonzero()[:, 0]
    folds = [splits.split_fold(dataset, 0, 5, fold) for fold in range(5)]
    assert torch.equal(torch.cat([test for *_, test in folds]).sort().values, labelled)
    assert all(torch.equal(torch.cat(parts).sort().values, labelled) for parts in folds)
    assert all(data.y[test].bincount().tolist() == [12] * 3 for *_, test in folds)
    assert learner_for(data, folds=5).task.train_size == 180
    model = fmgnn_fast.fit(data, hidden=8, coreset_size=8, epochs=15, lr=0.05, out=tmp_path)
    assert model.report["test_count"] == 180
    assert model.scores["test"] > 0.9
    assert model.scores["val"] is None
    assert fmgnn_fast.load(tmp_path).report == model.report


def test_cross_validation_does_not_score_what_was_learned():
    data = communities(features=False)
    data.y = torch.randint(2, [240], generator=torch.Generator().manual_seed(0))
    model = small_fit(data, folds=3, epochs=40, lr=0.05, hops=0)
    assert (model.predict(data).classes == data.y).float().mean() > 0.95
    assert model.scores["test"] < 0.62


def test_class_weights_find_a_rare_class():
    y = (torch.arange(1000) % 19 == 0).long()
    x = torch.randn(1000, 1, generator=torch.Generator().manual_seed(0)) + 1.5 * y[:, None]
    data = Data(x, torch.zeros(2, 0, dtype=torch.long), y=y)
    plain, weighted = (
        small_fit(data, epochs=30, lr=0.03, class_weights=is_on).predict(data).classes[y == 1]
        for is_on in (False, True)
    )
    assert plain.float().mean() < 0.3 < 0.6 < weighted.float().mean()


def test_the_defaults_follow_the_data():
    def chosen(data, task="node", **overrides):
        return recipe_for(as_dataset(data, False, with_labels=True), task, overrides)[-1]

    data = texts()
    smooth = chosen(data)
    assert (smooth.scaling, smooth.folds, smooth.layers, smooth.hops) == ("words", 5, 1, 5)
    assert (chosen(data, layers=2).hops, chosen(data, batch_size=8).hops) == (2, 2)
    assert chosen(generate(300, 6000, features=100, classes=3, words=6)).hops == 3
    assert (chosen(data, model="gcn").layers, chosen(data, folds=0).folds) == (2, 0)
    assert chosen(data, "link").rerank
    noise = torch.randint(300, (2, 2400), generator=torch.Generator().manual_seed(0))
    data.update({"x": torch.eye(3)[data.y], "edge_index": noise, "test_mask": data.y < 0})
    own = chosen(data)
    assert (own.scaling, own.folds, own.hops, own.axis_readout) == ("balanced", 0, 0, True)
    assert chosen(data, hidden=8).self_weight == 0.9  # the linear form has a width of its own
    data = generate(300, 12_000, features=100, classes=3, words=6)
    data.x = (
        torch.randn(300, 8, generator=torch.Generator().manual_seed(0)) + torch.eye(8)[data.y] / 2
    )
    assert chosen(data).self_weight == 0  # only many neighbours together tell the class


def test_paths_are_products_of_the_adjacency_matrix(monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 500)
    data, random = communities(nodes=60), np.random.default_rng(0)
    paths, a = Paths(as_dataset(data, False).topology), adjacency(data)
    weight, pairs = 0.5 + random.random(60, "f"), random.integers(60, size=(2, 900))
    two, three = a * weight @ a, (a * weight @ a) * weight @ a
    sources = np.array([7, 3, 7])
    both = next(paths.of_two_and_three_steps([sources], weight[None]))[0].toarray()
    np.testing.assert_allclose(both, (two + 1j * three)[sources], rtol=1e-5)
    for weights, expected in ([weight], two), ([weight] * 2, three):
        found = paths.between(pairs, np.array([weights]))[:, 0]
        np.testing.assert_allclose(found, expected[*pairs], rtol=1e-5)


def cliques():
    """Small overlapping cliques, as co-authors form."""
    groups = torch.randint(400, (250, 4), generator=torch.Generator().manual_seed(0))
    ends = torch.cat([torch.cartesian_prod(group, group) for group in groups]).T
    return Data(edge_index=ends[:, ends[0] != ends[1]].unique(dim=1), num_nodes=400)


def test_the_report_on_links_is_that_of_the_test_links():
    data = cliques()
    model, task = (
        small_fit(data, "link"),
        learner_for(data, "link").task,
    )
    a, (nodes, answers) = task.data.topology.matrix.toarray().astype(float), task.test
    adamic_adar = a / np.log(np.maximum(a.sum(0), 2)) @ a
    expected = roc_auc_score(answers > 0, adamic_adar[*nodes.numpy()])
    assert model.report["baselines"] == {"adamic_adar": pytest.approx(expected, abs=1e-4)}
    assert model.report["test_count"] == task.test.size // 2
    wanted = np.zeros((400, 400))
    wanted[*task.test.links] = wanted[*task.test.links[::-1]] = 1
    known = Data(edge_index=torch.from_numpy(adjacency(data) - wanted).nonzero().T, num_nodes=400)
    recall = wanted[*model.new_links(known, 10).pairs.numpy()].sum() / wanted.sum()
    assert model.report["recall_at_10"] == pytest.approx(recall)


def test_the_reranker_finds_what_an_untrained_network_misses():
    data, pairs = cliques(), torch.randint(400, (2, 500))
    plain, reranked = (small_fit(data, "link", lr=0, rerank=is_on) for is_on in (False, True))
    assert reranked.report["recall_at_10"] > 0.8 > plain.report["recall_at_10"]
    assert torch.equal(reranked.score(data, pairs), reranked.score(data, pairs.flip(0)))
    assert reranked.score(data, pairs[:, :0]).shape == (0,)
    assert reranked.new_links(data, 2, pairs[0, :0]).pairs.shape == (2, 0)
    twice = reranked.new_links(data, 2, torch.tensor([9, 9])).pairs
    assert torch.equal(twice[:, :2], twice[:, 2:])
    no_edges = Data(edge_index=pairs[:, :0], num_nodes=400)
    assert reranked.new_links(no_edges, 2).pairs.shape == (2, 800)


@pytest.mark.parametrize(
    "options", [{}, {"negatives": "all"}, {"batch_size": 200}, {"rerank": False}], ids=str
)
def test_a_bipartite_graph_sets_users_against_items(options):
    users, draws = torch.randint(80, (2, 900), generator=torch.Generator().manual_seed(0))
    ends = torch.stack([users, 80 + draws // 4 * 4 + users % 4])
    data = Data(edge_index=ends, num_nodes=160)
    options = options | {"users": 80}
    learner = learner_for(data, "link", **options)
    step = learner.task.examples(slice(None), learner.generator, learner.random())
    for examples in step, learner.task.val, learner.task.test:
        assert ((examples.nodes < 80).sum(0) == 1).all()
    model = small_fit(data, "link", **options)
    every_pair = torch.cartesian_prod(torch.arange(80), torch.arange(80, 160)).T
    scores = model.score(data, every_pair).view(80, 80)
    scores[ends[0], ends[1] - 80] = -1
    torch.testing.assert_close(model.new_links(data, 3).scores, scores.topk(3).values.flatten())
    with pytest.raises(ValueError, match="each edge must join a user"):
        small_fit(data, "link", users=70)
