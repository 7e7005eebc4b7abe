"""Which nodes of a graph a model knows, and learned inputs for the others."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.hops import hop_slices
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.processes.division import ALONE, Division

UNKNOWN = -1
_MOST_STEPS = 16  # from a known node; farther ones count as unconnected


def old_numbers(
    data: Dataset, nodes: int, users: int | None, ids: pa.LargeStringArray | None
) -> np.ndarray:
    """Returns each node's number among a model's `nodes`, of which so many are `users`, or UNKNOWN.

    In a graph without ids, the new nodes follow the old ones: in a bipartite one, on each side.
    """
    ids = id_arrays.numbers(nodes) if ids is None else ids
    sides = [(0, data.num_nodes, 0, nodes)]
    if users is not None and data.users is not None:
        sides = [(0, data.users, 0, users), (data.users, data.num_nodes, users, nodes)]
    numbers = np.full(data.num_nodes, UNKNOWN)
    for first, end, old_first, old_end in sides:
        if data.ids is not None:
            places = pc.index_in(data.ids[first:end], ids[old_first:old_end])
            numbers[first:end] = pc.add(places, old_first).fill_null(UNKNOWN).to_numpy()
        elif end - first < old_end - old_first:
            raise ValueError(
                f"the model has learned embeddings for {old_end - old_first:,} nodes, and the "
                f"graph has {end - first:,}: keep the old nodes' numbers, and add new ones after"
            )
        else:
            numbers[first : first + old_end - old_first] = np.arange(old_first, old_end)
    return numbers


def vectors(
    table: Tensor, numbers: np.ndarray, topology: Topology, of_table: Division = ALONE
) -> Tensor:
    """Returns a row of the `table` for a known node, and its neighbours' mean for a new one.

    New nodes are reached step by step from the known ones. The rest get the mean of the table.
    The table is divided as `of_table` says, and the result as the graph is.
    """
    learned, is_set, division = table.detach().cpu(), numbers != UNKNOWN, topology.division
    nodes, width, first = topology.own_nodes(), learned.shape[1], 0
    found = np.empty((len(nodes), width), np.float32)
    for part in shares.even_slices(of_table, numbers[nodes].clip(0), width):
        found[first : (first := first + len(part))] = shares.table_rows(of_table, learned, part)
    found[~is_set[nodes]] = 0
    linked = topology.either_way()

    def sums(part: np.ndarray) -> np.ndarray:
        rows = linked.matrix[division.place(part)].astype(np.float32)
        table, places = shares.holding(division, torch.from_numpy(found), rows.indices)
        rows = sparse.csr_array((rows.data, places.numpy(), rows.indptr), (len(part), len(table)))
        return rows @ table.numpy()

    for _ in range(_MOST_STEPS):
        waiting = np.flatnonzero(~is_set[nodes])
        totals = linked.matrix[waiting].astype(np.float32) @ is_set.astype(np.float32)
        if not shares.anywhere(division, (is_reached := totals > 0).any()):
            break
        reached = waiting[is_reached]
        parts = hop_slices(linked, nodes[reached], width)
        found[reached] = np.concatenate([*map(sums, parts)]) / totals[is_reached, None]
        is_set[nodes[reached]] = True
        is_set = shares.anywhere(division, is_set)
    total = shares.total(of_table, learned.numpy().sum(0, dtype=float))
    found[~is_set[nodes]] = total / shares.total(of_table, len(learned))
    return torch.from_numpy(found)
