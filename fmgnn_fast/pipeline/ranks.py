"""This process's place among those that `torchrun` started. Alone, it is rank 0 of 1."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if _is_joined() else 1


def rank() -> int:
    return dist.get_rank() if _is_joined() else 0


def is_first() -> bool:
    """Also known before the processes have met, and after they have parted."""
    return (rank() if _is_joined() else int(os.environ.get("RANK", 0))) == 0


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Meets the other processes, if there are any, and gives this one's own device."""
    launched = dist.is_available() and dist.is_torchelastic_launched()
    if launched and device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not launched or _is_joined():
        yield device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every process's value, by rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def from_first(make: Callable[[], T]) -> T:
    """What rank 0 makes of it, in every process. The others need not see its files."""
    values: list[Any] = [make() if rank() == 0 else None]
    if count() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()
