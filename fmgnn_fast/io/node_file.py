"""The table of nodes: their ids, labels and features."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from fmgnn_fast.data import spill
from fmgnn_fast.data.dataset import NO_LABEL
from fmgnn_fast.io import doubts, headers
from fmgnn_fast.io.columns import Columns, first_row
from fmgnn_fast.io.layout import Layout, names_among
from fmgnn_fast.io.tables import Dialect, Table

_FEATURE_ADVICE = ". Every column but the id and --label is a feature, unless --features names them"


class Nodes(NamedTuple):
    ids: pa.LargeStringArray
    rows: np.ndarray  # where each is in the file
    x: Tensor | None
    y: np.ndarray | None
    labels: list[str] | None


class NodeFile:
    """A row that begins with one of the `known` ids is no header."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        path: Path,
        layout: Layout,
        dialect: Dialect,
        known: pa.Array | None = None,
    ) -> None:
        table = Table(database, path, dialect)
        doubts.check_delimiter(table)
        names = names_among([layout.id, layout.label, *(layout.features or ())], layout.node_header)

        def is_known(text: str) -> bool:
            return known is not None and pc.index(known, text).as_py() >= 0

        header = None
        if table.is_text:
            header = headers.find_node_header(table, names, layout.node_header, is_known)
        self.columns = columns = Columns(table, header, layout.node_header)
        self._label = None if layout.label is None else columns.find(layout.label)
        self.id = columns.find(layout.id)
        others = [self.id, self._label]
        # A first column with no name, before one named id, holds a data frame's row numbers.
        if layout.id is None and columns.has("id") and (self._label == 0 or not columns.names[0]):
            self.id = columns.find("id")
        self.features = [i for i in range(columns.count) if i not in (self.id, *others)]
        if layout.features is not None:
            self.features = [columns.find(name) for name in layout.features]
        if self._label in (self.id, *self.features):
            raise ValueError(
                f"in {path}, column {layout.label} cannot be the label and also the id or a "
                "feature: see --id and --features"
            )

    def read(self) -> Nodes:
        texts: list[pa.RecordBatch] = []
        x = spill.collect(self._features(texts))
        table = pa.Table.from_batches(texts)
        ids = table["id"].cast(pa.large_string()).combine_chunks()
        y, labels = (None, None) if self._label is None else _classes(table["label"])
        return Nodes(ids, table["row"].to_numpy(), x if self.features else None, y, labels)

    def _features(self, texts: list[pa.RecordBatch]) -> Iterator[np.ndarray]:
        """Yields the features a batch at a time, and adds the batch's other columns to `texts`."""
        columns, features = self.columns, self.features
        label = "NULL" if self._label is None else columns.text(self._label)
        numbers = ", ".join(map(columns.number, features)) or "0::FLOAT"
        fields = f"{columns.text(self.id)} AS id, {label} AS label, [{numbers}] AS x"
        for batch in columns.scan(fields, cells=2 + len(features)):
            if batch["id"].null_count:
                row = first_row(batch, batch["id"].is_null())
                raise columns.table.error(row, f"the id in column {columns.name(self.id)} is empty")
            x = batch["x"].flatten().to_numpy(zero_copy_only=False).reshape(len(batch), -1)
            if not np.isfinite(x).all():
                place, column = np.argwhere(~np.isfinite(x))[0]
                row = batch["row"][place].as_py()
                raise columns.not_a_number(row, features[column], "a number", _FEATURE_ADVICE)
            texts.append(batch.select(["row", "id", "label"]))
            yield x


def _classes(cells: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    labels: Sequence[str] = sorted(cells.unique().drop_null().to_pylist())
    places = pc.index_in(cells, pa.array(labels, cells.type)).fill_null(NO_LABEL)
    return places.to_numpy().astype(np.int64), list(labels)
