"""Rules that draw training, validation and test nodes from torch's random state."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shares:
    """These shares of all nodes are for training and validation, and the rest for the test."""

    train: float
    val: float

    def draw(self, labels: Tensor) -> list[Tensor]:
        count = len(labels)
        ends = [round(self.train * count), round((self.train + self.val) * count)]
        return list(torch.randperm(count).tensor_split(ends))


@dataclass(frozen=True)
class PerClass:
    """So many nodes of each class are for training and validation, and the rest for the test."""

    train: int
    val: int

    def draw(self, labels: Tensor) -> list[Tensor]:
        order, ends = torch.randperm(len(labels)), [self.train, self.train + self.val]
        classes = (order[labels[order] == label].tensor_split(ends) for label in labels.unique())
        return [torch.cat(parts) for parts in zip(*classes, strict=True)]
