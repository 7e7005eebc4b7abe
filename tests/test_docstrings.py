"""Every public name has a docstring with an example that is true, and a place in the manual."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import fmgnn_fast

ROOT = Path(__file__).parents[1]
INTERNAL = ("app", "backends", "diagnostics", "kernels", "op_table")
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("fmgnn_fast/**/*.py"))
}


def modules_with(text):
    return [name for name, path in SOURCES.items() if text in path.read_text("utf-8")]


PUBLIC_MODULES = [
    name
    for name in modules_with("__all__ =")
    if "._" not in name and not set(name.split(".")) & set(INTERNAL)
]


def imported(module):
    """Only a module that wraps another project may be missing, with that project."""
    for extra in {"geoopt", "hypll", "pykeen"} & set(module.split(".")):
        pytest.importorskip(extra)
    return importlib.import_module(module)


def public_names(module):
    """The functions and classes of a module, by their full names."""
    names = [*imported(module).__all__, *(fmgnn_fast._MODULE_OF if module == "fmgnn_fast" else ())]
    values = {f"{module}.{name}": getattr(imported(module), name) for name in names}
    return {name: value for name, value in values.items() if callable(value)}


@pytest.mark.parametrize("module", modules_with(">>> "))
def test_examples_are_true(module):
    # The imports are those that the manual's first page tells the reader to assume.
    (imports,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/index.md").read_text("utf-8"), re.S
    )
    exec(imports, names := {})
    if "import ManifoldParameter" in SOURCES[module].read_text("utf-8"):
        pytest.importorskip("geoopt")
    torch.manual_seed(0)
    failed, attempted = doctest.testmod(imported(module), extraglobs=names, verbose=False)
    assert attempted
    assert not failed


def test_the_reference_has_every_public_module():
    """A module's line brings in all of its names. Those of the package itself stand one by one."""
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    wanted = {*PUBLIC_MODULES, *public_names("fmgnn_fast")} - {"fmgnn_fast"}
    assert wanted - set(re.findall(r"^::: (\S+)", pages, re.M)) == set()
