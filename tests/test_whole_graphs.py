"""Whole graphs: their tables, their features of structure, and their way through the trainer."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from torch_geometric.data import Batch, Data, InMemoryDataset
from training_helpers import Killed, kill_at, small, small_fit
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.reading_graphs import read_graphs
from fmgnn_fast.app.data.structure import structure
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.data.whole_graphs import as_graphs
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.train import memory
from fmgnn_fast.app.train.fitting import prepare
from fmgnn_fast.app.train.graph_defaults import graph_recipe
from fmgnn_fast.app.train.history import NEW, TRAIN
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop

QUICK = "--hidden 8 --coreset-size 8 --layers 2 --epochs 2 --device cpu"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def path(nodes, **others):
    ends = torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])
    return Data(edge_index=ends, num_nodes=nodes, **others)


def striped(count=80):
    """Paths with as many atoms of each of two codes: in turns, or in two halves."""
    graphs = []
    for number in range(count):
        half, label = 2 + number % 5, number % 2
        codes = torch.tensor([6, 8]).repeat(half)
        x = torch.cat([codes.sort().values if label else codes, torch.tensor([7])])
        graphs.append(path(len(x), x=x[:, None], y=torch.tensor([label])))
    return graphs


def save(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def save_tables(graphs):
    edges = [(g, *edge) for g, one in enumerate(graphs) for edge in one.edge_index.T.tolist()]
    nodes = [(g, i, int(x)) for g, one in enumerate(graphs) for i, x in enumerate(one.x)]
    labels = [(g, "ab"[int(one.y)], one.num_nodes / 4) for g, one in enumerate(graphs)]
    tables = {"e": edges, "n": nodes, "g": labels}
    headers = {"e": "graph source target", "n": "graph id atom", "g": "graph y mass"}
    for name, rows in tables.items():
        order = np.random.default_rng(0).permutation(len(rows))
        save(f"{name}.csv", [headers[name].split(), *(rows[i] for i in order)])


def read(edges, nodes=None, graphs="graph,y b,1 a,0 c,1", **layout):
    """Reads tables whose rows are parted by spaces."""
    paths = []
    for name, text in zip(("e.csv", "n.csv", "g.csv"), (edges, nodes, graphs), strict=True):
        Path(name).write_text((text or "").replace(" ", "\n"))
        paths.append(Path(name) if text else None)
    return read_graphs(*paths, Layout(label="y" if graphs else None, **layout), Dialect())


def command(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, (result.output, result.exception)
    return result


def rows_of(name):
    with Path(name).open() as file:
        return [*csv.DictReader(file)]


EDGES, NODES = "graph,source,target a,0,1 b,0,2 b,1,2", "graph,id,f a,0,1 a,1,2 b,0,3 b,1,4 b,2,5"
NODES += " c,0,6"
GLOBAL_NODES = "graph,id,f a,p,1 a,q,2 b,r,3 b,s,4 b,t,5 c,u,6"


@pytest.mark.parametrize(
    ("edges", "nodes", "layout"),
    [
        (EDGES, NODES, {}),
        (
            "u,v,Graph-ID 2,1,b 0,1,a 0,2,b",
            "f,node,graph_id 6,0,c 5,2,b 1,0,a 4,1,b 2,1,a 3,0,b",
            {},
        ),
        ("graph,source,target b,r,t a,p,q b,s,t", GLOBAL_NODES, {}),
        ("source,target r,t p,q s,t", GLOBAL_NODES, {}),
        (EDGES.replace("graph", "mol"), NODES.replace("graph", "mol"), {"graph": "mol"}),
        ("a,0,1 b,0,2 b,1,2", NODES, {"graph": "1"}),
    ],
    ids=["local ids", "any order", "global ids", "graphs by node", "named", "no header"],
)
def test_every_form_of_the_tables_gives_the_same_graphs(edges, nodes, layout):
    data = read(edges, nodes, **layout)
    assert data.ids.to_pylist() == ["a", "b", "c"]
    assert (data.graph_offsets.tolist(), data.y.tolist()) == ([0, 2, 5, 6], [0, 1, 1])
    assert data.x.flatten().tolist() == [1, 2, 3, 4, 5, 6]
    assert data.topology.links().all().T.tolist() == [[1, 0], [4, 2], [4, 3]]


def test_graphs_may_share_the_features_of_their_nodes():
    data = read(EDGES, "id,f 2,30 0,10 1,20", "graph,y a,0 b,1")
    assert data.x.flatten().tolist() == [10, 20, 10, 20, 30]


def test_a_copy_of_the_label_is_no_feature_but_the_nodes_own_label_is():
    copied = "graph,id,y a,0,0 a,1,0 b,0,1 b,1,1 b,2,1 c,0,1"
    assert read(EDGES, copied).x is None
    assert read(EDGES, NODES.replace(",f", ",y")).num_features == 1


def test_nodes_without_features_need_not_all_be_listed(caplog):
    assert read(EDGES, "graph,id a,0 a,5 c,0 c,1").graph_sizes.tolist() == [3, 3, 2]
    assert "nodes only in the edges: 4. In e.csv, row 2: graph 'a' has no id '1'" in caplog.text


def test_the_table_of_edges_may_be_a_header_alone():
    assert read("graph,source,target", NODES).graph_sizes.tolist() == [2, 3, 1]
    with pytest.raises(ValueError, match="no rows below its header"):
        read("graph,source,target")


def test_a_graph_may_have_no_edge_or_no_label(caplog):
    data = read(
        f"{EDGES} d,7,7", graphs="y,split,graph 1,test,c 0,train,a 1,val,d", node_split="split"
    )
    assert (data.graph_sizes.tolist(), data.y.tolist()) == ([2, 3, 1, 1], [0, -1, 1, 1])
    assert data.masks["test"].tolist() == [False, False, True, False]
    assert "g.csv lacks: 1, such as 'b'" in caplog.text
    assert "read as one node: 1, such as 'c'" in caplog.text


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (["source,target 0,1"], "has no column 'graph'.*--graph-column"),
        (["graph,source a,1"], "needs a column for each end"),
        ([f"{EDGES} ,1,2"], "row 5: the id in column graph is empty"),
        ([f"{EDGES} a,1,2", NODES], "row 5: graph 'a' has no id '2' in column id"),
        ([EDGES, f"{NODES} b,1,9"], "row 8: the id '1' of graph 'b' is also in row 5"),
        (["source,target 0,1", NODES], "needs a column graph, since .* in several graphs"),
        (["source,target p,q q,r", GLOBAL_NODES], "row 3: the edge joins the graphs 'a' and 'b'"),
        ([EDGES, NODES.removesuffix(" c,0,6")], "graphs with no node in n.csv: 1, such as 'c'"),
        ([EDGES, None, "graph,y x,0 z,1"], "none of the graphs in g.csv"),
        ([EDGES, None, "graph,y a,0 b,1 a,1"], "row 4: the id 'a' is also in row 2"),
        (["graph,u,v 1,0,1 2.0,0,1", None, "graph,y 1,0 2,1"], "'2' and '2.0'"),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(tables, message):
    with pytest.raises(ValueError, match=message):
        read(*tables)


def test_triangles_are_counted_in_slices_and_around_hubs(monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 50)
    ends = np.random.default_rng(0).integers(30, size=(2, 120))
    ends[0, :25] = 3
    topology = Topology.from_edges(ends, None, 31, directed=True)
    linked = topology.either_way().matrix.toarray().astype(int)
    *_, degrees, direction, triangles, _ = structure(topology).T
    np.testing.assert_allclose(np.expm1(triangles), np.diag(linked @ linked @ linked) / 2, 1e-5)
    np.testing.assert_allclose(np.expm1(degrees), linked.sum(1), 1e-5)
    assert direction[3] > 0


def test_a_column_of_a_few_whole_numbers_gets_a_feature_for_each():
    x = torch.tensor([[6, 0, 0.5], [8, 1, 1], [7, 0, 2], [6, 1, 3]])
    scaling = Scaling.fitted("codes", as_graphs(path(4, x=x), False))
    later = as_graphs(path(2, x=torch.tensor([[8, 0, 1.0], [9, 0, 1]])), False)
    assert scaling.width(3) == 6
    assert scaling.apply(later)[:, 3:].tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.fixture(scope="module")
def trained():
    return small_fit(striped(), hidden=16, layers=2, epochs=12, lr=0.02)


def test_it_learns_what_no_sum_of_features_shows(trained):
    assert (trained.task, trained.scores["test"], trained.report["test_count"]) == ("graph", 1, 7)
    assert trained.report["baselines"].keys() == {"majority", "logistic_sums"}
    assert trained.predict(striped(20)).classes.tolist() == [0, 1] * 10


def test_an_answer_depends_on_its_own_graph_alone(trained, monkeypatch):
    graphs = striped(6)
    wanted, order = trained.probabilities(graphs), torch.randperm(graphs[3].num_nodes)
    shuffled = Data(graphs[3].x[order], order.argsort()[graphs[3].edge_index])
    torch.testing.assert_close(trained.probabilities(shuffled), wanted[3:4])
    torch.testing.assert_close(trained.probabilities(Batch.from_data_list(graphs)), wanted)
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 500)
    others = [path(300, x=torch.full((300, 1), 6)), Data(x=torch.tensor([[8]]))]
    torch.testing.assert_close(trained.probabilities(others + graphs)[2:], wanted)
    assert trained.embed(graphs).shape == (6, 8)


def test_a_saved_model_gives_the_same_answers(trained):
    trained.save("model")
    loaded = fmgnn_fast.load("model", "cpu")
    assert (loaded.task, loaded.trained_on) == ("graph", trained.trained_on)
    assert torch.equal(loaded.probabilities(striped(6)), trained.probabilities(striped(6)))


def test_without_features_it_counts_nodes_beside_a_huge_graph():
    graphs = [path(n, y=torch.tensor(2.5 * n)) for n in [*range(1, 21)] * 4]
    graphs.append(path(2000, y=torch.tensor(50.0)))
    model = small_fit(graphs, layers=1, epochs=25, lr=0.02)
    assert (model.settings["norm"], model.scores["metric"]) == ("layer", "mae")
    torch.testing.assert_close(
        model.predict([path(4), path(16)]).values.float(), torch.tensor([10.0, 40]), rtol=0, atol=2
    )


@pytest.mark.parametrize("width", [3, 70], ids=["dense", "sparse"])
def test_a_sum_over_the_nodes_starts_from_the_linear_baseline(width):
    kinds = [torch.randint(3, [2 + number % 7]) for number in range(60)]
    masses = torch.tensor([1.0, 12, 16])
    graphs = [path(len(k), x=torch.eye(width)[k], y=masses[k].sum()) for k in kinds]
    model = small_fit(graphs, layers=1, epochs=1, lr=0)
    assert model.scores["test"] == pytest.approx(model.report["baselines"]["linear_sums"], 1e-2)


def test_a_data_set_may_have_tags_gaps_masks_weights_and_sparse_features():
    graphs = striped(30)
    for number, graph in enumerate(graphs):
        graph.y = torch.tensor([[number % 2, torch.nan if number % 7 == 0 else number % 3 > 0]])
        graph.test_mask, graph.edge_weight = (
            torch.tensor([number >= 24]),
            torch.rand(graph.num_edges),
        )
    dataset = InMemoryDataset()
    dataset._data, dataset.slices = dataset.collate(graphs)
    model = small_fit(dataset, layers=2)
    assert (model.label_kinds, model.report["test_count"]) == ({"label": "tags"}, 6)
    assert model.predict(dataset[:5]).tags.shape == (5, 2)
    for graph in graphs:
        graph.x = torch.eye(70)[graph.x[:, 0]].to_sparse_csr()
    assert small_fit(graphs, layers=2).settings["scaling"] == "words"


@pytest.mark.parametrize("model", ["fmgnn-plain", "mlp", "gat", "sage", "hgcn", "h2h-gcn", "gil"])
def test_any_model_can_be_pooled(model):
    fitted = small_fit(striped(8), "graph", model=model, epochs=1)
    together, alone = (fitted.probabilities(striped(count)) for count in (3, 1))
    torch.testing.assert_close(together[:1], alone)


def test_a_killed_run_ends_on_the_same_model(monkeypatch):
    graphs, options = striped(40), {"folds": 2, "layers": 2, "dropout": 0.2, "batch_size": 16}
    whole = small_fit(graphs, **options)
    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    kill_at(monkeypatch, Learner, "step", 7)
    with pytest.raises(Killed):
        small_fit(graphs, out="model", **options)
    resumed = small_fit(graphs, out="model", resume=True, **options)
    assert (resumed.scores, resumed.report) == (whole.scores, whole.report)
    assert torch.equal(resumed.probabilities(graphs), whole.probabilities(graphs))


@pytest.mark.slow
@on_stand_in_gpu
def test_a_gpu_takes_the_steps_of_the_cpu_with_no_wait():
    data = as_graphs(striped(32), False, with_labels=True)
    (settings,) = graph_recipe(data, small({"layers": 2}))
    on_cpu, on_gpu = (
        Loop(prepare(data, "graph", settings, torch.device(name))).run()
        for name in ("cpu", "cuda:0")
    )
    losses = [next(on_gpu)]
    with counted() as counts:
        losses += [next(on_gpu), next(on_gpu)]
    assert not counts.waits + counts.unordered_sums, counts
    torch.testing.assert_close(
        torch.stack(losses).cpu(), torch.stack([*on_cpu][:3]), rtol=1e-3, atol=0
    )


def test_a_run_that_goes_on_knows_its_old_graphs_by_their_content():
    old, new = ([path(n, y=n % 2) for n in sizes] for sizes in (range(2, 12), range(12, 52)))
    first = small_fit(old, layers=1, norm="layer")
    for graph in old:
        graph.edge_index = graph.num_nodes - 1 - graph.edge_index
    both = as_graphs(new + old[::-1], False, with_labels=True)
    uses = first._history.uses(both.row_ids, np.arange(50)[None], False)
    assert uses.tolist() == [NEW] * 40 + [TRAIN] * 10
    later = fmgnn_fast.fit(both, start=first, epochs=1, lr=0, device="cpu")
    assert later.report["test_count"] == 3
    torch.testing.assert_close(later.embed(new), first.embed(new))


def test_the_defaults_follow_from_the_graphs(monkeypatch):
    (few,) = graph_recipe(as_graphs(striped(), False, with_labels=True), {"batch_size": None})
    assert (few.batch_size, few.folds, few.norm, few.scaling) == (16, 5, "batch", "codes")
    large = [path(20_000, y=n % 2) for n in range(4)]
    (found,) = graph_recipe(as_graphs(large, False, with_labels=True), {})
    assert (found.batch_size, found.folds, found.norm, found.weight_unit) == (3, 0, "layer", 2)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**7)
    with pytest.raises(MemoryError, match="whole graphs of up to 20,000 nodes"):
        fmgnn_fast.fit(large)


@pytest.mark.parametrize(
    ("graphs", "options", "message"),
    [
        ([], {}, "holds no graphs"),
        ([path(2), path(3)], {}, "no graph has y"),
        ([path(3, y=torch.arange(3))], {}, r"a row for each node.*dataset\[0\]"),
        ([path(2, y=0), path(2, y=torch.ones(3))], {}, "y must have one size"),
        (
            [path(2, y=0, x=torch.ones(2, 3)), path(2, y=1)],
            {},
            r"x of graph 1 .* \[2, 3\], got none",
        ),
        ([path(2, y=0), Data(num_nodes=0, y=1)], {}, "graph 1 has no nodes"),
        ([Data(edge_index=path(3).edge_index, num_nodes=2), path(2)], {}, "edge_index of graph 0"),
        ([path(2, y=0), "text"], {}, "must be one torch_geometric.data.Data, got str"),
        (striped(4), {"consistency": 1.0}, "consistency is for the nodes or links"),
        (striped(4), {"model": "hybrid-gcn"}, "not for whole graphs"),
    ],
)
def test_graphs_that_cannot_be_learned_are_refused(graphs, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        fmgnn_fast.fit(graphs, **options)


def test_the_commands_give_what_python_does_from_rows_in_any_order():
    save_tables(graphs := striped(24))
    files = "--edges e.csv --nodes n.csv"
    printed = command(f"train {files} --graphs g.csv --label y --folds 2 --out model {QUICK}")
    assert "Tested on 24 graphs, by cross-validation in 2 folds" in printed.stdout
    assert "logistic regression on the graphs' sums of X" in printed.stdout
    command(f"predict model {files} --out p.csv --probabilities --embeddings v.csv")
    rows, wanted = (
        rows_of("p.csv"),
        small_fit(graphs, layers=2, folds=2).probabilities(graphs),
    )
    assert [*rows[0]] == ["graph", "label", "confidence", "p_a", "p_b"]
    assert [row["graph"] for row in rows] == [*map(str, range(24))]
    np.testing.assert_allclose([float(row["p_b"]) for row in rows], wanted[:, 1], atol=1e-4)
    assert len(rows_of("v.csv")) == 24
    assert "pass --nodes" in command("predict model --edges e.csv --out p.csv", 1).stderr
    assert "see --embeddings" in command(f"predict model {files} --plot p.png", 1).stderr


def test_several_labels_are_learned_from_the_edges_alone():
    save_tables(striped(24))
    line = f"train --edges e.csv --graphs g.csv --label y --label mass --out model --json {QUICK}"
    result = json.loads(command(f"{line} --folds 0 --numbers mass").stdout)
    assert (result["task"], [*result["labels"]]) == ("graph", ["y", "mass"])
    pq.write_table(pa.table({"src": ["x"], "dst": ["y"], "graph_id": ["new"]}), "e.parquet")
    save("g.csv", [["graph"], ["lone"]])
    command("predict model --edges e.parquet --graphs g.csv --out p.csv")
    assert [(row["graph"], "mass" in row) for row in rows_of("p.csv")] == [
        ("new", True),
        ("lone", True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--graphs g.csv --label y", "--graphs needs --edges"),
        ("--edges e.csv --graphs g.csv", "need --graphs and --label"),
        ("--edges e.csv --label y", "--label needs --nodes or --graphs"),
        ("--edges e.csv --graphs g.csv --label y --task link", "cannot be used with --task link"),
        ("--edges e.csv --graph-column mol", "--graph-column needs --graphs"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(options, message):
    assert message in command(f"train {options}", 1).stderr
