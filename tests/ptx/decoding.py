"""From a statement to a function that runs it.

A decoder takes an `Opcode` and returns `run(threads, *operands)`. It must take every modifier
that it honours: one that is left over makes the instruction unknown, so none is silently ignored.
"""

import functools
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from .faults import UnknownInstruction
from .formats import FORMATS

WARP, WARP_GROUP, BLOCK = 32, 128, None  # how many threads run an instruction together


class Effect(Enum):
    COMPUTES = "sets its first operand from the same thread's other operands"
    LOADS = "sets its first operand from memory"
    OTHER = "acts on memory, on other threads or on the flow of control"


class Operation(NamedTuple):
    run: Callable
    effect: Effect
    together: int | None


class Opcode:
    """`ld.global.v4.f32` has the name `ld`, one format and two modifiers."""

    def __init__(self, text):
        self.text = text
        self.name, *parts = text.split(".")
        self.formats = [FORMATS[part] for part in parts if part in FORMATS]
        self.modifiers = [part for part in parts if part not in FORMATS]

    @property
    def format(self):
        return self.formats[-1]

    def take(self, *choices):
        """Remove the first modifier that is one of these, and return it, or None."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def require(self, *choices):
        found = self.take(*choices)
        if not found:
            raise UnknownInstruction(self.text)
        return found


_DECODERS = {}


def decodes(*prefixes, effect=Effect.COMPUTES, together=1):
    """Register a decoder for the opcodes that start so. The longest prefix wins."""

    def register(decoder):
        _DECODERS.update(dict.fromkeys(prefixes, (decoder, effect, together)))
        return decoder

    return register


@functools.cache
def decode(text):
    prefix = max((p for p in _DECODERS if f"{text}.".startswith(f"{p}.")), key=len, default=None)
    if prefix is None:
        raise UnknownInstruction(text)
    decoder, effect, together = _DECODERS[prefix]
    opcode = Opcode(text)
    del opcode.modifiers[: prefix.count(".")]
    run = decoder(opcode)
    if opcode.modifiers:
        raise UnknownInstruction(text)
    return Operation(run, effect, together)


def elementwise(function, result, *sources):
    """The `run` of an instruction that applies `function` to numbers in the `sources` formats."""

    def run(threads, destination, *operands):
        numbers = [
            form.numbers(threads.read(operand, form.dtype))
            for form, operand in zip(sources, operands, strict=True)
        ]
        threads.write(destination, result.stored(function(*numbers)))

    return run
