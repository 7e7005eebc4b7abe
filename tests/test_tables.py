"""Tables as they are: every kind of column, a split of the user's own, and two sides."""

import datetime
import json
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from test_predict import read as rows_of
from test_predict import run, succeed, write

from fmgnn_fast import load
from fmgnn_fast.app.data import reading
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.files import tables
from fmgnn_fast.app.files.layout import Layout

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
SMALL = "--hidden 8 --coreset-size 8 --lr 0.05 --epochs 30 --device cpu"
FILES = "--edges e.csv --nodes n.csv"
DAY = 86_400
TWO = [[1, 0], [0, 1]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(suffix="csv", layout=None, **columns):
    rows = len(next(iter(columns.values())))
    write("e.csv", [("source", "target"), (0, 0)])
    if suffix == "csv":
        write("n.csv", [("id", *columns), *zip(range(rows), *columns.values(), strict=True)])
    else:
        pq.write_table(pa.table({"id": range(rows), **columns}), "n.parquet")
    return reading.read_graph(Path("e.csv"), Path(f"n.{suffix}"), layout or Layout())


def features(data):
    return (data.x.to_dense().double() + (0 if data.x_origin is None else data.x_origin)).tolist()


@pytest.mark.parametrize(
    ("suffix", "cells", "expected"),
    [
        ("csv", ["1", "", "3", "NA"], [[1, 0], [2, 1], [3, 0], [2, 1]]),
        ("parquet", [1.0, None, 3.0, np.nan], [[1, 0], [2, 1], [3, 0], [2, 1]]),
        ("csv", ["True", "no", "YES", "f"], [[1], [0], [1], [0]]),
        ("parquet", [True, False, None], [[1, 0], [0, 0], [0.5, 1]]),
        ("csv", ["b", "a", "b", "a", "rare"], [[0, 1], [1, 0], [0, 1], [1, 0], [0, 0]]),
        ("parquet", ["b", None, "b", None], [[0, 1], [1, 0], [0, 1], [1, 0]]),
        ("csv", ["1", "2+"] * 4, [[1, 0], [0, 1]] * 4),
        ("csv", ["1970-01-02", "1970-01-02T03:00:00+02:00"], [[DAY], [DAY + 3600]]),
        ("csv", ["2024-01-01 00:00:01", "2024-01-01"], [[1_704_067_201], [1_704_067_200]]),
        ("csv", ["13.01.1970", "2/1/1970 01:00"], [[12 * DAY], [DAY + 3600]]),
        ("csv", ["1/13/1970", "2/1/1970"], [[12 * DAY], [31 * DAY]]),
        ("parquet", [datetime.date(1970, 1, 3), None], [[2 * DAY, 0], [2 * DAY, 1]]),
        ("parquet", [datetime.datetime(1970, 1, 2, tzinfo=datetime.UTC)], [[DAY]]),
        (
            "parquet",
            [[1.0, 2.0], None, [3.0, None], []],
            [[1, 2, 0], [2, 2, 1], [3, 2, 0], [2, 2, 1]],
        ),
        ("parquet", pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)), [[1, 2], [3, 4]]),
        ("csv", ["[1, 2]", "[3, 4.5]"], [[1, 2], [3, 4.5]]),
        ("csv", ["0,1,0", "NA", "1,1,0"], [[0, 1, 0, 0], [0.5, 1, 0, 1], [1, 1, 0, 0]]),
        ("csv", ["[ 1.  -2.5]", "[3. 4.]"], [[1, -2.5], [3, 4]]),
        ("csv", ["0.5;1", "2;3"], [[0.5, 1], [2, 3]]),
        ("csv", ["red", "Blue", "red ", "Blue"], TWO[::-1] * 2),
        ("csv", ["A", "Zoë", "a", "Zoe\u0308"], TWO * 2),
        ("csv", ["00412", "10115"] * 2, TWO * 2),
        ("csv", ["10115"] * 60 + ["00412"] * 2, [TWO[1]] * 60 + [TWO[0]] * 2),
        ("csv", ["07", *["31"] * 30], [[7], *[[31]] * 30]),
        ("parquet", ["10115", "80331"] * 2, TWO * 2),
        ("parquet", pa.array([10115, 80331] * 2).dictionary_encode(), TWO * 2),
        ("parquet", ["1.5", "2"] * 2, [[1.5], [2]] * 2),
        ("csv", ["+", "-"] * 2, TWO * 2),
        ("csv", ["F", "N"] * 2, TWO * 2),
        ("csv", ["N", "T"] * 2, TWO * 2),
        ("csv", ["E1", "E2"] * 2, TWO * 2),
        ("csv", ["2 Jan 1970", "January 3rd, 1970", "1970-01-04"], [[DAY], [2 * DAY], [3 * DAY]]),
        ("csv", ["02-JAN-1970 1:00 PM", "Fri, 02 Jan 1970 02:00:00 +0200"], [[133_200], [DAY]]),
        ("csv", ["1/13/70 1:00 AM", "2/1/70"], [[12 * DAY + 3600], [31 * DAY]]),
        ("csv", [9e11, 9e11 + 40], [[9e11], [9e11 + 40]]),
    ],
    ids=count(),
)
def test_a_column_is_encoded_and_its_saved_encoding_repeats_that(suffix, cells, expected):
    data = read(suffix, f=cells)
    assert features(data) == expected
    saved = Layout.saved(json.loads(json.dumps(data.columns)))
    assert features(read(suffix, saved, f=cells)) == expected


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["one text", "another", "a third"], "text that seldom repeats"),
        ([None, None, None], "empty"),
        (["1.2.3", "1.2.4", "01/02/03"], "text that seldom repeats"),
        ([[1.0], [1.0, 2.0], [3.0]], "lists of several lengths"),
        ([["a"], ["b"], ["a"]], "lists that hold no numbers"),
        ([{"a": 1}, {"a": 2}, {"a": 3}], "text that seldom repeats"),
    ],
)
def test_a_column_that_cannot_serve_is_left_out_and_named(cells, reason, caplog):
    data = read("parquet", note=cells, f=[1, 2, 3])
    assert (features(data), data.columns["features"]) == ([[1], [2], [3]], ["f"])
    assert f"left out of n.parquet as {reason}: 'note'" in caplog.text
    assert read("parquet", note=cells).x is None


def test_flags_declare_categories_numbers_and_the_order_of_dates():
    layout = Layout(kinds={"zip": "category", "age": "number"})
    assert (
        features(read("csv", layout, zip=[1, 2] * 2, age=["07"] * 4)) == [[7, 1, 0], [7, 0, 1]] * 2
    )
    for date, day_first, days in (
        ("1/2/1970", True, 31),
        ("1/2/1970", False, 1),
        ("13/1/70", True, 12),
    ):
        with pytest.raises(ValueError, match="--day-first or --month-first"):
            read(f=[date])
        assert features(read("csv", Layout(day_first=day_first), f=[date])) == [[days * DAY]]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ('id,f\n0,"00412"\n1,"10115"\n2,"00412"\n3,"10115"\n', TWO * 2),
        ('"id","f"\n0,"10115"\n1,"80331"\n2,"10115"\n3,"80331"\n', TWO * 2),
        ('"id","f"\n"0","12"\n"1","12"\n', [[12], [12]]),
        ("id\tf\n0\t0,1,0\n1\t1,0,0\n", [[0, 1, 0], [1, 0, 0]]),
        ("0\t0,1,0\n1\t1,0,0\n", [[0, 1, 0], [1, 0, 0]]),
    ],
    ids=range(5),
)
def test_quotes_and_tabs_say_what_a_cell_is(nodes, expected):
    Path("e.csv").write_text("0,1\n")
    Path("n.txt").write_text(nodes)
    assert features(reading.read_graph(Path("e.csv"), Path("n.txt"))) == expected


def test_a_later_category_has_any_spelling_and_new_ones_are_named(caplog):
    saved = Layout.saved(read(f=["blue", "rosé"] * 2).columns)
    later = read("csv", saved, f=["BLUE", " Rose\u0301\xa0", "teal", "teal", "plum"])
    assert features(later) == [*TWO, [0, 0], [0, 0], [0, 0]]
    assert "3 cells of column f are in none of the model's categories" in caplog.text
    assert "Distinct values: 2, as 'teal', 'plum'" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_time_in_nanoseconds_keeps_every_digit(suffix):
    data = read(suffix, f=[176 * 10**16 + step for step in (0, 40, 1)])
    assert (data.x.tolist(), data.x_origin.tolist()) == ([[0], [40], [1]], [1.76e18])
    assert data.columns["encodings"][0]["means"] == [1.76e18]


def test_an_outlier_in_a_later_file_rounds_no_other_row():
    saved = Layout.saved(read(f=[9e11, 9e11 + 40]).columns)
    assert features(read("csv", saved, f=[0, 9e11, 9e11 + 40]))[1:] == [[9e11], [9e11 + 40]]


def test_what_shows_only_below_the_first_rows_counts_too(monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_CELLS", 200)
    data = read(gap=[2] * 99 + [""], code=[1] * 60 + ["x"] * 40)
    assert features(data)[-1] == [2, 1, 0, 1]
    with pytest.raises(ValueError, match="row 101: column f is '7x', which is not a number"):
        read(f=[*range(99), "7x"])


def test_a_later_file_is_encoded_as_in_training():
    saved = Layout.saved(read(age=[10, 30], city=["a", "a"], v=["[1,2]", "[3,4]"]).columns)
    later = read("parquet", saved, v=[None, [5, 6]], city=["a", "new"], age=[None, 7])
    assert features(later) == [[20, 2, 3, 1], [7, 5, 6, 0]]
    with pytest.raises(ValueError, match="row 2: column age is 'old', which is not a number"):
        read("csv", saved, age=["old"], city=["a"], v=["[1,2]"])
    with pytest.raises(ValueError, match="row 2: column v is not a list of 2 numbers"):
        read("csv", saved, age=[1], city=["a"], v=["[1,2,3]"])
    with pytest.raises(ValueError, match="row 2: column age is empty"):  # version 1 kept no means
        read("csv", Layout.saved({"features": ["age"]}), age=[""])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_words_stay_sparse_beside_a_time_and_a_missing_value(suffix, monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_CELLS", 2000)
    words = {f"w{j}": [float(i % 70 == j) * 3 for i in range(80)] for j in range(70)}
    data = read(suffix, time=[1_760_000_000 + i for i in range(79)] + [None], **words)
    assert data.x.is_sparse_csr
    assert features(data)[-1] == [1_760_000_039, *(3.0 * (j == 9) for j in range(70)), 1]
    scaled = Scaling.fitted("words", data).apply(data)
    assert scaled.is_sparse_csr
    assert len(scaled.values()) <= 2 * 80 + 1
    rows = scaled.to_dense()
    torch.testing.assert_close(rows[:, :-1].norm(dim=1), torch.ones(80))
    assert (rows[:79, -1].diff() > 0).all()
    assert abs(rows[:, -1].mean()) < 1e-6


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([f"{37 * i:05}" for i in range(60)], "look like numbers, but '00000' like a code"),
        (["[0, 10]", "[10, 20]", "[20, 30]"], "could be one class or several tags"),
        (["Paris, France", "Paris, Texas", "Lyon, France"], "'Paris, France' could be .* --tags"),
        (["(0, 10]", "(10, 20]", "(20, 30]"], None),
        ([-1] * 7 + [0, 1, 2], "'-1', in 7 of 10 rows, may mean .* --unlabeled=-1"),
        ([-1, 0, 1, 2, ""], "--unlabeled=-1"),
        ([-999, "a", "b"], "--unlabeled=-999"),
        (["nan", "a", "b", ""], "--unlabeled=nan"),
        (["Unknown", "a", "b"], "--unlabeled=Unknown"),
        ([-1, 1], None),
        ([-1, 0, 1, ""], None),
        ([-2, -1, 0, 1, 2], None),
        (["NA", "EU", "AS", ""], None),
        (["+", "-"], None),
        ([i % 40 for i in range(800)], None),
        (["0.5", "1.5"], None),
        (["Paris, France", "Lyon, France"], None),
    ],
    ids=range(17),
)
def test_labels_that_may_be_no_classes_are_refused_unless_they_are_exact(labels, cause):
    if cause:
        with pytest.raises(ValueError, match=f"{cause}.*--exact-labels"):
            read(layout=Layout(label="kind"), kind=labels)
    data = read(layout=Layout(label="kind", exact_labels=bool(cause)), kind=labels)
    assert [[*data.labels, ""][y] for y in data.y] == [*map(str, labels)]


def test_a_class_has_any_spelling_and_a_flag_names_the_label_that_is_none():
    kinds = ["art", "Art ", "art", "1.0", "1", "1", "-1", "-1.0"]
    data = read(layout=Layout(label="kind", unlabeled=["-1"]), kind=kinds)
    assert (data.labels, data.y.tolist()) == (["1", "art"], [1, 1, 1, 0, 0, 0, -1, -1])


def write_people(parts=("train", "Validation", "test", "test")):
    """Only the city tells the class, and the edges are noise."""
    ends = np.random.default_rng(0).integers(120, size=(300, 2))
    write("e.csv", [("source", "target"), *ends.tolist()])
    rows = [
        (i, "ABC"[i % 3], f"text {i}", i % 7 or "", parts[i % len(parts)], "xyz"[i % 3])
        for i in range(120)
    ]
    write("n.csv", [("id", "city", "bio", "age", "part", "kind"), *rows])


def test_a_real_table_goes_from_its_own_split_to_probabilities():
    write_people()
    result = run(f"train {FILES} --label kind --split part --out m --json {SMALL}")
    assert "category = 'city'; with missing values = 'age'" in result.stderr
    found = json.loads(result.stdout)
    assert (found["test_count"], found["test_mean"], found["settings"]["folds"]) == (60, 1, 0)
    assert found["baselines"]["logistic_x"] == 1
    write("n.csv", [("id", "age", "city"), *((i, "", "ABC"[i % 3]) for i in range(120))])
    succeed(f"predict m {FILES} --out p.csv --probabilities")
    header, *rows = rows_of("p.csv")
    assert header == ["id", "label", "confidence", "p_x", "p_y", "p_z"]
    table = np.array([row[2:] for row in rows], float)
    assert [row[1] for row in rows] == [*"xyz"] * 40
    np.testing.assert_allclose(table[:, 1:].sum(1), 1, atol=1e-5)
    assert (table[:, 0] == table[np.arange(120), 1 + np.arange(120) % 3]).all()


def test_a_split_needs_no_validation_and_names_a_wrong_word():
    write_people(("", "test"))
    said = succeed(f"train {FILES} --label kind --split part {SMALL}")
    assert "validation none, epoch 30" in said
    assert "Tested on 60 nodes" in said
    write_people(("train", "holdout"))
    result = run(f"train {FILES} --label kind --split part")
    assert "n.csv, row 3: column part is 'holdout', and --split takes train" in result.stderr


def test_a_winning_baseline_is_named():
    write_people()
    said = succeed(f"train {FILES} --label kind --epochs 1 --lr 0")
    assert "Tested on 120 nodes, by cross-validation in 5 folds" in said
    assert "A baseline wins: logistic regression on X has a better accuracy than fmgnn" in said


def test_the_flags_for_cells_reach_the_reader():
    write_people()
    flags = "--features city --features age --categories age --unlabeled z --exact-labels"
    said = run(f"train {FILES} --label kind {flags} {SMALL} --epochs 1 --folds 0").stderr
    assert "category = 'city', 'age'" in said
    assert "80 labels in 2 classes" in said


def write_purchases():
    """Both sides count from 0. A user buys items whose number has the same remainder by 4."""
    random = np.random.default_rng(0)
    bought = [(u, 4 * i + u % 4) for u in range(100) for i in random.permutation(15)[:8].tolist()]
    rows = [(item, user, "train" if n % 8 else "test") for n, (user, item) in enumerate(bought)]
    write("e.csv", [("item_id", "user_id", "part"), *rows])
    return set(bought)


def test_users_get_only_items():
    bought = write_purchases()
    found = json.loads(
        succeed(f"train --edges e.csv --bipartite --split part --out m --json {SMALL}")
    )
    assert (found["test_count"], list(found["baselines"])) == (100, ["item_cosine"])
    assert min(found["recall_at_10"], found["recall_at_10_baselines"]["item_cosine"]) > 0.9
    assert load("m").ids == [*map(str, range(100)), *map(str, range(60))]
    succeed("predict m --edges e.csv --top 3 --out top.csv --embeddings v.csv")
    top = [(int(user), int(item), float(score)) for user, item, score in rows_of("top.csv")[1:]]
    assert [user for user, *_ in top] == np.repeat(range(100), 3).tolist()
    assert all(u % 4 == i % 4 and i < 60 and (u, i) not in bought for u, i, _ in top)
    assert [row[1] for row in rows_of("v.csv")] == ["side", *["user"] * 100, *["item"] * 60]
    succeed("predict m --edges e.csv --pairs top.csv --out again.csv")
    again = [float(row[2]) for row in rows_of("again.csv")[1:]]
    assert again == pytest.approx([score for *_, score in top], abs=1e-6)
    write("only.csv", [("id",), (7,)])
    succeed("predict m --edges e.csv --only only.csv --top 999 --out one.csv")
    assert len(rows_of("one.csv")) == 1 + 60 - 8
    write("pairs.csv", [("source", "target"), (1, 99)])
    result = run("predict m --edges e.csv --pairs pairs.csv --out x.csv")
    assert "the id '99' is not in the graph, on that side" in result.stderr
