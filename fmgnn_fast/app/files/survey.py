"""What a column of features holds, judged from all its cells."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser
from duckdb.func import FunctionNullHandling

from fmgnn_fast.app.files.layout import Encoding
from fmgnn_fast.app.files.names import MISSING, category
from fmgnn_fast.app.files.tables import Database, Table, is_number, literal

ADVICE = ". --categories names columns of codes, and --features those that are to be used at all"
WANTED = {
    "number": "a number",
    "boolean": "true or false",
    "date": "a date such as 2024-01-31",
    "day_first": "a date such as 31/01/2024",
    "month_first": "a date such as 01/31/2024",
}
_DAYS = {"day_first": "%d/%m", "month_first": "%m/%d"}
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_HAS_MONTH_AND_YEAR = rf"(?i){_MONTH}.*\d{{4}}|\d{{4}}\W{_MONTH}|\d\W{_MONTH}\W\d\d"
_LIKE_A_NUMBER = (
    r"[-+$€£¥]{0,2}([.,]?\d[\d,]*|\d{1,3}( \d{3})+(,\d+)?)"
    r"(\.[\d,]*( ?[a-z]{1,3})?)?(e[-+]?\d+| ?[%€])?"
)
_TRUE, _LETTERS = {"true", "yes", "t", "y", "1"}, ({"t", "f"}, {"y", "n"}, {"1", "0"})
_MOST_CATEGORIES, _MOST_CODES = 1000, 20
_MISSING = ", ".join(map(literal, ("", *MISSING)))


class Survey(NamedTuple):
    """Counts of a column's cells. Those after `missing` leave out the missing ones."""

    missing: int
    filled: int
    like_numbers: int  # also with a decimal comma, marks between the thousands, or a unit
    digits: int  # whole numbers without a sign
    padded: int  # those with a leading zero
    short: int  # cells of one or two characters
    in_categories: int
    values: list[str]  # some of the distinct ones, each as its `category`
    categories: list[str]  # the commonest texts that occur twice or more; an empty cell is ""
    first_missing: int | None  # the row of the first missing cell
    first_misfit: dict[str, int | None]  # for each kind in WANTED, a row that is not of that kind

    def fitting(self) -> list[str]:
        """Returns the kinds that all cells fit. `N` and `F` together make no boolean."""
        letters = {value for value in self.values if len(value) == 1}
        is_pair = len({value in _TRUE for value in self.values}) == min(2, len(self.values))
        is_boolean = is_pair and any(letters <= pair for pair in _LETTERS)
        kinds = [kind for kind, row in self.first_misfit.items() if row is None]
        return [kind for kind in kinds if kind != "boolean" or is_boolean]

    def encoding(self, declared: str | None, is_text: bool) -> Encoding | str:
        """Returns how the column becomes features, or else the reason why it is left out.

        `declared` is the kind that the user gave it, and `is_text` says that the file marks it as
        text.
        """
        if not self.filled:
            return "empty"
        repeats = 2 * self.in_categories >= self.filled
        # One 07 among ages is a number, and one 00412 among postcodes is not.
        is_padded = self.padded > (0.05 * self.filled if self.short else 0)
        are_codes = (is_text or is_padded) and self.digits == self.like_numbers > 0 and repeats
        if not (declared == "category" or (are_codes and not declared)):
            for kind in [declared] if declared else self.fitting():
                return Encoding(kind, marks_missing=self.missing > 0)
            # A stray text among numbers is a mistake, but 1, 2, 3 and 4+ are categories.
            has_codes = len(self.values) <= min(_MOST_CODES, self.filled / 4)
            is_coded = has_codes and self.like_numbers <= 0.95 * self.filled
            if 2 * self.like_numbers > self.filled and not is_coded:
                return Encoding("number")
        if not (repeats or (declared and self.categories)):
            return "text that seldom repeats"
        return Encoding("category", categories=sorted(self.categories))

    def check(self, table: Table, column: int, kind: str, allows_missing: bool) -> None:
        """Raises an error that names the first row whose cell is not of this kind."""
        rows = [self.first_misfit[kind], None if allows_missing else self.first_missing]
        if row := min(filter(None, rows), default=None):
            raise table.not_a_number(row, column, WANTED[kind], ADVICE)


def add_functions(database: Database) -> None:
    """Registers the Python functions that the SQL of this module calls."""
    database.create_function("category", category, ["TEXT"], "TEXT")
    special = FunctionNullHandling.SPECIAL  # it may return NULL
    database.create_function("seconds", _seconds, ["TEXT"], "DOUBLE", null_handling=special)


@lru_cache(2**16)
def _seconds(date: str) -> float | None:
    try:
        found = parser.parse(
            date, default=datetime(1970, 1, 1), tzinfos=lambda _, offset: offset or 0
        )
        return found.replace(tzinfo=found.tzinfo or UTC).timestamp()
    except (ValueError, ArithmeticError):
        return None


def as_number(table: Table, cell: str, kind: str) -> str:
    """SQL for a cell of one of the kinds in WANTED as a float, or NULL."""
    if kind == "number":
        return table.number(cell)
    text = f"trim({cell}::TEXT)"
    if kind == "boolean":
        return f"try_cast({text} AS BOOLEAN)::DOUBLE"
    cases = {
        _HAS_MONTH_AND_YEAR: f"seconds({text}[:80])",
        # DuckDB alone would take the first number of 01/02/03 for a year.
        r"^\d{4}\D": f"epoch(try_cast({cell} AS TIMESTAMPTZ))",
    }
    if kind in _DAYS:
        formats = [f"{_DAYS[kind]}/{year}{time}" for year in ("%y", "%Y") for time in _TIMES]
        date = f"epoch(try_strptime(translate({text}, '.-', '//'), {formats}))"
        cases[r"^(\d+\D\d+\D\d{4}|\d+/\d+/\d\d\b|\d\d\.\d\d\.\d\d\b)"] = date
    whens = (f"WHEN regexp_matches({text}, '{form}') THEN {value}" for form, value in cases.items())
    return f"CASE {' '.join(whens)} END"


def as_list(table: Table, column: int) -> str:
    """SQL for a cell as a list of floats. An entry of other text is infinite, and so an error."""
    whole, text = f"try_cast(c{column} AS DOUBLE[])", f"lower(trim(c{column}::TEXT, '[](){{}} '))"
    if table.types[column].endswith("]"):
        return whole
    marks = r"[\s;|]+" if table.dialect.decimal_comma and table.file else r"[\s,;|]+"
    number = f"if(entry IN ({_MISSING}), NULL, coalesce({table.number('entry')}, 'inf'))"
    split = f"list_transform(regexp_split_to_array({text}, '{marks}'), lambda entry: {number})"
    return f"""CASE WHEN list_count({whole}) = len({whole}) THEN {whole}
        WHEN {text} IN ({_MISSING}) THEN [] ELSE {split} END"""


def holds_lists(table: Table, column: int) -> bool:
    """Whether the cells are Parquet's lists, or texts of several numbers.

    A text that could be a single number, such as 1,5 or 1 234, is no list.
    """
    cells = [row.cells[column].strip() for row in table.head]
    cells = [cell for cell in cells if category(cell) not in (*MISSING, "", "[]")]
    parts = [re.split(r"[\s,;|]+", cell.strip("[](){} ")) for cell in cells]
    are_numbers = bool(cells) and all(is_number(part) for cell in parts for part in cell[:3])
    single = r"[-+]?(\d+([.,\s]\d{3})*([.,]\d+)?|\d+\W\d+)"
    is_list = len({*map(len, parts)}) == 1 and len(parts[0]) > 1
    is_list = is_list and not all(re.fullmatch(single, cell) for cell in cells)
    in_brackets = all(cell[0] == "[" for cell in cells)
    return table.types[column].endswith("]") or (are_numbers and (is_list or in_brackets))


def survey(table: Table, columns: Sequence[int]) -> dict[int, Survey]:
    """Surveys each of the columns. They are stacked, so the query stays short for thousands."""
    if not columns:
        return {}
    texts = ", ".join(map(table.text, columns))
    cells = (
        f"SELECT row, unnest({[*columns]}) AS place, unnest([{texts}]) AS cell FROM {table.rows}"
    )
    # A plain number is its own category, and spares the call into Python.
    spellings = rf"""
        SELECT place, coalesce(cell, '') AS text, count(*) AS n, min(row) AS row,
            if(regexp_full_match(text, '[-\d.]*[1-9]|\d+'), text, category(text)) AS value
        FROM ({cells}) GROUP BY place, cell"""
    grouped = f"""
        SELECT *, sum(n) OVER (PARTITION BY place, value) AS total,
            row_number() OVER (PARTITION BY place, value ORDER BY n DESC, text) = 1 AS is_usual
        FROM ({spellings})"""
    ranked = f"""
        SELECT *, value IN ({_MISSING}) AS is_missing,
            is_usual AND total > 1 AND {_MOST_CATEGORIES} >= row_number()
                OVER (PARTITION BY place, is_usual ORDER BY total DESC, text) AS is_category
        FROM ({grouped})"""
    forms = (_LIKE_A_NUMBER, r"\d+", r"0\d+", "..?")
    terms = ["n", *(f"n * regexp_full_match(value, '{form}')::INT" for form in forms)]
    counts = ", ".join(
        f"coalesce(sum({term}) FILTER (NOT is_missing), 0)"
        for term in (*terms, "total * is_category::INT")
    )
    misfits = ", ".join(
        f"{kind!r}: min(row) FILTER (NOT is_missing AND {as_number(table, 'text', kind)} IS NULL)"
        for kind in WANTED
    )
    query = f"""
        SELECT place, coalesce(sum(n) FILTER (is_missing), 0), {counts},
            coalesce(min(value, {_MOST_CODES + 1}) FILTER (is_usual AND NOT is_missing), []),
            coalesce(list(text) FILTER (is_category), []), min(row) FILTER (is_missing),
            {{{misfits}}}
        FROM ({ranked}) GROUP BY place"""
    return {place: Survey(*rest) for place, *rest in table.fetch(query)}


def list_encoding(table: Table, column: int) -> Encoding | str:
    """Returns the encoding of a column of lists, or else the reason why it is left out.

    An empty list is a missing value.
    """
    query = f"""
        SELECT min(len(v)) FILTER (len(v) > 0), max(len(v)), sum(list_count(v)) / sum(len(v)),
            bool_or(coalesce(len(v), 0) = 0)
        FROM (SELECT {as_list(table, column)} AS v FROM {table.rows})"""
    ((shortest, longest, share_of_numbers, has_missing),) = table.fetch(query)
    if not longest or share_of_numbers < 0.5:
        return "lists that hold no numbers"
    if shortest < longest:
        return "lists of several lengths"
    return Encoding("vector", longest, marks_missing=has_missing)
