"""Loads, stores and asynchronous copies."""

import numpy as np

from .decoding import WARP, Effect, decodes
from .formats import U32, U64
from .memory import UNDEFINED
from .parsing import as_vector

_SPACES = ("global", "shared", "shared::cta")
_CACHE_HINTS = (
    *("ca", "cg", "cs", "cv", "wb", "wt", "nc", "volatile"),
    *("L1::evict_first", "L1::evict_last", "L2::cache_hint", "L2::128B", "L2::256B"),
)


def _space(opcode):
    """The state space of the access. Hints to the caches change no result."""
    while opcode.take(*_CACHE_HINTS):
        pass
    opcode.take("v2", "v4")  # the operand shows the length
    return opcode.require(*_SPACES).partition("::")[0]


@decodes("createpolicy.fractional")
def _create_cache_policy(opcode):
    opcode.require("L2::evict_first", "L2::evict_last")
    return lambda threads, policy, *share: threads.write(policy, threads.read(0, U64.dtype))


@decodes("ld.param", "ld.param::entry")
def _load_parameter(opcode):
    def run(threads, destination, address):
        bits = threads.parameters[address.base] >> 8 * address.offset
        threads.write(destination, threads.read(bits, opcode.format.dtype))

    return run


@decodes("ld", effect=Effect.LOADS)
def _load(opcode):
    space, dtype = _space(opcode), opcode.format.dtype

    def run(threads, destinations, address, cache_policy=None):
        destinations, who = as_vector(destinations), threads.running
        size = dtype.itemsize * len(destinations)
        data = threads.load(space, who, threads.address(address)[who], size)
        threads.write_vector(destinations, threads.scattered(data, who).view(dtype))

    return run


@decodes("prefetch.global.L2", effect=Effect.OTHER)
def _prefetch(opcode):
    """A hint, which changes no result and may name any address."""
    return lambda threads, address: None


@decodes("st", effect=Effect.OTHER)
def _store(opcode):
    space, dtype = _space(opcode), opcode.format.dtype

    def run(threads, address, sources, cache_policy=None):
        data, who = threads.read_vector(as_vector(sources), dtype), threads.running
        addresses = threads.address(address)[who]
        sources = _last_lanes(who, addresses) if space == "shared" else who
        threads.store(space, who, addresses, data[sources].view(np.uint8))

    return run


def _last_lanes(who, addresses):
    """For each thread, the last lane of its warp that stores to the same address.

    One of those lanes wins, and that is no race. Triton relies on it where several lanes hold one
    sum: their copies can differ by a rounding, since each fuses its own product into the sum.
    """
    places = who // WARP << 32 | addresses
    order = places.argsort(kind="stable")
    return who[order[places[order].searchsorted(places, "right") - 1]]


@decodes("ldmatrix.sync.aligned", "stmatrix.sync.aligned", effect=Effect.OTHER, together=WARP)
def _move_matrices(opcode):
    """Matrices of 8 × 8 16-bit entries, each in one register of a warp, four lanes to a row.

    Lane 8m + r gives the address of row r of matrix m.
    """
    _space(opcode)
    opcode.require("m8n8")
    count, transposed = int(opcode.require("x1", "x2", "x4")[1]), opcode.take("trans")

    def rows(threads, address):
        who = threads.running[threads.running % WARP < 8 * count]
        return who, threads.address(address)[who]

    def oriented(data):
        matrices = np.ascontiguousarray(data).view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3)) if transposed else matrices

    def load(threads, destinations, address):
        matrices = oriented(threads.load("shared", *rows(threads, address), 16))
        by_lane = matrices.view(np.uint32).reshape(-1, count, WARP).swapaxes(1, 2)
        by_thread = threads.scattered(by_lane.reshape(-1, count), threads.running)
        threads.write_vector(as_vector(destinations), by_thread)

    def store(threads, address, sources):
        by_thread = threads.read_vector(as_vector(sources), U32.dtype)[threads.running]
        matrices = oriented(by_thread.reshape(-1, WARP, count).swapaxes(1, 2))
        threads.store("shared", *rows(threads, address), matrices.view(np.uint8).reshape(-1, 16))

    return load if opcode.name == "ldmatrix" else store


@decodes("cp.async.ca.shared", "cp.async.cg.shared", effect=Effect.OTHER)
def _start_copy(opcode):
    """The target is undefined from now until the thread waits, which is when the data lands."""
    _space(opcode)

    def run(threads, target, source, size, source_size=None, cache_policy=None):
        who = threads.running
        lengths = threads.read(size if source_size is None else source_size, U32.dtype)[who]
        targets, sources = threads.address(target)[who], threads.address(source)[who]
        data = np.zeros((len(who), size), np.uint8)
        for length in np.unique(lengths[lengths > 0]).tolist():
            some = lengths == length
            data[some, :length] = threads.load("global", who[some], sources[some], length)
        threads.store("shared", who, targets, np.full_like(data, UNDEFINED))
        threads.copies.start(
            who, lambda due: threads.store("shared", who[due], targets[due], data[due])
        )

    return run


@decodes("cp.async.commit_group", effect=Effect.OTHER)
def _commit_copies(opcode):
    return lambda threads: threads.copies.commit(threads.running)


@decodes("cp.async.wait_group", effect=Effect.OTHER)
def _wait_for_copies(opcode):
    return lambda threads, newest: threads.copies.wait(threads.running, newest)
