"""The state of a batch of blocks. Each register is an array with one entry for each thread.

Arrays are replaced and never changed in place, so registers and logs can share them.
"""

import numpy as np

from .decoding import WARP
from .formats import UNSIGNED
from .memory import UNDEFINED, SharedMemory
from .races import Access, Identity, racy_reads

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class Threads:
    def __init__(self, launch, blocks):
        """`blocks` is a range of the launch's blocks, numbered with x the fastest."""
        self.launch, self.parameters = launch, launch.parameters
        self.count = len(blocks) * launch.block_size
        self.index = np.arange(self.count)
        self.everyone = np.ones(self.count, bool)
        self.select(self.everyone)
        self.statement = None  # the one that is running
        self.copies, self.products = InFlight(self.count), InFlight(self.count)

        self._block_in_batch, in_block = divmod(self.index, launch.block_size)
        thread = blocks.start * launch.block_size + self.index
        block, warp = thread // launch.block_size, thread // WARP
        self.identity = Identity(block, warp, thread, block_phase=block, warp_phase=warp)
        self._shared = SharedMemory(len(blocks), launch.shared_bytes)
        self._constants = {}
        self.registers = {"%laneid": in_block % WARP, "%warpid": in_block // WARP}
        for name, values in {
            "%tid": (in_block, 0, 0),
            "%ntid": (launch.block_size, 1, 1),
            "%ctaid": np.unravel_index(block, launch.grid, order="F"),
            "%nctaid": launch.grid,
        }.items():
            for axis, value in zip("xyz", values, strict=True):
                self.registers[f"{name}.{axis}"] = np.full(self.count, value, np.uint32)

    def select(self, mask):
        """Choose the threads that run the next instruction."""
        self.mask = mask
        self.running = self.index if mask is self.everyone else mask.nonzero()[0]

    def read(self, operand, dtype):
        value = self.registers.get(operand)
        if value is None:
            return self._read_other(operand, dtype)
        if value.dtype is dtype:
            return value
        if value.itemsize == dtype.itemsize:
            return value.view(dtype)
        # A narrow integer in a wide register is extended by its own sign, as `ld` and `cvt` do.
        bits = value.view(UNSIGNED[value.itemsize]) if value.dtype.kind == "f" else value
        return bits.astype(UNSIGNED[dtype.itemsize]).view(dtype)

    def _read_other(self, operand, dtype):
        if isinstance(operand, float):
            return np.full(self.count, operand, dtype)
        if isinstance(operand, str):
            if operand[0] == "!":
                return ~self.read(operand[1:], dtype)
            operand = -1  # a register that was never written, with every byte UNDEFINED
        if (operand, dtype) not in self._constants:
            bits = operand & 1 if dtype.kind == "b" else operand % (1 << 8 * dtype.itemsize)
            constant = np.full(self.count, bits, UNSIGNED[dtype.itemsize]).view(dtype)
            self._constants[operand, dtype] = constant
        return self._constants[operand, dtype]

    def write(self, name, value):
        if self.mask is not self.everyone and name in self.registers:
            old = self.registers[name]
            dtype = old.dtype if old.itemsize > value.itemsize else value.dtype
            old, self.registers[name] = self.read(name, dtype), value
            value = np.where(self.mask, self.read(name, dtype), old)
        self.registers[name] = value

    def read_vector(self, operands, dtype):
        """`[threads, len(operands)]`."""
        values = np.empty((self.count, len(operands)), dtype)
        for column, operand in enumerate(operands):
            values[:, column] = self.read(operand, dtype)
        return values

    def write_vector(self, names, values):
        for name, column in zip(names, np.ascontiguousarray(values.T), strict=True):
            self.write(name, column)

    def scattered(self, rows, who):
        """The rows of some threads, among undefined rows for the others."""
        if len(who) == self.count:
            return rows
        whole = np.full((self.count, rows[0].nbytes), UNDEFINED, np.uint8).view(rows.dtype)
        whole[who] = rows
        return whole

    def address(self, operand):
        base = self.registers.get(operand.base)
        if base is not None and base.itemsize == 4:  # in shared memory, where sums wrap at 32 bits
            return (base.view(_INT32) + operand.offset).astype(_INT64)
        return self.read(operand.base, _INT64) + operand.offset

    def load(self, space, who, addresses, size):
        memory, positions = self._access(space, who, addresses, size, None)
        return memory.read(positions, size)

    def store(self, space, who, addresses, data):
        memory, positions = self._access(space, who, addresses, data.shape[1], data)
        memory.write(positions, data)

    def _access(self, space, who, addresses, size, data):
        memory = self._shared if space == "shared" else self.launch.memory
        positions, regions = memory.locate(self._block_in_batch[who], addresses, size)
        if not self.launch.poison:
            step, line = self.launch.step, self.statement.line
            access = Access(step, line, self.identity, who, positions, size, data)
            for region in regions:
                memory.logs[region].append(access)
        return memory, positions

    def synchronize_warps(self):
        self._start_phase("warp_phase", self.identity.warp)

    def synchronize_blocks(self):
        self._start_phase("block_phase", self.identity.block)
        self.synchronize_warps()
        if self.mask is self.everyone:
            self.check_shared_memory()
        self.products.repeat(self.mask)

    def _start_phase(self, field, group):
        fresh = self.launch.step << 32 | group
        phase = np.where(self.mask, fresh, getattr(self.identity, field))
        self.identity = self.identity._replace(**{field: phase})

    def check_shared_memory(self):
        """Call when nothing that has happened can race with what is to come."""
        self.launch.racy_reads += racy_reads(self._shared.logs.pop(0, []))


class InFlight:
    """Asynchronous operations, which each thread commits in groups and waits for by their age."""

    def __init__(self, threads):
        self._committed = np.zeros(threads, int)
        self._operations = []

    def start(self, who, finish):
        """A wait will call `finish` with a mask of the entries of `who` that are then due."""
        self._operations.append((who, self._committed[who], np.ones(len(who), bool), finish))

    def commit(self, who):
        self._committed[who] += 1

    def repeat(self, mask):
        """Call `finish` for what these threads still have in flight, and leave it in flight."""
        for owners, _, unfinished, finish in self._operations:
            if (due := unfinished & mask[owners]).any():
                finish(due)

    def wait(self, who, newest):
        """Finish all of these threads' committed groups but the `newest` few."""
        first_left = np.zeros_like(self._committed)
        first_left[who] = self._committed[who] - newest
        for owners, group, unfinished, finish in self._operations:
            due = unfinished & (group < first_left[owners])
            if due.any():
                finish(due)
                unfinished &= ~due
        self._operations = [operation for operation in self._operations if operation[2].any()]
