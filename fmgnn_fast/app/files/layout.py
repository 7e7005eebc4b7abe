"""What a user can say about the files: how their text is written, and which column is which."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from math import isfinite
from typing import Any

from fmgnn_fast.app.files import names

_ROLES = ("source", "target", "weight", "id")
_KINDS = ("number", "boolean", "date", "day_first", "month_first", "vector", "category")
FILES = ("edges", "nodes", "graphs", "pairs", "only", "triples", "valid", "test")
ALIGNED = "spaces"  # as a delimiter: any run of spaces and tabs


@dataclass(frozen=True)
class Dialect:
    """How text files are written. A field that is None is found from the file.

    `header` holds only for edges and triples, unless `per_file` sets it for another file.
    """

    delimiter: str | None = None
    header: bool | None = None
    comments: bool | None = None
    quotes: bool | None = None
    decimal_comma: bool = False
    encoding: str = "utf-8"
    exact_ids: bool = False
    per_file: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    file: str = "edges"  # which of `FILES` this is

    def of(self, file: str) -> Dialect:
        shared = (
            replace(self, header=None) if file in ("nodes", "graphs", "pairs", "only") else self
        )
        return replace(shared, file=file, **self.per_file.get(file, {}))

    def advice(self, flag: str, setting: str) -> str:
        return f"pass {flag} (for this file alone, --dialect {self.file}.{setting})"


@dataclass(frozen=True)
class Encoding:
    """How a column becomes features. docs/files.md describes the kinds."""

    kind: str
    length: int = 1  # of a vector
    means: Sequence[float] = ()  # those in training, which stand in for a missing value
    marks_missing: bool = False  # with a further feature of 0 or 1
    categories: Sequence[str] = ()

    def __post_init__(self) -> None:
        are_texts = all(isinstance(category, str) for category in self.categories)
        is_whole = self.kind in _KINDS and type(self.marks_missing) is bool and are_texts
        is_whole &= bool(self.categories) == (self.kind == "category")
        is_whole &= operator.index(self.length) > 0 and (self.kind == "vector" or self.length == 1)
        if not (
            is_whole and len(self.means) in (0, self.length) and all(map(isfinite, self.means))
        ):
            raise ValueError(f"a column cannot have this encoding of the kind {self.kind!r}")


@dataclass(frozen=True)
class Layout:
    """Which column is which, by name or by number from 1. A model keeps its layout.

    A column that is None is found by its usual name or place.
    """

    source: str | None = None
    target: str | None = None
    weight: str | None = None
    id: str | None = None
    graph: str | None = None  # in the tables of many graphs
    label: str | Sequence[str] | None = None
    features: Sequence[str] | None = None
    node_split: str | None = None
    edge_split: str | None = None
    # The sources are users and the targets items, each with their own ids. With None, the
    # file decides.
    bipartite: bool | None = None
    # A saved model has one for each feature, or none if all are plain numbers. With None, they are
    # learned from the table.
    encodings: Sequence[Encoding] | None = None
    # The headers in training, which stand in for those that a later file lacks.
    edge_header: Sequence[str] = ()
    node_header: Sequence[str] = ()
    # The names of source, target, weight and id in training. They hold wherever a file has them.
    remembered: Mapping[str, str] = field(default_factory=dict)
    # The rest only guides the first reading, and is not saved.
    is_hierarchy: bool = False  # the source is the child, and the target its parent
    kinds: Mapping[str, str] = field(default_factory=dict)  # category, number or tags, by column
    day_first: bool | None = None
    unlabeled: Sequence[str] = ()  # the labels that mean no label
    exact_labels: bool = False

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else [*(self.label or ())]

    @classmethod
    def saved(cls, columns: Mapping[str, Any]) -> Layout:
        """Rebuilds and checks the layout that a model has kept from `to_save`."""
        encodings = [Encoding(**each) for each in columns.get("encodings") or ()]
        layout, remembered = replace(cls(**columns), encodings=encodings), {}
        if encodings and len(encodings) != len(layout.features or ()):
            raise ValueError("there must be an encoding for each feature")
        if any(each.kind != "category" and not each.means for each in encodings):
            raise ValueError("an encoding of numbers must have their means")
        single = [
            columns[key] for key in (*_ROLES, "label", "graph") if columns.get(key) is not None
        ]
        for texts in (single, layout.edge_header, layout.node_header, layout.features or ()):
            if not (isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)):
                raise TypeError("the name of a column must be text")
        source, target = cls.plain_ends(layout.edge_header)
        defaults = {"source": str(source + 1), "target": str(target + 1), "id": "1"}
        for key in _ROLES:
            header = layout.node_header if key == "id" else layout.edge_header
            if header and (column := columns.get(key) or defaults.get(key)):
                is_number = column.isdecimal() and column not in header
                remembered[key] = header[int(column) - 1] if is_number else column
        return replace(layout, remembered=remembered)

    def to_save(self) -> dict[str, Any]:
        """Returns the fields for a model to keep, without those that only training reads."""
        columns = asdict(replace(self, label=None, node_split=None, edge_split=None))
        return dict(takewhile(lambda entry: entry[0] != "remembered", columns.items()))

    @staticmethod
    def plain_ends(header: Sequence[str]) -> list[int]:
        """The columns that a saved layout means if it names neither end."""
        own, ends = [*map(names.column, header)], ("source", "target")
        return [*map(own.index, ends)] if {*ends} <= {*own} else [0, 1]


def names_among(columns: Iterable[str | None], header: Sequence[str]) -> list[str]:
    """The columns that are given by name, which must thus be in the file's header."""
    return [name for name in columns if name and (name in header or not name.isdecimal())]
