"""The results as JSON and as a table, rewritten after each comparison."""

import dataclasses
import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_info

from fmgnn_fast import backends
from fmgnn_fast.diagnostics.matmul import matmul_rates
from harness.comparison import Comparison, Row, Target
from harness.plan import Plan

Record = dict[str, Any]

_COLUMNS = (
    "contender",
    "median ms",
    "least ms",
    "runs",
    "time / ours",
    "share of floor",
    "peak MB",
    "note",
)


class Report:
    def __init__(self, plan: Plan, path: Path) -> None:
        self.path = path.with_suffix(".json")
        self._plan = plan
        self._machine = describe_machine(plan)
        self._comparisons: list[Record] = []

    def __bool__(self) -> bool:
        return bool(self._comparisons)

    def add(self, name: str, comparison: Comparison, rows: list[Row]) -> Record:
        results = _with_ratios(rows)
        targets = [
            _judged(target, ours, results, rehearsal=self._plan.tiny)
            for target in comparison.targets
            for ours in results
            if ours["kind"] == "ours" and ours["name"] in backends.NAMES
        ]
        record = {"name": name, "about": comparison.about, "results": results, "targets": targets}
        record["bound"] = _bound(comparison.bounds, results)
        self._comparisons.append(record)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        whole = {"machine": self._machine, "comparisons": self._comparisons}
        self.path.write_text(json.dumps(whole, indent=1), "utf-8")
        self.path.with_suffix(".md").write_text(self.markdown(), "utf-8")
        return record

    def markdown(self) -> str:
        parts = [", ".join(f"{key}: {value}" for key, value in self._machine.items())]
        if self._plan.tiny:
            parts.append("A rehearsal: its times mean nothing, and it judges no target.")
        for record in self._comparisons:
            parts.append(f"### {record['name']}\n{record['about']}")
            parts.append(_table(_COLUMNS, map(_cells, record["results"])))
        shares = [
            (record["name"], bound["floor"], backend, f"{share:.0%}")
            for record in self._comparisons
            if (bound := record["bound"])
            for backend, share in bound["shares"].items()
        ]
        if shares:
            header = ("kernel", "bound by", "back end", "share of that speed")
            parts += ["### Kernels against their bounds", _table(header, shares)]
        targets = [
            (record["name"], t["backend"], t["target"], t["reached"], t["verdict"])
            for record in self._comparisons
            for t in record["targets"]
        ]
        if targets:
            header = ("comparison", "back end", "target", "reached", "verdict")
            parts += ["### Targets", _table(header, targets)]
        return "\n\n".join(parts) + "\n"


def describe_machine(plan: Plan) -> Record:
    machine = {
        "device": torch.cuda.get_device_name(plan.device) if plan.on_gpu else "CPU",
        "processor": _processor_name(),
        "threads": torch.get_num_threads(),
        # Torch aligns to a page only where it asks for huge ones.
        "huge pages asked for": all(torch.empty(1 << 20).data_ptr() % 4096 == 0 for _ in range(3)),
        "size": plan.size,
        "back ends": " ".join(plan.backends()),
        "Triton interpreted": plan.interpreted and "triton" in plan.backends(),
        "python": platform.python_version(),
    }
    for package in ("torch", "torch-geometric", "triton", "geoopt"):
        machine[package] = next((d.version for d in metadata.distributions(name=package)), "none")
    return machine if plan.on_gpu else machine | _describe_processor(plan)


def _processor_name() -> str:
    """The brand, family and model, since a virtual machine's brand may name no generation."""
    from pytest_benchmark.plugin import get_cpu_info

    info = get_cpu_info()
    numbers = [f"{key} {info[key]}" for key in ("family", "model") if key in info]
    return " ".join([info.get("brand_raw", platform.machine()), *numbers])


def _describe_processor(plan: Plan) -> Record:
    sets = {}
    if "cpu" in plan.backends():
        from fmgnn_fast.backends.cpu import instruction_set

        sets["ours"] = instruction_set
    sets["torch"] = torch.backends.cpu.get_cpu_capability()
    sets["oneDNN"] = os.environ.get("ONEDNN_MAX_CPU_ISA", "its best")
    for pool in threadpool_info():
        if pool["internal_api"] == "openblas":
            sets["OpenBLAS"] = pool["architecture"]
    rates = {name: f"{rate / 1e9:,.0f}" for name, rate in matmul_rates().items()}
    return {
        title: "; ".join(f"{name} {value}" for name, value in values.items())
        for title, values in (("instruction sets", sets), ("float32 matmul in GFLOP/s", rates))
    }


def _bound(names: Sequence[str], results: list[Record]) -> Record | None:
    """The slowest of these floors, and the share of its speed that each back end reaches.

    Each counts with its least time: a virtual machine can take many times as long to supply pages.
    """
    least = {result["name"]: min(result["samples"]) for result in results if result["samples"]}
    if not names or not least.keys() >= set(names):
        return None
    floor = max(names, key=least.__getitem__)
    ours = [result["name"] for result in results if result["kind"] == "ours"]
    return {"floor": floor, "shares": {name: least[floor] / least[name] for name in ours}}


def _with_ratios(rows: list[Row]) -> list[Record]:
    results = [dataclasses.asdict(row) | {"seconds": row.seconds} for row in rows]

    def first_time(kind: str) -> float | None:
        return next((result["seconds"] for result in results if result["kind"] == kind), None)

    for result in results:
        result["time_over_ours"] = _ratio(result["seconds"], first_time("ours"))
        result["share_of_floor"] = _ratio(first_time("floor"), result["seconds"])
    return results


def _judged(target: Target, ours: Record, results: list[Record], rehearsal: bool) -> Record:
    record = {"backend": ours["name"], "target": target.text}
    value = ours[target.measure]
    if target.rival is None:
        reached = f"{value / 1e9:.2f} GB"
    else:
        rivals = [r for r in results if target.rival in (r["name"], r["kind"]) and r["samples"]]
        if not rivals:
            return record | {"reached": "", "verdict": "not measured"}
        value /= min(rival[target.measure] for rival in rivals)
        reached = target.shown(value)
    verdict = "not judged" if rehearsal else "met" if value <= target.at_most else "MISSED"
    return record | {"reached": reached, "verdict": verdict}


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _cells(result: Record) -> list[str]:
    def show(key: str, form: str, scale: float = 1) -> str:
        return "" if result[key] is None else format(result[key] * scale, form)

    notes = [result["note"]]
    if result["matmul"]:
        notes.append(f"matmul by {', '.join(result['matmul'])}")
    if (result["deviation"] or 0) > 0.05:
        notes.append(f"results differ by {result['deviation']:.1g}")
    return [
        result["name"],
        show("seconds", ",.3f", 1e3),
        f"{min(result['samples']) * 1e3:,.3f}" if result["samples"] else "",
        str(len(result["samples"])),
        show("time_over_ours", ",.2f"),
        show("share_of_floor", ".1%"),
        show("peak_bytes", ",.0f", 1e-6),
        "; ".join(filter(None, notes)),
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
