"""Files of triples as users save them, and the commands that read them."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.embed.triples.sources import gather
from fmgnn_fast.app.files.layout import Dialect

FACTS = [(f"{i:03}", "next" if i % 2 else "near", f"{(i + 1) % 24:03}") for i in range(24)]


def lines(form="{0}\t{1}\t{2}", facts=FACTS):
    return "".join(form.format(*fact, row) + "\n" for row, fact in enumerate(facts))


def named(graph, part="triples"):
    ids, relations = graph.ids.to_pylist(), graph.relations.to_pylist()
    return sorted((ids[h], relations[r], ids[t]) for h, r, t in graph.parts[part].T)


def read(text, tmp_path, **options):
    (path := tmp_path / "triples.txt").write_text(text)
    return named(gather(path, None, None, **options))


def run(words):
    return CliRunner().invoke(app, words.split())


FORMS = {
    "no header": lines(),
    "spaces": lines("{0} {1} {2}"),
    "commas and spaces": lines("{0}, {1}, {2}"),
    "n-triples": lines("{0} {1} {2} ."),
    "title": "My graph\n\nhead,relation,tail\n" + lines("{0},{1},{2}"),
    "another order": "Object;Subject;Predicate;year\n" + lines("{2};{0};{1};1999"),
    "data frame": ",h,r,t\n" + lines("{3},{0},{1},{2}"),
    "own names": "drug,effect,disease\n" + lines("{0},{1},{2}"),
    "only the ends have usual names": "target,metaedge,source\n" + lines("{2},{1},{0}"),
    "joined": 2 * ("source,target,type\n" + lines("{0},{2},{1}")),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_triples(form, tmp_path):
    assert read(FORMS[form], tmp_path) == FACTS


def test_entities_may_have_the_names_of_columns(tmp_path):
    facts = [("head", "type", "object"), ("tail", "type", "object"), ("source", "to", "tail")]
    assert read(lines(facts=facts), tmp_path) == sorted(facts)


IN_DOUBT = {
    "its ends recur": [("e1", "r", "e2"), ("e2", "s", "x"), ("x", "s", "e1")],
    "its ends are like the others": [("e1", "r", "e2"), ("e3", "s", "e4"), ("e4", "s", "e5")],
    "only its relation recurs": [
        ("s", "type", "o"),
        ("a", "type", "b"),
        ("b", "is", "c"),
    ],
}


@pytest.mark.parametrize("facts", IN_DOUBT.values(), ids=IN_DOUBT)
def test_a_first_row_that_may_be_a_header_is_not_guessed(facts, tmp_path):
    text = lines("{0},{1},{2}", facts)
    with pytest.raises(ValueError, match=r"row 1: .* a header or a triple: pass --header or --no"):
        read(text, tmp_path)
    assert read(text, tmp_path, dialect=Dialect(header=False)) == sorted(facts)
    assert read(text, tmp_path, dialect=Dialect(header=True)) == sorted(facts[1:])
    assert read("head,relation,tail\n" + text, tmp_path) == sorted(facts)
    with pytest.raises(ValueError, match="could be a header or a triple"):
        gather(facts, None, None)
    assert named(gather([("head", "relation", "tail"), *facts], None, None)) == sorted(facts)


@pytest.mark.parametrize(
    ("facts", "first"),
    [
        ([("e1", "r", "e2"), ("e3", "r", "e4")], 0),
        ([("e1", "r", "e2"), *FACTS], 1),
        ([("head", "rel", "tail"), ("dog", "has", "head"), ("dog", "has", "tail")], 1),
    ],
)
def test_a_first_row_is_judged_by_the_others(facts, first, tmp_path):
    expected = sorted(facts[first:])
    assert read(lines(facts=facts), tmp_path) == named(gather(facts, None, None)) == expected


def test_columns_can_be_given(tmp_path):
    assert read(lines("{0},{2},x,{1}"), tmp_path, columns=("1", "4", "2")) == FACTS


def test_a_later_file_without_a_header_is_not_read_backwards(tmp_path):
    (train := tmp_path / "train.csv").write_text("tail,relation,head\n" + lines("{2},{1},{0}"))
    (test := tmp_path / "test.csv").write_text("005,near,002\n")
    with pytest.raises(ValueError, match="has no header, and that of the file before it"):
        gather(train, None, test)


def test_a_later_file_finds_its_columns_by_the_first_one_s_names(tmp_path):
    (train := tmp_path / "train.csv").write_text("drug,effect,disease\n" + lines("{0},{1},{2}"))
    (valid := tmp_path / "valid.csv").write_text("002,near,004\n")
    (test := tmp_path / "test.csv").write_text("disease,effect,drug\n005,near,002\n")
    assert named(gather(train, valid, test), "test") == [("002", "near", "005")]


def test_predict_finds_the_columns_that_embed_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text("disease,effect,drug\n" + lines("{2},{1},{0}"))
    Path("asked.csv").write_text("disease,effect,drug\n005,near,002\n")
    columns = "--source drug --relation effect --target disease"
    run(f"embed --triples train.csv {columns} --out model --epochs 1 --no-baseline --device cpu")
    run("predict model --triples asked.csv --out answers.csv --device cpu")
    assert Path("answers.csv").read_text().splitlines()[1].startswith("002,near,005,")


def test_a_frame_is_read_as_its_file_would_be():
    graph = gather(pa.table({"target": [5, 7], "source": [10**9, 5], "kind": [31, 31]}), None, None)
    assert named(graph) == [("1000000000", "31", "5"), ("5", "31", "7")]
    assert (len(graph.ids), len(graph.relations)) == (3, 1)
    numbered = gather(pa.table({"h": [2, 1], "r": [0, 0], "t": [0, 2]}), None, None)
    assert numbered.ids.to_pylist() == ["0", "1", "2"]


REFUSED = {
    "relations in the last column": lines("{0}\t{2}\t{1}"),
    "has 4 columns": lines("{0}\t{1}\t{2}\t-1"),
    "needs a head, a relation and a tail": lines("{0}\t{2}"),
    "row 25: the id in column 2 is empty": lines() + "001\t\t002\n",
    "row 73: it has more cells": 3 * lines("{0} {1} {2}") + "New York near 002\n",
    "'near' and 'near '": lines() + "001\tnear \t002\n",
    r"has a \? in place": lines("e{0}\t{1}\te{2}") + "e001\tnear\t?\n",
    "row 1: .* could be a header": "a\tb\tc\n" + lines("e{0}\t{1}\te{2}"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_doubtful_file_is_refused(cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(REFUSED[cause], tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triples")
    (folder / "train.tsv").write_text(lines())
    (folder / "test.csv").write_text("tail,relation,head\n005,near,002\n099,near,002\n")
    files = f"--triples {folder}/train.tsv --test {folder}/test.csv --out {folder}/model"
    words = f"embed {files} --dim 4 --epochs 3 --device cpu"
    printed = run(words)
    assert printed.exit_code == 0, printed.output
    assert "1 of them have an entity that training lacks" in printed.stdout
    assert "flat twin" in printed.stdout
    assert json.loads(run(f"{words} --resume --json").stdout)["test"]["triples"] == 2
    return folder


def test_predict_completes_both_ends_and_scores_triples(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("asked.csv").write_text("?, near, 003\n000, near, 001\n002, near, ?\n")
    outputs = "--out answers.csv --embeddings points.txt"
    done = run(f"predict {folder}/model --triples asked.csv --top 99 {outputs} --device cpu")
    assert done.exit_code == 0, done.output
    rows = list(csv.DictReader(Path("answers.csv").read_text().splitlines()))
    heads, (whole,), tails = ([row for row in rows if row["query"] == n] for n in "123")
    embedding = fmgnn_fast.load(folder / "model", "cpu")
    assert sorted(row["head"] for row in heads) == sorted({*embedding.ids} - {"002"})
    assert {row["tail"] for row in tails} == {*embedding.ids} - {"003", "005", "099"}
    assert rows == [*heads, whole, *tails]
    assert float(whole["score"]) == pytest.approx(float(embedding.score(0, 0, 1)))
    assert float(heads[0]["score"]) == pytest.approx(float(embedding.new_heads(0, 3)[1][0, 0]))
    assert Path("points.txt").read_text().startswith("25 4\n000 ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("7,near,?\n", "row 1: the id '7' is not in the embedding's entities"),
        ("x,y,z\n", "row 1: the id 'x' is not in"),
        (
            "h,r,t\n001,near,?\n001,far,?\n",
            "row 3: the id 'far' is not in the embedding's relations",
        ),
        ("001,near,?\n?,near,?\n", "row 2: a ? stands for the head or for the tail"),
        ("001,?,002\n", "row 1: a ? stands for"),
    ],
)
def test_predict_names_the_row_that_it_cannot_answer(text, cause, folder, tmp_path):
    (tmp_path / "asked.csv").write_text(text)
    done = run(f"predict {folder}/model --triples {tmp_path}/asked.csv --out {tmp_path}/out.csv")
    assert done.exit_code == 1
    assert cause in done.output
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("embed", "say what to embed"),
        ("embed --triples a --edges b", "but not both"),
        ("embed --edges a --preserve hierarchy --test b", "need --triples"),
        ("embed --triples a --weight w", "triples have no weights"),
        ("embed --triples a --test b --test c", "--test is given 2 times"),
    ],
)
def test_options_that_do_not_fit_are_refused(words, cause):
    assert cause in run(words).output
