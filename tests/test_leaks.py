"""Nothing is chosen by the labels or links that it is then tested on."""

from functools import partial
from statistics import fmean

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from training_helpers import Killed, communities, fit_with, kill_at, small, small_fit

import fmgnn_fast
from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.runs.result import pack
from fmgnn_fast.app.train import defaults, fitting, forms
from fmgnn_fast.app.train.learner import Learner


def noise(seed, nodes=40):
    random = torch.Generator().manual_seed(seed)
    edges = torch.randint(nodes, (2, 3 * nodes), generator=random)
    return Data(torch.randn(nodes, 4, generator=random), edges, y=torch.arange(nodes) % 2)


def test_with_folds_the_first_model_is_kept_and_the_mean_score_is_reported(tmp_path):
    data = noise(0)
    kept, first = (small_fit(data, folds=2, seeds=seeds, out=tmp_path) for seeds in (6, 1))
    tests = [run["test"] for run in kept.runs]
    assert tests[0] == first.scores["test"] < max(tests)
    assert kept.scores == first.scores | {"test": fmean(tests)}
    assert {run["val"] for run in kept.runs} == {None}
    assert torch.equal(kept.embed(data), first.embed(data))


@pytest.mark.slow
@pytest.mark.parametrize(("folds", "nodes"), [(2, 40), (0, 200)])
def test_the_score_on_noise_is_at_chance_however_many_runs_are_made(folds, nodes):
    """The best of eight runs would score above 0.6. A standard error is at most 0.03."""
    found = [small_fit(noise(seed, nodes), folds=folds, seeds=8) for seed in range(16)]
    assert fmean(model.scores["test"] for model in found) == pytest.approx(0.5, abs=0.06)


@pytest.fixture
def probes(monkeypatch):
    """The nodes that each choice of a self weight has read. They decide it, to tell it apart."""
    read = {}

    def note(shortlist):
        train = shortlist.probes._train
        read[self_weight := int(np.square(train).sum()) / 1e7] = set(train.tolist())
        return self_weight

    monkeypatch.setattr(forms.Shortlist, "_self_weight", note)
    return read


@pytest.mark.parametrize("folds", [0, 3])
def test_each_networks_self_weight_is_chosen_from_its_own_training_labels(
    folds, probes, monkeypatch
):
    build, learners = fitting.build, []

    def note(*args, **options):
        learners.append(build(*args, **options))
        return learners[-1]

    monkeypatch.setattr(fitting, "build", note)
    small_fit(communities(), folds=folds, seeds=2, seed=5)
    tested = [learner for learner in learners if learner.task.test.size]
    assert len(tested) == 2 * max(folds, 1)
    for learner in tested:
        read, task = probes[learner.network.settings.self_weight], learner.task
        assert len(read) == task.train_size
        assert read.isdisjoint(torch.cat([task.val.nodes, task.test.nodes], 1)[0].tolist())


@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize("began_in_format_2", [False, True])
def test_a_resumed_run_keeps_the_defaults_of_its_folds(began_in_format_2, tmp_path, monkeypatch):
    data, options = communities(), {"folds": 2, "epochs": 3}
    dataset = as_dataset(data, False, with_labels=True)
    run = partial(small_fit, data, seeds=2, **options)
    if began_in_format_2:
        recipe = defaults.recipe_for(dataset, "node", small(options)).of_earlier_formats()[1]
        run = partial(fit_with, dataset, "node", *recipe, seeds=2)
    whole = run()
    with monkeypatch.context() as patch:
        patch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
        kill_at(patch, Learner, "step", 4)
        with pytest.raises(Killed):
            run(out=tmp_path)
    for _ in range(2):
        resumed = small_fit(data, seeds=2, out=tmp_path, resume=True, **options)
        assert (resumed.scores, resumed.runs) == (whole.scores, whole.runs)


def assert_same_model(first, second):
    (content, tensors), (other_content, other_tensors) = pack(first), pack(second)
    assert content["settings"] == other_content["settings"]
    assert [run | {"test": 0} for run in first.runs] == [run | {"test": 0} for run in second.runs]
    del tensors["history.test"], other_tensors["history.test"]  # it says what was tested
    torch.testing.assert_close(tensors, other_tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"class_weights": True, "consistency": 1}, {"batch_size": 50}, {"model": "hybrid-gcn"}],
    ids=str,
)
@pytest.mark.parametrize("masks", ["apart", "within one another", "one for val and test"])
def test_other_test_labels_change_nothing_but_the_test_scores(options, masks):
    data, node = communities(), torch.arange(240)
    data.test_mask = node >= 180
    data.val_mask = {"apart": (node >= 120) & (node < 180), "within one another": node >= 120}.get(
        masks, data.test_mask
    )
    data.train_mask = node < (120 if masks == "apart" else 240)
    first = small_fit(data, seeds=2, epochs=4, **options)
    assert first.report["test_count"] == 45
    assert (first.scores["val"] is None) == (masks == "one for val and test")
    assert data.train_mask.sum() == (120 if masks == "apart" else 240)
    data.y = data.y.where(~data.test_mask | (data.y < 0), node // 7 % 3)
    second = small_fit(data, seeds=2, epochs=4, **options)
    assert_same_model(first, second)
    assert first.report != second.report


@pytest.mark.parametrize("features", [True, False])
def test_other_test_links_change_neither_the_network_nor_its_reranker(features, monkeypatch):
    data = as_dataset(communities(features), False)
    split = splits.split_links(data, 0)
    train = torch.from_numpy(data.topology.without(split.held_out.numpy()).links().all())
    is_test = torch.arange(split.held_out.shape[1]) >= split.val

    def fit_with(held_out):
        monkeypatch.setattr(splits, "split_links", lambda *_: split._replace(held_out=held_out))
        edges = torch.cat([train, held_out], 1).long()
        return small_fit(Data(data.x, edges, num_nodes=240), "link", epochs=4)

    first = fit_with(split.held_out)
    second = fit_with(split.held_out.where(~is_test, split.unlinked.flip(1)))
    assert first._reranker is not None
    assert_same_model(first, second)
    assert first.scores["test"] != second.scores["test"]


def test_masks_that_leave_nothing_to_train_on_are_refused():
    data = communities()
    data.train_mask = data.test_mask = torch.ones(240, dtype=torch.bool)
    with pytest.raises(ValueError, match="the masks leave no labelled node to train on"):
        fmgnn_fast.fit(data)
