"""Counts what the Triton all-pairs kernels execute on an H100's instruction set, with no GPU.

    python bench/counts.py

The executor of tests/ptx runs each kernel's PTX, and `machine_code` carries its counts over to the
sm_90 machine code. They are counts, not timings. docs/triton.md has the table.
"""

import contextlib
import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import machine_code
import step_counts
import torch
import triton
from harness.points import KINDS, TREE_WIDTH, points_in_ball
from tabulate import tabulate
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fmgnn_fast import lorentz, ops, use_backend

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import ptx

TILE_ROWS, WIDTH, COLUMNS = 64, 64, 100
MULTIPROCESSORS = 132
CURVATURES = (0.0, -1.0, 1.0)


def points(*shape: int) -> Tensor:
    """Draws points of norm about 1/2. No two are close, since each shape has its own seed."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, WIDTH, generator=generator) / (2 * WIDTH**0.5)


def tile_launches(call: Callable[[], Any]) -> list[Any]:
    """The executor's reports on the all-pairs kernels that `call` launches."""
    with ptx.executed(90, assemble=True) as reports, use_backend("triton"):
        call()
    return [one for one in reports if one.kernel.name.startswith(("all_pairs", "readout"))]


def last_launch(call: Callable[[], Any]) -> Any:
    return tile_launches(call)[-1]


def machine_instructions(report: Any) -> Counter[str]:
    """How often a warp ran each opcode."""
    return machine_code.executed_instructions(report.kernel.cubin_file, report.warps_by("ptx_line"))


def instructions(report: Any) -> int:
    """Machine instructions, summed over the threads."""
    return 32 * machine_instructions(report).total()


def width_of(kind: str) -> int:
    return TREE_WIDTH if kind == "tree" else WIDTH


def cdist_passes(kind: str, width: int, *, on_hyperboloid: bool = False) -> list[float]:
    """Instructions a pair in forward, and in backward for x, over four tiles of such points."""
    rows = 4 * TILE_ROWS
    given = points_in_ball(kind, rows + COLUMNS, width)
    if on_hyperboloid:
        given = lorentz.from_ball(given, -1.0)
    x, y = given[:rows].clone().requires_grad_(), given[rows:]
    incoming = torch.linspace(-1, 1, rows * COLUMNS).view(rows, COLUMNS)
    cdist = lorentz.cdist if on_hyperboloid else ops.cdist
    reports = tile_launches(lambda: cdist(x, y, -1.0).backward(incoming))
    return [instructions(report) / (rows * COLUMNS) for report in reports]


class _LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and result.element_size() >= 4:
            self.entries = max(self.entries, result.numel())
        return result


def contrastive_launches(rows: int, width: int) -> tuple[Counter[str], int]:
    """Counts the launches of both passes on an H100, with a trained scale.

    It also returns the most float32 entries that one tensor holds.
    """
    x, y, scale = (torch.ones(size, requires_grad=True) for size in [(rows, width)] * 2 + [()])
    largest = _LargestTensor()

    def step() -> None:
        with largest:
            torch.autograd.grad(lorentz.contrastive_loss(x, y, -1.0, scale), (x, y, scale))

    with _multiprocessors_of_an_h100():
        return step_counts.counts_of(step), largest.entries


def cdist_forward(k: float | None = -1.0, dtype: torch.dtype = torch.float32) -> Any:
    x, y = points(TILE_ROWS).to(dtype), points(COLUMNS).to(dtype)
    return last_launch(lambda: ops.cdist(x, y, k))


def readout_forward() -> Any:
    return last_launch(
        lambda: ops.coreset_readout(points(TILE_ROWS, 3), points(COLUMNS), CURVATURES)
    )


def backward(op: str, *, all_gradients: bool) -> Any:
    """Runs backward on one tile of `cdist` or `coreset_readout`, and returns the report.

    The first argument always gets a gradient.
    """
    x = points(TILE_ROWS) if op == "cdist" else points(TILE_ROWS, 3)
    k = torch.tensor(-1.0 if op == "cdist" else CURVATURES, requires_grad=all_gradients)
    arguments = x.requires_grad_(), points(COLUMNS).requires_grad_(all_gradients), k
    incoming = torch.linspace(-1, 1, TILE_ROWS * COLUMNS).view(TILE_ROWS, COLUMNS)
    return last_launch(lambda: getattr(ops, op)(*arguments).backward(incoming))


def cost_of_a_close_pair(columns: int) -> int:
    """Counts the instructions that one close pair adds to the forward pass of `cdist`."""
    x, y = points(TILE_ROWS), points(columns)
    without = instructions(last_launch(lambda: ops.cdist(x, y, -1.0)))
    x[20] = y[70]
    return instructions(last_launch(lambda: ops.cdist(x, y, -1.0))) - without


@contextlib.contextmanager
def _multiprocessors_of_an_h100() -> Iterator[None]:
    importlib.import_module("fmgnn_fast.backends.triton")
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("fmgnn_fast.kernels.") and hasattr(module, "multiprocessors"):
                stack.enter_context(
                    mock.patch.object(module, "multiprocessors", return_value=MULTIPROCESSORS)
                )
        yield


@contextlib.contextmanager
def grids_on_an_h100() -> Iterator[list[int]]:
    """A context in which a launch runs nothing, and only notes its number of programs."""
    programs: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(ptx.executed())
        stack.enter_context(use_backend("triton"))
        stack.enter_context(_multiprocessors_of_an_h100())
        run = stack.enter_context(mock.patch.object(triton.JITFunction, "run"))
        run.side_effect = lambda *arguments, grid, **options: programs.append(grid[0])
        yield programs


def cdist_programs(rows: int, columns: int) -> tuple[int, int]:
    """Counts the programs that `cdist` launches on an H100, forward and backward."""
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
    cases = [(kind, width_of(kind)) for kind in KINDS] + [("spread", TREE_WIDTH)]
    table = [
        [*case, *cdist_passes(*case), *cdist_passes(*case, on_hyperboloid=True)] for case in cases
    ]
    headers = ["points", "d", "ball, forward", "backward", "hyperboloid, forward", "backward"]
    print(tabulate(table, headers, floatfmt=".0f"), end="\n\n")
    launches, largest = contrastive_launches(32_768, 512)
    print(
        f"Contrastive loss, N = 32,768, d = 512: {launches['triton']} Triton launches and "
        f"{launches['torch']} of torch's; its largest tensor has {largest:,} entries"
    )
    for columns in (COLUMNS, 1000):
        print(f"One close pair, K = {columns:,}: {cost_of_a_close_pair(columns):,} instructions")
    for rows, columns in ((1, 4096), (1, 1_000_000), (4096, 4096)):
        forward, back = cdist_programs(rows, columns)
        print(f"cdist of {rows:,} × {columns:,}: {forward:,} programs, and {back:,} in backward")


if __name__ == "__main__":
    main()
