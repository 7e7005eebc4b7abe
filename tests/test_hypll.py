"""`fmgnn_fast.hypll.PoincareBall` against HypLL's."""

import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("hypll", reason="HypLL is an extra")
from hypll.manifolds import poincare_ball
from hypll.tensors import ManifoldTensor, TangentTensor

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
    "frechet_mean": lambda ball, x, y, v: ball.frechet_mean(x),
    "over two axes": lambda ball, x, y, v: ball.frechet_mean(x, [0, 3 - x.man_dim]),
    "own variance": lambda ball, x, y, v: ball.frechet_variance(x, ball.frechet_mean(x), 0),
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


def test_a_mean_knows_its_manifold_dimension():
    ball = ball_of(PoincareBall)
    x = ManifoldTensor(0.2 * torch.rand(3, 4, 5), ball, 1)
    assert ball.frechet_mean(x, 0, keepdim=True).man_dim == ball.frechet_mean(x, -1).man_dim == 1
    assert_close(
        ball.frechet_variance(x, None, 0), ball.frechet_variance(x, ball.frechet_mean(x), 0)
    )
    with pytest.raises(ValueError, match="cannot aggregate"):
        ball.frechet_mean(x, -2)


def test_windows_that_are_read_late_are_those_of_the_call():
    def windows_and_gradient(cls):
        ball = ball_of(cls).double()
        leaf = (0.2 * torch.randn(2, 3, 6, 7).double()).requires_grad_()
        windows = ball.unfold(ManifoldTensor(leaf.clone(), ball, 1), (2, 3), 2, 1, (1, 2))
        return windows, leaf

    (ours, leaf), (theirs, their_leaf) = map(windows_and_gradient, BALLS)
    with torch.no_grad():
        ours.manifold.c.value += 1
        assert_close(ours.tensor, theirs.tensor)
    gradients = [
        torch.autograd.grad(w.tensor.sum(), x) for w, x in [(ours, leaf), (theirs, their_leaf)]
    ]
    assert_close(*gradients)

    ball = ours.manifold
    image = ManifoldTensor(leaf.detach().clone(), ball, 1)
    early, late = ball.unfold(image, 2).tensor, ball.unfold(image, 2)
    image.tensor.zero_()
    assert_close(late.tensor, early)


def test_a_ball_pickled_under_the_packages_name_opens():
    saved = pickle.dumps(ball_of(PoincareBall), protocol=2)
    as_released = saved.replace(b"fmgnn_fast.hypll._ball\n", b"fmgnn_fast.hypll\n")
    assert as_released != saved
    assert type(pickle.loads(as_released)) is PoincareBall
