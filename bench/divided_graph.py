"""The memory and the traffic of a command in one process and in several. See docs/scale.md.

python bench/large_graph.py generate DIR --nodes 2000000 --edges 20000000
python bench/divided_graph.py labels DIR [--processes 1 4]
python bench/divided_graph.py predict DIR     # with the model that `labels` has left
python bench/divided_graph.py links DIR
python bench/divided_graph.py all-labels DIR  # without mini-batches, as is `all-links`

The target: a process among 4 peaks at no more than 40 % of a lone process, beyond its imports.
It needs Linux.
"""

import argparse
import contextlib
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

TARGET, STEPS = 0.4, 10
TRAINING = f"--batch-size 4096 --max-batches {STEPS} --epochs 1"
AT_ONCE = "--epochs 2 --no-check-memory"  # the estimate errs upward
# A root weight fixes the deep form, which wins the race on this graph.
LABELS = "--nodes nodes.csv --label label --settings root_weight=true"
COMMANDS = {
    "labels": f"train {LABELS} {TRAINING}",
    "links": f"train {TRAINING}",
    "all-labels": f"train {LABELS} {AT_ONCE}",
    "all-links": f"train --settings rerank=false {AT_ONCE}",
    "predict": "predict {out}/labels --nodes nodes.csv",
}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def temporary_bytes() -> int:
    """The size of this process's nameless files, whether or not their pages are resident."""
    sizes = {}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not (file := os.fstat(int(descriptor))).st_nlink:
                sizes[file.st_ino] = file.st_size
    return sum(sizes.values())


class Meter:
    """Follows this process's memory beyond what it has now, by phase, and the bytes of a step."""

    def __init__(self) -> None:
        self.imports, self._allocated = resident("VmRSS"), resident("RssAnon")
        self.phase, self.phases, self.with_files, self.steps = "other", {}, 0, []
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while True:
            now = resident("VmRSS") - self.imports
            self.phases[self.phase] = max(self.phases.get(self.phase, 0), now)
            allocated = resident("RssAnon") - self._allocated
            self.with_files = max(self.with_files, allocated + temporary_bytes())
            time.sleep(0.05)

    def name(self, phase: str, owner: object, attribute: str) -> None:
        function = getattr(owner, attribute)

        @functools.wraps(function)
        def call(*args, **kwargs):
            before, self.phase = self.phase, phase
            try:
                return function(*args, **kwargs)
            finally:
                self.phase = before

        setattr(owner, attribute, call)

    def count_steps(self, learner: type, traffic) -> None:
        """A step's bytes include those of its sampling, and none of validation or checkpoints."""
        steps = learner.steps

        def counted(*args):
            sent, summed = traffic.sent, traffic.summed
            for loss in steps(*args):
                self.steps.append((traffic.sent - sent, traffic.summed - summed))
                yield loss
                sent, summed = traffic.sent, traffic.summed

        learner.steps = counted


def measure(words: list[str], results: Path) -> None:
    """Runs the real command in this process, and writes down what it took."""
    import torch._dynamo  # noqa: F401  (an optimiser imports it late)

    from fmgnn_fast.app import cli
    from fmgnn_fast.app.cli import _answers
    from fmgnn_fast.app.data import reading
    from fmgnn_fast.app.processes import collectives, ranks
    from fmgnn_fast.app.train import fitting, inference, learner, scoring

    meter = Meter()
    meter.name("reading", reading, "read_graph")
    meter.name("inputs", fitting, "build")
    meter.name("steps", fitting, "train")
    meter.name("inference", learner.Learner, "exact_guesses")
    meter.name("inference", _answers.ModelAnswers, "write")
    meter.name("inference", inference, "link_points")
    meter.name("scores", scoring.Tally, "score")
    meter.count_steps(learner.Learner, collectives.traffic)
    sys.argv[1:] = words
    try:
        cli.main()
    except SystemExit as end:
        if end.code:
            raise
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - meter.imports
    found = {name: getattr(meter, name) for name in ("imports", "with_files", "phases", "steps")}
    found |= {"peak": peak, "sent": collectives.traffic.sent}
    (results / f"{ranks.rank()}.json").write_text(json.dumps(found))


def launch(command: str, folder: Path, out: Path, processes: int, more: list[str]) -> list[dict]:
    words = [*COMMANDS[command].format(out=out).split(), "--edges", "edges.csv", "--device", "cpu"]
    words += ["--out", out / ("labels.csv" if command == "predict" else command), *more]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", processes]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as results:
        line = [sys.executable, *torchrun * (processes > 1), Path(__file__).resolve(), "measure"]
        subprocess.run([*map(str, [*line, results, *words])], cwd=folder, check=True)
        return [json.loads(file.read_text()) for file in Path(results).iterdir()]


def report(runs: dict[int, list[dict]]) -> None:
    def most(count: int, name: str) -> float:
        return max(each[name] for each in runs[count]) / 1e6

    for count, found in runs.items():
        phases = {name: max(x["phases"].get(name, 0) for x in found) for name in found[0]["phases"]}
        print(f"\n{count} processes, MB in the largest. Imports: {most(count, 'imports'):,.0f}")
        print(f"  peak resident size beyond them, with mapped pages: {most(count, 'peak'):,.0f}")
        print("    " + ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in phases.items()))
        print(f"  allocated, plus all of the temporary files: {most(count, 'with_files'):,.0f}")
        if count > 1 and 1 in runs:
            shares = [most(count, name) / most(1, name) for name in ("peak", "with_files")]
            verdict = f" ({'meets' if max(shares) <= TARGET else 'MISSES'} the target)"
            print(
                f"  of a lone process's: {shares[0]:.1%}, {shares[1]:.1%}{verdict * (count == 4)}"
            )
        if count > 1:
            print(f"  sent by all-to-all in the whole run: {most(count, 'sent'):,.0f}")
        if count > 1 and (steps := [step for each in found for step in each["steps"][1:]]):
            sent, summed = (sum(column) / len(steps) / 1e6 for column in zip(*steps, strict=True))
            print(f"  a process in a step: {sent:,.2f} by all-to-all, {summed:,.3f} to all-reduce")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(sys.argv[3:], Path(sys.argv[2]))
        sys.exit()
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other flags go to the command."
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--results", type=Path, help="for models and predictions; by default DIR")
    options, others = parser.parse_known_args()
    given = options.command, options.folder, (options.results or options.folder).resolve()
    report({count: launch(*given, count, others) for count in options.processes})
