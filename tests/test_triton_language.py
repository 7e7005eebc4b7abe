"""Device functions: Triton 3.6 mixes up tuples that flatten alike, and `inline` prevents that."""

import ast
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton has no wheel for this platform")

import triton.language as tl  # noqa: E402

from fmgnn_fast.kernels.language import inline  # noqa: E402
from fmgnn_fast.kernels.probe import probe_kernel  # noqa: E402


@inline
def below_the_corner(matrix):
    return matrix[1][0]


@triton.jit
def nestings_kernel(x, out):
    a, b, c, d = tl.load(x), tl.load(x + 1), tl.load(x + 2), tl.load(x + 3)
    tl.store(out, below_the_corner(((a,), (b, c, d))))
    tl.store(out + 1, below_the_corner(((a, b), (c, d))))
    tl.store(out + 2, below_the_corner(matrix=((a, b, c), (d,))))
    tl.store(out + 3, below_the_corner(((), (a, b, c, d))))


@pytest.mark.compiled
@pytest.mark.only("triton")
def test_tuples_that_flatten_alike_are_told_apart(cell):
    x = torch.arange(4.0, device=cell.device)
    out = torch.empty_like(x)
    nestings_kernel[(1,)](x, out)
    assert out.tolist() == [1, 2, 3, 0]


@pytest.mark.compiled
@pytest.mark.only("triton-ptx")
def test_the_probe_of_a_card_compiles(cell):
    assert ".entry probe_kernel" in probe_kernel[(1,)](0).asm["ptx"]


def test_only_kernels_are_declared_without_inline():
    jitted = [
        node.name
        for source in Path(__file__).parents[1].joinpath("kernels").rglob("*.py")
        for node in ast.walk(ast.parse(source.read_text("utf-8")))
        if isinstance(node, ast.FunctionDef)
        and any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    assert jitted
    assert [name for name in jitted if not name.endswith("_kernel")] == []
