"""A file of edges as it stands: each row is kept, with its direction and its own weight."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files import ambiguities, ids
from fmgnn_fast.app.files.copies import check_copies
from fmgnn_fast.app.files.edge_file import open_edges
from fmgnn_fast.app.files.id_arrays import NO_IDS, EdgeList
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.files.names import MISSING, PARENT, category, stem
from fmgnn_fast.app.files.split_column import read_split
from fmgnn_fast.app.files.tables import Table, connect, literal
from fmgnn_fast.app.processes.division import ALONE, Division


def read_edge_list(
    path: Path,
    layout: Layout,
    dialect: Dialect,
    listed: pa.LargeStringArray = NO_IDS,
    listed_in: str = "",
    nodes: Path | None = None,
    users: int | None = None,
    is_of_a_model: bool = False,
    division: Division = ALONE,
) -> tuple[EdgeList, Layout]:
    """The edges, and the layout with what the file settled.

    The ids begin with those `listed`, in the file `nodes` or by a model. With `listed_in`, which
    says where that is, any other id is an error. A bipartite model also gives its `users`, and
    new users then stand between those and its items. Every process gets all the ids, and its share
    of the rows.
    """
    with connect() as database:
        ids.add(database, listed, np.arange(len(listed)))
        knows_all_ids = bool(listed_in) or is_of_a_model
        file = division.each(partial(open_edges, database, path, layout, dialect, knows_all_ids))
        table, columns, weight = file[:3]
        has_sides = file.has_sides and layout.bipartite is None
        if has_sides and nodes and layout.source is layout.target is None:
            columns.sort()  # in one graph with --nodes, the first column is the source
        part = table.find(layout.edge_split)
        table.report(source=columns[:1], target=columns[1:], weight=[weight], split=[part])
        bipartite = layout.bipartite or (has_sides and not nodes)
        no_parent, word = _roots(table, columns, layout.is_hierarchy)
        sides = [columns[:1], columns[1:]] if bipartite else [columns]
        among = [f"place {side} {users}" for side in ("<", ">=")] if users else ["true"] * 2
        unlisted = [] if listed_in else [*map(partial(ids.unlisted, table), sides, among)]
        if no_parent:
            table.leave_out(no_parent)
            unlisted = [side.filter(pc.not_equal(side, word)) for side in unlisted]
        has_new = any(map(len, unlisted))
        if len(unlisted) == 2:
            listed, items = listed[: users or 0], listed[users or 0 :]
            users, unlisted = len(listed) + len(unlisted[0]), [unlisted[0], items, unlisted[1]]
            database.execute(f"DELETE FROM nodes WHERE place >= {len(listed)}")
        all_ids = pa.concat_arrays([listed, *unlisted]) if unlisted else listed
        ids.add(database, all_ids[len(listed) :], np.arange(len(listed), len(all_ids)))
        check_copies(path, division)
        division.check_same("files", lambda: len(all_ids))
        ends, weights = ids.look_up(table, columns, listed_in, weight, users, division)
        if has_sides and nodes and ids.occurring(ends, len(all_ids), division).all(0).any():
            raise ValueError(
                f"{path} has two sides with ids of their own, and {nodes} cannot tell those apart. "
                "Leave out --nodes or, if an id is the same node on both sides, pass --no-bipartite"
            )
        split = None if part is None else read_split(table, part, division)
        if nodes or has_new:  # a model's ids were checked in training
            ambiguities.check_ids(table, all_ids, len(listed), ends, nodes, users or 0, division)
    names = table.name(columns[0]), table.name(columns[1])
    edges = EdgeList(all_ids, ends, weights, users, split, None if file.is_oriented else names)
    return edges, with_ends(layout, table, columns)


def with_ends(layout: Layout, table: Table, ends: list[int]) -> Layout:
    """Returns the layout with the table's header, and its ends unless they go without saying."""
    header = [] if table.file and table.file.columns else table.names
    if layout.source is layout.target is None and ends != layout.plain_ends(header):
        layout = replace(layout, source=table.name(ends[0]), target=table.name(ends[1]))
    return replace(layout, edge_header=header)


def _roots(table: Table, ends: list[int], is_hierarchy: bool) -> tuple[str, str]:
    """Returns SQL for the rows that have no parent, and the file's word for "no parent"."""
    named = [i for i in ends if table.names and re.search(PARENT, stem(table.names[i]))]
    if not (named or is_hierarchy):
        return "", ""
    ends = ends[::-1] if named == ends[:1] else ends
    # For the sake of a root's missing parent, pandas writes all other parents as floats.
    are_floats = [all(re.fullmatch(r"(\d+\.0)?", r.cells[i]) for r in table.head) for i in ends]
    table.floats.update(ends[1:] if are_floats == [False, True] else ())
    child, parent = map(table.id, ends)
    parents = f"SELECT {parent} FROM {table.rows} WHERE {parent} IS NOT NULL"
    # `NA` is a name, unless every other parent has a row of its own.
    tops = table.fetch(f"{parents} EXCEPT SELECT {child} FROM {table.rows} LIMIT 2")
    is_marker = len(tops) == 1 and category(tops[0][0]) in {*MISSING, "-1"}
    word = tops[0][0] if is_marker and len(table.sample(ends[1])) > 1 else ""
    is_root = f"coalesce({parent}, '') IN ('', {literal(word)})"
    # Without a header, a lone cell may be a title.
    return is_root if named else f"{is_root} AND {child} IN ({parents})", word
