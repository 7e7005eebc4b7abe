"""Data, splits and the training loop."""

import math

import pytest
import torch
from judge import heavy
from torch_geometric.data import Data

from fmgnn_fast import use_backend
from fmgnn_fast.data import datasets, features
from fmgnn_fast.data.generated import generate
from fmgnn_fast.diagnostics import measure, profiling
from fmgnn_fast.training import models
from fmgnn_fast.training.loop import fit
from fmgnn_fast.training.settings import Settings
from fmgnn_fast.training.tasks import TASKS, LinkTask, NodeTask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

CPU = torch.device("cpu")


def small_graph(nodes=300):
    data = generate(nodes, 8 * nodes, features=24, classes=3, words=6)
    data.train_mask, data.val_mask, data.test_mask = (
        torch.arange(nodes) % 3 == i for i in range(3)
    )
    return data


def unordered(pairs):
    return {frozenset(pair) for pair in pairs.T.tolist()}


def test_a_generated_graph_is_seeded_undirected_and_has_hubs():
    data, again = generate(5000, 50_000), generate(5000, 50_000)
    assert torch.equal(data.edge_index, again.edge_index)
    assert torch.equal(data.x, again.x)
    assert data.edge_index.shape == (2, 50_000)
    assert data.is_undirected()
    assert not data.has_self_loops()
    assert data.edge_index[0].bincount().max() > 20 * 10


def test_links_are_split_without_a_leak():
    data = small_graph()
    links, task = unordered(data.edge_index), LinkTask(data)
    (val, val_absent), (test, test_absent) = (
        map(unordered, task.held_out[split].chunk(2, 1)) for split in ("val", "test")
    )
    train = unordered(task.edge_index)
    assert train | val | test == links
    assert len(train) + len(val) + len(test) == len(links)
    assert len(val) == len(val_absent) == len(links) // 20
    assert len(test) == len(test_absent) == len(links) // 10
    assert not (val_absent | test_absent) & links
    assert not val_absent & test_absent
    assert all(len(pair) == 2 for pair in val_absent | test_absent)


def test_link_negatives_are_drawn_anew_for_training_only():
    task, e = LinkTask(small_graph()), torch.randn(300, 2)
    assert task.loss(e) != task.loss(e)
    assert task.score(e, "val") == task.score(e, "val")


@pytest.mark.parametrize("edges", [torch.tensor([[0], [1]]), torch.triu_indices(9, 9, 1)])
def test_too_few_links_or_non_links_are_an_error(edges):
    with pytest.raises(datasets.DataError, match="link prediction needs"):
        LinkTask(Data(edge_index=edges, num_nodes=9))


@pytest.mark.parametrize(("task", "least"), [("node", 0.75), ("link", 0.7)])
def test_training_learns_and_repeats(task, least):
    settings = Settings(16, coreset_size=16, dropout=0.2, epochs=60)
    first, second = (fit(small_graph(), task, settings, seed=3) for _ in range(2))
    assert first.test > least
    assert first.history == second.history


def test_early_stopping_returns_the_model_that_was_best_on_validation():
    data = small_graph()
    run = fit(data, "node", Settings(8, coreset_size=8, lr=0.1, patience=5))
    assert run.best == max(run.history, key=lambda epoch: epoch.val)
    assert len(run.history) == run.best.number + 5
    out = run.model(data.x, data.edge_index)
    assert [NodeTask(data).score(out, split) for split in ("val", "test")] == [
        run.best.val,
        run.test,
    ]


def test_the_last_epoch_is_scored_whatever_the_interval():
    run = fit(small_graph(), "node", Settings(4, coreset_size=4, epochs=7, score_every=3))
    assert [epoch.number for epoch in run.history] == [3, 6, 7]


def test_without_fusion_lambda_stays_at_zero():
    run = fit(small_graph(), "node", Settings(4, coreset_size=4, epochs=3, fusion=False))
    assert not any(conv.fusion.lam.any() for conv in run.model.convs)


def test_the_split_follows_its_own_seed_and_not_the_model():
    data, settings = small_graph(), Settings(4, coreset_size=4, epochs=1)
    first, same, other = (
        fit(data, "link", settings, seed, model_name=name, split_seed=split).inputs[1]
        for name, seed, split in [("fmgnn", 0, None), ("gcn", 5, 0), ("fmgnn", 1, None)]
    )
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_masked_links_carry_no_message_and_are_what_the_loss_asks_for():
    task = LinkTask(small_graph(), Settings(mask_links=0.25))
    train, kept = unordered(task.edge_index), unordered(task.draw_edges())
    assert kept < train
    assert len(train - kept) == math.ceil(len(train) / 4)
    assert unordered(task._wanted) == train - kept
    assert unordered(task.draw_edges()) != kept


@pytest.mark.parametrize(("most", "asked"), [(0, None), (7, 7), (10**6, None)])
def test_a_step_asks_for_at_most_so_many_training_links(most, asked):
    task, seen = LinkTask(small_graph(), Settings(links_per_step=most)), []
    task._decoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    for _ in range(2):
        task.loss(torch.randn(300, 4))
    train = unordered(task.edge_index)
    first, second = (pairs.chunk(2, 1)[0] for pairs in seen)
    assert first.shape[1] == (asked or len(train))
    assert unordered(first) <= train
    assert torch.equal(first, second) == (asked is None)


def test_the_consistency_loss_is_the_distance_from_the_sharpened_running_mean():
    data = small_graph()
    plain, task = NodeTask(data), NodeTask(data, Settings(consistency=3))
    before, out = torch.randn(2, 300, 3)
    task.loss(before)
    sharp = (0.8 * before.softmax(1) + 0.2 * out.softmax(1)) ** 2
    distances = (out.softmax(1) - sharp / sharp.sum(1, keepdim=True)).square().sum(1)
    torch.testing.assert_close(task.loss(out), plain.loss(out) + 3 * distances.mean())


def test_degree_features_count_training_links_only():
    data, settings = small_graph(), Settings(4, coreset_size=4, epochs=1, degree_features=True)
    x, edges = fit(data, "link", settings).inputs
    assert torch.equal(x[:, 24:30].argmax(1), edges[0].bincount(minlength=300).clamp_max(5))
    assert x[:, 30].eq(1).all()


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ("unit", [[0.6, 0.8], [1, 0], [1, 0]]),
        ("binary", [[0.707, 0.707], [1, 0], [1, 0]]),
        ("idf", [[0.405, 0.914], [1, 0], [1, 0]]),
        ("standard", [[-0.162, 1.414], [-1.136, -0.707], [1.298, -0.707]]),
        ("rank", [[0, 1.414], [-1.225, -0.707], [1.225, -0.707]]),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_scalings(scaling, expected, sparse):
    x = torch.tensor([[3.0, 4], [1, 0], [6, 0]])
    result = features.scaled(x.to_sparse_csr() if sparse else x, scaling).to_dense()
    torch.testing.assert_close(result, torch.tensor(expected), atol=1e-3, rtol=0)


def test_lsa_with_all_components_keeps_the_cosines_of_centred_idf():
    x = small_graph(20).x
    idf, topics = features.scaled(x, "idf").to_dense(), features.scaled(x, "lsa")
    centred = torch.nn.functional.normalize(idf - idf.mean(0))
    torch.testing.assert_close(topics @ topics.T, centred @ centred.T)


@pytest.mark.parametrize("consistency", [0, 1])
def test_test_labels_do_not_steer_training(consistency):
    data, settings = small_graph(), Settings(8, coreset_size=8, epochs=10, consistency=consistency)
    expected = fit(data, "node", settings)
    data.y = torch.where(data.test_mask, (data.y + 1) % 3, data.y)
    assert fit(data, "node", settings).history == expected.history


@pytest.mark.parametrize("task", [heavy("node"), "link"])
@pytest.mark.only("cpu", "triton", "cuda")
def test_losses_follow_the_reference(cell, task):
    """In float32, Adam would scale the rounding noise of a vanishing gradient up to a full step."""
    data = small_graph(24).to(cell.device)
    data.x = data.x.double()
    settings = Settings(4, coreset_size=5, dropout=0.2, lr=0.05, epochs=2)
    losses = [epoch.loss for epoch in fit(data, task, settings).history]
    with use_backend("reference"):
        expected = [epoch.loss for epoch in fit(data, task, settings).history]
    assert losses == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("dataset", [*datasets.PUBLIC, datasets.GENERATED])
def test_tuned_settings_are_valid_and_yield_to_overrides(dataset, task):
    for name in models.NAMES:
        settings = Settings.tuned(dataset, task, name, dropout=0.0, hidden=None)
        assert (settings.dropout, settings.hidden) == (
            0,
            Settings.tuned(dataset, task, name).hidden,
        )


def test_a_model_takes_its_best_trial_or_else_its_start():
    starts = {"gcn": {"lr": 0.2}, "gat": {"lr": 0.3}}
    entries = {"all": {"lr": 0.1}, "search": starts, "gcn": {"lr": 0.4}}
    rates = [Settings.from_entries(entries, name).lr for name in ("mlp", "gat", "gcn")]
    assert rates == [0.1, 0.3, 0.4]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("dataset", datasets.PUBLIC)
def test_the_plain_model_is_the_papers(dataset, task):
    plain = Settings.tuned(dataset, task, models.PLAIN)
    assert (plain.layers, plain.hops, plain.self_weight, plain.attention) == (2, 1, 0, "paper")
    assert plain.link_embeddings == "plain"
    extras = ("consistency", "mask_links", "learn_curvature", "edge_attention", "even_coreset")
    assert not [name for name in extras if getattr(plain, name)]


def test_memory_is_counted_at_its_peak():
    with measure.track_memory(CPU) as memory:
        kept = torch.ones(1000)
        for _ in range(3):
            torch.ones(5000)
    assert (memory.peak, memory.kept) == (24_000, kept.nbytes)


def test_op_costs_count_calls_and_bytes_but_no_views():
    x = torch.ones(100)
    costs = profiling.op_costs(lambda: (x + x).view(10, 10).exp_(), CPU, steps=2)
    counted = {name: (cost.calls, cost.allocated, cost.moved) for name, cost in costs.items()}
    assert counted == {"aten::add": (1, 400, 1200), "aten::exp_": (1, 0, 800)}
