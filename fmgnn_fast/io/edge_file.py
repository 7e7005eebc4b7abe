"""A table of edges or pairs: which of its columns are the two ends, and the weight."""

import re
from itertools import combinations
from pathlib import Path

from fmgnn_fast.io.headers import END_NAMES, find_header, index_columns
from fmgnn_fast.io.layout import Dialect, Layout, fold, names_among
from fmgnn_fast.io.tables import Database, Row, Table, is_number, literal, log

_OF_AN_ID = re.compile("[ _.-]?(node)?[ _.-]?(id)?$")  # as in `source_id` and `FromNodeId`
_SIDE_NAMES = ("user", "item")
_SAMPLE_ROWS = 100_000
_NAME_THEM = "say which columns are the two ends, as in --source 1 --target 2"


def open_edges(
    database: Database, path: Path, layout: Layout, dialect: Dialect, knows_all_ids: bool
) -> tuple[Table, list[int], int | None]:
    """The table, the columns of its source and target, and that of its weight."""
    table = Table(database, path, dialect, needs_columns=True)
    if all(row.filled in ([], [0]) for row in table.head):
        cause = f"{path} has one column, as in {table.head[-1].cells[0]!r}, and edges need two"
        raise ValueError(f"{cause}. Say what separates them with --delimiter")

    def is_edge(row: Row) -> bool:
        """Whether both ends are numbers, or one occurs elsewhere than in a copy of this row."""
        cells = ", ".join(literal(cell.strip()) for cell in row.cells[:2])
        query = f"SELECT 1 FROM nodes WHERE trim(id) IN ({cells})"
        if not knows_all_ids:
            query += f""" UNION ALL SELECT 1 FROM {table.rows} WHERE row > {row.number}
                AND (trim(c0) IN ({cells}) OR trim(c1) IN ({cells}))
                AND (trim(c0), trim(c1)) != ({cells})"""
        return all(map(is_number, row.cells[:2])) or bool(table.fetch(f"{query} LIMIT 1"))

    given, known = (layout.source, layout.target), [*map(layout.remembered.get, END_NAMES[0])]
    names = names_among([*given, layout.weight, layout.edge_split], layout.edge_header)
    expected = [names, layout.edge_header, names_among(known, ()), *END_NAMES]
    table.use_header(find_header(table, 2, expected, is_edge, knows_all_ids), layout.edge_header)
    weight = table.find(layout.weight, layout.remembered.get("weight"))
    found, split = [*map(table.find, given, known)], table.find(layout.edge_split)
    named = _named_ends(table, [_SIDE_NAMES] * layout.bipartite + [*END_NAMES])
    ends = [default if column is None else column for default, column in enumerate(found)]
    if found == [None, None] or (not any(given) and None in found and named):
        ends = named or _first_ends(table, [weight, split], layout.bipartite)
    if len({*ends, weight}) < 3:
        raise ValueError(f"in {path}, --source, --target and --weight must be different columns")
    table.report(source=ends[:1], target=ends[1:], weight=[weight], split=[split])
    return table, ends, weight


def _named_ends(table: Table, usual: list[tuple[str, str]]) -> list[int] | None:
    stems = [_OF_AN_ID.sub("", fold(name)) for name in table.names]
    for names in usual:
        ends = [column for name in names for column in table.named(name)]
        ends = ends or [i for name in names for i, stem in enumerate(stems) if stem == name]
        if len(ends) == 2 and (names[0] != "from" or min(ends) < 2):  # later ones may be dates
            return ends
    return None


def _first_ends(table: Table, taken: list[int | None], is_bipartite: bool) -> list[int]:
    """The first two columns after a data frame's row numbers."""
    counters = [i for i in index_columns(table) if table.head[0].cells[i].isdecimal()]
    free = [i for i in range(table.count) if i not in (*taken, *counters)]
    if len(free) < 3:
        return free if len(free) == 2 else [0, 1]
    if other := _other_shape(table, free) or (not is_bipartite and _other_ends(table, free)):
        raise ValueError(
            f"{table.path} may be {other}. It must have a row for each edge. If it does, "
            f"{_NAME_THEM}, or head them source and target"
        )
    return free[:2]


def _other_shape(table: Table, columns: list[int]) -> str | None:
    """What else a table of three or more columns may be, if nothing names its ends."""
    rows = table.fetch(f"SELECT count(*) FROM (FROM {table.rows} LIMIT {table.count + 2})")[0][0]
    first, last = ([row.cells[i] for i in columns] for row in (table.head[0], table.head[-1]))
    rows -= first == [*map(str, range(len(columns)))] and rows > 2  # a data frame's header
    kinds = {(is_number(cell), cell.isdecimal()) for cell in last}
    is_unnamed = all(table.names[i].isdecimal() for i in columns if table.names)
    if rows == 2 and len(kinds) == 1 and is_unnamed:
        return "an edge_index, with a column for each edge"
    # Three or four weighted edges are square too, but seldom end in a diagonal's 0.
    is_square = table.count - rows in (0, 1) and all(map(is_number, last[1:]))
    is_diagonal = not last[-1].strip("0.e+") or set(last) <= {"0", "1"}
    is_binary = {row.cells[i] for row in table.head for i in columns} <= {"0", "1"}
    if rows > 2 and (is_binary or (is_square and (rows > 4 or is_diagonal))):
        return "an adjacency matrix"
    has_spaces = table.file and table.file.delimiter == " " and not table.dialect.delimiter
    if not table.names and len({row.filled[-1] for row in table.head}) > (1 if has_spaces else 2):
        return "a list of each node's neighbours, or of names with spaces: its rows vary in length"
    return None


def _other_ends(table: Table, columns: list[int]) -> str | None:
    """The two ends of a graph have ids in common. A weight may equal an id, but only by chance."""
    lists = ", ".join(f"list(DISTINCT {table.id(i)})" for i in columns[:3])
    (sample,) = table.fetch(f"SELECT {lists} FROM (FROM {table.rows} LIMIT {_SAMPLE_ROWS})")
    cells = {i: set(found) - {None} for i, found in zip(columns, sample, strict=False)}
    shared = {(i, j): cells[i] & cells[j] for i, j in combinations(cells, 2)}
    share = {(i, j): len(both) / len(cells[i] | cells[j] or [0]) for (i, j), both in shared.items()}
    first, best = (columns[0], columns[1]), max(share, key=share.__getitem__)
    names = " and ".join(map(table.name, best))
    is_many = len(shared[best]) > 2 and share[best] > 0.5
    if not shared[first] and (is_many or not all(map(is_number, shared[best]))):
        return f"a table whose ends are the columns {names}"
    if best != first and len(shared[best]) > 2 and share[best] > 0.25:
        log.warning(f"Warning: in {table.path}, the ends may be the columns {names}: {_NAME_THEM}")
    return None
