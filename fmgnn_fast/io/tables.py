"""A CSV, TSV or Parquet file as numbered rows of cells, which DuckDB reads and SQL can scan."""

from __future__ import annotations

import glob
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

# A row that begins so is a comment. `#tag,b` could also be an edge; see `doubts`.
COMMENT = r"^\s*[#%]+\s"
_HEAD_ROWS = 50
_BATCH_CELLS = 2**21

# DuckDB finds the delimiter, line ends and compression. It is kept from guessing at headers,
# comments, quotes and types, where a wrong guess drops rows or changes ids with no word said.
_CSV = "all_varchar = true, header = false, comment = '', null_padding = true"
_QUOTED = "quote = '\"', escape = '\"'"


@dataclass(frozen=True)
class Dialect:
    """What a user can say about text files. None leaves it open."""

    delimiter: str | None = None
    header: bool | None = None  # of the edges
    comments: bool | None = None
    decimal_comma: bool = False
    encoding: str = "utf-8"


class Row(NamedTuple):
    number: int  # from 1; empty lines have none, see `Table.shown_row`
    cells: tuple[str, ...]  # empty for a missing one

    @property
    def filled(self) -> list[int]:
        return [i for i, cell in enumerate(self.cells) if cell.strip()]


@contextmanager
def connect() -> Iterator[duckdb.DuckDBPyConnection]:
    """A database that fetches and loads no extension, and spills to the temporary folder."""
    config: dict[str, Any] = {f"auto{verb}_known_extensions": False for verb in ("install", "load")}
    with (
        tempfile.TemporaryDirectory() as spill,
        duckdb.connect(config=config | {"temp_directory": spill}) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        yield database


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


class Table:
    """`rows` is SQL for the columns `row`, `c0`, `c1`, ..., without blank rows and comments."""

    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path, dialect: Dialect) -> None:
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        self._database, self.path, self.dialect = database, path, dialect
        self.is_text = not is_parquet(path)
        self.above = 0  # the rows up to this number are not data
        self._file = f"{literal(glob.escape(str(path.absolute())))}, hive_partitioning = false"
        self._cells = _QUOTED
        if dialect.delimiter:
            self._cells += f", delim = {literal(dialect.delimiter)}"
        source = self._csv(self._cells) if self.is_text else f"read_parquet({self._file})"
        names = [name for name, *_ in self.fetch(f"DESCRIBE FROM {source}")]
        self.width = len(names)
        self.names: list[str] = [] if self.is_text else names  # in the header
        cells = ", ".join(f"c{i}" for i in range(self.width))
        self._all = f"(SELECT row_number() OVER () AS row, * FROM {source} AS file({cells}))"
        query = f"SELECT row, coalesce(COLUMNS('^c')::TEXT, '') FROM {self.rows} LIMIT {_HEAD_ROWS}"
        self.head = [Row(number, tuple(cells)) for number, *cells in self.fetch(query)]
        if not self.head:
            raise ValueError(f"{path} is empty")
        if self.is_text:
            self._check_last_quote()

    @property
    def rows(self) -> str:
        if not self.is_text:
            return self._all
        rest = f"concat('', {', '.join(f'c{i}' for i in range(1, self.width)) or 'NULL'})"
        comment = {
            True: r"regexp_matches(c0, '^\s*[#%]')",
            None: f"regexp_matches(c0, '{COMMENT}') "
            f"OR (c0 ^@ '#' AND {self.width} > 1 AND {is_blank(rest)})",
            False: "false",
        }[self.dialect.comments]
        ignored = f"{is_blank(f'concat(c0, {rest})')} OR coalesce({comment}, false)"
        # Blanks, # and % all sort before &, so one comparison passes nearly every row.
        kept = f"CASE WHEN c0 >= '&' THEN true ELSE NOT ({ignored}) END"
        return f"(FROM {self._all} WHERE row > {self.above} AND {kept})"

    def batches(self, query: str, cells: int) -> Iterator[pa.RecordBatch]:
        """On a connection of its own, so that a cell can be looked up meanwhile."""
        with self._errors(), self._database.cursor() as cursor:
            relation: Any = cursor.sql(query)
            with relation.to_arrow_reader(max(1, _BATCH_CELLS // cells)) as reader:
                yield from reader

    def fetch(self, query: str) -> list[tuple[Any, ...]]:
        with self._errors():
            return self._database.execute(query).fetchall()

    def cell(self, row: int, column: int) -> str:
        query = f"SELECT c{column}::TEXT FROM {self._all} WHERE row = {row} LIMIT 1"
        return self.fetch(query)[0][0] or ""

    def shown_row(self, row: int) -> int:
        """The row's number in an editor or a spreadsheet, where empty lines count too."""
        if not self.is_text or self.width == 1:  # DuckDB keeps the empty lines of one column
            return row
        lines = self._csv("quote = '', delim = '\x1f', names = ['line']")
        numbered = f"(SELECT row_number() OVER () AS number, line FROM {lines})"
        query = f"SELECT number FROM {numbered} WHERE line IS NOT NULL LIMIT 1 OFFSET {row - 1}"
        return self.fetch(query)[0][0]

    def error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.shown_row(row)}: {cause}")

    def _csv(self, cells: str, parallel: bool = False) -> str:
        options = f"{_CSV}, {cells}, encoding = {literal(self.dialect.encoding)}"
        return f"read_csv({self._file}, {options}, parallel = {parallel})"

    def _check_last_quote(self) -> None:
        """DuckDB's serial reader drops all that follows a quote that is never closed.

        The parallel one notices, but cannot take its place, since it rejects line breaks in cells.
        """
        try:
            self.fetch(f"SELECT count(*) FROM {self._csv(self._cells, parallel=True)}")
        except ValueError as error:
            if "unterminated quote" in str(error.__cause__):
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        # While Arrow pulls the batches, DuckDB's errors reach Python as Arrow's own.
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise ValueError(f"cannot read {self.path}: {_cause(error)}") from error


def is_blank(text: str) -> str:
    return f"coalesce(trim({text}, ' ' || chr(9) || chr(160)), '') = ''"


def _cause(error: Exception) -> str:
    """DuckDB's message, without its advice on options that are not the user's to set."""
    message = str(error)
    if "encoded" in message:
        return "its text is in another encoding. Save it as UTF-8, or pass --encoding"
    if unclosed := re.search(r"Line: (\d+).*unterminated quote", message, re.DOTALL):
        return f"in row {unclosed[1]}, a cell begins with a quote and does not end with one"
    if "Error when sniffing" in message or "invalid state" in message:
        return (
            "it is not one table of text. Look for a quote that is never closed, for mixed line "
            "ends, or for another --encoding"
        )
    return " ".join(message.split("Possible")[0].split("\nLINE")[0].split())
