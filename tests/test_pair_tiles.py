"""The CPU's all-pairs tiles on points that lie close together, or on top of each other."""

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import ops, use_backend
from fmgnn_fast.diagnostics import parity

pytestmark = pytest.mark.only("cpu")


def assert_right(op, x, y, k):
    case = parity.Case(op, {"x": x, "y": y, "k": torch.tensor(k, dtype=torch.float64)})
    found, expected = parity.evaluate(case), parity.expect(case)
    assert_close(found.pop("value").double(), expected.pop("value"), rtol=1e-5, atol=0)
    assert max(parity.errors(found, expected).values()) <= parity.GRADIENT_TOLERANCE


@pytest.mark.parametrize("op", ["lorentz_space_cdist", "lorentz_space_contrastive_loss"])
@pytest.mark.parametrize("clusters", [1, 20], ids=["in double", "pair by pair"])
@pytest.mark.parametrize("spread", [1e-1, 1e-4])
def test_crowded_points_keep_their_digits(cell, op, clusters, spread):
    """There are enough pairs that a sample decides how the close ones are measured."""
    centres = torch.randn(clusters, 5)
    x, y = centres[torch.randint(clusters, (2, 259))] + spread * torch.randn(2, 259, 5)
    y[3] = x[200]
    assert_right(op, x, y, -0.7)


def clustered(clusters, spread, rows, width):
    """Two sets of points around the same centres, whose norms are about 1/2."""
    centres = torch.randn(clusters, width)[torch.randint(clusters, (2, rows))]
    return (centres + spread * torch.randn(2, rows, width)) / (2 * width**0.5)


@pytest.mark.parametrize("op", ["cdist", "lorentz_space_cdist"])
@pytest.mark.parametrize("clusters", [1, 2, 9], ids=["centered", "in panels", "listed"])
@pytest.mark.parametrize("spread", [1e-1, 1e-3])
@pytest.mark.pairwise
def test_wide_clusters_keep_their_digits(cell, op, clusters, spread):
    x, y = clustered(clusters, spread, 259, 19)
    y[3], x[7] = x[200], 0
    assert_right(op, x, y, -0.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [20, 64])
def test_cdist_of_a_set_with_itself_is_exactly_symmetric(cell, width, dtype):
    """SciPy's `squareform` insists on it. Some points are close to most others, and some to few."""
    along = torch.tensor([0.2, 0.3, 0.45, 0.3, -0.3]).repeat(25)[:, None]
    along[62] = -0.3  # the middle point then makes no good center
    x = (along + 0.01 * torch.randn(125, width, dtype=dtype)) / width**0.5
    distances = ops.cdist(x, x, -1.0)
    assert torch.equal(distances, distances.T)


@pytest.mark.parametrize("clusters", [1, 2, 9])
def test_a_row_of_cdist_depends_on_no_other_row(cell, clusters):
    x, y = clustered(clusters, 0.05, 70, 33)
    alone = torch.cat([ops.cdist(row, y, -1.0) for row in x.split(1)])
    assert torch.equal(ops.cdist(x, y, -1.0), alone)


def test_whole_numbers_far_from_the_origin_tie_exactly(cell):
    x, y = 1000.0 + torch.randint(2, (2, 50, 40))
    squares, distances = (x[:, None] - y).square().sum(2), ops.cdist(x, y, 0.0)
    assert all(len(distances[squares == square].unique()) == 1 for square in squares.unique())


@pytest.mark.parametrize("k", [-1e12, -3.0, -1e-12, 0.0, 1e-12, 0.3])
def test_distances_of_all_sizes_are_right_to_the_last_bits(cell, k):
    """They cross every piece of the polynomials, and both ends of the ball's table."""
    angles = torch.cat([torch.logspace(-6, 0, 300), torch.linspace(1, 7 if k < 0 else 1.2, 300)])
    y = (angles.tanh() if k < 0 else angles.tan())[:, None] / (abs(k) or 1) ** 0.5
    x = -y[::25] if k < 0 else torch.zeros(1, 1)
    with use_backend("reference"):
        expected = ops.cdist(x.double(), y.double(), k)
    assert_close(ops.cdist(x, y, k).double(), expected, rtol=5e-7, atol=0)


@pytest.mark.parametrize("queries", [1, 3, 4, 17])
@pytest.mark.parametrize("k", [-1.0, 1.0])
@pytest.mark.pairwise
def test_the_screen_keeps_neighbours_at_the_rim(cell, queries, k):
    """There the rounding of a norm in float32 changes a distance most."""
    points = torch.nn.functional.normalize(1 + 0.01 * torch.randn(queries + 900, 21))
    x, y = (points * (1 - 2e-6 * (1 + torch.rand(len(points), 1)))).split([queries, 900])
    with use_backend("reference"):
        expected = ops.knn(x.double(), y.double(), 5, k).indices
    assert torch.equal(ops.knn(x, y, 5, k).indices, expected)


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
