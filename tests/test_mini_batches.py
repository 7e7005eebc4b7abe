"""Mini-batches at their defaults, on graphs whose degrees are far above the sampled neighbours."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj
from training_helpers import Killed, communities, kill_at, learner_for, small_fit

import fmgnn_fast
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.runs.result import pack
from fmgnn_fast.app.train import forms
from fmgnn_fast.app.train.defaults import Defaults
from fmgnn_fast.app.train.learner import Learner

sys.path.append(str(Path(__file__).parents[1] / "bench"))

from forms import lead
from planted import Planted

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

# Only the mean of many neighbours tells a node's class.
FAINT = Planted(nodes=1500, classes=4, features=8, signal=0.12, degree=40, share=0.3)


def fit(data, **options):
    return fmgnn_fast.fit(data, device="cpu", **{"batch_size": 250} | options)


def deep_form(graph, **overrides):
    data = as_dataset(graph.draw(), False, with_labels=True)
    overrides = {"batch_size": 250, "root_weight": True} | overrides
    return Defaults(data, "node", overrides).forms_for(0, None)["deep"]


@pytest.mark.parametrize("options", [{"epochs": 8}, pytest.param({}, marks=pytest.mark.slow)])
def test_the_defaults_pass_the_baselines_and_report_the_exact_validation(options):
    data = FAINT.draw()
    model = fit(data, **options)
    assert lead(model) > 3
    is_right = model.predict(data).classes == data.y
    assert model.scores["val"] == pytest.approx(float(is_right[data.val_mask].float().mean()))


def test_the_validation_score_of_links_is_exact():
    data, options = communities(), {"batch_size": 200, "neighbors": 1, "rerank": False}
    model, task = small_fit(data, "link", **options), learner_for(data, "link", **options).task
    chances = model.score(task.data, task.val.nodes)
    assert model.scores["val"] == pytest.approx(roc_auc_score(task.val.answers > 0, chances))


def test_the_race_compares_exact_scores(caplog):
    """From one neighbour the linear form sees next to nothing, but it is the best with all."""
    caplog.set_level("INFO", "fmgnn_fast")
    model = fit(replace(FAINT, words=True, features=100).draw(), neighbors=1, epochs=1)
    assert model.settings["axis_readout"]
    assert model.scores["val"] > 0.9
    assert f"linear {model.scores['val']:.3f}" in caplog.text


@pytest.mark.parametrize("labels", [None, 40], ids=["validation", "none"])
def test_sampled_steps_do_not_shrink_the_slopes_of_the_linear_form(labels, monkeypatch):
    monkeypatch.setattr(forms, "_LEAST_FOR_DEEP", FAINT.nodes)
    data = replace(FAINT, kind="numbers", signal=0.3, share=0.5, labels=labels).draw()
    model = fit(data, neighbors=2, epochs=30)
    assert model.settings["axis_readout"]
    assert lead(model) > -1


def test_input_hops_are_powers_of_the_adjacency_with_the_spread_of_the_features(monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 300)
    monkeypatch.setattr(spill, "IN_MEMORY_BYTES", 1000)
    data = communities(nodes=60)
    data.x[:, 0] = 7
    learner = learner_for(data, batch_size=9, neighbors=1, input_hops=2, mean_aggregation=True)
    network, dataset = learner.network, learner.task.data
    adjacency = to_dense_adj(data.edge_index, max_num_nodes=60)[0] + torch.eye(60)
    mean, x = adjacency / adjacency.sum(1, keepdim=True), network.scaling.apply(dataset)
    inputs = network.inputs(dataset, np.arange(60))
    assert_close(inputs, torch.cat([x, mean @ x, mean @ mean @ x], 1))
    scaled = network.hop_scales(inputs)
    assert_close(scaled.std(0), x.std(0).repeat(3))
    assert_close(scaled.mean(0), torch.zeros(15))


def test_input_hops_follow_the_graph_that_is_given(tmp_path):
    data, options = communities(), {"input_hops": 2, "hops": 0}
    model = small_fit(data, batch_size=50, out=tmp_path, **options)
    known = model.embed(data)
    beside = Data(torch.cat([2 * data.x, data.x]), data.edge_index + 240)
    assert_close(fmgnn_fast.load(tmp_path, device="cpu").embed(beside)[240:], known)
    assert not torch.allclose(model.embed(Data(data.x, data.edge_index[:, :9])), known, atol=1e-3)
    beside.y = torch.cat([data.y, data.y])
    for size in (50, None):
        again = fit(beside, start=model, batch_size=size, lr=0, epochs=1)
        assert_close(again.embed(data), known)


def test_input_hops_are_chosen_where_their_table_is_affordable(monkeypatch):
    wide = replace(FAINT, features=200)
    assert (deep_form(FAINT).input_hops, deep_form(FAINT).neighbors) == (3, 10)
    assert (deep_form(wide).input_hops, deep_form(wide).neighbors) == (3, 5)
    assert not deep_form(FAINT, batch_size=None).input_hops
    assert not deep_form(replace(wide, words=True)).input_hops
    assert not deep_form(replace(FAINT, features=0)).input_hops
    monkeypatch.setattr(forms, "_MOST_INPUTS", 1000)
    assert (deep_form(FAINT).input_hops, deep_form(wide).input_hops) == (3, 0)


def test_patience_shrinks_as_the_epochs_grow():
    assert [deep_form(FAINT, batch_size=size).patience for size in (250, 10, 1)] == [30, 5, 3]


def test_a_run_from_before_input_hops_resumes_without_them(tmp_path, monkeypatch):
    data, options = FAINT.draw(), {"hidden": 8, "epochs": 2, "root_weight": True}
    whole = fit(data, input_hops=0, **options)
    with monkeypatch.context() as patch:
        patch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
        kill_at(patch, Learner, "step", 3)
        with pytest.raises(Killed):
            fit(data, out=tmp_path, input_hops=0, **options)
    content, tensors = (slot := Slot(tmp_path, "checkpoint")).read()
    del content["run"]["input_hops"]
    slot.write(content, tensors)
    resumed = fit(data, out=tmp_path, resume=True, **options)
    assert_close(pack(resumed)[1], pack(whole)[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "has_features", "options", "message"),
    [
        ("link", True, {}, "input_hops is for the labels of nodes with features"),
        ("node", False, {}, "input_hops is for the labels of nodes with features"),
        ("node", True, {"sizes": "alone"}, "leaves no features for input_hops"),
        ("node", True, {"model": "gcn"}, "gcn has no setting input_hops"),
    ],
)
def test_what_input_hops_need_is_named(task, has_features, options, message):
    with pytest.raises(ValueError, match=message):
        small_fit(communities(has_features), task, input_hops=1, **options)
