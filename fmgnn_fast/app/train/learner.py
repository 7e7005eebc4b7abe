"""A network, its optimizers and its task: one step, or one score, over all processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.features import with_degrees
from fmgnn_fast.app.data.topology import Edges, Topology
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.runs.capture import CapturedStep
from fmgnn_fast.app.train import inference, joined_batch
from fmgnn_fast.app.train.adam import RowAdam, adam
from fmgnn_fast.app.train.batches import Sample, samples_ahead
from fmgnn_fast.app.train.divided_graph import DividedGraph
from fmgnn_fast.app.train.layers import with_sizes
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.tasks import Batch, Examples, Task
from fmgnn_fast.nn.utils import freeze_pattern, share_statistics

T = TypeVar("T")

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

    Each process takes its share of a step's examples, and the gradients are summed. Of a divided
    graph, it holds only its share of the edges and of every table with a row for each node.
    """

    def __init__(self, network: Network, task: Task, generator: Generator) -> None:
        self.network, self.task = network, task
        self._settings = settings = network.settings
        data, device, place = task.data, network.device, task.val.nodes.device
        self._division = division = data.division
        if place.type != "cpu":
            generator = Generator(place).manual_seed(settings.seed)
        is_shared = not settings.batch_size and ranks.count() == 1
        self.generator, self._dropout = generator, generator if is_shared else Generator(device)
        network.dropout.generator = self._dropout
        if not settings.batch_size:
            own = division.rows(data.num_nodes)[:, None]
            if (x := data.vectors.get(network)) is None:
                x = network.scaling.of_all(data) if network.features else own
            self._x = with_sizes(x, data.topology.degrees[division.own], settings.sizes).to(device)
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
            nodes = division.size(data.num_nodes)
            self.mean_prediction = torch.zeros(task.classes, nodes, device=device)
        decay = _PRIOR / task.train_size if settings.weight_decay is None else settings.weight_decay
        self.optimizers: list[torch.optim.Optimizer] = [adam(network.gnn, settings.lr, decay)]
        if network.features is None:
            table, lr, is_divided = network.embedding, settings.lr, not division.is_alone
            table.sparse = bool(settings.batch_size and (lr or is_divided))  # a batch has few rows
            self.optimizers.append(
                RowAdam(table.weight, lr, is_divided) if table.sparse else adam(table, lr, 0)
            )
        self._copied = [*(network if division.is_alone else network.gnn).parameters()]
        self._counts_nodes = ranks.count() > 1 and (
            settings.norm == "batch" or settings.link_embeddings == "centered"
        )
        if ranks.count() > 1:  # unlike machines may have rounded the first weights differently
            weights = {name: value.cpu() for name, value in network.gnn.state_dict().items()}
            share_statistics(network.gnn).load_state_dict(ranks.from_first(lambda: weights))

    @property
    def validates_exactly(self) -> bool:
        """Whether `validate` uses every edge. A sample's score is too low to report or compare."""
        is_one_graph = self.task.data.graph_offsets is None
        return not (self._settings.batch_size and is_one_graph and self.network.depth)

    @property
    def infers_in_slices(self) -> bool:
        """Whether `exact_guesses` takes a pass of `inference`, and not the graph of the steps."""
        return bool(self._settings.batch_size) or not self._division.is_alone

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, *stream])

    def reseed(self, generator: Generator, *stream: int) -> None:
        generator.manual_seed(int(self.random(*stream).integers(2**62)))

    def steps(self, epoch: int, batches: Sequence[Batch], first: int = 0) -> Iterator[Tensor]:
        """Takes an epoch's steps from this one on, and yields their losses."""
        self.begin_epoch(epoch)
        if not self._settings.batch_size:
            self._anneal(epoch)
            yield self.step(batches[0], epoch, 0)
            return
        numbers = range(first, len(batches))
        samples = self._ahead(lambda n: self._sample(batches[n], epoch, n), numbers)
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
        """Leaves in every process the gradient of the whole batch's mean loss, and returns it.

        Of a divided table it has its own rows.
        `sample` is this mini-batch's, if it has been made ahead.
        """
        network = self.network.train()
        if self._dropout is not self.generator:
            self.reseed(self._dropout, _DROPOUT, epoch, batch, ranks.rank())
        others: Batch = slice(None)  # the nodes of the consistency loss
        other_rows, all_others = others, self.task.data.num_nodes
        if self._settings.batch_size:
            sample = (sample or self._sample(which, epoch, batch)).to(network.device)
            (out, logits), answers, count = self._forward(sample), sample.answers, sample.examples
            others, other_rows, all_others = sample.others, sample.other_rows, sample.all_others
        else:  # in the random stream of the published scores, dropout precedes the examples
            out, logits_of = self._on_the_whole_graph(*self._epoch_edges)
            random = self.random(_EXAMPLES, epoch, batch)
            nodes, answers = self.task.examples(which, self.generator, random)
            logits, count = logits_of(nodes), int(shares.total(self._division, len(answers)))
        loss = self.task.losses(logits, answers).sum() * (1 / count if ranks.rank() < count else 0)
        if self.mean_prediction is not None:
            inconsistency = self._inconsistency(out[other_rows], others, all_others)
            loss = loss + self._settings.consistency * inconsistency
        loss.backward()
        return joined_batch.add_up(loss.detach(), self._copied)

    @torch.no_grad()
    def validate(self) -> Score:
        """Scores the validation examples, with the same result in every process.

        With mini-batches, their neighbours are one fixed sample.
        """
        self.network.eval()
        val = self.task.val
        size = self._settings.batch_size or val.size
        parts = [
            joined_batch.own_part(n, min(n + size, val.size)) for n in range(0, val.size, size)
        ]
        # Each example's guess and loss. The logits of all might not fit in memory.
        losses = torch.zeros(val.size, dtype=torch.float64, device=self.scores_on)
        guesses = losses.new_zeros(val.size, *self.task.guess_shape)
        found = self._val_logits([part for part, _ in parts])
        for (part, is_own), (logits, answers) in zip(parts, found, strict=True):
            if is_own:
                guesses[part] = self.task.guesses(logits.to(self.scores_on))
                is_finite = logits.isfinite().all()
                losses[part] = self.task.losses(logits, answers).where(is_finite, torch.nan)
        merit = self.task.merit(ranks.total(guesses), self._val_answers)
        return Score(merit, ranks.total(losses).mean())

    def _val_logits(self, parts: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the logits of each part of the validation examples, with its answers."""
        network, examples = self.network, map(self.task.val.take, parts)
        if not self._settings.batch_size:
            for nodes, answers in examples:
                yield self._on_the_whole_graph(*self._all_edges)[1](nodes), answers
            return
        for made in self._ahead(partial(self._around, self._all_edges), examples):
            sample = made.to(network.device)
            yield self._forward(sample)[1], sample.answers

    @torch.no_grad()
    def exact_guesses(self, examples: Examples) -> Tensor:
        """Returns the guesses on the CPU, made with every edge. Call it through `shares.once`."""
        network, data, nodes = self.network.eval(), self.task.data, examples.nodes
        if not self.infers_in_slices:
            return self._guesses(network.logits(network(*self._all_edges), nodes))
        if not network.classes:
            return self._guesses(inference.link_logits(network, data, nodes))
        slices = inference.class_logits(network, data, examples.rows)
        return shares.whole(self._division, torch.cat([*map(self._guesses, slices)]))

    def _ahead(self, make: Callable[[T], Sample], items: Iterable[T]) -> Iterator[Sample]:
        return samples_ahead(make, items, self.network.device, not self._division.is_alone)

    def _forward(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """Returns the network's output for a sample on its device, and the examples' logits."""
        network, counted, mean = self.network, sample.counted, None
        with joined_batch.counting(network, counted):
            out = network(sample.inputs, sample.neighborhood.blocks(network.device))
        if counted is not None and self._settings.link_embeddings == "centered":
            mean = joined_batch.mean(out, counted)
        return out, network.logits(out, sample.rows, mean)

    def _on_the_whole_graph(
        self, x: Tensor, graph: Any
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns the output for this process's nodes, and what reads examples' logits off it."""
        if isinstance(graph, DividedGraph):
            return (out := graph.output(x)), partial(graph.logits, out)
        return (out := self.network(x, graph)), partial(self.network.logits, out)

    def exact_merit(self, examples: Examples) -> float:
        """Returns the task's merit of the `exact_guesses`."""
        return float(self.task.merit(self.exact_guesses(examples).double(), examples.answers.cpu()))

    def _anneal(self, epochs_done: float) -> None:
        if (settings := self._settings).anneal:
            share = (1 + math.cos(math.pi * epochs_done / settings.epochs)) / 2
            for group in (group for each in self.optimizers for group in each.param_groups):
                group["lr"] = share * settings.lr

    def _prepare(self, edges: Edges | Topology | None) -> tuple[Any, Any]:
        """Prepares these edges, or all, for the steps.

        On the whole graph that gives the inputs and the graph, and for mini-batches the data and
        their sampler.
        """
        network, data, settings = self.network, self.task.data, self._settings
        data = replace(data, topology=edges) if isinstance(edges, Topology) else data
        if settings.batch_size:
            return data, network.sampler(data)
        if not self._division.is_alone:
            x, degrees = self._x, torch.from_numpy(data.topology.degrees[self._division.own])
            x = with_degrees(x, degrees.to(x.device)) if settings.degree_features else x
            return x, DividedGraph(network, data.topology)
        assert not isinstance(edges, Topology)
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
        division = self._division
        own = others[division.owner(others) == division.rank]
        sample = self._around(self._epoch_edges, _own_share(examples), own, salt)
        if self._counts_nodes and division.is_alone:  # whole graphs, which have no node in common
            is_own = ranks.rank() < examples.size
            sample = sample._replace(counted=torch.full([len(sample.inputs)], is_own))
        own = division.place(own)
        return sample._replace(others=own, examples=examples.size, all_others=len(others))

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
        sample = Sample(inputs, neighborhood, rows, answers, others, other_rows, examples.size)
        if not self._counts_nodes or self._division.is_alone:
            return sample
        within = neighborhood.nodes_within[:-1] or [len(seeds)]  # the last hop gives only inputs
        return sample._replace(counted=joined_batch.counted_nodes(self._division, reached, within))

    def _inconsistency(self, logits: Tensor, nodes: Batch, count: int | None = None) -> Tensor:
        """How far the nodes are from their running mean (Laine and Aila 2017), sharpened.

        It is this process's part of the mean over `count` nodes, or over these.
        """
        assert self.mean_prediction is not None
        # Classes first: torch's sums over a short last dimension are not vectorised.
        prediction = logits.t().contiguous().softmax(0)
        before, newest = self.mean_prediction[:, nodes], prediction.detach()
        mean = before.lerp(newest, torch.where(before.sum(0) > 0, _NEWEST_SHARE, 1.0))
        self.mean_prediction[:, nodes] = mean
        sharp = mean.square()
        error = F.mse_loss(prediction, sharp / sharp.sum(0), reduction="sum")
        return error / (count or mean.shape[1])

    def _guesses(self, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise diverged()
        return self.task.guesses(logits.to(self.scores_on)).cpu()


def diverged() -> FloatingPointError:
    return FloatingPointError("training diverged: try a lower learning rate")


def _own_share(examples: Examples) -> Examples:
    return examples.take(joined_batch.own_part(0, examples.size)[0])
