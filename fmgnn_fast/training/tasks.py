"""What is learned from a graph: the splits, the loss and the score."""

import math
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from fmgnn_fast.data.datasets import DataError
from fmgnn_fast.training.models.decoder import LinkDecoder
from fmgnn_fast.training.settings import Settings

Split = Literal["val", "test"]

_PLAIN = Settings()
_NEWEST_SHARE = 0.2  # of the running mean of predictions


class Task(Protocol):
    metric: str
    out_channels: int | None
    edge_index: Tensor  # the edges that messages may cross

    def __init__(self, data: Data, settings: Settings, curvature: float | None) -> None:
        """Draws the split. `curvature` is that of the space in which the model embeds."""

    def draw_edges(self) -> Tensor:
        """The edges that messages cross in the next training step."""

    def loss(self, out: Tensor) -> Tensor:
        """The training loss, from the model's output for all nodes."""

    def score(self, out: Tensor, split: Split) -> float:
        """From 0 to 1; higher is better."""


class NodeTask:
    """Classes of nodes, on the data set's masks, or else on a split drawn by its rule."""

    def __init__(
        self, data: Data, settings: Settings = _PLAIN, curvature: float | None = None
    ) -> None:
        self.metric: str = data.get("node_metric", "accuracy")
        self.out_channels: int | None = int(data.y.max()) + 1
        self.edge_index: Tensor = data.edge_index
        self._labels, self._settings = data.y, settings
        self._mean_prediction: Tensor | None = None
        names = ("train", "val", "test")
        if "train_mask" in data:
            parts = [data[f"{name}_mask"].nonzero().squeeze(1) for name in names]
        else:
            parts = [part.to(data.y.device) for part in data.split.draw(data.y.cpu())]
        self.nodes = dict(zip(names, parts, strict=True))
        for name, nodes in self.nodes.items():
            if not len(nodes):
                raise DataError(f"the graph is too small for its split: it has no {name} nodes")

    def draw_edges(self) -> Tensor:
        return self.edge_index

    def loss(self, out: Tensor) -> Tensor:
        nodes, logits = self.nodes["train"], out / self._settings.temperature
        loss = F.cross_entropy(logits.index_select(0, nodes), self._labels[nodes])
        if self._settings.consistency:
            # Classes first: torch's sums over a short last dimension are not vectorised.
            prediction = logits.t().contiguous().softmax(0)
            loss = loss + self._settings.consistency * self._inconsistency(prediction)
        return loss

    def _inconsistency(self, prediction: Tensor) -> Tensor:
        """How far all nodes are from their running mean (Laine and Aila 2017), sharpened."""
        mean = prediction.detach()
        if self._mean_prediction is not None:
            mean = self._mean_prediction.lerp(mean, _NEWEST_SHARE)
        self._mean_prediction = mean
        sharp = mean.square()
        return F.mse_loss(prediction, sharp / sharp.sum(0), reduction="sum") / mean.shape[1]

    def score(self, out: Tensor, split: Split) -> float:
        nodes = self.nodes[split]
        labels, guesses = self._labels[nodes], out[nodes].argmax(1)
        if self.metric == "f1":
            return float(f1_score(labels.cpu(), guesses.cpu(), zero_division=0))
        return int((guesses == labels).sum()) / len(nodes)


class LinkTask:
    """Links, split 85/5/10 by torch's random state. Only training links carry messages.

    Validation and test each have as many fixed non-edges as links. Training draws its negatives
    anew for each loss, and knows nothing of the held-out links when it does.
    """

    metric = "auc"

    def __init__(
        self, data: Data, settings: Settings = _PLAIN, curvature: float | None = None
    ) -> None:
        self.out_channels: int | None = None
        self._nodes = nodes = data.num_nodes
        self._decoder = LinkDecoder(settings, curvature)
        self._masked_share, self._links_per_step = settings.mask_links, settings.links_per_step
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
        self._train = self._wanted = coalesce(train, num_nodes=nodes).to(device)
        self.edge_index: Tensor = _both_ways(self._train)

    def draw_edges(self) -> Tensor:
        """With `mask_links`, the loss asks for links that carry no messages, as the test does."""
        if not self._masked_share:
            return self.edge_index
        count = self._train.shape[1]
        order = torch.randperm(count, device=self._train.device)
        masked = math.ceil(self._masked_share * count)
        self._wanted = self._train[:, order[:masked]]
        return _both_ways(self._train[:, order[masked:]])

    def loss(self, out: Tensor) -> Tensor:
        wanted, most = self._wanted, self._links_per_step
        if 0 < most < wanted.shape[1]:
            wanted = wanted[:, torch.randint(wanted.shape[1], (most,), device=wanted.device)]
        count = wanted.shape[1]
        drawn, absent = _draw_pairs(self._train, self._nodes, count)
        present, other = self._decoder(out, torch.cat([wanted, drawn], 1)).split(count)
        # Masking the few draws that hit a link, and not dropping them, spares a GPU the wait.
        return (F.softplus(-present).mean() + (F.softplus(other) * absent).mean()) / 2

    def score(self, out: Tensor, split: Split) -> float:
        logits = self._decoder(out, self.held_out[split]).cpu()
        return float(roc_auc_score(torch.arange(len(logits)) < len(logits) // 2, logits))


TASKS: dict[str, type[Task]] = {"node": NodeTask, "link": LinkTask}


def _both_ways(links: Tensor) -> Tensor:
    return torch.cat([links, links.flip(0)], 1)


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
