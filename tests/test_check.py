"""`fmgnn-fast check` meets the default model's kernels, and ends with a true verdict."""

import pytest
import torch
from typer.testing import CliRunner

from fmgnn_fast import backends
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.experiments import timing
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.backends.kernel import Kernel
from fmgnn_fast.diagnostics import default_model, parity


@pytest.fixture(autouse=True)
def missing(monkeypatch):
    """The back ends that cannot run. The table of ops is cut to one row, which saves time."""
    names = {"triton", "cuda"}
    monkeypatch.delenv("FMGNN_BACKEND", raising=False)
    monkeypatch.setattr(
        backends, "unavailable_reason", lambda name, _: "it is missing" if name in names else None
    )
    monkeypatch.setattr(parity, "worst_errors", lambda name, device: {"dist": (0, 0)})
    backends._remembered_default.cache_clear()
    yield names
    backends._remembered_default.cache_clear()


def check():
    result = CliRunner().invoke(app, ["check", "--device", "cpu"])
    return result.exit_code, result.stdout.splitlines()[-1]


def watch_backward(monkeypatch, change):
    """Passes each backward kernel's gradients through `change(op, needs, args, gradients)`."""
    find = backends.kernel

    def kernel(name, op):
        def backward(grad, needs, *args):
            return change(op, needs, args, find(name, op).backward(grad, needs, *args))

        return Kernel(find(name, op).forward, backward)

    monkeypatch.setattr(backends, "kernel", kernel)


def test_the_verdict_names_the_back_end_that_models_run_on():
    assert check() == (0, "Verdict: all that runs here is right. On cpu, models run on cpu.")


@pytest.mark.parametrize("vectors", [1, 3], ids=["first layer", "later layers"])
def test_a_fault_in_one_variant_of_one_kernel_is_caught(monkeypatch, vectors):
    def spoil(op, needs, args, gradients):
        if op == "fuse_aggregate" and args[0].shape[1:] == (vectors, 64):
            gradients[0][:, 0] *= 1.01
        return gradients

    watch_backward(monkeypatch, spoil)
    assert check() == (1, "Verdict: FAILED: cpu failed")


@pytest.mark.parametrize("name", ["cpu", "tpu"])
def test_a_named_back_end_that_cannot_run_fails(monkeypatch, missing, name):
    missing.add("cpu")
    monkeypatch.setenv("FMGNN_BACKEND", name)
    status, verdict = check()
    assert status == 1
    assert verdict.startswith("Verdict: FAILED: FMGNN_BACKEND")
    assert repr(name) in verdict


@pytest.mark.filterwarnings("ignore:fmgnn-fast runs on the slow reference")
def test_with_no_kernels_the_verdict_says_so(missing):
    missing.add("cpu")
    status, verdict = check()
    assert status == 0
    assert verdict.endswith("the slow reference, with no kernels.")


def test_every_kernel_variant_of_a_default_step_is_met(monkeypatch):
    seen = set()

    def record(op, needs, args, gradients):
        if op.startswith("coreset"):  # only the CPU joins the head to the readout
            op, needs, args = f"readout of {args[1].shape}", needs[:3], (*args[:3], args[-1])
        if op != "linear":  # a GPU has no kernel for it
            types = [(a.dtype, a.shape[1:]) if isinstance(a, torch.Tensor) else a for a in args]
            seen.add((op, *needs, *types))
        return gradients

    watch_backward(monkeypatch, record)
    timing.fused_step(generate(30, 90, features=5, classes=2), Settings())()
    of_training = set(seen)
    seen.clear()
    for variant in default_model.VARIANTS:
        default_model.step_errors(variant, "cpu", torch.device("cpu"))
    assert len(of_training) == 3
    assert of_training <= seen
