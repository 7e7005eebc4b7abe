"""`fit` and its model: every model and setting, sampling, exact inference, and memory."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj
from training_helpers import CPU, communities, learner_for, small, small_fit

import fmgnn_fast
from fmgnn_fast import load, ops
from fmgnn_fast.app.data import features
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train import inference, memory, picture
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.settings import HYBRID, MODELS, recipe
from fmgnn_fast.diagnostics.measure import track_memory
from fmgnn_fast.nn import FMGNN

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("has_features", [True, False])
@pytest.mark.parametrize("size", [{"epochs": 60}, {"epochs": 20, "batch_size": 48, "neighbors": 3}])
def test_nodes_without_a_label_are_predicted(has_features, size):
    data = communities(has_features)
    classes, confidence = small_fit(data, lr=0.03, **size).predict(data)
    assert (classes == torch.arange(240) % 3)[data.y < 0].float().mean() > 0.9
    assert ((confidence > 1 / 3) & (confidence <= 1)).all()


def test_the_masks_decide_which_labels_are_learned():
    data = communities()
    data.train_mask, data.test_mask = torch.arange(240) < 100, torch.arange(240) >= 200
    first = small_fit(data)
    data.y[100:] = 0
    assert torch.equal(small_fit(data).embed(data), first.embed(data))
    assert first.scores["val"] is None


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("scaling", ["balanced", "standard", "rank"])
def test_a_feature_far_from_zero_is_centred_before_it_is_rounded(dtype, scaling, tmp_path):
    seconds = torch.arange(280) % 56
    x, no_edges = (1_760_000_000 + seconds[:, None]).to(dtype), torch.zeros(2, 0, dtype=torch.long)
    data = Data(x, no_edges, y=(seconds >= 28).long())
    small_fit(data, scaling=scaling, epochs=30, lr=0.05, dropout=0, out=tmp_path)
    assert (load(tmp_path, "cpu").predict(data).classes == data.y).float().mean() > 0.96


@pytest.mark.parametrize("options", [{}, {"model": "hgcn"}, {"link_embeddings": "centered"}])
def test_new_links_are_the_best_scored_pairs_that_the_graph_lacks(options):
    data = communities(features=False)
    model = small_fit(data, "link", epochs=60, lr=0.03, **options)
    assert model.scores["test"] > 0.7  # the communities alone allow about 0.8
    every_pair = torch.cartesian_prod(torch.arange(240), torch.arange(240)).T
    scores = model.score(data, every_pair).view(240, 240).fill_diagonal_(-1)
    scores[tuple(data.edge_index)] = -1
    pairs, found = model.new_links(data, 3)
    assert pairs[0].tolist() == torch.arange(240).repeat_interleave(3).tolist()
    torch.testing.assert_close(found, scores.topk(3).values.flatten())
    torch.testing.assert_close(found, scores[tuple(pairs)])
    assert len(model.new_links(data, 10**9, torch.tensor([5])).scores) == (scores[5] >= 0).sum()


def test_too_many_new_links_are_refused(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.app.runs.result.MOST_RESULTS", 480)
    trained = small_fit(communities(), "link")
    assert len(trained.new_links(communities(), 2).scores) == 480
    with pytest.raises(ValueError, match="limit of 480 rows of output"):
        trained.new_links(communities(), 3)


def answers(trained, data):
    found = trained.predict(data) if trained.task == "node" else trained.new_links(data, 2)
    return trained.embed(data), *found


def check_saved_model(folder, data, task, **options):
    trained = small_fit(data, task, out=folder, **options)
    loaded = load(folder, "cpu")
    assert 0 <= loaded.scores["test"] == trained.scores["test"] <= 1
    torch.testing.assert_close(answers(loaded, data), answers(trained, data), atol=0, rtol=0)
    return loaded


def log_loss(model, data):
    """On all labels, or on all links and as many pairs from two different communities."""
    if model.task == "node":
        is_known = data.y >= 0
        return -model.probabilities(data)[is_known].gather(1, data.y[is_known, None]).log().mean()
    sources, targets = data.edge_index
    others = torch.stack([sources, (targets + 1) % data.num_nodes])
    chances = torch.cat([model.score(data, data.edge_index), 1 - model.score(data, others)])
    return -chances.clamp_min(1e-3).log().mean()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("has_features", [True, False])
@pytest.mark.parametrize("batch_size", [None, 400])
def test_every_model_trains_and_is_saved(tmp_path, name, task, has_features, batch_size):
    data, options = communities(has_features), {"model": name, "batch_size": batch_size}
    options["rerank"] = False  # the reranker would learn even if the network did not
    untrained = small_fit(data, task, epochs=1, lr=0, **options)
    trained = check_saved_model(tmp_path, data, task, epochs=25, lr=0.03, dropout=0, **options)
    assert log_loss(trained, data) < 0.9 * log_loss(untrained, data)


@pytest.mark.parametrize(
    ("task", "setting"),
    [
        *(("node", {"scaling": name}) for name in ("none", "standard", "rank", "unit")),
        *(("link", {"scaling": name}) for name in ("binary", "words", "idf", "lsa")),
        *(("node", {name: True}) for name in ("learn_curvature", "edge_attention", "orthogonal")),
        *(("link", {name: True}) for name in ("even_coreset", "mean_aggregation")),
        ("node", {"degree_features": True}),
        ("node", {"fusion": False}),
        ("node", {"hops": 0}),
        ("node", {"input_hops": 2}),
        ("node", {"consistency": 1}),
        ("node", {"temperature": 0.5}),
        ("link", {"radius": 1}),
        ("link", {"link_embeddings": "unit"}),
        ("link", {"negatives": "all"}),
        ("link", {"mask_links": 0.3}),
        ("link", {"links_per_step": 50}),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch_size", [None, 400])
def test_every_setting_acts_on_a_directed_weighted_graph(tmp_path, task, setting, batch_size):
    data = communities()
    data.edge_index = data.edge_index[:, ::2]
    data.edge_weight = 0.5 + torch.arange(data.num_edges) % 3
    options = {"directed": True, "batch_size": batch_size}
    loaded = check_saved_model(tmp_path, data, task, **options | setting)
    assert not torch.equal(loaded.embed(data), small_fit(data, task, **options).embed(data))


def test_degrees_can_join_learned_inputs(tmp_path):
    loaded = check_saved_model(tmp_path, communities(False), "node", degree_features=True)
    assert loaded._network.gnn.in_channels == 8 + features.DEGREE_COLUMNS


@pytest.mark.parametrize("scaling", ["balanced", "none"])
def test_sparse_features_give_the_dense_ones_model(scaling):
    data = generate(200, 1600, features=24, classes=3, words=6)
    dense = data.clone().update({"x": data.x.to_dense()})
    sparse_fit, dense_fit = (small_fit(one, scaling=scaling, dropout=0) for one in (data, dense))
    torch.testing.assert_close(sparse_fit.embed(dense), dense_fit.embed(data), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["fmgnn", HYBRID])
def test_seeds_are_the_lone_runs_and_the_best_on_validation_is_kept(name, monkeypatch):
    data, learn, fitted = communities(), features._learn, []
    lone = [small_fit(data, "link", model=name, seed=seed) for seed in (4, 5, 6)]
    monkeypatch.setattr(features, "_learn", lambda *args: fitted.append(args[0]) or learn(*args))
    kept = small_fit(data, "link", model=name, seed=4, seeds=3)
    best = max(lone, key=lambda one: one.scores["val"])
    assert (kept.runs, kept.scores) == ([one.scores for one in lone], best.scores)
    assert torch.equal(kept.embed(data), best.embed(data))
    assert fitted.count("balanced") == 1


@pytest.mark.parametrize("options", [{}, {"model": "gat", "batch_size": 400}], ids=str)
def test_other_threads_do_not_change_a_fit(options):
    data, found = communities(features=False), []

    def fit_once():
        found.append(small_fit(data, "link", epochs=6, **options).embed(data))

    state = torch.get_rng_state()
    fit_once()
    assert torch.equal(torch.get_rng_state(), state)
    threads = [threading.Thread(target=fit_once) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        torch.rand(1)
        threads[0].join(0.001)
    assert [torch.equal(embedding, found[0]) for embedding in found] == [True] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 1},
        {"hops": 2, "self_weight": 0.3},
        {"hops": 2, "edge_attention": True},
        {"mean_aggregation": True, "degree_features": True},
        *({"model": name} for name in MODELS[2:-1]),
    ],
    ids=str,
)
def test_slices_and_unsampled_batches_equal_the_whole_graph(monkeypatch, options):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 3000)
    monkeypatch.setattr(spill, "IN_MEMORY_BYTES", 1000)
    data = communities()
    data.edge_index = data.edge_index[:, ::2]
    data.edge_weight = 0.5 + torch.arange(data.num_edges) % 3
    whole = learner_for(data, directed=True, **options)
    list(Loop(whole).run())  # so that biases and the edges' attention are not 0
    sampled = learner_for(data, directed=True, batch_size=9, neighbors=99, **options)
    network, nodes = sampled.network.eval(), sampled.task.val.nodes
    network.load_state_dict(whole.network.state_dict())
    expected = whole.network.eval()(*whole._all_edges)
    slices = list(inference.class_logits(network, sampled.task.data))
    assert len(slices) > 1
    torch.testing.assert_close(torch.cat(slices), expected)
    ((logits, _),) = sampled._val_logits([slice(None)])
    torch.testing.assert_close(logits, expected[nodes[0]])
    val = whole.task.val
    assert torch.equal(guesses := sampled.exact_guesses(val), whole.exact_guesses(val))
    logits = torch.cat(list(inference.class_logits(network, sampled.task.data, nodes[0].numpy())))
    loss = float(sampled.task.losses(logits, val.answers).mean())
    validated = tuple(map(float, whole.validate()))
    assert (sampled.task.score(guesses, val), loss) == pytest.approx(validated)


def test_the_network_is_the_public_model():
    data, shape = communities(), {"hops": 2, "self_weight": 0.3}
    data.edge_weight = torch.full((data.num_edges,), 2.5)
    learner = learner_for(data, **shape)
    public, x = FMGNN(5, 8, 2, 3, coreset_size=8, **shape), learner._all_edges[0]
    public.load_state_dict(learner.network.gnn.state_dict())
    expected = public(x, data.edge_index, data.edge_weight)
    torch.testing.assert_close(learner.network.eval()(*learner._all_edges), expected)


def test_the_loader_samples_the_normalised_graph_without_bias():
    data = communities(nodes=30)
    edge_index, weights = gcn_norm(data.edge_index)
    loader = fmgnn_fast.NeighborLoader(data, 2, 1, batch_size=30)
    total = torch.zeros(30, 30)
    torch.manual_seed(0)
    for _ in range(500):
        batch = loader(torch.arange(30))
        assert batch.edge_index[1].bincount().max() == 3  # with the self-loop
        total += to_dense_adj(batch.n_id[batch.edge_index], edge_attr=batch.edge_weight)[0]
    expected = to_dense_adj(edge_index, edge_attr=weights)[0]
    torch.testing.assert_close(total / 500, expected, atol=0.04, rtol=0.1)


def test_the_loader_gives_batches_as_pyg_does():
    data, seeds = communities(), []
    for batch in fmgnn_fast.NeighborLoader(data, 3, 2, input_nodes=data.y >= 0, batch_size=50):
        assert torch.equal(batch.x, data.x[batch.n_id])
        assert sum(batch.num_sampled_nodes) == batch.num_nodes
        seeds += batch.n_id[: batch.batch_size].tolist()
    assert seeds == (data.y >= 0).nonzero().flatten().tolist()


def test_the_loader_takes_a_count_for_each_hop():
    data = communities()
    for loader in (
        fmgnn_fast.NeighborLoader(data, [2, -1, 0]),
        fmgnn_fast.NeighborLoader(data, num_neighbors=[2, -1, 0], depth=3),
    ):
        batch = loader(torch.tensor([0]))
        sampled = (batch.edge_index[1].bincount() - 1).split(batch.num_sampled_nodes[:3])
        degrees = data.edge_index[1].bincount()[batch.n_id[1:3]]
        assert [sampled[0].tolist(), sampled[1].tolist()] == [[2], degrees.tolist()]
        assert not sampled[2].any()
    with pytest.raises(ValueError, match="depth is 3, but there are counts for 2 hops"):
        fmgnn_fast.NeighborLoader(data, [2, 2], 3)


@pytest.mark.parametrize("attention", ["centered", "paper", "mean"])
def test_the_pictures_weights_are_those_of_the_readout(attention):
    readout = fmgnn_fast.nn.CoresetReadout(4, 8, attention=attention)
    state = torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(0))
    rows = torch.cat(
        [
            ops.coreset_readout(state[:, m, None], readout.coreset, [k], attention)
            for m, k in enumerate(readout.curvatures)
        ]
    )
    torch.testing.assert_close(picture.attention_weights(state, readout) @ rows, readout(state)[0])


@pytest.mark.parametrize("name", ["fmgnn", HYBRID])
def test_any_model_is_drawn(tmp_path, name):
    options = {"learn_curvature": True, "model": name}
    small_fit(communities(), **options).plot(communities(), tmp_path / "plot.svg")
    assert ("Sphere" in (tmp_path / "plot.svg").read_text("utf-8")) == (name == "fmgnn")


@pytest.mark.parametrize(
    ("task", "graph", "options"),
    [
        ("node", {}, {}),
        ("node", {"features": 400}, {"layers": 3, "hidden": 64}),
        ("node", {"classes": 500}, {}),
        ("node", {"features": 2000, "words": 40}, {"scaling": "none"}),
        ("node", {}, {"model": "gcn"}),
        ("node", {}, {"model": "gat"}),
        ("link", {}, {"model": "gil"}),
        ("node", {}, {"model": "h2h-gcn"}),
        ("node", {}, {"edge_attention": True}),
        ("link", {}, {}),
        ("link", None, {}),
    ],
    ids=str,
)
def test_the_estimate_of_memory_is_near_the_measured_peak(task, graph, options):
    data = generate(4000, 40_000, **{"features": 16} | (graph or {}))
    data.x = None if graph is None else data.x
    options = {"hidden": 32} | options | ({} if "model" in options else {"coreset_size": 64})
    with track_memory(CPU) as measured:
        learner = learner_for(data, task, **options)
        list(Loop(learner).run())
    sizes = as_dataset(data, False), recipe(small(options))[0], learner.task.classes or 0
    estimate = memory.weight_bytes(*sizes) + memory.full_batch_bytes(*sizes)
    assert measured.peak < estimate < 2 * measured.peak


def test_a_run_that_cannot_fit_is_refused_unless_it_is_told_to_try(monkeypatch):
    data = communities()
    sizes = as_dataset(data, False), recipe(small({}))[0], 3
    weights, step = memory.weight_bytes(*sizes), memory.full_batch_bytes(*sizes)
    monkeypatch.setattr(memory, "free_bytes", lambda device: weights + step)
    small_fit(data)
    monkeypatch.setattr(memory, "free_bytes", lambda device: weights + step - 1)
    with pytest.raises(MemoryError, match=r"240 nodes at once.*--batch-size.*--no-check-memory"):
        small_fit(data)
    small_fit(data, batch_size=64)
    small_fit(data, check_memory=False)
    with pytest.raises(MemoryError, match="a model of this size"):
        small_fit(data, batch_size=64, hidden=16_000, layers=1000)


MANY_CLASSES = """
import resource, torch, fmgnn_fast
from torch_geometric.data import Data
nodes = torch.arange(40_000)
data = Data(torch.randn(40_000, 4), torch.stack([nodes, nodes.roll(1)]), y=nodes % 10_000)
model = fmgnn_fast.fit(data, epochs=1, batch_size=512, max_batches=1, device="cpu")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert len(model.predict(data).classes) == 40_000
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss is Linux's")
def test_the_logits_of_many_classes_are_never_held_at_once():
    """They would take 1.6 GB."""
    assert int(subprocess.check_output([sys.executable, "-c", MANY_CLASSES])) < 2e8


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x": torch.full((240, 2), torch.nan)}, {}, "data.x must be finite, but row 0"),
        ({"y": torch.zeros(240, dtype=torch.long)}, {}, "two or more different labels"),
        ({"y": torch.zeros(240)}, {}, "two or more different labels"),
        ({"edge_index": torch.tensor([[0], [240]])}, {}, "data.edge_index"),
        ({"train_mask": torch.arange(240)}, {}, "True or False of each node"),
        ({"x": torch.ones(240, 2) * 1j}, {}, "real numbers"),
        ({"num_nodes": 2**32}, {}, "the limit is 2,147,483,646"),
        ({}, {"device": "cuda:99"}, "there is no device cuda:99"),
        ({}, {"task": "edge"}, "task must be"),
        ({}, {"resume": True}, "resume needs out"),
        ({}, {"max_batches": 3}, "needs a batch_size"),
        ({"x": torch.eye(240).fill_diagonal_(torch.inf).to_sparse()}, {}, "row 0 is not"),
        ({"y": torch.arange(240) * 10**7}, {"label_kinds": "classes"}, "limit on classes"),
        ({}, {"hidden": 10**6}, "hidden must be at most 16,384"),
        ({}, {"layers": 10**6}, "layers must be at most"),
        ({}, {"hops": 10**9}, "hops must be at most"),
        ({}, {"coreset_size": 10_000}, "coreset_size must be at most"),
        ({}, {"layers": 1000, "hops": 1000}, "layers times hops"),
        ({}, {"seed": 2**64}, "seed must be at most"),
        ({}, {"folds": 1}, "folds must be 2 or more"),
        ({}, {"folds": 999}, "180 labels are too few"),
        ({"test_mask": torch.arange(240) < 9}, {"folds": 2}, "a split of its own"),
        ({}, {"seeds": 0}, "seeds must be at least 1"),
        ({}, {"model": "gcn", "hops": 2}, "gcn has no setting hops"),
        ({}, {"fusion": "no"}, "fusion must be true or false"),
        ({}, {"speed": 1}, "unknown setting 'speed'"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        small_fit(communities().update(change), **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_trains_where_the_caller_has_switched_gradients_off(mode):
    data = communities()
    expected = small_fit(data).embed(data)
    with mode():
        assert torch.equal(small_fit(communities()).embed(data), expected)


def test_a_model_answers_under_autocast_and_for_numpys_labels():
    data = communities()
    with torch.autocast("cpu"):
        trained = small_fit(data.update({"y": data.y.numpy()}))
        found = trained.predict(data).confidence
    torch.testing.assert_close(found, trained.predict(data).confidence, atol=0.05, rtol=0)


def test_results_that_overflow_are_named():
    data = communities()
    trained = small_fit(data, model="gcn", scaling="none")
    trained._network.gnn.convs[0].lin.weight.data.fill_(1)
    with pytest.raises(FloatingPointError, match="a feature is too large"):
        trained.predict(data.update({"x": data.x * 3e36}))


def test_settings_may_be_numpys_numbers(tmp_path):
    small_fit(communities(), lr=np.float32(0.5), layers=np.int64(1), fusion=np.True_, out=tmp_path)
    assert load(tmp_path).settings["lr"] == 0.5
