"""Any model with its inputs and its decoder, as steps that run on a graph, a sample or a slice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, pairwise, repeat
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch_geometric.nn import Linear

from fmgnn_fast import Graph, ops
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.data.features import DEGREE_COLUMNS, Scaling, with_degrees
from fmgnn_fast.app.data.sampling import Sampler
from fmgnn_fast.app.data.topology import Norm
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs import shared_folder
from fmgnn_fast.app.train import layers
from fmgnn_fast.app.train.input_hops import HopScales, with_hops
from fmgnn_fast.app.train.randomness import DrawingFrom, Dropout
from fmgnn_fast.app.train.rivals import (
    CURVATURES,
    GAT,
    GIL,
    H2HGCN,
    SAGE,
    Conv,
    FlatConv,
    LinkDecoder,
    Stack,
    Step,
    build_rival,
)
from fmgnn_fast.app.train.settings import RIVALS, Settings
from fmgnn_fast.nn import FMGNN, ManifoldFusion

_EMBEDDING_NORM = 0.1
_EVENING_ROUNDS = 30
_MOMENTUM_OF_BATCHES = 0.1  # of a batch norm's averages


class Network(torch.nn.Module):
    """Takes `features` numbers for each node or, with None, learns a vector for each of `nodes`.

    With a number of `classes` it gives their logits, and otherwise embeddings for links. With a
    `division`, it holds this process's share of the vectors, and all processes run it together.
    """

    def __init__(
        self,
        settings: Settings,
        scaling: Scaling,
        features: int | None,
        nodes: int,
        classes: int | None,
        division: Division = ALONE,
    ) -> None:
        super().__init__()
        if settings.axis_readout:
            if not classes:
                raise DataError("the setting axis_readout is for the labels of nodes")
            settings = replace(settings, hidden=classes, coreset_size=2 * classes)
        self.settings, self.scaling = settings, scaling
        self.features, self.nodes, self.classes = features, nodes, classes
        self.division = division
        self.curvature = CURVATURES.get(settings.model)
        self.dropout = Dropout(settings.dropout)
        width = settings.hidden if features is None else scaling.width(features)
        if settings.input_hops and not (features and classes):
            raise DataError("the setting input_hops is for the labels of nodes with features")
        width *= 1 + settings.input_hops
        if settings.sizes != "none":
            if features is None:
                raise DataError("the setting sizes needs features")
            width = layers.SIZE_COLUMNS + width * (settings.sizes == "added")
        width += DEGREE_COLUMNS * settings.degree_features
        self.gnn = (
            build_rival(settings, width, classes, self.dropout)
            if settings.model in RIVALS
            else build_fmgnn(settings, width, classes)
        )
        if settings.input_hops:
            self.hop_scales = HopScales(width)
        if features is None:
            vectors = _first_vectors(nodes, settings.hidden, division)
            self.embedding = torch.nn.Embedding.from_pretrained(vectors, freeze=False)

    @classmethod
    def untrained(
        cls,
        settings: Settings,
        scaling: Scaling,
        data: Dataset,
        classes: int | None,
        generator: Generator,
    ) -> Self:
        """Draws the first weights from this generator alone."""
        with DrawingFrom(generator):
            network = cls(
                settings, scaling, data.num_features, data.num_nodes, classes, data.division
            )
        for module in network.modules() if settings.orthogonal else ():
            if isinstance(module, Linear):
                torch.nn.init.orthogonal_(module.weight, generator=generator)
        if settings.even_coreset and isinstance(network.gnn, FMGNN):
            network.gnn.readout.coreset.copy_(_evened(network.gnn.readout.coreset))
        if settings.axis_readout and isinstance(network.gnn, FMGNN):
            layers.read_axes(network.gnn)
        return network.float()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def depth(self) -> int:
        """How many edges away a node's result can see."""
        return sum(step.hops for step in chain(*self.steps()) if isinstance(step, Conv))

    @property
    def norm(self) -> Norm:
        settings = self.settings
        if settings.model == "sage" or (settings.root_weight and settings.mean_aggregation):
            return "neighbor_mean"
        is_mean = settings.mean_aggregation or settings.model in ("gat", "gil")
        return "mean" if is_mean else "symmetric"

    def only_sums(self, conv: Conv) -> bool:
        """Whether a hop of this conv is a sum with the weights of Â, and so needs no block."""
        return not (isinstance(conv, SAGE | GAT) or self.settings.edge_attention)

    def sampler(self, data: Dataset) -> Any:
        """Returns what finds the nodes and edges that a mini-batch needs."""
        return Sampler(data.topology, self.norm, [self.settings.neighbors] * self.depth)

    def with_input_hops(self, data: Dataset, learns_scales: bool = False) -> Dataset:
        """Returns the data with the table that `inputs` reads, if the network has `input_hops`."""
        if not (hops := self.settings.input_hops):
            return data
        table = with_hops(data, self.scaling, self.norm, hops)
        if learns_scales:
            self.hop_scales.fit(data, table, hops)
        return replace(data, vectors={self: table})

    def inputs(self, data: Dataset, nodes: np.ndarray) -> Tensor:
        """Returns the nodes' scaled features, or else their vectors or numbers, on the host."""
        if self in data.vectors:
            x = shares.table_rows(data.division, data.vectors[self], nodes)
        elif self.features:
            x = self.scaling.apply(data, nodes)
        else:
            x = torch.from_numpy(nodes)[:, None]
        x = layers.with_sizes(x, data.topology.degrees[nodes], self.settings.sizes)
        if self.settings.degree_features:
            x = with_degrees(x, torch.from_numpy(data.topology.degrees[nodes]))
        return x

    def read_in(self, inputs: Tensor, is_own_share: bool = False) -> Tensor:
        """Turns the result of `inputs` into what the first layer takes.

        If it `is_own_share`, with a row for each of this process's nodes, no vector is fetched.
        """
        if self.settings.input_hops:
            return self.hop_scales(inputs)
        if inputs.is_floating_point():  # features, or the vectors of a graph with new nodes
            return inputs
        nodes, division, table = inputs[:, 0], self.division, self.embedding
        if is_own_share:
            vectors = table.weight
        elif division.is_alone:
            vectors = table(nodes)
        else:
            vectors = division.look_up(nodes, are_distinct=True).fetch(table.weight)
        return torch.cat([vectors, inputs[:, 1:]], 1) if inputs.shape[1] > 1 else vectors

    def steps(self) -> tuple[list[Step], list[Step]]:
        """Returns the steps from the inputs to the embeddings, and from there to the logits."""
        gnn = self.gnn
        body: list[Step]
        head: list[Step]
        if isinstance(gnn, FMGNN):
            body, head = [*layers.as_steps(gnn, self.dropout), gnn.readout], [gnn.classify]
        else:
            body, head = gnn.steps() if isinstance(gnn, GIL | H2HGCN) else self._stacked_steps(gnn)
        if self.classes and self.settings.temperature != 1:
            head.append(lambda logits: logits / self.settings.temperature)
        return [self.read_in, *body], head

    def _stacked_steps(self, gnn: Stack) -> tuple[list[Step], list[Step]]:
        stack = []
        for index, conv in enumerate(gnn.convs):
            assert isinstance(conv, Conv)
            # Dropout scales by 0 or more, so it may come before the ReLU.
            layer: list[Step] = [self.dropout, partial(conv.transform, relu_first=index > 0)]
            layer += [conv] if conv.hops else []
            stack.append([*layer, conv.add_offset] if isinstance(conv, FlatConv) else layer)
        head: list[Step] = []
        if gnn.head is not None:
            head = [gnn.head]
        elif self.classes and len(stack) > 1:
            head = stack.pop()
        return [*chain(*stack)], head

    def forward(self, x: Tensor, graph: Graph | Sequence[Graph]) -> Tensor:
        """The output for all nodes or, with a block for each hop, for the last block's targets."""
        body, head = self.steps()
        steps, gnn = body + head, self.gnn
        if isinstance(gnn, FMGNN):  # whole layers join their stages, which steps cannot
            x = layers.states(gnn, self.settings, self.dropout, self.read_in(x), graph)
            steps = [gnn.read_out, *head[1:]] if body[-1] is gnn.readout else [body[-1], *head]
        blocks = repeat(graph) if isinstance(graph, Graph) else iter(graph)
        for step in steps:
            if isinstance(step, Conv):
                x = step.diffuse(x, list(islice(blocks, step.hops)))
            else:
                x = step(x)
        return x

    def logits(self, out: Tensor, rows: Tensor, mean: Tensor | None = None) -> Tensor:
        """Reads the logits of the nodes `rows [1, n]`, or of the pairs `[2, n]`, off the output."""
        if self.classes:
            return out.index_select(0, rows[0])
        return self.link_logits(self.link_points(out, mean), rows)

    def link_points(self, embeddings: Tensor, mean: Tensor | None = None) -> Tensor:
        """The points whose distances, in the model's own space, say how likely links are.

        If they are centred, it is on the `mean` of a larger set, or else on their own.
        """
        e, kind = embeddings, self.settings.link_embeddings
        if kind == "centered":
            e = e - (e.mean(0) if mean is None else mean)
        if kind != "plain":
            e = F.normalize(e)
        if mixture := self._link_mixture:
            return mixture.points(e)
        # A tangent vector v ends 2‖v‖ from the origin. Halved, r and t mean the same in each space.
        return e if self.curvature is None else ops.expmap0(e / 2, self.curvature)

    def link_logits(self, points: Tensor, pairs: Tensor) -> Tensor:
        """Scores `pairs [2, P]` with the Fermi-Dirac decoder, `(radius - d²) / temperature`."""
        if mixture := self._link_mixture:
            return mixture(points, pairs)
        squared = ops.pair_sqdist(points, pairs, self.curvature)
        return (self.settings.radius - squared) / self.settings.temperature

    def likeliest_links(self, points: Tensor, sources: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """`[S, count]`: the points that score highest with each of `sources [S, d]`, in order.

        The second result grows along that order, as their distances do.
        """
        if not (mixture := self._link_mixture):
            return ops.knn(sources, points, count, self.curvature)
        parts = sources.split(spill.rows_per_slice(len(points)))
        best = [mixture.all_logits(part, points).topk(count) for part in parts]
        return torch.cat([x.indices for x in best]), -torch.cat([x.values for x in best])

    def join_vectors(self) -> None:
        """Gives every process all the learned vectors, after which each can answer alone."""
        if self.features is None and not self.division.is_alone:
            table = shared_folder.whole(self.division, self.division.sliced(self.embedding.weight))
            self.embedding = torch.nn.Embedding.from_pretrained(table.to(self.device), freeze=False)
        self.division = ALONE

    @property
    def _link_mixture(self) -> LinkDecoder | None:
        """GIL's own decoder of links. Every other model scores a link by one distance."""
        decoder = self.gnn.decoder if isinstance(self.gnn, GIL) else None
        return decoder if isinstance(decoder, LinkDecoder) else None


def _first_vectors(nodes: int, width: int, division: Division) -> Tensor:
    """Draws the whole table a slice at a time, and keeps this process's rows.

    Torch draws normal numbers in blocks of 16, so such slices give the numbers of a single draw.
    """
    table = torch.empty(division.size(nodes), width)
    step = 16 * spill.rows_per_slice(16 * width)
    firsts = [] if table.is_meta else [*range(0, max(nodes - 15, 1), step), nodes]
    for first, end in pairwise(firsts):
        drawn = torch.empty(end - first, width).normal_()
        own = drawn[division.own_from(first)]
        table[division.size(first) : division.size(end)] = own
    return table.mul_(_EMBEDDING_NORM / width**0.5)


def build_fmgnn(settings: Settings, width: int, classes: int | None, cached: bool = False) -> FMGNN:
    model = FMGNN(
        width,
        settings.hidden,
        settings.layers,
        classes,
        curvatures=settings.curvatures,
        coreset_size=settings.coreset_size,
        attention=settings.attention,
        hops=settings.hops,
        self_weight=settings.self_weight,
        root_weight=settings.root_weight,
        residual=settings.residual,
        norm=None if settings.norm == "none" else settings.norm,
        merge_manifolds=settings.merge_manifolds,
        dropout=settings.dropout,
        input_dropout=settings.input_dropout,
        learn_curvature=settings.learn_curvature,
        edge_attention=settings.edge_attention and settings.hops > 0,
        cached=cached,
    )
    for module in model.modules() if settings.batch_size and settings.norm == "batch" else ():
        if hasattr(module, "momentum"):
            module.momentum = _MOMENTUM_OF_BATCHES  # type: ignore[assignment]
    for module in () if settings.fusion else model.modules():
        if isinstance(module, ManifoldFusion):
            module.lam.requires_grad_(False).zero_()
    return model


def _evened(coreset: Tensor) -> Tensor:
    """Moves landmarks toward an equal-norm tight frame about the origin, at their mean length.

    In many dimensions, k-means centres differ much in length. The distances to them then tell
    more of a node's own length than of its direction.
    """
    if len(coreset) == 1:
        return coreset
    points = coreset.double()
    rank = min(len(points) - 1, points.shape[1])  # centring takes one
    for _ in range(_EVENING_ROUNDS):
        left, _, right = torch.linalg.svd(points - points.mean(0), full_matrices=False)
        points = F.normalize(left[:, :rank] @ right[:rank])
    return points * coreset.norm(dim=1).mean()
