"""Time and memory of a call, on the CPU or a GPU."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

__all__ = [
    "Memory",
    "Stopwatch",
    "median_seconds",
    "seconds_per_call",
    "select_device",
    "track_memory",
]


def select_device(name: str) -> torch.device:
    """The device that `--device` names, made the current one. `auto` prefers a GPU."""
    gpus = torch.cuda.device_count()
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    if name not in ("auto", *present):
        raise ValueError(f"--device must be one of auto, {', '.join(present)} here, got {name!r}")
    device = torch.device(name if name != "auto" else "cuda" if gpus else "cpu")
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


class Stopwatch:
    """A clock that starts when it is made.

    On a GPU it uses events, and waits only when it is read.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._stop = self._now()

    def stop(self) -> "Stopwatch":
        self._stop = self._now()
        return self

    @property
    def seconds(self) -> float:
        if isinstance(self._start, float) and isinstance(self._stop, float):
            return self._stop - self._start
        assert isinstance(self._start, torch.cuda.Event)
        assert isinstance(self._stop, torch.cuda.Event)
        self._stop.synchronize()
        return self._start.elapsed_time(self._stop) / 1000

    def _now(self) -> float | torch.cuda.Event:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def seconds_per_call(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Returns the mean time of a call, over several in a row."""
    watch = Stopwatch(device)
    for _ in range(repeats):
        call()
    return watch.stop().seconds / repeats


def median_seconds(
    calls: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    """Each call's median time after a warm-up. They take turns, so that a busy moment hits all."""
    times = [[seconds_per_call(call, device) for call in calls] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


@dataclass
class Memory:
    """Bytes of tensors, above the level at which the measurement began."""

    peak: int = 0
    kept: int = 0


@contextmanager
def track_memory(device: torch.device) -> Iterator[Memory]:
    """Counts what torch's allocator hands out. The result is filled in when the block ends."""
    memory = Memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield memory
        memory.peak = torch.cuda.max_memory_allocated(device) - before
        memory.kept = torch.cuda.memory_allocated(device) - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=False) as trace:
        yield memory
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = list(accumulate((event.nbytes() for event in events), initial=0))
    memory.peak, memory.kept = max(levels), levels[-1]
