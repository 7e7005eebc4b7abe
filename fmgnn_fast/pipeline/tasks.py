"""What is learned, as examples that can be dealt out to batches and to processes."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor

from fmgnn_fast.data.dataset import SPLITS, Dataset
from fmgnn_fast.nn import FermiDiracDecoder

_LEAST_TO_SPLIT = 20  # labels or links; with fewer, all go to training
_MOST_VAL, _MOST_TEST = 50_000, 100_000


class Examples(NamedTuple):
    nodes: np.ndarray  # [1, n] for classes, [2, n] for links
    answers: np.ndarray  # [n]

    @property
    def size(self) -> int:
        return len(self.answers)

    def take(self, which: slice | np.ndarray) -> Examples:
        return Examples(self.nodes[:, which], self.answers[which])


class Task(Protocol):
    metric: str
    classes: int | None
    data: Dataset  # with only the edges that messages may cross
    train_size: int
    val: Examples
    test: Examples

    def __init__(self, data: Dataset, random: np.random.Generator) -> None: ...

    def train(self, which: slice | np.ndarray, random: np.random.Generator) -> Examples: ...

    def logits(self, out: Tensor, rows: Tensor) -> Tensor:
        """From the network's output, and the rows that `Examples.nodes` have in it."""

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor: ...

    def score(self, logits: Tensor, answers: Tensor) -> float:
        """From 0 to 1; higher is better."""


class NodeTask:
    """Classes, on the user's masks or on 80/10/10 of each class."""

    metric = "accuracy"

    def __init__(self, data: Dataset, random: np.random.Generator) -> None:
        assert data.y is not None
        labelled = data.y >= 0
        if len(np.unique(data.y[labelled])) < 2:
            raise ValueError("to learn classes, the nodes need two or more different labels")
        self.data = data
        self.classes: int | None = int(data.y.max()) + 1
        if data.masks:
            held_out = np.any(list(data.masks.values()), 0)
            masks = {"train": ~held_out, "val": False, "test": False} | data.masks
            parts = [np.flatnonzero(labelled & masks[name]) for name in SPLITS]
        else:
            parts = _split_classes(random.permutation(np.flatnonzero(labelled)), data.y, random)
        self._train, self.val, self.test = (Examples(part[None], data.y[part]) for part in parts)
        self.train_size = self._train.size
        if not self.train_size:
            raise ValueError("the masks leave no labelled node to train on")

    def train(self, which: slice | np.ndarray, random: np.random.Generator) -> Examples:
        return self._train.take(which)

    def logits(self, out: Tensor, rows: Tensor) -> Tensor:
        return out.index_select(0, rows[0])

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        return F.cross_entropy(logits, answers, reduction="none")

    def score(self, logits: Tensor, answers: Tensor) -> float:
        return int((logits.argmax(1) == answers).sum()) / len(answers)


class LinkTask:
    """Links, split 85/5/10. A held-out link carries no message in either direction.

    Validation and test have as many pairs without a link as with one. Training sets a uniform pair
    against each link, drawn anew each time, of nodes that have a link. One that has none would be
    pushed away from all others and never pulled, though it is the likeliest to lack a link.
    """

    metric = "auc"

    def __init__(self, data: Dataset, random: np.random.Generator) -> None:
        self.classes: int | None = None
        self._decoder = FermiDiracDecoder()
        links = data.topology.links()
        count = links.shape[1]
        if not count:
            raise ValueError("to learn links, the graph needs an edge between two different nodes")
        val, test = min(count // 20, _MOST_VAL), min(count // 10, _MOST_TEST)
        absent = _draw_unlinked(data, val + test if count >= _LEAST_TO_SPLIT else 0, random)
        chosen = random.choice(count, absent.shape[1], replace=False)
        present = links[:, chosen]
        self.val = _contrast(present[:, :val], absent[:, :val])
        self.test = _contrast(present[:, val:], absent[:, val:])
        self._links = np.delete(links, chosen, 1)
        self.train_size = self._links.shape[1]
        self.data = replace(data, topology=data.topology.without(present))
        is_linked = np.zeros(data.num_nodes, bool)
        is_linked[self._links] = True
        self._linked = np.flatnonzero(is_linked)

    def train(self, which: slice | np.ndarray, random: np.random.Generator) -> Examples:
        links = self._links[:, which]
        return _contrast(links, random.choice(self._linked, links.shape))

    def logits(self, out: Tensor, rows: Tensor) -> Tensor:
        return self._decoder(out, rows)

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, answers, reduction="none")

    def score(self, logits: Tensor, answers: Tensor) -> float:
        return float(roc_auc_score(answers, logits))


TASKS: dict[str, type[Task]] = {"node": NodeTask, "link": LinkTask}


def _split_classes(
    shuffled: np.ndarray, y: np.ndarray, random: np.random.Generator
) -> list[np.ndarray]:
    """Two of every ten are held out, but never the first of a class."""
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    spare = by_class[1:][np.diff(y[by_class]) == 0] if len(shuffled) >= _LEAST_TO_SPLIT else y[:0]
    val = random.permutation(spare[4::10])[:_MOST_VAL]
    test = random.permutation(spare[9::10])[:_MOST_TEST]
    return [np.setdiff1d(shuffled, np.append(val, test), assume_unique=True), val, test]


def _draw_unlinked(data: Dataset, count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` different pairs with no link. A nearly complete graph gives fewer."""
    nodes = data.num_nodes
    low, high = np.sort(random.integers(nodes, size=(2, 4 * count + 100)), 0)
    pairs = np.stack(np.divmod(random.permutation(np.unique(low * nodes + high)), nodes))
    return pairs[:, (pairs[0] != pairs[1]) & ~data.topology.are_linked(pairs)][:, :count]


def _contrast(present: np.ndarray, absent: np.ndarray) -> Examples:
    answers = np.repeat(np.array([1, 0], np.float32), present.shape[1])
    return Examples(np.concatenate([present, absent], 1), answers)
