"""The defaults' choice among the forms of FMGNN, and the forms in a run."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from test_forms import FORMS, FULL
from torch.testing import assert_close
from training_helpers import Killed, communities, kill_at, learner_for

import fmgnn_fast
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.labels import as_columns
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.runs.result import pack
from fmgnn_fast.app.train import fitting, inference
from fmgnn_fast.app.train.defaults import Defaults
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.probes import Mix, Probes

sys.path.append(str(Path(__file__).parents[1] / "bench"))

from forms import lead
from planted import GRAPHS, Planted

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

CYCLE = Planted(nodes=600, signal=0.3, step=1)


def fit(data, **options):
    return fmgnn_fast.fit(data, device="cpu", **options)


def shortlist(graph, **overrides):
    data = as_dataset(graph.draw(), graph.directed, with_labels=True)
    return Defaults(data, "node", overrides).forms_for(0, None)


@pytest.mark.parametrize(
    ("name", "least"),
    [
        pytest.param("c links to c + 1", 12, marks=pytest.mark.slow),
        pytest.param("40 classes, random edges", -1, marks=pytest.mark.slow),
        pytest.param("numbers, c + 1", 10, marks=pytest.mark.slow),
        pytest.param("tags, c + 1", 4, marks=pytest.mark.slow),
        ("few, c + 1", -1),
        ("few, random edges", -1),
        ("few, alike", 1),
        ("few, noise", -1),
        ("few, words, random edges", -1),
        ("few, no features, c + 1", -1),
        ("few, directed", -1),
        ("few, numbers, alike", -1),
    ],
)
def test_the_defaults_keep_up_with_every_baseline(name, least):
    graph = GRAPHS[name]
    assert lead(fit(graph.draw(), directed=graph.directed)) > least


def test_the_linear_form_stays_linear_with_many_classes():
    graph = Planted(nodes=900, classes=90, features=24, signal=1.4, share=0, labels=2)
    assert lead(fit(graph.draw())) > -1


def test_the_linear_form_is_a_logistic_regression():
    data = Planted(nodes=300, classes=3, features=5, signal=1, share=0, labels=40).draw()
    model = fit(data)
    settings = model.settings
    assert (settings["axis_readout"], settings["hops"]) == (True, 0)
    dataset = as_dataset(data, False)
    x = Scaling.fitted("balanced", dataset).apply(dataset)
    penalty = settings["weight_decay"] * settings["temperature"] ** 2 * 120
    regression = LogisticRegression(C=1 / penalty).fit(x[data.train_mask], data.y[data.train_mask])
    wanted = torch.from_numpy(regression.predict_proba(x)).float()
    assert_close(model.probabilities(data), wanted, rtol=0, atol=0.02)


def test_labels_that_follow_features_with_heavy_tails_are_learned():
    data = Planted(nodes=600, features=6, signal=0, share=0, labels=25).draw()
    data.x = (1.5 * data.x).exp()
    data.y = data.x @ torch.tensor([3.0, 1, 0, 0, 2, 0]) + torch.linspace(-0.3, 0.3, 600)
    model = fit(data)
    assert model.scores["test"] < 1.1 * model.report["baselines"]["linear_x"]
    data.y = (data.y > data.y.median()).long()
    assert lead(fit(data)) > -1


def test_a_linear_model_goes_on_with_a_new_class():
    data = Planted(nodes=300, classes=3, features=5, signal=2, share=0, labels=40).draw()
    earlier = data.clone()
    earlier.y = data.y.where(data.y < 2, -1)
    first = fit(earlier)
    assert first.settings["axis_readout"]
    kept = fit(data, start=first, lr=0, epochs=1).probabilities(data)[:, :2]
    assert_close(kept / kept.sum(1, keepdim=True), first.probabilities(data), rtol=0, atol=1e-3)
    assert fit(data, start=first).scores["test"] > 0.9


def test_a_probes_errors_are_those_of_leaving_each_node_out():
    data = as_dataset(communities(nodes=24), False, with_labels=True)
    train = np.flatnonzero(data.y >= 0)
    found = Probes(data, train).mixed(Mix(0))
    x = Scaling.fitted("balanced", data).apply(data, train).double().numpy()
    answers = as_columns(data.every_label, train)

    def errors(penalty):
        for node, rest in enumerate(~np.eye(len(train), dtype=bool)):
            ridge = Ridge(penalty * found.spread**2).fit(x[rest], answers[rest])
            yield np.square(ridge.predict(x[node, None]) - answers[node]).sum()

    best = min((list(errors(penalty)) for penalty in np.logspace(-2, 3, 11)), key=sum)
    np.testing.assert_allclose(found.errors, best, rtol=1e-5)


def test_a_setting_that_is_given_holds_in_every_form():
    assert [*shortlist(CYCLE)] == ["linear", "deep"]
    wide = shortlist(CYCLE, hidden=20)
    assert {name: form.hidden for name, form in wide.items()} == {"plain": 20, "deep": 20}
    assert [*shortlist(CYCLE, self_weight=0.5)] == ["plain"]
    assert shortlist(CYCLE, root_weight=True, norm="layer")["deep"].norm == "layer"
    assert not shortlist(CYCLE, model="gcn")


def test_labels_that_follow_the_number_of_words_are_learned(tmp_path):
    """Rows of length 1 hide that number, and the words themselves are noise."""
    data, random = CYCLE.draw(), torch.Generator().manual_seed(0)
    data.y = data.y % 3
    data.x = (torch.rand(600, 300, generator=random) < 0.02 * 3 ** data.y[:, None]).float()
    model = fit(data, out=tmp_path, epochs=40)
    assert model.settings["sizes"] != "none"
    assert model.scores["test"] > 0.9
    classes = fmgnn_fast.load(tmp_path).predict(data).classes
    assert (classes == data.y)[data.test_mask].float().mean() == pytest.approx(model.scores["test"])


@pytest.mark.parametrize(
    "form",
    [
        *FORMS,
        FULL | {"hops": 0},
        FULL | {"mean_aggregation": True, "sizes": "added"},
        FULL | {"input_hops": 2, "sizes": "added", "degree_features": True},
    ],
    ids=str,
)
def test_slices_and_samples_give_what_the_whole_graph_does(form, monkeypatch):
    data, options = communities(nodes=60), form | {"layers": 3, "dropout": 0.3}
    whole = learner_for(data, **options)
    for epoch in range(3):
        list(whole.steps(epoch, [slice(None)]))
    network = whole.network.eval()
    wanted = network(*whole._all_edges).detach()
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 500)
    nodes = np.arange(59, 0, -3)
    found = torch.cat(list(inference.class_logits(network, whole.task.data, nodes)))
    assert_close(found, wanted[nodes], rtol=1e-4, atol=1e-4)
    sampled = learner_for(data, **options, batch_size=2, neighbors=100)
    sampled.network.load_state_dict(network.state_dict())
    assert_close(sampled.validate(), whole.validate(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"batch_size": 200}, {"folds": 2}], ids=str)
def test_a_resumed_run_keeps_the_form_that_won(options, tmp_path, monkeypatch):
    data, options = CYCLE.draw(), options | {"epochs": 15}
    data.y = (data.x[:, 0] * data.x[:, 1] > 0).long()  # no linear model learns this
    data.x = data.x[:, :2]
    if "folds" in options:
        del data.train_mask, data.val_mask, data.test_mask
    whole = fit(data, **options)
    assert whole.settings["root_weight"]
    race = fitting.race

    def race_and_then_die(*args, **kwargs):
        winner = race(*args, **kwargs)
        kill_at(patch, Learner, "step", 3)
        return winner

    with monkeypatch.context() as patch:
        patch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
        patch.setattr(fitting, "race", race_and_then_die)
        with pytest.raises(Killed):
            fit(data, out=tmp_path, **options)
    raced = []
    monkeypatch.setattr(
        fitting, "race", lambda s, **given: raced.append(s.fold) or race(s, **given)
    )
    resumed = fit(data, out=tmp_path, resume=True, **options)
    assert raced == ([1, None] if "folds" in options else [])
    assert resumed.scores == whole.scores
    assert_close(pack(resumed)[1], pack(whole)[1], rtol=0, atol=0)


@pytest.mark.parametrize("labels", [None, 50])
def test_the_race_sees_no_test_label(labels):
    data = replace(CYCLE, labels=labels).draw()
    first = fit(data, epochs=10)
    data.y = data.y.where(~data.test_mask, 0)
    second = fit(data, epochs=10)
    assert first.settings == second.settings
    assert_close(pack(first)[1], pack(second)[1], rtol=0, atol=0)


def test_what_a_setting_needs_is_named():
    with pytest.raises(ValueError, match="the labels decide hidden"):
        learner_for(communities(), axis_readout=True)
    with pytest.raises(ValueError, match="axis_readout is for the labels of nodes"):
        fit(communities(), task="link", axis_readout=True)
    with pytest.raises(ValueError, match="sizes needs features"):
        learner_for(communities(features=False), sizes="alone")
