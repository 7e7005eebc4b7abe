"""`fmgnn_fast.geoopt` against geoopt in float64, and alone at the edges."""

import copy
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fmgnn_fast import backends
from fmgnn_fast.diagnostics.measure import track_memory

geoopt = pytest.importorskip("geoopt", reason="geoopt is an extra")
from fmgnn_fast import geoopt as fast  # noqa: E402

MANIFOLDS = [("Stereographic", -0.4), ("Stereographic", 0.3), ("PoincareBall", 1.3)]
MANIFOLDS += [("SphereProjection", 0.7), ("Lorentz", 1.6)]
EXACT = [(f"{name}Exact", k) for name, k in MANIFOLDS if name != "Lorentz"]
# The arguments: points, tangents at the first point and at the origin, any vector, and others.
SIGNATURES = {
    "expmap0": "o",
    "logmap0": "x",
    "expmap": "xu",
    "logmap": "xy",
    "projx": "a",
    "dist": "xy",
    "dist2": "xy",
    "dist0": "x",
    "transp": "xyu",
    "transp0": "yo",
    "mobius_add": "xy",
    "mobius_scalar_mul": "rx",
    "mobius_matvec": "mx",
    "egrad2rgrad": "xa",
    "inner": "xuv",
    "retr": "xu",
    "dist2plane": "xya",
    "geodesic": "rxy",
}
CALLS = [
    (name, k, method)
    for name, k in MANIFOLDS
    for method in SIGNATURES
    if hasattr(getattr(geoopt, name), method)
]
CALLS += [(name, k, "retr") for name, k in EXACT]
each_manifold = pytest.mark.parametrize(("name", "k"), MANIFOLDS)
each_stereographic = pytest.mark.parametrize(("name", "k"), MANIFOLDS[:-1])
each_call = pytest.mark.parametrize(("name", "k", "method"), CALLS)


def both(name, k):
    return [getattr(module, name)(k, learnable=True).double() for module in (fast, geoopt)]


@torch.no_grad()
def draw(manifold, letters, *leading):
    torch.manual_seed(0)

    def vectors():
        return 0.3 * torch.randn(*leading, 5, dtype=torch.float64)

    def at_origin():
        return vectors() * (torch.arange(5) > 0)

    x, y = manifold.expmap0(at_origin()), manifold.expmap0(at_origin())
    drawn = {"x": x, "y": y, "o": at_origin(), "a": 2 * vectors(), "r": torch.tensor(0.7).double()}
    drawn |= {letter: manifold.proju(x, vectors() / 2).clone() for letter in "uv"}
    drawn["m"] = 0.3 * torch.randn(4, 5, dtype=torch.float64)
    return [drawn[letter] for letter in letters]


def results(manifold, method, inputs, loss=lambda out: out.sin().sum(), **options):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = getattr(manifold, method)(*(x.clone() for x in leaves), **options)
    wrt = [*leaves, *manifold.parameters()]
    return out, torch.autograd.grad(loss(out), wrt, materialize_grads=True)


def assert_agree(manifolds, method, inputs, **options):
    found, expected = (results(manifold, method, inputs, **options) for manifold in manifolds)
    assert_close(found, expected, atol=1e-9, rtol=1e-9)


@each_call
def test_values_and_gradients_are_geoopts_and_come_from_kernels(name, k, method, monkeypatch):
    manifolds, launched, kernel = both(name, k), [], backends.kernel
    monkeypatch.setattr(backends, "kernel", lambda *names: launched.append(names) or kernel(*names))
    options = {"keepdim": True} if method == "inner" else {}
    assert_agree(manifolds, method, draw(manifolds[1], SIGNATURES[method], 2, 7), **options)
    assert len(launched) >= 2
    ours, theirs = (inspect.signature(getattr(m, method)).parameters.values() for m in manifolds)
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


@each_call
def test_options(name, k, method):
    manifolds = both(name, k)
    inputs = draw(manifolds[1], SIGNATURES[method], 2, 7)
    known = inspect.signature(getattr(manifolds[1], method)).parameters
    flipped = {"keepdim": True, "project": False, "norm_tan": False, "signed": True, "scaled": True}
    options = {option: value for option, value in flipped.items() if option in known}
    assert_agree(manifolds, method, inputs, **options)
    if "dim" in known:  # several of geoopt's own methods mishandle it
        call = getattr(manifolds[0], method)
        moved = [x.movedim(-1, 1) if x.dim() == 3 else x for x in inputs]
        assert_close(call(*moved, dim=1, **options), call(*inputs, **options).movedim(-1, 1))


@each_manifold
@pytest.mark.parametrize(
    "shapes",
    [((6, 1), (1, 4)), ((1, 4), (6, 1)), ((6, 1), (4,)), ((2, 6, 1), (2, 1, 4)), ((3, 1), (3, 4))],
    ids=str,
)
def test_broadcast_distances(name, k, shapes):
    manifolds = both(name, k)
    inputs = [
        draw(manifolds[1], letter, *shape)[0] for letter, shape in zip("xy", shapes, strict=True)
    ]
    assert_agree(manifolds, "dist", inputs)
    assert_agree(manifolds, "dist2", inputs, keepdim=True)


@each_manifold
def test_cdist(name, k):
    ours, theirs = both(name, k)
    x, y = draw(theirs, "x", 2, 6)[0], draw(theirs, "y", 4)[0]
    expected = theirs.dist(x[:, :, None], y)
    assert_close(ours.cdist(x, y), expected)
    assert_close(geoopt.Scaled(ours, 3.0).cdist(x, y), 3 * expected)


@each_stereographic
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((6, 1), (1, 4), (1, 4)), {}),
        (((2, 3, 1), (4,), (4,)), {"signed": True, "scaled": True, "keepdim": True}),
        (((1, 6), (4, 1), ()), {"scaled": True}),
        (((2, 6, 1), (2, 1, 4), (2, 1, 4)), {"signed": True}),
        (((6,), (), ()), {}),
        (((), (), (3,)), {"scaled": True}),
        (((), (), ()), {}),
    ],
    ids=str,
)
def test_broadcast_planes(name, k, shapes, options):
    manifolds = both(name, k)
    inputs = [draw(manifolds[1], c, *shape)[0] for c, shape in zip("xya", shapes, strict=True)]
    assert_agree(manifolds, "dist2plane", inputs, **options)


def test_planes_along_another_axis_and_on_a_scaled_manifold():
    manifolds = both("PoincareBall", 1.3)
    (x,), (p, a) = draw(manifolds[1], "x", 6), draw(manifolds[1], "ya", 4)
    assert_agree(manifolds, "dist2plane", [x[..., None], p.T, a.T], dim=-2)
    assert_agree([geoopt.Scaled(m, 2.0) for m in manifolds], "dist2plane", [x[:, None], p, a])


def test_planes_and_midpoints_never_hold_a_vector_for_each_pair():
    ball, weights = fast.PoincareBall(), torch.rand(500, 500)
    x = ball.projx(0.05 * torch.randn(500, 128)).requires_grad_()
    with track_memory(x.device) as memory:
        ball.dist2plane(x[:, None], x[None] / 2, x[None]).sum().backward()
        ball.weighted_midpoint(x[None], weights, reducedim=[1]).sum().backward()
    assert memory.peak < 500 * 500 * 128 * 4 / 8


@each_stereographic
@pytest.mark.parametrize(
    ("points", "weights", "options"),
    [
        ((2, 7), None, {}),
        ((2, 2), None, {"reducedim": [0], "lincomb": True, "keepdim": True}),
        ((2, 7), (7,), {"reducedim": [-2], "project": False}),
        ((2, 1, 7), (2, 3, 7), {"reducedim": [2], "lincomb": True}),
        ((2, 3, 7), (2, 1, 7), {"reducedim": [0, 2], "posweight": True}),
        ((2, 7), (2, 7), {"reducedim": [1], "posweight": True, "lincomb": True}),
        ((2, 7), (2, 7), {"reducedim": [2], "dim": 1}),
    ],
    ids=str,
)
def test_weighted_midpoints(name, k, points, weights, options):
    manifolds = both(name, k)
    inputs = [draw(manifolds[1], "x", *points)[0].movedim(-1, options.get("dim", -1))]
    if weights:
        signs = 1 - 2 * (torch.arange(7) % 3 == 0) if options.get("posweight") else 1
        inputs.append(signs * torch.rand(weights, dtype=torch.float64) / 4)
    assert_agree(manifolds, "weighted_midpoint", inputs, **options)


@each_stereographic
def test_twice_a_midpoint_keeps_its_digits_near_the_pole(name, k):
    """It is Σ λx / Σ (λ - 1). On the sphere one result is 18 long, and geoopt's is 1e-9 off."""
    ours, theirs = both(name, k)
    (x,) = draw(theirs, "x", 2, 7)
    factors = 2 / (1 + ours.k * x.square().sum(-1, keepdim=True))
    expected = (factors * x).sum(0) / (factors - 1).sum(0)
    found = ours.weighted_midpoint(x, reducedim=[0], lincomb=True)
    assert_close(found, expected, atol=1e-12, rtol=1e-12)


def test_a_midpoint_on_the_far_half_of_the_sphere():
    manifolds = both("SphereProjection", 0.7)
    points = draw(manifolds[1], "x", 7)[0] + 2
    assert manifolds[0].weighted_midpoint(points).norm() > 3
    assert_agree(manifolds, "weighted_midpoint", [points])


@pytest.mark.parametrize(("name", "k"), EXACT)
def test_exact_classes_retract_along_geodesics(name, k):
    ours, theirs = both(name, k)
    assert isinstance(ours, type(theirs))
    assert isinstance(ours, getattr(fast, name.removesuffix("Exact")))
    assert (ours.reversible, repr(ours)) == (theirs.reversible, repr(theirs))
    x, u, v = draw(theirs, "xuv", 3)
    assert_close(ours.retr_transp(x, u, v), theirs.retr_transp(x, u, v))
    assert_close(ours.transp_follow_retr(x, u, v), theirs.transp_follow_retr(x, u, v))


@pytest.mark.parametrize(
    ("name", "spread"), [("PoincareBall", 0.05), ("Lorentz", 0.05), ("Lorentz", 1e7)]
)
def test_all_pairs_never_build_their_differences(name, spread):
    manifold = getattr(fast, name)()
    x = manifold.projx(torch.randn(1500, 64) * spread).requires_grad_()
    with track_memory(x.device) as memory:
        distances = manifold.dist(x[:, None], x[None])
        distances.sum().backward()
    assert memory.peak < 1500 * 1500 * 64 * 4 / 16
    assert not distances.diagonal().any()
    assert x.grad.isfinite().all()


def on_hyperboloid(manifold, directions, radii):
    directions, radii = F.normalize(directions.double(), dim=-1), radii.double()[..., None]
    points = torch.cat([radii.cosh(), radii.sinh() * directions], -1)
    return (manifold.k.detach().double().sqrt() * points).to(manifold.k.dtype)


def assert_all_pairs_equal_rows(manifold, x, y):
    pairs = x[..., None, :], y[..., None, :, :]
    found, gradients = results(manifold, "dist", pairs, loss=torch.sum)
    expected, of_rows = results(manifold, "dist", torch.broadcast_tensors(*pairs), loss=torch.sum)
    assert_close(found, expected, rtol=1e-4, atol=0)
    for gradient, terms in zip(gradients, of_rows, strict=True):
        # The gradient in k is 0 for close pairs, so it is held to a share of the distances.
        scale = (
            terms.abs().sum_to_size(gradient.shape).amax(-1, True) if terms.dim() else found.sum()
        )
        assert ((gradient - terms.sum_to_size(gradient.shape)).abs() <= 1e-4 * scale).all()


@pytest.mark.parametrize(
    ("dtype", "radius"),
    [(torch.float32, radius) for radius in (1e-3, 0.1, 1, 3, 5, 8, 20, 60)]
    + [(torch.float64, radius) for radius in (1, 13, 20, 100)],
    ids=str,
)
def test_lorentz_all_pairs_equal_the_rows_at_any_radius(dtype, radius, monkeypatch):
    monkeypatch.setattr("fmgnn_fast.geoopt._lorentz_pairs._CPU_BLOCK", 400)
    torch.manual_seed(0)
    manifold = fast.Lorentz(1.6, learnable=True).to(dtype)
    for width in (2, 32):
        directions, radii = torch.randn(2, 40, width), radius * (1 - 0.2 * torch.rand(2, 40))
        # Five points of y equal points of x, and five lie at a small angle to some.
        directions[:, 20:30], radii[:, 20:30] = directions[:, :10], radii[:, :10]
        directions[:, 25:30] += 1e-3 * torch.randn(2, 5, width)
        x, y = on_hyperboloid(manifold, directions, radii).split(20, 1)
        assert_all_pairs_equal_rows(manifold, x, y)


def test_lorentz_all_pairs_read_the_time_of_points_off_the_hyperboloid():
    manifold = fast.Lorentz(1.6, learnable=True).double()
    x, y = draw(manifold, "xy", 6)
    assert_all_pairs_equal_rows(manifold, 1.1 * x, y)


def test_ordinary_lorentz_points_take_the_one_kernel(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.geoopt._lorentz_pairs._directly", None)
    manifold = fast.Lorentz()
    for spread in (1e-3, 0.1, 3):
        x = manifold.projx(spread * torch.randn(200, 33)).requires_grad_()
        manifold.dist(x[:, None], x[None]).fill_diagonal_(0).sum().backward()
        assert x.grad.any()


@pytest.mark.parametrize("radius", [1, 20])
def test_lorentz_all_pairs_under_transforms(radius):
    torch.manual_seed(0)
    manifold = fast.Lorentz(1.6).double()
    x, y = on_hyperboloid(manifold, torch.randn(2, 4, 3), radius * (1 + torch.rand(2, 4)))

    def total(x, rows=False):
        pairs = x[:, None], y[None]
        return manifold.dist(*torch.broadcast_tensors(*pairs) if rows else pairs).sum()

    def by_rows(x):
        return total(x, rows=True)

    hessian, exact = torch.autograd.functional.hessian, {"atol": 0, "rtol": 1e-6}
    assert_close(hessian(total, x), hessian(by_rows, x), **exact)
    assert_close(torch.func.jacfwd(total)(x), torch.func.grad(by_rows)(x), **exact)
    assert_close(torch.compile(total, fullgraph=True, backend="eager")(x), by_rows(x))
    assert manifold.dist(x[:0, None], y[None]).shape == (0, 4)


@pytest.mark.parametrize(
    ("name", "length"), [("PoincareBall", 1 - 1e-6), ("SphereProjection", 1e4)]
)
def test_stereographic_all_pairs_equal_the_rows_far_out(name, length):
    torch.manual_seed(0)
    directions = torch.randn(20, 3)
    near = directions + 1e-3 * torch.randn(20, 3)
    x, y = (length * F.normalize(part) for part in (directions, near))
    assert_all_pairs_equal_rows(getattr(fast, name)(learnable=True), x, y)


def test_scalars_and_matrices_for_each_row():
    manifolds = both("PoincareBall", 1.0)
    (x,) = draw(manifolds[1], "x", 7)
    assert_agree(manifolds, "mobius_scalar_mul", [torch.randn(7, 1).double(), x])
    assert_agree(manifolds, "mobius_matvec", [torch.randn(7, 3, 5).double() / 3, x])
    assert_close(manifolds[0].mobius_scalar_mul(2, x), manifolds[1].mobius_add(x, x))
    assert_agree(manifolds, "mobius_add", [x, x[0]])
    assert manifolds[0].mobius_add(x.float(), x).dtype == torch.float64
    assert manifolds[0].inner(x, x).shape == (7,)


def test_a_tensor_of_curvatures_and_a_scaled_manifold():
    manifolds = both("Stereographic", torch.tensor([[-1.0], [0.5]]))
    assert_agree(manifolds, "expmap0", draw(manifolds[1], "o", 2))
    scaled = [geoopt.Scaled(manifold, 2.0) for manifold in both("PoincareBall", 1.0)]
    assert_agree(scaled, "expmap", draw(scaled[1].base, "xu", 3))


@each_manifold
def test_checkpoints_and_copies(name, k):
    ours, theirs = getattr(fast, name)(learnable=True), getattr(geoopt, name)(k)
    assert isinstance(ours, type(theirs))
    ours.load_state_dict(theirs.state_dict())
    for manifold in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(manifold) is getattr(fast, name)
        assert manifold.k == theirs.k


@each_manifold
@pytest.mark.parametrize("optimizer", ["RiemannianAdam", "RiemannianSGD"])
@pytest.mark.parametrize("product", [False, True])
def test_optimizers_take_geoopts_path(name, k, optimizer, product):
    ends = []
    for module in (fast, geoopt):
        manifold = getattr(module, name)(k).double()
        start, goal = draw(manifold, "xy", 6)
        if product:
            manifold = geoopt.ProductManifold((manifold, 5), (geoopt.Euclidean(1), 5))
            start, goal = torch.cat([start, goal], 1), torch.cat([goal, start], 1)
        points = geoopt.ManifoldParameter(start.clone(), manifold)
        momentum = {"momentum": 0.5} if optimizer == "RiemannianSGD" else {}
        step = getattr(geoopt.optim, optimizer)([points], lr=0.02, stabilize=2, **momentum)
        for _ in range(4):
            step.zero_grad()
            manifold.dist2(points, goal).sum().backward()
            step.step()
        assert (manifold.dist(points, goal) < manifold.dist(start, goal)).all()
        ends.append(points.detach())
    assert_close(*ends, atol=1e-7, rtol=1e-7)


@pytest.mark.only("reference", "cpu", "triton")
@pytest.mark.parametrize("name", ["PoincareBall", "Lorentz"])
def test_equal_and_close_points_in_float32(cell, name):
    manifold = getattr(fast, name)().to(cell.device)
    o, u = (v.float().to(cell.device) for v in draw(getattr(geoopt, name)().double(), "ou", 4))
    x = manifold.expmap0(2 * o).detach().requires_grad_()
    u, y = manifold.proju(x, u).detach(), x.detach().clone().requires_grad_()
    distance, log = manifold.dist(x, y), manifold.logmap(x, y)
    assert not distance.any()
    assert not log.any()
    assert not torch.autograd.grad(distance.sum(), x)[0].any()
    assert_close(torch.autograd.grad(log, y, u)[0], u)
    assert_close(manifold.transp(x, y, u), u)
    near = manifold.expmap(x, 1e-3 * u)
    length = manifold.inner(x, u).sqrt()
    assert_close(manifold.dist(x, near), 1e-3 * length, rtol=0.01, atol=0)


@pytest.mark.only("reference", "cpu", "triton")
def test_lorentz_distances_of_equal_halves_and_of_the_farthest_doubles(cell):
    manifold, directions = fast.Lorentz().double().to(cell.device), torch.eye(3).repeat(3, 1)
    near = on_hyperboloid(
        manifold, directions.to(cell.device), torch.linspace(0.3, 9, 9).to(cell.device)
    )
    assert not manifold.dist(near.bfloat16(), near.bfloat16()).any()
    far = on_hyperboloid(manifold, directions[:2].to(cell.device), near.new_tensor([350, 350]))
    distance = manifold.dist(far.requires_grad_(), far.detach().flip(0))
    assert_close(distance, torch.full_like(distance, 700 - math.log(2)))
    assert_close(
        torch.autograd.grad(distance.sum(), far)[0][:, 0] * far[:, 0], torch.ones_like(distance)
    )


@pytest.mark.only("reference", "cpu", "triton")
def test_a_step_across_the_whole_ball(cell):
    ball = fast.PoincareBall().to(cell.device).double()
    x = ball.expmap0(torch.tensor([4.5, 0.0], dtype=torch.float64, device=cell.device))
    assert_close(
        ball.logmap0(ball.expmap(x, ball.logmap(x, -x))), -ball.logmap0(x), rtol=1e-5, atol=0
    )


@pytest.mark.only("reference", "cpu")
@each_call
@pytest.mark.parametrize("size", [0, 1e-20, 5, 1e8])
def test_extreme_input_gives_finite_results(cell, name, k, method, size):
    manifold = getattr(fast, name)(k, learnable=True)
    letters = SIGNATURES[method]
    inputs = [size * x.float() for x in draw(both(name, k)[1], letters, 9)]
    if name == "Lorentz" or method in ("inner", "egrad2rgrad"):
        # With longer tangents the right result leaves float32's range.
        inputs = [
            x if c in "xy" else x / max(size, 1) for c, x in zip(letters, inputs, strict=True)
        ]
    if name == "Lorentz":
        far = 30 if method in ("expmap", "retr") else 1e8
        points = [manifold.projx(x * min(1, far / (10 * size + 1))).detach() for x in inputs]
        inputs = [p if c in "xy" else x for c, p, x in zip(letters, points, inputs, strict=True)]
    out, gradients = results(manifold, method, inputs)
    assert all(x.isfinite().all() for x in (out, *gradients))


def test_a_ball_follows_its_curvature_when_that_changes():
    ours, theirs = both("PoincareBall", 0.7)
    x = torch.full((2, 3), 0.2, dtype=torch.float64)
    with torch.no_grad():
        for step in 0.0, 0.5, -2.0:
            for ball in ours, theirs:
                ball.isp_c.data += step
            assert_close(ours.expmap0(x), theirs.expmap0(x), atol=0, rtol=1e-12)


@each_manifold
def test_the_hessian_of_dist2_at_equal_points_is_twice_the_metric(name, k):
    manifold = both(name, k)[0]
    x, u = draw(manifold, "xu")

    def along_u(t):
        return manifold.dist2(x, x + t * u).sum()

    for hessian in torch.autograd.functional.hessian, lambda f, t: torch.func.hessian(f)(t):
        assert_close(hessian(along_u, x.new_zeros(())), 2 * manifold.inner(x, u))


@each_stereographic
def test_a_midpoint_needs_no_look_at_the_curvature(name, k):
    manifold = both(name, k)[0]
    xs = (draw(manifold, "x", 2, 7)[0] + 0.1) * (20 if k > 0 and name != "PoincareBall" else 0.5)
    expected = [manifold.weighted_midpoint(some) for some in xs]
    assert_close(torch.vmap(manifold.weighted_midpoint)(xs), torch.stack(expected))
