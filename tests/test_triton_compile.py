"""What the Triton compiler makes of the kernels, which needs no GPU: `pytest --compiled`.

Compiling is the cost, so the tests share a few variants. test_parity_ptx.py runs many more.
"""

import re
import sys
from pathlib import Path

import pytest
import torch

from fmgnn_fast import ops
from fmgnn_fast.backends import OPS
from fmgnn_fast.op_table import EVERY_OP

pytest.importorskip("triton", reason="Triton has no wheel for this platform")
ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "bench"))

import counts  # noqa: E402
import machine_code  # noqa: E402
import step_counts  # noqa: E402
from triton_ahead_of_time import TARGETS, compiled, cubin_file, uses  # noqa: E402

from fmgnn_fast.kernels.language import TRITON_3_6  # noqa: E402

pytestmark = pytest.mark.compiled
slow = pytest.mark.slow

CONSUMER_CARDS = ("sm_89", "sm_120")
SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}  # sm_86's for sm_80
SHARED_MEMORY |= dict.fromkeys(CONSUMER_CARDS, 99 * 1024)
MATRIX_INSTRUCTION = {"sm_90": r"wgmma.*f16", "gfx942": r"v_mfma_f32.*f16"}
MATRIX_INSTRUCTION |= dict.fromkeys(("sm_80", *CONSUMER_CARDS), r"mma.*f16")
TILE_KERNELS = ("all_pairs_kernel", "all_pairs_backward_kernel", "readout_kernel")
WIDE_LOAD = r"ld\.global.*(v4\.b32|v2\.b64)"
FIXED_CORESET = {"constants": ("coreset", "k")}  # as in the default model

# Between them these launch every kernel. Narrow rows make the slow ones quicker to compile.
SHARE_THEIR_KERNELS = ("diffuse", "lorentz_space_cdist", "sampled_entity_loss")
SETTINGS = {
    "coreset_readout": FIXED_CORESET,
    "fuse_aggregate": {"shared": True},
    **{op: {"width": 5} for op in ("sampled_loss", "distortion", "ranks", "nearest")},
    **{op: {"width": 32} for op in ("entity_loss", "entity_ranks", "top_entities")},
    "entity_scores": {"width": 16},  # at 32, Triton 3.6 spills 8 bytes of its backward on sm_89
    "lorentz_space_contrastive_loss": {"width": 16},
    "lorentz_space_attention": {"width": 16, "constants": ("attn_mask",)},
}
OWN_KERNELS = [n for n, op in EVERY_OP.items() if op.triton and n not in SHARE_THEIR_KERNELS]
ONE_OF_EACH = [(op, SETTINGS.get(op, {})) for op in ("dist", "fuse_tangent", *OWN_KERNELS)]
# The sizes that the kernels are designed for.
TUNED = [
    *((op, {}) for op in OPS),
    ("riemannian_step", {}),
    ("cdist", {"constants": ("y", "k")}),
    ("cdist", {"width": 128}),
    ("cdist", {"width": 128, "dtype": "bfloat16", "constants": ("k",)}),
    ("coreset_readout", FIXED_CORESET),
    ("coreset_readout", {"width": 128, **FIXED_CORESET}),
    ("fuse_tangent", {"width": 128, "dtype": "bfloat16", "constants": ("k",)}),
    ("fuse_tangent", {"dtype": "bfloat16", "shared": True}),
    ("aggregate", {"width": 128, "dtype": "bfloat16"}),
]


def has_tiles(kernel):
    """Whether it should multiply on tensor cores. Attention's exact tiles are in float64."""
    if kernel.name == "attention_kernel":
        return not list(kernel.src.constants.values())[-1].settings.exact
    return kernel.name in TILE_KERNELS


def each_call(calls):
    """Only `aggregate` compiles quickly."""
    cases = [
        pytest.param(
            call, id=f"{call[0]}{call[1] or ''}", marks=[slow] * (call != ("aggregate", {}))
        )
        for call in calls
    ]
    return pytest.mark.parametrize("call", cases)


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_fits_with_tensor_cores_and_no_atomics(target):
    kernels = [kernel for op, how in ONE_OF_EACH for kernel in compiled(target, op, **how)]
    sources = (path.read_text() for path in ROOT.glob("kernels/*.py"))
    defined = {name for source in sources for name in re.findall(r"def (\w+_kernel)\(", source)}
    assert {kernel.name for kernel in kernels} == defined - {"probe_kernel"}  # which is empty
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_MEMORY[target], kernel.name
        assert uses(kernel, MATRIX_INSTRUCTION[target]) == has_tiles(kernel), kernel.name
        if target in CONSUMER_CARDS and has_tiles(kernel):
            # Attention takes all registers, and on sm_120 Triton 3.6 wants two more for its keys.
            most = 8 * (kernel.name == "attention_kernel" and TRITON_3_6)
            assert machine_code.resources(cubin_file(kernel)).spilled_bytes <= most, kernel.name
        assert not uses(kernel, r"atom\.|red\.|\w+_atomic"), kernel.name


@each_call(TUNED)
def test_no_spills_few_registers_and_wide_loads(call):
    """Four programs of a tile kernel share a multiprocessor, but in backward each of d = 128 and
    the gradients of further operands takes one away.
    """
    op, how = call
    has_sums = len(how.get("constants", ())) < 2
    in_backward = (128, 168, 255)[("width" in how) + has_sums]
    backward = compiled("sm_90", op, **how)[-1] if op == "cdist" else None
    if op == "coreset_readout":
        backward = [k for k in compiled("sm_90", op, **how) if k.name == "readout_kernel"][-1]
    for kernel in compiled("sm_90", op, **how):
        registers, spilled = machine_code.resources(cubin_file(kernel))
        assert spilled == 0, kernel.name
        most = in_backward if kernel is backward else 128
        assert registers <= most or kernel.name not in TILE_KERNELS, kernel.name
        # One reads a few sums of each program, and one y, whose four halves are 64 bits.
        reads_little = ["program_sums_kernel", *["prepare_kernel"] * ("dtype" in how)]
        assert uses(kernel, WIDE_LOAD) or kernel.name in reads_little


@each_call([call for call in TUNED if "fuse" in call[0]])
def test_fusion_is_one_launch_each_way_with_a_row_to_a_thread(call):
    """A thread that held several rows would have each scalar instruction once for each."""
    forward, backward, sums = compiled("sm_90", call[0], **call[1])
    assert sums.name == "program_sums_kernel"  # of the gradients of lam, k and the bias
    for kernel in forward, backward:  # only the scalar stage takes square roots
        assert 0 < kernel.asm["ptx"].count("sqrt.") <= kernel.asm["ttgir"].count("math.sqrt")


@each_call(ONE_OF_EACH)
def test_a_new_row_count_compiles_nothing(call):
    op, how = call
    before = {kernel.hash for kernel in compiled("sm_90", op, **how)}
    for rows in (1, 4096):
        assert {kernel.hash for kernel in compiled("sm_90", op, rows=rows, **how)} <= before


@slow
@pytest.mark.parametrize("k", [-1.0, 0.0, 1.0])
def test_cdist_takes_at_most_60_instructions_a_pair(k):
    each = counts.instructions(counts.cdist_forward(k)) / (counts.TILE_ROWS * counts.COLUMNS)
    assert 20 < each <= 60  # the formula alone takes 20


@slow
@pytest.mark.parametrize("kind", ["tree", "clusters", "direction"])
def test_real_points_take_at_most_half_as_much_again(kind):
    width = counts.width_of(kind)
    real, spread = (counts.cdist_passes(points, width) for points in (kind, "spread"))
    assert all(0 < one <= 1.5 * other for one, other in zip(real, spread, strict=True))


@slow
def test_the_copies_of_an_unrolled_loop_share_its_runs():
    """The assembler unrolls the loop over a close pair's coordinates. It adds no maximum."""
    x, y = counts.points(counts.TILE_ROWS), counts.points(counts.COLUMNS)
    reports = [counts.last_launch(lambda x=x: ops.cdist(x, y, -1.0)) for x in (x, y[:64])]
    in_ptx = [report.warps_by("opcode")["max.f32"] for report in reports]
    in_machine_code = [counts.machine_instructions(report)["FMNMX"] for report in reports]
    assert in_machine_code[1] - in_machine_code[0] == pytest.approx(in_ptx[1] - in_ptx[0], rel=0.1)
    assert in_ptx[1] > in_ptx[0]


def test_the_contrastive_loss_takes_few_launches_and_nothing_of_the_size_of_all_pairs():
    launches, largest = counts.contrastive_launches(32_768, 512)
    assert 0 < launches["triton"] + launches["torch"] <= 20
    assert largest < 2 * 32_768 * 512  # the gradients; all pairs are 32 times as many


@slow
def test_bfloat16_takes_fewer_instructions_than_float32():
    half = counts.cdist_forward(dtype=torch.bfloat16)
    assert counts.instructions(half) < counts.instructions(counts.cdist_forward())


@slow
def test_the_readouts_backward_has_at_most_144_barriers_a_tile():
    assert 0 < counts.backward("coreset_readout", all_gradients=True).barriers <= 144


@slow
def test_a_close_pair_costs_no_more_among_many_columns():
    assert 0 < counts.cost_of_a_close_pair(1000) < 1.2 * counts.cost_of_a_close_pair(100)


@pytest.mark.parametrize(("rows", "columns"), [(1, 4096), (1, 100_000), (100, 4096), (4096, 4096)])
def test_few_rows_fill_the_multiprocessors(rows, columns):
    assert min(counts.cdist_programs(rows, columns)) >= counts.MULTIPROCESSORS


@slow
def test_a_small_step_makes_few_launches():
    """docs/triton.md has the counts. Python calls differ between versions of torch."""
    counts = step_counts.counts_of(step_counts.model_step(sparse=False))
    assert 0 < counts["triton"] <= 20
    assert 0 < counts["torch"] <= 16
