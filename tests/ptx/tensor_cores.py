"""`mma` and `wgmma`: which thread holds which entry, and how the hardware rounds the sums.

The arithmetic is a model, after Fasi, Higham, Mikaitis and Pranesh, "Numerical behavior of NVIDIA
tensor cores" (2021). Products are exact. A few at a time are aligned with the accumulator to the
largest exponent among them, the bits that fall off are dropped, and the sum is truncated.
"""

import re
from typing import NamedTuple

import numpy as np

from .decoding import WARP, WARP_GROUP, Effect, decodes
from .faults import UnknownInstruction
from .formats import F32, PRED, U32, U64, rounded


class _Adder(NamedTuple):
    operand_bytes: int  # of each row of A, in one aligned sum
    extra_bits: int  # kept below float32's last place while aligning


_AMPERE, _HOPPER = _Adder(16, 1), _Adder(32, 2)
_CHUNK = 16  # bytes; shared memory holds an operand in chunks of this size


def multiply_add(a, b, c, terms, extra_bits):
    """`c + a bᵀ` for float32 `a [G, M, K]`, `b [G, N, K]` and `c [G, M, N]`, `terms` at a time."""
    a = np.ascontiguousarray(a.transpose(2, 0, 1), np.float64)[:, :, :, None]
    b = np.ascontiguousarray(b.transpose(2, 0, 1), np.float64)[:, :, None, :]
    scale_a, scale_b = _leading_bit(a), _leading_bit(b)
    for start in range(0, len(a), terms):
        c = c.astype(np.float64)
        largest = np.maximum(_leading_bit(c), 2.0**-300)
        for k in range(start, start + terms):
            np.maximum(largest, scale_a[k] * scale_b[k], out=largest)
        # An infinity takes no part in the alignment, so that it comes through as one.
        units = 2.0 ** (23 + extra_bits) / np.minimum(largest, 2.0**300)
        total = np.trunc(c * units)
        for k in range(start, start + terms):
            term = a[k] * units
            term *= b[k]
            total += np.trunc(term, out=term)
        c = rounded(total / units, F32.dtype, "rz")
    return c


def _leading_bit(x):
    return (x.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)


def _shape(opcode):
    found = next(filter(None, (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", m) for m in opcode.modifiers)))
    opcode.take(found[0])
    return tuple(map(int, found.groups()))


def _fragments(threads, registers, form, row_blocks):
    """The running warps' matrices, `[warps, 8 row_blocks, columns]`.

    Each register covers 8 rows, with 4 lanes side by side in a row. Successive registers go down
    through the blocks of rows first, and then to the right.
    """
    held = threads.read_vector(registers, form.dtype if form.dtype.itemsize > 2 else U32.dtype)
    numbers = form.numbers(held[threads.running].view(form.dtype))
    per_register = numbers.shape[1] // len(registers)
    numbers = numbers.reshape(-1, 8, 4, len(registers) // row_blocks, row_blocks, per_register)
    return numbers.transpose(0, 4, 1, 3, 2, 5).reshape(len(numbers), 8 * row_blocks, -1)


def _read_accumulator(threads, registers, form, row_blocks):
    """Laid out like `_fragments`, with two successive registers in the place of one."""
    held = threads.read_vector(registers, form.dtype)[threads.running]
    held = held.reshape(-1, 8, 4, len(registers) // (2 * row_blocks), row_blocks, 2)
    return held.transpose(0, 4, 1, 3, 2, 5).reshape(len(held), 8 * row_blocks, -1)


def _write_accumulator(threads, registers, matrices, row_blocks):
    held = matrices.reshape(-1, row_blocks, 8, matrices.shape[-1] // 8, 4, 2)
    held = held.transpose(0, 2, 4, 3, 1, 5).reshape(-1, len(registers))
    threads.write_vector(registers, threads.scattered(held, threads.running))


def _product(opcode, adder):
    """The function `(a, b, c) -> c + a bᵀ` for the opcode's formats."""
    result, operand = opcode.formats[:2]
    if operand.name == "f64":
        return lambda a, b, c: c + a @ b.swapaxes(1, 2)
    if result is not F32 or operand.name not in ("tf32", "bf16", "f16"):
        raise UnknownInstruction(opcode.text)
    terms = adder.operand_bytes // operand.dtype.itemsize
    return lambda a, b, c: multiply_add(a, b, c, terms, adder.extra_bits)


@decodes("mma.sync.aligned", effect=Effect.OTHER, together=WARP)
def _warp_product(opcode):
    opcode.require("row")
    opcode.require("col")
    row_blocks, product = _shape(opcode)[0] // 8, _product(opcode, _AMPERE)
    result, operand = opcode.formats[:2]

    def run(threads, d, a, b, c):
        a, b = _fragments(threads, a, operand, row_blocks), _fragments(threads, b, operand, 1)
        c = _read_accumulator(threads, c, result, row_blocks)
        _write_accumulator(threads, d, product(a, b, c), row_blocks)

    return run


@decodes("wgmma.mma_async.sync.aligned", effect=Effect.OTHER, together=WARP_GROUP)
def _warp_group_product(opcode):
    """Four warps, each with 16 rows. B is in shared memory, and A there or in registers."""
    (rows, columns, depth), product = _shape(opcode), _product(opcode, _HOPPER)
    operand = opcode.formats[1]

    def run(threads, d, a, b, accumulates, sign_a, sign_b, *transposes):
        transposed_a, transposed_b = (0, 0, *transposes)[-2:]
        if isinstance(a, tuple):
            a = _fragments(threads, a, operand, 2).reshape(-1, rows, depth)
        else:
            a = _shared_operand(threads, a, operand, rows, transposed_a)
        b = _shared_operand(threads, b, operand, columns, transposed_b)
        c = _read_accumulator(threads, d, F32, 2).reshape(-1, rows, columns)
        keep = threads.read(accumulates, PRED.dtype)[threads.running[::WARP_GROUP], None, None]
        _write_accumulator(threads, d, product(sign_a * a, sign_b * b, np.where(keep, c, 0)), 2)

    return run


def _shared_operand(threads, descriptor, form, rows, transposed):
    """The `[warp groups, rows, K]` matrix that a descriptor names. K spans two chunks."""
    leaders = threads.running[::WARP_GROUP]
    fields = threads.read(descriptor, U64.dtype)[leaders].view(np.int64)[:, None, None]
    start, leading, stride = ((fields >> shift & 0x3FFF) * _CHUNK for shift in (0, 16, 32))
    swizzle = int(fields.flat[0]) >> 62 & 3
    if not swizzle:
        raise UnknownInstruction("a matrix descriptor without a swizzle")
    chunks_per_line = 16 >> swizzle  # lines of 128, 64 or 32 bytes, in groups of 8
    per_chunk = _CHUNK // form.dtype.itemsize
    shape = (2 * per_chunk, rows // per_chunk) if transposed else (rows, 2)
    line, chunk = np.indices(shape, sparse=True)
    addresses = start + line // 8 * stride + chunk // chunks_per_line * leading
    addresses = addresses + (line % 8 * chunks_per_line + chunk % chunks_per_line) * _CHUNK
    addresses ^= (addresses >> 7) % chunks_per_line * _CHUNK

    # The whole group reads. Two threads of different warps stand for it: any writer differs from
    # one of them. The read lasts until the wait, so each barrier before that records it again.
    who = np.concatenate([leaders, leaders + WARP_GROUP - 1]).repeat(line.size * chunk.size)
    addresses = np.tile(addresses.ravel(), 2)
    data = threads.load("shared", who, addresses, _CHUNK)[: len(who) // 2]
    threads.products.start(
        who, lambda due: threads.load("shared", who[due], addresses[due], _CHUNK)
    )
    matrices = form.numbers(data.view(form.dtype)).reshape(len(leaders), shape[0], -1)
    return matrices.swapaxes(1, 2) if transposed else matrices


@decodes("wgmma.commit_group.sync.aligned", effect=Effect.OTHER, together=WARP_GROUP)
def _commit_products(opcode):
    return lambda threads: threads.products.commit(threads.running)


@decodes("wgmma.wait_group.sync.aligned", effect=Effect.OTHER, together=WARP_GROUP)
def _wait_for_products(opcode):
    return lambda threads, newest: threads.products.wait(threads.running, newest)


@decodes("wgmma.fence.sync.aligned", "fence.proxy.async", effect=Effect.OTHER)
def _fence(opcode):
    """Here a product sees every earlier write of registers and memory, so fences do nothing."""
    opcode.take("shared::cta")
    return lambda threads: None
