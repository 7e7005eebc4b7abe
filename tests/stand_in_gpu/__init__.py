"""A stand-in for `cuda:0` in the CPU build of torch, which shows how a GPU would be driven.

Its tensors are plain ones with real autograd, and obey CUDA's rules on mixing devices. The Triton
back end's host code runs up to each launch, and the numbers come from the CPU kernels. It counts
waits and launches, and captures and replays CUDA graphs. It says nothing of the kernels.

    @on_stand_in_gpu
    def test_a_layer_does_not_wait():
        with counted() as counts:
            layer(x.cuda())
        assert not counts.waits, counts

It changes torch for good, so the tests share a process of their own. A script calls `install()`
before it imports torch. `counted` is in `stand_in_gpu.counts`.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_BUILD = Path(__file__).resolve().parents[2] / "build" / "stand-in-gpu"


def on_stand_in_gpu(test):
    """Runs a test in the stand-in's process. Its arguments are pickled, as `tmp_path` can be."""

    @functools.wraps(test)
    def sent(**arguments):
        import torch

        pytest.importorskip("triton", reason="Triton has no wheel for this platform")
        if torch.version.cuda or torch.version.hip:
            pytest.skip("the stand-in needs the CPU build of torch")
        try:
            _process().submit(_run, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            _process.cache_clear()
            raise

    return sent


def install():
    if "torch" in sys.modules:
        raise RuntimeError("install the stand-in first: torch looks for devices only once")
    os.environ.pop("TRITON_INTERPRET", None)
    library()
    from . import aten, runtime, triton_launches

    aten.install()
    runtime.install()
    triton_launches.install()


@functools.cache
def library():
    """device.cpp, which is compiled once for each version of it and of torch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    recipe = _SOURCE.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()
    built = _BUILD / f"{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILD / "lock"):
        if not built.exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            unfinished = built.with_suffix(".part")  # an interrupted linker leaves an empty file
            command = [*compiler, f"-I{torch}/include", _SOURCE, *linked, "-o", unfinished]
            subprocess.run(command, check=True)
            unfinished.replace(built)
    return ctypes.PyDLL(built)


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=install)


def _run(module, name, arguments):
    import torch

    from fmgnn_fast.app.runs import capture

    torch.manual_seed(0)
    capture._warn_once.cache_clear()
    try:
        inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(failure.msg) from failure
