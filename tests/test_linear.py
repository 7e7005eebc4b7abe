"""The layers' dense product on `cpu`, and what the layers keep for backward."""

import pytest
import torch
import torch.nn.functional as F

from fmgnn_fast import Graph, ops
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.ops._linear import linear

on_cpu = pytest.mark.only("cpu")


def results(function, x, weight, needs=(True, True)):
    x, weight = (
        t.detach().requires_grad_(need) for t, need in zip((x, weight), needs, strict=True)
    )
    value = function(x, weight)
    incoming = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
    leaves = {name: t for name, t in {"x": x, "weight": weight}.items() if t.requires_grad}
    gradients = torch.autograd.grad(value, list(leaves.values()), incoming.to(value.dtype))
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}


def operands(rows, inputs, outputs):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(size, inputs, generator=generator) for size in (rows, outputs))


@on_cpu
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    "shape", [(0, 5, 3), (1, 1, 1), (19, 13, 7), (33, 100, 16), (3001, 64, 64), (18, 250, 130)]
)
def test_it_equals_torch(cell, shape, needs, relu):
    x, weight = operands(*shape)

    def kernel(x, weight):
        value = linear(x, weight, relu)
        assert value.grad_fn.name() == "LinearBackward"
        return value

    expected = results(
        lambda x, w: F.linear(x.relu() if relu else x, w), x.double(), weight.double(), needs
    )
    errors = parity.errors(results(kernel, x, weight, needs), expected)
    assert max(errors.values()) < parity.VALUE_TOLERANCE


@on_cpu
def test_strided_operands_and_an_expanded_gradient(cell):
    x, weight = (t.requires_grad_() for t in operands(40, 32, 16))
    found, expected = (
        torch.autograd.grad(product(x[::2, :16], weight[:, :16].T).sum(), (x, weight))
        for product in (linear, F.linear)
    )
    torch.testing.assert_close(found, expected)


@on_cpu
def test_the_relu_keeps_a_nan_in_its_row(cell):
    x, weight = operands(20, 13, 7)
    x[4, 2] = torch.nan
    assert linear(x, weight, True).isnan().sum(1).tolist() == [7 * (r == 4) for r in range(20)]


@on_cpu
def test_second_derivatives(cell):
    def penalty(product):
        x, weight = (t.requires_grad_() for t in operands(9, 5, 3))
        (slope,) = torch.autograd.grad(product(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    expected = penalty(lambda x, weight: F.linear(x.relu(), weight))
    torch.testing.assert_close(penalty(lambda x, weight: linear(x, weight, True)), expected)


@pytest.mark.only("cpu", "triton")
def test_aggregate_keeps_no_rows_for_constant_weights(cell):
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]], device=cell.device), 3)
    x = torch.ones(3, 50, device=cell.device, requires_grad=True)
    out = ops.aggregate(x, graph)
    saved = [one for one in out.grad_fn.saved_tensors if one is not None]
    assert all(one.untyped_storage().nbytes() < x.nbytes for one in saved)
    assert torch.autograd.grad(out.sum(), x)[0][:, 0].tolist() == [1, 1, 0]
