"""The application keeps to the library's public names, and the parts made public for it work."""

import ast
import typing
from pathlib import Path

import pytest
import torch

import fmgnn_fast
from fmgnn_fast import lorentz
from fmgnn_fast.nn.utils import FeatureProduct, freeze_pattern, share_statistics

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

OF_PYTHON_AND_TORCH = {"_asdict", "_fields", "_replace", "_indices", "_values", "_schema", "_exit"}


def test_the_application_touches_no_private_name_of_the_library():
    """`.importlinter` sees the modules that are imported, but neither names nor attributes."""
    used, defined = set(), set(OF_PYTHON_AND_TORCH)
    for file in Path(fmgnn_fast.__file__).with_name("app").rglob("*.py"):
        defined.add(file.stem)
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            match node:
                case ast.FunctionDef(name=name) | ast.Name(name, ast.Store()):
                    defined.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name) | ast.alias(name):
                    used.add(name)
    assert {name for name in used - defined if name[0] == "_" and name[1:2] != "_"} == set()


@pytest.mark.parametrize("relu_first", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_product_of_features_is_torchs(is_sparse, relu_first):
    random = torch.Generator().manual_seed(0)
    x = torch.randn(9, 7, generator=random) * (torch.rand(9, 7, generator=random) < 0.4)
    weight = torch.randn(3, 7, generator=random, requires_grad=True)
    found = FeatureProduct()(x.to_sparse_csr() if is_sparse else x, weight, relu_first=relu_first)
    expected = (x.relu() if relu_first else x) @ weight.T
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(out.square().sum(), weight) for out in (found, expected))
    torch.testing.assert_close(*gradients)


def test_wrong_features_are_named():
    with pytest.raises(ValueError, match=r"weight must have shape \[out, 3\], got \[2, 4\]"):
        FeatureProduct()(torch.eye(3).to_sparse_csr(), torch.ones(2, 4))
    with pytest.raises(TypeError, match="sparse CSR"):
        freeze_pattern(torch.eye(3))


def test_annotations_with_a_group_can_be_evaluated():
    for function in lorentz.contrastive_loss, share_statistics:
        assert typing.get_type_hints(function)["group"] == torch.distributed.ProcessGroup | None
