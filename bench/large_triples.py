"""The memory and traffic of `embed --triples` on a large graph. See docs/knowledge-graphs.md.

python bench/large_triples.py generate DIR [--entities N] [--triples T]
python bench/large_triples.py embed DIR [--resume]
torchrun --nproc-per-node 4 bench/large_triples.py embed DIR [--resume]

The run takes only a few steps, with checkpoints, and ranks only a few triples. More of either would
take time, and no more memory. `--stop` ends it at its first checkpoint, for `--resume`.
"""

import argparse
import json
import resource
import sys
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import duckdb
import psutil

from fmgnn_fast.app import cli
from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.triples import fitting, sources, training
from fmgnn_fast.app.files import triple_file
from fmgnn_fast.app.files.tables import literal
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.collectives import traffic
from fmgnn_fast.app.runs.run import Run

RELATIONS, STEPS, VALID = 20, 20, 2
PHASES = {
    "read": (triple_file, "read_triples"),
    "sort": (sources, "gather"),
    "prepare": (training.Completion, "__init__"),
    "train": (Run, "take_steps"),
    "rank": (fitting._Fit, "_report"),
    "save": (Run, "save_result"),
}


class Stopped(Exception):
    pass


def generate(folder: Path, entities: int, triples: int) -> None:
    """Writes triples with text ids, whose heads are uniform and whose tails follow a power law."""
    folder.mkdir(parents=True, exist_ok=True)
    database = duckdb.connect()
    database.execute("SET enable_progress_bar = false")
    database.execute("CREATE MACRO uniform(i, salt) AS (hash(i * 4 + salt) >> 11) / pow(2, 53)")
    for name, first, end in ("train", 0, triples), ("valid", triples, triples + VALID):
        database.execute(f"""
            COPY (
                SELECT 'e' || i % {entities} AS head,
                    'r' || floor({RELATIONS} * uniform(i, 0))::INT AS relation,
                    'e' || floor({entities} * pow(uniform(i, 1), 3))::INT AS tail
                FROM range({first}, {end}) AS numbers(i)
            ) TO {literal(folder / f"{name}.csv")}""")


def embed(folder: Path, resume: bool, stop: bool) -> None:
    """Prints the peak resident MB beyond the imports after each phase, and a step's bytes."""
    imports, found = psutil.Process().memory_info().rss, {}

    def peak(_: object) -> int:
        return round((1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - imports) / 1e6)

    def halt(_: object) -> None:
        raise Stopped

    def noted(name: str, owner: object, method: str, measure=peak):
        original = getattr(owner, method)

        def call(*args, **options):
            before = traffic.sent
            result = original(*args, **options)
            found[name] = measure(traffic.sent - before)
            return result

        return mock.patch.object(owner, method, call)

    def short_recipe(_, *sizes):
        return training.Recipe.suited_to(*sizes)._replace(steps_per_epoch=STEPS, epochs=1)

    words = ["embed", "--triples", folder / "train.csv", "--valid", folder / "valid.csv"]
    words += ["--out", folder / "embedding", "--device", "cpu", "--json", *["--resume"] * resume]
    with ExitStack() as stack, redirect_stdout(sys.stderr), suppress(Stopped):
        stack.enter_context(mock.patch.object(training.Completion, "_recipe_for", short_recipe))
        stack.enter_context(noted("bytes sent in a step", Descent, "advance", int))
        for name, place in PHASES.items():
            stack.enter_context(noted(name, *place))
        if stop:
            stack.enter_context(noted("stop", Run, "save_if_due", halt))
        cli.app([*map(str, words)], standalone_mode=False)
    print(json.dumps({"process": ranks.rank(), **found, "peak": peak(None)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["generate", "embed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--entities", type=int, default=2_000_000)
    parser.add_argument("--triples", type=int, default=20_000_000)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--stop", action="store_true")
    given = parser.parse_args()
    if given.command == "generate":
        generate(given.folder, given.entities, given.triples)
    else:
        embed(given.folder, given.resume, given.stop)
