"""A network for whole graphs: any model's layers, a mean over each graph's nodes, and a head."""

from collections.abc import Iterator
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Generator, Tensor

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import DEGREE_COLUMNS, Scaling
from fmgnn_fast.app.data.graph_batches import GraphSampler, Joined
from fmgnn_fast.app.data.topology import Norm
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.matrices import take_rows
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.train import layers
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.rivals import GIL
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.nn import FMGNN
from fmgnn_fast.nn.utils import sums_at

_HEAD_WIDTH = 64
_MOMENTUM = 0.1  # of a batch norm, whose batches here are small
_MOST_KEPT_FEATURES = 2**25


def size_scales(sizes: np.ndarray) -> Tensor:
    """Returns a usual graph's number of nodes, and the number beyond which a graph is huge."""
    large = np.quantile(sizes, 0.95, method="lower")
    return torch.tensor([sizes.clip(max=large).mean(), 4 * large], dtype=torch.float32)


def linear_inputs(means: Tensor, sizes: Tensor, scales: Tensor) -> Tensor:
    """Returns all that a linear model sees of the graphs, from the means of their features."""
    table = with_sums(means, sizes, scales)
    # A count of nodes is a straight line in the size, and centred features do not add up to it.
    return torch.cat([table, table[:, -1:].exp()], 1)


def with_sums(means: Tensor, sizes: Tensor, scales: Tensor) -> Tensor:
    """Returns each graph's `means [G, K]`, its sums over a usual size, and its size's logarithm.

    A label may be a share, which a mean tells, or a count, which a sum does. The sums of a huge
    graph grow only as the logarithm of its size, so that it cannot drown the others.
    """
    usual, huge = scales.unbind()
    shares = (huge / usual * torch.asinh(sizes / huge))[:, None]
    return torch.cat([means, means * shares, shares.log()], 1)


def _sums_by_graph(x: Tensor, graphs: Joined) -> Tensor:
    count, width = len(graphs.sizes), x.shape[1]
    if not x.is_sparse_csr:
        return sums_at(x, graphs.batch, count)
    entries = graphs.batch.repeat_interleave(x.crow_indices().diff(), output_size=len(x.values()))
    return sums_at(x.values(), entries * width + x.col_indices(), count * width).view(count, width)


class GraphHead(torch.nn.Module):
    """Two layers on `with_sums` of the graphs' embeddings, plus a fixed linear model.

    That model reads the means of the nodes' features. It is 0 unless the network starts from one.
    """

    scales: Tensor
    slopes: Tensor

    def __init__(self, width: int, features: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.gain = gain
        self.hidden = torch.nn.Linear(2 * width + 1, _HEAD_WIDTH)
        self.out = torch.nn.Linear(_HEAD_WIDTH, outputs)
        self.register_buffer("scales", torch.ones(2))
        self.register_buffer("slopes", torch.zeros(2 * features + 2, outputs))

    def forward(self, embeddings: Tensor, means: Tensor, sizes: Tensor) -> Tensor:
        hidden = self.hidden(with_sums(self.gain * embeddings, sizes, self.scales)).relu()
        return self.out(hidden) + linear_inputs(means, sizes, self.scales) @ self.slopes


class GraphNetwork(Network):
    """Gives `classes` logits for each graph. Its `features` include those of `with_structure`."""

    def __init__(
        self,
        settings: Settings,
        scaling: Scaling,
        features: int | None,
        nodes: int,
        classes: int | None,
        division: Division = ALONE,
    ) -> None:
        if not (features and classes):
            raise ValueError("a network of whole graphs needs features and outputs")
        super().__init__(settings, scaling, features, nodes, None, division)
        self.classes, width, gain = classes, settings.hidden, 1.0
        if isinstance(self.gnn, GIL):  # its embedding has a half for each of its two spaces
            width *= 2
        elif isinstance(self.gnn, FMGNN):
            # In d dimensions, a state's distances to the landmarks differ by about 1/√d.
            width, gain = settings.coreset_size, settings.hidden**0.5
            for norm in self.gnn.norms or ():
                cast(Any, norm).momentum = _MOMENTUM
        inputs = scaling.width(features) + DEGREE_COLUMNS * settings.degree_features
        # It lies within `gnn`, which holds all that the first optimiser trains.
        self.gnn.add_module("graph_head", GraphHead(width, inputs, classes, gain))

    @classmethod
    def untrained(
        cls,
        settings: Settings,
        scaling: Scaling,
        data: Dataset,
        classes: int | None,
        generator: Generator,
    ) -> Self:
        network = super().untrained(settings, scaling, data, classes, generator)
        network._head.scales.copy_(size_scales(data.graph_sizes))
        return network

    @torch.no_grad()
    def start_from(self, slopes: np.ndarray, offsets: np.ndarray) -> None:
        """Makes the untrained network this linear model. Its layers then learn what is left."""
        head = self._head
        head.slopes.copy_(torch.from_numpy(slopes))
        head.out.weight.zero_()
        head.out.bias.copy_(torch.from_numpy(offsets))

    @property
    def _head(self) -> GraphHead:
        return cast(GraphHead, self.gnn.graph_head)

    @property
    def norm(self) -> Norm:
        """A layer with a root term sums its neighbours, as GIN does, so that it can count them."""
        is_sum = self.settings.root_weight and not self.settings.mean_aggregation
        return "sum" if is_sum else super().norm

    def sampler(self, data: Dataset) -> GraphSampler:
        # The edges of a graph without weights have not been divided by the unit.
        scale = data.weight_unit / self.settings.weight_unit if self.norm == "sum" else 1.0
        return GraphSampler(data, self.norm, scale)

    def inputs(self, data: Dataset, nodes: np.ndarray) -> Tensor:
        """In training, small data is scaled once for all its batches."""
        is_small = data.num_nodes * self.scaling.width(self.features or 0) <= _MOST_KEPT_FEATURES
        is_own = data.cache.get(self.scaling.name) is self.scaling
        if is_small and is_own and not self.settings.degree_features:
            return take_rows(self.scaling.of_all(data), nodes)
        return super().inputs(data, nodes)

    def forward(self, x: Tensor, graph: Any) -> Tensor:
        """Returns the logits of the graphs that are `Joined` in `graph`."""
        means = _sums_by_graph(x, graph) / graph.sizes[:, None]
        return self._head(self.embeddings(x, graph), means, graph.sizes)

    def embeddings(self, x: Tensor, graphs: Joined) -> Tensor:
        """Returns the mean of each graph's nodes: of their distances to the landmarks, in FMGNN."""
        (edges, batch, sizes), gnn = graphs, self.gnn
        if isinstance(gnn, FMGNN):
            states = layers.states(gnn, self.settings, self.dropout, x, edges)
            distances = gnn.readout.pool(states, batch, len(sizes))
            return distances - distances.mean(1, keepdim=True)
        return _sums_by_graph(super().forward(x, edges), graphs) / sizes[:, None]

    @torch.no_grad()
    def answers(self, data: Dataset, graphs: np.ndarray | None, embeds: bool) -> Iterator[Tensor]:
        """Yields the logits or the embeddings of these graphs or of all, a few graphs at a time."""
        settings, sampler = self.eval().settings, self.sampler(data)
        graphs = np.arange(data.num_rows) if graphs is None else graphs
        width = max(len(settings.curvatures) * settings.hidden, self.features or 0)
        work = (width * data.graph_sizes + 4 * data.graph_edges + (self.classes or 0))[graphs]
        for part in spill.split_by_work(graphs, work):
            nodes, batch = sampler.around(part)
            given = self.inputs(data, nodes).to(self.device), batch.blocks(self.device)
            yield self.embeddings(*given) if embeds else self(*given)
