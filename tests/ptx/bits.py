"""Moves, selections and operations on bits."""

import numpy as np

from .decoding import decodes, elementwise
from .formats import PRED, U32, U64, UNSIGNED


def _ones_in(x):
    """NumPy has this from version 2 on."""
    bits = np.unpackbits(np.array(x)[..., None].view(np.uint8), axis=-1)
    return bits.sum(-1, dtype=np.uint8)


@decodes("mov")
def _move(opcode):
    """A vector on either side lists the parts of the register on the other, the lowest first."""
    dtype = opcode.format.dtype

    def run(threads, destination, source):
        if isinstance(source, tuple):
            parts = threads.read_vector(source, UNSIGNED[dtype.itemsize // len(source)])
            threads.write(destination, parts.view(dtype)[:, 0])
        elif isinstance(destination, tuple):
            whole = threads.read_vector((source,), dtype)
            threads.write_vector(
                destination, whole.view(UNSIGNED[dtype.itemsize // len(destination)])
            )
        else:
            threads.write(destination, threads.read(source, dtype))

    return run


@decodes("cvta.to.global", "cvta.global")
def _convert_address(opcode):
    return elementwise(lambda address: address, U64, U64)


@decodes("selp")
def _select(opcode):
    form = opcode.format
    return elementwise(lambda a, b, first: np.where(first, a, b), form, form, form, PRED)


_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


@decodes(*_LOGIC)
def _logic(opcode):
    function = _LOGIC[opcode.name]
    return elementwise(function, *[opcode.format] * (1 + function.nin))


@decodes("lop3")
def _truth_table(opcode):
    def look_up(a, b, c, table):
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(look_up, *[U32] * 5)


@decodes("shl", "shr")
def _shift(opcode):
    """Like PTX, NumPy shifts every bit out when the count is the width or more."""
    form, shift = opcode.format, np.left_shift if opcode.name == "shl" else np.right_shift
    return elementwise(lambda x, by: shift(x, np.minimum(by, 64).astype(x.dtype)), form, form, U32)


@decodes("shf")
def _funnel_shift(opcode):
    left, wraps = opcode.require("l", "r") == "l", opcode.require("wrap", "clamp") == "wrap"

    def shift(low, high, by):
        joined, by = high.astype(np.uint64) << 32 | low, by % 32 if wraps else np.minimum(by, 32)
        return joined << by >> 32 if left else joined >> by

    return elementwise(shift, *[U32] * 4)


@decodes("bfe")
def _extract_field(opcode):
    form = opcode.format
    bits = 8 * form.dtype.itemsize

    def extract(x, start, length):
        above = bits - np.minimum(start + length, bits)
        return x << above.astype(x.dtype) >> (above + start).astype(x.dtype)

    return elementwise(extract, form, form, U32, U32)


@decodes("bfi")
def _insert_field(opcode):
    def insert(field, x, start, length):
        mask = (np.ones_like(x) << length) - 1 << start
        return x & ~mask | field << start & mask

    return elementwise(insert, *[opcode.format] * 3, U32, U32)


@decodes("prmt")
def _permute_bytes(opcode):
    """Each hex digit of the selector picks one of eight bytes; its top bit spreads the sign."""

    def permute(low, high, selector):
        joined, result = high.astype(np.uint64) << 32 | low, 0
        for place in range(4):
            digit = selector >> 4 * place
            byte = joined >> 8 * (digit & 7) & 0xFF
            result |= np.where(digit & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return elementwise(permute, *[U32] * 4)


@decodes("popc")
def _count_ones(opcode):
    return elementwise(_ones_in, U32, opcode.format)


@decodes("clz")
def _count_leading_zeros(opcode):
    def count(x):
        for by in (1, 2, 4, 8, 16, 32):
            x = x | x >> by
        return _ones_in(~x)

    return elementwise(count, U32, opcode.format)
