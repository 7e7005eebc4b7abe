"""Keeps a `Graph` between calls, for as long as the edges stay the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fmgnn_fast._checks import is_readable, is_traced, is_transformed
from fmgnn_fast.graph import Graph


class GraphMemo:
    """Calls `build` again only when its arguments differ, by content, from the last ones.

    Addresses and version counters miss writes through NumPy, so it compares with copies. That
    costs a hundredth of a build on the CPU. On a GPU a comparison would wait for the device, and a
    trace cannot record one, so there it builds every time.
    """

    def __init__(self, build: Callable[..., Graph]) -> None:
        self._build = build
        self._last: tuple[list[Any], Graph] | None = None

    def __call__(self, *args: Any) -> Graph:
        if not all(_is_comparable(arg) for arg in args if isinstance(arg, Tensor)):
            return self._build(*args)
        last = self._last
        if last is None or not all(map(_same, args, last[0])):
            # Tensors made in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
                last = self._last = copies, self._build(*copies)
        return last[1]

    def __getstate__(self) -> dict[str, Any]:
        return {"_build": self._build, "_last": None}


def is_constant(tensor: Tensor) -> bool:
    """Whether no derivative can flow through what is made from this tensor."""
    return not tensor.requires_grad and not is_transformed()


def is_recorded() -> bool:
    """Whether `jit.trace`, `make_fx` or `export` is recording a program for other inputs.

    `torch.compile` does not count, since it notices when a module's attributes change.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    return is_traced() or get_proxy_mode() is not None  # the second sees `pre_dispatch=True` too


def _is_comparable(tensor: Tensor) -> bool:
    return is_readable(tensor) and is_constant(tensor)


def _same(new: Any, old: Any) -> bool:
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return new.dtype == old.dtype and torch.equal(new, old)
    return type(new) is type(old) and new == old
