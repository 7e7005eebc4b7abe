"""The `cuda` back end: the kernels of csrc/cuda, which are built if the install finds nvcc."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.backends import native


def unavailable_reason(device: torch.device) -> str | None:
    if _extension() is None:
        return "it was not built: the install did not find nvcc 12 or later, or had FMGNN_CUDA=OFF"
    if torch.version.hip:
        return "it needs an NVIDIA GPU"
    if device.type != "cuda":
        return "it takes CUDA tensors only"
    if device.index is None and torch.cuda.is_available():
        return _device_reason(torch.cuda.current_device())
    return _device_reason(device.index or 0)


@functools.cache
def _extension() -> ModuleType | None:
    try:
        return importlib.import_module("fmgnn_fast._cuda")
    except ModuleNotFoundError:
        return None


@functools.cache
def _device_reason(index: int) -> str | None:
    return _call("unavailable_reason", index) or None


def _call(name: str, *arguments: object) -> Any:
    return getattr(_extension(), name)(*arguments)


@contextlib.contextmanager
def _queue(device: torch.device) -> Iterator[tuple[int, int]]:
    """The device's index and its current stream. The caller's current device comes back after."""
    with torch.cuda.device(device):
        yield device.index, torch.cuda.current_stream().cuda_stream


def _workspace(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _bind(kernel: str, device: torch.device, fields: dict[str, Any]) -> native.Launch:
    return functools.partial(_launch, kernel, device, _call(f"prepare_{kernel}", fields))


def _launch(kernel: str, device: torch.device, call: bytes, tensors: list[Any]) -> None:
    # Torch reuses freed memory in stream order, so a workspace need only outlive the launches.
    held = []

    def allocate(size: int) -> int:
        held.append(_workspace(size, device))
        return held[-1].data_ptr()

    with _queue(device) as queue:
        _call(kernel, (*queue, allocate), call, tensors)


KERNELS = native.kernels("cuda", _bind)
