"""The Triton kernels across the seams of their GPU tiles, which the interpreter would widen."""

import math

import pytest
import torch
from judge import assert_parity, every_op

from fmgnn_fast import Graph, backends
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import Case, build

pytestmark = pytest.mark.only("triton")
F32 = torch.float32


@pytest.fixture(autouse=True)
def gpu_tiles(cell, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.kernels.launch.GROW_TILES", False)


@every_op
def test_several_tiles_in_every_direction(cell, op):
    k = (-1.0, 1.0) if op == "coreset_readout" else "default"
    case = build(op, rows=135, width=72, columns=68, k=k)
    assert_parity(case.rounded(F32), cell)


def test_a_program_sums_the_parameters_gradients_over_its_tiles(cell, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.kernels.row_kernel._CACHE_BYTES", 0)
    assert_parity(build("fuse_tangent", rows=170, k=(-1.0, 1.0)).rounded(F32), cell)


@pytest.mark.parametrize("k", [-1.0, 1.0, None])
def test_close_pairs_among_others_in_batches(cell, k):
    case = build("cdist", rows=2 * 70, width=12, columns=2 * 35, k=k).rounded(F32)
    x, y = case.first.view(2, 70, 12), case.arguments["y"].view(2, 35, 12)
    x[0, 3], x[0, 69], x[1, 20] = y[0, 34], y[0, 1] * (1 - 1e-6), y[1, 17] * (1 - 1e-3)
    case = case.replace(x=x, y=y)
    assert_parity(case, cell)
    found = case.on(cell.device).call().cpu().double()
    torch.testing.assert_close(found, parity.expect(case)["value"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("op", ["aggregate", "pair_sqdist"])
def test_rows_that_begin_and_end_anywhere_in_a_share(cell, monkeypatch, op):
    monkeypatch.setattr("fmgnn_fast.kernels.segments.SHARE", 4)
    degrees = torch.tensor([4, 0, 8, 1, 3, 7, 0, 0, 2, 45, 5, 9, 0])
    targets = torch.repeat_interleave(degrees)
    pairs = torch.stack([torch.arange(len(targets)) % 5, targets])
    case = build(op, rows=len(degrees), width=32)
    if op == "aggregate":
        graph = Graph.from_edge_index(pairs, len(degrees), torch.linspace(-1, 1, len(targets)))
        case = Case(op, {"x": case.first, "graph": graph})
    else:
        case = case.replace(pairs=pairs)
    assert_parity(case.rounded(F32), cell)


# On a GPU the ops cannot read an index or a curvature to check it, so these call the kernels.


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_a_bad_index_spoils_only_its_pair(cell, bad):
    x = build("pair_sqdist", rows=5).first.to(cell.device, F32)
    pairs = torch.tensor([[0, 1, bad], [2, bad, bad]], device=cell.device)
    kernel = backends.kernel("triton", "pair_sqdist")
    value = kernel.forward(x, pairs, None)
    d_x = kernel.backward(torch.ones_like(value), [True, False, False], x, pairs, None)[0]
    assert value.isnan().tolist() == [False, True, True]
    assert d_x.isnan().any(1).tolist() == [False, True, False, False, False]
    torch.testing.assert_close(d_x[0], 2 * (x[0] - x[2]))


@pytest.mark.parametrize("op", [op for op in backends.OPS if op != "aggregate"])
@pytest.mark.parametrize("k", [math.inf, math.nan])
def test_a_curvature_that_is_not_finite_gives_nan(cell, monkeypatch, op, k):
    monkeypatch.setattr("fmgnn_fast._checks.is_readable", lambda tensor: False)
    case = build(op, rows=3).rounded(F32)
    case = case.replace(k=torch.full_like(case.arguments["k"], k))
    assert case.on(cell.device).call().isnan().all()
