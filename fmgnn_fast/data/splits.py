"""Which nodes or links are for training, validation and the test.

A public data set is split as in the papers that report on it, and a user's graph by rules that
serve any size. Each keeps its own random stream: the published scores and saved runs depend on it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from fmgnn_fast.data.dataset import SPLITS, DataError, Dataset

_LEAST_TO_SPLIT = 20  # labels or links; with fewer, all of a user's go to training
_MOST_VAL, _MOST_TEST = 50_000, 100_000


@dataclass(frozen=True)
class Shares:
    """These shares of all nodes are for training and validation, and the rest for the test."""

    train: float
    val: float

    def cut(self, order: Tensor, labels: Tensor) -> list[Tensor]:
        ends = [round(self.train * len(order)), round((self.train + self.val) * len(order))]
        return list(order.tensor_split(ends))


@dataclass(frozen=True)
class PerClass:
    """So many nodes of each class are for training and validation, and the rest for the test."""

    train: int
    val: int

    def cut(self, order: Tensor, labels: Tensor) -> list[Tensor]:
        ends = [self.train, self.train + self.val]
        classes = (order[labels[order] == label].tensor_split(ends) for label in labels.unique())
        return [torch.cat(parts) for parts in zip(*classes, strict=True)]


def split_nodes(data: Dataset, seed: int) -> list[Tensor]:
    """The labelled nodes of each split: by the masks, by the data set's rule, or 80/10/10."""
    assert data.y is not None
    y, labelled = data.y, data.y >= 0
    if data.masks:
        in_a_mask = np.any(list(data.masks.values()), 0)
        masks = {"train": ~in_a_mask, "val": False, "test": False} | data.masks
        return [torch.from_numpy(np.flatnonzero(labelled & masks[name])) for name in SPLITS]
    if data.published and data.published.split:
        order = torch.randperm(len(y), generator=Generator().manual_seed(seed))
        return data.published.split.cut(order, torch.from_numpy(y))
    # Two of every ten nodes of a class are held out, but never its first.
    random = np.random.default_rng([seed, 0])
    shuffled = random.permutation(np.flatnonzero(labelled))
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    spare = by_class[1:][np.diff(y[by_class]) == 0] if len(shuffled) >= _LEAST_TO_SPLIT else y[:0]
    val = random.permutation(spare[4::10])[:_MOST_VAL]
    test = random.permutation(spare[9::10])[:_MOST_TEST]
    train = np.setdiff1d(shuffled, np.append(val, test), assume_unique=True)
    return [torch.from_numpy(part) for part in (train, val, test)]


def split_links(data: Dataset, seed: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """85/5/10 of the links, with as many pairs without a link as there are held-out links.

    Returns the training links, the held-out links and the unlinked pairs, each `[2, n]`, and how
    many of the latter two are for validation. Those come first.
    """
    links, nodes = data.topology.links(), data.num_nodes
    count = links.shape[1]
    if data.published:
        return _split_published_links(pair_keys(torch.from_numpy(links), nodes), nodes, seed)
    if not count:
        raise DataError("to learn links, the graph needs an edge between two different nodes")
    val, test = min(count // 20, _MOST_VAL), min(count // 10, _MOST_TEST)
    wanted = val + test if count >= _LEAST_TO_SPLIT else 0
    # A nearly complete graph has fewer unlinked pairs, and then fewer links are held out.
    random = np.random.default_rng([seed, 0])
    low, high = np.sort(random.integers(nodes, size=(2, 4 * wanted + 100)), 0)
    pairs = np.stack(np.divmod(random.permutation(np.unique(low * nodes + high)), nodes))
    unlinked = pairs[:, (pairs[0] != pairs[1]) & ~data.topology.are_linked(pairs)][:, :wanted]
    held = random.choice(count, unlinked.shape[1], replace=False)
    train, held_out = torch.from_numpy(np.delete(links, held, 1)), torch.from_numpy(links[:, held])
    return train, held_out, torch.from_numpy(unlinked), val


def _split_published_links(
    keys: Tensor, nodes: int, seed: int
) -> tuple[Tensor, Tensor, Tensor, int]:
    count, generator = len(keys), Generator().manual_seed(seed)
    if not _LEAST_TO_SPLIT <= count <= nodes * (nodes - 1) // 4:
        raise DataError(
            f"link prediction needs {_LEAST_TO_SPLIT} or more links, and as many pairs without "
            f"one: got {count} links among {nodes} nodes"
        )
    held = count // 20 + count // 10
    shuffled, unlinked = keys[torch.randperm(count, generator=generator)], keys[:0]
    while len(unlinked) < held:
        (low, high), is_unlinked = draw_pairs(keys, nodes, 2 * held, generator)
        unlinked = torch.cat([unlinked, (low * nodes + high)[is_unlinked]]).unique()
    unlinked = unlinked[torch.randperm(len(unlinked), generator=generator)[:held]]
    parts = shuffled[held:].sort().values, shuffled[:held], unlinked
    train, held_out, unlinked = (torch.stack([part // nodes, part % nodes]) for part in parts)
    return train, held_out, unlinked, count // 20


def pair_keys(pairs: Tensor, nodes: int) -> Tensor:
    """`u · nodes + v` for each pair, taken as `u <= v`, in ascending order."""
    first, second = pairs.long()
    return (first.minimum(second) * nodes + first.maximum(second)).sort().values


def draw_pairs(keys: Tensor, nodes: int, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Uniform pairs `u <= v`, and which of them are neither a loop nor among the `pair_keys`."""
    first, second = torch.randint(nodes, (2, count), generator=generator, device=keys.device)
    low, high = first.minimum(second), first.maximum(second)
    drawn = low * nodes + high
    nearest = keys[torch.searchsorted(keys, drawn).clamp_max(len(keys) - 1)]
    return torch.stack([low, high]), (nearest != drawn) & (low != high)
