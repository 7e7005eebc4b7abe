"""The options that say how to read a user's files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING:
    from fmgnn_fast.io.tables import Dialect

Nodes = Annotated[Path | None, Option(help="A table with a row for each node.")]
Source = Annotated[str | None, Option(help="The column of the sources; by default the first.")]
Target = Annotated[str | None, Option(help="The column of the targets; by default the second.")]
Weight = Annotated[str | None, Option(help="The column of the edges' weights.")]
Id = Annotated[str | None, Option("--id", help="The nodes' column of ids; by default the first.")]
Delimiter = Annotated[str | None, Option(help="Between cells, if it is not found: ';', tab, ...")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the edges have one, if in doubt.")
]
Comments = Annotated[
    bool | None, Option("--comments/--no-comments", help="Whether # begins one, if in doubt.")
]
DecimalComma = Annotated[bool, Option("--decimal-comma", help="Numbers are written as 1,5.")]
Encoding = Annotated[Literal["utf-8", "utf-16", "latin-1"], Option(help="Of the text files.")]

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def dialect(delimiter: str | None = None, **others: Any) -> Dialect:
    from fmgnn_fast.io.tables import Dialect

    return Dialect(_DELIMITER_NAMES.get(delimiter or "", delimiter), **others)
