"""Aggregation weights computed from the geometry."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from fmgnn_fast import ops
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._edge_sums import at_ends
from fmgnn_fast.ops._precision import for_a_gather


class EdgeAttention(torch.nn.Module):
    """Multiplies an edge's weight by `exp(-Σ_m τ_m d_m²)`, and keeps each node's sum of weights.

    d_m is the distance between the edge's ends in manifold m. τ is trained. It starts at 0,
    which leaves the graph unchanged.
    """

    def __init__(self, manifolds: int) -> None:
        super().__init__()
        self.tau = torch.nn.Parameter(torch.zeros(manifolds))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.tau)

    def forward(
        self,
        tangents: Tensor,
        k: Sequence[float] | Tensor,
        graph: Graph,
        target_rows: Tensor | None = None,
    ) -> Graph:
        """Returns the graph with the new weights.

        `tangents` has a row for each source. The targets are its `target_rows`, or else its first
        rows.
        """
        pairs, weights = graph.edge_index(), graph.edge_weight()
        targets, count = pairs[1], graph.num_dst
        if target_rows is not None:  # a slice of a large graph: map only the rows that it touches
            rows, pairs = torch.stack([pairs[0], target_rows[targets]]).unique(return_inverse=True)
            tangents = tangents[rows]
        logits = torch.zeros_like(weights)
        for m, v in enumerate(tangents.to(weights.dtype).unbind(1)):
            logits = logits - self.tau[m] * ops.pair_sqdist(ops.expmap0(v, k[m]), pairs, k[m])
        logits = logits.masked_fill(weights == 0, torch.finfo(logits.dtype).min)
        factors = (logits - scatter(logits.detach(), targets, 0, count, "max")[targets]).exp()
        # aggregate, unlike a scatter on a GPU, sums in a fixed order.
        ones = weights.new_ones(graph.num_src)
        before, after = (ops.aggregate(ones, graph, weights.abs() * f) for f in (1, factors))
        scale = before / after.masked_fill(after == 0, 1)
        scale = at_ends(for_a_gather(scale), targets).to(scale.dtype)
        return graph.with_weights(weights * factors * scale)
