"""A graph from its files, and pairs or ids of a graph that has been read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from fmgnn_fast.data.dataset import NO_LABEL, SPLITS, Dataset
from fmgnn_fast.data.topology import Topology
from fmgnn_fast.io import ambiguities, ids, writing
from fmgnn_fast.io.edge_file import open_edges
from fmgnn_fast.io.edge_list import NO_IDS, read_edge_list
from fmgnn_fast.io.layout import Dialect, Layout
from fmgnn_fast.io.node_file import NodeFile, Nodes
from fmgnn_fast.io.tables import connect, log
from fmgnn_fast.io.text_file import COMMENT

_DEFAULT_LAYOUT, _DEFAULT_DIALECT = Layout(), Dialect()
_MODEL = "the model, which has embeddings only for the nodes that it was trained on"


def read_graph(
    edges: Path,
    nodes: Path | None = None,
    layout: Layout = _DEFAULT_LAYOUT,
    dialect: Dialect = _DEFAULT_DIALECT,
    *,
    directed: bool = False,
    only_ids: pa.LargeStringArray | None = None,
    users: int | None = None,
    to_learn_links: bool = False,
) -> Dataset:
    """The nodes are `only_ids`, or those with features, or else all that either file names.

    `users` is how many of `only_ids` are users, if the layout is bipartite.
    """
    listed, listed_in = Nodes(NO_IDS), ""
    if only_ids is not None:
        listed, listed_in, nodes = Nodes(only_ids), _MODEL, None
    if nodes:
        with connect() as database:
            file = NodeFile(database, nodes, layout, dialect.of("nodes"))
            listed, name = file.read(), file.table.name
        layout = replace(
            layout,
            features=[*map(name, file.features.columns)],
            encodings=[encoding for _, encoding in file.features.encodings],
            node_header=file.table.names,
        )
        layout = replace(layout, id=name(file.id)) if file.id else layout
        listed_in = f"column {name(file.id)} of {nodes}" if layout.features else ""
    (all_ids, ends, weights, users, split), layout = read_edge_list(
        edges, layout, dialect.of("edges"), listed.ids, listed_in, nodes, users
    )
    if to_learn_links and users is None:
        ambiguities.warn_of_two_sides(edges, layout.edge_header, ends)
    topology = Topology.from_edges(ends, weights, len(all_ids), directed)
    unlisted = all_ids[len(listed.ids) :]
    if weights is not None and (zeros := np.count_nonzero(weights == 0)):
        log.warning(f"Warning: rows of {edges} that weigh 0 in float32 and are no edge: {zeros:,}")
    if nodes:
        if ends.min() >= len(listed.ids):
            raise ValueError(
                f"none of the ids in {nodes}, such as {all_ids[0].as_py()!r}, is in {edges}, which "
                f"has {unlisted[0].as_py()!r}: see --id, --source and --target"
            )
        is_alone = topology.degrees == 0
        if directed:
            is_alone[topology.matrix.indices] = False
        if listed.labels and listed.y is not None:
            ambiguities.warn_of_labels(listed.labels, int((listed.y >= 0).sum()))
        ambiguities.warn_of_some(unlisted, f"in {edges} but not in {nodes}")
        ambiguities.warn_of_some(all_ids.filter(is_alone), f"in {nodes} but linked to no other")
    y = None if listed.y is None else np.append(listed.y, np.full(len(unlisted), NO_LABEL))
    data = Dataset(topology, listed.x, y, all_ids, listed.labels, layout.to_save(), listed.x_origin)
    if listed.masks:
        data.masks = {name: np.pad(mask, (0, len(unlisted))) for name, mask in listed.masks.items()}
        if not data.masks["train"].any():  # then it is what the other parts leave
            del data.masks["train"]
    if split:
        data.held_links = {name: ends[:, split[name]] for name in SPLITS[1:]}
    data.users = users
    return data


def read_nodes_of(
    path: Path,
    known: pa.LargeStringArray,
    layout: Layout,
    dialect: Dialect,
    users: int | None = None,
) -> Tensor:
    """The numbers of the nodes in a file: `[2, P]` if it is the file of pairs, or else `[1, P]`."""
    if dialect.comments is None and pc.any(pc.match_substring_regex(known, COMMENT)).as_py():
        dialect = replace(dialect, comments=False)
    with connect() as database:
        ids.add(database, known, np.arange(len(known)))
        if dialect.file == "pairs":
            table, columns, _ = open_edges(database, path, layout, dialect, knows_all_ids=True)
        else:
            file = NodeFile(
                database, path, replace(layout, features=(), encodings=()), dialect, known
            )
            table, columns = file.table, [file.id]
        # An id is also found with the apostrophe that our own CSV files put before a formula.
        escaped = writing.as_text(known)
        is_ours = table.file and table.names in writing.PAIR_HEADERS
        is_alias = pc.not_equal(escaped, known) if is_ours else pc.invert(pc.is_in(escaped, known))
        database.register("aliases", pa.table({"id": (aliases := escaped.filter(is_alias))}))
        database.execute("DELETE FROM nodes WHERE id IN (FROM aliases)")
        ids.add(database, aliases, np.flatnonzero(is_alias))
        return torch.from_numpy(ids.look_up(table, columns, "the graph", users=users)[0]).long()
