"""What pyproject.toml promises: the dependencies, the extras, and the install with torch alone."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import fmgnn_fast

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
IMPORTED_AS = {"python-dateutil": "dateutil", "scikit-learn": "sklearn"}


def modules_of(requirements):
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {IMPORTED_AS.get(name, name.replace("-", "_")) for name in names}


def third_party_imports(*folders):
    found = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module)
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {"fmgnn_fast"}


def run_python(*arguments):
    run = subprocess.run([sys.executable, "-P", *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


OPTIONAL = modules_of(requirement for extra in EXTRAS.values() for requirement in extra)


def test_the_dependencies_are_what_the_package_imports():
    imported = third_party_imports("fmgnn_fast", "kernels")
    assert imported - OPTIONAL == modules_of(PROJECT["dependencies"])


def test_the_tests_get_every_extra():
    listed = re.search(r"^EXTRAS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    assert set(listed.split(",")) == set(EXTRAS)


@pytest.mark.slow
def test_ops_lorentz_and_optim_run_with_torch_alone():
    assert "run with torch alone" in run_python(ROOT / "tests" / "torch_alone.py")


@pytest.mark.slow
def test_a_module_loads_with_no_extra_or_names_the_one_that_it_needs():
    program = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys({sorted(OPTIONAL)}))
import fmgnn_fast

def load(package):
    for found in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        if found.name.startswith(("fmgnn_fast.backends", "fmgnn_fast._C")):
            continue  # these need a build or a platform, and no extra
        try:
            module = importlib.import_module(found.name)
        except ModuleNotFoundError as error:
            print(found.name, error)
        else:
            if found.ispkg:
                load(module)

load(fmgnn_fast)
"""
    errors = dict(line.split(" ", 1) for line in run_python("-c", program).splitlines())
    assert {"fmgnn_fast.geoopt", "fmgnn_fast.hypll"} <= set(errors)
    for module, error in errors.items():
        extra = re.search(r"fmgnn-fast\[(\w+)\]", error)
        assert extra, f"{module}: {error}"
        assert extra[1] in EXTRAS
        assert module in (f"fmgnn_fast.{extra[1]}", "fmgnn_fast.app.experiments.tuning")


def test_dir_and_type_checkers_see_the_names_that_load_on_first_use():
    lazy = {*fmgnn_fast._PACKAGE_FOR, *fmgnn_fast._MODULE_OF}
    assert {"__version__", "ops", "nn", "optim", "fit", "load"} <= set(dir(fmgnn_fast))
    nodes = ast.walk(ast.parse(Path(fmgnn_fast.__file__).read_bytes()))
    assert {node.asname for node in nodes if isinstance(node, ast.alias)} - {None} == lazy
