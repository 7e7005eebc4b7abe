"""`Index` against the exact search, and against faiss on the reduction to inner products.

Each row names its recall at 10, for queries that the index has not seen.
"""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness.comparison import Comparison, Contender, faster

import fmgnn_fast
from fmgnn_fast import ops

K, NEIGHBORS, QUERIES = -1.0, 10, 1000
EXACT = "`ops.knn`"
CLUSTER_SIZE, CLUSTER_SPREAD = 1000, 0.2  # the spread is relative to the norm of a centre
TREE_WIDTH, TREE_STEP = 10, 2.2
MOST_FOR_FAISS = 100_000  # its graph takes minutes to build beyond this


def tree(count):
    """A tree with hubs, in float64. Each node lies one step from its parent, in any direction.

    Half of the nodes choose an earlier node as their parent, and half that node's parent. Of a
    million, two fifths lie within 1e-5 of the boundary.
    """
    random = np.random.default_rng(0)
    parents = (random.random(count) * np.arange(count)).astype(int).tolist()
    for node in np.flatnonzero(random.random(count) < 0.5).tolist():
        parents[node] = parents[parents[node]]
    parents, is_placed = torch.tensor(parents), torch.arange(count) == 0
    x = np.tanh(TREE_STEP / 2) * F.normalize(torch.tensor(random.normal(size=(count, TREE_WIDTH))))
    x[0] = 0
    while len(level := (is_placed[parents] & ~is_placed).nonzero()[:, 0]):
        # `ops.mobius_add` would stop at 1e-5 from the boundary, and pile the points up there.
        a, b = x[parents[level]], x[level]
        ab, aa, bb = ((u * v).sum(1, keepdim=True) for u, v in ((a, b), (a, a), (b, b)))
        x[level] = ((1 + 2 * ab + bb) * a + (1 - aa) * b) / (1 + 2 * ab + aa * bb)
        is_placed[level] = True
    # The deepest few are past what float64 can tell from the boundary.
    return ops.project(x, K).where(x.square().sum(1, keepdim=True) > 1 - 1e-14, x)


def clusters(count, width):
    """Gaussian clusters in float32, around centres of norm about 1/2."""
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(max(2, count // CLUSTER_SIZE), width, generator=generator)
    members = torch.randint(len(centers), (count,), generator=generator)
    noise = torch.randn(count, width, generator=generator).mul_(CLUSTER_SPREAD)
    return noise.add_(centers[members]).div_(2 * width**0.5)


CASES = {
    "tree": tree,
    "clusters-d32": partial(clusters, width=32),
    "clusters-d512": partial(clusters, width=512),
}


def held_out(points, queries=QUERIES):
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(1))
    return points[order[:queries]], points[order[queries:]]


def our_searches(index, x):
    """The index at its own effort, and then at half and at four times that."""

    def search(effort):
        index.effort = effort
        return index.search(x, NEIGHBORS).indices

    efforts = index.effort, max(1, index.effort // 2), 4 * index.effort
    return {f"Index, {index.method} at effort {one}": partial(search, one) for one in efforts}


def faiss_indexes(y):
    """The nearest y has the largest `(2x, -‖x‖², -1) · (y, 1, ‖y‖²)/(1 - ‖y‖²)`."""
    faiss = pytest.importorskip("faiss")
    yy = y.double().square().sum(1, keepdim=True)
    points = (torch.cat([y, torch.ones_like(yy), yy], 1) / (1 - yy)).float().numpy()
    for kind in "HNSW32", f"IVF{int(len(y) ** 0.5)},Flat":
        index = faiss.index_factory(points.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
        index.train(points)
        index.add(points)
        yield index


def faiss_searches(graph, lists, x):
    xx = x.double().square().sum(1, keepdim=True)
    queries = torch.cat([2 * x, -xx, -torch.ones_like(xx)], 1).float().numpy()

    def search(index, effort):
        graph.hnsw.efSearch = lists.nprobe = effort
        return torch.from_numpy(index.search(queries, NEIGHBORS)[1])

    by_graph = {f"faiss HNSW, beam {n}": partial(search, graph, n) for n in (16, 128, 1024)}
    return by_graph | {f"faiss IVF, {n} lists": partial(search, lists, n) for n in (1, 4, 16, 64)}


def recall(found, expected):
    return (found[:, :, None] == expected[:, None]).any(1).double().mean().item()


def compare_searches(compare, plan, about, points):
    pytest.importorskip("usearch")
    x, y = held_out(points, 20 if plan.tiny else QUERIES)
    exact = partial(ops.knn, x, y, NEIGHBORS, K)
    expected, searches = exact().indices, our_searches(fmgnn_fast.Index(y, K), x)
    kinds = ["ours", *["floor"] * (len(searches) - 1)]
    if len(y) <= MOST_FOR_FAISS:
        searches |= faiss_searches(*faiss_indexes(y), x)
    elif about == "tree":
        coarse = our_searches(fmgnn_fast.Index(y, K, recall=0.96), x)
        searches |= {f"{name}, built for 0.96": search for name, search in coarse.items()}
        kinds += ["ours", "floor", "floor"]
    kinds += ["eager"] * (len(searches) - len(kinds))
    recalls = [recall(search(), expected) for search in searches.values()]
    assert recalls[0] >= 0.95
    contenders = [
        Contender(f"{name}: recall {found:.3f}", kind, lambda search=search: search, same=False)
        for (name, search), kind, found in zip(searches.items(), kinds, recalls, strict=True)
    ]
    contenders.append(Contender(EXACT, "floor", lambda: exact, same=False))
    about = f"{NEIGHBORS} of {len(y):,} for {len(x):,}, on {about}"
    targets = [faster(10, EXACT)] if len(y) >= 10**6 else []
    compare(Comparison(about, lambda: None, contenders, [x, y], targets))


@pytest.mark.long
@pytest.mark.parametrize("count", [100_000, 1_000_000])
@pytest.mark.parametrize("case", CASES)
def test_index(compare, plan, case, count):
    compare_searches(compare, plan, case, CASES[case](2000 if plan.tiny else count + QUERIES))


@pytest.mark.long
def test_index_of_nouns(compare, plan):
    if not (plan.root and (file := plan.root / "WordNet/nouns_direct.tsv").exists()):
        pytest.skip("--root has no WordNet/nouns_direct.tsv")
    links = np.loadtxt(file, str, comments=None, max_rows=500 if plan.tiny else None).tolist()
    options = {"space": "H10", "baseline": False, "held_out": False, "device": "cpu"}
    embedding = fmgnn_fast.embed(list(map(tuple, links)), "hierarchy", **options)
    compare_searches(compare, plan, "WordNet's nouns in H10", embedding.factors[0][0])
