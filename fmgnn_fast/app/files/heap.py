"""Gives freed memory back to the system, which glibc does only at the end of its heap.

Slices of many sizes leave holes there, which would add up to hundreds of megabytes in each process.
"""

import ctypes
import sys
import time
from dataclasses import dataclass

import psutil
import pyarrow as pa

# What is given back has to be faulted in again, so it is done seldom.
_GROWTH_BYTES, _PAUSE_SECONDS = 2**26, 0.3
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@dataclass
class _LastLook:
    due: float = 0.0  # the next one, in this process's CPU time
    least_resident: int = 0  # since the last trim


_last = _LastLook()


def trim_if_grown() -> None:
    if _malloc_trim is None or time.process_time() < _last.due:
        return
    resident = psutil.Process().memory_info().rss
    if resident > _last.least_resident + _GROWTH_BYTES:
        _malloc_trim(0)
        pa.default_memory_pool().release_unused()  # Arrow has a heap of its own
        _last.least_resident = psutil.Process().memory_info().rss
    else:
        _last.least_resident = min(_last.least_resident, resident)
    _last.due = time.process_time() + _PAUSE_SECONDS
