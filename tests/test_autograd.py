"""Derivatives of every order and mode, what backward keeps, and repeatable bits."""

import pytest
import torch
from judge import (
    GEOMETRIC_OPS,
    affordable,
    each_dtype,
    every_op,
    every_op_and_sampled_method,
    heavy,
)
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from fmgnn_fast import ops, use_backend
from fmgnn_fast.backends import OPS
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import MANIFOLD_OPS, build


def as_function(case):
    """The case as a function of its floating arguments, and those as leaves."""

    def function(*floats):
        return case.replace(**dict(zip(case.floats, floats, strict=True))).call()

    return function, tuple(x.detach().requires_grad_() for x in case.floats.values())


def small(op, k="default"):
    return build(op, rows=3, width=3, columns=4, k=k)


@every_op_and_sampled_method
def test_gradcheck(cell, op):
    # A whole Jacobian is hundreds of launches, which only the CPU kernels make quickly.
    function, leaves = as_function(small(op).on(cell.device))
    fast = cell.backend != "cpu"
    assert gradcheck(
        function, leaves, fast_mode=fast, check_undefined_grad=not fast, nondet_tol=1e-12
    )


@pytest.mark.heavy
@pytest.mark.parametrize("op", GEOMETRIC_OPS)
@pytest.mark.parametrize("k", [0.0, 1.0])
@pytest.mark.slow
def test_gradcheck_off_the_ball(cell, op, k):
    case = small(op, (k, k) if op in MANIFOLD_OPS else k).on(cell.device)
    assert gradcheck(*as_function(case), fast_mode=True, nondet_tol=1e-12)


@every_op_and_sampled_method
@pytest.mark.heavy
def test_second_derivatives(cell, op):
    assert gradgradcheck(*as_function(small(op).on(cell.device)), fast_mode=True, nondet_tol=1e-12)


@pytest.mark.only("reference")
@pytest.mark.parametrize("op", ["expmap0", "logmap0", "mobius_add", "pair_sqdist", "fuse_tangent"])
@pytest.mark.parametrize("zeroed", ["vectors", "k"])
def test_second_derivatives_at_zero(cell, op, zeroed):
    case = small(op)
    for name in {"k"} if zeroed == "k" else case.floats.keys() - {"k", "lam"}:
        case.arguments[name].zero_()
    assert gradgradcheck(*as_function(case), fast_mode=True)


@pytest.mark.op("pair_sqdist")
@pytest.mark.parametrize("k", [None, -1.0, 1.0])
def test_the_hessian_of_a_squared_distance_at_equal_points(cell, k):
    x = torch.tensor([[0.3, 0.4]] * 2, dtype=torch.float64, device=cell.device)
    pair = torch.tensor([[0], [1]], device=cell.device)
    hessian = torch.autograd.functional.hessian(lambda x: ops.pair_sqdist(x, pair, k).sum(), x)
    metric = 1 if k is None else (2 / (1 + 0.25 * k)) ** 2
    torch.testing.assert_close(hessian[0, :, 0].cpu(), 2 * metric * torch.eye(2, dtype=x.dtype))


@every_op_and_sampled_method
@pytest.mark.slow
def test_forward_mode_agrees_with_reverse_mode(cell, op):
    function, leaves = as_function(small(op).on(cell.device))
    tangents = tuple(torch.cos(7 * x.detach()) for x in leaves)
    value = function(*leaves)
    incoming = torch.cos(7 * value.detach())
    gradients = torch.autograd.grad(value, leaves, incoming)
    expected = sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True))
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, leaves, tangents)))
    torch.testing.assert_close((dual.tangent * incoming).sum(), expected)
    torch.testing.assert_close(torch.func.jvp(function, leaves, tangents)[1], dual.tangent)


@every_op
def test_batched_gradients(cell, op):
    function, leaves = as_function(small(op).on(cell.device))
    value = function(*leaves)
    batch = torch.randn(2, *value.shape).to(value)
    found = torch.autograd.grad(value, leaves, batch, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close([x[1] for x in found], torch.autograd.grad(value, leaves, batch[1]))


@pytest.mark.parametrize(
    ("op", "name"), [(op, name) for op in OPS for name in build(op, rows=1).floats]
)
@pytest.mark.slow
def test_one_gradient_alone(cell, op, name):
    case = build(op).rounded(torch.float32)
    placed = case.on(cell.device)
    leaf = placed.arguments[name].clone().requires_grad_()
    value = placed.replace(**{name: leaf}).call()
    incoming = torch.cos(7 * value.detach())
    value.backward(incoming)
    expected = parity.expect(parity.Case(op, case.arguments, incoming))
    assert (
        parity.errors({name: leaf.grad}, {name: expected[name]})[name] <= parity.GRADIENT_TOLERANCE
    )


@pytest.mark.parametrize("op", ["mobius_add", "dist", "cdist"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_as_both_arguments(cell, op, create_graph):
    x = build(op).first.to(cell.device).requires_grad_()
    function = getattr(ops, op)
    found = torch.autograd.grad(function(x, x, -1.0).sum(), x, create_graph=create_graph)
    expected = torch.autograd.grad(function(x, x.clone(), -1.0).sum(), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.op("fuse")
def test_a_list_of_curvatures_may_hold_trained_ones(cell):
    case = build("fuse").on(cell.device)
    trained = case.arguments["k"][1].clone().requires_grad_()
    value = case.replace(k=[0, trained, 1.0]).call()
    value.sum().backward()
    expected = parity.expect(parity.Case("fuse", case.arguments, torch.ones_like(value)))
    torch.testing.assert_close(trained.grad.cpu(), expected["k"][1])


@every_op
@pytest.mark.only("cpu", "triton", "cuda")
def test_backward_keeps_only_inputs_and_changes_none(cell, op):
    function, leaves = as_function(build(op).rounded(torch.float32).on(cell.device))
    before = [x.detach().clone() for x in leaves]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        value = function(*leaves)
    value.sum().backward()
    assert all(map(torch.equal, leaves, before))
    known = {x.untyped_storage().data_ptr() for x in (*leaves, value)}
    others = [
        x for x in saved if x.is_floating_point() and x.untyped_storage().data_ptr() not in known
    ]
    assert saved
    # aggregate puts the edge weights in the order of each direction.
    assert [x.shape for x in others] == [leaves[-1].shape] * 2 * (op == "aggregate")


@pytest.mark.only("cpu")
def test_an_input_changed_before_backward_is_an_error(cell):
    x = build("logmap0").first.requires_grad_().clone()
    value = ops.logmap0(x, -1.0)
    x.mul_(0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()


@every_op_and_sampled_method
@pytest.mark.only("cpu")
@each_dtype(torch.float32, heavy(torch.float64))
def test_the_same_bits_on_every_run_and_thread_count(cell, op, dtype):
    case = build(op, rows=affordable(op, 6001), width=24, columns=40).rounded(dtype)
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 3, 3, 8):
            torch.set_num_threads(count)
            results.append(parity.evaluate(case))
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        assert [name for name in result if not torch.equal(result[name], results[0][name])] == []


CHUNKED_OPS = ["cdist", "pair_sqdist", "aggregate", "coreset_readout"]


@pytest.mark.parametrize("op", CHUNKED_OPS)
def test_the_reference_in_chunks(op, monkeypatch):
    case = build(op, rows=40, width=32, columns=40)
    whole = parity.expect(case)
    monkeypatch.setattr("fmgnn_fast.backends.reference.chunks.CHUNK_ELEMENTS", 1000)
    sizes = []
    with use_backend("reference"):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            chunked = parity.evaluate(case)
        monkeypatch.setattr("fmgnn_fast.backends.reference.chunks.CHUNK_ELEMENTS", 20)
        assert gradgradcheck(*as_function(small(op)), fast_mode=True, check_fwd_over_rev=True)
    assert max(parity.errors(chunked, whole).values()) < 1e-12
    assert max(sizes) <= case.first.numel()
