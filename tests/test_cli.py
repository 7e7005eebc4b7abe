"""The commands, as a user runs them."""

import json
import os
import pickle
import statistics
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from fmgnn_fast.backends import OPS
from fmgnn_fast.cli import app
from fmgnn_fast.data.generated import generate
from fmgnn_fast.diagnostics import parity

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


@pytest.mark.parametrize(("task", "metric"), [("node", "accuracy"), ("link", "auc")])
@pytest.mark.parametrize("dataset", ["Cora", "citeseer", "PubMed"])
def test_train_prints_one_json_object(root, dataset, task, metric):
    words = f"train --dataset {dataset} --task {task} --seeds 2 --epochs 5 --json {SMALL} --root"
    result = json.loads(run(words, root).stdout)
    assert (result["metric"], result["backend"], len(result["test_runs"])) == (metric, "cpu", 2)
    assert 0 < result["test_mean"] == statistics.fmean(result["test_runs"]) <= 1
    assert result["test_std"] == statistics.pstdev(result["test_runs"])


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("model", ["gat", "hybrid-gcn"])
def test_train_takes_a_rival_and_further_settings(root, model, task):
    words = f"train --dataset Cora --model {model} --task {task} --hidden 4 --epochs 2 --json"
    result = json.loads(run(f"{words} --settings scaling=idf,radius=1.5 --root", root).stdout)
    assert (result["model"], result["settings"]["radius"]) == (model, 1.5)
    assert 0 < result["test_mean"] <= 1


def test_train_needs_no_data_and_names_its_back_end():
    result = run(f"train --epochs 1 --curvatures -1,0.5 {SMALL}", FMGNN_BACKEND="reference")
    assert "generated: test accuracy" in result.stdout
    assert "back end: reference" in result.stdout


def test_the_module_runs_from_another_folder(root):
    command = [sys.executable, "-m", "fmgnn_fast", "train", "--dataset", "Cora", "--root", "."]
    command += ["--json", "--epochs", "2", *SMALL.split()]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["dataset"] == "Cora"
    assert "Warning" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has no wheel for this platform")
def test_the_variables_alone_train_on_triton_as_on_the_reference():
    script = """
import json, fmgnn_fast, torch
from fmgnn_fast.data import generated
from fmgnn_fast.training import settings
from fmgnn_fast.diagnostics import steps
data = generated.generate(16, 60, features=6, classes=3)
def losses():
    step = steps.fused_step(data, settings.Settings(4, coreset_size=5, lr=0.05))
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
        ("train --task graph", "--task"),
        ("train --model gil", "choose one of fmgnn"),
        ("train --model gcn --curvatures 1", "gcn has no setting curvatures"),
        ("train --settings speed=1", "unknown setting 'speed'"),
        ("train --settings fusion=no", "fusion must be true or false"),
        ("train --settings scaling=log", "scaling must be one of"),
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
        ("profile --nodes 9 --trace missing/trace.json", "missing/trace.json"),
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


@pytest.fixture
def no_triton(monkeypatch):
    """Its interpreter is slow, and the parity suite has it."""
    monkeypatch.setattr(
        "fmgnn_fast.backends.triton.unavailable_reason", lambda device: "it is switched off"
    )


@pytest.mark.usefixtures("no_triton")
def test_check_reports_each_back_end():
    result = run("check --device cpu")
    assert result.exit_code == 0
    for text in ("reference: ok", "cpu: ok", "triton: not available on cpu: it is switched", *OPS):
        assert text in result.stdout


@pytest.mark.usefixtures("no_triton")
@pytest.mark.parametrize("errors", [(1e-3, 0), (0, 1e-3), (float("nan"), 0)])
def test_check_fails_on_a_wrong_result(monkeypatch, errors):
    monkeypatch.setattr(parity, "worst_errors", lambda name, device: {"dist": errors})
    result = run("check --device cpu")
    assert result.exit_code == 1
    assert "cpu: FAILED" in result.stdout


@pytest.mark.parametrize(
    ("graph", "size"),
    [
        ("--nodes 50 --edges 200", "50 nodes, 200 edges"),
        ("Cora", "600 nodes"),
        ("e.csv", "3 nodes"),
    ],
)
def test_profile(root, monkeypatch, graph, size):
    monkeypatch.chdir(root)
    (root / "e.csv").write_text("a,b\nb,c\n")
    result = run(f"profile {graph} --root . --trace trace.json --dropout 0.5 {SMALL}")
    for text in (size, "fuse_tangent_backward", "coreset_readout", "aggregate", "GB/s"):
        assert text in result.stdout
    events = json.loads((root / "trace.json").read_text())["traceEvents"]
    assert "fmgnn_fast::aggregate" in {event["name"] for event in events}
