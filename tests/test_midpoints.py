"""Midpoints, and HGCN's attention and local aggregation, against their definitions."""

import math

import pytest
import torch
from judge import assert_parity
from torch.nn.functional import normalize
from torch.testing import assert_close

from fmgnn_fast import Graph, ops, use_backend
from fmgnn_fast.diagnostics.parity import build
from fmgnn_fast.nn import HGCNConv
from fmgnn_fast.ops._rows import row_op

F32, F64 = torch.float32, torch.float64
on_kernels = pytest.mark.only("reference", "cpu", "triton")
each_curvature = pytest.mark.parametrize("k", [-1.4, 0.0, 0.6])


def square(x):
    return x.square().sum(-1, keepdim=True)


def graph_of(matrix):
    """`matrix[i, j]` weighs the edge from j to i."""
    targets, sources = matrix.nonzero().T
    edges, weights = torch.stack([sources, targets]), matrix[targets, sources]
    order = torch.randperm(len(weights))
    return Graph.from_edge_index(edges[:, order], matrix.T.shape, weights[order])


def sparse_matrix(*shape):
    return (torch.rand(shape, dtype=F64) - 0.5).relu() + 0.1 * torch.eye(*shape)


def assert_same_with_gradients(found, expected, leaves):
    assert_close(found, expected, atol=1e-11, rtol=1e-11)
    gradients = (torch.autograd.grad(y.sin().sum(), leaves) for y in (found, expected))
    assert_close(*gradients, atol=1e-10, rtol=1e-10)


@on_kernels
@each_curvature
@pytest.mark.parametrize("form", ["dense", "graph"])
def test_midpoints_are_einsteins(cell, k, form):
    given = 0.15 * torch.randn(9, 4, dtype=F64), sparse_matrix(6, 9), torch.tensor(k, dtype=F64)
    x, matrix, k = leaves = [tensor.to(cell.device).requires_grad_() for tensor in given]
    klein = 2 * x / (1 - k * square(x))
    shares = matrix * (matrix > 0 if form == "graph" else 1) * (1 + k * square(klein)).rsqrt().T
    mean = shares @ klein / shares.sum(1, keepdim=True)
    expected = mean / (1 + (1 + k * square(mean)).sqrt())
    found = ops.midpoint(x, graph_of(matrix) if form == "graph" else matrix, k)
    assert_same_with_gradients(found, expected, leaves)


@each_curvature
def test_the_midpoint_of_two_points_halves_their_distance(k):
    x = 0.2 * torch.randn(7, 2, 3, dtype=F64)
    middle, half = ops.midpoint(x, None, k), ops.dist(*x.unbind(1), k) / 2
    assert_close(ops.dist(middle[:, None], x, k), half[:, None].expand(7, 2))
    assert_close(ops.midpoint(x, x.new_full((2,), 3.0), k), middle)


@on_kernels
@each_curvature
def test_a_node_with_no_edges_goes_to_the_origin(cell, k):
    x = (0.2 * torch.randn(3, 2, 4, device=cell.device)).requires_grad_()
    graph = Graph.from_edge_index(torch.tensor([[2], [1]], device=cell.device), 3)
    found = ops.midpoint(x, graph, k)
    assert not found[::2].any()
    assert_close(found[1], x[2])
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


@on_kernels
def test_close_points_on_the_rim_keep_their_midpoint(cell):
    x = 0.996 * normalize(torch.randn(50, 1, 8) + 1e-4 * torch.randn(50, 4, 8), dim=-1)
    found, expected = (ops.midpoint(x.to(cell.device, dtype), None, -1.0) for dtype in (F32, F64))
    assert_close(found.double(), expected, atol=5e-7, rtol=0)


@pytest.mark.compiled(slow=True)
@pytest.mark.op("pair_logmap")
@pytest.mark.parametrize("apart", [0.0, 1e-6, 1e-3])
@pytest.mark.parametrize("k", [-1.0, 1.0])
def test_logarithms_of_equal_and_close_points(cell, apart, k):
    x = build("pair_logmap", k=k).first
    points, pairs = torch.cat([x, x + apart * x.roll(1, 1)]), torch.arange(38).view(2, 19)
    assert_parity(build("pair_logmap", k=k).replace(x=points, pairs=pairs).rounded(F32), cell)


def hgcn(conv, x, matrix):
    """As the paper has it, with a vector for each pair of nodes."""
    k, count = conv.k, len(matrix)
    with use_backend("reference"):
        states = conv.transform(x)
        if conv.attention:
            both = torch.cat(torch.broadcast_tensors(states[:count, None], states[None]), -1)
            matrix = matrix * conv.att(both)[..., 0].sigmoid()
        if not conv.local_aggregation:
            return matrix @ states
        points = ops.expmap0(states, k)
        logs = row_op("logmap", points[:count, None], points[None], k=k)
        moved = row_op("expmap", points[:count], (matrix[..., None] * logs).sum(1), k=k)
        return ops.logmap0(moved, k)


def local_conv(attention=True, local_aggregation=True, **settings):
    conv = HGCNConv(5, 3, attention=attention, local_aggregation=local_aggregation, **settings)
    conv.bias.detach().normal_(std=0.1)
    return conv.double()


@on_kernels
@each_curvature
@pytest.mark.parametrize(("attention", "local"), [(True, False), (False, True), (True, True)])
def test_hgcn_follows_its_definition(cell, k, attention, local):
    conv = local_conv(attention, local, curvature=k, learn_curvature=True).to(cell.device)
    given = 0.3 * torch.randn(8, 5, dtype=F64), sparse_matrix(8, 8)
    x, matrix = leaves = [tensor.to(cell.device).requires_grad_() for tensor in given]
    expected = hgcn(conv, x, matrix * (matrix > 0))
    assert_same_with_gradients(conv(x, graph_of(matrix)), expected, [*leaves, *conv.parameters()])


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e3])
def test_local_aggregation_in_float32_from_the_origin_to_the_rim(scale):
    conv, matrix = local_conv().float(), normalize(sparse_matrix(40, 40), p=1).float()
    x = (scale * torch.randn(40, 5)).requires_grad_()
    found = conv(x, graph_of(matrix))
    assert_close(found, hgcn(conv, x, matrix), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


def test_local_aggregation_on_blocks_and_slices():
    conv, x, matrix = local_conv(), torch.randn(8, 5, dtype=F64), sparse_matrix(8, 8)
    whole, start, targets = conv(x, graph_of(matrix)), conv.transform(x), torch.tensor([6, 2, 3])
    assert_close(conv(x, [graph_of(matrix[:4])]), whole[:4])
    assert_close(conv.hop(start, start, graph_of(matrix[targets]), targets), whole[targets])


def test_local_aggregation_in_a_half_and_under_autocast():
    conv, x, edges = local_conv().float(), 0.3 * torch.randn(8, 5), torch.randint(8, (2, 20))
    expected = conv(x, edges).bfloat16()
    with torch.autocast("cpu"):
        assert_close(conv(x, edges), expected, atol=0.02, rtol=0)
    assert_close(conv.bfloat16()(x.bfloat16(), edges), expected, atol=0.02, rtol=0)


@on_kernels
def test_a_nan_reaches_only_the_midpoints_that_it_is_part_of(cell):
    x = 0.1 * torch.randn(3, 4, device=cell.device)
    x[0, 1] = math.nan
    graph = Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 1, 2]], device=cell.device), 3)
    found = ops.midpoint(x, graph, -1.0).isnan()
    assert found.sum(1).tolist() == [0, 4, 0]


def test_bad_input():
    with pytest.raises(ValueError, match=r"weights must .*one for each point"):
        ops.midpoint(torch.ones(3, 4), torch.ones(4), -1.0)
    with pytest.raises(ValueError, match=r"x must .*\[..., N, d\]"):
        ops.midpoint(torch.ones(4), None, -1.0)
    with pytest.raises(ValueError, match="bipartite"):
        local_conv().float()((torch.ones(3, 5), torch.ones(2, 5)), torch.tensor([[2], [1]]))
