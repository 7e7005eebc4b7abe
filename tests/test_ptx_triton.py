"""The PTX executor behind Triton: faults planted in small kernels, and every form of `tl.dot`."""

import re

import ptx
import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton has no wheel for this platform")

import triton.language as tl  # noqa: E402

from fmgnn_fast.kernels.language import accumulate  # noqa: E402

pytestmark = pytest.mark.compiled


@pytest.fixture
def reports():
    with ptx.executed() as reports:
        yield reports


@triton.jit
def shift_kernel(x, out, offset, ALIGNED: tl.constexpr):
    at = offset + tl.arange(0, 512)
    tl.store(out + tl.arange(0, 512), tl.load(x + tl.multiple_of(at, ALIGNED)))


def test_an_overrun_is_caught_and_located(reports):
    x, out = torch.arange(514.0), torch.zeros(512)
    shift_kernel[(1,)](x, out, 2, 1)
    assert torch.equal(out, x[2:])
    with pytest.raises(ptx.OutOfBounds, match=r"shift_kernel, test_ptx_triton.py:\d+: ld"):
        shift_kernel[(1,)](x, out, 3, 1)


def test_a_false_promise_of_alignment_is_caught(reports):
    with pytest.raises(ptx.Misaligned):
        shift_kernel[(1,)](torch.zeros(514), torch.zeros(512), 2, 4)


@triton.jit
def add_twice_kernel(sums, BARRIER: tl.constexpr):
    """16 sums for 128 threads: all of them load, and 16 store."""
    at = tl.arange(0, 16)
    accumulate(sums + at, at.to(tl.float32), at < 16)
    if BARRIER:
        tl.debug_barrier()
    accumulate(sums + 15 - at, at.to(tl.float32), at < 16)


def test_the_races_of_spare_threads_in_accumulate_are_harmless(reports):
    sums = torch.ones(16)
    add_twice_kernel[(1,)](sums, BARRIER=True)
    assert sums.tolist() == [16] * 16
    assert reports[0].harmless_races


@pytest.mark.parametrize(("programs", "barrier"), [(1, False), (2, True)])
def test_a_misuse_of_accumulate_is_a_race(reports, programs, barrier):
    with pytest.raises(ptx.Race):
        add_twice_kernel[(programs,)](torch.ones(16), BARRIER=barrier)


@triton.jit
def product_kernel(a, b, out, depth, M: tl.constexpr, N: tl.constexpr, FORM: tl.constexpr):
    rows, columns, step = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 32)
    product = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, 32):
        at = start + step
        if FORM == "transposed":
            left = tl.load(a + rows + at[None, :] * M)
            right = tl.load(b + columns + at[:, None] * N)
        else:
            left = tl.load(a + rows * depth + at[None, :])
            right = tl.load(b + columns * depth + at[:, None])
        if FORM == "computed":  # which leaves it in registers
            left = tl.abs(left)
        product = tl.dot(left, right, product)
    tl.store(out + rows * N + columns, product)


def multiply(dtype, form, rows=64, columns=32):
    """Small whole numbers, whose product is exact in every type."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(9, (n, 128), generator=generator).to(dtype) for n in (rows, columns))
    stored = [x.T.contiguous() if form == "transposed" else x for x in (a, b)]
    out = torch.empty(rows, columns)
    product_kernel[(1,)](*stored, out, 128, rows, columns, form, num_warps=rows // 16)
    return out, a.float() @ b.float().T


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "dtype", "form", "rows", "columns"),
    [
        (90, torch.float16, "transposed", 64, 32),
        (80, torch.bfloat16, "plain", 64, 32),
        slow(90, torch.float32, "plain", 128, 32),
        slow(90, torch.float32, "computed", 64, 16),
        slow(90, torch.bfloat16, "computed", 64, 64),
        slow(90, torch.bfloat16, "transposed", 128, 128),
        slow(90, torch.float16, "transposed", 64, 16),
        slow(80, torch.float16, "transposed", 64, 32),
        slow(80, torch.float32, "plain", 32, 16),
    ],
    ids=str,
)
def test_pipelined_products_on_tensor_cores(architecture, dtype, form, rows, columns):
    with ptx.executed(architecture) as reports:
        assert torch.equal(*multiply(dtype, form, rows, columns))
    opcodes = " ".join(reports[0].warps_by("opcode"))
    assert {80: "mma.sync", 90: "wgmma.mma_async"}[architecture] in opcodes
    assert "cp.async" in opcodes


@pytest.mark.parametrize("removed", [r"bar\.sync", r"wgmma\.wait_group", r"cp\.async\.wait_group"])
def test_a_pipeline_without_its_waits_is_caught(reports, monkeypatch, removed):
    from ptx import driver

    def without(ptx_file, cubin_file):
        return driver.Kernel(re.sub(rf"{removed}[^;]*;", "", ptx_file.read_text()))

    monkeypatch.setattr(driver, "_decoded", without)
    with pytest.raises((ptx.Race, AssertionError)):
        torch.testing.assert_close(*multiply(torch.float16, "transposed"))
