"""Op × back end × dtype × shape: values and every gradient, against the float64 reference."""

import math

import pytest
import torch
from judge import (
    DISTANCE_OPS,
    HALVES,
    ONE_MANIFOLD_OPS,
    affordable,
    assert_parity,
    each_dtype,
    every_op_and_method,
    every_op_and_sampled_method,
    heavy,
    kernels_only,
)

from fmgnn_fast import Graph
from fmgnn_fast.backends import OPS
from fmgnn_fast.backends.reference import lorentz
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import MANIFOLD_OPS, Case, build
from fmgnn_fast.op_table import SEARCHES, TABLE

F32 = torch.float32
F64, HEAVY_F64 = kernels_only(torch.float64), kernels_only(torch.float64, pytest.mark.heavy)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


@pytest.mark.pairwise
@every_op_and_method
@each_dtype(F64, F32, *HALVES)
def test_dtypes(cell, op, dtype):
    assert_parity(build(op).rounded(dtype), cell)


@every_op_and_sampled_method
@pytest.mark.parametrize(
    "width", [1, 64, 257, *map(heavy, [2, 3, 7, 8, 15, 16, 17, 33, 100, 128, 1023, 1024])]
)
def test_widths(cell, op, width):
    # In one dimension all vectors are parallel, so sums cancel and points come close.
    assert_parity(build(op, width=width).rounded(F32), cell, ill_conditioned=width == 1)


@pytest.mark.heavy
@every_op_and_sampled_method
@each_dtype(F64, *HALVES)
@pytest.mark.parametrize("width", [2, 16, 67, 1024])
@pytest.mark.slow
def test_widths_in_the_other_dtypes(cell, op, dtype, width):
    assert_parity(build(op, width=width).rounded(dtype), cell)


@every_op_and_sampled_method
@pytest.mark.parametrize("rows", [0, 1, *map(heavy, [2, 16, 17, 65, 3001])])
def test_row_counts(cell, op, rows):
    assert_parity(build(op, rows=affordable(op, rows)).rounded(F32), cell)


@pytest.mark.parametrize("op", ONE_MANIFOLD_OPS)
@each_dtype(F64, F32)
@pytest.mark.parametrize(
    "k", [0.0, 1.0, *map(heavy, [-100.0, -0.3, -1e-3, -1e-9, 1e-7, 0.02, 30.0])]
)
def test_curvatures(cell, op, dtype, k):
    assert_parity(build(op, k=k).rounded(dtype), cell)


@pytest.mark.parametrize("op", [op for op in parity.CURVED_OPS if op not in (*OPS, *MANIFOLD_OPS)])
@each_dtype(F64, heavy(F32))
@pytest.mark.parametrize("k", [-1.3, 0.6, *map(heavy, [-100.0, -1e-3, 0.0, 1e-7, 30.0])])
@pytest.mark.slow
def test_curvatures_of_the_other_row_ops(cell, op, dtype, k):
    assert_parity(build(op, k=k).rounded(dtype), cell)


BY_ROW_OPS = [name for name, op in TABLE.items() if op.has_k_by_row]
# 11 rows of a kind, so that groups of lanes are all alike, or mixed, or cut short.
RUNS_OF_K = [k for k in (-1.0, -0.2, 0.0, 1.0, 0.3) for _ in range(11)]
MIXED_K = [-1.0, 0.7, 0.0, -30.0, 1e-7, 4.0, -0.3]


@pytest.mark.pairwise
@pytest.mark.parametrize("op", BY_ROW_OPS)
@each_dtype(HEAVY_F64, F32, heavy(torch.bfloat16))
@pytest.mark.parametrize(("width", "k"), [(33, MIXED_K), heavy(3, MIXED_K), heavy(16, RUNS_OF_K)])
def test_a_curvature_for_each_row(cell, op, dtype, width, k):
    assert_parity(build(op, rows=67, width=width, k=k).rounded(dtype), cell)


@pytest.mark.parametrize("op", ["mobius_scalar_mul", "lorentz_space_residual"])
@pytest.mark.parametrize("k", [-1.0, MIXED_K], ids=["one k", "a k for each row"])
def test_a_scalar_for_each_row(cell, op, k):
    numbers = {TABLE[op].scalars[0]: torch.linspace(0.1, 1.5, 19, dtype=torch.float64)[:, None]}
    assert_parity(build(op, k=k).replace(**numbers).rounded(F32), cell)


@pytest.mark.parametrize("op", ["givens", "rotate_and_translate"])
@each_dtype(HEAVY_F64, F32)
def test_reflections(cell, op, dtype):
    assert_parity(build(op).replace(reflect=True).rounded(dtype), cell)


@pytest.mark.parametrize("op", ["mobius_sum", "expmap", "mobius_scalar_mul", "lorentz_expmap"])
@pytest.mark.parametrize("project", [False, True])
def test_methods_past_the_rim(cell, op, project):
    case = build(op).replace(project=project)
    if op == "lorentz_expmap":
        case = case.replace(to_tangent=False, y=4 * case.arguments["y"])
    else:
        case.first[::2] = 0.995 * torch.nn.functional.normalize(case.first[::2])
    assert_parity(case.rounded(F32), cell)


@pytest.mark.parametrize(
    "op", ["logmap", "transp", "lorentz_dist", "lorentz_logmap", "lorentz_transp"]
)
def test_methods_on_close_points(cell, op):
    case = build(op)
    x, k = case.first, case.arguments["k"]
    y = x + torch.logspace(-5, -1.5, len(x))[:, None] * randn(*x.shape)
    assert_parity(case.replace(y=lorentz.project(y, k) if k > 0 else y).rounded(F32), cell)


@pytest.mark.parametrize("op", DISTANCE_OPS)
@each_dtype(F64, F32, *HALVES)
def test_euclidean_distances(cell, op, dtype):
    assert_parity(build(op, k=None).rounded(dtype), cell)


@pytest.mark.parametrize("op", MANIFOLD_OPS)
@each_dtype(HEAVY_F64, F32)
@pytest.mark.parametrize(
    "k",
    [
        (-1.0,),
        (1.0, -1.0),
        (-0.5, 0.0, 2.0, -3.0),
        *map(heavy, [(0.0,), (1.0,), (0.0, 0.0), (-1e-6, 1e-7, 0.01), (1.0, 1.0, -1.0, -1.0)]),
    ],
    ids=str,
)
def test_manifolds(cell, op, dtype, k):
    assert_parity(build(op, k=k).rounded(dtype), cell)


@pytest.mark.op("fuse_tangent")
@pytest.mark.parametrize(
    "k", [(0.0, -1.0, 1.0), *map(heavy, [(1.0,), (-1.0, 2.0, 0.0, -0.5)])], ids=str
)
@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
@pytest.mark.parametrize("bias", ["none", "zero", "long"])
def test_fuse_tangent_options(cell, k, shared, bias):
    case = build("fuse_tangent", k=k)
    v, unit = case.first, torch.nn.functional.normalize(case.arguments["bias"], dim=0)
    biases = {"none": None, "zero": 0 * unit, "long": 1.5 * unit}
    case = case.replace(v=v[:, :1] if shared else v, bias=biases[bias])
    assert_parity(case.rounded(F32), cell)


@pytest.mark.parametrize("op", ["fuse", "fuse_tangent"])
@pytest.mark.parametrize("lam", [0.1, heavy(-1.0), heavy(5.0)])
def test_uniform_lam(cell, op, lam):
    assert_parity(build(op).replace(lam=torch.full((3, 3), lam)).rounded(F32), cell)


@pytest.mark.parametrize("op", ["cdist", "coreset_readout"])
@pytest.mark.parametrize("columns", [1, 100, *map(heavy, [2, 16, 17, 128, 1000])])
def test_column_counts(cell, op, columns):
    saturated = op == "coreset_readout" and columns == 1000 and cell.backend == "triton"
    assert_parity(build(op, columns=columns).rounded(F32), cell, ill_conditioned=saturated)


@pytest.mark.heavy
@pytest.mark.parametrize("op", ["fuse", "fuse_tangent"])
@pytest.mark.slow
def test_many_rows_on_a_line(cell, op):
    assert_parity(build(op, rows=2000, width=1).rounded(F32), cell)


@pytest.mark.heavy
@pytest.mark.op("cdist")
@pytest.mark.slow
def test_cdist_from_few_points_to_many(cell):
    case = build("cdist", rows=6, columns=10_002)
    batched = {name: case.arguments[name].view(2, -1, 13) for name in "xy"}
    assert_parity(case.replace(**batched).rounded(F32), cell)


@pytest.mark.op("cdist")
def test_cdist_to_no_points(cell):
    assert_parity(build("cdist", columns=0).rounded(F32), cell)


@pytest.mark.op("coreset_readout")
@each_dtype(HEAVY_F64, F32, heavy(torch.bfloat16))
@pytest.mark.parametrize("attention", ["centered", "paper", "mean"])
@pytest.mark.parametrize("columns", [20, *map(heavy, [1, 100, 1000])])
def test_coreset_readout_attention(cell, dtype, attention, columns):
    case = build("coreset_readout", columns=columns).replace(attention=attention)
    # The scores grow as √K, most of all uncentered, and the softmax magnifies their rounding.
    saturated = attention == "paper" or (
        attention == "centered" and columns == 1000 and cell.backend == "triton"
    )
    assert_parity(case.rounded(dtype), cell, ill_conditioned=saturated)


@pytest.mark.op("coreset_readout")
def test_coreset_readout_with_landmarks_past_the_reach(cell):
    case = build("coreset_readout")
    assert_parity(case.replace(coreset=6 * case.arguments["coreset"]).rounded(F32), cell)


@pytest.mark.parametrize(
    "op", [op for op in OPS if op not in ("expmap0", "logmap0", "project", "pair_sqdist")]
)
@each_dtype(torch.bfloat16, heavy(torch.float16))
@pytest.mark.parametrize("half", ["first", "others"])
def test_halves_mixed_with_float32(cell, op, dtype, half):
    first_dtype, other_dtype = (dtype, F32) if half == "first" else (F32, dtype)
    case = build(op)
    first = {next(iter(case.arguments)): case.first.to(first_dtype)}
    assert_parity(case.rounded(other_dtype).replace(**first), cell)


@pytest.mark.parametrize("op", ["dist", "fuse"])
@pytest.mark.parametrize("form", ["python", "float32", "bfloat16"])
def test_forms_of_k(cell, op, form):
    case = build(op).rounded(F32)
    k = case.arguments["k"]
    assert_parity(
        case.replace(k=k.tolist() if form == "python" else k.to(getattr(torch, form))), cell
    )


@pytest.mark.parametrize("op", [name for name, op in TABLE.items() if op.scalars])
def test_the_gradient_of_one_scalar_or_of_k_alone(cell, op):
    case = build(op, rows=5, width=3, columns=4).rounded(F32)
    incoming = randn(*parity.expect(case)["value"].shape)
    expected = parity.expect(Case(op, case.arguments, incoming))
    for name in "k", *TABLE[op].scalars:
        leaf = case.arguments[name].to(cell.device, copy=True).requires_grad_()
        case.on(cell.device).replace(**{name: leaf}).call().backward(incoming.to(cell.device))
        error = parity.errors({name: leaf.grad}, {name: expected[name]})[name]
        assert error <= parity.GRADIENT_TOLERANCE, name


@pytest.mark.parametrize("op", ["expmap0", "logmap0", "project"])
@pytest.mark.parametrize("leading", [(), (2, 1, 3), (2, 0)], ids=str)
def test_leading_dimensions(cell, op, leading):
    case = build(op, rows=torch.Size(leading).numel()).rounded(F32)
    assert_parity(case.replace(**{next(iter(case.arguments)): case.first.view(*leading, 13)}), cell)


@pytest.mark.parametrize("op", ["mobius_add", "dist", "cdist"])
@pytest.mark.parametrize(
    ("x_leading", "y_leading"),
    [((), ()), ((3,), ()), ((), (3,)), ((2,), (2,)), ((2, 1), (1, 3)), ((0,), (1,)), ((0,), (0,))],
    ids=str,
)
def test_broadcasting(cell, op, x_leading, y_leading):
    if op == "cdist":
        x_leading, y_leading = (*x_leading, 5), (*y_leading, 4)

    def points(leading, seed):
        return build(op, rows=torch.Size(leading).numel(), seed=seed).first.view(*leading, 13)

    case = build(op).replace(x=points(x_leading, 1), y=points(y_leading, 2))
    assert_parity(case.rounded(F32), cell)


def in_nan(x, layout):
    """The same values, with NaN wherever a kernel that ignored the strides would read."""
    if x.dim() == 0:
        return x
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "expanded":
        return x[:1].expand_as(x) if x.dim() > 1 else x
    width = x.shape[-1]
    padded = x.new_full((*x.shape[:-1], 2 * width + 1), torch.nan)
    return (padded[..., 1::2] if layout == "spaced" else padded[..., 1 : width + 1]).copy_(x)


LAYOUTS = ["spaced", "padded", heavy("transposed"), "expanded"]


@every_op_and_sampled_method
@each_dtype(F32, heavy(torch.bfloat16))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_and_incoming_gradients(cell, op, dtype, layout):
    case = build(op).rounded(dtype).on(cell.device)
    if op.startswith("coreset_") and layout == "expanded":  # equal landmarks would center to zero
        case = case.replace(attention="mean")
    incoming = randn(*parity.expect(case)["value"].shape).to(cell.device, dtype)
    arguments = case.replace(**{n: in_nan(x, layout) for n, x in case.floats.items()}).arguments
    if (op, layout) == ("lorentz_space_contrastive_loss", "expanded"):
        arguments["y"] = case.arguments["y"]  # were all pairs equal, the gradient would be zero
    if op.endswith("entity_loss") and layout == "expanded":
        arguments["table"] = case.arguments["table"]  # likewise, were all entities equal
    assert_parity(Case(op, arguments, in_nan(incoming, layout)), cell)


@every_op_and_sampled_method
@pytest.mark.slow
def test_gradient_of_a_sum(cell, op):
    """Every stride of this incoming gradient is zero."""
    case = build(op).rounded(F32)
    if op == "coreset_readout":  # centered rows sum to zero
        case = case.replace(attention="mean")
    ones = torch.ones((), device=cell.device).expand(parity.expect(case)["value"].shape)
    assert_parity(Case(op, case.arguments, ones), cell)


def edges(kind):
    """`edge_index` and `(N_src, N_dst)`."""
    generator = torch.Generator().manual_seed(3)
    if kind.endswith("hub"):
        others = torch.arange(5000 if kind == "large hub" else 70)
        spokes = torch.stack([others, torch.full_like(others, 3)])
        return torch.cat([spokes, spokes.flip(0)], 1), (len(others), len(others))
    if kind == "bipartite":
        return torch.stack([torch.randint(n, (40,), generator=generator) for n in (5, 23)]), (5, 23)
    listed = {
        "directed": [[0, 1, 2, 3], [1, 2, 3, 4]],
        "repeated": [[1, 1, 2, 1, 2, 2], [0, 0, 2, 0, 2, 1]],
        "lone nodes": [[3], [2]],
        "no edges": [[], []],
    }
    return torch.tensor(listed[kind], dtype=torch.int64), (6, 6)


GRAPHS = ["directed", "repeated", "lone nodes", "no edges", "bipartite", "hub", heavy("large hub")]


@pytest.mark.op("aggregate")
@pytest.mark.parametrize("kind", GRAPHS)
@each_dtype(F32, heavy(torch.float16))
@pytest.mark.parametrize("weights", ["ones", heavy("own"), "given"])
def test_aggregate_graphs(cell, kind, dtype, weights):
    edge_index, (sources, targets) = edges(kind)
    weight = randn(edge_index.shape[1])
    graph = Graph.from_edge_index(
        edge_index, (sources, targets), None if weights == "ones" else weight
    )
    arguments = {"x": randn(sources, 3, 7), "graph": graph}
    case = Case(
        "aggregate", arguments | ({"edge_weight": 2 - weight} if weights == "given" else {})
    )
    assert_parity(case.rounded(dtype), cell)


@pytest.mark.op("aggregate")
@pytest.mark.parametrize("trailing", [(), (0,), (2, 1, 3)], ids=str)
def test_aggregate_trailing_dimensions(cell, trailing):
    assert_parity(build("aggregate").replace(x=randn(19, *trailing)).rounded(F32), cell)


@pytest.mark.op("pair_sqdist")
@pytest.mark.parametrize("kind", [kind for kind in GRAPHS if kind != "bipartite"])
def test_pair_sqdist_pairs(cell, kind):
    pairs, (rows, _) = edges(kind)
    strided_int32 = pairs.int().T.contiguous().T
    assert_parity(build("pair_sqdist", rows=rows).replace(pairs=strided_int32).rounded(F32), cell)


@pytest.mark.parametrize("dtype", [F32, torch.float64], ids=str)
@pytest.mark.parametrize(("found", "error"), [(0.0, 0.0), (math.nan, math.inf)])
def test_an_error_from_zeros_is_never_nan(dtype, found, error):
    # `max` over the errors would overlook a NaN that is not the first.
    results = ({"value": torch.full((3,), entry, dtype=dtype)} for entry in (found, 0))
    assert parity.errors(*results) == {"value": error}


@pytest.mark.only("reference", "cpu", "triton")
@pytest.mark.slow
def test_worst_errors_covers_every_op(cell):
    worst = parity.worst_errors(cell.backend, cell.device)
    assert tuple(worst) == (*parity.COMPARED_OPS, *SEARCHES)
    for counts in "ranks", "entity_ranks":  # their gradient is zero
        assert worst.pop(counts) == (0, 0)
    for value_error, gradient_error in worst.values():
        assert 0 < value_error <= parity.VALUE_TOLERANCE
        assert 0 < gradient_error <= parity.GRADIENT_TOLERANCE
