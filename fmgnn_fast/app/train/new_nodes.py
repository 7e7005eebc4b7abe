"""Which nodes of a graph a model knows, and learned inputs for the others."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import id_arrays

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


def vectors(table: Tensor, numbers: np.ndarray, topology: Topology) -> Tensor:
    """Returns a row of the `table` for a known node, and its neighbours' mean for a new one.

    New nodes are reached step by step from the known ones. The rest get the mean of the table.
    """
    learned, is_set = table.detach().cpu().numpy(), numbers != UNKNOWN
    found, waiting = learned[numbers] * is_set[:, None], np.flatnonzero(~is_set)
    for _ in range(_MOST_STEPS):
        rows = topology.either_way()[waiting].astype(np.float32)
        totals = rows @ is_set.astype(np.float32)
        if not (is_reached := totals > 0).any():
            break
        found[waiting[is_reached]] = rows[is_reached] @ found / totals[is_reached, None]
        is_set[waiting[is_reached]], waiting = True, waiting[~is_reached]
    found[waiting] = learned.mean(0)
    return torch.from_numpy(found)
