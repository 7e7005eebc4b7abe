"""`embed` with a `start`: what stays, where the new nodes go, what is reported and refused."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from embed_helpers import all_distances, ancestry, embed, path_lengths, same_points, tree
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from training_helpers import Killed, kill_at
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.embed.descent import Descent

QUICK = {"baseline": False, "held_out": False}


def named(ends):
    return [(f"n{first}", f"n{second}") for first, second in ends.T]


def numbered(pairs, embedding):
    return np.array([[embedding.ids.index(name) for name in pair] for pair in pairs]).T


def keeps(old, grown):
    """Whether the space, and the point of each node that both have, are the same."""
    ids = [name for name in old.ids if name in grown.ids]
    rows, others = ([one.ids.index(name) for name in ids] for one in (old, grown))
    pairs = zip(old.factors, grown.factors, strict=True)
    return all(torch.equal(x[rows], y[others]) and k == own for (x, k), (y, own) in pairs)


def precisions(embedding, pairs):
    """Each node's average precision, from the definition."""
    apart = all_distances(embedding)
    above, found = ancestry(numbered(pairs, embedding), len(apart)), {}
    for node in np.flatnonzero(above.any(1)):
        others = np.delete(apart[node], [node, *np.flatnonzero(above[node])])
        closer = (others < np.sort(apart[node, above[node]])[:, None]).sum(1)
        hits = np.arange(1, len(closer) + 1)
        found[embedding.ids[node]] = (hits / (hits + closer)).mean()
    return found


SMALL, LARGE = named(tree(40)), named(tree(46))


@pytest.fixture(scope="module")
def taxonomy():
    return embed(SMALL, "hierarchy", space="H5", epochs=40, **QUICK)


@pytest.fixture(scope="module")
def roads():
    return embed(SMALL, "distances", space="H3,E2", weight=[2] * 39, epochs=15, **QUICK)


GROWN = {
    "leaves": LARGE,
    "an inner node": [*SMALL[:12], ("n13", "x"), ("n14", "x"), ("x", "n4"), *SMALL[14:]],
    "a second parent": [*SMALL, ("n4", "x"), ("x", "n0")],
    "a root": [*SMALL, ("n0", "x")],
    "a subtree": [*SMALL, ("x", "n5"), ("y", "x"), ("z", "x"), ("w", "z")],
    "a component": [*SMALL, ("y", "x"), ("z", "x"), ("w", "z")],
}


@pytest.mark.parametrize("pairs", GROWN.values(), ids=GROWN)
def test_new_nodes_find_their_place_in_a_hierarchy(taxonomy, pairs):
    grown = embed(pairs[::-1], None, start=taxonomy)
    assert keeps(taxonomy, grown)
    assert grown.ids[:40] == taxonomy.ids
    assert sorted(map(tuple, grown._edges.T.tolist())) == sorted(
        map(tuple, numbered(pairs, grown).T)
    )
    found, scores = precisions(grown, pairs), grown.scores
    assert scores["map"] == pytest.approx(np.mean([*found.values()]))
    assert scores["map"] > taxonomy.scores["map"] - 0.02
    of_new = [found[name] for name in grown.ids[40:] if name in found]
    assert scores["new"]["map"] == pytest.approx(np.mean(of_new)) if of_new else not scores["new"]
    assert scores["held_out"] is scores["flat"] is None


# Each of six new parents takes every sixth child of a hub, wherever those have come to lie.
HUB = [("hub", "root"), *((f"n{i}", "hub") for i in range(60))]
REGROUPED = [HUB[0], *((f"n{i}", f"g{i % 6}") for i in range(60))]
REGROUPED += [(f"g{i}", "hub") for i in range(6)]


@pytest.mark.parametrize("space", ["H4", "H5,E3", "H8"])
def test_new_parents_that_fit_badly_are_refined(space, monkeypatch):
    old = embed(HUB, "hierarchy", space=space, epochs=30, **QUICK)
    monkeypatch.setattr("fmgnn_fast.app.embed.growth.rivals._BLOCK", 40)
    refined = embed(REGROUPED, None, start=old, epochs=12)
    monkeypatch.setattr("fmgnn_fast.app.embed.growth.fitting._SMALL_LOSS", 1)
    unrefined = embed(REGROUPED, None, start=old, epochs=12)
    assert keeps(old, refined)
    assert refined.scores["map"] == pytest.approx(
        np.mean([*precisions(refined, REGROUPED).values()])
    )
    gain = refined.scores["map"] - unrefined.scores["map"]
    assert gain >= 0 if space == "H8" else gain > 0  # in H8 these few steps lose, and are dropped


@pytest.mark.parametrize("space", ["H2", "E3", "S3", "H1", "H3,E1,S2"])
@pytest.mark.parametrize("preserve", ["hierarchy", "distances"])
@pytest.mark.pairwise
def test_every_space_is_kept_through_a_chain_of_growth(space, preserve):
    first = last = embed(SMALL, preserve, space=space, epochs=2, **QUICK)
    for pairs in LARGE, [*LARGE, ("x", "y"), ("z", "w"), ("v", "n45")]:
        old, last = last, embed(pairs, preserve, start=last, epochs=2)
        assert keeps(old, last)
    assert keeps(first, last)
    assert len(np.unique(all_distances(last)[0])) > 45 or space == "H1"
    moved = embed(pairs, preserve, start=last, move_old=True, epochs=1)
    assert not keeps(last, moved)
    assert moved.scores["curvatures"] == first.scores["curvatures"]


def test_new_nodes_keep_their_distances(roads):
    weights = np.append([2] * 39, [1, 3, 0.5, 2, 6, 1e-3])
    grown = embed(LARGE, "distances", weight=weights, start=roads)
    lengths, apart = path_lengths(numbered(LARGE, grown), 46, weights), all_distances(grown)
    np.fill_diagonal(lengths, np.nan)
    errors = np.abs(apart / lengths - 1)
    assert keeps(roads, grown)
    assert grown.scores["distortion"] == pytest.approx(np.nanmean(errors), abs=1e-6)
    assert grown.scores["new"]["distortion"] == pytest.approx(np.nanmean(errors[40:]), abs=1e-6)
    assert grown.scores["new"]["distortion"] < roads.scores["distortion"] + 0.02


@pytest.mark.parametrize("length", [12, 150])  # the longer one cannot fit into a ball of float64
def test_a_long_new_branch_holds_together(length):
    old = embed(SMALL, "distances", space="H4", epochs=15, **QUICK)
    branch = [("c0", "n39"), *((f"c{i + 1}", f"c{i}") for i in range(length))]
    grown = embed(SMALL + branch, None, start=old, epochs=12 if length == 12 else 2)
    assert keeps(old, grown)
    assert np.isfinite(all_distances(grown)).all()
    assert length == 150 or grown.scores["new"]["edge_distortion"] < 0.2


def test_sampled_sources_serve_new_nodes_too(roads, monkeypatch):
    for name, value in {"ALL_PAIRS_NODES": 9, "_MOST_SOURCES": 24, "_LEAST_SOURCES": 9}.items():
        monkeypatch.setattr(f"fmgnn_fast.app.embed.lengths.{name}", value)
    scores = embed(LARGE, None, weight=[2] * 45, start=roads).scores
    assert scores["sampled"]
    assert scores["new"]["distortion"] < 0.1


@pytest.mark.parametrize("space", ["H3", "E2", "E1,S2"])
def test_new_components_are_set_apart_and_can_grow(space):
    old = embed(SMALL, "distances", space=space, epochs=10, **QUICK)
    pairs = [*SMALL, ("a", "b"), ("b", "c"), ("x", "y"), ("u", "v")]
    for more in [], [("c", "d"), ("p", "q")]:
        old = embed(pairs + more, None, start=old, epochs=8)
        apart = all_distances(old)
        lengths = path_lengths(numbered(pairs + more, old), len(apart))
        within, between = np.where(np.isinf(lengths), [0 * apart, apart], [apart, apart + np.inf])
        assert (within.max(1) < between.min(1)).all()
        assert old.scores["new"]["distortion"] < 0.1


def test_components_that_join_are_named_or_brought_together(caplog):
    pairs = [*SMALL, ("a", "b")]
    old, joined = embed(pairs, "distances", space="H3", epochs=10, **QUICK), [*pairs, ("a", "n7")]
    assert keeps(old, embed(joined, None, start=old))
    assert "2 old nodes have joined" in caplog.text
    moved = embed(joined, None, start=old, move_old=True, epochs=8)
    assert moved.scores["distortion"] < old.scores["distortion"] + 0.02


def test_without_a_new_node_nothing_is_trained_and_what_is_gone_is_counted(taxonomy):
    same = embed(SMALL[::-1] * 2, None, start=taxonomy)
    assert same_points(same, taxonomy)
    assert (same.scores["map"], same.scores["epochs"]) == (taxonomy.scores["map"], 0)
    fewer = embed([*SMALL[:-3], ("n37", "n2")], None, start=taxonomy)
    counts = {"new_nodes": 0, "gone_nodes": 2, "new_edges": 1, "gone_edges": 3}
    assert counts.items() < fewer.scores["start"].items()
    assert (fewer.ids, fewer.scores["new"]) == (taxonomy.ids[:-2], None)
    assert keeps(taxonomy, fewer)


def test_numbers_stay_rows_and_a_node_is_new_with_its_first_edge():
    ends = tree(40)
    old = embed(np.delete(ends, 19, 1), "distances", space="H3", epochs=10, **QUICK)
    grown = embed(ends[::-1].copy(), None, start=old, epochs=8)
    assert grown.ids == old.ids
    assert (grown.factors[0][0] != old.factors[0][0]).any(1).nonzero().tolist() == [[20]]
    assert (grown.scores["start"]["new_edges"], grown.scores["start"]["gone_edges"]) == (1, 0)
    assert grown.scores["new"]["distortion"] < old.scores["distortion"] + 0.03
    by_name = embed([(8.0, "x"), *map(tuple, ends.T)], None, start=grown, epochs=1)
    assert keeps(grown, by_name)
    assert by_name.ids == [*grown.ids, "x"]
    with pytest.raises(ValueError, match="'39' of start is gone, and '039' is new"):
        embed([*ends.T[:-1], ("039", 12)], None, start=grown)


@pytest.mark.parametrize("preserve", ["hierarchy", "distances"])
def test_a_released_folder_is_a_start(preserve):
    folder = Path(__file__).parent / f"released/65cb00e/{preserve}-finished"
    old = fmgnn_fast.load(folder, "cpu")
    pairs = [(old.ids[a], old.ids[b]) for a, b in old._edges.T] + [("x", old.ids[3])]
    grown = embed(pairs, None, start=folder, epochs=3)
    assert keeps(old, grown)
    assert grown.scores["start"]["new_nodes"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"space": "H5"}, "start lies in H3,E2, which is kept: leave out the space H5"),
        ({"dim": 4}, "leave out dim 4"),
        ({"preserve": "hierarchy"}, "start was made with preserve distances"),
        ({"weight": [3.2] * 45}, r"old edges are about 1\.\d+ times as long"),
        ({"weight": None}, r"old edges are about 0\.\d+ times as long"),
        ({"edges": [("a", "b")], "weight": None}, "start has a point for none of these nodes"),
        ({"start": None, "preserve": "distances", "move_old": True}, "without a start"),
        ({"start": "nowhere"}, "nowhere is not a model folder"),
        ({"start": torch.zeros(2)}, "start must be a folder or a result"),
        ({"edges": None, "weight": None, "triples": [("n1", "r", "n2")]}, "another kind of result"),
    ],
)
def test_what_contradicts_the_start_is_refused(roads, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        embed(**{"edges": LARGE, "preserve": None, "weight": [2] * 45, "start": roads} | options)


def test_a_hub_that_shortens_every_path_is_no_other_unit(roads):
    pairs = [*SMALL, *(("hub", name) for name in roads.ids)]
    assert keeps(roads, embed(pairs, None, weight=[2] * 79, start=roads, epochs=1))


PEOPLE = [f"p{i}" for i in range(48)]
FACTS = [
    fact
    for i, one in enumerate(PEOPLE)
    for fact in [
        (one, "married", PEOPLE[i ^ 1]),
        (one, "lives", f"t{i // 2 % 4}"),
        (one, "works", f"t{(i // 2 + 1) % 4}"),
    ]
]
EARLY = FACTS[:120]
VOTES = [(one, "votes", town) for one, kind, town in FACTS if kind == "lives"]
ASKED = [FACTS[122], FACTS[131], FACTS[137], *VOTES[:6]]
LATE = [fact for fact in FACTS + VOTES if fact not in ASKED]


def of_triples(triples, **options):
    return fmgnn_fast.embed(triples=triples, **{"device": "cpu", "baseline": False} | options)


def tables_kept(old, grown):
    pairs = zip(old._scorer.tables, grown._scorer.tables, strict=True)
    return [torch.equal(x.cpu(), y[: len(x)].cpu()) for x, y in pairs]


@pytest.fixture(scope="module")
def knowledge():
    return of_triples(EARLY, dim=8, epochs=50)


def test_new_entities_and_relations_are_learned_beside_the_old(knowledge, tmp_path):
    of_triples(LATE[::-1], test=ASKED, start=knowledge, out=tmp_path)
    grown = fmgnn_fast.load(tmp_path, "cpu")
    assert all(tables_kept(knowledge, grown))
    assert (grown.ids[:44], grown.relations[:3]) == (knowledge.ids, knowledge.relations)
    assert torch.equal(grown.points[:44], knowledge.points)
    counts = {"new_entities": 8, "new_relations": 1, "new_triples": 72, "gone_triples": 0}
    assert counts.items() < grown.scores["start"].items()
    assert (grown.scores["test"]["new"]["triples"], grown.scores["test"]["old"]) == (9, None)
    right = [
        grown.ids[grown.score_tails(grown.ids.index(one), grown.relations.index(kind)).argmax()]
        == town
        for one, kind, town in ASKED
    ]
    assert sum(right) >= 8, right


def held_out(embedding):
    ids, relations, numbers = embedding.ids, embedding.relations, embedding.known.numbers
    return {(ids[h], relations[r], ids[t]) for h, r, t in numbers[:, embedding._trained :].T}


def test_no_triple_that_a_start_has_learned_is_scored(knowledge, tmp_path, caplog):
    grown, learned = of_triples(LATE, start=knowledge, epochs=1), {*EARLY} - held_out(knowledge)
    assert held_out(knowledge) < held_out(grown)
    assert not held_out(grown) & learned
    # The first start's triples leak into the third, though the second never saw them.
    dropped = sorted(learned)[:10:5]
    rest = [fact for fact in LATE if fact not in dropped]
    of_triples(rest, start=knowledge, epochs=1, out=tmp_path)
    scores = of_triples(rest, test=[*dropped, ASKED[0]], start=tmp_path).scores["test"]
    assert (scores["triples"], scores["repeats"]) == (1, 2)
    assert "start was trained on 2 triples of test" in caplog.text
    with pytest.raises(ValueError, match="start was trained on all of valid"):
        of_triples(rest, valid=dropped, start=knowledge)


def test_an_entity_that_was_only_scored_is_new_with_its_first_triple():
    old = of_triples(EARLY, test=FACTS[120:123], space="E4", epochs=1)
    grown = of_triples(FACTS, start=old, epochs=1)
    assert (grown.scores["start"]["new_entities"], grown.scores["curvature"]) == (8, 0)
    assert (old.points != grown.points[:46]).any(1).nonzero().tolist() == [[44], [45]]
    assert all(tables_kept(grown, of_triples(FACTS, start=grown)))
    assert not any(tables_kept(grown, of_triples(FACTS, start=grown, move_old=True, epochs=1)))


def growth_of(kind, taxonomy, roads, knowledge):
    return {
        "hierarchy": (taxonomy, {"edges": GROWN["an inner node"] + LARGE[39:], "epochs": 8}),
        "distances": (roads, {"edges": [*LARGE, ("a", "b")], "weight": [2] * 46, "epochs": 1}),
        "triples": (knowledge, {"triples": LATE, "epochs": 2}),
    }[kind]


@pytest.mark.parametrize("kind", ["hierarchy", "distances", "triples"])
@pytest.mark.parametrize("step", [3, 13])  # while the new nodes are placed, and while all move
@pytest.mark.pairwise
def test_a_run_resumes_in_the_place_of_its_start(
    kind, step, taxonomy, roads, knowledge, tmp_path, monkeypatch
):
    old, options = growth_of(kind, taxonomy, roads, knowledge)
    options |= {"move_old": True, "device": "cpu"}
    expected, in_place = fmgnn_fast.embed(**options, start=old), {"out": tmp_path, "resume": True}
    old.save(tmp_path)
    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    with monkeypatch.context() as dying:
        kill_at(dying, Descent, "advance", step)
        with pytest.raises(Killed):
            fmgnn_fast.embed(**options, start=old, out=tmp_path)
    assert fmgnn_fast.load(tmp_path).scores == old.scores
    with pytest.raises(ValueError, match="began with other start"):
        fmgnn_fast.embed(**options, start=expected, **in_place)
    for _ in "resumed", "finished":
        found = fmgnn_fast.embed(**options, start=tmp_path, **in_place)
        assert found.scores == expected.scores
        assert all(tables_kept(found, expected)) if kind == "triples" else keeps(found, expected)


def test_a_run_resumes_while_it_refines(tmp_path, monkeypatch):
    options = {"start": embed(HUB, "hierarchy", space="H3", epochs=10, **QUICK), "epochs": 3}
    monkeypatch.setattr("fmgnn_fast.app.embed.growth.fitting._SMALL_LOSS", -1)
    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    with monkeypatch.context() as dying:
        kill_at(dying, Descent, "advance", 7)
        with pytest.raises(Killed):
            embed(REGROUPED, None, **options, out=tmp_path)
    resumed = embed(REGROUPED, None, **options, out=tmp_path, resume=True)
    assert same_points(resumed, embed(REGROUPED, None, **options))


def test_a_start_is_not_replaced_by_less(taxonomy, tmp_path, caplog):
    taxonomy.save(tmp_path)
    with pytest.raises(ValueError, match="38 of the 40 nodes of start are gone, and replacing"):
        embed(LARGE[39:], None, start=tmp_path, out=tmp_path / ".")
    assert same_points(fmgnn_fast.load(tmp_path), taxonomy)
    embed(LARGE[39:], None, start=tmp_path, epochs=1)
    assert "give the whole graph" in caplog.text


def test_the_command(taxonomy, roads, knowledge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"tree": LARGE, "facts": LATE, "test": ASKED}.items():
        Path(name).write_text("".join(",".join(row) + "\n" for row in rows))
    Path("roads").write_text("from,to,km\n" + "".join(f"{a},{b},2\n" for a, b in LARGE))
    for old, words, printed in (
        (taxonomy, "--edges tree --preserve hierarchy", "6 nodes, 6 edges. Gone: 0 nodes"),
        (roads, "--edges roads --weight km", "the new nodes alone"),
        (knowledge, "--triples facts --test test", "the 9 with a new name"),
    ):
        old.save("old")
        words = f"embed {words} --start old --out new --epochs 1 --device cpu".split()
        done = CliRunner().invoke(app, words)
        assert printed in done.stdout, done.output
        report = json.loads(CliRunner().invoke(app, [*words, "--resume", "--json"]).stdout)
        assert report["start"] == fmgnn_fast.load("new").scores["start"]
        shutil.rmtree("new")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hierarchy", "distances", "triples"])
@pytest.mark.pairwise
@on_stand_in_gpu
def test_on_a_gpu_the_steps_are_replayed(kind):
    old, options = growth_of(
        kind,
        embed(SMALL, "hierarchy", space="H3", epochs=1, **QUICK),
        embed(SMALL, "distances", space="H2,E2", weight=[2] * 39, epochs=1, **QUICK),
        of_triples(EARLY, dim=4, epochs=1),
    )
    refines = patch("fmgnn_fast.app.embed.growth.fitting._SMALL_LOSS", -1)
    with refines, counted() as counts:
        grown = fmgnn_fast.embed(**options, start=old, device="cuda")
    assert counts.replays.total() >= 5, counts
    assert all(tables_kept(old, grown)) if kind == "triples" else keeps(old, grown)
