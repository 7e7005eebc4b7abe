"""Programs written against a release keep working, and the files that it saved open whole."""

import ast
import csv
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
from released import surface
from released.examples import FITS, TRAIN_ON_FILES, answers, graph_data, layer_examples
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.cli import app

SAVED = Path(__file__).parent / "released" / "b453be6"
SURFACE = json.loads((SAVED / "surface.json").read_text())
LAYERS = ("model", "model with options", "conv", "hgcn", "fusion", "readout", "decoder")
FLOAT32 = {"rtol": 1e-5, "atol": 1e-5}
AFTER_MORE_STEPS = {"rtol": 1e-3, "atol": 1e-3}  # Adam magnifies another processor's rounding


def ways_to_call(signature):
    """The positional parameters, the default of each named one, and whether it takes any others."""
    found = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [one.arg for one in (*found.posonlyargs, *found.args)]
    values = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [one.arg for one in found.kwonlyargs]
    defaults = {n: value and ast.unparse(value) for n, value in zip(names, values, strict=True)}
    return positional, defaults, {star for star in ("vararg", "kwarg") if getattr(found, star)}


@pytest.mark.parametrize("name", SURFACE["names"])
def test_each_name_takes_the_calls_that_it_took(name):
    if "geoopt" in name:
        pytest.importorskip("geoopt")
    value = pkgutil.resolve_name(name)
    if (released := SURFACE["names"][name]) is None:
        return
    positional, defaults, stars = ways_to_call(released)
    positional_now, defaults_now, stars_now = ways_to_call(surface.parameters(value))
    assert positional_now[: len(positional)] == positional
    assert defaults.keys() <= defaults_now.keys()
    assert {n: default and defaults_now[n] for n, default in defaults.items()} == defaults
    assert [n for n, default in defaults_now.items() if n not in defaults and not default] == []
    assert stars <= stars_now


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_each_command_keeps_its_flags(command):
    assert set(SURFACE["flags"][command]) - set(surface.flags()[command]) == set()


def test_the_registered_ops_keep_their_schemas():
    assert set(SURFACE["schemas"]) - set(surface.schemas()) == set()


@pytest.fixture
def layers():
    return torch.load(SAVED / "layers.pt", weights_only=False)


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict_loads(layers, name):
    layer, saved = layer_examples()[name][0], layers[name]
    layer.load_state_dict(saved["state"])
    assert_close(layer(*saved["inputs"]), saved["output"], **FLOAT32)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_runs_trains_and_saves(layers, name):
    saved = layers[name]
    layer, inputs = saved["layer"], saved["inputs"]
    assert_close(layer(*inputs), saved["output"], **FLOAT32)
    if parameters := list(layer.parameters()):
        gradients = torch.autograd.grad(layer.train()(*inputs).square().sum(), parameters)
        assert all(gradient.isfinite().all() for gradient in gradients)
        layer.reset_parameters()
    layer.load_state_dict(layer.state_dict())
    assert type(layer).__name__ in repr(layer)


def test_pickled_manifolds_run():
    pytest.importorskip("geoopt")
    for saved in torch.load(SAVED / "manifolds.pt", weights_only=False).values():
        assert_close(saved["manifold"].dist(saved["x"], saved["y"]), saved["dist"], **FLOAT32)


@pytest.mark.parametrize("name", ["model", "decoder"])
def test_an_exported_program_runs(layers, name):
    program, saved = torch.export.load(SAVED / f"{name}.pt2"), layers[name]
    assert "fmgnn_fast" in program.graph_module.code
    assert_close(program.module()(*saved["inputs"]), saved["output"], **FLOAT32)


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize("name", FITS)
def test_a_model_folder_gives_its_answers_and_saves_again(name):
    expected, data = torch.load("fits.pt")[name], graph_data(features=FITS[name][1])
    fmgnn_fast.load(f"{name}-finished", device="cpu").save("again")
    for folder in (f"{name}-finished", "again"):
        model = fmgnn_fast.load(folder, device="cpu")
        assert expected["scores"].items() <= model.scores.items()
        assert_close(answers(model, data), expected["answers"], **FLOAT32)


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize("name", FITS)
def test_a_checkpoint_resumes(name):
    task, features, settings = FITS[name]
    data, steps = graph_data(features), []
    hook = register_optimizer_step_post_hook
    with hook(lambda optimizer, *_: steps.append(next(iter(optimizer.state.values()))["step"] + 0)):
        model = fmgnn_fast.fit(
            data, task, out=f"{name}-unfinished", resume=True, device="cpu", **settings
        )
    assert steps[0] == 5  # the checkpoint holds four
    if name != "defaults":
        expected = torch.load("fits.pt")[name]["answers"]
        assert_close(answers(model, data), expected, **AFTER_MORE_STEPS)


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize("folder", ["files-finished", "files-unfinished"])
def test_a_run_on_files_resumes_and_predicts(folder):
    pytest.importorskip("duckdb")

    def run(words):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def read(path):
        rows = list(csv.reader(Path(path).read_text().splitlines()))
        return [row[:2] for row in rows], [float(row[2]) for row in rows[1:]]

    now = json.loads(run(f"{TRAIN_ON_FILES} --out {folder} --resume --json"))
    then = json.loads(Path("train.json").read_text())
    assert then.pop("settings").items() <= now["settings"].items()
    assert {key: now[key] for key in then} == then
    run(f"predict {folder} --edges edges.csv --nodes nodes.csv --out now.csv --device cpu")
    (labels, confidence), expected = read("now.csv"), read("predictions.csv")
    assert labels == expected[0]
    assert_close(confidence, expected[1], **AFTER_MORE_STEPS)
