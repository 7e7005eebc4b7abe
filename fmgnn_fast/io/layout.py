"""Where a graph is in its files. A model keeps this, so that `predict` reads as `train` did."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Columns by name or by number from 1. None is the default."""

    source: str | None = None
    target: str | None = None
    weight: str | None = None
    id: str | None = None
    label: str | None = None
    features: Sequence[str] | None = None
    # The headers in training, which stand in for those that a later file lacks.
    edge_header: Sequence[str] = ()
    node_header: Sequence[str] = ()


def names_among(columns: Iterable[str | None], header: Sequence[str]) -> list[str]:
    """The columns that are given by name, which must thus be in the file's header."""
    return [name for name in columns if name and (name in header or not name.isdecimal())]
