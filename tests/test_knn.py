"""`ops.knn` against a sort of all distances."""

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import ops
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.measure import track_memory


@pytest.mark.parametrize("k", [None, -1.0])
@pytest.mark.parametrize("count", [0, 3, 30])
def test_knn_matches_a_sort(cell, k, count):
    case = parity.build("cdist", rows=6, columns=30).on(cell.device)
    x, y = case.first.view(2, 3, -1).requires_grad_(), case.arguments["y"].requires_grad_()
    found, expected = ops.knn(x, y, count, k), ops.cdist(x, y, k).topk(count, largest=False)
    assert torch.equal(found.indices, expected.indices)
    outs = found.distances, expected.values
    assert_close(*[(out, torch.autograd.grad(out.square().sum(), (x, y))) for out in outs])


def test_knn_holds_no_table_of_all_distances():
    x = torch.rand(6000, 4)
    with track_memory(x.device) as memory:
        nearest = ops.knn(x, x, 2)
    assert memory.peak < 6000**2 * 4 / 10
    assert torch.equal(nearest.indices[:, 0], torch.arange(6000))
    assert not nearest.distances[:, 0].any()


def test_knn_ranks_halves_before_rounding():
    y = torch.tensor([[1.0, 0.02], [1.0, 0.01], [1.0, 0.03]]).bfloat16()
    assert ops.knn(torch.zeros(2).bfloat16(), y, 3).indices.tolist() == [1, 0, 2]


def test_knn_of_no_points():
    assert ops.knn(torch.ones(0, 2), torch.ones(3, 2), 2).distances.shape == (0, 2)


@pytest.mark.parametrize(
    ("y", "count", "message"),
    [((3, 2), 4, "count must be from"), ((3, 2), 1.0, "count must be an"), ((3, 5), 1, "y must")],
)
def test_bad_input_to_knn_is_named(y, count, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.knn(torch.ones(2, 2), torch.ones(y), count)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_knn_sums_a_half_gradient_before_it_rounds(dtype):
    x, y = torch.ones(3000, 1, dtype=dtype), torch.zeros(1, 1, dtype=dtype, requires_grad=True)
    ops.knn(x, y, 1).distances.sum().backward()
    assert y.grad == torch.tensor(-3000, dtype=dtype)  # a sum in float16 would stall at -2048
