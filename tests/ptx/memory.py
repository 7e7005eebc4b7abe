"""Global and shared memory, with the checks of bounds and alignment.

Data moves as bytes, `[accesses, size]`. Every access also goes into a log for `races`.
"""

import ctypes
from collections import defaultdict

import numpy as np

from .faults import Misaligned, OutOfBounds

UNDEFINED = 0xFF  # every byte that has no value yet; it makes a NaN of each kind of float


class _Memory:
    def __init__(self, contents):
        self._contents = contents
        self.logs = defaultdict(list)  # the accesses to each region

    def read(self, positions, size):
        return self._items(size)[positions // size].view(np.uint8).reshape(-1, size)

    def write(self, positions, data):
        size = data.shape[1]
        self._items(size)[positions // size] = data.view(f"V{size}")[:, 0]

    def _items(self, size):
        return self._contents.view(f"V{size}")


class GlobalMemory(_Memory):
    """The launch's tensors, in place. A region runs from a tensor's first entry to its last."""

    def __init__(self, tensors):
        spans = []
        for start, end in sorted(_span(tensor) for tensor in tensors if tensor.numel()):
            if spans and start < spans[-1][1]:  # views of one storage
                spans[-1][1] = max(spans[-1][1], end)
            else:
                spans.append([start, end])
        # An empty region comes first, for the addresses below every tensor.
        self._starts, self._ends = np.array([[-(2**63)] * 2, *spans]).T
        self._origin = spans[0][0] // 16 * 16 if spans else 0
        size = -((self._origin - spans[-1][1]) // 16) * 16 if spans else 0
        window = (ctypes.c_uint8 * size).from_address(self._origin)
        super().__init__(np.frombuffer(window, np.uint8))
        self._overwritten = []

    def locate(self, blocks, addresses, size):
        """The positions of these addresses, and the regions that they fall in."""
        regions = self._starts.searchsorted(addresses, "right") - 1
        outside = addresses + size > self._ends[regions]
        if outside.any():
            raise OutOfBounds(self._describe(addresses[outside][0], regions[outside][0], size))
        _check_alignment(addresses, size)
        return addresses - self._origin, np.bincount(regions).nonzero()[0].tolist()

    def write(self, positions, data):
        self._overwritten.append((positions, self.read(positions, data.shape[1])))
        super().write(positions, data)

    def undo_writes(self):
        while self._overwritten:
            super().write(*self._overwritten.pop())

    def _describe(self, address, region, size):
        if region == 0:
            return f"{size} bytes at {address:#x}, below every tensor of the launch"
        start, end = self._starts[region], self._ends[region]
        return f"{size} bytes at offset {address - start} of a tensor of {end - start} bytes"


class SharedMemory(_Memory):
    """The shared memory of several blocks, end to end."""

    def __init__(self, blocks, size):
        self._size, self._stride = size, -(-size // 16) * 16
        super().__init__(np.full(blocks * self._stride, UNDEFINED, np.uint8))

    def locate(self, blocks, addresses, size):
        for address in (addresses.min(), addresses.max()):
            if not 0 <= address <= self._size - size:
                raise OutOfBounds(f"{size} bytes at {address} of {self._size} in shared memory")
        _check_alignment(addresses, size)
        return blocks * self._stride + addresses, [0]


def _check_alignment(addresses, size):
    if np.bitwise_or.reduce(addresses) % size:
        raise Misaligned(f"{size} bytes at {addresses[addresses % size != 0][0]:#x}")


def _span(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    entries = 1 + sum((length - 1) * stride for length, stride in steps)
    storage = tensor.untyped_storage()
    end = tensor.data_ptr() + entries * tensor.element_size()
    return tensor.data_ptr(), min(end, storage.data_ptr() + storage.nbytes())
