"""Givens rotations and the fused queries, at their edges. test_parity.py has the usual inputs."""

import math

import pytest
import torch
from judge import HALVES, assert_parity, each_dtype
from torch.testing import assert_close

from fmgnn_fast import ops
from fmgnn_fast.diagnostics.parity import build, evaluate

QUERIES = ("rotate_and_translate", "attend_and_translate")
PAIRS = {"givens": "pairs", "rotate_and_translate": "pairs", "attend_and_translate": "reflection"}
K = [-1.0, 0.0, 0.7]


@pytest.mark.op("givens")
@pytest.mark.parametrize("reflect", [False, True])
def test_a_turn_is_a_product_of_complex_numbers(cell, reflect):
    x, pairs = build("givens").on(cell.device).floats.values()
    z, unit = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) for t in (x, pairs[0]))
    expected = torch.view_as_real(unit.sgn() * (z.conj() if reflect else z)).flatten(-2)
    assert_close(ops.givens(x, pairs[0], reflect=reflect), expected)


@pytest.mark.op("rotate_and_translate")
def test_the_query_of_roth_is_its_steps(cell):
    case = build("rotate_and_translate", k=K).on(cell.device)
    v, pairs, before, after, k = case.floats.values()
    moved = ops.mobius_add(ops.expmap0(v, k), ops.expmap0(before, k), k)
    assert_close(case.call(), ops.mobius_add(ops.givens(moved, pairs), ops.expmap0(after, k), k))
    plain = ops.mobius_add(ops.expmap0(v, k), ops.expmap0(after, k), k)
    assert_close(case.replace(pairs=None, before=None).call(), plain)


@pytest.mark.op("attend_and_translate")
def test_the_query_of_atth_is_its_steps(cell):
    case = build("attend_and_translate", k=K).on(cell.device)
    v, rotation, reflection, context, after, k = case.floats.values()
    u = torch.stack([ops.givens(v, rotation), ops.givens(v, reflection, reflect=True)], 1)
    weights = (u @ context[..., None] / math.sqrt(v.shape[1])).softmax(1)
    head = ops.expmap0((weights * u).sum(1), k)
    assert_close(case.call(), ops.mobius_add(head, ops.expmap0(after, k), k))


@pytest.mark.parametrize("op", PAIRS)
@each_dtype(torch.float64, torch.float32)
def test_only_the_direction_of_a_pair_counts_and_a_zero_pair_is_one(cell, op, dtype):
    case, info = build(op, rows=4, width=1).rounded(dtype).on(cell.device), torch.finfo(dtype)
    units = case.first.new_tensor([[1, 0], [0.6, -0.8], [-0.6, 0.8], [0, 1]])
    lengths = case.first.new_tensor([[0], [1024 * info.tiny], [info.max / 2], [1]])
    found, expected = (evaluate(case.replace(**{PAIRS[op]: p})) for p in (units * lengths, units))
    assert_close(found["value"], expected["value"])
    assert all(x.isfinite().all() for x in found.values())
    assert not found[PAIRS[op]][0].any()
    assert_close(found[PAIRS[op]][1] * lengths[1], expected[PAIRS[op]][1])


@pytest.mark.parametrize("op", PAIRS)
def test_an_odd_width_is_refused(cell, op):
    case = build(op).on(cell.device)
    with pytest.raises(ValueError, match=r"with an even d.*got \[19, 5\]"):
        case.replace(**{name: x[:, :5] for name, x in case.floats.items() if name != "k"}).call()


@pytest.mark.parametrize("op", QUERIES)
@each_dtype()
def test_how_far_a_query_reaches(cell, op, dtype):
    case = build(op, k=-4.0)
    case = case.replace(v=40 * torch.nn.functional.normalize(case.first), after=0 * case.first)
    if op == "rotate_and_translate":
        case = case.replace(before=0 * case.first)
    found = evaluate(case.rounded(dtype).on(cell.device))
    assert all(x.isfinite().all() for x in found.values())
    margins = 1 - 2 * found["value"].double().norm(dim=1)
    expected = torch.full_like(margins, 4e-3 if dtype in HALVES else 1e-5)
    assert_close(margins, expected, rtol=1e-6, atol=torch.finfo(dtype).eps / 2 + 1e-12)


@pytest.mark.parametrize("op", QUERIES)
def test_float32_queries_past_the_rim_of_the_separate_ops(cell, op):
    case = build(op, k=[-1.0, -2.0])
    case = case.replace(v=5 * case.first, after=3 * case.arguments["after"])
    assert (case.call().square().sum(1, keepdim=True) * case.arguments["k"]).min() < -0.999
    assert_parity(case.rounded(torch.float32), cell)
