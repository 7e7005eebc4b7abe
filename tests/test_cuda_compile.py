"""What the compilers make of csrc/cuda. They need no GPU and no built `cuda` back end.

Each test compiles just the kernels that it looks at, with the options of the real build.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CSRC = Path(__file__).resolve().parents[1] / "csrc"
pytestmark = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

# What the default model runs in float32, a pair of point ops, and cdist.
USUAL_KERNELS = """
#include "cuda/all_pairs.h"
#include "cuda/row_kernel.h"
#include "math/fuse.h"
#include "math/point_ops.h"

namespace fmgnn::gpu {
void* kernels[] = {
    (void*)row_kernel<Forward<fuse::FuseTangent<3, 1>>, float>,
    (void*)row_kernel<Forward<fuse::FuseTangent<3, 3>>, float>,
    (void*)row_kernel<Backward<fuse::FuseTangent<3, 1>>, float>,
    (void*)row_kernel<Backward<fuse::FuseTangent<3, 3>>, float>,
    (void*)row_kernel<Forward<Expmap0>, double>,
    (void*)row_kernel<Backward<MobiusAdd>, double>,
    (void*)row_kernel<Backward<Dist>, double>,
    (void*)pairs_kernel<Geodesic<float>, float, CdistCall, false>,
    (void*)pairs_kernel<Geodesic<float>, float, CdistCall, true>,
    (void*)gradient_kernel<Geodesic<float>, float, CdistCall>,
};
}
"""


@pytest.fixture
def includes(tmp_path):
    """The options that find the sources, with the generated ones written under `tmp_path`."""
    subprocess.run([sys.executable, CSRC / "generate.py", tmp_path / "generated"], check=True)
    return [f"-I{CSRC}", f"-I{tmp_path}", "-DFMGNN_TARGET=gpu"]


def nvcc(includes, *arguments):
    options = ["--options-file", CSRC / "cuda/nvcc.options", f"-I{CSRC / 'cuda/gpu'}", *includes]
    subprocess.run(["nvcc", "-std=c++20", *options, *arguments], check=True)


def dump(*arguments):
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    return subprocess.check_output([tool, *arguments], text=True, stderr=subprocess.DEVNULL)


@needs_nvcc
def test_it_holds_machine_code_for_two_generations_and_ptx_for_later_ones(includes, tmp_path):
    built = tmp_path / "partials.fatbin"
    nvcc(includes, "-fatbin", CSRC / "cuda/partials.cu", "-o", built)
    assert set(re.findall(r"sm_\d+", dump("--list-elf", built))) == {"sm_80", "sm_90"}
    assert "sm_80" in dump("--list-ptx", built)


@needs_nvcc
def test_the_usual_kernels_load_128_bits_with_no_spills_or_atomics(includes, tmp_path):
    source, ptx, built = (tmp_path / f"usual.{suffix}" for suffix in ("cu", "ptx", "cubin"))
    source.write_text(USUAL_KERNELS)
    # As in the build, sm_90's code comes from the PTX for compute_80.
    nvcc(includes, "-ptx", source, "-o", ptx)
    subprocess.run(["nvcc", "-cubin", "-arch=sm_90", ptx, "-o", built], check=True)

    # Spilled registers go to the stack.
    stack_bytes = dict(re.findall(r"(\w+):\s+REG:\d+ STACK:(\d+)", dump("-res-usage", built)))
    assert len(stack_bytes) == USUAL_KERNELS.count("(void*)")
    assert {name: size for name, size in stack_bytes.items() if size != "0"} == {}
    for code in dump("-sass", built).split("Function : ")[1:]:
        name = code.split()[0]
        assert ("LDGSTS.E.BYPASS.128" if "row_kernel" in name else "LDG.E.128") in code, name
        assert not re.search(r"\s(ATOM[GS]?|REDG?)\.", code), name


def test_an_op_that_the_skeleton_cannot_serve_does_not_compile(includes):
    source = """
    #include "cuda/row_kernel.h"
    #include "math/lorentz.h"
    using namespace fmgnn::gpu;
    auto run = run_row_op<RowOpOf<lorentz::Project>>;
    """
    options = ["-std=c++20", "-fsyntax-only", f"-I{CSRC / 'cuda/host'}", *includes]
    run = subprocess.run(
        ["c++", *options, "-xc++", "-"], input=source, capture_output=True, text=True
    )
    assert run.returncode != 0
    assert "out of this op's back ends in the op table" in run.stderr.replace("\\'", "'")
