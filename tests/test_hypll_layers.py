"""`fmgnn_fast.hypll.nn` and `fmgnn_fast.hypll.optim` against HypLL's."""

import inspect
import io

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("hypll", reason="HypLL is an extra")
from hypll import nn as their_nn
from hypll import optim as their_optim
from hypll.manifolds import poincare_ball
from hypll.manifolds.euclidean import Euclidean
from hypll.tensors import ManifoldParameter, ManifoldTensor, TangentTensor

from fmgnn_fast.hypll import PoincareBall, nn, optim

TheirBall = poincare_ball.PoincareBall
THEIRS = their_nn, TheirBall
PORTS = {
    "both": (nn, PoincareBall),
    "the layers": (nn, TheirBall),
    "the ball": (their_nn, PoincareBall),
}
ROWS, IMAGES = (7, 4), (3, 4, 6, 5)

# From the module of layers and the manifold; and the input's shape.
LAYERS = {
    "linear": (lambda nn, on: nn.HLinear(4, 3, on), ROWS),
    "linear with no bias": (lambda nn, on: nn.HLinear(4, 6, on, bias=False), ROWS),
    "convolution": (lambda nn, on: nn.HConvolution2d(4, 3, 3, on, padding=1), IMAGES),
    "strided": (lambda nn, on: nn.HConvolution2d(4, 5, (3, 2), on, False, stride=2), IMAGES),
    "norm": (lambda nn, on: nn.HBatchNorm(4, on), ROWS),
    "image norm": (lambda nn, on: nn.HBatchNorm2d(4, on), IMAGES),
    "by the midpoint": (lambda nn, on: nn.HBatchNorm2d(4, on, use_midpoint=True), IMAGES),
    "relu": (lambda nn, on: nn.HReLU(on), IMAGES),
    "max pool": (lambda nn, on: nn.HMaxPool2d(3, on, 2, 1, ceil_mode=True), IMAGES),
    "pool of one size": (lambda nn, on: nn.HMaxPool2d((2,), on, padding=[1]), IMAGES),
    "average pool": (lambda nn, on: nn.HAvgPool2d(2, on), IMAGES),
    "padded pool": (lambda nn, on: nn.HAvgPool2d((3, 2), on, (1, 2), 1, True), IMAGES),
    "flatten": (lambda nn, on: nn.HFlatten(), IMAGES),
}


def ball_of(kind):
    return kind(poincare_ball.Curvature(0.3, requires_grad=True))


def values_of(module):
    return [getattr(p, "tensor", p) for p in module.parameters()]


def results(name, layers, manifold, scale=0.3):
    """A layer's result and all gradients, in float64 and with parameters that are not the first."""
    make, shape = LAYERS[name]
    torch.manual_seed(0)
    layer = torch.nn.ModuleList([make(layers, manifold), manifold])
    for values in (parameters := values_of(layer)):
        values.data = values.data.double() + 0.2 * torch.rand_like(values)
    leaf = scale * torch.randn(shape, dtype=torch.float64, requires_grad=True)
    out = layer[0](manifold.expmap(TangentTensor(leaf, None, manifold, 1)))
    assert out.manifold is manifold
    loss = (out.tensor * torch.randn(out.shape)).sum()
    return out.tensor, out.man_dim, torch.autograd.grad(loss, [leaf, *parameters])


@pytest.mark.parametrize("port", PORTS)
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_are_hyplls(name, port):
    layers, kind = PORTS[port]
    found, right = results(name, layers, ball_of(kind)), results(name, their_nn, ball_of(TheirBall))
    assert_close(found, right, atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("name", ["convolution", "image norm", "average pool"])
def test_far_points_are_shortened_where_hypll_shortens_them(name):
    found = results(name, nn, ball_of(PoincareBall), scale=3.0)
    assert_close(
        found, results(name, their_nn, ball_of(TheirBall), scale=3.0), atol=1e-5, rtol=1e-5
    )


class OwnMaps(PoincareBall):
    def expmap(self, v):
        return super().expmap(TangentTensor(v.tensor / 2, v.manifold_points, self, v.man_dim))


class TheirOwnMaps(TheirBall):
    def expmap(self, v):
        return super().expmap(TangentTensor(v.tensor / 2, v.manifold_points, self, v.man_dim))


@pytest.mark.parametrize("name", LAYERS)
def test_other_manifolds_keep_their_geometry(name):
    assert_close(results(name, nn, Euclidean()), results(name, their_nn, Euclidean()))
    assert_close(
        results(name, nn, ball_of(OwnMaps)), results(name, their_nn, ball_of(TheirOwnMaps))
    )


@pytest.mark.parametrize("port", PORTS)
def test_a_convolution_unfolds_nothing(port):
    layers, kind = PORTS[port]
    with torch.profiler.profile() as profile:
        results("convolution", layers, ball_of(type("Subclass", (kind,), {})))
    names = {event.name for event in profile.events()}
    assert "aten::_convolution" in names
    assert "aten::im2col" not in names


@pytest.mark.parametrize(("ours", "theirs"), [(nn, their_nn), (optim, their_optim)])
def test_names_and_arguments_are_hyplls(ours, theirs):
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    classes = dict(inspect.getmembers(theirs, inspect.isclass))
    assert sorted(classes) == ours.__all__
    for name, kind in classes.items():
        assert issubclass(getattr(ours, name), kind)
        for method in {"__init__", "forward", "step"} & vars(kind).keys():
            assert arguments(getattr(getattr(ours, name), method)) == arguments(
                getattr(kind, method)
            )


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "flatten"])
def test_points_of_another_manifold_are_refused(name):
    make, shape = LAYERS[name]
    with pytest.raises(ValueError, match="but input has manifold"):
        make(nn, ball_of(PoincareBall))(ManifoldTensor(torch.zeros(shape), Euclidean(), 1))


class Network(torch.nn.Module):
    """It has what HypLL's tutorials have: a residual block, both poolings, and a flattening."""

    def __init__(self, nn, kind):
        super().__init__()
        torch.manual_seed(0)
        self.ball = ball = ball_of(kind)
        self.stem = torch.nn.Sequential(
            nn.HConvolution2d(2, 3, 3, ball, padding=1),
            nn.HBatchNorm2d(3, ball, use_midpoint=True),
            nn.HReLU(ball),
            nn.HMaxPool2d(2, ball, stride=2),
        )
        self.block = torch.nn.Sequential(
            nn.HConvolution2d(3, 3, 3, ball, padding=1), nn.HBatchNorm2d(3, ball)
        )
        self.head = torch.nn.Sequential(
            nn.HAvgPool2d(2, ball),
            nn.HFlatten(),
            nn.HLinear(12, 6, ball, bias=False),
            nn.HBatchNorm(6, ball),
            nn.HLinear(6, 5, ball),
        )
        self.shift = ManifoldParameter(0.1 * torch.randn(5), ball, -1)
        self.planes, self.offsets = ball.construct_dl_parameters(5, 4)
        ball.reset_parameters(self.planes, self.offsets)

    def forward(self, images):
        x = self.stem(self.ball.expmap(TangentTensor(images, None, self.ball, 1)))
        x = self.head(self.ball.mobius_add(self.block(x), x))
        x = self.ball.mobius_add(x, self.shift)
        return self.ball.hyperplane_dists(x, self.planes, self.offsets)


def reloaded(state):
    torch.save(state, saved := io.BytesIO())
    # HypLL's state dicts hold objects of its own classes.
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def images():
    return 0.3 * torch.randn(8, 2, 8, 8, generator=torch.Generator().manual_seed(1))


def train(network, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images()), torch.arange(8) % 4).backward()
        optimizer.step()


@pytest.mark.parametrize("port", PORTS)
@pytest.mark.parametrize("optimizer", optim.__all__)
def test_a_network_trains_as_in_hypll_and_shares_its_checkpoints(port, optimizer):
    kinds = PORTS[port], THEIRS
    networks = [Network(*kind) for kind in kinds]
    settings = {"eps": 1e-3} if optimizer == "RiemannianAdam" else {"momentum": 0.5}
    for network in networks:
        train(network, getattr(their_optim, optimizer)(network.parameters(), 0.01, **settings), 3)
    assert_close(networks[0](images()), networks[1](images()), atol=1e-4, rtol=1e-4)
    for trained, kind in zip(networks, reversed(kinds), strict=True):
        fresh = Network(*kind)
        fresh.load_state_dict(reloaded(trained.state_dict()))
        assert_close(fresh(images()), trained(images()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"amsgrad": True, "weight_decay": 0.1}], ids=str)
@pytest.mark.parametrize("order", [(optim, their_optim), (their_optim, optim), (optim, optim)])
def test_adam_takes_hyplls_steps_and_resumes_from_its_state(settings, order):
    def trained(first, second):
        network = Network(nn, PoincareBall)
        before, after = (
            module.RiemannianAdam(network.parameters(), 0.01, (0.8, 0.6), 1e-3, **settings)
            for module in (first, second)
        )
        train(network, before, 2)
        after.load_state_dict(reloaded(before.state_dict()))
        train(network, after, 2)
        return values_of(network)

    assert_close(trained(*order), trained(their_optim, their_optim), atol=1e-5, rtol=1e-4)


def test_a_network_runs_under_autocast():
    network = Network(nn, PoincareBall)
    with torch.autocast("cpu", torch.bfloat16):
        logits = network(images())
    logits.sum().backward()
    assert_close(logits.float(), network(images()), atol=0.05, rtol=0.05)
    assert all(values.grad.isfinite().all() for values in values_of(network))


@pytest.mark.slow
def test_layers_compile_into_one_graph_that_follows_their_weights():
    ball = ball_of(PoincareBall)
    built = torch.nn.Sequential(
        nn.HConvolution2d(2, 3, 7, ball),
        nn.HBatchNorm2d(3, ball),
        nn.HFlatten(),
        nn.HLinear(12, 4, ball),
    )
    layers = reloaded(built)
    ball, compiled = layers[0].manifold, torch.compile(layers, backend="aot_eager", fullgraph=True)

    def answers(model):
        out = model(ball.expmap(TangentTensor(images(), None, ball, 1))).tensor
        return out, torch.autograd.grad(out.sin().sum(), values_of(layers))

    assert_close(answers(compiled), answers(layers))
    layers[0].weights.tensor = torch.nn.Parameter(0.1 * torch.randn(98, 3))
    layers[3].z = ManifoldParameter(0.1 * torch.randn(12, 4), Euclidean(), 0)
    assert_close(answers(compiled), answers(layers))
