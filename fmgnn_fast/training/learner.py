"""A network, its optimizers and its task: one step, or one score, over all processes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.nn.parallel import DistributedDataParallel

from fmgnn_fast.data.features import with_degrees
from fmgnn_fast.data.sampling import Sampler
from fmgnn_fast.data.topology import Edges, Topology
from fmgnn_fast.training import inference, ranks
from fmgnn_fast.training.network import Network
from fmgnn_fast.training.tasks import Batch, Examples, Task

# The default weight decay is a fixed Gaussian prior, so it counts for less the more data there is.
_PRIOR = 0.5
# Weight decay would pull curvatures and λ to 0, and so leave flat spaces that do not interact.
_NEVER_DECAYED = ("k", "lam")
_NEWEST_SHARE = 0.2  # of the running mean of predictions
# The random streams that derive from a run's seed. Stream 0 is the split's.
ORDER, _EXAMPLES, _DROPOUT, _MASK, _DRAWS = range(1, 6)


class Score(NamedTuple):
    value: float
    loss: float


def adam(module: torch.nn.Module, lr: float, weight_decay: float) -> torch.optim.Adam:
    groups: dict[float, list[Tensor]] = {}
    for name, parameter in module.named_parameters():
        decay = 0.0 if name.rpartition(".")[2] in _NEVER_DECAYED else weight_decay
        groups.setdefault(decay, []).append(parameter)
    listed = [{"params": group, "weight_decay": decay} for decay, group in groups.items()]
    return torch.optim.Adam(listed, lr, fused=True)


class Learner:
    """On the whole graph, the generator that drew the first weights goes on from step to step.

    With mini-batches it is seeded anew by the epoch and the batch, and so is dropout's own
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
            self._x = (network.scaling.of_all(data) if network.features else everyone).to(device)
        self._all_edges = self._epoch_edges = self._prepare(None)

        # For the consistency loss. A node's column is 0 until its first turn.
        self.mean_prediction: Tensor | None = None
        if settings.consistency and task.classes:
            self.mean_prediction = torch.zeros(task.classes, data.num_nodes, device=device)
        decay = _PRIOR / task.train_size if settings.weight_decay is None else settings.weight_decay
        self.optimizers: list[torch.optim.Optimizer] = [adam(network.gnn, settings.lr, decay)]
        if network.features is None:
            # A batch touches few rows of the table. NCCL cannot add sparse gradients.
            table, over_nccl = network.embedding, ranks.count() > 1 and device.type == "cuda"
            table.sparse = bool(settings.batch_size and settings.lr) and not over_nccl
            self.optimizers.append(
                torch.optim.SparseAdam(table.parameters(), settings.lr)
                if table.sparse
                else adam(table, settings.lr, 0)
            )
        self._shared = DistributedDataParallel(network) if ranks.count() > 1 else network

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, *stream])

    def reseed(self, generator: Generator, *stream: int) -> None:
        generator.manual_seed(int(self.random(*stream).integers(2**62)))

    def begin_epoch(self, epoch: int) -> None:
        if self._settings.batch_size:
            self.reseed(self.generator, _MASK, epoch)
        if (edges := self.task.begin_epoch(self.generator)) is not None:
            self._epoch_edges = self._prepare(edges)

    def step(self, which: Batch, epoch: int, batch: int) -> Tensor:
        loss = self.backward(which, epoch, batch)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def backward(self, which: Batch, epoch: int, batch: int) -> Tensor:
        """Leaves in every process the gradient of the whole batch's mean loss, and estimates it."""
        network, size = self.network.train(), self._settings.batch_size
        if self._dropout is not self.generator:
            self.reseed(self._dropout, _DROPOUT, epoch, batch, ranks.rank())
        if size:
            self.reseed(self.generator, _DRAWS, epoch, batch)
        else:  # in the random stream of the published scores, dropout precedes the examples
            out = self._shared(*self._epoch_edges)
        random = self.random(_EXAMPLES, epoch, batch)
        examples = self.task.examples(which, self.generator, random)
        own = examples.take(slice(ranks.rank(), None, ranks.count()))
        # A process with no example still takes part in the sum.
        nodes, answers = own if own.size else examples.take(slice(1))
        rows = nodes
        others: Batch = slice(None)  # the nodes of the consistency loss
        other_rows = others
        if size:
            salt, drawn = int(random.integers(2**62)), self._draw_for_consistency(size)
            out, (rows, other_rows) = self._sampled(self._shared, [nodes, drawn], salt)
            others = drawn
        losses = self.task.losses(network.logits(out, rows), answers.to(out.device))
        # DistributedDataParallel takes the mean over the processes, whose shares may differ.
        loss = losses[: own.size].sum() * (ranks.count() / examples.size)
        if self.mean_prediction is not None:
            loss = loss + self._settings.consistency * self._inconsistency(out[other_rows], others)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def validate(self) -> Score:
        """The same in every process. With mini-batches it is taken on one fixed sample."""
        network, val, parts = self.network.eval(), self.task.val, []
        size = -(-min(self._settings.batch_size or val.size, val.size) // ranks.count())
        for first in range(ranks.rank() * size, val.size, ranks.count() * size):
            nodes, answers = val.take(slice(first, first + size))
            if self._settings.batch_size:
                out, (rows,) = self._sampled(network, [nodes], salt=0)
            else:
                out, rows = network(*self._all_edges), nodes
            parts.append(self._judge(network.logits(out, rows), answers))
        everyones = (part for own in ranks.gather(parts) for part in own)
        guesses, answers, losses = map(torch.cat, zip(*everyones, strict=True))
        return Score(self.task.merit(guesses, answers), float(losses.mean()))

    @torch.no_grad()
    def exact_guesses(self, examples: Examples) -> Tensor:
        """With every edge, in this process alone. They come back on the CPU."""
        network, data, nodes = self.network.eval(), self.task.data, examples.nodes
        slices: Iterable[Tensor]
        if not self._settings.batch_size:
            slices = [network.logits(network(*self._all_edges), nodes)]
        elif network.classes:
            slices = inference.class_logits(network, data, nodes[0].numpy())
        else:
            slices = [inference.link_logits(network, data, nodes)]
        return torch.cat([self._guesses(logits) for logits in slices])

    def _prepare(self, edges: Edges | None) -> tuple[Any, Any]:
        """For these edges or all: the network's arguments, or else the data and their sampler."""
        network, data, settings = self.network, self.task.data, self._settings
        if settings.batch_size:
            if edges is not None:
                weights = None if edges.weights is None else edges.weights.numpy()
                shape = data.num_nodes, data.topology.directed
                topology = Topology.from_edges(edges.ends.numpy(), weights, *shape)
                data = replace(data, topology=topology)
            return data, Sampler(data.topology, network.norm, [settings.neighbors] * network.depth)
        x, edges = self._x, edges or data.edges()
        if settings.degree_features:  # those of all edges would give the masked links away
            x = with_degrees(x, edges.ends[1].bincount(minlength=len(x)).to(x.device))
        return x, edges.normalized(len(x), network.norm, x.device) if network.depth else []

    def _sampled(
        self, module: torch.nn.Module, groups: list[Tensor], salt: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The output on a sample around these groups of nodes, and their rows in it."""
        network = self.network
        data, sampler = self._epoch_edges if network.training else self._all_edges
        seeds, places = inference.distinct(torch.cat([group.flatten() for group in groups]))
        reached, blocks = sampler.blocks(seeds, salt, network.device)
        rows = places.to(network.device).split([group.numel() for group in groups])
        out = module(network.inputs(data, reached), blocks)
        return out, [row.view(group.shape) for row, group in zip(rows, groups, strict=True)]

    def _draw_for_consistency(self, size: int) -> Tensor:
        """The nodes, labelled or not, that stand for all in a mini-batch's consistency loss."""
        nodes = self.task.data.num_nodes
        count = 0 if self.mean_prediction is None else min(size, nodes)
        return torch.randint(nodes, [count], generator=self.generator).unique()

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

    def _judge(self, logits: Tensor, answers: Tensor) -> list[Tensor]:
        """Each example's guess, answer and loss. The logits of all might not fit in memory."""
        losses = self.task.losses(logits, answers.to(logits.device))
        return [self._guesses(logits), answers.cpu(), losses.cpu()]

    def _guesses(self, logits: Tensor) -> Tensor:
        check_finite(logits)
        return self.task.guesses(logits).cpu()


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise FloatingPointError("training diverged: try a lower learning rate")
