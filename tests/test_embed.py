"""`embed`, from Python and by the commands: what it preserves, reports, saves and refuses."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from embed_helpers import (
    all_distances,
    ancestry,
    dag,
    distortion_of,
    embed,
    path_lengths,
    same_points,
    tree,
)
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast import ops
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.hierarchy import Hierarchy
from fmgnn_fast.app.embed.space import Space

slow = pytest.mark.slow


@pytest.mark.parametrize(("count", "links"), [(2, 9), (30, 25), (60, 90), (60, 600), (200, 400)])
def test_the_closure_is_exact(count, links):
    for seed in range(5):
        ends = dag(count, links, seed)
        closure, everyone = Closure(ends, count, str), np.arange(count)
        expected = ancestry(ends, count)[np.ix_(closure.nodes, closure.nodes)]
        assert sorted(zip(*closure.ancestors(everyone), strict=True)) == sorted(
            zip(*expected.nonzero(), strict=True)
        )
        found = closure.includes(everyone, np.tile(everyone, (count, 1)))
        assert (found == expected | np.eye(count, dtype=bool)).all()
        assert closure.sum_with_ancestors(np.sin(everyone)) == pytest.approx(
            found @ np.sin(everyone)
        )


def test_a_chain_is_embedded_without_its_closure(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.app.embed.hierarchy._MOST_SCORED_PAIRS", 100_000)
    scores = embed(tree(50_000, 1), "hierarchy", epochs=1, baseline=False).scores
    assert scores["pairs"] == math.comb(50_000, 2)
    assert scores["scored_nodes"] < 50
    assert scores["held_out"] is None


@pytest.mark.parametrize(
    ("links", "space"),
    [
        (tree(121), "auto"),
        pytest.param(tree(121), "H2", marks=slow),
        (np.hstack([tree(121), [[50, 90, 30], [7, 2, 11]]]), "H5,S2"),
    ],
    ids=["tree", "plane", "dag"],
)
def test_a_hierarchy_is_kept_and_scored_as_published(links, space):
    found = embed(links, "hierarchy", space=space, epochs=30, held_out=False)
    apart, above = all_distances(found), ancestry(links, len(found.ids))
    ranks, precisions = [], []
    for node in np.flatnonzero(above.any(1)):
        others = np.delete(apart[node], [node, *np.flatnonzero(above[node])])
        own = 1 + (others < np.sort(apart[node, above[node]])[:, None]).sum(1)
        hits = np.arange(1, len(own) + 1)
        ranks += [*own]
        precisions.append((hits / (hits + own - 1)).mean())
    scores = found.scores
    assert scores["mean_rank"] == pytest.approx(np.mean(ranks))
    assert scores["map"] == pytest.approx(np.mean(precisions))
    assert scores["map"] > max(0.8, scores["flat"]["map"])


@pytest.mark.parametrize("links", [tree(1500, 2), dag(1500, 2000, 0)], ids=["tree", "forest"])
def test_an_offset_moves_its_subtree_and_gets_its_gradient(links):
    task, space = Hierarchy(links, 1500, str, 0), Space.parse("H3,S2,E3")
    points = task.start(space, np.random.default_rng(0), torch.device("cpu"))
    x, k = points.product()
    weights = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    points.backward((x * weights).sum() + k.sum(), x, k)

    held = [group["params"][0] for group in points.groups]
    leaves = [parameter.clone().requires_grad_() for parameter in held]
    nodes, scales, loss = np.arange(1500), leaves[-1].exp(), 0
    paths = torch.tensor((nodes <= nodes[:, None]) & (nodes[:, None] < task.closure.end)).double()
    for f, (sign, dim) in enumerate(space):
        directions = torch.nn.functional.normalize(paths @ (leaves[f] * points._units[f]))
        expected = scales[f] * ops.expmap0(directions * leaves[3 + f][:, None] / 2, sign)
        torch.testing.assert_close(x[:, f, :dim], expected)
        loss += (expected * weights[:, f, :dim]).sum() + sign / scales[f] ** 2
    for parameter, gradient in zip(held, torch.autograd.grad(loss, leaves), strict=True):
        torch.testing.assert_close(parameter.grad, gradient)


def test_held_out_links_do_not_follow_from_the_others():
    for links in tree(400), np.stack(ancestry(tree(400), 400).nonzero()), dag(400, 700, 1):
        task = Hierarchy(links, 400, str, 0).with_links_held_out()
        whole, trained = ancestry(links, 400), ancestry(task._links, 400)
        assert whole[tuple(task._held_out)].all()
        whole[tuple(task._held_out)] = False
        assert (trained == whole).all()


@pytest.mark.parametrize(
    "geometry", ["hyperbolic", *(pytest.param(g, marks=slow) for g in ("spherical", "flat"))]
)
def test_auto_finds_the_geometry(geometry):
    ends, weights = tree(40), None
    if geometry != "hyperbolic":
        points = torch.randn(40, 2, generator=torch.Generator().manual_seed(0)).double()
        ends = np.stack(np.triu_indices(40, 1))
        weights = 1e6 * ops.dist(*points[ends], float(geometry == "spherical")).numpy()
    found = embed(ends, "distances", dim=2, weight=weights, epochs=20)
    scores = found.scores
    assert scores["geometry"] == geometry
    assert scores["distortion"] == pytest.approx(
        distortion_of(found, path_lengths(ends, 40, weights)), abs=1e-6
    )
    assert scores["gain_over_flat"] == 0 if geometry == "flat" else scores["gain_over_flat"] > 0.2


def test_components_and_repeated_edges(caplog):
    edges = [("a", "b"), ("b", "a"), ("a", "b"), ("b", "c"), ("x", "y"), ("z", "z")]
    found = embed(edges, "distances", space="E2", weight=[5, 2, 9, 1, 4, 1], epochs=30)
    assert found.ids == [*"abcxyz"]
    apart = found.distances(torch.tensor([[0, 0, 3], [1, 2, 4]]))
    assert apart.tolist() == pytest.approx([2, 3, 4], rel=0.02)
    assert "3 components" in caplog.text
    assert "from a node to itself, as from 'z'" in caplog.text


@slow
def test_a_large_graph_is_scored_from_sources_that_were_not_trained_on(monkeypatch):
    for name, value in {"ALL_PAIRS_NODES": 100, "_MOST_SOURCES": 80}.items():
        monkeypatch.setattr(f"fmgnn_fast.app.embed.lengths.{name}", value)
    found = embed(tree(364), "distances", space="H5", epochs=30, baseline=False)
    assert (found.scores["sampled"], found.scores["scored_pairs"]) == (True, 10 * 363)
    lengths = path_lengths(tree(364), 364)
    assert distortion_of(found, lengths) < 0.08
    lengths[np.random.default_rng(0).permutation(364)[np.r_[:70, 80:364]]] = np.inf
    assert found.scores["distortion"] == pytest.approx(distortion_of(found, lengths))


@pytest.mark.parametrize("preserve", ["hierarchy", "distances"])
@pytest.mark.parametrize("dim", [1, pytest.param(10, marks=slow)])
def test_one_edge(preserve, dim):
    found = embed([("a", "b")], preserve, dim=dim, epochs=3)
    assert sum(x.shape[1] for x, _ in found.factors) == dim
    assert found.nearest(5).indices.tolist() == [[1], [0]]


@pytest.mark.parametrize("preserve", ["hierarchy", "distances"])
def test_a_seed_repeats_on_any_number_of_threads(preserve):
    options = {"space": "H3,S2", "epochs": 1, "baseline": False, "held_out": False}
    threads, runs = torch.get_num_threads(), []
    try:
        for count, seed in (1, 0), (3, 0), (3, 1):
            torch.set_num_threads(count)
            runs.append(embed(tree(900), preserve, seed=seed, **options))
    finally:
        torch.set_num_threads(threads)
    assert same_points(*runs[:2])
    assert runs[0].scores == runs[1].scores
    assert not same_points(*runs[1:])


@pytest.mark.parametrize(
    ("preserve", "steps"),
    [("hierarchy", 5), ("hierarchy", 17), pytest.param("distances", 35, marks=slow)],
)
def test_an_interrupted_run_resumes_to_the_same_bits(preserve, steps, tmp_path, monkeypatch):
    options = {"edges": tree(121), "preserve": preserve, "epochs": 2, "dim": 4}
    whole, advance, left = embed(**options), Descent.advance, iter(range(steps))

    def until_interrupted(self):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return advance(self)

    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    monkeypatch.setattr(Descent, "advance", until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        embed(**options, out=tmp_path)
    with pytest.raises(ValueError, match="unfinished run"):
        fmgnn_fast.load(tmp_path)
    with pytest.raises(ValueError, match="began with other seed"):
        embed(**options, seed=1, out=tmp_path, resume=True)
    calls = []
    monkeypatch.setattr(Descent, "advance", lambda self: calls.append(self.step) or advance(self))
    resumed = embed(**options, out=tmp_path, resume=True)
    assert calls[1] > 0  # the first call only prepares the optimiser
    calls.clear()
    for found in resumed, fmgnn_fast.load(tmp_path), embed(**options, out=tmp_path, resume=True):
        assert same_points(found, whole)
        assert found.scores == whole.scores
    assert not calls
    assert not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"edges": ["dx", "ab"]}, "pairs of ids"),
        ({"edges": [*map(tuple, ["xa", "ab", "bc", "ca", "cr"])]}, "a -> b -> c -> a$"),
        ({"edges": np.stack([np.arange(99), np.arange(1, 100) % 99])}, r"11 -> \(87 more\) -> 0$"),
        ({"edges": [("a", "a")]}, "no edge between two different nodes"),
        ({"preserve": "order"}, "hierarchy or distances"),
        ({"space": "H5;S5"}, "such as H10 or H5,S5"),
        ({"space": "H0"}, "such as H10 or H5,S5"),
        ({"space": "H5", "dim": 10}, "has 5 dimensions"),
        ({"space": "H2000"}, "limit of 32 factors and 1,024 dimensions"),
        ({"dim": 0}, "dim must be a whole number from 1"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"resume": True}, "resume needs out"),
        ({"weight": [1, 1]}, "a hierarchy has no weights"),
        ({"preserve": "distances", "weight": [1, 0]}, "from '2' to '0' is 0"),
        ({"preserve": "distances", "weight": [1]}, r"weight must have shape \[2\]"),
    ],
)
def test_bad_input_is_named(wrong, words):
    with pytest.raises(ValueError, match=words):
        embed(**{"edges": tree(3), "preserve": "hierarchy"} | wrong)


def run(words, status=0):
    result = CliRunner().invoke(app, words.split())
    assert result.exit_code == status, result.stderr or result.exception
    return result.stderr if status else result.stdout


def read(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_from_a_file_to_coordinates_neighbours_and_a_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"n {parent},n {child}\n" for child, parent in tree(121).T)
    (tmp_path / "edges.csv").write_text(f"parent,child\n{rows}")
    command = (
        "embed --edges edges.csv --preserve hierarchy --dim 3 --epochs 20 --device cpu --out e"
    )
    report = json.loads(run(f"{command} --json"))
    assert (report["space"], report["roots"], report["held_out"]["links"]) == ("H3", 1, 8)
    text = run(f"{command} --resume")
    for words in f"{report['map']:.4f}", "flat baseline", "held out", "about 50 dimensions":
        assert words in text

    found = fmgnn_fast.load("e")
    ((points, k),), apart = found.factors, all_distances(found) + np.diag([np.inf] * 121)
    assert (points.dtype, k) == (torch.float64, -1)
    run("predict e --embeddings e.txt --out near.csv --top 2 --plot disc.png")
    head, *lines = (tmp_path / "e.txt").read_text().splitlines()
    assert head == "121 3"
    assert [line.split()[0] for line in lines] == [name.replace(" ", "_") for name in found.ids]
    assert [[*map(float, line.split()[1:])] for line in lines] == points.tolist()
    header, *near = read("near.csv")
    assert header == ["source", "target", "distance"]
    assert [row[1] for row in near] == [found.ids[j] for j in apart.argsort()[:, :2].flat]
    assert (tmp_path / "disc.png").read_bytes().startswith(b"\x89PNG")
    run("predict e --embeddings e.csv --out again.csv --pairs near.csv")
    assert [[*map(float, row[1:])] for row in read("e.csv")[1:]] == points.tolist()
    again = [float(row[2]) for row in read("again.csv")[1:]]
    assert again == pytest.approx([float(row[2]) for row in near])


@slow
def test_the_command_on_weighted_edges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roads.csv").write_text("from,to,km\na,b,3\nb,c,4\nc,a,5\n")
    command = "embed --edges roads.csv --device cpu --preserve"
    assert "distortion" in run(
        f"{command} distances --weight km --space H2,S1,E3 --epochs 20 --out e"
    )
    apart = fmgnn_fast.load("e").distances(torch.tensor([[0, 1, 2], [1, 2, 0]]))
    assert apart.tolist() == pytest.approx([3, 4, 5], rel=0.02)
    run("predict e --plot all.svg")
    assert "a -> b -> c -> a" in run(f"{command} hierarchy", 1)
    assert "--resume needs --out" in run(f"{command} distances --resume", 1)
