"""Programs written against a release keep working, and the files that it saved open whole."""

import ast
import copy
import csv
import json
import pkgutil
import shutil
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from processes import in_processes
from released import examples, surface
from released.examples import FITS, TRAIN_ON_FILES, answers, graph_data, layer_examples
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app

SAVED = Path(__file__).parent / "released"
RELEASES = "b453be6", "65cb00e"
SECOND = RELEASES[1]
SURFACES = {one: json.loads((SAVED / one / "surface.json").read_text()) for one in RELEASES}
FLOAT32 = {"rtol": 1e-5, "atol": 1e-5}
AFTER_MORE_STEPS = {"rtol": 1e-3, "atol": 1e-3}  # Adam magnifies another processor's rounding


def cases(of_both, of_second=()):
    """Each release with each name that it has saved."""
    return [*product(RELEASES, of_both), *product([SECOND], of_second)]


LAYERS = cases(
    ("model", "model with options", "conv", "hgcn", "fusion", "readout", "decoder"),
    ("hgcn with options", "mlr", "poincare linear", "lorentz linear", "lorentz batch norm"),
)
PROGRAMS = cases(("model", "decoder"), ("hgcn with options", "mlr", "lorentz linear"))
RUNS = cases([*FITS][:3], [*FITS][3:])


def ways_to_call(signature):
    """The positional parameters, the default of each named one, and whether it takes any others."""
    found = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [one.arg for one in (*found.posonlyargs, *found.args)]
    values = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [one.arg for one in found.kwonlyargs]
    defaults = {n: value and ast.unparse(value) for n, value in zip(names, values, strict=True)}
    return positional, defaults, {star for star in ("vararg", "kwarg") if getattr(found, star)}


@pytest.mark.parametrize(
    ("name", "released"), dict.fromkeys(n for s in SURFACES.values() for n in s["names"].items())
)
def test_each_name_takes_the_calls_that_it_took(name, released):
    for extra in ("geoopt", "hypll"):
        if extra in name:
            pytest.importorskip(extra)
    value = pkgutil.resolve_name(name)
    if released is None:
        return
    positional, defaults, stars = ways_to_call(released)
    positional_now, defaults_now, stars_now = ways_to_call(surface.parameters(value))
    assert positional_now[: len(positional)] == positional
    assert defaults.keys() <= defaults_now.keys()
    assert {n: default and defaults_now[n] for n, default in defaults.items()} == defaults
    assert [n for n, default in defaults_now.items() if n not in defaults and not default] == []
    assert stars <= stars_now


@pytest.mark.parametrize("release", RELEASES)
def test_each_command_keeps_its_flags(release):
    now = surface.flags()
    for command, flags in SURFACES[release]["flags"].items():
        assert set(flags) - set(now[command]) == set(), command


@pytest.mark.parametrize("release", RELEASES)
def test_the_registered_ops_keep_their_schemas(release):
    assert set(SURFACES[release]["schemas"]) - set(surface.schemas()) == set()


@pytest.fixture
def layers(release):
    return torch.load(SAVED / release / "layers.pt", weights_only=False)


@pytest.mark.parametrize(("release", "name"), LAYERS)
def test_a_state_dict_loads(layers, name):
    layer, saved = layer_examples()[name][0], layers[name]
    layer.load_state_dict(saved["state"])
    assert_close(layer(*saved["inputs"]), saved["output"], **FLOAT32)


@pytest.mark.parametrize(("release", "name"), LAYERS)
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


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_manifolds_run(release):
    pytest.importorskip("geoopt")
    for saved in torch.load(SAVED / release / "manifolds.pt", weights_only=False).values():
        assert_close(saved["manifold"].dist(saved["x"], saved["y"]), saved["dist"], **FLOAT32)


@pytest.mark.parametrize(("release", "name"), PROGRAMS)
def test_an_exported_program_runs(layers, release, name):
    program = torch.export.load(SAVED / release / f"{name}.pt2".replace(" ", "-"))
    saved = layers[name]
    assert "fmgnn_fast" in program.graph_module.code or name == "lorentz linear"
    assert_close(program.module()(*saved["inputs"]), saved["output"], **FLOAT32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", examples.OPTIMIZERS)
def test_an_optimizer_goes_on_from_its_state_dict_and_from_its_pickle(name, dtype):
    saved = torch.load(SAVED / SECOND / "optimizers.pt", weights_only=False)[name, dtype]
    loaded = examples.optimizer_example(name, saved["points"])
    loaded.load_state_dict(copy.deepcopy(saved["state"]))  # the pickle shares its tensors
    tolerance = {"rtol": 2**-7, "atol": 1e-4} if dtype == torch.bfloat16 else {}  # one last bit
    for optimizer in loaded, saved["optimizer"]:
        assert_close(examples.after_a_step(optimizer), saved["next"], **tolerance)


@pytest.fixture
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED / release, tmp_path / "saved"))


def note_adam_step(steps, optimizer, *_):
    steps.append(int(next(iter(optimizer.state.values()))["step"]))


@pytest.fixture
def adam_steps():
    """The number of each step that an optimiser takes."""
    steps = []
    with register_optimizer_step_post_hook(partial(note_adam_step, steps)):
        yield steps


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_model_folder_gives_its_answers_and_saves_again(name):
    expected, data = torch.load("fits.pt")[name], graph_data(FITS[name][1])
    fmgnn_fast.load(f"{name}-finished", device="cpu").save("again")
    for folder in (f"{name}-finished", "again"):
        model = fmgnn_fast.load(folder, device="cpu")
        assert expected["scores"].items() <= model.scores.items()
        assert_close(answers(model, data), expected["answers"], **FLOAT32)


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_checkpoint_resumes(name, adam_steps):
    task, kind, settings = FITS[name]
    data, out = graph_data(kind), f"{name}-unfinished"
    model = fmgnn_fast.fit(data, task, out=out, resume=True, device="cpu", **settings)
    assert adam_steps[0] == 5  # the checkpoint holds four
    if name == "seeds":  # that release kept the seed with the best test score
        finished = fmgnn_fast.load("seeds-finished", device="cpu")
        assert [run["test"] for run in model.runs] == [run["test"] for run in finished.runs]
    elif name != "defaults":
        expected = torch.load("fits.pt")[name]["answers"]
        assert_close(answers(model, data), expected, **AFTER_MORE_STEPS)


def resumed_answers(folder, names):
    found = {}
    for name in names:
        task, kind, settings = FITS[name]
        data, out, steps = graph_data(kind), folder / f"{name}-unfinished", []
        with register_optimizer_step_post_hook(partial(note_adam_step, steps)):
            model = fmgnn_fast.fit(data, task, out=out, resume=True, device="cpu", **settings)
        found[name] = steps[0], answers(model, data)
    return found


@pytest.mark.slow
@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize("release", [SECOND])
def test_a_checkpoint_resumes_in_processes_that_divide_the_graph():
    names, saved = ["classes", "links", "words", "hybrid", "reranked"], torch.load("fits.pt")
    for found in in_processes(2, resumed_answers, Path.cwd(), names):
        expected = {name: (5, saved[name]["answers"]) for name in names}
        assert_close(found, expected, **AFTER_MORE_STEPS)


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize(("release", "name"), cases((), examples.EMBEDDINGS))
def test_an_embedding_gives_its_answers_and_saves_again(name):
    expected = torch.load("embeddings.pt")[name]
    fmgnn_fast.load(f"{name}-finished", device="cpu").save("again")
    for folder in (f"{name}-finished", "again"):
        embedding = fmgnn_fast.load(folder, device="cpu")
        assert embedding.ids == expected["ids"]
        assert expected["scores"].items() <= embedding.scores.items()
        assert_close(embedding.factors, expected["factors"], rtol=0, atol=0)
        assert_close(tuple(embedding.nearest(3)), expected["nearest"])


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize(("release", "name"), cases((), examples.EMBEDDINGS))
def test_an_embedding_resumes(name, adam_steps):
    settings = examples.EMBEDDINGS[name] | {"resume": True, "device": "cpu"}
    expected = torch.load("embeddings.pt")[name]["factors"]
    finished = fmgnn_fast.embed(examples.tree(), name, out=f"{name}-finished", **settings)
    assert adam_steps == []
    assert_close(finished.factors, expected, rtol=0, atol=0)
    resumed = fmgnn_fast.embed(examples.tree(), name, out=f"{name}-unfinished", **settings)
    assert 5 in adam_steps[:2]  # the checkpoint holds four, and one more may make room for them
    assert_close(resumed.factors, expected, **AFTER_MORE_STEPS)


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize(("release", "folder"), cases(["files-finished", "files-unfinished"]))
def test_a_run_on_files_resumes_and_predicts(folder):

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
    if now["settings"]["folds"] and folder == "files-unfinished":
        then["val_mean"] = None  # it repeated the test score
    assert {key: now[key] for key in then} == then
    run(f"predict {folder} --edges edges.csv --nodes nodes.csv --out now.csv --device cpu")
    (labels, confidence), expected = read("now.csv"), read("predictions.csv")
    assert labels == expected[0]
    assert_close(confidence, expected[1], **AFTER_MORE_STEPS)
