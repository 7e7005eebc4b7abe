"""Writes what tests/test_released.py holds later releases to.

`python tests/released/save.py FOLDER` runs with a release installed. It made `b453be6/`, whose
files never change. The way in which it interrupts a fit belongs to that release.
"""

import contextlib
import json
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import surface
import torch
from examples import FITS, TRAIN_ON_FILES, answers, graph_data, layer_examples
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.cli import app


def save_surface():
    names = {
        name: surface.parameters(pkgutil.resolve_name(name)) for name in surface.public_names()
    }
    names["fmgnn_fast:Model"] = None  # only `fit` and `load` make one
    described = {"names": names, "flags": surface.flags(), "schemas": surface.schemas()}
    Path("surface.json").write_text(json.dumps(described, indent=1) + "\n")


def save_layers():
    saved = {}
    for name, (layer, inputs) in layer_examples().items():
        with torch.no_grad():
            layer(*inputs)  # a lazy layer takes its width
            for parameter in layer.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
            output = layer(*inputs)
        saved[name] = {"inputs": inputs, "output": output, "state": layer.state_dict()}
        saved[name]["layer"] = layer  # after a call, so with all that it remembers
        if name in ("model", "decoder"):
            program = torch.export.export(layer, inputs)
            for node in program.graph.nodes:  # these name files of the machine that exports
                node.meta.pop("stack_trace", None)
            torch.export.save(program, f"{name}.pt2")
    torch.save(saved, "layers.pt")


def save_manifolds():
    saved = {}
    for name in fmgnn_fast.geoopt.__all__:
        manifold = getattr(fmgnn_fast.geoopt, name)(0.7, learnable=True)
        x, y = manifold.projx(0.3 * torch.randn(2, 6, 4)).detach()
        saved[name] = {"manifold": manifold, "x": x, "y": y, "dist": manifold.dist(x, y).detach()}
    torch.save(saved, "manifolds.pt")


@contextlib.contextmanager
def interrupted(steps):
    from fmgnn_fast.pipeline.fitting import _RunFolder

    save, left = _RunFolder.save_if_due, iter(range(steps, 0, -1))

    def save_and_stop(folder, loop):
        if next(left) == 1:
            folder._due = 0
            save(folder, loop)
            raise KeyboardInterrupt

    stopping = mock.patch.object(_RunFolder, "save_if_due", save_and_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        yield


def save_fits():
    expected = {}
    for name, (task, features, settings) in FITS.items():
        data = graph_data(features)
        model = fmgnn_fast.fit(data, task, out=f"{name}-finished", device="cpu", **settings)
        expected[name] = {"answers": answers(model, data), "scores": model.scores}
        with interrupted(steps=4):
            fmgnn_fast.fit(data, task, out=f"{name}-unfinished", device="cpu", **settings)
    torch.save(expected, "fits.pt")


def save_run_on_files():
    data, run = graph_data(features=True), CliRunner().invoke
    edges = [f"n{source},n{target},{1 + source % 3}" for source, target in data.edge_index.T]
    nodes = [f"n{i},{x[0]:.3f},{x[1]:.3f},{'abc'[data.y[i]]}" for i, x in enumerate(data.x)]
    Path("edges.csv").write_text("\n".join(["citing,cited,count", *edges, ""]))
    Path("nodes.csv").write_text("\n".join(["paper,age,size,topic", *nodes, ""]))
    Path("train.json").write_text(run(app, f"{TRAIN_ON_FILES} --out files-finished --json").stdout)
    run(app, "predict files-finished --edges edges.csv --nodes nodes.csv --out predictions.csv")
    with interrupted(steps=4):
        run(app, f"{TRAIN_ON_FILES} --out files-unfinished")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with contextlib.chdir(folder):
        torch.manual_seed(0)
        save_surface()
        save_layers()
        save_manifolds()
        save_fits()
        save_run_on_files()
