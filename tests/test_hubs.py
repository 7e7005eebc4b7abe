"""A node that is linked to much of the graph neither slows the work on links nor falsifies it."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import sparse
from torch_geometric.data import Data
from training_helpers import small_fit

from fmgnn_fast.app.data import paths as paths_module
from fmgnn_fast.app.data.dataset import as_dataset, with_users
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.data.paths import Paths
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train import baselines, report, reranker
from fmgnn_fast.app.train.defaults import recipe_for
from fmgnn_fast.app.train.new_links import best_new

# The hubs, and whether the first half of the nodes are users.
KINDS = {
    "one hub": ([7], False),
    "three hubs": ([7, 8, -1], False),
    "an item that all have": ([-1], True),
    "a user who has all": ([7], True),
    "both": ([7, -1], True),
}


def graph(nodes, hubs, is_bipartite):
    """A random graph of mean degree 6, whose hubs are linked to all that they can be."""
    ends, half = np.random.default_rng(0).integers(nodes, size=(2, 3 * nodes)), nodes // 2
    parts = [ends % half + [[0], [half]] if is_bipartite else ends]
    for hub in np.array(hubs, int) % nodes:
        others = np.arange(half) + half * (hub < half) if is_bipartite else np.arange(nodes)
        parts.append(np.stack([np.full_like(others, hub), others]))
    return Data(edge_index=torch.from_numpy(np.hstack(parts)), num_nodes=nodes)


def dataset(nodes, hubs, is_bipartite):
    data = as_dataset(graph(nodes, hubs, is_bipartite), False)
    return with_users(data, nodes // 2) if is_bipartite else data


@pytest.mark.parametrize("kind", KINDS)
def test_the_hubs_are_found(kind):
    is_open = Paths.around_hubs(dataset(2000, *KINDS[kind])).is_open
    assert np.flatnonzero(~is_open).tolist() == [hub % 2000 for hub in KINDS[kind][0]]


def test_a_heavy_tail_and_a_small_side_have_no_hubs():
    assert Paths.around_hubs(as_dataset(generate(3000, 30_000), False)).is_open.all()
    users = torch.arange(3000)
    data = as_dataset(
        Data(edge_index=torch.stack([users, 3000 + users % 5]), num_nodes=3005), False
    )
    assert Paths.around_hubs(with_users(data, 3000)).is_open.all()


def test_a_hub_does_not_switch_the_reranker_off():
    assert recipe_for(dataset(80_000, [7], False), "link", {})[-1].rerank


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bars_hubs", [False, True])
def test_the_sums_are_products_of_the_adjacency_matrix(kind, bars_hubs, monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 5000)
    data, random, barred = dataset(80, *KINDS[kind]), np.random.default_rng(0), np.zeros(80, bool)
    barred[KINDS[kind][0]] = bars_hubs
    paths, a = Paths(data.topology, barred), data.topology.matrix.toarray().astype(float)
    weights, everyone = 0.5 + random.random((2, 2, 80), "f"), np.arange(80)
    pairs = random.permutation(np.indices(a.shape).reshape(2, -1), 1)
    two = [a * (first * ~barred) @ a for first, _ in weights]
    three = [each * (second * ~barred) @ a for each, (_, second) in zip(two, weights, strict=True)]
    for inner, expected in (1, np.array(two)), (2, np.array(three)):
        found = paths.between(pairs, weights[:, :inner])
        np.testing.assert_allclose(found.T, expected[:, *pairs], rtol=1e-5)
        found = paths.starting_at(everyone, weights[0, :inner]).toarray()
        np.testing.assert_allclose(found, expected[0], rtol=1e-5)
        np.testing.assert_allclose(paths.to_all(everyone, weights[0, :inner]), found, rtol=1e-5)
    weight = weights[0, 0]
    both = next(paths.of_two_and_three_steps([everyone], weight[None]))[0].toarray()
    np.testing.assert_allclose(both, two[0] + 1j * (two[0] * (weight * ~barred) @ a), rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sparse_cost", [0, 16], ids=["sparse", "dense"])
def test_the_baselines_suggestions_count_the_paths_through_hubs(kind, sparse_cost, monkeypatch):
    monkeypatch.setattr(report, "_SPARSE_COST", sparse_cost)
    data, sources = dataset(200, *KINDS[kind]), np.arange(20, 60)
    a, paths = data.topology.matrix.toarray().astype(float), Paths(data.topology)
    unit = a / np.sqrt(np.maximum(a.sum(0), 1))
    scores = a @ unit.T @ unit if data.users else a / np.log(np.maximum(a.sum(0), 2)) @ a
    expected = -np.sort(-scores * (1 - a - np.eye(200)))[sources, :10]
    rule = baselines.PathRule.for_graph(paths, bool(data.users))
    found = [
        candidates[-1][best_new(data, *candidates, 10)]
        for candidates in report._candidates(paths, rule, sources)
    ]
    np.testing.assert_allclose(np.concatenate(found), expected[expected > 0], rtol=1e-5)


@pytest.mark.parametrize("kind", ["three hubs", "both"])
def test_suggestions_are_the_best_scored_pairs(kind):
    data, users = graph(1000, *KINDS[kind]), 500 if KINDS[kind][1] else None
    data.edge_index = data.edge_index[:, torch.arange(data.num_edges) % 10 > 0]
    model, sources = small_fit(data, "link", users=users), torch.tensor([3, 7, 400])
    assert not model._reranker.evidence(model._dataset(data)).paths.is_open[7]
    pairs = torch.cartesian_prod(sources, torch.arange(users or 0, 1000)).T
    is_old = as_dataset(data, False).topology.are_linked(pairs.numpy()) | np.equal(*pairs.numpy())
    scores = model.score(data, pairs).masked_fill(torch.from_numpy(is_old), -1).view(3, -1)
    found = model.new_links(data, 5, sources).scores
    torch.testing.assert_close(found, scores.topk(5).values.flatten())


@pytest.fixture
def work(monkeypatch):
    """Counts the entries of sparse products, the searches, and the pairs that are reranked."""
    counts = Counter()

    def count(owner, name, size):
        original = getattr(owner, name)

        def counting(*args):
            result = original(*args)
            counts[name] += size(result)
            return result

        monkeypatch.setattr(owner, name, counting)

    count(sparse.csr_array, "__matmul__", lambda found: found.nnz if sparse.issparse(found) else 0)
    count(paths_module, "_find", lambda found: found[0].size)
    count(reranker.Reranker, "forward", len)
    monkeypatch.setattr(reranker, "_MOST_STEPS", 1)
    return counts


@pytest.mark.parametrize(
    "kind",
    [kind if kind == "both" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS],
)
def test_hubs_at_most_double_the_work_of_training_and_of_suggesting(kind, work):
    hubs, is_bipartite = KINDS[kind]
    totals = []
    for data in graph(2000, [], is_bipartite), graph(2000, hubs, is_bipartite):
        model = small_fit(data, "link", users=1000 if is_bipartite else None)
        totals.append(work.total())
        work.clear()
        model.new_links(data, 10)
        totals.append(work.total())
        work.clear()
    assert (np.divide(totals[2:], totals[:2]) < 2).all()


def test_the_reranker_recovers_from_boosts_that_have_vanished():
    """In a random graph with a hub, its first steps led there for one seed in five."""

    class Sunken(reranker.Reranker):
        def __init__(self):
            super().__init__()
            self.out.bias.data.fill_(-40)

    random, is_link = torch.Generator().manual_seed(0), torch.arange(1000) < 200
    evidence = torch.rand(1000, 10, generator=random) + is_link[:, None]
    logits = torch.randn(1000, generator=random)
    found = Sunken.fitted(logits, evidence, is_link, torch.ones(1000), 0)(logits, evidence)
    assert found[is_link].min() > found[~is_link].max()
