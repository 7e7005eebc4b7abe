"""Tables that are made and read a slice at a time, and may be larger than memory."""

import math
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
            file.write(part.tobytes())
        if file.tell() > IN_MEMORY_BYTES:
            file.flush()
            flat: np.ndarray = np.memmap(file, part.dtype, "r+")
        else:
            file.seek(0)
            flat = np.frombuffer(bytearray(file.read()), part.dtype)
    return torch.from_numpy(flat.reshape(-1, *part.shape[1:]))


def in_slices(table: Tensor) -> tuple[Tensor, ...]:
    return table.split(max(1, SLICE_ELEMENTS // math.prod(table.shape[1:])))
