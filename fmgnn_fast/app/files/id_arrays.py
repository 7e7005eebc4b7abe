"""The ids of nodes as one Arrow array, and that as the two tensors which a model folder holds."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

NO_IDS = pa.array([], pa.large_string())


class EdgeList(NamedTuple):
    ids: pa.LargeStringArray
    ends: np.ndarray  # [2, E]: places in `ids`
    weights: np.ndarray | None
    users: int | None = None  # in a bipartite graph, the first so many ids
    split: dict[str, np.ndarray] | None = None  # a mask of the edges for each part
    # The columns of the source and the target, if only their order says which is the child.
    by_position: tuple[str, str] | None = None


class Triples(NamedTuple):
    ids: pa.LargeStringArray
    relations: pa.LargeStringArray
    numbers: np.ndarray  # [3, T]: the places of the heads, relations and tails in those
    header: Sequence[str] = ()  # what their file calls the head, the relation and the tail
    is_reordered: bool = False  # whether those columns stand in another order there


def texts(names: Iterable[str]) -> pa.LargeStringArray:
    return pa.array(list(names), pa.large_string())


def digest(arrays: Iterable[np.ndarray | pa.LargeStringArray]) -> str:
    """Returns a checksum, which shows whether a run is resumed on the data that it began with."""
    checksum = hashlib.sha256()
    for x in arrays:
        for part in (
            [np.ascontiguousarray(x).data] if isinstance(x, np.ndarray) else x.buffers()[1:]
        ):
            checksum.update(part)
    return checksum.hexdigest()


def numbers(count: int) -> pa.LargeStringArray:
    """The ids of nodes or classes that have only numbers."""
    return pa.array(np.arange(count)).cast(pa.large_string())


def with_sides(ids: pa.LargeStringArray, users: int | None) -> pa.LargeStringArray:
    """A distinct text for each node: `user:7` and `item:7`, if the two sides share an id."""
    if users is None or len(ids.unique()) == len(ids):
        return ids
    sides = ("user" if node < users else "item" for node in range(len(ids)))
    return pa.array(map("{}:{}".format, sides, ids.to_pylist()), pa.large_string())


def pack(ids: pa.LargeStringArray) -> dict[str, Tensor]:
    _, offsets, text = ids.buffers()
    return {
        "ids.offsets": torch.tensor(np.frombuffer(offsets, np.int64, len(ids) + 1)),
        "ids.utf8": torch.tensor(np.frombuffer(text, np.uint8)),
    }


def unpack(tensors: dict[str, Tensor], count: int) -> pa.LargeStringArray:
    buffers = (pa.py_buffer(tensors[f"ids.{name}"].numpy()) for name in ("offsets", "utf8"))
    ids = pa.LargeStringArray.from_buffers(count, *buffers)
    ids.validate(full=True)
    return ids
