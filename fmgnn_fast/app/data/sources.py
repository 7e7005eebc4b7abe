"""The public files of the data sets: where they come from, and how they are read."""

import hashlib
import tomllib
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from sklearn.preprocessing import normalize
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data
from torch_geometric.utils import remove_self_loops, to_undirected

from fmgnn_fast.app.data.pickles import load_inert
from fmgnn_fast.app.data.splits import PerClass, Shares
from fmgnn_fast.app.files.matrices import is_mostly_zero, to_matrix, to_tensor
from fmgnn_fast.app.files.names import SPLITS
from fmgnn_fast.app.files.replacing import replacing

GITHUB = "https://github.com"
DIGESTS = tomllib.loads(Path(__file__).with_name("digests.toml").read_text("utf-8"))
_TIMEOUT_SECONDS = 30  # of silence, not of the whole download
# Of the country's population, as Chami et al. 2019 scale it.
_AIRPORT_CLASS_BOUNDS = (1, 8 / 7, 9 / 7)


class Source(NamedTuple):
    folder: str  # the files lie in ROOT/folder/raw, where PyG keeps them too
    remote: str  # their folder on GitHub
    files: tuple[str, ...]
    reader: Callable[..., Data]  # takes the paths of the files

    @property
    def url(self) -> str:
        return f"{GITHUB}/{self.remote}"

    def fetch(self, raw: Path) -> None:
        """Downloads what is missing. A file gets its name only once it is whole and checked."""
        for name in self.files:
            if (raw / name).exists():
                continue
            with urllib.request.urlopen(f"{self.url}/{name}", timeout=_TIMEOUT_SECONDS) as reply:
                content = reply.read()
            digest = hashlib.sha256(content).hexdigest()
            if digest != DIGESTS.get(name, digest):
                raise OSError(f"{name} has the SHA-256 digest {digest}, and not {DIGESTS[name]}")
            with replacing(raw / name) as partial:
                partial.write_bytes(content)

    def read(self, raw: Path) -> Data:
        return self.reader(*(raw / name for name in self.files))


def _planetoid(name: str) -> Source:
    def read(*paths: Path) -> Data:
        *pickles, test_index = paths
        for path in pickles:  # PyG's reader would call whatever they name
            load_inert(path)
        data = read_planetoid_data(str(test_index.parent), name)
        data.x = _unit_rows(to_matrix(data.x.to_sparse_csr()))
        return data

    parts = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
    files = tuple(f"ind.{name.lower()}.{part}" for part in parts)
    return Source(name, "kimiyoung/planetoid/raw/master/data", files, read)


def _shchur(name: str, file: str) -> Source:
    return Source(name, "shchur/gnn-benchmark/raw/master/data/npz", (file,), _read_npz)


def _disease(kind: str) -> Source:
    stem = f"disease_{kind.lower()}"
    files = tuple(f"{stem}.{part}" for part in ("edges.csv", "feats.npz", "labels.npy"))
    return Source(f"Disease{kind}", f"HazyResearch/hgcn/raw/master/data/{stem}", files, _read_tree)


def _platonov(name: str, metric: str) -> Source:
    def read(path: Path) -> Data:
        with np.load(path) as file:
            x = torch.from_numpy(file["node_features"])
            x = _unit_rows(scipy.sparse.csr_array(x.numpy())) if is_mostly_zero(x) else x
            data = _graph(x, file["edges"].T, file["node_labels"], None)
            for part in SPLITS:
                data[f"{part}_mask"] = torch.from_numpy(file[f"{part}_masks"].T)
        data.node_metric = metric
        return data

    remote = "yandex-research/heterophilous-graphs/raw/main/data"
    return Source(name, remote, (f"{name}.npz",), read)


def _read_npz(path: Path) -> Data:
    """Reads the file as PyG does, but keeps it sparse: Physics' features would take 1.2 GB."""
    with np.load(path) as file:
        words, links = (
            scipy.sparse.csr_array(
                tuple(file[f"{name}_{part}"] for part in ("data", "indices", "indptr")),
                file[f"{name}_shape"],
            )
            for name in ("attr", "adj")
        )
        labels = file["labels"]
    return _graph(_unit_rows(words > 0), np.stack(links.nonzero()), labels, PerClass(20, 30))


def _unit_rows(words: scipy.sparse.csr_array) -> Tensor:
    return to_tensor(normalize(words.astype(np.float64))).float()


def _read_tree(edges: Path, features: Path, labels: Path) -> Data:
    ends = np.loadtxt(edges, dtype=np.int64, delimiter=",", ndmin=2).T
    x = torch.from_numpy(scipy.sparse.load_npz(features).toarray())
    data = _graph(x, ends, np.load(labels), Shares(0.3, 0.1))
    data.node_metric = "f1"
    return data


def _read_airport(path: Path) -> Data:
    graph: dict[str, Any] = load_inert(path).state
    row_of = {node: row for row, node in enumerate(graph["_node"])}
    values = np.array([node["feat"] for node in graph["_node"].values()])
    ends = [(row_of[u], row_of[v]) for u, others in graph["_adj"].items() for v in others]
    labels = np.digitize(values[:, 4], _AIRPORT_CLASS_BOUNDS)
    return _graph(torch.from_numpy(values[:, :4]), np.array(ends).T, labels, Shares(0.7, 0.15))


def _graph(
    x: Tensor, ends: np.ndarray, labels: np.ndarray, split: PerClass | Shares | None
) -> Data:
    nodes = x.shape[0]
    if len(ends) != 2:
        raise ValueError("the edges must be pairs of nodes")
    if labels.shape != (nodes,):
        raise ValueError(f"there are {nodes} rows of features, but labels of shape {labels.shape}")
    data = Data(x=x.float(), y=torch.from_numpy(labels).long(), num_nodes=nodes, split=split)
    data.edge_index = remove_self_loops(torch.from_numpy(ends).long())[0]
    data.validate()
    data.edge_index = to_undirected(data.edge_index, num_nodes=nodes)
    return data


OF_THE_PAPER = {
    "Cora": _planetoid("Cora"),
    "CiteSeer": _planetoid("CiteSeer"),
    "PubMed": _planetoid("PubMed"),
    "Photo": _shchur("Photo", "amazon_electronics_photo.npz"),
    "Physics": _shchur("Physics", "ms_academic_phy.npz"),
    "Airport": Source(
        "Airport", "HazyResearch/hgcn/raw/master/data/airport", ("airport.p",), _read_airport
    ),
    "Disease": _disease("NC"),
}
# Their neighbours differ, and each has ten fixed splits.
SOURCES = OF_THE_PAPER | {
    "minesweeper": _platonov("minesweeper", "auc"),
    "squirrel_filtered": _platonov("squirrel_filtered", "accuracy"),
}
# Chami et al. simulated one tree for each task.
LINK_SOURCES = SOURCES | {"Disease": _disease("LP")}
