"""The CPU row kernel's three routes: narrow rows, wide rows in double, and the float32 zone."""

import pytest
import torch
import torch.nn.functional as F
from judge import assert_parity, each_dtype
from torch.testing import assert_close

from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import TABLE

pytestmark = pytest.mark.only("cpu")
F32 = torch.float32
# One op for each shape of the skeleton: a bias, a third vector, a time axis, a number as result.
SHAPES = ["expmap0", "dist", "transp", "fuse_tangent", "lorentz_logmap", "lorentz_inner"]
ZONED_OPS = ["expmap0", "logmap0", "project", "mobius_add", "dist"]


def with_vectors(case, change):
    return case.replace(**{name: change(case.arguments[name]) for name in TABLE[case.op].vectors})


def row_errors(case):
    """Of the value and each vector's gradient, relative to the row's largest entry."""
    found, expected = parity.evaluate(case), parity.expect(case)
    for name in ("value", *TABLE[case.op].vectors):
        right = expected[name].view(len(case.first), -1)
        error = (found[name].view(right.shape) - right).abs().amax(1)
        yield name, error / right.abs().amax(1).clamp_min(torch.finfo(F32).tiny)


@pytest.mark.parametrize("op", SHAPES)
@each_dtype(F32, torch.float64, torch.bfloat16)
@pytest.mark.parametrize("width", [2, 5, 9, 15, 16, 17, 23, 31])
@pytest.mark.parametrize("rows", [7, 9, 33, 70])
def test_short_vectors_and_short_blocks(cell, op, dtype, width, rows):
    assert_parity(parity.build(op, rows=rows, width=width).rounded(dtype), cell)


@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("width", [3, 13, 21])
def test_what_lies_between_rows_is_not_used(cell, op, width):
    case = parity.build(op, rows=70, width=width).rounded(F32)

    def amid_nans(x):
        return F.pad(x.flatten(1), (0, 2), value=torch.nan)[:, :-2].view(x.shape)

    spaced = with_vectors(case, lambda x: amid_nans(x) if x.dim() > 1 else x)
    assert_close(parity.evaluate(spaced), parity.evaluate(case), rtol=0, atol=0)


@pytest.mark.pairwise
@pytest.mark.parametrize("op", ZONED_OPS)
@pytest.mark.parametrize("k", [-1.0, 1.0, -1e-9])
def test_each_row_keeps_its_digits_in_and_around_the_float32_zone(cell, op, k):
    """Norms rise slowly, so that whole blocks lie on either side of each of the zone's edges."""
    inner = torch.logspace(-25, -1, 320, dtype=torch.float64)
    outer = 1 - torch.logspace(-0.05, -6, 960, dtype=torch.float64)
    norms = torch.cat([inner, outer])[:, None] * (2.5 if op == "expmap0" and k < 0 else 1)
    case = parity.build(op, rows=len(norms), width=37, k=k)
    case = with_vectors(case, lambda x: norms * F.normalize(x, dim=-1)).rounded(F32)
    for name, errors in row_errors(case):
        assert errors.max() < 2e-6, f"{name}, at the norm {norms[errors.argmax()].item():.7g}"


@pytest.mark.parametrize("op", ZONED_OPS)
@pytest.mark.parametrize("norm", [0.0, 1.0, 1e8, torch.nan])
@pytest.mark.pairwise
def test_a_row_outside_the_zone_is_computed_as_a_narrow_one_is(cell, op, norm):
    """The tests of the domain's edges use narrow rows. This carries them over to wide ones."""
    case = with_vectors(parity.build(op, rows=40, width=8), lambda x: x / 4)
    case.first[21] = norm * torch.eye(8)[3]
    narrow = case.rounded(F32)
    wide = with_vectors(narrow, lambda x: F.pad(x, (0, 12))).call()
    assert_close(wide[:, :8] if wide.dim() == 2 else wide, narrow.call(), equal_nan=True)


@pytest.mark.op("lorentz_dist0")
@pytest.mark.only("cpu", "triton")
@pytest.mark.parametrize("width", [3, 33])
@each_dtype(F32, torch.float64)
@pytest.mark.pairwise
def test_the_distance_from_the_origin_keeps_its_digits(cell, width, dtype):
    """Whole blocks of rows lie near the origin, where the space counts, and far from it."""
    case = parity.build("lorentz_dist0", rows=100, width=width, k=-0.5)
    space = F.normalize(case.first[:, 1:]) * torch.logspace(-4.5, 3, 100)[:, None]
    case = case.replace(x=torch.cat([(2 + space.square().sum(1, True)).sqrt(), space], 1))
    found = case.rounded(dtype).on(cell.device).call().cpu().double()
    right = 2**0.5 * (space.norm(dim=1) / 2**0.5).asinh()
    assert_close(found, right, rtol=1e-4 if dtype == F32 else 1e-11, atol=0)
    assert_parity(case.rounded(dtype), cell)
