"""`fit`'s defaults on whole graphs, beside one flat manifold and two rivals, in the same folds.

    python bench/whole_graphs.py NCI1 --folds 10 --contenders fmgnn flat wl
    python bench/whole_graphs.py ESOL --folds 5

ROOT/NAME/raw holds a data set in the TU format. Its nodes' labels reach `fit` as the whole numbers
that they are, and the rivals as one-hot features. No contender validates: each trains for a fixed
number of epochs, and each graph is tested once.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import OneHotEncoder, normalize
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, MLP, global_add_pool

import fmgnn_fast
from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.whole_graphs import as_graphs
from fmgnn_fast.app.train.graph_defaults import graph_recipe

GIN_WIDTH, GIN_LAYERS, GIN_RATE = 64, 4, 0.005
WL_ROUNDS = 3


def load(name: str, root: Path) -> list[Data]:
    def table(part: str, dtype: type = int) -> torch.Tensor:
        path = root / name / "raw" / f"{name}_{part}.txt"
        return torch.from_numpy(np.loadtxt(path, dtype, delimiter=",", ndmin=2))

    has_classes = (root / name / "raw" / f"{name}_graph_labels.txt").exists()
    if has_classes:
        y = table("graph_labels")[:, 0].unique(return_inverse=True)[1]
    else:
        y = table("graph_attributes", float)[:, 0].float()
    ends, graph_of = table("A").T - 1, table("graph_indicator")[:, 0] - 1
    sizes, ends = graph_of.bincount(), ends[:, graph_of[ends[0]].argsort(stable=True)]
    edges = ends.split(graph_of[ends[0]].bincount(minlength=len(y)).tolist(), 1)
    parts = table("node_labels").split(sizes.tolist()), edges, sizes.cumsum(0) - sizes, y
    return [Data(x, own - first, y=label) for x, own, first, label in zip(*parts, strict=True)]


def gin(graphs: list[Data], train: np.ndarray, test: np.ndarray, epochs: int, size: int):
    """PyG's GIN with batch norm, sums over all its layers, a head of two, and a cosine rate."""
    y = torch.stack([graph.y for graph in graphs])
    is_number = y.is_floating_point()
    center, spread = (y[train].mean(), y[train].std()) if is_number else (0, 1)
    body = GIN(graphs[0].num_features, GIN_WIDTH, GIN_LAYERS, GIN_WIDTH, norm="batch", jk="cat")
    head = MLP([GIN_WIDTH, GIN_WIDTH, 1 if is_number else int(y.max()) + 1], norm=None)
    modules = torch.nn.ModuleList([body, head])

    def outputs(rows: np.ndarray) -> torch.Tensor:
        batch = Batch.from_data_list([graphs[row] for row in rows])
        return head(global_add_pool(body(batch.x, batch.edge_index), batch.batch))

    batches, random = math.ceil(len(train) / size), np.random.default_rng(0)
    optimizer = torch.optim.Adam(modules.parameters(), GIN_RATE, fused=True)
    rate = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for _ in range(epochs):
        for rows in np.array_split(random.permutation(train), batches):
            if is_number:
                loss = F.l1_loss(outputs(rows)[:, 0], (y[rows] - center) / spread)
            else:
                loss = F.cross_entropy(outputs(rows), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rate.step()
    modules.eval()
    out = outputs(test).detach()
    return (out[:, 0] * spread + center if is_number else out.argmax(1)).numpy()


def one_hot(graphs: list[Data]) -> list[Data]:
    codes = torch.cat([graph.x for graph in graphs])
    x = torch.from_numpy(OneHotEncoder().fit_transform(codes).toarray()).float()
    rows = x.split([graph.num_nodes for graph in graphs])
    return [Data(own, g.edge_index, y=g.y) for own, g in zip(rows, graphs, strict=True)]


def subtree_counts(graphs: list[Data]) -> sparse.csr_array:
    """Counts the colours that each round of Weisfeiler-Lehman refinement gives a graph's nodes."""
    joined, random, blocks = Batch.from_data_list(graphs), np.random.default_rng(0), []
    (sources, targets), graph_of = joined.edge_index.numpy(), joined.batch.numpy()
    colors = np.unique(joined.x.numpy(), axis=0, return_inverse=True)[1].ravel()
    for _ in range(WL_ROUNDS + 1):
        blocks.append(sparse.csr_array((np.ones(len(colors)), (graph_of, colors))))
        own, of_neighbors = random.integers(2**63, size=(2, colors.max() + 1), dtype=np.uint64)
        hashes = own[colors]
        np.add.at(hashes, targets, of_neighbors[colors[sources]])
        colors = np.unique(hashes, return_inverse=True)[1]
    return sparse.hstack(blocks, "csr")


def wl(counts: sparse.csr_array, y: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "f":
        return Ridge(10.0).fit(counts[train], y[train]).predict(counts[test])
    x = normalize(counts.sqrt())
    return LogisticRegression(C=30.0, max_iter=500).fit(x[train], y[train]).predict(x[test])


def rival_score(name: str, graphs: list[Data], folds: int) -> float:
    data, y = as_graphs(graphs, False, with_labels=True), np.stack([graph.y for graph in graphs])
    (ours,), guesses = graph_recipe(data, {}), np.empty_like(y)
    inputs = one_hot(graphs) if name == "gin" else subtree_counts(graphs)
    torch.manual_seed(0)
    for fold in range(folds):
        train, _, test = (rows.numpy() for rows in splits.split_fold(data, 0, folds, fold))
        if name == "gin":  # it takes as many steps as `fit` does
            guesses[test] = gin(inputs, train, test, ours.epochs, ours.batch_size)
        else:
            guesses[test] = wl(inputs, y, train, test)
    return float(np.abs(guesses - y).mean() if y.dtype.kind == "f" else np.mean(guesses == y))


def main() -> None:
    contenders = ["fmgnn", "flat", "gin", "wl"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--folds", type=int, default=10)
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    args = parser.parse_args()
    graphs = load(args.name, args.root)
    for name in args.contenders:
        start = time.process_time()
        if name in ("gin", "wl"):
            found = f"{rival_score(name, graphs, args.folds):.4f}"
        else:
            flat = {"curvatures": [0.0]} if name == "flat" else {}
            model = fmgnn_fast.fit(graphs, folds=args.folds, **flat)
            low, high = model.report["test_interval"]
            others = ", ".join(f"{k} {score:.4f}" for k, score in model.report["baselines"].items())
            found = f"{model.scores['test']:.4f} ({low:.4f} to {high:.4f}; {others})"
        print(f"{args.name}, {name}: {found}, {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
