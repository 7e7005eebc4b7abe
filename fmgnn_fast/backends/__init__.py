"""The choice of back end.

A kernel back end is a module with `KERNELS`, a `Kernel` for each op that it has, and
`unavailable_reason(device)`, which says why it cannot run there, or returns None.
"""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from fmgnn_fast.backends.kernel import Kernel
from fmgnn_fast.backends.reference import methods

__all__ = ["backend_for", "use_backend"]

NAMES = ("reference", "cpu", "triton", "cuda")
OPS = (
    "expmap0",
    "logmap0",
    "project",
    "mobius_add",
    "dist",
    "cdist",
    "pair_sqdist",
    "fuse",
    "fuse_tangent",
    "aggregate",
    "coreset_readout",
)
METHODS = tuple(methods.FORMULAS)  # the ops behind fmgnn_fast.geoopt
_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}  # by device type


class _Choice(threading.local):
    name: str | None = None


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on the named back end, which raises where it cannot run.

    It takes precedence over the variable `FMGNN_BACKEND`. A backward pass always uses the back end
    of its forward pass.
    """
    _check_name("name", name)
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(tensor: Tensor, op: str | None = None) -> str:
    """The name of the back end that would run `op` on this tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, got {type(tensor).__name__}")
    if op is not None and op not in OPS and op not in METHODS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, got {op!r}")
    return _choose(tensor.device, op, _choice.name)


def unavailable_reason(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on this device, or None if it can."""
    if name == "reference":
        return None
    module = _load(name)
    return module if isinstance(module, str) else module.unavailable_reason(device)


def kernel(name: str, op: str) -> Kernel:
    return _kernels(name)[op]


def _choose(device: torch.device, op: str | None, name: str | None) -> str:
    name = name or os.environ.get("FMGNN_BACKEND")
    if not name:
        name = _DEFAULTS.get(device.type, "reference")
        if reason := unavailable_reason(name, device):
            _warn_once(f"fmgnn-fast runs on the slow reference, since {name!r} cannot: {reason}")
        return "reference" if reason else name
    _check_name("FMGNN_BACKEND", name)
    if reason := unavailable_reason(name, device):
        raise RuntimeError(f"the back end {name!r} cannot run on {device}: {reason}")
    if name == "cuda" and op is not None and op not in _kernels(name):
        return _choose(device, op, "triton")
    return name


# What torch.compiler.assume_constant_result does, without loading the compiler.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _kernels(name: str) -> dict[str, Kernel]:
    module = _load(name)
    if isinstance(module, str):
        raise RuntimeError(f"the back end {name!r} cannot run: {module}")
    return module.KERNELS


@functools.cache
def _load(name: str) -> ModuleType | str:
    """The back end's module, or why it does not load."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        if name in ("cpu", "cuda") and importlib.util.find_spec("fmgnn_fast._C") is None:
            return (
                "the install found no C++ compiler. Get GCC 12 or Clang 14 or later "
                "(apt install g++, xcode-select --install, winget install LLVM), "
                "then reinstall fmgnn-fast with --no-cache-dir --force-reinstall --no-deps"
            )
        return f"it does not load ({error})"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _check_name(argument: str, name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown back end {name!r}: {argument} must be one of {', '.join(NAMES)}")
