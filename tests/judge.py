"""How close to the float64 reference a result has to be."""

from unittest import mock

import pytest
import torch

from fmgnn_fast import use_backend
from fmgnn_fast.backends import OPS
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import TABLE

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (torch.float64, torch.float32, *HALVES)
DISTANCE_OPS = ("dist", "cdist", "pair_sqdist")
GEOMETRIC_OPS = tuple(op for op in OPS if op in parity.CURVED_OPS)
ONE_MANIFOLD_OPS = tuple(op for op in GEOMETRIC_OPS if op not in parity.MANIFOLD_OPS)

# How many times the error of the plain formulas an ill-conditioned case may show.
A_FEW = 4

every_op = pytest.mark.parametrize("op", OPS)
every_op_and_method = pytest.mark.parametrize("op", parity.COMPARED_OPS)
# For a test of what the other row ops share with those of `ops`, the interpreter takes two of them.
_SAMPLED = (*OPS, "inner", "lorentz_logmap")
every_op_and_sampled_method = pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, marks=[pytest.mark.heavy] * (op not in _SAMPLED))
        for op in parity.COMPARED_OPS
    ],
)


def each_dtype(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes or DTYPES, ids=lambda d: str(d)[6:])


def kernels_only(value, *marks):
    """The reference in float64 is the judge itself, so comparing it would prove nothing."""
    return pytest.param(value, marks=[pytest.mark.only("cpu", "triton", "cuda"), *marks])


def heavy(*values):
    """A parameter set that Triton's interpreter leaves to the GPU."""
    return pytest.param(*values, marks=pytest.mark.heavy)


def affordable(op, rows):
    """Caps the rows of an op that pairs all of them, since its work grows as their square."""
    declared = TABLE[op]
    y = declared.operands.get("y")
    pairs_all_rows = not (declared.formula or declared.paired) and y and y.axes[0].name == "rows"
    return min(rows, 301) if pairs_all_rows else rows


def assert_parity(case, cell, *, ill_conditioned=False):
    """The value and every gradient have the right dtype, device and numbers."""
    placed = case.on(cell.device)
    found, expected = parity.evaluate(placed), parity.expect(case)
    assert found["value"].is_contiguous()
    for name, like in {"value": placed.first, **placed.floats}.items():
        assert (found[name].dtype, found[name].device) == (like.dtype, like.device), name
    bars = {name: tolerance(name, found[name].dtype, case.first.dtype) for name in found}
    if ill_conditioned:
        plain = parity.errors(_evaluate_plainly(case), expected)
        assert all(error < 0.1 for error in plain.values()), "the case keeps no digit to compare"
        bars = {name: max(bar, A_FEW * plain[name]) for name, bar in bars.items()}
    errors = parity.errors(found, expected)
    misses = [f"{n}: {errors[n]:.2g} > {bar:.2g}" for n, bar in bars.items() if errors[n] > bar]
    assert not misses, ", ".join(misses)


def tolerance(name, stored_as, first_dtype):
    """The halves are computed in float32, so they add one rounding to its tolerance."""
    bar = parity.VALUE_TOLERANCE if name == "value" else parity.GRADIENT_TOLERANCE
    if first_dtype == torch.float64:
        return bar * 1e-6
    return bar + torch.finfo(stored_as).eps * (stored_as in HALVES)


def _evaluate_plainly(case):
    """The reference's formulas with no help from a wider dtype."""
    dtype = torch.promote_types(case.first.dtype, torch.float32)
    with (
        use_backend("reference"),
        mock.patch("fmgnn_fast.backends.reference.precision._widest", return_value=dtype),
        mock.patch("fmgnn_fast.ops._arguments.widest", return_value=dtype),
        mock.patch("fmgnn_fast.ops._rows.widest", return_value=dtype),
    ):
        return parity.evaluate(case.on(torch.device("cpu")))
