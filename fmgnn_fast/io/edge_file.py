"""A table of edges or pairs, as numbers of the nodes in the database's table `nodes`."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from fmgnn_fast.io import doubts, headers
from fmgnn_fast.io.columns import Columns, first_row
from fmgnn_fast.io.layout import Layout, names_among
from fmgnn_fast.io.tables import Dialect, Row, Table, literal


class EdgeFile:
    """`ids_from` names where the ids are listed, if every one must be there."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        path: Path,
        layout: Layout,
        dialect: Dialect,
        ids_from: str | None,
    ) -> None:
        self._table = table = Table(database, path, dialect)
        self._database, self._ids_from = database, ids_from
        doubts.check_delimiter(table)
        if all(row.filled in ([], [0]) for row in table.head):
            raise ValueError(
                f"{path} has one column, as in {table.head[-1].cells[0]!r}, and edges need two. "
                "If spaces part them, pass --delimiter space"
            )
        names = names_among([layout.source, layout.target, layout.weight], layout.edge_header)
        header = None
        if table.is_text:
            header = headers.find_edge_header(
                table, names, layout.edge_header, self._has_id, ids_from is not None
            )
        self.columns = columns = Columns(table, header, layout.edge_header)
        ends = layout.source, layout.target
        if ends == (None, None) and columns.has("source", "target"):
            ends = "source", "target"
        self._ends = columns.find(ends[0], 0), columns.find(ends[1], 1)
        self._weight = None if layout.weight is None else columns.find(layout.weight)
        if len({*self._ends, self._weight}) < 3:
            raise ValueError(f"in {path}, source, target and weight must be different columns")

    def unlisted(self) -> pa.LargeStringArray:
        """The ids that `nodes` lacks. Sorted by length first, whole numbers are in their order."""
        ends = ", ".join(map(self.columns.text, self._ends))
        query = f"""
            SELECT id FROM (SELECT DISTINCT unnest([{ends}]) AS id FROM {self._table.rows})
            ANTI JOIN nodes USING (id) WHERE id IS NOT NULL ORDER BY length(id), id"""
        parts = [batch["id"].cast(pa.large_string()) for batch in self._table.batches(query, 1)]
        return pa.chunked_array(parts, pa.large_string()).combine_chunks()

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The ends `[2, E]`, in the file's order, and the weights."""
        columns, rows, ends, weights = self.columns, [], [], []
        weight = "1::FLOAT" if self._weight is None else columns.number(self._weight)
        joins = " ".join(
            f"LEFT JOIN nodes {name} ON {name}.id = {columns.text(column)}"
            for name, column in zip("st", self._ends, strict=True)
        )
        for batch in columns.scan(f"s.place AS s, t.place AS t, {weight} AS weight", joins):
            unknown = [
                (first_row(batch, batch[name].is_null()), column)
                for name, column in zip("st", self._ends, strict=True)
                if batch[name].null_count
            ]
            if unknown:
                raise unknown_id(self._database, columns, *min(unknown), self._ids_from)
            rows.append(batch["row"].to_numpy().copy())
            ends.append(np.stack([batch["s"].to_numpy(), batch["t"].to_numpy()]))
            if self._weight is not None:
                weights.append(batch["weight"].to_numpy(zero_copy_only=False).copy())
                bad = ~np.isfinite(weights[-1]) | (weights[-1] < 0)
                if bad.any():
                    row = first_row(batch, bad)
                    raise columns.not_a_number(row, self._weight, "a number of 0 or more")
        # A join keeps no promise of order, but nearly keeps the order, which this sort is fast on.
        order = np.argsort(np.concatenate(rows), kind="stable")
        del rows
        in_order = np.concatenate(ends, 1).take(order, 1)
        return in_order, np.concatenate(weights)[order] if weights else None

    def _has_id(self, row: Row) -> bool:
        cells = ", ".join(literal(cell.strip().replace("\0", "")) for cell in row.cells[:2])
        queries = [f"FROM nodes WHERE trim(id) IN ({cells})"]
        if self._ids_from is None:
            found = f"trim(c0) IN ({cells}) OR trim(c1) IN ({cells})"
            queries.append(f"FROM {self._table.rows} WHERE row > {row.number} AND ({found})")
        return any(self._table.fetch(f"{query} LIMIT 1") for query in queries)


def unknown_id(
    database: duckdb.DuckDBPyConnection,
    columns: Columns,
    row: int,
    column: int,
    ids_from: str | None,
) -> ValueError:
    table, advice = columns.table, ""
    value = table.cell(row, column)
    if not value.strip():
        if row == table.head[0].number:
            advice = ". If that row is a title, begin it with '# '"
        return table.error(row, f"the id in column {columns.name(column)} is empty{advice}")
    if alike := doubts.alike_id(database, value):
        advice = f". It is written {value!a}, and only looks like {alike!a}"
    elif value.startswith("#"):
        advice = ". --comments or --no-comments says what # means"
    return table.error(row, f"the id {value!r} is not in {ids_from}{advice}")
