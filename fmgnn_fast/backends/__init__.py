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

from fmgnn_fast._torch_internals import constant_when_compiled
from fmgnn_fast.backends.kernel import Kernel
from fmgnn_fast.op_table import EVERY_OP, TABLE

__all__ = ["backend_for", "use_backend"]

NAMES = ("reference", "cpu", "triton", "cuda")
OPS = tuple(name for name, op in TABLE.items() if op.api == "ops")
METHODS = tuple(name for name, op in TABLE.items() if op.api == "geoopt")

# Each public function, and the op of the table that it runs, or that does its main step.
_FUNCTIONS = {
    function.removeprefix("ops."): name
    for name, op in EVERY_OP.items()
    for function in op.public_functions
}

# The default on a GPU, for the ops that have two kernels there. It is `triton` until timings say
# otherwise, and `make gpu-check` ends with the entries that its timings suggest.
GPU_DEFAULTS = {
    "expmap0": "triton",
    "logmap0": "triton",
    "project": "triton",
    "mobius_add": "triton",
    "dist": "triton",
    "cdist": "triton",
    "fuse": "triton",
    "fuse_tangent": "triton",
}


class _Choice(threading.local):
    name: str | None = None


_choice = _Choice()
# `os.environ.get` takes a microsecond to miss, so every call asks the dict behind it.
_ENVIRONMENT, _VARIABLE = os.environ._data, os.environ.encodekey("FMGNN_BACKEND")  # type: ignore[attr-defined]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on the named back end, which raises an error where it cannot run.

    It takes precedence over the variable `FMGNN_BACKEND`. A backward pass always uses the back end
    of its forward pass.

    Args:
        name: `"reference"`, `"cpu"`, `"triton"` or `"cuda"`.

    Examples:
        >>> with fmgnn_fast.use_backend("reference"):
        ...     fmgnn_fast.backend_for(torch.zeros(3), "cdist")
        'reference'
    """
    _check_name("name", name)
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(tensor: Tensor, op: str | None = None) -> str:
    """The name of the back end that would run an op here.

    Args:
        tensor: any tensor on the device in question.
        op: a function of `ops` or `lorentz`, as in `"cdist"` or `"lorentz.dist"`. Without it, the
            answer is the device's back end, which may lack some ops.

    Examples:
        >>> fmgnn_fast.backend_for(torch.zeros(3), "lorentz.dist")
        'cpu'
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, got {type(tensor).__name__}")
    if op is not None and op not in EVERY_OP:
        op = _kernel_of(op)
    return _choose(tensor.device, op, _choice.name)


def _kernel_of(function: str) -> str:
    """The op of the table behind a public function. A bare name is first sought in `ops`."""
    for name in str(function).removeprefix("ops."), f"lorentz.{function}":
        if name in _FUNCTIONS:
            return _FUNCTIONS[name]
    raise ValueError(f"op must be one of {', '.join(_FUNCTIONS)}, got {function!r}")


def unavailable_reason(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on this device, or None if it can."""
    if name == "reference":
        return None
    module = _load(name)
    return module if isinstance(module, str) else module.unavailable_reason(device)


@functools.cache
def kernel(name: str, op: str) -> Kernel:
    module = _load(name)
    if isinstance(module, str):
        raise RuntimeError(f"the back end {name!r} cannot run: {module}")
    return module.KERNELS[op]


@constant_when_compiled
def _choose(device: torch.device, op: str | None, name: str | None) -> str:
    if name is None and _VARIABLE not in _ENVIRONMENT:
        return _remembered_default(device, op)
    return _choose_anew(device, op, name)


@functools.cache
def _remembered_default(device: torch.device, op: str | None) -> str:
    return _choose_anew(device, op, None)


def _choose_anew(device: torch.device, op: str | None, name: str | None) -> str:
    name = name or os.environ.get("FMGNN_BACKEND")
    if name:
        _check_name("FMGNN_BACKEND", name)
        if reason := unavailable_reason(name, device):
            raise RuntimeError(f"the back end {name!r} cannot run on {device}: {reason}")
    else:
        name = _default(device, op)
    if op is None or name == "reference" or name in EVERY_OP[op].backends:
        return name
    return _choose(device, op, "triton") if name == "cuda" else "reference"


def _default(device: torch.device, op: str | None) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device.type, "reference")
    if name == "triton" and op in GPU_DEFAULTS:
        preferred = GPU_DEFAULTS[op]
        if preferred != name and not unavailable_reason(preferred, device):
            return preferred
    if reason := unavailable_reason(name, device):
        _warn_once(f"fmgnn-fast runs on the slow reference, since {name!r} cannot: {reason}")
        return "reference"
    return name


@functools.cache
def _load(name: str) -> ModuleType | str:
    """Returns the back end's module, or else the reason why it does not load."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    # A Triton that is too old, or half installed, can raise anything.
    except Exception as error:
        if name in ("cpu", "cuda") and importlib.util.find_spec("fmgnn_fast._C") is None:
            return (
                "the install found no C++ compiler. Get GCC 12 or Clang 14 or later "
                "(apt install g++, xcode-select --install, winget install LLVM), "
                "then reinstall fmgnn-fast with --no-cache-dir --force-reinstall --no-deps"
            )
        if name == "triton":
            return f"it needs Triton 3.6 or later, and does not load ({error})"
        return f"it does not load ({error})"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _check_name(argument: str, name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown back end {name!r}: {argument} must be one of {', '.join(NAMES)}")
