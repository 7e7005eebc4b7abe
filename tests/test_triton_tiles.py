"""The Triton kernels across the seams of their GPU tiles, which the interpreter would widen."""

import math

import pytest
import torch
from judge import assert_parity
from torch.nn.functional import normalize

from fmgnn_fast import Graph, backends, ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import Case, build

pytestmark = pytest.mark.only("triton")
F32 = torch.float32


@pytest.fixture(autouse=True)
def gpu_tiles(cell, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.kernels.launch.GROW_TILES", False)


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.slow] * (op != "cdist")) for op in backends.OPS]
)
def test_several_tiles_in_every_direction(cell, op):
    k = (-1.0, 1.0) if op == "coreset_readout" else "default"
    case = build(op, rows=135, width=72, columns=68, k=k)
    assert_parity(case.rounded(F32), cell)


def test_a_program_sums_the_parameters_gradients_over_its_tiles(cell, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.kernels.row_kernel._CACHE_BYTES", 0)
    assert_parity(build("fuse_tangent", rows=170, k=(-1.0, 1.0)).rounded(F32), cell)


@pytest.mark.parametrize("op", ["mobius_add", "rotate_and_translate"])
def test_a_curvature_for_each_row_of_several_tiles(cell, monkeypatch, op):
    monkeypatch.setattr("fmgnn_fast.kernels.row_kernel._CACHE_BYTES", 0)
    assert_parity(build(op, rows=135, width=5, k=(-1.0, 0.0, 0.6)).rounded(F32), cell)


@pytest.mark.parametrize("k", [-1.0, 1.0, None])
def test_close_pairs_among_others_in_batches(cell, k):
    case = build("cdist", rows=2 * 70, width=12, columns=2 * 35, k=k).rounded(F32)
    x, y = case.first.view(2, 70, 12), case.arguments["y"].view(2, 35, 12)
    x[0, 3], x[0, 69], x[1, 20] = y[0, 34], y[0, 1] * (1 - 1e-6), y[1, 17] * (1 - 1e-3)
    case = case.replace(x=x, y=y)
    assert_parity(case, cell)
    found = case.on(cell.device).call().cpu().double()
    torch.testing.assert_close(found, parity.expect(case)["value"], rtol=1e-5, atol=0)


@pytest.mark.parametrize(("rows", "columns"), [(40, 122), (3, 150), (40, 150)], ids=str)
def test_few_rows_against_many_columns(cell, rows, columns):
    """One panel; x and y changing places; several panels. Each with an equal pair."""
    case = build("cdist", rows=rows, width=16, columns=columns).rounded(F32)
    case.first[2] = case.arguments["y"][-3]
    assert_parity(case, cell)
    assert case.on(cell.device).call()[2, -3] == 0


def test_rows_of_very_different_sizes_each_keep_their_digits(cell):
    """Float16 has a narrow range, so every row of x, of y and of the gradient has its own scale."""
    case = build("cdist", rows=20, width=16, columns=20, k=None)
    sizes = torch.logspace(-12, 12, 20, dtype=torch.float64)[:, None]
    case = case.replace(x=case.first * sizes, y=case.arguments["y"] * sizes).rounded(F32)
    case.first[5] = 0
    case = Case(case.op, case.arguments, torch.eye(20) * sizes.flip(0))
    found, expected = parity.evaluate(case.on(cell.device)), parity.expect(case)
    torch.testing.assert_close(found["value"].cpu().double(), expected["value"], rtol=1e-5, atol=0)
    for name in "xy":
        errors = (found[name].cpu() - expected[name]).norm(dim=1) / expected[name].norm(dim=1)
        assert errors.max() < 1e-5


@pytest.mark.parametrize("k", [-1.0, 1.0])
def test_short_and_long_arcs_each_keep_their_digits(cell, k):
    """From the origin, across the end of the ball's series and the sphere's equator."""
    lengths = torch.logspace(-4, math.log10(0.999 if k < 0 else 7), 64)[:, None]
    x = lengths * torch.ones(16) / 4
    case = Case("cdist", {"x": x, "y": torch.zeros(1, 16), "k": k})
    found = case.on(cell.device).call().cpu().double()
    torch.testing.assert_close(found, parity.expect(case)["value"], rtol=3e-6, atol=0)


def clusters(count, spread, width=16):
    """Around three centres of norm 0.6."""
    centres = 0.6 * normalize(torch.randn(3, width, generator=torch.Generator().manual_seed(1)))
    return centres[torch.arange(count) % 3] + spread * 0.6 * normalize(torch.randn(count, width))


@pytest.mark.compiled(slow=True)
@pytest.mark.parametrize("op", ["cdist", "lorentz_space_cdist"])
@pytest.mark.parametrize("spread", [3e-2, 1e-2, 1e-4])
def test_clusters_on_both_sides_of_what_the_product_resolves(cell, op, spread):
    """The tightest mark a third of their pairs, in two spans of columns."""
    case = build(op, rows=12, width=13, columns=135, k=-1.0).rounded(F32)
    case = case.replace(x=clusters(12, spread, 13), y=clusters(135, spread, 13))
    assert_parity(case, cell)
    found = case.on(cell.device).call().cpu().double()
    torch.testing.assert_close(found, parity.expect(case)["value"], rtol=1e-5, atol=0)


@pytest.mark.compiled(slow=True)
@pytest.mark.op("lorentz_space_cdist")
def test_points_of_very_different_norms_along_one_ray(cell):
    """Their distances are short beside the product of their norms."""
    x = torch.logspace(0, 5, 35)[:, None] * normalize(torch.randn(1, 13))
    case = build("lorentz_space_cdist", k=-1.0).rounded(F32).replace(x=x[:-1] * 1.1, y=x)
    found = case.on(cell.device).call().cpu().double()
    torch.testing.assert_close(found, parity.expect(case)["value"], rtol=1e-5, atol=0)


@pytest.mark.compiled(slow=True)
@pytest.mark.parametrize("k", [-1.0, pytest.param(2.5, marks=pytest.mark.slow)])
def test_ranks_settle_near_ties_as_float64_does(cell, k):
    x, y = clusters(20, 1e-3, 13), clusters(150, 1e-3, 13)
    y[100:] = y[:50]  # a point that ties is not closer
    pairs = torch.stack([torch.arange(70) % 20, 2 * torch.arange(70)])
    exclude = torch.stack([torch.arange(60) % 20, torch.arange(60)])
    found = ops.ranks(
        *(t.to(cell.device) for t in (x, y, pairs)), k, exclude=exclude.to(cell.device)
    )
    with use_backend("reference"):
        right = ops.ranks(x.double(), y.double(), pairs, k, exclude=exclude)
    assert found.tolist() == right.tolist()


@pytest.mark.compiled(slow=True)
def test_the_nearest_across_spans_and_panels(cell):
    x, y = clusters(5, 0.1, 13), clusters(300, 0.1, 13)
    found = ops.knn(x.to(cell.device), y.to(cell.device), 3, -1.0).indices
    assert torch.equal(found.cpu(), on_reference(x, y).topk(3, largest=False).indices)


@pytest.mark.slow
@pytest.mark.compiled(slow=True)
@pytest.mark.op("lorentz_space_contrastive_loss")
def test_the_contrastive_loss_across_shares_panels_and_strips(cell, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.kernels.contrastive._STRIP", 48)
    case = build("lorentz_space_contrastive_loss", rows=135, width=13).rounded(F32)
    case.first[::9] = 1.0001 * case.arguments["y"].roll(1, 0)[::9]  # marked, and off the diagonal
    assert_parity(case, cell)


@pytest.mark.op("lorentz_space_contrastive_loss")
def test_the_contrastive_loss_in_float64_across_strips(cell, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.kernels.contrastive._STRIP", 16)
    monkeypatch.setattr("fmgnn_fast.kernels.launch.GROW_TILES", cell.device.type == "cpu")
    assert_parity(build("lorentz_space_contrastive_loss", rows=20, width=4), cell)


@pytest.mark.op("lorentz_space_contrastive_loss")
def test_a_huge_scale_leaves_the_contrastive_gradients_finite(cell):
    case = build("lorentz_space_contrastive_loss", rows=8, width=4).rounded(F32)
    found = parity.evaluate(case.replace(scale=1e9).on(cell.device))
    assert all(tensor.isfinite().all() for tensor in found.values())


@pytest.mark.parametrize(("op", "k"), [("cdist", 9e-31), ("lorentz_space_cdist", -9e-31)])
def test_far_points_feel_a_tiny_curvature(cell, op, k):
    x, y = torch.tensor([[1e15, 0.0]]), torch.tensor([[0.0, 1.0]])
    case = build(op).replace(x=x, y=y, k=k)
    found = case.on(cell.device).call().cpu().double()
    torch.testing.assert_close(found, parity.expect(case)["value"], rtol=1e-5, atol=0)


def on_reference(x, y):
    with use_backend("reference"):
        return ops.cdist(x.double(), y.double(), -1.0)


@pytest.mark.parametrize("reduction", ["store", "log-sum-exp", "count"])
def test_a_bias_for_each_column(cell, reduction):
    """`knn` has its own test of it."""
    from fmgnn_fast.kernels import all_pairs, log_sum_exp, ranks
    from fmgnn_fast.kernels.formulas.stereographic_pairs import GEODESIC
    from fmgnn_fast.kernels.pair_plan import PairTile

    x, y, bias = clusters(20, 0.2), clusters(20, 0.2), torch.linspace(0, 1, 20)
    x[3] = y[7] * 0.9999
    right = on_reference(x, y) + bias
    x, y, bias = x.to(cell.device)[None], y.to(cell.device)[None], bias.to(cell.device)
    k = x.new_tensor([-1.0], dtype=torch.float64)

    def reduce(how, *buffers):
        tile, panels = PairTile.plan(GEODESIC, how, x, y), all_pairs.Panels.plan(x, 20)
        all_pairs.reduce(tile, panels, x, y, k, buffers, bias=bias)

    if reduction == "store":
        found = all_pairs.forward(GEODESIC, x, y, k, bias)[0]
    elif reduction == "log-sum-exp":
        sums = x.new_zeros(2, 20, 2)
        reduce(log_sum_exp.LOG_SUM_EXP, -k, *sums)
        found, logits = sums[..., 0] + sums[..., 1].log(), (-right).fill_diagonal_(-math.inf)
        right = torch.stack([logits.logsumexp(1), logits.logsumexp(0)])
    else:
        found, no_target = x.new_zeros(20, dtype=torch.int32), torch.full((20,), -1).to(x.device)
        reduce(ranks.COUNT_CLOSER, k.new_full((20,), 1.7), no_target, found)
        found, right = found / 2, (right < 1.7).sum(1).double()  # the kernel counts in halves
        assert 0 < right.min() <= right.max() < 20
    torch.testing.assert_close(found.cpu().double(), right, rtol=1e-5, atol=1e-6)


def test_the_tile_serves_another_pair_function(cell):
    from pair_functions import COSH_MINUS_ONE

    from fmgnn_fast.kernels import all_pairs

    case = build("cdist", rows=20, width=16, columns=20).rounded(F32)
    case.first[3] = case.arguments["y"][7] * 0.999
    x, y, k = (case.arguments[name].to(cell.device)[None] for name in "xyk")
    incoming = torch.linspace(-1, 1, 400, device=cell.device).view(1, 20, 20)
    found = all_pairs.forward(COSH_MINUS_ONE, x, y, k)
    gradients = all_pairs.backward(COSH_MINUS_ONE, incoming, [True] * 3, x, y, k)

    x, y, k = leaves = [tensor.double().requires_grad_() for tensor in (x, y, k)]
    x_denom, y_denom = (1 + k * point.square().sum(-1, keepdim=True) for point in (x, y))
    expected = -2 * k * (x[:, :, None] - y[:, None]).square().sum(-1) / (x_denom * y_denom.mT)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)
    for one, right in zip(gradients, torch.autograd.grad(expected, leaves, incoming), strict=True):
        assert (one - right).abs().max() < 1e-5 * right.abs().max()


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


@pytest.mark.parametrize("op", [op for op in backends.OPS if op in parity.CURVED_OPS])
@pytest.mark.parametrize("k", [math.inf, math.nan])
def test_a_curvature_that_is_not_finite_gives_nan(cell, monkeypatch, op, k):
    monkeypatch.setattr("fmgnn_fast._checks.is_readable", lambda tensor: False)
    case = build(op, rows=3).rounded(F32)
    case = case.replace(k=torch.full_like(case.arguments["k"], k))
    assert case.on(cell.device).call().isnan().all()
