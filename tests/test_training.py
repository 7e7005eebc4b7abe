"""Splits, tasks, scalings, the loop and the tuned settings, mostly as a public graph meets them."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from judge import heavy
from sklearn import metrics
from torch_geometric.data import Data
from training_helpers import CPU, communities, fit_with, learner_for

from fmgnn_fast import use_backend
from fmgnn_fast.app.data import datasets
from fmgnn_fast.app.data.dataset import DataError, as_dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.experiments import presets
from fmgnn_fast.app.train import fitting
from fmgnn_fast.app.train.adam import RowAdam
from fmgnn_fast.app.train.learner import Learner, Score
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.settings import MODELS, PLAIN, Settings, recipe
from fmgnn_fast.app.train.tasks import LinkTask
from fmgnn_fast.diagnostics import measure, profiling

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def small_graph(nodes=300):
    data = generate(nodes, 8 * nodes, features=24, classes=3, words=6).coalesce()
    data.train_mask, data.val_mask, data.test_mask = (
        torch.arange(nodes) % 3 == i for i in range(3)
    )
    return datasets.for_training(data)


def prepare(task, data=None, split_seed=None, device=CPU, **settings):
    chosen = Settings(**{"hidden": 4, "coreset_size": 4} | settings)
    return fitting.prepare(data or small_graph(), task, chosen, device, split_seed=split_seed)


def losses_of(learner):
    return [float(loss) for loss in Loop(learner).run()]


def step_examples(learner, step=0):
    return learner.task.examples(slice(None), learner.generator, learner.random(step))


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
    links, task = unordered(small_graph().edges().ends), prepare("link").task
    (val, val_absent), (test, test_absent) = (
        map(unordered, part.nodes.chunk(2, 1)) for part in (task.val, task.test)
    )
    train = unordered(task.data.edges().ends)
    assert train | val | test == links
    assert len(train) + len(val) + len(test) == len(links)
    assert len(val) == len(val_absent) == len(links) // 20
    assert len(test) == len(test_absent) == len(links) // 10
    assert not (val_absent | test_absent) & links
    assert not val_absent & test_absent
    assert all(len(pair) == 2 for pair in val_absent | test_absent)


@pytest.mark.parametrize("directed", [False, True])
def test_held_out_links_carry_no_message(directed):
    data = communities()
    task, whole = learner_for(data, "link", directed).task, as_dataset(data, directed).topology
    for part in (task.val, task.test):
        assert whole.are_linked(part.nodes.numpy()).tolist() == (part.answers == 1).tolist()
        assert not task.data.topology.are_linked(part.nodes.numpy()).any()
    assert task.train_size + (task.val.size + task.test.size) // 2 == data.num_edges // 2


@pytest.mark.parametrize("negatives", ["all", "linked"])
def test_training_draws_its_unlinked_pairs_anew(negatives):
    learner = prepare("link", negatives=negatives)
    train = unordered(learner.task.data.edges().ends)
    first, second = step_examples(learner, 0), step_examples(learner, 1)
    assert unordered(first.nodes[:, first.answers > 0]) == train
    drawn = first.nodes[:, first.answers < 0]
    assert unordered(drawn) != unordered(second.nodes[:, second.answers < 0])
    if negatives == "all":
        assert not unordered(drawn) & train
    else:
        assert learner.task.data.topology.degrees[drawn].all()


@pytest.mark.parametrize("edges", [torch.tensor([[0], [1]]), torch.triu_indices(9, 9, 1)])
def test_too_few_links_or_non_links_are_an_error(edges):
    data = datasets.for_training(Data(edge_index=edges, y=torch.arange(9), num_nodes=9))
    with pytest.raises(DataError, match="link prediction needs"):
        LinkTask(data, Settings(), 0, CPU)


@pytest.mark.parametrize(("task", "least"), [("node", 0.75), ("link", 0.7)])
def test_training_learns(task, least):
    settings = Settings(16, coreset_size=16, dropout=0.2, epochs=60, seed=3)
    assert fit_with(small_graph(), task, settings).scores["test"] > least


# Each is the loss of the third step, from when the scores in docs/results.md were made. They hold
# only as long as every run draws what it drew then.
@pytest.mark.parametrize(
    ("task", "model", "options", "loss"),
    [
        ("node", "fmgnn", {"consistency": 1.0}, 1.134050),
        ("link", "fmgnn", {"mask_links": 0.2, "links_per_step": 99, "orthogonal": True}, 1.072219),
        ("node", "mlp", {}, 1.131485),
        ("link", "hnn", {}, 0.887786),
        ("node", "gcn", {}, 1.089913),
        ("link", "gat", {}, 1.061458),
        ("node", "sage", {}, 1.093620),
        ("link", "sgc", {}, 1.074930),
        ("node", "hgnn", {}, 2.628886),
        ("link", "hgcn", {}, 1.072546),
        ("node", "sgcn", {}, 1.089347),
        ("node", "gil", {}, 1.190912),
        ("link", "gil", {}, 0.881494),
        ("node", "h2h-gcn", {}, 1.266205),
        ("link", "h2h-gcn", {}, 0.911943),
    ],
)
def test_the_random_stream_is_that_of_the_published_scores(task, model, options, loss):
    learner = prepare(task, model=model, hidden=8, dropout=0.3, epochs=3, seed=1, **options)
    assert losses_of(learner)[-1] == pytest.approx(loss, rel=1e-4)


def scored(monkeypatch, scores, **settings):
    """The loop's progress if validation gives these scores, and whether it ends on the best."""
    learner, states = prepare("node", **settings), {}
    loop, values = Loop(learner), iter(scores)
    monkeypatch.setattr(
        Learner, "validate", lambda self: Score(*torch.tensor(next(values), dtype=torch.float64))
    )
    for _ in loop.run():
        states[loop.progress.epoch] = learner.network.gnn.head.bias.clone()
    assert torch.equal(learner.network.gnn.head.bias, states[loop.progress.best_epoch])
    return loop.progress.best_epoch, loop.progress.epoch


@pytest.mark.parametrize(
    ("settings", "best_and_last"),
    [
        ({"patience": 2}, (2, 4)),
        ({"patience": 2, "break_ties": True}, (5, 7)),
        ({"patience": 4, "score_every": 3}, (6, 12)),
        ({"epochs": 4, "score_every": 3}, (4, 4)),
    ],
)
def test_a_run_stops_early_and_ends_on_its_best_epoch(monkeypatch, settings, best_and_last):
    scores = [(0.1, 9), (0.5, 9), (0.5, 8), (0.4, 1), (0.6, 9), (0.6, 9), (0.1, 1)]
    assert scored(monkeypatch, scores, **settings) == best_and_last


@pytest.mark.parametrize(
    ("task", "metric", "expected"),
    [
        ("node", "accuracy", metrics.accuracy_score),
        ("node", "f1", metrics.f1_score),
        ("node", "balanced", metrics.balanced_accuracy_score),
        ("link", "auc", metrics.roc_auc_score),
    ],
)
def test_the_score_that_chooses_the_epoch_is_the_usual_one(task, metric, expected):
    chooser = prepare(task, class_weights=metric == "balanced").task
    answers = (torch.rand(99) < 0.3).long()
    guesses = (answers + torch.randn(99)).round().double()  # with ties
    if task == "node":
        chooser.target.metric, guesses = metric, guesses.clamp(0, 1)
        found = chooser.merit(guesses[:, None], answers)
    else:
        found = chooser.merit(guesses, 2.0 * answers - 1)
    assert found.item() == pytest.approx(expected(answers, guesses), abs=1e-12)


def test_the_adam_of_a_table_takes_the_steps_of_torchs():
    ours, theirs = (torch.ones(9, 3, requires_grad=True) for _ in range(2))
    optimizers = RowAdam(ours, 0.1), torch.optim.SparseAdam([theirs], 0.1)
    for _ in range(5):
        rows, targets = torch.randint(9, [4]), torch.randn(4, 3)
        for table, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            (torch.embedding(table, rows, sparse=True) - targets).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(optimizers[0].state[ours], optimizers[1].state[theirs])


def test_without_fusion_lambda_stays_at_zero():
    losses_of(learner := prepare("node", epochs=3, fusion=False))
    assert not any(conv.fusion.lam.any() for conv in learner.network.gnn.convs)


@pytest.mark.parametrize("weight_decay", [None, 0.1])
def test_lambda_and_curvatures_are_never_decayed(weight_decay):
    learner = learner_for(communities(), learn_curvature=True, weight_decay=weight_decay)
    before = {name: value.clone() for name, value in learner.network.named_parameters()}
    for parameter in learner.network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    learner.optimizers[0].step()
    for name, parameter in learner.network.named_parameters():
        stays = name.endswith((".lam", ".k")) or not before[name].any()
        assert torch.equal(parameter, before[name]) == stays, name


def test_the_split_follows_its_own_seed_and_not_the_model():
    first, same, other = (
        prepare("link", model=name, seed=seed, split_seed=split).task.test.nodes
        for name, seed, split in [("fmgnn", 0, None), ("gcn", 5, 0), ("fmgnn", 1, None)]
    )
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("directed", [False, True])
def test_masked_links_carry_no_message_and_are_what_the_loss_asks_for(directed):
    data = communities()
    data.edge_index = data.edge_index[:, ::2]
    data.edge_weight = 0.5 + torch.arange(data.num_edges) % 3 if directed else None
    learner = learner_for(data, "link", directed, mask_links=0.25)
    task, edges = learner.task, learner.task.begin_epoch(learner.generator)
    train, kept = unordered(task.data.edges().ends), unordered(edges.ends)
    assert kept < train
    assert len(train - kept) == math.ceil(len(train) / 4)
    asked = step_examples(learner)
    assert unordered(asked.nodes[:, asked.answers > 0]) == train - kept
    rest = task.data.topology.without(asked.nodes[:, asked.answers > 0].numpy()).edges()
    total = [sum(e.weights.tolist()) if directed else e.ends.shape for e in (edges, rest)]
    assert total[0] == total[1]
    assert unordered(task.begin_epoch(learner.generator).ends) != kept


@pytest.mark.parametrize(("most", "asked"), [(0, None), (7, 7), (10**6, None)])
def test_a_step_asks_for_at_most_so_many_training_links(most, asked):
    learner = prepare("link", links_per_step=most)
    train = unordered(learner.task.data.edges().ends)
    first, second = (step_examples(learner, step).nodes.chunk(2, 1)[0] for step in range(2))
    assert first.shape[1] == (asked or len(train))
    assert unordered(first) <= train
    assert torch.equal(first, second) == (asked is None)


def test_the_consistency_loss_is_the_distance_from_the_sharpened_running_mean():
    learner, (before, out) = prepare("node", consistency=1), torch.randn(2, 300, 3)
    learner._inconsistency(before[:100], torch.arange(100))
    mean = out.softmax(1)
    mean[:100] = 0.8 * before[:100].softmax(1) + 0.2 * mean[:100]
    distances = (out.softmax(1) - mean**2 / (mean**2).sum(1, keepdim=True)).square().sum(1)
    torch.testing.assert_close(learner._inconsistency(out, slice(None)), distances.mean())


def test_degree_features_count_the_edges_that_carry_messages():
    learner = prepare("link", degree_features=True, mask_links=0.5)
    learner.begin_epoch(0)
    for x, graph in (learner._all_edges, learner._epoch_edges):
        degrees = graph.edge_index()[1].bincount() - 1
        assert torch.equal(x[:, 24:30].argmax(1), degrees.clamp_max(5))
        assert x[:, 30].eq(1).all()


def scaled(x, name, origin=None):
    data = as_dataset(Data(x, torch.zeros(2, 0, dtype=torch.long)), directed=False)
    data = replace(data, x_origin=origin)
    scaling, last = Scaling.fitted(name, data), np.array([len(x) - 1])
    result = scaling.of_all(data).to_dense()
    torch.testing.assert_close(scaling.apply(data, last).to_dense(), result[last])
    return result


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ("none", [[3.0, 4], [1, 0], [6, 0]]),
        ("balanced", [[-0.115, 1], [-0.803, -0.5], [0.918, -0.5]]),
        ("unit", [[0.6, 0.8], [1, 0], [1, 0]]),
        ("binary", [[0.707, 0.707], [1, 0], [1, 0]]),
        ("idf", [[0.405, 0.914], [1, 0], [1, 0]]),
        ("standard", [[-0.162, 1.414], [-1.136, -0.707], [1.298, -0.707]]),
        ("rank", [[0, 1.414], [-1.225, -0.707], [1.225, -0.707]]),
    ],
)
@pytest.mark.parametrize("form", ["dense", "sparse", "from an origin"])
def test_scalings(scaling, expected, form):
    x = torch.tensor([[3.0, 4], [1, 0], [6, 0]])
    origin = x[0].double() if form == "from an origin" else None
    given = {"dense": x, "sparse": x.to_sparse_csr()}.get(form, x - x[0])
    result = scaled(given, scaling, origin)
    torch.testing.assert_close(result, torch.tensor(expected), atol=1e-3, rtol=0)


def test_lsa_with_all_components_keeps_the_cosines_of_centred_idf():
    x = small_graph(20).x
    idf, topics = scaled(x, "idf"), scaled(x, "lsa")
    centred = torch.nn.functional.normalize(idf - idf.mean(0))
    torch.testing.assert_close(topics @ topics.T, centred @ centred.T)


def test_a_model_of_a_public_graph_takes_its_words_unscaled_too():
    data = small_graph()
    model = fit_with(data, "node", Settings(4, coreset_size=4, epochs=1))
    counts = Data((data.x.to_dense() > 0).float(), data.edges().ends)
    torch.testing.assert_close(model.embed(counts), model.embed(data))


@pytest.mark.parametrize("consistency", [0, 1])
def test_test_labels_do_not_steer_training(consistency):
    data, settings = small_graph(), {"epochs": 10, "patience": 2, "consistency": consistency}
    expected = losses_of(prepare("node", data, **settings))
    data.y = np.where(data.masks["test"], (data.y + 1) % 3, data.y)
    assert losses_of(prepare("node", data, **settings)) == expected


@pytest.mark.parametrize("task", [heavy("node"), "link"])
@pytest.mark.only("cpu", "triton", "cuda")
def test_losses_follow_the_reference(cell, task):
    """In float32, Adam would scale the rounding noise of a vanishing gradient up to a full step."""

    def losses_in_float64():
        settings = {"coreset_size": 5, "dropout": 0.2, "lr": 0.05, "epochs": 2}
        learner = prepare(task, small_graph(24), device=cell.device, **settings)
        learner.network.double()
        x, graph = learner._all_edges
        learner._all_edges = learner._epoch_edges = x.double(), graph
        return losses_of(learner)

    losses = losses_in_float64()
    with use_backend("reference"):
        assert losses == pytest.approx(losses_in_float64(), rel=1e-9)


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("dataset", [*datasets.PUBLIC, datasets.GENERATED])
def test_tuned_settings_are_valid_and_yield_to_overrides(dataset, task):
    for name in MODELS:
        overrides = {"model": name, "dropout": 0.07}
        chosen = recipe(overrides, lambda model: presets.tuned(dataset, task, model))[-1]
        assert chosen.changes_from(presets.tuned(dataset, task, name)) == {"dropout": 0.07}


def test_a_model_takes_its_best_trial_or_else_its_start():
    starts = {"gcn": {"lr": 0.2}, "gat": {"lr": 0.3}}
    entries = {"all": {"lr": 0.1}, "search": starts, "gcn": {"lr": 0.4}}
    rates = [presets.from_entries(entries, name).lr for name in ("mlp", "gat", "gcn")]
    assert rates == [0.1, 0.3, 0.4]


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("dataset", datasets.PUBLIC)
def test_the_plain_model_is_the_papers(dataset, task):
    plain = presets.tuned(dataset, task, PLAIN)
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
