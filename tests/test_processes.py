"""The tests' own launcher gives results and tracebacks, and ends processes that hang."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from processes import in_processes, outcomes_in_processes

pytestmark = pytest.mark.slow


def total_with(mishap):
    if dist.get_rank() == 1 and mishap == "raises":
        raise KeyError("the cause")
    if dist.get_rank() == 1 and mishap == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if mishap == "hangs":
        time.sleep(600)
    dist.all_reduce(total := torch.tensor(dist.get_rank()))
    return dist.get_rank(), int(total)


def test_results_come_back_by_rank():
    assert in_processes(3, total_with, None) == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize(
    ("mishap", "timeout", "report"),
    [("raises", 60, "KeyError: 'the cause'"), ("hangs", 2, r"Timeout \(0:00:02\)")],
)
def test_a_failure_is_reported_with_its_place(mishap, timeout, report):
    with pytest.raises(pytest.fail.Exception, match=report) as raised:
        in_processes(2, total_with, mishap, timeout=timeout)
    assert "processes.py" in str(raised.value)


def test_the_survivor_of_a_killed_process_ends_by_itself():
    survivor, killed = outcomes_in_processes(2, total_with, "dies")
    assert (survivor.exit_code, killed.exit_code) == (1, -signal.SIGKILL)
    assert "all_reduce" in survivor.trace
