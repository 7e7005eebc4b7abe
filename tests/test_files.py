"""Graphs from files as people save them."""

import csv
import gzip
import io
import logging
import random
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fmgnn_fast.app.data import reading
from fmgnn_fast.app.files import spill, tables, text_file, writing
from fmgnn_fast.app.files.layout import Dialect, Layout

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
    "spaces": lambda text: text.replace(",", " "),
    "aligned": lambda text: re.sub("([^,\n]+)(,?)", lambda m: f"{m[1]:>8}", text),
    "Excel's hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).replace("\nNA", "\rNA"),
    "two exports": lambda text: text.replace("\nNA", "\n\ufeff" + text.split("\n")[0] + "\nNA"),
    "row numbers": lambda text: "".join(
        f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(text.splitlines())
    ),
    "row numbers twice": lambda text: "".join(
        (f"{i},{i}," if i else ",Unnamed: 0,") + f"{line}\n" for i, line in enumerate(text.split())
    ),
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


def parquet(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)
    return Path(name)


def nodes_of(text, ids, kind="pairs", **dialect):
    path, dialect = file("p.csv", text), Dialect(**dialect).of(kind)
    return reading.read_nodes_of(path, pa.array(ids, pa.large_string()), Layout(), dialect).tolist()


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
    assert nodes_of(text, ["7", "8", "name"], "only") == [[2, 0]]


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
        ('1,"\n2,3\n4,"\n', "--no-quotes", {"quotes": False}, {'1"', "23", '4"'}),
        ('1,"\n2,3\n4,"\n', "--quotes", {"quotes": True, "header": False}, {"1\n2,3\n4,"}),
        ('1\t2\t"a\n2\t3\tb"\n', "--no-quotes", {"quotes": False}, {"12", "23"}),
        ('1,"\n2,3\n",4\n', "--no-quotes", {"quotes": False}, {'1"', "23", '"4'}),
        ('1,2\n"3,4\n', "--no-quotes", {"quotes": False}, {"12", '"34'}),
        ("1,€\n€,3\n".encode("cp1252"), "cp1252", {"encoding": "cp1252"}, {"1€", "€3"}),
        ("1,€\n€,3\n".encode("cp1252"), "--encoding", {"encoding": "latin-1"}, {"1€", "€3"}),
        ("1,日\n日,3\n".encode("sjis"), "--encoding", {"encoding": "sjis"}, {"1日", "日3"}),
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
    with pytest.raises(ValueError, match="row 30001: a cell begins with a quote"):
        read(many + '"3,4\n5,6\n')
    with pytest.raises(ValueError, match="row 3: a cell begins with a quote"):
        read('"1\n",2\n"3,4\n5,6\n')


def test_text_over_several_lines_is_one_cell():
    nodes = 'id,note,x\n1,"a, b\nc, d",5\n2,"e\nf",6\n'
    assert read("1,2\n", nodes, Layout(features=["x"])).x.tolist() == [[5], [6]]


def test_a_table_of_labels_alone_need_not_list_every_node(caplog):
    data = read(EDGES, "id,kind\nNA,y\n7,x\n", KIND)
    assert data.x is None
    assert data.y.tolist() == [1, 0, -1, -1, -1]
    assert "not in n.csv: 3" in caplog.text


@pytest.mark.parametrize(
    ("edges", "nodes", "layout", "message"),
    [
        (EDGES + "7,07\n", NODES, KIND, "e.csv, row 6: the id '07' is not in column id of n.csv"),
        (EDGES + "7,\n", None, None, "e.csv, row 6: the id in column target is empty"),
        (EDGES + "7,a,b\n", None, None, "e.csv, row 6: it has more cells than the header"),
        (EDGES, NODES + "x,big,1\n", KIND, "n.csv, row 7: column size is 'big', which is not"),
        (
            EDGES,
            NODES + "Total,303.5,\n",
            KIND,
            "no edge of the id 'Total'. If its row is a footer",
        ),
        ("1,2\n", "id,f\n1,$5.20\n2,$7\n", None, "row 2: column f is '$5.20', which is not"),
        ("1,2\n", "id;f\n1;1 200,5\n2;3 400\n", None, "row 2: column f is '1 200,5'"),
        (EDGES, NODES + "x,inf,1\n", KIND, "n.csv, row 7: column size is 'inf'"),
        (EDGES, NODES + "7,1,1\n", KIND, "n.csv, row 7: the id '7' is also in row 3"),
        (EDGES, NODES, Layout(label="class"), "no column 'class': its columns are 'id', 'size'"),
        (EDGES, NODES, Layout(label="id"), "cannot be the label and also the id"),
        ("1,2,-1\n", None, Layout(weight="3"), "row 1: column 3 is '-1', which is not a number of"),
        ("Title\n\n" + EDGES + "\n\n7,x\n", NODES, KIND, "e.csv, row 10: the id 'x' is not in"),
        (EDGES, "\r\n" + NODES.replace("\n", "\r\n\r\n") + "7,1,1", KIND, "row 14: the id '7' is"),
        (EDGES + "7,Zoe\u0308\n", NODES, KIND, r"'Zoe\u0308', and only looks like 'Zo\xeb'"),
        ("My graph\n1,2\n", None, None, "row 1: the id in column 2 is empty or missing. If that"),
        ("source,target\n1,2.0\n2,3.0\n3,1.0\n", None, None, "the ids '1' and '1.0'. Write"),
        ("100000,1\n1,1e+05\n", None, None, "the ids '100000' and '1e+05'"),
        ("1,2\n", "id,kind\n1.0,a\n2,b\n", KIND, "the ids '1' and '1.0'"),
        ("1,2.0\n", "id,x\n1,5\n2,6\n", None, "'2.0', and only looks like '2'"),
        ("source,target\na,b\nTarget,Source\nc,b\n", None, None, "has a second header"),
        ("p,q\na,b\np,q\nb,c\n", None, None, "'p' and 'q' could be a header or an edge"),
        ("0,1,2,3,4\n1,2,3,4,0\n", None, None, "an edge_index"),
        (",0,1,2\n0,0,1,2\n1,1,2,0\n", None, None, "an edge_index"),
        ("0,1,2\n0,1,2\n1,2,0\n", None, None, "an edge_index"),
        ("0,1,2,3\n0,1,2,3\n1,2,3,0\n", None, None, "an edge_index"),
        ("a,b,c,d\nb,c,d,a\n", None, None, "an edge_index"),
        ("0," * 3000 + "1\n" + "1," * 3000 + "0\n", None, None, "3,001 columns, and the limit is"),
        ("0 1 1\n1 0 1\n1 1 0\n", None, None, "an adjacency matrix"),
        (",a,b,c\na,0,1,1\nb,1,0,0.5\nc,1,1,0\n", None, None, "an adjacency matrix"),
        ("a,b,c\n0,1,1\n1,0,1\n1,1,0\n", None, None, "an adjacency matrix"),
        ("1,2,3,4\n2,3\n3,4,1\n4,1\n5,1\n6,1\n", None, None, "each node's neighbours"),
        ("Rome Bern\nNew York Rome\nBern Oslo\n", None, None, "names with spaces"),
        ("a,likes,b\nb,knows,c\nc,likes,a\n", None, None, "ends are the columns 1 and 3"),
        ("0,a,b\n1,a,c\n2,c,a\n0,b,a\n", None, None, "ends are the columns 2 and 3"),
        ("0,10,20\n1,20,30\n2,30,10\n3,10,40\n4,40,20\n", None, None, "the columns 2 and 3"),
        ("time,u,v\n70,1,2\n71,2,3\n72,3,1\n73,1,4\n74,2,4\n", None, None, "columns u and v"),
        ("user,friend,item\na,b,x\nb,c,y\n", None, None, "the columns user and item"),
        ("1 -> 2\n2 -> 3\n3 -> 1\n4 -> 1\n5 -> 1\n", None, None, "the columns 1 and 3"),
        ("0,1,1\n1,0,0\n1,1,0\n0,0,1\n1,0,1\n", None, None, "an adjacency matrix"),
        ("".join(f"{i},{i % 4},{(i + 1) % 4}\n" for i in range(9)), None, None, "columns 2 and 3"),
        ("1,2,1e-50\n2,3,1\n", None, Layout(weight="3"), "'1e-50', which is not a number of 0"),
        ("1,2\n", "f,kind,node_id\n2,a,1\n1,b,2\n", KIND, "--id 1 or --id 3"),
        ("1,2\n", ",paper,kind\n0,3,a\n1,1,b\n2,2,a\n", KIND, "--id 1 or --id 2"),
        (gzip.compress(EDGES.encode(), mtime=0), None, None, "end its name in .parquet, .gz"),
        ("0,1\n", ",paper,x\n0,2,5\n1,0,6\n2,1,7\n", None, "--id 1 or --id 2"),
        (
            "a,b\nb,c\n",
            "id,kind\n1,x\n",
            KIND,
            "none of the ids in n.csv, such as '1', is in e.csv",
        ),
        ('"from","to"\n"a",NA\n', None, None, "row 2: the id in column to is empty or missing"),
        ("1,2\n", "id,x\n1,1e39\n2,0\n", None, "row 2: column x is '1e39'"),
        ("1,2\n", "id,x\n1,1e-50\n2,3e-50\n", None, "all values in column x of n.csv are below"),
        ("1,2\n".encode("utf-16-le"), None, None, "--encoding"),
        ("source,target\n", None, None, "e.csv has no rows below its header"),
        ("1,2\n\x85\n", None, None, "row 2: the id in column 2 is empty"),
        ("", None, None, "e.csv is empty"),
        (b"\xff\xfe\x00", None, None, "cannot read e.csv"),
    ],
)
def test_a_mistake_is_named(edges, nodes, layout, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(edges, nodes, layout)


@pytest.mark.parametrize(
    ("edges", "cause", "nodes"),
    [
        ("1,2\n2,3\n3,NA\n", "the id 'NA' among numbers", 4),
        ("".join(f"{i},{i + 1}\n" for i in range(30)) + "Total,30\n", "'Total' among numbers", 32),
        ("(1,2)\n(2,3)\n(1,3)\n", "which begins a list", 4),
        ("source,target\na,b\nb ,c\n", "the ids 'b' and 'b '", 4),
        ("source,target\na,Zoë\nZoe\u0308,c\n", "Write one node in one way", 4),
    ],
    ids=range(5),
)
def test_a_doubtful_id_is_refused_unless_ids_are_exact(edges, cause, nodes):
    with pytest.raises(ValueError, match=f"{cause}.*--exact-ids"):
        read(edges)
    assert read(edges, exact_ids=True).num_nodes == nodes


@pytest.mark.parametrize(
    ("nodes", "features"),
    [
        ("kind,price,paper\nx,1.5,b\ny,2.5,a\n", ["price"]),
        ("kind,price,paper\nx,15,b\ny,25,a\n", ["price"]),
        ("price,kind,paper\n15,x,b\n25,y,a\n", ["price"]),
        ("id,paper,price,kind\n1,b,7,x\n2,a,7,y\n", ["price"]),
        (",paper,kind\n0,b,x\n1,a,y\n", []),
    ],
)
def test_the_id_is_the_column_that_holds_the_ids_of_the_edges(nodes, features):
    data = read("source,target\na,b\n", nodes, KIND)
    assert (data.ids.to_pylist(), data.labels) == (["b", "a"], ["x", "y"])
    assert (data.columns["id"], data.columns["features"]) == ("paper", features)


def test_the_index_that_pandas_puts_last_in_parquet_may_hold_the_ids():
    nodes = parquet("n.parquet", f=[5, 6], kind=["x", "y"], __index_level_0__=["b", "a"])
    data = reading.read_graph(file("e.csv", "from,to\na,b\n"), nodes, KIND)
    assert (data.ids.to_pylist(), data.x.tolist()) == (["b", "a"], [[5], [6]])


@pytest.mark.parametrize("name", ["Main Topic", "main_topic", "MAIN-TOPIC", "ｍainTopic"])
def test_a_column_is_found_by_any_spelling_of_its_name(name):
    assert read("1,2\n", f"id,{name}\n1,x\n2,y\n", Layout(label="main_topic")).labels == ["x", "y"]


@pytest.mark.parametrize(
    ("edges", "nodes"),
    [
        ("x" * 5000 + "\n", None),
        ("x" * 5000 + ",y\na,b\n", None),
        ("1,2\n1," + "x" * 5000, "id,f\n1,5\n2,6\n"),
        ("1,2\n", "id,f\n1,5\n2,6\n3," + "x" * 5000),
        ("1,2\n", "id,f\n" + ("x" * 5000 + ",1\n") * 2),
    ],
    ids=range(5),
)
def test_an_error_quotes_a_short_excerpt(edges, nodes):
    with pytest.raises(ValueError, match=r"xx\.\.\.xx") as error:
        read(edges, nodes)
    assert len(str(error.value)) < 300


def test_a_rating_is_not_taken_for_an_end(caplog):
    assert read("".join(f"{i},{100 + i % 7},{1 + i % 5}\n" for i in range(40))).num_nodes == 47
    assert "Warning" not in caplog.text


def test_many_batches_keep_their_order_and_large_features_are_mapped(monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_CELLS", 1000)
    monkeypatch.setattr(spill, "IN_MEMORY_BYTES", 1000)
    pairs = np.random.default_rng(0).integers(3000, size=(2, 30_000))
    edges = "".join(f"n{s},n{t}\n" for s, t in pairs.T)
    data = read(edges, "".join(f"n{i},{i}\n" for i in range(3000)))
    assert data.x.flatten().tolist() == list(range(3000))
    assert nodes_of(edges, data.ids) == pairs.tolist()
    with pytest.raises(ValueError, match=r"row 30001: it has more cells"):
        read("source,target\n" + edges.partition("\n")[2] + "a,b,c\n")


def test_the_database_fetches_no_extension():
    with tables.connect() as database:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        assert database.execute(query).fetchall() == [("false",), ("false",)]


@pytest.mark.parametrize(
    "text",
    [
        ",src,dst\n0,a,b\n1,b,c\n",
        ",citing,cited\n5,a,b\n0,b,c\n",
        '"","from","to"\n"1","a","b"\n"2","b","c"\n',
        "index,u,v,note\n0,a,b,x\n1,b,c,y\n",
        "weight,dst,src\n1,b,a\n1,c,b\n",
        ",0,1\n0,a,b\n1,b,c\n",
        "id,target_id,source_id\n7,b,a\n8,c,b\n",
        ",next\na,b\nb,c\n",
        "user,item,from,to\na,b,2001,2002\nb,c,2003,2004\n",
        "sep=,\na,b\nb,c\n",
        "# made today\n  a\t b\n b      c  \n",
        "a,b,1\nb,c,2\n",
        "u,v,w\na,b,1\nb,c,0\n",
        "a,b\n" * 30_000 + "# a, b, c, d\nb,c\n",
        "a b\n" * 30_000 + "# a, b, c, d\nb c\n",
    ],
    ids=lambda text: text[:20],
)
def test_the_ends_are_found(text):
    assert set(links(read(text))) == {("a", "b"), ("b", "c")}


@pytest.mark.parametrize("name", ["node_id", "ID", "paper id"])
def test_row_numbers_are_neither_ids_nor_features(name):
    data = read("0,1\n", f",{name},f,kind\n0,2,1.5,a\n1,0,2.5,b\n2,1,3.5,a\n", KIND)
    assert (data.ids.to_pylist(), data.x.tolist()) == (["2", "0", "1"], [[1.5], [2.5], [3.5]])


def test_a_nameless_first_column_holds_the_ids_if_no_other_does():
    data = read("0,1\n", ",age,kind\n0,31,a\n1,45,b\n", KIND)
    assert (data.ids.to_pylist(), data.x.tolist()) == (["0", "1"], [[31], [45]])
    assert read("1,2\n", "paper,0,1\n1,5,6\n2,7,8\n").x.tolist() == [[5, 6], [7, 8]]


def test_parquet_types_settle_ids_and_missing_labels():
    edges = parquet("e.parquet", source=[1, 2, 3], target=[2.0, 3.0, 1.0])
    columns = {"paper": [1.0, 2.0, 3.0], "f": [4, 5, 6], "kind": [0.5, float("nan"), 0.5]}
    nodes = parquet("n.parquet", **columns, __index_level_0__=[9, 8, 7])
    assert reading.read_graph(edges).ids.to_pylist() == ["1", "2", "3"]
    data = reading.read_graph(edges, nodes, KIND)
    assert (data.x.tolist(), data.labels, data.y.tolist()) == ([[4], [5], [6]], ["0.5"], [0, -1, 0])


def test_a_model_that_knows_its_ids_as_floats_still_finds_them():
    edges, ids = parquet("e.parquet", a=[1.0], b=[2.0]), pa.array(["1.0", "2.0"], pa.large_string())
    assert set(links(reading.read_graph(edges, model_ids=ids, directed=True))) == {("1.0", "2.0")}


def test_a_folder_of_parquet_parts():
    parquet("e/part-0.parquet", source=["a"], target=["b"], w=[1])
    parquet("e/part-1.parquet", w=[0.5], target=["c"], source=["b"])
    for junk in ("e/_SUCCESS", "e/.part-0.parquet"):
        file(junk, "")
    parquet("n/kind=01/0.parquet", id=["a", "c"])
    parquet("n/kind=2/0.parquet", id=["b"])
    data = reading.read_graph(Path("e"), Path("n"), Layout(weight="w", label="kind"), directed=True)
    assert links(data) == {("a", "b"): 1, ("b", "c"): 0.5}
    assert (data.labels, data.y.tolist()) == (["01", "2"], [0, 0, 1])


def test_a_bare_na_is_no_label_where_text_is_quoted():
    data = read("1,2\n2,3\n", '"id","kind"\n1,"a"\n2,NA\n3,"NA"\n', KIND)
    assert (data.labels, data.y.tolist()) == (["NA", "a"], [1, -1, 0])


def test_each_file_has_its_own_dialect():
    for given in ({}, {"delimiter": " "}, {"delimiter": ","}):
        check_nodes(read(EDGES.replace(",", " "), NODES, KIND, **given))
    nodes = NODES.replace(",", ";").replace(".", ",").encode("cp1252")
    with pytest.raises(ValueError, match=r"--dialect nodes\.encoding"):
        read(EDGES, nodes, KIND)
    own = {"nodes": {"encoding": "cp1252", "decimal_comma": True}}
    check_nodes(read(EDGES, nodes, KIND, per_file=own))


def test_spaces_split_a_table_but_not_a_list_of_names():
    assert read("a b,c\nc,a b\n", "a b\nd e\n").ids.to_pylist() == ["a b", "d e", "c"]
    assert read("a b\n", "a 1\nb 2\n").x.tolist() == [[1], [2]]
    assert read("a b\n", "id kind x\na  1\nb k 2\n", KIND).y.tolist() == [-1, 0]
    assert set(links(read('"a b"   c\nc    "d ""e"""\n'))) == {("a b", "c"), ("c", 'd "e"')}


@pytest.mark.parametrize("damage", ["checksum", "cut"])
def test_a_damaged_gzip_is_refused(damage):
    """DuckDB takes a wrong checksum in silence, and before 2.0 a cut file too. We check both."""
    packed = gzip.compress(b"1,2\n3,4\n" * 10_000, compresslevel=0)
    packed = (
        packed[:-400] if damage == "cut" else packed[:-400] + packed[-400:].replace(b"4", b"5", 1)
    )
    with pytest.raises(ValueError, match=r"e\.csv\.gz: the gzip file is damaged or cut short"):
        reading.read_graph(file("e.csv.gz", packed))


def test_a_line_past_the_limit_is_refused(monkeypatch):
    assert read("1," + "x" * 3_000_000 + "\n1,2\n").num_nodes == 3
    monkeypatch.setattr(text_file, "MOST_LINE_BYTES", 1000)
    with pytest.raises(ValueError, match=r"a line of more than .* bytes, which is the limit"):
        read("1," + "x" * 3_000_000 + "\n1,2\n")


def test_a_column_far_from_zero_keeps_its_digits_in_float32():
    rows = "".join(f"{i},{1_760_000_000 + i},{i / 4},1\n" for i in range(56))
    data = read("0,1\n", "id,time,near,flag\n" + rows)
    assert data.x.element_size() == 4
    assert data.x_origin.tolist() == [1_760_000_000, 0, 0]
    assert data.x.tolist() == [[i, i / 4, 1] for i in range(56)]
    assert read(EDGES, NODES, KIND).x_origin is None


def test_a_run_says_what_it_read(caplog):
    with caplog.at_level(logging.INFO, "fmgnn_fast"):
        read("1;2;x\n", "\n,id,age,kind\n0,1,5,a\n1,2,6,b\n", KIND)
    assert caplog.messages == [
        "Reading n.csv (delimiter ',', header in row 2): id = 'id'; label = 'kind'; "
        "features = 'age'; left out = column 1",
        "Reading e.csv (delimiter ';', no header): source = column 1; target = column 2; "
        "left out = column 3",
    ]


@pytest.mark.parametrize(
    ("given", "later"),
    [
        (Layout(), "cited,w,citing\nb,7,a\n"),
        (Layout("1", "2", "3"), "W,Cited,citing\n7,b,a\n"),
        (Layout(), "from,to\na,b\n"),
        (Layout(weight="w"), "a,b,7\n"),
    ],
)
def test_columns_are_remembered_by_name(given, later):
    first = read("citing,cited,w\na,b,7\n", "key,x,y\na,1,2\nb,3,4\n", given)
    again = read(later, "y,x,key\n2,1,a\n4,3,b\n", Layout.saved(first.columns))
    assert (links(again), again.x.tolist()) == (links(first), first.x.tolist())


def test_a_remembered_column_is_not_taken_for_another():
    saved = Layout.saved(read("citing,cited,w\na,b,1\n", "id,1,2\na,1,2\nb,3,4\n").columns)
    with pytest.raises(ValueError, match="must be different columns"):
        read("cited,other\nb,a\n", "id,1,2\na,1,2\nb,3,4\n", saved)
    with pytest.raises(ValueError, match="has no column '2'"):
        read("a,b\n", "id,1\na,1\nb,3\n", saved)


@pytest.mark.parametrize("columns", [{"node_header": {}}, {"features": [0]}, {"source": 1}])
def test_saved_columns_must_be_text(columns):
    with pytest.raises(TypeError, match="must be text"):
        Layout.saved(columns)


def test_written_links_are_read_back_as_pairs():
    ids = ["@u1", "'@u1", "=1", "-5", "plain", "# tag", "a,b"]
    columns = (pa.array(ids), pa.array(ids[::-1]), np.ones(7))
    writing.write_table(Path("links.csv"), dict(zip(tables.PAIR_HEADERS[0], columns, strict=True)))
    assert nodes_of(Path("links.csv").read_bytes(), ids) == [[*range(7)], [*range(7)][::-1]]
    assert nodes_of("'@u1\n'=1\n@u1\n", ids, "only") == [[1, 2, 0]]


def test_every_reader_takes_the_guard_off_and_the_writer_tells_of_it(caplog):
    ids = pa.array(["@u", "+1555", "plain"], pa.large_string())
    writing.write_pairs(Path("links.csv"), ids, np.array([[0, 1], [1, 2]]), "score", np.ones(2))
    assert "such as '@u' have an apostrophe in front" in caplog.text
    writing.write_table(Path("p.csv"), {"id": ids, "kind": pa.array(["+", "-", "+"])})
    edges, expected = Path("links.csv").read_text(), {("@u", "+1555"), ("+1555", "plain")}
    assert "'@u" in edges
    for nodes in (None, "id,f\n@u,1\n+1555,2\nplain,3\n"):
        assert set(links(read(edges, nodes))) == expected
    assert (
        set(links(reading.read_graph(Path("links.csv"), model_ids=ids, directed=True))) == expected
    )
    data = read("@u,+1555\n'+1555,plain\n", Path("p.csv").read_text(), KIND, header=False)
    assert (set(links(data)), data.ids, data.labels) == (expected, ids, ["+", "-"])
    assert "'@u" in read(edges, exact_ids=True).ids.to_pylist()


ODD_IDS = [
    "007",
    "NA",
    "C#",
    "Zoë",
    "it’s",
    "a,b",
    "x;y",
    'say "hi"',
    "New York",
    "a|b",
    "a\\",
    "-1",
]


def saved_in_a_random_dialect(name, header, rows, rng):
    """The path, and the options that a user would have to give."""
    if rng.random() < 0.15:
        columns = {key: [row[i] for row in rows] for i, key in enumerate(header)}
        return parquet(f"{name}.parquet", **columns), {}
    delimiter, end = rng.choice(",;\t| "), rng.choice(["\n", "\r\n", "\r"])
    if rng.random() < 0.3 and delimiter != " ":
        header, rows = ["", *header], [[i, *row] for i, row in enumerate(rows)]
    text, quoting = (
        io.StringIO(),
        rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    )
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    text.write(rng.choice(["", "", f"# saved, at last; by me{end}", end, f"Title{end}"]))
    for row in [header, *rows]:
        writer.writerow(row)
        if rng.random() < 0.1:
            text.write(rng.choice([end, f"# a, b; c{end}", f"% note{end}"]))
        if rng.random() < 0.05:
            writer.writerow(header)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    content = text.getvalue().removesuffix(rng.choice(["", end])).encode(encoding)
    path = file(f"{name}.gz", gzip.compress(content)) if rng.random() < 0.3 else file(name, content)
    return path, {"encoding": encoding.removesuffix("-sig")}


@pytest.mark.parametrize("first_seed", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_random_graph_in_a_random_dialect_reads_back(first_seed):
    for seed in range(first_seed, first_seed + (200 if first_seed else 25)):
        rng = random.Random(seed)
        ids = rng.sample([*ODD_IDS, *map(str, range(100, 160))], rng.randint(3, 70))
        weights = {
            tuple(rng.sample(ids, 2)): rng.randint(1, 99) / 4 for _ in range(rng.randint(1, 99))
        }
        x = [[rng.randint(-99, 99) / 8, rng.randint(0, 1)] for _ in ids]
        labels = [rng.choice([None, "01", "two words", "é;,"]) for _ in ids]
        order = rng.sample(range(3), 3)
        names = [*rng.choice([("source", "target"), ("Src", "Dst")]), "w"]
        header, rows = (
            [names[i] for i in order],
            [[(*k, w)[i] for i in order] for k, w in weights.items()],
        )
        edges, of_edges = saved_in_a_random_dialect("e", header, rows, rng)
        rows = [[name, *values, label] for name, values, label in zip(ids, x, labels, strict=True)]
        nodes, of_nodes = saved_in_a_random_dialect("n", ["id", "f", "g", "kind"], rows, rng)

        dialect = Dialect(per_file={"edges": of_edges, "nodes": of_nodes})
        data = reading.read_graph(
            edges, nodes, Layout(weight="w", label="kind"), dialect, directed=True
        )
        assert (data.ids.to_pylist(), data.x.tolist(), links(data)) == (ids, x, weights), seed
        assert [[*data.labels, None][y] for y in data.y] == labels, seed
