"""Runs the `cuda` back end on CPU tensors, through the host build in csrc/cuda/host.

`python tests/cuda_host.py` builds it ahead of the tests, which otherwise build it on first use.
"""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import nanobind
import torch
from filelock import FileLock

from fmgnn_fast.backends import cuda

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / f"cuda-host-{sys.implementation.cache_tag}"


@contextlib.contextmanager
def emulated():
    """Inside, `use_backend("cuda")` takes CPU tensors."""
    _module()  # built here, and not inside a traced op
    with mock.patch.multiple(
        cuda,
        unavailable_reason=lambda device: (
            None if device.type == "cpu" else "it is emulated on the CPU"
        ),
        _extension=_module,
        _queue=lambda device: contextlib.nullcontext((0, 0)),
        _workspace=lambda size, device: torch.full((size,), 0xFF, dtype=torch.uint8),  # NaN
    ):
        yield


@functools.cache
def _module():
    spec = importlib.util.spec_from_file_location("_cuda", _build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build():
    """Brings the module up to date, and returns its path."""
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / "lock"):
        subprocess.run([cmake, "-S", ROOT / "csrc/cuda/host", "-B", BUILD, *options], check=True)
        subprocess.run([cmake, "--build", BUILD, "--parallel", str(_jobs())], check=True)
    return BUILD / f"_cuda{sysconfig.get_config_var('EXT_SUFFIX')}"


def _jobs():
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", os.cpu_count())


if __name__ == "__main__":
    _build()
