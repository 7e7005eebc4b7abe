"""What the parity suite does not see of `cuda`: its build, its gaps and the edges of its tiles."""

import functools
import importlib
import re
import shutil
import subprocess

import pytest
import torch
from judge import assert_parity, each_dtype

from fmgnn_fast import backend_for, backends
from fmgnn_fast.backends import cuda
from fmgnn_fast.diagnostics import parity

pytestmark = pytest.mark.only("cuda")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

OPS_IN_TRITON = ("aggregate", "pair_sqdist", "coreset_readout")


@needs_nvcc
@pytest.mark.cuda
def test_the_module_imports_and_says_why_it_cannot_run():
    reason = backends.unavailable_reason("cuda", torch.device("cuda"))
    assert reason is None if torch.cuda.is_available() else "GPU and a driver" in reason
    assert backends.unavailable_reason("cuda", torch.device("cpu")) == "it takes CUDA tensors only"


@pytest.mark.cuda
def test_an_install_without_nvcc_says_so(monkeypatch):
    monkeypatch.setattr(cuda, "_extension", lambda: None)
    assert "did not find nvcc" in backends.unavailable_reason("cuda", torch.device("cuda"))


@pytest.mark.parametrize("name", backends.OPS)
def test_the_ops_that_it_lacks_go_to_triton(cell, name):
    pytest.importorskip("triton")
    case = parity.build(name, rows=3)
    expected = "triton" if name in OPS_IN_TRITON else "cuda"
    assert backend_for(case.first.to(cell.device), name) == expected
    assert_parity(case.rounded(torch.float32), cell)


@each_dtype(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("width", [8, 64, 72, 128, 264, 520, 1032, 4104, 7001])
@pytest.mark.parametrize("op", ["fuse_tangent", "mobius_add", "dist"])
def test_tiles_of_every_height_and_rows_that_outgrow_them(cell, op, width, dtype):
    assert_parity(parity.build(op, rows=35, width=width).rounded(dtype), cell)


@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (65, 129), (900, 17), (17, 900)])
@pytest.mark.parametrize("width", [2, 70])
def test_cdist_with_antipodes_and_equal_points_in_several_tiles(cell, rows, columns, width):
    case = parity.build("cdist", rows=rows, columns=columns, width=width, k=1.0)
    x, y = case.arguments["x"], case.arguments["y"]
    y[-5:] = -0.99 * x[-5:] / x[-5:].square().sum(-1, keepdim=True)
    y[:5] = x[:5]
    assert_parity(case.rounded(torch.float32), cell)


@pytest.mark.parametrize("op", ["fuse_tangent", "cdist"])
def test_sums_over_many_blocks_are_right_and_repeat_their_bits(cell, op):
    rows = 100_000 if cell.device.type == "cuda" else 1000
    case = parity.build(op, rows=rows, width=16).rounded(torch.float64)
    assert_parity(case, cell)
    first, second = (parity.evaluate(case.on(cell.device)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def dump(*options):
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    module = importlib.import_module("fmgnn_fast._cuda").__file__
    return subprocess.check_output([tool, *options, module], text=True, stderr=subprocess.DEVNULL)


@functools.cache
def stack_bytes():
    """Of each sm_90 kernel, by its mangled name. Spilled registers go to the stack."""
    usage = dump("-res-usage", "-arch", "sm_90")
    return {name: int(size) for name, size in re.findall(r"(\w+):\s+REG:\d+ STACK:(\d+)", usage)}


@needs_nvcc
@pytest.mark.cuda
def test_it_holds_machine_code_for_two_generations_and_ptx_for_later_ones():
    assert set(re.findall(r"sm_\d+", dump("--list-elf"))) >= {"sm_80", "sm_90"}
    assert "sm_80" in dump("--list-ptx")


@needs_nvcc
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kernel", "wide_load"),
    [
        (r"ForwardINS\w*FuseILi3ELi[13]ELb[01]E+fE", "LDGSTS.E.BYPASS.128"),
        (r"BackwardINS\w*FuseILi3ELi[13]ELb[01]E+fE", "LDGSTS.E.BYPASS.128"),
        (r"Radial|MobiusAdd|4Dist", "LDGSTS.E.BYPASS.128"),
        (r"pairs_kernelIf", "LDG.E.128"),
        (r"pull_kernelIf", "LDG.E.128"),
    ],
    ids=["fuse-forward", "fuse-backward", "points", "cdist-pairs", "cdist-pull"],
)
def test_the_usual_kernels_load_128_bits_with_no_spills_or_atomics(kernel, wide_load):
    stacks = {name: size for name, size in stack_bytes().items() if re.search(kernel, name)}
    assert set(stacks.values()) == {0}
    code = dump("-sass", "-arch", "sm_90", "-fun", next(iter(stacks)))
    assert wide_load in code
    assert not re.search(r"\s(ATOM[GS]?|REDG?)\.", code)
