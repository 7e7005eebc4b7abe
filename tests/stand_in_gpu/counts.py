"""What the host has asked of the stand-in."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field

_open = []


@dataclass
class Counts:
    """Each field counts events by their name and by the line of the package that caused them."""

    waits: Counter = field(default_factory=Counter)  # for the device to catch up
    blocking_copies: Counter = field(default_factory=Counter)  # the waits that copy to the device
    copies: Counter = field(default_factory=Counter)  # between host and device, with no wait
    torch_launches: Counter = field(default_factory=Counter)  # one for each op that writes a tensor
    triton_launches: Counter = field(default_factory=Counter)
    cache_misses: Counter = field(default_factory=Counter)  # launches through Triton's own search
    unordered_sums: Counter = field(default_factory=Counter)  # by atomics, whose bits vary
    replays: Counter = field(default_factory=Counter)  # their launches are not counted again

    def totals(self):
        return {name: tally.total() for name, tally in vars(self).items()}

    def __repr__(self):
        listed = (f"{n} x {event}" for event, n in (self.waits + self.unordered_sums).items())
        return "\n".join([str(self.totals()), *listed])


@contextlib.contextmanager
def counted():
    """Counts the events of all threads, since autograd has its own."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.pop()


def note(kind, name):
    for counts in _open:
        getattr(counts, kind)[f"{name} at {_caller()}"] += 1


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith("fmgnn_fast."):
            return f"{module}:{frame.f_lineno}"
    return "a line outside the package"
