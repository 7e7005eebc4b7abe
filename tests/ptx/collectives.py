"""Barriers, and the instructions by which the threads of a warp exchange registers."""

import numpy as np

from .decoding import BLOCK, WARP, Effect, decodes
from .faults import UnknownInstruction
from .formats import PRED, U32


@decodes("bar.sync", "barrier.sync", "barrier.cta.sync", effect=Effect.OTHER, together=BLOCK)
def _block_barrier(opcode):
    opcode.take("aligned")
    return lambda threads, number: threads.synchronize_blocks()


@decodes("bar.warp.sync", effect=Effect.OTHER, together=WARP)
def _warp_barrier(opcode):
    def run(threads, members):
        _require_whole_warp(threads, members)
        threads.synchronize_warps()

    return run


@decodes("shfl.sync", effect=Effect.OTHER, together=WARP)
def _shuffle(opcode):
    mode = opcode.require("bfly", "idx", "up", "down")

    def run(threads, destination, source, step, limits, members):
        _require_whole_warp(threads, members)
        origins, exists = shuffle_origins(threads, mode, step, limits)
        if isinstance(destination, tuple):
            destination, flag = destination
            threads.write(flag, exists)
        threads.write(destination, threads.read(source, U32.dtype)[origins])

    return run


def shuffle_origins(threads, mode, step, limits):
    """The thread that each thread reads from, and whether its partner is in range."""
    lane, step = threads.index % WARP, threads.read(step, U32.dtype) % WARP
    limits = threads.read(limits, U32.dtype)
    segment_bits = limits >> 8 & 31
    first = lane & segment_bits
    limit = first | limits & 31 & ~segment_bits
    if mode == "up":
        partner = lane - step
        exists = partner >= limit
    else:
        indexed = first | step & (31 ^ segment_bits)
        partner = {"bfly": lane ^ step, "down": lane + step, "idx": indexed}[mode]
        exists = partner <= limit
    return threads.index + np.where(exists, partner - lane, 0), exists


_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_VOTES = {
    "any": lambda votes: votes.any(1),
    "all": lambda votes: votes.all(1),
    "ballot": lambda votes: np.packbits(votes, 1, bitorder="little").view(np.uint32)[:, 0],
}


@decodes("redux.sync", effect=Effect.OTHER, together=WARP)
def _reduce(opcode):
    function, dtype = _REDUCTIONS[opcode.require(*_REDUCTIONS)], opcode.format.dtype
    return _across_warps(lambda x: function.reduce(x, 1, dtype), dtype)


@decodes("vote.sync", effect=Effect.OTHER, together=WARP)
def _vote(opcode):
    return _across_warps(_VOTES[opcode.require(*_VOTES)], PRED.dtype)


def _across_warps(reduce, dtype):
    def run(threads, destination, source, members):
        _require_whole_warp(threads, members)
        by_warp = threads.read(source, dtype).reshape(-1, WARP)
        threads.write(destination, reduce(by_warp).repeat(WARP))

    return run


def _require_whole_warp(threads, members):
    if (threads.read(members, U32.dtype)[threads.running] != 0xFFFFFFFF).any():
        raise UnknownInstruction("a mask of members that is not the whole warp")
