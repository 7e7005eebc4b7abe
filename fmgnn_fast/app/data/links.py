"""A graph's linked pairs by their numbers, without a list of them."""

from collections.abc import Iterator

import numpy as np

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.adjacency import Adjacency, in_rows
from fmgnn_fast.app.files import spill

_ELEMENTS_PER_LINK = 16  # what a link counts for in the size of a slice


class Links:
    """The pairs of a symmetric matrix, each once: in the order of the higher end, then the lower.

    Every process may ask for any of them, and all must do so together.
    """

    def __init__(self, linked: Adjacency) -> None:
        matrix, division = linked.matrix, linked.division
        matrix.sort_indices()  # so that a row's lower ends come first
        lower = np.zeros(matrix.shape[0], np.int32)
        for rows, part in linked.own_entries():
            if len(places := division.place(rows[matrix.indices[part] < rows])):
                lower[places[0] : places[-1] + 1] = np.bincount(places - places[0])
        self._linked, self._offsets = linked, shares.offsets_of(shares.whole(division, lower))
        self._columns = matrix.indices.astype(np.int32, copy=False)
        self.count = int(self._offsets[-1])

    def nodes(self) -> np.ndarray:
        """Returns the nodes that have a link."""
        return np.flatnonzero(self._linked.degrees)

    def at(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the pairs `[2, n]` with these numbers, with the higher end first."""
        higher, places = in_rows(self._offsets, numbers)
        return np.stack([higher, self._linked.nth(self._columns, higher, places)], dtype=np.int32)

    def all(self) -> np.ndarray:
        return np.hstack(list(self.slices()))

    def slices(self) -> Iterator[np.ndarray]:
        """Yields all the pairs in their order, in one or more slices."""
        step = spill.rows_per_slice(_ELEMENTS_PER_LINK)
        for first in range(0, self.count or 1, step):
            yield self.at(np.arange(first, min(first + step, self.count)))
