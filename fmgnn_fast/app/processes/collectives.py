"""The calls of `torch.distributed` that carry tensors, and a count of their bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A process may wait for another one that reads or writes for hours. `watch` finds a dead one.
LONGEST_WAIT = timedelta(days=1)


@dataclass
class Traffic:
    """The bytes of payload since this process started."""

    sent: int = 0  # to other processes, with all-to-all
    summed: int = 0  # given to all-reduce. A ring of P processes sends 2 (P - 1) / P times that


traffic = Traffic()


def all_to_all(values: Tensor, counts: Sequence[int], arrivals: Sequence[int]) -> Tensor:
    """Sends the next `counts[p]` rows to process p, and returns `arrivals[p]` rows from each."""
    received = values.new_empty(sum(arrivals), *values.shape[1:])
    width = math.prod(values.shape[1:]) * values.element_size()
    traffic.sent += (sum(counts) - counts[dist.get_rank()]) * width
    coming, going = ([count * width for count in each] for each in (arrivals, counts))
    dist.all_to_all_single(as_bytes(received), as_bytes(values), coming, going, _group_for(values))
    return received


def reduce(values: Tensor, op: str = "sum") -> None:
    """Replaces the values by their `sum`, `min` or `max` over the processes."""
    traffic.summed += values.numel() * values.element_size()
    dist.all_reduce(values, getattr(dist.ReduceOp, op.upper()), _group_for(values))


def as_bytes(values: Tensor) -> Tensor:
    """Returns a flat view, or copy. Gloo and NCCL each lack some dtypes, but carry bytes."""
    flat = values.detach().reshape(-1)
    if flat.stride() != (1,):  # `contiguous` would keep the stride of a single entry
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def host_group() -> Any:
    """Returns a group for tensors on the CPU, which a program's own group of NCCL cannot carry."""
    return _host_group_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _host_group_of(world: Any) -> Any:
    has_gloo = "gloo" in dist.get_backend_config()
    return world if has_gloo else dist.new_group(backend="gloo", timeout=LONGEST_WAIT)


def _group_for(values: Tensor) -> Any:
    return host_group() if values.is_cpu else None
