"""Checks and times the GPU back ends in under 8 minutes, with no network (`make gpu-check`).

It installs into build/gpu-check, and leaves the Python that runs it as it is. With no GPU it is a
rehearsal at tiny sizes, which shows that every command works and nothing about a GPU.
"""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import metadata, util
from pathlib import Path

import torch
from harness.supervisor import Phase, Step, Supervisor

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
TIMINGS = BUILD / "timings"
HAS_GPU = torch.cuda.is_available()
CORES = len(os.sched_getaffinity(0))
TITLE = "GPU check" if HAS_GPU else "Rehearsal with no GPU: nothing here is a GPU result"

PYTEST = ["-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]
FIRST_TESTS = "tests/test_on_a_gpu.py"
RUNS = f"tests/test_runs_on_a_gpu.py::test_on_the_{'card' if HAS_GPU else 'stand_in'}"
HUGE = "2_to_the_31"  # in the names of tests that need the card's memory to themselves
LEAST_GAIN = 1.05  # `triton` serves more cards and needs no build, so it wins a near tie


def environment(package: Path) -> dict[str, str]:
    return {
        **({} if HAS_GPU else {"TRITON_INTERPRET": "1"}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(package), os.getenv("PYTHONPATH")])),
        "PYTHONSAFEPATH": "1",  # or the working directory would come first
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "2",  # many processes share the cores
    }


# `triton` needs no build, so it runs from the source tree while `cuda` is being built.
SOURCE, BUILT = environment(ROOT), environment(BUILD / "site")
INSTALL = Step(
    "the build",
    [
        *["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--upgrade"],
        f"--target={BUILD / 'site'}",
        f"--config-settings=build-dir={BUILD / 'cmake'}",
        f"--config-settings=cmake.define.FMGNN_CUDA={'ON' if HAS_GPU else 'OFF'}",
        ".",
    ],
    {"CMAKE_BUILD_PARALLEL_LEVEL": str(CORES)},
)


def suite(backend: str, what: str, *selection: str, workers: int = 1) -> Step:
    """A step that runs these tests on one back end.

    Triton's compiler takes one core, so the workers also fill its cache in parallel.
    """
    workers = min(workers, CORES - 1) if util.find_spec("xdist") else 1
    spread = ["-n", str(workers), "--dist=worksteal"] if workers > 1 else []
    step = Step(f"{backend}, {what}", [*PYTEST, *spread, "-m", backend, *selection], SOURCE)
    return step if backend == "triton" else after_the_build(step)


def whole_runs() -> Step:
    """A step that runs `fit` and `embed` whole.

    In a rehearsal they run on the stand-in device, which needs the `cpu` kernels.
    """
    step = suite("triton", "fit and embed", RUNS, workers=4)
    return step if HAS_GPU else after_the_build(step._replace(arguments=[*PYTEST, RUNS]))


def timings(name: str, file: str, keywords: str, contenders: str | None = None) -> Step:
    report = TIMINGS / re.sub(r"\W+", "-", name)
    options = ["--device=cuda", "--size=default"] if HAS_GPU else ["--device=cpu", "--size=tiny"]
    options += [f"--report={report}.json", *([f"--contenders={contenders}"] if contenders else [])]
    arguments = [*PYTEST, "--benchmark", f"bench/{file}", "-k", keywords, *options]
    return Step(f"timing {name}", arguments, SOURCE, report.with_suffix(".md"))


def after_the_build(step: Step) -> Step:
    return step._replace(environment=BUILT, needs=INSTALL.name)


def warm_up(name: str, file: str, keywords: str) -> Step:
    """A benchmark whose figures are dropped. It leaves the caches of Triton and Inductor full."""
    step = timings(name, file, keywords, "triton,compiled")
    dropped = ["--rounds=1", f"--report={BUILD / 'warm-up' / name}.json"]
    return Step(f"compiling {name}", [*step.arguments, *dropped], SOURCE, judged=False)


def quick_stage() -> list[Phase]:
    """The default stage, with the most valuable answers first.

    A phase's share is about the seconds that it may take.
    """
    usual = "not d128 and not sphere and not flat"
    headlines = {
        op: ("test_ops.py", f"test_{op} and {usual}")
        for op in ("fuse_tangent", "cdist", "coreset_readout", "aggregate")
    }
    headlines["a training step"] = "test_step.py", f"test_two_million and {usual}"
    on_triton = [
        suite("triton", "each op", f"{FIRST_TESTS}::test_the_usual_shapes", workers=9),
        suite("triton", "training", f"{FIRST_TESTS}::test_training", workers=4),
    ]
    # They share the card. One that runs out of memory only leaves its compiling for later.
    warm_ups = [
        warm_up(f"{name} in {dtype}", file, f"{keywords} and {dtype}")
        for name, (file, keywords) in headlines.items()
        for dtype in ("float32", "bfloat16")
        if name != "aggregate"  # its kernels are compiled by then, and it has no compiled rival
    ]
    real_points = "cdist on real points", "test_pairs.py"
    warm_ups.append(warm_up(*real_points, "test_real_cdist and ball and clusters"))
    small_ops = "small_op and (map0 or project or mobius_add or fuse or dist) and not sqdist"
    with_two_kernels = f"fuse_tangent or cdist or {small_ops}"
    both_back_ends = timings(
        "cuda against triton",
        "test_ops.py",
        f"({with_two_kernels}) and both and {usual}",
        "triton,cuda",
    )
    rivals = "triton,floor,compiled,torch,pyg"
    # The points of a tree come from the `cpu` kernels, so they wait for the build.
    on_real_points = timings(*real_points, "test_real_cdist and ball", "triton,floor")
    return [
        Phase(170, [*on_triton, *[whole_runs()] * HAS_GPU]),
        Phase(80, warm_ups),
        *(Phase(25, [timings(name, *where, rivals)]) for name, where in headlines.items()),
        Phase(10 if HAS_GPU else 60, [INSTALL]),  # a rehearsal may have no core to spare for it
        Phase(40, [after_the_build(on_real_points)]),
        *[Phase(40, [whole_runs()])] * (not HAS_GPU),
        Phase(35, [suite("cuda", "each op and training", FIRST_TESTS, "--matrix=full", workers=6)]),
        Phase(25, [after_the_build(both_back_ends)]),
    ]


def files_of_back_ends() -> list[str]:
    """The test files that use a back end. Others may import packages that a rented host lacks."""
    return [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/test_*.py"))
        if re.search(r"def test\w*\([^)]*\bcell\b", path.read_text("utf-8"))
    ]


def parity_stage(matrix: str) -> list[Phase]:
    files = files_of_back_ends()
    before_the_build = [file for file in files if file != "tests/test_cuda.py"]
    chosen = f"not {HUGE}" if HAS_GPU else "both_passes or test_cuda_streams"
    usual, huge = [f"--matrix={matrix}", "-k", chosen], ["--matrix=full", "-k", HUGE]
    return [
        Phase(300, [suite("triton", "parity", *before_the_build, *usual, workers=14)]),
        Phase(35, [suite("triton", "over 2³¹ elements", *before_the_build, *huge)]),
        Phase(10 if HAS_GPU else 60, [INSTALL]),  # a rehearsal may have no core to spare for it
        Phase(80, [suite("cuda", "parity", *files, *usual, workers=14)]),
        Phase(25, [suite("cuda", "over 2³¹ elements", *files, *huge)]),
    ]


def benchmark_stage(groups: dict[str, Sequence[str]]) -> list[Phase]:
    """A stage that times these groups of benchmarks, with every contender and variant.

    If the build fails, `triton` is timed from the source tree.
    """
    paths = os.pathsep.join([str(BUILD / "site"), SOURCE["PYTHONPATH"]])
    steps = [timings(group, file, f"test_{group}") for file in groups for group in groups[file]]
    either = [step._replace(environment=SOURCE | {"PYTHONPATH": paths}) for step in steps]
    return [Phase(len(steps) / 2, [INSTALL]), *(Phase(1, [step]) for step in either)]


def stages(matrix: str) -> dict[str, list[Phase]]:
    ops = "fuse_tangent", "cdist", "coreset_readout", "aggregate", "small_op", "few_rows"
    steps = "two_million", "largest_for_baseline", "citations", "dblp"
    return {
        "quick": quick_stage(),
        "parity": parity_stage(matrix),
        "ops": benchmark_stage({"test_ops.py": ops, "test_pairs.py": ("real_cdist", "knn")}),
        "step": benchmark_stage({"test_step.py": steps}),
    }


def describe_machine() -> str:
    facts = {"Python": platform.python_version(), "CUDA in torch": torch.version.cuda}
    for package in ("torch", "triton", "torch_geometric"):
        facts[package] = metadata.version(package) if util.find_spec(package) else None
    query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    for name, command in {"nvcc": ["nvcc", "--version"], "GPU": ["nvidia-smi", *query]}.items():
        found = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True)
        facts[name] = found.stdout.strip().rpartition("\n")[2] if found else None
    facts["cores"] = str(CORES)
    return "\n".join(f"- {name}: {fact or 'none'}" for name, fact in facts.items())


def suggest_defaults(reports: Iterable[Path]) -> str:
    """Names the faster back end for each op that both ran at full size, forward and backward."""
    gains = defaultdict(list)
    for report in reports:
        for comparison in json.loads(report.read_text("utf-8"))["comparisons"]:
            seconds = {result["name"]: result["seconds"] for result in comparison["results"]}
            op = re.match(r"`(\w+)` forward and backward", comparison["about"])
            full_size = not comparison["name"].startswith("few_rows")
            if op and full_size and seconds.get("triton") and seconds.get("cuda"):
                gains[op[1]].append(seconds["triton"] / seconds["cuda"])
    if not gains:
        return "No op was timed on both back ends, so the defaults stay."
    rows = [
        f"| {op} | {gain:.2f} | {'cuda' if gain > LEAST_GAIN else 'triton'} |"
        for op, gain in zip(gains, map(statistics.geometric_mean, gains.values()), strict=True)
    ]
    header = "| op | time of triton / cuda | default |\n|---|---|---|"
    return "\n".join(["For `GPU_DEFAULTS` in fmgnn_fast/backends/__init__.py:\n", header, *rows])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stage", nargs="?", choices=stages(""), default="quick", help="docs/gpu.md describes them")
    add("--matrix", choices=("quick", "pairs", "full"), default="pairs", help="of the parity stage")
    # That leaves half a minute to start Python and to end the report.
    minutes = 7.5 if HAS_GPU else 30
    add("--minutes", type=float, default=minutes, help=f"the time limit; by default {minutes}")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    # A shell's background job ignores interrupts, and the steps would inherit that.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)

    for folder in (TIMINGS, BUILD / "site"):  # nothing of an earlier run may pass for this one's
        shutil.rmtree(folder, ignore_errors=True)
    supervisor = Supervisor(Path(os.environ.get("OUT") or BUILD).resolve(), ROOT, CORES)
    supervisor.write(f"# {TITLE}\n\n{describe_machine()}")
    supervisor.start(INSTALL, background=True)
    supervisor.run(stages(options.matrix)[options.stage], deadline)

    supervisor.write(f"\n## Default back ends\n\n{suggest_defaults(TIMINGS.glob('*.json'))}")
    outcomes = supervisor.outcomes.items()
    failed = [name for name, outcome in outcomes if outcome not in ("passed", "skipped")]
    verdict = f"Did not pass: {'; '.join(failed)}" if failed else "No step failed"
    supervisor.write(f"\n{TITLE}. {verdict}.")
    print(f"The report and the whole log are in {supervisor.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
