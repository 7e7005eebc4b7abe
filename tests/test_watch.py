"""A dead or silent process ends the others with an error, and a slow one does not."""

import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
from processes import in_processes, outcomes_in_processes

from fmgnn_fast.app.processes import ranks, watch

pytestmark = pytest.mark.slow


def hurried():
    """The same watch, at about twenty times its pace."""
    return mock.patch.multiple(watch, _PAUSE=0.1, _SILENCE=1.5, _GRACE=0.4, _ANSWERS_AHEAD=40)


def wait_for_slow_ones():
    with hurried():
        for slow in (0, 2):
            with ranks.watching(), ranks.watching():
                if ranks.rank() == slow:
                    ctypes.PyDLL(None).sleep(3)  # this holds the GIL
                total = ranks.total(torch.ones(1))
    return int(total)


def test_a_process_that_is_busy_for_longer_than_the_silence_is_waited_for():
    assert in_processes(3, wait_for_slow_ones) == [3, 3, 3]


def wait_for_a_late_one():
    with hurried(), mock.patch.object(watch, "_ANSWERS_AHEAD", 5):
        for seconds in (0, 3):
            threading.Event().wait(seconds * ranks.is_first())
            with ranks.watching():
                total = ranks.total(torch.ones(1))
    return int(total)


def test_a_process_may_do_its_own_work_between_two_runs():
    assert in_processes(2, wait_for_a_late_one) == [2, 2]


def test_processes_that_torchrun_restarts_do_not_find_the_addresses_of_the_dead_ones():
    store = torch.distributed.HashStore()

    def meet(rank, late, attempt):
        threading.Event().wait(0.1 * (rank == late))
        part = ranks._unused_part(store, rank, 3)
        part.set(f"address/{rank}", attempt)
        return [part.get(f"address/{each}").decode() for each in range(3)]

    with ThreadPoolExecutor(3) as threads:
        for late, attempt in enumerate("abc"):
            assert [*threads.map(meet, range(3), [late] * 3, attempt * 3)] == [[attempt] * 3] * 3


def lose_one(victim, mishap, others):
    processes = ranks.total(torch.eye(3).long()[ranks.rank()] * os.getpid()).tolist()
    if mishap == signal.SIGSTOP and ranks.is_first():
        end = watch._end

        def end_with_the_frozen_one(cause):
            psutil.Process(processes[victim]).kill()
            end(cause)

        # Otherwise the launcher would wait for the frozen process.
        mock.patch.object(watch, "_end", end_with_the_frozen_one).start()
    with hurried(), ranks.watching():
        if ranks.rank() == victim:
            os.kill(os.getpid(), mishap)
        if others == "work":
            threading.Event().wait()
        ranks.total(torch.ones(1))


@pytest.mark.parametrize(
    ("victim", "mishap", "others"),
    [(1, "SIGKILL", "wait"), (0, "SIGKILL", "work"), (2, "SIGSTOP", "wait")],
)
def test_the_others_end_with_an_error(victim, mishap, others):
    """A stopped process keeps its connections open, as a machine without power does."""
    outcomes = outcomes_in_processes(
        3, lose_one, victim, getattr(signal, mishap), others, timeout=60
    )
    assert outcomes.pop(victim).exit_code == -signal.SIGKILL
    assert [outcome.exit_code for outcome in outcomes] == [1, 1]
    assert not any("Timeout" in outcome.trace for outcome in outcomes)
    if (mishap, others) == ("SIGKILL", "wait"):
        assert all("ConnectionError: another process" in outcome.trace for outcome in outcomes)
