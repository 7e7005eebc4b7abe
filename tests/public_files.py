"""Small files in the formats of the public data sets."""

import pickle
from collections import defaultdict

import numpy as np
import scipy.sparse

from fmgnn_fast.app.data.generated import generate

NODES = 200


def write_disease(root, kind):
    """A tree in which node n hangs from node (n - 1) // 3. Returns its features and labels."""
    raw, stem = root / f"Disease{kind}" / "raw", f"disease_{kind.lower()}"
    raw.mkdir(parents=True)
    x = np.random.RandomState(0).randn(NODES, 3 if kind == "NC" else 5)
    y = (x[:, 0] > 0).astype(float)
    edges = "".join(f"{(node - 1) // 3},{node}\n" for node in range(1, NODES))
    (raw / f"{stem}.edges.csv").write_text(edges)
    scipy.sparse.save_npz(raw / f"{stem}.feats.npz", scipy.sparse.csr_matrix(x))
    np.save(raw / f"{stem}.labels.npy", y)
    return x, y


def write_cora(root):
    """A path of 520 nodes: 10 for training, 500 for validation and 10 for the test."""
    raw = root / "Cora" / "raw"
    raw.mkdir(parents=True)
    x, y = np.random.RandomState(0).rand(520, 4), np.eye(2)[np.arange(520) % 2]
    graph = defaultdict(list, {n: [m for m in (n - 1, n + 1) if 0 <= m < 520] for n in range(520)})
    (raw / "ind.cora.graph").write_bytes(pickle.dumps(graph))
    for prefix, rows in {"": slice(10), "all": slice(510), "t": slice(510, 520)}.items():
        (raw / f"ind.cora.{prefix}x").write_bytes(pickle.dumps(scipy.sparse.csr_matrix(x[rows])))
        (raw / f"ind.cora.{prefix}y").write_bytes(pickle.dumps(y[rows]))
    np.savetxt(raw / "ind.cora.test.index", range(510, 520), "%d")
    return x


def write_photo(root):
    """Counts of words, and links that are listed one way, with a loop among them."""
    data = generate(NODES, 4 * NODES, features=12, classes=2, words=3)
    ends = np.hstack([data.edge_index[:, : 2 * NODES], [[7], [7]]])
    matrices = {
        "attr": scipy.sparse.csr_array(np.ceil(5 * data.x.to_dense().numpy()) * np.arange(1, 13)),
        "adj": scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (NODES, NODES)),
    }
    arrays = {
        f"{name}_{part}": getattr(matrix, part)
        for name, matrix in matrices.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    path = root / "Photo" / "raw" / "amazon_electronics_photo.npz"
    path.parent.mkdir(parents=True)
    np.savez(path, labels=data.y.numpy(), **arrays)
    return path
