"""A comparison: contenders that do one job, and the targets that ours should meet."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import use_backend

Call = Callable[[], Tensor | Sequence[Tensor]]

_MATMUL_SIDE = {"cpu": 1024, "cuda": 4096}


class Contender(NamedTuple):
    name: str
    kind: str  # one of plan.KINDS
    build: Callable[[], Call]  # prepares what a user would keep between calls
    same: bool = True  # whether its first results must equal ours
    inputs: Sequence[Tensor] = ()  # if it does not share the comparison's


class Target(NamedTuple):
    """A bound on ours, as a multiple of the best rival of this name or kind, or else in bytes."""

    text: str
    rival: str | None
    measure: Literal["seconds", "peak_bytes"]
    at_most: float
    shown: Callable[[float], str] = "{:.2f}×".format  # the multiple reached, as the text puts it


class Comparison(NamedTuple):
    about: str
    check_parity: Callable[[], None]  # the current back end against the float64 reference
    contenders: Sequence[Contender]
    inputs: Sequence[Tensor]  # shared by the contenders, and counted in the memory of each
    targets: Sequence[Target] = ()
    bounds: Sequence[str] = ()  # names of floors, of which the slowest bounds a kernel


@dataclass
class Row:
    """What was measured of one contender."""

    name: str
    kind: str
    samples: list[float] = field(default_factory=list)  # seconds per call
    peak_bytes: int | None = None
    deviation: float | None = None  # of its results from ours, relative, in the 2-norm
    note: str = ""
    matmul: Sequence[str] = ()  # the libraries of its products, unless all were torch's own

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


def faster(times: float, rival: str) -> Target:
    return Target(
        f"{times:g}× faster than {rival}", rival, "seconds", 1 / times, lambda x: f"{1 / x:.2f}×"
    )


def time_within(times: float, rival: str) -> Target:
    return Target(f"at most {times:g}× the time of {rival}", rival, "seconds", times)


def bandwidth(share: float) -> Target:
    return Target(
        f"{share:.0%} of the bandwidth of copy",
        "copy",
        "seconds",
        1 / share,
        lambda x: f"{1 / x:.0%}",
    )


def memory_within(times: float, rival: str) -> Target:
    return Target(f"at most {times:g}× the memory of {rival}", rival, "peak_bytes", times)


def memory_under(gigabytes: float) -> Target:
    return Target(f"under {gigabytes:g} GB", None, "peak_bytes", gigabytes * 1e9)


def on_backends(names: Sequence[str], build: Callable[[], Call]) -> list[Contender]:
    def contender(name: str) -> Contender:
        kind = "reference" if name == "reference" else "ours"
        return Contender(name, kind, lambda: use_backend(name)(build()))

    return list(map(contender, names))


def copies(moved_bytes: int, device: torch.device) -> list[Contender]:
    """Floors that read and write as many bytes in all: into a fresh tensor, and a reused one."""

    def buffer() -> Tensor:
        return torch.ones(moved_bytes // 8, device=device)

    def reused() -> Call:
        source, target = buffer(), buffer()
        return lambda: target.copy_(source)

    floors = [Contender("copy", "floor", lambda: buffer().clone, same=False)]
    # A GPU's allocator keeps its pages, so there the two are one.
    if device.type == "cpu":
        floors.append(Contender("copy, output reused", "floor", reused, same=False))
    return floors


def arithmetic(operations: int, device: torch.device) -> Contender:
    """A floor that does as many floating-point operations, in square matmuls, which are fastest."""

    def build() -> Call:
        side = min(_MATMUL_SIDE[device.type], round((operations / 2) ** (1 / 3)))
        a, b = torch.ones(2, side, side, device=device)
        whole, rest = divmod(round(operations / (2 * side**2)), side)

        def call() -> Tensor:
            for _ in range(whole):
                a @ b.T
            return a[:rest] @ b.T

        return call

    return Contender("arithmetic", "floor", build, same=False)
