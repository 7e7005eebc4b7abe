"""A curvature for each row or head: what it means, and what refuses it. test_parity.py has more."""

import math

import pytest
import torch
from torch.testing import assert_close

from fmgnn_fast import lorentz, ops
from fmgnn_fast.diagnostics.parity import build
from fmgnn_fast.op_table import TABLE

K = torch.tensor([[-1.0], [0.0], [0.5]], dtype=torch.float64)


def points(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 0.4 * torch.rand(*shape, 4, generator=generator, dtype=torch.float64) - 0.2


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize("op", [name for name, op in TABLE.items() if op.has_k_by_row])
def test_each_row_gets_what_its_curvature_gives_it_alone(cell, op):
    case = build(op, rows=3, k=K[:, 0].tolist()).on(cell.device)
    for row, found in enumerate(case.call()):
        own = {name: x[row] for name, x in case.floats.items() if x.dim() == 2}
        assert_close(found, case.replace(**own).call(), rtol=1e-12, atol=1e-14)


@pytest.mark.op("mobius_add")
@pytest.mark.parametrize(
    ("of_x", "of_y", "of_k"),
    [
        ((5, 3), (5, 3), (3,)),
        ((3, 5), (5,), (3, 1)),
        ((), (), (3,)),
        ((2, 1), (1,), (1, 3)),
        ((0, 3), (3,), (3,)),
    ],
    ids=str,
)
def test_curvatures_broadcast_and_their_gradient_is_summed(cell, of_x, of_y, of_k):
    x, y = points(*of_x).to(cell.device), points(*of_y, seed=1).to(cell.device)
    k = K.to(cell.device).view(*of_k, 1).requires_grad_()
    xx, xy, yy = (k * (a * b).sum(-1, keepdim=True) for a, b in ((x, x), (x, y), (y, y)))
    expected = ((1 - 2 * xy - yy) * x + (1 + xx) * y) / (1 - 2 * xy + xx * yy)
    found = ops.mobius_add(x, y, k)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out.sum(), k) for out in (found, expected)))


def test_a_batch_of_one_curvature_keeps_its_axis_and_one_of_none_is_empty():
    assert ops.expmap0(points(), K[:1]).shape == (1, 4)
    assert ops.dist(points(0), points(0), K[:0]).shape == (0,)


@pytest.mark.op("logmap0")
def test_second_derivatives_and_vmap(cell):
    x, k = (t.to(cell.device, copy=True).requires_grad_() for t in (points(2, 3), K))
    assert torch.autograd.gradgradcheck(ops.logmap0, (x, k), fast_mode=True)
    assert_close(torch.vmap(ops.logmap0, (1, 0), 1)(x, k), ops.logmap0(x, k))
    assert_close(torch.vmap(ops.logmap0, (0, None))(x, k), ops.logmap0(x, k))


def test_the_time_of_each_row():
    x, k = points(2, 1).float(), -1 - K.abs()
    expected = torch.stack([lorentz.with_time(x[:, 0], one) for one in k], 1)
    assert_close(lorentz.with_time(x, k), expected)


def test_a_trained_curvature_of_the_hyperboloid_is_reflected_row_by_row():
    x, k = points(3), K.clone().requires_grad_()
    assert_close(lorentz.expmap0(x, k), lorentz.expmap0(x, -K.abs()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.expmap0(x, K[:, 0]), r"k must have shape \[\], or \[..., 1\]"),
        (lambda x: ops.expmap0(x, K.expand(3, 4)), r"k must have shape \[\], or \[..., 1\]"),
        (lambda x: ops.expmap0(x, K[:2]), r"k must have leading dimensions .* with \[3\]"),
        (lambda x: ops.expmap0(x, K / K), "k must be a finite curvature, got nan"),
        (lambda x: ops.expmap0(x, K - math.inf), "k must be a finite curvature, got -inf"),
        (lambda x: lorentz.expmap0(x, K), "k must be at most 0"),
        (lambda x: lorentz.with_time(x, -K.abs()), "k must be below 0"),
        (lambda x: lorentz.residual(x, x, -1.0, K[:2]), "weight must have leading dimensions"),
        (lambda x: ops.cdist(x, x, K), "none per row"),
        (lambda x: ops.knn(x, x, 1, K), "none per row"),
        (lambda x: ops.pair_sqdist(x, torch.tensor([[0], [1]]), K), "none per row"),
        (lambda x: ops.midpoint(x, None, K), "none per row"),
        (lambda x: ops.dist2plane(x, x, x, K), "none per row"),
        (lambda x: lorentz.cdist(x, x, -K.abs()), "none per row"),
        (lambda x: lorentz.centroid(x, None, -K.abs()), "none per row"),
        (lambda x: lorentz.contrastive_loss(x, x, -K.abs()), "none per row"),
        (lambda x: lorentz.attention(x[None], x[None], x[None], -K.abs()), "none per row"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(points(3))


_ALONG_DIM = {
    "expmap0": 1,
    "logmap0": 1,
    "projx": 1,
    "dist0": 1,
    "expmap": 2,
    "logmap": 2,
    "dist": 2,
    "transp0": 2,
    "egrad2rgrad": 2,
    "inner": 3,
    "transp": 3,
}
_STEREOGRAPHIC = {**_ALONG_DIM, "mobius_add": 2, "retr": 2, "dist2": 2}


def manifolds(kind, k):
    geoopt, ours = pytest.importorskip("geoopt"), pytest.importorskip("fmgnn_fast.geoopt")
    return [getattr(module, kind)(k, learnable=True) for module in (ours, geoopt)]


def on_kernels(out):
    """Whether the result comes from one of our autograd functions."""
    names, nodes = {name.title().replace("_", "") + "Backward" for name in TABLE}, [out.grad_fn]
    for node in nodes:
        nodes += [source for source, _ in node.next_functions if source is not None]
    return any(node.name() in names for node in nodes)


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize(
    ("kind", "method"),
    [*(("Stereographic", m) for m in _STEREOGRAPHIC), *(("Lorentz", m) for m in _ALONG_DIM)],
)
def test_geoopts_methods_run_on_the_kernels(kind, method, dim):
    k = torch.tensor([[-1.0], [-0.3], [0.5]], dtype=torch.float64)
    k = k.abs() if kind == "Lorentz" else k
    options = {"keepdim": True} if method.startswith(("dist", "inner")) else {}
    # Not all of geoopt's methods broadcast k, or follow `dim`. So it takes one head at a time.
    heads = []
    for head, one in enumerate(k[:, 0]):
        theirs = manifolds(kind, one)[1].requires_grad_(False)
        given = [theirs.projx(points(2, seed=3 * head + n)) for n in range(_STEREOGRAPHIC[method])]
        if method in ("expmap0", "expmap", "transp0", "transp"):
            at = theirs.projx(0 * given[0]) if method.endswith("0") else given[0]
            given[-1] = theirs.proju(at, points(2, seed=9))
        copies = [x.clone() for x in given]  # its egrad2rgrad changes the gradient in place
        heads.append([*given, getattr(theirs, method)(*copies, **options)])
    *vectors, expected = (torch.stack(parts, 1) for parts in zip(*heads, strict=True))
    ours = manifolds(kind, k if dim == -1 else k.T)[0]
    moved = [x.movedim(-1, dim).requires_grad_() for x in vectors]
    found = getattr(ours, method)(*moved, dim=dim, **options)
    assert on_kernels(found)
    assert_close(found.movedim(dim, -1), expected, rtol=1e-6, atol=1e-7)


def test_geoopts_products_with_numbers_and_matrices():
    x, r, matrix = points(2, 3), points(2, 3, seed=1)[..., :1], points(5)
    both = manifolds("PoincareBall", 1 + K.abs())
    for call in (lambda m: m.mobius_scalar_mul(r, x), lambda m: m.mobius_matvec(matrix, x)):
        results = [call(manifold) for manifold in both]
        assert on_kernels(results[0])
        assert_close(*results)
        pairs = zip(results, both, strict=True)
        assert_close(*(torch.autograd.grad(out.sum(), m.isp_c) for out, m in pairs))


def test_geoopt_keeps_what_is_no_row_op():
    x, (ours, theirs) = points(3), manifolds("PoincareBall", 1 + K.abs())
    found, expected = (m.dist2plane(x, -x, x, keepdim=True) for m in (ours, theirs))
    assert_close(found, expected)
    with pytest.raises(ValueError, match="none per row"):
        ours.cdist(x, x)
