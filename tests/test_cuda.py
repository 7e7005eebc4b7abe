"""What the parity suite does not see of `cuda`: its build, missing ops and the edges of tiles."""

import pytest
import torch
from judge import assert_parity, each_dtype

from fmgnn_fast import backend_for, backends
from fmgnn_fast.backends import cuda
from fmgnn_fast.diagnostics import parity

pytestmark = pytest.mark.only("cuda")
OPS_IN_TRITON = ("aggregate", "pair_sqdist", "coreset_readout", "logmap")


@pytest.mark.skipif(cuda._extension() is None, reason="the install did not build `cuda`")
@pytest.mark.cuda
def test_the_module_imports_and_says_why_it_cannot_run():
    reason = backends.unavailable_reason("cuda", torch.device("cuda"))
    assert reason is None if torch.cuda.is_available() else "GPU and a driver" in reason
    assert backends.unavailable_reason("cuda", torch.device("cpu")) == "it takes CUDA tensors only"


@pytest.mark.cuda
def test_an_install_without_nvcc_says_so(monkeypatch):
    monkeypatch.setattr(cuda, "_extension", lambda: None)
    assert "did not find nvcc" in backends.unavailable_reason("cuda", torch.device("cuda"))


@pytest.mark.parametrize("name", [*OPS_IN_TRITON, "dist", "cdist", "fuse"])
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
@pytest.mark.slow
def test_sums_over_many_blocks_are_right_and_repeat_their_bits(cell, op):
    rows = 100_000 if cell.device.type == "cuda" else 1000
    case = parity.build(op, rows=rows, width=16).rounded(torch.float64)
    assert_parity(case, cell)
    first, second = (parity.evaluate(case.on(cell.device)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
