"""Each node's nearest nodes, other than itself and those it is linked to."""

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fmgnn_fast.data import spill
from fmgnn_fast.data.topology import Topology
from fmgnn_fast.training.network import Network


def nearest_unlinked(
    network: Network, points: Tensor, topology: Topology, nodes: np.ndarray, count: int
) -> Tensor:
    """Pairs `[2, P]`, by node and then by distance. The search is exact, so N² for all nodes."""
    linked = topology.either_way()
    # Enough candidates even if all of a node's links are among them; rounded up to form groups.
    enough = np.diff(linked.indptr)[nodes].astype(np.int64) + 1 + count
    widths = np.minimum(2 ** np.ceil(np.log2(enough)), topology.num_nodes).astype(np.int64)
    found = [np.empty((2, 0), np.int64)]  # a place in `nodes`, and a target
    bar = tqdm(total=len(nodes), unit="node", delay=5, disable=None)  # on a terminal, if it is slow
    for width in map(int, np.unique(widths)):
        group = torch.from_numpy(np.flatnonzero(widths == width))
        for places in map(Tensor.numpy, group.split(spill.rows_per_slice(width))):
            sources = nodes[places]
            targets = network.likeliest_links(points, points[sources], width).cpu().numpy()
            known = linked[np.repeat(sources, width), targets.ravel()].reshape(targets.shape)
            new = (known == 0) & (targets != sources[:, None])
            rows, columns = np.nonzero(new & (new.cumsum(1) <= count))
            found.append(np.stack([places[rows], targets[rows, columns]]))
            bar.update(len(places))
    bar.close()
    places, targets = np.concatenate(found, 1)
    order = np.argsort(places, kind="stable")
    return torch.from_numpy(np.stack([nodes[places[order]], targets[order]]))
