"""`train` and `predict` in several processes, which divide the files' rows, against one process."""

import csv
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from processes import in_processes, torchrun
from training_helpers import communities
from typer.testing import CliRunner

from fmgnn_fast import load
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.reading import read_graph
from fmgnn_fast.app.files import room, tables, writing
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import Division

IDS = ["007", "7", "NA", "a,b", "Zoë", "=1+1", *(f"n{i}" for i in range(234))]
SMALL = "--batch-size 64 --max-batches 2 --epochs 1 --hidden 8 --coreset-size 8 --dropout 0"
FILES = "--edges ../edges.csv --nodes ../nodes.csv"


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("files"), communities()
    pairs = [(IDS[one], IDS[other]) for one, other in data.edge_index.T.tolist()]
    parts = ["test", *["train"] * 8]
    edges = [
        (*pair, 0.1 + n % 7 / 3, parts[n % 9]) for n, pair in enumerate(pairs + pairs[:50] * 2)
    ]
    write(folder / "edges.csv", [("source", "target", "weight", "part"), *edges])
    nodes = [
        (IDS[n], *x, "" if n % 11 else 2.5, "pq"[n % 2], ["", "red", "=b", "c"][y + 1], n / 7)
        for n, (x, y) in enumerate(zip(data.x.tolist(), data.y.tolist(), strict=True))
    ]
    write(folder / "nodes.csv", [("id", *"abcde", "gap", "sort", "kind", "size"), *nodes])
    write(folder / "grown.csv", [("source", "target"), *pairs, ("n9", "new"), ("new", "newer")])
    write(folder / "pairs.csv", [("source", "target"), ("Zoë", "new")])
    write(folder / "only.csv", [("id",), ("7",), ("n5",)])
    bought = {
        "user": [one for one, _ in pairs],
        "item": [f"i{len(a + b) * 7 % 31}{b}" for a, b in pairs],
    }
    pq.write_table(pa.table(bought), folder / "bought.parquet", row_group_size=500)
    return folder


def readings(folder):
    """Reads in small batches, and returns what is whole in each process and what is divided."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_BATCH_CELLS", 1998)
        for edges, nodes, layout, directed in [
            ("edges.csv", "nodes.csv", Layout(label=["kind"], weight="weight"), False),
            ("edges.csv", None, Layout(weight="weight", edge_split="part"), True),
            ("bought.parquet", None, Layout(), False),
        ]:
            given = folder / edges, nodes and folder / nodes, layout
            options = {"directed": directed, "to_learn_links": not nodes}
            data = read_graph(*given, **options, division=Division.among_all())
            x = np.empty((0, 0)) if data.x is None else data.x.numpy()
            whole = data.digest(), data.ids.to_pylist(), data.describe()
            found.append((whole, data.topology.matrix.toarray(), x))
    return found


@pytest.mark.slow
def test_each_process_keeps_its_share_of_the_files(files):
    expected = readings(files)
    for rank, found in enumerate(in_processes(2, readings, files)):
        for (whole, *shares), (lone, *tables_) in zip(found, expected, strict=True):
            assert whole == lone
            for share, table in zip(shares, tables_, strict=True):
                np.testing.assert_array_equal(share, table[rank::2])


def test_a_query_that_needs_more_room_than_a_process_starts_with_gets_it(tmp_path, monkeypatch):
    write(tmp_path / "long.csv", [(n, "x" * 100) for n in range(50_000)])
    monkeypatch.setattr(ranks, "count", lambda: 2)
    with tables.connect() as database:
        table = tables.Table(database, tmp_path / "long.csv", Dialect(), needs_columns=True)
        table.use_header(None, ())
        room._set_limit(database, 10**6)
        assert sum(map(len, table.scan("c1"))) == 50_000
        room._set_limit(database, 10**6)
        assert table.fetch(f"SELECT count(DISTINCT c0) FROM {table.rows}") == [(50_000,)]
        assert room._limit(database) > 10**6


def results_of(folder, commands):
    home = os.getcwd()
    try:
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writing, "_BATCH_CELLS", 500)
            results = [CliRunner().invoke(app, f"{x} --device cpu".split()) for x in commands]
    finally:
        os.chdir(home)
    for result in results:
        if not isinstance(result.exception, SystemExit | None):
            raise result.exception
    return [(result.exit_code, result.stdout, result.stderr) for result in results]


COMMANDS = [
    f"train {FILES} --weight weight --label kind --label size --hops 1 --folds 0 "
    f"--out labels {SMALL}",
    f"predict labels {FILES} --out labels.csv --probabilities --embeddings e.parquet --plot p.png",
    f"train --edges ../edges.csv --split part --out links {SMALL}",
    "predict links --edges ../grown.csv --out all.csv --top 2 --embeddings links.vec",
    "predict links --edges ../grown.csv --out pairs.csv --pairs ../pairs.csv",
    f"train --edges ../bought.parquet --settings rerank=false --out shop {SMALL}",
    "predict shop --edges ../bought.parquet --out shop.csv --top 1 --embeddings items.csv",
    "predict shop --edges ../bought.parquet --out only.csv --only ../only.csv",
]


def table_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path)
    if path.suffix == ".csv":
        return pyarrow.csv.read_csv(path)
    options = pyarrow.csv.ReadOptions(skip_rows=1, autogenerate_column_names=True)
    return pyarrow.csv.read_csv(path, options, pyarrow.csv.ParseOptions(delimiter=" "))


@pytest.mark.slow
def test_the_commands_print_and_write_what_one_process_does(files):
    expected = results_of(files / "alone", COMMANDS)
    first, other = in_processes(2, results_of, files / "divided", COMMANDS)
    assert [code for code, *_ in expected] == [0] * len(COMMANDS), expected
    assert [result[:2] for result in first] == [result[:2] for result in expected]
    assert other == [(0, "", "")] * len(COMMANDS)
    assert {*os.listdir(files / "divided")} == {*os.listdir(files / "alone")}
    assert load(files / "divided" / "links", "cpu").ids == load(files / "alone" / "links").ids
    for path in (files / "alone").glob("*.*[!g]"):
        lone, divided = table_in(path), table_in(files / "divided" / path.name)
        assert divided.schema == lone.schema
        for one, other in zip(divided.columns, lone.columns, strict=True):
            if pa.types.is_floating(one.type):
                np.testing.assert_allclose(one, other, atol=2e-3, rtol=2e-3, err_msg=path.name)
            else:
                assert one == other, path.name


RING = [(n, (n + 1) % 30, 1, "train") for n in range(30)]
# Where a file has two faults, they lie in the shares of different processes.
BAD_EDGES = {
    "is not in column id": ([*RING, (1, 77, 1, ""), (88, 2, 1, "")], "--nodes listed.csv"),
    "more cells than the header": ([*RING, (1, "", 1, ""), (1, 2, 1, "", "extra")], ""),
    "is not a number of 0 or more": ([*RING, (1, 2, 1, ""), (1, 3, -1, "")], "--weight weight"),
    "--split takes train": ([*RING, (1, 2, 1, ""), (1, 3, 1, "later")], "--split part"),
    "among numbers": ([*RING, (1, 2, 1, ""), ("end", 3, 1, "")], ""),
    "one or both of the ids": ([*RING, ("2.0", 3, 1, "")], ""),
    "could be a comment or data": ([*RING, ("#2", 3, 1, ""), ("#2", 4, 1, "")], ""),
    "none of the ids": ([(f"a{n}", f"a{n + 1}", 1, "") for n in range(5)], "--nodes ids.csv"),
    "is also in row": (RING, "--nodes twice.csv"),
    "has no rows below": ([], ""),
}


@pytest.mark.slow
def test_a_bad_file_gives_every_process_the_error_of_one(tmp_path):
    nodes = [("id", "x"), *((n, n / 7) for n in range(30))]
    write(tmp_path / "listed.csv", nodes)
    write(tmp_path / "ids.csv", [row[:1] for row in nodes])
    write(tmp_path / "twice.csv", [*nodes, nodes[4]])
    commands = []
    for number, (rows, flags) in enumerate(BAD_EDGES.values()):
        write(tmp_path / f"{number}.csv", [("source", "target", "weight", "part"), *rows])
        commands.append(f"train --edges {number}.csv {flags} --batch-size 8")

    def errors(results):
        return [(code, stderr.splitlines()[-1]) for code, _, stderr in results]

    expected = errors(results_of(tmp_path, commands))
    for cause, (code, line) in zip(BAD_EDGES, expected, strict=True):
        assert (code, cause in line) == (1, True), line
    for results in in_processes(2, results_of, tmp_path, commands):
        assert errors(results) == expected


def written_to_a_missing_folder(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "_BATCH_CELLS", 4)
        with pytest.raises(OSError, match="cannot write") as error:
            writing.write_table(path, {"n": np.arange(20) + ranks.rank()}, Division.among_all())
    return str(error.value)


@pytest.mark.slow
def test_a_failure_to_write_is_raised_in_all_processes(tmp_path):
    (tmp_path / "file").touch()
    first, second = in_processes(2, written_to_a_missing_folder, tmp_path / "file" / "out.csv")
    assert first == second


def written_to_a_full_disk(path):
    import resource  # Windows lacks it

    resource.setrlimit(
        resource.RLIMIT_FSIZE, (50_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    )
    writing._BATCH_CELLS = 10_000
    with pytest.raises(OSError, match="cannot write") as error:
        writing.write_table(path, {"n": np.arange(200_000)}, Division.among_all())
    return str(error.value)


@pytest.mark.slow
def test_a_disk_that_fills_half_way_is_named_in_all_processes(tmp_path):
    found = in_processes(2, written_to_a_full_disk, path := tmp_path / "out.csv", timeout=60)
    assert found == [f"cannot write {path}: File too large"] * 2
    assert not os.listdir(tmp_path)


def on_two_machines(folder):
    """Only the first process's working folder has the model and the pairs."""
    commands = [
        f"train --edges ../ring.csv --out model {SMALL}",
        "predict model --edges ../ring.csv --pairs pairs.csv --out scores.csv",
        "predict model --edges ../ring.csv --plot pairs.csv/nodes.png",
    ]
    return results_of(folder / str(ranks.rank()), commands)


@pytest.mark.slow
def test_only_the_first_process_reads_the_questions_and_writes_the_answers(tmp_path):
    (tmp_path / "0").mkdir()
    write(tmp_path / "ring.csv", [("source", "target"), *(row[:2] for row in RING)])
    write(tmp_path / "0" / "pairs.csv", [("source", "target"), (1, 5), (2, 9)])
    for trained, scored, drawn in in_processes(2, on_two_machines, tmp_path, timeout=60):
        assert (trained[0], scored[0], drawn[0]) == (0, 0, 1)
        assert "cannot write pairs.csv/nodes.png" in drawn[2]
    assert table_in(tmp_path / "0" / "scores.csv")["target"].to_pylist() == [5, 9]
    assert not os.listdir(tmp_path / "1")


@pytest.mark.slow
def test_torchrun_trains_a_model_that_opens_alone(files, tmp_path):
    words = f"train --edges {files / 'bought.parquet'} --settings rerank=false {SMALL}".split()
    result = torchrun(2, "-m", "fmgnn_fast", *words, "--device", "cpu", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Saved the model") == result.stderr.count("240 users") == 1
    model = load(tmp_path, "cpu")
    assert len(model.networks[0].embedding.weight) == len(model.ids)
    assert sorted(path.suffix for path in Path(tmp_path).iterdir()) == [".json", ".safetensors"]
