"""A file of edges as it stands: each row is kept, with its direction and its own weight."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fmgnn_fast.io import ambiguities, ids
from fmgnn_fast.io.edge_file import open_edges
from fmgnn_fast.io.id_arrays import EdgeList
from fmgnn_fast.io.layout import Dialect, Layout
from fmgnn_fast.io.split_column import read_split
from fmgnn_fast.io.tables import connect

NO_IDS = pa.array([], pa.large_string())


def read_edge_list(
    path: Path,
    layout: Layout,
    dialect: Dialect,
    listed: pa.LargeStringArray = NO_IDS,
    listed_in: str = "",
    nodes: Path | None = None,
    users: int | None = None,
) -> tuple[EdgeList, Layout]:
    """The edges, and the layout with what the file settled.

    The ids begin with those `listed`, in the file `nodes` or by a model. With `listed_in`, which
    says where that is, any other id is an error. A bipartite model also gives its `users`.
    """
    with connect() as database:
        ids.add(database, listed, np.arange(len(listed)))
        table, columns, weight = open_edges(database, path, layout, dialect, bool(listed_in))
        sides = [columns[:1], columns[1:]] if layout.bipartite else [columns]
        unlisted = [] if listed_in else [ids.unlisted(table, side) for side in sides]
        users = len(unlisted[0]) if len(unlisted) == 2 else users
        all_ids = pa.concat_arrays([listed, *unlisted])
        ids.add(database, all_ids[len(listed) :], np.arange(len(listed), len(all_ids)))
        ends, weights = ids.look_up(table, columns, listed_in, weight, users)
        split = read_split(table, table.column(layout.edge_split)) if layout.edge_split else None
        edges = EdgeList(all_ids, ends, weights, users, split)
        if nodes or not listed_in:  # a model's ids were checked in training
            ambiguities.check_ids(table, all_ids, len(listed), ends, nodes, users or 0)
    if layout.source is layout.target is None and columns != layout.plain_ends(table.names):
        layout = replace(layout, source=table.name(columns[0]), target=table.name(columns[1]))
    return edges, replace(layout, edge_header=table.names)
