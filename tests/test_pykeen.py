"""The models in PyKEEN's pipeline, evaluator and predictions. Nations comes with PyKEEN."""

import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import ops

pytest.importorskip("pykeen")
from pykeen.constants import PYKEEN_HOME
from pykeen.datasets import Nations
from pykeen.evaluation import RankBasedEvaluator
from pykeen.pipeline import pipeline
from pykeen.predict import predict_all, predict_target, predict_triples

from fmgnn_fast.pykeen import AttH, MuRP, RotH

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")

each_model = pytest.mark.parametrize("kind", [RotH, AttH, MuRP], ids=lambda kind: kind.__name__)
either_way = pytest.mark.parametrize("inverse", [False, True])


def untrained(kind, inverse=False, **options):
    data = Nations(create_inverse_triples=inverse)
    model = kind(triples_factory=data.training, embedding_dim=6, random_seed=0, **options).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model, data


def trained(kind, inverse=False, epochs=1, batch_size=2048, **options):
    return pipeline(
        dataset=Nations(create_inverse_triples=inverse),
        model=kind,
        optimizer_kwargs={"lr": 0.01},
        training_kwargs={"num_epochs": epochs, "batch_size": batch_size},
        evaluation_kwargs={"batch_size": 256},
        random_seed=0,
        device="cpu",
        use_tqdm=False,
        **options,
    )


def test_pykeen_keeps_its_files_in_a_temporary_folder():
    assert PYKEEN_HOME.is_relative_to(os.environ["PYSTOW_HOME"])
    assert not PYKEEN_HOME.is_relative_to(Path.home() / ".data")


@pytest.mark.slow
@each_model
@either_way
@pytest.mark.parametrize("loop", ["slcwa", "lcwa"])
def test_it_learns_in_the_pipeline(kind, inverse, loop):
    """Scores drawn at random have a mean reciprocal rank of about 0.38 here."""
    result = trained(kind, inverse, 8, 128, training_loop=loop, loss="bcewithlogits")
    assert result.losses[-1] < result.losses[0]
    assert result.get_metric("both.realistic.inverse_harmonic_mean_rank") > 0.55


@each_model
@pytest.mark.parametrize(("column", "ids"), [(0, "heads"), (1, "relations"), (2, "tails")])
@pytest.mark.pairwise
def test_the_scores_of_all_are_those_of_each_triple(kind, column, ids):
    model, data = untrained(kind)
    batch = data.testing.mapped_triples[:9]
    count = model.num_relations if ids == "relations" else model.num_entities
    every = batch[:, None].repeat(1, count, 1)
    every[..., column] = torch.arange(count)
    expected = model.score_hrt(every.view(-1, 3)).view(9, count)
    score, pairs = getattr(model, f"score_{ids[0]}"), batch[:, torch.arange(3) != column]
    shared, own = torch.tensor([3, 1, 3, 0, 5]), torch.randint(count, (9, 5))
    for size in None, 2:
        assert_close(score(pairs, slice_size=size), expected)
        assert_close(score(pairs, slice_size=size, **{ids: shared}), expected[:, shared])
        assert_close(score(pairs, slice_size=size, **{ids: own}), expected.gather(1, own))


@each_model
@either_way
def test_the_evaluator_runs_the_fused_op_and_finds_our_ranks(kind, inverse, monkeypatch):
    model, data = untrained(kind, inverse)
    fused, sizes = ops.entity_scores, []

    def counted(queries, table, *args, **kwargs):
        sizes.append(len(queries) * len(table))
        return fused(queries, table, *args, **kwargs)

    monkeypatch.setattr(ops, "entity_scores", counted)
    asked, known = data.testing.mapped_triples, data.training.mapped_triples
    metrics = RankBasedEvaluator().evaluate(
        model, asked, batch_size=256, additional_filter_triples=known, use_tqdm=False
    )
    assert sum(sizes) == 2 * len(asked) * model.num_entities
    known = torch.cat([known, asked])
    rows, matches = (asked[:, None, :2] == known[:, :2]).all(2).nonzero().T
    heads, relations, tails = asked.T
    exclude = torch.stack([rows, known[matches, 2]])
    ranks = model.kge.rank_tails(heads, relations * (1 + inverse), tails, exclude=exclude)
    expected = metrics.get_metric("tail.realistic.arithmetic_mean_rank")
    assert ranks.mean().item() == pytest.approx(expected)


@each_model
@either_way
def test_predictions_and_saving(kind, inverse, tmp_path):
    result = trained(kind, inverse)
    result.save_to_directory(tmp_path)
    model, names = torch.load(tmp_path / "trained_model.pkl", weights_only=False), result.training
    answers = predict_target(model, head="usa", relation="embassy", triples_factory=names).df
    best = answers.iloc[0]
    triple = "usa", "embassy", best.tail_label
    scored = predict_triples(result.model, triples=[triple], triples_factory=names, batch_size=1)
    assert scored.scores.item() == pytest.approx(best.score, abs=1e-5)
    assert predict_all(model, k=3, batch_size=256).scores.max() >= best.score - 1e-5
    model.save_state(tmp_path / "state.pt")
    fresh = kind(triples_factory=names, random_seed=1)
    fresh.load_state(tmp_path / "state.pt")
    assert_close(fresh.entity_representations[0](), result.model.kge.node_emb.weight)
    assert_close(fresh.relation_representations[0](torch.tensor(1)), model.kge.rel_emb.weight[1])


def test_a_regularizer_sees_the_entities_of_a_batch():
    model, data = untrained(RotH, regularizer="powersum", regularizer_kwargs={"weight": 0.5})
    batch = data.training.mapped_triples[:7]
    model.score_hrt(batch)
    expected = 0.5 * model.kge.node_emb(batch[:, ::2]).square().sum(-1).mean()
    assert_close(model.collect_regularization_term().sum(), expected)
    assert model.collect_regularization_term() == 0
    assert trained(RotH, regularizer="lp").losses[0] > trained(RotH).losses[0]


def test_the_options_reach_the_model():
    assert not untrained(RotH, curvature=0)[0].kge.curvatures().any()
    assert untrained(RotH)[0].kge.curvatures().requires_grad
    assert not untrained(MuRP)[0].kge.curvatures().requires_grad
    assert untrained(MuRP, learn_curvature=True)[0].kge.curvatures().requires_grad
    with pytest.raises(ValueError, match="no inductive mode"):
        untrained(RotH)[0].score_t(torch.tensor([[0, 0]]), mode="training")
