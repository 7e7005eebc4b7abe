"""A run's folder: saved models, damage, checkpoints and resuming; and several processes."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from processes import torchrun
from training_helpers import Killed, communities, kill_at, learner_for, small_fit

from fmgnn_fast import embed, load
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.files import folder
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import ALONE
from fmgnn_fast.app.train.learner import Learner


@pytest.fixture(autouse=True)
def a_checkpoint_at_each_step(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)


@pytest.fixture(scope="module")
def trained():
    return small_fit(communities())


def test_a_saved_model_gives_the_same_answers_and_checks_the_graph(trained, tmp_path):
    trained.save(tmp_path)
    model = load(tmp_path, "cpu")
    assert model.scores == trained.scores
    assert torch.equal(model.embed(communities(nodes=30)), trained.embed(communities(nodes=30)))
    with pytest.raises(ValueError, match="takes 5 features, and the graph has none"):
        model.predict(communities(features=False))
    with pytest.raises(ValueError, match="cannot suggest links"):
        model.new_links(communities(), 1)


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text, tensors: text.unlink(), "has no model.json"),
        (lambda text, tensors: text.write_text("{"), "damaged: model.json is not"),
        (lambda text, tensors: text.write_text("[]"), "damaged: model.json is not"),
        (lambda text, tensors: rewrite(text, '"hops": 1', '"hops": 2'), "damaged: model.json does"),
        (lambda text, tensors: rewrite(text, 'version": 3', 'version": 4'), "version 4.*upgrade"),
        (lambda text, tensors: tensors.unlink(), "safetensors is missing"),
        (lambda text, tensors: os.truncate(tensors, 999), "safetensors does not match"),
    ],
)
def test_a_damaged_or_later_folder_is_named(trained, tmp_path, damage, message):
    trained.save(tmp_path)
    damage(tmp_path / "model.json", *tmp_path.glob("*.safetensors"))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_files_of_others_are_left_alone(trained, tmp_path):
    (tmp_path / "model.json").write_text("{}")
    with pytest.raises(ValueError, match="is not a file of fmgnn-fast"):
        trained.save(tmp_path)
    assert (tmp_path / "model.json").read_text() == "{}"


def forge(slot, change):
    """Changes what a folder holds, and gives it matching checksums."""
    content, tensors = slot.read()
    change(content, tensors)
    slot.write({k: v for k, v in content.items() if k != "tensors_sha256"}, tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, t: c["settings"].update(hops=10**9), "hops must be at most"),
        (lambda c, t: c["settings"].update(hidden=10**6), "hidden must be at most"),
        (lambda c, t: c["settings"].update(coreset_size=10_000), "coreset_size must be at most"),
        (lambda c, t: c["settings"].update(hidden=16_000, layers=50), "size mismatch"),
        (lambda c, t: c["settings"].update(scaling="lsa"), "not those of lsa"),
        (lambda c, t: c.update(features=None, nodes=10**12), "damaged"),
        (lambda c, t: c.update(classes=10**9), "classes must be at most"),
        (lambda c, t: c.update(labels=["a"]), "a text for each class"),
        (lambda c, t: c.update(reports=[{"test_count": "many"}]), "damaged"),
        (lambda c, t: t.update({"reranker.offset": torch.zeros(())}), "damaged"),
        (lambda c, t: c.pop("scores"), "lacks 'scores'"),
        (lambda c, t: t["gnn.head.bias"].fill_(torch.nan), "finite"),
        (lambda c, t: t.update({"scaling.mean": torch.zeros(4)}), "not those of balanced"),
    ],
)
def test_contents_that_no_run_can_have_saved_are_refused(trained, tmp_path, change, message):
    trained.save(tmp_path)
    forge(Slot(tmp_path, "model"), change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def killed_fit(monkeypatch, step, *args, **options):
    with monkeypatch.context() as patch:
        kill_at(patch, Learner, "step", step)
        with pytest.raises(Killed):
            small_fit(*args, **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda c, t: t.update({"optimizer0/0.exp_avg": torch.zeros(3)}),
        lambda c, t: t.pop("network/gnn.head.bias"),
        lambda c, t: c["progress"].update(batch=7),
        lambda c, t: c["progress"].update(epoch="1"),
    ],
)
def test_a_checkpoint_that_no_run_can_have_saved_is_refused(tmp_path, monkeypatch, change):
    killed_fit(monkeypatch, 1, communities(), out=tmp_path)
    forge(Slot(tmp_path, "checkpoint"), change)
    with pytest.raises(ValueError, match=r"checkpoint in .* is damaged"):
        small_fit(communities(), out=tmp_path, resume=True)


def test_a_kill_at_any_write_leaves_a_whole_model_and_resumes(trained, tmp_path, monkeypatch):
    data = communities()
    old, new = trained.embed(data), small_fit(data, seed=1).embed(data)
    for call in range(12):  # two checkpoints and the model, before and after each of two moves
        trained.save(out := tmp_path / str(call))
        with monkeypatch.context() as patch:
            kill_at(patch, folder, "_sync", call)
            with pytest.raises(Killed):
                small_fit(data, seed=1, out=out)
        assert torch.equal(load(out, "cpu").embed(data), new if call == 11 else old)
        small_fit(data, seed=1, out=out, resume=(out / "checkpoint.json").exists())
        assert torch.equal(load(out, "cpu").embed(data), new)
        assert len(list(out.iterdir())) == 2


@pytest.mark.parametrize(
    ("task", "features", "options", "steps"),
    [
        ("node", True, {"epochs": 9, "consistency": 1, "score_every": 2}, 9),
        ("link", False, {"epochs": 9, "mask_links": 0.3, "negatives": "all"}, 9),
        ("link", False, {"epochs": 3, "batch_size": 64, "max_batches": 3, "mask_links": 0.5}, 9),
        ("node", True, {"epochs": 3, "batch_size": 64, "consistency": 1, "fusion": False}, 9),
        ("link", True, {"epochs": 4, "seeds": 3}, 12),
        ("node", True, {"epochs": 2, "seeds": 2, "model": "hybrid-gcn"}, 16),
        ("node", True, {"epochs": 2, "seeds": 2, "folds": 2}, 12),
        ("node", True, {"epochs": 1, "folds": 2, "model": "hybrid-gcn"}, 12),
    ],
)
def test_a_resumed_run_ends_on_the_same_model(
    tmp_path, monkeypatch, task, features, options, steps
):
    data = communities(features)
    whole = small_fit(data, task, **options)
    options = options | {"out": tmp_path, "resume": True}
    for more_steps in (steps - 5, 2):
        killed_fit(monkeypatch, more_steps, data, task, **options)
    with pytest.raises(ValueError, match="unfinished run"):
        load(tmp_path)
    with pytest.raises(ValueError, match="began with other lr"):
        small_fit(data, task, lr=0.5, **options)
    kill_at(monkeypatch, Learner, "step", 3)  # only the missing steps may be taken
    for _ in range(2):
        resumed = small_fit(data, task, **options)
        assert (resumed.scores, resumed.runs) == (whole.scores, whole.runs)
        assert resumed.report == whole.report
        assert torch.equal(resumed.embed(data), whole.embed(data))


def test_a_run_that_does_not_resume_keeps_the_checkpoint_aside(tmp_path, monkeypatch, caplog):
    data = communities()
    killed_fit(monkeypatch, 1, data, out=tmp_path)
    with pytest.raises(ValueError, match="two or more different labels"):
        small_fit(data.clone().update({"y": data.y * 0}), out=tmp_path)
    assert (tmp_path / "checkpoint.json").exists()
    small_fit(data, seed=1, out=tmp_path)
    (aside,) = tmp_path.glob("*/checkpoint.json")
    assert str(aside.parent) in caplog.text
    kill_at(monkeypatch, Learner, "step", 1)
    small_fit(data, out=aside.parent, resume=True)


def embed_path(**options):
    options = {"epochs": 1, "space": "H2", "baseline": False, "device": "cpu"} | options
    return embed(torch.tensor([[1, 2], [0, 1]]), "hierarchy", **options)


@pytest.mark.parametrize(
    ("held", "resumed", "message"),
    [
        ("embedding", "embedding", "a finished embedding with other seed"),
        ("network", "embedding", "a finished network:"),
        ("embedding", "network", "a finished embedding:"),
        ("network", "network", "a finished network with other seed"),
        ("checkpoint", "embedding", r"another kind of result \(network\)"),
    ],
)
def test_resuming_never_replaces_another_run(tmp_path, monkeypatch, held, resumed, message):
    runs = {"embedding": embed_path, "network": partial(small_fit, communities())}
    runs["checkpoint"] = partial(killed_fit, monkeypatch, 1, communities())
    runs[held](out=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        runs[resumed](out=tmp_path, seed=1, resume=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_kind_of_result_from_a_later_release_is_named(tmp_path):
    Slot(tmp_path, "model").write({"kind": "forest"}, {})
    with pytest.raises(ValueError, match=r"kind of result \(forest\).*upgrade"):
        load(tmp_path)


def test_a_folder_has_one_writer(trained, tmp_path, monkeypatch):
    step, errors = Learner.step, []

    def step_beside_other_writers(*args):
        monkeypatch.setattr(Learner, "step", step)
        with ThreadPoolExecutor(1) as other:
            errors.append(other.submit(small_fit, communities(), out=tmp_path).exception())
            errors.append(other.submit(trained.save, tmp_path).exception())
        return step(*args)

    monkeypatch.setattr(Learner, "step", step_beside_other_writers)
    small_fit(communities(), seed=7, out=tmp_path)
    assert ["another run is writing" in str(error) for error in errors] == [True, True]
    assert json.loads((tmp_path / "model.json").read_text())["settings"]["seed"] == 7


def test_a_lone_process_saves_whatever_its_environment_calls_its_rank(tmp_path, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "1000000")
    assert small_fit(communities(), out=tmp_path).scores == load(tmp_path).scores


# Several processes. Each runs this file as a script.


def gradients_and_fits(out):
    data, results = communities(), {}
    sampled = {"batch_size": 300, "neighbors": 2, "dropout": 0}
    fits = [small_fit(data, epochs=1, dropout=0, seeds=2) for _ in range(3)]
    fits.append(small_fit(data, "link", out=out, resume=True, **sampled))
    assert load(out, "cpu").scores == fits[-1].scores
    for number, (task, features, size, options) in enumerate(
        [
            ("node", True, 33, sampled | {"consistency": 1}),
            ("link", False, 33, sampled),
            ("node", True, 1, sampled),
            ("link", True, None, {"dropout": 0, "negatives": "all"}),
        ]
    ):
        learner = learner_for(communities(features), task, **options)
        learner.backward(slice(size), epoch=0, batch=0)
        for name, parameter in learner.network.named_parameters():
            division = learner.network.division if name == "embedding.weight" else ALONE
            results[f"{number} {name}"] = shares.whole(division, parameter.grad.to_dense())
    return results, [model.embed(data) for model in fits]


@pytest.mark.slow
def test_two_processes_have_the_gradients_of_one_on_the_joined_batch(tmp_path):
    launched = torchrun(2, __file__, tmp_path)
    assert launched.returncode == 0, launched.stderr
    gradients, embeddings = gradients_and_fits(tmp_path / "alone")
    for rank in range(2):
        shared, fitted = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(shared, gradients, atol=1e-6, rtol=1e-4)
        torch.testing.assert_close(fitted, embeddings, atol=1e-4, rtol=1e-3)
    assert torch.equal(load(tmp_path / "model", "cpu").embed(communities()), fitted[-1])


if __name__ == "__main__":
    found = gradients_and_fits(Path(sys.argv[1], "model"))
    assert ranks.count() == 2
    torch.save(found, Path(sys.argv[1], f"{ranks.rank()}.pt"))
