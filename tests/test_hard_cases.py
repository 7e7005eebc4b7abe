"""Inputs on which plain formulas lose their digits: each listed case, then its whole kind.

The bars are relative, entry by entry or row by row, so a large result cannot hide a small one.
"""

import json
from pathlib import Path

import pytest
import torch
from judge import DISTANCE_OPS, each_dtype, heavy

from fmgnn_fast.diagnostics import parity
from fmgnn_fast.diagnostics.parity import Case

CASES = json.loads(Path(__file__).with_name("hard_cases.json").read_text())["cases"]
BARS = {torch.float32: (1e-4, 1e-3), torch.float64: (1e-9, 1e-8)}  # values, gradients
DIRECTIONS = 8

each_case = pytest.mark.parametrize(
    ("op", "listed"),
    [
        pytest.param(op, listed, id=f"{op}-{listed['case']}")
        for listed in CASES
        for op in (DISTANCE_OPS if listed["op"] == "dist" else [listed["op"]])
    ],
)


def row_by_row(op, x, y, k):
    """The case in which row i of x meets row i of y, with an incoming gradient of 1."""
    k = None if k is None else torch.tensor(k, dtype=torch.float64)
    rows = len(x)
    if op == "pair_sqdist":
        pairs = torch.arange(2 * rows).view(2, rows)
        return Case(op, {"x": torch.cat([x, y]), "pairs": pairs, "k": k}, torch.ones(rows))
    if op in DISTANCE_OPS:
        return Case(
            op, {"x": x, "y": y, "k": k}, torch.eye(rows) if op == "cdist" else torch.ones(rows)
        )
    return Case(op, {"v" if op == "expmap0" else "x": x, "k": k} | ({} if y is None else {"y": y}))


def points(listed):
    return [
        None if listed[name] is None else torch.tensor([listed[name]], dtype=torch.float64)
        for name in "xy"
    ]


@each_case
@each_dtype(torch.float32, heavy(torch.float64))
def test_listed_value(cell, op, listed, dtype):
    case = row_by_row(op, *points(listed), listed["k"])
    if op not in DISTANCE_OPS:
        case = Case(op, case.arguments, torch.tensor([[1.0, 0.0]]))
    found = parity.evaluate(case.rounded(dtype).on(cell.device))
    assert all(tensor.isfinite().all() for tensor in found.values())

    value, slope = listed["value"], 1
    if op == "pair_sqdist":
        value, slope = value**2, 2 * value
    value_bar, gradient_bar = BARS[dtype]
    assert found["value"].flatten()[0].item() == pytest.approx(value, rel=value_bar, abs=0)
    for name, key in ((next(iter(case.arguments)), "grad_x0"), ("k", "grad_k")):
        if listed[key] is not None:
            right = pytest.approx(slope * listed[key], rel=gradient_bar, abs=0)
            assert found[name].flatten()[0].item() == right, name


def planes(width):
    """Orthonormal bases `[DIRECTIONS, 2, width]`; at width 1 the second vector is zero."""
    generator = torch.Generator().manual_seed(width)
    normal = torch.randn(DIRECTIONS, width, 2, generator=generator, dtype=torch.float64)
    bases = torch.linalg.qr(normal).Q.mT
    return torch.nn.functional.pad(bases, (0, 0, 0, 2 - bases.shape[1]))


def assert_rows_hold(case, cell, *, unchecked=()):
    case = case.rounded(torch.float32)
    found, expected = parity.evaluate(case.on(cell.device)), parity.expect(case)
    for name, right in expected.items():
        assert found[name].isfinite().all(), name
        if name in unchecked:
            continue
        error, size = (found[name].cpu() - right).abs(), right.abs()
        if right.dim() == 2 and (name, case.op) != ("value", "cdist"):
            error, size = error.amax(1), size.amax(1)
        bar = BARS[torch.float32][name != "value"]
        assert (error <= bar * size).all(), f"{name}: {(error / size).nan_to_num().max():.2g}"


@each_case
@pytest.mark.parametrize("width", [37, *map(heavy, [1, 2, 3, 64, 1024])])
def test_kind_in_any_direction(cell, op, listed, width):
    x, y = (None if p is None else (p @ planes(width)).squeeze(1) for p in points(listed))
    unchecked = ["k"] * (listed["grad_k"] is None) + ["x", "y"] * (listed["grad_x0"] is None)
    assert_rows_hold(row_by_row(op, x, y, listed["k"]), cell, unchecked=unchecked)


@pytest.mark.parametrize("op", DISTANCE_OPS)
@pytest.mark.parametrize(
    ("k", "norm"),
    [(-1.0, 0.9999), (1.0, 1e4), *map(heavy, [None, -0.3, 1.0, 0.0], [1e6, 1.825, 0.7, 1e-6])],
)
def test_close_points_by_decades(cell, op, k, norm):
    radial, across = planes(24).unbind(1)
    steps = torch.logspace(-7, -1, DIRECTIONS, dtype=torch.float64)[:, None]
    x = norm * radial
    assert_rows_hold(row_by_row(op, x, x + norm * steps * (across - radial) / 2, k), cell)


@pytest.mark.op("mobius_add")
@pytest.mark.parametrize(
    ("k", "x_in_plane", "y_in_plane"),
    [
        pytest.param(-1.0, (0.5, 0), (-0.5, 1e-6), id="nearly opposite"),
        pytest.param(-1.0, (0.9999, 0), (-0.9998, 1e-5), id="nearly opposite at the boundary"),
        pytest.param(-1.0, (0.995, 0), (0, 1e-6), id="a small step near the boundary"),
        pytest.param(-1.0, (1e-20, 0), (0, 1e-20), id="tiny"),
        pytest.param(1.0, (1e4, 0), (0, 1e-3), id="a small step far out"),
        pytest.param(1.0, (1e4, 0), (-1e4, 1), id="nearly opposite far out"),
        pytest.param(1.0, (0, 0.3), (1e4, 0), id="a long step"),
        pytest.param(1.0, (0.5, 0), (1.99, 0.01), id="near the pole"),
    ],
)
def test_mobius_add_keeps_its_digits(cell, k, x_in_plane, y_in_plane):
    x, y = (torch.tensor(p, dtype=torch.float64) @ planes(24) for p in (x_in_plane, y_in_plane))
    assert_rows_hold(row_by_row("mobius_add", x, y, k), cell)


@pytest.mark.op("dist")
def test_a_python_curvature_is_not_rounded(cell):
    """Rounding this k to float32 moves the boundary by a part of these points' distance to it."""
    x = (1 - 1e-6) / 0.3**0.5 * planes(24)[:, 0]
    assert_rows_hold(Case("dist", {"x": x, "y": -x, "k": -0.3}), cell)
