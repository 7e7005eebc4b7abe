"""The `cell` fixture, which runs a test on every back end, and the choice of tests to run.

Without a GPU, `triton` runs in Triton's interpreter and `cuda` in its host build, both on CPU
tensors. `-m "triton or cuda"` selects the cells that use a GPU where there is one. A process cannot
both interpret and compile Triton's kernels, so `--compiled` is a run of its own, in which the one
cell is `triton` as compiled, on the executor of tests/ptx.
"""

import contextlib
import gc
import math
import os
import random
import tempfile
from typing import NamedTuple

import matrix
import numpy as np
import pytest
import torch

from fmgnn_fast import backends, use_backend
from fmgnn_fast.op_table import EVERY_OP

pytest.register_assert_rewrite("judge")

MARKERS = [
    *(f"{name}: runs on the {name} back end" for name in backends.NAMES),
    "op(name): the op under test, if that is no parameter",
    "only(*backends): the back ends, or cells, that the test is about",
    "heavy: too much work for Triton's interpreter or the PTX executor",
    "compiled(slow=False): runs under --compiled; with a cell, on the other back ends too",
    "slow: left out of the quick matrix",
    "pairwise: even the quick matrix covers each pair of its parameters' values",
]


class Cell(NamedTuple):
    backend: str
    device: torch.device


def pytest_addoption(parser):
    add = parser.getgroup("fmgnn-fast tests").addoption
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in matrix.MATRICES.items())
    default = "The default is quick, or full where a test is named with ::"
    add("--matrix", choices=matrix.MATRICES, help=f"{meanings}. {default}")
    add("--compiled", action="store_true", help="test Triton's compiled PTX, with no GPU")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if not config.option.matrix:
        config.option.matrix = "full" if any("::" in arg for arg in config.args) else "quick"
    # PyKEEN makes its folders as it is imported, by default in the user's home.
    pykeen_home = tempfile.TemporaryDirectory()
    config.add_cleanup(pykeen_home.cleanup)
    os.environ["PYSTOW_HOME"] = pykeen_home.name
    os.environ.pop("PYKEEN_HOME", None)
    # On first use torch notes which functions obey a default device. `cell` replaces some of them.
    with torch.device("meta"):
        torch.empty(0)
    # Triton reads this when the kernels are imported.
    if config.option.compiled:
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the executor stands in for the driver
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_report_header(config):
    return f"--matrix={config.option.matrix}: {matrix.MATRICES[config.option.matrix]}"


def pytest_generate_tests(metafunc):
    if "cell" in metafunc.fixturenames:
        metafunc.parametrize("cell", _cells(metafunc), indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("benchmark", False):
        return (yield)
    _keep(config, items, list(filter(_exists, items)))
    yield  # -k and -m choose first, so the matrix covers what they leave
    _keep(config, items, matrix.select(items, config.option.matrix))


def pytest_collection_finish(session):
    # Otherwise each full collection of garbage walks the 40,000 cases and all that they import.
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)


def _keep(config, items, chosen):
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


def _exists(item):
    """Whether this combination of a test and a back end means anything."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    compiled = bool(item.get_closest_marker("compiled"))
    if "cell" not in parameters:
        return compiled == item.config.option.compiled
    if item.config.option.compiled and not compiled:
        return False
    backend = parameters["cell"].partition("-")[0]
    only = item.get_closest_marker("only")
    if only and backend not in only.args and parameters["cell"] not in only.args:
        return False
    if backend == "triton" and not torch.cuda.is_available() and item.get_closest_marker("heavy"):
        return False
    marker = item.get_closest_marker("op")
    op = marker.args[0] if marker else parameters.get("op")
    return op not in EVERY_OP or backend in ("reference", *EVERY_OP[op].backends)


def _cells(metafunc):
    if metafunc.config.option.compiled:
        marker = metafunc.definition.get_closest_marker("compiled")
        slow = [pytest.mark.slow] if marker and marker.kwargs.get("slow") else []
        return [pytest.param("triton-ptx", marks=[pytest.mark.triton, *slow])]
    names = ["reference", *(f"cpu-{name}" for name in _instruction_sets()), "triton", "cuda"]
    return [pytest.param(n, marks=getattr(pytest.mark, n.partition("-")[0])) for n in names]


def _instruction_sets():
    try:
        from fmgnn_fast import _C
    except ImportError:
        return ["baseline"]  # its cells then fail, and say why
    return _C.instruction_sets()


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same inputs whichever tests ran before it in its process."""
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.app.data.sources.GITHUB", "file:///no-network")


@pytest.fixture
def cell(request, monkeypatch):
    """Makes a back end the current one, and says which device its tensors belong on."""
    backend, _, variant = request.param.partition("-")
    on_gpu = torch.cuda.is_available() and backend in ("triton", "cuda")
    # A test may change how launches are planned, so it starts with no plans and leaves none.
    monkeypatch.setattr("fmgnn_fast.ops._launch._prepared", {})
    with contextlib.ExitStack() as stack:
        if backend == "cpu":
            monkeypatch.setattr("fmgnn_fast.backends.cpu.instruction_set", variant)
        if backend == "triton":
            pytest.importorskip("triton", reason="Triton has no wheel for this platform")
        if variant == "ptx":
            import ptx

            stack.enter_context(ptx.executed())
        if backend == "cuda" and not torch.cuda.is_available():
            import cuda_host

            stack.enter_context(cuda_host.emulated())
        stack.enter_context(use_backend(backend))
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            monkeypatch.setattr(owner, name, _filled_with_nan(getattr(owner, name)))
        yield Cell(backend, torch.device("cuda" if on_gpu else "cpu"))


def _filled_with_nan(allocate):
    """An entry that a kernel fails to write must not pass for a right one left over in memory."""

    def filled(*args, **kwargs):
        fresh = allocate(*args, **kwargs)
        if fresh.is_floating_point():
            fresh.detach().fill_(math.nan)
        return fresh

    return filled
