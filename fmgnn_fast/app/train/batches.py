"""Mini-batches: made on the host, ahead of their steps, and copied to a GPU without a wait."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fmgnn_fast.app.data.graph_batches import GraphBatch
from fmgnn_fast.app.data.sampling import Neighborhood

T = TypeVar("T")

_AHEAD = 2  # batches


class Sample(NamedTuple):
    """All that a network needs for some examples."""

    inputs: Tensor  # of the nodes that were reached
    neighborhood: Neighborhood | GraphBatch
    rows: Tensor  # of the examples' nodes in the network's output
    answers: Tensor
    others: Tensor  # the nodes of the consistency loss
    other_rows: Tensor
    examples: int  # in the whole batch, over all processes
    all_others: int = 0  # in the same way
    counted: Tensor | None = None  # the nodes that count here in the whole batch's statistics

    def to(self, device: torch.device) -> "Sample":
        return _map_tensors(partial(Tensor.to, device=device, non_blocking=True), self)


def samples_ahead(
    make: Callable[[T], Sample], items: Iterable[T], device: torch.device, is_collective: bool
) -> Iterator[Sample]:
    """Yields a sample of each item. For a GPU, a thread makes them ahead, in pinned memory.

    On a CPU they are made in turn, since its cores are busy with the step. So they are if
    `make` is collective, since a second thread could take the collectives in another order.
    """
    if device.type != "cuda":
        yield from map(make, items)
        return

    def pinned(item: T) -> Sample:
        with torch.cuda.device(device):  # or this thread would open a context on the first GPU
            return _map_tensors(_pinned, make(item))

    if is_collective:  # the host still runs ahead of the GPU's queue
        yield from map(pinned, items)
        return
    with ThreadPoolExecutor(1, "fmgnn-sampler") as thread:
        orders = (thread.submit(pinned, item) for item in items)
        pending = deque(islice(orders, _AHEAD))
        while pending:
            pending.extend(islice(orders, 1))
            yield pending.popleft().result()


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies the function to a tensor, or to those in named tuples within one another."""
    if isinstance(value, tuple):
        return type(value)(*(_map_tensors(function, field) for field in value))
    return function(value) if isinstance(value, Tensor) else value


def _pinned(x: Tensor) -> Tensor:
    """Pins a contiguous copy. Torch would copy a strided view through unpinned memory."""
    return (x if x.is_sparse_csr else x.contiguous()).pin_memory()
