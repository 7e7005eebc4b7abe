"""The table of nodes: their ids, labels and features."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from fmgnn_fast.data.dataset import NO_LABEL
from fmgnn_fast.io.feature_columns import FeatureColumns
from fmgnn_fast.io.headers import find_header, index_columns
from fmgnn_fast.io.layout import Dialect, Layout, fold, names_among
from fmgnn_fast.io.split_column import read_split
from fmgnn_fast.io.tables import Database, Row, Table, first_row, log

_ID_NAME = re.compile(r"(.*[ _.-])?id|node(id)?|vertex")


class Nodes(NamedTuple):
    ids: pa.LargeStringArray
    x: Tensor | None = None
    x_origin: Tensor | None = None
    y: np.ndarray | None = None
    labels: list[str] | None = None
    masks: dict[str, np.ndarray] | None = None


class NodeFile:
    """A row that begins with one of the `known` ids is no header."""

    def __init__(
        self,
        database: Database,
        path: Path,
        layout: Layout,
        dialect: Dialect,
        known: pa.Array | None = None,
    ) -> None:
        trained, remembered = layout.node_header, layout.remembered.get("id")
        needs_columns = bool(layout.label or layout.features or trained[1:])
        self.table = table = Table(database, path, dialect, needs_columns)

        def is_node(row: Row) -> bool:
            return known is not None and pc.index(known, row.cells[0]).as_py() >= 0

        given = [layout.id, layout.label, layout.node_split, *(layout.features or ())]
        names = names_among(given, trained)
        plain_list = ["id"] if table.file and table.file.width == 1 else []
        expected = [names, trained, names_among([remembered], ()), plain_list]
        table.use_header(find_header(table, 1, expected, is_node), trained)
        self._label, found = table.find(layout.label), table.find(layout.id, remembered)
        self.id = self._default_id() if found is None else found
        self._split = table.find(layout.node_split)
        others = {self.id, self._label, self._split, *index_columns(table)}
        columns = [i for i in range(table.count) if i not in others]
        if layout.features is not None:  # a name in training's header is never a number
            columns = [table.column(name, name not in trained) for name in layout.features]
        if self._label in (self.id, *columns):
            raise ValueError(
                f"in {path}, column {layout.label} cannot be the label and also the id or a "
                "feature: see --id and --features"
            )
        self.features = FeatureColumns(table, columns, layout.encodings)
        columns = self.features.columns
        table.report(id=[self.id], label=[self._label], split=[self._split], features=columns)
        if found is layout.features is None and (other := self._other_id()) is not None:
            log.warning(
                f"Warning: in {path}, column {table.name(other)} is taken for a feature, but may "
                "hold ids: see --id and --features"
            )

    def read(self) -> Nodes:
        table, cells = self.table, pa.Table.from_batches(self._ids_and_labels())
        nodes = Nodes(cells["id"].cast(pa.large_string()).combine_chunks())
        table.database.register("listed", pa.table({"id": nodes.ids}))
        if table.fetch("SELECT id FROM listed GROUP BY id HAVING count(*) > 1 LIMIT 1"):
            query = f"SELECT {table.id(self.id)}, min(row), max(row) FROM {table.rows} GROUP BY 1"
            name, first, last = table.fetch(f"{query} HAVING count(*) > 1 ORDER BY 2 LIMIT 1")[0]
            raise table.error(last, f"the id {name!r} is also in row {table.line_of(first)}")
        x, origin = self.features.read()
        masks = None if self._split is None else read_split(table, self._split)
        nodes = nodes._replace(x=x, x_origin=origin, masks=masks)
        if self._label is not None:
            labels = sorted(cells["label"].unique().drop_null().to_pylist())
            y = pc.index_in(cells["label"], pa.array(labels, pa.string())).fill_null(NO_LABEL)
            nodes = nodes._replace(y=y.to_numpy().astype(np.int64), labels=labels)
        return nodes

    def _named_as_ids(self) -> list[int]:
        return [i for i, name in enumerate(self.table.names) if _ID_NAME.fullmatch(fold(name))]

    def _default_id(self) -> int:
        """The first column, unless that is the label or row numbers and another is named as ids."""
        table, named = self.table, self.table.named("id") or self._named_as_ids()
        if named and 0 in (*index_columns(table), self._label, *named):
            return 0 if 0 in named else named[0]
        pairs = [row.cells[:2] for row in table.head if table.count > 1 and self._label != 1]
        if all(second.isdecimal() for _, second in pairs) and any(a != b for a, b in pairs):
            columns = (f"SELECT c{i}::TEXT FROM {table.rows}" for i in (0, 1))
            if not table.fetch(" EXCEPT ".join(columns) + " LIMIT 1"):
                raise ValueError(
                    f"in {table.path}, the first two columns hold the same ids in two orders, so "
                    "one may be row numbers: say which is the id, with --id 1 or --id 2"
                )
        return 0

    def _other_id(self) -> int | None:
        """A feature that is named as ids are, or that is distinct integers behind row numbers."""
        table, features = self.table, self.features.columns
        named = [i for i in self._named_as_ids() if i in features]
        if named or self.id not in index_columns(table) or not features:
            return named[0] if named else None
        cells = [row.cells[features[0]] for row in table.head]
        is_key = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
        return features[0] if is_key else None

    def _ids_and_labels(self) -> Iterator[pa.RecordBatch]:
        table = self.table
        label = "NULL::TEXT" if self._label is None else table.text(self._label)
        for batch in table.scan(f"{table.id(self.id)} AS id, {label} AS label"):
            if batch["id"].null_count:
                row = first_row(batch, batch["id"].is_null())
                raise table.error(row, f"the id in column {table.name(self.id)} is empty")
            yield batch.select(["id", "label"])
