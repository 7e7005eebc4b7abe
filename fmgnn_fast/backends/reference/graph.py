"""Weighted sums over the edges of a graph."""

from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.precision import like, wide


def aggregate(x: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor, *rest: Any) -> Tensor:
    edges = torch.arange(len(neighbors), device=x.device)
    sources, targets = neighbors.long(), torch.searchsorted(offsets, edges, right=True) - 1
    if (order := rest[3]) is not None:  # after the three arrays of the outgoing edges
        targets = order.long()[targets]

    def of_columns(columns: Tensor) -> Tensor:
        messages = wide(weights)[:, None] * wide(columns).index_select(0, sources)
        zeros = messages.new_zeros(len(offsets) - 1, columns.shape[1])
        return like(x, zeros.index_add(0, targets, messages))

    return in_chunks(of_columns, x, dim=1, slice_elements=len(neighbors))


def diffuse(x: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor, *rest: Any) -> Tensor:
    hops, self_weight = rest[-2:]
    state = start = x.to(weights.dtype)
    for _ in range(hops):
        state = aggregate(state, weights, offsets, neighbors, *rest)
        if self_weight:
            state = (1 - self_weight) * state + self_weight * start
    return like(x, state)
