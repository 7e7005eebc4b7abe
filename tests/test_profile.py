"""`fmgnn_fast.profile` on a user's own step, and `fmgnn-fast profile` on named and saved models."""

import subprocess
import sys
import time

import pytest
import torch
from torch_geometric import EdgeIndex
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast import ops, use_backend
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.train.settings import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_a_step_is_split_into_its_ops():
    v, calls = torch.randn(1000, 16, requires_grad=True), []

    def step():
        torch.autograd.grad(ops.expmap0(v, -1.0).sum(), v)
        calls.append(1)
        time.sleep(0.005)

    with use_backend("cpu"):
        found = fmgnn_fast.profile(step, steps=2)
    assert len(calls) == 2 * 2 + 3
    assert found.seconds >= 0.005
    assert found.peak_bytes >= v.nbytes
    assert (found.ops["expmap0"].calls, found.ops["expmap0"].allocated) == (1, v.nbytes)
    assert all(text in str(found) for text in ("expmap0_backward", "all ops", "100.0%", "GB/s"))


def test_ops_on_sparse_tensors_and_wrappers_are_counted():
    edges, x = EdgeIndex([[0, 1], [1, 0]]), torch.eye(2)
    found = fmgnn_fast.profile(lambda: (x.to_sparse(), edges.flip(0), x.sum().item()), steps=1)
    assert {"aten::_to_sparse", "aten::flip", "aten::_local_scalar_dense"} <= set(found.ops)


def test_a_compiled_step_stays_compiled():
    runs, x = [], torch.ones(3)

    def counting(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    step = torch.compile(lambda: x.sin(), backend=counting)
    assert "aten::sin" in fmgnn_fast.profile(step, steps=1).ops
    assert len(runs) == 3  # the warm-up, the timed step, and that for the memory


@pytest.mark.parametrize(
    ("step", "steps", "error", "message"),
    [
        (torch.ones(1), 1, TypeError, "got Tensor: pass the function itself"),
        (torch.ones(1).sin, 0, ValueError, "steps must be at least 1"),
        (torch.ones(1).sin, 1.5, TypeError, "steps must be a whole number"),
        (lambda: None, 1, ValueError, "ran no op"),
        (torch.ones(1, device="meta").sin, 1, ValueError, "the step uses meta"),
    ],
)
def test_a_mistake_is_named(step, steps, error, message):
    with pytest.raises(error, match=message):
        fmgnn_fast.profile(step, steps)


@pytest.mark.slow
def test_the_call_loads_nothing_of_the_application():
    script = """
import sys, torch, fmgnn_fast
fmgnn_fast.profile(torch.ones(3).sin)
assert not {"fmgnn_fast.app", "torch_geometric", "sklearn", "threadpoolctl"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def run(*words):
    return CliRunner().invoke(app, ["profile", "--steps=1", "--device=cpu", *map(str, words)])


@pytest.mark.parametrize("model", MODELS)
def test_each_model_of_train(model):
    result = run("--model", model, "--nodes=60", "--hidden=4")
    assert result.exit_code == 0, result.output
    assert f"{model}: hidden=4" in result.stdout
    assert ("coreset_logits" in result.stdout) == model.startswith("fmgnn")
    uses_edges = "aggregate" in result.stdout or "diffuse" in result.stdout
    assert uses_edges == (model not in ("mlp", "hnn"))


def save(folder, features=7, words=None, **settings):
    data = generate(80, 500, features=features or 1, classes=3, words=words)
    data.x = data.x if features else None
    fmgnn_fast.fit(data, out=folder, device="cpu", epochs=1, hidden=6, folds=0, **settings)
    return {file: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("settings", "texts"),
    [
        ({"layers": 3, "coreset_size": 5}, ["7 features", "layers=3", "fuse_tangent_backward"]),
        ({"features": 90, "words": 4, "model": "gcn", "scaling": "words"}, ["90 features", "gcn:"]),
        (
            {"features": 0, "task": "link", "batch_size": 16, "rerank": False},
            ["no features", "pair_sqdist"],
        ),
        ({"model": "hybrid-gcn"}, ["hybrid-gcn:", "expmap0"]),
    ],
    ids=["dense", "words", "sampled links", "hybrid"],
)
def test_a_saved_model_brings_its_settings_and_stays_as_it_is(tmp_path, settings, texts):
    before = save(tmp_path, **settings)
    result = run(tmp_path)
    assert result.exit_code == 0, result.output
    assert [text for text in ("80 nodes", "hidden=6", *texts) if text not in result.stdout] == []
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_saved_model_on_another_graph(tmp_path):
    save(tmp_path / "model", model="gcn")
    (tmp_path / "e.csv").write_text("".join(f"{n},{n + 1}\n" for n in range(49)))
    assert (
        "50 nodes, 98 edges, 7 f" in run(tmp_path / "e.csv", "--model", tmp_path / "model").stdout
    )


def test_the_mistakes_with_a_model_are_named(tmp_path):
    network, points = tmp_path / "network", tmp_path / "points"
    save(network, features=0, model="gcn")
    tree = torch.tensor([[1, 2, 3, 4], [0, 0, 1, 1]])
    fmgnn_fast.embed(tree, "distances", epochs=1, baseline=False, device="cpu").save(points)
    for words, message in {
        (points,): "holds an embedding",
        ("--model", tmp_path): "is not a model folder",
        ("--model", "resnet"): "no folder, and none of fmgnn",
        ("--model=gcn", "--coreset-size=5"): "gcn has no setting coreset_size",
        (network, "--model=gcn"): "give one model",
        (network, "--hidden=8"): "leave out --hidden",
        (network, "--nodes=50"): "embeddings for 80 nodes, and the graph has 50",
    }.items():
        result = run(*words)
        assert (result.exit_code, message in result.stderr) == (1, True), result.output
