"""The optimisers: their kernels against the reference, and their steps against geoopt's."""

import copy
import io

import pytest
import torch
from judge import DTYPES, HALVES, heavy, tolerance
from torch.testing import assert_close

import fmgnn_fast
from fmgnn_fast import optim, use_backend
from fmgnn_fast.backends.reference import lorentz
from fmgnn_fast.op_table import StepRates
from fmgnn_fast.ops._riemannian_step import KernelManifold, StepTensors, riemannian_step

pytestmark = pytest.mark.op("riemannian_step")
F32, F64 = torch.float32, torch.float64
RATES = StepRates(0.01, 0.9, 0.3, 0.2, 0.8, 1.5, 1e-3)
BALL = KernelManifold("stereographic", -1.3)
HYPERBOLOID = KernelManifold("lorentz", 1.7)
on_kernels = pytest.mark.only("cpu", "triton")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def inputs(manifold, rows=37, width=13, states=3, sparse=False):
    """`states` counts the momentum, the mean square and its maximum."""
    x, momentum = (0.5 * randn(rows, width, seed=seed) / width**0.5 for seed in (1, 2))
    if manifold.name == "lorentz":
        x = lorentz.project(3 * x, torch.tensor(manifold.k))
    else:
        x = x / (1.2 * x.norm(dim=1, keepdim=True)).clamp_min(1) * 0.9
    indices = torch.arange(rows - 1, -1, -3) if sparse else None
    gradient = randn(rows if indices is None else len(indices), width, seed=3) / width**0.5
    state = [momentum, *(randn(rows, 1, seed=seed).square() for seed in (4, 5))]
    return StepTensors(x, gradient, indices, *state[:states])


def placed(tensors, device, dtype):
    """The state is float32 at least, as the optimisers keep it."""
    dtypes = dtype, dtype, torch.int64, *[torch.promote_types(dtype, F32)] * 3
    pairs = zip(tensors, dtypes, strict=True)
    return StepTensors(*(None if t is None else t.to(device, to, copy=True) for t, to in pairs))


def assert_step_parity(cell, manifold, tensors, dtype, nesterov=False):
    found, expected = placed(tensors, cell.device, dtype), placed(tensors, "cpu", dtype)
    riemannian_step(manifold, found, RATES, nesterov)
    with use_backend("reference"):  # which computes in float64, and rounds once
        riemannian_step(manifold, expected, RATES, nesterov)
    assert not torch.equal(expected.x, tensors.x.to(dtype))
    for name, ours, right in zip(StepTensors._fields, found, expected, strict=True):
        if right is not None:
            bar = tolerance("value", dtype, dtype) * right.abs().max().item()
            assert_close(ours.cpu(), right, rtol=0, atol=bar, msg=lambda text, n=name: n + text)


@on_kernels
@pytest.mark.compiled(slow=True)
@pytest.mark.parametrize(
    ("manifold", "dtype", "options"),
    [
        (BALL, F32, {"sparse": True, "width": 40, "rows": 100}),
        (HYPERBOLOID, torch.bfloat16, {"states": 2, "width": 5}),
    ],
    ids=["ball", "hyperboloid"],
)
def test_a_step_of_adam(cell, manifold, dtype, options):
    assert_step_parity(cell, manifold, inputs(manifold, **options), dtype)


@on_kernels
@pytest.mark.parametrize(
    "manifold", [BALL, HYPERBOLOID, BALL._replace(k=0.0), BALL._replace(k=0.7)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("states", [0, 1, 2, 3])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("width", [2, 10, heavy(64), 300])
def test_parity(cell, manifold, dtype, states, sparse, width):
    tensors = inputs(manifold, width=width, states=states, sparse=sparse)
    assert_step_parity(cell, manifold, tensors, dtype, nesterov=states == 1 and sparse)


@pytest.mark.parametrize(("dtype", "eps"), [(F64, 1e-5), (F32, 4e-3), (HALVES[0], 4e-3)])
def test_a_long_step_ends_on_the_rim(cell, dtype, eps):
    tensors = placed(inputs(BALL, states=1), cell.device, dtype)
    riemannian_step(BALL._replace(k=-1.0), tensors, RATES._replace(step_size=1e4), False)
    radii = tensors.x.double().norm(dim=1).cpu()
    assert_close(radii, torch.full_like(radii, 1 - eps), rtol=4 * torch.finfo(dtype).eps, atol=0)
    assert tensors.momentum.isfinite().all()


@pytest.mark.parametrize("manifold", [BALL, HYPERBOLOID], ids=str)
def test_untouched_rows_keep_their_bits_and_a_nan_stays_in_its_row(cell, manifold):
    before = placed(inputs(manifold, sparse=True), cell.device, F32)
    before.gradient[2, 1] = torch.nan
    after = placed(before, cell.device, F32)
    riemannian_step(manifold, after, RATES, False)
    assert after.x.isnan().any(1).nonzero().flatten().tolist() == [before.indices[2]]
    for name in ("x", "momentum", "mean_square"):
        changed = (getattr(after, name) != getattr(before, name)).any(1).nonzero().flatten()
        assert changed.tolist() == sorted(before.indices.tolist())


@on_kernels
def test_wrong_tensors_are_refused_before_anything_is_written(cell):
    right = placed(inputs(BALL, sparse=True), cell.device, F32)
    wrong = [
        ({"indices": None}, "gradient must have the 37 rows"),
        ({"gradient": right.gradient[1:]}, "indices must have shape"),
        ({"momentum": right.momentum[1:]}, "momentum must have shape"),
        ({"mean_square": right.momentum}, "mean_square must have shape"),
        ({"momentum": right.momentum[:1].expand(37, -1)}, "momentum must have dense rows"),
        ({"x": right.x.T.contiguous().T}, "x must have dense rows"),
    ]
    if cell.device.type == "cpu":
        wrong += [({"indices": right.indices + shift}, "indices must hold") for shift in (-1, 1)]
    start = right.x.clone()
    for replaced, words in wrong:
        with pytest.raises((ValueError, IndexError), match=words):
            riemannian_step(BALL, right._replace(**replaced), RATES, False)
    assert torch.equal(right.x, start)


@pytest.fixture
def geoopt():
    return pytest.importorskip("geoopt")


def product(geoopt):
    ours = fmgnn_fast.geoopt
    factors = (ours.PoincareBall(0.8), 3), (geoopt.Euclidean(1), 2), (geoopt.Lorentz(1.5), 4)
    return geoopt.ProductManifold(
        *factors, (geoopt.Sphere(), 3), (geoopt.Stereographic(0.4), (2, 2))
    )


# How to make each manifold, and the shape of a row on it.
MANIFOLDS = {
    "ball": (lambda geoopt: geoopt.PoincareBall(1.3), (5,)),
    "our ball": (lambda geoopt: fmgnn_fast.geoopt.PoincareBall(0.5, learnable=True), (2, 5)),
    "sphere": (lambda geoopt: geoopt.SphereProjection(0.7), (5,)),
    "stereographic": (lambda geoopt: geoopt.Stereographic(-0.2), (5,)),
    "lorentz": (lambda geoopt: geoopt.Lorentz(1.7), (5,)),
    "product": (product, (16,)),
    "exact ball": (lambda geoopt: geoopt.PoincareBallExact(), (5,)),
    "stiefel": (lambda geoopt: geoopt.Stiefel(), (4, 3)),
    "none": (lambda geoopt: None, (5,)),
}
OPTIMIZERS = {
    "adam": ("RiemannianAdam", {"lr": 0.05, "weight_decay": 0.1, "stabilize": 2}),
    "amsgrad": ("RiemannianAdam", {"lr": 0.05, "betas": (0.5, 0.6), "amsgrad": True}),
    "sgd": ("RiemannianSGD", {"lr": 0.1, "weight_decay": 0.1}),
    "momentum": ("RiemannianSGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "stabilize": 3}),
    "nesterov": ("RiemannianSGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
}
# geoopt's Lorentz transport divides small differences, and keeps about this much of float64.
LIKE_GEOOPT = {"rtol": 1e-8, "atol": 1e-9}


def parameter_on(geoopt, name):
    make, shape = MANIFOLDS[name]
    start = 0.2 * randn(9, *shape)
    if (manifold := make(geoopt)) is None:
        return torch.nn.Parameter(start)
    manifold = manifold.double()
    return geoopt.ManifoldParameter(manifold.projx(start).detach(), manifold)


def take_steps(optimizer, seeds, sparse=False):
    (parameter,) = optimizer.param_groups[0]["params"]
    for seed in seeds:
        gradient = 0.5 * randn(*parameter.shape, seed=seed).to(parameter.dtype)
        if sparse:
            rows = torch.tensor([[seed % 9, 4, 1, 4]])
            gradient = torch.sparse_coo_tensor(rows, gradient[:4], parameter.shape)
        parameter.grad = gradient
        optimizer.step()
    return parameter.detach()


@pytest.mark.pairwise
@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_follows_geoopt_and_each_goes_on_from_the_others_state(geoopt, manifold, kind):
    name, options = OPTIMIZERS[kind]

    def make(package):
        return getattr(package, name)([parameter_on(geoopt, manifold)], **options)

    expected = take_steps(make(geoopt.optim), range(1, 7))
    for first, second in (optim, geoopt.optim), (geoopt.optim, optim):
        before, after, file = make(first), make(second), io.BytesIO()
        after.param_groups[0]["params"][0].data.copy_(take_steps(before, range(1, 4)))
        torch.save(before.state_dict(), file)
        after.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for state in after.state.values():
            if second is geoopt.optim and "step" in state:
                # torch loads it as float32, in which geoopt would then take the powers of betas.
                state["step"] = int(state["step"])
        assert_close(take_steps(after, range(4, 7)), expected, **LIKE_GEOOPT)


@pytest.mark.pairwise
@pytest.mark.parametrize("manifold", ["ball", "lorentz", "product", "exact ball", "none"])
@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {"lr": 0.05}), ("SGD", {"lr": 0.1, "momentum": 0.8})]
)
def test_sparse_gradients_follow_geoopts_sparse_optimizers(geoopt, manifold, name, options):
    theirs = getattr(geoopt.optim, f"SparseRiemannian{name}")
    theirs = theirs([parameter_on(geoopt, manifold)], **options)
    ours = getattr(optim, f"Riemannian{name}")([parameter_on(geoopt, manifold)], **options)
    assert_close(*(take_steps(o, range(1, 4), sparse=True) for o in (ours, theirs)), **LIKE_GEOOPT)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_close(*(take_steps(o, range(4, 7), sparse=True) for o in (ours, theirs)), **LIKE_GEOOPT)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_curvature_makes_points_of_any_layout_of_plain_parameter(sparse):
    def trained(start, index=...):
        gradients = 0.5 * randn(3, 9, 2, 5)
        parameter = torch.nn.Parameter(start)
        optimizer = optim.RiemannianAdam([{"params": [parameter], "curvature": -1.0}], 0.05)
        for gradient in gradients:
            gradient[::2] *= not sparse
            parameter.grad = gradient[index].to_sparse() if sparse else gradient[index]
            optimizer.step()
        assert optimizer.state[parameter]["exp_avg_sq"].shape[-1] == 1
        return parameter.detach()

    start = 0.2 * randn(9, 2, 5)
    found = trained(start.permute(2, 1, 0).contiguous().permute(2, 1, 0))
    for factor in range(2):
        expected = trained(start[:, factor].clone(), (slice(None), factor))
        assert torch.equal(found[:, factor], expected)
    assert (found != start).all(2).all(1).tolist() == [not sparse or i % 2 == 1 for i in range(9)]


def test_ordinary_parameters_follow_torchs_adam_under_a_scheduler():
    def trained(optimizer_type):
        weights = [torch.nn.Parameter(randn(*shape)) for shape in ((), (3, 4), (2,))]
        optimizer = optimizer_type(weights, 0.1, weight_decay=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def closure():
            optimizer.zero_grad()
            (loss := (weights[0] * weights[1]).sin().sum()).backward()
            return loss

        for _ in range(5):
            loss = optimizer.step(closure)
            scheduler.step()
        return loss, weights

    assert_close(trained(optim.RiemannianAdam), trained(torch.optim.Adam))


def test_backward_through_a_point_that_has_moved_is_an_error():
    x = torch.nn.Parameter(0.1 * randn(4, 3))
    loss = x.square().sum()
    loss.backward(retain_graph=True)
    optim.RiemannianSGD([x], 0.1, curvature=-1.0).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_options_are_named():
    x = torch.nn.Parameter(torch.zeros(2))
    with pytest.raises(ValueError, match="momentum must be at least 0"):
        optim.RiemannianSGD([x], 0.1, momentum=-1)
    with pytest.raises(ValueError, match="nesterov needs a momentum"):
        optim.RiemannianSGD([x], 0.1, nesterov=True)
    with pytest.raises(ValueError, match="does not support maximize"):
        optim.RiemannianAdam([x], maximize=True).step()


@pytest.mark.only("reference", "cpu", "triton")
@pytest.mark.parametrize(("curvature", "distance"), [(-1.0, 0.00083), (None, 0.00167)])
@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.pairwise
def test_a_small_half_gradient_moves_a_point_by_about_the_rate(cell, curvature, distance, reloads):
    x = torch.zeros(1, 1, dtype=torch.float16, device=cell.device, requires_grad=True)
    optimizer = optim.RiemannianAdam([x], 0.001, curvature=curvature)
    for slope in 0.001, 0.0:
        x.grad = torch.full_like(x, slope)
        optimizer.step()
        if reloads:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert x.item() == pytest.approx(-distance, rel=0.01)
