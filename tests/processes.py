"""Runs a test's code in several processes, which talk by gloo over the loopback interface.

`in_processes` forks them from a server that has made the slow imports once, so a group costs a
fraction of a second. `torchrun` is the real launcher, for the few tests that are about it.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import connection, forkserver
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_PRELOADED = ["pytest", "torch.distributed.fsdp", "fmgnn_fast.nn", "sklearn.metrics"]
_PRELOADED += ["fmgnn_fast.app.cli", "fmgnn_fast.app.embed.fitting", "duckdb", "pandas"]
_PRELOADED += ["fmgnn_fast.geoopt", "torch.distributed.checkpoint.state_dict"]


class Failure(NamedTuple):
    """How a process ended without a result."""

    exit_code: int  # minus the signal that killed it
    trace: str  # its traceback, or where it stood when its time ran out


def in_processes(count, function, *args, timeout=120):
    """Returns what `function(*args)` gives in each of `count` processes, by rank.

    They have joined the default group, and have `torchrun`'s variables, one thread and the seed 0.
    The function must stand at the top of a module, and its arguments and result must pickle. The
    first failure ends all processes, and fails the test with their tracebacks.
    """
    outcomes = _run(count, function, args, timeout, stop_at_failure=True)
    reports = [
        f"process {rank} of {count} ended with {outcome.exit_code}\n{outcome.trace}"
        for rank, outcome in enumerate(outcomes)
        if isinstance(outcome, Failure)
    ]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)
    return outcomes


def outcomes_in_processes(count, function, *args, timeout=120):
    """As `in_processes`, but each process ends by itself, with its result or with a `Failure`."""
    return _run(count, function, args, timeout, stop_at_failure=False)


def torchrun(count, *words, timeout=300):
    """Runs a script, or `-m` and a module, and returns the `CompletedProcess` with its output."""
    _skip_without_gloo()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", count]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, command)), env=os.environ | LOOPBACK, **pipes) as launcher:
        try:
            output = launcher.communicate(timeout=timeout)
        except BaseException:
            for process in [*launcher.children(recursive=True), launcher]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
    return subprocess.CompletedProcess(command, launcher.returncode, *output)


def own_rows(counts, group=None):
    """This process's slice of a batch, of which the processes hold so many rows each."""
    rank = dist.get_rank(group)
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def _run(count, function, args, timeout, stop_at_failure):
    _skip_without_gloo()
    # A plain pickle copies tensors, where multiprocessing's would share their memory.
    call = pickle.dumps(functools.partial(function, *args))
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        try:
            for rank in range(count):
                given = call, rank, count, folder, dict(os.environ), timeout
                process = _forks().Process(target=_one_process, args=given)
                process.start()
                processes.append(process)
            # Each process ends itself in time. The margin lets it write down where it stood.
            _wait(processes, time.monotonic() + timeout + 10, stop_at_failure)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [_outcome(folder, rank, process) for rank, process in enumerate(processes)]


def _wait(processes, deadline, stop_at_failure):
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if stop_at_failure and any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 1)  # the others may be failing too
        if not connection.wait(running, max(deadline - time.monotonic(), 0)):
            return


def _outcome(folder, rank, process):
    result, trace = folder / f"{rank}.result", folder / f"{rank}.trace"
    if result.exists():
        return pickle.loads(result.read_bytes())
    return Failure(process.exitcode, trace.read_text() if trace.exists() else "")


def _one_process(call, rank, count, folder, environment, timeout):
    gc.freeze()  # to walk the server's objects would copy their pages
    trace = (folder / f"{rank}.trace").open("w", buffering=1)
    faulthandler.enable(trace)
    faulthandler.dump_traceback_later(timeout, exit=True, file=trace)
    os.environ.clear()
    os.environ.update(environment | LOOPBACK | {"TORCHELASTIC_RUN_ID": folder.name})
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count)))
    try:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        function = pickle.loads(call)
        torch.manual_seed(0)
        dist.barrier()
        result = pickle.dumps(function())
    except BaseException:
        traceback.print_exc(file=trace)
        sys.exit(1)
    (folder / f"{rank}.part").write_bytes(result)
    (folder / f"{rank}.part").rename(folder / f"{rank}.result")
    # A process that left at once could cut a connection that another is still reading.
    with contextlib.suppress(RuntimeError, ValueError):
        dist.barrier()


@functools.cache
def _forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    atexit.register(forkserver._forkserver._stop)  # it would outlive the tests by a moment
    return context


def _skip_without_gloo():
    if sys.platform == "win32" or not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("this needs a torch with gloo, and a system that can fork")
