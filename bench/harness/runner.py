"""Runs a comparison: parity, then warm-up and memory, then interleaved timing."""

import functools
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from fmgnn_fast import backends, use_backend
from fmgnn_fast.diagnostics.matmul import OWN, fastest_matmul
from fmgnn_fast.diagnostics.measure import seconds_per_call, track_memory
from harness.comparison import Call, Comparison, Contender, Row
from harness.plan import Plan

_MOST_ROUNDS = 15
_SECONDS_EACH = 1.5  # a contender's time, which decides how many rounds it joins
_SLOW_SECONDS = 2.5  # a rival whose call takes longer is timed once, and others at least 3 times
_SAMPLE_SECONDS = 0.02  # shorter calls are repeated within a sample, which hides launch latency
_KEPT_ENTRIES = 50_000  # of each result, to compare the contenders at the timed size
_SAME = 1e-3
# These kinds get the fastest matmul. Ours and geoopt run as their users have them.
_BASELINES = ("floor", "eager", "compiled", "pyg", "torch")
_SHORT_SECONDS = 0.1  # in a call as short as this, the way to another matmul may cost its gain

Context = Callable[[], AbstractContextManager]

_timed_seconds = 0.0


def clock() -> float:
    """pytest-benchmark's timer. It advances by our samples, which on a GPU come from events."""
    return _timed_seconds


@dataclass
class _Entry:
    row: Row
    call: Call
    results: list[np.ndarray] | None
    seconds: float  # a rough time, to plan by
    context: Context = nullcontext  # in which it is timed


def _loop(target: Callable[[], None], setup: Callable[[], None], rounds: int) -> None:
    for _ in range(rounds):
        setup()
        target()


def run(comparison: Comparison, plan: Plan, loop: Callable[..., None] = _loop) -> list[Row]:
    """Checks and times the contenders, and returns a row for each.

    `loop` runs the rounds: under pytest it is pytest-benchmark's `pedantic`.
    """
    contenders = [c for c in comparison.contenders if plan.wants(c.name, c.kind)]
    if not contenders:
        pytest.skip("none of the chosen contenders takes part")
    for contender in contenders:
        if contender.name in backends.NAMES:
            _check_parity(comparison.check_parity, contender.name)

    rows = [Row(contender.name, contender.kind) for contender in contenders]
    entries = []
    for contender, row in zip(contenders, rows, strict=True):
        with _rival_may_fail(row):
            entries.append(_prepare(contender, row, comparison, plan))
    _check_same(entries, strict=comparison.inputs[0].dtype == torch.float32)
    if entries:
        _time(entries, plan, loop)
    return rows


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@functools.cache
def _check_parity(check: Callable[[], None], backend: str) -> None:
    with use_backend(backend):
        check()


@contextmanager
def _rival_may_fail(row: Row) -> Iterator[None]:
    """A rival that lacks the memory, or the dtype, is reported as such. Ours must run."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if row.kind in ("ours", "reference"):
            raise
        row.samples.clear()
        row.note = f"did not run: {type(error).__name__}: {str(error).strip()[:90]}".split("\n")[0]


def _prepare(contender: Contender, row: Row, comparison: Comparison, plan: Plan) -> _Entry:
    """Builds a contender and measures its peak.

    That counts the inputs, what the contender keeps between calls, and one call.

    That call runs on torch's own matmul, since oneDNN's copies would add to a rival's peak.
    """
    compiles = contender.kind == "compiled"
    is_baseline = contender.kind in _BASELINES and not plan.on_gpu
    with fastest_matmul() if is_baseline else nullcontext(set()) as libraries:
        with track_memory(plan.device) as setup:
            call = contender.build()
            start = time.perf_counter()
            # Compiling under the profiler would be slow.
            results = [] if compiles else _thinned(call())
            seconds = time.perf_counter() - start
        if compiles:
            results = _thinned(call())
            row.note = f"compiled in {time.perf_counter() - start:.0f} s"
    peak = setup.peak
    # A slow eager call sets nothing up, so its first peak is its peak. The interpreter is slow too.
    slow = seconds > _SLOW_SECONDS and contender.kind in ("eager", "geoopt")
    if not (slow or (plan.tiny and contender.name == "triton")):
        with track_memory(plan.device) as memory:
            seconds = seconds_per_call(call, plan.device)
        peak = setup.kept + memory.peak
    if contender.kind != "floor":
        row.peak_bytes = peak + sum(map(_bytes, contender.inputs or comparison.inputs))
    entry = _Entry(row, call, results if contender.same else None, seconds)
    if libraries - {OWN} and (seconds > _SHORT_SECONDS or _gains_from_fastest_matmul(entry, plan)):
        entry.context, row.matmul = fastest_matmul, sorted(libraries)
    return entry


def _gains_from_fastest_matmul(entry: _Entry, plan: Plan) -> bool:
    least = {fastest_matmul: np.inf, nullcontext: np.inf}
    for context in [*least] * 4:
        with context():
            seconds = seconds_per_call(entry.call, plan.device, _repeats(entry, plan))
        least[context] = min(least[context], seconds)
    return least[fastest_matmul] < least[nullcontext]


def _repeats(entry: _Entry, plan: Plan) -> int:
    return 1 if plan.tiny else int(np.clip(_SAMPLE_SECONDS / entry.seconds, 1, 1000))


def _check_same(entries: list[_Entry], strict: bool) -> None:
    """Compares each contender's results with the first one's.

    In a half dtype plain PyTorch may keep no digit of a sum: that is reported, not judged.
    """
    compared = [(entry.row, entry.results) for entry in entries if entry.results is not None]
    for row, results in compared[1:]:
        first, expected = compared[0]
        pairs = zip(results, expected, strict=True)
        errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30) for a, b in pairs]
        row.deviation = float(np.nan_to_num(np.max(errors), nan=1e30))
        if strict and row.deviation > _SAME:
            raise AssertionError(f"{row.name} differs from {first.name} by {row.deviation:.1e}")


def _time(entries: list[_Entry], plan: Plan, loop: Callable[..., None]) -> None:
    """Times the contenders in turns.

    The loop's target is the first contender, and the others are spread between its rounds.
    """

    def count(entry: _Entry) -> int:
        least = 5 if entry.row.kind == "ours" else 3 if entry.seconds < _SLOW_SECONDS else 1
        return plan.rounds or int(np.clip(_SECONDS_EACH / entry.seconds, least, _MOST_ROUNDS))

    def sample(entry: _Entry) -> float:
        repeats = _repeats(entry, plan)
        with entry.context():
            entry.row.samples.append(seconds_per_call(entry.call, plan.device, repeats))
        # The first calls of a scripted function, and any call under the profiler, are slower.
        entry.seconds = min(entry.seconds, entry.row.samples[-1])
        return entry.row.samples[-1]

    first, *others = entries
    rounds = count(first)

    def time_others() -> None:
        progress = (len(first.row.samples) + 1) / rounds
        for entry in others:
            due = round(progress * count(entry))
            while len(entry.row.samples) < due and not entry.row.note.startswith("did not run"):
                with _rival_may_fail(entry.row):
                    sample(entry)

    def time_first() -> None:
        global _timed_seconds
        _timed_seconds += sample(first)

    loop(time_first, setup=time_others, rounds=rounds)


def _thinned(results: Any) -> list[np.ndarray]:
    flat = [x.detach().flatten() for x in ([results] if isinstance(results, Tensor) else results)]
    return [x[:: len(x) // _KEPT_ENTRIES | 1].double().cpu().numpy().copy() for x in flat]


def _bytes(x: Tensor) -> int:
    if x.layout == torch.strided:
        return x.nbytes
    return x.values().nbytes + x.col_indices().nbytes + x.crow_indices().nbytes
