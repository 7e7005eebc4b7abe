"""Sums of a million terms in float32: over points, over a hub's edges, and in gradients."""

import pytest
import torch
from public_calls import LAYERS, METHODS, OPS, answers, as_leaves, example
from torch.nn.functional import normalize
from torch.testing import assert_close

from fmgnn_fast import Graph, ops
from fmgnn_fast.diagnostics.parity import GRADIENT_TOLERANCE, VALUE_TOLERANCE

MILLION = 10**6
QUICK = ["ops.midpoint", "ops.cdist"]
# One gradient of each is torch's own matmul, which rounds as it does in `torch.nn.Linear`.
BY_TORCHS_MATMUL = {
    ("nn.LorentzLinear", "n"),
    ("geoopt.Stereographic.mobius_matvec", "n"),
    ("ops.dist2plane", "m"),
    ("geoopt.Stereographic.dist2plane", "m"),
}
# All their gradients end in `torch.nn.Embedding`'s backward pass, which adds the rows one by one.
# So only their values are ours to judge here. The gradients of their ops have cases of their own.
BY_TORCHS_EMBEDDING = ("nn.RotH", "nn.AttH", "nn.MuRP")
# These gradients are sums in torch's own convolution or BLAS, as those of `torch.nn.Conv2d` are.
BY_TORCHS_CONV = {
    "nn.PoincareConv2d": ["weight"],
    "nn.LorentzConv2d": ["weight", "time_weight", "bias"],
}


def long_cases():
    """The size m is long only where the first input's gradient, or the result, sums over it."""
    for name in *OPS, *LAYERS, *METHODS:
        yield pytest.param(name, "n", marks=[pytest.mark.slow] * (name not in QUICK))
        if any(word in name for word in ("cdist", "dist2plane", "of weights", "lorentz.attention")):
            yield pytest.param(name, "m", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "long"), list(long_cases()))
def test_float32_agrees_with_float64(name, long):
    module, inputs = example(name, **{"n": 3, "m": 3, long: MILLION})
    if name == "nn.HGCNConv with both options":
        # A hub's normalised sum would end on the rim, whose margin depends on the dtype.
        x, edges = inputs
        inputs = x, Graph.from_edge_index(edges, len(x), 1 / edges[1].bincount()[edges[1]])
    for parameter in BY_TORCHS_CONV.get(name, ()):
        module.get_parameter(parameter).requires_grad_(False)
    found = answers(module, inputs)
    wide = [as_leaves([x], torch.float64)[0] if torch.is_tensor(x) else x for x in inputs]
    right = answers(module.double(), wide)
    if name.startswith(BY_TORCHS_EMBEDDING):
        found, right = found[:1], right[:1]
    bars = [VALUE_TOLERANCE] + [GRADIENT_TOLERANCE] * (len(right) - 1)
    if (name, long) in BY_TORCHS_MATMUL:
        bars[1:] = [3e-3] * (len(right) - 1)
    errors = [
        ((a - b).abs().max() / b.abs().max().clamp_min(1)).item()
        for a, b in zip(found, right, strict=True)
    ]
    assert all(error <= bar for error, bar in zip(errors, bars, strict=True)), errors


@pytest.mark.only("reference", "cpu")
def test_the_sum_at_a_hub(cell):
    sources = torch.arange(MILLION)
    graph = Graph.from_edge_index(torch.stack([sources, 0 * sources]), (MILLION, 1))
    total = ops.aggregate(torch.full((MILLION, 1), 0.1), graph)
    assert abs(total.item() / (0.1 * MILLION) - 1) < VALUE_TOLERANCE


def on_a_graph(x):
    sources = torch.arange(len(x))
    return ops.midpoint(
        x, Graph.from_edge_index(torch.stack([sources, 0 * sources]), (len(x), 1)), -1.0
    )[0]


def by_geoopt(x):
    pytest.importorskip("geoopt")
    from fmgnn_fast.geoopt import PoincareBall

    return PoincareBall().weighted_midpoint(x, torch.rand(len(x)))


def by_hypll(x):
    tensors = pytest.importorskip("hypll.tensors")
    from hypll.manifolds.poincare_ball import Curvature

    from fmgnn_fast.hypll import PoincareBall

    ball = PoincareBall(Curvature(1.0, constraining_strategy=torch.clone))
    return ball.midpoint(tensors.ManifoldTensor(x, ball, 1)).tensor


MIDPOINTS = {
    "no weights": lambda x: ops.midpoint(x, None, -1.0),
    "weights": lambda x: ops.midpoint(x, torch.full((len(x),), 0.1), -1.0),
    "a matrix": lambda x: ops.midpoint(x, torch.rand(5, len(x)), -1.0)[4],
    "a graph": on_a_graph,
    "geoopt": by_geoopt,
    "hypll": by_hypll,
}


@pytest.mark.parametrize("form", MIDPOINTS)
@pytest.mark.parametrize("count", [1, 1000, MILLION])
def test_the_midpoint_of_close_points_by_the_rim(form, count):
    center = 0.99 * normalize(torch.randn(3), dim=0)
    x = center + 1e-5 * (torch.rand(count, 3) - 0.5)
    assert_close(MIDPOINTS[form](x), x.double().mean(0).float(), rtol=0, atol=1e-6)
