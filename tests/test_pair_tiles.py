"""The CPU's all-pairs tiles on points that lie close together, or on top of each other."""

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import ops
from fmgnn_fast.diagnostics import parity

pytestmark = pytest.mark.only("cpu")


@pytest.mark.parametrize("op", ["lorentz_space_cdist", "lorentz_space_contrastive_loss"])
@pytest.mark.parametrize("clusters", [1, 20], ids=["in double", "pair by pair"])
@pytest.mark.parametrize("spread", [1e-1, 1e-4])
def test_crowded_points_keep_their_digits(cell, op, clusters, spread):
    """There are enough pairs that a sample decides how the close ones are measured."""
    centres = torch.randn(clusters, 5)
    x, y = centres[torch.randint(clusters, (2, 259))] + spread * torch.randn(2, 259, 5)
    y[3] = x[200]
    case = parity.Case(op, {"x": x, "y": y, "k": torch.tensor(-0.7, dtype=torch.float64)})
    found, expected = parity.evaluate(case), parity.expect(case)
    assert_close(found.pop("value").double(), expected.pop("value"), rtol=1e-5, atol=0)
    assert max(parity.errors(found, expected).values()) <= parity.GRADIENT_TOLERANCE


@pytest.mark.parametrize("k", [[-1.0], [1.0], [0.0, -1.0, 1.0]], ids=str)
@pytest.mark.parametrize("targets", [2, 70])
@pytest.mark.pairwise
def test_ranks_tie_equal_points_wherever_they_lie(cell, k, targets):
    """Each point has three copies, in other lanes and chunks. None is closer than another."""
    x, y = (torch.rand(11 + 101, len(k), 19, dtype=torch.float64) / 5).split([11, 101])
    pairs = torch.stack([torch.arange(11 * targets) // targets, torch.randint(101, [11 * targets])])
    distances = ops.product_cdist(x, y, k)
    closer = (distances[pairs[0]] < distances[tuple(pairs)][:, None]).sum(1)
    assert torch.equal(ops.ranks(x, y.repeat(3, 1, 1), pairs, k).long(), 1 + 3 * closer)


def test_ranks_add_up_the_columns_of_several_threads(cell):
    y, pairs = torch.rand(30_000, 4, dtype=torch.float64) / 3, torch.tensor([[0, 0], [5, 29_999]])
    distances, before = ops.dist(y[0], y, -1.0), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        found = ops.ranks(y, y, pairs, -1.0)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(found.long(), 1 + (distances < distances[pairs[1], None]).sum(1))
