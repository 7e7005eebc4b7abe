"""What a column of features holds, judged from all its cells."""

from collections.abc import Sequence
from typing import NamedTuple

from fmgnn_fast.io.ambiguities import MISSING
from fmgnn_fast.io.layout import Encoding
from fmgnn_fast.io.tables import Table, literal

ADVICE = ". Every column but --id and --label is a feature, unless --features names them"
WANTED = {
    "number": "a number",
    "boolean": "true or false",
    "date": "a date such as 2024-01-31",
    "day_first": "a date such as 31/01/2024",
    "month_first": "a date such as 01/31/2024",
}
_DATE_FORMATS = {"day_first": "%d/%m/%Y", "month_first": "%m/%d/%Y"}
_MOST_CATEGORIES, _MOST_CODES = 1000, 20


class Survey(NamedTuple):
    """Counts of a column's cells. Those after `missing` leave out the missing ones."""

    missing: int
    filled: int
    distinct: int
    like_numbers: int  # numbers, also with a decimal comma or commas between the thousands
    in_categories: int
    categories: list[str]  # the commonest texts that occur twice or more; an empty cell is ""
    first_missing: int | None  # a row
    first_misfit: dict[str, int | None]  # for each kind in WANTED, a row that is not of that kind

    def encoding(self) -> Encoding | str:
        """Or why the column cannot serve."""
        if not self.filled:
            return "empty"
        if not any(self.first_misfit[kind] for kind in _DATE_FORMATS):
            return "dates that may begin with the day or the month; write them as 2024-01-31"
        for kind, row in self.first_misfit.items():
            if row is None:
                return Encoding(kind, marks_missing=self.missing > 0)
        # A stray text among numbers is a mistake, but 1, 2, 3 and 4+ are categories.
        has_codes = self.distinct <= min(_MOST_CODES, self.filled / 4)
        is_coded = has_codes and self.like_numbers <= 0.95 * self.filled
        if 2 * self.like_numbers > self.filled and not is_coded:
            return Encoding("number")
        if 2 * self.in_categories < self.filled:
            return "text that seldom repeats"
        return Encoding("category", categories=sorted(self.categories))

    def check(self, table: Table, column: int, kind: str, allows_missing: bool) -> None:
        rows = [self.first_misfit[kind], None if allows_missing else self.first_missing]
        if row := min(filter(None, rows), default=None):
            raise table.not_a_number(row, column, WANTED[kind], ADVICE)


def as_number(table: Table, cell: str, kind: str) -> str:
    """SQL for a cell of one of the kinds in WANTED as a float, or NULL."""
    if kind == "date":  # DuckDB alone would take the first number of 01/02/03 for a year
        date = f"epoch(try_cast({cell} AS TIMESTAMPTZ))"
        return rf"CASE WHEN regexp_matches({cell}::TEXT, '^\s*\d{{4}}\D') THEN {date} END"
    if kind in _DATE_FORMATS:
        formats = [_DATE_FORMATS[kind] + time for time in ("", " %H:%M", " %H:%M:%S")]
        date = f"epoch(try_strptime(translate({cell}::TEXT, '.-', '//'), {formats}))"
        return rf"CASE WHEN regexp_matches({cell}::TEXT, '^\s*\d+\D\d+\D\d{{4}}') THEN {date} END"
    return f"try_cast({cell} AS BOOLEAN)::DOUBLE" if kind == "boolean" else table.number(cell)


def survey(table: Table, columns: Sequence[int]) -> dict[int, Survey]:
    """The columns are stacked, so that the query stays short for thousands of them."""
    if not columns:
        return {}
    texts, missing = ", ".join(map(table.text, columns)), ", ".join(map(literal, ("", *MISSING)))
    cells = (
        f"SELECT row, unnest({[*columns]}) AS place, unnest([{texts}]) AS cell FROM {table.rows}"
    )
    distinct = f"""
        SELECT place, coalesce(cell, '') AS text, count(*) AS n, min(row) AS row,
            lower(trim(text)) IN ({missing}) AS is_missing
        FROM ({cells}) GROUP BY place, cell"""
    ranked = f"""
        SELECT *, n > 1 AND {_MOST_CATEGORIES} >=
            row_number() OVER (PARTITION BY place ORDER BY n DESC, text) AS is_category
        FROM ({distinct})"""
    is_like_number = r"regexp_full_match(text, '\s*[-+]?[\d,]*(\.[\d,]*)?([eE][-+]?\d+)?\s*')"
    counts = ", ".join(
        f"coalesce(sum({term}) FILTER (NOT is_missing), 0)"
        for term in ("n", "1", f"n * {is_like_number}::INT", "n * is_category::INT")
    )
    misfits = ", ".join(
        f"{kind!r}: min(row) FILTER (NOT is_missing AND {as_number(table, 'text', kind)} IS NULL)"
        for kind in WANTED
    )
    query = f"""
        SELECT place, coalesce(sum(n) FILTER (is_missing), 0), {counts},
            coalesce(list(text) FILTER (is_category), []), min(row) FILTER (is_missing),
            {{{misfits}}}
        FROM ({ranked}) GROUP BY place"""
    return {place: Survey(*rest) for place, *rest in table.fetch(query)}


def list_encoding(table: Table, column: int) -> Encoding | str:
    """Or why this column of lists cannot serve. An empty list is a missing value."""
    query = f"""
        SELECT min(len(v)) FILTER (len(v) > 0), max(len(v)), sum(list_count(v)) / sum(len(v)),
            bool_or(coalesce(len(v), 0) = 0)
        FROM (SELECT try_cast(c{column} AS DOUBLE[]) AS v FROM {table.rows})"""
    ((shortest, longest, share_of_numbers, has_missing),) = table.fetch(query)
    if not longest or share_of_numbers < 0.5:
        return "lists that hold no numbers"
    if shortest < longest:
        return "lists of several lengths"
    return Encoding("vector", longest, marks_missing=has_missing)
