"""PTX text as a list of statements.

An operand becomes a `str` (a register, label or parameter), an `int` (a constant's bits), a
`float`, an `Address`, or a tuple of operands (a vector).
"""

import functools
import re
from bisect import bisect
from pathlib import PurePath
from typing import NamedTuple


class Address(NamedTuple):
    base: str | int
    offset: int


class Statement(NamedTuple):
    guard: str | None  # a predicate register, after "!" if it is negated
    opcode: str
    operands: tuple
    line: str  # of the Triton source, as "file.py:12"
    ptx_line: int
    text: str


class Listing(NamedTuple):
    name: str
    parameters: dict[str, int]  # the bytes of each
    statements: list[Statement]
    labels: dict[str, int]  # the index of the statement that follows each


# Braces outside a statement only open and close a scope, so the search passes over them.
_ITEM = re.compile(
    r"""\.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*
      | (?P<label>[$\w]+):(?!:)
      | \.[^;]*;
      | (?:@(?P<guard>\S+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
_SHARED_MEMORY = "global_smem"  # Triton's one shared array, which starts at address 0


def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]+)"', ptx))
    files = {number: PurePath(path).name for number, path in files.items()}
    code = re.sub(r"//.*", "", ptx.partition(".section")[0])
    entry = re.search(r"\.entry\s+(\w+)\s*\(([^)]*)\)[^{]*\{", code)
    parameters = {
        declaration.split()[-1]: int(re.search(r"\.[a-z](\d+)", declaration)[1]) // 8
        for declaration in entry[2].split(",")
        if declaration.strip()
    }
    statements, labels, line = [], {}, "?"
    line_ends = [match.start() for match in re.finditer("\n", code)]
    for item in _ITEM.finditer(code, entry.end()):
        if item["opcode"]:
            parts = item["guard"], item["opcode"], _operands(item["operands"])
            statements.append(Statement(*parts, line, bisect(line_ends, item.start()) + 1, item[0]))
        elif item["label"]:
            labels[item["label"]] = len(statements)
        elif item["file"]:
            line = f"{files[item['file']]}:{item['line']}"
    return Listing(entry[1], parameters, statements, labels)


def registers_in(operands):
    """The names that these operands mention."""
    names = []
    for operand in operands:
        if isinstance(operand, str):
            names.append(operand.lstrip("!"))
        elif isinstance(operand, tuple):
            names += registers_in(operand)
    return names


def as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _operands(text):
    return tuple(map(_operand, _OPERAND.findall(text)))


@functools.lru_cache(maxsize=1 << 16)
def _operand(text):
    if text[0] == "{":
        return _operands(text[1:-1])
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base.strip()), int(offset or "0", 0))
    if "|" in text:  # two results
        return tuple(text.split("|"))
    if text.startswith(_SHARED_MEMORY):
        return int(text.removeprefix(_SHARED_MEMORY) or 0)
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if text[0] in "-0123456789":
        return float(text) if "." in text else int(text.rstrip("U"), 0)
    return text
