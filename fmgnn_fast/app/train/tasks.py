"""What is learned from a graph, as examples that can be dealt out to batches and to processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Generator, Tensor

from fmgnn_fast.app.data import splits
from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.data.links import Links
from fmgnn_fast.app.data.topology import Edges, Topology
from fmgnn_fast.app.train import baselines, targets
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.app.train.targets.measures import area_under_roc
from fmgnn_fast.app.train.training_links import Batch, DealtLinks, ListedLinks, NumberedLinks
from fmgnn_fast.limits import as_size

_MOST_UNLABELLED = 10_000


class Examples(NamedTuple):
    nodes: Tensor  # [1, n] for labels, [2, n] for links
    answers: Tensor  # a target's; or [n]: 1 for a link, -1 for none, and 0 for a pair to ignore

    @classmethod
    def joined(cls, parts: Sequence[Examples]) -> Examples:
        nodes, answers = zip(*parts, strict=True)
        return cls(torch.cat(nodes, 1), torch.cat(answers))

    @property
    def size(self) -> int:
        return len(self.answers)

    @property
    def rows(self) -> np.ndarray:
        """The nodes whose labels these are."""
        return self.nodes[0].cpu().numpy()

    @property
    def links(self) -> np.ndarray:
        return self.nodes[:, self.answers > 0].cpu().numpy()

    def take(self, which: Batch) -> Examples:
        return Examples(self.nodes[:, which], self.answers[which])


class Task(Protocol):
    metric: str
    classes: int | None  # the network's outputs for each node, or None for links
    guess_shape: tuple[int, ...]  # of one example's guess
    data: Dataset  # with only the edges that messages may cross
    train_size: int  # the labels or links for training
    epoch_size: int  # how many of them an epoch asks for
    val: Examples
    test: Examples

    def split(self) -> Sequence[np.ndarray | Links]:
        """Returns the nodes `[1, n]` or links `[2, n]` of training, validation and the test."""

    def begin_epoch(self, generator: Generator) -> Edges | Topology | None:
        """Returns the edges that messages cross in this epoch, or None for all of `data`."""

    def examples(self, which: Batch, generator: Generator, random: np.random.Generator) -> Examples:
        """Returns a step's examples or, on the whole of a divided graph, this process's share."""

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor: ...

    def guesses(self, logits: Tensor) -> Tensor:
        """Reduces each example's logits to what `score` needs."""

    def score(self, guesses: Tensor, examples: Examples) -> float:
        """Returns the task's metric, for guesses on the CPU."""

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        """Returns the figure that chooses the epoch, in float64 and without a wait for a GPU.

        Higher is better.
        """


class NodeTask:
    """Learns the labels of nodes. With folds, `fold` is tested, and None trains on all labels."""

    def __init__(
        self,
        data: Dataset,
        settings: Settings,
        seed: int,
        device: torch.device,
        fold: int | None = None,
    ) -> None:
        assert data.y is not None
        self.data, self._settings, self._device = data, settings, device
        # A hybrid replaces `data` with its parts' embeddings, which the baselines must not see.
        self.inputs = self.baseline_inputs()
        parts = splits.split_labels(data, seed, settings.folds, fold)
        self.target = self._target_for(parts[0].numpy())
        self.metric = self.target.metric
        self.guess_shape: tuple[int, ...] = (self.target.guess_width,)
        self.classes: int | None = self.target.width
        self.train, self.val, self.test = (self._examples_of(rows.numpy()) for rows in parts)
        self.train_size = self.epoch_size = self.train.size
        if data.published and not (self.val.size and self.test.size):
            raise DataError("the graph is too small for its split")

    @property
    def unlabelled(self) -> Examples:
        """A sample of the nodes that lack a class, whose guesses show the classes' shares."""
        gaps = [~label.is_known for label in self.data.every_label if label.kind == "classes"]
        rows = np.flatnonzero(np.all(gaps, 0)) if gaps else np.empty(0, np.int64)
        return self._examples_of(np.random.default_rng(0).permutation(rows)[:_MOST_UNLABELLED])

    def aim_at(self, target: targets.Target) -> None:
        """Takes another target for the same labels."""
        self.target, parts = target, (self.train, self.val, self.test)
        self.train, self.val, self.test = (self._examples_of(part.rows) for part in parts)

    def split(self) -> list[np.ndarray]:
        return [part.rows[None] for part in (self.train, self.val, self.test)]

    def baseline_inputs(self) -> dict[str, baselines.Input]:
        return baselines.node_inputs(self.data)

    def baseline_guesses(self, train: np.ndarray, rows: np.ndarray) -> dict[str, Tensor]:
        """Each cheap baseline's guesses for `rows`, from the labels of `train` alone."""
        is_own = np.array_equal(train, self.train.rows)
        target = self.target if is_own else self._target_for(train)
        answers = target.answers(self.data.truth(train))
        return baselines.guesses(target, self.inputs, train, answers, rows)

    def begin_epoch(self, generator: Generator) -> None:
        return None

    def examples(self, which: Batch, generator: Generator, random: np.random.Generator) -> Examples:
        return self.train.take(which).take(_share_of_a_step(self.data, self._settings))

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        return self.target.losses(logits, answers)

    def guesses(self, logits: Tensor) -> Tensor:
        return self.target.guesses(logits)

    def score(self, guesses: Tensor, examples: Examples) -> float:
        return self.target.score(guesses.double().numpy(), self.data.truth(examples.rows))

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        return self.target.merit(guesses, answers)

    def _target_for(self, train: np.ndarray) -> targets.Target:
        data, settings = self.data, self._settings
        if settings.by_auc and not (data.has_classes and count_classes(data) == 2):
            raise DataError("by_auc is for one label with two classes")
        metric = "auc" if settings.by_auc else data.node_metric
        choose = partial(baselines.best_scale, self.inputs)
        return targets.fitted(data, train, metric, settings.class_weights, choose)

    def _examples_of(self, rows: np.ndarray) -> Examples:
        answers = self.target.answers(self.data.truth(rows))
        return Examples(torch.from_numpy(rows)[None].to(self._device), answers.to(self._device))


class LinkTask:
    """Learns links. One that is held out carries no message in either direction.

    Validation and test each have as many fixed pairs without a link as with one. Training sets a
    pair against each link, drawn anew each time, and knows nothing of the held-out links.
    """

    metric = "auc"
    guess_shape: tuple[int, ...] = ()

    def __init__(self, data: Dataset, settings: Settings, seed: int, device: torch.device) -> None:
        if settings.folds or settings.class_weights:
            raise DataError("folds and class_weights are for the classes of nodes, not for links")
        self.classes: int | None = None
        self._settings = settings
        train, held_out, unlinked, val = splits.split_links(data, seed)
        self.val = _contrast(held_out[:, :val].to(device), unlinked[:, :val].to(device))
        self.test = _contrast(held_out[:, val:].to(device), unlinked[:, val:].to(device))
        self.data = replace(data, topology=data.topology.without(held_out.numpy()))
        if data.published and train is not None:
            ends = data.topology.edges_between(train).compacted().ends
            self.data.published = data.published._replace(edge_index=ends)
        self._links = self.data.topology.links()
        self.train_size = self._links.count
        self.epoch_size = math.ceil((settings.mask_links or 1) * self.train_size)
        self._train: ListedLinks | DealtLinks | NumberedLinks
        if settings.batch_size:
            self._train = NumberedLinks(self.data.topology, self._links, settings, self.epoch_size)
        elif not data.division.is_alone:
            topology = self.data.topology
            self._train = DealtLinks(topology, self._links, train, self.epoch_size, device)
        else:
            train = torch.from_numpy(self._links.all()) if train is None else train
            self._train = ListedLinks(data.topology, train.to(device), settings, self.epoch_size)
        if settings.negatives == "linked":
            is_linked = self.data.topology.either_way().degrees > 0
            linked = torch.from_numpy(np.flatnonzero(is_linked)).to(device)
            # The nodes that each end of a pair is drawn from.
            users = int(is_linked[: data.users].sum())
            self._linked = (linked[:users], linked[users:]) if data.users else (linked, linked)

    def split(self) -> Sequence[np.ndarray | Links]:
        return [self._links, self.val.links, self.test.links]

    def begin_epoch(self, generator: Generator) -> Edges | Topology | None:
        """With `mask_links`, the loss asks for links that carry no messages, as the test does."""
        return self._train.hide_some(generator) if self._settings.mask_links else None

    def examples(self, which: Batch, generator: Generator, random: np.random.Generator) -> Examples:
        links, most = self._train.wanted(which), self._settings.links_per_step
        if 0 < most < links.shape[1]:
            chosen = torch.randint(links.shape[1], [most], generator=generator, device=links.device)
            links = links[:, chosen]
        count, data, own = links.shape[1], self.data, _share_of_a_step(self.data, self._settings)
        if isinstance(self._train, DealtLinks):
            links = self._train.own_ends(links).to(links.device)
        if self._settings.negatives == "linked":
            # Otherwise a node with no link would be pushed away from all others and never pulled,
            # though it is the likeliest to lack a link.
            ends = [_choice(side, count, generator, random)[own] for side in self._linked]
            return _contrast(links, torch.stack(ends))
        drawn = splits.draw_pairs(data.num_nodes, count, generator, data.users)[:, own]
        examples = _contrast(links, drawn)
        # Ignoring the few draws that hit a link, and not dropping them, spares a GPU the wait.
        examples.answers[links.shape[1] :] *= self._train.are_unlinked(drawn)
        return examples

    def losses(self, logits: Tensor, answers: Tensor) -> Tensor:
        return F.softplus(-answers * logits) * answers.abs()

    def guesses(self, logits: Tensor) -> Tensor:
        return logits

    def score(self, guesses: Tensor, examples: Examples) -> float:
        return float(roc_auc_score(examples.answers.cpu() > 0, guesses))

    def merit(self, guesses: Tensor, answers: Tensor) -> Tensor:
        is_link = answers > 0
        return area_under_roc(guesses, is_link, ~is_link)


TASKS = ("node", "link", "graph")


def count_classes(data: Dataset) -> int:
    """Returns how many outputs a network needs: one for each class, tag and number."""
    outputs = sum(label.width for label in data.every_label)
    return as_size("the number of classes", outputs, "classes")


def _share_of_a_step(data: Dataset, settings: Settings) -> slice:
    """A mini-batch is small, so every process makes all of it."""
    return slice(None) if settings.batch_size else data.division.own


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
