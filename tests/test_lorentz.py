"""The hard cases of `fmgnn_fast.lorentz`, judged by the textbook's formulas at 200 digits."""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from judge import HALVES, assert_parity, each_dtype, heavy, kernels_only
from torch.testing import assert_close

from fmgnn_fast import Graph, lorentz, ops
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.measure import track_memory
from fmgnn_fast.diagnostics.parity import Case, build

F32, F64, K = torch.float32, torch.float64, -0.75
compiled = pytest.mark.compiled(slow=True)
mp = mpmath.mp.clone()
mp.dps = 200


class Textbook:
    """On points with their times. Only the digits keep these formulas from cancelling."""

    def __init__(self, k):
        self.radius = 1 / mp.sqrt(-k)

    def time(self, x):
        return mp.sqrt(self.radius**2 + mp.norm(x) ** 2)

    def cosh(self, x, y):
        return (self.time(x) * self.time(y) - mp.fdot(x, y)) / self.radius**2

    def expmap0(self, v):
        return v * mp.sinh(mp.norm(v) / self.radius) * self.radius / mp.norm(v)

    def logmap0(self, x):
        return x * self.dist(x, 0 * x) / mp.norm(x)

    def dist(self, x, y):
        return self.radius * mp.acosh(self.cosh(x, y))

    def translate(self, x, y):
        """The boost's matrix, applied to y."""
        along = mp.fdot(x, y) / mp.norm(x) ** 2 * (self.time(x) / self.radius - 1)
        return y + x * (along + self.time(y) / self.radius)

    def residual(self, x, y):
        square = (self.time(x) + self.time(y)) ** 2 - mp.norm(x + y) ** 2
        return (x + y) * self.radius / mp.sqrt(square)

    def exterior_angle(self, x, y):
        cosh = self.cosh(x, y)
        return mp.acos((self.time(y) - cosh * self.time(x)) / mp.norm(x) / mp.sqrt(cosh**2 - 1))

    def half_aperture(self, x):
        return mp.asin(min(1, 0.2 * self.radius / mp.norm(x)))


def textbook(name, *vectors):
    """The value, and the gradients of its sum in each vector and in k."""
    sizes = [len(v) for v in vectors]
    point = [mp.mpf(number) for number in [*torch.cat(vectors).tolist(), K]]

    def value(numbers):
        parts = [mp.matrix(numbers[i * sizes[0] :][: sizes[0]]) for i in range(len(sizes))]
        out = getattr(Textbook(numbers[-1]), name)(*parts)
        return list(out) if isinstance(out, mp.matrix) else [out]

    step, here = mp.mpf(10) ** -45, value(point)
    moved = ([p + step * (i == j) for j, p in enumerate(point)] for i in range(len(point)))
    slopes = [(sum(value(there)) - sum(here)) / step for there in moved]
    here, slopes = (torch.tensor([float(x) for x in xs], dtype=F64) for xs in (here, slopes))
    return here, *slopes.split([*sizes, 1])


def assert_textbook(cell, name, *rows, tolerance=1e-6):
    """Each row is held to its own size, as a far one would hide the errors of the others."""
    leaves = [x.to(cell.device).requires_grad_() for x in rows]
    k = torch.tensor(K, dtype=F64, device=cell.device, requires_grad=True)
    out = getattr(lorentz, name)(*leaves, k)
    *found, d_k = out, *torch.autograd.grad(out.sum(), [*leaves, k])
    *right, right_d_k = map(
        torch.stack, zip(*(textbook(name, *r) for r in zip(*rows, strict=True)), strict=True)
    )
    for mine, theirs in zip(found, right, strict=True):
        errors = (mine.cpu().view_as(theirs) - theirs).norm(dim=1)
        assert (errors <= tolerance * theirs.norm(dim=1)).all(), errors / theirs.norm(dim=1)
    assert abs(d_k.item() - right_d_k.sum()) <= tolerance * right_d_k.abs().sum()


def directions(count, width=3, seed=0):
    normal = torch.randn(count, width, dtype=F64, generator=torch.Generator().manual_seed(seed))
    return F.normalize(normal, dim=1)


def at(radii, seed=0, width=3):
    """Points in float64, at these distances from the origin in radii."""
    norms = torch.as_tensor(radii, dtype=F64).sinh() / math.sqrt(-K)
    return norms[:, None] * directions(len(radii), width, seed)


def case_of(name, x, y):
    return Case(f"lorentz_space_{name}", {"x": x, "y": y, "k": torch.tensor(K, dtype=F64)})


RADII = [1e-6, 0.01, 1, 6, 13, 20, 40]
OF_TWO = ["dist", "translate", "residual", "exterior_angle"]


@pytest.mark.parametrize("name", ["expmap0", "logmap0", "half_aperture", *OF_TWO])
@each_dtype(F32, heavy(F64))
def test_from_the_origin_to_40_radii(cell, name, dtype):
    x = torch.tensor(RADII)[:, None] * directions(len(RADII)) if name == "expmap0" else at(RADII)
    others = [at([1e-5, 12, 0.5, 30, 13, 2, 40], seed=1).to(dtype)] * (name in OF_TWO)
    assert_textbook(cell, name, x.to(dtype), *others, tolerance=1e-6 if dtype == F32 else 1e-11)


@pytest.mark.parametrize("name", ["dist", "exterior_angle"])
@pytest.mark.heavy
def test_float64_holds_to_170_radii(cell, name):
    x, y = at([170, 1]), at([170, 170], seed=1)
    right = torch.cat([textbook(name, *pair)[0] for pair in zip(x, y, strict=True)])
    found = parity.evaluate(case_of(name, x, y).on(cell.device))
    assert_close(found["value"].cpu(), right)
    assert all(tensor.isfinite().all() for tensor in found.values())


@compiled
@pytest.mark.parametrize("name", ["dist", "residual", "exterior_angle"])
def test_neighbors_where_the_ball_has_no_digits_left(cell, name):
    x = at([1e-3, 1, 1, 6, 6, 13, 13, 14])
    steps = at([1e-8, 1e-6, 0.1, 1e-3, 2, 0.1, 1, 3], seed=1)
    assert_textbook(cell, name, x.float(), (x + steps).float(), tolerance=1e-5)


@pytest.mark.parametrize("width", [1, heavy(20)])
@pytest.mark.parametrize("far", [20, kernels_only(80)])  # the reference goes through the ball
@each_dtype(F32, heavy(F64))
def test_distances_along_one_ray(cell, width, far, dtype):
    lengths = torch.tensor([-far, -1, 0, 0.5, 12, 13, 13.01, far - 1, far], dtype=F64)
    x = lorentz.expmap0((lengths[:, None] * torch.eye(width)[-1]).to(cell.device), -1.0).to(dtype)
    right = (lengths[:, None] - lengths).abs().to(x)
    for found in lorentz.dist(x[:, None], x, -1.0), lorentz.cdist(x, x, -1.0):
        assert_close(found, right, rtol=1e-6, atol=3e-7)


@pytest.mark.parametrize("name", ["dist", "cdist", "exterior_angle"])
@each_dtype(F32, *map(heavy, [F64, *HALVES]))
def test_equal_points_give_exact_zeros(cell, name, dtype):
    x = at([9] if name == "cdist" else [0, 1e-3, 1, 9], width=13).to(dtype)
    for what, tensor in parity.evaluate(case_of(name, x, x.clone()).on(cell.device)).items():
        assert not tensor.any(), what


every_lorentz_op = pytest.mark.parametrize(
    "op", [op for op in parity.COMPARED_OPS if op.startswith("lorentz_space")]
)


@compiled
@every_lorentz_op
@pytest.mark.slow
def test_rows_at_the_origin(cell, op):
    case = build(op).rounded(F32)
    case.first[..., 2:4, :] = 0
    case.arguments.get("y", case.arguments.get("key", case.first))[..., 3:5, :] = 0
    assert_parity(case, cell)


@every_lorentz_op
@pytest.mark.slow
def test_a_nan_reaches_just_the_results_that_depend_on_it(cell, op):
    case = build(op).rounded(F32)
    case.first[..., 2, 1] = math.nan
    is_nan = case.on(cell.device).call().isnan().cpu()
    is_nan = is_nan.movedim(case.first.dim() - 2, 0).reshape(19, -1)
    expected = (torch.arange(19) == 2)[:, None].repeat(1, is_nan.shape[1])
    expected[:, 1:] |= op.endswith("loss")  # each y is compared with that x
    first = op.endswith("normalize")  # which leaves a 0 in place of the time
    assert torch.equal(is_nan[:, first:], expected[:, first:])


@pytest.mark.heavy
def test_the_ball_holds_the_same_geometry(cell):
    x, y = (at([0, 0.1, 1, 4], seed).to(cell.device) for seed in (1, 2))
    u, v = lorentz.to_ball(x, K), lorentz.to_ball(y, K)
    assert_close(lorentz.from_ball(u, K), x)
    assert_close(ops.dist(u, v, K), lorentz.dist(x, y, K))
    assert_close(ops.mobius_add(u, v, K), lorentz.to_ball(lorentz.translate(x, y, K), K))


def test_with_time_gives_the_points_of_geoopt():
    manifold = pytest.importorskip("geoopt").Lorentz(torch.tensor(-1 / K, dtype=F64))
    x, y = at([0.1, 1, 4]), at([2, 2, 2], seed=1)
    found = manifold.dist(lorentz.with_time(x, K), lorentz.with_time(y, K))
    assert_close(found, lorentz.dist(x, y, K))


def clusters(count, width=13):
    """Around three far points, at steps on both sides of what a matmul in float32 resolves."""
    centers = at([1, 6, 14], width=width)[torch.arange(count) % 3]
    steps = torch.logspace(-4, 0, count)[:, None] * centers.norm(dim=1, keepdim=True)
    return [(centers + steps * directions(count, width, seed)).float() for seed in (1, 2)]


@compiled
@pytest.mark.op("lorentz_space_cdist")
def test_each_of_all_distances_keeps_its_digits(cell):
    case = case_of("cdist", *clusters(35))
    assert_parity(case, cell)
    ratios = case.on(cell.device).call().cpu() / parity.expect(case)["value"]
    assert (ratios - 1).abs().max() < parity.VALUE_TOLERANCE


@pytest.mark.heavy
def test_knn_ranks_far_neighbors(cell):
    x, y = (points.to(cell.device) for points in clusters(35))
    distances = lorentz.dist(x[:, None], y, K).fill_diagonal_(math.inf)
    found = lorentz.knn(x, y, 4, K, exclude=torch.arange(35, device=cell.device).expand(2, -1))
    nearest = distances.topk(4, largest=False)
    assert_close(tuple(found), (nearest.indices, nearest.values))


LOSS = "lorentz_space_contrastive_loss"


def by_cross_entropy(x, y, k, scale, reduction):
    logits, labels = -scale * lorentz.cdist(x, y, k), torch.arange(len(x), device=x.device)
    losses = [F.cross_entropy(side, labels, reduction=reduction) for side in (logits, logits.T)]
    return torch.stack(losses, -1)


@pytest.mark.heavy
def test_the_contrastive_loss_is_the_mean_cross_entropy_of_both_directions(cell):
    x, y = (at([0.1, 1, 2, 3, 3], seed).to(cell.device) for seed in (1, 2))
    assert_close(lorentz.contrastive_loss(x, y, K, 3), by_cross_entropy(x, y, K, 3, "mean").mean())


@compiled
@pytest.mark.op(LOSS)
@pytest.mark.slow
def test_the_contrastive_loss_of_clusters(cell):
    assert_parity(case_of("contrastive_loss", *clusters(35)), cell)


@pytest.mark.op(LOSS)
def test_a_loss_near_zero_keeps_its_digits(cell):
    x = at([2] * 9, width=13)
    case = case_of("contrastive_loss", x.float(), (1.01 * x).float()).replace(scale=7.0)
    found, right = parity.evaluate(case.on(cell.device)), parity.expect(case)
    assert right["value"].max() < 1e-7  # where `logsumexp - logit` gives 0
    assert_close(found["value"].cpu().double(), right["value"], rtol=3e-5, atol=0)
    assert max(parity.errors(found, right).values()) < parity.GRADIENT_TOLERANCE


@pytest.mark.only("cpu", "triton")
@pytest.mark.parametrize("rows", [21, heavy(300), heavy(1100)])
def test_the_contrastive_loss_across_tiles_and_strips(cell, rows, monkeypatch):
    if cell.backend == "triton":
        monkeypatch.setattr("fmgnn_fast.kernels.contrastive._STRIP", 16)
    case = build(LOSS, rows=rows, width=5).rounded(F32).on(cell.device)
    found = parity.evaluate(case)
    monkeypatch.setattr(lorentz, "contrastive_loss", by_cross_entropy)
    right = parity.evaluate(case.rounded(F64).on(cell.device))
    errors = parity.errors(found, {name: x.cpu() for name, x in right.items()})
    assert errors.pop("value") < parity.VALUE_TOLERANCE
    assert max(errors.values()) < parity.GRADIENT_TOLERANCE


@pytest.mark.only("cpu", "triton")
@pytest.mark.heavy
def test_the_contrastive_loss_never_holds_all_pairs(cell):
    rows = 2**14 if cell.device.type == "cuda" else 2**11
    x, y = (torch.randn(rows, 16, device=cell.device, requires_grad=True) for _ in "xy")
    with track_memory(cell.device) as memory:
        lorentz.contrastive_loss(x, y, K).backward()
    assert memory.peak < rows * rows * 2


@pytest.mark.only("cpu", "triton")
@pytest.mark.slow
def test_backward_finds_the_losses_again_if_it_is_not_given_them(cell):
    x, y = (at([1] * 5, seed).to(cell.device) for seed in (1, 2))
    arguments, grad = (x, y, x.new_tensor([K]), x.new_tensor([2])), x[:, :2].contiguous()
    losses = getattr(torch.ops.fmgnn_fast, LOSS)(cell.backend, *arguments, None)
    backward, needs = getattr(torch.ops.fmgnn_fast, f"{LOSS}_backward"), [True] * 4 + [False]
    assert_close(
        *(backward(cell.backend, grad, needs, *arguments, kept) for kept in (None, losses))
    )


@pytest.mark.heavy
def test_the_centroid_of_far_neighbors(cell):
    center = at([13])
    around = lorentz.translate(
        center.to(cell.device), torch.cat([at([1, 2]), -at([1, 2])]).to(cell.device), K
    )
    found = lorentz.centroid(around.float(), None, K)
    assert lorentz.dist(found.double(), center.to(cell.device), K) < 0.03  # float32's own steps


@pytest.mark.heavy
def test_the_forms_of_the_centroids_weights(cell):
    x = at([0.1, 1, 2, 3]).to(cell.device)
    weights = x.new_tensor([[1, 0.4, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]])
    expected = [lorentz.residual(x[0], x[1], K, 0.4), 0 * x[0], lorentz.centroid(x, None, K)]
    graph = Graph.from_edge_index(weights.T.nonzero().T, (4, 3), weights.T[weights.T != 0])
    for given in weights, graph:
        assert_close(lorentz.centroid(x, given, K), torch.stack(expected), rtol=1e-7, atol=1e-7)
    assert_close(lorentz.centroid(x, weights[0], K), expected[0])


def test_the_contrastive_loss_of_halves_under_a_scaler():
    x, y = (torch.randn(32, 8).half().requires_grad_() for _ in "xy")
    with torch.autocast("cpu", torch.float16):
        loss = lorentz.contrastive_loss(x, y, K)
    found = torch.autograd.grad(65_536 * loss, x)[0].float() / 65_536
    right = torch.autograd.grad(lorentz.contrastive_loss(x.float(), y.float(), K), x)[0]
    assert_close(found, right.float(), rtol=2e-3, atol=1e-6)


X = torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lorentz.dist(X, X, 1.0), ValueError, "k must be at most 0"),
        (lambda: lorentz.cdist(X, X, torch.tensor(1.0)), ValueError, "k must be at most 0"),
        (lambda: lorentz.cdist(X, X, None), TypeError, "k must be a number"),
        (lambda: lorentz.knn(X, X, 5, K), ValueError, "count must be from 0 to the 4 rows"),
        (lambda: lorentz.expmap0(X, math.nan), ValueError, "k must be a finite"),
        (lambda: lorentz.with_time(X, 0), ValueError, "k must be below 0"),
        (lambda: lorentz.half_aperture(X, K, 0), ValueError, "min_radius must be above 0"),
        (lambda: lorentz.residual(X, X, K, X), ValueError, "weight must have shape"),
        (lambda: lorentz.centroid(X, X, K), ValueError, "weights must have shape"),
        (lambda: lorentz.contrastive_loss(X, X[:2], K), ValueError, "a match for each row"),
        (lambda: lorentz.contrastive_loss(X, X, K, math.inf), ValueError, "scale must be a finite"),
        (lambda: lorentz.contrastive_loss(X, X, K, reduction=""), ValueError, "reduction must"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
