"""From files to predictions, by the commands alone."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from fmgnn_fast import load
from fmgnn_fast.app.cli import app

IDS = ["007", "7", "NA", "null", "a,b", "Zoë", *(f"n{i}" for i in range(54))]
LABELS = ["01", "NA"]
FILES = "--edges edges.csv --nodes nodes.csv"
SHORT = "--epochs 40 --device cpu"
SMALL = f"--hidden 8 --coreset-size 8 --lr 0.03 {SHORT}"


def run(words):
    return CliRunner().invoke(app, words.split())


def succeed(words):
    result = run(words)
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture(scope="module", autouse=True)
def _models(tmp_path_factory):
    """The even nodes form a ring with chords, and so do the odd ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("files"))
        edges = [(IDS[i], IDS[(i + step) % 60]) for i in range(60) for step in (2, 4)]
        write("edges.csv", [("source", "target"), *edges])
        nodes = [(name, i % 2, i % 7, LABELS[i % 2] if i % 3 else "") for i, name in enumerate(IDS)]
        write("nodes.csv", [("id", "odd", "noise", "kind"), *nodes])
        write("stranger.csv", [("007", "7"), ("7", "07")])
        succeed(f"train {FILES} --label Kind --out classes {SMALL}")
        succeed(f"train --edges edges.csv --out links {SHORT}")
        yield


def test_classes_come_back_with_their_ids_and_labels():
    succeed(f"predict classes {FILES} --out out.csv --embeddings e.parquet --plot p.svg")
    header, *rows = read("out.csv")
    assert header == ["id", "label", "confidence"]
    assert [row[:2] for row in rows] == [[name, LABELS[i % 2]] for i, name in enumerate(IDS)]
    assert all(0.5 < float(row[2]) <= 1 for row in rows)
    assert pq.read_table("e.parquet").shape == (60, 9)
    assert Path("p.svg").read_text("utf-8").count("attention 0.") == 3
    model = load("classes")
    assert (model.ids, model.labels, model.task) == (IDS, LABELS, "node")


def test_another_graph_may_have_its_features_in_another_order():
    write("new_nodes.csv", [("id", "NOISE", "odd"), ("x", 0, 1), ("y", 1, 1), ("z", 1, 0)])
    write("new_edges.csv", [("x", "y")])
    succeed("predict classes --edges new_edges.csv --nodes new_nodes.csv --out new.csv")
    assert [row[:2] for row in read("new.csv")[1:]] == [["x", "NA"], ["y", "NA"], ["z", "01"]]


@pytest.mark.parametrize("columns", [("person", "kind"), ("kind", "id")])
def test_a_table_of_labels_alone_is_read_as_in_training(columns):
    rows = [
        (name, LABELS[i % 2])[:: 1 if columns[1] == "kind" else -1] for i, name in enumerate(IDS)
    ]
    write("labels.csv", [columns, *rows])
    files = "--edges edges.csv --nodes labels.csv"
    succeed(f"train {files} --label kind --out learned {SMALL} --epochs 1")
    succeed(f"predict learned {files} --out learned.csv")
    assert [row[0] for row in read("learned.csv")[1:]] == IDS


def test_a_folder_of_version_1_gives_the_answers_that_it_gave_then():
    """Never write these files again: a later release must open them as they are."""
    shutil.copytree(Path(__file__).parent / "version1", "v1")
    for name, words in (("classes", "--nodes v1/nodes.csv"), ("links", "--top 1")):
        succeed(f"predict v1/{name} --edges v1/edges.csv {words} --out now.csv")
        now, then = read("now.csv")[1:], read(f"v1/{name}.csv")[1:]
        assert [row[:2] for row in now] == [row[:2] for row in then]
        numbers = [[float(row[2]) for row in rows] for rows in (now, then)]
        assert numbers[0] == pytest.approx(numbers[1], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "words"),
    [("classes", "v2/edges.csv --nodes v2/nodes.csv"), ("links", "v2/out.ratings --top 1")],
)
def test_a_folder_of_version_2_reads_its_files_as_it_did_then(name, words):
    """65cb00e wrote it. There `Red` was not `red`, 00412 a number and `1 Jan 2024` a category."""
    shutil.copytree(Path(__file__).parent / "version2", "v2", dirs_exist_ok=True)
    succeed(f"predict v2/{name} --edges {words} --out now.csv")
    now, then = read("now.csv")[1:], read(f"v2/{name}.csv")[1:]
    assert [row[:2] for row in now] == [row[:2] for row in then]
    numbers = [[float(row[2]) for row in rows] for rows in (now, then)]
    assert numbers[0] == pytest.approx(numbers[1], abs=1e-5)


def test_a_name_picks_word2vec_also_with_compression():
    succeed(f"predict classes {FILES} --embeddings points.vec.gz")
    head, first, *_ = gzip.decompress(Path("points.vec.gz").read_bytes()).decode().splitlines()
    assert (head, first.split()[0], len(first.split())) == ("60 8", "007", 9)


def test_new_links_and_scores_of_pairs_agree():
    write("some.csv", [["NA"], ["007"]])
    succeed("predict links --edges edges.csv --top 2 --only some.csv --out top.csv")
    header, *rows = read("top.csv")
    assert header == ["source", "target", "score"]
    assert [row[0] for row in rows] == ["NA", "NA", "007", "007"]
    assert all(IDS.index(row[1]) % 2 == 0 for row in rows)
    succeed("predict links --edges edges.csv --pairs top.csv --out scores.csv")
    again = read("scores.csv")[1:]
    assert [row[:2] for row in again] == [row[:2] for row in rows]
    assert [float(row[2]) for row in again] == pytest.approx([float(row[2]) for row in rows])
    succeed("predict links --edges edges.csv --out all.csv")
    assert len(read("all.csv")) == 1 + 10 * 60


def test_a_huge_top_means_all_links_unless_that_is_too_many_rows(monkeypatch):
    words = "predict links --edges edges.csv --top 1000000000 --out all.csv"
    succeed(words)
    assert len(read("all.csv")) == 1 + 60 * (59 - 4)
    monkeypatch.setattr("fmgnn_fast.app.runs.result.MOST_RESULTS", 1000)
    assert "the limit of 1,000 rows of output" in run(words).stderr


def test_a_directed_model_finds_its_columns_in_another_order():
    rows = [("citing", "cited"), *read("edges.csv")[1:], *((IDS[0], name) for name in IDS[1:9])]
    write("cites.csv", rows)
    write("swapped.csv", [row[::-1] for row in rows])
    nodes = "--nodes nodes.csv"
    succeed(f"train --edges cites.csv {nodes} --label kind --directed --out d {SMALL} --epochs 2")
    succeed(f"predict d --edges cites.csv {nodes} --out a.csv")
    said = run(f"predict d --edges swapped.csv {nodes} --out b.csv").stderr
    assert "source = 'citing'; target = 'cited'" in said
    succeed(f"predict d --edges swapped.csv {nodes} --source 1 --target 2 --out c.csv")
    assert read("a.csv") == read("b.csv") != read("c.csv")


def test_a_feature_far_from_zero_is_learned_and_holds_for_later_rows():
    rows = [(name, 1_760_000_000 + 50 * (i % 2) + i % 5, i % 2) for i, name in enumerate(IDS)]
    write("times.csv", [("id", "time", "kind"), *rows])
    write("later.csv", [("id", "time", "kind"), *rows[::-1]])
    succeed(f"train --edges edges.csv --nodes times.csv --label kind --out times {SMALL}")
    succeed("predict times --edges edges.csv --nodes later.csv --out out.csv")
    assert [int(row[1]) for row in read("out.csv")[1:]] == [row[2] for row in rows[::-1]]


def test_one_file_can_have_a_dialect_of_its_own():
    Path("p.txt").write_text("007 Zoë\n", "utf-16")
    words = "predict links --edges edges.csv --pairs p.txt --out out.csv"
    assert "--dialect pairs.encoding" in run(words).stderr
    succeed(f"{words} --dialect pairs.encoding=utf-16 --dialect pairs.header=no")
    assert read("out.csv")[1][:2] == ["007", "Zoë"]


def test_standard_output_gets_the_table_alone(capfd):
    assert succeed(f"predict classes {FILES} --out /dev/stdout") == ""
    assert len(capfd.readouterr().out.splitlines()) == 1 + len(IDS)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to], ids=["symbolic", "hard"])
def test_an_input_is_not_overwritten_through_a_link(link, tmp_path):
    link(tmp_path / "out.csv", Path("nodes.csv").absolute())
    assert "would be overwritten" in run(f"predict classes {FILES} --out {tmp_path}/out.csv").stderr


def test_json_and_resuming_a_finished_run():
    result = json.loads(succeed(f"train --edges edges.csv --out links --resume --json {SHORT}"))
    assert (result["metric"], result["backend"]) == ("auc", "cpu")
    assert result["test_runs"] == [result["test_mean"]] == [load("links").scores["test"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --edges edges.csv --dataset Cora", "--dataset cannot be used with --edges"),
        ("train --edges edges.csv --task node", "--task node needs --nodes and --label"),
        ("train --edges edges.csv --resume", "--resume needs --out"),
        ("train --edges edges.csv --out nodes.csv", "nodes.csv: a file stands where a folder"),
        (f"train {FILES} --label kind --label=Kind", "names a column of nodes.csv twice"),
        (f"train {FILES} --edges stranger.csv", "--edges is given 2 times"),
        (f"train {FILES} --label kind --categories id", "'id' is none"),
        ("train --edges edges.csv --categories odd", "--categories needs --nodes"),
        (f"predict classes {FILES} --out x.csv --embeddings x.npy", "cannot write x.npy"),
        ("train --edges none.csv", "there is no file none.csv"),
        (f"train {FILES} --bipartite", "takes no --nodes"),
        (f"train {FILES} --split part", "edges.csv has no column 'part'"),
        ("train --edges edges.csv --folds 3", "for the classes of nodes"),
        ("predict links --edges edges.csv --out x.csv --probabilities", "trained on classes"),
        (f"train {FILES} --label kind --lr 1e38", "diverged"),
        ("predict none --edges edges.csv --out x.csv", "none is not a model folder"),
        ("predict classes --edges edges.csv --out x.csv", "pass --nodes"),
        (f"predict classes {FILES} --top 1 --out x.csv", "--task link"),
        (f"predict classes {FILES} --out nodes.csv", "would be overwritten"),
        (f"predict classes {FILES} --out classes/model.json", "belongs to a saved model"),
        (f"predict classes {FILES} --out x.csv --embeddings ./x.csv", "would be overwritten"),
        (f"predict classes {FILES} --out x.csv --encoding hex", "there is no encoding 'hex'"),
        (f"predict classes {FILES} --out x.csv --dialect nodes", "takes FILE.OPTION=VALUE"),
        ("predict links --edges edges.csv", "say what to write"),
        ("predict links --edges edges.csv --pairs stranger.csv --out x.csv", "stranger.csv, row 2"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(words, message):
    before = sorted(Path().iterdir())
    result = run(words)
    assert isinstance(result.exception, SystemExit)
    assert message in result.stderr
    assert sorted(Path().iterdir()) == before
