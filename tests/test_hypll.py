"""`fmgnn_fast.hypll` against HypLL."""

import inspect
import io

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("hypll", reason="HypLL is an extra")
from hypll import nn as hnn
from hypll.manifolds import poincare_ball
from hypll.optim import RiemannianAdam
from hypll.tensors import ManifoldParameter, ManifoldTensor, TangentTensor

from fmgnn_fast.hypll import PoincareBall

BALLS = PoincareBall, poincare_ball.PoincareBall

# From the ball, the points x and y, and a tangent vector v at x.
CALLS = {
    "mobius_add": lambda ball, x, y, v: ball.mobius_add(x, y),
    "project": lambda ball, x, y, v: ball.project(ManifoldTensor(4 * x.tensor, ball, x.man_dim)),
    "expmap": lambda ball, x, y, v: ball.expmap(v),
    "expmap0": lambda ball, x, y, v: ball.expmap(TangentTensor(v.tensor, None, ball, v.man_dim)),
    "logmap": lambda ball, x, y, v: ball.logmap(x, y),
    "logmap0": lambda ball, x, y, v: ball.logmap(None, y),
    "transp": lambda ball, x, y, v: ball.transp(v, y),
    "euc_to_tangent": lambda ball, x, y, v: ball.euc_to_tangent(x, y),
    "dist": lambda ball, x, y, v: ball.dist(x, y),
    "all pairs": lambda ball, x, y, v: ball.dist(x.unsqueeze(0), y.unsqueeze(1)),
    "cdist": lambda ball, x, y, v: ball.cdist(*(p.transpose(p.man_dim, 2) for p in (x, y))),
    "midpoint": lambda ball, x, y, v: ball.midpoint(x),
    "weighted": lambda ball, x, y, v: ball.midpoint(
        x, [0, 3 - x.man_dim], y.tensor.square().sum(y.man_dim, True), keepdim=True
    ),
    "variance": lambda ball, x, y, v: ball.frechet_variance(x, ball.midpoint(y), 0),
    "cat": lambda ball, x, y, v: ball.cat([x, y], x.man_dim),
    "flatten": lambda ball, x, y, v: ball.flatten(x),
}


def ball_of(cls):
    torch.manual_seed(0)
    return cls(poincare_ball.Curvature(0.3, requires_grad=True))


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients_are_hyplls_and_come_from_kernels(call, dim):
    def results(cls):
        ball = ball_of(cls).double()
        x, y, v = leaves = [0.2 * torch.randn(3, 4, 5).double().requires_grad_() for _ in range(3)]
        x, y = ManifoldTensor(x, ball, dim), ManifoldTensor(y, ball, dim)
        out = CALLS[call](ball, x, y, TangentTensor(v, x, ball, dim))
        values = getattr(out, "tensor", out)
        wrt = [*leaves, ball.c.value]
        gradients = torch.autograd.grad(values.sin().sum(), wrt, materialize_grads=True)
        return values, gradients, getattr(out, "man_dim", -1)

    with torch.profiler.profile() as profile:
        found = results(PoincareBall)
    assert any(event.name.startswith("fmgnn_fast::") for event in profile.events())
    assert_close(found, results(poincare_ball.PoincareBall), atol=1e-9, rtol=1e-9)


def test_signatures_are_hyplls():
    def signature(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    for name in (name for name in vars(PoincareBall) if not name.startswith("_")):
        ours, theirs = (signature(getattr(cls, name)) for cls in BALLS)
        assert ours == theirs, name


@pytest.mark.parametrize("cls", BALLS)
def test_what_is_left_to_hypll(cls):
    ball = ball_of(cls)
    x, z = ManifoldTensor(torch.ones(2, 3), ball), ManifoldTensor(torch.ones(3, 3), ball)
    assert_close(ball.project(x, 0.1).tensor[0].norm(), 0.9 * ball.c().rsqrt())
    for refused in (ball.fully_connected, ball.hyperplane_dists):
        with pytest.raises(ValueError, match="manifold dimension"):
            refused(x, z, None)
    with pytest.raises(ValueError, match="cannot aggregate"):
        ball.midpoint(x, 1)


class Network(torch.nn.Module):
    def __init__(self, ball):
        super().__init__()
        self.ball = ball
        self.layers = torch.nn.Sequential(
            hnn.HConvolution2d(2, 3, 3, ball, padding=1),
            hnn.HBatchNorm2d(3, ball, use_midpoint=True),
            hnn.HReLU(ball),
            hnn.HMaxPool2d(2, ball, stride=2),
            hnn.HFlatten(),
            hnn.HLinear(12, 6, ball, bias=False),
            hnn.HBatchNorm(6, ball),
            hnn.HLinear(6, 5, ball),
        )
        self.shift = ManifoldParameter(0.1 * torch.randn(5), ball, -1)
        self.planes, self.offsets = ball.construct_dl_parameters(5, 4)
        ball.reset_parameters(self.planes, self.offsets)

    def forward(self, images):
        points = self.layers(self.ball.expmap(TangentTensor(images, None, self.ball, 1)))
        points = self.ball.mobius_add(points, self.shift)
        return self.ball.hyperplane_dists(points, self.planes, self.offsets)


def test_a_network_trains_as_in_hypll_and_shares_its_checkpoints():
    networks = [Network(ball_of(cls)) for cls in BALLS]
    images, labels = 0.3 * torch.randn(8, 2, 4, 4), torch.arange(8) % 4
    for network in networks:
        optimizer = RiemannianAdam(network.parameters(), 0.01, eps=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
    assert_close(networks[0](images), networks[1](images), atol=1e-4, rtol=1e-4)
    for trained, cls in zip(networks, reversed(BALLS), strict=True):
        torch.save(trained.state_dict(), saved := io.BytesIO())
        fresh = Network(ball_of(cls))
        # HypLL's state dicts hold objects of its own classes.
        fresh.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
        assert_close(fresh(images), trained(images), atol=1e-4, rtol=1e-4)
