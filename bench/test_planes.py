"""Hyperplanes and means, and the models of other projects that are made of them."""

import itertools
from functools import cache, partial

import pytest
import torch
from harness import graphs
from harness.comparison import (
    Comparison,
    Contender,
    faster,
    memory_under,
    on_backends,
    time_within,
)
from test_manifolds import both_passes, draw
from torch_geometric.nn import GATConv

from fmgnn_fast import ops
from fmgnn_fast.app.experiments import timing
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.diagnostics import baselines, parity
from fmgnn_fast.nn import HGCNConv

MEANS = ("conformal_factor", "midpoint_from_sum", "frechet_mean")
OPS = ("plane_logits", "plane_point", "pair_logmap", *MEANS)


@cache
def parity_check(plan):
    def check():
        for op in OPS:
            case = parity.build(op, rows=5, width=plan.variants[0].width).rounded(torch.float32)
            errors = parity.errors(parity.evaluate(case.on(plan.device)), parity.expect(case))
            assert errors.pop("value") <= parity.VALUE_TOLERANCE, op
            assert max(errors.values()) <= parity.GRADIENT_TOLERANCE, op

    return check


def balls(plan):
    """Returns our ball, and geoopt's."""
    pytest.importorskip("geoopt")
    packages = map(pytest.importorskip, ("fmgnn_fast.geoopt", "geoopt"))
    return [package.PoincareBall().to(plan.device) for package in packages]


@pytest.mark.parametrize("rows", [20_000, 256])
def test_dist2plane(compare, plan, rows):
    (ours, theirs), many = balls(plan), rows > 256
    rows, columns = plan.pick(tiny=(12, 5), cpu=(rows, 100), gpu=(rows * (1 + 9 * many), 100))
    inputs = [draw(theirs, *call, plan) for call in (("x", rows), ("y", columns), ("o", columns))]

    def on(ball):
        return both_passes(lambda x, p, a: ball.dist2plane(x[:, None], p[None], a[None]), inputs)

    def by_matmul(x, p, a):
        return baselines.dist2plane(x, p, a, -1.0).abs()

    contenders = [
        *on_backends(plan.backends("plane_logits"), partial(on, ours)),
        Contender("matmul", "floor", lambda: both_passes(lambda x, p: x @ p.T, inputs[:2]), False),
        Contender("eager", "eager", lambda: both_passes(by_matmul, inputs)),
        Contender("geoopt", "geoopt", partial(on, theirs)),
    ]
    if many:
        backend = "eager" if plan.tiny else "inductor"
        compiled = torch.compile(by_matmul, fullgraph=True, dynamic=False, backend=backend)
        contenders.append(Contender("compiled", "compiled", lambda: both_passes(compiled, inputs)))
    about = f"`dist2plane` forward and backward, {plan.variants[0]}, N = {rows:,}, K = {columns}"
    targets = [faster(80, "geoopt"), faster(1.5, "compiled")] * many
    compare(Comparison(about, parity_check(plan), contenders, inputs, targets))


@pytest.mark.parametrize("shape", [(2000, 1, 100), (32, 128, 128)], ids=["pooling", "attention"])
def test_weighted_midpoint(compare, plan, shape):
    ours, theirs = balls(plan)
    batches, results, count = (2, 3, 4) if plan.tiny else shape
    points = draw(theirs, "x", batches * count, plan).unflatten(0, (batches, count))
    inputs = [points, torch.rand(batches, results, count, device=plan.device)]

    def on(ball):
        return both_passes(
            lambda x, w: ball.weighted_midpoint(x[:, None], w, reducedim=[2]), inputs
        )

    contenders = [
        *on_backends(plan.backends("conformal_factor"), partial(on, ours)),
        Contender(
            "eager", "eager", lambda: both_passes(partial(baselines.midpoint, k=-1.0), inputs)
        ),
        Contender("geoopt", "geoopt", partial(on, theirs)),
    ]
    about = (
        f"`weighted_midpoint` forward and backward, {plan.variants[0]}: "
        f"{batches:,} sets of {count} points, {results} of each"
    )
    compare(Comparison(about, parity_check(plan), contenders, inputs))


@pytest.mark.parametrize("shape", [(1, 32_768, 16), (8192, 4, 16)], ids=["batch norm", "pooling"])
def test_frechet_mean(compare, plan, shape):
    theirs = pytest.importorskip("hypll.manifolds.poincare_ball.math.stats")
    sets, count, width = (2, 3, 4) if plan.tiny else shape
    # Features after a ReLU: they lie to one side of the origin, and vary most in a few directions.
    features = torch.randn(sets, count, 4).relu() @ torch.randn(4, width)
    tangents = 0.4 * (features + torch.randn(sets, count, width)) / width**0.5
    inputs, c = [ops.expmap0(tangents.to(plan.device), -1.0)], torch.ones((), device=plan.device)

    def by(mean):
        return both_passes(lambda x: mean(x, None, -1.0), inputs)

    contenders = [
        *on_backends(plan.backends("frechet_mean"), partial(by, ops.frechet_mean)),
        Contender("midpoint", "floor", partial(by, ops.midpoint), same=False),
        Contender(
            "HypLL",
            "eager",
            lambda: both_passes(lambda x: theirs.frechet_mean(x, c, -1, 1), inputs),
        ),
    ]
    about = f"`frechet_mean` forward and backward: {sets:,} × {count:,} points, {width} wide"
    compare(Comparison(about, parity_check(plan), contenders, inputs))


@pytest.mark.parametrize("curvature", ["fixed", "learned"])
def test_hypll_mlp(compare, plan, curvature):
    pytest.importorskip("hypll")
    from hypll import nn, optim
    from hypll.manifolds.poincare_ball import Curvature, PoincareBall
    from hypll.tensors import TangentTensor

    from fmgnn_fast import hypll

    batch, *widths = (4, 9, 8, 8, 3) if plan.tiny else (256, 784, 256, 256, 10)
    x = torch.randn(batch, widths[0], device=plan.device) / widths[0] ** 0.5
    labels = torch.arange(batch, device=plan.device) % widths[-1]

    def stepper(linear, relu, optimizer, logits):
        torch.manual_seed(0)
        layers = [m for pair in itertools.pairwise(widths) for m in (linear(*pair), relu())]
        model = torch.nn.Sequential(*layers[:-1]).to(plan.device)
        optimizer = optimizer(model.parameters(), 1e-3)

        def step():
            loss = torch.nn.functional.cross_entropy(logits(model), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def hyperbolic(cls, nn, optim):
        ball = cls(Curvature(requires_grad=curvature == "learned"))

        def logits(model):
            return model(ball.expmap(TangentTensor(x, manifold=ball))).tensor

        layers = partial(nn.HLinear, manifold=ball), partial(nn.HReLU, ball)
        return stepper(*layers, optim.RiemannianAdam, logits)

    flat = partial(
        stepper, torch.nn.Linear, torch.nn.ReLU, torch.optim.Adam, lambda model: model(x)
    )
    contenders = [
        *on_backends(
            plan.backends("plane_logits"),
            partial(hyperbolic, hypll.PoincareBall, hypll.nn, hypll.optim),
        ),
        Contender("flat MLP", "torch", flat, same=False),
        Contender("our ball alone", "torch", partial(hyperbolic, hypll.PoincareBall, nn, optim)),
        Contender("HypLL", "eager", partial(hyperbolic, PoincareBall, nn, optim)),
    ]
    about = f"A step of a HypLL MLP, widths {widths}, batch {batch}, {curvature} curvature"
    targets = [faster(3, "HypLL"), time_within(2, "flat MLP")]
    compare(Comparison(about, parity_check(plan), contenders, [x], targets))


class TwoLayers(torch.nn.Module):
    def __init__(self, conv, *widths):
        super().__init__()
        self.first, self.second = (conv(*pair) for pair in itertools.pairwise(widths))

    def forward(self, x, edges):
        return self.second(self.first(x, edges).relu(), edges)


@pytest.mark.parametrize("hidden", [16, 64])
def test_hgcn(compare, plan, hidden):
    """A step of HGCN against one of a GAT.

    All take dense features, since `GATConv` has no use for sparse ones.
    """
    data, about = graphs.load("PubMed", plan, torch.float32)
    x, classes = data.x.to_dense(), int(data.y.max()) + 1

    def stepper(conv, edges):
        torch.manual_seed(0)
        model = TwoLayers(conv, x.shape[1], hidden, classes).to(plan.device)
        return timing.classification_step(model, (x, edges), data.y, Settings())

    conv = partial(
        HGCNConv, attention=True, local_aggregation=True, learn_curvature=True, cached=True
    )
    contenders = [
        *on_backends(plan.backends("pair_logmap"), partial(stepper, conv, data.edge_index)),
        Contender("GAT", "pyg", partial(stepper, GATConv, data.edge_index), same=False),
    ]
    about = f"A step of HGCN with attention and local aggregation, {hidden} wide, on {about}"
    targets = [memory_under(1), time_within(1, "GAT")]
    compare(Comparison(about, parity_check(plan), contenders, [x, data.edge_index], targets))
