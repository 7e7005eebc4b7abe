"""A table of edges or pairs: which of its columns are the two ends, and the weight."""

import re
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from fmgnn_fast.app.files import graph_column
from fmgnn_fast.app.files.headers import find_header, index_columns
from fmgnn_fast.app.files.layout import Dialect, Layout, names_among
from fmgnn_fast.app.files.names import CHILD, ENDS, PARENT, SIDES, excerpt, find_pair, stem
from fmgnn_fast.app.files.tables import Database, Row, Table, is_number, literal


class EdgeFile(NamedTuple):
    table: Table
    ends: list[int]
    weight: int | None
    is_oriented: bool  # the user or the header has said which end of a hierarchy is the child
    has_sides: bool  # the file says that the two ends are two kinds of node
    graph: int | None  # the column that says which of several graphs an edge is in


def open_edges(
    database: Database,
    path: Path,
    layout: Layout,
    dialect: Dialect,
    knows_all_ids: bool,
    has_graphs: bool = False,
) -> EdgeFile:
    """Opens a table of edges or pairs, and finds its header and the columns of its two ends."""
    table = Table(database, path, dialect, needs_columns=True)
    if all(row.filled in ([], [0]) for row in table.head):
        cause = (
            f"{path} has one column, as in {excerpt(table.head[-1].cells[0])}, and edges need two"
        )
        raise ValueError(f"{cause}. Say what separates them with --delimiter")

    def is_edge(row: Row) -> bool:
        """Whether both ends are numbers, or one occurs elsewhere than in a copy of this row."""
        cells = ", ".join(literal(cell.strip()) for cell in row.cells[:2])
        query = f"""SELECT 1 FROM nodes WHERE trim(id) IN ({cells})
            UNION ALL SELECT 1 FROM {table.rows} WHERE row > {row.number}
                AND (trim(c0) IN ({cells}) OR trim(c1) IN ({cells}))
                AND (trim(c0), trim(c1)) != ({cells})"""
        return all(map(is_number, row.cells[:2])) or bool(table.fetch(f"{query} LIMIT 1"))

    given, known = (layout.source, layout.target), [*map(layout.remembered.get, ENDS[0])]
    names = names_among([*given, layout.weight, layout.edge_split], layout.edge_header)
    expected = [names, layout.edge_header, names_among(known, ()), *ENDS]
    expected += graph_column.headers(table, layout) if has_graphs else []
    table.use_header(find_header(table, 2, expected, is_edge, knows_all_ids), layout.edge_header)
    weight = table.find(layout.weight, layout.remembered.get("weight"))
    found, split = [*map(table.find, given, known)], table.find(layout.edge_split)
    counters = [i for i in index_columns(table) if table.head[0].cells[i].isdecimal()]
    graph = graph_column.find(table, layout) if has_graphs else None
    free = [i for i in range(table.count) if i not in (weight, split, graph, *counters)]
    tree = _child_and_parent(table, free) if layout.is_hierarchy else None
    sides = None if layout.bipartite is False else find_pair(table.names, SIDES)
    pairs = [find_pair(table.names, roles) for roles in ENDS]
    if pairs[-1] and min(pairs[-1]) > 1:  # a later `from` and `to` may be dates
        del pairs[-1]
    # Unasked, `user,friend,item` is not taken for users and items.
    likely = sides if sides and (layout.bipartite or abs(sides[0] - sides[1]) == 1) else None
    named = next(filter(None, [likely if layout.bipartite else None, *pairs, tree, likely]), None)
    firsts = [i for i in range(3) if i != graph]
    ends = [firsts[end] if column is None else column for end, column in enumerate(found)]
    if found == [None, None] or (not any(given) and None in found and named):
        ends = named or _first_ends(table, free, bool(layout.bipartite), sides)
    if len({*ends, weight}) < 3:
        raise ValueError(f"in {path}, --source, --target and --weight must be different columns")
    if graph in (*ends, weight) and graph is not None:
        raise ValueError(f"{path} needs a column for each end of an edge, beside that of its graph")
    has_sides = {*ends} == {*(sides or ())} or bool(table.file and table.file.has_sides)
    return EdgeFile(table, ends, weight, ends == tree or any(given), has_sides, graph)


def _child_and_parent(table: Table, free: list[int]) -> list[int] | None:
    """Finds the columns of the child and the parent by their names.

    The child's is named so, or is the column of ids among which the parents occur.
    """
    stems = {i: stem(table.names[i]) for i in free if table.names}
    if not (parents := [i for i in stems if re.search(PARENT, stems[i])]):
        children = [i for i in stems if re.search(CHILD, stems[i])]
        return [*children, *{*free} - {*children}] if (len(children), len(free)) == (1, 2) else None
    parent = min(parents, key=lambda i: len(stems[i]))
    kind, of_parents = re.sub(PARENT, "", stems[parent]), table.sample(parent)

    def rank(column: int) -> tuple[bool, bool, int]:
        rest, ids = re.sub(CHILD, "", stems[column]), table.sample(column)
        fits = rest in ("", "name", kind)
        return fits and rest != stems[column], fits, len(ids) + len(ids & of_parents)

    others = [i for i in stems if i not in parents][:20]
    return [max(others, key=rank), parent] if others else None


def _first_ends(
    table: Table, free: list[int], is_bipartite: bool, sides: list[int] | None
) -> list[int]:
    """The first two columns, unless a table of more columns may have another shape."""
    if len(free) < 3 or table.format:
        return free[:2] if len(free) > 1 else [0, 1]
    other = _other_shape(table, free)
    if rival := not (other or is_bipartite) and (sides or _other_ends(table, free)):
        other = f"a table whose ends are the columns {' and '.join(map(table.name, rival))}"
    if other:
        raise ValueError(
            f"{table.path} may be {other}. It must have a row for each edge. If it does, say which "
            "columns are the two ends with --source and --target, or head them source and target"
        )
    return free[:2]


def _other_shape(table: Table, columns: list[int]) -> str | None:
    """Says what the table looks like, if that is not a row for each edge."""
    rows = table.fetch(f"SELECT count(*) FROM (FROM {table.rows} LIMIT {table.count + 2})")[0][0]
    first, last = ([row.cells[i] for i in columns] for row in (table.head[0], table.head[-1]))
    rows -= first == [*map(str, range(len(columns)))] and rows > 2  # a data frame's header
    kinds = {(is_number(cell), cell.isdecimal()) for cell in last}
    is_unnamed = all(table.names[i].isdecimal() for i in columns if table.names)
    if rows == 2 and len(kinds) == 1 and is_unnamed:
        return "an edge_index, with a column for each edge"
    # Three or four weighted edges are square too, but seldom end in a diagonal's 0.
    is_square = table.count - rows in (0, 1) and all(map(is_number, last[1:]))
    is_binary = {row.cells[i] for row in table.head for i in columns} <= {"0", "1"}
    if rows > 2 and (is_binary or (is_square and (rows > 4 or not last[-1].strip("0.e+")))):
        return "an adjacency matrix"
    has_spaces = table.file and table.file.delimiter == " " and not table.dialect.delimiter
    if not table.names and len({row.filled[-1] for row in table.head}) > (1 if has_spaces else 2):
        return "a list of each node's neighbours, or of names with spaces: its rows vary in length"
    return None


def _other_ends(table: Table, columns: list[int]) -> list[int] | None:
    """Returns two columns that share far more ids than the first two do, if there are such.

    The two ends of a graph have ids in common. A weight may equal an id, but only by chance.
    """
    ids = {i: table.sample(i) for i in columns[:3]}
    share = {
        (i, j): len(ids[i] & ids[j]) / len(ids[i] | ids[j] or [0]) for i, j in combinations(ids, 2)
    }
    first, best = (columns[0], columns[1]), max(share, key=share.__getitem__)
    both = ids[best[0]] & ids[best[1]]
    is_telling = (len(both) > 2 and share[best] > 0.25) or not all(map(is_number, both))
    return [*best] if share[best] > 2 * share[first] and is_telling else None
