"""A table's columns below its header: by name or number, as exact text or as checked numbers."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fmgnn_fast.io.headers import fold
from fmgnn_fast.io.tables import Row, Table, is_blank


class Columns:
    def __init__(self, table: Table, header: Row | None, names_in_training: Sequence[str]) -> None:
        self.table = table
        if header is not None:
            table.above, table.names = header.number, [cell.strip() for cell in header.cells]
        rows = [row for row in table.head if row.number > table.above]
        if not rows:
            raise ValueError(f"{table.path} has no rows below its header")
        # A delimiter at the end of each line, or in a comment, makes columns that hold nothing.
        if table.is_text:
            self.count = 1 + max(
                max(row.filled, default=0) for row in ([header] if header else rows)
            )
        else:
            self.count = table.width
        if not table.names and len(names_in_training) == self.count:
            table.names = list(names_in_training)
        self.names = table.names[: self.count]

    def find(self, name: str | None, default: int = 0) -> int:
        """The column with this name, in any letter case, or with this number from 1."""
        if name is None:
            return default
        found = [i for i, own in enumerate(self.names) if own == name]
        found = found or [i for i, own in enumerate(self.names) if fold(own) == fold(name)]
        if len(found) > 1:
            raise ValueError(f"{self.table.path} has {len(found)} columns named {name!r}")
        if found:
            return found[0]
        if name.isdecimal() and 1 <= int(name) <= self.count:
            return int(name) - 1
        listed = ", ".join(map(repr, self.names[:12])) + (", ..." if self.count > 12 else "")
        present = f"its columns are {listed}" if self.names else "it has no header"
        raise ValueError(
            f"{self.table.path} has no column {name!r}: {present}. "
            f"A column can also be given by its number, from 1 to {self.count}"
        )

    def has(self, *names: str) -> bool:
        return set(names) <= set(map(fold, self.names))

    def name(self, column: int) -> str:
        """What `find` takes for it."""
        return (self.names[column] if self.names else "") or str(column + 1)

    def text(self, column: int) -> str:
        """SQL for the cell as it was given, or NULL for a blank one."""
        cell = f"c{column}::TEXT"
        return f"CASE WHEN {cell} >= '!' AND {cell} < '~' OR NOT {is_blank(cell)} THEN {cell} END"

    def number(self, column: int) -> str:
        """SQL for the cell as a float, or NULL."""
        cell = f"c{column}"
        if self.table.is_text and self.table.dialect.decimal_comma:
            cell = f"translate({cell}, ',.', '.?')"  # 1.234 is then no number, and not a wrong one
        return f"try_cast({cell} AS FLOAT)"

    def scan(self, fields: str, joins: str = "", cells: int = 2) -> Iterator[pa.RecordBatch]:
        """Batches of `row` and these fields. A row with more cells than the header is an error."""
        table = self.table
        beyond = [self.text(i) for i in range(self.count, table.width)] if self.names else []
        extra = f"coalesce({', '.join([*beyond, 'NULL::TEXT'])})"
        query = f"SELECT row, {extra} AS extra, {fields} FROM {table.rows} {joins}"
        for batch in table.batches(query, cells):
            if batch["extra"].null_count < len(batch):
                raise table.error(
                    first_row(batch, batch["extra"].is_valid()),
                    "it has more cells than the header. Quote a cell that holds the delimiter",
                )
            yield batch

    def not_a_number(self, row: int, column: int, wanted: str, advice: str = "") -> ValueError:
        value = self.table.cell(row, column)
        if "," in value and "." not in value and not self.table.dialect.decimal_comma:
            advice = ". If that is a decimal comma, pass --decimal-comma"
        found = repr(value) if value.strip() else "empty"
        cause = f"column {self.name(column)} is {found}, which is not {wanted}{advice}"
        return self.table.error(row, cause)


def first_row(batch: pa.RecordBatch, chosen: pa.Array | np.ndarray) -> int:
    return int(batch["row"].filter(chosen).to_numpy().min())
