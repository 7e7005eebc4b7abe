"""The schemas that exported programs of the releases hold give what today's ops give."""

import re

import pytest
import torch
from test_launch_checks import recorded, registered
from torch.testing import assert_close

from fmgnn_fast.op_table import TABLE
from fmgnn_fast.ops._released_schemas import RELEASED


def as_released(op, given, join):
    """The scalars follow the curvatures in `k`. An argument that the op has lost is unset."""
    found = dict(given)
    if scalars := TABLE[op].scalars:
        found["k"] = join([given[name] for name in ("k", *scalars)])
    kinds = dict(reversed(argument.split()) for argument in RELEASED[op].split(", "))
    return {
        name: found.get(name, False if kind == "bool" else None) for name, kind in kinds.items()
    }


def test_each_op_with_a_later_version_is_migrated():
    assert {name for name, op in TABLE.items() if op.overload != "default"} == set(RELEASED)


@pytest.mark.parametrize("op", RELEASED)
def test_both_passes_and_autograd(op):
    grad, needs, *args = recorded(op).values()
    names = TABLE[op].arguments
    given, needed = (dict(zip(names, each, strict=True)) for each in (args, needs))
    for name in names.keys() - TABLE[op].scalars - {*re.findall(r"\w+", RELEASED[op])}:
        given[name], needed[name] = None, False  # the op has gained this optional argument since
    args, needs = [*given.values()], [*needed.values()]
    value = registered(op, False)("cpu", *args)
    found = iter(registered(op, True)("cpu", grad, needs, *args))
    gradients = {name: next(found) if needed[name] else None for name in names}

    old = as_released(op, given, torch.cat)
    old_needs = {name: bool(need) for name, need in as_released(op, needed, any).items()}
    expected = [x for n, x in as_released(op, gradients, torch.cat).items() if old_needs[n]]
    backward = getattr(torch.ops.fmgnn_fast, f"{op}_backward").default
    assert_close(backward("cpu", grad, [*old_needs.values()], *old.values()), expected)

    leaves = {name: x.clone().requires_grad_() for name, x in old.items() if old_needs[name]}
    out = getattr(torch.ops.fmgnn_fast, op).default("cpu", *(old | leaves).values())
    assert_close(out, value)
    assert_close(list(torch.autograd.grad(out, [*leaves.values()], grad)), expected)


def test_the_two_halves_of_a_poincare_linear_layer():
    grad, _, *args, k, form = recorded("plane_point").values()
    k, ops = k.clone().requires_grad_(), torch.ops.fmgnn_fast
    logits = ops.plane_logits("cpu", *args, k, form)
    old, new = ops.logits_to_point("cpu", logits, k), ops.plane_point("cpu", *args, k, form)
    d_logits, d_k = ops.logits_to_point_backward(
        "cpu", grad, [True] * 2, logits.detach(), k.detach()
    )
    (of_logits,) = torch.autograd.grad(logits, k, d_logits, retain_graph=True)
    found = old, *torch.autograd.grad(old, k, grad), of_logits + d_k
    assert_close(found, (new, *torch.autograd.grad(new, k, grad) * 2), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_stored_program_loads_and_runs(tmp_path):
    class Released(torch.nn.Module):
        def forward(self, x, y, k):
            return torch.ops.fmgnn_fast.lorentz_space_residual.default("cpu", x, y, k)

    x, y, k, weight = (recorded("lorentz_space_residual")[n] for n in ("x", "y", "k", "weight"))
    inputs = x, y, torch.cat([k, weight])
    torch.export.save(torch.export.export(Released(), inputs), tmp_path / "program.pt2")
    program = torch.export.load(tmp_path / "program.pt2")
    assert "lorentz_space_residual.default" in program.graph_module.code
    expected = registered("lorentz_space_residual", False)("cpu", x, y, k, weight)
    assert_close(program.module()(*inputs), expected)
