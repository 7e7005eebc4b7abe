"""Random graphs with planted labels, whose neighbours are alike, differ, or say nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Data

_WORDS_PER_NODE = 15


@dataclass(frozen=True)
class Planted:
    """A `share` of the edges go from class c to class c + `step`, and the rest anywhere.

    The features are Gaussian noise about class means of deviation `signal`. Of `words`, that share
    comes from the class's own topic.
    """

    nodes: int = 3000
    classes: int = 6
    features: int = 16
    signal: float = 0.4
    words: bool = False
    degree: int = 10
    step: int = 0
    share: float = 0.9
    directed: bool = False
    uneven: bool = False  # each class is half as large as the one before
    labels: int | None = None  # of each class; by default 2/3 of the nodes train and 1/10 validate
    kind: str = "classes"  # or a noisy number for each class, or as tags its binary digits

    def draw(self, seed: int = 0) -> Data:
        """Returns the graph, with all nodes that neither train nor validate as its test."""
        random = np.random.default_rng(seed)
        y = random.permutation(self.nodes) % self.classes
        if self.uneven:
            shares = 0.5 ** np.arange(self.classes)
            y = random.choice(self.classes, self.nodes, p=shares / shares.sum())
        x, edges = self._features(y, random), self._edges(y, random)
        order, (train, val) = random.permutation(self.nodes), np.zeros((2, self.nodes), bool)
        if self.labels and self.uneven:
            train[order[: self.labels * self.classes]] = True
        elif self.labels:
            train[np.hstack([order[y[order] == c][: self.labels] for c in np.unique(y)])] = True
        else:
            first, second, _ = np.split(order, [self.nodes * 2 // 3, self.nodes * 23 // 30])
            train[first] = val[second] = True
        arrays = {"edge_index": edges, "y": self._labels(y, random)}
        arrays |= {"train_mask": train, "val_mask": val, "test_mask": ~train & ~val}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return Data(x, num_nodes=self.nodes, **tensors)

    def _features(self, y: np.ndarray, random: np.random.Generator) -> torch.Tensor | None:
        shape = self.nodes, self.features
        if not self.features:
            return None
        if self.words:
            topics = random.dirichlet(np.full(self.features, 0.1), self.classes)
            shares = self.signal * topics + (1 - self.signal) / self.features
            return torch.tensor(random.random(shape) < _WORDS_PER_NODE * shares[y]).float()
        means = self.signal * random.normal(size=(self.classes, self.features))
        return torch.tensor(means[y] + random.normal(size=shape)).float()

    def _edges(self, y: np.ndarray, random: np.random.Generator) -> np.ndarray:
        count = self.nodes * self.degree // (1 if self.directed else 2)
        sources, sizes = random.integers(self.nodes, size=count), np.bincount(y)
        wanted = (y[sources] + self.step) % self.classes
        places = (sizes.cumsum() - sizes)[wanted] + random.integers(sizes[wanted])
        planted, is_planted = (
            np.argsort(y, kind="stable")[places],
            random.random(count) < self.share,
        )
        return np.stack(
            [sources, np.where(is_planted, planted, random.integers(self.nodes, size=count))]
        )

    def _labels(self, y: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if self.kind == "numbers":
            return 100 + 10 * random.permutation(self.classes)[y] + 5 * random.normal(size=len(y))
        if self.kind == "tags":
            return (y[:, None] + 1) >> np.arange(self.classes.bit_length()) & 1
        return y


GRAPHS = {
    "c links to c + 1": Planted(step=1, signal=0.25),
    "40 classes, random edges": Planted(4000, 40, 32, 0.75, share=0),
    "alike": Planted(signal=0.2, share=0.6),
    "noise": Planted(signal=0, share=0, uneven=True),
    "wide, random edges": Planted(features=256, signal=0.12, share=0),
    "words, c + 1": Planted(features=500, signal=0.2, words=True, step=1),
    "words, alike": Planted(features=500, signal=0.15, words=True, share=0.5),
    "no features, c + 1": Planted(features=0, step=1),
    "no features, alike": Planted(features=0, share=0.5),
    "directed, c + 1": Planted(classes=12, signal=0.25, step=1, directed=True),
    "numbers, c + 1": Planted(step=1, signal=0.3, kind="numbers"),
    "numbers, random edges": Planted(features=64, share=0, kind="numbers"),
    "tags, c + 1": Planted(step=1, signal=0.3, kind="tags"),
    "100 labels a class, c + 1": Planted(step=1, signal=0.25, labels=100),
    "100 labels a class, alike": Planted(features=64, signal=0.1, share=0.5, labels=100),
    "few, c + 1": Planted(step=1, signal=0.3, labels=20),
    "few, random edges": Planted(features=64, signal=0.3, share=0, labels=20),
    "few, 40 classes": Planted(3000, 40, 32, 0.75, share=0, labels=10),
    "few, alike": Planted(features=128, signal=0.12, share=0.6, labels=20),
    "few, alike, narrow": Planted(features=8, share=0.5, labels=20),
    "few, barely alike": Planted(features=64, signal=0.3, share=0.12, labels=20),
    "few, two sides": Planted(classes=2, features=32, signal=0.15, step=1, labels=30),
    "few, noise": Planted(features=64, signal=0, share=0, uneven=True, labels=20),
    "few, words, random edges": Planted(features=500, words=True, share=0, labels=20),
    "few, no features, c + 1": Planted(features=0, step=1, labels=20),
    "few, no features, alike": Planted(features=0, share=0.7, labels=20),
    "few, directed": Planted(signal=0.3, step=1, directed=True, labels=20),
    "few, numbers, alike": Planted(features=32, signal=0.3, labels=20, kind="numbers"),
    "few, numbers, no features": Planted(features=0, labels=20, kind="numbers"),
    "few, tags, alike": Planted(features=32, signal=0.2, labels=20, kind="tags"),
}
