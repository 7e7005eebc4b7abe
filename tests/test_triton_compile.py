"""What the Triton compiler makes of the kernels, which needs no GPU."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fmgnn_fast.backends import METHODS, OPS

pytest.importorskip("triton", reason="Triton has no wheel for this platform")

SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}  # sm_86's for sm_80
MATRIX_INSTRUCTION = {"sm_80": r"mma.*tf32", "sm_90": r"wgmma.*tf32", "gfx942": r"v_mfma_f32"}
TILE_KERNELS = ("cdist_kernel", "cdist_backward_kernel", "readout_kernel")
WIDE_LOAD = r"ld\.global.*(v4\.b32|v2\.b64)"


def calls(ops, width, dtype, **options):
    return [{"op": op, "width": width, "dtype": dtype, **options} for op in ops]


# The sizes that the kernels are designed for.
TUNED = [
    *calls(OPS, 64, "float32"),
    *calls(OPS, 128, "float32"),
    *calls(("fuse_tangent", "cdist", "aggregate"), 128, "bfloat16", constants=["k"]),
    *calls(("cdist",), 64, "bfloat16", constants=["k"]),
    *calls(("fuse_tangent",), 64, "bfloat16", shared=True),
]
RICHEST_METHODS = calls(("transp", "lorentz_expmap"), 64, "float32")
OTHER_ROW_COUNTS = [call for rows in (1, 4096) for call in calls(OPS, 64, "float32", rows=rows)]
CALLS = {
    "sm_90": [
        *TUNED,
        *calls(METHODS, 64, "float32"),
        *OTHER_ROW_COUNTS,
        *calls(("cdist", "aggregate"), 13, "float64"),
    ],
    "sm_80": [
        *calls(OPS, 64, "float32"),
        *calls(("dist", "cdist"), 1, "float16", columns=7),
        *RICHEST_METHODS,
    ],
    "gfx942": [*calls(OPS, 64, "float32"), *RICHEST_METHODS],
}

# A target's tests share one compilation, so they stay on one worker.
each_target = pytest.mark.parametrize(
    "target", [pytest.param(target, marks=pytest.mark.xdist_group(target)) for target in CALLS]
)
on_sm_90 = pytest.mark.xdist_group("sm_90")
each_tuned_call = pytest.mark.parametrize(
    "call", TUNED, ids=lambda call: "-".join(map(str, call.values()))
)


@functools.cache
def compile_all(target):
    script = Path(__file__).with_name("triton_ahead_of_time.py")
    return subprocess.run(
        [sys.executable, script, target, json.dumps(CALLS[target])],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )


def launches(target, call=None):
    """The kernels of one call in the order of their launches, or those of all calls."""
    done = compile_all(target)
    assert done.returncode == 0, done.stderr[-4000:]
    by_call = json.loads(done.stdout)
    if call is None:
        return [kernel for kernels in by_call for kernel in kernels]
    return by_call[CALLS[target].index(call)]


def uses(kernel, pattern):
    return any(re.match(pattern, instruction) for instruction in kernel["instructions"])


@each_target
def test_every_kernel_compiles(target):
    sources = Path(__file__).parents[1].joinpath("kernels").glob("*.py")
    defined = {name for s in sources for name in re.findall(r"def (\w+_kernel)\(", s.read_text())}
    assert {kernel["name"] for kernel in launches(target)} == defined


@each_target
def test_shared_memory_fits(target):
    assert max(kernel["shared"] for kernel in launches(target)) <= SHARED_MEMORY[target]


@each_target
@pytest.mark.parametrize("op", ["cdist", "coreset_readout"])
def test_distances_use_tensor_cores(target, op):
    kernels = launches(target, *calls([op], 64, "float32"))
    tiled = [kernel for kernel in kernels if kernel["name"] in TILE_KERNELS]
    assert [uses(kernel, MATRIX_INSTRUCTION[target]) for kernel in tiled] == [True, True]


@each_target
def test_no_kernel_uses_atomics(target):
    assert not [k["name"] for k in launches(target) if uses(k, r"atom\.|red\.|\w+_atomic")]


@each_tuned_call
@on_sm_90
def test_no_register_spills(call):
    assert {k["name"]: k["spilled"] for k in launches("sm_90", call) if k["spilled"]} == {}


@each_tuned_call
@on_sm_90
def test_loads_are_128_bits_wide(call):
    assert [k["name"] for k in launches("sm_90", call) if not uses(k, WIDE_LOAD)] == []


@pytest.mark.parametrize("call", [call for call in TUNED if "fuse" in call["op"]], ids=str)
@on_sm_90
def test_fusion_is_one_launch_each_way_with_a_row_to_a_thread(call):
    """A thread that held several rows would have each scalar instruction once for each."""
    forward, backward = launches("sm_90", call)
    for written, run in (forward["roots"], backward["roots"]):
        assert 0 < run <= written


@pytest.mark.parametrize("call", OTHER_ROW_COUNTS, ids=lambda call: f"{call['op']}-{call['rows']}")
@on_sm_90
def test_a_new_row_count_compiles_nothing(call):
    before = launches("sm_90", *calls([call["op"]], 64, "float32"))
    assert {k["hash"] for k in launches("sm_90", call)} <= {k["hash"] for k in before}
