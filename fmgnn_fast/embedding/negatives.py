"""The non-ancestors that a node's ancestors are to be closer than."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fmgnn_fast.embedding.closure import Closure

_COUNTS = 14, 2, 2, 2  # of the four kinds, for each anchor
_WINDOWS = 2**18  # the least length of a table


class Negatives:
    """Draws non-ancestors of four kinds, since uniform ones alone are nearly all far away already.

    Inner nodes lie near the origin, and so near to all. Nodes at a small offset in preorder are an
    anchor's siblings, cousins and descendants. So there are uniform nodes, inner nodes, nodes at an
    offset of any scale, and inner nodes at such an offset. A row of random numbers is a window into
    one long table of them, which costs a copy.
    """

    def __init__(self, closure: Closure, random: np.random.Generator) -> None:
        self._closure, count = closure, closure.count
        # Each inner node in preorder, repeated the more often the more descendants it has.
        weights = (closure.size - 1.0) ** 0.75
        ends = np.ceil(np.cumsum(weights * (2 * count / weights.sum()))).astype(np.int64)
        self._inner = np.repeat(np.arange(count), repeats := np.diff(ends, prepend=0))
        self._place_among_inner = ends - repeats
        rows = max(_WINDOWS, 2 * count)

        def offsets(reach: int) -> np.ndarray:
            return (reach ** random.random(rows)).astype(np.int64) * random.choice([-1, 1], rows)

        tables = (
            random.permutation(rows) % count,
            random.choice(self._inner, rows),
            offsets(count),
            offsets(len(self._inner)),
        )
        self._windows = [*map(sliding_window_view, tables, _COUNTS)]

    def draw(self, anchors: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        """The uniform ones and the others, with the anchor in place of any of its ancestors."""
        uniform, inner, near, near_inner = (
            windows[random.integers(len(windows), size=len(anchors))] for windows in self._windows
        )
        near += anchors[:, None]
        near += self._closure.count * ((near < 0).astype(np.int64) - (near >= self._closure.count))
        near_inner = self._inner.take(
            near_inner + self._place_among_inner[anchors, None], mode="wrap"
        )
        drawn = np.hstack([uniform, inner, near, near_inner])
        np.copyto(drawn, anchors[:, None], where=self._closure.includes(anchors, drawn))
        return [*map(np.ascontiguousarray, np.hsplit(drawn, [uniform.shape[1]]))]
