"""The edges of the domain: the origin, the boundary, huge norms, NaN, and 64-bit offsets."""

import math
import os

import pytest
import torch
from judge import (
    DISTANCE_OPS,
    GEOMETRIC_OPS,
    HALVES,
    assert_parity,
    each_dtype,
    every_op,
    heavy,
)
from torch.nn.functional import normalize

from fmgnn_fast import Graph, ops
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import MANIFOLD_OPS, PROJECTED_OPS, Case, build

F32 = torch.float32
geometric_ops = pytest.mark.parametrize("op", GEOMETRIC_OPS)
compiled = pytest.mark.compiled(slow=True)
VECTORS = ("x", "y", "v", "bias", "coreset", "before", "after")


def with_vectors(case, change):
    return case.replace(**{n: change(x) for n, x in case.floats.items() if n in VECTORS})


def assert_finite(result):
    assert [name for name, tensor in result.items() if not tensor.isfinite().all()] == []


@compiled
@geometric_ops
@pytest.mark.parametrize("scale", [0.0, heavy(1e-12), heavy(1e-4)])
def test_at_the_origin(cell, op, scale):
    assert_parity(with_vectors(build(op), lambda x: scale * x).rounded(F32), cell)


@compiled
@geometric_ops
def test_one_row_at_the_origin(cell, op):
    case = build(op).rounded(F32)
    case.first[2] = 0
    assert_parity(case, cell)


@pytest.mark.parametrize("op", DISTANCE_OPS)
@each_dtype(F32, *map(heavy, [torch.float64, *HALVES]))
@pytest.mark.parametrize("k", [-1.0, *map(heavy, [None, 0.0, 2.0])])
def test_equal_points_give_exact_zeros(cell, op, dtype, k):
    case = build(op, k=k, width=70)
    if op == "pair_sqdist":
        case = case.replace(x=case.first.repeat(2, 1), pairs=torch.arange(38).view(2, 19))
    else:
        x = case.first[:1] if op == "cdist" else case.first
        case = case.replace(x=x, y=x.clone())
    for name, tensor in parity.evaluate(case.rounded(dtype).on(cell.device)).items():
        assert not tensor.any(), name


@compiled
@pytest.mark.op("cdist")
@pytest.mark.parametrize("k", [-1.0, *map(heavy, [None, 1.0])])
@pytest.mark.parametrize("width", [17, heavy(200)])
def test_each_distance_keeps_its_digits_on_both_sides_of_the_matmul_form(cell, k, width):
    """Rows go from twice the norm away from the first landmark down to 1e-4 of it."""
    case = build("cdist", k=k, rows=50, columns=70, width=width)
    landmark = case.arguments["y"][0] = 0.3 * normalize(case.arguments["y"][0], dim=0)
    steps = 0.6 * torch.logspace(0, -2.07, 50).square()[:, None] * normalize(case.first, dim=-1)
    case = case.replace(x=landmark + steps).rounded(F32)
    assert_parity(case, cell)
    found, right = case.on(cell.device).call().cpu(), parity.expect(case)["value"]
    # Tensor cores truncate their sums. Triton's interpreter computes the products exactly.
    on_tensor_cores = cell.backend == "triton" and "TRITON_INTERPRET" not in os.environ
    assert (found / right - 1).abs().max() < (parity.VALUE_TOLERANCE if on_tensor_cores else 3e-6)


@compiled
@pytest.mark.op("coreset_readout")
@pytest.mark.parametrize("width", [13, heavy(40)])
def test_a_node_on_a_landmark(cell, width):
    case = build("coreset_readout", width=width).rounded(F32)
    case.first[:11] = case.arguments["coreset"][:, None]
    assert_parity(case, cell)


@pytest.mark.parametrize("op", PROJECTED_OPS)
@each_dtype()
@pytest.mark.parametrize("k", [-1.0, heavy(-7.0)])
def test_results_stop_at_the_projection_radius(cell, op, dtype, k):
    radius = 1 / math.sqrt(-k)
    near_the_rim = 0.999 if dtype == torch.float64 else 0.98
    norm = radius * {"expmap0": 50, "project": 2}.get(op, near_the_rim)
    if op == "lorentz_space_to_ball":
        norm = min(1e6, torch.finfo(dtype).max)
    case = build(op, k=k)
    if op == "mobius_scalar_mul":
        case = case.replace(r=torch.tensor(3.0, dtype=torch.float64))
    case = with_vectors(case, lambda _: norm * normalize(case.first, dim=-1))
    if op == "poincare_relu":
        case = case.replace(x=radius * normalize(case.first.abs(), dim=-1))
    if op == "poincare_recenter":
        case = case.replace(scale=torch.tensor(50.0, dtype=torch.float64))
    if op == "plane_point":
        case = case.replace(sizes=100 * case.arguments["sizes"])
    if op == "midpoint_from_sum":  # a sum outside the light cone, from weights of both signs
        case.first[:, 0] /= 100
    norms = case.rounded(dtype).on(cell.device).call().double().norm(dim=-1) / radius
    epsilon = 1e-5 if dtype == torch.float64 else 4e-3
    assert (norms - (1 - epsilon)).abs().max() <= torch.finfo(dtype).eps * (
        1 if dtype in HALVES else 8
    )
    assert norms.max() < 1


@pytest.mark.op("project")
@each_dtype()
@pytest.mark.parametrize(("k", "norm"), [(-1.0, 0.99), heavy(0.0, 1e3), (1.0, 1e3)])
def test_project_leaves_other_points_as_they_are(cell, dtype, k, norm):
    x = (norm * normalize(build("project").first, dim=-1)).to(cell.device, dtype)
    assert torch.equal(ops.project(x, k), x)


@compiled
@pytest.mark.parametrize("op", ["logmap0", *DISTANCE_OPS])
@each_dtype(F32, *map(heavy, HALVES))
def test_the_last_point_inside_the_ball_is_not_moved(cell, op, dtype):
    case = build(op)
    case.first[0] = torch.eye(13)[5] * (1 - torch.finfo(dtype).eps / 2)
    if op == "pair_sqdist":
        case.arguments["pairs"][0, 0] = 0
    assert_parity(case.rounded(dtype), cell)


@compiled
@geometric_ops
@each_dtype(F32, *map(heavy, [torch.float64, *HALVES]))
@pytest.mark.parametrize("norm", [1.0, heavy(1.001), heavy(3.0)])
def test_on_and_outside_the_ball_results_are_finite(cell, op, dtype, norm):
    def place(x):
        x = normalize(x, dim=-1)
        if x.dim() > 1:
            x[:2] = torch.eye(x.shape[-1])[0]  # exactly on the boundary, and equal in x and y
        return norm * x

    case = with_vectors(build(op), place)
    if "y" in case.arguments:
        case.arguments["y"][1] *= -1
    result = parity.evaluate(case.rounded(dtype).on(cell.device))
    assert_finite({"value": result["value"]} if dtype == torch.float16 else result)


@compiled
@geometric_ops
@each_dtype(F32, heavy(torch.float64), heavy(torch.bfloat16))
@pytest.mark.parametrize("k", [-1.0, heavy(0.0), 1.0])
def test_huge_norms_give_finite_results(cell, op, dtype, k):
    def spread(x):
        norms = torch.logspace(8, 0, len(x)).view(-1, *[1] * (x.dim() - 1)) if x.dim() > 1 else 1e8
        return norms * normalize(x, dim=-1)

    case = with_vectors(build(op, k=(k, -1.0, 0.0) if op in MANIFOLD_OPS else k), spread)
    assert_finite(parity.evaluate(case.rounded(dtype).on(cell.device)))


@pytest.mark.parametrize("op", MANIFOLD_OPS)
@pytest.mark.parametrize("norm", [1e2, heavy(1e4), heavy(1e8)])
def test_the_limits_keep_huge_input_accurate(cell, op, norm):
    # At the usual size, the mean's seeded terms of the gradient in lam happen to cancel to 1 %.
    size = {"rows": 21} if op == "fuse_aggregate_mean" else {}
    case = build(op, k=(-1.0, 1.0), **size)
    case.first.copy_(norm * normalize(case.first, dim=-1))
    assert_parity(case.rounded(F32), cell)


@pytest.mark.op("mobius_add")
@each_dtype(F32, heavy(torch.float64))
def test_a_sum_at_the_pole_of_the_sphere_is_finite(cell, dtype):
    x = torch.tensor([[1.0, 0.0], [0.0, 0.5]])
    case = Case("mobius_add", {"x": x, "y": x / x.square().sum(1, keepdim=True), "k": 1.0})
    assert_finite(parity.evaluate(case.rounded(dtype).on(cell.device)))


def rows_that_read(case, row):
    """Which rows of the result depend on this row of the first argument."""
    if case.op == "pair_sqdist":
        return (case.arguments["pairs"] == row).any(0)
    marked = torch.arange(len(case.first)) == row
    if case.op == "aggregate":
        return (
            parity.expect(
                Case("aggregate", {"x": marked.float(), "graph": case.arguments["graph"]})
            )["value"]
            > 0
        )
    return marked


@compiled
@every_op
@each_dtype(F32, heavy(torch.float64), heavy(torch.bfloat16))
@pytest.mark.parametrize("k", [-1.0, heavy(0.0), heavy(1.0)])
def test_a_nan_reaches_what_depends_on_its_row_and_nothing_else(cell, op, dtype, k):
    case = build(op, k=(k, 1.0, -1.0) if op in MANIFOLD_OPS else k).rounded(dtype)
    clean = case.on(cell.device).call().cpu()
    reached = rows_that_read(case, 5)
    assert 0 < reached.sum() < len(reached)
    case.first[5].view(-1)[2] = torch.nan
    found = case.on(cell.device).call().cpu()
    columns = {"aggregate": 2, "givens": slice(2, 4)}.get(op, slice(None))
    assert found[reached][..., columns].isnan().all()
    torch.testing.assert_close(found[~reached], clean[~reached])


@compiled
@pytest.mark.parametrize("op", ["mobius_add", "dist", "cdist"])
@pytest.mark.parametrize("k", [-1.0, heavy(0.0), heavy(1.0)])
def test_a_nan_in_the_second_argument(cell, op, k):
    case = build(op, k=k).rounded(F32)
    case.arguments["y"][4, 2] = torch.nan
    found = case.on(cell.device).call().cpu()
    expected = torch.zeros_like(found, dtype=torch.bool)
    expected.select(1 if op == "cdist" else 0, 4).fill_(True)
    assert torch.equal(found.isnan(), expected)


@compiled
@pytest.mark.parametrize("op", ["fuse", "fuse_tangent"])
def test_the_diagonal_of_lam_is_unused(cell, op):
    case = build(op).rounded(F32)
    case.arguments["lam"].fill_diagonal_(torch.nan)
    assert_parity(case, cell)


@every_op
@pytest.mark.only("reference", "cpu", "cuda")
def test_offsets_past_32_bits(cell, op):
    """Three rows, 2³⁰ + 1 elements apart. On the CPU the memory between them is never touched.

    Triton's launchers would copy them together. The next test reaches its gathers, and one in
    test_parity_ptx.py its other kernels.
    """
    case = build(op, rows=3).rounded(torch.bfloat16).on(cell.device)
    near = case.first
    strides = (2**30 + 1, *near.stride()[1:])
    far = torch.empty_strided(near.shape, strides, dtype=near.dtype, device=cell.device)
    assert_parity(case.replace(**{next(iter(case.arguments)): far.copy_(near)}), cell)


@compiled
@pytest.mark.only("triton")
@pytest.mark.parametrize("op", ["aggregate", "pair_sqdist"])
def test_gathers_past_32_bits(cell, op):
    """The first row and the last two of a contiguous tensor, whose others are never touched."""
    width, rows = 1024, 2**21 + 2
    case = build(op, rows=3, width=width).rounded(torch.bfloat16).on(cell.device)
    x = torch.empty_strided((rows, width), (width, 1), dtype=torch.bfloat16, device=cell.device)
    places = torch.tensor([0, rows - 2, rows - 1], device=cell.device)
    x[places] = case.first
    pairs = torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]], device=cell.device)
    if op == "aggregate":
        near = ops.aggregate(case.first, Graph.from_edge_index(pairs, 3))
        edges = torch.stack([places[pairs[0]], pairs[1]])
        far = ops.aggregate(x, Graph.from_edge_index(edges, (rows, 3)))
    else:
        near, far = case.replace(pairs=pairs).call(), case.replace(x=x, pairs=places[pairs]).call()
    assert torch.equal(far, near)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.only("triton", "cuda")
@pytest.mark.parametrize("op", ["expmap0", "fuse_tangent"])
def test_more_than_2_to_the_31_elements(cell, op):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    case = build(op, rows=4096, width=64).rounded(torch.bfloat16).on(cell.device)
    name, block = next(iter(case.arguments.items()))
    copies = (2**31 // block.numel() + 2, *[1] * (block.dim() - 1))
    small = parity.evaluate(Case(op, case.arguments, block))
    whole = block.repeat(copies)
    large = parity.evaluate(Case(op, case.arguments | {name: whole}, whole))
    for key in ("value", name):
        torch.testing.assert_close(large[key][-len(block) :], small[key])
