"""Splits a batch by relation, for work in which each relation moves the whole table of entities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmgnn_fast import _checks


@torch.compiler.disable(reason="the number of calls depends on the relations in the batch")
def by_relation(
    rel_type: Tensor, look_up: Callable[[Tensor], tuple[Any, ...]], call: Callable[..., Any]
) -> Any:
    """Runs `call(rows, *look_up(relation))` for each distinct relation and its rows of the batch.

    A call returns a tensor with a row for each of its rows, or a tuple of such tensors. They are
    joined in the order of the batch.
    """
    sorted_relations, order = rel_type.sort(stable=True)
    relations, counts = sorted_relations.unique_consecutive(return_counts=True)
    if not len(rel_type):  # one call gives the results their shapes
        relations = counts = rel_type.new_zeros(1)
    # The moved tables of all relations together would be larger than `[Q, N]`, so the backward
    # pass makes each again. `torch.func` allows no such checkpoint.
    recomputes = torch.is_grad_enabled() and not _checks.is_transformed()
    parts = []
    for relation, rows in zip(relations, order.split(counts.tolist()), strict=True):
        args = rows, *look_up(relation)
        parts.append(checkpoint(call, *args, use_reentrant=False) if recomputes else call(*args))
    unsorted = order.argsort()
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)[unsorted]
    return tuple(torch.cat(results)[unsorted] for results in zip(*parts, strict=True))


def exclusions_of(rows: Tensor, exclude: Tensor, batch_size: int) -> Tensor:
    """The pairs of `exclude [2, E]` that are about these rows, renumbered by position in `rows`."""
    _checks.check_index_pairs("exclude", exclude, "E")
    _checks.check_device("exclude", exclude.device, "the model", rows)
    queries, entities = _checks.unwrapped(exclude).long()
    _checks.check_index_range("exclude[0]", queries, batch_size)
    position = rows.new_full((batch_size,), -1)
    position[rows] = torch.arange(len(rows), device=rows.device)
    pairs = torch.stack([position[queries], entities])
    return pairs[:, pairs[0] >= 0]
