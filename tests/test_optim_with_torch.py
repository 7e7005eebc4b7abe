"""Every optimiser with half types, `GradScaler`, and the features of torch in docs/api.md."""

import copy
import io
import pickle

import geoopt
import pytest
import torch
from optimizers import (
    ROWS,
    WIDTH,
    every_manifold,
    every_optimizer,
    gradient,
    optimizer_of,
    randn,
    table,
    take_steps,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fmgnn_fast import ops, optim

every_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
every_layout = pytest.mark.parametrize("layout", ["dense", "rows", "entries"])


def reloaded(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@every_optimizer
@every_manifold
@every_half
@every_layout
@pytest.mark.pairwise
def test_a_half_parameter_takes_the_float32_step_and_only_it_is_rounded(
    name, manifold, dtype, layout
):
    narrow, wide = table(manifold, dtype=dtype), table(manifold, dtype=dtype)
    wide.data = wide.data.float()
    if hasattr(wide, "manifold"):
        wide.manifold.float()
    first, second = (optimizer_of(name, [x], manifold) for x in (narrow, wide))
    for seed in range(3):
        wide.data.copy_(narrow)
        narrow.grad = (1e-3 * gradient(seed, layout)).to(dtype)
        wide.grad = narrow.grad.float()
        first.step()
        second.step()
        first.load_state_dict(reloaded(first.state_dict()))
        assert_close(narrow.data, wide.data.to(dtype))
    # A ball's curvature is rounded too, if the manifold computes it in the half type.
    bar = {"rtol": 1e-2, "atol": 1e-6} if manifold == "product" else {"rtol": 1e-4, "atol": 1e-9}
    assert_close(first.state[narrow], second.state[wide], **bar)
    first.stabilize()
    assert narrow.isfinite().all()


@every_optimizer
def test_half_state_of_a_pickled_optimizer_is_widened(name):
    optimizer = optimizer_of(name, [points := table("curvature", dtype=torch.bfloat16)])
    take_steps(optimizer, [0])
    state = optimizer.state[points]
    moments = [key for key, entry in state.items() if torch.is_tensor(entry)]
    state.update({key: state[key].bfloat16() for key in moments})
    take_steps(optimizer, [1])
    assert {state[key].dtype for key in moments} == {torch.float32}


@every_optimizer
@every_manifold
@pytest.mark.parametrize("layout", ["dense", "rows"])
@pytest.mark.parametrize("way", ["plain", "fused", "fused, unscaled first"])
@pytest.mark.pairwise
def test_grad_scaler_skips_an_overflow_and_unscales_the_rest(name, manifold, layout, way):
    points = table(manifold)
    optimizer = optimizer_of(name, [points], manifold, fused=way != "plain", stabilize=2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for seed in None, 0, None, 1, 2:  # None overflows
        scaler.scale(torch.ones(()))
        factor = torch.inf if seed is None else scaler.get_scale()
        points.grad = gradient(seed or 0, layout) * factor
        if way.endswith("first"):
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 256
    assert_close(points.grad.to_dense(), gradient(2, layout).to_dense())
    plain = optimizer_of(name, [table(manifold)], manifold, stabilize=2)
    assert_close(points.detach(), take_steps(plain, range(3), layout))
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


@every_optimizer
def test_a_scaled_float16_gradient_is_unscaled_in_float32(name):
    points = table("curvature", dtype=torch.float16)
    optimizer, scaler = optimizer_of(name, [points], fused=True), torch.amp.GradScaler("cpu")
    plain = optimizer_of(name, [expected := torch.nn.Parameter(points.detach().float())])
    scaler.scale(torch.ones(()))
    points.grad = (1e-3 * gradient(0)).half()  # unscaled, float16 would hold none of it
    expected.grad = points.grad.float() / scaler.get_scale()
    scaler.step(optimizer)
    plain.step()
    assert_close(optimizer.state[points], plain.state[expected], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["RiemannianAdam", "RiemannianSGD"])
@pytest.mark.parametrize("shape", [(ROWS, 4), (4,), (2, 3, 4)], ids=str)
def test_factors_that_are_single_numbers_follow_geoopt(name, shape):
    def trained(package):
        factors = (geoopt.Euclidean(), ()), (geoopt.PoincareBall(), 2), (geoopt.Euclidean(), ())
        points = geoopt.ManifoldParameter(0.2 * randn(*shape), geoopt.ProductManifold(*factors))
        options = {"momentum": 0.5} if name == "RiemannianSGD" else {}
        optimizer = getattr(package, name)([points], 0.05, **options)
        for seed in range(1, 4):
            points.grad = randn(*shape, seed=seed)
            optimizer.step()
        return points.detach(), optimizer.state_dict()["state"]

    assert_close(trained(optim), trained(geoopt.optim))


def test_a_complex_parameter_follows_torchs_adam():
    def trained(kind):
        weights = torch.nn.Parameter(torch.view_as_complex(randn(3, 2)))
        optimizer = kind([weights], 0.1)
        for seed in range(1, 4):
            weights.grad = torch.view_as_complex(randn(3, 2, seed=seed))
            optimizer.step()
        return weights

    assert_close(trained(optim.RiemannianAdam), trained(torch.optim.Adam))


@every_optimizer
def test_state_of_another_shape_is_refused_and_the_old_state_stays(name):
    optimizer, twin = (optimizer_of(name, [table("curvature")]) for _ in range(2))
    other = optimizer_of(name, [wider := torch.nn.Parameter(torch.zeros(ROWS, WIDTH + 1))], lr=9)
    wider.grad = torch.ones_like(wider)
    other.step()
    take_steps(optimizer, [0])
    with pytest.raises(ValueError, match=r"must have shape \[9, 5\], its parameter's, got \[9, 6"):
        optimizer.load_state_dict(other.state_dict())
    assert torch.equal(take_steps(optimizer, [1]), take_steps(twin, [0, 1]))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.points = geoopt.ManifoldParameter(0.2 * randn(ROWS, WIDTH), geoopt.PoincareBall())

    def forward(self, targets):
        return ops.cdist(targets, self.points, -1.0).sum()


def train(model, optimizer, step=None, seeds=range(1, 4)):
    for seed in seeds:
        optimizer.zero_grad()
        model(0.2 * randn(2 + seed, WIDTH, seed=seed)).backward()
        (step or optimizer.step)()
    return optimizer.param_groups[0]["params"][0].detach()


def inside(context, function):
    def call():
        with context():
            function()

    return call


def copied(copier):
    def feature(model, make):
        train(model, optimizer := make(model), seeds=[1])
        return train(*copier((model, optimizer)), seeds=[2, 3])

    return feature


def with_compiled_model_and_step(model, make):
    optimizer, compile = make(model), {"backend": "aot_eager", "dynamic": True}
    model = torch.compile(model, fullgraph=True, **compile)
    return train(model, optimizer, torch.compile(optimizer.step, **compile))


def with_an_exported_model(model, make):
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(model, (torch.zeros(3, WIDTH),), dynamic_shapes=sizes).module()
    return train(exported, make(exported))


def with_a_traced_model(model, make):
    traced = torch.jit.trace(model, torch.zeros(3, WIDTH))
    return train(traced, make(traced))


def under_autocast(model, make):
    optimizer = make(model)
    return train(model, optimizer, inside(lambda: torch.autocast("cpu"), optimizer.step))


def with_checkpointing(model, make):
    return train(lambda x: checkpoint(model, x, use_reentrant=False), make(model))


def first_in_inference_mode(model, make):
    optimizer = make(model)
    train(model, optimizer, inside(torch.inference_mode, optimizer.step), seeds=[1])
    return train(model, optimizer, seeds=[2, 3])


def with_gradients_from_torch_func(model, make):
    def backward_by_func(targets):
        def loss(points):
            return torch.func.functional_call(model, {"points": points}, targets)

        return (torch.func.grad(loss)(model.points.detach()) * model.points).sum()

    return train(backward_by_func, make(model))


def with_gradients_that_have_a_graph(model, make):
    def step():
        model.points.grad = model.points.grad + (model.points - model.points.detach())
        optimizer.step()

    return train(model, optimizer := make(model), step)


def with_hooks(model, make):
    optimizer, seen = make(model), []
    optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": reloaded(saved)})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    train(model, optimizer, seeds=[1])
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["before", "after", 1]
    return train(model, optimizer, seeds=[2, 3])


def pruned(model, make):
    return train(prune.identity(model, "points"), make(model))


def parametrized(model, make):
    parametrize.register_parametrization(model, "points", torch.nn.Identity())
    return train(model, make(model))


def built_on_meta(model, make):
    start = model.points.detach()
    model.to("meta").to_empty(device="cpu").points.data.copy_(start)
    return train(model, make(model))


def built_on_meta_and_assigned(model, make):
    saved = model.state_dict()
    model.to("meta").load_state_dict(saved, assign=True)
    return train(model, make(model))


def under_the_profiler(model, make):
    with torch.profiler.profile():
        return train(model, make(model))


FEATURES = {
    "deep copy": copied(copy.deepcopy),
    "pickle": copied(lambda pair: pickle.loads(pickle.dumps(pair))),
    "compile": pytest.param(with_compiled_model_and_step, marks=pytest.mark.slow),
    "export": pytest.param(with_an_exported_model, marks=pytest.mark.slow),
    "jit.trace": with_a_traced_model,
    "autocast": under_autocast,
    "checkpointing": with_checkpointing,
    "inference_mode": first_in_inference_mode,
    "func.grad": with_gradients_from_torch_func,
    "double backward": with_gradients_that_have_a_graph,
    "hooks": with_hooks,
    "prune": pruned,
    "parametrization": parametrized,
    "meta": built_on_meta,
    "meta and assign": built_on_meta_and_assigned,
    "profiler": under_the_profiler,
}


@every_optimizer
@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
@pytest.mark.pairwise
def test_a_feature_of_torch_leaves_the_steps_as_they_are(name, feature):
    def make(model):
        return optimizer_of(name, model.parameters(), "its own", lr=0.01)

    assert_close(feature(Model(), make), train(model := Model(), make(model)))


@every_optimizer
def test_a_parameter_that_the_user_replaced_is_an_ordinary_one(name):
    model, expected = Model(), table("flat")
    model.points = table("flat")
    found = take_steps(optimizer_of(name, model.parameters(), "flat"), [0])
    assert torch.equal(found, take_steps(optimizer_of(name, [expected], "flat"), [0]))


@every_optimizer
def test_autocast_does_not_reach_a_manifolds_own_products(name):
    def trained(enabled):
        points = geoopt.ManifoldParameter(torch.eye(ROWS, WIDTH), geoopt.Stiefel())
        with torch.autocast("cpu", enabled=enabled):
            return take_steps(optimizer_of(name, [points], "its own", stabilize=2), range(2))

    assert torch.equal(trained(True), trained(False))


@every_optimizer
@pytest.mark.parametrize("trace", [make_fx, lambda f: lambda x: torch.jit.trace(f, x)])
def test_tracing_a_step_is_refused(name, trace):
    optimizer = optimizer_of(name, [table("curvature")])
    with pytest.raises(RuntimeError, match="step cannot be traced"):
        trace(lambda x: optimizer.step())(torch.zeros(1))
