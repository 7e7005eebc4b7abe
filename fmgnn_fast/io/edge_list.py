"""A file of edges as it stands: each row is kept, with its direction and its own weight."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fmgnn_fast.io import ambiguities, ids
from fmgnn_fast.io.edge_file import open_edges
from fmgnn_fast.io.layout import Dialect, Layout
from fmgnn_fast.io.tables import connect

NO_IDS = pa.array([], pa.large_string())


class EdgeList(NamedTuple):
    ids: pa.LargeStringArray
    ends: np.ndarray  # [2, E]: places in `ids`
    weights: np.ndarray | None


def read_edge_list(
    path: Path,
    layout: Layout,
    dialect: Dialect,
    listed: pa.LargeStringArray = NO_IDS,
    listed_in: str = "",
    nodes: Path | None = None,
) -> tuple[EdgeList, Layout]:
    """The edges, and the layout with what the file settled.

    The ids begin with those `listed`, in the file `nodes` or by a model. With `listed_in`, which
    says where that is, any other id is an error.
    """
    with connect() as database:
        ids.add(database, listed, np.arange(len(listed)))
        table, columns, weight = open_edges(database, path, layout, dialect, bool(listed_in))
        unlisted = NO_IDS if listed_in else ids.unlisted(table, columns)
        ids.add(database, unlisted, len(listed) + np.arange(len(unlisted)))
        edges = EdgeList(
            pa.concat_arrays([listed, unlisted]), *ids.look_up(table, columns, listed_in, weight)
        )
        if nodes or not listed_in:  # a model's ids were checked in training
            ambiguities.check_ids(table, edges.ids, len(listed), edges.ends, nodes)
    if layout.source is layout.target is None and columns != layout.plain_ends(table.names):
        layout = replace(layout, source=table.name(columns[0]), target=table.name(columns[1]))
    return edges, replace(layout, edge_header=table.names)
