"""Whether training on the whole graph at once can fit, said before it is tried."""

from pathlib import Path

import psutil
import torch

from fmgnn_fast.data.dataset import Dataset
from fmgnn_fast.pipeline import ranks
from fmgnn_fast.pipeline.settings import Settings

_FLOAT_BYTES = 4
_EDGE_BYTES = {"node": 60, "link": 75}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def full_batch_bytes(data: Dataset, task: str, settings: Settings, classes: int) -> int:
    """The peak of a step, beyond the loaded graph. The factors were fitted to measured runs."""
    state = len(settings.curvatures) * settings.hidden
    # Learned inputs come with a gradient, Adam's two moments and a copy from the best epoch.
    inputs = 4 * data.num_features if data.num_features else 7 * settings.hidden
    floats = inputs + (2 * settings.layers + 2) * state + 2 * settings.coreset_size + 4 * classes
    edges = data.topology.matrix.nnz + data.num_nodes
    return data.num_nodes * floats * _FLOAT_BYTES + edges * _EDGE_BYTES[task]


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    # A container sees the whole machine's memory, and is killed at its own limit.
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    in_use = psutil.Process().memory_info().rss * ranks.on_this_machine()
    room = [int(limit) - in_use for limit in limits if limit.isdigit()]
    return min([psutil.virtual_memory().available, *room]) // ranks.on_this_machine()


def check_full_batch(data: Dataset, task: str, settings: Settings, device: torch.device) -> None:
    classes = 0 if data.y is None or task == "link" else int(data.y.max()) + 1
    needed, free = full_batch_bytes(data, task, settings, classes), free_bytes(device)
    if needed > free:
        raise MemoryError(
            f"training on all {data.num_nodes:,} nodes at once needs about {needed / 1e9:,.1f} GB "
            f"of memory, and {free / 1e9:,.1f} GB are free on {device}. Train on sampled "
            "mini-batches: pass --batch-size 1024 (in Python, batch_size=1024)"
        )
