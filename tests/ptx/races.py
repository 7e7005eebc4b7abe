"""Finds races in a log of accesses, whatever order the executor happened to run them in.

Two accesses to one place are unordered if they come from different blocks, from different warps
with no barrier between, or from different threads of a warp with no barrier of either kind between.
Unordered writes of different values are a fault at once. A read that is unordered with a write is
a fault only if its value matters, which `poison` finds out.
"""

import functools
from typing import NamedTuple

import numpy as np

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
    offsets: range  # the bytes of each thread's access
    writes: np.ndarray  # the number of the write that each races with; negated if there are more
    description: str


def access_number(step, thread):
    """Names one thread's access among all those of a launch."""
    return step << 32 | thread


def racy_reads(log):
    """The reads that are unordered with a write. Raises if two writes race."""
    if all(access.written is None for access in log):
        return []
    entries = _Entries(log)
    if not len(entries.places):
        return []
    scopes = {"block": None, "warp": "block_phase", "thread": "warp_phase"}
    return [read for scope, phase in scopes.items() for read in _races(entries, scope, phase)]


class _Entries:
    """A log cut into units of one size. Only units that could race are kept."""

    def __init__(self, log):
        self.log, self.unit = log, min(8, *(access.size for access in log))
        places = [_units(access, self.unit) for access in log]
        counts = [len(some) for some in places]
        places = np.concatenate(places)
        writes = np.repeat([access.written is not None for access in log], counts)
        self._kept = _contested(places, writes)
        self.places, self.writes = places[self._kept], writes[self._kept]
        self.accesses = np.repeat(np.arange(len(log)), counts)[self._kept]
        self.index_in_access = self._kept - np.cumsum([0, *counts])[self.accesses]

    @functools.cached_property
    def values(self):
        return self._column(lambda access: _values(access, self.unit))

    @functools.cached_property
    def access_numbers(self):
        steps = np.array([access.step for access in self.log])
        return access_number(steps[self.accesses], self.identity("thread"))

    def identity(self, field):
        return self._column(lambda a: getattr(a.identity, field)[a.who].repeat(a.size // self.unit))

    def _column(self, of_access):
        return np.concatenate([of_access(access) for access in self.log])[self._kept]


def _races(entries, scope, phase):
    """The races between two blocks, warps or threads, within one phase."""
    phases = entries.identity(phase) if phase else np.zeros_like(entries.places)
    rivals, writers, differ = _rival_writes(entries, phases, entries.identity(scope))
    racing = np.flatnonzero((rivals >= 0) & (differ | ~entries.writes))
    for index in np.unique(entries.accesses[racing]):
        access, own = entries.log[index], racing[entries.accesses[racing] == index]
        rival = entries.log[entries.accesses[rivals[own[0]]]]
        race = f"at {access.line} races with a write by another {scope} at {rival.line}"
        if access.written is not None:
            raise Race(f"the write {race}")
        writes = entries.access_numbers[rivals[own]] * np.where(writers[own] == 1, 1, -1)
        readers, starts = divmod(entries.index_in_access[own] * entries.unit, access.size)
        for start in np.unique(starts):
            some, offsets = starts == start, range(start, start + entries.unit)
            who = access.who[readers[some]]
            yield RacyRead(access.step, who, offsets, writes[some], f"the read {race}")


def _units(access, unit):
    return (access.positions[:, None] // unit + np.arange(access.size // unit)).ravel()


def _values(access, unit):
    if access.written is None:
        return np.zeros(len(access.positions) * access.size // unit, UNSIGNED[unit])
    return access.written.view(UNSIGNED[unit]).ravel()


def _contested(places, writes):
    """The entries whose place is written, and is met more than once."""
    if places.max() - places.min() > 64 * len(places):  # too sparse for a table of counts
        places = np.unique(places, return_inverse=True)[1]
    places = places - places.min()
    met = np.bincount(places)
    written = np.bincount(places[writes], minlength=len(met))
    return np.flatnonzero(((met > 1) & (written > 0))[places])


def _rival_writes(entries, phases, actors):
    """For each entry: a write by another actor to its place in its phase, or -1 if there is none;
    how many writes there are; and whether they differ in value."""
    places, writes, values = entries.places, entries.writes, entries.values
    order = np.lexsort((actors, ~writes, phases, places))  # in each group, writers come first
    opens = np.r_[True, (np.diff(places[order]) != 0) | (np.diff(phases[order]) != 0)]
    starts, groups = np.flatnonzero(opens), np.empty_like(order)
    groups[order] = opens.cumsum() - 1
    writers = np.bincount(groups[writes], minlength=len(starts))
    first, last = order[starts][groups], order[starts + writers - 1][groups]
    rivals = np.where(actors[first] != actors, first, np.where(actors[last] != actors, last, -1))
    disagreeing = np.bincount(groups[writes & (values != values[first])], minlength=len(starts))
    return np.where(writers[groups] > 0, rivals, -1), writers[groups], disagreeing[groups] > 0
