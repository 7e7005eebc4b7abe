"""Which row of a table names its columns. Ids are any text, so only the graph can tell."""

import re
from collections.abc import Callable, Iterable, Sequence

from fmgnn_fast.app.files import names
from fmgnn_fast.app.files.tables import Row, Table, is_number, log

# What pandas and R call the row numbers that they save with a data frame.
_INDEX_NAME = re.compile(r"|unnamed: \d+|__index_level_\d+__|level_0|\.\.\.1")
_MOST_TITLES = 10
_OF_A_TREE = f"({names.PARENT}|{names.CHILD})[a-z]*"
# As in `source_id`, `FromNodeId` or `user_b`.
_USUAL_NAME = re.compile(
    "((source|target|src|dst|dest|from|to|start|end|head|tail|parent|child|node|vertex|id|index|"
    "name|key|user|item))+[ _.-]?[ab12]?"
)


def find_header(
    table: Table,
    id_columns: int,
    expected: Iterable[Sequence[str]],
    is_data: Callable[[Row], bool],
    knows_all_ids: bool = False,
) -> Row | None:
    """Returns a row with an `expected` set of names, or a first row that is unlike the others."""
    if not table.file or table.names or table.dialect.header is False:
        return None
    rows = table.head[:_MOST_TITLES]
    full = [row for row in rows if row.filled[-1]] or rows
    wanted = [set(map(names.column, each)) for each in expected if each]
    for row in full if id_columns > 1 else rows:
        if id_columns == 1 and is_data(row):
            break
        if any(each <= set(map(names.column, row.cells)) for each in wanted):
            return row
        if is_data(row):
            break
        if id_columns > 1 and _names_ends(row.cells):
            return row
    first, ids = full[0], full[0].cells[:id_columns]
    if table.dialect.header or not names.column(ids[0]):
        return first
    is_usual = all(_USUAL_NAME.fullmatch(names.column(cell)) for cell in ids)
    if id_columns == 1:  # `node1` is an id here, and a first column's name among edges
        is_header = (is_usual and not ids[0][-1].isdigit()) or _is_above_numbers(first, table)
        return first if is_header and not is_data(first) else None
    cells = " and ".join(map(names.excerpt, ids))
    if is_data(first):
        if not is_usual:
            return None
    elif is_usual or _is_above_numbers(first, table):
        return first
    elif knows_all_ids:
        log.warning(f"Warning: {cells} are no nodes, so they head {table.path}")
        return first
    choice = table.dialect.advice("--header or --no-header", "header=yes or no")
    raise table.error(first.number, f"{cells} could be a header or an edge: {choice}")


def index_columns(table: Table) -> list[int]:
    """The columns that are named as a data frame's row numbers."""
    header = enumerate(name.lower().lstrip("#% ") for name in table.names)
    return [i for i, name in header if _INDEX_NAME.fullmatch(name) or (i, name) == (0, "index")]


def _names_ends(cells: Sequence[str]) -> bool:
    is_tree = any(re.fullmatch(_OF_A_TREE, names.stem(cell)) for cell in cells)
    return is_tree or any(names.find_pair(cells, roles) for roles in (*names.ENDS, names.SIDES))


def _is_above_numbers(row: Row, table: Table) -> bool:
    """Whether this row has text above a column of numbers, and no numbers but 0, 1, 2, ..."""
    below = [other for other in table.head if other.number > row.number]
    numbers = list(filter(is_number, row.cells))
    is_named = len(numbers) != 1 and numbers == list(map(str, range(len(numbers))))
    return bool(below and is_named) and any(
        not is_number(row.cells[i]) and all(is_number(other.cells[i]) for other in below)
        for i in row.filled
    )
