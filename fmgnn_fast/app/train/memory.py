"""Whether a run can fit in memory, said before it is tried."""

from pathlib import Path

import psutil
import torch

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.train.divided_graph import turn_size
from fmgnn_fast.app.train.settings import RIVALS, Settings
from fmgnn_fast.app.train.tasks import count_classes

_FLOAT_BYTES = 4
_EDGE_BYTES, _LINK_EDGE_BYTES = 60, 75
_ATTENTION_EDGE_BYTES = 100  # in each layer
_GIL_EDGE_BYTES = 450  # in each layer
_RIVAL_STATES = {"gil": 9, "h2h-gcn": 5}  # states kept, for each one that a GCN keeps
_COPIES_OF_A_WEIGHT = 5  # itself, its gradient, Adam's two moments and the best epoch's
_COPIES_OF_A_TURN, _REMOTE_NODE_BYTES, _DRAWN_PAIR_BYTES = 6, 64, 48
_DENSE_SCALINGS = ("balanced", "standard", "codes", "rank")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def weight_bytes(data: Dataset, settings: Settings, classes: int) -> int:
    """Estimates what the weights take in training, with this process's share of a divided graph."""
    hidden, readout = settings.hidden, max(settings.hidden, settings.coreset_size)
    nodes = data.division.size(data.num_nodes)
    inputs = data.num_features or (nodes if data.graph_offsets is None else 0)
    weights = hidden * inputs * (1 + settings.input_hops) + (settings.layers - 1) * hidden**2
    weights *= 1 + settings.root_weight
    running_mean = nodes * classes if settings.consistency else 0
    return ((weights + readout * classes) * _COPIES_OF_A_WEIGHT + running_mean) * _FLOAT_BYTES


def full_batch_bytes(data: Dataset, settings: Settings, classes: int) -> int:
    """Estimates a step's peak beyond the graph and the weights, with factors from measured runs.

    Of a divided graph, it counts this process's share.
    """
    is_rival, x, nodes = settings.model in RIVALS, data.x, data.division.size(data.num_nodes)
    copies = _RIVAL_STATES.get(settings.model, 1) if is_rival else len(settings.curvatures)
    state = settings.hidden * copies
    readout = 0 if is_rival else 2 * settings.coreset_size
    floats = (2 * settings.layers + 2) * state + readout + 4 * classes
    if not settings.is_plain_stack:  # a layer also keeps its root term, and what a norm gives
        inner = settings.hidden if settings.merge_manifolds else state
        floats = 4 * settings.layers * inner + 5 * state + 2 * readout + 4 * classes
    if settings.edge_attention:  # the gradient of the edges' weights needs each hop's states
        floats += settings.layers * settings.hops * state
    is_dense = settings.scaling in _DENSE_SCALINGS or settings.input_hops
    if x is not None and x.is_sparse_csr and not is_dense:
        inputs = x.values().numel() * _EDGE_BYTES  # to the first layer, each value is an edge
    else:
        width = (data.num_features or settings.hidden) * (1 + settings.input_hops)
        inputs = nodes * 4 * width * _FLOAT_BYTES
    edges = data.topology.matrix.nnz + nodes
    edge_bytes = _EDGE_BYTES if classes else _LINK_EDGE_BYTES
    if settings.model == "gat":  # four numbers for each head, and the edge's ends
        edge_bytes += settings.layers * (2 * settings.hidden + 16)
    if settings.model == "gil":
        edge_bytes += settings.layers * _GIL_EDGE_BYTES
    edge_bytes += settings.layers * _ATTENTION_EDGE_BYTES * settings.edge_attention
    own = inputs + nodes * floats * _FLOAT_BYTES + edges * edge_bytes
    return own + (0 if data.division.is_alone else _fetching_bytes(data, settings, state, classes))


def _fetching_bytes(data: Dataset, settings: Settings, state: int, classes: int) -> int:
    """Estimates what a process needs for the nodes and links of the others."""
    rows = min(turn_size(data.topology), data.num_nodes)
    drawn = 0 if classes else data.topology.num_edges // 2 * (settings.mask_links or 1)
    turn = _COPIES_OF_A_TURN * rows * state * _FLOAT_BYTES
    return turn + data.num_nodes * _REMOTE_NODE_BYTES + int(drawn * _DRAWN_PAIR_BYTES)


def largest_batch_share(data: Dataset, settings: Settings) -> float:
    """Returns the share of all nodes, or of all edges, that a batch of whole graphs may hold."""
    counts, size = (
        (data.graph_sizes, data.graph_edges),
        min(settings.batch_size or 1, data.num_rows),
    )
    # The largest graph, among graphs of the mean size.
    return max(min((n.max() + (size - 1) * n.mean()) / max(n.sum(), 1), 1.0) for n in counts)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    # A container sees the whole machine's memory, and is killed at its own limit.
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    in_use = psutil.Process().memory_info().rss * ranks.on_this_machine()
    left = [int(limit) - in_use for limit in limits if limit.isdigit()]
    return min([psutil.virtual_memory().available, *left]) // ranks.on_this_machine()


def check(data: Dataset, task: str, settings: Settings, device: torch.device) -> None:
    """Raises a `MemoryError` in all processes, if the estimate is over any one's free memory."""
    Division.among_all().each(lambda: _check(data, task, settings, device))


def _check(data: Dataset, task: str, settings: Settings, device: torch.device) -> None:
    classes = count_classes(data) if task != "link" else 0
    needed, free = weight_bytes(data, settings, classes), free_bytes(device)
    what, remedy = "a model of this size", "Choose a smaller --hidden or fewer --layers"
    if data.x is None and task != "graph":
        remedy += ", or divide the nodes among more machines, with torchrun"
    if needed <= free and task == "graph":
        needed += int(full_batch_bytes(data, settings, 1) * largest_batch_share(data, settings))
        what = f"on whole graphs of up to {data.graph_sizes.max():,} nodes"
        remedy = "Choose a smaller --batch-size or --hidden, or leave out the largest graphs"
    elif needed <= free and not settings.batch_size:
        needed += full_batch_bytes(data, settings, classes)
        what = f"on all {data.num_nodes:,} nodes at once"
        remedy = "Train on mini-batches: pass --batch-size 1024 (in Python, batch_size=1024)"
    if needed > free:
        raise MemoryError(
            f"training {what} needs about {needed / 1e9:,.1f} GB of memory, and "
            f"{free / 1e9:,.1f} GB are free on {device}. {remedy}. To try anyway, pass "
            "--no-check-memory (check_memory=False)"
        )
