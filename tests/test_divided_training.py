"""`fit` in several processes, which divide the graph, against one process."""

import os
import signal
import weakref
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from processes import Failure, in_processes, outcomes_in_processes
from torch.testing import assert_close
from torch_geometric.data import Data
from training_helpers import communities, learner_for, small_fit

from fmgnn_fast import load
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.processes.routes import Lookup
from fmgnn_fast.app.runs import run
from fmgnn_fast.app.train import divided_graph, memory, network, order
from fmgnn_fast.app.train.learner import Learner

SAMPLED = {"batch_size": 50, "neighbors": 3, "dropout": 0}
DEEP = {"root_weight": True, "residual": True, "norm": "batch", "merge_manifolds": True}


def graph(kind):
    """The communities, with one of the things that a graph can have or lack, or other graphs."""
    data, random = communities(kind not in ("bare", "sides")), torch.Generator().manual_seed(1)
    if kind == "weights":  # some edges are given three times, and some in one direction only
        data.edge_index = torch.cat([data.edge_index[:, ::2], *[data.edge_index[:, :300]] * 2], 1)
        data.edge_weight = 10 + 90 * torch.rand(data.num_edges, generator=random)
    if kind == "words":
        chances = 0.03 + 0.2 * (torch.arange(70) % 3 == torch.arange(240)[:, None] % 3)
        data.x = torch.bernoulli(chances, generator=random).to_sparse_csr()
    if kind == "numbers":
        data.y = data.x[:, 0] + data.y
    if kind == "sides":
        users, items = data.edge_index
        data.edge_index = torch.stack([users % 100, 100 + items % 140])
    if kind == "stars":
        stars = [torch.stack([torch.arange(n), torch.zeros(n).long()]) for n in range(2, 26)]
        return [Data(edge_index=x, y=x[0, -1:] % 2, num_nodes=x.shape[1]) for x in stars]
    if kind == "tiny":  # the third process owns no node
        data = Data(edge_index=torch.tensor([[0], [1]]), y=torch.tensor([0, 1]), num_nodes=2)
    return data


def with_small_slices(function, *args):
    """Every loop over slices then takes several turns, and not as many in each process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spill, "SLICE_ELEMENTS", 60_000)
        patch.setattr(spill, "IN_MEMORY_BYTES", 2000)
        return function(*args)


def assert_all_close(found, expected, **tolerances):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], msg=f"{name}: {{}}".format, **tolerances)


STEPS = {
    "classes": ("plain", "node", 33, {"consistency": 1}),
    "batch norm": ("weights", "node", 33, DEEP | {"hops": 2, "input_hops": 2, "directed": True}),
    "one label": ("words", "node", 1, DEEP | {"scaling": "words", "sizes": "added"}),
    "vectors": ("bare", "node", 33, {"edge_attention": True, "degree_features": True}),
    "links": ("bare", "link", 33, {"negatives": "all", "mask_links": 0.3}),
    "centred": ("words", "link", 33, {"link_embeddings": "centered", "scaling": "idf"}),
    "two sides": ("sides", "link", 33, {"users": 100, "model": "sage"}),
}
AT_ONCE = {
    "classes": ("weights", "node", {"consistency": 1, "hops": 2, "directed": True}),
    "batch norm": ("words", "node", DEEP | {"scaling": "words", "sizes": "added"}),
    "attention": ("bare", "node", DEEP | {"edge_attention": True, "hops": 2}),
    "links": ("bare", "link", DEEP | {"negatives": "all", "links_per_step": 200}),
    "masked": ("weights", "link", {"mask_links": 0.3, "degree_features": True, "directed": True}),
    "centred": ("words", "link", {"link_embeddings": "centered", "scaling": "idf"}),
    "two sides": ("sides", "link", {"users": 100, "model": "sage", "mask_links": 0.2}),
}
STEPS |= {
    f"{case}, at once": (kind, task, None, options | {"batch_size": None})
    for case, (kind, task, options) in AT_ONCE.items()
}


@cache
def lone_steps():
    return steps()


@mock.patch.object(divided_graph, "_USUAL_WIDTH", 10**9)  # so that every hop takes several turns
def steps():
    found = {}
    for case, (kind, task, size, options) in STEPS.items():
        learner = learner_for(graph(kind), task, **SAMPLED | options)
        learner.begin_epoch(0)
        found[case, "loss"] = learner.backward(slice(size), epoch=0, batch=0)
        found[case, "validation"] = learner.validate()
        found |= {(case, name): each for name, each in learner.network.named_buffers()}
        for name, parameter in learner.network.named_parameters():
            gradient, division = parameter.grad.to_dense(), learner.network.division
            is_table = name == "embedding.weight"
            found[case, name] = shares.whole(division, gradient) if is_table else gradient
    return found


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_loss_and_gradients_are_those_of_one_process(count):
    expected = lone_steps()
    for found in in_processes(count, steps):
        assert_all_close(found, expected, atol=2e-6, rtol=1e-4)


def gradients_and_rows_kept(options):
    """Also says whether any fetched rows outlive the forward pass."""
    learner, fetched = learner_for(graph("bare"), "link", dropout=0.5, **options), []

    def answer(lookup, values, original=Lookup.answer):
        rows = original(lookup, values)
        fetched.append(weakref.ref(rows.untyped_storage()))
        return rows

    inputs, divided = learner._all_edges
    with mock.patch.object(Lookup, "answer", answer):
        logits = divided.logits(divided.output(inputs), learner.task.val.nodes)
    are_kept = [storage() is not None for storage in fetched]
    logits.sum().backward()
    return {name: each.grad for name, each in learner.network.named_parameters()}, any(are_kept)


def check_what_backward_keeps():
    assert not gradients_and_rows_kept({})[1]
    found, are_kept = gradients_and_rows_kept({"model": "gat"})
    with mock.patch.object(divided_graph, "checkpoint", lambda function, **_: function()):
        expected, are_kept_otherwise = gradients_and_rows_kept({"model": "gat"})
    assert (are_kept, are_kept_otherwise) == (False, True)
    assert_all_close(found, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_fetched_rows_are_not_kept_and_their_hop_is_repeated_with_its_dropout():
    in_processes(2, check_what_backward_keeps)


def holdings(options):
    of_labels, of_links = (learner_for(graph(k), task, **options) for k, task in PAIR)
    of_links.step(slice(50), epoch=0, batch=0)
    table, data = of_links.network.embedding.weight, of_labels.task.data
    moments = of_links.optimizers[1].state[table]
    estimate = memory.weight_bytes(of_links.task.data, of_links.network.settings, 0)
    rows = len(data.x), len(table), len(moments["exp_avg"]), len(moments["exp_avg_sq"])
    return np.array([*rows, data.topology.matrix.nnz, estimate])


PAIR = ("plain", "node"), ("bare", "link")


@pytest.mark.slow
@pytest.mark.parametrize("options", [SAMPLED, {}], ids=["sampled", "at once"])
def test_each_process_holds_and_estimates_its_share(options):
    whole, parts = holdings(options), np.array(in_processes(3, holdings, options))
    assert parts.sum(0)[:-1].tolist() == whole[:-1].tolist()
    assert (parts < 0.4 * whole).all()


def scalings():
    found = {}
    for kind in ("words", "weights"):
        data = as_dataset(graph(kind), False, True, division=Division.among_all())
        found[kind, "digest"] = torch.tensor([*bytes.fromhex(data.digest())])
        for name in ("balanced", "codes", "rank", "unit", "binary", "words", "idf", "lsa"):
            found[kind, name] = Scaling.fitted(name, data).apply(data, np.arange(240)).to_dense()
    return found


@pytest.mark.slow
def test_scalings_and_digests_are_those_of_the_whole_graph():
    expected = with_small_slices(scalings)
    for found in in_processes(2, with_small_slices, scalings):
        assert_all_close(found, expected, atol=1e-5, rtol=1e-5)


FITS = {
    "chosen form": ("plain", "node", {}),
    "folds": ("words", "node", DEEP | {"folds": 2, "layers": 2}),
    "numbers": ("numbers", "node", {"self_weight": 0.3, "hops": 2, "edge_attention": True}),
    "vectors": ("bare", "node", {"self_weight": 0.0, "consistency": 1}),
    "links": ("weights", "link", {"directed": True}),
    "texts": ("words", "link", {"mask_links": 0.3, "rerank": False}),
    "two sides": ("sides", "link", {"users": 100, "rerank": False}),
    "whole graphs": ("stars", "graph", DEEP | {"batch_size": 2}),
    "two nodes": ("tiny", "node", DEEP),
    "one link": ("tiny", "link", {"mask_links": 0.5}),
    "gil links": ("bare", "link", {"model": "gil", "rerank": False}),
    **{name: ("plain", "node", {"model": name}) for name in ("mlp", "gat", "hybrid-gcn")},
}
WHOLE = {"batch_size": None, "max_batches": None, "epochs": 2}
FITS_AT_ONCE = {
    case: (*FITS[case][:2], FITS[case][2] | WHOLE)
    for case in ("chosen form", "folds", "links", "two nodes", "one link")
}


def numbers_in(value):
    if isinstance(value, dict | list | tuple):
        values = value.values() if isinstance(value, dict) else value
        return [number for each in values for number in numbers_in(each)]
    return [float(value)] if isinstance(value, int | float) else []


def fits(folder, cases):
    found = {}
    for case, (kind, task, options) in cases.items():
        data = graph(kind)
        options = SAMPLED | {"max_batches": 2, "epochs": 1} | options
        if task == "graph":
            del options["neighbors"]
        model = small_fit(data, task, out=folder / case, **options)
        found[case, "figures"] = torch.tensor(numbers_in([model.runs, model.report]))
        found[case, "history"] = model._history.pack()
        if ranks.rank() == ranks.count() - 1:  # any one process can use the model, and the folder
            found[case, "embeddings"] = model.embed(data)
            assert torch.equal(load(folder / case, "cpu").embed(data), found[case, "embeddings"])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("cases", [FITS, FITS_AT_ONCE], ids=["sampled", "at once"])
def test_fit_gives_the_model_and_the_report_of_one_process(tmp_path, cases):
    expected = with_small_slices(fits, tmp_path / "alone", cases)
    *others, last = in_processes(3, with_small_slices, fits, tmp_path / "divided", cases)
    assert_all_close(last, expected, atol=1e-3, rtol=1e-3)
    for found in others:
        assert_all_close(found, {name: last[name] for name in found}, atol=0, rtol=0)


def going_on(folder):
    """Both models learn vectors, and the graph then grows by sixty nodes."""
    found, grown = {}, communities(False, nodes=300)
    for task in ("node", "link"):
        options = SAMPLED | {"max_batches": 2, "epochs": 1}
        small_fit(graph("bare"), task, out=folder / task, hops=1, rerank=False, **options)
        model = small_fit(grown, task, start=folder / task, out=folder / f"{task} grown", **options)
        found[task], found[task, "history"] = model.embed(grown), model._history.pack()
    return found


@pytest.mark.slow
def test_a_run_goes_on_from_a_model_as_one_process_does(tmp_path):
    expected = going_on(tmp_path / "alone")
    for found in in_processes(2, going_on, tmp_path / "divided"):
        assert_all_close(found, expected, atol=1e-3, rtol=1e-3)


def killed_fit(folder, step_of_death, how):
    """The second seed's checkpoints hold every kind of table that has a row for each node."""
    original, calls = Learner.step, iter(range(1000))

    def step(*args):
        if next(calls) == step_of_death and ranks.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "step", step)
        patch.setattr(run, "_CHECKPOINT_PAUSE", 0)
        options = SAMPLED | {"hops": 1, "consistency": 1, "seeds": 2, "max_batches": 2} | how
        model = small_fit(communities(False, 400), out=folder, resume=True, **options)
    return model.networks[0].state_dict(), next(calls)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, WHOLE | {"epochs": 4}], ids=["sampled", "at once"])
def test_after_a_kill_any_number_of_processes_go_on(tmp_path, how):
    expected, steps_in_all = killed_fit(tmp_path / "alone", None, how)
    dying = killed_fit, tmp_path / "run", 7, how
    first, killed, third = outcomes_in_processes(3, *dying, timeout=60)
    assert killed == Failure(-signal.SIGKILL, "")
    assert all("repeat its command with --resume" in other.trace for other in (first, third))
    for steps_left in (steps_in_all - 7, 0):
        for found, steps_taken in in_processes(2, killed_fit, tmp_path / "run", None, how):
            assert steps_taken == steps_left
            assert_all_close(found, expected, atol=1e-4, rtol=1e-3)
    saved = load(tmp_path / "run", "cpu").networks[0].state_dict()
    assert_all_close(saved, found, atol=0, rtol=0)


def graphs_of_their_own():
    """Python orders a set of texts differently in each process, and with it a script's edges."""
    data, own = graph("weights"), torch.Generator().manual_seed(ranks.rank())
    data.edge_weight = data.edge_weight.round()  # so that repeats add up alike in any order
    expected, division = as_dataset(data, True).digest(), Division.among_all()
    order = torch.randperm(data.num_edges, generator=own)
    data.edge_index, data.edge_weight = data.edge_index[:, order], data.edge_weight[order]
    assert as_dataset(data, True, division=division).digest() == expected
    turned = Data(edge_index=data.edge_index.roll(ranks.rank(), 0), num_nodes=data.num_nodes)
    assert (
        as_dataset(turned, False, division=division).digest() == as_dataset(turned, False).digest()
    )
    data.x += 1e-5 * ranks.rank()
    as_dataset(data, True, division=division)
    data.x = torch.randn(data.x.shape, generator=own)
    with pytest.raises(ValueError, match="process 1 was given other features"):
        as_dataset(data, True, division=division)
    data.edge_index = torch.randperm(data.num_nodes, generator=own)[data.edge_index]
    with pytest.raises(ValueError, match="process 1 was given other edges"):
        as_dataset(data, True, division=division)


def test_the_processes_may_list_one_graph_in_any_order_but_not_different_graphs():
    in_processes(2, with_small_slices, graphs_of_their_own)


def test_the_first_vectors_are_drawn_as_one_table(monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 100)
    expected = torch.empty(100, 3).normal_(generator=torch.Generator().manual_seed(0))
    for division in (Division(0, 1), Division(2, 3)):
        torch.manual_seed(0)
        assert_close(
            network._first_vectors(100, 3, division), expected[division.own] * 0.1 / 3**0.5
        )


def refusals():
    found, data = [], graph("plain")
    model = small_fit(data, hops=1, **SAMPLED)
    data.x[7] = 3e38  # only one process owns this node
    dataset = as_dataset(data, False, division=Division.among_all())
    with pytest.raises(FloatingPointError) as error:
        model.embed(replace(dataset, topology=dataset.topology.without(data.edge_index.numpy())))
    found.append(str(error.value))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_bytes", lambda device: 0 if ranks.rank() else 10**12)
        with pytest.raises(MemoryError) as error:
            small_fit(graph("bare"), "link", **SAMPLED)
    data.train_mask = torch.arange(240) % 2 == ranks.rank()
    with pytest.raises(ValueError, match="process 1 was given other data or settings"):
        small_fit(data, **SAMPLED)
    return [*found, str(error.value)]


@pytest.mark.slow
def test_what_goes_wrong_in_one_process_is_raised_in_all():
    first, second = in_processes(2, refusals)
    assert first == second
    assert "not finite" in first[0]
    assert "divide the nodes among more machines" in first[1]


@pytest.mark.parametrize(("examples", "batches"), [(1000, 8), (1025, 3), (4096, 32)])
def test_a_long_epoch_is_shuffled_without_a_list(monkeypatch, examples, batches):
    monkeypatch.setattr(order, "_MOST_SHUFFLED", 10)
    one, other = (
        order.drawn_batches(examples, batches, 128, np.random.default_rng(seed)) for seed in (0, 1)
    )
    drawn, sizes = torch.cat([*one]), [len(batch) for batch in one]
    assert len(drawn.unique()) == sum(sizes) == min(examples, batches * 128)
    assert max(sizes) - min(sizes) <= 1
    assert drawn.max() < examples
    assert abs(np.corrcoef(drawn, np.arange(len(drawn)))[0, 1]) < 0.15
    assert (drawn == torch.cat([*other])).float().mean() < 0.02
