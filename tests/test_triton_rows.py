"""What is particular to the Triton row kernels: compensated sums, and their counts as compiled."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from judge import assert_parity
from torch.testing import assert_close

from fmgnn_fast import use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import TABLE, StepRates
from fmgnn_fast.ops._riemannian_step import KernelManifold, StepTensors, riemannian_step

pytest.importorskip("triton", reason="Triton has no wheel for this platform")
sys.path.append(str(Path(__file__).parents[1] / "bench"))

import machine_code
import row_counts
import triton_ahead_of_time
from harness.points import KINDS

from fmgnn_fast.kernels import compensated

pytestmark = pytest.mark.only("triton")
also_compiled, compiled, slow = (
    pytest.mark.compiled(slow=True),
    pytest.mark.compiled,
    pytest.mark.slow,
)
F32, BF16 = torch.float32, torch.bfloat16


def with_vectors(case, change):
    return case.replace(**{name: change(case.arguments[name]) for name in TABLE[case.op].vectors})


def assert_each_row_holds(case, cell, bar=3e-7):
    """By default, to a few roundings of the row's largest entry."""
    case = case.rounded(F32)
    found, expected = parity.evaluate(case.on(cell.device)), parity.expect(case)
    for name in ("value", *TABLE[case.op].vectors):
        right = expected[name].view(len(case.first), -1)
        errors = (found[name].cpu().view(right.shape) - right).abs().amax(1) / right.abs().amax(1)
        assert errors.max() < bar, name


@also_compiled
@pytest.mark.parametrize("op", ["mobius_add", "dist"])
@pytest.mark.parametrize("power", [-100, 100])
def test_rows_whose_squares_leave_float32(cell, op, power):
    """Scaling the points, and the ball with them, scales the result and changes no bit of it."""
    case = parity.build(op).rounded(F32).on(cell.device)
    scaled = with_vectors(case, lambda x: x * 2.0**power).replace(k=-(4.0**-power))
    assert torch.equal(scaled.call(), case.call() * 2.0**power)


@pytest.mark.op("dist")
@pytest.mark.parametrize("width", [13, 1100])
def test_the_last_digits_before_the_boundary(cell, width):
    """With equal entries, every product is as large as any can be, and their sum is the largest."""
    case = parity.build("dist", rows=8, width=width)
    case.first[::2] = 1
    norms = 1 - torch.logspace(-1, -6, 8, dtype=torch.float64)[:, None]
    assert_each_row_holds(with_vectors(case, lambda x: norms * F.normalize(x)), cell)


@also_compiled
@pytest.mark.op("logmap0")
def test_a_gradient_whose_terms_cancel(cell):
    """Far out on the sphere, a radial gradient is 1e-5 of either of its terms."""
    case = with_vectors(parity.build("logmap0", k=1.0), lambda x: 1e5 * F.normalize(x))
    assert_each_row_holds(parity.Case("logmap0", case.arguments, case.first / 2**17), cell)


@also_compiled
@pytest.mark.op("transp")
def test_transport_by_a_short_step_keeps_its_digits_at_the_boundary(cell):
    """It is a rotation, scaled by the ratio of the conformal factors."""
    x, step, v = (F.normalize(torch.randn(9, 13, dtype=torch.float64)) for _ in range(3))
    x, y = ((1 - 1e-6) * x).float(), ((1 - 1e-6) * x + 3e-7 * step).float()
    case = parity.build("transp").replace(x=x, y=y, z=v.float()).on(cell.device)
    ratio = (1 - y.double().square().sum(1)) / (1 - x.double().square().sum(1))
    assert_close(case.call().cpu().double().norm(dim=1), ratio, rtol=1e-6, atol=0)


# The curvature, x and y along one direction, and how far y then steps aside.
DELICATE = {
    "transp": (1.0, 0.5, -2, 2e-5),
    "expmap": (-1.0, 1 - 1e-6, -1.4e-5, 0),
    "dist": (1.0, 0.5, -2, 2e-5),
    "logmap": (1.0, 0.5, -2, 2e-5),
    "mobius_add": (1.0, 0.5, 2, 2e-5),
    "lorentz_space_dist": (-1.0, 3e5, 2e5, 0),
    "lorentz_space_translate": (-1.0, 3e5, -3e5, 1),
}


@also_compiled
@pytest.mark.parametrize("op", DELICATE)
def test_a_delicate_row_has_the_results_of_float64(cell, op):
    k, x, y, aside = DELICATE[op]
    case = parity.build(op, rows=5, k=k)
    along, across = F.normalize(case.first[:2])
    case.first[3], case.arguments["y"][3] = x * along, y * along + aside * across
    case = case.rounded(F32).on(cell.device)
    found, in_float64 = parity.evaluate(case), parity.evaluate(case.rounded(torch.float64))
    for name in ("value", "x", "y"):
        right = in_float64[name][3]
        assert (found[name][3] - right).abs().max() < 1e-4 * right.abs().max(), name


@also_compiled
@pytest.mark.parametrize("op", ["lorentz_logmap", "dist"])
def test_a_card_with_fast_float64_sums_in_it(cell, op, monkeypatch):
    monkeypatch.setattr(compensated, "suits", lambda device: False)
    assert_each_row_holds(parity.build(op, rows=40), cell)


@pytest.mark.parametrize(
    ("capability", "suits"),
    [((8, 0), False), ((8, 9), True), ((9, 0), False), ((10, 0), False), ((12, 0), True)],
)
def test_the_cards_that_compensate(capability, suits):
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        assert compensated.suits.__wrapped__(torch.device("cuda")) == suits


@also_compiled
@pytest.mark.parametrize("op", ["lorentz_space_residual", "fuse_tangent"])
def test_a_fixed_curvature_changes_no_other_gradient(cell, op):
    case = parity.build(op).rounded(F32)
    fixed = {name: x.tolist() for name, x in case.floats.items() if name in ("k", "weight")}
    assert_parity(case.replace(**fixed), cell)


@also_compiled
@pytest.mark.op("riemannian_step")
@pytest.mark.parametrize(
    ("manifold", "dtype", "first", "compensates"),
    [
        (KernelManifold("stereographic", -1.0), BF16, 8, True),
        (KernelManifold("lorentz", 1.0), F32, 3, False),
    ],
)
def test_a_step_on_some_columns(cell, manifold, dtype, first, compensates, monkeypatch):
    """They are aligned or not, and the state is in float32 whatever the points are."""
    monkeypatch.setattr(compensated, "suits", lambda device: compensates)
    columns, rows = slice(first, first + 8), 40
    x, gradient, momentum = (0.1 * torch.randn(rows, 24) for _ in range(3))
    if manifold.name == "lorentz":
        x[:, first] = (1 + x[:, columns][:, 1:].square().sum(1)).sqrt()
    results = []
    for backend, device in ("triton", cell.device), ("reference", "cpu"):
        whole = x.to(device, dtype, copy=True), momentum.to(device, copy=True)
        state = whole[1][:, columns], torch.ones(rows, 1, device=device)
        tensors = StepTensors(whole[0][:, columns], gradient[:, columns].to(device), None, *state)
        with use_backend(backend):
            riemannian_step(manifold, tensors, StepRates(0.01, 0.9, 0.1, 0.5, 0.9, 1, 1e-8), False)
        results.append([tensor.cpu() for tensor in (*whole, state[1])])
    assert not torch.equal(results[0][0], x.to(dtype))
    assert_close(*results)


@compiled
@slow
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("expmap0", F32),
        ("dist", BF16),
        ("transp", BF16),
        ("lorentz_space_dist", F32),
        ("step_stereographic", F32),
    ],
    ids=str,
)
def test_float64_leaves_an_rtx_4090_bound_by_its_memory(op, dtype):
    """On real points too, none of whose tiles may be delicate."""
    card = row_counts.CARDS["4090"]
    spread, *real = (row_counts.counts(op, card, 64, dtype, kind) for kind in KINDS)
    for count in spread:
        assert 0.1 < count.over_memory_floor(card) <= 1.2
        assert count.resources.spilled_bytes == 0
    assert all(counts == spread for counts in real)


@compiled
@slow
@pytest.mark.parametrize("architecture", [89, 120])
@pytest.mark.parametrize("op", ["fuse_tangent", "lorentz_transp", "riemannian_step"])
def test_the_longest_row_kernels_do_not_spill_on_consumer_cards(architecture, op):
    target = f"sm_{architecture}"
    for kernel in triton_ahead_of_time.compiled(target, op):
        assert machine_code.resources(triton_ahead_of_time.cubin_file(kernel)).spilled_bytes == 0


@compiled
@slow
def test_fusions_backward_has_eight_warps_that_prefetch():
    with mock.patch("fmgnn_fast.kernels.row_kernel.launch") as launch, row_counts.ptx.executed():
        case = parity.build("fuse_tangent", rows=1000, width=64).rounded(F32)
        with use_backend("triton"), mock.patch("fmgnn_fast.kernels.row_kernel.program_sums"):
            parity.evaluate(case)
    assert launch.call_args.args[1] == 8  # programs of one warp, on one multiprocessor
    backward = triton_ahead_of_time.compiled("sm_90", "fuse_tangent")[1]
    assert triton_ahead_of_time.uses(backward, r"prefetch\.global\.L2")
