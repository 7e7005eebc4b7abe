"""`embed` for knowledge graphs: what it learns, its figures, its folder and its answers."""

import numpy as np
import pytest
import torch
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from torch_geometric.data import Data
from training_helpers import Killed, kill_at

import fmgnn_fast
from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples import order, sources, training
from fmgnn_fast.app.embed.triples.facts import Facts
from fmgnn_fast.app.embed.triples.training import Completion, Recipe
from fmgnn_fast.app.files.folder import Slot

PEOPLE, TOWNS = 60, 6


def facts():
    """Shuffled `[T, 3]`. Couples are married, live in one town, and work in the next."""
    people = np.arange(PEOPLE)
    town = people // 2 % TOWNS
    tails = people ^ 1, PEOPLE + town, PEOPLE + (town + 1) % TOWNS
    rows = [np.stack([people, np.full(PEOPLE, r), tail], 1) for r, tail in enumerate(tails)]
    return np.random.default_rng(0).permutation(np.vstack(rows))


TRAIN, VALID, TEST = np.split(facts(), [150, 165])
# Two new entities, which tie as answers, and a new relation.
TEST = np.vstack([TEST, [[66, 1, 60], [0, 0, 67], [0, 3, 1]]])


def embed(triples=TRAIN, **options):
    quick = {"dim": 8, "epochs": 2, "baseline": False, "device": "cpu"}
    return fmgnn_fast.embed(triples=triples, **(quick | options))


@pytest.fixture(scope="module")
def trained():
    return embed(valid=VALID, test=TEST, epochs=40, baseline=True)


def test_it_learns_more_than_the_commonest_answers(trained):
    scores = trained.scores["valid"]
    assert min(scores["mrr"], scores["flat"]["mrr"]) > max(0.6, 1.5 * scores["frequency"]["mrr"])


def test_the_twin_is_the_same_run_in_flat_space():
    curved, flat = (embed(test=TEST, space=space, baseline=True).scores for space in ("H8", "E8"))
    assert (curved["curvature"], flat["curvature"], flat["test"]["flat"]) == (-0.3, 0, None)
    assert curved["test"]["flat"].items() < flat["test"].items()


def test_unseen_names_are_counted_and_scored(trained):
    scores = trained.scores["test"]
    counts = [scores[key] for key in ("triples", "with_unseen_entity", "with_unseen_relation")]
    assert counts == [len(TEST), 2, 1]
    assert trained.score_tails([66, 0], [1, 3]).isfinite().all()


def test_an_entity_that_training_lacks_is_the_last_answer(trained):
    for found in trained, embed(test=TEST):
        for scores in found.score_tails(range(68), 0), found.score_heads(1, range(68)):
            assert (scores[:, 66:].amax(1) < scores[:, :66].amin(1)).all()
        assert found.new_tails(range(68), 2).indices.max() < 66


@pytest.mark.parametrize("model", ["embedding", "frequency"])
def test_the_metrics_are_those_of_pykeen(trained, model):
    evaluation = pytest.importorskip("pykeen.evaluation")
    from pykeen.evaluation.evaluator import create_sparse_positive_filter_, filter_scores_

    test, known = torch.tensor(TEST), torch.tensor(np.vstack([TRAIN, VALID, TEST]))
    heads, relations, tails = test.T
    sides = {
        "head": (0, trained.score_heads(relations, tails)),
        "tail": (2, trained.score_tails(heads, relations)),
    }
    evaluator = evaluation.RankBasedEvaluator(filtered=True)
    for side, (column, scores) in sides.items():
        if model == "frequency":
            counts = np.zeros((4, 68), np.float32)
            np.add.at(counts, (TRAIN[:, 1], TRAIN[:, column]), 1)
            scores = torch.tensor(counts)[relations]
        own = torch.arange(len(test)), test[:, column]
        true = scores[own]
        filter_scores_(scores, create_sparse_positive_filter_(test, known, filter_col=column)[0])
        scores[own] = true
        evaluator.process_scores_(test, side, scores, true[:, None])
    theirs, ours = evaluator.finalize(), trained.scores["test"]
    for key in "mrr", "hits_at_1", "hits_at_3", "hits_at_10", "mean_rank":
        found = (ours if model == "embedding" else ours["frequency"])[key]
        assert found == pytest.approx(theirs.get_metric(f"both.realistic.{key}"), rel=1e-6), key


def test_the_test_triples_steer_nothing():
    alone, beside = embed(), embed(test=TEST)
    assert alone.scores["valid"] == beside.scores["valid"]
    assert alone.scores["prior_weight"] == beside.scores["prior_weight"]
    assert torch.equal(alone.points, beside.points[:66])


def test_repeated_triples_flatter_no_score():
    clean = embed(valid=VALID, test=TEST).scores
    test = np.vstack([TEST, TRAIN[:50], VALID[:3], TEST[:2]])
    found = embed(np.vstack([TRAIN[::-1], TRAIN[:9]]), valid=VALID, test=test).scores
    assert found == clean | {"repeats": 9, "test": clean["test"] | {"repeats": 55}}
    assert embed(np.tile(TRAIN, (3, 1))).scores["valid"] == embed().scores["valid"]
    with pytest.raises(ValueError, match="test only repeats earlier triples"):
        embed(test=TRAIN[:5])


def test_holding_out_leaves_every_name_a_triple():
    leaves = [(f"leaf {i}", f"kind {i % 50}", "root") for i in range(400)]
    scores = embed([*leaves, *TRAIN.tolist()], epochs=1).scores
    assert (scores["held_out"], scores["triples"], scores["valid"]["triples"]) == (True, 523, 27)
    assert scores["valid"]["with_unseen_entity"] == scores["valid"]["with_unseen_relation"] == 0
    assert embed(held_out=False).scores["valid"] is embed(leaves[:3]).scores["valid"] is None


def test_a_start_with_test_triples_holds_out_the_same_triples_again():
    old = embed(test=TEST)
    grown = embed(test=TEST, start=old, seed=1)
    assert np.array_equal(grown.known.numbers, old.known.numbers)


def test_every_form_of_triples_gives_the_same_embedding():
    expected, numbers = embed().points, torch.tensor(TRAIN)
    data = Data(edge_index=numbers.T[::2], edge_type=numbers[:, 1])
    assert torch.equal(embed(numbers.int()).points, expected)
    assert torch.equal(embed(data).points, expected)
    named = embed([("object", "predicate", "subject"), ("007", "r", "7"), (8, "s", "007")])
    assert (named.ids, named.relations) == (["7", "007", "8"], ["r", "s"])


def test_new_answers_are_the_best_that_are_not_known(trained):
    known = np.vstack([TRAIN, VALID, TEST])
    heads, relations, tails = VALID.T
    for end, query, score, complete in (
        (2, (heads, relations), trained.score_tails, trained.new_tails),
        (0, (relations, tails), trained.score_heads, trained.new_heads),
    ):
        scores = score(*query)
        for row, triple in enumerate(VALID):
            scores[row, known[np.delete(known == triple, end, 1).all(1), end]] = -torch.inf
        found = complete(*query, 3)
        torch.testing.assert_close(found.scores, scores.topk(3).values)
        torch.testing.assert_close(found.scores, scores.gather(1, found.indices))
    whole = trained.score_tails(heads, relations)[range(len(VALID)), tails]
    torch.testing.assert_close(trained.score(heads, relations, tails), whole)
    assert trained.score_heads([], []).shape == (0, 68)


def test_the_prior_expects_no_second_answer_where_none_has_one():
    triples = np.array([[0, 0, 4], [1, 0, 4], [2, 0, 4], [3, 1, 4]]).T
    prior = Facts(triples, 5).count_prior(1)
    assert np.exp(prior) == pytest.approx([1 / 4] * 3 + [4 / 1.2] * 2)


@pytest.mark.parametrize("step", [4, 14])  # in the twin, and in the embedding
def test_a_resumed_run_ends_as_an_uninterrupted_one(step, tmp_path, monkeypatch):
    options = {"valid": VALID, "test": TEST, "baseline": True}
    expected = embed(**options)
    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    with monkeypatch.context() as patch:
        kill_at(patch, Descent, "advance", step)
        with pytest.raises(Killed):
            embed(**options, out=tmp_path)
    with pytest.raises(ValueError, match="began with other data"):
        embed(TRAIN[1:], **options, out=tmp_path, resume=True)
    for found in embed(**options, out=tmp_path, resume=True), fmgnn_fast.load(tmp_path, "cpu"):
        assert (found.scores, found.ids) == (expected.scores, expected.ids)
        assert torch.equal(
            found.score_heads([0, 1], [3, 60]), expected.score_heads([0, 1], [3, 60])
        )


def test_a_run_is_resumed_only_with_the_triples_that_it_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
    with monkeypatch.context() as patch:
        kill_at(patch, Descent, "advance", 3)
        with pytest.raises(Killed):
            embed(out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(sources, "_POOL", 100)  # another way to draw them
        with pytest.raises(ValueError, match="may have trained on the triples that this one holds"):
            embed(out=tmp_path, resume=True)
    assert Slot(tmp_path, "checkpoint").exists()
    assert embed(out=tmp_path, resume=True).scores == embed().scores


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": 7}, "dim must be even"),
        ({"space": "H4,S4"}, "one hyperbolic or flat factor"),
        ({"preserve": "hierarchy"}, "triples take no edges"),
        ({"triples": TRAIN.T}, r"shape \[T, 3\]"),
        ({"triples": -TRAIN}, "triples"),
        ({"triples": []}, "triples is empty"),
        ({"valid": [("a", None, "b")]}, "valid must be .* its item 0"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        embed(**options)


def test_bad_queries_are_refused(trained):
    with pytest.raises(IndexError, match=r"relations must be in the range \[0, 4\), got -1"):
        trained.score_tails([0], [-1])
    with pytest.raises(ValueError, match="row numbers of `ids`"):
        trained.score_heads([0], ["cat"])
    with pytest.raises(ValueError, match="one length"):
        trained.score([0, 1], [0], [1, 2, 3])


def test_strata_hold_every_entity_and_a_hub_alone():
    sizes = training._stratum_sizes(1 / np.arange(1, 50_001))
    assert (len(sizes), sizes.sum(), sizes[0], sizes.min()) == (1024, 50_000, 1, 1)
    assert (training._stratum_sizes(np.ones(700)) == 1).all()


def test_the_recipe_follows_size_and_density():
    tiny, sparse, dense, large = (
        Recipe.suited_to(queries, entities, None)
        for queries, entities in ((40, 10), (10**5, 30_000), (10**5, 1_000), (10**7, 10**6))
    )
    assert tiny.epochs * tiny.steps_per_epoch >= 1000
    assert sparse.epochs > dense.epochs > large.epochs
    assert sparse.pull > dense.pull
    assert tiny.batch < sparse.batch < large.batch


@pytest.mark.slow
@on_stand_in_gpu
def test_a_warm_step_never_waits_and_its_replay_is_the_eager_step():
    ends, cuda = [], torch.device("cuda")
    for captures in False, True:
        task = Completion(TRAIN.T, 66, 3, None, cuda)
        descent = Descent(task, Space.parse("H4"), 1000, 0, cuda, captures)
        for _ in range(3):
            descent.advance()
        with counted() as counts:
            loss = descent.advance()
        assert not counts.waits + counts.cache_misses, counts
        assert counts.replays.total() == captures, counts
        ends.append([loss, *task.finish(descent.coordinates)])
    assert all(map(torch.equal, *ends))


@pytest.mark.parametrize("table", [50, 16])
def test_each_epoch_takes_every_query_once_and_in_another_order(table, monkeypatch):
    monkeypatch.setattr(order, "_LONGEST_TABLE", table)
    queries = order.Order(50, np.random.default_rng(0), torch.device("cpu"))
    epochs = queries.at(torch.arange(150)).view(3, 50)
    assert epochs.sort().values.tolist() == [list(range(50))] * 3
    assert len(epochs.unique(dim=0)) == 3
