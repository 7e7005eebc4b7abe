"""A network, its optimizers and its task: one step, or one score, over all processes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.nn.parallel import DistributedDataParallel

from fmgnn_fast.app.data.features import with_degrees
from fmgnn_fast.app.data.topology import Edges, Topology
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.runs.capture import CapturedStep
from fmgnn_fast.app.train import inference
from fmgnn_fast.app.train.adam import RowAdam, adam
from fmgnn_fast.app.train.batches import Sample, samples_ahead
from fmgnn_fast.app.train.layers import with_sizes
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.tasks import Batch, Examples, Task
from fmgnn_fast.nn.utils import freeze_pattern

# The default weight decay is a fixed Gaussian prior, so it counts for less the more data there is.
_PRIOR = 0.5
_NEWEST_SHARE = 0.2  # of the running mean of predictions
# The random streams that derive from a run's seed. Stream 0 is the split's.
ORDER, _EXAMPLES, _DROPOUT, _MASK, _DRAWS = range(1, 6)


class Score(NamedTuple):
    """A validation score and its loss, in float64 and on the learner's `scores_on`."""

    value: Tensor
    loss: Tensor  # NaN if the network has diverged


class Learner:
    """Takes a network's steps, and scores it.

    On the whole graph, the generator that drew the first weights goes on from step to step.

    A mini-batch's draws follow from the epoch and the batch, and so do those of dropout's own
    generator with several processes. A run can thus go on from any step.
    """

    def __init__(self, network: Network, task: Task, generator: Generator) -> None:
        self.network, self.task = network, task
        self._settings = settings = network.settings
        data, device, place = task.data, network.device, task.val.nodes.device
        if place.type != "cpu":
            generator = Generator(place).manual_seed(settings.seed)
        is_shared = not settings.batch_size and ranks.count() == 1
        self.generator, self._dropout = generator, generator if is_shared else Generator(device)
        network.dropout.generator = self._dropout
        if not settings.batch_size:
            everyone = torch.arange(data.num_nodes)[:, None]
            if (x := data.vectors.get(network)) is None:
                x = network.scaling.of_all(data) if network.features else everyone
            self._x = with_sizes(x, data.topology.degrees, settings.sizes).to(device)
            if self._x.is_sparse_csr:
                freeze_pattern(self._x)
        self._all_edges = self._epoch_edges = self._prepare(None)
        self.scores_on = (
            device if device.type == "cuda" else torch.device("cpu")
        )  # MPS lacks float64
        self._val_answers = task.val.answers.to(self.scores_on)
        # Whether every step does the same work on the same memory, as a CUDA graph does.
        self.can_replay = is_shared and device.type == "cuda" and not settings.anneal

        # For the consistency loss. A node's column is 0 until its first turn.
        self.mean_prediction: Tensor | None = None
        if settings.consistency and task.classes and data.has_classes:
            self.mean_prediction = torch.zeros(task.classes, data.num_nodes, device=device)
        decay = _PRIOR / task.train_size if settings.weight_decay is None else settings.weight_decay
        self.optimizers: list[torch.optim.Optimizer] = [adam(network.gnn, settings.lr, decay)]
        if network.features is None:
            # A batch touches few rows of the table. NCCL cannot add sparse gradients.
            table, over_nccl = network.embedding, ranks.count() > 1 and device.type == "cuda"
            table.sparse = bool(settings.batch_size and settings.lr) and not over_nccl
            lr = settings.lr
            self.optimizers.append(
                RowAdam(table.weight, lr) if table.sparse else adam(table, lr, 0)
            )
        self._shared = DistributedDataParallel(network) if ranks.count() > 1 else network

    @property
    def validates_exactly(self) -> bool:
        """Whether `validate` uses every edge. A sample's score is too low to report or compare."""
        is_one_graph = self.task.data.graph_offsets is None
        return not (self._settings.batch_size and is_one_graph and self.network.depth)

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, *stream])

    def reseed(self, generator: Generator, *stream: int) -> None:
        generator.manual_seed(int(self.random(*stream).integers(2**62)))

    def steps(self, epoch: int, batches: list[Batch], first: int = 0) -> Iterator[Tensor]:
        """Takes an epoch's steps from this one on, and yields their losses."""
        self.begin_epoch(epoch)
        if not self._settings.batch_size:
            self._anneal(epoch)
            yield self.step(batches[0], epoch, 0)
            return
        numbers, device = range(first, len(batches)), self.network.device
        samples = samples_ahead(lambda n: self._sample(batches[n], epoch, n), numbers, device)
        for number, sample in zip(numbers, samples, strict=True):
            self._anneal(epoch + number / len(batches))
            yield self.step(batches[number], epoch, number, sample)

    def captured_epoch(self) -> CapturedStep:
        """Returns an epoch on the whole graph as a step that a GPU can replay, if `can_replay`.

        It serves for every epoch, since all that varies between them comes from the generator.
        """

        def changed() -> Iterator[Tensor]:
            yield from self.network.state_dict(keep_vars=True).values()  # a norm's averages too
            for optimizer in self.optimizers:
                yield from (x for state in optimizer.state.values() for x in state.values())
            if self.mean_prediction is not None:
                yield self.mean_prediction

        def epoch() -> Tensor:
            (loss,) = self.steps(0, [slice(None)])
            return loss

        return CapturedStep(epoch, changed, self.network.device, [self.generator])

    def begin_epoch(self, epoch: int) -> None:
        if self._settings.batch_size:
            self.reseed(self.generator, _MASK, epoch)
        if (edges := self.task.begin_epoch(self.generator)) is not None:
            self._epoch_edges = self._prepare(edges)

    def step(self, which: Batch, epoch: int, batch: int, sample: Sample | None = None) -> Tensor:
        try:
            loss = self.backward(which, epoch, batch, sample)
            for optimizer in self.optimizers:
                optimizer.step()
        finally:  # an eager step follows a capture that failed half way
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        return loss

    def backward(
        self, which: Batch, epoch: int, batch: int, sample: Sample | None = None
    ) -> Tensor:
        """Leaves in every process the gradient of the whole batch's mean loss, and estimates it.

        `sample` is this mini-batch's, if it has been made ahead.
        """
        network = self.network.train()
        if self._dropout is not self.generator:
            self.reseed(self._dropout, _DROPOUT, epoch, batch, ranks.rank())
        others: Batch = slice(None)  # the nodes of the consistency loss
        other_rows = others
        if self._settings.batch_size:
            sample = (sample or self._sample(which, epoch, batch)).to(network.device)
            out = self._shared(sample.inputs, sample.neighborhood.blocks(network.device))
            rows, answers, others, other_rows, count = sample[2:]
        else:  # in the random stream of the published scores, dropout precedes the examples
            out = self._shared(*self._epoch_edges)
            random = self.random(_EXAMPLES, epoch, batch)
            examples = self.task.examples(which, self.generator, random)
            (rows, answers), count = _own_share(examples), examples.size
        losses = self.task.losses(network.logits(out, rows), answers)
        # DistributedDataParallel takes the mean over the processes, whose shares may differ.
        loss = losses.sum() * (ranks.count() / count if ranks.rank() < count else 0)
        if self.mean_prediction is not None:
            loss = loss + self._settings.consistency * self._inconsistency(out[other_rows], others)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def validate(self) -> Score:
        """Scores the validation examples, with the same result in every process.

        With mini-batches, their neighbours are one fixed sample.
        """
        self.network.eval()
        val = self.task.val
        size = -(-min(self._settings.batch_size or val.size, val.size) // ranks.count())
        firsts = range(ranks.rank() * size, val.size, ranks.count() * size)
        parts = [slice(first, first + size) for first in firsts]
        # Each example's guess and loss. The logits of all might not fit in memory.
        losses = torch.zeros(val.size, dtype=torch.float64, device=self.scores_on)
        guesses = losses.new_zeros(val.size, *self.task.guess_shape)
        for part, (logits, answers) in zip(parts, self._val_logits(parts), strict=True):
            guesses[part] = self.task.guesses(logits.to(self.scores_on))
            is_finite = logits.isfinite().all()
            losses[part] = self.task.losses(logits, answers).where(is_finite, torch.nan)
        merit = self.task.merit(ranks.total(guesses), self._val_answers)
        return Score(merit, ranks.total(losses).mean())

    def _val_logits(self, parts: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the logits of each part of the validation examples, with its answers."""
        network, device = self.network, self.network.device
        examples = map(self.task.val.take, parts)
        if not self._settings.batch_size:
            for nodes, answers in examples:
                yield network.logits(network(*self._all_edges), nodes), answers
            return
        for made in samples_ahead(partial(self._around, self._all_edges), examples, device):
            sample = made.to(device)
            out = network(sample.inputs, sample.neighborhood.blocks(device))
            yield network.logits(out, sample.rows), sample.answers

    @torch.no_grad()
    def exact_guesses(self, examples: Examples) -> Tensor:
        """Returns the guesses on the CPU, made with every edge and in this process alone."""
        network, data, nodes = self.network.eval(), self.task.data, examples.nodes
        slices: Iterable[Tensor]
        if not self._settings.batch_size:
            slices = [network.logits(network(*self._all_edges), nodes)]
        elif network.classes:
            slices = inference.class_logits(network, data, nodes[0].numpy())
        else:
            slices = [inference.link_logits(network, data, nodes)]
        return torch.cat([self._guesses(logits) for logits in slices])

    def exact_merit(self, examples: Examples) -> float:
        """Returns the task's merit of the `exact_guesses`."""
        return float(self.task.merit(self.exact_guesses(examples).double(), examples.answers.cpu()))

    def _anneal(self, epochs_done: float) -> None:
        if (settings := self._settings).anneal:
            share = (1 + math.cos(math.pi * epochs_done / settings.epochs)) / 2
            for group in (group for each in self.optimizers for group in each.param_groups):
                group["lr"] = share * settings.lr

    def _prepare(self, edges: Edges | None) -> tuple[Any, Any]:
        """Prepares these edges, or all, for the steps.

        On the whole graph that gives the network's arguments, and for mini-batches the data and
        their sampler.
        """
        network, data, settings = self.network, self.task.data, self._settings
        if settings.batch_size:
            if edges is not None:
                weights = None if edges.weights is None else edges.weights.numpy()
                shape = data.num_nodes, data.topology.directed
                topology = Topology.from_edges(edges.ends.numpy(), weights, *shape)
                data = replace(data, topology=topology)
            return data, network.sampler(data)
        is_kept = edges is None and not settings.edge_attention
        x, edges = self._x, edges or data.edges()
        if settings.degree_features:  # those of all edges would give the masked links away
            x = with_degrees(x, edges.degrees(len(x)).to(x.device))
        if not network.depth:
            return x, []
        graph = edges.normalized(len(x), network.norm, x.device)
        return x, graph.for_many_steps() if is_kept else graph

    def _sample(self, which: Batch, epoch: int, batch: int) -> Sample:
        """Samples this process's share of a mini-batch. It uses nothing that a step changes."""
        generator, random = Generator(), self.random(_EXAMPLES, epoch, batch)
        self.reseed(generator, _DRAWS, epoch, batch)
        examples = self.task.examples(which, generator, random)
        salt, nodes = int(random.integers(2**62)), self.task.data.num_nodes
        # These nodes, labelled or not, stand for all in the consistency loss.
        count = 0 if self.mean_prediction is None else min(self._settings.batch_size or 0, nodes)
        others = torch.randint(nodes, [count], generator=generator).unique()
        sample = self._around(self._epoch_edges, _own_share(examples), others, salt)
        return sample._replace(examples=examples.size)

    def _around(
        self,
        edges: tuple[Any, Any],
        examples: Examples,
        others: Tensor | None = None,
        salt: int = 0,
    ) -> Sample:
        (data, sampler), (nodes, answers) = edges, examples
        others = nodes.new_empty(0) if others is None else others
        seeds, places = inference.distinct(torch.cat([nodes.flatten(), others]))
        reached, neighborhood = sampler.around(seeds, salt)
        rows, other_rows = places.split([nodes.numel(), len(others)])
        inputs, rows = self.network.inputs(data, reached), rows.view(nodes.shape)
        return Sample(inputs, neighborhood, rows, answers, others, other_rows, examples.size)

    def _inconsistency(self, logits: Tensor, nodes: Batch) -> Tensor:
        """How far the nodes are from their running mean (Laine and Aila 2017), sharpened."""
        assert self.mean_prediction is not None
        # Classes first: torch's sums over a short last dimension are not vectorised.
        prediction = logits.t().contiguous().softmax(0)
        newest, before = ranks.mean(prediction.detach()), self.mean_prediction[:, nodes]
        mean = before.lerp(newest, torch.where(before.sum(0) > 0, _NEWEST_SHARE, 1.0))
        self.mean_prediction[:, nodes] = mean
        sharp = mean.square()
        return F.mse_loss(prediction, sharp / sharp.sum(0), reduction="sum") / mean.shape[1]

    def _guesses(self, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise diverged()
        return self.task.guesses(logits.to(self.scores_on)).cpu()


def diverged() -> FloatingPointError:
    return FloatingPointError("training diverged: try a lower learning rate")


def _own_share(examples: Examples) -> Examples:
    """Returns this process's share of the examples.

    A process without any gets one that does not count, so that it still takes part in the sum of
    the gradients.
    """
    own = examples.take(slice(ranks.rank(), None, ranks.count()))
    return own if own.size else examples.take(slice(1))
