"""What makes the processes' shares of a batch act as the whole batch does in one process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.processes import ranks
from fmgnn_fast.app.processes.division import Division


def own_part(first: int, end: int) -> tuple[slice, bool]:
    """Returns this process's share of these examples, and whether it has one.

    A process without any takes the first, which must not count, since it is in all the collectives.
    """
    if first + ranks.rank() < end:
        return slice(first + ranks.rank(), end, ranks.count()), True
    return slice(first, first + 1), False


def counted_nodes(division: Division, reached: np.ndarray, within: Sequence[int]) -> Tensor:
    """Marks the nodes that this process counts in a batch's statistics, which others reach too.

    `within[h]` of the `reached` nodes lie up to h hops from this process's seeds. A node counts
    where it is nearest to the seeds, so each layer counts a lone process's nodes, once each.
    """

    def are_nearest(nodes: np.ndarray, hops: np.ndarray) -> np.ndarray:
        order, is_nearest = np.lexsort((hops, nodes)), np.empty(len(nodes), bool)
        is_nearest[order] = np.diff(nodes[order], prepend=-1) > 0
        return is_nearest

    hops = np.repeat(np.arange(len(within)), np.diff(within, prepend=0))
    return torch.from_numpy(shares.ask(division, are_nearest, reached[: len(hops)], hops))


@contextmanager
def counting(network: torch.nn.Module, counted: Tensor | None) -> Iterator[None]:
    """Makes the batch norms count only these rows. Each layer has the first so many nodes."""

    def tell(norm: Any, inputs: tuple[Tensor]) -> None:
        norm.counted = None if counted is None else counted[: len(inputs[0])]

    with ExitStack() as hooks:
        for module in () if counted is None else network.modules():
            if hasattr(module, "counted"):
                hooks.enter_context(module.register_forward_pre_hook(tell))
                hooks.callback(setattr, module, "counted", None)
        yield


def mean(rows: Tensor, counted: Tensor) -> Tensor:
    """Returns the mean of the counted rows of all processes, which all must differentiate."""
    weights = counted[: len(rows), None].to(rows.dtype)
    sums = _Total.apply(torch.cat([(rows * weights).sum(0), weights.sum(0)]))
    return sums[:-1] / sums[-1]


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return ranks.total(values.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ranks.total(gradient.clone(memory_format=torch.contiguous_format))


def add_up(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Sums the gradients over the processes, in one message with the loss, which it returns."""
    if ranks.count() == 1:
        return loss
    parts = [loss.clone(), *(each.grad for each in parameters if each.grad is not None)]
    sums = ranks.total(torch.cat([part.flatten() for part in parts]))
    for part, total in zip(parts, sums.split([part.numel() for part in parts]), strict=True):
        part.copy_(total.view_as(part))
    return parts[0]
