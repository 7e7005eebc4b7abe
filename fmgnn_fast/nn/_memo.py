"""Keeps a `Graph` between calls, for as long as the edges stay the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fmgnn_fast._checks import is_plain, is_readable, is_traced, is_transformed
from fmgnn_fast.graph import Graph


@dataclass
class _Built:
    arguments: list[Any]
    graph: Graph

    def fits(self, arguments: tuple[Any, ...]) -> bool:
        return all(map(_same, arguments, self.arguments))


# What each function built last, while a memo keeps it. So a stack of layers builds a batch's graph
# once, and holds one copy of it.
_latest: WeakValueDictionary[Callable[..., Graph], _Built] = WeakValueDictionary()
_frozen: WeakSet[torch.UntypedStorage] = WeakSet()


def freeze(*tensors: Tensor) -> None:
    """Promises that nothing will write to these tensors, so a memo can know them by address."""
    _frozen.update(tensor.untyped_storage() for tensor in tensors)


class GraphMemo:
    """Calls `build` again only when its arguments differ, by content, from the last ones.

    Addresses and version counters miss writes through NumPy, so it compares with copies. That
    costs a hundredth of a build on the CPU. On a GPU a comparison would wait for the device, and a
    trace cannot record one, so there it builds every time, unless the tensors are frozen.
    """

    def __init__(self, build: Callable[..., Graph]) -> None:
        self._build = build
        self._last: _Built | None = None

    def __call__(self, *args: Any) -> Graph:
        if not all(_is_comparable(arg) for arg in args if isinstance(arg, Tensor)):
            return self._build(*args)
        own, shared = self._last, _latest.get(self._build)
        if own is not None and own.fits(args):
            return own.graph
        if shared is None or shared is own or not shared.fits(args):
            # Tensors made in inference mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                copies = list(map(_kept, args))
                shared = _latest[self._build] = _Built(copies, self._build(*copies))
        self._last = shared
        return shared.graph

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


def _is_frozen(tensor: Tensor) -> bool:
    return is_plain((tensor,)) and tensor.untyped_storage() in _frozen


def _is_comparable(tensor: Tensor) -> bool:
    return (is_readable(tensor) or _is_frozen(tensor)) and is_constant(tensor)


def _kept(arg: Any) -> Any:
    return arg.clone() if isinstance(arg, Tensor) and arg.is_cpu else arg


def _same(new: Any, old: Any) -> bool:
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        is_alike = new.dtype == old.dtype and new.device == old.device
        return is_alike and (torch.equal(new, old) if new.is_cpu else new.is_set_to(old))
    return type(new) is type(old) and new == old
