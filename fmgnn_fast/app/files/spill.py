"""Tables that are made and read a slice at a time, and may be larger than memory."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.files import heap

IN_MEMORY_BYTES = 2**27
SLICE_ELEMENTS = 2**22


def collect(slices: Iterable[np.ndarray]) -> Tensor:
    """One or more slices, joined along their rows. A large result is mapped from a nameless file.

    It is written and then mapped, so that a table being made takes none of the process's memory.
    """
    held, file = bytearray(), None
    with ExitStack() as opened:
        for part in slices:
            content = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
            if file is None and len(held) + len(content) > IN_MEMORY_BYTES:
                file = opened.enter_context(tempfile.TemporaryFile())
                file.write(held)
                held.clear()
            file.write(content) if file else held.extend(content)
            heap.trim_if_grown()
        if file:
            file.flush()
        flat = np.memmap(file, part.dtype, "r+") if file else np.frombuffer(held, part.dtype)
    return torch.from_numpy(flat.reshape(-1, *part.shape[1:]))


def split_by_work(items: np.ndarray, work: np.ndarray) -> list[np.ndarray]:
    """Cuts the items into slices of about equal work, so that one with hubs has fewer."""
    return np.split(
        items, np.flatnonzero(np.diff(np.cumsum(work, dtype=float) // SLICE_ELEMENTS)) + 1
    )


def rows_per_slice(width: int) -> int:
    return max(1, SLICE_ELEMENTS // width)
