"""Finds races in a log of accesses, whatever order the executor happened to run them in.

Two accesses to one place are unordered if they come from different blocks, from different warps
with no barrier between, or from different threads of a warp with no barrier of either kind between.
Unordered writes of different values are a fault at once. A read that is unordered with a write is
a fault only if its value is used: where a tile has fewer entries than threads, Triton has spare
threads repeat a load and then drop the result. `Poison` tells the two apart.
"""

from typing import NamedTuple

import numpy as np

from .decoding import Effect
from .faults import Race
from .formats import UNSIGNED


class Identity(NamedTuple):
    """For each thread, numbers that are unique in the launch. A phase ends at a barrier."""

    block: np.ndarray
    warp: np.ndarray
    thread: np.ndarray
    block_phase: np.ndarray
    warp_phase: np.ndarray


class Access(NamedTuple):
    step: int  # counts the instructions that the launch has run
    line: str
    identity: Identity
    who: np.ndarray  # indexes `identity`, with one entry for each position
    positions: np.ndarray
    size: int
    written: np.ndarray | None  # the bytes, or None for a read


class RacyRead(NamedTuple):
    step: int
    who: np.ndarray
    description: str


def racy_reads(log):
    """The reads that are unordered with a write. Raises if two writes race."""
    if all(access.written is None for access in log):
        return []
    unit = min(8, *(access.size for access in log))
    places = [_units(access, unit) for access in log]
    counts = [len(some) for some in places]
    places = np.concatenate(places)
    writes = np.repeat([access.written is not None for access in log], counts)
    entries = _contested(places, writes)
    if not len(entries):
        return []

    def column(of_access):
        return np.concatenate([of_access(access) for access in log])[entries]

    def of_threads(field):
        return column(lambda a: getattr(a.identity, field)[a.who].repeat(a.size // unit))

    places, writes = places[entries], writes[entries]
    accesses = np.repeat(np.arange(len(log)), counts)[entries]
    values = column(lambda access: _values(access, unit))
    found = []
    for scope, phase in (("block", None), ("warp", "block_phase"), ("thread", "warp_phase")):
        phases = of_threads(phase) if phase else np.zeros_like(places)
        rivals, differ = _rival_writes(places, phases, of_threads(scope), writes, values)
        for index in np.unique(accesses[(rivals >= 0) & (differ | ~writes)]):
            access, racing = log[index], (rivals >= 0) & (differ | ~writes) & (accesses == index)
            rival = f"a write by another {scope} at {log[accesses[rivals[racing][0]]].line}"
            if access.written is not None:
                raise Race(f"the write at {access.line} races with {rival}")
            who = access.who[(entries[racing] - sum(counts[:index])) // (access.size // unit)]
            found.append(
                RacyRead(access.step, who, f"the read at {access.line} races with {rival}")
            )
    return found


def _units(access, unit):
    return (access.positions[:, None] // unit + np.arange(access.size // unit)).ravel()


def _values(access, unit):
    if access.written is None:
        return np.zeros(len(access.positions) * access.size // unit, UNSIGNED[unit])
    return access.written.view(UNSIGNED[unit]).ravel()


def _contested(places, writes):
    """The entries whose place is written, and is met more than once."""
    if places.max() - places.min() > 64 * len(places):
        places = np.unique(places, return_inverse=True)[1]
    places = places - places.min()
    met = np.bincount(places)
    written = np.bincount(places[writes], minlength=len(met))
    return np.flatnonzero(((met > 1) & (written > 0))[places])


def _rival_writes(places, phases, actors, writes, values):
    """For each entry: a write by another actor to its place in its phase, or -1 if there is none;
    and whether the writes there differ in value."""
    order = np.lexsort((actors, ~writes, phases, places))  # in each group, writers come first
    opens = np.r_[True, (np.diff(places[order]) != 0) | (np.diff(phases[order]) != 0)]
    starts, groups = np.flatnonzero(opens), np.empty_like(order)
    groups[order] = opens.cumsum() - 1
    writers = np.bincount(groups[writes], minlength=len(starts))
    first, last = order[starts][groups], order[starts + writers - 1][groups]
    rivals = np.where(actors[first] != actors, first, np.where(actors[last] != actors, last, -1))
    disagreeing = np.bincount(groups[writes & (values != values[first])], minlength=len(starts))
    return np.where(writers[groups] > 0, rivals, -1), disagreeing[groups] > 0


class Poison:
    """Follows the values of racy reads through each thread's registers, on a second run.

    It raises when one of them reaches a store, an address, a guard or another thread.
    """

    def __init__(self, reads):
        self._reads = [None, *reads]  # a register holds, for each thread, an index of this list
        self._by_step = {}
        for number, read in enumerate(reads, 1):
            self._by_step.setdefault(read.step, []).append(number)
        self._registers = {}

    def start_batch(self):
        self._registers.clear()

    def check_guard(self, guard, arrived):
        origins = self._registers.get(guard.lstrip("!"))
        if origins is not None:
            self._refuse(origins * arrived)

    def follow(self, instruction, step, mask):
        """Call before the threads of `mask` run the instruction."""
        if not self._registers and step not in self._by_step:
            return
        origins = np.zeros(len(mask), np.int32)
        for name in self._registers.keys() & instruction.inputs:
            np.maximum(origins, self._registers[name], out=origins)
        if instruction.effect is not Effect.COMPUTES:
            self._refuse(origins * mask)
        for number in self._by_step.get(step, ()):
            origins[self._reads[number].who] = number
        if instruction.effect is Effect.OTHER:
            self._refuse(origins * mask)
        for name in instruction.outputs:
            merged = np.where(mask, origins, self._registers.pop(name, 0))
            if merged.any():
                self._registers[name] = merged
        for name in instruction.last_uses:
            self._registers.pop(name, None)

    def _refuse(self, origins):
        if origins.any():
            raise Race(f"{self._reads[origins.max()].description}, and its value is used")
