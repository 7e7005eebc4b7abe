"""The column that says which of several graphs a row belongs to."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files.layout import Layout, names_among
from fmgnn_fast.app.files.names import stem
from fmgnn_fast.app.files.tables import Table, first_row

_USUAL = re.compile("graph(idx|index|indicator|name|number|no)?")


class Coded(NamedTuple):
    """A column of ids that repeat."""

    ids: pa.LargeStringArray  # each once
    codes: np.ndarray  # for each row, a place in `ids`

    @classmethod
    def read(cls, table: Table, column: int) -> "Coded":
        parts = []
        for batch in table.scan(f"{table.id(column)} AS id"):
            if batch["id"].null_count:
                row = first_row(batch, batch["id"].is_null())
                raise table.error(row, f"the id in column {table.name(column)} is empty")
            parts.append(batch["id"].cast(pa.large_string()).dictionary_encode())
        cells = pa.chunked_array(parts).combine_chunks()
        return cls(cells.dictionary, cells.indices.to_numpy())

    def places_in(self, ids: pa.LargeStringArray) -> np.ndarray:
        """Returns the place of each row's id among these, which must hold them all."""
        return pc.index_in(self.ids, ids).to_numpy().astype(np.int64)[self.codes]


def headers(table: Table, layout: Layout) -> list[list[str]]:
    """Returns the names by which a row is known to be the header of a table with this column."""
    usual = [cell for row in table.head for cell in row.cells if _USUAL.fullmatch(stem(cell))]
    return [[name] for name in names_among([layout.graph, *usual[:1]], ())]


def find(table: Table, layout: Layout) -> int | None:
    """Returns the column that the layout names, or else the one named like `graph`, if any."""
    if layout.graph and (layout.graph.isdecimal() or table.named(layout.graph)):
        return table.column(layout.graph)
    usual = [i for i, name in enumerate(table.names) if _USUAL.fullmatch(stem(name))]
    return min(usual, key=lambda i: len(table.names[i]), default=None)
