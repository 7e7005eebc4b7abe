"""Bad input raises an error that names the argument, or gives NaN where it cannot be looked at."""

import math

import pytest
import torch
from judge import GEOMETRIC_OPS, every_op

from fmgnn_fast import ops
from fmgnn_fast.backends import OPS
from fmgnn_fast.diagnostics.parity import MANIFOLD_OPS, build

BAD_INDICES = [-1, 19, 2**32, -(2**62)]
FLOAT_ARGUMENTS = [(op, name) for op in OPS for name in build(op, rows=1).floats if name != "k"]
LATER_ARGUMENTS = [(op, name) for op, name in FLOAT_ARGUMENTS if name not in ("x", "v")]


@pytest.mark.parametrize(("op", "name"), FLOAT_ARGUMENTS)
@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (torch.Tensor.tolist, "be a tensor, got list"),
        (torch.Tensor.long, "have dtype float64, .* got torch.int64"),
        (torch.Tensor.cdouble, "have dtype float64, .* got torch.complex128"),
        (torch.Tensor.to_sparse, "be a dense tensor"),
    ],
    ids=["list", "integer", "complex", "sparse"],
)
def test_not_a_dense_floating_tensor(op, name, spoil, expected):
    case = build(op)
    with pytest.raises(TypeError, match=f"^{name} must {expected}"):
        case.replace(**{name: spoil(case.arguments[name])}).call()


@pytest.mark.parametrize(("op", "name"), LATER_ARGUMENTS)
@pytest.mark.parametrize(
    ("first", "other"),
    [(torch.float64, torch.float32), (torch.float32, torch.float64), (torch.half, torch.bfloat16)],
    ids=str,
)
def test_dtypes_that_do_not_match(op, name, first, other):
    case = build(op).rounded(first)
    with pytest.raises(TypeError, match=f"^{name} must have the dtype .*{first}, got {other}"):
        case.replace(**{name: case.arguments[name].to(other)}).call()


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *LATER_ARGUMENTS,
        ("dist", "k"),
        ("fuse", "k"),
        ("pair_sqdist", "pairs"),
        ("aggregate", "graph"),
    ],
)
def test_devices_that_do_not_match(op, name):
    case = build(op)
    with pytest.raises(ValueError, match=f"^{name} must be on the device .*cpu, got meta"):
        case.replace(**{name: case.arguments[name].to("meta")}).call()


@pytest.mark.parametrize(
    ("op", "name", "shape"),
    [
        ("expmap0", "v", ()),
        ("logmap0", "x", (4, 0)),
        ("project", "k", (2,)),
        ("mobius_add", "y", (19, 1)),
        ("dist", "y", ()),
        ("cdist", "x", (13,)),
        ("cdist", "y", (11, 12)),
        ("pair_sqdist", "x", (19, 1, 13)),
        ("pair_sqdist", "pairs", (3, 5)),
        ("fuse", "x", (19, 1, 13)),
        ("fuse", "lam", (3,)),
        ("fuse", "k", ()),
        ("fuse_tangent", "v", (19, 2, 13)),
        ("fuse_tangent", "v", (19, 13)),
        ("fuse_tangent", "lam", (2, 2)),
        ("fuse_tangent", "bias", (1,)),
        ("aggregate", "x", (18, 13)),
        ("aggregate", "x", ()),
        ("aggregate", "edge_weight", (56,)),
        ("coreset_readout", "v", (19, 3, 0)),
        ("coreset_readout", "coreset", (0, 13)),
        ("coreset_readout", "coreset", (11, 12)),
    ],
    ids=str,
)
def test_wrong_shapes(op, name, shape):
    case = build(op)
    with pytest.raises(ValueError, match=rf"^{name} must have shape \[.*got \{list(shape)}"):
        case.replace(**{name: case.arguments[name].new_zeros(shape)}).call()


@pytest.mark.parametrize("op", [ops.mobius_add, ops.dist, ops.cdist])
def test_leading_dimensions_that_do_not_broadcast(op):
    with pytest.raises(ValueError, match=r"x and y .* broadcast, .*\[2, 4, 5\] and \[3, 4, 5\]"):
        op(torch.zeros(2, 4, 5), torch.zeros(3, 4, 5), -1.0)


@pytest.mark.parametrize("op", GEOMETRIC_OPS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("form", [lambda k: k, torch.tensor], ids=["python", "tensor"])
def test_a_curvature_that_is_not_finite(op, bad, form):
    with pytest.raises(ValueError, match=f"^k must be a finite curvature, got {bad}"):
        build(op).replace(k=form([0.0, bad, 1.0] if op in MANIFOLD_OPS else bad)).call()


@pytest.mark.parametrize(
    ("op", "k"),
    [("expmap0", None), ("dist", "1"), ("dist", [1.0]), ("dist", torch.tensor(1j)), ("fuse", -1.0)],
    ids=str,
)
def test_a_curvature_of_the_wrong_type(op, k):
    with pytest.raises(TypeError, match=r"^k must"):
        build(op).replace(k=k).call()


@pytest.mark.parametrize("op", MANIFOLD_OPS)
@pytest.mark.parametrize("count", [0, 5])
def test_too_few_or_too_many_manifolds(op, count):
    with pytest.raises(ValueError, match=f"^k must hold 1 to 4 curvatures, got {count}"):
        build(op).replace(k=[-1.0] * count).call()


@pytest.mark.parametrize("index", BAD_INDICES)
def test_a_pair_out_of_range(index):
    with pytest.raises(IndexError, match=rf"^pairs must .*\[0, 19\), got {index}"):
        build("pair_sqdist").replace(pairs=torch.tensor([[0], [index]])).call()


def test_pairs_that_are_not_integers():
    with pytest.raises(TypeError, match=r"^pairs must have dtype int64 or int32"):
        build("pair_sqdist").replace(pairs=torch.zeros(2, 1)).call()


def test_an_edge_index_in_place_of_a_graph():
    with pytest.raises(TypeError, match=r"^graph must be a Graph"):
        ops.aggregate(torch.zeros(2, 1), torch.tensor([[0], [1]]))


def test_an_unknown_attention():
    with pytest.raises(ValueError, match=r"^attention must be one of centered, paper, mean"):
        build("coreset_readout").replace(attention="max").call()


@pytest.fixture
def unreadable(monkeypatch):
    """As on a GPU, or under `torch.compile`, where the checks cannot see a tensor's values."""
    monkeypatch.setattr("fmgnn_fast._checks.is_readable", lambda _: False)


@pytest.mark.usefixtures("unreadable")
@pytest.mark.only("cpu")
@pytest.mark.parametrize("index", BAD_INDICES)
def test_the_cpu_kernel_checks_indices_itself(cell, index):
    with pytest.raises(IndexError, match=r"^pairs must hold indices in the range"):
        build("pair_sqdist").replace(pairs=torch.tensor([[0, 1], [2, index]])).call()


@pytest.mark.usefixtures("unreadable")
@pytest.mark.only("reference", "triton")
@pytest.mark.parametrize("index", BAD_INDICES)
def test_an_unchecked_bad_index_gives_nan(cell, index):
    x = build("pair_sqdist").first.to(cell.device).requires_grad_()
    pairs = torch.tensor([[0, index, 2, 3], [1, 5, index, 4]], device=cell.device)
    found = ops.pair_sqdist(x, pairs, -1.0)
    assert found.isnan().tolist() == [False, True, True, False]
    found.sum().backward()
    assert x.grad[[0, 1, 3, 4]].isfinite().all()
    assert not x.grad[6:].any()


@pytest.mark.usefixtures("unreadable")
@pytest.mark.parametrize("op", GEOMETRIC_OPS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_an_unchecked_bad_curvature_gives_nan(cell, op, bad):
    case = build(op, rows=3).rounded(torch.float32)
    case.arguments["k"].view(-1)[-1] = bad
    assert case.on(cell.device).call().isnan().all()


@every_op
def test_meta_tensors_give_the_shape(op):
    case = build(op)
    assert case.on(torch.device("meta")).call().shape == case.call().shape
