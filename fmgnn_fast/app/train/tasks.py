"""What is learned from a graph, as examples that can be dealt out to batches and to processes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import Generator, Tensor

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.data.topology import Edges
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.limits import as_size

Batch = slice | Tensor  # which of an epoch's examples a step takes


class Examples(NamedTuple):
    nodes: Tensor  # [1, n] for classes, [2, n] for links
    answers: Tensor  # [n]: a class; or 1 for a link, -1 for none, and 0 for a pair to ignore

    @property
    def size(self) -> int:
        return len(self.answers)

    @property
    def links(self) -> np.ndarray:
        return self.nodes[:, self.answers > 0].cpu().numpy()

    def take(self, which: Batch) -> Examples:
        return Examples(self.nodes[:, which], self.answers[which])


class Task(Protocol):
    metric: str
    classes: int | None
    data: Dataset  # with only the edges that messages may cross
    train_size: int  # the labels or links for training
    epoch_size: int  # how many of them an epoch asks for
    val: Examples
    test: Examples

    def begin_epoch(self, generator: Generator) -> Edges | None:
        """Returns the edges that messages cross in this epoch, or None for all of `data`."""

    def examples(self, which: Batch, generator: Generator, random: np.random.Generator) -> Examples:
        """Returns the examples of one training step."""

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor: ...

    def guesses(self, logits: Tensor) -> Tensor:
        """Reduces each example's logits to the one number that `score` needs."""

    def score(self, guesses: Tensor, answers: Tensor) -> float:
        """Returns the task's metric, from 0 to 1. Higher is better."""

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        """Returns the score that chooses the epoch, in float64 and without a wait for a GPU.

        It comes from whole counts, so that two epochs tie on a GPU if they do on the CPU.
        """


class NodeTask:
    """Learns the classes of nodes. With folds, `fold` is tested, and None trains on all labels."""

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        seed: int,
        device: torch.device,
        fold: int | None = None,
    ) -> None:
        assert data.y is not None
        if len(np.unique(data.y[data.y >= 0])) < 2:
            raise DataError("to learn classes, the nodes need two or more different labels")
        self.data, y = data, torch.from_numpy(data.y)
        self.metric = data.node_metric
        self.classes: int | None = count_classes(data)
        folds = settings.folds
        parts = (
            splits.split_fold(data, seed, folds, fold) if folds else splits.split_nodes(data, seed)
        )
        self._train, self.val, self.test = (
            Examples(nodes[None].to(device), y[nodes].to(device)) for nodes in parts
        )
        self.train_size = self.epoch_size = self._train.size
        if not self.train_size:
            raise DataError("the masks leave no labelled node to train on")
        if data.published and not (self.val.size and self.test.size):
            raise DataError("the graph is too small for its split")
        self._weights: Tensor | None = None
        if settings.class_weights:
            weights = balancing_weights(data.y[parts[0].numpy()], count_classes(data))
            self._weights = torch.from_numpy(weights).float()

    def begin_epoch(self, generator: Generator) -> None:
        return None

    def examples(self, which: Batch, generator: Generator, random: np.random.Generator) -> Examples:
        return self._train.take(which)

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        if self._weights is not None:
            self._weights = self._weights.to(logits)  # a copy only the first time
        return F.cross_entropy(logits, answers, self._weights, reduction="none")

    def guesses(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def score(self, guesses: Tensor, answers: Tensor) -> float:
        return class_score(self.metric, guesses.numpy(), answers.numpy())

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        is_right = guesses == answers
        if self._weights is not None:
            # Plain accuracy would choose an epoch that neglects the rare classes.
            none = answers.new_zeros(len(self._weights))
            right = none.index_add(0, answers, is_right.long())
            labels = none.index_add(0, answers, torch.ones_like(answers))
            mean_recall = _share(right, labels).sum() / (labels > 0).sum()
            return mean_recall.round(decimals=12)  # the order of the sum must not break a tie
        if self.metric == "f1":
            positives = (guesses == 1).sum() + (answers == 1).sum()
            return _share(2 * (is_right & (answers == 1)).sum(), positives)
        return is_right.sum(dtype=torch.float64) / len(answers)


class LinkTask:
    """Learns links. One that is held out carries no message in either direction.

    Validation and test each have as many fixed pairs without a link as with one. Training sets a
    pair against each link, drawn anew each time, and knows nothing of the held-out links.
    """

    metric = "auc"

    def __init__(self, data: Dataset, settings: Settings, seed: int, device: torch.device) -> None:
        if settings.folds or settings.class_weights:
            raise DataError("folds and class_weights are for the classes of nodes, not for links")
        self.classes: int | None = None
        self._settings = settings
        train, held_out, unlinked, val = splits.split_links(data, seed)
        self.val = _contrast(held_out[:, :val].to(device), unlinked[:, :val].to(device))
        self.test = _contrast(held_out[:, val:].to(device), unlinked[:, val:].to(device))
        self.data = replace(data, topology=data.topology.without(held_out.numpy()))
        if data.published:
            ends = data.topology.edges_between(train).compacted().ends
            self.data.published = data.published._replace(edge_index=ends)
        self._train = self._wanted = train.to(device)
        self.train_size = train.shape[1]
        if settings.mask_links:
            self._edges = data.topology.edges_between(self._train)
        self.epoch_size = math.ceil((settings.mask_links or 1) * self.train_size)
        if settings.negatives == "all":
            self._keys = splits.pair_keys(self._train, data.num_nodes)
        else:
            is_linked = np.zeros(data.num_nodes, bool)
            is_linked[train.numpy()] = True
            linked = torch.from_numpy(np.flatnonzero(is_linked)).to(device)
            # The nodes that each end of a pair is drawn from.
            users = int(is_linked[: data.users].sum())
            self._linked = (linked[:users], linked[users:]) if data.users else (linked, linked)

    def begin_epoch(self, generator: Generator) -> Edges | None:
        """With `mask_links`, the loss asks for links that carry no messages, as the test does."""
        if not self._settings.mask_links:
            return None
        order = torch.randperm(self.train_size, generator=generator, device=generator.device)
        self._wanted = self._train[:, order[: self.epoch_size]]
        kept, (ends, weights) = order[self.epoch_size :], self._edges
        both_ways = torch.cat([kept, kept + self.train_size])
        return Edges(
            ends[:, both_ways], None if weights is None else weights[both_ways]
        ).compacted()

    def examples(self, which: Batch, generator: Generator, random: np.random.Generator) -> Examples:
        links, most = self._wanted[:, which], self._settings.links_per_step
        if 0 < most < links.shape[1]:
            chosen = torch.randint(links.shape[1], [most], generator=generator, device=links.device)
            links = links[:, chosen]
        count, data = links.shape[1], self.data
        if self._settings.negatives == "linked":
            # Otherwise a node with no link would be pushed away from all others and never pulled,
            # though it is the likeliest to lack a link.
            ends = [_choice(side, count, generator, random) for side in self._linked]
            return _contrast(links, torch.stack(ends))
        drawn, is_unlinked = splits.draw_pairs(
            self._keys, data.num_nodes, count, generator, data.users
        )
        examples = _contrast(links, drawn)
        # Ignoring the few draws that hit a link, and not dropping them, spares a GPU the wait.
        examples.answers[count:] *= is_unlinked
        return examples

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        return F.softplus(-answers * logits) * answers.abs()

    def guesses(self, logits: Tensor) -> Tensor:
        return logits

    def score(self, guesses: Tensor, answers: Tensor) -> float:
        return float(roc_auc_score(answers > 0, guesses))

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        """The area under the ROC curve: the share of links that outscore a pair without one."""
        is_link = answers > 0
        links, others = is_link.sum(), guesses.masked_fill(is_link, math.inf).sort().values
        # A tie counts as half.
        twice = torch.searchsorted(others, guesses) + torch.searchsorted(
            others, guesses, right=True
        )
        return _share((twice * is_link).sum(), 2 * links * (len(answers) - links))


TASKS = ("node", "link")


def class_score(metric: str, guesses: np.ndarray, answers: np.ndarray) -> float:
    if metric == "f1":
        return float(f1_score(answers, guesses, zero_division=0))
    return int((guesses == answers).sum()) / len(answers)


def balancing_weights(y: np.ndarray, classes: int = 0) -> np.ndarray:
    """Returns a weight for each class, so that all weigh the same and a label 1 on average."""
    counts = np.bincount(y, minlength=classes)
    return len(y) / np.count_nonzero(counts) / np.maximum(counts, 1)


def count_classes(data: Dataset) -> int:
    assert data.y is not None
    return as_size("the number of classes", int(data.y.max(initial=0)) + 1, "classes")


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return part.double() / whole.clamp_min(1)


def _choice(nodes: Tensor, count: int, generator: Generator, random: np.random.Generator) -> Tensor:
    """Draws `count` of the nodes, with repeats.

    On a CPU the draws come from NumPy, as they did in the runs that the docs report.
    """
    if nodes.is_cpu:
        return torch.from_numpy(random.choice(nodes.numpy(), count))
    return nodes[torch.randint(len(nodes), [count], generator=generator, device=nodes.device)]


def _contrast(links: Tensor, unlinked: Tensor) -> Examples:
    """Returns these links and these pairs without one, as examples."""
    ones = links.new_ones(links.shape[1], dtype=torch.float32)
    return Examples(torch.cat([links, unlinked], 1), torch.cat([ones, -ones]))
