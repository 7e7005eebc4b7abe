"""Facts of a compiled kernel's machine code, from the tools that come with Triton."""

import re
import statistics
import subprocess
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import triton

_PTX_LINE = re.compile(r'//## File ".nv_debug_ptx_txt", line (\d+)')
_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z0-9_]+)")
_JUMPS = ("BRA", "BRX", "CALL", "EXIT", "RET")
# A line of PTX becomes at most one of these, so their number tells how often it was copied.
_SINGLE = ("LDG", "STG", "LDS", "STS", "SHFL", "BAR", "HGMMA", "HMMA", "FADD", "DADD")


class Resources(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int


def resources(cubin: Path) -> Resources:
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    usage = subprocess.check_output(command, text=True)
    return Resources(*map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]))


def executed_instructions(cubin: Path, runs_of_ptx_line: Mapping[int, int]) -> Counter[str]:
    """How often each machine opcode runs, given how often each line of the PTX does.

    The assembler records which line each instruction came from. It also moves some across blocks,
    so a straight run of instructions counts as often as the line of its median instruction. Where
    it has unrolled a loop, the copies of a line share that line's runs.
    """
    blocks = _basic_blocks(cubin)
    copies = Counter(chain.from_iterable(blocks))
    counts: dict[str, float] = defaultdict(float)
    for block in blocks:
        runs = statistics.median_high(runs_of_ptx_line.get(line, 0) for _, line in block)
        sharing = statistics.median_low([copies[one] for one in block if one[0] in _SINGLE] or [1])
        for opcode, _ in block:
            counts[opcode] += runs / sharing
    return Counter({opcode: round(count) for opcode, count in counts.items()})


def _basic_blocks(cubin: Path) -> list[list[tuple[str, int]]]:
    """Lists the straight runs of opcodes, with their PTX lines.

    The subroutines for subnormal numbers are left out.
    """
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx", cubin]
    listing = subprocess.check_output(command, text=True).partition("\n$__internal")[0]
    blocks: list[list[tuple[str, int]]] = [[]]
    line = 0
    for text in listing.splitlines():
        if source := _PTX_LINE.search(text):
            line = int(source[1])
        elif instruction := _INSTRUCTION.search(text):
            blocks[-1].append((instruction[1], line))
            if instruction[1] in _JUMPS:
                blocks.append([])
        elif text.startswith(".L"):
            blocks.append([])
    return [block for block in blocks if block]
