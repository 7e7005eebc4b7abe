"""The sampled loss, ranks, the distortion loss and knn's exclusions, beyond the parity suite."""

import math

import pytest
import torch
from judge import assert_parity, each_dtype, heavy, kernels_only
from torch.testing import assert_close

from fmgnn_fast import ops
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import build

F32 = torch.float32
each_op = pytest.mark.parametrize("op", ["sampled_loss", "distortion", "ranks"])


def distances(x, y, k):
    """In a product, by the definition."""
    return sum(ops.dist(x[..., f, :], y[..., f, :], one) ** 2 for f, one in enumerate(k)).sqrt()


@pytest.mark.op("sampled_loss")
@pytest.mark.parametrize("loss", ["softmax", "margin"])
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("negatives", [1, 70, heavy(8)])
@pytest.mark.parametrize("k", [-1.0, (1.0, -0.5)], ids=str)
def test_sampled_loss_options(cell, loss, squared, negatives, k):
    case = build("sampled_loss", columns=negatives, k=k).replace(loss=loss, squared=squared)
    assert_parity(case.rounded(F32), cell)


@pytest.mark.op("distortion")
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(3, 150), (150, 3), (4, 0), heavy(700, 300)])
def test_distortion_options(cell, squared, rows, columns):
    case = build("distortion", rows=rows, columns=columns, width=5).replace(squared=squared)
    assert_parity(case.rounded(F32), cell)


@each_op
@each_dtype(kernels_only(torch.float64))
@pytest.mark.parametrize("k", [(-1.0,), (1.0,), heavy((-1.0, 2.0, 0.0, -0.5, 1.0, -3.0))], ids=str)
def test_factors(cell, op, dtype, k):
    assert_parity(build(op, k=k, rows=40, columns=150, width=2).rounded(dtype), cell)


@each_op
def test_points_near_the_boundary(cell, op):
    case = build(op, k=-1.0, width=10)
    far = {
        n: 0.9999 * torch.nn.functional.normalize(case.arguments[n])
        for n in {"x", "y"} & {*case.floats}
    }
    assert_parity(case.replace(**far).rounded(F32), cell)


@pytest.mark.op("sampled_loss")
@pytest.mark.parametrize("loss", ["softmax", "margin"])
def test_sampled_loss_is_its_formula(cell, loss):
    x, k = build("ranks", rows=12).first.to(cell.device), (0.0, -1.0, 1.0)
    anchors, positives = torch.tensor([[0, 1, 0], [2, 3, 4]], device=cell.device)
    negatives = torch.arange(6, 12, device=cell.device).view(3, 2)
    scores = 2 * distances(x[anchors, None], x[torch.cat([positives[:, None], negatives], 1)], k)
    scores[:, 0] += 0.5
    hinge = (scores[:, :1] - scores[:, 1:]).relu().sum(1)
    expected = hinge if loss == "margin" else -(-scores).log_softmax(1)[:, 0]
    options = {"loss": loss, "scale": 2, "margin": 0.5}
    assert_close(ops.sampled_loss(x, anchors, positives, negatives, k, **options), expected)

    def padded(index):
        return torch.cat([anchors[:, None], index.view(3, -1)], 1)

    found = ops.sampled_loss(x, anchors, padded(positives), padded(negatives), k, **options)
    assert_close(found, torch.stack([0 * expected, expected], 1))
    x.requires_grad_()
    for none in (negatives[:, :0], anchors[:, None]):
        alone = ops.sampled_loss(x, anchors, positives, none, k, **options)
        assert not alone.any()
        assert not torch.autograd.grad(alone.sum(), x)[0].any()


@pytest.mark.op("sampled_loss")
@pytest.mark.parametrize("rows", [30, 5000])
def test_a_sparse_gradient_holds_the_rows_that_were_named(cell, rows):
    x = build("ranks", rows=rows, k=-1.0).first.to(cell.device).requires_grad_()
    named = torch.randint(rows, (6, 5), generator=torch.Generator().manual_seed(0)).to(cell.device)
    dense, sparse = (
        torch.autograd.grad(
            ops.sampled_loss(x, *named.T[:2], named[:, 2:], -1.0, sparse_grad=flag).sum(), x
        )[0]
        for flag in (False, True)
    )
    assert sparse.indices()[0].tolist() == named.unique().tolist()
    assert_close(sparse.to_dense(), dense)


@pytest.mark.op("distortion")
def test_distortion_and_product_distances_are_their_formulas(cell):
    x, y, lengths, k = build("distortion").on(cell.device).arguments.values()
    lengths[0], lengths[1, ::2], apart = 0, math.inf, distances(x[:, None], y, k)
    assert_close(ops.product_cdist(x, y, k), apart)
    errors = (apart / lengths - 1).abs().where((lengths > 0) & lengths.isfinite(), 0)
    assert_close(ops.distortion(x, y, lengths, k), errors.sum(1))


@pytest.mark.op("distortion")
def test_a_point_against_itself_and_padding_get_no_gradient(cell):
    x = build("distortion").first.to(cell.device)
    x[:, 1, 4:] = 0
    lengths = x.new_ones(len(x), len(x))
    ops.distortion(x.requires_grad_(), x, lengths, (0.0, -1.0, 1.0)).sum().backward()
    assert x.grad.isfinite().all()
    assert not x.grad[:, 1, 4:].any()


@pytest.mark.op("ranks")
@pytest.mark.parametrize("k", [(-1.0,), (0.0, -1.0, 1.0)], ids=str)
def test_ranks_count_what_a_sort_would(cell, k):
    case = build("ranks", k=k, columns=90).on(cell.device)
    x, y, pairs, _, exclude = case.arguments.values()
    y[60:] = y[:30]  # a point that ties is not closer
    exclude = torch.cat([exclude, exclude, pairs], 1)
    apart = distances(x[:, None], y[:60], k)
    apart = torch.cat([apart, apart[:, :30]], 1)
    own = apart[pairs[0], pairs[1]]
    assert_close(ops.ranks(x, y, pairs, k), 1.0 + (apart[pairs[0]] < own[:, None]).sum(1).double())
    apart[exclude[0], exclude[1]] = math.inf
    expected = 1 + torch.searchsorted(apart.sort().values[pairs[0]], own[:, None])[:, 0]
    assert_close(ops.ranks(x, y, pairs, k, exclude=exclude), expected.double())


@each_op
def test_a_nan_reaches_only_the_results_that_depend_on_it(cell, op):
    case = build(op, rows=40, columns=4).on(cell.device)
    case.first[3, 1, 2] = math.nan
    found, expected = case.call().cpu(), parity.expect(case)["value"]
    assert 0 < expected.isnan().sum() < expected.numel() / 2
    assert_close(found, expected, equal_nan=True)


def test_knn_passes_over_exclusions():
    x, y, _, k, exclude = build("ranks", k=-1.0, rows=20, columns=40).arguments.values()
    all_but_two = torch.stack([torch.full((38,), 7), torch.arange(38)])
    exclude = torch.cat([exclude[:, exclude[0] != 7], all_but_two], 1)
    apart = ops.cdist(x, y, k).index_put(tuple(exclude), torch.tensor(math.inf).double())
    expected, indices = apart.topk(3, largest=False)
    found = ops.knn(x.view(4, 5, -1), y, 3, k, exclude=exclude)
    assert_close(found.distances.view(20, 3), expected)
    assert torch.equal(found.indices.view(20, 3), indices.masked_fill(expected.isinf(), -1))
    assert found.indices[1, 2, 2] == -1


@pytest.mark.parametrize(
    ("op", "wrong", "error", "words"),
    [
        ("sampled_loss", {"loss": "hinge"}, ValueError, "^loss must be one of softmax, margin"),
        ("sampled_loss", {"scale": math.inf}, ValueError, "^scale must be a finite number"),
        ("sampled_loss", {"anchors": torch.zeros(38)}, TypeError, "^anchors must have dtype"),
        ("sampled_loss", {"anchors": torch.arange(3)}, ValueError, "^positives must have shape"),
        ("sampled_loss", {"anchors": torch.arange(20, 58)}, IndexError, r"^anchors .*\[0, 57\)"),
        ("distortion", {"k": [-1.0, 1.0]}, ValueError, r"^x must have shape \[N, 2, d\]"),
        ("distortion", {"k": [-1.0] * 33}, ValueError, "^k must hold 1 to 32"),
        ("distortion", {"lengths": torch.ones(2, 2).double()}, ValueError, "^lengths must have"),
        ("ranks", {"y": torch.ones(11, 13).double()}, ValueError, "^y must have shape"),
        ("ranks", {"exclude": torch.tensor([[0], [11]])}, IndexError, r"^exclude\[1\] must hold"),
    ],
)
def test_bad_input_is_named(op, wrong, error, words):
    with pytest.raises(error, match=words):
        build(op).replace(**wrong).call()


@pytest.mark.op("ranks")
@pytest.mark.compiled(slow=True)
@pytest.mark.parametrize("k", [-1.0, (0.5, -1.0)], ids=str)
def test_ranks_with_a_bias(cell, k):
    case = build("ranks", k=k, columns=40)
    bias = torch.rand(40, dtype=torch.float64) - 1.5  # so that it cancels some distances
    biased = case.replace(bias=bias).rounded(torch.float32)
    assert not torch.equal(
        biased.on(cell.device).call().cpu().double(), parity.expect(case)["value"]
    )
    assert_parity(biased, cell)
