"""`ops.knn` and `lorentz.knn` against a sort of all distances."""

import math

import pytest
import torch
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted
from torch.testing import assert_close

from fmgnn_fast import lorentz, ops, use_backend
from fmgnn_fast.diagnostics.measure import track_memory

pytestmark = pytest.mark.op("nearest")
SPACES = {
    "euclidean": (ops, None),
    "flat": (ops, 0.0),
    "ball": (ops, -1.0),
    "sphere": (ops, 1.0),
    "lorentz": (lorentz, -0.7),
}
each_space = pytest.mark.parametrize("space", SPACES)


def points(cell, rows, columns, width=5, dtype=torch.float64):
    both = (torch.rand(rows + columns, width, dtype=dtype) - 0.5) * 1.8 / width**0.5
    return both.to(cell.device).split([rows, columns])


def by_sort(space, x, y, count, bias=0):
    module, k = SPACES[space]
    with use_backend("reference"):
        found = (module.cdist(x.double(), y.double(), k) + bias).sort(stable=True)
    return found.indices[..., :count], found.values[..., :count].to(x.dtype)


def search(space, x, y, count, **options):
    module, k = SPACES[space]
    return tuple(module.knn(x, y, count, k, **options))


@pytest.mark.compiled
@each_space
@pytest.mark.parametrize("count", [0, 3, 30])
@pytest.mark.parametrize("biased", [False, True])
def test_knn_matches_a_sort(cell, space, count, biased):
    x, y = (p.clone().requires_grad_() for p in points(cell, 6, 30))
    bias = torch.randn_like(y[:, 0]).requires_grad_() if biased else None
    found = search(space, x.view(2, 3, -1), y, count, bias=bias)
    expected = by_sort(space, x.view(2, 3, -1), y, count, 0 if bias is None else bias)
    assert_close(found, expected)
    leaves = [x, y, bias][: 2 + biased]
    assert_close(*[torch.autograd.grad(out[1].square().sum(), leaves) for out in (found, expected)])


@pytest.mark.only("cpu")
@pytest.mark.pairwise
@each_space
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("kind", ["spread", "biased", "tight", "huge", "tiny"])
def test_the_screen_drops_no_neighbor(cell, space, width, kind):
    """In float32 a matrix product keeps no digit of tight points, and squares leave its range."""
    x, y = points(cell, 19, 700, width, torch.float32)
    bias = torch.randn(700) if kind == "biased" else None
    if kind == "tight":
        x, y = (x[0] + 1e-4 * p for p in (x, y))
    scale = {"tiny": 1e-24, "huge": {"ball": 1, "sphere": 300, "lorentz": 1e8}.get(space, 4e19)}
    x, y = (p * scale.get(kind, 1) for p in (x, y))
    expected = by_sort(space, x, y, 7, 0 if bias is None else bias)
    assert torch.equal(search(space, x, y, 7, bias=bias)[0], expected[0])


@pytest.mark.only("cpu")
@pytest.mark.parametrize(("rows", "columns"), [(1, 40_000), (300, 900)])
def test_threads_change_no_neighbor(cell, rows, columns):
    """One row has its columns cut among the threads, and every point has copies in other parts."""
    x, y = points(cell, rows, columns // 4, 20, torch.float32)
    y, before = y.repeat(4, 1), torch.get_num_threads()
    first = by_sort("ball", x, y[: columns // 4], 3)[0]
    expected = (first[..., None] + columns // 4 * torch.arange(4)).flatten(1)[:, :10]
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            assert torch.equal(ops.knn(x, y, 10, -1.0).indices, expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.compiled
@pytest.mark.parametrize("space", ["ball", "lorentz"])
def test_nan_comes_after_infinity_and_before_the_padding(cell, space):
    y = torch.tensor([[math.nan], [0.1], [0.3], [0.2], [0.05], [0.2]], device=cell.device)
    bias = y.new_tensor([0, math.inf, 0, 0, 0, 0])
    exclude = torch.tensor([[0, 0], [4, 4]], device=cell.device)
    indices, distances = search(space, y.new_zeros(1), y, 6, bias=bias, exclude=exclude)
    assert indices.tolist() == [3, 5, 2, 1, 0, -1]
    assert_close(distances[3:], y.new_tensor([math.inf, math.nan, math.inf]), equal_nan=True)


@pytest.mark.compiled
def test_a_point_with_a_nan_spoils_only_its_own_row(cell):
    x, y = points(cell, 3, 40, dtype=torch.float32)
    x[1, 2] = math.nan
    found = ops.knn(x, y, 4, -1.0)
    assert_close(tuple(one[::2] for one in found), by_sort("ball", x[::2], y, 4))
    assert found.indices[1].tolist() == [0, 1, 2, 3]
    assert found.distances[1].isnan().all()


@pytest.mark.compiled
def test_knn_takes_strides_halves_and_an_empty_exclude(cell):
    x, y = points(cell, 5, 40, 6, torch.float32)
    x, y, bias = x[:, ::2], y.T.contiguous().T[:, ::2].bfloat16(), y.half()[:, 0]
    nothing = torch.empty(2, 0, dtype=torch.int32, device=cell.device)
    found = search("ball", x, y, 4, bias=bias, exclude=nothing)
    assert_close(found, by_sort("ball", x, y, 4, bias))


def test_knn_gathers_a_part_of_the_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("fmgnn_fast.ops._knn._CPU_GATHER", 40)
    x, y = torch.rand(9, 3) / 2, torch.rand(20, 3) / 2
    assert_close(search("ball", x, y, 4), by_sort("ball", x, y, 4))


@on_stand_in_gpu
def test_knn_never_waits_for_a_gpu():
    x, y, bias = torch.rand(4, 3) / 2, torch.rand(9, 3) / 2, torch.rand(9)
    good, bad = torch.tensor([[0, 3], [8, 2]]), torch.tensor([[0, 3], [9, 2]])
    expected = ops.knn(x, y, 8, -1.0, exclude=good, bias=bias)
    x, y, bias, good, bad = (tensor.cuda() for tensor in (x, y, bias, good, bad))
    with counted() as counts:
        found, refused = (ops.knn(x, y, 8, -1.0, exclude=e, bias=bias) for e in (good, bad))
    assert not counts.waits, counts
    assert_close(tuple(found), tuple(expected), check_device=False)
    assert (refused.indices == -1).all()
    assert refused.distances.isnan().all()


def test_knn_under_vmap():
    x, y = torch.rand(2, 4, 3) / 2, torch.rand(2, 9, 3) / 2
    found = torch.vmap(lambda x, y: search("ball", x, y, 3))(x, y)
    assert_close(found, by_sort("ball", x, y, 3))


@pytest.mark.only("cpu", "triton")
class TestTheOp:
    """As an exported program calls it, with none of the checks of `knn` before it."""

    def run(self, cell, **replaced):
        x, y = points(cell, 2, 3, dtype=torch.float32)
        offsets, excluded = (torch.tensor(v, device=cell.device) for v in ([0, 1, 1], [2]))
        given = {"x": x, "y": y, "bias": None, "offsets": offsets, "excluded": excluded, "k": None}
        given |= {"count": 4, "manifold": "lorentz"} | replaced
        return torch.ops.fmgnn_fast.nearest(cell.backend, *given.values())

    def test_it_pads_past_the_columns(self, cell):
        assert self.run(cell).sort().values.tolist() == [[-1, -1, 0, 1], [-1, 0, 1, 2]]
        no_columns = torch.ones(0, 5, device=cell.device)
        assert self.run(cell, y=no_columns, offsets=None, excluded=None).tolist() == [[-1] * 4] * 2

    @pytest.mark.only("cpu")
    @pytest.mark.parametrize(
        ("wrong", "error", "words"),
        [
            ({"count": 0}, ValueError, "^count must be from 1"),
            ({"manifold": "torus"}, ValueError, "^manifold must be one of"),
            ({"bias": torch.ones(2)}, ValueError, "^bias must have shape"),
            ({"y": torch.ones(3, 5).double()}, TypeError, "^y must have the dtype of x"),
            ({"excluded": torch.tensor([3])}, IndexError, "^excluded must hold indices"),
            ({"excluded": None}, IndexError, "^offsets must ascend from 0 to 0"),
        ],
    )
    def test_it_refuses_wrong_arguments(self, cell, wrong, error, words):
        with pytest.raises(error, match=words):
            self.run(cell, **wrong)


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


@pytest.mark.parametrize(
    ("bias", "error"),
    [(torch.ones(2), ValueError), (torch.ones(3).double(), TypeError), (1.0, TypeError)],
)
def test_a_bad_bias_is_named(bias, error):
    with pytest.raises(error, match=r"^bias must"):
        ops.knn(torch.ones(2, 2), torch.ones(3, 2), 1, bias=bias)
