"""The commands, as a user runs them."""

import errno
import json
import os
import pickle
import re
import statistics
import subprocess
import sys

import numpy as np
import pytest
import typer
from training_helpers import kill_at
from typer.testing import CliRunner

from fmgnn_fast import __version__, load
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.train import memory
from fmgnn_fast.app.train.learner import Learner

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

SMALL = "--hidden 4 --coreset-size 5 --device cpu"


def run(words, *more, **env):
    return CliRunner().invoke(app, [*words.split(), *map(str, more)], env=env)


@pytest.fixture
def root(tmp_path):
    """Planetoid's files for 30 training nodes, the 500 validation nodes it assumes, and 70 more."""
    data = generate(600, 3000, features=24, classes=3, words=6)
    x, y = data.x.to_dense().numpy(), np.eye(3)[data.y]
    graph = {node: [] for node in range(600)}
    for source, target in data.edge_index.T.tolist():
        graph[source].append(target)
    parts = {
        "x": x[:30],
        "allx": x[:530],
        "tx": x[530:],
        "y": y[:30],
        "ally": y[:530],
        "ty": y[530:],
    }
    for name in ("Cora", "CiteSeer", "PubMed"):
        raw = tmp_path / name / "raw"
        raw.mkdir(parents=True)
        for part, value in (parts | {"graph": graph}).items():
            (raw / f"ind.{name.lower()}.{part}").write_bytes(pickle.dumps(value))
        (raw / f"ind.{name.lower()}.test.index").write_text(
            "".join(f"{i}\n" for i in range(530, 600))
        )
    return tmp_path


def learned(words, root):
    """The command's JSON, once its score has beaten both chance and the untrained model's."""
    untrained, result = (
        json.loads(run(f"train {words} {steps} --device cpu --json --root", root).stdout)
        for steps in ("--epochs 1 --lr 0", "--epochs 30 --lr 0.05")
    )
    chance, margin = {"node": (1 / 3, 0.15), "link": (0.5, 0.03)}[result["task"]]
    assert max(chance, untrained["test_mean"]) + margin < result["test_mean"] <= 1
    return result


@pytest.mark.parametrize(("task", "metric"), [("node", "accuracy"), ("link", "auc")])
@pytest.mark.parametrize("dataset", ["Cora", "citeseer", "PubMed"])
def test_train_prints_one_json_object(root, dataset, task, metric):
    result = learned(
        f"--dataset {dataset} --task {task} --seeds 2 --hidden 8 --coreset-size 8", root
    )
    assert (result["metric"], result["backend"], len(result["test_runs"])) == (metric, "cpu", 2)
    assert result["test_mean"] == statistics.fmean(result["test_runs"])
    assert result["test_std"] == statistics.pstdev(result["test_runs"])


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("model", ["gat", "hybrid-gcn"])
def test_train_takes_a_rival_and_further_settings(root, model, task):
    words = f"--dataset Cora --model {model} --task {task} --hidden 8"
    result = learned(f"{words} --settings scaling=idf,radius=1.5", root)
    assert (result["model"], result["settings"]["radius"]) == (model, 1.5)


def test_a_public_graph_takes_batches_and_a_folder_and_resumes(root, monkeypatch):
    words = f"train --dataset Cora --seed 3 --seeds 2 --epochs 2 --batch-size 16 --json {SMALL}"
    expected, more = run(words, "--root", root).stdout, ["--root", root, "--out", root / "model"]
    kill_at(monkeypatch, Learner, "step", 5, KeyboardInterrupt)
    stopped = run(words, *more)
    assert (stopped.exit_code, stopped.stderr.splitlines()[-1]) == (130, "Interrupted.")
    assert run(words, *more, "--resume").stdout == expected
    assert [one["test"] for one in load(root / "model").runs] == json.loads(expected)["test_runs"]


@pytest.mark.parametrize("model", ["fmgnn-plain", "gat", "hybrid-gcn"])
def test_files_take_any_model_with_settings_and_seeds(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"n{i},{i % 2 + i / 999},{i % 5},c{i % 2}\n" for i in range(60))
    (tmp_path / "n.csv").write_text(f"id,a,b,kind\n{rows}")
    (tmp_path / "e.csv").write_text("".join(f"n{i},n{i + 2}\n" for i in range(58)))
    files = "--edges e.csv --nodes n.csv --device cpu"
    words = f"--model {model} --seeds 2 --epochs 25 --lr 0.05 --hidden 4 --settings consistency=1"
    assert "± " in run(f"train {files} --label kind --out model {words}").stdout
    assert run(f"predict model {files} --out labels.csv").exit_code == 0
    labels = [line.split(",")[1] for line in (tmp_path / "labels.csv").read_text().splitlines()]
    assert labels[1:] == ["c0", "c1"] * 30


def test_warnings_stand_on_their_own_lines_whatever_the_rank_is_called(tmp_path, monkeypatch):
    words, env = f"train --epochs 2 {SMALL} --out", {"RANK": "1", "WORLD_SIZE": "2"}
    kill_at(monkeypatch, Learner, "step", 1, KeyboardInterrupt)
    assert "holds no checkpoint" in run(words, tmp_path, "--resume", **env).stderr
    lines = run(words, tmp_path, **env).stderr.splitlines()
    assert any(line.startswith(f"Warning: {tmp_path} held the checkpoint") for line in lines)


def test_the_estimate_of_memory_can_be_overridden(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**6)
    assert "--no-check-memory" in run(f"train --epochs 1 {SMALL}").stderr
    assert run(f"train --epochs 1 --no-check-memory {SMALL}").exit_code == 0


@pytest.mark.parametrize(
    "words", ["train", "demo", "profile generated", "reproduce delta --dataset generated"]
)
@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (OSError(errno.ENOSPC, "No space left"), 1, "Error: [Errno 28] No space left"),
        (MemoryError(), 1, "Error: out of memory"),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_the_machines_troubles_get_one_line(words, error, status, line, monkeypatch):
    def fail(*args):
        raise error

    monkeypatch.setattr("fmgnn_fast.app.cli._common.backend_for", fail)
    result = run(words)
    assert (result.exit_code, result.stderr) == (status, f"{line}\n")


def test_the_links_of_a_graph_with_even_classes_are_reported_without_them(root):
    result = run(f"train --task link --dataset Cora --epochs 1 {SMALL} --root", root)
    assert result.exit_code == 0, result.exception
    assert "Adamic-Adar" in result.stdout


def test_train_needs_no_data_and_names_its_back_end():
    result = run(f"train --epochs 1 --curvatures -1,0.5 {SMALL}", FMGNN_BACKEND="reference")
    assert "generated: test accuracy" in result.stdout
    assert "back end: reference" in result.stdout


@pytest.mark.slow
def test_the_module_runs_from_another_folder(root):
    command = [sys.executable, "-m", "fmgnn_fast", "train", "--dataset", "Cora", "--root", "."]
    command += ["--json", "--epochs", "2", *SMALL.split()]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["dataset"] == "Cora"
    assert "Warning" not in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton has no wheel for this platform")
def test_the_variables_alone_train_on_triton_as_on_the_reference():
    script = """
import json, fmgnn_fast, torch
from fmgnn_fast.app.data import generated
from fmgnn_fast.app.train import settings
from fmgnn_fast.app.experiments import timing
data = generated.generate(16, 60, features=6, classes=3)
def losses():
    step = timing.fused_step(data, settings.Settings(4, coreset_size=5, lr=0.05))
    return fmgnn_fast.backend_for(data.x), [float(step()) for _ in range(4)]
print(json.dumps(dict([losses(), fmgnn_fast.use_backend("reference")(losses)()])))
"""
    env = os.environ | {"TRITON_INTERPRET": "1", "FMGNN_BACKEND": "triton"}
    losses = json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    assert losses["triton"] == pytest.approx(losses["reference"], rel=1e-4)
    assert losses["triton"][-1] < losses["triton"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --dataset Kora", "Cora, CiteSeer, PubMed"),
        ("train --dataset Cora --root missing", "missing/Cora/raw must hold"),
        ("train --task edge", "--task"),
        ("train --task graph", "need --graphs and --label"),
        ("train --model resnet", "choose one of fmgnn"),
        ("train --model gcn --curvatures 1", "gcn has no setting curvatures"),
        ("train --settings speed=1", "unknown setting 'speed'"),
        ("train --settings fusion=no", "fusion must be true or false"),
        ("train --settings scaling=log", "unknown scaling 'log'"),
        ("train --settings mask_links=1", "mask_links must be below 1"),
        ("train --seeds 0", "--seeds"),
        ("train --device tpu", "--device"),
        ("train --device cuda:99", "--device"),
        ("train --curvatures a,b", "--curvatures"),
        ("train --curvatures inf", "curvatures"),
        ("train --dropout 2", "dropout"),
        ("train --epochs 0", "epochs"),
        ("train --lr nan", "lr"),
        (f"train --lr 1e38 {SMALL}", "diverged"),
        ("profile nothing.csv", "no file nothing.csv"),
        ("profile Cora --nodes 9", "give one graph"),
        ("profile --nodes 9 --trace .", "cannot write"),
        ("profile --hidden 1000000", "hidden must be at most 16,384"),
        ("train --hops 1000000000", "hops must be at most 10,000"),
        ("train --edges none.csv --hidden 1000000", "hidden must be at most 16,384"),
        ("train --coreset-size 10000", "coreset_size must be at most 4,096"),
        ("train --edges e.csv --dataset Cora", "cannot be used with --edges"),
        ("train --nodes n.csv", "--nodes needs --edges"),
        ("train --weight w", "--weight needs --edges"),
        ("train --resume", "--resume needs --out"),
        ("train --neighbors 3", "--neighbors needs --batch-size"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(words)
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code != 0
    assert message in result.stderr


def test_a_damaged_data_set_and_an_unknown_back_end_are_named(root):
    (root / "Cora" / "raw" / "ind.cora.allx").write_bytes(b"")
    assert "cannot read Cora" in run("train --dataset Cora --root", root).stderr
    assert "FMGNN_BACKEND" in run("train", FMGNN_BACKEND="tpu").stderr


def test_demo():
    result = run("demo --epochs 2 --device cpu")
    assert "2/2" in result.stderr
    for text in ("Test accuracy", "plain PyTorch", "back end cpu"):
        assert text in result.stdout


def test_check(monkeypatch):
    """Triton's interpreter is slow, and the parity suite has it."""
    monkeypatch.setattr("fmgnn_fast.backends.triton.unavailable_reason", lambda device: "it is off")
    result = run("check --device cpu")
    assert (result.exit_code, "cpu: ok" in result.stdout) == (0, True)


def test_the_list_of_commands_has_whole_sentences():
    assert "..." not in run("--help").stdout.partition("Commands:")[2]


def test_version():
    assert run("--version").stdout == f"fmgnn-fast {__version__}\n"


def test_the_help_of_train_has_groups_and_defaults():
    text = " ".join(run("train --help").stdout.split())
    assert re.search(
        r"Your own graph: --edges .* The network: --hidden [^-]* chosen for the graph",
        text.replace("(", " "),
    )


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_option_has_a_whole_sentence(name):
    for option in typer.main.get_command(app).commands[name].params:
        assert re.fullmatch(r"[A-Z]\S*( \S+){2,}\.", option.help), option.name


@pytest.mark.parametrize(
    ("graph", "size"),
    [
        ("--nodes 50 --edges 200", "50 nodes, 200 edges"),
        ("Cora", "600 nodes"),
        ("e.csv --source 1 --target 2 --encoding cp1252", "3 nodes"),
    ],
)
def test_profile(root, monkeypatch, graph, size):
    monkeypatch.chdir(root)
    (root / "e.csv").write_text("a,b\nb,c\n")
    result = run(f"profile {graph} --root . --trace trace.json --dropout 0.5 {SMALL}")
    for text in (size, "fuse_aggregate_backward", "coreset_logits", "dropout_linear", "GB/s"):
        assert text in result.stdout
    events = json.loads((root / "trace.json").read_text())["traceEvents"]
    assert "fmgnn_fast::fuse_aggregate" in {event["name"] for event in events}


def test_a_trace_replaces_no_model_and_keeps_the_mode_of_its_file(tmp_path):
    run(f"train --epochs 1 {SMALL} --out", tmp_path)
    words, trace = f"profile --nodes 9 --steps 1 {SMALL} --trace", tmp_path / "trace.json"
    assert run(words, tmp_path / "model.json").exit_code == 1
    assert load(tmp_path).task == "node"
    trace.touch(0o600)
    assert run(words, trace).exit_code == 0
    assert (trace.stat().st_mode & 0o777, trace.stat().st_size > 0) == (0o600, True)
