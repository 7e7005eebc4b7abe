"""The options that say how to read a user's files, as one group that the commands share."""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fmgnn_fast.data.dataset import Dataset
    from fmgnn_fast.io.layout import Layout
    from fmgnn_fast.io.tables import Dialect

_column = functools.partial(typer.Option, rich_help_panel="Columns, by name or by number from 1")
_text = functools.partial(typer.Option, rich_help_panel="How text files are written")

Nodes = Annotated[
    Path | None,
    typer.Option(help="A table with a row for each node: its id, and any features and label."),
]
Source = Annotated[
    str | None,
    _column(help="The column of the node that an edge starts from. By default it is the first."),
]
Target = Annotated[
    str | None,
    _column(help="The column of the node that an edge leads to. By default it is the second."),
]
Weight = Annotated[
    str | None, _column(help="The column of the edges' weights. Without it, every edge weighs 1.")
]
Id = Annotated[
    str | None,
    _column("--id", help="The column of the ids in --nodes. By default it is the first."),
]
Delimiter = Annotated[
    str | None,
    _text(
        help="What separates the cells, such as ';', tab or space. By default it is found for "
        "each file."
    ),
]
Header = Annotated[
    bool | None,
    _text(
        "--header/--no-header",
        help="Say whether the first row of --edges names the columns, where the file does not "
        "make that clear.",
    ),
]
Comments = Annotated[
    bool | None,
    _text(
        "--comments/--no-comments",
        help="Skip every row that begins with # or %, or read them all as data. By default a row "
        "is skipped if a space follows that mark.",
    ),
]
Quotes = Annotated[
    bool | None,
    _text(
        "--quotes/--no-quotes",
        help='Let double quotes enclose a cell, even over several lines, or read " as an ordinary '
        "character. By default quotes enclose cells.",
    ),
]
DecimalComma = Annotated[
    bool, _text("--decimal-comma", help="Read numbers with a decimal comma, so that 1,5 is 1.5.")
]
Encoding = Annotated[
    str, _text(help="The encoding of the text, such as utf-8, utf-16 or cp1252 (Windows).")
]
PerFile = Annotated[
    list[str] | None,
    _text(
        "--dialect",
        metavar="FILE.OPTION=VALUE",
        help="Set one of the options above for one file alone, as in nodes.encoding=cp1252 or "
        "pairs.header=no. FILE is edges, nodes, pairs or only. This option can be repeated.",
    ),
]


@dataclass(frozen=True)
class FileOptions:
    source: Source = None
    target: Target = None
    weight: Weight = None
    id_column: Id = None
    delimiter: Delimiter = None
    header: Header = None
    comments: Comments = None
    quotes: Quotes = None
    decimal_comma: DecimalComma = False
    encoding: Encoding = "utf-8"
    per_file: PerFile = None

    def given(self) -> list[str]:
        """The flags that the user set to something other than their default."""
        names = [f.name for f in fields(self) if (getattr(self, f.name), f.default) != ([], None)]
        flags = {"id_column": "id", "per_file": "dialect", "decimal_comma": "decimal-comma"}
        return [
            f"--{flags.get(k, k)}" for k in names if getattr(self, k) != getattr(FileOptions, k)
        ]

    def layout(self, remembered: Layout) -> Layout:
        """These columns, with those that the user named in their place."""
        given: dict[str, Any] = {
            name: getattr(self, name) for name in ("source", "target", "weight")
        }
        given["id"] = self.id_column
        return replace(remembered, **{k: name for k, name in given.items() if name is not None})

    def dialect(self) -> Dialect:
        return dialect(
            self.delimiter,
            header=self.header,
            comments=self.comments,
            decimal_comma=self.decimal_comma,
            encoding=self.encoding,
        )

    def read_graph(
        self,
        edges: Path,
        nodes: Path | None = None,
        *,
        label: str | None = None,
        features: str | None = None,
        directed: bool = False,
    ) -> Dataset:
        """A graph to train on. `features` is a list of columns as typed, with commas."""
        from fmgnn_fast.io.layout import Layout
        from fmgnn_fast.io.reading import read_graph

        names = None if features is None else [*filter(None, map(str.strip, features.split(",")))]
        layout = self.layout(Layout(label=label, features=names))
        return read_graph(edges, nodes, layout, self.dialect(), directed=directed)


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `FileOptions` in place of the command's parameter `files`."""
    own = inspect.signature(command, eval_str=True).parameters
    shared = inspect.signature(FileOptions, eval_str=True).parameters

    @functools.wraps(command)
    def with_options(**options: Any) -> None:
        files = FileOptions(**{name: options.pop(name) for name in shared})
        _log.addHandler(_TO_STDERR)
        _log.setLevel(logging.INFO)
        try:
            command(**options, files=files)
        finally:
            _log.removeHandler(_TO_STDERR)
            _log.setLevel(logging.NOTSET)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (shared.values() if name == "files" else [own[name]])
    ]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


class _StandardError(logging.Handler):
    """Under torchrun every process reads the files, and only the first reports on them."""

    def emit(self, record: logging.LogRecord) -> None:
        if "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0":
            typer.echo(record.getMessage(), err=True)


_log, _TO_STDERR = logging.getLogger("fmgnn_fast"), _StandardError()
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def dialect(delimiter: str | None = None, **others: Any) -> Dialect:
    from fmgnn_fast.io.tables import Dialect

    return Dialect(_DELIMITER_NAMES.get(delimiter or "", delimiter), **others)
