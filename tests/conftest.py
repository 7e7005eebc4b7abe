"""The `cell` fixture, which runs a test on every back end.

Without a GPU, `triton` runs in Triton's interpreter and `cuda` in its host build, both on CPU
tensors. `-m "triton or cuda"` selects the cells that use a GPU where there is one.
"""

import contextlib
import math
import os
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported

from fmgnn_fast import backends, use_backend  # noqa: E402

pytest.register_assert_rewrite("judge")

OPS_WITHOUT_CUDA = ("aggregate", "pair_sqdist", "coreset_readout", *backends.METHODS)


class Cell(NamedTuple):
    backend: str
    device: torch.device


def pytest_configure(config):
    for name in backends.NAMES:
        config.addinivalue_line("markers", f"{name}: runs on the {name} back end")
    config.addinivalue_line("markers", "op(name): the op under test, if that is no parameter")
    config.addinivalue_line("markers", "only(*backends): the back ends that the test is about")
    config.addinivalue_line("markers", "heavy: too much work for Triton's interpreter")


def pytest_collection_modifyitems(items):
    items[:] = filter(_exists, items)


def _exists(item):
    """Whether this combination of a test and a back end means anything."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "cell" not in parameters:
        return True
    backend = parameters["cell"].partition("-")[0]
    if (only := item.get_closest_marker("only")) and backend not in only.args:
        return False
    if backend == "triton" and not HAS_GPU and item.get_closest_marker("heavy"):
        return False
    marker = item.get_closest_marker("op")
    op = marker.args[0] if marker else parameters.get("op")
    return backend != "cuda" or op not in OPS_WITHOUT_CUDA


def _cells():
    names = ["reference", *(f"cpu-{name}" for name in _instruction_sets()), "triton", "cuda"]
    return [pytest.param(n, marks=getattr(pytest.mark, n.partition("-")[0])) for n in names]


def _instruction_sets():
    try:
        from fmgnn_fast import _C
    except ImportError:
        return ["baseline"]  # its cells then fail, and say why
    return _C.instruction_sets()


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.data.sources.GITHUB", "file:///no-network")


@pytest.fixture(params=_cells())
def cell(request, monkeypatch):
    """Makes a back end the current one, and says which device its tensors belong on."""
    backend, _, instruction_set = request.param.partition("-")
    on_gpu = HAS_GPU and backend in ("triton", "cuda")
    with contextlib.ExitStack() as stack:
        if instruction_set:
            monkeypatch.setattr("fmgnn_fast.backends.cpu.instruction_set", instruction_set)
        if backend == "triton":
            pytest.importorskip("triton", reason="Triton has no wheel for this platform")
        if backend == "cuda" and not HAS_GPU:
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
