"""A kernel, decoded once for all its launches."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import arithmetic, bits, collectives, tensor_cores, transfers  # noqa: F401 (the decoders)
from .decoding import Effect, decode, decodes
from .faults import UnknownInstruction
from .parsing import Statement, parse, registers_in


@dataclass(slots=True)
class Instruction:
    statement: Statement
    run: Callable | None  # None for a jump
    effect: Effect
    together: int | None
    target: int | None  # of a jump; the end of the kernel for a return
    inputs: list[str]
    outputs: list[str]
    last_uses: list[str] = field(default_factory=list)


@decodes("bra", "bra.uni", "ret", effect=Effect.OTHER)
def _jump(opcode):
    return None


class Kernel:
    def __init__(self, ptx, cubin_file=None):
        self.ptx, self.cubin_file = ptx, cubin_file
        listing = parse(ptx)
        self.name, self.parameters = listing.name, listing.parameters
        self.instructions = [self._decode(statement, listing) for statement in listing.statements]
        self._mark_last_uses()

    def where(self, statement):
        return f"in {self.name}, {statement.line}: {' '.join(statement.text.split())[:200]}"

    def _decode(self, statement, listing):
        try:
            run, effect, together = decode(statement.opcode)
        except UnknownInstruction as error:
            raise UnknownInstruction(f"{error}, {self.where(statement)}") from None
        operands, target = statement.operands, None
        if run is None:
            target = listing.labels[operands[0]] if operands else len(listing.statements)
        # The results of the other instructions count as inputs, which only keeps them longer.
        results = effect is not Effect.OTHER
        inputs, outputs = registers_in(operands[results:]), registers_in(operands[:results])
        return Instruction(statement, run, effect, together, target, inputs, outputs)

    def _mark_last_uses(self):
        """A register that lives within one straight run of code is dropped at its last use there.

        That keeps a batch's registers in the processor's cache.
        """
        entries = {instruction.target for instruction in self.instructions}
        first_run, last_user, run = {}, {}, 0
        for index, instruction in enumerate(self.instructions):
            run += index in entries or instruction.together != 1
            guard = instruction.statement.guard
            for name in instruction.inputs + registers_in([guard]):
                first_run.setdefault(name, None)
                last_user[name] = instruction, run
            for name in instruction.outputs:
                first_run.setdefault(name, None if guard else run)
                last_user[name] = instruction, run
            run += instruction.run is None
        for name, (instruction, run) in last_user.items():
            if first_run[name] == run:
                instruction.last_uses.append(name)
