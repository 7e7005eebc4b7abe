"""Counts the launches and Python calls of the default model's two passes on `triton`, with no GPU.

    python bench/step_counts.py

On a graph of Cora's size a GPU spends its time on these, and not on arithmetic. Triton's launcher
is replaced by a counter, so no kernel runs and the launcher's own Python is left out.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from fmgnn_fast import use_backend
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.nn import FMGNN

TRAINED_WITH = {"dropout": 0.5, "hops": 2, "self_weight": 0.2}
_ALLOCATIONS = ("empty", "sparse_compressed", "sparse_csr", "unsafe_view")


class _TorchLaunches(TorchDispatchMode):
    """Counts torch's own ops that write a tensor, each as one launch."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        writes = not op.is_view and not any(word in op.name() for word in _ALLOCATIONS)
        self._counts["torch"] += writes and torch.is_tensor(first) and first.numel() > 0
        return result


def counts_of(step: Callable[[], object]) -> Counter[str]:
    """The `triton` and `torch` launches and the `python` calls of a step, once it is warm."""
    counts: Counter[str] = Counter()

    def note_call(frame: Any, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename != __file__:
            counts["python"] += 1

    # The stand-ins are functions of this file, since a mock's own calls would be counted.
    def note_launch(*_: Any, **__: Any) -> object:
        counts["triton"] += 1
        return defaultdict(lambda: note_launch)  # as a compiled kernel, which takes a grid

    def nothing(*_: Any) -> None:
        return None

    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=nothing)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", note_launch),
        mock.patch("fmgnn_fast.backends.triton.unavailable_reason", nothing),
        # As on a GPU, no value may be read. And the counting mode must not change the ops' path.
        mock.patch("fmgnn_fast._checks.is_readable", nothing),
        mock.patch("fmgnn_fast.nn._memo.is_readable", nothing),
        mock.patch("fmgnn_fast._checks.has_dispatch_mode", int),
        mock.patch.dict("fmgnn_fast.kernels.launch._found", clear=True),
        use_backend("triton"),
    ):
        step()
        sys.setprofile(note_call)
        step()
        sys.setprofile(None)
        counts["triton"] = 0
        with _TorchLaunches(counts):
            step()
    return counts


def model_step(*, sparse: bool, **settings: Any) -> Callable[[], object]:
    data = generate(2708, 10_556, features=1433, classes=7, words=18 if sparse else None)
    model = FMGNN(1433, 64, 2, 7, cached=True, **settings)
    parameters, incoming = list(model.parameters()), torch.ones(2708, 7)
    x, edges = data.x, data.edge_index
    return lambda: torch.autograd.grad(model(x, edges), parameters, incoming)


def main() -> None:
    table = []
    for sparse in False, True:
        for settings in {}, TRAINED_WITH:
            counts = counts_of(model_step(sparse=sparse, **settings))
            name = "sparse" if sparse else "dense"
            table.append([name, settings or "", *map(counts.get, ("triton", "torch", "python"))])
    headers = ["features", "settings", "Triton launches", "torch's launches", "Python calls"]
    print(tabulate(table, headers))


if __name__ == "__main__":
    main()
