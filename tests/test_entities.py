"""The ops on a knowledge graph's entities: the hard inputs, and that they agree with each other."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from judge import assert_parity, each_dtype, heavy, kernels_only
from torch.testing import assert_close

from fmgnn_fast import ops, use_backend
from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import Case, build

pytestmark = [pytest.mark.only("reference", "cpu", "triton"), pytest.mark.op("entity_scores")]
compiled = pytest.mark.compiled(slow=True)

F32, F64 = torch.float32, kernels_only(torch.float64)
ON_A_TABLE = ["entity_scores", "entity_loss", "sampled_entity_loss", "entity_ranks", "top_entities"]
each_op = pytest.mark.parametrize("op", ["entity_sqdist", *ON_A_TABLE])
MIXED = (-1.0, 0.7, 0.0, -1e-9, -1.0, 1e-4, -0.3, 1.0, 1e-35)


def cycled(numbers, rows):
    return torch.tensor(numbers, dtype=torch.float64)[torch.arange(rows) % len(numbers), None]


def case_of(op, queries, table, k):
    """Query i has entity i as its target, or in `entity_sqdist` as its partner."""
    rows, (columns, width) = len(queries), table.shape
    case, own = build(op, rows=rows, columns=columns, width=width), torch.arange(rows) % columns
    given = {"queries": queries, "table": table, "vectors": table[own], "k": k, "targets": own}
    case = case.rounded(queries.dtype)
    return case.replace(**{name: x for name, x in given.items() if name in case.arguments})


def trained(rows=21, columns=45, width=8, length=2.0, gap=0.05):
    """Entities in clusters, and each query near its entity, which need not be its target."""
    k = cycled((-1.0, -0.6, -1.3), rows)
    centres = F.normalize(torch.randn(5, width, dtype=torch.float64), dim=1)
    table = centres[torch.arange(columns) % 5] + gap * torch.randn(columns, width)
    table *= length * (1 + gap * torch.randn(columns, 1))
    near = table[torch.arange(rows) // 2 % columns]
    return formulas.exp(near + gap * torch.randn(rows, width), k), table, k


def on(cell, *tensors, dtype=F32):
    return [x.to(cell.device, dtype if x.is_floating_point() else None) for x in tensors]


def test_the_scores_are_those_of_the_other_ops(cell):
    queries, table, bias = on(
        cell, 0.2 * torch.randn(9, 4), 0.3 * torch.randn(7, 4), torch.randn(7), dtype=torch.float64
    )
    k = cycled(MIXED, 9).to(cell.device)
    found = ops.entity_scores(queries, table, k, bias)
    with use_backend("reference"):
        for query, own_k, scores in zip(queries, k[:, 0], found, strict=True):
            assert_close(scores, bias - ops.dist(query, ops.expmap0(table, own_k), own_k) ** 2)


@compiled
@each_op
@each_dtype(F64, F32)
def test_a_curvature_for_each_query(cell, op, dtype):
    assert_parity(build(op).replace(k=cycled(MIXED, 19)).rounded(dtype), cell)


@compiled
@each_op
@pytest.mark.parametrize(
    ("length", "gap"), [(2.0, 0.05), (0.01, 1e-3), heavy(4.5, 0.01), heavy(1.0, 1e-4)]
)
def test_trained_points(cell, op, length, gap):
    assert_parity(case_of(op, *trained(length=length, gap=gap)).rounded(F32), cell)


@pytest.mark.heavy
@pytest.mark.parametrize("op", ON_A_TABLE)
@pytest.mark.parametrize(
    ("rows", "columns", "gap"), [(130, 1030, 0.5), (1400, 100, 0.5), (70, 1000, 0.01)]
)
@pytest.mark.only("cpu", "triton")
def test_many_tasks(cell, op, rows, columns, gap):
    assert_parity(case_of(op, *trained(rows, columns, 3, gap=gap)).rounded(F32), cell)


@compiled
@each_op
@pytest.mark.parametrize(("k", "length"), [(-1.0, 9.0), (-2.0, 60.0), (1.0, 7.0), heavy(-1.0, 1e8)])
def test_long_vectors(cell, op, k, length):
    queries = F.normalize(torch.randn(9, 5), dim=1) * torch.linspace(0, 0.7, 9)[:, None]
    table = F.normalize(torch.randn(12, 5), dim=1) * torch.linspace(0.1, length, 12)[:, None]
    assert_parity(case_of(op, queries, table, cycled([k], 9)), cell)


@each_op
def test_zero_vectors(cell, op):
    queries, table = 0.1 * torch.randn(9, 4), 0.3 * torch.randn(12, 4)
    queries[::2], table[:4] = 0, 0
    assert_parity(case_of(op, queries, table, cycled(MIXED, 9)), cell)


@compiled
@pytest.mark.parametrize("k", [-1.0, 0.0, 0.5])
def test_each_close_pair_keeps_its_digits(cell, k):
    table = F.normalize(torch.randn(14, 6), dim=1) * torch.linspace(0.01, 2, 14)[:, None]
    steps = torch.logspace(-6, -0.5, 14)[torch.randperm(14), None] * torch.randn(14, 6)
    queries = formulas.exp((table + steps).double(), torch.tensor(k)).float()
    with use_backend("reference"):
        expected = ops.entity_scores(queries.double(), table.double(), k)
    found = ops.entity_scores(*on(cell, queries, table), k)
    assert_close(found.cpu().double(), expected, rtol=parity.VALUE_TOLERANCE, atol=0)


def test_a_far_entity_is_twice_its_length_from_the_origin(cell):
    lengths = torch.tensor([3.0, 19, 39, 41, 400, 1e8], device=cell.device, requires_grad=True)
    k = torch.tensor(-1.0, requires_grad=True)
    scores = ops.entity_scores(lengths.new_zeros(1, 1), lengths[:, None], k)[0]
    assert_close(scores, -4 * lengths**2, rtol=1e-6, atol=0)
    assert_close(torch.autograd.grad(scores.sum(), lengths)[0], -8 * lengths, rtol=1e-5, atol=0)


def test_a_query_on_its_entity_has_distance_and_gradient_zero(cell):
    (table,) = on(cell, torch.randn(5, 3))
    queries = table.clone().requires_grad_()
    own = ops.entity_scores(queries, table, 0.0).diagonal()
    assert not own.any()
    assert not torch.autograd.grad(own.sum(), queries)[0].any()


def test_a_query_outside_its_ball_gives_finite_results(cell):
    queries, table = on(cell, torch.tensor([[1.0, 0], [3, 4], [1e8, 0]]), torch.randn(4, 2))
    case = Case("entity_scores", {"queries": queries, "table": table, "k": torch.tensor(-1.0)})
    assert all(x.isfinite().all() for x in parity.evaluate(case).values())


@compiled
def test_the_ops_agree_and_equal_entities_tie(cell):
    queries, table, k = trained(columns=30, gap=0.2)
    copies, targets = torch.arange(150) % 30, torch.arange(21) * 7
    bias, known = torch.randn(30)[copies], torch.stack([targets % 21, targets.flip(0)])
    queries, table, k, bias, targets, known = on(
        cell, queries, table[copies], k, bias, targets, known
    )
    scores = ops.entity_scores(queries, table, k, bias)
    # The interpreter multiplies with NumPy, which rounds equal columns of a product differently.
    is_interpreted = cell.backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    assert is_interpreted or torch.equal(scores, scores[:, copies])
    scores = scores[:, copies]
    assert_close(scores, bias - ops.entity_sqdist(queries[:, None], table, k[:, None]))

    loss = ops.entity_loss(queries, table, k, targets, bias, reduction="none")
    assert_close(loss, F.cross_entropy(scores, targets, reduction="none"), rtol=1e-5, atol=1e-5)

    own = scores.gather(1, targets[:, None])
    left = scores.index_put(tuple(known), scores.new_tensor(-math.inf))
    others = left.scatter(1, targets[:, None], -math.inf)
    ranks = ops.entity_ranks(queries, table, k, targets, bias, exclude=known.repeat(1, 2))
    assert torch.equal(ranks, 1 + (others > own).sum(1) + (others == own).sum(1) / 2)

    top = ops.top_entities(queries, table, k, 12, bias, exclude=known)
    best = left.sort(descending=True, stable=True)
    assert torch.equal(top.indices, best.indices[:, :12])
    assert_close(top.scores, best.values[:, :12])


def test_a_candidate_that_is_the_target_counts_once(cell):
    queries, table, k = on(cell, *trained(rows=3, columns=6, gap=0.3))
    targets, candidates = on(cell, torch.tensor([0, 1, 2]), torch.tensor([0, 4, 0, 4, 1]))
    scores = ops.entity_scores(queries, table, k)
    kept = [0, 4, 4, 1], [1, 0, 4, 0, 4], [2, 0, 4, 0, 4, 1]
    expected = [-row[some].log_softmax(0)[0] for row, some in zip(scores, kept, strict=True)]
    found = ops.entity_loss(queries, table, k, targets, candidates=candidates, reduction="sum")
    assert_close(found, sum(expected))
    assert ops.entity_loss(queries, table, k, targets, candidates=candidates[:0]) == 0


def test_a_small_loss_keeps_its_digits(cell):
    table = torch.tensor([[0.1, 0.0], [2.5, 0.0], [0.0, -2.6]])
    case = case_of("entity_loss", torch.tensor([[0.1, 0.01]]), table, cycled([-1.0], 1))
    assert parity.expect(case)["value"] < 1e-8
    assert_parity(case, cell)


def test_a_bias_of_minus_infinity_leaves_an_entity_out(cell):
    case = build("entity_loss").rounded(F32)
    case.arguments["targets"].clamp_(max=7)
    case.arguments["bias"][8:] = -math.inf
    assert_parity(case, cell)


@compiled
def test_a_nan_reaches_only_the_results_that_depend_on_it(cell):
    queries, table, k = on(cell, *trained(rows=4, columns=6, gap=0.3))
    (targets,) = on(cell, torch.tensor([0, 1, 2, 3]))
    queries[1, 0] = math.nan
    loss = ops.entity_loss(queries, table, k, targets, reduction="none")
    assert loss.isnan().tolist() == [False, True, False, False]
    ranks = ops.entity_ranks(
        queries, table, k, targets, exclude=torch.stack([targets, 0 * targets + 2])
    )

    table[2, 1] = math.nan
    is_nan = ops.entity_scores(queries, table, k).isnan().cpu()
    assert torch.equal(is_nan, (torch.arange(4) == 1)[:, None] | (torch.arange(6) == 2))
    assert ops.entity_loss(queries, table, k, targets, reduction="none").isnan().all()
    ranks[2] = math.nan
    assert_close(ops.entity_ranks(queries, table, k, targets), ranks, equal_nan=True)
    assert ops.top_entities(queries, table, k, 6).indices[[0, 2, 3], -1].tolist() == [2, 2, 2]


def test_too_few_entities_remain(cell):
    table, known = on(cell, torch.tensor([[0.1], [0.2]]), torch.tensor([[0], [0]]))
    top = ops.top_entities(table[:1], table, 0.0, 2, exclude=known)
    assert top.indices.tolist() == [[1, -1]]
    assert top.scores[0].tolist() == [pytest.approx(-0.04), -math.inf]


@pytest.mark.only("cpu")
def test_the_bits_depend_neither_on_the_threads_nor_on_the_order_of_the_queries(cell):
    case = case_of("entity_loss", *trained(300, 900, gap=0.5)).rounded(F32)
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(parity.evaluate(case))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)
    flipped = case.replace(**{n: case.arguments[n].flip(0) for n in ("queries", "k", "targets")})
    assert torch.equal(flipped.call().flip(0), results[0]["value"])


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"queries": torch.zeros(3)}, ValueError, r"queries must have shape \[Q, d\]"),
        ({"table": torch.zeros(4, 3)}, ValueError, "table must have shape .* as wide as queries"),
        ({"bias": torch.zeros(4, 1)}, ValueError, r"bias must have shape \[4\], one for each row"),
        ({"k": -torch.ones(3)}, ValueError, r"k must have shape .*\[Q, 1\]"),
        ({"k": -torch.ones(2, 1)}, ValueError, r"k must have shape .*\[Q, 1\]"),
        ({"k": torch.full((3, 1), math.inf)}, ValueError, "k must be .*finite"),
        ({"targets": torch.zeros(3)}, TypeError, "targets must have dtype int64"),
        ({"targets": torch.tensor([0, 1])}, ValueError, r"targets must have shape \[Q\]"),
        ({"targets": torch.tensor([0, 1, 4])}, IndexError, r"targets must hold .* \[0, 4\), got 4"),
        ({"candidates": torch.tensor([-1])}, IndexError, "candidates must hold indices"),
        ({"candidates": torch.tensor([[1]])}, ValueError, r"candidates must have shape \[S\]"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_input_is_named(cell, wrong, error, words):
    right = {"queries": torch.zeros(3, 2), "table": torch.zeros(4, 2), "k": -1.0}
    with pytest.raises(error, match=words):
        ops.entity_loss(**right | {"targets": torch.tensor([0, 1, 2])} | wrong)
