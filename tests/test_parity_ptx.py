"""Parity of the Triton kernels as compiled, on the PTX executor.

Each dtype, width and number of manifolds costs a compilation, and rows cost next to nothing. So the
cases share a few widths, and all have several tiles and a ragged last one. Float32 mostly runs at
width 13, as in test_edges.py, and bfloat16 at 64, where loads are vectors.
"""

import sys

import ptx
import pytest
import torch
import train_compiled
from judge import assert_parity, tolerance

import fmgnn_fast
from fmgnn_fast import Graph
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import Case, build
from fmgnn_fast.op_table import TABLE

pytestmark = [pytest.mark.compiled, pytest.mark.only("triton-ptx")]
slow = pytest.mark.slow

F32, BF16 = torch.float32, torch.bfloat16
ROWS = 150
OPS = [name for name, op in TABLE.items() if "triton" in op.backends]
QUICK = {("mobius_add", F32), ("aggregate", BF16), ("cdist", F32)}


def case_of(op, dtype, **options):
    shape = {"width": 13, "columns": 35} if dtype == F32 else {"width": 64, "columns": 100}
    if op == "coreset_readout" and dtype == F32:
        shape["columns"] = 11  # as in test_edges.py, since here they too cost a compilation
    if op == "distortion":
        shape["rows"] = 70  # its work grows with their square
    case = build(op, **{"rows": ROWS} | shape | options)
    if op == "coreset_readout":
        case.first[:, 0] /= 4  # long vectors on the flat manifold have a test of their own
    return case.rounded(dtype)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        pytest.param(op, dtype, marks=() if (op, dtype) in QUICK else slow)
        for op in OPS
        for dtype in (F32, BF16)
    ],
    ids=str,
)
def test_every_op(cell, op, dtype):
    assert_parity(case_of(op, dtype), cell)


@pytest.mark.parametrize(
    "op", ["mobius_add", *(pytest.param(op, marks=slow) for op in ("cdist", "pair_sqdist"))]
)
def test_a_repeated_launch_skips_the_jit_unless_an_alignment_changes(cell, op, monkeypatch):
    import triton

    assert_parity(case_of(op, F32), cell)
    searches, run = [], triton.JITFunction.run
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *a, **named: searches.append(a) or run(*a, **named)
    )
    case = case_of(op, F32, seed=1)
    assert_parity(case, cell)
    assert not searches
    unaligned = torch.tensor([0.0, -1.0], dtype=torch.float64, requires_grad=True)[1]
    torch.testing.assert_close(case.replace(k=unaligned).call(), case.call())
    assert searches


@slow
@pytest.mark.parametrize("op", [op for op in parity.CURVED_OPS if op not in parity.MANIFOLD_OPS])
@pytest.mark.parametrize("k", [0.0, 0.6])
def test_flat_and_spherical(cell, op, k):
    assert_parity(case_of(op, F32, k=k), cell)


@slow
@pytest.mark.parametrize(
    "op",
    # Between them they take every branch on k, and a scalar.
    ["expmap0", "dist", "logmap", "mobius_scalar_mul", "lorentz_dist", "rotate_and_translate"],
)
def test_a_curvature_for_each_row(cell, op):
    case = case_of(op, F32, k=(-1.0, 0.0, 0.6, -0.2))
    if op == "mobius_scalar_mul":
        case = case.replace(r=torch.linspace(-1, 1.5, ROWS)[:, None])
    assert_parity(case, cell)


@slow
@pytest.mark.op("coreset_readout")
def test_long_flat_vectors_in_the_readout(cell):
    """Their terms of the gradient in k cancel in float32. docs/numerics.md gives the limit."""
    case = build("coreset_readout", rows=ROWS, width=64, columns=100).rounded(BF16)
    found = parity.evaluate(case)
    for name, error in parity.errors(found, parity.expect(case)).items():
        assert error <= (7e-4 if name == "k" else tolerance(name, found[name].dtype, BF16)), name


@slow
@pytest.mark.parametrize("layer", ["first", "later"])
def test_fusion_as_the_model_calls_it(cell, layer):
    """Its adjoint has tuples that flatten alike, which Triton 3.6 takes for one another."""
    case = case_of("fuse_tangent", F32, width=64)
    assert_parity(case.replace(v=case.first[:, :1]) if layer == "first" else case, cell)


@slow
@pytest.mark.parametrize(
    ("op", "rows"),
    [("dist", 4500), ("fuse_tangent", 4500), ("cdist", 700), ("coreset_readout", 400)],
)
def test_more_tiles_than_programs(cell, op, rows):
    assert_parity(case_of(op, F32, rows=rows), cell)


@slow
@pytest.mark.parametrize("op", ["mobius_add", "pair_sqdist", "aggregate", "cdist"])
def test_rows_wider_than_a_tile(cell, op):
    assert_parity(case_of(op, F32, rows=70, width=260, columns=20), cell)


@slow
@pytest.mark.parametrize("op", ["cdist", "coreset_readout"])
def test_close_pairs_at_the_usual_shape(cell, op):
    """A few pairs, in some tiles only, are too close for the tensor cores."""
    case = case_of(op, F32, width=64, columns=100)
    others = case.arguments["y" if op == "cdist" else "coreset"]
    closest = 1e-4
    if op == "coreset_readout":  # its lifted points are rounded to float32 before they are compared
        case, closest = case.replace(k=case.arguments["k"].tolist()), 3e-3
    for row, column, apart in ((0, 0, 0.0), (5, 99, closest), (ROWS - 1, 40, 1e-2)):
        case.first[row] = others[column] + apart * others[column].roll(1)
    assert_parity(case, cell)


@pytest.mark.op("cdist")
def test_cdist_of_points_with_themselves(cell):
    case = case_of("cdist", F32, rows=135)
    assert_parity(case.replace(y=case.first.clone()), cell)


@slow
@pytest.mark.op("cdist")
@pytest.mark.parametrize(("batches", "rows", "columns"), [(1, 1, 701), (1, 41, 1101), (3, 21, 35)])
def test_cdist_of_few_points_and_of_batches(cell, batches, rows, columns):
    case = case_of("cdist", F32, rows=batches * rows, columns=batches * columns)
    assert_parity(case.replace(**{n: case.arguments[n].view(batches, -1, 13) for n in "xy"}), cell)


@slow
@pytest.mark.parametrize("op", ["dist", "cdist"])
def test_on_an_a100(cell, op):
    with ptx.executed(architecture=80) as reports:
        assert_parity(case_of(op, F32, width=64, columns=100), cell)
    assert all(".target sm_80" in report.kernel.ptx for report in reports)


@pytest.mark.parametrize("op", ["aggregate", pytest.param("pair_sqdist", marks=slow)])
def test_a_hub(cell, op):
    """Its edges span several shares, which a launch of their own sums."""
    leaves = torch.arange(1100) % ROWS
    spokes = torch.stack([leaves, torch.full_like(leaves, 3)])
    edges, case = torch.cat([spokes, spokes.flip(0)], 1), case_of(op, BF16)
    if op == "aggregate":
        case = Case(op, {"x": case.first, "graph": Graph.from_edge_index(edges, ROWS)})
    assert_parity(case.replace(pairs=edges) if op == "pair_sqdist" else case, cell)


@slow
@pytest.mark.parametrize("op", ["expmap0", "fuse_tangent", "cdist", "coreset_readout"])
def test_the_last_rows_of_more_than_2_to_the_31_elements(monkeypatch, op):
    """Only the last programs of a grid run, so the memory of the other rows is never touched."""
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    case = case_of(op, BF16, rows=20, columns=8 if op == "cdist" else 100)
    name = next(iter(case.arguments))
    # The readout's programs take several tiles each. With a whole number of rounds, the last
    # program gets the last tile.
    readout_programs, round_of_rows = 2**14, 2**20
    rows = (2**31 // case.first[0].numel() // round_of_rows + 1) * round_of_rows
    monkeypatch.setattr("fmgnn_fast.kernels.readout.resident_programs", lambda *_: readout_programs)

    def at_the_end(block):
        whole = torch.empty(rows, *block.shape[1:], dtype=block.dtype)
        whole[-len(block) :] = block
        return whole

    with ptx.executed(last_programs=8), fmgnn_fast.use_backend("triton"):
        near = parity.evaluate(Case(op, case.arguments, case.first if op == "expmap0" else None))
        for module_name, module in list(sys.modules.items()):  # a program for every tile
            if module_name.startswith("fmgnn_fast.kernels") and hasattr(module, "multiprocessors"):
                monkeypatch.setattr(module, "multiprocessors", lambda device: rows)
        far = at_the_end(case.first).requires_grad_(op == "expmap0")
        value = case.replace(**{name: far}).call()
        torch.testing.assert_close(value[-20:], near["value"])
        if op == "expmap0":
            (gradient,) = torch.autograd.grad(value, far, far.detach())
            torch.testing.assert_close(gradient[-20:], near[name])


@slow
def test_the_default_model_trains_as_on_the_cpu():
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    data = generate(ROWS, 1000, features=32, classes=4, words=6)
    # So few labels would be cross-validated, which trains the same model once more for each fold.
    steps, reports = train_compiled.compare(
        lambda: fmgnn_fast.fit(data, epochs=4, folds=0, device="cpu")
    )
    assert len(steps) == 4
    assert all(step.agrees for step in steps), steps
    assert len({step.compiled_loss for step in steps}) == 4
    assert any("wgmma" in opcode for report in reports for opcode in report.warps_by("opcode"))
