"""The options that say how to read a user's files, as one group that the commands share."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fmgnn_fast.io.layout import ALIGNED, Dialect, Layout

if TYPE_CHECKING:
    from fmgnn_fast.data.dataset import Dataset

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
        help="What separates the cells, such as ';', tab, space, or spaces for aligned columns. "
        "By default, and in a file that lacks this one, it is found from the first rows."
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
        flags = {"id_column": "id", "per_file": "dialect", "decimal_comma": "decimal-comma"}
        changed = [f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [])]
        return [f"--{flags.get(name, name)}" for name in changed]

    def layout(self, saved: Layout) -> Layout:
        """A model's columns, with those that the user named in their place."""
        named = {
            "source": self.source,
            "target": self.target,
            "weight": self.weight,
            "id": self.id_column,
        }
        given: dict[str, Any] = {key: name for key, name in named.items() if name is not None}
        remembered = {key: name for key, name in saved.remembered.items() if key not in given}
        return replace(saved, **given, remembered=remembered)

    def dialect(self) -> Dialect:
        per_file: dict[str, dict[str, Any]] = {}
        for setting in self.per_file or ():
            if not (match := _PER_FILE.fullmatch(setting)):
                raise ValueError(
                    f"--dialect takes FILE.OPTION=VALUE, got {setting!r}. FILE is edges, nodes, "
                    "pairs or only. OPTION is delimiter or encoding, or one of header, comments, "
                    "quotes and decimal-comma, which are yes or no"
                )
            file, option, text, switch, answer = match.groups()
            value = _checked(option, text) if option else answer in ("yes", "true")
            per_file.setdefault(file, {})[option or switch.replace("-", "_")] = value
        switches = {k: getattr(self, k) for k in ("header", "comments", "quotes", "decimal_comma")}
        encoding = _checked("encoding", self.encoding)
        return dialect(self.delimiter, **switches, encoding=encoding, per_file=per_file)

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
_PER_FILE = re.compile(
    r"(edges|nodes|pairs|only)\.(?:(delimiter|encoding)=(.+)"
    r"|(header|comments|quotes|decimal-comma)=(yes|no|true|false))"
)
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def dialect(delimiter: str | None = None, **others: Any) -> Dialect:
    return Dialect(_checked("delimiter", delimiter) if delimiter else None, **others)


def _checked(option: str, value: str) -> str:
    """A delimiter or an encoding, as the readers take it."""
    if option == "encoding":
        try:
            "".encode(value)
        except (LookupError, UnicodeError):
            raise ValueError(
                f"there is no encoding {value!r}: try utf-8, utf-16 or cp1252"
            ) from None
        return value
    value = _DELIMITER_NAMES.get(value, value)
    if value != ALIGNED and (len(value.encode(errors="replace")) > 4 or set(value) & set('"\r\n')):
        raise ValueError(f"a delimiter is tab, space, spaces or up to 4 characters, got {value!r}")
    return value
