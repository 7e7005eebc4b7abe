"""Where a step's time and memory go, op by op."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fmgnn_fast.app.files.replacing import replacing
from fmgnn_fast.diagnostics.measure import Stopwatch

# Both passes of `aggregate` are handed the graph in both directions, and read one.
_UNREAD = {
    "fmgnn_fast::aggregate": {"out_weights", "out_offsets", "out_neighbors"},
    "fmgnn_fast::aggregate_backward": {"x", "weights", "offsets", "neighbors"},
}


@dataclass
class OpCost:
    """Means over the profiled steps."""

    calls: float = 0
    seconds: float = 0
    allocated: float = 0  # bytes of new results
    moved: float = 0  # bytes, if each argument is read once and each result written once

    def __add__(self, other: "OpCost") -> "OpCost":
        return OpCost(*map(operator.add, astuple(self), astuple(other)))


def op_costs(step: Callable[[], object], device: torch.device, steps: int) -> dict[str, OpCost]:
    """The costs of the ops that a warmed-up step calls, the slowest first."""
    with _Recorder(device) as recorder:
        for _ in range(steps):
            step()
    costs: dict[str, OpCost] = defaultdict(OpCost)
    for name, watch, allocated, moved in recorder.calls:
        parts = 1, watch.seconds, allocated, moved
        costs[name.removeprefix("fmgnn_fast::")] += OpCost(*(part / steps for part in parts))
    return dict(sorted(costs.items(), key=lambda item: -item[1].seconds))


def write_trace(step: Callable[[], object], path: Path) -> None:
    """One step in Chrome's trace format, which Perfetto opens."""
    with replacing(path) as partial:
        with profile(record_shapes=True, profile_memory=True) as trace:
            step()
        trace.export_chrome_trace(str(partial))
        # The profiler only logs a failed write, as to a full disk.
        if not (partial.exists() and partial.stat().st_size):
            raise OSError("the profiler could not save its trace")


class _Recorder(TorchDispatchMode):
    """Sees each outermost op, forward and backward, together with its tensors."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.calls: list[tuple[str, Stopwatch, int, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = Stopwatch(self._device)
        result = op(*args, **(kwargs or {}))
        watch.stop()
        name = op._schema.name
        named = zip(op._schema.arguments, args, strict=False)
        read = _dense(arg for spec, arg in named if spec.name not in _UNREAD.get(name, ()))
        written = _dense([result])
        known = {tensor.untyped_storage().data_ptr() for tensor in read}
        new = [tensor for tensor in written if tensor.untyped_storage().data_ptr() not in known]
        if op._schema.is_mutable or (new and not op.is_view):
            self.calls.append((name, watch, _bytes(new), _bytes(read) + _bytes(written)))
        return result


def _dense(values: Iterable[Any]) -> list[Tensor]:
    leaves = tree_leaves(list(values))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _bytes(tensors: list[Tensor]) -> int:
    """An expanded tensor counts for what it stores."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
