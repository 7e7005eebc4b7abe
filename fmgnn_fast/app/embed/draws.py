"""A step's random numbers, and the few places where numpy and torch spell indexing differently.

A batch is put together by one piece of code. On the CPU it works on numpy's arrays, and skips the
entries that need no work. On a GPU it works on tensors of fixed shapes, so that nothing waits for
the host and the step can be captured.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

Array = Any  # NumPy's array on the CPU, and a tensor on a GPU
T = TypeVar("T")


class HostDraws:
    def start(self, seed: int, step: int) -> None:
        self._random, self._step = np.random.default_rng([seed, step]), step

    def step_number(self) -> int | Tensor:
        return self._step

    def uniform(self, *shape: int) -> Array:
        return self._random.random(shape)

    def integers(self, end: int, count: int) -> Array:
        return self._random.integers(end, size=count)

    def distinct(self, end: int, count: int) -> Array:
        return self._random.choice(end, count, replace=False)

    def share(self, items: Array, parts: int) -> Array:
        """Draws about one in `parts` of the items, and keeps their order."""
        return items[self.uniform(len(items)) * parts < 1]


class DeviceDraws:
    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device)
        self._how: dict[str, Any] = {"generator": self.generator, "device": device}
        self._device, self._step = device, 0
        self._step_on_device: Tensor | None = None

    def start(self, seed: int, step: int) -> None:
        (mixed,) = np.random.SeedSequence([seed, step]).generate_state(1, np.uint64)
        self.generator.manual_seed(int(mixed))
        self._step = step
        if self._step_on_device is not None:
            self._step_on_device.fill_(step)

    def step_number(self) -> int | Tensor:
        """Returns a tensor that `start` keeps up to date, since a replay would keep a number."""
        if self._step_on_device is None:
            self._step_on_device = torch.full((), self._step, device=self._device)
        return self._step_on_device

    def uniform(self, *shape: int) -> Array:
        return torch.rand(shape, dtype=torch.float64, **self._how)

    def integers(self, end: int, count: int) -> Array:
        return torch.randint(end, (count,), **self._how)

    def distinct(self, end: int, count: int) -> Array:
        return self.uniform(end).argsort()[:count]

    def share(self, items: Array, parts: int) -> Array:
        """Draws one item from each run of about `parts`, so the result's shape is fixed."""
        count = -(-len(items) // parts)
        places = self.uniform(count) + torch.arange(count, device=items.device)
        return items[(places * (len(items) / count)).long().clamp_(max=len(items) - 1)]


Draws = HostDraws | DeviceDraws


def to_tensor(array: Array, device: torch.device) -> Tensor:
    return torch.as_tensor(array).to(device, non_blocking=True)


def tables_on(device: torch.device, holder: T) -> T:
    """Returns the object or, for a GPU, a copy of it with tensors in place of its arrays."""
    if device.type == "cpu":
        return holder
    arrays = {name: a for name, a in vars(holder).items() if isinstance(a, np.ndarray)}
    moved = copy.copy(holder)
    vars(moved).update({name: to_tensor(array, device) for name, array in arrays.items()})
    return moved


def library_of(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


def cast(array: Array, dtype: str) -> Array:
    return array.to(getattr(torch, dtype)) if isinstance(array, Tensor) else array.astype(dtype)


def windows(table: Array, width: int) -> Array:
    """Returns a view whose row i is `table[i : i + width]`."""
    is_tensor = isinstance(table, Tensor)
    return table.unfold(0, width, 1) if is_tensor else sliding_window_view(table, width)


def replaced(values: Array, rows: Array, find: Callable[..., Array], *arguments: Array) -> Array:
    """Returns `values`, which it may overwrite, with `find(*arguments)` where `rows` is true.

    A GPU calls `find` on all rows, so it must stay within its tables for any of them.
    """
    if isinstance(values, Tensor):
        mask = rows[(..., *[None] * (values.dim() - rows.dim()))]
        return torch.where(mask, find(*arguments), values)
    places = rows.nonzero() if rows.ndim == 1 else rows
    values[places] = find(*(argument[places] for argument in arguments))
    return values


def repeatable_sum(rows: Tensor) -> Tensor:
    """Sums over the first axis, in an order that does not depend on the number of threads."""
    return torch.as_tensor(rows.detach().numpy().sum(0)) if rows.is_cpu else rows.sum(0)
