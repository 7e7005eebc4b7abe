"""The table of the nodes of many graphs, in which each graph may use the same ids."""

from dataclasses import replace
from pathlib import Path

from fmgnn_fast.app.files import graph_column
from fmgnn_fast.app.files.feature_columns import FeatureColumns
from fmgnn_fast.app.files.graph_column import Coded
from fmgnn_fast.app.files.headers import find_header, index_columns
from fmgnn_fast.app.files.layout import Dialect, Layout, names_among
from fmgnn_fast.app.files.names import stem
from fmgnn_fast.app.files.node_file import is_id_name, may_be_ids
from fmgnn_fast.app.files.tables import Database, Table

_ID_NAMES = ("", "idx", "index", "name", "number", "nodeidx", "nodeindex", "nodename", "local")


class GraphNodes:
    """Reads each row's id, graph and features. `layout` has what the file settled.

    `graphs` is None if the table has no such column. `features.x` is None if it has no features.
    """

    def __init__(self, database: Database, path: Path, layout: Layout, dialect: Dialect) -> None:
        self.table = table = Table(database, path, dialect, needs_columns=True)
        trained, remembered = layout.node_header, layout.remembered.get("id")
        names = names_among([layout.id, *(layout.features or ())], trained)
        expected = [names, trained, *graph_column.headers(table, layout)]
        table.use_header(find_header(table, 1, expected, lambda _: False), trained)
        graph = graph_column.find(table, layout)
        columns = [table.column(name, name not in trained) for name in layout.features or ()]
        free = [i for i in range(table.count) if i not in (graph, *columns)]
        if (id := table.find(layout.id, remembered)) is None and free:
            id = min(free, key=self._unlikeness_to_an_id)
        if id is None or id == graph:
            raise ValueError(f"{path} needs a column of the nodes' ids, beside that of their graph")
        if layout.features is None:
            columns = self._usual_features([i for i in free if i != id], graph, layout)
        reader = FeatureColumns(table, columns, layout)
        table.report(graph=[graph], id=[id], features=reader.columns)
        self.ids = Coded.read(table, id)
        self.graphs = None if graph is None else Coded.read(table, graph)
        self.features = reader.read()
        self.where = f"column {table.name(id)} of {path}"
        self.layout = replace(
            layout,
            id=table.name(id),
            features=[*map(table.name, reader.columns)],
            encodings=[encoding for _, encoding in reader.encodings],
            node_header=table.names,
        )

    def _unlikeness_to_an_id(self, column: int) -> tuple[bool, ...]:
        """Ranks `node` before `atom_id`, that before other names, and those before row numbers."""
        table = self.table
        is_usual = bool(table.names) and stem(table.names[column]) in _ID_NAMES
        return column in index_columns(table), not is_usual, not is_id_name(table, column)

    def _usual_features(self, others: list[int], graph: int | None, layout: Layout) -> list[int]:
        """Leaves out row numbers, further ids and copies of a label, unless the user names them."""
        table = self.table
        unfit = {i for i in others if is_id_name(table, i) and may_be_ids(table, i)}
        for column in (i for name in layout.labels for i in table.named(name) if graph is not None):
            # Nodes may have a `label` of their own, which then differs within a graph.
            varies = f"GROUP BY c{graph} HAVING min(c{column}) != max(c{column})"
            if not table.fetch(f"SELECT 1 FROM {table.rows} {varies} LIMIT 1"):
                unfit.add(column)
        unfit = unfit.union(index_columns(table)).difference(map(table.column, layout.kinds))
        return [i for i in others if i not in unfit]
