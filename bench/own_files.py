"""`train` and `predict` with their defaults, on public graphs given as files. See docs/accuracy.md.

python bench/own_files.py classes Cora CiteSeer PubMed Photo Physics [--root DIR] [--draws 3]
python bench/own_files.py links Photo [--root DIR]
python bench/own_files.py links EDGES.tsv
python bench/own_files.py items TRAIN.csv TEST.csv

The answers and the baselines are scored here, with none of the code of `train`'s own report.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.preprocessing import normalize
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fmgnn_fast.app.data import datasets
from fmgnn_fast.app.files.matrices import to_matrix, to_tensor, with_values

LABELS_PER_CLASS, SUGGESTIONS, SOURCES = 20, 10, 3000


def command(*words: object) -> float:
    """Runs a command of `fmgnn-fast` in a process of its own, and returns its wall time."""
    line, start = [sys.executable, "-m", "fmgnn_fast", *map(str, words)], time.perf_counter()
    subprocess.run(line, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def save(path: Path, **columns: object) -> Path:
    pq.write_table(pa.table(columns), path)
    return path


def words_of(name: str, data: Data) -> sparse.csr_array:
    """Returns the words as published, which are 0 or 1 but for PubMed's.

    `load` has scaled their rows to length 1.
    """
    x = to_matrix(data.x)
    return x if name == "PubMed" else x.sign()


def word_columns(x: sparse.csr_array) -> dict[str, np.ndarray]:
    return {f"w{i}": column for i, column in enumerate(x.T.toarray())}


class Product(torch.autograd.Function):
    """`matrix @ dense` with a ready transpose. torch's own backward pass sorts one in each step."""

    @staticmethod
    def forward(ctx, matrix, transposed, dense):
        ctx.transposed = transposed
        return matrix @ dense

    @staticmethod
    def backward(ctx, grad):
        return None, None, ctx.transposed @ grad


def gcn(x: sparse.csr_array, edge_index: torch.Tensor, y: torch.Tensor, train: np.ndarray):
    """Trains a GCN with Kipf and Welling's settings, and returns its classes.

    The rows of X have length 1, and X and Â are CSR.
    """
    ends, weights = gcn_norm(edge_index, num_nodes=len(y))
    a, words = (
        to_tensor(sparse.csr_array((weights.numpy(), tuple(ends.numpy())))),
        to_tensor(normalize(x)),
    )
    places = to_tensor(to_matrix(with_values(words, torch.arange(x.nnz))).T)
    first, second = torch.nn.Linear(x.shape[1], 16), torch.nn.Linear(16, int(y.max()) + 1)
    for layer in first, second:
        torch.nn.init.xavier_uniform_(layer.weight)
        torch.nn.init.zeros_(layer.bias)

    def logits(training: bool) -> torch.Tensor:
        kept = F.dropout(words.values(), 0.5, training)
        rows, columns = with_values(words, kept), with_values(places, kept[places.values()])
        hidden = Product.apply(a, a, Product.apply(rows, columns, first.weight.T)) + first.bias
        hidden = F.dropout(hidden.relu(), 0.5, training)
        return Product.apply(a, a, hidden @ second.weight.T) + second.bias

    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(parameters, 0.01, weight_decay=5e-4)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(logits(True)[train], y[train]).backward()
        optimizer.step()
    return logits(False).argmax(1).numpy()


def classes(name: str, root: Path, draws: int, folder: Path) -> str:
    data = datasets.load(name, root)
    x, y, rows = words_of(name, data), data.y.numpy(), []
    source, target = data.edge_index.numpy()
    edges = save(folder / "edges.parquet", source=source, target=target)
    for draw in range(draws):
        random = np.random.default_rng(draw)
        of_class = (random.permutation(np.flatnonzero(y == label)) for label in np.unique(y))
        train = np.concatenate([nodes[:LABELS_PER_CLASS] for nodes in of_class])
        hidden = ~np.isin(ids := np.arange(len(y)), train)
        label = pa.array(y, mask=hidden)
        nodes = save(folder / "nodes.parquet", id=ids, label=label, **word_columns(x))
        files, out = ("--edges", edges, "--nodes", nodes), folder / "classes.parquet"
        seconds = command("train", *files, "--label", "label", "--out", folder / "model")
        command("predict", folder / "model", *files, "--out", out)
        ours = pq.read_table(out)["label"].cast(pa.int64()).to_numpy()
        torch.manual_seed(draw)
        start, theirs = time.perf_counter(), gcn(x, data.edge_index, data.y, train)
        accuracies = [100 * (found == y)[hidden].mean() for found in (ours, theirs)]
        rows.append([*accuracies, seconds, time.perf_counter() - start])
    return "FMGNN {:.1f} %, GCN {:.1f} %; train {:.0f} s, GCN {:.1f} s".format(*np.mean(rows, 0))


def recall(known: np.ndarray, test: np.ndarray, folder: Path, *options: object) -> str:
    """Reports the share of a sample of nodes' test links that are suggested.

    Both arrays are `[2, E]`, and number their ids from 0.
    """
    is_bipartite = "--bipartite" in options
    edges = save(folder / "edges.parquet", source=known[0], target=known[1])
    shape = np.hstack([known, test]).max(1) + 1
    shape = tuple(shape) if is_bipartite else (shape.max(),) * 2
    a, wanted = (sparse.csr_array((np.ones(e.shape[1]), tuple(e)), shape) for e in (known, test))
    a, wanted = (m if is_bipartite else m + m.T for m in (a, wanted))
    sources = np.flatnonzero((wanted.sum(1) > 0) & (a.sum(1) > 0))
    sources = np.random.default_rng(0).permutation(sources)[:SOURCES]
    only, out = save(folder / "only.parquet", id=sources), folder / "links.parquet"
    seconds = command("train", "--edges", edges, *options, "--out", folder / "model")
    nodes = options[:2] if "--nodes" in options else ()
    command("predict", folder / "model", "--edges", edges, *nodes, "--only", only, "--out", out)
    pairs = [pq.read_table(out)[end].cast(pa.int64()).to_numpy() for end in ("source", "target")]
    ours, theirs = wanted[pairs[0], pairs[1]].sum(), 0
    unit, rare = normalize(a, axis=0), sparse.diags_array(1 / np.log(np.maximum(a.sum(1), 2))) @ a
    for part in np.array_split(sources, SOURCES // 100):
        scores = (a[part] @ unit.T @ unit if is_bipartite else a[part] @ rare).toarray()
        scores[a[part].nonzero()] = -1
        if not is_bipartite:
            scores[np.arange(len(part)), part] = -1
        best = torch.from_numpy(scores).topk(SUGGESTIONS).indices.numpy()
        theirs += wanted[np.repeat(part, SUGGESTIONS), best.ravel()].sum()
    total, rule = wanted[sources].sum(), "item cosines" if is_bipartite else "Adamic-Adar"
    return f"FMGNN {ours / total:.3f}, {rule} {theirs / total:.3f}; train {seconds:.0f} s"


def read_pairs(path: str) -> np.ndarray:
    return np.stack([*duckdb.read_csv(path, comment="#").fetchnumpy().values()])


def links(name: str, root: Path, folder: Path) -> str:
    options: list[object] = []
    if name in datasets.PUBLIC:
        data = datasets.load(name, root, "link")
        ends, columns = data.edge_index.numpy(), word_columns(words_of(name, data))
        options = ["--nodes", save(folder / "nodes.parquet", id=range(data.num_nodes), **columns)]
    else:
        ends = np.unique(read_pairs(name), return_inverse=True)[1].reshape(2, -1)
    ends = np.random.default_rng(0).permutation(np.unique(np.sort(ends, 0), axis=1), axis=1)
    test, known = np.split(ends, [ends.shape[1] // 10], 1)
    return recall(known, test, folder, *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["classes", "links", "items"])
    parser.add_argument("graphs", nargs="+")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.task == "items":
            known, test = map(read_pairs, args.graphs)
            print(recall(known, test, Path(scratch), "--bipartite"))
        for name in args.graphs if args.task == "classes" else ():
            print(f"{name}: {classes(name, args.root, args.draws, Path(scratch))}", flush=True)
        for name in args.graphs if args.task == "links" else ():
            print(f"{name}: {links(name, args.root, Path(scratch))}", flush=True)


if __name__ == "__main__":
    main()
