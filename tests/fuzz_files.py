"""Feeds damaged tables or model folders to their readers, and prints each kind of crash.

    python tests/fuzz_files.py tables|folder [CPU seconds] [first seed]

A reader may return or raise a ValueError. Anything else is a crash, and is shown with its seed.
"""

import json
import logging
import random
import shutil
import sys
import tempfile
import time
import traceback
from itertools import count
from pathlib import Path

from typer.testing import CliRunner

from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data import reading
from fmgnn_fast.app.files import folder
from fmgnn_fast.app.files.layout import Dialect, Layout

VERSION_1 = Path(__file__).parent / "version1"
WORDS = ["", "", "0", "1", "2", "2.0", "a", "b", "id", "source", "target", "index", "kind", "NA"]
NOISE = [*"\"'#% \t\r\n\0,;|\\²٣é\ufeff\xa0\x1c\x85", "# ", "sep=", "1e+999", "9" * 30, "{0}", "(["]
VALUES = [
    None,
    True,
    0,
    -1,
    1,
    3,
    10**9,
    10**30,
    0.5,
    float("nan"),
    "",
    "7",
    "x",
    [],
    [0],
    ["a"],
    {},
]


def random_table(rng, path):
    delimiter, width = rng.choice([*",,,;\t ", ", "]), rng.randint(1, 4)
    rows = [delimiter.join(rng.choices(WORDS, k=width)) for _ in range(rng.randint(1, 5))]
    text = "\n".join(rows)
    for _ in range(rng.choice([0, 1, 1, 3])):
        place = rng.choice([0, rng.randint(0, len(text))])
        text = text[:place] + rng.choice(NOISE) + text[place:]
    path.write_bytes(text.encode())
    return path


def read_tables(rng, scratch):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.15 else None

    edges, nodes = (random_table(rng, scratch / name) for name in ("e.csv", "n.csv"))
    if has_nodes := rng.random() < 0.5:
        edges.write_text("0,1\n")
    layout = Layout(*(sometimes("1", "3", "id", "kind", "", "²") for _ in range(5)))
    dialect = Dialect(sometimes(",", " ", "spaces", ", "), *(sometimes(True, False) for _ in "hcq"))
    data = reading.read_graph(edges, nodes if has_nodes else None, layout, dialect)
    later = dialect.of(rng.choice(["pairs", "only"]))
    reading.read_nodes_of(nodes, data.ids, Layout.saved(data.columns), later)


def predict_from_folder(rng, scratch):
    """The checksums are made right again, so that the damage reaches the code behind them."""
    shutil.copytree(VERSION_1 / rng.choice(["classes", "links"]), saved := scratch / "model")
    slot = folder.Slot(saved, "model")
    document, tensors = slot.read()
    holder = rng.choice([document, document, document["settings"], document["columns"], tensors])
    key = rng.choice(sorted(holder))
    if rng.random() < 0.15:
        del holder[key]
    elif holder is tensors:
        old = tensors[key]
        tensors[key] = rng.choice(
            [old.flatten()[1:], old[None], old.double(), old.byte(), ~old.long(), old * 99]
        )
    else:
        holder[key] = rng.choice(VALUES)
    slot.write(document, tensors)
    if rng.random() < 0.1:
        text = json.dumps(document)[: rng.randint(0, 99)]
        (saved / "model.json").write_text(rng.choice([text, "[" * 100_000, json.dumps(VALUES)]))
    files = ["--edges", VERSION_1 / "edges.csv", "--nodes", VERSION_1 / "nodes.csv"]
    words = ["predict", saved, *files, "--out", scratch / "out.csv", "--device", "cpu"]
    error = CliRunner().invoke(app, [*map(str, words)]).exception
    if error and not isinstance(error, SystemExit):
        raise RuntimeError(f"after a change of {key}") from error


def main(target, seconds="120", first_seed="0"):
    trial = {"tables": read_tables, "folder": predict_from_folder}[target]
    logging.disable()
    crashes, end = set(), time.process_time() + float(seconds)
    for seed in count(int(first_seed)):
        if time.process_time() > end:
            break
        with tempfile.TemporaryDirectory() as scratch:
            try:
                trial(random.Random(seed), Path(scratch))
            except Exception as error:
                cause = error.__cause__ or error
                # Our own errors name the file, and one that escaped from a library does not.
                if isinstance(error, ValueError) and scratch in str(error):
                    continue
                place = traceback.extract_tb(cause.__traceback__)[-1]
                if (kind := (place.filename, place.lineno)) not in crashes:
                    crashes.add(kind)
                    print(f"seed {seed}: {error!r}: {cause!r} in {kind}", flush=True)
    print(f"{seed - int(first_seed)} inputs, {len(crashes)} kinds of crash")
    return bool(crashes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
