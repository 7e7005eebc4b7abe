"""What must hold on the manifolds, whatever the reference says."""

import itertools

import pytest
import torch
from judge import GEOMETRIC_OPS, heavy
from torch.nn.functional import normalize

from fmgnn_fast import Graph, ops
from fmgnn_fast.diagnostics import parity

each_curvature = pytest.mark.parametrize("k", [-1.0, 1.0, *map(heavy, [-10.0, -1e-4, 0.0, 0.3])])


def vectors(cell, k, seed, largest=0.9):
    """32 rows, with `√|k| ‖v‖` spread by decades from 1e-6 to `largest`."""
    generator = torch.Generator().manual_seed(seed)
    norms = torch.logspace(-6, 0, 16, dtype=torch.float64)
    norms = torch.cat([norms, torch.linspace(0.1, 1, 16)])[torch.randperm(32, generator=generator)]
    directions = normalize(torch.randn(32, 7, generator=generator, dtype=torch.float64), dim=-1)
    return (largest / (abs(k) or 1) ** 0.5 * norms[:, None] * directions).to(cell.device)


def assert_equal(found, expected, atol=0.0):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=atol)


@each_curvature
def test_log_undoes_exp(cell, k):
    v = vectors(cell, k, 0, largest=5 if k < 0 else 1.5)
    assert_equal(ops.logmap0(ops.expmap0(v, k), k), v)


@each_curvature
def test_exp_travels_twice_the_norm(cell, k):
    v = vectors(cell, k, 0, largest=1.5)
    assert_equal(ops.dist(torch.zeros_like(v), ops.expmap0(v, k), k), 2 * v.norm(dim=-1))


@each_curvature
def test_left_cancellation(cell, k):
    x, y = vectors(cell, k, 0), vectors(cell, k, 1)
    assert_equal(ops.mobius_add(-x, ops.mobius_add(x, y, k), k), y, atol=1e-11)


@each_curvature
def test_the_sum_and_the_distance_follow_their_definitions(cell, k):
    x, y = vectors(cell, k, 0), vectors(cell, k, 1)
    xx, xy, yy = ((a * b).sum(-1, keepdim=True) for a, b in ((x, x), (x, y), (y, y)))
    total = ((1 - 2 * k * xy - k * yy) * x + (1 + k * xx) * y) / (1 - 2 * k * xy + k * k * xx * yy)
    assert_equal(ops.mobius_add(x, y, k), total)
    norm, root = total.norm(dim=-1), abs(k) ** 0.5
    half = (torch.atan if k > 0 else torch.atanh)(root * norm) / root if k else norm
    assert_equal(ops.dist(-x, y, k), 2 * half)


@each_curvature
def test_distance_is_a_metric_that_translation_keeps(cell, k):
    x, y, z = (vectors(cell, k, seed) for seed in range(3))
    xy = ops.dist(x, y, k)
    assert_equal(ops.dist(y, x, k), xy)
    assert (xy <= (ops.dist(x, z, k) + ops.dist(z, y, k)) * (1 + 1e-12)).all()
    moved = ops.dist(ops.mobius_add(z, x, k), ops.mobius_add(z, y, k), k)
    assert_equal(moved, xy, atol=1e-11)


@pytest.mark.parametrize("k", [None, -1.0, 1.0])
def test_the_three_distance_ops_agree(cell, k):
    x = vectors(cell, 1, 0)[:9]
    pairs = torch.cartesian_prod(*[torch.arange(9, device=cell.device)] * 2).T
    distances = ops.dist(x[:, None], x, k)
    assert_equal(ops.cdist(x, x, k), distances)
    assert_equal(ops.pair_sqdist(x, pairs, k), distances.flatten().square())


def test_no_curvature_is_half_of_zero_curvature(cell):
    x, y = vectors(cell, 1, 0), vectors(cell, 1, 1)
    assert_equal(ops.dist(x, y), (x - y).norm(dim=-1))
    assert_equal(ops.dist(x, y, 0.0), 2 * (x - y).norm(dim=-1))


@pytest.mark.parametrize("op", GEOMETRIC_OPS)
@pytest.mark.parametrize("k", [-1e-12, heavy(1e-12)])
def test_values_and_gradients_are_continuous_through_flat_space(cell, op, k):
    case = parity.build(op, k=(0.0, 0.0) if op in parity.MANIFOLD_OPS else 0.0).on(cell.device)
    flat = parity.evaluate(case)
    for name, nearby in parity.evaluate(case.replace(k=case.arguments["k"] + k)).items():
        torch.testing.assert_close(nearby, flat[name], rtol=1e-6, atol=1e-6)


def shortened(v, k, in_ball, on_sphere):
    if k == 0:
        return v
    longest = (in_ball if k < 0 else on_sphere) / abs(k) ** 0.5
    return v * (longest / v.norm(dim=-1, keepdim=True)).clamp_max(1)


def lift(v, k):
    return ops.expmap0(shortened(v, k, 2, 1), k)


def cap(x, k):
    return ops.expmap0(shortened(ops.logmap0(x, k), k, 2.1, 1.1), k)


def move(x, v, k):
    return cap(ops.mobius_add(x, ops.expmap0(shortened(v, k, 1, 0.4), k), k), k)


@pytest.mark.heavy
@pytest.mark.parametrize("op", ["fuse", "fuse_tangent"])
def test_fusion_is_its_steps_one_by_one(cell, op):
    k = (0.0, -2.0, 0.5, -1.0)
    case = parity.build(op, k=k).on(cell.device)
    lam, bias = case.arguments["lam"], case.arguments.get("bias")
    h = [
        cap(x, k[m]) if op == "fuse" else move(lift(x, k[m]), bias, k[m])
        for m, x in enumerate(case.first.unbind(1))
    ]
    f = list(h)
    for m, n in itertools.permutations(range(len(k)), 2):
        f[m] = move(f[m], lam[n, m] * ops.logmap0(h[n], k[n]), k[m])
    expected = f if op == "fuse" else list(map(ops.logmap0, f, k))
    assert_equal(case.call(), torch.stack(expected, 1), atol=1e-12)


@pytest.mark.op("coreset_readout")
@pytest.mark.parametrize("attention", ["centered", heavy("paper"), heavy("mean")])
def test_the_readout_is_its_steps_one_by_one(cell, attention):
    case = parity.build("coreset_readout").replace(attention=attention).on(cell.device)
    v, coreset, curvatures = (case.arguments[name] for name in ("v", "coreset", "k"))
    rows = [
        ops.cdist(lift(v[:, m], k), lift(coreset, k), k) for m, k in enumerate(curvatures.tolist())
    ]
    distances = torch.stack(rows, 1)
    if attention == "centered":
        distances -= distances.mean(2, keepdim=True)
    weights = torch.einsum("nmj,nlj->nml", distances, distances).div(len(coreset) ** 0.5).softmax(2)
    expected = distances if attention == "mean" else weights @ distances
    assert_equal(case.call(), expected.mean(1), atol=1e-11)


@pytest.mark.op("aggregate")
def test_aggregate_is_the_product_with_the_adjacency_matrix(cell):
    edge_index = torch.tensor([[2, 0, 1, 0, 0], [0, 3, 0, 3, 1]], device=cell.device)
    weights = torch.tensor([1.0, 2, 3, 4, 5], device=cell.device)
    adjacency = torch.tensor([[0.0, 3, 1], [5, 0, 0], [0, 0, 0], [6, 0, 0]], device=cell.device)
    identity = torch.eye(3, device=cell.device)
    graph = Graph.from_edge_index(edge_index, (3, 4), weights)
    assert torch.equal(ops.aggregate(identity, graph), adjacency)
    assert torch.equal(ops.aggregate(identity, graph, -weights), -adjacency)
