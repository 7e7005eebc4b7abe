"""Runs a grid of blocks, a batch at a time, and counts what they execute."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .decoding import WARP
from .faults import Divergence, Fault, UnknownInstruction
from .kernel import Kernel
from .memory import GlobalMemory
from .poison import Poison
from .races import racy_reads
from .threads import Threads

BATCH_THREADS = 4096  # more would outgrow the processor's cache


@dataclass(frozen=True)
class Report:
    """What a launch did. A warp runs an instruction if it reaches it, whatever the guard."""

    kernel: Kernel
    programs: int
    block_size: int
    warps_by_statement: Counter  # keyed by `parsing.Statement`
    harmless_races: frozenset[str]  # the racy reads that were shown to change nothing

    @property
    def instructions(self):
        """Summed over the threads."""
        return WARP * self.warps_by_statement.total()

    def warps_by(self, field):
        """How often a warp ran each "opcode", each "line" of the source, or each "ptx_line"."""
        counts = Counter()
        for statement, warps in self.warps_by_statement.items():
            counts[getattr(statement, field)] += warps
        return counts

    @property
    def barriers(self):
        """Barriers of a whole block, summed over the programs."""
        barriers = ("bar.sync", "barrier.")
        warps = sum(n for name, n in self.warps_by("opcode").items() if name.startswith(barriers))
        return warps * WARP // self.block_size


class Launch:
    def __init__(self, kernel, grid, block_size, shared_bytes, arguments, tensors):
        """`arguments` holds the bits of each parameter, and `tensors` all the memory they reach."""
        self.kernel, self.grid = kernel, grid
        self.block_size, self.shared_bytes = block_size, shared_bytes
        self.parameters = dict(zip(kernel.parameters, arguments, strict=True))
        self.memory = GlobalMemory(tensors)
        self.racy_reads, self.poison = [], None

    def run(self, last_blocks=None):
        blocks = range(math.prod(self.grid))[-last_blocks if last_blocks else 0 :]
        self._run_blocks(blocks)
        try:
            for log in self.memory.logs.values():
                self.racy_reads += racy_reads(log)
        except Fault as fault:
            raise type(fault)(f"{fault}, in {self.kernel.name}") from None
        if self.racy_reads:
            # A read is known to race only once the write has been seen, which may be later.
            self.memory.undo_writes()
            self.poison = Poison(self.racy_reads)
            self._run_blocks(blocks)
        return self._report(len(blocks))

    def _run_blocks(self, blocks):
        self.step, self._reached = 0, [0] * len(self.kernel.instructions)
        per_batch = max(BATCH_THREADS // self.block_size, 1)
        with np.errstate(all="ignore"):
            for first in range(0, len(blocks), per_batch):
                self._run_batch(Threads(self, blocks[first : first + per_batch]))

    def _run_batch(self, threads):
        """Threads that part ways wait at their instructions, and the earliest go first.

        So they meet again where their paths do.
        """
        code, waiting = self.kernel.instructions, {0: threads.everyone}
        if self.poison:
            self.poison.start_batch()
        try:
            while waiting:
                at = next((at for at in sorted(waiting) if self._can_run(at, waiting[at])), None)
                if at is None:
                    threads.statement = code[min(waiting)].statement
                    raise Divergence("some of the threads that must run this together never arrive")
                for to, mask in self._run_straight(threads, at, waiting.pop(at), waiting):
                    if to < len(code) and mask.any():
                        waiting[to] = waiting[to] | mask if to in waiting else mask
            threads.check_shared_memory()
        except (Fault, UnknownInstruction) as error:
            raise type(error)(f"{error}, {self.kernel.where(threads.statement)}") from None

    def _can_run(self, at, mask):
        """Whether every warp or block that this instruction needs is all there or all absent."""
        together = self.kernel.instructions[at].together
        if together == 1:
            return True
        groups = mask.reshape(-1, together or self.block_size)
        return bool((groups == groups[:, :1]).all())

    def _run_straight(self, threads, start, arrived, waiting):
        """Run until these threads jump or have to wait. Returns where they go, with their masks."""
        warps, partial = int(arrived.reshape(-1, WARP).any(1).sum()), not arrived.all()
        arrived = arrived if partial else threads.everyone
        code, registers, poison = self.kernel.instructions, threads.registers, self.poison
        for at in range(start, len(code)):
            instruction = code[at]
            statement = threads.statement = instruction.statement
            if at in waiting or (partial and not self._can_run(at, arrived)):
                return [(at, arrived)]
            self.step += 1
            self._reached[at] += warps
            mask = self._guarded(threads, at, arrived) if statement.guard else arrived
            if instruction.run is None:
                return [(instruction.target, mask), (at + 1, arrived & ~mask)]
            if mask is not threads.mask:
                threads.select(mask)
            if poison:
                poison.follow(instruction, threads)
            if len(threads.running):
                instruction.run(threads, *statement.operands)
            for name in instruction.last_uses:
                registers.pop(name, None)
        return []

    def _guarded(self, threads, at, arrived):
        guard = threads.statement.guard
        if self.poison:
            self.poison.check_guard(guard, arrived)
        mask = arrived & threads.read(guard, arrived.dtype)
        if not self._can_run(at, mask):
            raise Divergence("a guard parts threads that must run this together")
        return threads.everyone if mask.all() else mask

    def _report(self, programs):
        reached = zip(self.kernel.instructions, self._reached, strict=True)
        warps = Counter({instruction.statement: n for instruction, n in reached if n})
        harmless = frozenset(read.description for read in self.racy_reads)
        return Report(self.kernel, programs, self.block_size, warps, harmless)
