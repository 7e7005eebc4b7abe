"""A file of edges as it stands: each row is kept, with its direction and its own weight."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fmgnn_fast.io import ambiguities, ids
from fmgnn_fast.io.edge_file import open_edges
from fmgnn_fast.io.layout import Dialect, Layout
from fmgnn_fast.io.tables import connect


class EdgeList(NamedTuple):
    ids: pa.LargeStringArray
    ends: np.ndarray  # [2, E]: places in `ids`
    weights: np.ndarray | None


def read_edge_list(path: Path, layout: Layout, dialect: Dialect) -> EdgeList:
    with connect() as database:
        table, columns, weight = open_edges(database, path, layout, dialect.of("edges"), False)
        names = ids.unlisted(table, columns)
        ids.add(database, names, np.arange(len(names)))
        ends, weights = ids.look_up(table, columns, "", weight)
        ambiguities.check_ids(table, names, 0, ends, None)
    return EdgeList(names, ends, weights)
