"""A hierarchy's batches: some nodes, their ancestors, and nodes that are to lie farther away."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.app.embed.draws import Array, Draws, cast, library_of, replaced, tables_on, windows

_POSITIVES = 10  # ancestors of an anchor, in one step
_NEGATIVES = 14, 2, 2, 2  # for an anchor, of each of the four kinds that `Batches` describes
_WINDOWS = 2**18  # the least length of a table
_LEAST_TO_SPLIT = 256  # fewer anchors all take part in every step


class Batch(NamedTuple):
    anchors: Tensor  # [B]
    positives: Tensor  # [B, P]
    weights: Tensor  # [B]: how many ancestors a positive stands for
    uniform: Tensor  # [B, K]: negatives
    near: Tensor  # [B, K']: the other negatives


class Batches:
    """Draws non-ancestors of four kinds, since uniform ones alone are nearly all far away already.

    Inner nodes lie near the origin, and so near to all. Nodes at a small offset in preorder are an
    anchor's siblings, cousins and descendants. So there are uniform nodes, inner nodes, nodes at an
    offset of any scale, and inner nodes at such an offset. A row of random numbers is a window into
    one long table of them, which costs a copy.
    """

    def __init__(
        self, closure: Closure, anchors: np.ndarray, parts: int, random: np.random.Generator
    ) -> None:
        self._closure, count = closure, closure.count
        self._anchors, self._parts, self._slots = anchors, parts, np.arange(_POSITIVES)[:, None]
        # Each inner node in preorder, repeated the more often the more descendants it has.
        weights = (closure.size - 1.0) ** 0.75
        ends = np.ceil(np.cumsum(weights * (2 * count / weights.sum()))).astype(np.int64)
        self._inner = np.repeat(np.arange(count), repeats := np.diff(ends, prepend=0))
        self._place_among_inner = ends - repeats
        rows = max(_WINDOWS, 2 * count)

        def offsets(reach: int) -> np.ndarray:
            return (reach ** random.random(rows)).astype(np.int64) * random.choice([-1, 1], rows)

        self._tables = np.empty((len(_NEGATIVES), rows), np.int64)
        self._tables[0] = random.permutation(rows) % count
        self._tables[1] = random.choice(self._inner, rows)
        self._tables[2] = offsets(count)
        self._tables[3] = offsets(len(self._inner))

    def only(self, anchors: np.ndarray, parts: int) -> Batches:
        """Returns batches of other anchors, which share these tables."""
        batches = copy.copy(self)
        batches._anchors, batches._parts = anchors, parts
        return batches

    def on(self, device: torch.device) -> Batches:
        moved = tables_on(device, self)
        moved._closure = tables_on(device, self._closure)
        return moved

    def draw(self, draws: Draws) -> Batch:
        anchors = self._anchors
        if len(anchors) > _LEAST_TO_SPLIT:
            anchors = draws.share(anchors, self._parts)
        return self.of(anchors, draws)

    def of(self, anchors: Array, draws: Draws) -> Batch:
        parts = anchors, *self.positives(anchors, draws), *self._negatives(anchors, draws)
        return Batch(*(torch.as_tensor(part).contiguous() for part in parts))

    def positives(self, anchors: Array, draws: Draws) -> tuple[Array, Array]:
        """Draws all of each anchor's ancestors, padded with itself, or an evenly spaced sample."""
        counts = self._closure.ancestor_counts[anchors]
        spacing = (cast(counts, "float64") / _POSITIVES).clip(min=1)
        places = cast((self._slots + draws.uniform(len(anchors))) * spacing, "int64")
        nodes = library_of(anchors).tile(anchors, (_POSITIVES, 1))
        return replaced(nodes, places < counts, self._closure.ancestor_at, nodes, places).T, spacing

    def _negatives(self, anchors: Array, draws: Draws) -> tuple[Array, Array]:
        """Draws the uniform negatives and the others. An ancestor is replaced by the anchor."""
        uniform, inner, near, near_inner = (
            rows[draws.integers(len(rows), len(anchors))]
            for rows in map(windows, self._tables, _NEGATIVES)
        )
        near = (near + anchors[:, None]) % self._closure.count
        near_inner += self._place_among_inner[anchors][:, None]
        library = library_of(anchors)
        drawn = library.hstack([uniform, inner, near, self._inner[near_inner % len(self._inner)]])
        drawn = library.where(self._closure.includes(anchors, drawn), anchors[:, None], drawn)
        return drawn[:, : _NEGATIVES[0]], drawn[:, _NEGATIVES[0] :]
