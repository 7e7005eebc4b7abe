"""Many graphs from their tables of edges, nodes and graphs, as one graph of many parts.

A node is known by its graph and its id together, so ids may be global or start anew in each graph.
Graphs and nodes are numbered in the order of their ids, and the order of the rows has no bearing.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files import ambiguities, graph_column, ids, names
from fmgnn_fast.app.files.edge_file import open_edges
from fmgnn_fast.app.files.edge_list import with_ends
from fmgnn_fast.app.files.feature_columns import Features
from fmgnn_fast.app.files.graph_column import Coded
from fmgnn_fast.app.files.graph_nodes import GraphNodes
from fmgnn_fast.app.files.id_arrays import NO_IDS
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.files.names import excerpt
from fmgnn_fast.app.files.node_file import NodeFile, Nodes
from fmgnn_fast.app.files.tables import Database, Table, connect, log


class GraphFiles(NamedTuple):
    ids: pa.LargeStringArray  # of the graphs
    sizes: np.ndarray  # [G]: their numbers of nodes. The nodes of a graph follow one another.
    ends: np.ndarray  # [2, E]
    weights: np.ndarray | None
    features: Features  # a row for each row of the table of nodes
    feature_rows: np.ndarray  # [N]: the one of those that each node has
    listed: Nodes  # the table of graphs, in its own order
    rows: np.ndarray  # [G]: each graph's row in it, or a number past its end
    layout: Layout  # with what the files settled


class _Edges(NamedTuple):
    table: Table
    ids: pa.LargeStringArray  # of the nodes, beginning with those in their table
    ends: np.ndarray  # [2, E]: places in `ids`
    weights: np.ndarray | None
    graphs: Coded | None


def read_graph_files(
    edges: Path, nodes: Path | None, graphs: Path | None, layout: Layout, dialect: Dialect
) -> GraphFiles:
    """Reads all the graphs that any of the tables names."""
    of_graphs, layout = _divided(layout, nodes)
    listed = _read_graphs(graphs, of_graphs, dialect.of("graphs")) if graphs else Nodes(NO_IDS)
    with connect() as node_database, connect() as database:
        table = GraphNodes(node_database, nodes, layout, dialect.of("nodes")) if nodes else None
        found, layout = _read_edges(
            database, edges, table, table.layout if table else layout, dialect
        )
        all_ids = _graph_ids(found, table, listed, graphs)
        graph_ids = all_ids.take(rows := _in_order(all_ids))
        numbering = _Numbering(graph_ids, found, table)
        sizes, ends, feature_rows = numbering.sizes, numbering.ends, numbering.feature_rows
    features = table.features if table else Features()
    return GraphFiles(
        graph_ids, sizes, ends, found.weights, features, feature_rows, listed, rows, layout
    )


def _divided(layout: Layout, nodes: Path | None) -> tuple[Layout, Layout]:
    """Returns what the layout says of the table of graphs, and what it says of the other two."""
    labels = {*map(names.column, layout.labels)}
    own = {name: kind for name, kind in layout.kinds.items() if names.column(name) in labels}
    others = {name: kind for name, kind in layout.kinds.items() if name not in own}
    for name, kind in others.items():
        if kind == "tags" or not nodes:
            raise ValueError(
                f"{excerpt(name)} is no --label{'' if nodes else ', and no --nodes has it'}"
            )
    of_graphs = replace(layout, kinds=own, id=None, features=(), encodings=(), node_header=())
    return of_graphs, replace(layout, kinds=others, node_split=None, bipartite=False)


def _read_graphs(path: Path, layout: Layout, dialect: Dialect) -> Nodes:
    """Reads the ids, labels and split of the graphs, as those of nodes are read."""
    with connect() as database:
        table = Table(database, path, dialect, needs_columns=bool(layout.labels))
        heads = [name for (name,) in graph_column.headers(table, layout)]
        cells = {names.column(cell) for row in table.head for cell in (*row.cells, *table.names)}
        usual = next((name for name in heads if names.column(name) in cells), "graph")
        number = layout.graph if layout.graph and layout.graph.isdecimal() else None
        layout = replace(layout, id=number, remembered={"id": usual})
        return NodeFile(database, path, layout, dialect).read()


def _read_edges(
    database: Database, path: Path, nodes: GraphNodes | None, layout: Layout, dialect: Dialect
) -> tuple[_Edges, Layout]:
    listed = nodes.ids.ids if nodes else NO_IDS
    ids.add(database, listed, np.arange(len(listed)))
    has_features = nodes is not None and nodes.features.x is not None
    try:
        file = open_edges(
            database, path, layout, dialect.of("edges"), has_features, has_graphs=True
        )
    except ValueError:
        table = Table(database, path, dialect.of("edges"), needs_columns=True)
        if (
            len(table.head) > 1
            or table.names
            or not graph_column.headers(table, replace(layout, graph=None))
        ):
            raise
        # There is a header alone: no graph has an edge.
        none = np.empty((2, 0), np.int64)
        return _Edges(table, listed, none, None, Coded(NO_IDS, none[0])), layout
    table, columns = file.table, file.ends
    if file.graph is None and not (nodes and nodes.graphs):
        present = f"its columns are {table.listed(range(table.count))}"
        raise ValueError(
            f"{path} has no column {layout.graph or 'graph'!r}, which says which graph an edge is "
            f"in: {present if table.names else 'it has no header'}. Name it with --graph-column"
        )
    table.report(graph=[file.graph], source=columns[:1], target=columns[1:], weight=[file.weight])
    is_closed = has_features or file.graph is None
    unlisted = NO_IDS if is_closed else ids.unlisted(table, columns)
    all_ids = pa.concat_arrays([listed, unlisted])
    ids.add(database, unlisted, np.arange(len(listed), len(all_ids)))
    ends, weights = ids.look_up(table, columns, nodes.where if nodes else "", file.weight)
    ambiguities.check_ids(table, all_ids, len(listed), ends, nodes.table.path if nodes else None, 0)
    graphs = None if file.graph is None else Coded.read(table, file.graph)
    return _Edges(table, all_ids, ends, weights, graphs), with_ends(layout, table, columns)


def _graph_ids(
    edges: _Edges, nodes: GraphNodes | None, graphs: Nodes, path: Path | None
) -> pa.LargeStringArray:
    """Returns the ids in `path` and then the others, after refusing any that look like mistakes.

    A table with labels should list every graph. One without may list only those with no edge.
    """
    listed = graphs.ids
    columns = [c for c in (edges.graphs, nodes.graphs if nodes else None) if c is not None]
    with_nodes = pa.concat_arrays([column.ids for column in columns]).unique()
    unlisted = with_nodes.filter(pc.invert(pc.is_in(with_nodes, listed)))
    table, all_ids = edges.table, pa.concat_arrays([listed, unlisted])
    if not len(with_nodes) and (graphs.labels or not len(listed)):
        raise ValueError(f"{table.path} has no rows below its header")
    if graphs.labels and len(unlisted) == len(with_nodes):
        raise ValueError(
            f"none of the graphs in {path}, such as {excerpt(listed[0].as_py())}, is in "
            f"{table.path}, which has {excerpt(unlisted[0].as_py())}: see --graph-column"
        )
    table.database.execute("DELETE FROM nodes")
    ids.add(table.database, all_ids, np.arange(len(all_ids)))
    used = np.concatenate([column.places_in(all_ids) for column in columns])
    ambiguities.check_ids(table, all_ids, len(listed), np.stack([used, used]), path, 0)
    if graphs.labels and len(unlisted):
        example = excerpt(unlisted[0].as_py())
        log.warning(f"Warning: graphs that {path} lacks: {len(unlisted):,}, such as {example}")
    return all_ids


def _in_order(texts: pa.Array) -> np.ndarray:
    """Returns the order of the ids by length and then by text, in which numbers ascend."""
    keys = pa.table({"length": pc.utf8_length(texts), "text": texts})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()


class _Numbering:
    """Numbers the nodes. A node's *key* is `graph · ids + id`, by the places of both in order."""

    def __init__(
        self, graph_ids: pa.LargeStringArray, edges: _Edges, nodes: GraphNodes | None
    ) -> None:
        self._graph_ids, self._edges, self._count = graph_ids, edges, len(edges.ids) or 1
        order = _in_order(edges.ids)
        self._ids, self._places = edges.ids.take(order), np.argsort(order)
        of_rows = self._keys_of_rows(nodes) if nodes else np.empty(0, np.int64)
        if edges.graphs is None:
            assert nodes is not None
            of_ends = self._keys_by_id(nodes, of_rows)
        else:
            of_ends = edges.graphs.places_in(graph_ids) * self._count + self._places[edges.ends]
        is_by_graph = nodes is not None and nodes.graphs is not None
        keys = np.union1d(of_rows, of_ends) if is_by_graph else np.unique(of_ends)
        if nodes and is_by_graph and len(keys) > len(of_rows):
            unknown = self._unknown_end(~np.isin(of_ends, of_rows), of_ends, nodes)
            if nodes.features.x is not None:
                raise unknown
            log.warning(
                f"Warning: nodes only in the edges: {len(keys) - len(of_rows):,}. In {unknown}"
            )
        keys = self._with_lone_nodes(keys, nodes)
        self.ends = np.searchsorted(keys, of_ends)
        self.sizes = np.bincount(keys // self._count, minlength=len(graph_ids))
        self.feature_rows = np.empty(0, np.int64)
        if nodes and nodes.features.x is not None:
            wanted, by_key = keys if is_by_graph else keys % self._count, np.argsort(of_rows)
            self.feature_rows = by_key[np.searchsorted(of_rows, wanted, sorter=by_key)]

    def _keys_of_rows(self, nodes: GraphNodes) -> np.ndarray:
        """Returns each row's key. Without a column of graphs, that is the place of its id."""
        keys = self._places[nodes.ids.codes]
        if nodes.graphs is not None:
            keys = keys + nodes.graphs.places_in(self._graph_ids) * self._count
        if repeat := _first_repeat(keys):
            first, second = (_row(nodes.table, place) for place in repeat)
            graph, id = self._names(keys[repeat[0]])
            cause = f"the id {id}{f' of graph {graph}' if nodes.graphs else ''}"
            advice = "see --id" if nodes.graphs else "if each graph has its own, add a column graph"
            raise nodes.table.error(
                second, f"{cause} is also in row {nodes.table.line_of(first)}: {advice}"
            )
        return keys

    def _keys_by_id(self, nodes: GraphNodes, of_rows: np.ndarray) -> np.ndarray:
        """Returns the keys of the edges' ends, if only the table of nodes names the graphs."""
        table, by_id = self._edges.table, np.empty(self._count, np.int64)
        if repeat := _first_repeat(nodes.ids.codes):
            raise ValueError(
                f"{table.path} needs a column graph, since {nodes.table.path} has the id "
                f"{self._names(of_rows[repeat[0]])[1]} in several graphs: see --graph-column"
            )
        by_id[nodes.ids.codes] = of_rows
        keys = by_id[self._edges.ends]
        for place in np.flatnonzero(np.diff(keys // self._count, axis=0))[:1]:
            graphs = " and ".join(self._names(key)[0] for key in keys[:, place])
            raise table.error(_row(table, place), f"the edge joins the graphs {graphs}")
        return keys

    def _with_lone_nodes(self, keys: np.ndarray, nodes: GraphNodes | None) -> np.ndarray:
        """Gives one node to each graph that only the table of graphs names."""
        empty = np.setdiff1d(np.arange(len(self._graph_ids)), keys // self._count)
        if not len(empty):
            return keys
        example = excerpt(self._graph_ids[empty[0]].as_py())
        if nodes and nodes.features.x is not None:
            raise ValueError(
                f"graphs with no node in {nodes.table.path}: {len(empty):,}, such as {example}. "
                "List their nodes there, with a column graph, or delete their rows in --graphs"
            )
        log.warning(
            f"Warning: graphs with no edge, read as one node: {len(empty):,}, such as {example}"
        )
        return np.union1d(keys, empty * self._count)

    def _unknown_end(
        self, is_unknown: np.ndarray, keys: np.ndarray, nodes: GraphNodes
    ) -> ValueError:
        place, end = np.argwhere(is_unknown.T)[0]
        (graph, id), table = self._names(keys[end, place]), self._edges.table
        return table.error(_row(table, place), f"graph {graph} has no id {id} in {nodes.where}")

    def _names(self, key: int) -> tuple[str, str]:
        graph, id = divmod(int(key), self._count)
        return excerpt(self._graph_ids[graph].as_py()), excerpt(self._ids[id].as_py())


def _first_repeat(keys: np.ndarray) -> tuple[int, int] | None:
    """Returns two places that hold the same key, if there are any."""
    order = np.argsort(keys, kind="stable")
    same = np.flatnonzero(np.diff(keys[order]) == 0)
    return (order[same[0]], order[same[0] + 1]) if len(same) else None


def _row(table: Table, place: int) -> int:
    """Returns the number of the row that holds the data at this place."""
    return int(
        table.fetch(f"SELECT row FROM {table.rows} ORDER BY row LIMIT 1 OFFSET {place}")[0][0]
    )
