"""Graphs from files as people save them, and results back into files."""

import csv
import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fmgnn_fast.data import spill
from fmgnn_fast.io import reading, tables, writing
from fmgnn_fast.io.layout import Layout
from fmgnn_fast.io.tables import Dialect

BODY = "007,7\n7,NA\nNA,C#\nC#,Zoë\n"
EDGES = "source,target\n" + BODY
LINKS = {("007", "7"), ("7", "NA"), ("NA", "C#"), ("C#", "Zoë")}
NODES = "id,size,kind\n007,1.5,01\n7,-2,1\nNA,3e2,NA\nC#,0,\nZoë,4,1\n"
KIND = Layout(label="kind")

SAVED = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,\n"),
    "comments": lambda text: "# made, with care, today\n" + text.replace("\n", "\n#note\n", 2),
    "title": lambda text: "My graph\n\n" + text,
    "title of two cells": lambda text: "Exported,2024\n" + text,
    "capitals": lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
    "trailing delimiters": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: re.sub("[^,\n]+", r'"\g<0>"', text),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(name, content):
    path = Path(name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(edges, nodes=None, layout=None, directed=True, **dialect):
    paths = file("e.csv", edges), nodes and file("n.csv", nodes)
    return reading.read_graph(*paths, layout or Layout(), Dialect(**dialect), directed=directed)


def links(data):
    ids, matrix = data.ids.to_pylist(), data.topology.matrix.tocoo()
    return {(ids[s], ids[t]): w for t, s, w in zip(*matrix.coords, matrix.data, strict=True)}


def check_nodes(data):
    assert data.ids.to_pylist() == ["007", "7", "NA", "C#", "Zoë"]
    assert data.x.tolist() == [[1.5], [-2], [300], [0], [4]]
    assert (data.labels, data.y.tolist()) == (["01", "1", "NA"], [0, 1, 2, -1, 1])
    assert set(links(data)) == LINKS


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(saved):
    assert set(links(read(SAVED[saved](EDGES)))) == LINKS
    check_nodes(read(SAVED[saved](EDGES), SAVED[saved](NODES), KIND))


def test_files_without_a_header():
    check_nodes(read(BODY, NODES.partition("\n")[2], Layout(label="3")))
    assert set(links(read("a,b\nb,c\n"))) == {("a", "b"), ("b", "c")}


@pytest.mark.parametrize(
    ("text", "nodes"),
    [("who,whom\n1,2\n", None), ("UserId,item_id\na,b\n", None), ("p,q\na,b\n", "a,1\nb,2\n")],
)
def test_a_header_of_other_names_is_no_edge(text, nodes):
    assert read(text, nodes).num_nodes == 2


@pytest.mark.parametrize(
    "text", ["name\n7\n", "id\nname\n7\n", "\ufeffname,x\r\n7,y\r\n", "My list\n\nID\nname\n7\n"]
)
def test_a_list_of_ids_keeps_its_first_row_if_that_is_a_node(text):
    ids = read("7,name\nname,8\n").ids
    assert reading.read_ids(file("some.csv", text), ids, Layout(), Dialect()).tolist() == [2, 0]


def test_gzip_parquet_and_an_odd_file_name():
    packed = file("it's [a]*.tsv.gz", gzip.compress(SAVED["tabs"](EDGES).encode()))
    columns = {"id": ["007", "7", "NA", "C#", "Zoë"], "size": [1.5, -2, 300, 0, 4]}
    pq.write_table(pa.table(columns | {"kind": ["01", "1", "NA", None, "1"]}), "n.parquet")
    check_nodes(reading.read_graph(packed, Path("n.parquet"), KIND, directed=True))
    pq.write_table(pa.table({"a": [2**60 + 1], "b": [3]}), "e.parquet")
    assert reading.read_graph(Path("e.parquet")).ids.to_pylist() == ["3", str(2**60 + 1)]


@pytest.mark.parametrize(
    ("text", "message", "option", "expected"),
    [
        ("x,y\na,b\n", "--header", {"header": True}, {"ab"}),
        ("x,y\na,b\n", "--no-header", {"header": False}, {"xy", "ab"}),
        ("1,2\n#3,4\n", "--comments", {"comments": True}, {"12"}),
        ("1,2\n#3,4\n", "--no-comments", {"comments": False}, {"12", "#34"}),
        ("1 2\n2 3\n", "--delimiter space", {"delimiter": " "}, {"12", "23"}),
        ("1, 2\n2, 3\n", "--delimiter ', '", {"delimiter": ", "}, {"12", "23"}),
        ("a|1,b|2\nb|2,c|3\n", "--delimiter", {"delimiter": ","}, {"a|1b|2", "b|2c|3"}),
        ("1,é\né,3\n".encode("latin-1"), "--encoding", {"encoding": "latin-1"}, {"1é", "é3"}),
        ("1,é\né,3\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}, {"1é", "é3"}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(text, message, option, expected):
    with pytest.raises(ValueError, match=rf"e\.csv.*{message}"):
        read(text)
    assert set(map("".join, links(read(text, **option)))) == expected


def test_decimal_commas():
    nodes = NODES.replace(",", ";").replace(".", ",")
    with pytest.raises(ValueError, match=r"row 2: column size is '1,5'.*--decimal-comma"):
        read(EDGES, nodes, KIND)
    check_nodes(read(EDGES, nodes, KIND, decimal_comma=True))


def test_named_columns_weights_and_direction():
    text, layout = "w,to,of\n2,b,a\n3,b,a\n4,a,b\n1,c,c\n", Layout("OF", "2", "w")
    assert links(read(text, None, layout)) == {("a", "b"): 5, ("b", "a"): 4}
    assert links(read(text, None, layout, directed=False)) == {("a", "b"): 5, ("b", "a"): 5}
    data = read("a,b\n", "note,key,x\nhi,b,1\nho,a,2\n", Layout(id="key", features=["x"]))
    assert (data.ids.to_pylist(), data.x.tolist()) == (["b", "a"], [[1], [2]])


@pytest.mark.parametrize("text", ["target,source\nb,a\n", ",Source,Target\n0,a,b\n"])
def test_columns_named_source_and_target_are_found_anywhere(text):
    assert set(links(read(text))) == {("a", "b")}


@pytest.mark.parametrize("text", [",id,x,kind\n0,1,5,a\n1,0,6,b\n", "kind,x,id\na,5,1\nb,6,0\n"])
def test_ids_are_found_behind_row_numbers_or_labels(text):
    data = read("0,1\n", text, KIND)
    assert (data.ids.to_pylist(), data.x.tolist()) == (["1", "0"], [[5], [6]])


def test_a_first_row_of_unknown_ids_is_not_dropped_unsaid(caplog):
    assert set(links(read("p,q\n" + BODY, NODES, KIND))) == LINKS
    assert "'p' and 'q' are no nodes" in caplog.text


def test_a_late_quote_may_hold_a_line_break_but_must_be_closed():
    many = "1,2\n" * 30_000  # more rows than DuckDB looks at for the dialect
    assert set(links(read(many + '"3\n",4\n'))) == {("1", "2"), ("3\n", "4")}
    with pytest.raises(ValueError, match="row 30001, a cell begins with a quote"):
        read(many + '"3,4\n5,6\n')


def test_a_table_of_labels_alone_need_not_list_every_node(caplog):
    data = read(EDGES, "id,kind\nNA,x\n7 ,X\n", KIND)
    assert data.x is None
    assert data.y.tolist() == [1, 0, -1, -1, -1, -1]
    for text in ("'7' and '7 ' look alike", "'X' and 'x' look alike", "not in n.csv: 4"):
        assert text in caplog.text


@pytest.mark.parametrize(
    ("edges", "nodes", "layout", "message"),
    [
        (EDGES + "7,07\n", NODES, KIND, "e.csv, row 6: the id '07' is not in column id of n.csv"),
        (EDGES + "7,\n", None, None, "e.csv, row 6: the id in column target is empty"),
        (EDGES + "7,a,b\n", None, None, "e.csv, row 6: it has more cells than the header"),
        (EDGES, NODES + "x,big,1\n", KIND, "n.csv, row 7: column size is 'big', which is not"),
        (EDGES, NODES + "x,,1\n", KIND, "n.csv, row 7: column size is empty"),
        (EDGES, NODES + "x,nan,1\n", KIND, "n.csv, row 7: column size is 'nan'"),
        (EDGES, NODES + "7,1,1\n", KIND, "n.csv, row 7: the id '7' is also in row 3"),
        (EDGES, NODES, Layout(label="class"), "no column 'class': its columns are 'id', 'size'"),
        (EDGES, NODES, Layout(label="id"), "cannot be the label and also the id"),
        ("1,2,-1\n", None, Layout(weight="3"), "row 1: column 3 is '-1', which is not a number of"),
        ("Title\n\n" + EDGES + "\n\n7,x\n", NODES, KIND, "e.csv, row 10: the id 'x' is not in"),
        (EDGES, "\r\n" + NODES.replace("\n", "\r\n\r\n") + "7,1,1", KIND, "row 14: the id '7' is"),
        (EDGES + "7,Zoe\u0308\n", NODES, KIND, r"'Zoe\u0308', and only looks like 'Zo\xeb'"),
        ("My graph\n1,2\n", None, None, "row 1: the id in column 2 is empty. If that row is a"),
        ("1,2\r\n2,3\n3,4\r\n", None, None, "mixed line ends"),
        ("source,target\n", None, None, "e.csv has no rows below its header"),
        ("", None, None, "e.csv is empty"),
        (b"\xff\xfe\x00", None, None, "cannot read e.csv"),
    ],
)
def test_a_mistake_is_named(edges, nodes, layout, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(edges, nodes, layout)


def test_many_batches_keep_their_order_and_large_features_are_mapped(monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_CELLS", 1000)
    monkeypatch.setattr(spill, "IN_MEMORY_BYTES", 1000)
    pairs = np.random.default_rng(0).integers(3000, size=(2, 30_000))
    edges = "".join(f"n{s},n{t}\n" for s, t in pairs.T)
    data = read(edges, "".join(f"n{i},{i}\n" for i in range(3000)))
    assert data.x.flatten().tolist() == list(range(3000))
    found = reading.read_pairs(file("p.csv", edges), data.ids, Layout(), Dialect())
    assert found.tolist() == pairs.tolist()
    with pytest.raises(ValueError, match=r"row 30001: it has more cells|Line: 30001"):
        read("source,target\n" + edges.partition("\n")[2] + "a,b,c\n")


def test_the_database_fetches_no_extension():
    with tables.connect() as database:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        assert database.execute(query).fetchall() == [("false",), ("false",)]


def test_written_text_is_exact_unless_a_spreadsheet_would_run_it():
    exact = ["007", "NA", "-5", " a ", 'say "hi", twice', "two\nlines", "'tis"]
    formulas = ["=1+1", "+a", "-a", "@a", "\t=1", "'=1+1"]
    for name in ("out.csv", "out.tsv.gz", "out.parquet"):
        writing.write_table(Path(name), {"id": pa.array(exact + formulas)})
    expected = [[cell] for cell in ["id", *exact, *("'" + cell for cell in formulas)]]
    with open("out.csv", newline="") as plain, gzip.open("out.tsv.gz", "rt", newline="") as packed:
        assert list(csv.reader(plain)) == list(csv.reader(packed, delimiter="\t")) == expected
    assert pq.read_table("out.parquet")["id"].to_pylist() == exact + formulas
