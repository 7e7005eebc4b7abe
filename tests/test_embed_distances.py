"""`embed` of distances on graphs of many components, and on weights of many sizes."""

import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from embed_helpers import distortion_of, embed, path_lengths, side_by_side, tree

from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.knots import cut_out_knots
from fmgnn_fast.app.embed.lengths import undirected
from fmgnn_fast.app.files.folder import Slot

EDGE = tree(2)
TRIANGLE = np.array([[0, 1, 2], [1, 2, 0]])
SPACES = ["H4", "E2", "S3", "H1", "E1", "S1", "S2,H2", "S2,S1", "H2,E1"]


def distances(edges, weights=None, nodes=None, **options):
    graph = SimpleNamespace(edge_index=torch.tensor(edges), num_nodes=nodes or edges.max() + 1)
    return embed(graph, "distances", weight=weights, **{"epochs": 6, "baseline": False} | options)


def by_the_textbook(embedding):
    """All distances, by formulas that share nothing with the package."""
    squares = 0
    for x, k in embedding.factors:
        x = x.numpy()
        factor = 1 + k * (x * x).sum(1)
        half = np.linalg.norm(x[:, None] - x, axis=2) / np.sqrt(factor[:, None] * factor)
        if root := abs(k) ** 0.5:
            sine = root * half
            half = (np.arcsinh(sine) if k < 0 else np.arcsin(sine.clip(0, 1))) / root
        squares += 4 * half**2
    return np.sqrt(squares)


def assert_apart(embedding, lengths):
    apart, joined = by_the_textbook(embedding), np.isfinite(lengths)
    assert (apart.max(1, where=joined, initial=0) < apart.min(1, where=~joined, initial=1e99)).all()


@pytest.mark.parametrize("space", SPACES)
def test_disjoint_edges_lie_apart(space):
    edges = side_by_side(*[EDGE] * 100)
    found = distances(edges, space=space)
    assert found.nearest(1).indices.flatten().tolist() == [node ^ 1 for node in range(200)]
    assert found.scores["distortion"] < 0.01
    assert found.scores["scored_pairs"] == 100


@pytest.mark.parametrize("space", [*SPACES, pytest.param("auto", marks=pytest.mark.slow)])
def test_components_of_mixed_sizes_and_isolated_nodes_lie_apart(space):
    edges = side_by_side(EDGE, tree(40), TRIANGLE, tree(25, 1), TRIANGLE, tree(13))
    edges = np.random.default_rng(0).permutation(95)[edges]
    found, lengths = distances(edges, nodes=95, space=space), path_lengths(edges, 95)
    assert_apart(found, lengths)
    assert found.scores["components"] == 15
    assert found.scores["distortion"] == pytest.approx(distortion_of(found, lengths), abs=1e-6)
    on_edges = found.distances(torch.tensor(edges)).sub(1).abs().mean().item()
    assert found.scores["edge_distortion"] == pytest.approx(on_edges, abs=1e-6)


@pytest.mark.slow
def test_the_picture_has_the_largest_component_in_the_middle(tmp_path):
    found = distances(side_by_side(EDGE, tree(13)), space="H2,S2")
    with mock.patch("matplotlib.axes.Axes.scatter") as scatter:
        found.plot(tmp_path / "discs.svg")
    for call in scatter.call_args_list:  # the node with the most edges is drawn last
        assert np.isfinite(call.args).all()
        assert np.array(call.args)[:, -1] == pytest.approx([0, 0], abs=1e-6)
    assert scatter.call_count == 2


@pytest.mark.slow
def test_a_stray_edge_costs_a_tree_little_of_its_curvature():
    alone = distances(tree(121), space="H5", epochs=60)
    found = distances(edges := side_by_side(tree(121), EDGE), space="H5", epochs=60)
    assert_apart(found, path_lengths(edges, 123))
    assert found.scores["distortion"] < 1.1 * alone.scores["distortion"]


def test_components_past_the_limit_of_exact_paths_are_all_placed():
    found = distances(side_by_side(*[EDGE] * 4097), space="H2", epochs=3)
    assert (found.scores["sampled"], found.scores["scored_pairs"]) == (False, 4097)
    assert found.scores["distortion"] < 0.01
    some = torch.arange(0, 8194, 41)
    assert torch.equal(found.nearest(1, some).indices[:, 0], some ^ 1)


@pytest.mark.slow
def test_sampled_components_keep_their_edges_and_estimate_their_distortion(monkeypatch):
    for name, value in {"ALL_PAIRS_NODES": 100, "_MOST_SOURCES": 48}.items():
        monkeypatch.setattr(f"fmgnn_fast.app.embed.lengths.{name}", value)
    edges = side_by_side(tree(500), tree(364), EDGE)
    found, lengths = distances(edges, space="H4", epochs=15), path_lengths(edges, 866)
    assert_apart(found, lengths)
    assert found.scores["sampled"]
    assert found.scores["distortion"] == pytest.approx(distortion_of(found, lengths), rel=0.25)
    monkeypatch.setattr("fmgnn_fast.app.embed.metric._OF_EDGES", 0)
    without = distances(edges, space="H4", epochs=15)
    assert found.scores["edge_distortion"] < 0.8 * without.scores["edge_distortion"]


def one_weight(value):
    return np.where(np.arange(39) == 1, value, 1.0)


WEIGHTS = {
    **{f"one of {value:g}": one_weight(value) for value in (1e-8, 1e-4, 300, 1e4, 1e8)},
    "eight decades": 10 ** np.random.default_rng(0).uniform(-4, 4, 39),
    "all tiny": np.full(39, 1e-50),
    "all huge": np.full(39, 1e50),
}


@pytest.mark.parametrize("space", ["H4", "S4", "E2,H2"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_of_any_size_give_a_sound_embedding(name, space):
    edges, weights = side_by_side(tree(40), EDGE), np.append(WEIGHTS[name], WEIGHTS[name][0])
    found = distances(edges, weights, space=space, epochs=20)
    lengths = path_lengths(edges, 42, weights)
    assert_apart(found, lengths)
    assert found.scores["distortion"] == pytest.approx(distortion_of(found, lengths), abs=1e-4)
    assert found.scores["distortion"] < 0.2


def test_knots_within_knots():
    chain = undirected(tree(6, 1), np.array([1e6, 1e3, 1, 1e3, 1e6]), 6)
    graph, (outer, inner) = cut_out_knots(chain)
    assert (outer.tolist(), inner.tolist()) == ([[1, 4, 7], [6, 6, 6]], [[2, 3], [7, 7]])
    edges = {(int(u), int(v)): w for (u, v), w in graph.todok().items() if u < v}
    assert edges == {(0, 6): 1e6, (5, 6): 1e6, (1, 7): 1e3, (4, 7): 1e3, (2, 3): 1}


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (one_weight(1e-12), r"1e-12 \(from '0' to '2'\).*Merge the ends"),
        (one_weight(1e300), r"1e\+300 \(from '0' to '2'\).*leave out the longest"),
        (np.full(39, 1e200), "another unit"),
        (np.full(39, 1e-200), "another unit"),
    ],
)
def test_weights_that_points_cannot_hold_are_refused(weights, words):
    with pytest.raises(ValueError, match=words):
        distances(tree(40), weights)


def test_a_huge_edge_with_a_way_round_it_changes_nothing():
    found = distances(TRIANGLE, [1, 2, 1e300], space="E2", epochs=20)
    assert found.distances(torch.tensor(TRIANGLE)).tolist() == pytest.approx([1, 2, 3], rel=0.01)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_graph_in_pieces_resumes(is_released, tmp_path, monkeypatch, caplog):
    """The second release's checkpoints have no `pieces`, and their points overlap."""
    graph = side_by_side(tree(40), TRIANGLE), np.append(one_weight(1e-6), [1, 1, 1])
    whole, advance, steps = distances(*graph, space="H2", epochs=1), Descent.advance, []

    def stopping_once(self):
        steps.append(self.step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return advance(self)

    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    monkeypatch.setattr(Descent, "advance", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        distances(*graph, space="H2", epochs=1, out=tmp_path)
    if is_released:
        content, tensors = (slot := Slot(tmp_path, "checkpoint")).read()
        slot.write({k: v for k, v in content.items() if k != "pieces"}, tensors)
    resumed = distances(*graph, space="H2", epochs=1, out=tmp_path, resume=True)
    assert steps[6] == (1 if is_released else 4)
    assert ("starts anew" in caplog.text) == is_released
    assert torch.equal(resumed.factors[0][0], whole.factors[0][0])
    assert json.dumps(resumed.scores) == json.dumps(whole.scores)
