"""CUDA graphs: a capture records work without doing it, and a replay does it on the same memory.

So a Python number keeps the value that it had in the capture, and a tensor its address.
"""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .counts import note
from .memory import bytes_of, dense_parts, overwrite, tensors_in

capturing = None
# A capture that a wait has broken leaves its generators unusable until another capture ends.
_held_generators = set()


def wait(name):
    note("waits", name)
    if capturing:
        capturing.is_broken = True
        raise RuntimeError(f"CUDA error: {name} is not permitted when the stream is capturing")


def issue(work, inputs):
    """Does `work` on host aliases of `inputs`, which returns the host tensors that it makes."""
    if not capturing:
        return work()
    capturing.use(inputs)
    made = work()
    capturing.work.append(lambda: overwrite(made, work()))
    return made


def allocated(tensors):
    if capturing:
        for part in _parts_on_device(tensors):
            capturing.pool.setdefault(part.untyped_storage()._cdata, part.detach())


def check_generator(generator):
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if capturing and generator._cdata not in capturing.generators:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode")
    if not capturing and generator._cdata in _held_generators:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")


class CUDAGraph:
    def __init__(self):
        self.work, self.is_broken = [], False
        self.pool, self.generators = {}, {}
        self._borrowed = {}  # for each storage from outside: a weak reference, and its bytes
        self.register_generator_state(torch.cuda.default_generators[0])

    def register_generator_state(self, generator):
        self.generators[generator._cdata] = generator

    def capture_begin(self, pool=None, capture_error_mode="global"):
        global capturing
        if torch.cuda.current_stream() is torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        # The work is done all the same, for the shapes of its results, and then undone.
        self._undo = [(g.set_state, g.get_state()) for g in self.generators.values()]
        _held_generators.update(self.generators)
        capturing = self

    def use(self, tensors):
        for part in _parts_on_device(tensors):
            storage = part.untyped_storage()
            if storage._cdata not in self.pool and storage._cdata not in self._borrowed:
                self._borrowed[storage._cdata] = StorageWeakRef(storage)
                self._undo.append((bytes_of(part).copy_, bytes_of(part).clone()))

    def capture_end(self):
        global capturing
        capturing = None
        while self._undo:
            restore, value = self._undo.pop()
            restore(value)
        for part in self.pool.values():
            bytes_of(part).fill_(0xFF if part.is_floating_point() else 0)
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to an error during capture")
        _held_generators.difference_update(self.generators)

    def replay(self):
        if any(storage.expired() for storage in self._borrowed.values()):
            raise AssertionError("the graph uses memory that was freed after its capture")
        note("replays", "a graph")
        with torch.no_grad():
            for work in self.work:
                work()


def _parts_on_device(tensors):
    with torch.no_grad():
        return [part for x in tensors_in(tensors) if x.is_cuda for part in dense_parts(x)]
