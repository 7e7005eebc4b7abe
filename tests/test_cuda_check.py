"""`make gpu-check` goes on past a failure, keeps its deadline, and reports how each step ended."""

import importlib
import json
import re
import time
from pathlib import Path

import pytest

HANGS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    module = importlib.import_module("gpu_check")
    monkeypatch.setattr("harness.supervisor.GRACE_SECONDS", 0.2)
    return module


@pytest.fixture
def supervisor(gpu_check, tmp_path):
    return gpu_check.Supervisor(tmp_path, tmp_path, at_once=2)


def test_every_step_is_run_and_reported(gpu_check, supervisor, tmp_path):
    steps = [
        gpu_check.Step("a", ["-c", "raise SystemExit('the cause')"]),
        gpu_check.Step("b", ["-c", "print('4 skipped')"]),
        gpu_check.Step("c", ["-c", "raise SystemExit(1)"], judged=False),
        gpu_check.Step("d", ["-c", "pass"], needs="a"),
        gpu_check.Step("e", ["-c", "pass"]),
    ]
    supervisor.run([gpu_check.Phase(1, [step]) for step in steps], time.monotonic() + 600)
    expected = {"a": "FAILED", "b": "skipped", "d": "NOT RUN", "e": "passed"}
    text = (tmp_path / "report.md").read_text("utf-8")
    assert dict(re.findall(r"## (\w): (.+) within", text)) == supervisor.outcomes == expected
    assert "\nthe cause\n" in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.txt", "report.md"]


def test_a_step_that_hangs_starves_no_other(gpu_check, supervisor):
    hangs, beside, after = (
        gpu_check.Step(name, ["-c", program])
        for name, program in {"hangs": HANGS, "beside": "pass", "after": "pass"}.items()
    )
    deadline = time.monotonic() + 30
    supervisor.run([gpu_check.Phase(1, [hangs, beside]), gpu_check.Phase(9, [after])], deadline)
    assert supervisor.outcomes == {"hangs": "OUT OF TIME", "beside": "passed", "after": "passed"}
    assert time.monotonic() < deadline


def test_the_build_runs_meanwhile(gpu_check, supervisor):
    waits = "import os, time\nwhile not os.path.exists('built'): time.sleep(0.01)"
    first = gpu_check.Step("first", ["-c", waits])
    build = gpu_check.Step("build", ["-c", "open('built', 'x')"])  # fails if it is run twice
    supervisor.start(build)
    phases = [gpu_check.Phase(1, [first]), gpu_check.Phase(1, [build])]
    supervisor.run(phases, time.monotonic() + 120)
    assert supervisor.outcomes == {"first": "passed", "build": "passed"}


def test_the_report_names_the_faster_back_end_of_each_op(gpu_check, tmp_path):
    def comparison(name, about, **seconds):
        results = [{"name": backend, "seconds": time} for backend, time in seconds.items()]
        return {"name": name, "about": about, "results": results}

    comparisons = [
        comparison("cdist[float32]", "`cdist` forward and backward", triton=8, cuda=1),
        comparison("cdist[bfloat16]", "`cdist` forward and backward", triton=1, cuda=2),
        comparison("small_op[dist]", "`dist` forward and backward", triton=1.02, cuda=1),
        comparison("small_op[dist]", "`dist` forward, float32", triton=9, cuda=1),
        comparison("few_rows[dist]", "`dist` forward and backward", triton=9, cuda=1),
        comparison("aggregate", "`aggregate` forward and backward", triton=1),
    ]
    report = tmp_path / "timings.json"
    report.write_text(json.dumps({"comparisons": comparisons}))
    rows = gpu_check.suggest_defaults([report]).splitlines()[4:]
    assert rows == ["| cdist | 2.00 | cuda |", "| dist | 1.02 | triton |"]


def test_the_parity_stage_imports_nothing_that_a_rented_host_lacks(gpu_check):
    """A file may import such a package only after `importorskip`, or inside a test."""
    lacking = re.compile(
        r"^(?:import|from) (?:fmgnn_fast\.)?(?:duckdb|geoopt|hypll|pykeen)\b", re.M
    )
    waiting, seen = [gpu_check.ROOT / file for file in gpu_check.files_of_back_ends()], set()
    while waiting:
        seen.add(path := waiting.pop())
        source = path.read_text("utf-8").partition("importorskip(")[0]
        assert not lacking.search(source), path.name
        imported = re.findall(r"^(?:import|from) (\w+)", source, re.M)
        helpers = {path.with_name(f"{name}.py") for name in imported}
        waiting += [helper for helper in helpers - seen if helper.exists()]
    assert {"test_parity.py", "judge.py"} <= {path.name for path in seen}
