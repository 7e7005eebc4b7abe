"""A text file or Parquet as numbered rows of cells, which DuckDB reads and SQL can scan."""

from __future__ import annotations

import base64
import glob
import logging
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fmgnn_fast.app.files import names, room
from fmgnn_fast.app.files.layout import Dialect
from fmgnn_fast.app.files.names import excerpt
from fmgnn_fast.app.files.text_file import COMMENT, HEAD_ROWS, MOST_LINE_BYTES, TextFile
from fmgnn_fast.app.processes.division import ALONE, Division

T = TypeVar("T")

log = logging.getLogger("fmgnn_fast")
Database = duckdb.DuckDBPyConnection
_BATCH_CELLS, _SAMPLE_ROWS = 2**21, 100_000
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_GUARDED = "'^''" + names.FORMULA.replace("'", "''") + "'"
PAIR_HEADERS = (["source", "target", "score"], ["source", "target", "distance"])
_BLANKS = " \t\xa0"
_MOST_NODE_COLUMNS, _MOST_OTHER_COLUMNS = 100_000, 2_000
# While Arrow pulls the batches, DuckDB's errors reach Python as Arrow's own.
_FAILURES = (duckdb.Error, OSError, pa.ArrowException)


class Row(NamedTuple):
    number: int  # from 1; empty lines have none
    cells: tuple[str, ...]  # empty for a missing one

    @property
    def filled(self) -> list[int]:
        return [i for i, cell in enumerate(self.cells) if cell.strip(_BLANKS)]


@contextmanager
def connect(is_for_reading: bool = True) -> Iterator[Database]:
    """A database that fetches and loads no extension, and spills to a temporary folder."""
    config: dict[str, Any] = {f"auto{verb}_known_extensions": False for verb in ("install", "load")}
    with (
        tempfile.TemporaryDirectory() as scratch,
        duckdb.connect(config=config | {"temp_directory": scratch}) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        database.execute("SET GLOBAL TimeZone = 'UTC'")  # for the times that name no zone
        database.execute("CREATE TABLE nodes (id TEXT, place INTEGER)")  # see `ids`
        # The edges must stream past the ids, and DuckDB can only guess which of them are more.
        database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        if is_for_reading:
            room.share_the_machine(database)
        try:
            yield database
        except (ValueError, RuntimeError, duckdb.Error) as error:
            if re.search("query interrupted|INTERRUPT Error", str(error), re.IGNORECASE):  # Ctrl-C
                raise KeyboardInterrupt from None
            raise


def read_share(read: Callable[[Division], Iterator[T]], division: Division) -> list[T]:
    """Returns what `read` yields for this process's share of a file's rows.

    If any share has a bad row, all go through the whole file, and so fail as a lone process does.
    """
    try:
        return division.each(lambda: list(read(division)))
    except ValueError:
        if not division.is_alone:
            division.each(lambda: deque(read(ALONE), maxlen=0))
        raise


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") or path.is_dir()


class Table:
    """A file's rows. `rows` is SQL for its columns `row`, `c0`, `c1`, ..., without blank rows.

    Comments are left out too.
    """

    def __init__(
        self, database: Database, path: Path, dialect: Dialect, needs_columns: bool
    ) -> None:
        if not (path.is_file() or path.is_dir()):
            pipe = f"{path} is a pipe or a device, which cannot be read twice: save it as a file"
            raise ValueError(pipe if path.exists() else f"there is no file {path}")
        self.database, self.path, self.dialect = database, path, dialect
        self.file: TextFile | None = None
        self.names: list[str] = []
        self.types: list[str] = []
        self.format: str | None = None  # if the first lines say which columns are the ends
        self.texts: set[int] = set()  # the columns that the file marks as text or categories
        self.floats: set[int] = set()
        self._is_data = "true"
        with self._errors():
            source = self._parquet() if is_parquet(path) else self._csv(needs_columns)
        cells = ", ".join(f"c{i}" for i in range(len(self.types)))
        self._all = f"(SELECT row_number() OVER () AS row, * FROM {source} AS file({cells}))"
        self._read_head()
        if not self.head:
            raise ValueError(f"{path} is empty")

    @property
    def rows(self) -> str:
        return f"(FROM {self._all} WHERE {self._is_data})"

    def use_header(self, header: Row | None, names_in_training: Sequence[str]) -> None:
        """Sets the header. `head` and `rows` then hold only data, in `count` columns."""
        self.header, self.count = header, len(self.types)
        if self.file:
            # A delimiter at the end of each line makes a column that holds nothing.
            self.count = 1 + max(row.filled[-1] for row in ([header] if header else self.head))
        if header:
            self.names = [cell.strip() for cell in header.cells[: self.count]]
            self._is_data += f" AND row > {header.number}"
            if not "".join(self.names).isdecimal():  # exports that were joined repeat their header
                cells = enumerate(map(literal, header.cells[: min(3, self.count)]))
                same = (f"coalesce(c{i}, '') = {cell}" for i, cell in cells)
                self._is_data += f" AND NOT ({' AND '.join(same)})"
            self._read_head()
        elif self.names:
            self.count = len(self.names)
        elif len(names_in_training) == self.count:
            self.names = list(names_in_training)
        if not self.head:
            raise ValueError(f"{self.path} has no rows below its header")

    def leave_out(self, condition: str) -> None:
        self._is_data += f" AND NOT coalesce({condition}, false)"
        if not self.fetch(f"FROM {self.rows} LIMIT 1"):
            raise ValueError(f"{self.path} has no row with both a child and a parent")

    def sample(self, column: int) -> set[str]:
        """Returns the distinct ids in a column's first 100,000 rows."""
        query = f"SELECT DISTINCT {self.id(column)} FROM (FROM {self.rows} LIMIT {_SAMPLE_ROWS})"
        return {cell for (cell,) in self.fetch(query) if cell}

    def named(self, name: str) -> list[int]:
        """The columns with exactly this name or, if there are none, with another spelling of it."""
        exact = [i for i, own in enumerate(self.names) if own == name]
        key = names.column(name)
        return exact or [i for i, own in enumerate(self.names) if names.column(own) == key]

    def find(self, name: str | None, remembered: str | None = None) -> int | None:
        """The column with the name that a model remembers, or else the one that is given."""
        found = self.named(remembered) if remembered else []
        return found[0] if len(found) == 1 else None if name is None else self.column(name)

    def column(self, name: str, may_be_number: bool = True) -> int:
        """The column with this name, or with this number from 1."""
        found = self.named(name)
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}: give a number")
        if found or (may_be_number and name.isdecimal() and 1 <= int(name) <= self.count):
            return found[0] if found else int(name) - 1
        present = f"its columns are {self.listed(range(self.count))}"
        raise ValueError(
            f"{self.path} has no column {name!r}: {present if self.names else 'it has no header'}. "
            f"A column can also be given by its number, from 1 to {self.count}"
        )

    def name(self, column: int) -> str:
        """Returns the column's name if that is unique, and otherwise its number from 1."""
        name = self.names[column] if self.names else ""
        return name if name and self.names.count(name) == 1 else str(column + 1)

    def report(self, **roles: Sequence[int | None]) -> None:
        """Says how the file is read, and what each column is taken for."""
        uses = {role: [i for i in columns if i is not None] for role, columns in roles.items()}
        uses["left out"] = sorted(set(range(self.count)).difference(*uses.values()))
        top = f"header in row {self.line_of(self.header.number)}" if self.header else "no header"
        form = f"delimiter {self.file.delimiter!r}, {top}" if self.file else "Parquet"
        form = self.format or form
        listed = "; ".join(f"{role} = {self.listed(used)}" for role, used in uses.items() if used)
        log.info(f"Reading {self.path} ({form}): {listed}")

    def listed(self, columns: Sequence[int]) -> str:
        header = self.names or [""] * self.count
        shown = [excerpt(header[i]) if header[i] else f"column {i + 1}" for i in columns[:12]]
        return ", ".join(shown) + (f" and {len(columns) - 12:,} more" if len(columns) > 12 else "")

    def text(self, column: int) -> str:
        """SQL for the cell as it was given, or NULL for a blank one or a NaN."""
        cell = f"c{column}::TEXT"
        if self.types[column] in ("FLOAT", "DOUBLE"):
            return f"CASE WHEN NOT isnan(c{column}) THEN {cell} END"
        return f"CASE WHEN {cell} >= '!' AND {cell} < '~' OR NOT {_is_blank(cell)} THEN {cell} END"

    def id(self, column: int) -> str:
        """As `text`, but a whole number in a column of `floats` loses its `.0`."""
        if column in self.floats:
            return rf"regexp_replace({self.text(column)}, '\.0+$', '')"
        return self.unguarded(column)

    def unguarded(self, column: int) -> str:
        """As `text`, less the apostrophe before a formula, unless a known id has it too."""
        if not (self.file and self.file.has_guards) or self.dialect.exact_ids:
            return self.text(column)
        cell = f"c{column}"
        is_guarded = f"regexp_matches({cell}, {_GUARDED})"
        if self._knows_guards:
            is_ours = f"{self.names in PAIR_HEADERS} AND {cell}[2:] IN (SELECT id FROM nodes)"
            is_guarded += f" AND ({cell} NOT IN (SELECT id FROM nodes) OR {is_ours})"
        return f"if({is_guarded}, {cell}[2:], {self.text(column)})"

    def number(self, cell: str, kind: str = "DOUBLE") -> str:
        """SQL for the cell as a float, or NULL."""
        if self.file and self.dialect.decimal_comma:
            cell = f"translate({cell}, ',.', '.?')"  # 1.234 is then no number, and not a wrong one
        return f"try_cast({cell} AS {kind})"

    def scan(
        self, fields: str, joins: str = "", cells: int = 2, division: Division = ALONE
    ) -> Iterator[pa.RecordBatch]:
        """Batches of `row` and these fields. A row with more cells than the header is an error.

        With a division, they hold only this process's share of the rows.
        """
        rows = self.rows
        if not division.is_alone:
            numbered = f"(SELECT *, row_number() OVER () - 1 AS turn FROM {rows})"
            rows = f"(FROM {numbered} WHERE turn % {division.count} = {division.rank})"
        beyond = [self.text(i) for i in range(self.count, len(self.types))] if self.names else []
        extra = f"coalesce({', '.join([*beyond, 'NULL::TEXT'])})"
        query = f"SELECT row, {extra} AS extra, {fields} FROM {rows} {joins}"
        for batch in self.batches(query, cells, is_ordered=not joins):
            if batch["extra"].null_count < len(batch):
                raise self.error(
                    first_row(batch, batch["extra"].is_valid()),
                    "it has more cells than the header. Quote a cell that holds the delimiter, "
                    "or name every column in the header, also one of row names",
                )
            yield batch

    def batches(self, query: str, cells: int, is_ordered: bool = True) -> Iterator[pa.RecordBatch]:
        """On a connection of its own, so that a cell can be looked up meanwhile.

        If the query needs more room half way, it can only go on where its rows have one order.
        """
        done = 0
        with self._errors():
            while True:
                try:
                    for batch in islice(self._all_batches(query, cells), done, None):
                        done += 1
                        yield batch
                    return
                except _FAILURES as error:
                    if (done and not is_ordered) or not room.made_after(self.database, error):
                        raise

    def _all_batches(self, query: str, cells: int) -> Iterator[pa.RecordBatch]:
        with self.database.cursor() as cursor:
            relation: Any = cursor.sql(query)
            with relation.to_arrow_reader(max(1, _BATCH_CELLS // cells)) as reader:
                yield from reader

    def fetch(self, query: str) -> list[tuple[Any, ...]]:
        with self._errors():
            while True:
                try:
                    return self.database.execute(query).fetchall()
                except duckdb.Error as error:
                    if not room.made_after(self.database, error):
                        raise

    def cell(self, row: int, column: int) -> str:
        query = f"SELECT {self.id(column)} FROM {self._all} WHERE row = {row} LIMIT 1"
        return self.fetch(query)[0][0] or ""

    def line_of(self, row: int) -> int:
        return self.file.line_of(row) if self.file else row

    def error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, row {self.line_of(row)}: {cause}")

    def not_a_number(self, row: int, column: int, wanted: str, advice: str = "") -> ValueError:
        value, is_on = self.cell(row, column), self.dialect.decimal_comma
        if is_on and "." in value:
            advice = f". For a decimal point, pass --dialect {self.dialect.file}.decimal-comma=no"
        elif re.fullmatch(r"\s*[-+]?\d+,\d+\s*", value) and not is_on:
            advice = ". For a decimal comma, pass --decimal-comma. A list needs brackets, and "
            advice += "thousands take no comma"
        found = f"column {self.name(column)} is {excerpt(value) if value else 'empty'}"
        return self.error(row, f"{found}, which is not {wanted}{advice}")

    def _read_head(self) -> None:
        query = f"SELECT row, coalesce(COLUMNS('^c')::TEXT, '') FROM {self.rows} LIMIT {HEAD_ROWS}"
        self.head = [Row(number, tuple(cells)) for number, *cells in self.fetch(query)]

    def _parquet(self) -> str:
        """Returns SQL that reads a Parquet file, or a folder of its parts.

        Subfolders such as `topic=art` add a column, as Spark means them to.
        """
        parts = [self.path] if self.path.is_file() else sorted(self.path.rglob("[!._]*"))
        parts = [part for part in parts if part.is_file() and is_parquet(part)]
        if not parts:
            raise ValueError(f"{self.path} is a folder with no .parquet file in it")
        files = ", ".join(literal(glob.escape(str(part.absolute()))) for part in parts)
        has_keys = "=" in str(parts[0].relative_to(self.path).parent)
        keys = f"hive_partitioning = {has_keys}" + ", hive_types_autocast = false" * has_keys
        source = f"read_parquet([{files}], union_by_name = true, {keys})"
        for name, kind, *_ in self.fetch(f"DESCRIBE FROM {source}"):
            self.names.append(name)
            self.types.append(kind)
        # DuckDB reads a category of whole numbers as plain numbers, and Arrow's own schema knows.
        schema = (pq.read_metadata(parts[0]).metadata or {}).get(b"ARROW:schema")
        fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema))) if schema else ()
        coded = {field.name for field in fields if pa.types.is_dictionary(field.type)}
        columns = enumerate(zip(self.names, self.types, strict=True))
        self.texts = {i for i, (name, kind) in columns if kind == "VARCHAR" or name in coded}
        # Known ids such as 2.0, in a text file or a model, must still be found.
        if not self.fetch(r"FROM nodes WHERE id SIMILAR TO '\d+\.0+' LIMIT 1"):
            kinds = enumerate(self.types)
            self.floats = {i for i, kind in kinds if re.match("FLOAT|DOUBLE|DECIMAL", kind)}
        return source

    def _csv(self, needs_columns: bool) -> str:
        """Returns SQL that reads the text file.

        It lets DuckDB guess nothing, since a wrong guess drops rows or changes ids in silence.
        """
        scratch = Path(self.fetch("SELECT current_setting('temp_directory')")[0][0])
        # A matrix numbers its rows from 1, unless the known ids show that they count from 0.
        first_id = 0 if self.fetch("FROM nodes WHERE id = '0'") else 1
        self.file = file = TextFile(self.path, self.dialect, scratch, needs_columns, first_id)
        self.names, self.format, self.texts = file.columns, file.format, file.quoted
        guarded = f"FROM nodes WHERE regexp_matches(id, {_GUARDED}) LIMIT 1"
        self._knows_guards = file.has_guards and bool(self.fetch(guarded))
        most = _MOST_NODE_COLUMNS if self.dialect.file == "nodes" else _MOST_OTHER_COLUMNS
        if file.width > most:
            raise ValueError(
                f"{self.path} has {file.width:,} columns, and the limit is {most:,}. If it is a "
                "matrix or an edge_index, save it with a row for each edge or node"
            )
        # The spare column shows a row that is too long. Cells beyond it, as in a comment, are cut.
        self.types = ["TEXT"] * (file.width + 1)
        cells = [f"c{i}" for i in range(len(self.types))]
        quote = literal('"' * file.has_quotes)
        source = f"""read_csv({literal(glob.escape(str(file.readable.absolute())))},
            auto_detect = false, header = false, hive_partitioning = false, null_padding = true,
            compression = {"gzip" if file.readable.suffix.lower() == ".gz" else "none"},
            columns = {dict.fromkeys(cells, "TEXT")}, delim = {literal(file.delimiter)},
            quote = {quote}, escape = {quote}, allow_quoted_nulls = false,
            nullstr = {file.missing},
            max_line_size = {MOST_LINE_BYTES}, buffer_size = {MOST_LINE_BYTES}"""
        if file.has_quotes:
            # The parallel reader proves quickly that every quote is closed on its own line.
            try:
                self.database.execute(f"SELECT count(*) FROM {source}, parallel = true)")
            except duckdb.Error:
                file.check_quotes()
        rest = f"concat('', {', '.join(cells[1:])})"
        comment = {
            True: r"regexp_matches(c0, '^\s*[#%]')",
            None: f"regexp_matches(c0 || '{' ' * (file.delimiter == ' ')}', '{COMMENT}') "
            f"OR (regexp_matches(c0, '^[#%]') AND {file.width > 1} AND {_is_blank(rest)})",
            False: "false",
        }[file.dialect.comments]
        ignored = f"{_is_blank(f'concat(c0, {rest})')} OR coalesce({comment}, false)"
        # Blanks, # and % all sort before &, so one comparison passes nearly every row.
        kept = f"CASE WHEN c0 >= '&' THEN true ELSE NOT ({ignored}) END"
        self._is_data = f"row >= {file.first_row} AND {kept}"
        return f"{source}, parallel = false, strict_mode = false)"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            advice = self.dialect.advice("--encoding", "encoding=NAME")
            raise ValueError(
                f"cannot read {self.path}: it is not text in {self.dialect.encoding}. For other "
                f"text, {advice} with cp1252 for Windows' usual text, utf-16, or another. Else "
                "save it as CSV, or end its name in .parquet, .gz, .bz2 or .zst if that is its kind"
            ) from error
        except _FAILURES as error:
            # DuckDB's advice is on options that are not the user's to set.
            cause = " ".join(str(error).split("Possible")[0].split("\nLINE")[0].split())[:300]
            if "Maximum line size" in str(error):
                cause = f"it has a line of more than {MOST_LINE_BYTES:,} bytes, which is the limit"
            elif self.path.suffix.lower() == ".gz" and not self.file:
                cause = f"the gzip file is damaged or cut short ({cause})"
            raise ValueError(f"cannot read {self.path}: {cause}") from error


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def first_row(batch: pa.RecordBatch, chosen: pa.Array | np.ndarray) -> int:
    return int(batch["row"].filter(chosen).to_numpy().min())


def _is_blank(text: str) -> str:
    return f"coalesce(trim({text}, '{_BLANKS}'), '') = ''"
