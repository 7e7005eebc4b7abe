"""What is readable in a graph's files, but may not be what their author meant."""

import logging
import unicodedata
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.io.tables import COMMENT, Table, is_parquet

_log = logging.getLogger("fmgnn_fast")
_PLAIN = "nfc_normalize(trim({}))"  # SQL for a text as it looks


def check_delimiter(table: Table) -> None:
    """`a, b` may hold the id ` b`, and `a|x,b|y` may be two cells or three."""
    rows = [row.cells for row in table.head if len(row.filled) > 1]
    if not table.is_text or table.dialect.delimiter or not rows:
        return
    if all(cells[1].startswith(" ") for cells in rows):
        raise ValueError(
            f"in {table.path}, the second cell of every row begins with a space, as in "
            f"{rows[-1][1]!r}: say what parts the cells, as in --delimiter ', '"
        )
    for mark in ",;|\t":
        if all(mark in "".join(cells) for cells in rows):
            raise ValueError(
                f"in {table.path}, every row has {mark!r} inside a cell: say what parts the "
                "cells, as in --delimiter ';' or --delimiter tab"
            )


def check_distinct(
    database: duckdb.DuckDBPyConnection, table: Table, ids: pa.LargeStringArray, rows: np.ndarray
) -> None:
    database.register("listed", pa.table({"id": ids, "row": rows}))
    query = "SELECT id, min(row), max(row) FROM listed GROUP BY id HAVING count(*) > 1"
    for name, first, last in database.execute(f"{query} ORDER BY 2 LIMIT 1").fetchall():
        raise table.error(last, f"the id {name!r} is also in row {table.shown_row(first)}")


def check_hash_marks(
    ids: pa.LargeStringArray, listed: int, ends: np.ndarray, edges: Path, nodes: Path | None
) -> None:
    """`#3,4` may be an edge that was commented out, unless the id `#3` is met elsewhere too."""
    marked = np.flatnonzero(pc.match_substring_regex(ids, "^[#%]").to_numpy(zero_copy_only=False))
    if not len(marked):
        return
    is_source, is_target = (np.isin(marked, side) for side in ends)
    is_met_twice = is_target | (is_source & (marked < listed))
    like_comment = pc.match_substring_regex(ids.take(marked), COMMENT)
    for node in marked[~is_met_twice | like_comment.to_numpy(zero_copy_only=False)]:
        path = nodes if nodes is not None and node < listed else edges
        if not is_parquet(path):
            raise ValueError(
                f"in {path}, a row that begins with {ids[node].as_py()!r} could be a comment or "
                "data: pass --comments or --no-comments"
            )


def alike_id(database: duckdb.DuckDBPyConnection, text: str) -> str | None:
    query = f"SELECT min(id) FROM nodes WHERE {_PLAIN.format('id')} = {_PLAIN.format('?')}"
    return database.execute(query, [text]).fetchall()[0][0]


def warn_of_alike_ids(database: duckdb.DuckDBPyConnection) -> None:
    """Ids are kept as they were given, but a stray space or a loose accent is seldom meant."""
    plain = _PLAIN.format("id")
    query = f"""
        SELECT min(id), max(id) FROM nodes
        WHERE {plain} IN (SELECT {plain} FROM nodes WHERE id != {plain})
        GROUP BY {plain} HAVING count(*) > 1 ORDER BY 1 LIMIT 1"""
    for one, other in database.execute(query).fetchall():
        _log.warning(f"Warning: the ids {one!a} and {other!a} look alike, and are two nodes")


def warn_of_alike_labels(labels: list[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().strip(" ."), label)
        if first != label:
            _log.warning(
                f"Warning: the labels {first!a} and {label!a} look alike, and are two classes"
            )
            return


def warn_of_some(ids: pa.Array, where: str) -> None:
    if len(ids):
        _log.warning(f"Warning: ids {where}: {len(ids):,}, such as {ids[-1].as_py()!r}")
