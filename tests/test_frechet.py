"""The Fréchet mean: what defines it, hard sets of points, and every way to share out the work."""

import pytest
import torch
from judge import assert_parity, each_dtype, heavy
from torch.nn.functional import normalize
from torch.testing import assert_close

from fmgnn_fast import ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import Case, build
from fmgnn_fast.ops._frechet import frechet_mean_over

pytestmark = pytest.mark.op("frechet_mean")
compiled = pytest.mark.compiled(slow=True)
F32, F64 = torch.float32, torch.float64
K = torch.tensor(-1.0, dtype=F64)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=F64)


def by_the_rim(*shape):
    return 0.996 * normalize(randn(*shape), dim=-1)


def around(centers, steps):
    return ops.mobius_add(centers, ops.expmap0(steps, -1.0), -1.0)


HARD_SETS = {
    "spread by the rim": lambda: by_the_rim(9, 4, 13),
    "two far points": lambda: by_the_rim(9, 2, 13),
    "a cluster by the rim": lambda: around(0.99 * by_the_rim(9, 1, 13), 0.1 * randn(9, 11, 13)),
    "an outlier": lambda: torch.cat([0.01 * randn(9, 10, 13), by_the_rim(9, 1, 13)], 1),
    "along a line": lambda: around(
        0.1 * randn(9, 1, 13), randn(9, 11, 13) * 0.1 ** torch.arange(13)
    ),
    "tiny": lambda: 1e-12 * randn(9, 11, 13),
}


def hard_case(name):
    x = HARD_SETS[name]()
    weights = randn(*x.shape[:-1]).square()
    return Case("frechet_mean", {"x": x, "weights": weights, "k": K})


def large_case(sets, points, width=13):
    """Its points lie to one side of the origin, as they do after a ReLU."""
    x = around(0.1 * by_the_rim(sets, 1, width), randn(sets, points, width).abs() / width**0.5)
    return Case("frechet_mean", {"x": x, "weights": randn(sets, points).square(), "k": K})


@pytest.mark.parametrize("name", HARD_SETS)
def test_hard_sets(cell, name):
    assert_parity(hard_case(name).rounded(F32), cell)


@pytest.mark.parametrize("name", [name for name in HARD_SETS if name != "tiny"])
def test_the_variance_is_least_at_the_mean(cell, name):
    x, weights, _ = hard_case(name).arguments.values()
    mean = ops.frechet_mean(x.to(cell.device), weights.to(cell.device), -1.0).cpu().requires_grad_()
    with use_backend("reference"):
        variance = (weights * ops.dist(mean[:, None], x, -1.0).square()).sum(1) / weights.sum(1)
    (slope,) = torch.autograd.grad(variance.sum(), mean)
    assert (slope.norm(dim=1) * (1 - mean.square().sum(1))).max() < 1e-10


@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-9])
def test_two_points_divide_their_geodesic_by_their_weights(cell, gap):
    x = (1 - gap) * normalize(randn(5, 2, 3), dim=-1)
    share = torch.tensor([1e-4, 0.1, 0.5, 0.8, 1.0], dtype=F64)
    weights = torch.stack([1 - share, share], 1)
    mean = ops.frechet_mean(x.to(cell.device), weights.to(cell.device), -1.0).cpu()
    with use_backend("reference"):
        found, whole = ops.dist(mean[:, None], x, -1.0), ops.dist(x[:, :1], x[:, 1:], -1.0)
    assert_close(found, whole * (1 - weights), rtol=0, atol=1e-13 / gap)


@pytest.mark.parametrize(
    "shape",
    [(1, 70, 13), (21, 70, 13), heavy((1, 5101, 13)), heavy((2, 20_003, 13)), heavy((3, 9, 2100))],
    ids=str,
)
@pytest.mark.parametrize("weighted", [False, heavy(True)])
def test_large_sets(cell, shape, weighted):
    case = large_case(*shape)
    assert_parity((case if weighted else case.replace(weights=None)).rounded(F32), cell)


@compiled
@pytest.mark.only("triton")
@pytest.mark.parametrize("passes", [2, 12], ids=["the last launch goes on", "some launches idle"])
def test_a_set_that_programs_share(cell, monkeypatch, passes):
    for name, value in {"SHARED_PASSES": passes, "LEAST_SHARED": 0, "LEAST_PART": 400}.items():
        monkeypatch.setattr(f"fmgnn_fast.kernels.frechet._{name}", value)
    monkeypatch.setattr("fmgnn_fast.kernels.launch.GROW_TILES", False)
    assert_parity(large_case(1, 70).replace(weights=None).rounded(F32), cell)


@pytest.mark.only("cpu")
def test_one_large_set_has_the_same_bits_on_any_threads(cell):
    case, before = large_case(1, 30_001).rounded(F32), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or parity.evaluate(case) for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=0, atol=0)


def test_flat_space_gives_the_arithmetic_mean(cell):
    x, weights = 100 * randn(3, 7, 5).to(cell.device), randn(7).square().to(cell.device)
    assert_close(ops.frechet_mean(x, weights, 0.0), weights @ x / weights.sum())


@each_dtype(F32, heavy(torch.bfloat16))
def test_equal_points_are_their_own_mean(cell, dtype):
    x = (0.99 * by_the_rim(3, 1, 5)).to(cell.device, dtype)
    assert_close(ops.frechet_mean(x.expand(3, 6, 5), None, -1.0), x[:, 0], rtol=2e-7, atol=0)


@pytest.mark.parametrize("points", [0, 3])
def test_no_points_or_no_weight_give_the_origin(cell, points):
    arguments = {"x": by_the_rim(2, points, 5), "weights": torch.zeros(2, points), "k": K}
    found = parity.evaluate(Case("frechet_mean", arguments).rounded(F32).on(cell.device))
    assert [name for name, tensor in found.items() if tensor.any()] == []


@pytest.mark.parametrize("norm", [1.0, 3.0, heavy(1e8)])
def test_points_on_and_outside_the_boundary_give_finite_results(cell, norm):
    x = norm * normalize(randn(4, 3, 5), dim=-1)
    x[0], x[1, 0] = norm * torch.eye(5)[0], 0
    case = Case("frechet_mean", {"x": x, "weights": torch.ones(4, 3), "k": K})
    assert all(
        t.isfinite().all() for t in parity.evaluate(case.rounded(F32).on(cell.device)).values()
    )


def test_a_nan_reaches_its_own_set_alone(cell):
    case = build("frechet_mean").rounded(F32).on(cell.device)
    clean = case.call()
    case.first[5, 3, 2] = torch.nan
    clean[5] = torch.nan
    assert_close(case.call(), clean, equal_nan=True)


@pytest.mark.only("cpu", "triton")
def test_a_kernel_gives_nan_for_what_the_host_cannot_check(cell):
    x, weights, k = build("frechet_mean", rows=2).on(cell.device).arguments.values()
    run = torch.ops.fmgnn_fast.frechet_mean
    assert run(cell.backend, x, weights, -k[None], None).isnan().all()
    weights[1, 0] = -0.1
    assert run(cell.backend, x, weights, k[None], None).isnan().all(1).tolist() == [False, True]


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("weights", "k", "message"),
    [
        (None, 1.0, "k must be at most 0"),
        (None, torch.tensor(0.5, requires_grad=True), "k must be at most 0"),
        (torch.tensor([1.0, -1.0, 1.0]), -1.0, "weights must not be negative"),
        (torch.ones(4), -1.0, "one for each point"),
        (torch.ones(5, 3), -1.0, "leading dimensions that broadcast"),
    ],
)
def test_wrong_arguments(cell, weights, k, message):
    with pytest.raises(ValueError, match=message):
        ops.frechet_mean(torch.zeros(2, 3, 4), weights, k)


@pytest.mark.only("cpu")
def test_leading_dimensions_broadcast_and_any_axes_may_be_reduced(cell):
    x, weights = 0.2 * randn(2, 6, 5), randn(3, 1, 6).square()
    means = ops.frechet_mean(x, weights, -1.0)
    assert_close(means[2, 1], ops.frechet_mean(x[1], weights[2, 0], -1.0))
    images = x.unflatten(1, (2, 3)).permute(1, 3, 0, 2)
    found = frechet_mean_over(images, weights[0].view(2, 1, 1, 3), -1.0, [-1, 0], 1)
    assert_close(found, means[0].T[None, :, :, None])
