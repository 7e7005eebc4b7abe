"""Which labels or links a model has met, so that a run that goes on from it can test on others."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fmgnn_fast.app.data.links import Links
from fmgnn_fast.app.files import spill

TRAIN, VAL, TEST, NEW = range(4)  # what an example was used for
_MIX = np.uint64(0x9E3779B97F4A7C15)
_NONE = np.empty(0, np.int32)
_IDS_AT_ONCE = 2**16  # each becomes an object of Python's

Examples = np.ndarray | Links  # nodes `[1, n]`, or links `[2, n]`


class History(NamedTuple):
    """Sorted 32-bit hashes of ids, or of pairs of them, so that they hold in any later graph.

    Two hashes that collide can only keep an example out of a test.
    """

    train: np.ndarray = _NONE
    val: np.ndarray = _NONE
    test: np.ndarray = _NONE
    # The nodes of a model that kept no history. It may have learned anything about them.
    unrecorded: np.ndarray = _NONE

    @classmethod
    def of(cls, ids: pa.Array, parts: Sequence[Examples], has_sides: bool) -> History:
        """Records the examples of training, validation and the test."""
        of_nodes = _hashes(ids, parts)
        keys = [_keys(of_nodes, part, has_sides) for part in parts]
        for each in keys:
            each.sort()
        return cls(*keys)

    @classmethod
    def by_use(
        cls, ids: pa.Array, examples: Examples, uses: np.ndarray, has_sides: bool
    ) -> History:
        """Records each of the examples under its use, unless that is `NEW`."""
        keys = _keys(_hashes(ids, [examples]), examples, has_sides)
        return cls(*(np.sort(keys[uses == use]) for use in (TRAIN, VAL, TEST)))

    @classmethod
    def of_anything_about(cls, ids: pa.Array) -> History:
        return cls(unrecorded=np.sort(_hashes(ids, [np.arange(len(ids))[None]])))

    def uses(self, ids: pa.Array, examples: Examples, has_sides: bool) -> np.ndarray:
        """Returns for each example the first of `TRAIN`, `VAL`, `TEST` and `NEW` that holds."""
        of_nodes = _hashes(ids, [examples])
        keys = _keys(of_nodes, examples, has_sides)
        found = [np.isin(keys, part) for part in (self.train, self.val, self.test)]
        if (is_unrecorded := np.isin(of_nodes, self.unrecorded)).any():
            found[TRAIN] |= np.hstack([is_unrecorded[part].all(0) for part in _slices(examples)])
        return np.select(found, np.array([TRAIN, VAL, TEST], np.int8), np.int8(NEW))

    def joined(self, other: History) -> History:
        return History(*map(np.union1d, self, other))

    def pack(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(keys) for name, keys in self._asdict().items()}

    @classmethod
    def unpack(cls, tensors: dict[str, Tensor]) -> History | None:
        if any(keys.dtype != torch.int32 or keys.dim() != 1 for keys in tensors.values()):
            raise ValueError("its history is not lists of hashes")
        return cls(*(tensors[name].numpy().copy() for name in cls._fields)) if tensors else None


def _hashes(ids: pa.Array, parts: Sequence[Examples]) -> np.ndarray:
    """Returns the CRC-32 of each id that occurs in the parts, and 0 for the others."""
    is_used, hashes = np.zeros(len(ids), bool), np.zeros(len(ids), np.uint32)
    for part in parts:
        is_used[part.nodes() if isinstance(part, Links) else part] = True
    used, texts = np.flatnonzero(is_used), ids.cast(pa.large_binary())
    for nodes in np.array_split(used, 1 + len(used) // _IDS_AT_ONCE):
        hashes[nodes] = np.fromiter(map(zlib.crc32, texts.take(nodes).to_pylist()), np.uint32)
    return hashes.view(np.int32)


def _keys(of_nodes: np.ndarray, examples: Examples, has_sides: bool) -> np.ndarray:
    """A link has no direction, but user 7 with item 9 is not user 9 with item 7."""
    if isinstance(examples, np.ndarray) and len(examples) == 1:
        return of_nodes[examples[0]]

    def keys(links: np.ndarray) -> np.ndarray:
        (one, other), ends = links, of_nodes.view(np.uint32)[links].astype(np.uint64)
        low, high = np.where(one < other if has_sides else ends[0] < ends[1], ends, ends[::-1])
        return (((low << np.uint64(32) | high) * _MIX).view(np.int64) >> 32).astype(np.int32)

    return spill.collect(map(keys, _slices(examples))).numpy()


def _slices(examples: Examples) -> Iterator[np.ndarray]:
    if isinstance(examples, Links):
        return examples.slices()
    return iter(np.array_split(examples, 1 + examples.shape[1] // spill.SLICE_ELEMENTS, 1))
