"""Where a step's time and memory go, op by op. It needs only torch."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast._torch_internals import TorchDispatchMode
from fmgnn_fast.diagnostics.measure import Stopwatch, median_seconds, track_memory
from fmgnn_fast.op_table import TABLE

__all__ = ["OpCost", "Profile", "op_costs", "profile", "write_trace"]

# Both passes of an op on a graph are handed its edges in both directions, and read one.
_UNREAD = {
    f"fmgnn_fast::{name}{suffix}": arguments
    for name, op in TABLE.items()
    if "out_neighbors" in op.operands
    for suffix, arguments in (
        ("", {"out_weights", "out_offsets", "out_neighbors"}),
        ("_backward", {"x", "weights", "offsets", "neighbors"}),
    )
}
_LEAST_SHARE = 0.005  # of the time; torch's ops below it share one row
_COPIED_BYTES = 1 << 26  # more than most caches hold


@dataclass
class OpCost:
    """What one op costs in a step, as means over the profiled steps."""

    calls: float = 0
    seconds: float = 0
    allocated: float = 0  # bytes of new results
    moved: float = 0  # bytes, if each argument is read once and each result written once

    def __add__(self, other: "OpCost") -> "OpCost":
        return OpCost(*map(operator.add, astuple(self), astuple(other)))


@dataclass(repr=False)
class Profile:
    """What `profile` returns. It prints as the table of `fmgnn-fast profile`.

    Attributes:
        seconds: the median time of a step that nothing watches.
        peak_bytes: the most that torch's allocator holds in a step, beyond what it held before.
        ops: each op's `calls`, `seconds`, and bytes `allocated` and `moved`, the slowest first.
            This package's ops have their bare names, and torch's begin with `aten::`.
        copy_rate: the bytes a second that a large copy reads and writes on the same device.
    """

    seconds: float
    peak_bytes: int
    ops: dict[str, OpCost]
    copy_rate: float

    def __repr__(self) -> str:
        total = sum(self.ops.values(), OpCost())
        minor = [
            name
            for name, cost in self.ops.items()
            if name.startswith("aten::") and cost.seconds < _LEAST_SHARE * total.seconds
        ]
        rows = {name: cost for name, cost in self.ops.items() if name not in minor}
        if minor:
            rows[f"{len(minor)} other ops"] = sum((self.ops[name] for name in minor), OpCost())
        rows["all ops"] = total
        line = f"{{:{max(map(len, rows))}}}  {{:>5}}  {{:>9}}  {{:>6}}  {{:>12}}  {{:>7}}".format
        table = [
            line(
                name,
                f"{cost.calls:.0f}",
                f"{cost.seconds * 1e3:,.2f}",
                f"{cost.seconds / max(total.seconds, 1e-9):.1%}",
                f"{cost.allocated / 1e6:,.1f}",
                f"{cost.moved / max(cost.seconds, 1e-9) / 1e9:,.1f}",
            )
            for name, cost in rows.items()
        ]
        return "\n".join(
            [
                f"One step takes {self.seconds * 1e3:,.1f} ms and, beyond its inputs, "
                f"{self.peak_bytes / 1e6:,.1f} MB at its peak.\n",
                line("op", "calls", "ms", "share", "MB allocated", "GB/s"),
                *table,
                "\nGB/s counts each argument and result once. "
                f"A large copy reaches {self.copy_rate / 1e9:,.1f} GB/s.",
            ]
        )


def profile(step: Callable[[], object], steps: int = 3) -> Profile:
    """Measure where the time and memory of your own step go, op by op, forward and backward.

    The step really runs, `2 * steps + 3` times, so one that trains changes its model. It is
    measured on the GPU that its ops use, if any, and otherwise on the CPU.

    The table lists the outermost ops that reach torch's dispatcher. Time in Python and the update
    of `fmgnn_fast.optim` count only towards the step's total. A compiled step is timed as it is,
    and its table is that of the same step uncompiled.

    Args:
        step: a function of no arguments, such as one forward pass, backward pass and update.
        steps: the number of steps that are timed whole, and then op by op.

    Returns:
        A `Profile`, which prints as a table and holds its figures as `seconds`, `peak_bytes` and
        `ops`.

    Example:
        >>> import torch, fmgnn_fast
        >>> v = torch.randn(1000, 16, requires_grad=True)
        >>> found = fmgnn_fast.profile(lambda: fmgnn_fast.ops.expmap0(v, -1.0).sum().backward())
        >>> print(found)  # doctest: +ELLIPSIS
        One step takes ... ms and, beyond its inputs, ... MB at its peak.
        ...
        >>> found.ops["aten::sum"].calls
        1.0
    """
    if not callable(step):
        raise TypeError(
            f"step must be a function of no arguments, got {type(step).__name__}: "
            "pass the function itself, as in profile(lambda: model(x).sum().backward())"
        )
    if isinstance(steps, bool) or not hasattr(steps, "__index__"):
        raise TypeError(f"steps must be a whole number, got {steps!r}")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    device = _device_of(step)
    (seconds,) = median_seconds([step], device, steps)
    with track_memory(device) as memory:
        step()
    costs = op_costs(step, device, steps)
    # A fresh target would measure the operating system's page faults.
    source, target = torch.ones(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    (copy,) = median_seconds([lambda: target.copy_(source)], device, 3)
    return Profile(seconds, memory.peak, costs, 2 * _COPIED_BYTES / copy)


def op_costs(step: Callable[[], object], device: torch.device, steps: int) -> dict[str, OpCost]:
    """The costs of the ops that a warmed-up step calls, the slowest first."""
    costs: dict[str, OpCost] = defaultdict(OpCost)
    for name, watch, allocated, moved in _recorded(step, device, steps).calls:
        costs[name.removeprefix("fmgnn_fast::")] += OpCost(1, watch.seconds, allocated, moved)
    ordered = sorted(costs.items(), key=lambda item: -item[1].seconds)
    return {name: OpCost(*(part / steps for part in astuple(cost))) for name, cost in ordered}


def write_trace(step: Callable[[], object], path: Path) -> None:
    """One step in Chrome's trace format, which Perfetto opens."""
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as trace:
        step()
    trace.export_chrome_trace(str(path))
    # The profiler only logs a failed write, as to a full disk.
    if not (path.exists() and path.stat().st_size):
        raise OSError("the profiler could not save its trace")


def _device_of(step: Callable[[], object]) -> torch.device:
    devices = _recorded(step, torch.device("cpu"), 1).devices
    if not devices:
        raise ValueError("the step ran no op on a tensor, so there is nothing to profile")
    others = sorted((device for device in devices if device.type != "cpu"), key=str)
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        used = ", ".join(map(str, others))
        raise ValueError(f"profile measures the CPU or one CUDA device, and the step uses {used}")
    return others[0] if others else torch.device("cpu")


def _recorded(step: Callable[[], object], device: torch.device, steps: int) -> "_Recorder":
    # A function that the compiler first meets under a dispatch mode would never be compiled.
    with torch.compiler.set_stance("force_eager"), _Recorder(device) as recorder:
        for _ in range(steps):
            step()
    return recorder


class _Recorder(TorchDispatchMode):
    """Sees each outermost op, forward and backward, together with its tensors."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.calls: list[tuple[str, Stopwatch, int, int]] = []
        self.devices: set[torch.device] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = Stopwatch(self._device)
        result = op(*args, **(kwargs or {}))
        watch.stop()
        name = op._schema.name
        named = zip(op._schema.arguments, args, strict=False)
        read = _tensors(arg for spec, arg in named if spec.name not in _UNREAD.get(name, ()))
        written = _tensors([result])
        self.devices.update(tensor.device for tensor in (*read, *written))
        known = set(map(_address, filter(_is_dense, read)))
        new = [x for x in written if not _is_dense(x) or _address(x) not in known]
        only_renames = op.is_view or (written and not new)
        if (read or written) and (op._schema.is_mutable or not only_renames):
            self.calls.append((name, watch, _bytes(new), _bytes(read) + _bytes(written)))
        return result


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among the values, and those in their lists."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _is_dense(x: Tensor) -> bool:
    """Whether it has a storage of its own, which sparse tensors and PyG's `EdgeIndex` lack."""
    return x.layout == torch.strided and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _bytes(tensors: list[Tensor]) -> int:
    """Sums the bytes of the dense tensors. An expanded one counts for what it stores."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in filter(_is_dense, tensors))
