"""Ids that another program has rewritten between two runs, such as 007 into 7, or 7 into 7.0."""

import re
import unicodedata

import pyarrow as pa


def check_spelling(gone: pa.Array, new: pa.Array, noun: str) -> None:
    """Refuses a name that is `new` since a start, and looks like one that is `gone` from it."""
    by_looks = {_looks(name): name for name in gone.to_pylist()}
    for name in new.to_pylist() if by_looks else ():
        if (old := by_looks.get(_looks(name))) is not None:
            raise ValueError(
                f"among the {noun}, {old[:60]!a} of start is gone, and {name[:60]!a} is new. "
                "Ids are compared as text, so write them as they were"
            )


def _looks(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).strip()
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", plain)
