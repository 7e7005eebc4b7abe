"""This process's place among those that `torchrun` started. Alone, it is rank 0 of 1."""

import atexit
import os
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fmgnn_fast.app.processes import collectives, watch

T = TypeVar("T")

_LONGEST_MEETING = timedelta(minutes=30)
_POLL_SECONDS = 0.02


def count() -> int:
    """Returns the number of processes."""
    return dist.get_world_size() if _is_joined() else 1


def rank() -> int:
    return dist.get_rank() if _is_joined() else 0


def is_first() -> bool:
    """Whether this is rank 0, which is known even before `join`.

    The variable RANK counts only under `torchrun`, since other launchers set it too.
    """
    return (int(os.environ["RANK"]) if _is_launched() and not _is_joined() else rank()) == 0


def on_this_machine() -> int:
    """Returns how many of the processes share this machine's memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _is_launched() else 1


def join(device: torch.device) -> torch.device:
    """Meets the other processes, if there are any, and gives this one's own device.

    They stay together until they exit: a second meeting would find the first one's addresses.
    """
    if _is_launched() and device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if _is_launched() and not _is_joined():
        _meet("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: _is_joined() and dist.destroy_process_group())
    return device


def watching() -> AbstractContextManager[None]:
    """A context in which the death of another process ends this one, with an error."""
    return watch.watching() if count() > 1 else nullcontext()


def total(values: torch.Tensor) -> torch.Tensor:
    """Sums the values over the processes, in place."""
    if count() > 1:
        collectives.reduce(values)
    return values


def from_first(make: Callable[[], T]) -> T:
    """Calls `make` in rank 0 alone, and returns its result or raises its error in every process."""
    if count() == 1:
        return make()
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = make() if rank() == 0 else None
    except Exception as error:
        outcome[1] = error
    dist.broadcast_object_list(outcome, group=collectives.host_group())
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def _meet(backend: str) -> None:
    """Gives up on a process that never comes far sooner than on a slow collective."""
    store, own, size = next(dist.rendezvous("env://", timeout=_LONGEST_MEETING))
    store, timeout = _unused_part(store, own, size), collectives.LONGEST_WAIT
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=own, store=store)


def _unused_part(store: "dist.Store", own: int, size: int) -> "dist.Store":
    """Waits for all processes, and returns a part of the store that is new, and the same in all.

    `torchrun` keeps its store when it restarts them, with the addresses of the dead ones, and its
    count of restarts can differ between machines. So each asks the first for the part's name, under
    a random key that no earlier process can have answered.
    """
    store, name = dist.PrefixStore("fmgnn_fast", store), uuid.uuid4().hex
    deadline = time.monotonic() + _LONGEST_MEETING.total_seconds()
    if own:
        store.set(f"question/{own}", name)
        name = store.get(f"answer/{name}").decode()
    arrivals = [f"{name}/arrived/{each}" for each in range(size)]
    store.set(arrivals[own], "")
    while not own and (late := [n for n in range(size) if not store.check([arrivals[n]])]):
        if time.monotonic() > deadline:
            raise TimeoutError(f"process {late[0]} of the run has not come")
        for each in late:
            store.set(f"answer/{store.get(f'question/{each}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    store.wait(arrivals, _LONGEST_MEETING)
    return dist.PrefixStore(name, store)


def _is_launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()
