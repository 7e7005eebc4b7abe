"""Small graphs, and what is true of them, for the tests of `embed`."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph

import fmgnn_fast
from fmgnn_fast import ops


def tree(count, children=3):
    below = np.arange(1, count)
    return np.stack([below, (below - 1) // children])


def dag(count, links, seed):
    """With several roots, repeated links, and numbers in no order."""
    random = np.random.default_rng(seed)
    ends = np.sort(random.integers(count, size=(2, links)), 0)[::-1]
    return random.permutation(count)[ends[:, ends[0] != ends[1]]]


def side_by_side(*graphs):
    firsts = np.cumsum([0, *(edges.max() + 1 for edges in graphs[:-1])])
    return np.hstack([edges + first for edges, first in zip(graphs, firsts, strict=True)])


def path_lengths(ends, count, weights=None, directed=False):
    weights = np.ones(ends.shape[1]) if weights is None else weights
    graph = sparse.csr_array((weights, tuple(ends.astype(np.int32))), shape=(count, count))
    return csgraph.shortest_path(graph, directed=directed)


def ancestry(links, count):
    lengths = path_lengths(links, count, directed=True)
    return np.isfinite(lengths) & (lengths > 0)


def all_distances(embedding):
    return sum(ops.dist(x[:, None], x, k) ** 2 for x, k in embedding.factors).sqrt().numpy()


def embed(edges, preserve, **options):
    return fmgnn_fast.embed(edges, preserve, device="cpu", **options)


def same_points(first, second):
    pairs = zip(first.factors, second.factors, strict=True)
    return all(torch.equal(x, y) and k == other for (x, k), (y, other) in pairs)


def distortion_of(embedding, lengths):
    counts = np.isfinite(lengths) & (lengths > 0)
    return np.abs(all_distances(embedding)[counts] / lengths[counts] - 1).mean()
