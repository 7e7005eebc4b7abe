"""A graph from its files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.data.dataset import NO_LABEL, Dataset
from fmgnn_fast.data.topology import Topology
from fmgnn_fast.io import doubts
from fmgnn_fast.io.edge_file import EdgeFile, unknown_id
from fmgnn_fast.io.layout import Layout
from fmgnn_fast.io.node_file import NodeFile, Nodes
from fmgnn_fast.io.tables import Dialect, connect

_DEFAULT_LAYOUT, _OPEN = Layout(), Dialect()
_NO_IDS = pa.array([], pa.large_string())
_MODEL = "the model, which has embeddings only for the nodes that it was trained on"


def read_graph(
    edges: Path,
    nodes: Path | None = None,
    layout: Layout = _DEFAULT_LAYOUT,
    dialect: Dialect = _OPEN,
    *,
    directed: bool = False,
    only_ids: pa.LargeStringArray | None = None,
) -> Dataset:
    """The nodes are `only_ids`, or those with features, or else all that either file names."""
    listed, ids_from = Nodes(_NO_IDS, np.empty(0), None, None, None), None
    if only_ids is not None:
        listed, ids_from = listed._replace(ids=only_ids), _MODEL
    elif nodes is not None:
        with connect() as database:
            node_file = NodeFile(database, nodes, layout, dialect)
            listed, columns = node_file.read(), node_file.columns
            doubts.check_distinct(database, columns.table, listed.ids, listed.rows)
        features = [columns.name(column) for column in node_file.features]
        layout = replace(layout, features=features, node_header=columns.names)
        if node_file.id:
            layout = replace(layout, id=columns.name(node_file.id))
        ids_from = f"column {columns.name(node_file.id)} of {nodes}" if features else None

    with _database_of(listed.ids) as database:
        edge_file = EdgeFile(database, edges, layout, dialect, ids_from)
        unlisted = _NO_IDS if ids_from else edge_file.unlisted()
        _add_ids(database, unlisted, first=len(listed.ids))
        ends, weights = edge_file.read()
        doubts.warn_of_alike_ids(database)

    ids = pa.concat_arrays([listed.ids, unlisted])
    if dialect.comments is None and only_ids is None:
        doubts.check_hash_marks(ids, len(listed.ids), ends, edges, nodes)
    y = listed.y
    if y is not None:
        y = np.append(y, np.full(len(unlisted), NO_LABEL))
    topology = Topology.from_edges(ends, weights, len(ids), directed)
    if nodes is not None and only_ids is None:
        doubts.warn_of_alike_labels(listed.labels or [])
        doubts.warn_of_some(unlisted, f"in {edges} but not in {nodes}")
        is_alone = topology.degrees == 0
        if directed:
            is_alone[topology.matrix.indices] = False
        doubts.warn_of_some(ids.filter(is_alone), f"in {nodes} but linked to no other")
    saved = asdict(replace(layout, label=None, edge_header=edge_file.columns.names))
    return Dataset(topology, listed.x, y, ids=ids, labels=listed.labels, columns=saved)


def read_pairs(path: Path, ids: pa.LargeStringArray, layout: Layout, dialect: Dialect) -> Tensor:
    """`[2, P]`, in the file's order."""
    with _database_of(ids) as database:
        ends, _ = EdgeFile(database, path, layout, dialect, "the graph").read()
    return torch.from_numpy(ends).long()


def read_ids(path: Path, ids: pa.LargeStringArray, layout: Layout, dialect: Dialect) -> Tensor:
    """The numbers of the nodes in a file's column of ids."""
    with _database_of(ids) as database:
        file = NodeFile(database, path, replace(layout, features=()), dialect, known=ids)
        listed = file.read()
        places = pc.index_in(listed.ids, ids)
        if places.null_count:
            row = listed.rows[pc.index(places.is_null(), True).as_py()]
            raise unknown_id(database, file.columns, row, file.id, "the graph")
    return torch.tensor(places.to_numpy(), dtype=torch.long)


def read_for_timing(
    path: Path, dialect: Dialect = _OPEN, features: int = 128, classes: int = 16
) -> Data:
    """The undirected graph in a file of edges, with random features and labels."""
    matrix = read_graph(path, dialect=dialect).topology.matrix.tocoo()
    nodes, random = matrix.shape[0], torch.Generator().manual_seed(0)
    return Data(
        x=torch.randn(nodes, features, generator=random),
        y=torch.randint(classes, (nodes,), generator=random),
        edge_index=torch.from_numpy(np.stack([matrix.row, matrix.col])).long(),
        num_nodes=nodes,
    )


@contextmanager
def _database_of(ids: pa.LargeStringArray) -> Iterator[duckdb.DuckDBPyConnection]:
    with connect() as database:
        database.execute("CREATE TABLE nodes (id TEXT, place INTEGER)")
        # The edges must stream past the ids, and DuckDB can only guess which of them are more.
        database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        _add_ids(database, ids, first=0)
        yield database


def _add_ids(database: duckdb.DuckDBPyConnection, ids: pa.LargeStringArray, first: int) -> None:
    database.register("added", pa.table({"id": ids, "place": first + np.arange(len(ids))}))
    database.execute("INSERT INTO nodes FROM added")
