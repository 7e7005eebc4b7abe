"""The PTX executor on hand-written PTX: a planted fault for each check, and single instructions."""

import math

import numpy as np
import ptx
import pytest
import torch
from ptx.kernel import Kernel
from ptx.launch import BATCH_THREADS, Launch
from ptx.tensor_cores import multiply_add

# %own is the address of the thread's own entry of x, %slot that of its word of shared memory, and
# %across that of the word of a thread in the other warp.
KERNEL = """
.visible .entry planted(.param .u64 planted_param_0) {{
    ld.param.b64 %x, [planted_param_0];
    mov.u32 %t, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.s32 %i, %block, 64, %t;
    mad.wide.s32 %own, %i, 4, %x;
    shl.b32 %slot, %t, 2;
    xor.b32 %across, %slot, 128;
    xor.b32 %beside, %slot, 4;
    setp.eq.s32 %first, %t, 0;
    setp.lt.s32 %first_warp, %t, 32;
    {}
    ret;
}}
"""


def run(body, x=None, blocks=1):
    """Blocks of two warps, on `x`, which by default holds each thread's number."""
    x = torch.arange(64 * blocks, dtype=torch.int32) if x is None else x
    kernel = Kernel(KERNEL.format(body))
    return x, Launch(kernel, (blocks, 1, 1), 64, 256, [x.data_ptr()], [x]).run()


WRITE, SAVE = "st.shared.b32 [%slot], %t;", "st.global.b32 [%own], %r;"
COPY = "cp.async.ca.shared.global [%slot], [%own], 4; cp.async.commit_group;"
WAIT, BARRIER, WARP_BARRIER = "cp.async.wait_group 0;", "bar.sync 0;", "bar.warp.sync -1;"
READ_ACROSS, READ_BESIDE = (f"ld.shared.b32 %r, [{place}];" for place in ("%across", "%beside"))
# Every thread reads x[0], and the first then writes it.
UPDATE = "ld.global.b32 %r, [%x]; add.s32 %r, %r, 5; @%first st.global.b32 [%x], %r;"
TAKE_LANE = "shfl.sync.idx.b32 %r, %r, {}, 31, -1;"
UPDATE_THROUGH_LANE = UPDATE.replace("@", TAKE_LANE.format(1) + "@")

FAULTS = {
    "a load past the end": (ptx.OutOfBounds, "ld.global.b32 %r, [%own+4];"),
    "a store before the start": (ptx.OutOfBounds, "st.global.b32 [%own+-4], %t;"),
    "past shared memory": (ptx.OutOfBounds, "st.shared.b32 [%slot+4], %t;"),
    "before shared memory": (ptx.OutOfBounds, "ld.shared.b32 %r, [%slot+-4];"),
    "an address that was never set": (ptx.OutOfBounds, "ld.global.b32 %r, [%nowhere];"),
    "a misaligned vector": (ptx.Misaligned, "ld.global.v4.b32 {%a, %b, %c, %d}, [%x+8];"),
    "a misaligned shared word": (ptx.Misaligned, "@%first st.shared.b32 [%slot+2], %t;"),
    "a barrier in a branch": (ptx.Divergence, f"@%first_warp bra $end; {BARRIER} $end:"),
    "a guarded barrier": (ptx.Divergence, f"@%first_warp {BARRIER}"),
    "a shuffle of part of a warp": (
        ptx.Divergence,
        "@%first bra $end; shfl.sync.bfly.b32 %r, %t, 1, 31, -1; $end:",
    ),
    "a read after a write": (ptx.Race, WRITE + READ_ACROSS + SAVE),
    "a write after a read": (ptx.Race, READ_ACROSS + WRITE + SAVE),
    "two writes": (ptx.Race, WRITE + "st.shared.b32 [%across], %t;"),
    "two writes in one instruction": (ptx.Race, "st.global.b32 [%x], %t;"),
    "two warps in one instruction": (ptx.Race, "st.shared.b32 [0], %t;"),
    "a byte inside a word": (ptx.Race, WRITE + "ld.shared.u8 %r, [%across+3];" + SAVE),
    "lanes of one warp": (ptx.Race, WRITE + READ_BESIDE + SAVE),
    "a warp's barrier between warps": (ptx.Race, WRITE + WARP_BARRIER + READ_ACROSS + SAVE),
    "a copy read with no barrier": (ptx.Race, COPY + BARRIER + WAIT + READ_ACROSS + SAVE),
    "a racy value stored": (ptx.Race, UPDATE + BARRIER + SAVE),
    "a racy value as a guard": (ptx.Race, UPDATE + "setp.eq.s32 %p, %r, 5; @%p bra $end; $end:"),
    "a racy value as an address": (ptx.Race, UPDATE + "and.b32 %r, %r, 4; ld.shared.b32 %r, [%r];"),
    "a racy value shuffled": (
        ptx.Race,
        UPDATE + TAKE_LANE.format(1) + "@%first st.shared.b32 [0], %r;",
    ),
    "a racy value selected": (ptx.Race, UPDATE + "selp.b32 %r, 0, %r, %first;" + BARRIER + SAVE),
    "a racy value reduced": (ptx.Race, UPDATE + "redux.sync.add.s32 %r, %r, -1;"),
    "two updates through another lane": (ptx.Race, UPDATE_THROUGH_LANE * 2),
    "an unknown instruction": (ptx.UnknownInstruction, "brev.b32 %r, %t;"),
    "an unknown modifier": (ptx.UnknownInstruction, "add.cc.s32 %r, %t, %t;"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    error, body = FAULTS[fault]
    with pytest.raises(error, match="in planted"):
        run(body)


def test_bounds_are_those_of_the_view():
    with pytest.raises(ptx.OutOfBounds, match="4 bytes at offset 252 of a tensor of 252 bytes"):
        run("st.global.b32 [%own], %t;", torch.zeros(100, dtype=torch.int32)[:63])


@pytest.mark.parametrize("blocks", [2, BATCH_THREADS // 64 + 1], ids=["one batch", "two batches"])
def test_a_barrier_does_not_order_blocks(blocks):
    last = f"setp.eq.s32 %last, %block, {blocks - 1};"
    with pytest.raises(ptx.Race, match="another block"):
        run(f"mov.b32 %r, %t; {last} {BARRIER} @%last ld.global.b32 %r, [%x];" + SAVE, None, blocks)


@pytest.mark.parametrize(
    ("body", "partner"),
    [
        (WRITE + BARRIER + READ_ACROSS, 32),
        (WRITE + WARP_BARRIER + READ_BESIDE, 1),
        (COPY + WAIT + BARRIER + READ_ACROSS, 32),
        (f"@%first bra $late; $back: {WRITE}{BARRIER}{READ_ACROSS} bra $end;"
         "$late: bra $back; $end:", 32),
        (f"st.shared.b32 [0], %laneid; {BARRIER} shfl.sync.bfly.b32 %r, %t, 3, 31, -1;", 3),
    ],
    ids=["barrier", "warp barrier", "copy", "late at the barrier", "one lane wins"],
)  # fmt: skip
def test_ordered_accesses_pass(body, partner):
    x, report = run(body + SAVE)
    assert torch.equal(x, torch.arange(64, dtype=torch.int32) ^ partner)
    assert not report.harmless_races


@pytest.mark.parametrize(
    "body",
    [
        UPDATE,
        UPDATE_THROUGH_LANE,
        UPDATE + "selp.b32 %r, %r, 0, %first;" + BARRIER + SAVE,
        UPDATE + TAKE_LANE.format(0) + BARRIER + "@%first_warp " + SAVE,
    ],
    ids=["dropped", "feeds the write", "not selected", "not shuffled"],
)
def test_a_harmless_race_passes_and_is_reported(body):
    x, report = run(body)
    assert x[0] == 5  # added once, though the launch ran twice
    assert report.harmless_races


@pytest.mark.parametrize("before", ["", COPY, COPY + "cp.async.wait_group 1;"])
def test_shared_memory_is_nan_until_its_data_lands(before):
    x, _ = run(before + "ld.shared.b32 %r, [%slot];" + SAVE, torch.zeros(64))
    assert x.isnan().all()


def test_blocks_loop_apart_and_are_counted():
    """Block b goes round b + 1 times."""
    loop = f"$again: add.s32 %r, %r, 1; {BARRIER} setp.le.s32 %p, %r, %block; @%p bra $again;"
    x, report = run("mov.b32 %r, 0;" + loop + SAVE, blocks=3)
    assert x.tolist() == [1] * 64 + [2] * 64 + [3] * 64
    assert report.barriers == 6
    assert report.instructions == 64 * (3 * 13 + 6 * 4)
    assert report.warps_by("opcode")["add.s32"] == 2 * 6


@pytest.mark.parametrize(
    ("instruction", "bits"),
    [
        ("div.s32 %r, -7, 2", -3),
        ("rem.s32 %r, -7, 2", -1),
        ("mul.hi.u32 %r, -1, -1", -2),
        ("mul.wide.s16 %r, -300, 300", -90000),
        ("shr.s32 %r, -8, 40", -1),
        ("shl.b32 %r, 1, 32", 0),
        ("shf.l.wrap.b32 %r, 0x80000000, 1, 33", 3),
        ("bfe.s32 %r, 0xF0, 4, 4", -1),
        ("bfe.u32 %r, 0xF0, 4, 8", 15),
        ("bfi.b32 %r, 0xAB, 0xFFFF, 4, 4", 0xFFBF),
        ("prmt.b32 %r, 0x03020180, 0x07060504, 0x8741", 0xFF070401),
        ("lop3.b32 %r, 0xF0, 0xCC, 0xAA, 0x96", 0x96),
        ("clz.b32 %r, 5", 29),
        ("cvt.s32.s8 %r, 0x80", -128),
        ("cvt.rzi.s32.f32 %r, 0fFF800000", 0x80000000),  # -inf saturates
        ("cvt.rni.s32.f32 %r, 2.5", 2),
        ("cvt.rna.tf32.f32 %r, 0f3F801000", 0x3F802000),  # a tie goes away from zero
        ("cvt.rn.bf16x2.f32 %r, 0f3F808000, 0f3F818000", 0x3F803F82),  # ties go to even
        ("cvt.rn.f16x2.f32 %r, 1.0, -2.0", 0x3C00C000),
        ("fma.rn.bf16x2 %r, 0x3F804000, 0x40004000, 0x3F803F80", 0x404040A0),
        ("fma.rn.f32 %r, 0f3F800001, 0f3F7FFFFE, -1.0", 0xA8800000),  # one rounding: -2⁻⁴⁶
        ("add.rz.f32 %r, 1.0, 0fB0800000", 0x3F7FFFFF),
        ("mul.ftz.f32 %r, 0f00000001, 0f7F000000", 0),
        ("max.f32 %r, 0f7FC00000, 1.0", 0x3F800000),
        ("setp.ne.f32 %p, 0f7FC00000, 1.0; selp.b32 %r, 1, 0, %p", 0),
        ("setp.ltu.f32 %p, 0f7FC00000, 1.0; selp.b32 %r, 1, 0, %p", 1),
        ("and.b32 %r, %t, 31; redux.sync.add.s32 %r, %r, -1", 496),
        ("setp.eq.s32 %p, %laneid, 3; vote.sync.ballot.b32 %r, %p, -1", 8),
        ("lg2.approx.f32 %r, 1.0", 0),
    ],
)
def test_an_instruction_gives_the_bits_that_the_manual_defines(instruction, bits):
    x, _ = run(f"{instruction};{SAVE}")
    assert set(x.numpy().view(np.uint32).tolist()) == {bits % 2**32}


@pytest.mark.parametrize(
    ("name", "exact", "bound"),
    [
        ("lg2", torch.log2, lambda y: 2**-22),
        ("rsqrt", torch.rsqrt, lambda y: 2**-22.9 * y),
        ("sqrt", torch.sqrt, lambda y: 2**-23 * y),
        ("rcp", torch.reciprocal, lambda y: 2**-23 * 2 ** y.log2().floor()),
        ("ex2", torch.exp2, lambda y: 2**-22 * 2 ** y.log2().floor()),
    ],
)
def test_approximate_instructions_use_up_their_documented_error(name, exact, bound):
    x = torch.linspace(0.51, 1.99, 640)
    right = exact(x.double())
    run(f"ld.global.b32 %r, [%own]; {name}.approx.ftz.f32 %r, %r;{SAVE}", x, blocks=10)
    assert 0.8 < ((x - right).abs() / bound(right)).max() <= 1


@pytest.mark.parametrize(
    ("products", "c", "expected"),
    [
        ([2**-24] * 4, 1, 1 + 2**-22),  # the extra bit keeps these
        ([2**-25] * 4, 1, 1),  # and these fall off, though their sum would not
        ([2**-24] * 3 + [0], 1, 1 + 2**-23),  # the sum is truncated
        ([math.inf, 1, 0, 0], 1, math.inf),
    ],
)
def test_tensor_cores_truncate(products, c, expected):
    a, ones = np.float32([[products]]), np.ones((1, 1, 4), np.float32)
    assert multiply_add(a, ones, np.float32([[[c]]]), terms=4, extra_bits=1).item() == expected
