"""`make gpu-check` goes on past a failure, and its report says how each step ended."""

import importlib
import re
from pathlib import Path

import pytest


@pytest.fixture
def gpu_check(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    module = importlib.import_module("gpu_check")
    monkeypatch.setattr(module, "OUT", tmp_path)
    monkeypatch.setattr(module, "BUILD", tmp_path)
    return module


def test_every_step_is_run_and_reported(gpu_check, tmp_path):
    programs = {"a": "raise SystemExit('the cause')", "b": "print('4 skipped')", "c": "pass"}
    steps = {name: ["-c", program] for name, program in programs.items()}
    assert gpu_check.run_steps("stage", steps, seconds=600) == ["a"]
    text = (tmp_path / "report.md").read_text("utf-8")
    assert re.findall(r"## stage, \w: (\w+)", text) == ["FAILED", "skipped", "passed"]
    assert "\nthe cause\n" in text


def test_a_step_that_hangs_is_stopped(gpu_check, tmp_path):
    steps = {"hangs": ["-c", "import signal; signal.pause()"]}
    assert gpu_check.run_steps("stage", steps, seconds=0.5) == ["hangs"]
    assert "OUT OF TIME" in (tmp_path / "report.md").read_text("utf-8")
