"""Runs steps as processes against one deadline, and writes a report as they end.

Each step is a process of its own, since one bad access on a GPU fails all that follows it in the
same process. This module imports only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

GRACE_SECONDS = 5  # between an interrupt, after which pytest prints what it has found, and a kill


class Step(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python
    environment: Mapping[str, str] = {}
    table: Path | None = None  # Markdown that the step writes, to be copied into the report
    judged: bool = True  # False for one that only fills a cache, whose failure does no harm
    needs: str | None = None  # the name of a step that must have passed


class Phase(NamedTuple):
    """Steps that run at the same time, and their share of the time that is left."""

    share: float
    steps: Sequence[Step]


class Supervisor:
    def __init__(self, out: Path, cwd: Path, at_once: int) -> None:
        self.out, self.cwd, self.at_once = out, cwd, at_once
        self.outcomes: dict[str, str] = {}  # of the judged steps, by name
        self._running: dict[str, tuple[subprocess.Popen[bytes], float]] = {}
        self._closed = False
        out.mkdir(parents=True, exist_ok=True)
        for name in ("report.md", "log.txt"):
            (out / name).write_bytes(b"")

    def write(self, text: str, file: str = "report.md") -> None:
        if file == "report.md":
            print(text, flush=True)
        with (self.out / file).open("a", encoding="utf-8") as stream:
            print(text, file=stream)

    def start(self, step: Step, *, background: bool = False) -> None:
        """Starts a step's process.

        One that is started ahead of its phase is only waited for there.
        """
        with self._log(step).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, *step.arguments],
                cwd=self.cwd,
                env={**os.environ, **step.environment},
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._running[step.name] = process, time.monotonic()
        if background:
            os.setpriority(os.PRIO_PGRP, process.pid, 19)

    def run(self, phases: Sequence[Phase], deadline: float) -> None:
        """Runs the phases in turn.

        None runs past its share, and the time that it leaves goes to the later ones.
        """
        with ThreadPoolExecutor(self.at_once) as pool:
            try:
                for index, phase in enumerate(phases):
                    now, shares = time.monotonic(), sum(later.share for later in phases[index:])
                    end = now + (deadline - now) * phase.share / shares
                    futures = [pool.submit(self._complete, step, end) for step in phase.steps]
                    for step, future in zip(phase.steps, futures, strict=True):
                        self._report(step, *future.result())
            finally:  # on Ctrl-C too, since the steps are outside the terminal's process group
                self._closed = True
                for process, _ in list(self._running.values()):
                    _signal(process, signal.SIGKILL)

    def _complete(self, step: Step, end: float) -> tuple[str, float]:
        """Runs a step to its end, and returns how it ended and the seconds since it started."""
        if step.table:
            step.table.unlink(missing_ok=True)
        if step.name not in self._running:
            self._log(step).write_bytes(b"")
            if self._closed or (step.needs and self.outcomes[step.needs] != "passed"):
                return "NOT RUN", 0
            self.start(step)
        process, started = self._running[step.name]
        try:
            status = process.wait(max(end - GRACE_SECONDS - time.monotonic(), 0))
            outcome = "passed" if status == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
            _signal(process, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        _signal(process, signal.SIGKILL)  # a worker that outlived it would hold on to the GPU
        process.wait()
        del self._running[step.name]
        return outcome, time.monotonic() - started

    def _report(self, step: Step, outcome: str, seconds: float) -> None:
        output = self._log(step).read_text("utf-8", errors="replace")
        self._log(step).unlink()
        self.write(f"\n$ python {' '.join(step.arguments)}\n{output}", "log.txt")
        lines = output.splitlines() or [""]
        if outcome == "passed" and "skipped" in lines[-1] and "passed" not in lines[-1]:
            outcome = "skipped"
        if not step.judged:
            self.write(f"\n({step.name}: {outcome.lower()} within {seconds:.0f} s)")
            return
        self.outcomes[step.name] = outcome
        self.write(f"\n## {step.name}: {outcome} within {seconds:.0f} s\n")
        if step.table and step.table.exists():
            self.write(step.table.read_text("utf-8"))
        if output:
            self.write("\n".join(["```", *lines[-1 if outcome == "passed" else -30 :], "```"]))

    def _log(self, step: Step) -> Path:
        return self.out / f"{''.join(c if c.isalnum() else '-' for c in step.name)}.log"


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
