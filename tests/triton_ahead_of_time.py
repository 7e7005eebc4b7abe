"""Runs ops through the real launchers, but compiles each launch for a GPU and does not run it."""

import functools
import re
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fmgnn_fast import optim, use_backend
from fmgnn_fast.diagnostics import parity

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@functools.cache
def compiled(target, op, width=64, dtype="float32", *, rows=700, shared=False, constants=()):
    """The kernels of forward and backward. `constants` names arguments that need no gradient."""
    kernels, run, driver = [], triton.JITFunction.run, mock.Mock()
    driver.get_current_target.return_value = TARGETS[target]
    driver.get_current_device.return_value = target  # Triton keeps compiled kernels by device

    def compile_only(self, *args, warmup, **options):
        kernels.append(run(self, *args, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("fmgnn_fast.backends.triton.unavailable_reason", return_value=None),
        use_backend("triton"),
    ):
        if op == "riemannian_step":
            _take_a_step(width, dtype, rows)
        elif op == "nearest":
            _search(width, dtype, rows)
        elif op == "top_entities":
            _search_entities(width, dtype, rows)
        else:
            _run_both_passes(op, width, dtype, rows, shared, constants)
    return kernels


def _run_both_passes(op, width, dtype, rows, shared, constants):
    case = parity.build(op, rows=rows, width=width, columns=100).rounded(getattr(torch, dtype))
    if op == "ranks":  # in one space, which the tensor cores serve
        case = parity.build(op, rows=rows, width=width, columns=100, k=-1.0).rounded(torch.float32)
    if shared:
        case = case.replace(v=case.first[:, :1], bias=None)
    leaves = {n: x.requires_grad_() for n, x in case.floats.items() if n not in constants}
    value = case.replace(**leaves).call()
    value.backward(torch.ones_like(value))


def _search(width, dtype, rows):
    x, y = (torch.zeros(count, width, dtype=getattr(torch, dtype)) for count in (rows, 100))
    offsets = torch.zeros(rows + 1, dtype=torch.int64)
    k = torch.tensor([-1.0], dtype=torch.float64)
    torch.ops.fmgnn_fast.nearest(
        "triton", x, y, y[:, 0], offsets, offsets[:0], k, 5, "stereographic"
    )


def _search_entities(width, dtype, rows):
    x, y = (torch.zeros(count, width, dtype=getattr(torch, dtype)) for count in (rows, 100))
    offsets, k = torch.zeros(rows + 1, dtype=torch.int64), -x[:, 0].double()
    torch.ops.fmgnn_fast.top_entities("triton", x, y, k, y[:, 0], offsets, offsets[:0], 5)


def _take_a_step(width, dtype, rows):
    points = torch.zeros(rows, width, dtype=getattr(torch, dtype), requires_grad=True)
    points.grad = torch.ones_like(points)
    optim.RiemannianAdam([points], curvature=-1.0).step()


def uses(kernel, instruction):
    assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    return bool(re.search(rf"^\s+(?:@\S+ )?(?:{instruction})", assembly, re.M))


def cubin_file(kernel):
    return kernel.metadata_group[f"{kernel.name}.cubin"]
