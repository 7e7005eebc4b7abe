"""The public data sets, from small files of their formats and a local server."""

import hashlib
import http.server
import os
import pickle
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from public_files import NODES, write_cora, write_disease, write_photo
from torch_geometric.io import read_npz

from fmgnn_fast.app.data import datasets, sources
from fmgnn_fast.app.data.dataset import DataError
from fmgnn_fast.app.data.splits import split_nodes
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.app.train.tasks import NodeTask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_photo_is_read_as_pyg_reads_it(tmp_path):
    expected = read_npz(write_photo(tmp_path))
    data = datasets.load("photo", tmp_path)
    assert data.x.layout == torch.sparse_csr
    torch.testing.assert_close(data.x.to_dense(), F.normalize(expected.x))
    assert torch.equal(data.edge_index, expected.edge_index)
    assert torch.equal(data.y, expected.y)


def test_photo_trains_on_20_and_validates_on_30_nodes_of_each_class(tmp_path):
    write_photo(tmp_path)
    data = datasets.load("Photo", tmp_path)
    parts = split_nodes(datasets.for_training(data), 0)
    assert [data.y[part].bincount().tolist() for part in parts] == [[20, 20], [30, 30], [50, 50]]
    assert sorted(torch.cat(list(parts)).tolist()) == list(range(NODES))


@pytest.mark.parametrize(("task", "kind"), [("node", "NC"), ("link", "LP")])
def test_disease_has_a_tree_for_each_task(tmp_path, task, kind):
    x, y = write_disease(tmp_path, kind)
    data = datasets.load("Disease", tmp_path, task)
    assert torch.equal(data.x, torch.from_numpy(x).float())
    assert data.y.tolist() == y.tolist()
    assert data.num_edges == 2 * (NODES - 1)
    assert data.edge_index[1, data.edge_index[0] == 1].tolist() == [0, 4, 5, 6]


def test_disease_is_split_30_10_60_and_scored_by_f1(tmp_path):
    write_disease(tmp_path, "NC")
    data = datasets.load("Disease", tmp_path)
    parts = split_nodes(datasets.for_training(data), 0)
    assert [len(part) for part in parts] == [60, 20, 120]
    assert len(torch.cat(parts).unique()) == NODES
    task = NodeTask(datasets.for_training(data), Settings(), 0, torch.device("cpu"))
    infected = task.test.answers.sum()
    assert task.metric == "f1"
    assert task.score(torch.ones(120, 2), task.test) == pytest.approx(
        2 * infected / (infected + 120)
    )


@pytest.mark.filterwarnings("ignore:loadtxt")
@pytest.mark.parametrize("edges", [f"0,{NODES}\n", "0,-1\n", "a,b\n", "0,1,2\n", ""])
def test_edges_that_do_not_fit_are_an_error(tmp_path, edges):
    write_disease(tmp_path, "NC")
    (tmp_path / "DiseaseNC" / "raw" / "disease_nc.edges.csv").write_text(edges)
    with pytest.raises(DataError, match="cannot read Disease"):
        datasets.load("Disease", tmp_path)


def write_airport(root, content):
    (root / "Airport" / "raw").mkdir(parents=True)
    (root / "Airport" / "raw" / "airport.p").write_bytes(pickle.dumps(content))


def test_airport_is_read_without_networkx_and_its_label_is_no_feature(tmp_path, monkeypatch):
    module = types.ModuleType("networkx.classes.graph")
    module.Graph = type("Graph", (), {"__module__": module.__name__})
    graph = module.Graph()
    populations = {30: 0.9, 10: 1.1, 40: 1.2, 20: 1.3}
    graph._node = {node: {"feat": [node, 2, 3, 4, last]} for node, last in populations.items()}
    graph._adj = {30: {10: {}, 30: {}}, 10: {30: {}, 20: {}}, 40: {}, 20: {10: {}}}
    with monkeypatch.context() as patch:
        for name in ("networkx", module.__name__):
            patch.setitem(sys.modules, name, module)
        write_airport(tmp_path, graph)
    data = datasets.load("Airport", tmp_path)
    assert data.x.tolist() == [[node, 2, 3, 4] for node in populations]
    assert data.y.tolist() == [0, 1, 2, 3]
    assert data.edge_index.tolist() == [[0, 1, 1, 3], [1, 0, 3, 1]]


def test_cora_has_unit_rows_and_its_public_split(tmp_path):
    x = torch.from_numpy(write_cora(tmp_path)).float()
    data = datasets.load("Cora", tmp_path)
    torch.testing.assert_close(data.x.to_dense(), F.normalize(x))
    assert [len(nodes) for nodes in split_nodes(datasets.for_training(data), 0)] == [10, 500, 10]
    assert data.num_edges == 2 * 519


@pytest.mark.parametrize(
    ("name", "file"),
    [("Airport", "airport.p")]
    + [("Cora", f"ind.cora.{part}") for part in ("x", "tx", "allx", "y", "ty", "ally", "graph")],
)
def test_a_pickle_cannot_run_code(tmp_path, name, file):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_airport(tmp_path, None)
    write_cora(tmp_path)
    (tmp_path / name / "raw" / file).write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(DataError, match="mkdir, which is no part of a graph"):
        datasets.load(name, tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves Disease's files. It notes each path, and cuts its replies short while `cut` is set."""
    write_disease(tmp_path / "remote", "LP")
    state = types.SimpleNamespace(paths=[], cut=False)
    for file in (tmp_path / "remote").glob("*/raw/*"):
        monkeypatch.setitem(
            sources.DIGESTS, file.name, hashlib.sha256(file.read_bytes()).hexdigest()
        )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.paths.append(self.path)
            file = tmp_path / "remote" / "DiseaseLP" / "raw" / self.path.rpartition("/")[2]
            if not file.exists():
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(file.stat().st_size))
            self.end_headers()
            self.wfile.write(file.read_bytes()[: 10 if state.cut else None])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as local:
        threading.Thread(target=local.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(sources, "GITHUB", f"http://127.0.0.1:{local.server_port}")
        yield state
        local.shutdown()


def test_only_missing_files_are_downloaded(tmp_path, server):
    datasets.load("Disease", tmp_path, "link")
    (tmp_path / "DiseaseLP" / "raw" / "disease_lp.labels.npy").unlink()
    assert datasets.load("Disease", tmp_path, "link").num_nodes == NODES
    assert server.paths == [
        f"/HazyResearch/hgcn/raw/master/data/disease_lp/disease_lp.{part}"
        for part in ("edges.csv", "feats.npz", "labels.npy", "labels.npy")
    ]


def test_a_download_that_breaks_off_leaves_no_file(tmp_path, server):
    server.cut = True
    with pytest.raises(DataError, match="cannot download Disease"):
        datasets.load("Disease", tmp_path, "link")
    assert not list(tmp_path.glob("DiseaseLP/raw/*"))
    server.cut = False
    assert datasets.load("Disease", tmp_path, "link").num_nodes == NODES


@pytest.mark.usefixtures("server")
def test_a_download_with_another_digest_is_refused(tmp_path):
    (tmp_path / "remote" / "DiseaseLP" / "raw" / "disease_lp.edges.csv").write_text("0,1\n")
    with pytest.raises(DataError, match=r"disease_lp\.edges\.csv has the SHA-256 digest"):
        datasets.load("Disease", tmp_path, "link")
    assert not list(tmp_path.glob("DiseaseLP/raw/*"))


def test_each_digest_belongs_to_a_file_that_is_downloaded():
    every = (*sources.SOURCES.values(), *sources.LINK_SOURCES.values())
    assert set(sources.DIGESTS) <= {name for source in every for name in source.files}


@pytest.mark.usefixtures("server")
def test_a_file_that_the_source_lacks_is_named(tmp_path):
    with pytest.raises(DataError, match=r"404.*must hold ms_academic_phy\.npz"):
        datasets.load("Physics", tmp_path)
