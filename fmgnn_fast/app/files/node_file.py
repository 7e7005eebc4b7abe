"""The table of nodes: their ids, labels and features."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from fmgnn_fast.app.files.feature_columns import FeatureColumns
from fmgnn_fast.app.files.headers import find_header, index_columns
from fmgnn_fast.app.files.label import Label
from fmgnn_fast.app.files.labels import read_label
from fmgnn_fast.app.files.layout import Dialect, Layout, names_among
from fmgnn_fast.app.files.names import excerpt, stem
from fmgnn_fast.app.files.split_column import read_split
from fmgnn_fast.app.files.tables import Database, Row, Table, first_row
from fmgnn_fast.app.processes.division import ALONE, Division

_MOST_KEYS = 20


class Nodes(NamedTuple):
    ids: pa.LargeStringArray
    x: Tensor | None = None
    x_origin: Tensor | None = None
    labels: Sequence[Label] = ()
    masks: dict[str, np.ndarray] | None = None


class NodeFile:
    """Finds the header and the columns of a table of nodes, and reads it.

    A row that begins with one of the `known` ids is no header. `linked` returns some ids of the
    edges, by which the column of the ids is recognised.
    """

    def __init__(
        self,
        database: Database,
        path: Path,
        layout: Layout,
        dialect: Dialect,
        known: pa.Array | None = None,
        linked: Callable[[], set[str]] = set,
    ) -> None:
        trained, remembered = layout.node_header, layout.remembered.get("id")
        needs_columns = bool(layout.label or layout.features or trained[1:])
        self.table = table = Table(database, path, dialect, needs_columns)

        def is_node(row: Row) -> bool:
            return known is not None and pc.index(known, row.cells[0]).as_py() >= 0

        given = [layout.id, *layout.labels, layout.node_split, *(layout.features or ())]
        names = names_among(given, trained)
        plain_list = ["id"] if table.file and table.file.width == 1 else []
        expected = [names, trained, names_among([remembered], ()), plain_list]
        table.use_header(find_header(table, 1, expected, is_node), trained)
        self._layout, self._labels = layout, [*map(table.column, layout.labels)]
        if len({*self._labels}) < len(self._labels):
            raise ValueError(f"--label names a column of {path} twice")
        self._split, found = table.find(layout.node_split), table.find(layout.id, remembered)
        # A name in training's header is never a number.
        columns = [table.column(name, name not in trained) for name in layout.features or ()]
        free = (i for i in range(table.count) if i not in (*self._labels, self._split))
        keys = [*islice((i for i in free if not i or may_be_ids(table, i)), _MOST_KEYS)]
        self.id = (
            self._default_id([i for i in keys if i not in columns], linked)
            if found is None
            else found
        )
        if layout.features is None:
            other_ids = [i for i in keys if is_id_name(table, i) and may_be_ids(table, i)]
            others = {self.id, *self._labels, self._split, *index_columns(table), *other_ids}
            others -= {*map(table.column, layout.kinds)} - {self.id, *self._labels, self._split}
            columns = [i for i in range(table.count) if i not in others]
        for label in {*self._labels} & {self.id, *columns}:
            raise ValueError(
                f"in {path}, column {table.name(label)} cannot be the label and also the id or a "
                "feature: see --id and --features"
            )
        kinds = {k: kind for k, kind in layout.kinds.items() if table.column(k) not in self._labels}
        for name in (name for name, kind in kinds.items() if kind == "tags"):
            raise ValueError(f"--tags names labels, and {excerpt(name)} is no --label")
        self.features = FeatureColumns(table, columns, replace(layout, kinds=kinds))
        columns = self.features.columns
        table.report(id=[self.id], label=self._labels, split=[self._split], features=columns)

    def read(self, division: Division = ALONE) -> Nodes:
        """Returns all the ids and labels, and this process's share of the features."""
        table, cells = self.table, pa.Table.from_batches(self._ids())
        nodes = Nodes(cells["id"].cast(pa.large_string()).combine_chunks())
        table.database.register("listed", pa.table({"id": nodes.ids}))
        if table.fetch("SELECT id FROM listed GROUP BY id HAVING count(*) > 1 LIMIT 1"):
            query = f"SELECT {table.id(self.id)}, min(row), max(row) FROM {table.rows} GROUP BY 1"
            name, first, last = table.fetch(f"{query} HAVING count(*) > 1 ORDER BY 2 LIMIT 1")[0]
            raise table.error(last, f"the id {excerpt(name)} is also in row {table.line_of(first)}")
        x, origin = self.features.read(division)
        masks = None if self._split is None else read_split(table, self._split)
        labels = [read_label(table, column, self._layout) for column in self._labels]
        return nodes._replace(x=x, x_origin=origin, labels=labels, masks=masks)

    def _default_id(self, keys: list[int], linked: Callable[[], set[str]]) -> int:
        """Of the columns that could be ids, the one that holds those of the edges."""
        table, holders = self.table, []
        if len(keys) > 1 and (wanted := linked()):
            table.database.register("linked", pa.table({"id": [*wanted]}))
            counts = (
                f"count(DISTINCT {table.id(i)}) FILTER ({table.id(i)} IN (FROM linked))"
                for i in keys
            )
            (found,) = table.fetch(f"SELECT {', '.join(counts)} FROM {table.rows}")
            enough = len(wanted) if len(wanted) in found else max(1, max(found) / 2)
            holders = [i for i, count in zip(keys, found, strict=True) if count >= enough]
        first, *others = holders or keys or [0]
        named = [i for i in (*table.named("id"), *others) if i in others and is_id_name(table, i)]
        is_plain = first == 0 and first not in index_columns(table)
        rivals = [i for i in others if i in (1, *named) or not is_plain]
        rivals = [i for i in rivals if any(row.cells[i] != row.cells[first] for row in table.head)]
        if is_id_name(table, first) or (named and not is_plain):
            return first if is_id_name(table, first) else named[0]
        if holders and rivals:
            raise ValueError(
                f"in {table.path}, the edges' ids are both in {table.listed([first])} and in "
                f"{table.listed(rivals[:1])}: say which is the id, with --id {first + 1} or --id "
                f"{rivals[0] + 1}"
            )
        return first

    def _ids(self) -> Iterator[pa.RecordBatch]:
        table = self.table
        for batch in table.scan(f"{table.id(self.id)} AS id"):
            if batch["id"].null_count:
                row = first_row(batch, batch["id"].is_null())
                raise table.error(row, f"the id in column {table.name(self.id)} is empty")
            yield batch.select(["id"])


def is_id_name(table: Table, column: int) -> bool:
    """Whether its name is like `id`, `node`, `paper_id` or `PaperId`, and unlike `paid`."""
    name = table.names[column] if table.names else ""
    return bool(name and (not stem(name) or re.search(r"[ _.-](?i:id)$|[a-z]I[dD]$", name)))


def may_be_ids(table: Table, column: int) -> bool:
    """Whether its first cells are distinct, and neither empty nor fractions."""
    cells = [row.cells[column] for row in table.head]
    is_unfit = (re.fullmatch(r"|-?\d*\.\d*[1-9].*", cell) for cell in cells)
    return len({*cells}) == len(cells) and not any(is_unfit)
