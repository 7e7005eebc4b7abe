"""A graph from its files, and pairs or ids of a graph that has been read."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset, labelled
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import ids
from fmgnn_fast.app.files.copies import check_copies
from fmgnn_fast.app.files.edge_file import open_edges
from fmgnn_fast.app.files.edge_list import read_edge_list
from fmgnn_fast.app.files.id_arrays import NO_IDS
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.files.names import SPLITS, excerpt
from fmgnn_fast.app.files.node_file import NodeFile, Nodes
from fmgnn_fast.app.files.tables import connect, log
from fmgnn_fast.app.files.text_file import COMMENT
from fmgnn_fast.app.processes.division import ALONE, Division

_DEFAULT_LAYOUT, _DEFAULT_DIALECT = Layout(), Dialect()
_MANY = 20


def read_graph(
    edges: Path,
    nodes: Path | None = None,
    layout: Layout = _DEFAULT_LAYOUT,
    dialect: Dialect = _DEFAULT_DIALECT,
    *,
    directed: bool = False,
    model_ids: pa.LargeStringArray | None = None,
    users: int | None = None,
    to_learn_links: bool = False,
    division: Division = ALONE,
) -> Dataset:
    """Reads a file of edges, and one of nodes if there is one.

    The nodes are those with features, or else all that either file names. With `model_ids`, they
    are those and any new ones of the edges. `users` is how many of those are users, if the layout
    is bipartite. With a division, each process keeps only its share of the edges and features.
    """
    listed, listed_in = Nodes(NO_IDS), ""
    if model_ids is not None:
        listed, nodes = Nodes(model_ids), None
    if nodes:
        linked = partial(_some_ids, edges, layout, dialect.of("edges"))
        with connect() as database:
            given = database, nodes, layout, dialect.of("nodes")
            file = division.each(lambda: NodeFile(*given, linked=linked))
            check_copies(nodes, division)
            listed, name = division.each(partial(file.read, division)), file.table.name
        layout = replace(
            layout,
            features=[*map(name, file.features.columns)],
            encodings=[encoding for _, encoding in file.features.encodings],
            node_header=file.table.names,
        )
        layout = replace(layout, id=name(file.id)) if file.id else layout
        listed_in = f"column {name(file.id)} of {nodes}" if layout.features else ""
    (all_ids, ends, weights, users, split, _), layout = read_edge_list(
        edges,
        layout,
        dialect.of("edges"),
        listed.ids,
        listed_in,
        nodes,
        users,
        model_ids is not None,
        division,
    )
    is_source, is_target = ids.occurring(ends, len(all_ids), division)
    is_end = is_source | is_target
    if model_ids is not None and len(all_ids) > len(model_ids):
        _report_new(all_ids, is_end, division.from_first(lambda: ends[0, 0]), model_ids, edges)
    may_have_sides = to_learn_links and layout.bipartite is users is None
    has_many = shares.total(division, ends.shape[1]) >= _MANY
    if may_have_sides and has_many and not (is_source & is_target).any():
        if nodes:
            raise ValueError(
                f"{edges} has two sides, since no id is at both ends. Leave out --nodes to learn "
                "links between them or, if any two nodes may be linked, pass --no-bipartite"
            )
        # No id is at both ends, so the sources are users and the targets items.
        order, users = np.argsort(is_target, kind="stable"), int(np.sum(~is_target))
        all_ids, ends = all_ids.take(order), np.argsort(order).astype(ends.dtype)[ends]
    layout = replace(layout, bipartite=users is not None)
    topology = Topology.from_edges(ends, weights, len(all_ids), directed, division)
    unlisted = all_ids[len(listed.ids) :]
    if weights is not None and (zeros := shares.total(division, np.sum(weights == 0))):
        log.warning(f"Warning: rows of {edges} that weigh 0 and are no edge: {zeros:,}")
    if nodes:
        if not is_end[: len(listed.ids)].any():
            raise ValueError(
                f"none of the ids in {nodes}, such as {excerpt(all_ids[0].as_py())}, is in "
                f"{edges}, which has {excerpt(unlisted[0].as_py())}: see --id and --source"
            )
        is_alone = topology.degrees == 0
        if directed:
            is_alone &= ~ids.occurring(topology.matrix.indices[None], len(all_ids), division)[0]
        _warn_of(unlisted, f"in {edges} but not in {nodes}")
        _warn_of(all_ids.filter(is_alone), f"in {nodes} but linked to no other")
    data = Dataset(topology, listed.x, ids=all_ids, columns=layout.to_save())
    data.x_origin = listed.x_origin
    data = with_listed_labels(data, listed, len(unlisted))
    if split:
        data.held_links = {name: _chosen_edges(ends, split[name], division) for name in SPLITS[1:]}
    data.users = users
    return data


def _chosen_edges(ends: np.ndarray, is_chosen: np.ndarray, division: Division) -> np.ndarray:
    """Returns the chosen edges of all processes' shares, in the order of the file."""
    if division.is_alone:
        return ends[:, is_chosen]
    turns = division.rank + division.count * torch.from_numpy(np.flatnonzero(is_chosen))
    chosen = division.joined(torch.from_numpy(ends[:, is_chosen].T))
    return chosen[division.joined(turns).argsort()].numpy().T


def with_listed_labels(data: Dataset, listed: Nodes, unlisted: int = 0) -> Dataset:
    """Gives the data a table's labels and split, and then so many rows that have neither."""
    masks = {name: np.pad(mask, (0, unlisted)) for name, mask in (listed.masks or {}).items()}
    if masks and not masks["train"].any():  # then it is what the other parts leave
        del masks["train"]
    return labelled(data, [label.padded(unlisted) for label in listed.labels], masks)


def _some_ids(edges: Path, layout: Layout, dialect: Dialect) -> set[str]:
    """Returns a sample of the edges' ids, by which the column of the nodes' ids is recognised.

    Any error is left to the full reading, which knows the nodes and so can judge a header.
    """
    for header in (dialect.header, True):
        with suppress(ValueError), connect() as database:
            table, ends, *_ = open_edges(
                database, edges, layout, replace(dialect, header=header), False
            )
            return table.sample(ends[0]) | table.sample(ends[1])
    return set()


def _report_new(
    all_ids: pa.Array, is_end: np.ndarray, first_end: int, known: pa.Array, edges: Path
) -> None:
    """Says which ids a model lacks, since they may be slips. A file with no other is refused."""
    is_new = ~pc.is_in(all_ids, known).to_numpy(zero_copy_only=False)
    if is_new[is_end].all():
        raise ValueError(
            f"none of the ids in {edges}, such as {excerpt(all_ids[first_end].as_py())}, is in "
            f"the model, which has ids such as {excerpt(known[0].as_py())}"
        )
    where = f"in {edges} that are new to the model, and are judged by their neighbours"
    _warn_of(all_ids.filter(is_new), where)


def _warn_of(some: pa.Array, where: str) -> None:
    if len(some):
        log.warning(f"Warning: ids {where}: {len(some):,}, such as {excerpt(some[-1].as_py())}")


def read_nodes_of(
    path: Path,
    known: pa.LargeStringArray,
    layout: Layout,
    dialect: Dialect,
    users: int | None = None,
) -> Tensor:
    """Reads ids as node numbers: `[2, P]` from a file of pairs, and otherwise `[1, P]`."""
    if dialect.comments is None and pc.any(pc.match_substring_regex(known, COMMENT)).as_py():
        dialect = replace(dialect, comments=False)
    with connect() as database:
        ids.add(database, known, np.arange(len(known)))
        if dialect.file == "pairs":
            table, columns, *_ = open_edges(database, path, layout, dialect, knows_all_ids=True)
            table.report(source=columns[:1], target=columns[1:])
        else:
            file = NodeFile(
                database, path, replace(layout, features=(), encodings=()), dialect, known
            )
            table, columns = file.table, [file.id]
        return torch.from_numpy(ids.look_up(table, columns, "the graph", users=users)[0]).long()
