"""`fit` and its model: sampling, inference, the folder, resuming, and several processes."""

import os
import re
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj, to_undirected

import fmgnn_fast
from fmgnn_fast import fit, load, ops
from fmgnn_fast.data import spill
from fmgnn_fast.data.dataset import as_dataset
from fmgnn_fast.io import folder
from fmgnn_fast.nn import FMGNN
from fmgnn_fast.pipeline import fitting, inference, memory, picture
from fmgnn_fast.pipeline.learner import Learner
from fmgnn_fast.pipeline.settings import Settings

SMALL = {"hidden": 8, "coreset_size": 8}
CPU = torch.device("cpu")


def communities(features=True, nodes=240):
    """Three classes with most edges inside them, and a quarter of the labels hidden."""
    random = torch.Generator().manual_seed(0)
    sources, blocks = torch.randint(nodes, (2, 4 * nodes), generator=random)
    targets = torch.where(torch.arange(4 * nodes) % 20 > 0, blocks // 3 * 3 + sources % 3, blocks)
    edge_index = to_undirected(torch.stack([sources, targets])[:, sources != targets])
    truth = torch.arange(nodes) % 3
    x = 100 + torch.randn(nodes, 5, generator=random) + torch.eye(5)[truth]
    y = truth.where(torch.arange(nodes) % 4 > 0, -1)
    return Data(x if features else None, edge_index, y=y, num_nodes=nodes)


def small_fit(data, task="node", **options):
    return fit(data, task, device="cpu", **SMALL | {"epochs": 2} | options)


def learner_for(data, task, directed=False, **settings):
    dataset = as_dataset(data, directed, with_labels=True)
    return fitting.prepare(dataset, task, Settings(**SMALL | settings), CPU)


@pytest.mark.parametrize("features", [True, False])
@pytest.mark.parametrize("size", [{"epochs": 60}, {"epochs": 20, "batch_size": 48, "neighbors": 3}])
def test_nodes_without_a_label_are_predicted(features, size):
    data = communities(features)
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


def test_new_links_are_the_best_scored_pairs_that_the_graph_lacks():
    data = communities(features=False)
    model = small_fit(data, "link", epochs=60, lr=0.03)
    assert model.scores["test"] > 0.7  # the communities alone allow about 0.8
    every_pair = torch.cartesian_prod(torch.arange(240), torch.arange(240)).T
    scores = model.score(data, every_pair).view(240, 240).fill_diagonal_(-1)
    scores[tuple(data.edge_index)] = -1
    pairs, found = model.new_links(data, 3)
    assert pairs[0].tolist() == torch.arange(240).repeat_interleave(3).tolist()
    torch.testing.assert_close(found, scores.topk(3).values.flatten())
    torch.testing.assert_close(found, scores[tuple(pairs)])
    assert len(model.new_links(data, 1000, torch.tensor([5])).scores) == (scores[5] >= 0).sum()


@pytest.mark.parametrize("directed", [False, True])
def test_held_out_links_carry_no_message(directed):
    data = communities()
    task, whole = learner_for(data, "link", directed).task, as_dataset(data, directed).topology
    for part in (task.val, task.test):
        assert whole.are_linked(part.nodes).tolist() == (part.answers == 1).tolist()
        assert not task.data.topology.are_linked(part.nodes).any()
    assert task.train_size + (task.val.size + task.test.size) // 2 == data.num_edges // 2


@pytest.mark.parametrize(("layers", "hops"), [(1, 1), (2, 2)])
def test_slices_and_unsampled_batches_equal_the_plain_model(monkeypatch, layers, hops):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 2000)
    monkeypatch.setattr(spill, "IN_MEMORY_BYTES", 1000)
    data = communities()
    data.edge_index = data.edge_index[:, ::2]
    data.edge_weight = 0.5 + torch.arange(data.num_edges) % 3
    shape = {"hops": hops, "self_weight": 0.3}
    learner = learner_for(data, "node", True, layers=layers, batch_size=9, neighbors=99, **shape)
    network, val = learner.network.eval(), learner.task.val
    plain = FMGNN(5, 8, layers, 3, coreset_size=8, **shape)
    plain.load_state_dict(network.gnn.state_dict())
    expected = plain((data.x - network.mean) * network.factor, data.edge_index, data.edge_weight)
    slices = list(inference.outputs(network, learner.task.data))
    assert len(slices) > 3
    torch.testing.assert_close(torch.cat(slices), expected)
    torch.testing.assert_close(learner._logits(network, val, 0), expected[val.nodes[0]])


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


def test_a_run_that_cannot_fit_says_so_and_names_the_option(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"240 nodes at once needs about .* GB.*--batch-size"):
        small_fit(communities())
    assert small_fit(communities(), batch_size=64).scores["epoch"] == 2


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x": torch.full((240, 2), torch.nan)}, {}, "data.x must be finite, but row 0"),
        ({"y": torch.zeros(240, dtype=torch.long)}, {}, "two or more different labels"),
        ({"y": torch.zeros(240)}, {}, "integer classes"),
        ({"edge_index": torch.tensor([[0], [240]])}, {}, "data.edge_index"),
        ({}, {"task": "graph"}, "task must be"),
        ({}, {"resume": True}, "resume needs out"),
        ({}, {"max_batches": 3}, "needs a batch_size"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises((ValueError, IndexError), match=message):
        small_fit(communities().update(change), **options)


@pytest.mark.parametrize(
    ("page", "outcome"), [("files", "pairs.shape == (2, 6)"), ("scale", "batch.batch_size == 2")]
)
def test_the_manuals_example_runs(tmp_path, monkeypatch, page, outcome):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names := {})
    assert eval(outcome, names)


# The folder


@pytest.fixture(scope="module")
def trained():
    return small_fit(communities())


def test_a_saved_model_gives_the_same_answers_and_checks_the_graph(trained, tmp_path):
    trained.save(tmp_path)
    model = load(tmp_path, "cpu")
    assert model.scores == trained.scores
    assert torch.equal(model.embed(communities(nodes=30)), trained.embed(communities(nodes=30)))
    with pytest.raises(ValueError, match="takes 5 features, and the graph has none"):
        model.predict(communities(features=False))
    with pytest.raises(ValueError, match="cannot suggest links"):
        model.new_links(communities(), 1)


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text, tensors: text.unlink(), "has no model.json"),
        (lambda text, tensors: text.write_text("{"), "damaged: model.json is not"),
        (lambda text, tensors: text.write_text("[]"), "damaged: model.json is not"),
        (lambda text, tensors: rewrite(text, '"hops": 1', '"hops": 2'), "damaged: model.json does"),
        (lambda text, tensors: rewrite(text, 'version": 1', 'version": 2'), "version 2.*upgrade"),
        (lambda text, tensors: tensors.unlink(), "safetensors is missing"),
        (lambda text, tensors: os.truncate(tensors, 999), "safetensors does not match"),
    ],
)
def test_a_damaged_or_later_folder_is_named(trained, tmp_path, damage, message):
    trained.save(tmp_path)
    damage(tmp_path / "model.json", *tmp_path.glob("*.safetensors"))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_files_of_others_are_left_alone(trained, tmp_path):
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(ValueError, match="is not a file of fmgnn-fast"):
        trained.save(tmp_path)
    assert (tmp_path / "model.json").read_text() == "{}"


class Killed(BaseException):
    pass


def kill_at(patch, owner, name, call):
    original, calls = getattr(owner, name), count()

    def dying(*args):
        if next(calls) == call:
            raise Killed
        return original(*args)

    patch.setattr(owner, name, dying)


def test_a_kill_at_any_write_leaves_a_whole_model_and_resumes(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_CHECKPOINT_PAUSE", 0)
    data = communities()
    old, new = trained.embed(data), small_fit(data, seed=1).embed(data)
    for call in range(12):  # two checkpoints and the model, before and after each of two moves
        trained.save(out := tmp_path / str(call))
        with monkeypatch.context() as patch:
            kill_at(patch, folder, "_sync", call)
            with pytest.raises(Killed):
                small_fit(data, seed=1, out=out)
        assert torch.equal(load(out, "cpu").embed(data), new if call == 11 else old)
        small_fit(data, seed=1, out=out, resume=True)
        assert torch.equal(load(out, "cpu").embed(data), new)
        assert len(list(out.iterdir())) == 2


@pytest.mark.parametrize(
    ("task", "features", "options"),
    [
        ("node", True, {"epochs": 9}),
        ("link", False, {"epochs": 9}),
        ("link", False, {"epochs": 3, "batch_size": 64, "max_batches": 3, "neighbors": 2}),
    ],
)
def test_a_resumed_run_ends_on_the_same_model(tmp_path, monkeypatch, task, features, options):
    monkeypatch.setattr(fitting, "_CHECKPOINT_PAUSE", 0)
    data, options = communities(features), options | {"out": tmp_path, "resume": True}
    whole = small_fit(data, task, **options)
    shutil.rmtree(tmp_path)
    with monkeypatch.context() as patch:
        kill_at(patch, Learner, "step", 5)
        with pytest.raises(Killed):
            small_fit(data, task, **options)
    with pytest.raises(ValueError, match="unfinished run"):
        load(tmp_path)
    with pytest.raises(ValueError, match="began with other lr"):
        small_fit(data, task, lr=0.5, **options)
    kill_at(monkeypatch, Learner, "step", 4)  # only the missing steps may be taken
    for _ in range(2):
        resumed = small_fit(data, task, **options)
        assert resumed.scores == whole.scores
        assert torch.equal(resumed.embed(data), whole.embed(data))


# Several processes. Each runs this file as a script.


def gradients_and_fit(out):
    results = {}
    for task, features, size in (("node", True, 33), ("link", False, 33), ("node", True, 1)):
        learner = learner_for(communities(features), task, batch_size=64, neighbors=2, dropout=0)
        learner.backward(learner.task.train(slice(size), np.random.default_rng(0)), salt=7)
        for name, parameter in learner.network.named_parameters():
            results[f"{task} {size} {name}"] = parameter.grad.to_dense()
    data = communities()
    model = small_fit(data, "link", batch_size=300, neighbors=2, dropout=0, out=out, resume=True)
    return results, model.embed(data)


def test_two_processes_have_the_gradients_of_one_on_the_joined_batch(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", __file__, tmp_path]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback}, check=True)
    gradients, embeddings = gradients_and_fit(tmp_path / "alone")
    for rank in range(2):
        shared, fitted = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(shared, gradients, atol=1e-6, rtol=1e-4)
        torch.testing.assert_close(fitted, embeddings, atol=1e-4, rtol=1e-3)
    assert torch.equal(load(tmp_path / "model", "cpu").embed(communities()), fitted)


if __name__ == "__main__":
    with fitting.ranks.joined(CPU):
        assert fitting.ranks.count() == 2
        place = Path(sys.argv[1])
        torch.save(gradients_and_fit(place / "model"), place / f"{fitting.ranks.rank()}.pt")
