"""`fmgnn-fast reproduce`, on small trees in the format of Disease."""

import json
import math
import sqlite3
import sys
import tomllib
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import torch
from public_files import write_disease
from typer.testing import CliRunner

from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.experiments import centroids, gromov, presets
from fmgnn_fast.app.experiments.runner import Job, Runner
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

SETTINGS = "".join(
    f"""
[{task}]
all = {{ hidden = 4, coreset_size = 4, epochs = 2, score_every = 2, lr = 0.1, dropout = 0.2 }}
search = {{ trials = 3, seeds = 1, fmgnn = {{ hops = 2, consistency = 1.0 }} }}
"""
    for task in ("node", "link")
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in ("NC", "LP"):
        write_disease(tmp_path / "data", kind)
    for name in ("Disease", "Airport"):
        (tmp_path / f"{name}.toml").write_text(SETTINGS)
    monkeypatch.setattr(presets, "TUNED", tmp_path)
    return tmp_path


class Fit(NamedTuple):
    name: str
    seed: int
    settings: Settings  # with the seed 0
    val: float
    test: float
    network: torch.nn.Module
    data: object


@pytest.fixture
def fits(monkeypatch):
    """Each training, as it ends."""
    calls, train = [], Runner.train

    def noted(runner, chosen, *args):
        learner, scores = train(runner, chosen, *args)
        about = chosen.model, chosen.seed, replace(chosen, seed=0)
        calls.append(Fit(*about, scores["val"], scores["test"], learner.network, learner.task.data))
        return learner, scores

    monkeypatch.setattr(Runner, "train", noted)
    return calls


def reproduce(words, status=0):
    for package in ("optuna", "tomli_w") if words.startswith("tune") else ():
        pytest.importorskip(package)
    result = CliRunner().invoke(app, f"reproduce --dataset Disease --device cpu {words}")
    assert result.exit_code == status, (result.stderr, result.exception)
    return result


def rows(text):
    """The cells by the first of their row. A later table's row replaces an earlier one's."""
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| ")]
    return {first.strip(): [cell.strip() for cell in rest] for first, *rest in lines}


@pytest.mark.parametrize("task", ["node", "link"])
def test_scores_are_those_of_train_and_come_with_a_plot(folder, task):
    table = rows(reproduce(f"scores --task {task} --seeds 2").stdout)
    assert len(table) == 1 + 16
    assert rows((folder / "results" / "scores.md").read_text("utf-8")) == table
    assert "hybrid-gcn" in ElementTree.parse(folder / "results" / "scores.svg").getroot().itertext()
    for model in ("hgnn", "hybrid-gcn", "fmgnn-plain", "fmgnn"):
        words = f"train --dataset Disease --task {task} --model {model} --seeds 2 --device cpu"
        result = json.loads(CliRunner().invoke(app, f"{words} --json").stdout)
        assert table[model] == [f"{100 * result['test_mean']:.1f} ± {100 * result['test_std']:.1f}"]


def test_a_stopped_experiment_goes_on_and_repeats_no_run(fits, monkeypatch):
    words, noted = "scores --task link --model mlp,gcn --seeds 2", Runner.train
    expected = rows(reproduce(f"{words} --out whole").stdout)
    fits.clear()

    def stops_at_the_fourth(*args, **options):
        if len(fits) == 3:
            raise KeyboardInterrupt
        return noted(*args, **options)

    monkeypatch.setattr(Runner, "train", stops_at_the_fourth)
    reproduce(words, status=130)
    assert rows(reproduce(f"{words} --no-compute").stdout) == expected | {"gcn": [""]}
    monkeypatch.setattr(Runner, "train", noted)
    assert rows(reproduce(words).stdout) == expected
    assert [call[:2] for call in fits] == [("mlp", 0), ("mlp", 1), ("gcn", 0), ("gcn", 1)]


def test_a_graph_that_cannot_be_had_costs_only_its_cells():
    result = reproduce("scores --dataset airport,Disease --task node --model mlp --seeds 1", 1)
    airport, disease = rows(result.stdout)["mlp"]
    assert (airport, "±" in disease) == ("", True)
    assert "cannot download Airport" in result.stderr


def test_manifolds_runs_each_subset_and_no_fusion(fits):
    table = rows(reproduce("manifolds --model fmgnn --seeds 1").stdout)
    subsets = [(0,), (-1,), (1,), (0, -1), (0, 1), (-1, 1), (0, -1, 1), (0, -1, 1)]
    assert [fit.network.gnn.curvatures for fit in fits] == subsets
    assert [fit.settings.fusion for fit in fits] == [True] * 7 + [False]
    assert table["H + S"] == [f"{100 * fits[5].test:.1f} ± 0.0"]


def test_coreset_runs_each_size(fits):
    table = rows(reproduce("coreset --seeds 1").stdout)
    assert [len(fit.network.gnn.readout.coreset) for fit in fits] == list(range(10, 101, 10))
    assert table["K = 30"] == [f"{100 * fits[2].test:.1f} ± 0.0"]


def test_stability_reseeds_one_part_at_a_time(fits):
    offsets = rows(reproduce("stability --seeds 2").stdout.split("\n\n")[0])
    del offsets["centroid offset"]
    assert len(offsets) == 10
    assert all(float(offset) > 0 for (offset,) in offsets.values())
    first, _, *reseeded = (fit.data.x for fit in fits if fit.name == "hybrid-gcn")
    changed = [(x != first).any(0).view(3, 4).any(1).tolist() for x in reseeded]
    assert changed == torch.eye(3, dtype=torch.bool).tolist()


def test_the_ablation_joins_gcn_and_the_plain_model_and_takes_no_test_score(fits, monkeypatch):
    reproduce("scores --task node --model gcn,fmgnn-plain --seeds 1")
    outputs, validate = [], Learner.validate

    def noted(learner):
        outputs.append(learner.network.eval()(*learner._all_edges).sum().item())
        return validate(learner)

    monkeypatch.setattr(Learner, "validate", noted)
    monkeypatch.delattr(Learner, "exact_guesses")
    table = rows(reproduce("ablation --seeds 1").stdout)
    ends = table["a GCN"], table["+ attention: fmgnn-plain"]
    assert ends == tuple([f"{100 * fit.val:.1f} ± 0.0"] for fit in fits)
    assert len(set(outputs)) == len(table) - 2  # each row is a model of its own


@pytest.mark.parametrize(("curvature", "unit"), [(None, 1), (-1.0, 2), (1.0, 2)])
def test_the_centroid_offset_of_runs_on_a_line(curvature, unit):
    runs = [torch.tensor([[middle - 0.1, 0], [middle + 0.1, 0]]) for middle in (0, 0.2, 0.6)]
    points, scales = zip(
        *(centroids.centroid_and_scale(run, curvature) for run in runs), strict=True
    )
    assert scales == pytest.approx([0.1 * unit] * 3)
    offset = centroids.normalized_offset([p.tolist() for p in points], list(scales), curvature)
    assert offset == pytest.approx((0.2 + 0.6 + 0.4) / 3 / 0.1)


@pytest.mark.parametrize("length", [4, 8, 20])
def test_delta_of_a_ring_is_a_quarter_of_its_length(length):
    """Two more nodes lie apart from the ring."""
    ring = torch.stack([torch.arange(length), torch.arange(length).roll(1)])
    graph = Topology.from_edges(ring.numpy() + 2, None, length + 2, directed=False)
    assert gromov.sampled_deltas(graph, nodes=50, quadruples=50_000).max() == length / 4


def test_delta_of_a_tree_is_zero():
    assert rows(reproduce("delta").stdout)["largest δ"] == ["0.0"]


def tuned(out, task="node"):
    return tomllib.loads((out / "settings" / "Disease.toml").read_text("utf-8"))[task]


def test_tuning_gives_each_model_its_trials_and_keeps_the_best_on_validation(folder, fits):
    reproduce("tune --task node --model gcn,sgcn --trials 4")
    assert [call[0] for call in fits] == ["gcn"] * 4 + ["sgcn"] * 4
    best = max(fits[:4], key=lambda call: call.val)
    assert presets.from_entries(tuned(folder / "results"), "gcn") == best[2]
    table = rows(reproduce("scores --task node --model gcn --seeds 1").stdout)
    assert table["gcn"] == [f"{100 * best.test:.1f} ± 0.0"]
    reproduce("tune --task node --model gcn,sgcn")
    assert len(fits) == 8


@pytest.mark.parametrize("model", ["gcn", "fmgnn"])
def test_the_two_best_trials_of_any_model_meet_again_on_more_seeds(folder, fits, model):
    (folder / "Disease.toml").write_text(SETTINGS.replace("seeds = 1", "seeds = 2"))
    reproduce(f"tune --task link --model {model}")
    assert [seed for _, seed, *_ in fits] == [0, 0, 0, 1, 1]
    first = {fit.settings: fit.val for fit in fits[:3]}
    totals = {fit.settings: first[fit.settings] + fit.val for fit in fits[3:]}
    assert list(totals) == sorted(first, key=first.get, reverse=True)[:2]
    chosen = presets.from_entries(tuned(folder / "results", "link"), model)
    assert chosen == max(totals, key=totals.get)


def test_a_search_keeps_what_another_wrote_in_the_meantime(folder, monkeypatch):
    fit = Runner.train

    def after_another_search(*args, **options):
        monkeypatch.setattr(Runner, "train", fit)
        reproduce("tune --task link --model mlp --trials 1")
        return fit(*args, **options)

    monkeypatch.setattr(Runner, "train", after_another_search)
    reproduce("tune --task node --model gcn --trials 1")
    assert "gcn" in tuned(folder / "results")
    assert "mlp" in tuned(folder / "results", "link")


def test_features_are_scaled_once_and_as_train_scales_them(folder, fits):
    (folder / "Disease.toml").write_text(SETTINGS.replace("lr = 0.1", "scaling = 'rank'"))
    reproduce("scores --task link --model gcn --seeds 2")
    first, second = fits
    assert first.network.scaling.of_all(first.data) is second.network.scaling.of_all(second.data)
    words = "train --dataset Disease --task link --model gcn --seeds 2 --device cpu --json"
    result = json.loads(CliRunner().invoke(app, words).stdout)
    assert result["test_runs"] == pytest.approx([first.test, second.test], abs=1e-6)


@pytest.mark.parametrize("package", ["optuna", "tomli_w"])
def test_tuning_without_its_extra_names_it_before_any_work(folder, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "fmgnn_fast.app.experiments.tuning", raising=False)
    monkeypatch.delattr("fmgnn_fast.app.experiments.tuning", raising=False)
    result = CliRunner().invoke(app, "reproduce tune --dataset Disease")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "fmgnn-fast[tune]" in result.stderr
    assert not (folder / "results").exists()


def test_tuning_never_reads_a_test_score(folder, monkeypatch):
    words, fit = "tune --task node --model gcn-extras,fmgnn", Runner.train
    reproduce(words)

    def without_a_test_score(*args):
        learner, scores = fit(*args)
        return learner, scores | {"test": math.nan}

    monkeypatch.setattr(Runner, "train", without_a_test_score)
    reproduce(f"{words} --out blind")
    assert tuned(folder / "blind") == tuned(folder / "results")
    assert tuned(folder / "blind")["gcn-extras"]["consistency"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table", "scores"),
        ("scores --dataset Kora", "unknown dataset 'Kora'"),
        ("scores --model gin", "scores has no model 'gin'"),
        ("manifolds --model gcn", "it takes fmgnn-plain"),
        ("scores --trials 3", "--trials is for tune"),
        ("delta --seeds 3", "delta takes no --seeds"),
        ("tune --no-compute", "--no-compute"),
        ("stability --seeds 1", "2 or more seeds"),
        ("scores --out Disease.toml", "Disease.toml"),
    ],
)
def test_a_mistake_gets_a_message(words, message):
    assert message in reproduce(words, 2 if words == "table" else 1).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[node", "Disease.toml"),
        ("[node.gcn]", "Disease.toml"),
        (SETTINGS + "gcn = { speed = 1 }", "unknown settings for gcn: speed"),
        (SETTINGS + "gcn = { lr = 'high' }", "lr must be a number"),
    ],
)
def test_bad_settings_are_named(folder, text, message):
    (folder / "Disease.toml").write_text(text)
    assert message in reproduce("scores --task link --model gcn", 1).stderr


def test_runs_keep_the_keys_that_older_journals_have():
    settings = replace(presets.from_entries({"all": {"lr": 0.1}}, "fmgnn-plain"), seed=2)
    about = {"model": "fmgnn", "settings": {"attention": "paper", "lr": 0.1}, "seed": 2}
    assert Job(settings, 3).described() == about | {"split_seed": 3, "parts": []}


def test_results_keep_their_modes(folder):
    words = "--task link --model mlp"
    commands = f"tune {words}", f"scores {words} --seeds 1"
    list(map(reproduce, commands))
    files = [file for file in (folder / "results").rglob("*") if file.is_file()]
    for file in files:
        file.chmod(0o600)
    list(map(reproduce, commands))
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 4


def test_a_journal_that_cannot_be_used_is_named_and_left_alone(folder):
    journal = folder / "runs.sqlite"
    with closing(sqlite3.connect(journal)) as connection:
        connection.execute("PRAGMA user_version = 2")
    assert "later release" in reproduce("delta --out .", 1).stderr
    journal.write_text("notes")
    assert "cannot use runs.sqlite" in reproduce("delta --out .", 1).stderr
    assert journal.read_text() == "notes"
