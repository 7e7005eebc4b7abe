"""Every public name has a docstring with an example that is true, and a place in the manual."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import fmgnn_fast

ROOT = Path(__file__).parents[1]
INTERNAL = ("app", "backends", "diagnostics", "kernels", "op_table")
# PyG and geoopt define these by convention, and not in a base class.
CONVENTIONAL = {"reset_parameters", "stabilize_group"}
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


def own_members(cls):
    """Its public methods and properties, but for those that only override another project's."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fmgnn_fast")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name in vars(base) if not name.startswith("_")} - theirs
    members = {name: getattr(cls, name) for name in sorted(names - CONVENTIONAL)}
    # PyG adds generated methods to the class of a conv, from a module that has no file here.
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, property) or getattr(member, "__module__", None) in SOURCES
    }


def example_code(value):
    examples = doctest.DocTestParser().get_examples(inspect.cleandoc(value.__doc__ or ""))
    return "".join(example.source for example in examples)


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


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_names_have_examples(module):
    """A method may instead be called in the example of its class. A property needs only words."""
    lacking = []
    for name, value in public_names(module).items():
        is_ours = value.__module__.startswith("fmgnn_fast")  # a drop-in passes some classes on
        if is_ours and not example_code(value):
            lacking.append(name)
        for part, member in own_members(value).items() if inspect.isclass(value) else ():
            is_shown = example_code(member) or f".{part}(" in example_code(value)
            if not (member.__doc__ and (is_shown or isinstance(member, property))):
                lacking.append(f"{name}.{part}")
    assert not lacking, " ".join(lacking)


def test_the_reference_has_every_public_module():
    """A module's line brings in all of its names. Those of the package itself stand one by one."""
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    wanted = {*PUBLIC_MODULES, *public_names("fmgnn_fast")} - {"fmgnn_fast"}
    assert wanted - set(re.findall(r"^::: (\S+)", pages, re.M)) == set()
