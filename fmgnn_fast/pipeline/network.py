"""An `FMGNN` with its inputs, in steps that run on the whole graph, on a sample or on a slice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.data.spill import in_slices
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn import FMGNN
from fmgnn_fast.pipeline.settings import Settings

_EMBEDDING_NORM = 0.1


class Network(torch.nn.Module):
    """Takes `features` numbers for each node or, with None, learns a vector for each of `nodes`."""

    mean: Tensor
    factor: Tensor

    def __init__(
        self, settings: Settings, features: int | None, nodes: int, classes: int | None
    ) -> None:
        super().__init__()
        self.settings, self.features, self.nodes, self.classes = settings, features, nodes, classes
        # With no hops a layer stops before it aggregates. The parameters are the same.
        self.gnn = FMGNN(
            features or settings.hidden,
            settings.hidden,
            settings.layers,
            classes,
            curvatures=settings.curvatures,
            coreset_size=settings.coreset_size,
            attention=settings.attention,
            hops=0,
            dropout=settings.dropout,
        )
        if features is None:
            self.embedding = torch.nn.Embedding(nodes, settings.hidden)
            self.embedding.weight.detach().mul_(_EMBEDDING_NORM / settings.hidden**0.5)
        else:
            self.register_buffer("mean", torch.zeros(features))
            self.register_buffer("factor", torch.ones(features))

    @property
    def device(self) -> torch.device:
        return self.gnn.readout.coreset.device

    def fit_scaling(self, x: Tensor) -> None:
        """Centre the columns, give them one spread, and bring the rows to about unit length.

        Columns of 0 and 1 keep their spread, or the rarest words of a text would weigh the most.
        """
        parts = in_slices(x)
        mean = torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(x)
        variance = torch.stack([(part - mean).square().sum(0) for part in parts]).sum(0) / len(x)
        binary = torch.stack([((part == 0) | (part == 1)).all(0) for part in parts]).all(0)
        varies = torch.stack([(part != x[0]).any(0) for part in parts]).any(0)
        factor = torch.where(binary, 2.0, variance.rsqrt()).where(varies, 0.0)
        self.mean.copy_(mean)
        self.factor.copy_(factor / (variance * factor.square()).sum().sqrt().clamp_min(1))

    def forward(self, inputs: Tensor, blocks: Sequence[Graph]) -> Tensor:
        """Logits or embeddings of the last block's targets. There is a block for each hop."""
        hops, state = self.settings.hops, inputs
        for layer in range(self.settings.layers):
            state = start = self.fuse(layer, state)
            for block in blocks[layer * hops : (layer + 1) * hops]:
                state = self.keep_own(ops.aggregate(state, block), start[: block.num_dst])
        return self.head(self.gnn.readout(state))

    def fuse(self, layer: int, state: Tensor) -> Tensor:
        """All that a layer does to each node alone. The first takes `Dataset.inputs`."""
        if layer == 0:
            state = (state - self.mean) * self.factor if self.features else self.embedding(state)
        no_edges = Graph.from_edge_index(state.new_empty(2, 0, dtype=torch.long), len(state))
        return self.gnn.convs[layer](self.gnn._drop(state), no_edges, relu_first=layer > 0)

    def keep_own(self, aggregated: Tensor, start: Tensor) -> Tensor:
        share = self.settings.self_weight
        return torch.lerp(aggregated, start, share) if share else aggregated

    def head(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.gnn.head is None else self.gnn.head(embeddings)
