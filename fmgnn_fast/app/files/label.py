"""One label of every row of a table, of any kind. A row stands for a node or for a whole graph."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files.names import NO_LABEL

KINDS = ("classes", "numbers", "tags")
LARGEST_NUMBER = 1e140  # a sum of squared errors has to fit in float64
MOST_TAGS = 10_000  # each takes a byte for every row
JSON_LIST = "[]"  # in the place of a separator


class Label(NamedTuple):
    """`values` is int64 `[R]` for classes, float64 `[R]` for numbers, and int8 `[R, T]` for tags.

    A gap is NaN among numbers, and otherwise `NO_LABEL`.
    """

    name: str
    kind: str
    values: np.ndarray
    names: list[str] | None = None  # of the classes or tags, if they came from a file
    separator: str = JSON_LIST  # what the file put between a row's tags

    @property
    def is_known(self) -> np.ndarray:
        """`[R]`: which rows have this label."""
        if self.kind == "numbers":
            return ~np.isnan(self.values)
        return self.values >= 0 if self.kind == "classes" else self.values.max(1) >= 0

    @property
    def width(self) -> int:
        """How many outputs a network needs for it."""
        if self.kind == "classes":
            return int(self.values.max(initial=0)) + 1
        return self.values.shape[1] if self.kind == "tags" else 1

    def truth(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows as float64 `[n, 1]`, or `[n, T]` for tags, with NaN in gaps."""
        values = np.column_stack([self.values[rows]]).astype(float)
        return values if self.kind == "numbers" else np.where(values < 0, np.nan, values)

    def padded(self, rows: int) -> Label:
        """Returns the label with so many more rows, which are all gaps."""
        gap = np.nan if self.kind == "numbers" else NO_LABEL
        gaps = np.full((rows, *self.values.shape[1:]), gap, self.values.dtype)
        return self._replace(values=np.concatenate([self.values, gaps]))

    def describe(self) -> str:
        count = np.count_nonzero(self.is_known)
        if self.kind == "numbers":
            return f"{count:,} labels that are numbers"
        word = "in" if self.kind == "classes" else "with"
        return f"{count:,} labels {word} {self.width:,} {self.kind}"


def tags_as_cells(has_tag: np.ndarray, names: Sequence[str], separator: str | None) -> pa.Array:
    """Writes `has_tag [n, T]` as a file had its tags or, with no separator, as Arrow's lists."""
    if separator == JSON_LIST:
        names = [json.dumps(name, ensure_ascii=False) for name in names]
    offsets = np.append(0, has_tag.sum(1).cumsum())
    lists = pa.ListArray.from_arrays(offsets, pa.array(names).take(has_tag.nonzero()[1]))
    if separator == JSON_LIST:
        return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")
    return lists if separator is None else pc.binary_join(lists, separator)
