"""Writes what tests/test_released.py holds later releases to.

`python tests/released/save.py FOLDER` runs with a release installed. It made `65cb00e/`, and in
an earlier form `b453be6/`. Their files never change. The way in which it interrupts a run belongs
to the latest release.
"""

import contextlib
import copy
import json
import pkgutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import surface
import torch
from typer.testing import CliRunner

import examples
import fmgnn_fast
from examples import FITS, TRAIN_ON_FILES, answers, graph_data, layer_examples
from fmgnn_fast.app.cli import app


def save_surface():
    names = {
        name: surface.parameters(pkgutil.resolve_name(name)) for name in surface.public_names()
    }
    names["fmgnn_fast:Model"] = names["fmgnn_fast:Embedding"] = None  # users never make one
    described = {"names": names, "flags": surface.flags(), "schemas": surface.schemas()}
    Path("surface.json").write_text(json.dumps(described, indent=1) + "\n")


def save_layers():
    saved = {}
    for name, (layer, inputs) in layer_examples().items():
        with torch.no_grad():
            layer.train()(*inputs)  # a lazy layer takes its width, and a norm its statistics
            layer.eval()
            for parameter in layer.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
            output = layer(*inputs)
        saved[name] = {"inputs": inputs, "output": output, "state": layer.state_dict()}
        saved[name]["layer"] = layer  # after a call, so with all that it remembers
        if name in ("model", "hgcn with options", "mlr", "lorentz linear", "decoder"):
            program = torch.export.export(layer, inputs)
            for node in program.graph.nodes:  # these name files of the machine that exports
                node.meta.pop("stack_trace", None)
            torch.export.save(program, f"{name}.pt2".replace(" ", "-"))
    torch.save(saved, "layers.pt")


def save_manifolds():
    saved = {}
    for name in fmgnn_fast.geoopt.__all__:
        manifold = getattr(fmgnn_fast.geoopt, name)(0.7, learnable=True)
        x, y = manifold.projx(0.3 * torch.randn(2, 6, 4)).detach()
        saved[name] = {"manifold": manifold, "x": x, "y": y, "dist": manifold.dist(x, y).detach()}
    torch.save(saved, "manifolds.pt")


def save_optimizers():
    saved = {}
    for name in examples.OPTIMIZERS:
        for dtype in (torch.float32, torch.bfloat16):
            optimizer = examples.optimizer_example(name, 0.2 * torch.randn(6, 4).to(dtype))
            points = [examples.after_a_step(optimizer) for _ in range(3)][-1]
            kept = copy.deepcopy({"state": optimizer.state_dict(), "optimizer": optimizer})
            saved[name, dtype] = kept | {"points": points, "next": examples.after_a_step(optimizer)}
    torch.save(saved, "optimizers.pt")


@contextlib.contextmanager
def interrupted(steps):
    from fmgnn_fast.app.runs.run import Run

    save, left = Run.save_if_due, iter(range(steps, 0, -1))

    def save_and_stop(folder, pack):
        if next(left) == 1:
            save(folder, pack)
            raise KeyboardInterrupt

    stopping = mock.patch.object(Run, "save_if_due", save_and_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        yield


def save_fits():
    expected = {}
    for name, (task, kind, settings) in FITS.items():
        data = graph_data(kind)
        model = fmgnn_fast.fit(data, task, out=f"{name}-finished", device="cpu", **settings)
        expected[name] = {"answers": answers(model, data), "scores": model.scores}
        with interrupted(steps=4 + 6 * examples.FINISHED_LOOPS.get(name, 0)):
            fmgnn_fast.fit(data, task, out=f"{name}-unfinished", device="cpu", **settings)
    torch.save(expected, "fits.pt")


def save_embeddings():
    expected = {}
    for name, settings in examples.EMBEDDINGS.items():
        embed = partial(fmgnn_fast.embed, examples.tree(), name, device="cpu", **settings)
        found = embed(out=f"{name}-finished")
        expected[name] = {"ids": found.ids, "factors": found.factors, "scores": found.scores}
        expected[name]["nearest"] = tuple(found.nearest(3))
        with interrupted(steps=4):
            embed(out=f"{name}-unfinished")
    torch.save(expected, "embeddings.pt")


def save_run_on_files():
    data, run = graph_data("numbers"), CliRunner().invoke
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
        save_optimizers()
        save_fits()
        save_embeddings()
        save_run_on_files()
