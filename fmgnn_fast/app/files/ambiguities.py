"""Ids that are readable, but may not be what their author meant."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fmgnn_fast.app.files.names import ENDS, MISSING, category, excerpt
from fmgnn_fast.app.files.tables import Table, is_parquet
from fmgnn_fast.app.files.text_file import COMMENT
from fmgnn_fast.app.processes.division import ALONE, Division

# SQL for a text as it looks: 2.0 and 1e+05 as whole numbers, and without outer or no-break
# spaces, or loose accents.
_IS_FLOAT = r"regexp_matches({0}, '^-?\d+(\.0+|(\.\d+)?[eE]\+\d+)$')"
LOOKS = f"""CASE WHEN {_IS_FLOAT} THEN coalesce(try_cast({{0}}::DOUBLE AS BIGINT)::TEXT, {{0}})
    ELSE nfc_normalize(trim(replace({{0}}, chr(160), ' '))) END"""
_MANY = 20


def check_ids(
    edges: Table,
    ids: pa.LargeStringArray,
    listed: int,
    ends: np.ndarray,
    nodes: Path | None,
    users: int,
    division: Division = ALONE,
) -> None:
    """Refuses ids that are probably mistakes, such as a footer or two spellings of one id.

    The first `listed` ids come from the table of nodes, and the others from the edges. `ends` is
    this process's share of those.
    """

    def matching(pattern: str) -> np.ndarray:
        return np.flatnonzero(pc.match_substring_regex(ids, pattern, ignore_case=True))

    def rows_where(mask: np.ndarray | np.bool_) -> int:
        return int(division.total(torch.tensor(np.count_nonzero(mask))))

    def are_among(nodes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return division.total(torch.from_numpy(np.isin(nodes, cells)).int()).numpy() > 0

    refuse = partial(_refuse, edges)
    check_spelling(edges, listed, users)
    names = [name for name in (*edges.names[:20], *sum(ENDS, ())) if name.isidentifier()]
    if len(named := matching(f"^({'|'.join(names)})$")) > 1 and named[0] >= listed:
        is_source, is_target = np.isin(ends, named)
        are_in_pairs = rows_where(is_source) and not rows_where(is_source != is_target)
        if are_in_pairs and edges.dialect.header is not False:
            refuse(
                f"a second header, {ids.take(named).to_pylist()}. Give joined files the same one"
            )
    # Nothing but the edges vouches for an unlisted id, and a footer or a missing value is one too.
    own = np.arange(listed, len(ids))
    texts = np.setdiff1d(own, matching(r"^-?\d[-+\d.eE]*$"), assume_unique=True)
    if 0 < 2 * len(texts) < len(own):
        is_stray = len(own) > _MANY and rows_where(np.isin(ends, texts).any(0)) == 1
        for text in ids.take(texts).to_pylist():
            if is_stray or category(text) in MISSING:
                refuse(f"the id {excerpt(text)} among numbers. If it is no node, delete its rows")
    for node in np.intersect1d(own, matching(r"^[\[({][^\])}]*$"), assume_unique=True)[:1]:
        refuse(f"the id {excerpt(ids[node].as_py())}, which begins a list. Delete the brackets")
    footers = matching(r"^((grand )?total|sum):?$|^```")
    for node in footers[~are_among(footers, ends)] if len(footers) else ():
        refuse(f"no edge of the id {excerpt(ids[node].as_py())}. If its row is a footer, delete it")
    # `#3,4` may be an edge that was commented out, unless the id `#3` is met elsewhere too.
    if edges.dialect.comments is None and len(marked := matching("^[#%]")):
        is_source, is_target = (are_among(marked, side) for side in ends)
        is_met_twice = is_target | (is_source & (marked < listed))
        for node in marked[~is_met_twice | np.isin(marked, matching(COMMENT))]:
            if not is_parquet(path := nodes if nodes and node < listed else edges.path):
                raise ValueError(
                    f"in {path}, a row that begins with {excerpt(ids[node].as_py())} could be a "
                    "comment or data: pass --comments or --no-comments"
                )


def check_spelling(table: Table, listed: int, users: int = 0) -> None:
    """Refuses two ids of the database that only look alike, unless both are among the `listed`."""
    looks = LOOKS.format("id")
    query = f"""
        SELECT min(id), max(id) FROM nodes
        WHERE {looks} IN (SELECT {looks} FROM nodes WHERE id != {looks})
        GROUP BY {looks}, place < {users} HAVING count(*) > 1 AND max(place) >= {listed}
        ORDER BY 1 LIMIT 1"""
    for one, other in table.fetch(query):
        both = f"{one[:60]!a} and {other[:60]!a}"
        _refuse(table, f"one or both of the ids {both}. Write one node in one way")


def _refuse(table: Table, cause: str) -> None:
    if not table.dialect.exact_ids:
        raise ValueError(f"{table.path} has {cause}. To take the ids as they are, pass --exact-ids")
