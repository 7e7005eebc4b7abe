"""Mini-batches: made on the host, ahead of their steps, and copied to a GPU without a wait."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fmgnn_fast.app.data.sampling import Neighborhood

T = TypeVar("T")

_AHEAD = 2  # batches


class Sample(NamedTuple):
    """All that a network needs for some examples."""

    inputs: Tensor  # of the nodes that were reached
    neighborhood: Neighborhood
    rows: Tensor  # of the examples' nodes in the network's output
    answers: Tensor
    others: Tensor  # the nodes of the consistency loss
    other_rows: Tensor
    examples: int  # in the whole batch, over all processes

    def to(self, device: torch.device) -> "Sample":
        return tree_map_only(Tensor, partial(Tensor.to, device=device, non_blocking=True), self)


def samples_ahead(
    make: Callable[[T], Sample], items: Iterable[T], device: torch.device
) -> Iterator[Sample]:
    """For a GPU a thread makes them, in pinned memory. A CPU's cores are busy with the step."""
    if device.type != "cuda":
        yield from map(make, items)
        return

    def pinned(item: T) -> Sample:
        with torch.cuda.device(device):  # or this thread would open a context on the first GPU
            return tree_map_only(Tensor, _pinned, make(item))

    with ThreadPoolExecutor(1, "fmgnn-sampler") as thread:
        orders = (thread.submit(pinned, item) for item in items)
        pending = deque(islice(orders, _AHEAD))
        while pending:
            pending.extend(islice(orders, 1))
            yield pending.popleft().result()


def _pinned(x: Tensor) -> Tensor:
    """Torch copies a strided view through unpinned memory."""
    return (x if x.is_sparse_csr else x.contiguous()).pin_memory()
