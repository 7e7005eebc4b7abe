"""A Triton driver whose GPU is the executor.

Triton's own JIT specializes and compiles each kernel, and its own C launcher packs the arguments.
They arrive at a stand-in for `libcuda`, which hands them back to Python.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia_compiler
from triton.backends.nvidia import driver as nvidia_driver

from .kernel import Kernel
from .launch import Launch

# The shared memory that one block may have on an A100, an RTX 4090 and an H100.
_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class _LaunchShape(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
    )


_Handler = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LaunchShape), ctypes.POINTER(ctypes.c_void_p))


@functools.cache
def _libcuda():
    """Build and load the stand-in, and have Triton link against it."""
    source = Path(__file__).with_name("libcuda.c")
    callers = Path(nvidia_driver.__file__).parent.glob("driver.*")
    calls = set(re.findall(r"\b(cu[A-Z]\w+)\(", "".join(path.read_text() for path in callers)))
    aliases = [
        f"-Wl,--defsym={name}{version}=succeed"
        for name in sorted(calls)
        if name not in source.read_text()
        for version in ("", "_v2")  # cuda.h renames some
    ]
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "libcuda.so.1")
    link = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
    subprocess.run([*link, source, *aliases], check=True)
    library = ctypes.CDLL(str(path))
    library.folder = folder  # keeps the folder from being deleted
    triton.knobs.nvidia.libcuda_path = folder.name
    return library


class _Launcher(nvidia_driver.CudaLauncher):
    def __call__(self, x, y, z, stream, function, *arguments):
        driver = triton.runtime.driver.active
        kernel, launches = _decoded(*driver.files[function]), []

        @_Handler
        def record(shape, parameters):
            sizes = enumerate(kernel.parameters.values())
            packed = [ctypes.string_at(parameters[index], size) for index, size in sizes]
            values = [int.from_bytes(value, sys.byteorder) for value in packed]
            shape = shape.contents
            launches.append((tuple(shape.grid), shape.block[0], shape.shared_bytes, values))

        handler = ctypes.c_void_p.in_dll(_libcuda(), "launch_handler")
        handler.value = ctypes.cast(record, ctypes.c_void_p).value
        super().__call__(x, y, z, stream, function, *arguments)
        for launch in launches:  # outside the callback, which could not raise
            report = Launch(kernel, *launch, _tensors(arguments)).run(driver.last_programs)
            driver.reports.append(report)


@functools.cache
def _decoded(ptx_file, cubin_file):
    return Kernel(ptx_file.read_text(), cubin_file)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors(argument)


class _Device(NamedTuple):
    """Triton keeps compiled kernels by device, so each way to compile is a device of its own."""

    architecture: int
    assembles: bool


class _Driver(nvidia_driver.CudaDriver):
    def __init__(self):
        _libcuda()
        self.utils, self.launcher_cls = nvidia_driver.CudaUtils(), _Launcher
        self.utils.load_binary = self._load_binary
        self.utils.unload_module = lambda module: None
        self.utils.get_device_properties = lambda device: {
            "max_shared_mem": _SHARED_BYTES[device.architecture]
        }
        self.device, self.last_programs, self.reports, self.files = None, None, [], {}
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_files)

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.device.architecture, 32)

    def _load_binary(self, name, binary, shared_bytes, device):
        """Handles of a module and a function; then registers, spills and the most threads."""
        handle = len(self.files) + 1
        return handle, handle, 0, 0, 1024

    def _note_files(self, module, function, name, files, cache_key):
        paths = {Path(path).suffix: Path(path) for path in files.values()}
        self.files[function] = paths[".ptx"], paths[".cubin"]


@functools.cache
def _driver():
    """Once made, it stays Triton's driver for the rest of the process."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("compiled kernels need a process without TRITON_INTERPRET")
    if torch.cuda.is_available():
        raise RuntimeError('the executor replaces the CUDA driver: set CUDA_VISIBLE_DEVICES=""')
    triton.runtime.driver.set_active(_Driver())
    return triton.runtime.driver.active


@contextlib.contextmanager
def executing(architecture, assemble, last_programs):
    driver = _driver()
    # Nothing here runs machine code, so ptxas can be skipped. Another hash keeps kernels that have
    # no machine code apart from the others in Triton's cache.
    without_ptxas = mock.patch.multiple(
        nvidia_compiler.CUDABackend,
        make_cubin=lambda *arguments: b"",
        hash=lambda backend: f"ptx-only-{backend.target.arch}",
    )
    device = _Device(architecture, assemble)
    with (
        mock.patch.multiple(driver, device=device, last_programs=last_programs, reports=[]),
        contextlib.nullcontext() if assemble else without_ptxas,
    ):
        yield driver.reports
