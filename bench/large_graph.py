"""Times the commands on a large generated graph, and judges the accuracy. See docs/scale.md.

python bench/large_graph.py generate DIR [--nodes N] [--edges E]
python bench/large_graph.py train DIR [FLAGS]
python bench/large_graph.py predict DIR [FLAGS]

`train` has mini-batches of 1,024 labels, and otherwise its defaults. The flags go to the command.
"""

import argparse
import functools
import resource
import sys
import time
from pathlib import Path

import duckdb

import fmgnn_fast
from fmgnn_fast.app import cli
from fmgnn_fast.app.data import reading
from fmgnn_fast.app.files import writing
from fmgnn_fast.app.files.tables import literal
from fmgnn_fast.app.train import fitting, learner, model, network, report

CLASSES, FEATURES = 16, 32
TRAINING = "--label label --batch-size 1024"
MOST_POINTS_APART = 2  # a validation score and the exact test
PHASES = {
    "read the files, build the graph": (reading, "read_graph"),
    "split": (fitting, "split"),
    "scale the features": (fitting, "encode"),
    "input hops": (network, "with_hops"),
    "the race, in all": (fitting, "race"),
    "train and validate": (fitting, "train"),
    "exact inference": (learner.Learner, "exact_guesses"),
    "baselines": (report, "of_labels"),
    "predict every node": (model.Model, "predict"),
    "write the predictions": (writing, "write_table"),
}


def generate(folder: Path, nodes: int, edges: int) -> None:
    """Writes a graph in which node i is in class i mod 16, and one node in ten has its label.

    Half of the edges stay within a class. Targets follow a power law, and both ends lie anywhere
    in the table. The features are weak: noise, with one of them raised by the class.
    """
    folder.mkdir(parents=True, exist_ok=True)
    database = duckdb.connect()
    database.execute("SET enable_progress_bar = false")
    database.execute("CREATE MACRO uniform(i, salt) AS (hash(i * 64 + salt) >> 11) / pow(2, 53)")
    features = ", ".join(
        f"(4 * uniform(i, {j}) - 2 + (i % {CLASSES} = {j})::INT)::DECIMAL(4, 2) AS x{j}"
        for j in range(FEATURES)
    )
    database.execute(f"""
        COPY (
            SELECT 'n' || i AS id, {features},
                CASE WHEN uniform(i, 60) < 0.1 THEN 'class' || i % {CLASSES} END AS label
            FROM range({nodes}) AS numbers(i)
        ) TO {literal(folder / "nodes.csv")}""")
    groups = nodes // CLASSES
    database.execute(f"""
        COPY (
            SELECT 'n' || start AS source, 'n' || ({CLASSES} * block + class) AS target FROM (
                SELECT floor(uniform(i, 61) * {nodes})::BIGINT AS start,
                    floor(pow(uniform(i, 62), 2) * {groups})::BIGINT * 7919 % {groups} AS block,
                    (CASE WHEN i % 2 = 0 THEN start ELSE i // 2 END) % {CLASSES} AS class
                FROM range({edges}) AS numbers(i))
        ) TO {literal(folder / "edges.csv")}""")


def clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def print_times(name: str, start: tuple[float, float]) -> None:
    wall, cpu = (now - then for now, then in zip(clocks(), start, strict=True))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"{name:32} {wall:7.1f} s {cpu:7.1f} CPU s   peak so far {peak:5.1f} GB", flush=True)


def reporting_time(name, function, after):
    @functools.wraps(function)
    def call(*args, **kwargs):
        start = clocks()
        result = function(*args, **kwargs)
        print_times(name, start)
        after(result)
        return result

    return call


def judge(trained: fmgnn_fast.Model, sampled_val: float) -> None:
    """Sets the exact test beside the best baseline, and beside both validation scores."""
    test, baselines = trained.scores["test"], trained.report["baselines"]
    best = max(baselines, key=baselines.get)
    verdict = "passed" if test > baselines[best] else "NOT PASSED"
    print(f"exact test {test:.1%}, baseline {best} {baselines[best]:.1%}: {verdict}")
    for name, val in ("reported", trained.scores["val"]), ("sampled", sampled_val):
        points = 100 * abs(val - test)
        verdict = "within" if points <= MOST_POINTS_APART else "NOT WITHIN"
        print(
            f"{name} validation {val:.1%}, {points:.1f} points off: {verdict} {MOST_POINTS_APART}"
        )


def run(command: str, folder: Path, flags: list[str]) -> None:
    """The real command, with a clock around each phase."""
    loops = []  # the progress of each; the other results are too large to keep
    for name, (owner, attribute) in PHASES.items():
        after = loops.append if attribute == "train" else lambda result: None
        setattr(owner, attribute, reporting_time(name, getattr(owner, attribute), after))
    words = ["--edges", folder / "edges.csv", "--nodes", folder / "nodes.csv"]
    if command == "train":
        words += [*TRAINING.split(), "--out", folder / "model"]
    else:
        words += [folder / "model", "--out", folder / "predictions.csv"]
    sys.argv[1:] = [command, *map(str, words), *flags]
    start = clocks()
    try:
        cli.main()
    except SystemExit as end:
        if end.code:
            raise
    print_times(f"all of {command}", start)
    if command == "train":
        judge(fmgnn_fast.load(folder / "model", device="cpu"), loops[-1].best_val)
    else:
        right = f"label = 'class' || id[2:]::BIGINT % {CLASSES}"
        query = f"SELECT count(*), avg(({right})::INT) FROM read_csv({literal(words[-1])})"
        ((count, accuracy),) = duckdb.execute(query).fetchall()
        print(f"{count:,} predictions, {accuracy:.1%} of them right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("command", choices=["generate", "train", "predict"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int, default=10_000_000)
    parser.add_argument("--edges", type=int, default=100_000_000)
    options, flags = parser.parse_known_args()
    if options.command == "generate":
        parser.parse_args()  # refuses the flags, which are for the other commands
        generate(options.folder, options.nodes, options.edges)
    else:
        run(options.command, options.folder, flags)
