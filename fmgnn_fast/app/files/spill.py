"""Tables that are made and read a slice at a time, and may be larger than memory."""

import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

IN_MEMORY_BYTES = 2**27
SLICE_ELEMENTS = 2**22


def collect(slices: Iterable[np.ndarray]) -> Tensor:
    """One or more slices, joined along their rows. A large result is mapped from a nameless file.

    It is written and then mapped, so that a table being made takes none of the process's memory.
    """
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        for part in slices:
            file.write(np.ascontiguousarray(part).reshape(-1).data)
        if file.tell() > IN_MEMORY_BYTES:
            file.flush()
            flat: np.ndarray = np.memmap(file, part.dtype, "r+")
        else:
            flat = np.empty(file.tell() // part.itemsize, part.dtype)
            file.seek(0)
            file.readinto(flat.data)
    return torch.from_numpy(flat.reshape(-1, *part.shape[1:]))


def split_by_work(items: np.ndarray, work: np.ndarray) -> list[np.ndarray]:
    """Cuts the items into slices of about equal work, so that one with hubs has fewer."""
    return np.split(
        items, np.flatnonzero(np.diff(np.cumsum(work, dtype=float) // SLICE_ELEMENTS)) + 1
    )


def rows_per_slice(width: int) -> int:
    return max(1, SLICE_ELEMENTS // width)
