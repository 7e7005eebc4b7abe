"""A torch that lacks one of its private names costs speed, but neither the import nor a result."""

import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fmgnn_fast

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_no_result_changes_without_a_private_name(tmp_path):
    command = [sys.executable, "-P", ROOT / "tests" / "without_private_names.py", tmp_path / "pt"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "FAILED" not in run.stdout, run.stdout + run.stderr
    assert "passed torch._C:_are_functorch_transforms_active\n" in run.stdout


def test_the_launcher_switches_devices_without_a_private_name(monkeypatch):
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    from fmgnn_fast.kernels.launch import _switch_device

    devices = [0]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: devices[-1])
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    for wanted in (2, -1):
        _switch_device(_switch_device(wanted))
    assert devices == [0, 2, 0]


def test_no_other_module_reaches_into_torch():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]")
    sources = (ROOT / "fmgnn_fast").rglob("*.py")
    found = {path.name for path in sources if private.search(path.read_text("utf-8"))}
    assert found == {"_torch_internals.py"}


def test_this_torch_has_every_private_name(monkeypatch):
    """A name that is misspelt, or gone, would otherwise only make the library slower."""
    resolve, missing = pkgutil.resolve_name, set()

    def noting(name):
        missing.add(name)
        found = resolve(name)
        missing.remove(name)
        return found

    monkeypatch.setattr(pkgutil, "resolve_name", noting)
    spec = fmgnn_fast._torch_internals.__spec__
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    if not torch.version.cuda:
        missing.remove("torch._C:_cuda_getCurrentRawStream")
    if not torch.backends.mkldnn.is_available():
        missing.discard("torch:ops.mkldnn._linear_pointwise.default")
    assert not missing
