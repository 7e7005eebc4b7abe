"""A file of triples: a head, a relation and a tail in each row."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files import ambiguities, ids, names
from fmgnn_fast.app.files.copies import check_copies
from fmgnn_fast.app.files.headers import find_header, index_columns
from fmgnn_fast.app.files.id_arrays import Triples
from fmgnn_fast.app.files.layout import Dialect, names_among
from fmgnn_fast.app.files.tables import Database, Row, Table, connect, is_number, literal
from fmgnn_fast.app.files.triple_header import is_header
from fmgnn_fast.app.processes.division import ALONE, Division

Columns = tuple[str | None, str | None, str | None]  # of the head, the relation and the tail
ASKED = -1  # the number of the `?` in a query

_FEW_ROWS = 10  # so few rows need not share any name
_NAME_THE_COLUMNS = (
    "Head the columns head, relation and tail, or say which is which with --source, --relation "
    "and --target"
)


class _File(NamedTuple):
    table: Table
    ends: list[int]
    relation: int


def read_triples(
    path: Path, columns: Columns, dialect: Dialect, known: Triples, division: Division = ALONE
) -> Triples:
    """Reads facts. The names that are `known` keep their numbers, and new ones follow them.

    Every process gets all the names, and its share of the rows.
    """
    with connect() as database:
        table, ends, relation = division.each(
            lambda: _open(database, path, columns, dialect, known)
        )
        check_copies(path, division)
        if known.is_reordered and not (table.names or any(columns)):
            raise ValueError(
                f"{path} has no header, and that of the file before it has an unusual order. "
                f"{_NAME_THE_COLUMNS}"
            )
        entities, (heads, tails) = _numbered(table, ends, known.ids, division)
        listed = len(known.ids)
        ambiguities.check_ids(table, entities, listed, np.stack([heads, tails]), None, 0, division)
        if not dialect.exact_ids and pc.index(entities, "?", listed).as_py() >= 0:
            raise ValueError(
                f"{path} has a ? in place of an entity. Such queries are for predict. To take it "
                "for a name, pass --exact-ids"
            )
        relations, (kinds,) = _numbered(table, [relation], known.relations, division)
        ambiguities.check_spelling(table, len(known.relations))
    order = [ends[0], relation, ends[1]]
    header = [table.names[i] for i in order] if table.names else known.header
    numbers = np.stack([heads, kinds, tails])
    return Triples(entities, relations, numbers, header, order != sorted(order))


def read_queries(path: Path, columns: Columns, dialect: Dialect, known: Triples) -> np.ndarray:
    """Reads triples `[3, Q]` of `known` names, in which one end may be `?`, and is then `ASKED`."""
    with connect() as database:
        table, ends, relation = _open(database, path, columns, dialect, known)
        head, kind, tail = (f"trim({table.id(i)}) = '?'" for i in (ends[0], relation, ends[1]))
        query = f"SELECT row FROM {table.rows} WHERE ({head} AND {tail}) OR {kind} LIMIT 1"
        for (row,) in table.fetch(query):
            raise table.error(row, "a ? stands for the head or for the tail, and for nothing else")
        _list(database, known.ids)
        database.execute(
            f"DELETE FROM nodes WHERE id = '?'; INSERT INTO nodes VALUES ('?', {ASKED})"
        )
        heads, tails = ids.look_up(table, ends, "the embedding's entities")[0]
        _list(database, known.relations)
        (kinds,) = ids.look_up(table, [relation], "the embedding's relations")[0]
    return np.stack([heads, kinds, tails]).astype(np.int64)


def _list(database: Database, known: pa.LargeStringArray) -> None:
    """Makes these the names that cells are looked up in."""
    database.execute("DELETE FROM nodes")
    ids.add(database, known, np.arange(len(known)))


def _numbered(
    table: Table, columns: Sequence[int], known: pa.LargeStringArray, division: Division
) -> tuple[pa.LargeStringArray, np.ndarray]:
    """Returns the known names with the new ones of these columns, and the cells' numbers."""
    _list(table.database, known)
    new = division.each(lambda: ids.unlisted(table, columns))
    ids.add(table.database, new, len(known) + np.arange(len(new)))
    numbers = ids.look_up(table, columns, "", division=division)[0]
    return pa.concat_arrays([known, new]), numbers.astype(np.int64)


def _open(
    database: Database, path: Path, given: Columns, dialect: Dialect, known: Triples
) -> _File:
    _list(database, pa.concat_arrays([known.ids, known.relations]))
    table = Table(database, path, dialect, needs_columns=True)
    if all(len(row.filled) < 3 for row in table.head):
        raise ValueError(
            f"{path} has rows such as {names.excerpt(list(table.head[-1].cells[:-1]))}, and a "
            "triple needs a head, a relation and a tail. Say what separates them with --delimiter"
        )
    expected = [names_among(given, ()), known.header, *_usual_headers(table)]
    table.use_header(find_header(table, 3, expected, lambda row: _is_triple(table, row)), ())
    head, relation, tail = _find_columns(table, given, known.header)
    table.report(head=[head], relation=[relation], tail=[tail])
    return _File(table, [head, tail], relation)


def _recurs(table: Table, row: Row, columns: Sequence[int]) -> bool:
    """Whether one of these cells is a known name, or is in a later row that is no copy of this."""
    cells = ", ".join(literal(row.cells[i].strip()) for i in columns)
    first_three = ", ".join(literal(cell.strip()) for cell in row.cells[:3])
    is_in_row = " OR ".join(f"trim(c{i}) IN ({cells})" for i in columns)
    query = f"""SELECT 1 FROM nodes WHERE id IN ({cells}) UNION ALL SELECT 1 FROM {table.rows}
        WHERE row > {row.number} AND ({is_in_row})
        AND (trim(c0), trim(c1), trim(c2)) != ({first_three}) LIMIT 1"""
    return bool(table.fetch(query))


def _usual_headers(table: Table) -> list[Sequence[str]]:
    """The first rows that name the three roles. Entities may have such names too, as `head`."""
    rows = table.head[:_FEW_ROWS] if table.file else []
    found = [(row, names.find_triple(row.cells)) for row in rows]
    return [row.cells for row, roles in found if roles and _is_header(table, row, roles)]


def _is_header(table: Table, row: Row, roles: list[int]) -> bool | None:
    """Judges a row that has usual names in these columns. In doubt, `--header` decides."""
    others = [other for other in table.head if other.cells != row.cells]
    verdict = is_header(
        [row.cells[i] for i in roles],
        _recurs(table, row, roles[1:2]),
        _recurs(table, row, roles[::2]),
        (other.cells[i] for other in others for i in roles[::2]),
    )
    return table.dialect.header if verdict is None else verdict


def _is_triple(table: Table, row: Row) -> bool:
    if len(row.filled) < 3:
        return False
    if (roles := names.find_triple(row.cells)) and _is_header(table, row, roles) is None:
        cells = names.excerpt([row.cells[i] for i in sorted(roles)])
        choice = table.dialect.advice("--header or --no-header", "header=yes or no")
        raise table.error(row.number, f"{cells} could be a header or a triple: {choice}")
    if _recurs(table, row, [1]) or "?" in row.cells:
        return True
    if re.match("relation|predicate", names.column(row.cells[1])):
        return False
    is_numeric = all(map(is_number, (*row.cells[:3], *table.head[-1].cells[:3])))
    return is_numeric or _recurs(table, row, [0, 1, 2]) or _shares_no_relation(table)


def _shares_no_relation(table: Table) -> bool:
    """In a short file of many relations, a first row with new names is nothing unusual."""
    count = len(table.head)
    return count < _FEW_ROWS and len({row.cells[1] for row in table.head}) == count


def _find_columns(table: Table, given: Columns, earlier: Sequence[str]) -> list[int]:
    """Each column is the given one, or has its earlier or a usual name, or is next in the order."""
    remembered = [i for name in earlier if (i := table.find(None, name)) is not None]
    usual = remembered if len(set(remembered)) == 3 else names.order_of_triple(table.names)
    found = [table.find(name) for name in given]
    if usual and not any(given):
        return usual
    counters = [i for i in index_columns(table) if table.head[0].cells[i].isdecimal()]
    # N-Triples ends each row with a full stop.
    stops = [i for i in range(3, table.count) if all(r.cells[i] == "." for r in table.head)]
    free = [i for i in usual or range(table.count) if i not in (*found, *counters, *stops)]
    if len(free) != found.count(None) and None in found:
        raise ValueError(f"{table.path} has {table.count} columns. {_NAME_THE_COLUMNS}")
    columns = [free.pop(0) if column is None else column for column in found]
    if len(set(columns)) < 3:
        raise ValueError(f"in {table.path}, --source, --relation and --target must differ")
    if table.file and not table.names:
        is_longer = f"{table.text(table.count)} IS NOT NULL"
        for (row,) in table.fetch(f"SELECT row FROM {table.rows} WHERE {is_longer} LIMIT 1"):
            raise table.error(
                row, "it has more cells than the first rows. Quote a name that holds the delimiter"
            )
    if not any(given):
        _check_order(table, columns)
    return columns


def _check_order(table: Table, columns: list[int]) -> None:
    """Refuses a file whose relations seem to stand first or last, as some benchmarks have them.

    The two ends are columns of many names, and share some. The relations are few.
    """
    first, middle, last = map(table.sample, columns)
    for relations, other_end, place in ((last, first, "last"), (first, last, "first")):
        shared = len(middle & other_end)
        has_names = not all(map(is_number, relations))
        is_apart = has_names and not relations & other_end and shared > 1
        if is_apart or 2 * len(relations) < shared:
            raise ValueError(
                f"{table.path} seems to have its relations in the {place} column, and not between "
                f"the head and the tail. {_NAME_THE_COLUMNS}"
            )
