"""The benchmark harness: its verdicts, its refusal to time wrong results, and a rehearsal."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("pytest_benchmark")  # the extra `bench`; every report asks it for the processor

sys.path.append(str(Path(__file__).parents[1] / "bench"))

import plot
from harness import runner
from harness.comparison import (
    Comparison,
    Contender,
    Row,
    bandwidth,
    faster,
    memory_under,
    memory_within,
    time_within,
)
from harness.plan import Plan
from harness.report import Report, describe_machine

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PLAN = Plan(torch.device("cpu"), rounds=3)


def test_verdicts_come_from_medians_and_the_best_rival(tmp_path):
    rows = [
        Row("cpu", "ours", [1, 2, 90], 10**9),
        Row("copy", "floor", [1]),
        Row("slow", "torch", [20], 8 * 10**9),
        Row("fast", "torch", [6], 2 * 10**9),
        Row("geoopt", "geoopt"),
    ]
    expected = {
        faster(3, "torch"): ("3.00×", "met"),
        faster(4, "torch"): ("3.00×", "MISSED"),
        time_within(1.5, "copy"): ("2.00×", "MISSED"),
        bandwidth(0.4): ("50%", "met"),
        memory_within(0.25, "fast"): ("0.50×", "MISSED"),
        memory_under(4): ("1.00 GB", "met"),
        faster(100, "geoopt"): ("", "not measured"),
    }
    comparison = Comparison("about", None, [], [], list(expected))
    Report(PLAN, tmp_path / "r.json").add("name", comparison, rows)
    (record,) = json.loads((tmp_path / "r.json").read_text())["comparisons"]
    assert [(t["reached"], t["verdict"]) for t in record["targets"]] == list(expected.values())
    assert (record["results"][2]["time_over_ours"], record["results"][0]["share_of_floor"]) == (
        10,
        0.5,
    )
    assert "4× faster than torch" in (tmp_path / "r.md").read_text("utf-8")


def test_a_kernel_is_a_share_of_its_slowest_floor(tmp_path):
    rows = [Row("cpu", "ours", [8]), Row("copy", "floor", [1, 9]), Row("arithmetic", "floor", [2])]
    report = Report(PLAN, tmp_path / "r.json")
    comparison = Comparison("about", None, [], [], bounds=["copy", "arithmetic"])
    bound = report.add("name", comparison, rows)["bound"]
    assert bound == {"floor": "arithmetic", "shares": {"cpu": 0.25}}
    assert report.add("half", comparison, rows[:2])["bound"] is None
    assert all(text in report.markdown() for text in ("25%", "GFLOP/s", "OpenBLAS"))


def compare(rival):
    calls = []

    def contender(name, kind, function):
        return Contender(name, kind, lambda: lambda: (calls.append(name), function())[1])

    contenders = [contender("cpu", "ours", lambda: torch.ones(3)), contender("r", "eager", rival)]
    comparison = Comparison("", lambda: calls.append("parity"), contenders, [torch.ones(1)])
    return runner.run(comparison, Plan(PLAN.device, "tiny", rounds=3)), calls


def test_parity_comes_first_and_the_contenders_take_turns():
    _, calls = compare(lambda: torch.ones(3))
    assert calls[0] == "parity"
    assert calls[-6:] == ["r", "cpu"] * 3


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_different_result_is_not_timed(wrong):
    with pytest.raises(AssertionError, match="r differs from cpu"):
        compare(lambda: torch.full((3,), wrong))


def test_a_rival_that_does_not_fit_is_reported():
    def too_large():
        raise torch.OutOfMemoryError("full")

    (ours, rival), _ = compare(too_large)
    assert (len(ours.samples), rival.samples) == (3, [])
    assert "did not run" in rival.note


@pytest.mark.slow
def test_rehearsal(tmp_path):
    chosen = "(float32 and forward and not flat) or few_rows or hidden or Cora or tenfold"
    chosen += " or a_call or (dist0 and both) or autocast or _share"
    command = [sys.executable, "-m", "pytest", "--benchmark", "--size=tiny", "--device=cpu", "-k"]
    command += [chosen, "--contenders=cpu,floor,eager,geoopt,pyg,torch", "-p", "no:cacheprovider"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    report = tmp_path / "report.json"
    subprocess.run(
        [*command, f"--report={report}"], cwd=Path(__file__).parents[1], env=env, check=True
    )
    records = {r["name"]: r for r in json.loads(report.read_text())["comparisons"]}
    assert {"fuse_tangent[float32-d8-forward]", "conv[hidden]", "citations[dropout-Cora]"} <= set(
        records
    )
    assert all(row["seconds"] for record in records.values() for row in record["results"])


@pytest.mark.slow
def test_the_plot_has_a_curve_for_each_contender(tmp_path):
    curves = plot.measure(Plan(PLAN.device, rounds=1), [20, 40])
    plot.draw(curves, describe_machine(PLAN), tmp_path / "plot.svg")
    assert [list(curve) for curve in curves.values()] == [[20, 40]] * 4
    assert all(name in (tmp_path / "plot.svg").read_text("utf-8") for name in curves)
