"""`make gpu-check`: builds with no network, then checks parity and times the ops and a step.

It installs into build/gpu-check, and leaves the Python that runs it as it is. With no GPU it is a
rehearsal at tiny sizes, which shows that every command works and nothing about a GPU.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata, util
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
OUT = Path(os.environ.get("OUT") or BUILD).resolve()
HAS_GPU = torch.cuda.is_available()
TITLE = "GPU check" if HAS_GPU else "Rehearsal with no GPU: nothing here is a GPU result"

STAGE_SECONDS = 450  # with the build, which leaves time to stop a step within 8 minutes
RESERVED_SECONDS = 30  # for each step that is still to come
ENVIRONMENT = {
    **({} if HAS_GPU else {"TRITON_INTERPRET": "1"}),
    "PYTHONPATH": os.pathsep.join(filter(None, [str(BUILD / "site"), os.getenv("PYTHONPATH")])),
    "PYTHONSAFEPATH": "1",  # or the source tree, which has no extension, would come first
    "PYTHONUNBUFFERED": "1",
}

# Python's arguments by the step's name. Each is a process of its own, since one bad access on a
# GPU fails all that follows it in the same process.
Steps = dict[str, list[str]]

PYTEST = ["-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]


def build_steps() -> Steps:
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--upgrade"]
    places = [f"--target={BUILD / 'site'}", f"--config-settings=build-dir={BUILD / 'cmake'}"]
    return {"build": ["-m", "pip", "install", *offline, *places, "."]}


def parity_steps() -> Steps:
    huge = "2_to_the_31"  # these need the card's memory to themselves
    chosen = f"not {huge}" if HAS_GPU else "both_passes or test_cuda_streams"
    # Most of the time goes into Triton's compiler, which takes one core.
    workers = min(12, len(os.sched_getaffinity(0)) - 1)
    spread = ["-n", str(workers), "--dist=worksteal"] if util.find_spec("xdist") else []
    return {
        "cuda": [*PYTEST, *spread, "tests", "-m", "cuda", "-k", chosen],
        "over 2³¹ elements": [*PYTEST, "tests", "-m", "triton or cuda", "-k", huge],
        "triton": [*PYTEST, *spread, "tests", "-m", "triton", "-k", chosen],
    }


def ops_steps() -> Steps:
    groups = ("fuse_tangent", "cdist", "coreset_readout", "aggregate", "small_op", "few_rows")
    return {name: benchmark("test_ops.py", name) for name in groups}


def step_steps() -> Steps:
    groups = ("two_million", "largest_for_baseline", "citations", "dblp")
    return {name: benchmark("test_step.py", name) for name in groups}


def benchmark(file: str, name: str) -> list[str]:
    options = ["--device=cuda", "--size=default"] if HAS_GPU else ["--device=cpu", "--size=tiny"]
    report = f"--report={BUILD / name}.json"
    return [*PYTEST, "--benchmark", f"bench/{file}::test_{name}", *options, report]


STAGES = {"parity": parity_steps, "ops": ops_steps, "step": step_steps}


def write(text: str) -> None:
    print(text, flush=True)
    with (OUT / "report.md").open("a", encoding="utf-8") as report:
        print(text, file=report)


def describe_machine() -> str:
    facts = {"Python": platform.python_version(), "CUDA in torch": torch.version.cuda}
    for package in ("torch", "triton", "torch_geometric"):
        facts[package] = metadata.version(package) if util.find_spec(package) else None
    query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    for name, command in {"nvcc": ["nvcc", "--version"], "GPU": ["nvidia-smi", *query]}.items():
        found = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True)
        facts[name] = found.stdout.strip().rpartition("\n")[2] if found else None
    if HAS_GPU:
        facts["in use"] = torch.cuda.get_device_name()
    return "\n".join(f"- {name}: {fact or 'none'}" for name, fact in facts.items())


def run(arguments: list[str], seconds: float) -> str:
    """Runs Python with its output added to the log, and returns how it ended."""
    with (OUT / "log.txt").open("a") as log:
        print("\n$ python", *arguments, file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        return "passed" if process.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, after which pytest still prints what it has found."""
    for ending in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is not None:
            return
        os.killpg(process.pid, ending)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            continue


def run_steps(stage: str, steps: Steps, seconds: float) -> list[str]:
    """Reports each step as it ends, and returns the names of those that did not pass."""
    deadline, failed = time.monotonic() + seconds, []
    for index, (name, arguments) in enumerate(steps.items(), 1):
        table, start = BUILD / f"{name}.md", time.monotonic()
        table.unlink(missing_ok=True)
        outcome = run(arguments, deadline - start - RESERVED_SECONDS * (len(steps) - index))
        output = (OUT / "log.txt").read_text(errors="replace").rpartition("\n$ python")[2]
        lines = output.splitlines()
        if outcome != "passed":
            failed.append(name)
        elif "skipped" in lines[-1] and "passed" not in lines[-1]:
            outcome = "skipped"
        write(f"\n## {stage}, {name}: {outcome} after {time.monotonic() - start:.0f} s\n")
        if table.exists():
            write(table.read_text("utf-8"))
        write("\n".join(["```", *lines[-1 if outcome == "passed" else -30 :], "```"]))
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", nargs="?", choices=STAGES, help="by default, all three")
    chosen = parser.parse_args().stage
    for folder in (OUT, BUILD):
        folder.mkdir(parents=True, exist_ok=True)
    for name in ("report.md", "log.txt"):
        (OUT / name).unlink(missing_ok=True)
    write(f"# {TITLE}\n\n{describe_machine()}")

    start = time.monotonic()
    failed = run_steps("install", build_steps(), STAGE_SECONDS)
    if failed:
        # The `triton` back end needs no extension, so the source tree can still be checked.
        write("\nGoing on with the source tree, in which `cuda` may be missing.")
        shutil.rmtree(BUILD / "site", ignore_errors=True)
        ENVIRONMENT["PYTHONPATH"] += os.pathsep + str(ROOT)
    seconds = STAGE_SECONDS - (time.monotonic() - start)
    for stage in [chosen] if chosen else STAGES:
        failed += run_steps(stage, STAGES[stage](), seconds)
    write(f"\n{TITLE}. {'Did not pass: ' + ', '.join(failed) if failed else 'No step failed'}.")
    print(f"The report and the whole log are in {OUT}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
