"""Prices what the Triton row kernels execute at a card's published rates, with no GPU.

    python bench/row_counts.py [--card 4090] [--width 64] [--dtype float32] [--points tree] [op ...]

A figure is the time that the busiest unit of a multiprocessor needs for a kernel's machine
instructions, over the time that the card's memory needs for its rows. Up to 1, memory is the limit.
They are counts, not timings. docs/triton.md has the table.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import machine_code
import torch
import triton
from harness.points import KINDS, points_in_ball
from torch import Tensor

from fmgnn_fast import use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import TABLE, StepRates
from fmgnn_fast.ops._riemannian_step import KernelManifold, StepTensors, riemannian_step

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import ptx

ROWS = 128
STEPS = {"step_stereographic": -1.0, "step_lorentz": 1.0}  # Adam's, with geoopt's k
# `mobius_sum` is `mobius_add` with geoopt's flags, and would repeat its counts.
OPS = (*(name for name, op in TABLE.items() if op.formula and name != "mobius_sum"), *STEPS)

_OPCODES = {
    "float64": "DADD DMUL DFMA DSETP DMNMX",
    "conversion": "F2F I2F F2I FRND",  # all are priced as those of 64-bit numbers
    "special": "MUFU",
    "shuffle": "SHFL",
    "integer": "IADD3 IMAD LOP3 SHF LEA PRMT SEL FSEL ISETP FSETP IMNMX FMNMX VIMNMX F2FP I2FP",
}


class Card(NamedTuple):
    """A card's rates, from NVIDIA's data sheets and the CUDA guide's table of throughputs."""

    architecture: int
    compensates: bool
    bytes_a_clock: float  # of one multiprocessor
    units: dict[tuple[str, ...], int]  # results a clock, for the kinds that share a unit


_ANY_CARD = {("all",): 128, ("integer",): 64, ("shuffle",): 32}
CARDS = {
    "4090": Card(
        89, True, 1008 / (128 * 2.52), _ANY_CARD | {("float64", "conversion"): 2, ("special",): 16}
    ),
    "H100": Card(
        90,
        False,
        3350 / (132 * 1.98),
        _ANY_CARD | {("float64",): 64, ("conversion", "special"): 16},
    ),
}


class Count(NamedTuple):
    """What one row costs in one launch."""

    instructions: dict[str, float]  # by kind, and "all"
    bytes: float
    resources: Any

    def __str__(self) -> str:
        of = self.instructions
        counted = of["float64"] + of["conversion"], of["all"], *self.resources[:2]
        return "{:4.0f}, {:5.0f}; {:3}, {}".format(*counted)

    def over_memory_floor(self, card: Card) -> float:
        clocks = (
            sum(map(self.instructions.__getitem__, kinds)) / rate
            for kinds, rate in card.units.items()
        )
        return max(clocks) / (self.bytes / card.bytes_a_clock)


def counts(
    op: str, card: Card, width: int, dtype: torch.dtype, kind: str, learns_k: bool = False
) -> list[Count]:
    """Counts an op's forward and backward launch, with gradients for all vectors.

    An optimiser's step has only one launch.
    """
    inputs = op, width, dtype, kind
    passes = _step(*inputs) if op in STEPS else _both_passes(*inputs, learns_k)
    with (
        ptx.executed(card.architecture, assemble=True) as reports,
        mock.patch("fmgnn_fast.kernels.compensated.suits", return_value=card.compensates),
        use_backend("triton"),
    ):
        moved = passes()
    kernels = [report for report in reports if report.kernel.name != "program_sums_kernel"]
    return [_count(report, size) for report, size in zip(kernels, moved, strict=True)]


def _count(report: Any, moved: int) -> Count:
    cubin = report.kernel.cubin_file
    opcodes: Counter[str] = machine_code.executed_instructions(cubin, report.warps_by("ptx_line"))
    kinds = {kind: sum(opcodes[name] for name in names.split()) for kind, names in _OPCODES.items()}
    of_a_row = {kind: 32 * n / ROWS for kind, n in (kinds | {"all": opcodes.total()}).items()}
    return Count(of_a_row, moved / ROWS, machine_code.resources(cubin))


def _points(kind: str, count: int, width: int, model: str) -> Tensor:
    """`[count, ROWS, width]` in the ball, on the hyperboloid, or as its space coordinates."""
    has_time = model == "lorentz"
    x = points_in_ball(kind, count * ROWS, width).double().view(count, ROWS, width)
    if model == "stereographic":
        return x
    x = x[..., : width - has_time]
    space = 2 * x / (1 - x.square().sum(-1, keepdim=True))
    time = (1 + space.square().sum(-1, keepdim=True)).sqrt()
    return torch.cat([time, space], -1) if has_time else space


def _both_passes(
    op: str, width: int, dtype: torch.dtype, kind: str, learns_k: bool
) -> Callable[[], list[int]]:
    case, declared = parity.build(op, rows=ROWS, width=width), TABLE[op]
    vectors = {name: case.arguments[name] for name in declared.vectors}
    if not declared.has_manifolds:
        chart = "lorentz_space" if declared.api == "lorentz" else "stereographic"
        for i, name in enumerate("xy"):
            if name in vectors:
                model = "lorentz" if declared.operands[name].on_hyperboloid else chart
                vectors[name] = _points(kind, 2, width, model)[i]
    leaves = {name: x.to(dtype).requires_grad_() for name, x in vectors.items()}
    case = case.rounded(dtype).replace(**leaves)
    case.arguments["k"].requires_grad_(learns_k)
    if "lam" in case.arguments:
        case.arguments["lam"].requires_grad_()

    def run() -> list[int]:
        value = case.call()
        value.backward(torch.linspace(-1, 1, value.numel()).view_as(value).to(dtype))
        inputs = sum(x.nbytes for x in leaves.values())
        return [inputs + value.nbytes, 2 * inputs + value.nbytes]

    return run


def _step(op: str, width: int, dtype: torch.dtype, kind: str) -> Callable[[], list[int]]:
    manifold = KernelManifold(op.removeprefix("step_"), STEPS[op])
    x = _points(kind, 1, width, manifold.name)[0].to(dtype)
    gradient, momentum = points_in_ball("spread", 2 * ROWS, width, seed=1).to(dtype).chunk(2)
    tensors = StepTensors(x, gradient, None, momentum, torch.ones(ROWS, 1, dtype=dtype))

    def run() -> list[int]:
        riemannian_step(manifold, tensors, StepRates(0.0, 0.9, 0.1, 0.01, 0.999, 1.0, 1e-8), False)
        return [gradient.nbytes + 2 * (x.nbytes + momentum.nbytes + ROWS * dtype.itemsize)]

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*", default=OPS, metavar="op")
    parser.add_argument("--card", choices=CARDS, default="4090")
    parser.add_argument("--width", type=int, nargs="+", default=[64])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--points", choices=KINDS, nargs="+", default=["spread"])
    parser.add_argument("--learn-k", action="store_true", help="k needs a gradient too")
    args = parser.parse_args()
    card, dtype = CARDS[args.card], getattr(torch, args.dtype)
    print(f"Triton {triton.__version__}, {args.card}, {args.dtype}. Forward | backward:")
    print(
        "times the memory floor (a row's instructions: in float64, all; registers, spilled bytes)"
    )
    for op in args.ops:
        for width in args.width:
            for kind in args.points:
                found = counts(op, card, width, dtype, kind, args.learn_k)
                cells = (f"{count.over_memory_floor(card):4.2f} ({count})" for count in found)
                print(f"{op:28} d = {width:<3} {kind:9}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
