"""A tensor that no process holds whole, on its way into a file or out of one."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_SLICE_BYTES = 2**22


@dataclass(frozen=True)
class Sliced:
    """The first process gets the tensor's entries from `slices`, in row-major order.

    Each slice takes a collective, so all processes must go through the slices, once, and through
    those of several tensors in the same order. In the others the slices are empty.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    slices: Iterator[Tensor]

    def skip(self) -> None:
        """Takes part in the collectives of the slices that are left."""
        deque(self.slices, maxlen=0)


def spans(shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[tuple[int, int]]:
    """Yields the first row and the end of each slice of a tensor."""
    rows = max(1, _SLICE_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))
    return ((first, min(first + rows, shape[0])) for first in range(0, shape[0], rows))
