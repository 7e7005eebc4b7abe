"""Going on from a trained model, and answering for nodes that a model has no vector for."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from training_helpers import Killed, communities, kill_at, small_fit
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.links import Links
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.train import fitting, new_nodes
from fmgnn_fast.app.train.learner import Learner

OLD = 180  # of the 240 nodes
STILL = {"epochs": 1, "lr": 0.0}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def splits(monkeypatch):
    """The examples of training, validation and the test, for each network that is built."""
    build, found = fitting.build, []

    def note(task, *args):
        parts = [part.all() if isinstance(part, Links) else part for part in task.split()]
        found.append([{frozenset(x) for x in part.T.tolist()} for part in parts])
        return build(task, *args)

    monkeypatch.setattr(fitting, "build", note)
    return found


def before(data):
    edges = data.edge_index[:, (data.edge_index < OLD).all(0)]
    return Data(None if data.x is None else data.x[:OLD], edges, y=data.y[:OLD], num_nodes=OLD)


def go_on(data, start, task="node", **options):
    return fmgnn_fast.fit(data, task, start=start, device="cpu", **options)


@pytest.mark.parametrize("features", [True, False])
@pytest.mark.parametrize("name", ["fmgnn", "gat", "gil", "hybrid-gcn"])
def test_a_run_begins_with_the_old_answers_and_makes_room_for_a_class(name, features):
    data = communities(features)
    old = small_fit(before(data), model=name, out="old")
    torch.testing.assert_close(go_on(data, "old", **STILL).predict(data), old.predict(data))
    data.y[OLD::2] = 3
    wider = go_on(data, old, **STILL).probabilities(data)
    assert wider.shape == (240, 4)
    if name not in ("gat", "gil"):  # their attention reads all the outputs
        kept = wider[:, :3] / wider[:, :3].sum(1, keepdim=True)
        torch.testing.assert_close(kept, old.probabilities(data))


@pytest.mark.parametrize(("task", "folds"), [("node", 0), ("node", 2), ("link", 0)])
def test_nothing_that_any_earlier_run_met_is_tested(task, folds, splits):
    data = communities(features=False)
    small_fit(before(data), task, folds=folds, out="first")
    train, val, test = splits.pop()
    splits.clear()
    second = go_on(data, "first", task, seed=1, epochs=1, out="second")
    assert second.report["test_count"] > 0
    for new_train, new_val, new_test in splits:
        assert new_train >= train
        assert new_val >= val
        assert new_test >= test
        assert not new_test & (train | val)
    met = set().union(*splits[-1][:2])
    go_on(data, "second", task, seed=2, epochs=1)
    assert not splits[-1][2] & met


def test_a_memorised_label_earns_no_score():
    data = communities(features=False)
    data.y = torch.randint(2, [240], generator=torch.Generator().manual_seed(0))
    data.train_mask = torch.arange(240) < 150
    old = small_fit(data, epochs=40, lr=0.05, hops=0)
    assert (old.predict(data).classes == data.y)[:150].float().mean() > 0.95
    data.train_mask, data.test_mask = torch.arange(240) < 20, torch.arange(240) >= 20
    model = go_on(data, old, **STILL)
    assert model.report["test_count"] == 90
    assert model.scores["test"] < 0.65


@pytest.mark.parametrize("task", ["node", "link"])
def test_a_model_without_a_history_is_tested_on_new_nodes_alone(task, splits):
    data = communities()
    old = small_fit(before(data), task)
    old._history = None
    go_on(data, old, task, epochs=1)
    assert min(map(max, splits[-1][1] | splits[-1][2])) >= OLD
    assert go_on(before(data), old, task, epochs=1).scores["test"] is None


def test_numbers_keep_their_scale_unless_their_units_change():
    data = communities()
    data.y = 1e6 + data.x[:, 0].double()
    old = small_fit(before(data))
    torch.testing.assert_close(go_on(data, old, **STILL).predict(data)[0], old.predict(data)[0])
    for factor, y in ((1000, 1000 * data.y), (1e-3, 1e6 + 100 + (data.y - 1e6 - 100) / 1000)):
        data.y = y
        assert (go_on(data, old, **STILL).predict(data).values - y).abs().mean() < 3 * factor


def test_a_killed_run_from_a_start_ends_on_the_same_model(monkeypatch):
    data = communities(features=False)
    old, options = small_fit(before(data)), {"epochs": 3, "batch_size": 64}
    with monkeypatch.context() as patch:
        patch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
        kill_at(patch, Learner, "step", 4)
        with pytest.raises(Killed):
            go_on(data, old, out="run", **options)
    with pytest.raises(ValueError, match="cannot resume"):
        go_on(data, small_fit(before(data), epochs=3), out="run", resume=True, **options)
    resumed, whole = (
        go_on(data, old, out="run", resume=True, **options),
        go_on(data, old, **options),
    )
    torch.testing.assert_close(resumed.predict(data), whole.predict(data), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (True, {"hidden": 16}, "has hidden=8, which cannot become 16"),
        (True, {"model": "gcn"}, "has model=fmgnn"),
        (True, {"task": "link"}, "has task=node"),
        (False, {}, "has features=5, and this run None"),
    ],
    ids=range(4),
)
def test_a_start_that_does_not_fit_is_refused(features, options, message):
    with pytest.raises(ValueError, match=message):
        go_on(communities(features), small_fit(communities()), **options)


@pytest.mark.parametrize(
    ("form", "message"),
    [("{}", "'007' of start is gone, and '7' is new"), ("x{}", "a vector for none of these nodes")],
)
def test_a_start_whose_ids_were_rewritten_is_refused(form, message):
    for name, text in ("old.csv", "{:03}"), ("new.csv", form):
        ids = [*map(text.format, range(7, 40))]
        rows = (f"{a},{b}\n" for a, b in zip(ids, ids[1:] + ids[:1], strict=True))
        Path(name).write_text("source,target\n" + "".join(rows))
    for words in "--edges old.csv --out old", "--edges new.csv --start old":
        done = CliRunner().invoke(app, f"train {words} --epochs 1 --device cpu".split())
    assert message in done.stderr


def test_a_new_node_gets_the_weighted_mean_of_its_neighbours():
    ends, weights = np.array([[0, 1, 2], [2, 2, 3]]), np.array([1, 3, 1], np.float32)
    topology = Topology.from_edges(ends, weights, 5, directed=True)
    found = new_nodes.vectors(torch.tensor([[8.0], [0.0]]), np.array([1, 0, -1, -1, -1]), topology)
    assert found.flatten().tolist() == [0, 8, 6, 6, 4]


def test_new_nodes_get_the_class_of_their_community():
    data = communities(features=False)
    model = small_fit(before(data), epochs=40, lr=0.05)
    assert (model.predict(data).classes == torch.arange(240) % 3)[OLD:].float().mean() > 0.9
    with pytest.raises(ValueError, match="learned embeddings for 180 nodes, and the graph has 9"):
        model.predict(Data(edge_index=torch.tensor([[0], [8]]), num_nodes=9))


def run(words):
    return CliRunner().invoke(app, words.split())


def succeed(words):
    result = run(words)
    assert result.exit_code == 0, result.output
    return result


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def read(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


@pytest.mark.parametrize("features", ["", " --features="])
def test_the_command_goes_on_with_a_new_class_and_rows_in_another_order(features):
    data, names = communities(), ["maths", "physics", "zoology"]
    nodes = [[f"n{i}", f"c{i % 3}", float(data.x[i, 0]), names[i % 3]] for i in range(240)]
    edges = [(f"n{a}", f"n{b}") for a, b in data.edge_index.T.tolist()]
    head, is_old = ["id", "city", "size", "topic"], (data.edge_index < OLD).all(0)
    write("n0.csv", [head, *nodes[:OLD]])
    write("e0.csv", [("source", "target"), *np.array(edges)[is_old]])
    write("n1.csv", [head, *([*row[:3], "art"] for row in nodes[OLD:]), *nodes[:OLD][::-1]])
    write("e1.csv", [("source", "target"), *edges])
    train, files = f"train --label topic{features}", "--edges e1.csv --nodes n1.csv"
    succeed(f"{train} --edges e0.csv --nodes n0.csv --folds 0 --epochs 9 --out old")
    found = succeed(f"{train} {files} --start old --out new --lr 0 --epochs 1 --json").stdout
    assert json.loads(found)["test_count"] == fmgnn_fast.load("old").report["test_count"] + 5
    odds = []
    for folder in ("old", "new"):
        succeed(f"predict {folder} {files} --out {folder}.csv --probabilities")
        odds.append(
            {r["id"]: float(r["p_maths"]) / float(r["p_zoology"]) for r in read(f"{folder}.csv")}
        )
    assert odds[1] == pytest.approx(odds[0], rel=1e-4)


def test_a_new_user_is_offered_the_items_of_their_kind():
    random = np.random.default_rng(0)
    likes = [(u, i) for u in range(60) for i in range(u % 2, 40, 2) if random.random() < 0.5]
    write("old.csv", [("user", "item"), *likes])
    write("new.csv", [("user", "item"), *likes, (60, 0), (60, 2), (60, 4), (1, 60), (1, 41)])
    write("only.csv", [["id"], [60]])
    succeed("train --edges old.csv --epochs 30 --out old")
    succeed("train --edges new.csv --epochs 2 --start old --out new")
    for folder in ("old", "new"):
        succeed(f"predict {folder} --edges new.csv --only only.csv --top 5 --out top.csv")
        assert [(r["source"], int(r["target"]) % 2) for r in read("top.csv")] == [("60", 0)] * 5
    assert "new to the model" in succeed("predict old --edges new.csv --embeddings e.csv").stderr
    write("other.csv", [("user", "item"), ("a", "b"), ("a", "c")])
    assert "none of the ids" in run("predict old --edges other.csv --out x.csv").stderr
