"""Counts what the Triton all-pairs kernels execute on an H100's instruction set, with no GPU.

    python bench/counts.py

The executor of tests/ptx runs each kernel's PTX, and `machine_code` carries its counts over to the
sm_90 machine code. They are counts, not timings. docs/triton.md has the table.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import machine_code
import torch
import triton
from tabulate import tabulate
from torch import Tensor

from fmgnn_fast import ops, use_backend

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import ptx

TILE_ROWS, WIDTH, COLUMNS = 64, 64, 100
MULTIPROCESSORS = 132
CURVATURES = (0.0, -1.0, 1.0)


def points(*shape: int) -> Tensor:
    """Of norm about 1/2. No two are close, since each shape has its own seed."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, WIDTH, generator=generator) / (2 * WIDTH**0.5)


def last_launch(call: Callable[[], Any]) -> Any:
    """The executor's report on the last all-pairs kernel that `call` launches."""
    with ptx.executed(90, assemble=True) as reports, use_backend("triton"):
        call()
    others = "row_kernel", "program_sums_kernel"
    return [report for report in reports if report.kernel.name not in others][-1]


def instructions(report: Any) -> int:
    """Machine instructions, summed over the threads."""
    by_line = report.warps_by("ptx_line")
    return 32 * machine_code.executed_instructions(report.kernel.cubin_file, by_line).total()


def cdist_forward(k: float | None = -1.0, dtype: torch.dtype = torch.float32) -> Any:
    x, y = points(TILE_ROWS).to(dtype), points(COLUMNS).to(dtype)
    return last_launch(lambda: ops.cdist(x, y, k))


def readout_forward() -> Any:
    return last_launch(
        lambda: ops.coreset_readout(points(TILE_ROWS, 3), points(COLUMNS), CURVATURES)
    )


def backward(op: str, *, all_gradients: bool) -> Any:
    """One tile of `cdist` or of `coreset_readout`. The first argument always gets a gradient."""
    x = points(TILE_ROWS) if op == "cdist" else points(TILE_ROWS, 3)
    k = torch.tensor(-1.0 if op == "cdist" else CURVATURES, requires_grad=all_gradients)
    arguments = x.requires_grad_(), points(COLUMNS).requires_grad_(all_gradients), k
    incoming = torch.linspace(-1, 1, TILE_ROWS * COLUMNS).view(TILE_ROWS, COLUMNS)
    return last_launch(lambda: getattr(ops, op)(*arguments).backward(incoming))


def cost_of_a_close_pair(columns: int) -> int:
    """The instructions that it adds to `cdist` forward."""
    x, y = points(TILE_ROWS), points(columns)
    without = instructions(last_launch(lambda: ops.cdist(x, y, -1.0)))
    x[20] = y[70]
    return instructions(last_launch(lambda: ops.cdist(x, y, -1.0))) - without


@contextlib.contextmanager
def grids_on_an_h100() -> Iterator[list[int]]:
    """Inside, a launch only notes its number of programs."""
    programs: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(ptx.executed())
        stack.enter_context(use_backend("triton"))
        for name, module in list(sys.modules.items()):
            if name.startswith("fmgnn_fast.kernels.") and hasattr(module, "multiprocessors"):
                stack.enter_context(
                    mock.patch.object(module, "multiprocessors", return_value=MULTIPROCESSORS)
                )
        run = stack.enter_context(mock.patch.object(triton.JITFunction, "run"))
        run.side_effect = lambda *arguments, grid, **options: programs.append(grid[0])
        yield programs


def cdist_programs(rows: int, columns: int) -> tuple[int, int]:
    """Forward and backward."""
    x, y = torch.empty(rows, WIDTH, requires_grad=True), torch.empty(columns, WIDTH)
    with grids_on_an_h100() as programs:
        distances = ops.cdist(x, y, -1.0)
        forward = programs[-1]
        distances.backward(torch.empty_like(distances))
    return forward, programs[-1]


def main() -> None:
    reports = {
        "cdist forward, ball": cdist_forward(),
        "cdist forward, sphere": cdist_forward(1.0),
        "cdist forward, Euclidean": cdist_forward(None),
        "cdist forward, ball, bfloat16": cdist_forward(dtype=torch.bfloat16),
        "cdist backward, for x": backward("cdist", all_gradients=False),
        "cdist backward, for x, y and k": backward("cdist", all_gradients=True),
        "readout forward": readout_forward(),
        "readout backward, for v": backward("coreset_readout", all_gradients=False),
        "readout backward, for v, coreset and k": backward("coreset_readout", all_gradients=True),
    }
    table = []
    for name, report in reports.items():
        pairs = TILE_ROWS * COLUMNS * (1 if name.startswith("cdist") else len(CURVATURES))
        resources = machine_code.resources(report.kernel.cubin_file)
        table.append([name, instructions(report) / pairs, *resources, report.barriers])
    headers = ["one tile", "instructions a pair", "registers", "spilled bytes", "barriers"]
    print(f"Triton {triton.__version__}, sm_90, float32, d = {WIDTH}, K = {COLUMNS}\n")
    print(tabulate(table, headers, floatfmt=".0f"), end="\n\n")
    for columns in (COLUMNS, 1000):
        print(f"One close pair, K = {columns:,}: {cost_of_a_close_pair(columns):,} instructions")
    for rows, columns in ((1, 4096), (1, 1_000_000), (4096, 4096)):
        forward, back = cdist_programs(rows, columns)
        print(f"cdist of {rows:,} × {columns:,}: {forward:,} programs, and {back:,} in backward")


if __name__ == "__main__":
    main()
