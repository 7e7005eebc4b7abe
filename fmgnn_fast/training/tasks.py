"""What is learned from a graph: the splits, the loss and the score."""

from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from fmgnn_fast.nn import FermiDiracDecoder
from fmgnn_fast.training.datasets import DataError

Split = Literal["val", "test"]


class Task(Protocol):
    metric: str
    out_channels: int | None
    edge_index: Tensor  # the edges that messages may cross

    def __init__(self, data: Data) -> None: ...

    def loss(self, out: Tensor) -> Tensor:
        """The training loss, from the model's output for all nodes."""

    def score(self, out: Tensor, split: Split) -> float:
        """From 0 to 1; higher is better."""


class NodeTask:
    """Classes of nodes, on the data set's own split."""

    metric = "accuracy"

    def __init__(self, data: Data) -> None:
        self.out_channels: int | None = int(data.y.max()) + 1
        self.edge_index: Tensor = data.edge_index
        self._labels = data.y
        self._nodes = {
            split: data[f"{split}_mask"].nonzero().squeeze(1) for split in ("train", "val", "test")
        }

    def loss(self, out: Tensor) -> Tensor:
        nodes = self._nodes["train"]
        return F.cross_entropy(out.index_select(0, nodes), self._labels[nodes])

    def score(self, out: Tensor, split: Split) -> float:
        nodes = self._nodes[split]
        return int((out[nodes].argmax(1) == self._labels[nodes]).sum()) / len(nodes)


class LinkTask:
    """Links, split 85/5/10 by torch's random state. Only training links carry messages.

    Validation and test each have as many fixed non-edges as links. Training draws its negatives
    anew for each loss, and knows nothing of the held-out links when it does.
    """

    metric = "auc"

    def __init__(self, data: Data) -> None:
        self.out_channels: int | None = None
        self._nodes = nodes = data.num_nodes
        self._decoder = FermiDiracDecoder()
        ends = data.edge_index.cpu().sort(0).values
        links = coalesce(ends[:, ends[0] != ends[1]], num_nodes=nodes)
        count = links.shape[1]
        if not 20 <= count <= nodes * (nodes - 1) // 4:
            raise DataError(
                "link prediction needs 20 or more links, and as many pairs without one: "
                f"got {count} links among {nodes} nodes"
            )
        sizes = [count // 20, count // 10]
        val, test, train = links[:, torch.randperm(count)].split([*sizes, count - sum(sizes)], 1)
        val_absent, test_absent = _distinct_non_edges(links, nodes, sum(sizes)).split(sizes, 1)
        device = data.edge_index.device
        self.held_out = {
            "val": torch.cat([val, val_absent], 1).to(device),
            "test": torch.cat([test, test_absent], 1).to(device),
        }
        self._train = coalesce(train, num_nodes=nodes).to(device)
        self.edge_index: Tensor = torch.cat([self._train, self._train.flip(0)], 1)

    def loss(self, out: Tensor) -> Tensor:
        count = self._train.shape[1]
        drawn, absent = _draw_pairs(self._train, self._nodes, count)
        present, other = self._decoder(out, torch.cat([self._train, drawn], 1)).split(count)
        # Masking the few draws that hit a link, and not dropping them, spares a GPU the wait.
        return (F.softplus(-present).mean() + (F.softplus(other) * absent).mean()) / 2

    def score(self, out: Tensor, split: Split) -> float:
        logits = self._decoder(out, self.held_out[split]).cpu()
        return float(roc_auc_score(torch.arange(len(logits)) < len(logits) // 2, logits))


TASKS: dict[str, type[Task]] = {"node": NodeTask, "link": LinkTask}


def _draw_pairs(links: Tensor, nodes: int, count: int) -> tuple[Tensor, Tensor]:
    """Uniform pairs `u <= v`, and which of them are neither a loop nor among the sorted links."""
    first, second = torch.randint(nodes, (2, count), device=links.device)
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    known, keys = links[0] * nodes + links[1], low * nodes + high
    nearest = known[torch.searchsorted(known, keys).clamp_max(len(known) - 1)]
    return torch.stack([low, high]), (nearest != keys) & (low != high)


def _distinct_non_edges(links: Tensor, nodes: int, count: int) -> Tensor:
    found = links[:, :0]
    while found.shape[1] < count:
        drawn, absent = _draw_pairs(links, nodes, 2 * count)
        found = coalesce(torch.cat([found, drawn[:, absent]], 1), num_nodes=nodes)
    return found[:, torch.randperm(found.shape[1])[:count]]
