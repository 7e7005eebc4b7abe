"""Follows the values of racy reads on a second run of the launch, and raises where one matters.

Triton makes such reads from any load and store of the same entries, in two harmless ways:

- A tile has fewer entries than threads. Spare threads repeat the load, and drop the result.
- One thread loads, and a shuffle takes the value to the thread that stores. A read cannot see a
  write that is computed from its own value.

So a poisoned value may be dropped, or reach the one write that its read races with. It may not
reach another store, an address, a guard, a reduction or a product.
"""

import functools
from collections import defaultdict

import numpy as np

from .collectives import shuffle_origins
from .decoding import Effect, Opcode
from .faults import Race
from .formats import PRED
from .parsing import registers_in
from .races import access_number


class Poison:
    """Each register has a tag for each thread: 0, or the number of the write that its value races
    with, negated if there are further such writes."""

    def __init__(self, reads):
        self._reads, self._by_step = reads, defaultdict(list)
        for read in reads:
            self._by_step[read.step].append(read)
        self._tags = {}

    def start_batch(self):
        self._tags.clear()

    def check_guard(self, guard, arrived):
        self._refuse(self._of([guard]) * arrived)

    def follow(self, instruction, threads):
        """Call before the threads run the instruction."""
        reads = self._by_step.get(threads.launch.step, ())
        if not reads and self._tags.keys().isdisjoint(instruction.inputs + instruction.outputs):
            return
        opcode, operands = Opcode(instruction.statement.opcode), instruction.statement.operands
        if reads and instruction.effect is not Effect.LOADS:
            raise Race(reads[0].description)
        if opcode.name == "shfl":
            self._refuse(self._of(operands[2:]) * threads.mask)
            origins, _ = shuffle_origins(threads, opcode.modifiers[1], *operands[2:4])
            tags = np.broadcast_to(self._of(operands[1:2]), threads.count)[origins]
            self._set(registers_in(operands[:1]), tags, threads.mask)
        elif opcode.name == "selp":
            first, second, condition = (self._of([operand]) for operand in operands[1:])
            chosen = np.where(threads.read(operands[3], PRED.dtype), first, second)
            self._set(instruction.outputs, _merged(chosen, condition), threads.mask)
        elif opcode.name == "st":
            this_write = access_number(threads.launch.step, threads.identity.thread)
            self._refuse(self._of(operands[:1]) * threads.mask)
            tags = self._of(operands[1:])
            self._refuse(tags * (threads.mask & (tags != this_write)))
        elif instruction.effect is Effect.COMPUTES:
            self._set(instruction.outputs, self._of(instruction.inputs), threads.mask)
        else:
            self._refuse(self._of(instruction.inputs) * threads.mask)
            for index, name in enumerate(instruction.outputs):
                size = opcode.format.dtype.itemsize
                tags = _loaded(reads, range(index * size, (index + 1) * size), threads.count)
                self._set([name], tags, threads.mask)
        for name in instruction.last_uses:
            self._tags.pop(name, None)

    def _of(self, operands):
        tagged = (self._tags[name] for name in registers_in(operands) if name in self._tags)
        return functools.reduce(_merged, tagged, 0)

    def _set(self, names, tags, mask):
        for name in names:
            updated = np.where(mask, tags, self._tags.pop(name, 0))
            if updated.any():
                self._tags[name] = updated

    def _refuse(self, tags):
        if write := np.abs(tags).max():
            read = next(read for read in self._reads if write in np.abs(read.writes))
            raise Race(f"{read.description}, and its value is used")


def _loaded(reads, offsets, count):
    """The tags of the register that takes these bytes of a load."""
    tags = np.zeros(count, np.int64)
    for read in reads:
        if read.offsets.start < offsets.stop and offsets.start < read.offsets.stop:
            tags[read.who] = _merged(tags[read.who], read.writes)
    return tags


def _merged(a, b):
    several = -np.maximum(np.abs(a), np.abs(b))
    return np.where((a == 0) | (a == b), b, np.where(b == 0, a, several))
