"""What the edges alone say of whole graphs: features for their nodes, and a hash for each."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from scipy import sparse

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.topology import Topology, hashed
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.matrices import to_matrix, to_tensor

_MOST_DEGREE, _ROUNDS = 6, 4
STRUCTURE_COLUMNS = _MOST_DEGREE + 5  # saved models depend on these columns and their order


def with_structure(data: Dataset) -> Dataset:
    """The same graphs, with `structure` after their own features."""
    if "structure" not in data.cache:
        x, added = data.x, structure(data.topology)
        if x is None:
            x = torch.from_numpy(added)
        elif x.is_sparse_csr:
            x = to_tensor(sparse.hstack([to_matrix(x), sparse.csr_array(added)]))
        else:
            rows = spill.rows_per_slice(x.shape[1])
            pairs = zip(x.split(rows), torch.from_numpy(added).split(rows), strict=True)
            dtype = torch.float32 if x.dtype == torch.float32 else torch.float64
            x = spill.collect(torch.cat([own.to(dtype), new], 1).numpy() for own, new in pairs)
        origin = None if data.x_origin is None else F.pad(data.x_origin, (0, STRUCTURE_COLUMNS))
        data.cache["structure"] = {"x": x, "x_origin": origin, "cache": {}}
    return replace(data, **data.cache["structure"])


def fingerprints(data: Dataset) -> pa.LargeStringArray:
    """Returns a hash of each graph's features and edges, in whatever order its nodes are.

    As in the test of Weisfeiler and Lehman, each round mixes a node's hash with its neighbours'.
    """
    assert data.graph_offsets is not None
    matrix, origin = data.topology.matrix, 0 if data.x_origin is None else data.x_origin
    factors = hashed(np.arange(data.num_features or 0), 1)
    parts = [_bits((x.double() + origin).float().numpy()) @ factors for x in data.feature_slices()]
    hashes = np.concatenate(parts) if parts else np.zeros(data.num_nodes, np.int64)
    edges = sparse.csr_array(
        (_bits(matrix.data) * 2 + 1, matrix.indices, matrix.indptr), matrix.shape
    )
    for salt in range(_ROUNDS):
        hashes = hashed(hashes + edges @ hashed(hashes, salt), salt)
    return pa.array(np.add.reduceat(hashes, data.graph_offsets[:-1])).cast(pa.large_string())


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.int32).astype(np.int64)


def structure(topology: Topology) -> np.ndarray:
    """Returns a row for each node, which does not depend on how the nodes are numbered.

    It holds a one-hot degree, capped; the degree's logarithm; that of the edges out over the edges
    in; and the node's triangles, as a logarithm and as a share of its pairs of neighbours. No sum
    over neighbours can count triangles, so the layers could not learn those.
    """
    linked = topology.either_way().matrix.astype(bool)
    degrees, triangles = np.diff(linked.indptr).astype(float), _triangles(linked)
    outgoing = np.bincount(topology.matrix.indices, minlength=topology.num_nodes)
    columns = [
        *(degrees.clip(max=_MOST_DEGREE) == degree for degree in range(_MOST_DEGREE + 1)),
        np.log1p(degrees),
        np.log1p(outgoing) - np.log1p(topology.degrees),
        np.log1p(triangles),
        2 * triangles / np.maximum(degrees * (degrees - 1), 1),
    ]
    return np.stack(columns, 1, dtype=np.float32)


def _triangles(linked: sparse.csr_array) -> np.ndarray:
    """Counts the triangles at each node, in E^1.5 steps at most, however large the hubs are.

    Each edge is turned toward its end of higher degree, so that few lead out of any node. A
    triangle is then a → b → c with a → c.
    """
    nodes, entries = linked.shape[0], linked.tocoo()
    ranks = np.argsort(np.argsort(np.diff(linked.indptr), kind="stable"))
    is_up = ranks[entries.row] < ranks[entries.col]
    ends = entries.row[is_up], entries.col[is_up]
    up = sparse.csr_array((np.ones(is_up.sum()), ends), (nodes, nodes))
    down, fans, counts = up.T.tocsr(), np.diff(up.indptr), np.zeros(nodes)
    for part in spill.split_by_work(np.arange(nodes), up @ fans + down @ fans):
        from_a = (up[part] @ up).multiply(up[part])  # at (a, c)
        from_b = (down[part] @ up).multiply(up[part])  # at (b, c)
        counts[part] += from_a.sum(1) + from_b.sum(1)
        np.add.at(counts, from_a.indices, from_a.data)
    return counts
