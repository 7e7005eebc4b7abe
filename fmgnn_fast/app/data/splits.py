"""Which nodes or links are for training, validation and the test.

A public data set is split as in the papers that report on it, and a user's graph by rules that
serve any size. Each keeps its own random stream: the published scores and saved runs depend on it.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.data.links import Links
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files.names import NO_LABEL, SPLITS

LEAST_TO_SPLIT = 20  # labels or links; with fewer, all of a user's go to training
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
    """The labelled nodes of each split: by the masks, by the data set's rule, or 80/10/10.

    Masks with several splits take turns, seed by seed.
    """
    assert data.y is not None
    y, labelled = data.y, data.y >= 0
    if data.masks:
        return [*map(torch.from_numpy, _by_masks(data, labelled, seed))]
    if data.published and data.published.split:
        order = torch.randperm(len(y), generator=Generator().manual_seed(seed))
        return data.published.split.cut(order, torch.from_numpy(y))
    # Two of every ten nodes of a class are held out, but never its first.
    shuffled, by_class = _shuffled_by_class(y, random := np.random.default_rng([seed, 0]))
    spare = by_class[1:][np.diff(y[by_class]) == 0] if len(by_class) >= LEAST_TO_SPLIT else y[:0]
    val = random.permutation(spare[4::10])[:_MOST_VAL]
    test = random.permutation(spare[9::10])[:_MOST_TEST]
    train = np.setdiff1d(shuffled, np.append(val, test), assume_unique=True)
    return [torch.from_numpy(part) for part in (train, val, test)]


def _by_masks(data: Dataset, labelled: np.ndarray, seed: int) -> list[np.ndarray]:
    column = seed % data.num_splits
    given = {name: mask.reshape(len(mask), -1)[:, column] for name, mask in data.masks.items()}
    masks = {"train": ~np.any(list(given.values()), 0), "val": False, "test": False} | given
    train, val, test = (np.flatnonzero(labelled & masks[name]) for name in SPLITS)
    has_numbers = any(label.kind == "numbers" for label in data.label_columns)
    spare = train if data.learned is None else train[~data.learned[train]]
    if has_numbers and not len(val) and len(spare) >= 2 * LEAST_TO_SPLIT:
        # The intervals of predicted numbers come from errors on labels that were not learned.
        count = min(max(len(spare) // 10, LEAST_TO_SPLIT // 2), _MOST_VAL)
        val = np.sort(np.random.default_rng([column, 0]).permutation(spare)[:count])
        train = np.setdiff1d(train, val, assume_unique=True)
    return [train, val, test]


def split_labels(data: Dataset, seed: int, folds: int, fold: int | None) -> list[Tensor]:
    """Returns the rows for training, validation and the test, with so many folds or with none."""
    return split_fold(data, seed, folds, fold) if folds else split_nodes(data, seed)


def split_fold(data: Dataset, seed: int, folds: int, fold: int | None) -> list[Tensor]:
    """Splits the labels into this fold, for the test, and the rest. None tests nothing.

    What a model that the run starts from has learned is never tested.
    """
    assert data.y is not None
    if data.masks or data.published:
        raise DataError("this graph has a split of its own, so it cannot have folds")
    is_learned = np.zeros(len(data.y), bool) if data.learned is None else data.learned
    y, learned = np.where(is_learned, NO_LABEL, data.y), np.flatnonzero(is_learned & (data.y >= 0))
    _, by_class = _shuffled_by_class(y, np.random.default_rng([seed, 0]))
    if folds > len(by_class):
        raise DataError(f"{len(by_class):,} labels are too few for {folds:,} folds")
    is_test = np.arange(len(by_class)) % folds == fold
    parts = np.append(by_class[~is_test], learned), by_class[:0], by_class[is_test]
    return [*map(torch.from_numpy, parts)]


def _shuffled_by_class(y: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The labelled nodes in a random order, and in that order within each class."""
    shuffled = random.permutation(np.flatnonzero(y >= 0))
    return shuffled, shuffled[np.argsort(y[shuffled], kind="stable")]


class LinkSplit(NamedTuple):
    """Pairs `[2, n]`. In `held_out` and `unlinked`, the first `val` are for validation."""

    train: Tensor | None  # in the order of the published scores; or else all the other links
    held_out: Tensor
    unlinked: Tensor
    val: int


def split_links(data: Dataset, seed: int) -> LinkSplit:
    """Splits the links as given, or 85/5/10, with an unlinked pair for each held-out link."""
    links, nodes = data.topology.links(), data.num_nodes
    count = links.count
    if data.published:
        return _split_published_links(pair_keys(torch.from_numpy(links.all()), nodes), nodes, seed)
    if not count:
        raise DataError("to learn links, the graph needs an edge between two different nodes")
    random = np.random.default_rng([seed, 0])
    if data.held_links:
        held, val = _given_links(data, links, random)
        unlinked = _unlinked_pairs(data, len(held), random)
        if unlinked.shape[1] < len(held):
            raise DataError("the graph has too few pairs without a link to test so many links")
    else:
        val, test = held_out_counts(count)
        # A nearly complete graph has fewer unlinked pairs, and then fewer links are held out.
        unlinked = _unlinked_pairs(data, val + test if count >= LEAST_TO_SPLIT else 0, random)
        held = random.choice(count, (unlinked.shape[1],), replace=False)
    return LinkSplit(None, torch.from_numpy(links.at(held)), torch.from_numpy(unlinked), val)


def held_out_counts(links: int) -> tuple[int, int]:
    """How many of so many links are for validation, and how many for the test."""
    return min(links // 20, _MOST_VAL), min(links // 10, _MOST_TEST)


def _given_links(
    data: Dataset, links: Links, random: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Returns the numbers of the held-out links, and how many of the first are for validation."""

    def numbers_of(pairs: np.ndarray) -> np.ndarray:
        given, first, found = Topology.from_edges(pairs, None, data.num_nodes, False), 0, []
        for part in links.slices():
            found.append(first + np.flatnonzero(given.are_linked(part)))
            first += part.shape[1]
        return np.concatenate(found)

    val, test = (numbers_of(data.held_links[name]) for name in SPLITS[1:])
    val = np.setdiff1d(val, test, assume_unique=True)
    if not (train := links.count - len(val) - len(test)):
        raise DataError("the split leaves no link to train on")
    if not len(val) and not data.start:  # a model to start from has learned those links
        random.shuffle(order := np.arange(train, dtype=np.min_scalar_type(train)))
        val = order[: min(train // 20, _MOST_VAL)].astype(np.int64)
        val += np.searchsorted(test - np.arange(len(test)), val, "right")  # steps over the test
    return np.append(val, test), len(val)


def _unlinked_pairs(data: Dataset, most: int, random: np.random.Generator) -> np.ndarray:
    nodes, draws = data.num_nodes, 4 * most + 100
    if data.users is None:
        low, high = np.sort(random.integers(nodes, size=(2, draws)), 0)
    else:
        low, high = (
            random.integers(data.users, size=draws),
            random.integers(data.users, nodes, draws),
        )
    pairs = np.stack(np.divmod(random.permutation(np.unique(low * nodes + high)), nodes))
    return pairs[:, (pairs[0] != pairs[1]) & ~data.topology.are_linked(pairs)][:, :most]


def _split_published_links(keys: Tensor, nodes: int, seed: int) -> LinkSplit:
    count, generator = len(keys), Generator().manual_seed(seed)
    if not LEAST_TO_SPLIT <= count <= nodes * (nodes - 1) // 4:
        raise DataError(
            f"link prediction needs {LEAST_TO_SPLIT} or more links, and as many pairs without "
            f"one: got {count} links among {nodes} nodes"
        )
    held = count // 20 + count // 10
    shuffled, unlinked = keys[torch.randperm(count, generator=generator)], keys[:0]
    while len(unlinked) < held:
        drawn = draw_pairs(nodes, 2 * held, generator)
        found = pair_keys(drawn[:, are_unlinked(drawn, keys, nodes)], nodes)
        unlinked = torch.cat([unlinked, found]).unique()
    unlinked = unlinked[torch.randperm(len(unlinked), generator=generator)[:held]]
    parts = shuffled[held:].sort().values, shuffled[:held], unlinked
    train, held_out, unlinked = (torch.stack([part // nodes, part % nodes]) for part in parts)
    return LinkSplit(train, held_out, unlinked, count // 20)


def pair_keys(pairs: Tensor, nodes: int) -> Tensor:
    """`u · nodes + v` for each pair, taken as `u <= v`, in ascending order."""
    first, second = pairs.long()
    return (first.minimum(second) * nodes + first.maximum(second)).sort().values


def draw_pairs(nodes: int, count: int, generator: Generator, users: int | None = None) -> Tensor:
    """Returns uniform pairs `u <= v`, on the generator's device."""
    draw = partial(torch.randint, generator=generator, device=generator.device)
    if users is None:
        first, second = draw(nodes, (2, count))
    else:
        first, second = draw(users, [count]), draw(users, nodes, [count])
    return torch.stack([first.minimum(second), first.maximum(second)])


def are_unlinked(pairs: Tensor, keys: Tensor, nodes: int) -> Tensor:
    """Returns which of the pairs `u <= v` are neither a loop nor among the `pair_keys`."""
    low, high = pairs
    drawn = low * nodes + high
    nearest = keys[torch.searchsorted(keys, drawn).clamp_max(len(keys) - 1)]
    return (nearest != drawn) & (low != high)
