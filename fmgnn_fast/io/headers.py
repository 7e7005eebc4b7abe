"""Which row of a table names its columns. Ids are any text, so only the graph can tell."""

import logging
import re
from collections.abc import Callable, Sequence

from fmgnn_fast.io.tables import Row, Table

_log = logging.getLogger("fmgnn_fast")
_MOST_TITLES = 10
_SURE_ENDS = ({"source", "target"}, {"src", "dst"}, {"from", "to"})
# As in `source_id`, `FromNodeId` or `user_b`.
_USUAL_NAME = re.compile(
    "((source|target|src|dst|dest|from|to|start|end|head|tail|parent|child|node|vertex|id|index|"
    "name|key|user|item)[ _.-]?)+[ab12]?"
)


def find_edge_header(
    table: Table,
    names: Sequence[str],
    in_training: Sequence[str],
    has_id: Callable[[Row], bool],
    knows_all_ids: bool,
) -> Row | None:
    """`has_id` tells whether either end of a row is a node elsewhere."""
    if table.dialect.header is False:
        return None

    def is_edge(row: Row) -> bool:
        return all(map(_is_number, row.cells[:2])) or has_id(row)

    rows = [row for row in table.head[:_MOST_TITLES] if len(row.filled) > 1] or table.head
    for row in rows:
        if any(_holds(row, wanted) for wanted in (names, in_training, *_SURE_ENDS)):
            return row
        if is_edge(row):
            break
    first = rows[0]
    if table.dialect.header:
        return first
    is_usual = all(_USUAL_NAME.fullmatch(fold(cell)) for cell in first.cells[:2])
    source, target = first.cells[:2]
    if is_edge(first):
        if not is_usual:
            return None
    elif is_usual or _is_above_numbers(first, table, first.filled):
        return first
    elif knows_all_ids:
        _log.warning(
            f"Warning: in {table.path}, {source!r} and {target!r} are no nodes, "
            "so their row is taken as the header"
        )
        return first
    raise table.error(
        first.number,
        f"{source!r} and {target!r} could be a header or an edge: pass --header or --no-header",
    )


def find_node_header(
    table: Table, names: Sequence[str], in_training: Sequence[str], is_known: Callable[[str], bool]
) -> Row | None:
    """`is_known` tells whether a text is a node's id, above which any header must lie."""
    for row in table.head[:_MOST_TITLES]:
        if is_known(row.cells[0]):
            if row is table.head[0]:
                return None
            break
        is_plain_list = table.width == 1 and fold(row.cells[0]) == "id"
        if _holds(row, names) or _holds(row, in_training) or is_plain_list:
            return row
    first = next((row for row in table.head if len(row.filled) > 1), table.head[0])
    name = fold(first.cells[0])
    is_usual = not name or (_USUAL_NAME.fullmatch(name) and not name[-1].isdigit())
    features = [column for column in first.filled if column]
    return first if is_usual or _is_above_numbers(first, table, features) else None


def fold(name: str) -> str:
    """A column's name, less what people do not mean by it."""
    return name.lstrip("#% ").strip().casefold()


def _holds(row: Row, names: Sequence[str] | set[str]) -> bool:
    return bool(names) and set(map(fold, names)) <= set(map(fold, row.cells))


def _is_above_numbers(row: Row, table: Table, columns: list[int]) -> bool:
    """Whether this row is all text, and one of these columns below it all numbers."""
    below = [other for other in table.head if other.number > row.number]
    return not any(map(_is_number, row.cells)) and any(
        below and all(_is_number(other.cells[column]) for other in below) for column in columns
    )


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*", cell))
