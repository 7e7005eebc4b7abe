"""Edges that say what they are: hierarchies, two sides, and the files of other programs."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from test_files import file, links, parquet, read

from fmgnn_fast.app.data import reading
from fmgnn_fast.app.embed import edges as edge_lists
from fmgnn_fast.app.files.layout import Dialect, Layout

TREE = [("a", "r"), ("b", "r"), ("c", "a"), ("d", "a")]
UP, DOWN = ("".join(f"{x},{y}\n" for x, y in (pair[::step] for pair in TREE)) for step in (1, -1))
MATRIX = "%%MatrixMarket matrix coordinate"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pairs(edges, preserve="hierarchy"):
    graph = edge_lists.as_edge_list(edges, None, preserve)
    ids = graph.ids.to_pylist()
    assert set(graph.ends.flat) == set(range(len(ids)))
    return [(ids[child], ids[parent]) for child, parent in graph.ends.T]


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{header}\n{DOWN}"
            for header in (
                "parent_id,child_id",
                "ParentID,ChildID",
                "PARENT NODE,CHILD NODE",
                "id_parent,id_child",
                "parent,id",
                "parent_category,category",
                "category,subcategory",
                "hypernym,hyponym",
                "manager_id,employee_id",
                "My tree,2024\nparents,children",
            )
        ),
        *(f"id,parent\nr,{none}\n{UP}" for none in ("", "NULL", "-1")),
        f"parent,id\n,r\n{DOWN}",
        f"r,\n{UP}",
        "id,name,parent\n0,r,\n" + "".join(f"{i},{c},{p}\n" for i, (c, p) in enumerate(TREE, 1)),
        "name,parent_id,id,child_count\n" + "".join(f"{c * 2},{p},{c},0\n" for c, p in TREE),
    ],
    ids=lambda text: text[:24],
)
def test_a_hierarchy_is_read_by_its_header(text):
    assert pairs(file("e.csv", text)) == TREE


def test_a_root_has_no_parent_in_parquet_in_python_and_in_training():
    expected = [("2", "1"), ("3", "1")]
    assert pairs(parquet("e.parquet", parent=[None, 1.0, 1.0], id=[1, 2, 3])) == expected
    assert pairs(file("e.csv", "id,parent\n1,\n2,1.0\n3,1.0\n")) == expected
    assert pairs([(1, None), (2, 1.0), (np.int64(3), 1), (1, float("nan"))]) == expected
    assert set(links(read(f"id,parent\nr,\n{UP}"))) == set(TREE)
    assert pairs(file("e.csv", "id,parent\nUS,NA\nFR,EU\n")) == [("US", "NA"), ("FR", "EU")]
    with pytest.raises(ValueError, match="an edge needs two ids"):
        pairs([(1, None), (2, 1)], "distances")


@pytest.mark.parametrize("header", ["", "source,target\n"])
def test_a_tree_that_is_upside_down_is_refused_and_the_advice_rights_it(header):
    path, (first, second) = (
        file("e.csv", header + DOWN),
        header.strip().split(",") if header else "12",
    )
    advice = f"a tree only the other way round.* --source {second} --target {first}, and if not"
    with pytest.raises(ValueError, match=advice):
        pairs(path)
    for ends, expected in ((second, first), TREE), ((first, second), [p[::-1] for p in TREE]):
        assert pairs(edge_lists.read(path, Layout(*ends), Dialect(), "hierarchy")) == expected


def test_so_are_pairs_and_tensors_unless_a_header_vouches_for_them():
    pedigree, below = [pair[::-1] for pair in TREE], torch.arange(1, 60)
    with_two_parents = torch.cat([torch.stack([below // 4, below]), torch.tensor([[2], [59]])], 1)
    for edges in pedigree, with_two_parents:
        with pytest.raises(ValueError, match="the other way round"):
            pairs(edges)
    assert pairs([("child", "parent"), *pedigree]) == pedigree
    assert pairs([("parent", "child"), *pedigree]) == TREE


@pytest.mark.parametrize(
    "text",
    [
        "% bip unweighted\n1 1\n1 2\n2 1\n",
        "%bip posweighted\n% 3 2 2\n1\t1 5\n1\t2 2\n2\t1 1\n",
        "movieId,userId,rating\n1,1,5\n2,1,3\n1,2,4\n",
        f"{MATRIX} pattern general\n2 3 3\n1 1\n1 2\n2 1\n",
    ],
    ids=["KONECT", "KONECT with weights", "header", "Matrix Market"],
)
def test_a_file_that_says_it_has_two_sides_is_read_as_with_the_flag(text):
    data, flagged = read(text), read("1,1\n1,2\n2,1\n", None, Layout(bipartite=True))
    assert (data.users, data.ids, links(data)) == (2, flagged.ids, links(flagged))
    assert data.columns["bipartite"] is True
    assert read(text, None, Layout(bipartite=False)).users is None
    assert pairs(Path("e.csv"), "distances")[1] == ("user:1", "item:2")
    with pytest.raises(ValueError, match=r"two sides.*--no-bipartite"):
        read(text, "id,f\n1,5\n2,6\n")


def test_links_between_two_sides_that_share_no_id_are_learned_as_with_the_flag():
    path = file("e.csv", "who,what\n" + "".join(f"u{i},f{i % 5}\n" for i in range(30)))
    found, flagged = (
        reading.read_graph(
            path, None, Layout(bipartite=flag), Dialect(header=True), to_learn_links=True
        )
        for flag in (None, True)
    )
    assert (found.users, found.digest()) == (30, flagged.digest())
    ids = [*(f"u{i}" for i in range(30)), *(f"f{i}" for i in range(5))]
    nodes = file("n.csv", "id,x\n" + "".join(f"{name},{i}\n" for i, name in enumerate(ids)))
    with pytest.raises(ValueError, match=r"two sides.*--no-bipartite"):
        reading.read_graph(path, nodes, Layout(), Dialect(header=True), to_learn_links=True)
    one_side = Layout(bipartite=False), Dialect(header=True)
    assert reading.read_graph(path, nodes, *one_side, to_learn_links=True).users is None


@pytest.mark.parametrize("mark", [" ", ",", "\t"])
def test_the_edge_list_of_networkx(mark):
    attributes = [
        "{'weight': 2.5, 'colour': 'dark red'}",
        "{'colour': 'a, b', 'weight': np.int64(3)}",
    ]
    text = "".join(f"{i}{mark}{i + 1}{mark}{each}\n" for i, each in enumerate(attributes))
    assert links(read(text)) == {("0", "1"): 1, ("1", "2"): 1}
    assert links(read(text, None, Layout(weight="weight"))) == {("0", "1"): 2.5, ("1", "2"): 3}
    assert links(read(f"(0, 0){mark}(0, 1){mark}{{}}\n")) == {("(0, 0)", "(0, 1)"): 1}


def test_advice_on_a_delimiter_shows_what_it_would_read():
    with pytest.raises(ValueError, match=r"--delimiter ' ' reads \['2', '3', 'Bern,'\]"):
        read("1 2 Rome, Italy\n2 3 Bern, Switzerland\n")
    assert set(links(read("1 2 [5, 6]\n2 3 [7, 8]\n3 1 [1, 1]\n"))) == {
        *zip("123", "231", strict=True)
    }


def test_matrix_market():
    text = f"{MATRIX} real symmetric\n% made today\n3 3 2\n2 1 0.5\n3 2 4"
    weights = {("1", "2"): 0.5, ("2", "1"): 0.5, ("2", "3"): 4, ("3", "2"): 4}
    assert links(read(text, None, Layout(weight="weight"))) == weights
    assert set(links(reading.read_graph(file("m.mtx.gz", gzip.compress(text.encode()))))) == {
        *weights
    }
    assert ("0", "1") in links(read(text, "id,f\n0,5\n1,6\n2,7\n"))
    dense = "%%MatrixMarket matrix array integer general\n2 2\n0\n0\n1\n0\n"
    assert set(links(read(dense))) == {("1", "2")}
    with pytest.raises(ValueError, match=r"cannot read e\.csv as Matrix Market"):
        read(f"{MATRIX} real general\n3 3 2\n1 2 1\n")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("graph [\n  node [\n    id 0\n  ]\n]\n", "GML"),
        ('Creator "igraph"\nVersion 1\ngraph\n[\n  node\n', "GML"),
        ("<?xml version='1.0'?>\n<graphml xmlns='x'>\n<node id='a'/>\n", "GraphML"),
        ("<?xml version='1.0'?>\n<gexf>\n", "GEXF"),
        ("*Vertices 2\n1 a\n2 b\n*Edges\n1 2\n", "Pajek"),
        ("digraph G {\n a -> b;\n}\n", "DOT"),
        ('{"nodes": [{"id": 1}], "links": []}', "JSON"),
    ],
)
def test_another_format_is_refused_by_name(text, name):
    with pytest.raises(ValueError, match=f"e.csv is a file of {name}, and not a table"):
        read(text)
