"""Whether a first row such as `e1,r,e2` names the three columns, or is a triple itself."""

import re
from collections.abc import Iterable, Sequence

from fmgnn_fast.app.files import names

_ONLY_OF_A_COLUMN = re.compile("rel|pred|edge")  # no one calls a relation so


def is_header(
    row: Sequence[str], relation_recurs: bool, an_end_recurs: bool, entities: Iterable[str]
) -> bool | None:
    """Judges a row whose cells are usual names of the columns. Returns None if it could be either.

    Args:
        row: its cells for the head, the relation and the tail.
        relation_recurs: whether another triple has its relation.
        an_end_recurs: whether another triple has its head or its tail.
        entities: some of the other triples' heads and tails.
    """
    shapes = {*map(_shape, entities)}
    has_entities = an_end_recurs or any(_shape(end) in shapes for end in row[::2])
    if relation_recurs:
        return False if has_entities else None
    # In a graph of words, `head` and `tail` are entities too.
    return True if not has_entities or _ONLY_OF_A_COLUMN.match(names.column(row[1])) else None


def _shape(name: str) -> str:
    """Returns what `e1` and `e25` have in common."""
    return re.sub(r"\d+", "0", name.strip())
