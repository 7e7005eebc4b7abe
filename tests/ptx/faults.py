"""What the executor raises. Each message ends with the kernel, its source line and the PTX."""


class Fault(Exception):
    """The kernel did something whose result a GPU does not define."""


class OutOfBounds(Fault):
    pass


class Misaligned(Fault):
    pass


class Divergence(Fault):
    """Only some of the threads reached an instruction that needs them all, such as a barrier."""


class Race(Fault):
    pass


class UnknownInstruction(NotImplementedError):
    """A gap in the executor, not a fault of the kernel."""
